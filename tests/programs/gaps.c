/* gaps SECONDS: works in steps of a few microseconds, and prints the share of that time lost between them. */
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + time.tv_nsec / 1e9;
}

int main(int argc, char **argv) {
    volatile unsigned sum = 0;
    double start = now(), before = start, quickest = 1, lost = 0;
    while (argc > 1 && before - start < atof(argv[1])) {
        for (int i = 0; i < 10000; i++) sum += i;
        double after = now(), step = after - before;
        if (step < quickest) quickest = step;
        if (step > 2 * quickest + 5e-6) lost += step - quickest;
        before = after;
    }
    printf("%f\n", lost / (before - start));
}
