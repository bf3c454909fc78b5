/* Done means every byte, and no other; and a transfer tells its path. */
#include "conformance/promise.h"

#include <poll.h>

static void scattered_blocks_arrive(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    pair_verify(pair_plan(two, 1, 8, 8));
    pair_verify(pair_plan(two, 5000, 1, 64));
    pair_verify(pair_plan(two, 1000, 4 * FAR_KIB, 4 * FAR_KIB));
    pair_verify(pair_plan(two, 100, 100 * FAR_KIB, FAR_MIB));
    for (unsigned round = test_rounds(6); round > 0; round--) {
        buffer_fill(round % 2 ? two->local : two->remote);
        pair_verify(pair_plan(two, test_magnitude(1, 3000), 1, test_magnitude(1, FAR_MIB)));
    }
}

static void every_short_length_and_alignment_arrives(void)
{
    enum { LONGEST = 272, SLOT = 512, ALIGNMENTS = 8 };
    pair *two = pair_open((pair_shape){.bytes = (uint64_t)LONGEST * SLOT * ALIGNMENTS});
    plan *together = plan_create(this_operation(), two->local, two->peer, two->remote,
                                 (size_t)LONGEST * ALIGNMENTS);
    for (uint64_t slot = 0; slot < together->capacity; slot++)
        plan_add(together, slot * SLOT + test_between(0, 63), slot * SLOT + test_between(0, 63),
                 slot / ALIGNMENTS + 1);
    pair_verify(together);

    /* One at a time, they take the way of small transfers. */
    buffer_fill(plan_source(together));
    for (uint64_t length = 1; length <= LONGEST; length++) {
        plan *alone = plan_create(this_operation(), two->local, two->peer, two->remote, 1);
        plan_add(alone, length * SLOT + test_between(0, 63), length * SLOT + test_between(0, 63),
                 length);
        check_ok(plan_run(alone, NULL).status);
        plan_apply(alone);
    }
    buffer_check(two->local);
    buffer_check(two->remote);
}

static void one_long_block_arrives(void)
{
    uint64_t bytes = TEST_TSAN || test_emulated() ? 9 * FAR_MIB : 20 * FAR_MIB;
    pair *two = pair_open((pair_shape){.bytes = bytes});
    plan *moves = plan_create(this_operation(), two->local, two->peer, two->remote, 1);
    plan_add(moves, 4099, 37, bytes - 5001);
    pair_verify(moves);
}

static void neighbouring_blocks_reach_the_edges(void)
{
    enum { BLOCK = 1000, COUNT = 1500 };
    pair *two = pair_open((pair_shape){.bytes = (uint64_t)BLOCK * COUNT});
    for (int backwards = 0; backwards <= 1; backwards++) {
        plan *moves = plan_create(this_operation(), two->local, two->peer, two->remote, COUNT);
        for (uint64_t i = 0; i < COUNT; i++)
            plan_add(moves, i * BLOCK, (backwards ? COUNT - 1 - i : i) * BLOCK, BLOCK);
        pair_verify(moves);
    }
}

static void very_many_blocks_arrive(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    size_t count = test_emulated() ? 10000 : 100000;
    plan *moves = pair_plan(two, count, 24, 32);
    check(moves->count == count);
    pair_verify(moves);
}

static void one_source_feeds_many_blocks(void)
{
    pair *two = pair_open((pair_shape){0});
    plan *moves = plan_create(this_operation(), two->local, two->peer, two->remote, 200);
    for (uint64_t i = 0; i < moves->capacity; i++)
        plan_add(moves, this_operation() == FAR_READ ? i * 5000 : i % 3,
                 this_operation() == FAR_READ ? i % 3 : i * 5000, 4096);
    pair_verify(moves);
}

static void empty_blocks_and_transfers_are_done(void)
{
    pair *two = pair_open((pair_shape){0});
    plan *moves = plan_create(this_operation(), two->local, two->peer, two->remote, 4);
    plan_verify(moves, NULL);
    plan_add(moves, 10, 20, 0);
    plan_verify(moves, NULL);
    plan_add(moves, 100, 200, 50);
    plan_add(moves, 150, 250, 0);
    plan_add(moves, 150, 250, 70000);
    pair_verify(moves);
}

/* ---- Prepared lists ------------------------------------------------------------------------ */

enum { MOST_RUNS = 5 };

/* A list of `count` blocks in a few runs, each with a stride of its own. Fills in their offsets. */
static far_list *strided_list(pair *two, buffer *side, uint64_t length, size_t count,
                              uint64_t *offsets)
{
    far_run runs[MOST_RUNS];
    size_t used = 0;
    uint64_t offset = test_between(0, 63);
    for (size_t done = 0; done < count; used++) {
        uint64_t blocks = used == MOST_RUNS - 1 ? count - done : test_between(1, count - done);
        uint64_t stride = length + test_between(0, 1) * test_between(0, length / 2);
        runs[used] = (far_run){side->place.address + offset, length, side->file, stride, blocks};
        for (; blocks > 0; blocks--, offset += stride)
            offsets[done++] = offset;
    }
    far_list *list;
    check_ok(far_list_create_runs(two->initiator->agent, side == two->remote ? two->peer : NULL,
                                  side->medium->kind, runs, used, &list));
    return list;
}

