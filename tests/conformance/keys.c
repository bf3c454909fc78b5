/* Old keys open nothing, and a region gives no more than it was registered for. */
#include "conformance/promise.h"

/* A refusal may come when the transfer is made or from the owner. Either way the owner's bytes stay
 * as they are. `words` is in the message. */
static void check_refused(const plan *moves, far_status expected, const char *words)
{
    outcome ended = plan_run(moves, NULL);
    check_error(far_fail(ended.status, "%s", ended.message), expected, words);
    buffer_check(moves->local);
    buffer_check(moves->remote);
}

static void check_stale(job *moving)
{
    check_ok(job_post(moving));
    check_status(job_wait(moving, PATIENCE), FAR_ERR_STALE);
    buffer_check(moving->plan->local);
    buffer_check(moving->plan->remote);
}

static void a_transfer_keeps_the_keys_that_it_was_made_with(void)
{
    pair *two = pair_open((pair_shape){0});
    for (int local = 0; local <= 1; local++) {
        buffer *side = local ? two->local : two->remote;
        pair_prove(two);
        job *small = job_create(pair_plan(two, 1, 8, 8), NULL);
        job *large = job_create(pair_bulk_plan(two), NULL);
        buffer_close(side);
        check_stale(small);
        check_stale(large);

        buffer_open(side, 0);
        pair_meet(two);
        check_stale(small);
        check_stale(large);
        pair_verify(pair_bulk_plan(two));
    }
}

static void a_list_keeps_the_keys_that_it_was_made_with(void)
{
    pair *two = pair_open((pair_shape){0});
    far_agent *agent = two->initiator->agent;
    far_block blocks[] = {buffer_block(two->local, 0, 100), buffer_block(two->remote, 0, 100)};
    far_list *local;
    far_list *remote;
    check_ok(far_list_create(agent, NULL, two->local->medium->kind, &blocks[0], 1, &local));
    check_ok(far_list_create(agent, two->peer, two->remote->medium->kind, &blocks[1], 1, &remote));
    buffer_close(two->remote);
    buffer_open(two->remote, 0);
    pair_meet(two);

    far_transfer *transfer;
    far_status status =
        far_transfer_make(this_operation(), local, NULL, remote, NULL, 1, NULL, &transfer);
    if (status == FAR_OK) {
        check_ok(far_transfer_post(transfer));
        status = far_transfer_wait(transfer, PATIENCE);
        check_ok(far_transfer_release(transfer));
    }
    check_status(status, FAR_ERR_STALE);
    check_ok(far_list_release(local));
    check_ok(far_list_release(remote));
    pair_prove(two);
}

static void old_metadata_opens_no_new_region(void)
{
    pair *two = pair_open((pair_shape){0});
    for (int connected = 0; connected <= 1; connected++) {
        buffer_close(two->remote);
        buffer_open(two->remote, 0);
        check_refused(pair_plan(two, 1, 8, 8), FAR_ERR_STALE, "");
        check_refused(pair_bulk_plan(two), FAR_ERR_STALE, "");
        pair_meet(two);
        pair_verify(pair_bulk_plan(two));
    }
}

static void the_newest_region_decides(void)
{
    pair *two = pair_open((pair_shape){0});
    uint32_t shut = FAR_REGION_READ_ONLY;
    plan *inside = plan_create(FAR_WRITE, two->local, two->peer, two->remote, 1);
    plan *across = plan_create(FAR_WRITE, two->local, two->peer, two->remote, 1);
    far_region *newer = buffer_register(two->remote, 8192, 8192, shut);
    pair_meet(two);
    plan_add(inside, 0, 9000, 100);
    plan_add(across, 0, 8000, 1000);
    check_refused(inside, FAR_ERR_PERMISSION, "");
    pair_verify(across);

    buffer_register(two->remote, 4096, 8192, 0);
    pair_meet(two);
    pair_verify(inside);
    check_ok(node_deregister(two->owner, newer));
    pair_verify(inside);
}

/* The transfers are made while the views are the newest regions, and the initiator is never told
 * that the owner's have gone. One view lies under another, and one outlasts the others. */
