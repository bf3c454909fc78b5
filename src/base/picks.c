#include "base/picks.h"

#include <string.h>

enum {
    STRETCH = 64, /* indices between two rounds of prefetches */
    AHEAD = 512,  /* the processor's own prefetcher stops at the end of each page */
    A_LINE = FAR_CACHE_LINE / sizeof(uint32_t),
};

/* No branch, so that it vectorizes. `last` is below 2^31, so any index above it sets the top bit.
 */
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

bool far_indices_copy(uint32_t *to, const void *from, size_t count, uint32_t last)
{
    const char *bytes = from;
    uint32_t wrong = 0;
    size_t done = 0;
    for (; done + AHEAD + STRETCH <= count; done += STRETCH) {
        for (size_t line = done + AHEAD; line < done + AHEAD + STRETCH; line += A_LINE) {
            __builtin_prefetch(bytes + line * sizeof *to);
            __builtin_prefetch(to + line, 1);
        }
        wrong |= copy_stretch(to + done, bytes + done * sizeof *to, STRETCH, last);
    }
    wrong |= copy_stretch(to + done, bytes + done * sizeof *to, count - done, last);
    return !((wrong | last) >> 31);
}
