/* busy STEP...: does what real programs do to a recorder, one step after another.
 *
 *   a, b          work in hot_a or hot_b for 0.2 s of CPU time
 *   clocks        work for 0.2 s, reading the clock every two thousand instructions
 *   brief N       work in hot_b for 3 ms in each of N children, one after another
 *   forever       work in hot_a until killed
 *   wait          print "ready", and read a byte from standard input
 *   thread STEP   do STEP in a new thread;  fork STEP  do it in a child
 *   join          wait for those
 *   idle N        start N threads that sleep
 *   leave         end the main thread, and leave the rest to a new one
 *   dlopen PATH   load this file built with -shared, work in its hot_a, and unload it
 *   jit           work in code that lies in anonymous memory
 *   chroot DIR, exit N, exec PATH (with the remaining words as its arguments)
 *   seccomp       forbid perf_event_open, as container runtimes do
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

static volatile unsigned long sink;

#define HOT(name, factor, rounds)                               \
    __attribute__((noinline)) void name(void) {                 \
        for (unsigned long i = 0; i < rounds; i++)              \
            sink = i % 16 ? sink * factor + i : sink / (i + 1); \
    }
HOT(hot_a, 3, 100000)
HOT(hot_b, 5, 100000)

static void check(int ok, const char *what) {
    if (!ok) perror(what), exit(99);
}

static double cpu_seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return now.tv_sec + now.tv_nsec * 1e-9;
}

static void work(void (*function)(void)) {
    for (double end = cpu_seconds() + 0.2; cpu_seconds() < end;) function();
}

/* Equally fast on any CPU, which loops through memory are not. */
#define TWIN(name, factor)                                   \
    __attribute__((noinline, aligned(64))) void name(void) { \
        unsigned long x = sink;                              \
        for (unsigned long i = 0; i < 150; i++)              \
            x = x * factor + i;                              \
        sink = x;                                            \
    }
TWIN(after_clock, 0x2545f491)
TWIN(before_clock, 0x4f6cdd1d)

static void read_clocks(void) {
    for (int round = 0; round < 1000; round++) {
        after_clock(), before_clock();
        clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0});
    }
}

static void work_in_jit_code(void) {
    /* mov ecx, 100000; again: dec ecx; jnz again; ret */
    static const unsigned char loop[] = {0xb9, 0xa0, 0x86, 0x01, 0x00, 0xff, 0xc9, 0x75, 0xfc, 0xc3};
    void *code = mmap(NULL, 2 << 20, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(code != MAP_FAILED, "mmap");
    work((void (*)(void))memcpy(code, loop, sizeof loop));
}

static void forbid_perf_events(void) {
    struct sock_filter rules[] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, 0),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, SYS_perf_event_open, 0, 1),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | EPERM),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {4, rules};
    check(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter), "seccomp");
}

static void *simple_step(void *name) {
    char byte;
    if (!strcmp(name, "a")) work(hot_a);
    else if (!strcmp(name, "b")) work(hot_b);
    else if (!strcmp(name, "clocks")) work(read_clocks);
    else if (!strcmp(name, "jit")) work_in_jit_code();
    else if (!strcmp(name, "seccomp")) forbid_perf_events();
    else if (!strcmp(name, "wait")) check(write(1, "ready\n", 6) == 6 && read(0, &byte, 1) == 1, "wait");
    else if (!strcmp(name, "sleep")) for (;;) pause();
    else if (!strcmp(name, "forever")) for (;;) hot_a();
    else check(0, name);
    return NULL;
}

static void *steps(void *words) {
    pthread_t threads[64], other;
    int started = 0;
    for (char **word = words; *word; word++) {
        if (!strcmp(*word, "thread")) {
            check(!pthread_create(&threads[started++], NULL, simple_step, *++word), "thread");
        } else if (!strcmp(*word, "fork")) {
            word++;
            if (!fork()) prctl(PR_SET_PDEATHSIG, SIGKILL), simple_step(*word), _exit(0);
        } else if (!strcmp(*word, "join")) {
            while (started) pthread_join(threads[--started], NULL);
            while (wait(NULL) > 0) {}
        } else if (!strcmp(*word, "brief")) {
            for (int n = atoi(*++word); n--; wait(NULL)) {
                if (fork()) continue;
                while (cpu_seconds() < 0.003) hot_b();
                _exit(0);
            }
        } else if (!strcmp(*word, "idle")) {
            for (int n = atoi(*++word); n--;) check(!pthread_create(&other, NULL, simple_step, "sleep"), "idle");
        } else if (!strcmp(*word, "leave")) {
            check(!pthread_create(&other, NULL, steps, word + 1), "leave");
            pthread_exit(NULL);
        } else if (!strcmp(*word, "dlopen")) {
            void *library = dlopen(*++word, RTLD_NOW);
            check(library != NULL, *word);
            work((void (*)(void))dlsym(library, "hot_a"));
            dlclose(library);
        } else if (!strcmp(*word, "chroot")) {
            check(!chroot(*++word) && !chdir("/"), "chroot");
        } else if (!strcmp(*word, "exec")) {
            check(!execv(word[1], word + 1), word[1]);
        } else if (!strcmp(*word, "exit")) {
            exit(atoi(word[1]));
        } else {
            simple_step(*word);
        }
    }
    exit(0);
}

int main(int argc, char **argv) { steps(argv + (argc > 0)); }