static void the_pool_serves_a_deregistered_view(void)
{
    pair *two = pair_open((pair_shape){0});
    for (int local = 0; local <= 1; local++) {
        buffer *side = local ? two->local : two->remote;
        uint64_t half = side->place.length / 2;
        far_region *under = buffer_register(side, 0, half, 0);
        far_region *over = buffer_register(side, 0, half, 0);
        far_region *beside = buffer_register(side, half, half, 0);
        pair_meet(two);
        plan *tiny = plan_create(this_operation(), two->local, two->peer, two->remote, 1);
        plan_add(tiny, 8, 8, 8);
        job *jobs[] = {job_create(pair_bulk_plan(two), NULL), job_create(tiny, NULL)};
        check_ok(node_deregister(side->owner, under));
        check_ok(node_deregister(side->owner, over));
        for (int round = 0; round < 2; round++) {
            for (size_t i = 0; i < FAR_COUNT(jobs); i++) {
                buffer_fill(plan_source(jobs[i]->plan));
                check_ok(job_post(jobs[i]));
                check_ok(job_wait(jobs[i], PATIENCE));
                plan_apply(jobs[i]->plan);
                buffer_check(two->local);
                buffer_check(two->remote);
            }
            if (round == 0)
                check_ok(node_deregister(side->owner, beside));
        }
        pair_verify(pair_bulk_plan(two));
    }
}

/* Neither a pool that came later serves the block, nor one that has gone, nor one that forbids the
 * access. */
static void no_other_pool_serves_a_deregistered_view(void)
{
    enum { NEWER, GONE, FORBIDDING, POOLS };
    pair *two = pair_open((pair_shape){0});
    for (int turn = 0; turn < 2 * POOLS; turn++) {
        int pool = turn / 2;
        buffer *side = turn % 2 ? two->local : two->remote;
        plan *moves = plan_create(this_operation(), two->local, two->peer, two->remote, 1);
        plan_add(moves, 8, 8, 100);
        if (pool == FORBIDDING && side != plan_destination(moves))
            continue;
        buffer_close(side);
        if (pool != NEWER)
            buffer_open(side, pool == FORBIDDING ? FAR_REGION_READ_ONLY : 0);
        far_region *view = buffer_register(side, 0, 4096, 0);
        pair_meet(two);
        job *moving = job_create(moves, NULL);
        if (pool == GONE)
            buffer_close(side);
        if (pool == NEWER) {
            buffer_open(side, 0);
            pair_meet(two);
        }
        check_ok(node_deregister(side->owner, view));
        check_stale(moving);
        check_stale(moving);
        if (pool == FORBIDDING)
            buffer_close(side);
        if (pool != NEWER)
            buffer_open(side, 0);
    }
}

static void a_restarted_owner_is_a_new_peer(void)
{
    pair *two = pair_open((pair_shape){0});
    pair_prove(two);
    job *old = job_create(pair_bulk_plan(two), NULL);
    far_peer *before = two->peer;
    uint16_t port = node_port(two->owner);
    if (two->owner->home)
        process_kill(two->owner->home);
    else
        node_destroy(two->owner);

    two->owner = pair_node(false, "owner", NULL);
    two->remote = buffer_create(two->owner, this_setup()->remote, FAR_MIB);
    buffer_open(two->remote, 0);
    pair_meet(two);
    far_peer *found;
    check_ok(far_peer_find(two->initiator->agent, "owner", &found));
    check(two->peer != before && found == two->peer);

    /* An agent of another test may have had the port that the name gives. */
    far_status elsewhere = node_port(two->owner) == port ? FAR_OK : FAR_ERR_PEER_LOST;
    check_ok(job_post(old));
    check(pair_await(old, FAR_ERR_STALE, elsewhere).status != FAR_OK);
    buffer_check(two->remote);
    buffer_fill(two->local);
    pair_verify(pair_bulk_plan(two));
}

