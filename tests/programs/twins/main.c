/* This file and other.c each have a static function called `step`, whose branch goes the other way. */
#include <stdlib.h>

volatile long sink;
void other(long value);

static __attribute__((noinline)) void step(long value) {
    if (value % 16 != 0)
        sink = value;
    else
        sink += 3;
}

int main(int count, char **arguments) {
    for (long i = atol(arguments[count - 1]) * 100000; i > 0; i--) {
        step(i);
        other(i);
    }
    return 0;
}
