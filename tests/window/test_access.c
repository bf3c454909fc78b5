/* Put, get, atomics and flushes, on each kind of window and over mixed paths. */
#include "window/ranks.h"

#include "harness/buffer.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>

enum flavor { OVER_MEMORY, ALLOCATED, DYNAMIC, FLAVORS };

/* A window of any kind, with the offset at which each rank's memory begins. */
struct fixture {
    far_window *window;
    enum flavor flavor;
    uint8_t *memory;
    uint64_t bases[8];
};

static struct fixture open_fixture(rank *self, enum flavor flavor, size_t length)
{
    struct fixture fixture = {.flavor = flavor};
    void *memory = flavor == ALLOCATED ? NULL : calloc(1, length);
    if (flavor == OVER_MEMORY) {
        check_ok(far_window_create(self->world, memory, length, &fixture.window));
    } else if (flavor == ALLOCATED) {
        check_ok(far_window_allocate(self->world, length, &memory, &fixture.window));
    } else {
        uint64_t address = (uintptr_t)memory;
        check_ok(far_window_create_dynamic(self->world, &fixture.window));
        check_ok(far_window_attach(fixture.window, memory, length));
        check_ok(far_group_allgather(self->world, &address, fixture.bases, sizeof address));
    }
    fixture.memory = memory;
    return fixture;
}

static void close_fixture(struct fixture *fixture)
{
    check_ok(far_window_free(fixture->window));
    if (fixture->flavor != ALLOCATED)
        free(fixture->memory);
}

/* ---- Put and get ---- */

static uint8_t pattern(uint32_t writer, size_t at)
{
    return (uint8_t)(at * 7 + at / 253 + writer + 1);
}

static void pass_around(rank *self, struct fixture *fixture, size_t length)
{
    enum { OFFSET = 3 };
    uint32_t right = (self->number + 1) % self->size;
    uint32_t left = (self->number + self->size - 1) % self->size;
    uint8_t *origin = malloc(length + 1);
    uint8_t *seen = calloc(1, OFFSET + length + 1);
    check(origin && seen);
    bytes_copy(fixture->memory, seen, OFFSET + length + 1);
    for (size_t at = 0; at < length; at++)
        origin[at] = pattern(self->number, at);
    check_ok(far_window_fence(fixture->window));

    check_ok(far_window_put(fixture->window, origin, length, right, fixture->bases[right] + OFFSET,
                            NULL));
    check_ok(far_window_flush_local(fixture->window, right));
    memset(origin, 0, length + 1);
    check_ok(far_window_fence(fixture->window));
    bytes_copy(seen, fixture->memory, OFFSET + length + 1);
    check(!seen[OFFSET - 1] && !seen[OFFSET + length]);
    for (size_t at = 0; at < length; at++)
        check(seen[OFFSET + at] == pattern(left, at));

    far_request *request = NULL;
    check_ok(far_window_get(fixture->window, origin, length, right, fixture->bases[right] + OFFSET,
                            &request));
    check_ok(far_request_wait(request, FAR_FOREVER));
    check_ok(far_request_wait(request, 0));
    check_ok(far_request_release(request));
    for (size_t at = 0; at < length; at++)
        check(origin[at] == pattern(self->number, at));
    check(!origin[length]);
    check_ok(far_window_fence(fixture->window));
    free(origin);
    free(seen);
}

static void pass_every_length(rank *self)
{
    static const size_t lengths[] = {0, 1, 8, 4097, 16384, 16385, 300000, (3 << 20) + 5};
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++) {
        struct fixture fixture = open_fixture(self, flavor, 4 << 20);
        for (size_t i = 0; i < FAR_COUNT(lengths); i++)
            pass_around(self, &fixture, lengths[i]);
        close_fixture(&fixture);
    }
}

static void puts_and_gets_move_every_length(void)
{
    ranks_run(1, default_paths, pass_every_length);
    ranks_run(2, default_paths, pass_every_length);
    ranks_run(4, mixed_paths, pass_every_length);
}

