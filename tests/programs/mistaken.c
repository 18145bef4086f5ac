/* A path that the source calls cold runs on every second turn, so a function's cold part is hot. */
#include <stdlib.h>

volatile long sink;

__attribute__((cold, noinline)) void complain(void) {
    sink = 0;
}

__attribute__((noinline)) void check(long value) {
    if (value & 1) {
        complain();
        do
            sink += value;
        while ((value >>= 1) > 0);
    }
    sink = value;
}

/* The first argument is the number of turns, in units of 20,000. */
int main(int count, char **arguments) {
    for (long turn = atol(arguments[count - 1]) * 20000; turn > 0; turn--)
        check(turn);
    return 0;
}
