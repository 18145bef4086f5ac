/* watchful MODE: keeps busy until SIGTERM while it watches for any sign of being traced.
 * It prints "ready" once it is set up. It exits with 42 if all was well, and else says what it saw. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/ioctl.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#ifdef PAGES_ITSELF
#include <linux/userfaultfd.h>
#endif

#define EXPECT(condition) ((condition) ? (void)0 : fail(#condition))

static volatile sig_atomic_t done;
static char **arguments;

static void fail(const char *condition) {
    dprintf(2, "watchful %s: not so: %s (errno %d)\n", arguments[1], condition, errno);
    _exit(1);
}

static void ready(void) { dprintf(1, "ready\n"); }
static void finish(int signal) { done = 1; }
static void unexpected(int signal) { fail("no signal comes that nobody sent"); }

/* Runs for about this many microseconds, and checks its own registers and memory on the way. */
static void compute(long microseconds) {
    volatile unsigned long sum = 0;
    unsigned long count = microseconds * 700;
    for (unsigned long i = 0; i < count; i++) sum += i & 1 ? i : 0;
    EXPECT(sum == (count / 2) * (count / 2));
}

static pthread_t start(void *(*work)(void *)) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    pthread_attr_setstacksize(&small, 1 << 16);
    EXPECT(pthread_create(&thread, &small, work, NULL) == 0);
    return thread;
}

static pid_t fork_helper(void) {
    pid_t child = fork();
    if (!child) prctl(PR_SET_PDEATHSIG, SIGKILL);
    return child;
}

static void expect_status(pid_t child, int code) {
    int status;
    EXPECT(waitpid(child, &status, 0) == child && WIFEXITED(status) && WEXITSTATUS(status) == code);
}

static void *spin(void *unused) {
    while (!done) compute(1000);
    return NULL;
}

static void *compute_and_wait(void *unused) {
    struct epoll_event event;
    for (int poll = epoll_create1(0); !done;) {
        compute(rand() % 1000);
        EXPECT(epoll_wait(poll, &event, 1, 1) == 0 || done);
    }
    return NULL;
}

static void waits(void) {
    pthread_t other = start(compute_and_wait);
    ready();
    compute_and_wait(NULL);
    pthread_join(other, NULL);
}

static void flood_with(int signal) {
    pid_t parent = getpid();
    if (!fork_helper())
        for (;; usleep(300)) kill(parent, signal);
}

static void ignores_a_flood(void) {
    flood_with(SIGWINCH);
    ready();
    compute_and_wait(NULL);
}

static void *only_wait(void *unused) {
    struct epoll_event event;
    for (int poll = epoll_create1(0); !done;) EXPECT(epoll_wait(poll, &event, 1, 100) == 0 || done);
    return NULL;
}

static void ignores_a_flood_beside_a_sleeper(void) {
    signal(SIGUSR1, SIG_IGN);
    /* Starting a thread blocks every signal for a moment, and then even an ignored one wakes the sleeper. */
    start(only_wait);
    flood_with(SIGUSR1);
    ready();
    spin(NULL);
}

static void *only_receive(void *unused) {
    int pair[2];
    char byte;
    EXPECT(socketpair(AF_UNIX, SOCK_STREAM, 0, pair) == 0);
    setsockopt(pair[0], SOL_SOCKET, SO_RCVTIMEO, &(struct timeval){.tv_sec = 60}, sizeof(struct timeval));
    while (!done) EXPECT(recv(pair[0], &byte, 1, 0) < 0 && (errno == EAGAIN || done));
    return NULL;
}

/* Each child's exit sends a signal that is ignored by default. */
static void has_children_beside_a_socket_with_a_timeout(void) {
    start(only_receive);
    if (!fork_helper()) for (;;) pause();
    for (ready(); !done; compute(3000)) {
        if (!fork()) usleep(rand() % 3000), _exit(0);
        while (waitpid(-1, NULL, WNOHANG) > 0) {}
    }
}

static volatile struct { int sent, received, stop; } *tally;

static void count_in_order(int signal, siginfo_t *info, void *context) {
    EXPECT(info->si_code == SI_QUEUE && info->si_value.sival_int == tally->received);
    tally->received++;
}

