/* See main.c. */
extern volatile long sink;

static __attribute__((noinline)) void step(long value) {
    if (value % 16 == 0)
        sink = value;
    else
        sink += 5;
}

/* Link-time optimisation inlines this into main. */
void other(long value) {
    for (long rest = value & 15; rest > 0; rest >>= 1)
        step(value + rest);
    sink = 0;
}
