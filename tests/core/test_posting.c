/* A thread that posts waits for no other. Each case holds a lock that threads towards one peer have
 * in common, as a thread would that lost its processor there. */
#include "backends/shm/link.h"
#include "core/link.h"
#include "core/rail.h"
#include "core/route.h"
#include "core/transfer.h"
#include "harness/plan.h"
#include "net/link/link.h"

enum { JOBS = 16, LENGTH = 512 };

struct scene {
    const char *options;
    const medium *medium;
    void (*hold)(far_route *route, bool held);
};

static void hold_route(far_route *route, bool held)
{
    if (held)
        far_lock(&route->lock);
    else
        far_route_unlock(route);
}

static void hold_shared_queue(far_route *route, bool held)
{
    far_shm_link *link = route->link->context;
    (held ? far_lock : far_unlock)(&link->endpoint.lock);
}

static void hold_stream(far_route *route, bool held)
{
    far_net_rail *rail = FAR_CONTAINER(route->rails.next, far_rail, node)->context;
    far_net_stream *express = &rail->connections->stream;
    if (held) {
        far_lock(&express->lock);
        return;
    }
    while (!far_unlock_unless_pending(&express->lock))
        continue;
    far_net_stream_cancel_pending(express); /* does the work left for this thread */
}

struct stage {
    const struct scene *scene;
    far_route *route;
    job *jobs[JOBS];
    atomic_bool held;
    atomic_bool posted;
    _Atomic unsigned finished;
};

static void hold_or_post(unsigned number, void *shared)
{
    struct stage *stage = shared;
    if (number == 0) {
        stage->scene->hold(stage->route, true);
        stage->held = true;
        check_soon(stage->posted);
        stage->scene->hold(stage->route, false);
        return;
    }
    check_soon(stage->held);
    for (size_t i = 0; i < JOBS; i++)
        check_ok(far_transfer_post(stage->jobs[i]->transfer));
    stage->posted = true;
}

static bool has_ended(job *moving)
{
    return job_outcome(moving).state == FAR_STATE_ENDED;
}

static void set_stage(struct stage *stage)
{
    stage->scene = test_data();
    node *here = node_start(NULL, "here", stage->scene->options);
    node *there = node_start(process_start(NULL), "there", stage->scene->options);
    buffer *local = buffer_create(here, stage->scene->medium, (uint64_t)JOBS * LENGTH);
    buffer *remote = buffer_create(there, stage->scene->medium, (uint64_t)JOBS * LENGTH);
    buffer_open(local, 0);
    buffer_open(remote, 0);
    far_peer *peer = node_meet(here, there);
    for (uint64_t i = 0; i < JOBS; i++) {
        plan *moves = plan_create(FAR_WRITE, local, peer, remote, 1);
        plan_add(moves, i * LENGTH, i * LENGTH, LENGTH);
        stage->jobs[i] = job_start(moves, NULL);
        check_ok(job_wait(stage->jobs[i], PATIENCE));
    }
    stage->route = stage->jobs[0]->transfer->run.route;
    buffer_fill(local);
}

static void posts_pass_a_held_lock(void)
{
    struct stage stage = {0};
    set_stage(&stage);
    test_threads(2, hold_or_post, &stage);
    for (size_t i = 0; i < JOBS; i++) {
        check_soon(has_ended(stage.jobs[i])); /* with no help from a thread that waits */
        check_ok(job_wait(stage.jobs[i], 0));
        plan_apply(stage.jobs[i]->plan);
    }
    buffer_check(stage.jobs[0]->plan->remote);
}

static void hold_or_post_and_cancel(unsigned number, void *shared)
{
    struct stage *stage = shared;
    while (number == JOBS && stage->finished < JOBS) {
        stage->scene->hold(stage->route, true);
        test_sleep(test_magnitude(FAR_MICROSECOND, 200 * FAR_MICROSECOND));
        stage->scene->hold(stage->route, false);
        test_sleep(test_magnitude(FAR_MICROSECOND, 200 * FAR_MICROSECOND));
    }
    if (number == JOBS)
        return;
    far_transfer *transfer = stage->jobs[number]->transfer;
    for (unsigned left = test_rounds(300); left > 0; left--) {
        bool cancels = left % 2 == 0;
        check_ok(far_transfer_post(transfer));
        if (cancels)
            check(far_transfer_cancel(transfer) <= FAR_PENDING);
        far_status status = far_transfer_wait(transfer, PATIENCE);
        check_that(status == FAR_OK || (cancels && (status == FAR_ERR_CANCELLED ||
                                                    status == FAR_ERR_UNKNOWN_OUTCOME)),
                   "it gave %s: %s", far_status_name(status), far_last_error());
    }
    stage->finished++;
}

static void no_post_is_lost_among_holders_and_cancels(void)
{
    struct stage stage = {0};
    set_stage(&stage);
    test_threads(JOBS + 1, hold_or_post_and_cancel, &stage);
    for (size_t i = 0; i < JOBS; i++)
        plan_apply(stage.jobs[i]->plan);
    buffer_check(stage.jobs[0]->plan->remote);
}

static void a_shared_fifo_outlasts_its_stamps(void)
{
    far_shm_fifo queue = {0};
    _Atomic uint32_t put = 0;
    for (uint32_t taken = 0; taken < 3 << 16;) {
        check(!far_shm_fifo_has_more(&queue, taken));
        for (uint64_t count = test_between(1, FAR_SHM_QUEUE_MAX_UNITS); count > 0; count--)
            far_shm_fifo_put(&queue, &put, put % 509);
        for (; taken < put; taken++)
            check(far_shm_fifo_has_more(&queue, taken) &&
                  far_shm_fifo_peek(&queue, taken) == taken % 509);
    }
}

#define PAST(name, scene)                                                                          \
    {"posts_pass_a_held_lock/" name, posts_pass_a_held_lock, scene},                               \
    {                                                                                              \
        "no_post_is_lost_among_holders_and_cancels/" name,                                         \
            no_post_is_lost_among_holders_and_cancels, scene                                       \
    }

int main(int argc, char **argv)
{
    static const struct scene scenes[] = {
        {"paths=ring", &host_medium, hold_route},
        {"paths=tcp", &host_medium, hold_route},
        {"paths=ring", &host_medium, hold_shared_queue},
        {"paths=mapped", &mapped_medium, hold_shared_queue},
        {"paths=tcp", &host_medium, hold_stream},
    };
    static const test_case cases[] = {
        PAST("route/ring", &scenes[0]),        PAST("route/tcp", &scenes[1]),
        PAST("shared_queue/ring", &scenes[2]), PAST("shared_queue/mapped", &scenes[3]),
        PAST("stream/tcp", &scenes[4]),        TEST(a_shared_fifo_outlasts_its_stamps),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