static void put_from_across_the_edge(rank *self)
{
    enum { HALF = 40000 };
    static uint8_t memory[2][3 * HALF];
    uint8_t *own = memory[self->number];
    far_window *window = NULL;
    for (size_t at = 0; at < sizeof memory[0]; at++)
        own[at] = pattern(self->number, at);
    check_ok(far_window_create(self->world, own, 2 * HALF, &window));
    if (self->number == 0)
        check_ok(far_window_put(window, own + HALF, 2 * HALF, 1, 0, NULL));
    check_ok(far_window_free(window));
    for (size_t at = 0; self->number == 1 && at < 2 * HALF; at++)
        check(own[at] == pattern(0, HALF + at));
}

static void an_origin_may_lie_partly_in_a_window(void)
{
    ranks_run(2, default_paths, put_from_across_the_edge);
}

/* ---- Atomics ---- */

#define CHECK_REDUCTION(fixture, target, c_type, type, reduction, before, operand, after)          \
    do {                                                                                           \
        c_type given_[] = {(before), (operand), (after)};                                          \
        check_reduction((fixture), (target), (type), (reduction), given_, sizeof(c_type));         \
    } while (0)

static void check_reduction(const struct fixture *fixture, uint32_t target, far_type type,
                            far_reduction reduction, const void *values, size_t width)
{
    const char *before = values;
    const char *operand = before + width;
    const char *after = operand + width;
    uint64_t offset = fixture->bases[target] + 8;
    uint64_t result = 0;
    check_ok(far_window_swap(fixture->window, before, &result, type, target, offset));
    check_ok(far_window_fetch_and_op(fixture->window, operand, &result, type, reduction, target,
                                     offset));
    check_that(memcmp(&result, before, width) == 0, "type %d, reduction %d", type, reduction);
    check_ok(far_window_swap(fixture->window, before, &result, type, target, offset));
    check_that(memcmp(&result, after, width) == 0, "type %d, reduction %d", type, reduction);

    check_ok(far_window_accumulate(fixture->window, operand, 1, type, reduction, target, offset));
    check_ok(far_window_flush(fixture->window, target));
    check_ok(
        far_window_fetch_and_op(fixture->window, NULL, &result, type, FAR_KEEP, target, offset));
    check_that(memcmp(&result, after, width) == 0, "type %d, reduction %d", type, reduction);
}

static void check_comparisons(const struct fixture *fixture, uint32_t target)
{
    uint64_t offset = fixture->bases[target] + 16;
    uint64_t wide = 1;
    uint32_t narrow = 1;
    far_window *window = fixture->window;
    check_ok(far_window_compare_and_swap(window, &(uint64_t){0}, &(uint64_t){UINT64_MAX}, &wide,
                                         FAR_UINT64, target, offset));
    check(wide == 0);
    check_ok(far_window_compare_and_swap(window, &(uint64_t){UINT32_MAX}, &(uint64_t){5}, &wide,
                                         FAR_UINT64, target, offset));
    check(wide == UINT64_MAX);
    check_ok(far_window_compare_and_swap(window, &(int32_t){-1}, &(int32_t){7}, &narrow, FAR_INT32,
                                         target, offset + 4));
    check(narrow == UINT32_MAX);
    check_ok(far_window_fetch_and_op(window, NULL, &wide, FAR_UINT64, FAR_KEEP, target, offset));
    check(wide == 0x7ffffffff);
}

