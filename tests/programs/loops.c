/* loops [REPEAT]: tight loops, each held up by something else, and calls whose counts are known. */
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>

#define KERNEL __attribute__((noinline)) uint64_t
enum { SIZE = 1 << 20, SIDE = 200 };

static uint32_t successor[SIZE], numbers[SIZE];
static uint8_t bytes[SIZE];
static double left[SIDE][SIDE], right[SIDE][SIDE], product[SIDE][SIDE];

KERNEL mix(uint64_t x) {
    for (int i = 0; i < 8000000; i++)
        x = (x ^ (x >> 29)) * 0x9e3779b97f4a7c15;
    return x;
}

KERNEL chase(uint64_t x) {
    uint64_t steps = 0;
    for (uint32_t at = successor[0]; at != 0; at = successor[at])
        steps++;
    return x + steps;
}

KERNEL divide(uint64_t x) {
    for (uint64_t i = 1; i < 3000000; i++)
        x = x * 31 + x % i;
    return x;
}

KERNEL hash(uint64_t x) {
    for (int round = 0; round < 12; round++)
        for (int i = 0; i < SIZE; i++)
            x = (x ^ bytes[i]) * 1099511628211;
    return x;
}

KERNEL multiply(uint64_t x) {
    for (int i = 0; i < SIDE; i++)
        for (int j = 0; j < SIDE; j++)
            for (int k = 0; k < SIDE; k++)
                product[i][j] += left[i][k] * right[k][j];
    return x + (uint64_t)product[x % SIDE][1];
}

KERNEL collatz(uint64_t x) {
    for (uint64_t start = 1; start < 60000; start++)
        for (uint64_t n = start; n != 1; x++)
            n = n % 2 ? 3 * n + 1 : n / 2;
    return x;
}

KERNEL sieve(uint64_t x) {
    for (int round = 0; round < 5; round++)
        for (int i = 2; i < SIZE; i++) {
            if (bytes[i] == 1) continue;
            x++;
            for (int j = 2 * i; j < SIZE; j += i)
                bytes[j] = 1;
        }
    return x;
}

KERNEL sort(uint64_t x) {
    for (int i = 0; i < 8000; i++) {
        uint32_t item = (x = x * 6364136223846793005 + 1) >> 32;
        int at = i;
        for (; at > 0 && numbers[at - 1] > item; at--)
            numbers[at] = numbers[at - 1];
        numbers[at] = item;
    }
    return x + numbers[10];
}

#define STIR(x) x = (x ^ (x >> 31)) * 0xbf58476d1ce4e5b9 + 1
KERNEL often(uint64_t x) {
    STIR(x), STIR(x), STIR(x), STIR(x);
    return x;
}

/* A tenth of the calls of `often`, but more of the time. */
KERNEL seldom(uint64_t x) {
    for (uint64_t i = 200 + x % 8; i > 0; i--)
        STIR(x);
    return x;
}

static uint64_t (*volatile handlers[2])(uint64_t) = {often, seldom};

KERNEL dispatch(uint64_t x) {
    for (int i = 0; i < 1500000; i++)
        x = handlers[i % 11 == 0](x) + 1;
    return x;
}

int main(int argc, char **argv) {
    uint64_t x = 1;
    for (uint32_t i = 0; i < SIZE; i++)
        successor[i] = (i * 1664525 + 1013904223) % SIZE;
    for (int i = 0; i < SIDE * SIDE; i++)
        left[i / SIDE][i % SIDE] = right[i % SIDE][i / SIDE] = i % 7;
    for (int repeat = argc > 1 ? atoi(argv[1]) : 1; repeat > 0; repeat--)
        x = dispatch(sort(sieve(collatz(multiply(hash(divide(chase(mix(x)))))))));
    printf("%llx\n", (unsigned long long)x);
    return 0;
}
