/* Operations with layouts, and the types and reductions of atomics. */
#include "window/ranks.h"

#include <complex.h>
#include <stdlib.h>
#include <string.h>

enum { LENGTH = 1 << 19, MAX_RUNS = 6 };

enum kind { ALLOCATED, CREATED, DYNAMIC, KINDS };

/* A window in which each rank has LENGTH bytes. A dynamic one has them attached as two halves. */
struct fixture {
    far_window *window;
    uint8_t *memory;
    uint32_t next;
    uint64_t base; /* the offset at which the next rank's bytes begin */
};

static struct fixture open_window(rank *self, enum kind kind)
{
    struct fixture fixture = {.next = (self->number + 1) % self->size};
    if (kind == ALLOCATED) {
        check_ok(
            far_window_allocate(self->world, LENGTH, (void **)&fixture.memory, &fixture.window));
        return fixture;
    }
    fixture.memory = test_memory(LENGTH, 1);
    if (kind == CREATED) {
        check_ok(far_window_create(self->world, fixture.memory, LENGTH, &fixture.window));
        return fixture;
    }
    uint64_t *bases = test_memory(self->size, sizeof *bases);
    check_ok(far_window_create_dynamic(self->world, &fixture.window));
    check_ok(far_window_attach(fixture.window, fixture.memory, LENGTH / 2));
    check_ok(far_window_attach(fixture.window, fixture.memory + LENGTH / 2, LENGTH / 2));
    check_ok(far_group_allgather(self->world, &fixture.memory, bases, sizeof *bases));
    fixture.base = bases[fixture.next];
    return fixture;
}

#define CONTIGUOUS(bytes) ((far_window_layout){&(far_run){.length = (bytes), .count = 1}, 1, 1, 0})

static far_status finish(far_window *window, far_request *request)
{
    if (!request)
        return far_window_flush_local(window, FAR_ALL_RANKS);
    far_status status = far_request_wait(request, FAR_FOREVER);
    check_ok(far_request_release(request));
    return status;
}

/* ---- Random layouts against a model that moves one byte at a time ---- */

struct shape {
    far_run runs[MAX_RUNS];
    far_window_layout layout;
    uint64_t base;
};

/* Makes a layout of 2 * `units` * `unit` bytes, whose blocks do not overlap. Each of its two
 * repetitions lies in one half of the memory, unless it is the simplest kind. */
static void make_shape(struct shape *shape, uint64_t units, uint64_t unit)
{
    bool backwards = test_between(0, 1);
    shape->base = backwards ? LENGTH / 2 : 0;
    shape->layout =
        (far_window_layout){shape->runs, 0, 2, backwards ? -(uint64_t)(LENGTH / 2) : LENGTH / 2};
    for (uint64_t at = test_between(0, 9); units;) {
        far_run *run = &shape->runs[shape->layout.run_count++];
        bool last = shape->layout.run_count == MAX_RUNS;
        uint64_t length = last ? units : test_magnitude(1, units);
        *run = (far_run){at, length * unit, 0, (length + test_between(0, 1)) * unit,
                         last ? 1 : test_between(0, units / length)};
        at += run->stride * run->count;
        units -= length * run->count;
        if (run->count && test_between(0, 3) == 0) {
            run->address = at - run->stride;
            run->stride = -run->stride;
        }
    }
}

static void list_offsets(const struct shape *shape, uint32_t *offsets)
{
    const far_window_layout *layout = &shape->layout;
    for (uint64_t turn = 0; turn < layout->count; turn++)
        for (const far_run *run = layout->runs; run < layout->runs + layout->run_count; run++)
            for (uint64_t block = 0; block < run->count; block++)
                for (uint64_t byte = 0; byte < run->length; byte++)
                    *offsets++ = (uint32_t)(shape->base + turn * layout->extent + run->address +
                                            block * run->stride + byte);
}

struct model {
    uint8_t target[LENGTH];
    uint8_t source[LENGTH];
    uint8_t result[LENGTH];
    uint8_t expected[LENGTH];
    uint32_t offsets[3][LENGTH / 2];
};

