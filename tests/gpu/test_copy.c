/* The copy kernel, pins and staging, below the level of agents. */
#include "gpu/device.h"
#include "memory/gpu_copy.h"
#include "memory/staging.h"

#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/gpu_move.h>

#include <setjmp.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include <cmocka.h>

#define POOL (48 * FAR_MIB)

static uint8_t *noise;
static uint8_t *expected;
static uint8_t *seen;
static uint64_t seed = 1;

static uint64_t draw(uint64_t below)
{
    seed = seed * 6364136223846793005U + 1442695040888963407U;
    return (seed >> 24) % below;
}

static far_status await(far_gpu_copy *copy)
{
    far_status status;
    while ((status = far_gpu_copy_test(copy)) == FAR_PENDING)
        continue;
    return status;
}

typedef struct move {
    uint64_t to;
    uint64_t from;
    uint64_t length;
} move;

/* Copies between two pools of `span` bytes, and compares all of the destination, gaps included. */
static void check_moves(gpu_memory to_memory, gpu_memory from_memory, uint64_t multiprocessors,
                        const move *moves, size_t count, size_t span)
{
    uint8_t *to = gpu_allocate(0, to_memory, span);
    uint8_t *from = gpu_allocate(0, from_memory, span);
    memset(expected, 0xa5, span);
    gpu_copy(to, expected, span);
    gpu_copy(from, noise, span);

    bool host = to_memory == GPU_PINNED || from_memory == GPU_PINNED;
    far_gpu_plan plan = {.multiprocessors = multiprocessors,
                         .link = host ? FAR_GPU_LINK_PCIE : FAR_GPU_LINK_NONE,
                         .outward = to_memory == GPU_PINNED,
                         .pieces = count};
    far_gpu_copy *copy = NULL;
    assert_int_equal(far_gpu_copy_begin(&plan, &copy), FAR_OK);
    for (const move *each = moves; each < moves + count; each++) {
        far_gpu_copy_add(copy, (uintptr_t)to + each->to, (uintptr_t)from + each->from,
                         each->length);
        memcpy(expected + each->to, noise + each->from, each->length);
    }
    far_gpu_copy_start(copy);
    assert_int_equal(await(copy), FAR_OK);
    gpu_copy(seen, to, span);
    assert_true(memcmp(seen, expected, span) == 0);
    gpu_free(to);
    gpu_free(from);
}

static void every_alignment_and_short_length(void **state)
{
    (void)state;
    enum { LENGTHS = 72, COUNT = 16 * 16 * LENGTHS, SLOT = 128 };
    static move moves[COUNT];
    for (uint64_t i = 0; i < COUNT; i++)
        moves[i] = (move){i * SLOT + i % 16, i * SLOT + i / 16 % 16, 1 + i / 256};
    check_moves(GPU_PLAIN, GPU_PLAIN, FAR_OFF, moves, COUNT, (size_t)COUNT * SLOT);
}

/* Under compute-sanitizer this shows that no byte outside an allocation is read. */
static void blocks_that_fill_their_allocation(void **state)
{
    (void)state;
    for (uint64_t skew = 0; skew < 6; skew++) {
        move at_end = {0, skew, 4099};
        move at_start = {skew, 0, 4099};
        check_moves(GPU_PLAIN, GPU_PLAIN, FAR_OFF, &at_end, 1, 4099 + skew);
        check_moves(GPU_PLAIN, GPU_PLAIN, FAR_OFF, &at_start, 1, 4099 + skew);
    }
}

static void check_random(gpu_memory to, gpu_memory from, uint64_t multiprocessors, uint64_t longest)
{
    enum { MOST = 4000, SPAN = 8 * FAR_MIB };
    static move moves[MOST];
    size_t count = 0;
    for (uint64_t at = draw(64); count < MOST; count++) {
        uint64_t length = 1 + draw(longest >> draw(4));
        if (at + length > SPAN)
            break;
        moves[count] = (move){at, draw(SPAN - length), length};
        if (draw(2) && moves[count].from >= 16)
            moves[count].from -= (moves[count].from - at) % 16;
        at += length + draw(40);
    }
    check_moves(to, from, multiprocessors, moves, count, SPAN);
}

