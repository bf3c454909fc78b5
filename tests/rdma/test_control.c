/* Requests that are in doubt when their control connection is lost. A relay carries it. */
#include "backends/rdma/rdma.h"
#include "core/agent.h"
#include "core/call.h"
#include "net/handshake.h"
#include "tcp/relay.h"

#include <unistd.h>

enum { FIRST, SECOND, THIRD };
enum { HANDSHAKE_BYTES = FAR_GREETING_BYTES + FAR_WELCOME_BYTES }; /* from the owner */

static uint16_t control_port(const node *owner)
{
    const far_backend_slot *slot = owner->agent->backends.slots;
    while (strcmp(slot->table->name, "rdma") != 0)
        slot++;
    return ((const far_rdma *)slot->state)->listener.ports.port;
}

/* After this the first connection is open and quiet, and the owner has had no notification. */
static duo *open_relayed(relay **between)
{
    static const char options[] = "paths=rdma rdma_devices=rxe0 spin=off log=error";
    if (access("/sys/class/infiniband/rxe0", F_OK) != 0)
        skip_because("it needs scripts/with-softroce");
    duo *two = relay_open_to(control_port, between, 64 * FAR_KIB, options, options);
    plan_verify(duo_small(two, FAR_READ, 8), NULL);
    check(relay_connections(*between) == 1);
    return two;
}

/* The request, or its answer, gets as far as the relay. */
static job *start_held_notification(relay *between, const duo *two, relay_direction direction)
{
    relay_hold(between, FIRST, direction, true);
    job *moving = job_start(duo_small(two, FAR_WRITE, 0),
                            &(far_transfer_options){.notification = "x", .notification_length = 1});
    check_soon(relay_held_bytes(between, FIRST, direction) > 0);
    return moving;
}

static void await_held_open(relay *between, unsigned connection)
{
    check_soon(relay_connections(between) > connection &&
               relay_record(between, connection, TO_CALLER).length > HANDSHAKE_BYTES);
}

/* The second connection begins a session that has not seen it, and the third finds that alive. */
static void control_repeats_a_notification_only_in_the_session_that_had_it(void)
{
    relay *between;
    duo *two = open_relayed(&between);
    job *moving = start_held_notification(between, two, TO_CALLER);
    relay_hold(between, SECOND, TO_OWNER, true);
    relay_hold_after(between, SECOND, TO_CALLER, HANDSHAKE_BYTES);
    relay_sever(between, FIRST);
    check_soon(node_describe(two->owner).sessions == 0);

    relay_hold(between, SECOND, TO_OWNER, false);
    await_held_open(between, SECOND);
    relay_hold(between, SECOND, TO_OWNER, true);
    relay_sever(between, SECOND);
    far_status status = job_wait(moving, PATIENCE);
    duo_check_notified_once(two);
    check_status(status, FAR_ERR_UNKNOWN_OUTCOME);
}

static void control_keeps_a_call_in_doubt_when_the_next_open_is_refused(void)
{
    relay *between;
    duo *two = open_relayed(&between);
    far_transfer *call = NULL;
    relay_hold(between, FIRST, TO_CALLER, true);
    check_ok(far_call_make(two->peer, &(far_call){.head = "x", .head_length = 1}, &call));
    check_ok(far_transfer_post(call));
    check_soon(relay_held_bytes(between, FIRST, TO_CALLER) > 0);
    check_ok(node_revoke(two->owner, "caller"));
    relay_sever(between, FIRST);
    far_status status = far_transfer_wait(call, PATIENCE);
    check_ok(far_transfer_release(call));
    check_status(status, FAR_ERR_UNKNOWN_OUTCOME);
    check_status(node_notify(two->caller, two->peer, "", 0), FAR_ERR_REVOKED);
}

/* While the peer's transfers are blocked, no other path begins a transfer either. */
static void control_stays_unsettled_through_a_failed_handshake(void)
{
    relay *between;
    duo *two = open_relayed(&between);
    job *moving = start_held_notification(between, two, TO_OWNER);
    check_ok(job_cancel(moving));
    check_status(job_wait(moving, PATIENCE), FAR_ERR_UNKNOWN_OUTCOME);
    relay_spoil_handshake(between, SECOND);
    relay_hold(between, THIRD, TO_OWNER, true);
    relay_sever(between, FIRST);
    check_soon(relay_connections(between) > THIRD || !two->peer->transfer_blocks);
    check(two->peer->transfer_blocks);

    relay_hold(between, THIRD, TO_OWNER, false);
    plan_verify(duo_small(two, FAR_WRITE, 8), NULL);
    relay_hold(between, FIRST, TO_OWNER, false);
    check_soon(relay_ended(between, FIRST));
    check(node_describe(two->owner).notifications_received == 0);
}

static void control_fences_a_connection_whose_answer_is_damaged(void)
{
    enum { ID_OFFSET = 8 };
    relay *between;
    duo *two = open_relayed(&between);
    size_t answered = relay_record(between, FIRST, TO_CALLER).length;
    job *moving = start_held_notification(between, two, TO_CALLER);
    relay_hold(between, FIRST, TO_OWNER, true); /* so the session lives on */
    relay_spoil(between, FIRST, TO_CALLER, answered + ID_OFFSET);
    relay_hold(between, FIRST, TO_CALLER, false);
    check_ok(job_wait(moving, PATIENCE));
    check(relay_connections(between) > SECOND);
    duo_check_notified_once(two);
}

static void control_names_the_address_that_does_not_answer(void)
{
    static const char options[] = "paths=rdma rdma_devices=rxe0 spin=off log=error";
    if (access("/sys/class/infiniband/rxe0", F_OK) != 0)
        skip_because("it needs scripts/with-softroce");
    relay *between;
    duo *two = relay_open_to(control_port, &between, 64 * FAR_KIB, options, options);
    relay_hold_after(between, FIRST, TO_CALLER, 0);
    outcome ended =
        plan_run(duo_small(two, FAR_READ, 8), &(far_transfer_options){.timeout = 2 * FAR_SECOND});
    check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_TIMEOUT,
                "while connecting; rdma: tried 127.0.0.1:");
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(control_names_the_address_that_does_not_answer),
        TEST(control_repeats_a_notification_only_in_the_session_that_had_it),
        TEST(control_keeps_a_call_in_doubt_when_the_next_open_is_refused),
        TEST(control_stays_unsettled_through_a_failed_handshake),
        TEST(control_fences_a_connection_whose_answer_is_damaged),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