static void move_one_shape(const struct fixture *fixture, struct model *model)
{
    far_window *window = fixture->window;
    uint64_t unit = 4 * test_between(1, 2);
    uint64_t units = test_magnitude(1, LENGTH / 5 / unit);
    struct shape shapes[3];
    for (int i = 0; i < 3; i++) {
        make_shape(&shapes[i], units, unit);
        list_offsets(&shapes[i], model->offsets[i]);
    }
    uint64_t offset = fixture->base + shapes[0].base;
    const uint8_t *source = model->source + shapes[1].base;
    uint8_t *result = model->result + shapes[2].base;
    far_request *request = NULL;
    far_request **wanted = test_between(0, 1) ? &request : NULL;
    enum { PUT, GET, XOR } what = (unsigned)test_between(PUT, XOR);
    far_accumulation xor = {sizeof xor, FAR_UINT32,       FAR_XOR, shapes[0].layout,
                            source,     shapes[1].layout, result,  shapes[2].layout};
    bool locks = test_between(0, 3) == 0;
    if (locks)
        check_ok(far_window_lock_deferred(window, fixture->next, FAR_LOCK_EXCLUSIVE));
    if (what == PUT)
        check_ok(far_window_put_strided(window, source, &shapes[1].layout, fixture->next, offset,
                                        &shapes[0].layout, wanted));
    else if (what == GET)
        check_ok(far_window_get_strided(window, result, &shapes[2].layout, fixture->next, offset,
                                        &shapes[0].layout, wanted));
    else
        check_ok(far_window_accumulate_ordered(window, &xor, fixture->next, offset, wanted));
    check_ok(locks && !request ? far_window_unlock(window, fixture->next)
                               : finish(window, request));

    for (uint64_t i = 0; i < 2 * units * unit; i++) {
        uint8_t *target = &model->target[model->offsets[0][i]];
        if (what != PUT)
            model->expected[model->offsets[2][i]] = *target;
        if (what != GET)
            *target = (what == XOR ? *target : 0) ^ model->source[model->offsets[1][i]];
    }
    check(memcmp(model->result, model->expected, LENGTH) == 0);
    check_ok(locks && request ? far_window_unlock(window, fixture->next)
                              : far_window_flush(window, fixture->next));
}

static void move_shapes(rank *self)
{
    struct model *model = test_memory(1, sizeof *model);
    test_random_bytes(model->source, LENGTH);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct fixture fixture = open_window(self, kind);
        memset(model->target, 0, LENGTH);
        for (unsigned round = 0; round < test_rounds(45); round++)
            move_one_shape(&fixture, model);
        for (size_t at = 0; at < LENGTH; at += LENGTH / 2)
            check_ok(far_window_get(fixture.window, model->result + at, LENGTH / 2, fixture.next,
                                    fixture.base + at, NULL));
        check_ok(far_window_free(fixture.window));
        check(memcmp(model->result, model->target, LENGTH) == 0);
        memcpy(model->expected, model->result, LENGTH);
    }
}

static void random_layouts_move_the_right_bytes(void)
{
    ranks_run(1, default_paths, move_shapes);
    ranks_run(2, default_paths, move_shapes);
    ranks_run(2, tcp_paths, move_shapes);
}

/* ---- Types ---- */

static void check_reduction(const struct fixture *fixture, far_type type, far_reduction reduction,
                            size_t size, const void *before, const void *operand, void *after)
{
    static const uint64_t offsets[] = {64, 131};
    check(far_type_size(type) == size);
    for (size_t i = 0; i < FAR_COUNT(offsets); i++) {
        far_accumulation steps[] = {
            {sizeof *steps,
             type,
             FAR_REPLACE,
             CONTIGUOUS(size),
             before,
             CONTIGUOUS(size),
             NULL,
             {0}},
            {sizeof *steps,
             type,
             reduction,
             CONTIGUOUS(size),
             operand,
             CONTIGUOUS(size),
             NULL,
             {0}},
            {sizeof *steps,
             type,
             FAR_KEEP,
             CONTIGUOUS(size),
             NULL,
             {0},
             (char *)after + i * size,
             CONTIGUOUS(size)},
        };
        for (size_t step = 0; step < FAR_COUNT(steps); step++)
            check_ok(far_window_accumulate_ordered(fixture->window, &steps[step], fixture->next,
                                                   offsets[i], NULL));
    }
    check_ok(far_window_fetch_and_op(fixture->window, NULL, (char *)after + 2 * size, type,
                                     FAR_KEEP, fixture->next, offsets[0]));
    check_ok(far_window_flush_local(fixture->window, fixture->next));
}