static void odd_sizes_between_all_kinds(void **state)
{
    (void)state;
    static const uint64_t longest[] = {3000, 70000, 3 * FAR_MIB};
    for (size_t i = 0; i < FAR_COUNT(longest); i++) {
        check_random(GPU_PLAIN, GPU_CHAIN, FAR_OFF, longest[i]);
        check_random(GPU_CHAIN, GPU_PINNED, FAR_OFF, longest[i]);
        check_random(GPU_PINNED, GPU_PLAIN, FAR_OFF, longest[i]);
    }
}

static void one_long_block(void **state)
{
    (void)state;
    move whole = {3, 1, POOL - 5};
    check_moves(GPU_PLAIN, GPU_CHAIN, FAR_OFF, &whole, 1, POOL);
}

static void the_gpu_picks_blocks_by_index(void **state)
{
    (void)state;
    enum { BLOCKS = 3000, COUNT = 2000, LENGTH = 1001, TO = 1024, FROM = 1003, SPAN = BLOCKS * TO };
    enum { RUN = BLOCKS / 3 };
    static uint32_t targets[COUNT];
    static uint32_t sources[COUNT];
    uint8_t *to = gpu_allocate(0, GPU_PLAIN, SPAN);
    uint8_t *from = gpu_allocate(0, GPU_PLAIN, SPAN);
    memset(expected, 0xa5, SPAN);
    gpu_copy(to, expected, SPAN);
    gpu_copy(from, noise, SPAN);
    /* The destination's three runs lie in reverse order. */
    const uint64_t runs[] = {(uintptr_t)to + (size_t)2 * RUN * TO, (uintptr_t)to + (size_t)RUN * TO,
                             (uintptr_t)to, (uintptr_t)from};
    far_gpu_picks rows[] = {{{TO, RUN, .count = 3}, runs, BLOCKS - 1, targets},
                            {{FROM, BLOCKS, .count = 1}, runs + 3, BLOCKS - 1, sources}};
    for (int wrong = 0; wrong < 3; wrong++) {
        for (uint32_t i = 0; i < COUNT; i++) {
            targets[i] = i * 7 % BLOCKS;
            sources[i] = (uint32_t)draw(BLOCKS);
            size_t place = (2 - targets[i] / RUN) * RUN + targets[i] % RUN;
            if (!wrong)
                memcpy(expected + place * TO, noise + (size_t)sources[i] * FROM, LENGTH);
        }
        if (wrong)
            *(wrong == 1 ? &targets[3] : &sources[COUNT - 1]) = BLOCKS;
        far_gpu_copy *copy = NULL;
        assert_int_equal(far_gpu_copy_begin(&(far_gpu_plan){.multiprocessors = FAR_OFF}, &copy),
                         FAR_OK);
        assert_int_equal(far_gpu_copy_pick(copy, &rows[0], &rows[1], COUNT, LENGTH), !wrong);
        far_gpu_copy_start(copy);
        assert_int_equal(await(copy), FAR_OK);
        gpu_copy(seen, to, SPAN);
        assert_true(memcmp(seen, expected, SPAN) == 0);
    }
    gpu_free(to);
    gpu_free(from);
}

static void the_cap_bounds_each_launch(void **state)
{
    (void)state;
    (void)gpu_widest_launch();
    check_random(GPU_PLAIN, GPU_PLAIN, 3, 70000);
    check_random(GPU_PLAIN, GPU_PINNED, 1, 3000);
    assert_in_range(gpu_widest_launch(), gpu_is_standin() ? 3 : 0, 3);
}

static far_region_view identified(void *address, size_t length)
{
    far_region_view view = {.address = (uintptr_t)address, .length = length, .device = -1};
    assert_int_equal(far_gpu_identify(&view), FAR_OK);
    return view;
}

static void memory_is_told_apart_and_bounded(void **state)
{
    (void)state;
    assert_int_equal(identified(noise, 100).kind, FAR_KIND_MEMORY);
    for (gpu_memory memory = GPU_PLAIN; memory <= GPU_PINNED; memory++) {
        if (memory == GPU_FABRIC && !gpu_has_fabric())
            continue;
        uint8_t *base = gpu_allocate(0, memory, 6 * FAR_MIB);
        far_region_view view = identified(base + 7, 6 * FAR_MIB - 7);
        assert_int_equal(view.kind, memory == GPU_PINNED ? FAR_KIND_MEMORY : FAR_KIND_GPU);
        if (memory != GPU_PINNED) {
            int device = -1;
            assert_int_equal(far_gpu_find(view.uuid, &device), FAR_OK);
            assert_int_equal(device, view.device);
            view.length++;
            assert_int_equal(far_gpu_identify(&view), FAR_ERR_RANGE);
        }
        gpu_free(base);
    }
}