static void reduce_every_way(rank *self)
{
    uint32_t right = (self->number + 1) % self->size;
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++) {
        struct fixture fixture = open_fixture(self, flavor, 64);
        CHECK_REDUCTION(&fixture, right, int32_t, FAR_INT32, FAR_SUM, INT32_MAX, 1, INT32_MIN);
        CHECK_REDUCTION(&fixture, right, int32_t, FAR_INT32, FAR_PRODUCT, -3, 5, -15);
        CHECK_REDUCTION(&fixture, right, int32_t, FAR_INT32, FAR_MINIMUM, 3, -5, -5);
        CHECK_REDUCTION(&fixture, right, uint32_t, FAR_UINT32, FAR_MAXIMUM, 3, UINT32_MAX,
                        UINT32_MAX);
        CHECK_REDUCTION(&fixture, right, uint32_t, FAR_UINT32, FAR_AND, 12, 10, 8);
        CHECK_REDUCTION(&fixture, right, float, FAR_FLOAT, FAR_SUM, 1.5F, 0.25F, 1.75F);
        CHECK_REDUCTION(&fixture, right, float, FAR_FLOAT, FAR_MINIMUM, -1.0F, -2.0F, -2.0F);
        uint32_t beside = 1;
        check_ok(far_window_fetch_and_op(fixture.window, NULL, &beside, FAR_UINT32, FAR_KEEP, right,
                                         fixture.bases[right] + 12));
        check(beside == 0);
        CHECK_REDUCTION(&fixture, right, int64_t, FAR_INT64, FAR_MAXIMUM, -3, 2, 2);
        CHECK_REDUCTION(&fixture, right, int64_t, FAR_INT64, FAR_SUM, UINT32_MAX, 1, 1LL << 32);
        CHECK_REDUCTION(&fixture, right, uint64_t, FAR_UINT64, FAR_MINIMUM, UINT64_MAX, 2, 2);
        CHECK_REDUCTION(&fixture, right, uint64_t, FAR_UINT64, FAR_OR, 12, 1ULL << 40,
                        (1ULL << 40) + 12);
        CHECK_REDUCTION(&fixture, right, uint64_t, FAR_UINT64, FAR_XOR, 12, 10, 6);
        CHECK_REDUCTION(&fixture, right, uint64_t, FAR_UINT64, FAR_REPLACE, 12, 10, 10);
        CHECK_REDUCTION(&fixture, right, double, FAR_DOUBLE, FAR_PRODUCT, 1.5, -4.0, -6.0);
        CHECK_REDUCTION(&fixture, right, double, FAR_DOUBLE, FAR_MAXIMUM, -1.0, -2.0, -1.0);
        check_comparisons(&fixture, right);
        close_fixture(&fixture);
    }
}

static void each_reduction_gives_its_value(void)
{
    ranks_run(4, mixed_paths, reduce_every_way);
}

static void accumulate_vectors(rank *self)
{
    enum { COUNT = 20000 };
    struct fixture fixture = open_fixture(self, ALLOCATED, COUNT * sizeof(double));
    double *operands = calloc(COUNT, sizeof *operands);
    check(operands);
    for (size_t i = 0; i < COUNT; i++)
        operands[i] = (double)i;
    check_ok(far_window_accumulate(fixture.window, operands, COUNT, FAR_DOUBLE, FAR_SUM, 0, 0));
    memset(operands, 0, COUNT * sizeof *operands);
    check_ok(far_window_fence(fixture.window));
    bytes_copy(operands, fixture.memory, COUNT * sizeof *operands);
    for (size_t i = 0; self->number == 0 && i < COUNT; i++)
        check(operands[i] == (double)(i * self->size));
    free(operands);
    close_fixture(&fixture);
}

/* Long sums, which start and end at any word, race with sums on single words. */
static void sum_ranges_and_words(rank *self)
{
    enum { WORDS = 11 };
    struct fixture fixture = open_fixture(self, ALLOCATED, WORDS * sizeof(uint64_t));
    uint64_t words[WORDS];
    uint64_t rounds = test_rounds(2000);
    await_direct(fixture.window, 0);
    ranks_meet(self);
    for (uint64_t i = 0; i < WORDS; i++)
        words[i] = UINT64_MAX - i;
    for (uint64_t round = 0; round < rounds; round++)
        for (uint64_t first = 0, count; first < WORDS; first += count) {
            count = self->number ? test_between(1, WORDS - first) : 1;
            check_ok(far_window_accumulate(fixture.window, words + first, count, FAR_UINT64,
                                           FAR_SUM, 0, 8 * first));
        }
    check_ok(far_window_fence(fixture.window));
    bytes_copy(words, fixture.memory, sizeof words);
    for (uint64_t i = 0; self->number == 0 && i < WORDS; i++)
        check(words[i] == (UINT64_MAX - i) * rounds * self->size);
    close_fixture(&fixture);
}

static void long_accumulates_add_up(void)
{
    ranks_run(3, default_paths, sum_ranges_and_words);
    ranks_run(4, mixed_paths, accumulate_vectors);
}

