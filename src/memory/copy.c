
#include <farcopy/backend/clock.h>
#include <farcopy/backend/copy.h>

#include <string.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

/* Sanitizer builds use memmove, because the sanitizers do not see streaming stores. */
#if defined(__x86_64__) && !defined(__SANITIZE_ADDRESS__) && !defined(__SANITIZE_THREAD__)
#define STREAMS 1
#else
#define STREAMS 0
#endif

#define LINE ((uint64_t)FAR_CACHE_LINE)

/* The hardware prefetcher cannot predict the next block, and needs a few misses to start following
 * a block. The head of each block is therefore prefetched this many blocks ahead. */
enum { PREFETCH_BLOCKS = 8, HEAD_BYTES = 256 };

/* Below this length, the partly written lines at the two ends cost more than streaming saves. */
enum { LEAST_STREAMED = 256 };

/* A block of about a page or more that is not interleaved also prefetches the line this far ahead,
 * which near the block's end lies in the next block. That gains a tenth at 4 KiB, and would lose as
 * much at 1 KiB. */
enum { PREFETCH_BYTES = 1024, LEAST_PREFETCHED = 3 * PREFETCH_BYTES };

/* Copying one block at a time leaves memory idle while the prefetcher starts up on each page, so
 * blocks of this length or more can be interleaved. Interleaving gains a third on some processors
 * and loses more than half on others, so each thread times both methods and uses the faster. */
enum { INTERLEAVED_SPANS = 4, LEAST_INTERLEAVED = 2048 };

/* The two methods alternate for the first few batches. After that the slower method gets one batch
 * in BATCHES_PER_TRIAL. */
enum { FIRST_TRIALS = 8, BATCHES_PER_TRIAL = 128, LEAST_TIMED = 32 * 1024 };

static inline void prefetch_head(uint64_t address, uint64_t length)
{
    uint64_t end = address + far_min(length, HEAD_BYTES);
    for (address -= address % LINE; address < end; address += LINE)
        __builtin_prefetch(far_pointer(address));
}

static inline void move(uint64_t to, uint64_t from, uint64_t length)
{
    memmove(far_pointer(to), far_pointer(from), length);
}

static void copy_cached(const far_span *spans, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        if (i + PREFETCH_BLOCKS < count) {
            prefetch_head(spans[i + PREFETCH_BLOCKS].from, spans[i + PREFETCH_BLOCKS].length);
            prefetch_head(spans[i + PREFETCH_BLOCKS].to, spans[i + PREFETCH_BLOCKS].length);
        }
        move(spans[i].to, spans[i].from, spans[i].length);
    }
}

#if STREAMS

/* A function of this type streams one cache line to an aligned address. */
typedef void line_streamer(uint64_t to, uint64_t from);

static inline void stream_line_sse2(uint64_t to, uint64_t from)
{
    for (uint64_t at = 0; at < LINE; at += sizeof(__m128i))
        _mm_stream_si128(far_pointer(to + at), _mm_loadu_si128(far_pointer(from + at)));
}

__attribute__((target("avx2"))) static inline void stream_line_avx2(uint64_t to, uint64_t from)
{
    for (uint64_t at = 0; at < LINE; at += sizeof(__m256i))
        _mm256_stream_si256(far_pointer(to + at), _mm256_loadu_si256(far_pointer(from + at)));
}

static inline bool suits_streaming(far_span span)
{
    return span.length >= LEAST_STREAMED && span.to - span.from >= span.length &&
           span.from - span.to >= span.length;
}

/* Copies the bytes before the destination's first whole line, and returns the rest of the span. */
static inline far_span align(far_span span)
{
    uint64_t head = -span.to % LINE;
    if (head)
        move(span.to, span.from, head);
    return (far_span){span.to + head, span.from + head, span.length - head};
}

/* Streams an aligned span from offset `at` on. `next` is the source address to prefetch from past
 * the span's end. */
__attribute__((always_inline)) static inline void
stream_rest(far_span span, uint64_t at, uint64_t next, line_streamer *stream_line)
{
    for (; span.length >= LEAST_PREFETCHED && at + LINE <= span.length; at += LINE) {
        uint64_t ahead = at + PREFETCH_BYTES;
        __builtin_prefetch(
            far_pointer(ahead < span.length ? span.from + ahead : next + (ahead - span.length)));
        stream_line(span.to + at, span.from + at);
    }
    for (; at + LINE <= span.length; at += LINE)
        stream_line(span.to + at, span.from + at);
    if (at < span.length)
        move(span.to + at, span.from + at, span.length - at);
}

static inline bool can_interleave(const far_span *spans)
{
    for (size_t i = 0; i < INTERLEAVED_SPANS; i++)
        if (spans[i].length < LEAST_INTERLEAVED || !suits_streaming(spans[i]))
            return false;
    return true;
}

/* Streams two lines of each span in turn, up to the length of the shortest span, and then the rest
 * of each. */