static const void *as_indices(const uint32_t *order, size_t count, bool wide)
{
    if (!order || !wide)
        return order;
    uint64_t *indices = test_memory(count, sizeof *indices);
    for (size_t i = 0; i < count; i++)
        indices[i] = order[i];
    return indices;
}

static void move_by_indices(pair *two, unsigned variant)
{
    uint64_t length = test_magnitude(1, 64 * FAR_KIB);
    size_t count = far_min(two->local->place.length / 2 / length, 3000);
    uint64_t *local_offsets = test_memory(count, sizeof *local_offsets);
    uint64_t *remote_offsets = test_memory(count, sizeof *remote_offsets);
    far_list *local = strided_list(two, two->local, length, count, local_offsets);
    far_list *remote = strided_list(two, two->remote, length, count, remote_offsets);

    bool wide = variant & 1;
    uint32_t *local_order = variant & 2 ? NULL : test_permutation(count);
    uint32_t *remote_order = variant & 4 ? NULL : test_permutation(count);
    plan *moves = plan_create(this_operation(), two->local, two->peer, two->remote,
                              test_between(count / 2, count));
    for (size_t i = 0; i < moves->capacity; i++)
        plan_add(moves, local_offsets[local_order ? local_order[i] : i],
                 remote_offsets[remote_order ? remote_order[i] : i], length);

    far_transfer_options options = {sizeof options, .flags = wide ? FAR_TRANSFER_INDICES_64 : 0};
    far_transfer *transfer;
    check_ok(far_transfer_make(this_operation(), local, as_indices(local_order, count, wide),
                               remote, as_indices(remote_order, count, wide), moves->count,
                               &options, &transfer));

    /* The transfer has its own copy of the indices, and keeps its lists alive. */
    if (local_order)
        test_random_bytes(local_order, count * sizeof *local_order);
    check_ok(far_list_release(local));
    check_ok(far_list_release(remote));
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
    check_ok(far_transfer_release(transfer));
    plan_apply(moves);
    buffer_check(two->local);
    buffer_check(two->remote);
}

static void indices_pick_blocks_from_strided_lists(void)
{
    pair *two = pair_open((pair_shape){0});
    for (unsigned variant = 0; variant < 8 * test_rounds(2); variant++)
        move_by_indices(two, variant);
}

/* ---- Posting and waiting ------------------------------------------------------------------- */

static void posting_again_moves_the_new_bytes(void)
{
    pair *two = pair_open((pair_shape){0});
    plan *moves = pair_bulk_plan(two);
    job *moving = job_create(moves, NULL);
    for (int round = 0; round < 4; round++) {
        buffer_fill(plan_source(moves));
        check_ok(job_post(moving));
        check_ok(job_wait(moving, PATIENCE));
        check_ok(far_transfer_test(moving->transfer));
        plan_apply(moves);
        buffer_check(plan_destination(moves));
    }
    const far_status *results = job_results(moving);
    for (size_t i = 0; i < moves->count; i++)
        check(results[i] == FAR_OK);
}

static void a_transfer_ends_under_polling_and_with_no_call(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    node *initiator = two->initiator;
    plan *moves = pair_bulk_plan(two);
    job *moving = job_start(moves, &(far_transfer_options){.queue = initiator->queue});
    struct pollfd watch = {.events = POLLIN};
    check_ok(far_queue_descriptor(initiator->queue, &watch.fd));
    check(poll(&watch, 1, (int)(PATIENCE / FAR_MILLISECOND)) == 1);
    plan_apply(moves);
    buffer_check(plan_destination(moves));

    buffer_fill(plan_source(moves));
    check_ok(job_post(moving));
    for (uint64_t until = far_now() + PATIENCE; far_transfer_test(moving->transfer) == FAR_PENDING;)
        check(far_now() < until);
    check_ok(far_transfer_test(moving->transfer));
    plan_apply(moves);
    buffer_check(plan_destination(moves));
}

/* Deals the blocks of one plan out to `count` plans, which read and write by turns. */
static plan **deal(const plan *whole, size_t count)
{
    plan **parts = test_memory(count, sizeof(plan *));
    for (size_t i = 0; i < count; i++)
        parts[i] = plan_create(i % 2 ? FAR_READ : FAR_WRITE, whole->local, whole->peer,
                               whole->remote, whole->count);
    for (size_t i = 0; i < whole->count; i++)
        plan_add(parts[test_magnitude(1, count) - 1],
                 whole->local_blocks[i].address - whole->local->place.address,
                 whole->remote_blocks[i].address - whole->remote->place.address,
                 whole->local_blocks[i].length);
    return parts;
}

static void check_parts(const pair *two, plan **parts, size_t count)
{
    for (size_t i = 0; i < count; i++)
        plan_apply(parts[i]);
    buffer_check(two->local);
    buffer_check(two->remote);
}

