/* Functions that optimisers clone, split, fold, inline and vectorise. It needs no C library. */
#define NOINLINE __attribute__((noinline))

struct account { long balance, limit, history[6]; };

static unsigned table[1024];
volatile long sink;

__attribute__((cold, noinline)) void complain(long value) {
    sink = value;
}

/* Always called with one stride: GCC makes scramble.constprop. */
static NOINLINE unsigned scramble(unsigned seed, int stride) {
    for (int i = 0; i < 64; i += stride) {
        if (seed & 4)
            seed = seed * 33 + table[i];
        else
            sink = seed ^= seed >> 3;
    }
    return seed;
}

/* Reads two fields only: GCC makes spend.isra. */
static NOINLINE long spend(const struct account *account, long amount) {
    long left = account->balance + account->limit;
    while (amount > 0) {
        if (amount & 1)
            sink = left -= amount;
        amount >>= 1;
    }
    return left;
}

/* A cheap test before a long rest: GCC makes settle.part, and settle.cold for the complaint. */
long settle(long amount) {
    if (amount % 4 != 0)
        return amount;
    for (int round = 0; round < 12; round++) {
        if (amount == -77) {
            complain(amount);
            complain(round);
        }
        sink = amount;
        amount = amount * 5 / 3 + table[amount & 1023];
        sink = amount >> 2;
        if (amount % 7 == 0)
            sink = amount / 11;
        amount &= 0xffffff;
    }
    return amount;
}

/* The same code twice, which a linker can fold. */
NOINLINE long widen(long value) {
    for (int i = 0; i < 5; i++)
        sink = value += value >> 1;
    return value;
}

NOINLINE long widen_again(long value) {
    for (int i = 0; i < 5; i++)
        sink = value += value >> 1;
    return value;
}

static long halve(long value) {
    return value / 2;
}

static long negate(long value) {
    return -value;
}

long (*steps[8])(long) = {halve, halve, halve, negate, halve, halve, halve, halve};

static inline unsigned mix(unsigned value) {
    if (value % 8 == 0)
        sink = value;
    return value * 2654435761u >> 7;
}

NOINLINE void age(unsigned by) {
    for (int i = 0; i < 256; i++)
        table[i] += by;
}

NOINLINE long turn(unsigned seed) {
    struct account account = {seed, 100, {0}};
    long total = scramble(mix(seed), 3);
    total += spend(&account, mix(total) & 0xfff);
    total += settle(total & 0xffff);
    total += settle(seed);
    total += widen(total) + widen_again(seed);
    for (int i = 0; i < 6; i++)
        total += steps[(total + i) & 7](total);
    if (seed % 4 == 0)
        age(seed);
    return total;
}

/* The first argument is the number of turns, in thousands. */
int main(int count, char **arguments) {
    long turns = 0;
    for (const char *digit = count > 1 ? arguments[1] : "2"; *digit; digit++)
        turns = turns * 10 + *digit - '0';
    for (long i = 0; i < turns * 1000; i++)
        sink = turn(i);
    return 0;
}