/* NOLINTBEGIN(bugprone-macro-parentheses): the arguments are types */
#define NUMBER(c_type, type, reduction, before, operand, expected)                                 \
    do {                                                                                           \
        c_type got[3];                                                                             \
        check_reduction(fixture, type, reduction, sizeof *got, &(c_type){before},                  \
                        &(c_type){operand}, got);                                                  \
        check(got[0] == (expected) && got[1] == got[0] && got[2] == got[0]);                       \
    } while (0)

#define PAIR(value_type, location_type, type)                                                      \
    do {                                                                                           \
        struct {                                                                                   \
            value_type value;                                                                      \
            location_type location;                                                                \
        } low = {-2, 7}, high = {3, 9}, tie = {3, 8}, got[3];                                      \
        check_reduction(fixture, type, FAR_MINLOC, sizeof low, &high, &low, got);                  \
        check(got[0].value == -2 && got[0].location == 7 && got[1].location == 7);                 \
        check_reduction(fixture, type, FAR_MAXLOC, sizeof low, &high, &low, got);                  \
        check(got[0].value == 3 && got[0].location == 9 && got[1].value == 3);                     \
        check_reduction(fixture, type, FAR_MAXLOC, sizeof low, &high, &tie, got);                  \
        check(got[0].location == 8 && got[2].location == 8);                                       \
        check_reduction(fixture, type, FAR_MINLOC, sizeof low, &tie, &high, got);                  \
        check(got[1].location == 8);                                                               \
    } while (0)
/* NOLINTEND(bugprone-macro-parentheses) */

static void reduce_numbers(const struct fixture *fixture)
{
    NUMBER(int8_t, FAR_INT8, FAR_SUM, 127, 1, -128);
    NUMBER(int8_t, FAR_INT8, FAR_MINIMUM, 1, -1, -1);
    NUMBER(uint8_t, FAR_UINT8, FAR_MINIMUM, 1, 255, 1);
    NUMBER(int16_t, FAR_INT16, FAR_PRODUCT, -300, 300, -24464);
    NUMBER(uint16_t, FAR_UINT16, FAR_MAXIMUM, 1, 65535, 65535);
    NUMBER(int32_t, FAR_INT32, FAR_LOGICAL_AND, 2, 4, 1);
    NUMBER(uint32_t, FAR_UINT32, FAR_LOGICAL_OR, 0, 256, 1);
    NUMBER(int64_t, FAR_INT64, FAR_LOGICAL_XOR, 2, -4, 0);
    NUMBER(bool, FAR_BOOL, FAR_LOGICAL_XOR, false, true, true);
    NUMBER(__int128_t, FAR_INT128, FAR_PRODUCT, INT64_MIN, 4, (__int128_t)INT64_MIN * 4);
    NUMBER(double, FAR_DOUBLE, FAR_SUM, 0.5, 0.25, 0.75);
    NUMBER(long double, FAR_LONG_DOUBLE, FAR_SUM, 1, 0x1p-60L, 1 + 0x1p-60L);
    NUMBER(long double, FAR_LONG_DOUBLE, FAR_MAXIMUM, -1, -2, -1);
    NUMBER(float complex, FAR_FLOAT_COMPLEX, FAR_PRODUCT, 1 + 2 * I, 3 + 4 * I, -5 + 10 * I);
    NUMBER(double complex, FAR_DOUBLE_COMPLEX, FAR_SUM, 1 + 2 * I, 3 + 4 * I, 4 + 6 * I);
    NUMBER(long double complex, FAR_LONG_DOUBLE_COMPLEX, FAR_PRODUCT, I, I, -1);

    /* In binary128, 1 + 1 is 2. A complex number is a pair of them. */
    const uint64_t one[4] = {0, UINT64_C(0x3fff) << 48};
    uint64_t got[12];
    check_reduction(fixture, FAR_FLOAT128, FAR_SUM, 16, one, one, got);
    check(got[0] == 0 && got[1] == UINT64_C(0x4000) << 48);
    check_reduction(fixture, FAR_FLOAT128_COMPLEX, FAR_SUM, 32, one, one, got);
    check(got[1] == UINT64_C(0x4000) << 48 && got[3] == 0);
}

