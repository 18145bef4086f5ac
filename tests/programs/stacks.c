/* stacks SHAPE MILLISECONDS: use that much CPU time, with a stack of one of the shapes in main. */
#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/time.h>
#include <time.h>

#define FUNCTION __attribute__((noinline))
/* Keeps a local array alive across a call, and the call from becoming a jump. */
#define KEEP(array) ({ __asm__ volatile("" : : "r"(array) : "memory"); })

static _Thread_local unsigned long state = 1;
static long limit;

static inline unsigned below(unsigned bound) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return (state >> 33) % bound;
}

FUNCTION void work(int rounds) {
    for (volatile int i = 0; i < rounds; i++) below(2);
}

/* Two functions that call each other to a given depth, and work only at the bottom. */
FUNCTION void odd(int depth);
FUNCTION void even(int depth) {
    char frame[80];
    depth ? odd(depth - 1) : work(20000);
    KEEP(frame);
}
FUNCTION void odd(int depth) {
    char frame[48];
    depth ? even(depth - 1) : work(20000);
    KEEP(frame);
}

/* Works at every level on the way down, slowly enough for samples to follow it. */
FUNCTION void descend(int depth) {
    char frame[96];
    work(40000);
    if (depth) descend(depth - 1);
    KEEP(frame);
}

/* Calls itself from two places. */
FUNCTION void split(int depth) {
    char frame[400];
    work(200);
    if (depth) split(depth - 1), KEEP(frame), split(depth / 2);
    KEEP(frame);
}

/* Pairs of callers with frames of one size. */
#define CALLER(name, size, call)                                                                               \
    FUNCTION void name(void) {                                                                                 \
        char frame[size];                                                                                      \
        memset(frame, __COUNTER__, size);                                                                      \
        call;                                                                                                  \
        KEEP(frame);                                                                                           \
    }
CALLER(morning, 64, descend(300))
CALLER(evening, 64, descend(300))
CALLER(left, 64, even(below(150)))
CALLER(right, 64, even(below(150)))
CALLER(huge, 16384, work(3000))
CALLER(above_huge, 64, huge())
CALLER(also_above_huge, 64, huge())

/* Tiny functions, which spend their time in prologues, epilogues, tail calls, the PLT and the vDSO. */
FUNCTION void tiny(void) { __asm__ volatile(""); }
FUNCTION void jumps(void) { below(2), tiny(); }
CALLER(calls_jumps, 8, jumps())
CALLER(asks_time, 8, clock_gettime(CLOCK_MONOTONIC, &(struct timespec){0}))
CALLER(aligns, 8, char wide[64] __attribute__((aligned(64))); char sized[below(64) + 1]; tiny(); KEEP(wide); KEEP(sized))
CALLER(handles, 8, work(100000))
static void on_signal(int number) { handles(), KEEP(&number); }

static void mutual(void) { even(below(600)); }
static void phases(void) { morning(), evening(); }
static void tree(void) { split(40); }
static void twins(void) { below(5) ? left() : right(); }
static void large(void) { above_huge(), also_above_huge(); }
static void edges(void) {
    for (int i = 0; i < 1000; i++) calls_jumps(), asks_time(), aligns(), KEEP(&i);
}

FUNCTION void *repeat(void *shape) {
    while (clock() < limit) ((void (*)(void))shape)();
    return NULL;
}

int main(int argc, char **argv) {
    if (argc != 3) return 2;
    limit = atol(argv[2]) * (CLOCKS_PER_SEC / 1000);
    if (!strcmp(argv[1], "mutual")) repeat(mutual);
    if (!strcmp(argv[1], "phases")) repeat(phases);
    if (!strcmp(argv[1], "tree")) repeat(tree);
    if (!strcmp(argv[1], "twins")) repeat(twins);
    if (!strcmp(argv[1], "large")) repeat(large);
    if (!strcmp(argv[1], "edges")) {
        signal(SIGVTALRM, on_signal);
        setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 4000}, {0, 4000}}, NULL);
        repeat(edges);
    }
    if (!strcmp(argv[1], "threads")) {
        pthread_t thread;
        pthread_create(&thread, NULL, repeat, mutual);
        repeat(tree);
        pthread_join(thread, NULL);
    }
    return 0;
}
