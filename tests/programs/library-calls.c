/* Spends its time where an interpreter is most likely to go wrong or give up: in the C library's vector
 * string functions, floating point, atomics and thread-local storage. Runs until it is killed. */
#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

static __thread unsigned long seed = 1;
static atomic_long shared;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static char text[8192], copy[8192];
static float column[64];
volatile long sink;

static unsigned next(unsigned limit) {
    seed = seed * 6364136223846793005 + 1442695040888963407;
    return (seed >> 33) % limit;
}

static int by_value(const void *a, const void *b) { return *(const int *)a - *(const int *)b; }

static long strings(void) {
    size_t length = next(next(8) ? 80 : 5000);
    char *from = text + next(3000), *to = copy + next(3000), letter = 'a' + next(28), kept = from[length];
    from[length] = 0;
    long result = strlen(strcpy(to, from));
    to[next(length + 1)] ^= next(2) * 2;
    switch (next(14)) {
    case 0: result = strcmp(from, to); break;
    case 1: result = strncmp(from, to, next(100)); break;
    case 2: result = memcmp(from, to, length); break;
    case 3: result = strcasecmp(from, to); break;
    case 4: result = (long)strchr(from, letter); break;
    case 5: result = (long)strrchr(from, letter); break;
    case 6: result = (long)memchr(from, letter, length); break;
    case 7: result = (long)memrchr(from, letter, length); break;
    case 8: result = (long)strstr(from, "abc"); break;
    case 9: result = strspn(from, "abcdefghijklm") + strcspn(from, "xyz"); break;
    case 10: memmove(to + next(40), to, length); break;
    case 11: memset(to, letter, length); break;
    case 12: memcpy(to, from, length); break;
    default: strncpy(to, from, next(200));
    }
    from[length] = kept;
    return result;
}

static long numbers(void) {
    double x = next(100000) / 1000.0 + 0.001;
    float sum = 0;
    char digits[64];
    int values[8];
    switch (next(6)) {
    case 0: return sin(x) > cos(x) ? floor(exp(x / 10)) : lround(sqrt(x));
    case 1: return pow(x, 1.5) > 100 * log(x) ? fmod(x, 3) : logf(x);
    case 2: snprintf(digits, sizeof digits, "%d %s %.3f", next(1000), "and", x); return strtol(digits, 0, 10);
    case 3:
        for (int i = 0; i < 64; i++) column[i] = column[i] * 0.5f + i * (float)x;
        for (int i = 0; i < 64; i += 8) sum += column[i];
        return sum > 20000 ? next(5) : sum;
    case 4:
        for (int i = 0; i < 8; i++) values[i] = next(100);
        qsort(values, 8, sizeof *values, by_value);
        return values[3];
    default:
        pthread_mutex_lock(&lock);
        long seen = atomic_fetch_add(&shared, 1);
        atomic_compare_exchange_strong(&shared, &seen, seen + next(2));
        pthread_mutex_unlock(&lock);
        void *volatile block = calloc(1, next(2000));
        free(block);
        return seen;
    }
}

static void *nothing(void *unused) { return unused; }

int main(void) {
    /* glibc leaves out its atomics until there has been a second thread. */
    pthread_t thread;
    pthread_create(&thread, NULL, nothing, NULL);
    pthread_join(thread, NULL);
    for (size_t i = 0; i < sizeof text; i++) text[i] = 'a' + next(26);
    for (;;) sink += next(3) ? strings() : numbers();
}