enum { ADDERS = 4 };

static unsigned additions;

static void add_to_counter(unsigned number, void *shared)
{
    const struct fixture *fixture = shared;
    far_window *window = fixture->window;
    uint64_t offset = fixture->bases[0];
    uint64_t one = 1;
    uint64_t last = 0;
    for (unsigned i = 0; i < additions; i++) {
        uint64_t seen = 0;
        if ((i + number) % 3 == 0) {
            check_ok(far_window_accumulate(window, &one, 1, FAR_UINT64, FAR_SUM, 0, offset));
            continue;
        }
        uint64_t next = last + 1;
        check_ok(far_window_compare_and_swap(window, &last, &next, &seen, FAR_UINT64, 0, offset));
        if (seen != last)
            check_ok(far_window_fetch_and_op(window, &one, &seen, FAR_UINT64, FAR_SUM, 0, offset));
        check(seen >= last);
        last = seen + 1;
    }
}

static void count_together(rank *self)
{
    for (enum flavor flavor = 0; flavor < FLAVORS; flavor++) {
        struct fixture fixture = open_fixture(self, flavor, 8);
        _Atomic uint64_t *counter = (void *)fixture.memory;
        if (flavor == ALLOCATED && self->number % 4 == 0)
            await_direct(fixture.window, 0);
        check_ok(far_window_fence(fixture.window));
        for (unsigned i = 0; self->number == 0 && i < additions; i++, test_sleep(1000))
            atomic_fetch_add(counter, 1);
        test_threads(ADDERS, add_to_counter, &fixture); /* they exit with operations in flight */
        check_ok(far_window_fence(fixture.window));
        check(self->number != 0 || *counter == (uint64_t)additions * (self->size * ADDERS + 1));
        close_fixture(&fixture);
    }
}

static void eight_ranks_of_four_threads_count_exactly_over_mixed_paths(void)
{
    additions = test_rounds(450);
    ranks_run(8, mixed_paths, count_together);
}

/* ---- Flushes ---- */

enum { PUTTERS = 8, PUTS = 600 };

static void put_and_exit(unsigned number, void *shared)
{
    static const uint8_t mark = 1;
    const struct fixture *fixture = shared;
    for (size_t i = 0; i < PUTS; i++)
        check_ok(far_window_put(fixture->window, &mark, 1, 1, number * PUTS + i, NULL));
}

static void flush_for_others(rank *self)
{
    struct fixture fixture = open_fixture(self, OVER_MEMORY, PUTTERS * PUTS);
    if (self->number == 0) {
        test_threads(PUTTERS, put_and_exit, &fixture);
        check_ok(far_window_flush(fixture.window, 1));
    }
    ranks_meet(self);
    uint8_t seen[PUTTERS * PUTS];
    bytes_copy(seen, fixture.memory, sizeof seen);
    for (size_t at = 0; self->number == 1 && at < sizeof seen; at++)
        check(seen[at] == 1);
    close_fixture(&fixture);
}

static void a_flush_covers_threads_that_have_exited(void)
{
    ranks_run(2, default_paths, flush_for_others);
    ranks_run(2, tcp_paths, flush_for_others);
}

static void flush_and_fail(unsigned number, void *window)
{
    (void)number;
    check_error(far_window_flush(window, FAR_ALL_RANKS), FAR_ERR_STALE, "rank 1");
    check_ok(far_window_flush(window, FAR_ALL_RANKS));
}

static void put_into_a_released_window(rank *self)
{
    uint64_t word = 0;
    far_window *window = NULL;
    check_ok(far_window_create(self->world, &word, sizeof word, &window));
    if (self->number == 1)
        check_ok(far_window_release(window));
    ranks_meet(self);
    if (self->number == 0) {
        for (int i = 0; i < 1000; i++)
            check_ok(far_window_put(window, "12345678", 8, 1, 0, NULL));
        check_ok(far_window_flush(window, 0));
        test_threads(1, flush_and_fail, window);
        check_status(far_window_flush(window, 1), FAR_ERR_STALE);
        check_ok(far_window_flush(window, 1));
        check_error(far_window_free(window), FAR_ERR_PEER_LOST, "released");
    }
    ranks_meet(self);
    check(word == 0);
}

