#include "util/picks.h"

#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

enum {
    STRETCH = 64,            /* indices between two rounds of prefetches */
    PREFETCH_DISTANCE = 512, /* the processor's own prefetcher stops at the end of each page */
    INDICES_PER_LINE = FAR_CACHE_LINE / sizeof(uint32_t),
};

/* The loop has no branch, so that it vectorizes. `last` is below 2^31, so any index above it sets
 * the top bit. */
static inline uint32_t copy_stretch(uint32_t *restrict to, const char *restrict from, size_t count,
                                    uint32_t last)
{
    uint32_t wrong = 0;
    for (size_t i = 0; i < count; i++) {
        uint32_t index;
        memcpy(&index, from + i * sizeof index, sizeof index);
        wrong |= index | (last - index);
        to[i] = index;
    }
    return wrong;
}

__attribute__((always_inline)) static inline bool copy(uint32_t *to, const void *from, size_t count,
                                                       uint32_t last)
{
    const char *bytes = from;
    uint32_t wrong = 0;
    size_t done = 0;
    for (; done + PREFETCH_DISTANCE + STRETCH <= count; done += STRETCH) {
        for (size_t line = done + PREFETCH_DISTANCE; line < done + PREFETCH_DISTANCE + STRETCH;
             line += INDICES_PER_LINE) {
            __builtin_prefetch(bytes + line * sizeof *to);
            __builtin_prefetch(to + line, 1);
        }
        wrong |= copy_stretch(to + done, bytes + done * sizeof *to, STRETCH, last);
    }
    wrong |= copy_stretch(to + done, bytes + done * sizeof *to, count - done, last);
    return !((wrong | last) >> 31);
}

#if defined(__x86_64__)

__attribute__((target("avx2"))) static bool copy_avx2(uint32_t *to, const void *from, size_t count,
                                                      uint32_t last)
{
    return copy(to, from, count, last);
}

__attribute__((target("avx2"))) static bool stream_avx2(uint32_t *to, const uint32_t *from,
                                                        size_t count, uint32_t last)
{
    enum { INDICES_PER_VECTOR = sizeof(__m256i) / sizeof(uint32_t) };
    size_t done = far_min(count, -(uintptr_t)to % sizeof(__m256i) / sizeof *to);
    uint32_t wrong = copy_stretch(to, (const char *)from, done, last);
    __m256i lasts = _mm256_set1_epi32((int)last);
    __m256i signs = _mm256_setzero_si256();
    for (; done + INDICES_PER_VECTOR <= count; done += INDICES_PER_VECTOR) {
        __m256i indices = _mm256_loadu_si256((const void *)(from + done));
        signs = _mm256_or_si256(signs, _mm256_or_si256(indices, _mm256_sub_epi32(lasts, indices)));
        _mm256_stream_si256((void *)(to + done), indices);
    }
    _mm_sfence();
    wrong |= copy_stretch(to + done, (const char *)(from + done), count - done, last);
    return !((wrong | last) >> 31) && !_mm256_movemask_ps(_mm256_castsi256_ps(signs));
}

#endif

bool far_indices_copy(uint32_t *to, const void *from, size_t count, uint32_t last)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2"))
        return copy_avx2(to, from, count, last);
#endif
    return copy(to, from, count, last);
}

bool far_indices_stream(uint32_t *to, const uint32_t *from, size_t count, uint32_t last)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2"))
        return stream_avx2(to, from, count, last);
#endif
    return copy(to, from, count, last);
}