static void a_pin_is_shared_and_ends_with_its_owner(void **state)
{
    (void)state;
    far_cache_owner first = {0};
    far_cache_owner second = {0};
    far_cache_owner third = {0};
    uint64_t base = (uintptr_t)seen;
    far_gpu_host_range outer = {base + 100, FAR_MIB, &first, true};
    far_gpu_host_range inner = {base + 200, 1000, &second, true};
    far_gpu_host_range across = {base + FAR_MIB, FAR_MIB, &third, true};
    far_registration *pin = NULL;
    far_registration *shared = NULL;
    uint64_t address = 0;
    assert_int_equal(far_gpu_pin_acquire(0, &outer, &pin, &address), FAR_OK);
    assert_int_equal(far_gpu_pin_acquire(0, &inner, &shared, &address), FAR_OK);
    assert_ptr_equal(pin, shared);
    far_cache_release(pin);
    far_cache_release(shared);
    assert_int_equal(far_gpu_pin_acquire(0, &across, &pin, &address), FAR_ERR_UNSUPPORTED);
    far_cache_disown(&second);
    assert_true(gpu_is_pinned(seen + 200));
    far_cache_disown(&first);
    assert_false(gpu_is_pinned(seen + 200));
    assert_int_equal(far_gpu_pin_acquire(0, &across, &pin, &address), FAR_OK);
    far_cache_release(pin);
    far_cache_disown(&third);
}

static void the_programs_own_pin_is_used_and_left(void **state)
{
    (void)state;
    uint8_t *pinned = gpu_allocate(0, GPU_PINNED, FAR_MIB);
    far_cache_owner owner = {0};
    far_gpu_host_range range = {(uintptr_t)pinned + 5, FAR_MIB - 5, &owner, true};
    far_gpu_host_range ownerless = {range.address, range.length, NULL, true};
    far_registration *pin = NULL;
    far_registration *second = NULL;
    uint64_t address = 0;
    assert_int_equal(far_gpu_pin_acquire(0, &ownerless, &pin, &address), FAR_OK);
    assert_int_equal(far_gpu_pin_acquire(0, &ownerless, &second, &address), FAR_OK);
    far_cache_release(pin);
    far_cache_release(second);
    assert_int_equal(far_gpu_pin_acquire(0, &range, &pin, &address), FAR_OK);
    far_cache_release(pin);
    far_cache_disown(&owner);
    assert_true(gpu_is_pinned(pinned));
    gpu_free(pinned);
}

static far_status finish(far_gpu_move batch)
{
    far_status status = far_gpu_move_start(&batch);
    while (status == FAR_PENDING)
        status = far_gpu_move_advance(&batch, false);
    return status;
}

