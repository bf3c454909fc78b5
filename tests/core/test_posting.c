/* A thread that posts waits for no other. Each case holds a lock that threads towards one peer have
 * in common, as a thread would that lost its processor there. */
#include "backends/local/link.h"
#include "backends/tcp/link.h"
#include "core/link.h"
#include "core/rail.h"
#include "core/route.h"
#include "core/transfer.h"
#include "harness/plan.h"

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

static void hold_lane(far_route *route, bool held)
{
    far_local_link *link = route->link->context;
    (held ? far_lock : far_unlock)(&link->end.lock);
}

static void hold_stream(far_route *route, bool held)
{
    far_tcp_rail *rail = FAR_CONTAINER(route->rails.next, far_rail, node)->context;
    far_tcp_stream *express = &rail->lanes->stream;
    if (held) {
        far_lock(&express->lock);
        return;
    }
    while (!far_unlock_unless_told(&express->lock))
        continue;
    far_tcp_stream_sweep(express); /* has it take the turn that this thread owes */
}

struct stage {
    const struct scene *scene;
    far_route *route;
    job *jobs[JOBS];
    atomic_bool held;
    atomic_bool posted;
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

static void posts_pass_a_held_lock(void)
{
    struct stage stage = {.scene = test_data()};
    node *here = node_start(NULL, "here", stage.scene->options);
    node *there = node_start(process_start(NULL), "there", stage.scene->options);
    buffer *local = buffer_create(here, stage.scene->medium, (uint64_t)JOBS * LENGTH);
    buffer *remote = buffer_create(there, stage.scene->medium, (uint64_t)JOBS * LENGTH);
    buffer_open(local, 0);
    buffer_open(remote, 0);
    far_peer *peer = node_meet(here, there);
    for (uint64_t i = 0; i < JOBS; i++) {
        plan *moves = plan_create(FAR_WRITE, local, peer, remote, 1);
        plan_add(moves, i * LENGTH, i * LENGTH, LENGTH);
        stage.jobs[i] = job_start(moves, NULL);
        check_ok(job_wait(stage.jobs[i], PATIENCE));
    }
    stage.route = stage.jobs[0]->transfer->run.route;
    buffer_fill(local);

    test_threads(2, hold_or_post, &stage);
    for (size_t i = 0; i < JOBS; i++) {
        check_soon(has_ended(stage.jobs[i])); /* with no help from a thread that waits */
        check_ok(job_wait(stage.jobs[i], 0));
        plan_apply(stage.jobs[i]->plan);
    }
    buffer_check(remote);
}

#define PAST(name, options, medium, hold)                                                          \
    {                                                                                              \
        "posts_pass_a_held_lock/" name, posts_pass_a_held_lock, &(struct scene)                    \
        {                                                                                          \
            options, &(medium), hold                                                               \
        }                                                                                          \
    }

int main(int argc, char **argv)
{
    const test_case cases[] = {
        PAST("route/ring", "paths=ring", host_medium, hold_route),
        PAST("route/tcp", "paths=tcp", host_medium, hold_route),
        PAST("lane/ring", "paths=ring", host_medium, hold_lane),
        PAST("lane/mapped", "paths=mapped", mapped_medium, hold_lane),
        PAST("stream/tcp", "paths=tcp", host_medium, hold_stream),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
