/* A stand-in for a service. Each build with another -DRELEASE=N has another build id.
 *
 *   daemon                      computes for a quarter of the time, for ever
 *   daemon work MILLISECONDS    computes for that much CPU time
 *   daemon churn PER_SECOND N   starts N short processes and as many short threads, then ends
 *   daemon threads N            starts N threads that sleep, prints a line, and computes as above
 *
 * Its stack and heap hold a secret, which must never turn up in a profile.
 */
#define _GNU_SOURCE
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifndef RELEASE
#define RELEASE 1
#endif
#define JOIN(name, number) name##number
#define NAMED(name, number) JOIN(name, number)
#define serve NAMED(serve_release_, RELEASE)

static volatile unsigned sink;

static long microseconds(clockid_t clock) {
    struct timespec now;
    clock_gettime(clock, &now);
    return now.tv_sec * 1000000 + now.tv_nsec / 1000;
}

__attribute__((noinline)) unsigned serve(const volatile char *secret, unsigned state) {
    for (int step = 0; step < 20000; step++) {
        if (state & 1)
            state = state * 3 + secret[step & 15];
        else
            state = (state >> 1) ^ step;
    }
    return state;
}

static void *compute(void *budget) {
    volatile char secret[256];
    /* Spelt out at run time, so that the file itself does not hold it: hunter2hunter2... */
    for (int i = 0; i < 256; i++) secret[i] = "ivoufs3"[i % 7] - 1;
    long end = microseconds(CLOCK_THREAD_CPUTIME_ID) + (long)budget;
    do sink = serve(secret, sink + RELEASE);
    while (microseconds(CLOCK_THREAD_CPUTIME_ID) < end);
    return NULL;
}

static void *doze(void *unused) {
    for (;;) pause();
    return unused;
}

static int churn(const char *self, long per_second, long total) {
    long start = microseconds(CLOCK_MONOTONIC);
    for (long done = 0; done < total; done++) {
        pid_t child = fork();
        if (child == 0) {
            if (done % 2) execl(self, self, "work", "0", NULL);
            _exit(compute(0) != NULL);
        }
        pthread_t thread;
        if (child < 0 || pthread_create(&thread, NULL, compute, (void *)500)) return 1;
        pthread_join(thread, NULL);
        waitpid(child, NULL, 0);
        long early = start + (done + 1) * 1000000 / per_second - microseconds(CLOCK_MONOTONIC);
        if (early > 0) usleep(early);
    }
    return 0;
}

int main(int argc, char **argv) {
    if (argc == 3 && !strcmp(argv[1], "work")) return compute((void *)(atol(argv[2]) * 1000)) != NULL;
    if (argc == 4 && !strcmp(argv[1], "churn")) return churn(argv[0], atol(argv[2]), atol(argv[3]));
    if (argc == 3 && !strcmp(argv[1], "threads")) {
        pthread_t thread;
        for (int left = atoi(argv[2]); left > 0; left--)
            if (pthread_create(&thread, NULL, doze, NULL)) return 1;
        puts("ready");
        fflush(stdout);
    }
    for (;;) {
        compute((void *)10000);
        usleep(30000);
    }
}