static void reduce_pairs(const struct fixture *fixture)
{
    PAIR(int16_t, int32_t, FAR_INT16_INT32);
    PAIR(int32_t, int32_t, FAR_INT32_INT32);
    PAIR(int64_t, int32_t, FAR_INT64_INT32);
    PAIR(float, int32_t, FAR_FLOAT_INT32);
    PAIR(double, int32_t, FAR_DOUBLE_INT32);
    PAIR(long double, int32_t, FAR_LONG_DOUBLE_INT32);
    PAIR(float, float, FAR_FLOAT_FLOAT);
    PAIR(double, double, FAR_DOUBLE_DOUBLE);

    /* The upper half of the first word is padding, in the target and in the result. */
    uint32_t pair[2] = {0x11110001, 2};
    uint32_t got[6] = {0x33330000, 0, 0x33330000};
    check_ok(far_window_put(fixture->window, (uint32_t[]){0x22220000}, 4, fixture->next, 64, NULL));
    check_ok(far_window_flush(fixture->window, fixture->next));
    check_reduction(fixture, FAR_INT16_INT32, FAR_REPLACE, 8, pair, pair, got);
    check(got[0] == 0x33330001 && got[2] == 0x33330001 && got[4] == 0x22220001);
}

static void compare_small_and_unaligned(const struct fixture *fixture)
{
    uint16_t old = 9;
    for (uint16_t turn = 0; turn < 3; turn++) {
        check_ok(far_window_compare_and_swap(fixture->window, &(uint16_t){0}, &(uint16_t){5}, &old,
                                             FAR_UINT16, fixture->next, 1002));
        check(old == (turn ? 5 : 0));
        check_ok(far_window_compare_and_swap_unaligned(
            fixture->window, &turn, &(uint16_t){turn + 1}, &old, FAR_UINT16, fixture->next, 1023));
        check(old == turn);
    }
}

static void reduce_each_type(rank *self)
{
    for (enum kind kind = ALLOCATED; kind <= CREATED; kind++) {
        struct fixture fixture = open_window(self, kind);
        reduce_numbers(&fixture);
        reduce_pairs(&fixture);
        compare_small_and_unaligned(&fixture);
        check_ok(far_window_free(fixture.window));
    }
}

static void each_type_reduces_as_c_does(void)
{
    ranks_run(2, default_paths, reduce_each_type);
}

/* ---- Order and atomicity ---- */

enum { WIDE_OFFSET = 4096, COUNT = 100 };

/* Each rank replaces a word of its own with rising values, and all add to the same wide elements.
 */