static void remote_permissions_hold(void)
{
    static const struct {
        uint32_t flags;
        bool reads;
        bool writes;
    } rights[] = {
        {FAR_REGION_NO_REMOTE_READ, false, true},
        {FAR_REGION_NO_REMOTE_WRITE, true, false},
        {FAR_REGION_READ_ONLY, true, false},
        {FAR_REGION_NO_REMOTE_READ | FAR_REGION_NO_REMOTE_WRITE, false, false},
    };
    pair *two = pair_open((pair_shape){0});
    for (size_t i = 0; i < FAR_COUNT(rights); i++) {
        buffer_close(two->remote);
        buffer_open(two->remote, rights[i].flags);
        pair_meet(two);
        plan *moves = pair_plan(two, 10, 1, 50000);
        if (this_operation() == FAR_READ ? rights[i].reads : rights[i].writes)
            pair_verify(moves);
        else
            check_refused(moves, FAR_ERR_PERMISSION, "");
    }
}

/* What peers may do says nothing about the agent's own transfers, even where the peer pulls. */
static void a_region_closed_to_peers_serves_its_own_agent(void)
{
    pair *two = pair_open((pair_shape){0});
    buffer_close(two->local);
    buffer_open(two->local, FAR_REGION_NO_REMOTE_READ | FAR_REGION_NO_REMOTE_WRITE);
    pair_verify(pair_bulk_plan(two));
}

static void a_read_only_region_is_never_a_destination(void)
{
    pair *two = pair_open((pair_shape){0});
    bool reading = this_operation() == FAR_READ;
    buffer *destination = reading ? two->local : two->remote;
    buffer_close(destination);
    buffer_open(destination, FAR_REGION_READ_ONLY);
    pair_meet(two);
    plan *moves = pair_bulk_plan(two);
    check_refused(moves, FAR_ERR_PERMISSION, "");
    moves = plan_create(reading ? FAR_WRITE : FAR_READ, two->local, two->peer, two->remote, 4096);
    plan_scatter(moves, 256, 64 * FAR_KIB);
    pair_verify(moves);
}

/* The bad block comes last, so that a library that checks as it goes would move the others. */
static void one_bad_block_moves_nothing(void)
{
    pair *two = pair_open((pair_shape){.unregistered = true});
    uint64_t end = FAR_MIB / 2;
    buffer_register(two->local, 4096, end - 4096, 0);
    buffer_register(two->remote, 4096, end - 4096, 0);
    pair_meet(two);
    plan *moves = plan_create(this_operation(), two->local, two->peer, two->remote, 2);
    plan_add(moves, 8192, 8192, 100000);
    plan_add(moves, end - 100, end - 100, 100);

    far_block *last[] = {&moves->local_blocks[1], &moves->remote_blocks[1]};
    for (size_t side = 0; side < 2; side++) {
        far_block good = *last[side];
        const uint64_t addresses[] = {good.address + 1, good.address + 100 - end + 4095,
                                      UINT64_MAX - 50};
        for (size_t i = 0; i < FAR_COUNT(addresses); i++) {
            last[side]->address = addresses[i];
            check_refused(moves, FAR_ERR_RANGE, "block 1");
        }
        *last[side] = good;
        last[side]->length--;
        check_refused(moves, FAR_ERR_MISMATCH, "length");
        *last[side] = good;
    }
    pair_verify(moves);
}

const promise key_promises[] = {
    PROMISE(a_transfer_keeps_the_keys_that_it_was_made_with, EACH_WAY),
    PROMISE(a_list_keeps_the_keys_that_it_was_made_with, EACH_WAY),
    PROMISE(old_metadata_opens_no_new_region, EACH_WAY | TWO_AGENTS),
    PROMISE(the_newest_region_decides, ANY_SETUP),
    PROMISE(the_pool_serves_a_deregistered_view, EACH_WAY),
    PROMISE(no_other_pool_serves_a_deregistered_view, EACH_WAY),
    PROMISE(a_restarted_owner_is_a_new_peer, EACH_WAY | TWO_AGENTS),
    PROMISE(remote_permissions_hold, EACH_WAY | TWO_AGENTS),
    PROMISE(a_region_closed_to_peers_serves_its_own_agent, EACH_WAY),
    PROMISE(a_read_only_region_is_never_a_destination, EACH_WAY),
    PROMISE(one_bad_block_moves_nothing, EACH_WAY),
    {0},
};
