/* odds SIZE: branches whose odds are not those that the instructions of their lines suggest. */
#include <stdio.h>
#include <stdlib.h>

#define APART __attribute__((noipa))

static volatile long sink;

APART static void work(long value) { sink = value; }

/* Nothing but zeros speak for the arm, and the compiler's own guess is that it runs. */
APART static void unused_arm(long *pointer, long value) {
    if (pointer) {
        work(*pointer);
        if (value & 1)
            work(value);
    }
    work(value);
}

/* The two early returns share their code. */
APART static int shared_return(long value, int *found) {
    if (value % 16 == 0) {
        *found = 0;
        return 0;
    }
    if (value % 2) {
        *found = -1;
        return 0;
    }
    work(value);
    return sink;
}

/* Both arms need the product, so it is worked out before the test. */
APART static long hoisted(long value) {
    long product = 0;
    if (value % 4 == 0) {
        product = value * value;
        work(product);
    } else {
        work(value * value + 1);
    }
    return product;
}

/* The jumps have no instructions of their own. */
APART static void bare_goto(long value) {
    long done = value * value;
    if (value % 4 == 0) goto out;
    work(done);
    done += sink;
    if (value < 0) goto out;
    work(done);
    done += sink;
out:
    work(done);
}

int main(int argc, char **argv) {
    for (long round = 0, rounds = 20000 * atol(argv[argc - 1]); round < rounds; round++) {
        unused_arm(NULL, round);
        int found;
        shared_return(round, &found);
        hoisted(round);
        bare_goto(round);
    }
    printf("%ld\n", sink);
    return 0;
}