__attribute__((always_inline)) static inline void stream_interleaved(const far_span *spans,
                                                                     line_streamer *stream_line)
{
    far_span rest[INTERLEAVED_SPANS];
    uint64_t shortest = UINT64_MAX;
    for (size_t i = 0; i < INTERLEAVED_SPANS; i++) {
        rest[i] = align(spans[i]);
        shortest = far_min(shortest, rest[i].length);
    }
    uint64_t at = 0;
    for (; at + 2 * LINE <= shortest; at += 2 * LINE)
        for (size_t i = 0; i < INTERLEAVED_SPANS; i++) {
            stream_line(rest[i].to + at, rest[i].from + at);
            stream_line(rest[i].to + at + LINE, rest[i].from + at + LINE);
        }
    for (size_t i = 0; i < INTERLEAVED_SPANS; i++)
        stream_rest(rest[i], at, rest[i].from, stream_line);
}

static inline void prefetch_ahead(const far_span *spans, size_t count, size_t i)
{
    if (i + PREFETCH_BLOCKS < count)
        prefetch_head(spans[i + PREFETCH_BLOCKS].from, spans[i + PREFETCH_BLOCKS].length);
}

__attribute__((always_inline)) static inline void
stream_spans(const far_span *spans, size_t count, bool interleave, line_streamer *stream_line)
{
    for (size_t i = 0; i < count; i++) {
        prefetch_ahead(spans, count, i);
        if (!suits_streaming(spans[i])) {
            move(spans[i].to, spans[i].from, spans[i].length);
        } else if (spans[i].length < LEAST_INTERLEAVED) {
            /* Small blocks are a tenth slower if they share the next branch's code. */
            stream_rest(align(spans[i]), 0, spans[i].from, stream_line);
        } else if (!interleave || count - i < INTERLEAVED_SPANS || !can_interleave(spans + i)) {
            stream_rest(align(spans[i]), 0, spans[i + 1 < count ? i + 1 : i].from, stream_line);
        } else {
            for (size_t each = i + 1; each < i + INTERLEAVED_SPANS; each++)
                prefetch_ahead(spans, count, each);
            stream_interleaved(spans + i, stream_line);
            i += INTERLEAVED_SPANS - 1;
        }
    }
    _mm_sfence();
}

static void stream_sse2(const far_span *spans, size_t count, bool interleave)
{
    stream_spans(spans, count, interleave, stream_line_sse2);
}

__attribute__((target("avx2"))) static void stream_avx2(const far_span *spans, size_t count,
                                                        bool interleave)
{
    stream_spans(spans, count, interleave, stream_line_avx2);
}

static void stream(const far_span *spans, size_t count, bool interleave)
{
    if (__builtin_cpu_supports("avx2"))
        stream_avx2(spans, count, interleave);
    else
        stream_sse2(spans, count, interleave);
}

/* A thread's measurements for one range of block lengths. */
struct timings {
    uint64_t batches;
    uint64_t costs[2]; /* in nanoseconds a MiB: one block at a time, and interleaved */
};

static void copy_streamed(const far_span *spans, size_t count)
{
    static _Thread_local struct timings by_length[3]; /* below 8 KiB, below 64 KiB, and the rest */
    uint64_t bytes = 0;
    for (size_t i = 0;
         count >= INTERLEAVED_SPANS && spans->length >= LEAST_INTERLEAVED && i < count; i++)
        bytes += spans[i].length;
    if (bytes < LEAST_TIMED) {
        stream(spans, count, false);
        return;
    }
    struct timings *timings =
        &by_length[(bytes >= count * 8 * FAR_KIB) + (bytes >= count * 64 * FAR_KIB)];
    uint64_t batch = timings->batches++;
    bool trial = batch % BATCHES_PER_TRIAL == 0;
    bool interleave =
        batch < FIRST_TRIALS ? batch % 2 : (timings->costs[1] < timings->costs[0]) != trial;

    uint64_t began = far_now();
    stream(spans, count, interleave);
    uint64_t cost = (far_now() - began) * FAR_MIB / bytes;
    /* Page faults and preemption only ever add time, so a cost rises slowly and falls at once. */
    uint64_t *known = &timings->costs[interleave];
    *known = *known ? far_min(cost, *known + *known / 32) : cost;
}

const char *far_copy_instructions(void)
{
    return __builtin_cpu_supports("avx2") ? "AVX2" : "SSE2";
}

#else

/* Arm cores stop allocating cache lines by themselves when they see whole lines being written. */
static void copy_streamed(const far_span *spans, size_t count)
{
    copy_cached(spans, count);
}

const char *far_copy_instructions(void)
{
    return "memmove";
}

#endif

void far_copy_spans(const far_span *spans, size_t count, far_copy_style style)
{
    if (style == FAR_COPY_STREAMED)
        copy_streamed(spans, count);
    else
        copy_cached(spans, count);
}