static void a_failure_reaches_the_thread_that_began_the_operation(void)
{
    ranks_run(2, default_paths, put_into_a_released_window);
    ranks_run(2, tcp_paths, put_into_a_released_window);
}

/* ---- Dynamic windows ---- */

static void attach_and_detach(rank *self)
{
    static uint64_t words[2][4];
    uint32_t other = 1 - self->number;
    uint64_t *own = memset(words[self->number], 0, sizeof words[0]);
    uint64_t theirs = (uintptr_t)words[other];
    uint64_t value = 7;
    far_window *window = NULL;
    check_ok(far_window_create_dynamic(self->world, &window));
    check_ok(far_window_flush(window, FAR_ALL_RANKS));
    check_ok(far_window_flush_local(window, other));
    check_ok(far_window_free(window));

    check_ok(far_window_create_dynamic(self->world, &window));
    check_error(far_window_put(window, &value, 8, other, theirs, NULL), FAR_ERR_RANGE, "attached");
    for (int round = 0; round < 2; round++) {
        ranks_meet(self);
        check_ok(far_window_attach(window, own, 16));
        check_ok(far_window_attach(window, own + 2, 16));
        check_error(far_window_attach(window, own + 1, 16), FAR_ERR_BUSY, "overlaps");
        ranks_meet(self);
        check_ok(far_window_accumulate(window, &value, 1, FAR_UINT64, FAR_SUM, other, theirs + 24));
        check_status(far_window_put(window, words, 32, other, theirs + 8, NULL), FAR_ERR_RANGE);
        check_ok(far_window_fence(window));
        check_error(far_window_detach(window, own + 1), FAR_ERR_NOT_FOUND, "attached");
        check_ok(far_window_detach(window, own + 2));
        check_ok(far_window_detach(window, own));
        ranks_meet(self);
        check_ok(far_window_get(window, &value, 8, other, theirs + 24, NULL));
        check_error(far_window_flush(window, other), FAR_ERR_RANGE, "attached");
        check_status(far_window_swap(window, &value, &value, FAR_UINT64, other, theirs),
                     FAR_ERR_RANGE);
    }
    check_ok(far_window_free(window));
    check(own[0] == 0 && own[1] == 0 && own[2] == 0 && own[3] == 14);
}

static void a_dynamic_window_reaches_only_what_is_attached(void)
{
    ranks_run(2, default_paths, attach_and_detach);
    ranks_run(2, tcp_paths, attach_and_detach);
}

/* Rank 0 remembers one range, which rank 1 then replaces with two. */
static void attach_anew(rank *self)
{
    enum { WORDS = 8192, HALF = WORDS / 2 };
    static uint64_t words[WORDS];
    uint64_t *got = test_memory(HALF, sizeof *got);
    uint64_t base = (uintptr_t)words;
    uint64_t one = 1;
    far_window *window = NULL;
    check_ok(far_window_create_dynamic(self->world, &window));
    if (self->number == 1)
        check_ok(far_window_attach(window, memset(words, 0, sizeof words), sizeof words));
    check_ok(far_window_fence(window));
    if (self->number == 0)
        check_ok(far_window_put(window, &one, 8, 1, base, NULL));
    check_ok(far_window_fence(window));
    if (self->number == 1) {
        check_ok(far_window_detach(window, words));
        check_ok(far_window_attach(window, words, sizeof words / 2));
        check_ok(far_window_attach(window, words + HALF, sizeof words / 2));
    }
    check_ok(far_window_fence(window));
    if (self->number == 0) {
        uint64_t before = calls_made(self);
        check_ok(far_window_fetch_and_op(window, &one, got, FAR_UINT64, FAR_SUM, 1, base));
        check(*got == 1);
        check_soon(calls_made(self) == before + 1);
        far_window_layout pair = {&(far_run){.length = 16, .count = 1}, 1, 1, 0};
        far_window_layout halves = {&(far_run){.length = 8, .count = 1}, 1, 2, sizeof words / 2};
        check_ok(
            far_window_put_strided(window, (uint64_t[]){5, 6}, &pair, 1, base + 8, &halves, NULL));
        check_ok(far_window_flush(window, 1));
        check_ok(far_window_get(window, got, sizeof words / 2, 1, base + sizeof words / 2, NULL));
    }
    check_ok(far_window_free(window));
    check(self->number ? words[0] == 2 && words[1] == 5 : got[0] == 0 && got[1] == 6);
}