static void many_transfers_fly_together(void)
{
    enum { COUNT = 300 };
    pair *two = pair_open((pair_shape){.bytes = BULK});
    plan **parts = deal(pair_plan(two, 1500, 1, 16 * FAR_KIB), COUNT);
    job *jobs[COUNT];
    for (size_t i = 0; i < COUNT; i++)
        jobs[i] = job_start(parts[i], NULL);
    for (size_t i = COUNT; i > 0; i--)
        check_ok(job_wait(jobs[i - 1], PATIENCE));
    check_parts(two, parts, COUNT);
}

static void move_repeatedly(unsigned number, void *parts)
{
    const plan *moves = ((plan **)parts)[number];
    far_transfer_options options = {sizeof options, .remote_kind = moves->remote->medium->kind};
    for (unsigned round = test_rounds(30); round > 0; round--) {
        far_transfer *transfer;
        check_ok(far_transfer_create(moves->local->owner->agent, moves->operation,
                                     moves->local_blocks, moves->peer, moves->remote_blocks,
                                     moves->count, &options, &transfer));
        check_ok(far_transfer_post(transfer));
        check_ok(far_transfer_wait(transfer, PATIENCE));
        check_ok(far_transfer_release(transfer));
    }
}

static void many_threads_share_one_agent(void)
{
    enum { THREADS = 12 };
    pair *two = pair_open((pair_shape){0});
    plan **parts = deal(pair_plan(two, 200, 1, 64 * FAR_KIB), THREADS);
    test_threads(THREADS, move_repeatedly, parts); /* they also race to connect */
    check_parts(two, parts, THREADS);
    check(node_describe(two->initiator).transfers_done == (uint64_t)THREADS * test_rounds(30));
}

static void both_agents_move_at_once(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    buffer *theirs = buffer_create(two->owner, this_setup()->local, BULK);
    buffer *ours = buffer_create(two->initiator, this_setup()->remote, BULK);
    buffer_open(theirs, 0);
    buffer_open(ours, 0);
    plan *plans[] = {
        pair_bulk_plan(two),
        plan_create(this_operation(), theirs, node_meet(two->owner, two->initiator), ours, 4096),
    };
    plan_scatter(plans[1], 256, 64 * FAR_KIB);
    job *jobs[] = {job_create(plans[0], NULL), job_create(plans[1], NULL)};
    for (unsigned round = test_rounds(6); round > 0; round--) {
        check_ok(job_post(jobs[1]));
        check_ok(job_post(jobs[0]));
        check_ok(job_wait(jobs[0], PATIENCE));
        check_ok(job_wait(jobs[1], PATIENCE));
    }
    for (size_t i = 0; i < FAR_COUNT(plans); i++) {
        plan_apply(plans[i]);
        buffer_check(plan_destination(plans[i]));
    }
}

/* ---- Many regions -------------------------------------------------------------------------- */

static void move_among_regions(size_t count, uint64_t length, size_t blocks_in_each)
{
    pair *two = pair_open((pair_shape){.bytes = count * length, .unregistered = true});
    buffer_register_many(two->local, length, length, count);
    buffer_register_many(two->remote, length, length, count);
    pair_meet(two);

    /* In order, blocks that touch across the edge of a region must not merge. */
    uint64_t block = length / blocks_in_each;
    size_t blocks = count * blocks_in_each;
    const uint32_t *order = test_permutation(blocks);
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        plan *moves = plan_create(operation, two->local, two->peer, two->remote, blocks);
        for (size_t i = 0; i < blocks; i++)
            plan_add(moves, i * block, (operation == FAR_READ ? i : order[i]) * block, block);
        pair_verify(moves);
    }
}

static void a_transfer_spans_160_regions(void)
{
    move_among_regions(160, 16 * FAR_KIB, 4);
}

static void a_transfer_spans_very_many_regions(void)
{
    move_among_regions(test_emulated() ? 2000 : TEST_SANITIZED ? 10000 : 100000, 32, 1);
}

const promise data_promises[] = {
    PROMISE(scattered_blocks_arrive, EACH_WAY),
    PROMISE(every_short_length_and_alignment_arrives, EACH_WAY),
    PROMISE(one_long_block_arrives, EACH_WAY),
    PROMISE(neighbouring_blocks_reach_the_edges, EACH_WAY),
    PROMISE(very_many_blocks_arrive, EACH_WAY),
    PROMISE(one_source_feeds_many_blocks, EACH_WAY),
    PROMISE(empty_blocks_and_transfers_are_done, EACH_WAY),
    PROMISE(indices_pick_blocks_from_strided_lists, EACH_WAY),
    PROMISE(posting_again_moves_the_new_bytes, EACH_WAY),
    PROMISE(a_transfer_ends_under_polling_and_with_no_call, EACH_WAY),
    PROMISE(many_transfers_fly_together, ANY_SETUP),
    PROMISE(many_threads_share_one_agent, ANY_SETUP),
    PROMISE(both_agents_move_at_once, EACH_WAY | TWO_AGENTS),
    PROMISE(a_transfer_spans_160_regions, ANY_SETUP),
    PROMISE(a_transfer_spans_very_many_regions, ANY_SETUP),
    {0},
};
