/* Random indices, and patterns that show where each byte came from. */
#include "harness/bench.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

/* This is 2^64 divided by the golden ratio. It is odd, so its multiples do not repeat. */
#define STEP UINT64_C(0x9e3779b97f4a7c15)

/* SplitMix64. */
uint64_t bench_random(uint64_t *state)
{
    uint64_t mixed = *state += STEP;
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return mixed ^ mixed >> 31;
}

far_status bench_shuffle_create(struct bench_shuffle *shuffle, size_t size, uint64_t seed)
{
    if (size == 0 || size > UINT32_MAX)
        return FAR_FAIL(FAR_ERR_RANGE, "cannot draw indices from %zu blocks", size);
    uint32_t *indices = malloc(size * sizeof *indices);
    if (!indices)
        return FAR_FAIL_MEMORY("the indices");
    for (size_t i = 0; i < size; i++)
        indices[i] = (uint32_t)i;
    *shuffle = (struct bench_shuffle){.indices = indices, .size = size, .state = seed};
    return FAR_OK;
}

void bench_shuffle_destroy(struct bench_shuffle *shuffle)
{
    free(shuffle->indices);
    shuffle->indices = NULL;
}

/* Runs the first `count` steps of a Fisher-Yates shuffle, in batches whose cache misses overlap. */
const uint32_t *bench_shuffle_draw(struct bench_shuffle *shuffle, size_t count)
{
    enum { BATCH = 64 };
    uint32_t *indices = shuffle->indices;
    for (size_t first = 0; first < count; first += BATCH) {
        size_t others[BATCH];
        size_t length = far_min(BATCH, count - first);
        for (size_t i = 0; i < length; i++) {
            size_t left = shuffle->size - first - i;
            others[i] = first + i + (size_t)((bench_random(&shuffle->state) >> 32) * left >> 32);
            __builtin_prefetch(&indices[others[i]]);
        }
        for (size_t i = 0; i < length; i++) {
            uint32_t drawn = indices[others[i]];
            indices[others[i]] = indices[first + i];
            indices[first + i] = drawn;
        }
    }
    return indices;
}

/* Returns the pattern's word that holds the byte at `offset`. Words are stored little-endian, so
 * that any two hosts agree. */
static uint64_t word_at(uint64_t key, uint64_t offset)
{
    return bench_random(&key) + offset / 8 * STEP;
}

static unsigned char byte_at(uint64_t key, uint64_t offset)
{
    return (unsigned char)(word_at(key, offset) >> offset % 8 * 8);
}

void bench_pattern_fill(void *memory, size_t length, uint64_t key, uint64_t offset)
{
    unsigned char *bytes = memory;
    size_t at = 0;
    for (; at < length && (offset + at) % 8; at++)
        bytes[at] = byte_at(key, offset + at);
    for (uint64_t word = word_at(key, offset + at); length - at >= 8; at += 8, word += STEP) {
        uint64_t stored = htole64(word);
        memcpy(bytes + at, &stored, 8);
    }
    for (; at < length; at++)
        bytes[at] = byte_at(key, offset + at);
}

size_t bench_pattern_check(const void *memory, size_t length, uint64_t key, uint64_t offset)
{
    const unsigned char *bytes = memory;
    size_t at = 0;
    for (; at < length && (offset + at) % 8; at++)
        if (bytes[at] != byte_at(key, offset + at))
            return at;
    /* This loop has no early exit, so that it is vectorized. The next loop locates a mismatch. */
    size_t words = (length - at) / 8;
    uint64_t word = word_at(key, offset + at);
    uint64_t difference = 0;
    for (size_t i = 0; i < words; i++, word += STEP) {
        uint64_t stored;
        memcpy(&stored, bytes + at + 8 * i, 8);
        difference |= stored ^ htole64(word);
    }
    if (!difference)
        at += 8 * words;
    while (at < length && bytes[at] == byte_at(key, offset + at))
        at++;
    return at;
}
