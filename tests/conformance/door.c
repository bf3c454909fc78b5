/* The owner can shut the door: once deregistering or revoking has returned, nothing lands, and no
 * read that overlapped it is done. */
#include "conformance/promise.h"

#include <stdlib.h>

enum door { REMOTE_REGION, LOCAL_REGION, SESSION };

static void shut(pair *two, enum door door)
{
    if (door == SESSION)
        check_ok(node_revoke(two->owner, "initiator"));
    else
        buffer_close(door == LOCAL_REGION ? two->local : two->remote);
}

static void reopen(pair *two, enum door door, plan *moves)
{
    buffer *side = door == LOCAL_REGION ? two->local : two->remote;
    if (door != SESSION)
        buffer_open(side, 0);
    pair_meet(two);
    for (size_t i = 0; i < moves->count; i++)
        moves->remote_blocks[i].file = two->remote->file;
}

/* Shuts a door in mid-transfer and reuses the memory behind it at once. If `frozen` is not null,
 * that process is stopped first and resumed after. */
static void shut_in_mid_transfer(pair *two, enum door door, process *frozen, unsigned rounds)
{
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    buffer *behind = door == LOCAL_REGION ? two->local : two->remote;
    bool is_source = behind == plan_source(moves);
    for (; rounds > 0; rounds--) {
        job *moving = job_start(moves, NULL);
        pair_dawdle(moving, duration / 2);
        if (frozen)
            process_stop(frozen);
        shut(two, door);
        if (is_source)
            buffer_scribble(behind);
        else
            buffer_fill(behind);
        if (frozen)
            process_resume(frozen);

        outcome ended =
            pair_await(moving, door == SESSION ? FAR_ERR_REVOKED : FAR_ERR_STALE, FAR_OK);
        reopen(two, door, moves);
        if (ended.status == FAR_ERR_UNKNOWN_OUTCOME)
            pair_settle(two->local, two->peer, two->remote);
        if (is_source) {
            plan_check_results(moves, job_results(moving));
            buffer_fill(behind);
        } else {
            buffer_check(behind);
        }
        job_release(moving);
    }
    pair_verify(moves);
}

static void the_owner_deregisters_in_mid_transfer(void)
{
    shut_in_mid_transfer(pair_open((pair_shape){.bytes = BULK}), REMOTE_REGION, NULL,
                         test_rounds(9));
}

static void the_initiator_deregisters_in_mid_transfer(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    two->local->place.watched = true;
    shut_in_mid_transfer(two, LOCAL_REGION, NULL, test_rounds(9));
}

static void the_owner_revokes_in_mid_transfer(void)
{
    shut_in_mid_transfer(pair_open((pair_shape){.bytes = BULK}), SESSION, NULL, test_rounds(9));
}

static void deregistering_holds_against_a_stopped_initiator(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK, .reversed = true});
    shut_in_mid_transfer(two, REMOTE_REGION, two->initiator->home, test_rounds(5));
}

static void revoking_holds_against_a_stopped_initiator(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK, .reversed = true});
    shut_in_mid_transfer(two, SESSION, two->initiator->home, test_rounds(5));
}

static void deregistering_holds_against_a_stopped_owner(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    shut_in_mid_transfer(two, LOCAL_REGION, two->owner->home, test_rounds(3));
}

/* Frees one side in mid-transfer. What is allocated next may well get the same address. */
static void free_in_mid_transfer(pair *two, bool local, process *frozen)
{
    buffer **side = local ? &two->local : &two->remote;
    uint64_t duration = pair_time(pair_bulk_plan(two));
    for (unsigned round = test_rounds(3); round > 0; round--) {
        plan *moves = pair_bulk_plan(two);
        job *moving = job_start(moves, NULL);
        pair_dawdle(moving, duration / 2);
        if (frozen)
            process_stop(frozen);
        buffer_close(*side);
        buffer_free(*side);
        *side = buffer_create((*side)->owner, (*side)->medium, BULK);
        buffer_open(*side, 0);
        if (frozen)
            process_resume(frozen);

        outcome ended = pair_await(moving, FAR_ERR_STALE, FAR_OK);
        pair_meet(two);
        if (ended.status == FAR_ERR_UNKNOWN_OUTCOME)
            pair_settle(two->local, two->peer, two->remote);
        if (!plan_destination(moves)->freed)
            plan_check_results(moves, job_results(moving));
        pair_prove(two);
    }
}

static void the_owner_frees_in_mid_transfer(void)
{
    free_in_mid_transfer(pair_open((pair_shape){.bytes = BULK}), false, NULL);
}

static void the_initiator_frees_in_mid_transfer(void)
{
    free_in_mid_transfer(pair_open((pair_shape){.bytes = BULK}), true, NULL);
}

static void the_owner_frees_under_a_stopped_initiator(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK, .reversed = true});
    free_in_mid_transfer(two, false, two->initiator->home);
}

static void the_initiator_frees_under_a_stopped_owner(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    free_in_mid_transfer(two, true, two->owner->home);
}