static void a_known_range_takes_one_call_and_follows_what_is_attached(void)
{
    ranks_run(2, default_paths, attach_anew);
    ranks_run(2, tcp_paths, attach_anew);
}

/* Rank 1 has four adjacent ranges, with the first seam inside a word. Rank 0 works on the words
 * around that seam, and may remember the four as one. */
static void cross_seams(rank *self, size_t count, bool remembered)
{
    enum { WORDS = 1 << 16, MIDDLE = WORDS / 2 };
    static uint64_t words[WORDS];
    const size_t seams[] = {0, 8 * MIDDLE + 3, 8 * MIDDLE + 16, 8 * MIDDLE + 24, sizeof words};
    size_t first = MIDDLE - count / 2;
    size_t bytes = 8 * count;
    uint64_t at = (uintptr_t)&words[first];
    uint64_t *sent = test_memory(count, 8);
    uint64_t *got = test_memory(count, 8);
    test_random_bytes(sent, bytes);
    far_window *window = NULL;
    check_ok(far_window_create_dynamic(self->world, &window));
    if (self->number == 1)
        check_ok(far_window_attach(window, memset(words, 0, sizeof words), sizeof words));
    check_ok(far_window_fence(window));
    if (self->number == 0 && remembered)
        check_ok(far_window_get(window, got, 8, 1, at, NULL));
    check_ok(far_window_fence(window));
    if (self->number == 1) {
        check_ok(far_window_detach(window, words));
        for (size_t i = 0; i < 4; i++)
            check_ok(far_window_attach(window, (char *)words + seams[i], seams[i + 1] - seams[i]));
    }
    check_ok(far_window_fence(window));
    if (self->number == 0) {
        far_request *request = NULL;
        far_window_layout all = {&(far_run){.length = bytes, .count = 1}, 1, 1, 0};
        far_window_layout backwards = {&(far_run){.length = bytes / 2, .count = 1}, 1, 2,
                                       -(bytes / 2)};
        check_ok(far_window_put(window, sent, bytes, 1, at, NULL));
        check_ok(far_window_flush(window, 1));
        check_ok(
            far_window_get_strided(window, got, &all, 1, at + bytes / 2, &backwards, &request));
        check_ok(far_request_wait(request, FAR_FOREVER));
        check_ok(far_request_release(request));
        for (size_t i = 0; i < count; i++)
            check(got[i] == sent[(i + count / 2) % count]);
        check_ok(far_window_accumulate(window, sent, count, FAR_UINT64, FAR_SUM, 1, at));
        check_ok(far_window_flush(window, 1));
        check_ok(far_window_swap(window, &(uint64_t){0}, got, FAR_UINT64, 1, at + bytes / 2));
        check(*got == 2 * sent[count / 2]);
        sent[count / 2] = 0;
    }
    check_ok(far_window_fence(window));
    if (self->number == 1)
        check_ok(far_window_detach(window, (char *)words + seams[2]));
    check_ok(far_window_fence(window));
    if (self->number == 0) {
        far_status status = far_window_put(window, got, bytes, 1, at, NULL);
        check_status(status == FAR_OK ? far_window_flush(window, 1) : status, FAR_ERR_RANGE);
    }
    ranks_meet(self);
    check_ok(far_window_release(window));
    ranks_meet(self);
    for (size_t i = 0; self->number == 0 && i < WORDS; i++)
        check(words[i] == (i - first < count ? 2 * sent[i - first] : 0));
    ranks_meet(self);
}

static void cross_seams_in_each_way(rank *self)
{
    for (size_t count = 8; count <= 1 << 15; count *= 64) {
        cross_seams(self, count, false);
        cross_seams(self, count, true);
    }
}

