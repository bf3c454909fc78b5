/* A transfer whose posted notification is left to another pump does not end before that pump. */
#include "core/agent.h"
#include "core/outbox_state.h"
#include "core/transfer.h"
#include "harness/plan.h"

#include <farcopy/backend/loop.h>

#include <string.h>

/* There are more transfers than a loop takes steps in one turn. */
enum { TRANSFERS = 100 };

struct stage {
    node *sender;
    node *receiver;
    far_peer *peer;
    far_outbox *outbox;
    far_transfer *transfers[TRANSFERS];
};

static void receive(const struct stage *stage, uint32_t number)
{
    note got;
    check_ok(node_receive(stage->receiver, PATIENCE, &got));
    check(got.length == sizeof number && memcmp(got.message, &number, sizeof number) == 0);
}

static bool begin_pumping(far_outbox *outbox)
{
    far_lock(&outbox->lock);
    bool idle = !outbox->pumping;
    outbox->pumping = true;
    far_unlock(&outbox->lock);
    return idle;
}

/* Leaves the rest to the task, as a pump on a loop does that has used up its steps. */
static void end_pumping(far_outbox *outbox)
{
    far_lock(&outbox->lock);
    outbox->pumping = false;
    far_outbox_run_at(outbox, far_now());
    far_unlock(&outbox->lock);
}

static void post_all(void *argument)
{
    struct stage *stage = argument;
    for (size_t i = 0; i < TRANSFERS; i++)
        check_ok(far_transfer_post(stage->transfers[i]));
}

/* Posts the transfers on the agent's loop, while the outbox looks as if a thread that pumps it had
 * lost its processor. */
static void set_stage(struct stage *stage)
{
    stage->sender = node_start(NULL, "sender", test_data());
    stage->receiver = node_start(NULL, "receiver", test_data());
    stage->peer = node_meet(stage->sender, stage->receiver);
    far_agent *agent = stage->sender->agent;
    check_ok(far_notify_post(agent, stage->peer, &(uint32_t){TRANSFERS}, sizeof(uint32_t)));
    check_ok(far_notify_flush(agent, stage->peer, PATIENCE));
    receive(stage, TRANSFERS);

    for (uint32_t i = 0; i < TRANSFERS; i++) {
        far_transfer_options options = FAR_INIT(options);
        options.flags = FAR_TRANSFER_POST_NOTIFICATION;
        options.notification = &i;
        options.notification_length = sizeof i;
        check_ok(far_transfer_create(agent, FAR_WRITE, NULL, stage->peer, NULL, 0, &options,
                                     &stage->transfers[i]));
    }
    stage->outbox = stage->peer->outbox;
    check_soon(begin_pumping(stage->outbox));
    far_loop_call(agent->loop, post_all, stage);
    for (size_t i = 0; i < TRANSFERS; i++)
        check_status(far_transfer_test(stage->transfers[i]), FAR_PENDING);
}

static void check_done_and_received(struct stage *stage)
{
    for (uint32_t i = 0; i < TRANSFERS; i++) {
        check_ok(far_transfer_wait(stage->transfers[i], PATIENCE));
        check_ok(far_transfer_release(stage->transfers[i]));
        receive(stage, i);
    }
}

static void they_end_with_the_next_pump(void)
{
    struct stage stage;
    set_stage(&stage);
    end_pumping(stage.outbox);
    check_done_and_received(&stage);
}

/* Their notifications will arrive, so they must not say that they failed. */
static void a_cancel_comes_too_late(void)
{
    struct stage stage;
    set_stage(&stage);
    for (size_t i = 0; i < TRANSFERS; i++)
        check_ok(far_transfer_cancel_async(stage.transfers[i]));
    end_pumping(stage.outbox);
    check_done_and_received(&stage);
}

static void they_do_not_hold_up_the_removal_of_their_peer(void)
{
    struct stage stage;
    set_stage(&stage);
    (void)far_gate_close(&stage.peer->gate); /* the removal's first step */
    end_pumping(stage.outbox);
    check_ok(far_peer_remove(stage.peer));
    check_done_and_received(&stage);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        {"they_end_with_the_next_pump/shm", they_end_with_the_next_pump, ""},
        {"they_end_with_the_next_pump/tcp", they_end_with_the_next_pump, "paths=tcp"},
        {"a_cancel_comes_too_late", a_cancel_comes_too_late, ""},
        {"they_do_not_hold_up_the_removal_of_their_peer",
         they_do_not_hold_up_the_removal_of_their_peer, ""},
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