/* What a peer has written is checked before the GPU sees it. */
static void a_move_refuses_what_lies_outside_its_regions(void **state)
{
    (void)state;
    enum { BLOCK = 64, BLOCKS = 8, BYTES = BLOCK * BLOCKS };
    uint8_t *memory = gpu_allocate(0, GPU_PLAIN, (size_t)2 * BYTES);
    gpu_copy(memory, noise, (size_t)2 * BYTES);
    far_gpu_region to = {FAR_GPU_REGION_DEVICE, 0, (uintptr_t)memory, .length = BYTES};
    far_gpu_region from = {FAR_GPU_REGION_DEVICE, 0, (uintptr_t)memory + BYTES, .length = BYTES};
    far_gpu_move batch = {
        .multiprocessors = FAR_OFF, .count = 1, .to = {1, &to}, .from = {1, &from}};

    static const far_segment segments[] = {{BYTES, 0, 1, 0, 0},
                                           {0, UINT64_MAX, 2, 0, 0},
                                           {0, 0, 1, 1, 0},
                                           {0, 0, 1, 0, 1},
                                           {0, 0, 0, 0, 0}};
    for (batch.segments = segments; batch.segments < segments + FAR_COUNT(segments);
         batch.segments++)
        assert_int_equal(finish(batch), FAR_ERR_RANGE);

    static const struct {
        far_pick_run run;
        uint32_t run_count;
        uint32_t index;
    } wrong[] = {
        {{0, BLOCK, BLOCKS, 0}, 1, BLOCKS},
        {{0, BLOCK, BLOCKS, 0}, 2, BLOCKS},
        {{0, BLOCK, BLOCKS, 0}, 2, UINT32_MAX},
        {{1, BLOCK, BLOCKS, 0}, 1, BLOCKS - 1},
        {{0, UINT64_MAX, BLOCKS, 0}, 1, 1},
        {{0, BLOCK, BLOCKS, 1}, 1, 0},
        {{0, BLOCK, 0, 0}, 1, 0},
        {{0, BLOCK, BLOCKS, 0}, UINT32_MAX, UINT32_MAX},
    };
    static far_picks picks;
    const uint32_t first = 0;
    batch.picks = &picks;
    for (size_t i = 0; i < 2 * FAR_COUNT(wrong); i++) {
        far_pick_list sound = {UINT64_MAX / BLOCKS + 1, BLOCKS, 1, {{0, BLOCK, BLOCKS, 0}}};
        picks = (far_picks){BLOCK, {sound, sound}};
        picks.lists[i % 2].runs[0] = wrong[i / 2].run;
        picks.lists[i % 2].run_count = wrong[i / 2].run_count;
        batch.indices[i % 2] = &wrong[i / 2].index;
        batch.indices[1 - i % 2] = &first;
        assert_int_equal(finish(batch), FAR_ERR_RANGE);
    }
    gpu_copy(seen, memory, (size_t)2 * BYTES);
    assert_memory_equal(seen, noise, (size_t)2 * BYTES);
    gpu_free(memory);
}

static far_staging *pool_of(uint64_t memory)
{
    static cpu_set_t cpus;
    far_agent_options settings = {.staging_memory = memory, .gpu_multiprocessors = FAR_OFF};
    far_staging *pool = NULL;
    assert_int_equal(sched_getaffinity(0, sizeof cpus, &cpus), 0);
    assert_int_equal(far_staging_create(&settings, &cpus, &pool), FAR_OK);
    return pool;
}

static void staging_keeps_within_its_memory(void **state)
{
    (void)state;
    enum { MEMORY = 16 * FAR_MIB, LEAST = 128 * FAR_KIB, MOST = MEMORY / LEAST };
    far_staging *pool = pool_of(MEMORY);
    far_stage *stages[MOST + 1];
    size_t count = 0;
    size_t held = 0;
    size_t held_for_peers = 0;
    for (; far_stage_acquire(pool, LEAST, MEMORY, &stages[count]) == FAR_OK; count++) {
        far_stage *stage = stages[count];
        assert_in_range(stage->capacity, LEAST, far_staging_largest(pool));
        assert_int_equal((uintptr_t)stage->bytes % (size_t)sysconf(_SC_PAGESIZE), 0);
        memset(stage->bytes, (int)count, stage->capacity);
        held += stage->capacity;
        held_for_peers += far_stage_may_hold_for_peer(stage, 2) ? stage->capacity : 0;
    }
    assert_in_range(held, MEMORY - 4 * LEAST, MEMORY);
    assert_in_range(held_for_peers, MEMORY / 4, MEMORY / 2);
    assert_in_range(count, 20, MOST); /* they shrink as it fills */
    while (count-- > 0) {
        assert_int_equal(stages[count]->bytes[0], count);
        assert_int_equal(stages[count]->bytes[stages[count]->capacity - 1], count);
        far_stage_release(stages[count]);
    }
    far_staging_destroy(pool);
}