static void an_operation_runs_on_into_adjacent_ranges(void)
{
    ranks_run(2, default_paths, cross_seams_in_each_way);
    ranks_run(2, tcp_paths, cross_seams_in_each_way);
}

/* The second block turns out to be detached when the first has begun. */
static void fail_halfway(rank *self)
{
    enum { BLOCK = 1 << 20 };
    static uint8_t blocks[2][BLOCK];
    uint8_t *got = test_memory(2, BLOCK);
    far_window *window = NULL;
    check_ok(far_window_create_dynamic(self->world, &window));
    if (self->number == 1)
        check_ok(far_window_attach(window, memset(blocks, 1, sizeof blocks), sizeof blocks));
    check_ok(far_window_fence(window));
    if (self->number == 0)
        check_ok(far_window_get(window, got, 1, 1, (uintptr_t)blocks, NULL));
    check_ok(far_window_fence(window));
    if (self->number == 1) {
        check_ok(far_window_detach(window, blocks));
        check_ok(far_window_attach(window, blocks, BLOCK));
    }
    check_ok(far_window_fence(window));
    far_window_layout halves = {&(far_run){.length = BLOCK - 1, .count = 1}, 1, 2, BLOCK};
    if (self->number == 0) {
        check_status(
            far_window_get_strided(window, got, &halves, 1, (uintptr_t)blocks, &halves, NULL),
            FAR_ERR_RANGE);
        check(got[BLOCK - 2] == 1 && got[BLOCK] == 0);
    }
    check_ok(far_window_free(window));
}

static void a_strided_get_that_fails_has_ended_when_it_returns(void)
{
    ranks_run(2, tcp_paths, fail_halfway);
}

/* ---- Small operations that travel together ---- */

static void put_a_burst(rank *self)
{
    enum { WORDS = 500 };
    _Atomic uint64_t *memory = test_memory(WORDS, sizeof *memory);
    uint64_t *words = test_memory(WORDS, sizeof *words);
    uint32_t other = 1 - self->number;
    far_window *window = NULL;
    check_ok(far_window_create(self->world, (void *)memory, WORDS * sizeof *memory, &window));
    uint64_t before = calls_made(self);
    for (uint64_t i = 0; i < WORDS; i++) {
        words[i] = i + 1;
        check_ok(far_window_put(window, &words[i], 8, other, 8 * i, NULL));
    }
    check_ok(far_window_flush(window, other));
    memset(words, 0, WORDS * sizeof *words);
    for (uint64_t i = 0; i < WORDS; i++)
        check_ok(far_window_get(window, &words[i], 8, other, 8 * i, NULL));
    check_ok(far_window_flush_local(window, other));
    check(calls_made(self) - before < WORDS / 2);
    for (uint64_t i = 0; i < WORDS; i++)
        check(words[i] == i + 1);
    check_ok(far_window_fence(window));

    /* Nothing flushes these. */
    far_window_layout word = {&(far_run){.length = 8, .count = 1}, 1, 1, 0};
    far_accumulation add = {sizeof add, FAR_UINT64, FAR_SUM, word, words, word, NULL, {0}};
    for (int i = 0; i < 10; i++)
        check_ok(far_window_accumulate_ordered(window, &add, other, 0, NULL));
    check_soon(atomic_load(memory) == 11);
    ranks_meet(self);
    for (int i = 0; i < 10; i++)
        check_ok(far_window_accumulate_ordered(window, &add, other, 0, NULL));
    check_ok(far_window_release(window));
}

static void small_operations_share_calls_and_leave_without_a_flush(void)
{
    ranks_run(2, default_paths, put_a_burst);
    ranks_run(2, tcp_paths, put_a_burst);
}

/* ---- Bad input ---- */