static void accumulate_together(rank *self)
{
    struct fixture fixture = open_window(self, ALLOCATED);
    uint64_t rounds = test_rounds(900);
    uint64_t *seen = test_memory(rounds, sizeof *seen);
    double complex ones[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        ones[i] = 1 + I;
    far_accumulation add = {sizeof add, FAR_DOUBLE_COMPLEX,      FAR_SUM, CONTIGUOUS(sizeof ones),
                            ones,       CONTIGUOUS(sizeof ones), NULL,    {0}};
    for (uint64_t round = 0; round < rounds; round++) {
        uint64_t value = round + 1;
        far_accumulation swap = {sizeof swap, FAR_UINT64,    FAR_REPLACE,  CONTIGUOUS(8),
                                 &value,      CONTIGUOUS(8), &seen[round], CONTIGUOUS(8)};
        check_ok(far_window_accumulate_ordered(fixture.window, &swap, 0, self->number * UINT64_C(8),
                                               NULL));
        if (round % 10 == 0)
            check_ok(far_window_accumulate_ordered(fixture.window, &add, 0, WIDE_OFFSET, NULL));
        if (test_between(0, 50) == 0) {
            check_ok(far_window_fetch_and_op(fixture.window, NULL, &value, FAR_UINT64, FAR_KEEP, 0,
                                             self->number * UINT64_C(8)));
            check(value == round + 1);
        }
    }
    check_ok(far_window_fence(fixture.window));
    for (uint64_t round = 0; round < rounds; round++)
        check(seen[round] == round);
    uint64_t additions = (rounds + 9) / 10 * self->size;
    memcpy(ones, fixture.memory + WIDE_OFFSET, sizeof ones);
    for (size_t i = 0; self->number == 0 && i < COUNT; i++)
        check(ones[i] == (double)additions * (1 + I));
    check_ok(far_window_free(fixture.window));
}

static void accumulates_keep_their_order_and_lose_nothing(void)
{
    ranks_run(4, mixed_paths, accumulate_together);
}

static void accumulate_on_a_thread(unsigned number, void *shared)
{
    const struct fixture *fixture = shared;
    uint64_t one = 1;
    uint64_t last = 0;
    for (unsigned round = 0; round < 200; round++) {
        uint64_t old = 0;
        far_accumulation add = {sizeof add, FAR_UINT64,    FAR_SUM, CONTIGUOUS(8),
                                &one,       CONTIGUOUS(8), &old,    CONTIGUOUS(8)};
        check_ok(far_window_accumulate_ordered(fixture->window, &add, fixture->next, 0, NULL));
        check_ok(far_window_flush_local(fixture->window, number ? fixture->next : FAR_ALL_RANKS));
        check(old >= last);
        last = old + 1;
    }
}

static void accumulate_on_threads(rank *self)
{
    struct fixture fixture = open_window(self, CREATED);
    test_threads(3, accumulate_on_a_thread, &fixture);
    check_ok(far_window_free(fixture.window));
    check(*(uint64_t *)(void *)fixture.memory == 600);
}

static void threads_share_a_batch(void)
{
    ranks_run(2, default_paths, accumulate_on_threads);
}

/* ---- Bad input ---- */

static void refuse_layouts(rank *self)
{
    uint64_t words[4] = {1, 1, 1, 1};
    far_window_layout two = CONTIGUOUS(16);
    for (enum kind kind = 0; kind < KINDS; kind++) {
        struct fixture fixture = open_window(self, kind);
        far_window *window = fixture.window;
        const far_window_layout outside[] = {
            {&(far_run){0, 8, 0, LENGTH, 2}, 1, 1, 0},
            {&(far_run){0, 8, 0, -UINT64_C(8), 2}, 1, 1, 0},
            {&(far_run){0, 8, 0, 0, 1}, 1, 2, LENGTH - 7},
            {&(far_run){0, 8, 0, UINT64_C(1) << 63, 2}, 1, 1, 0},
            {&(far_run){0, 8, 0, 8, UINT64_C(1) << 62}, 1, 8, 0},
        };
        for (size_t i = 0; i < FAR_COUNT(outside); i++)
            check_status(far_window_put_strided(window, words, &two, fixture.next, fixture.base,
                                                &outside[i], NULL),
                         FAR_ERR_RANGE);
        check_error(far_window_put_strided(window, words, &CONTIGUOUS(8), 0, 0, &two, NULL),
                    FAR_ERR_INVALID, "8 bytes");
        check_error(far_window_get_strided(window, NULL, &two, 0, 0, &two, NULL), FAR_ERR_INVALID,
                    "null");
        check_error(far_window_get_strided(window, words, NULL, 0, 0, &two, NULL), FAR_ERR_INVALID,
                    "null");
        check_status(far_window_get_strided(window, words, &two, 2, 0, &two, NULL), FAR_ERR_RANGE);
        check_ok(far_window_put_strided(window, NULL, &CONTIGUOUS(0), 0, 0, &(far_window_layout){0},
                                        NULL));

        far_accumulation add = {
            sizeof add, FAR_UINT64, FAR_SUM, {&(far_run){0, 4, 0, 8, 4}, 1, 1, 0},
            words,      two,        NULL,    {0}};
        check_error(far_window_accumulate_ordered(window, &add, 0, 0, NULL), FAR_ERR_INVALID,
                    "whole");
        add.reduction = FAR_MINLOC;
        check_error(far_window_accumulate_ordered(window, &add, 0, 0, NULL), FAR_ERR_INVALID,
                    "pairs");
        check_error(far_window_compare_and_swap(window, words, words, words, FAR_INT128, 0, 0),
                    FAR_ERR_INVALID, "8 bytes");
        check_ok(far_window_fence(window));
        check(fixture.memory[0] == 0);
        check_ok(far_window_free(window));
    }
}

static void a_bad_layout_moves_nothing(void)
{
    ranks_run(2, default_paths, refuse_layouts);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(random_layouts_move_the_right_bytes),
        TEST(each_type_reduces_as_c_does),
        TEST(accumulates_keep_their_order_and_lose_nothing),
        TEST(threads_share_a_batch),
        TEST(a_bad_layout_moves_nothing),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