static void counts_signals(void) {
    tally = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    sigaction(SIGRTMIN, &(struct sigaction){.sa_sigaction = count_in_order, .sa_flags = SA_SIGINFO | SA_RESTART}, 0);
    signal(SIGURG, unexpected), signal(SIGIO, unexpected), signal(SIGTRAP, unexpected);
    pid_t parent = getpid(), sender = fork_helper();
    if (!sender) {
        for (; !tally->stop; usleep(200))
            for (int burst = 3; burst-- && tally->sent - tally->received < 100; tally->sent++)
                EXPECT(sigqueue(parent, SIGRTMIN, (union sigval){tally->sent}) == 0);
        _exit(0);
    }
    ready();
    spin(NULL);
    tally->stop = 1;
    expect_status(sender, 0);
    EXPECT(tally->received == tally->sent && tally->sent > 0);
}

static void handles_the_quiet_signals(void) {
    signal(SIGURG, unexpected), signal(SIGWINCH, unexpected);
    ready();
    spin(NULL);
}

static sigset_t block_all(void) {
    sigset_t all;
    sigfillset(&all);
    pthread_sigmask(SIG_BLOCK, &all, NULL);
    return all;
}

/* The usual way to wait for events and signals without a race. */
static void blocks_briefly_and_waits_unblocked(void) {
    struct epoll_event event;
    sigset_t none;
    sigemptyset(&none);
    ready();
    for (int poll = epoll_create1(0); !done; sigprocmask(SIG_SETMASK, &none, NULL)) {
        compute(2000), block_all(), compute(20);
        EXPECT(epoll_pwait(poll, &event, 1, 1, &none) == 0 || done);
    }
}

/* A program is treated with more care if it has any call that can see a blocked signal. */
#ifdef SEES_BLOCKED
static void waits_for_any_signal(void) {
    sigset_t all = block_all();
    ready();
    for (int signal = 0; signal != SIGTERM; compute(500)) {
        signal = sigtimedwait(&all, NULL, &(struct timespec){0, 500000});
        EXPECT(signal == SIGTERM || (signal < 0 && errno == EAGAIN));
    }
}

static void blocks_briefly_and_takes_any_signal(void) {
    sigset_t none;
    sigemptyset(&none);
    ready();
    for (int signal = 0; signal != SIGTERM && !done; sigprocmask(SIG_SETMASK, &none, NULL)) {
        compute(20000);
        sigset_t all = block_all();
        /* A wait that sleeps lets the signals in for that time, which must not pass for unblocking them. */
        for (long timeout = 200000; timeout >= 0 && signal != SIGTERM; timeout -= 200000) {
            compute(300);
            signal = sigtimedwait(&all, NULL, &(struct timespec){0, timeout});
            EXPECT(signal == SIGTERM || (signal < 0 && errno == EAGAIN));
        }
    }
}

static void sets_its_mask_all_the_time(void) {
    for (ready(); !done; compute(20)) sigprocmask(SIG_UNBLOCK, &(sigset_t){0}, NULL);
}

static void *work_with_all_blocked(void *unused) {
    sigset_t pending;
    for (block_all(); !done; compute(1000)) {
        sigpending(&pending);
        sigdelset(&pending, SIGTERM);
        EXPECT(sigisemptyset(&pending));
    }
    return NULL;
}

static void worker_blocks_all(void) {
    pthread_t worker = start(work_with_all_blocked);
    ready();
    pthread_join(worker, NULL);
}
#endif

static void *compute_a_while(void *unused) {
    for (int left = 300 + rand() % 300; left--;) compute(100);
    return NULL;
}

static void *compute_and_exec(void *unused) {
    compute_a_while(NULL);
    execl("/bin/sh", "sh", "-c", "exit 3", NULL);
    return NULL;
}

/* Threads and processes end in every way, at whatever point of a pause they happen to be. */
static void churns(void) {
    ready();
    for (int round = 0; !done; round++) {
        pid_t child = fork();
        if (!child) {
            srand(round);
            switch (round % 5) {
            case 0: compute_and_exec(NULL);
            case 1: pthread_join(start(compute_and_exec), NULL);
            case 2: start(spin), compute_a_while(NULL), _exit(3);
            case 3: pthread_join(start(compute_a_while), NULL), _exit(3);
            default: start(compute_and_exec), compute_a_while(NULL), pthread_exit(NULL);
            }
        }
        expect_status(child, 3);
    }
}

