/* See main.c. */
extern volatile long sink;

static __attribute__((noinline)) void step(long value) {
    if (value % 16 == 0)
        sink = value;
    else
        sink += 5;
}

void other(long value) {
    step(value);
    step(value + 1);
    step(value + 2);
    sink = 0;
}
