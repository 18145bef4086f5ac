/* opening SIZE: functions that open with a loop of 20 turns, whose first line is easily taken for their entry. */
#include <stdlib.h>

#define APART __attribute__((noipa))

static volatile long sink;
static volatile int turns = 20;
static volatile long data[64];

static void recursive(long depth);

static inline void descend(long depth) {
    sink = depth;
    recursive(depth - 1);
    sink = 0;
}

APART static void recursive(long depth) {
    for (int i = 0; i < turns; i++)
        sink = data[i] * 3 + depth;
    if (depth > 0)
        descend(depth);
}

APART static void two_loops(long value) {
    for (int i = 0; i < turns; i++)
        sink = data[i] * 3 + value;
    for (int i = 0; i < 2 * turns; i++)
        sink = data[i] * 5 ^ value;
}

int main(int argc, char **argv) {
    for (long round = 0, rounds = 2000 * atol(argv[argc - 1]); round < rounds; round++) {
        recursive(2);
        two_loops(round);
    }
    return 0;
}