static void the_owner_closes_in_mid_transfer(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    plan *moves = pair_bulk_plan(two);
    uint64_t duration = pair_time(moves);
    job *moving = job_start(moves, NULL);
    pair_dawdle(moving, duration / 2);
    node_destroy(two->owner);
    if (moves->operation == FAR_READ)
        buffer_scribble(two->remote);
    else
        buffer_fill(two->remote);
    pair_await(moving, FAR_ERR_PEER_LOST, FAR_ERR_STALE);
    if (moves->operation == FAR_READ)
        plan_check_results(moves, job_results(moving));

    check_ok(job_post(moving));
    check(pair_await(moving, FAR_ERR_PEER_LOST, FAR_ERR_STALE).status != FAR_OK);
    if (moves->operation == FAR_WRITE)
        buffer_check(two->remote);
}

static void deregistering_one_region_spares_the_others(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK, .unregistered = true});
    buffer_open(two->local, 0);
    far_region **halves = buffer_register_many(two->remote, BULK / 2, BULK / 2, 2);
    pair_meet(two);
    plan *plans[2];
    for (uint64_t half = 0; half < 2; half++) {
        plans[half] = plan_create(this_operation(), two->local, two->peer, two->remote, 256);
        for (uint64_t at = half * BULK / 2; plans[half]->count < 256; at += BULK / 512)
            plan_add(plans[half], at, at, BULK / 800);
    }
    job *doomed = job_start(plans[0], NULL);
    job *spared = job_start(plans[1], NULL);
    check_ok(node_deregister(two->owner, halves[0]));
    check_ok(job_wait(spared, PATIENCE));
    pair_await(doomed, FAR_ERR_STALE, FAR_OK);
    plan_apply(plans[1]);
    plan_check_results(plans[0], job_results(doomed));
}

static void a_revoked_agent_stays_out_until_it_has_newer_metadata(void)
{
    /* Both initiators open the owner's IPC handle, and the driver counts that. */
    if (getenv("FARCOPY_TEST_COMPUTE_SANITIZER") && this_setup()->placement == OTHER_PROCESS)
        skip_because("compute-sanitizer takes an IPC handle's first close for its last");
    pair *two = pair_open((pair_shape){0});
    blob older = node_metadata(two->owner, NULL, 0);
    node *bystander = pair_node(true, "bystander", NULL);
    buffer *its = buffer_create(bystander, this_setup()->local, FAR_MIB);
    buffer_open(its, 0);
    pair other = {bystander, two->owner, node_load(bystander, older), its, two->remote};
    pair_prove(two);
    pair_prove(&other);

    check_ok(node_revoke(two->owner, "initiator"));
    for (int attempt = 0; attempt < 3; attempt++) {
        plan *moves = pair_plan(two, attempt ? 100 : 1, 8, 8000);
        check(pair_await(job_start(moves, NULL), FAR_ERR_REVOKED, FAR_OK).status != FAR_OK);
        check_status(far_notify(two->initiator->agent, two->peer, "x", 1), FAR_ERR_REVOKED);
        if (attempt == 1)
            check_ok(far_peer_remove(two->peer));
        two->peer = node_load(two->initiator, older);
    }
    buffer_check(two->remote);
    buffer_fill(two->local);
    pair_prove(&other);
    check(node_describe(two->owner).notifications_received == 0);

    pair_meet(two);
    pair_prove(two);
}

/* Removing is not revoking. */
static void removing_a_peer_leaves_its_own_transfers_running(void)
{
    pair *two = pair_open((pair_shape){.bytes = BULK});
    plan *moves = pair_bulk_plan(two);
    for (unsigned round = test_rounds(3); round > 0; round--) {
        far_peer *back = node_meet(two->owner, two->initiator);
        check_ok(node_notify(two->owner, back, "hello", 5));
        buffer_fill(plan_source(moves));
        job *moving = job_start(moves, NULL);
        check_ok(node_remove(two->owner, back));
        check_ok(job_wait(moving, PATIENCE));
        plan_apply(moves);
        buffer_check(plan_destination(moves));
    }
}

const promise door_promises[] = {
    PROMISE(the_owner_deregisters_in_mid_transfer, EACH_WAY),
    PROMISE(the_initiator_deregisters_in_mid_transfer, EACH_WAY),
    PROMISE(the_owner_revokes_in_mid_transfer, EACH_WAY | TWO_AGENTS),
    PROMISE(deregistering_holds_against_a_stopped_initiator, EACH_WAY | TWO_PROCESSES),
    PROMISE(revoking_holds_against_a_stopped_initiator, EACH_WAY | TWO_PROCESSES),
    PROMISE(deregistering_holds_against_a_stopped_owner, EACH_WAY | TWO_PROCESSES),
    PROMISE(the_owner_frees_in_mid_transfer, EACH_WAY),
    PROMISE(the_initiator_frees_in_mid_transfer, EACH_WAY),
    PROMISE(the_owner_frees_under_a_stopped_initiator, EACH_WAY | TWO_PROCESSES),
    PROMISE(the_initiator_frees_under_a_stopped_owner, EACH_WAY | TWO_PROCESSES),
    PROMISE(the_owner_closes_in_mid_transfer, EACH_WAY | TWO_AGENTS),
    PROMISE(deregistering_one_region_spares_the_others, EACH_WAY),
    PROMISE(a_revoked_agent_stays_out_until_it_has_newer_metadata, EACH_WAY | TWO_AGENTS),
    PROMISE(removing_a_peer_leaves_its_own_transfers_running, EACH_WAY | TWO_AGENTS),
    {0},
};