static void misuse(rank *self)
{
    far_window *window = NULL;
    void *memory = NULL;
    uint64_t word = 5;
    check_error(far_window_create(self->world, self->number ? &word : NULL, 8, &window),
                FAR_ERR_INVALID, self->number ? "rank 0" : "null");
    check_error(self->number ? far_window_create_dynamic(self->world, &window)
                             : far_window_create(self->world, &word, 8, &window),
                FAR_ERR_MISMATCH, "another kind");
    check(!window);

    check_ok(far_window_allocate(self->world, self->number ? 16 : 0, &memory, &window));
    check((memory != NULL) == (self->number == 1));
    check_error(far_window_put(window, &word, 8, 2, 0, NULL), FAR_ERR_RANGE, "rank 2");
    check_error(far_window_put(window, &word, 1, 0, 0, NULL), FAR_ERR_RANGE, "outside");
    check_error(far_window_put(window, &word, 8, 1, 9, NULL), FAR_ERR_RANGE, "outside");
    check_status(far_window_get(window, &word, 8, 1, UINT64_MAX - 3, NULL), FAR_ERR_RANGE);
    check_error(far_window_get(window, NULL, 8, 1, 0, NULL), FAR_ERR_INVALID, "null");
    check_error(far_window_swap(window, &word, &word, FAR_UINT64, 1, 4), FAR_ERR_INVALID,
                "aligned");
    check_error(far_window_swap(window, &word, &word, 0, 1, 0), FAR_ERR_INVALID, "far_type");
    check_error(far_window_accumulate(window, &word, 1, FAR_INT64, 99, 1, 0), FAR_ERR_INVALID,
                "far_reduction");
    check_error(far_window_accumulate(window, &word, 1, FAR_DOUBLE, FAR_XOR, 1, 0), FAR_ERR_INVALID,
                "integers");
    check_status(far_window_accumulate(window, &word, SIZE_MAX / 4, FAR_INT64, FAR_SUM, 1, 0),
                 FAR_ERR_RANGE);
    check_status(far_window_flush(window, 2), FAR_ERR_RANGE);
    check_error(far_window_attach(window, &word, 8), FAR_ERR_INVALID, "dynamic");
    check_ok(far_window_get(window, &word, 8, 1, 8, NULL));
    check_ok(far_window_fence(window));
    check(word == 0);
    check_ok(far_window_free(window));
}

static void bad_input_is_refused_and_leaves_the_window_usable(void)
{
    ranks_run(2, default_paths, misuse);
}

static int gather_alone(void *context, const void *own, void *all, size_t length)
{
    (void)context;
    memcpy(all, own, length);
    return 0;
}

static void handles_outlive_their_agent_and_die_in_a_child(void)
{
    node *self = node_start(NULL, "alone", NULL);
    far_group *group = NULL;
    far_window *window = NULL;
    far_window *second = NULL;
    void *memory = NULL;
    check_ok(far_group_create(self->agent, 0, 1, gather_alone, NULL, NULL, &group));
    check_ok(far_window_allocate(group, 64, &memory, &window));
    pid_t child = test_fork();
    if (child == 0) {
        check_status(far_window_put(window, "x", 1, 0, 0, NULL), FAR_ERR_FORKED);
        check_status(far_group_allgather(group, NULL, NULL, 0), FAR_ERR_FORKED);
        _Exit(0);
    }
    test_join(child);

    node_destroy(self);
    check_status(far_window_allocate(group, 64, &memory, &second), FAR_ERR_CLOSED);
    check_status(far_window_lock(window, 0, FAR_LOCK_SHARED), FAR_ERR_CLOSED);
    check_ok(far_group_release(group));
    check_ok(far_window_release(window));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(puts_and_gets_move_every_length),
        TEST(an_origin_may_lie_partly_in_a_window),
        TEST(each_reduction_gives_its_value),
        TEST(long_accumulates_add_up),
        TEST(eight_ranks_of_four_threads_count_exactly_over_mixed_paths),
        TEST(a_flush_covers_threads_that_have_exited),
        TEST(a_failure_reaches_the_thread_that_began_the_operation),
        TEST(a_dynamic_window_reaches_only_what_is_attached),
        TEST(a_known_range_takes_one_call_and_follows_what_is_attached),
        TEST(an_operation_runs_on_into_adjacent_ranges),
        TEST(a_strided_get_that_fails_has_ended_when_it_returns),
        TEST(small_operations_share_calls_and_leave_without_a_flush),
        TEST(bad_input_is_refused_and_leaves_the_window_usable),
        TEST(handles_outlive_their_agent_and_die_in_a_child),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