/* Each child execs the setuid copy of this program that the second argument names. The kernel copies the
 * arguments before it looks for a tracer, so long ones make it likely that there is one by then. */
static void execs_setuid(void) {
    static char filler[1000], *words[1500] = {"watchful", "is_setuid", "as given"};
    memset(filler, 'x', sizeof filler - 1);
    for (int i = 3; i < 1499; i++) words[i] = filler;
    ready();
    for (int round = 0; !done; round++) {
        pid_t child = fork();
        if (!child) {
            srand(round);
            compute_a_while(NULL);
            execv(arguments[2], words);
        }
        expect_status(child, 42);
    }
}

static void is_setuid(void) { EXPECT(geteuid() != getuid() && !strcmp(arguments[2], "as given") && getenv("PATH")); }

static void *work_in_bursts(void *unused) {
    /* A burst must outlast the wait for its first sample, or the thread is asleep again when it is noticed. */
    while (!done) usleep(rand() % 120000000), compute(60000);
    return NULL;
}

static void crowd(void) {
    for (int i = 0; i < 1000; i++) start(work_in_bursts);
    ready();
    while (!done) usleep(10000);
}

/* Runs another mode from the shared library that the second argument names, once it is sent SIGUSR1. */
static void loads_a_mode(void) {
    signal(SIGUSR1, finish);
    ready();
    spin(NULL);
    int (*run)(int, char **) = dlsym(dlopen(arguments[2], RTLD_NOW), "main");
    exit(run(2, (char *[]){"watchful", arguments[3], NULL}));
}

#ifdef PAGES_ITSELF
/* Fills a page, uses it and evicts it. Whoever else reads it then waits until this thread fills it again.
 * The second argument is the number for its descriptor. */
static void pages_itself(void) {
    int first = syscall(SYS_userfaultfd, geteuid() == 0 ? 0 : UFFD_USER_MODE_ONLY), faults = atoi(arguments[2]);
    EXPECT(dup2(first, faults) == faults);
    for (int other = first; other < faults; other++) dup2(1, other);
    volatile char *page = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    struct uffdio_range range = {(unsigned long)page, 4096};
    EXPECT(ioctl(faults, UFFDIO_API, &(struct uffdio_api){UFFD_API}) == 0);
    EXPECT(ioctl(faults, UFFDIO_REGISTER, &(struct uffdio_register){range, UFFDIO_REGISTER_MODE_MISSING}) == 0);
    for (ready(); !done; compute(5000)) {
        EXPECT(ioctl(faults, UFFDIO_ZEROPAGE, &(struct uffdio_zeropage){range}) == 0);
        for (int i = 0; i < 10000000; i++) ++*page;
        madvise((void *)page, 4096, MADV_DONTNEED);
    }
}
#endif

static void spins(void) {
    ready();
    spin(NULL);
}

int main(int argc, char **argv) {
#define MODE(function) {#function, function}
    static const struct { const char *name; void (*run)(void); } modes[] = {
        MODE(waits), MODE(ignores_a_flood), MODE(ignores_a_flood_beside_a_sleeper), MODE(counts_signals),
        MODE(handles_the_quiet_signals), MODE(churns),
        MODE(execs_setuid), MODE(is_setuid), MODE(crowd), MODE(spins), MODE(blocks_briefly_and_waits_unblocked),
        MODE(has_children_beside_a_socket_with_a_timeout), MODE(loads_a_mode),
#ifdef PAGES_ITSELF
        MODE(pages_itself),
#endif
#ifdef SEES_BLOCKED
        MODE(waits_for_any_signal), MODE(blocks_briefly_and_takes_any_signal), MODE(worker_blocks_all),
        MODE(sets_its_mask_all_the_time),
#endif
    };
    arguments = argv;
    signal(SIGTERM, finish);
    for (size_t i = 0; argc > 1 && i < sizeof modes / sizeof *modes; i++)
        if (!strcmp(argv[1], modes[i].name)) return modes[i].run(), 42;
    return 2;
}
