/* callers MILLIONS: one function that takes a different path for each of its callers. */
#include <stdio.h>
#include <stdlib.h>

/* The profiled build must not inline these, and the next one may. */
#ifdef REBUILD
#define APART
#else
#define APART __attribute__((noinline))
#endif

static volatile unsigned sink;

static inline unsigned mix(unsigned x) { return x & 8 ? sink = x * 31 : x + 7; }

APART unsigned operate(int adding, unsigned x) {
    if (adding) sink += mix(x);
    else sink = sink / (x | 1), sink ^= x;
    return x + 1;
}

APART unsigned add(unsigned x) { return operate(1, x) + 1; }
APART unsigned divide(unsigned x) { return operate(0, x) + 2; }
APART unsigned forward(unsigned x) { return divide(x + sink % 2); }

APART unsigned count_down(unsigned x) {
    if (x) sink += count_down(x - 1);
    return sink;
}

static unsigned (*volatile chosen[])(unsigned) = {add, count_down};

int main(int argc, char **argv) {
    unsigned sum = 0;
    for (long i = argc > 1 ? atol(argv[1]) * 1000000 : 0; i--;) {
        sum += add(i);
        if (i % 4 == 0) sum += forward(i);
        if (i % 16 == 0) sum += chosen[i / 16 % 2](i / 32 % 8);
    }
    printf("%u\n", sum);
}