/* The pieces lie in two stretches, and the bytes between those are not the copy's. */
static void packed_stages_spare_their_gaps(void **state)
{
    (void)state;
    enum { STAGES = 16, PIECES = 80, LENGTH = 4001, GAP = 777, BYTES = PIECES * LENGTH };
    far_staging *pool = pool_of(64 * FAR_MIB);
    far_stage *stages[STAGES];
    uint8_t *memory = gpu_allocate(0, GPU_PLAIN, (size_t)STAGES * BYTES);
    far_region_view view = identified(memory, (size_t)STAGES * BYTES);
    for (int gather = 0; gather < 2; gather++) {
        for (size_t s = 0; s < STAGES; s++) {
            assert_int_equal(far_stage_acquire(pool, BYTES + GAP, BYTES + GAP, &stages[s]), FAR_OK);
            memcpy(stages[s]->bytes, noise + s + (size_t)gather * 99, BYTES + GAP);
            for (size_t i = 0; i < PIECES; i++)
                assert_int_equal(far_stage_add(stages[s], &view, (i * STAGES + s) * LENGTH,
                                               i * LENGTH + (i < PIECES / 2 ? 0 : GAP), LENGTH),
                                 FAR_OK);
        }
        for (size_t s = 0; s < STAGES; s++)
            (gather ? far_stage_gather : far_stage_scatter)(stages[s]);
        for (size_t s = 0; s < STAGES; s++) {
            assert_int_equal(far_stage_wait(stages[s]), FAR_OK);
            memcpy(expected, noise + s, BYTES + GAP);
            memcpy(expected + BYTES / 2, noise + s + (size_t)gather * 99 + BYTES / 2, GAP);
            assert_memory_equal(stages[s]->bytes, expected, BYTES + GAP);
        }
        for (size_t s = 0; s < STAGES; s++)
            far_stage_release(stages[s]);
    }
    far_staging_destroy(pool);
    gpu_free(memory);
}

static void a_stage_scatters_and_gathers_over_all_gpus(void **state)
{
    (void)state;
    enum { PIECES = 500, LENGTH = 1001, STRIDE = 2003 };
    far_staging *pool = pool_of(2 * FAR_MIB);
    far_stage *stage = NULL;
    uint8_t *memory[2];
    far_region_view views[2];
    for (int i = 0; i < 2; i++) {
        memory[i] = gpu_allocate(i % gpu_count(), GPU_PLAIN, FAR_MIB);
        views[i] = identified(memory[i], FAR_MIB);
    }
    assert_int_equal(far_stage_acquire(pool, FAR_MIB / 2, FAR_MIB, &stage), FAR_OK);
    assert_int_equal(far_stage_add(stage, &views[0], FAR_MIB, 0, 1), FAR_ERR_RANGE);
    assert_int_equal(far_stage_add(stage, &views[0], 0, stage->capacity, 1), FAR_ERR_RANGE);

    for (int gather = 0; gather < 2; gather++) {
        memcpy(stage->bytes, noise + gather, (size_t)PIECES * LENGTH);
        for (size_t i = 0; i < PIECES; i++)
            assert_int_equal(far_stage_add(stage, &views[i % 2], i * STRIDE, i * LENGTH, LENGTH),
                             FAR_OK);
        (gather ? far_stage_gather : far_stage_scatter)(stage);
        assert_int_equal(far_stage_wait(stage), FAR_OK);
    }
    assert_memory_equal(stage->bytes, noise, (size_t)PIECES * LENGTH);
    gpu_copy(seen, memory[1] + 7 * STRIDE, LENGTH);
    assert_memory_equal(seen, noise + 7 * LENGTH, LENGTH);
    far_stage_release(stage);
    far_staging_destroy(pool);
    gpu_free(memory[0]);
    gpu_free(memory[1]);
}

int main(void)
{
    if (gpu_lacking()) {
        printf("skipped: %s\n", gpu_lacking());
        return 77;
    }
    noise = malloc(3 * POOL);
    if (!noise)
        return 1;
    expected = noise + POOL;
    seen = expected + POOL;
    for (size_t i = 0; i < POOL; i += 4)
        memcpy(noise + i, &(uint32_t){(uint32_t)draw(UINT32_MAX)}, 4);

    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_alignment_and_short_length),
        cmocka_unit_test(blocks_that_fill_their_allocation),
        cmocka_unit_test(odd_sizes_between_all_kinds),
        cmocka_unit_test(one_long_block),
        cmocka_unit_test(the_gpu_picks_blocks_by_index),
        cmocka_unit_test(the_cap_bounds_each_launch),
        cmocka_unit_test(memory_is_told_apart_and_bounded),
        cmocka_unit_test(a_pin_is_shared_and_ends_with_its_owner),
        cmocka_unit_test(the_programs_own_pin_is_used_and_left),
        cmocka_unit_test(a_move_refuses_what_lies_outside_its_regions),
        cmocka_unit_test(staging_keeps_within_its_memory),
        cmocka_unit_test(packed_stages_spare_their_gaps),
        cmocka_unit_test(a_stage_scatters_and_gathers_over_all_gpus),
    };
    int failed = cmocka_run_group_tests(tests, NULL, NULL);
    free(noise);
    return failed != 0;
}
