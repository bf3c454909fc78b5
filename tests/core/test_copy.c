/* The processor's copy of many spans, against memmove. Every byte outside a span is a canary. */
#include "harness/buffer.h"
#include "harness/test.h"

#include <farcopy/backend/copy.h>

#include <string.h>

/* Each span has a slot of its own, with room for its source and its destination. */
enum { MOST_SPANS = 24, LONGEST = 12 << 10, SLACK = 2 * FAR_CACHE_LINE };
enum { SLOT = 2 * (LONGEST + SLACK), POOL = MOST_SPANS * SLOT };

/* As offsets in the pool. One in eight overlaps itself or just fails to. */
static far_span draw_span(uint64_t slot, uint64_t shortest)
{
    uint64_t length = test_magnitude(shortest, LONGEST);
    uint64_t low = slot * SLOT + test_between(0, SLACK - 1);
    uint64_t high = test_between(0, 7) ? slot * SLOT + SLOT / 2 + test_between(0, SLACK - 1)
                                       : low + test_between(0, length + 1);
    return test_between(0, 1) ? (far_span){low, high, length} : (far_span){high, low, length};
}

static void check_style(far_copy_style style)
{
    uint8_t *pool = test_memory(POOL, 1);
    uint8_t *model = test_memory(POOL, 1);
    for (unsigned round = test_rounds(900); round; round--) {
        far_span spans[MOST_SPANS];
        size_t count = test_between(0, MOST_SPANS);
        uint64_t shortest = test_magnitude(1, LONGEST);
        test_random_bytes(pool, POOL);
        bytes_copy(model, pool, POOL);
        for (size_t i = 0; i < count; i++) {
            far_span span = draw_span(i, shortest);
            memmove(model + span.to, model + span.from, span.length);
            spans[i] =
                (far_span){(uintptr_t)pool + span.to, (uintptr_t)pool + span.from, span.length};
        }
        far_copy_spans(spans, count, style);
        size_t wrong = bytes_differ_at(pool, model, POOL);
        check_that(wrong == POOL, "byte %zu of slot %zu is wrong", wrong % SLOT, wrong / SLOT);
    }
}

static void cached_spans_of_any_length_and_alignment_arrive(void)
{
    check_style(FAR_COPY_CACHED);
}

static void streamed_spans_of_any_length_and_alignment_arrive(void)
{
    check_style(FAR_COPY_STREAMED);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {TEST(cached_spans_of_any_length_and_alignment_arrive),
                                      TEST(streamed_spans_of_any_length_and_alignment_arrive)};
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
