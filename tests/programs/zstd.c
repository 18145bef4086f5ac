/* zstd [REPEAT]: compresses made-up text at several levels, and expands it again. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "zstd.h"

enum { SIZE = 1 << 19, WORDS = 4096, LONGEST = 12 };

static char words[WORDS][LONGEST], text[SIZE + LONGEST], packed[2 * SIZE], unpacked[SIZE];

int main(int argc, char **argv) {
    for (int word = 0; word < WORDS; word++)
        for (int letter = 2 + rand() % (LONGEST - 3); letter >= 0; letter--)
            words[word][letter] = 'a' + rand() % (1 + rand() % 26);
    for (char *end = text; end < text + SIZE; *end++ = ' ')
        end = stpcpy(end, words[rand() % (1 + rand() % WORDS)]);
    for (int repeat = argc > 1 ? atoi(argv[1]) : 1; repeat > 0; repeat--)
        for (int level = -1; level <= 17; level += 2) {
            size_t size = ZSTD_compress(packed, sizeof packed, text, SIZE, level);
            if (ZSTD_decompress(unpacked, SIZE, packed, size) != SIZE || memcmp(text, unpacked, SIZE))
                return 1;
            printf("%d: %zu\n", level, size);
        }
    return 0;
}
