#include "rdma/hosts.h"

#include "gpu/device.h"

#include <farcopy/backend/error.h>

#include <string.h>

static const char *options_with(const char *options)
{
    return test_text("paths=rdma log=error %s", options ? options : "");
}

static process *start_on(int host)
{
    card_use_host(host);
    process *home = process_start(NULL);
    card_use_host(0);
    return home;
}

hosts hosts_open(hosts_shape shape)
{
    const medium *local = shape.local ? shape.local : &host_medium;
    const medium *remote = shape.remote ? shape.remote : &host_medium;
    uint64_t bytes = shape.bytes ? shape.bytes : 2 * FAR_MIB;
    if ((local->kind == FAR_KIND_GPU || remote->kind == FAR_KIND_GPU) && gpu_lacking())
        skip_because("%s", gpu_lacking());
    card_start(test_text("hosts=2 cards=1 hurry=20 %s", shape.cards ? shape.cards : ""));
    hosts two = {.owner = node_start(shape.owner_here ? NULL : start_on(1), "owner",
                                     options_with(shape.options))};
    two.initiator = node_start(NULL, "initiator", options_with(shape.options));
    two.local = buffer_create(two.initiator, local, bytes);
    two.remote = buffer_create(two.owner, remote, bytes);
    buffer_open(two.local, 0);
    buffer_open(two.remote, shape.remote_flags);
    two.peer = node_meet(two.initiator, two.owner);
    return two;
}

buffer *hosts_add(int host, const char *name, const char *options, uint64_t bytes)
{
    buffer *its =
        buffer_create(node_start(start_on(host), name, options_with(options)), &host_medium, bytes);
    buffer_open(its, 0);
    return its;
}

plan *hosts_bulk(const hosts *two, far_operation operation)
{
    plan *moves = plan_create(operation, two->local, two->peer, two->remote, 4096);
    plan_scatter(moves, 4 * FAR_KIB, 128 * FAR_KIB);
    buffer_fill(plan_source(moves));
    return moves;
}

plan *hosts_tiny(const hosts *two, far_operation operation)
{
    plan *moves = plan_create(operation, two->local, two->peer, two->remote, 1);
    plan_add(moves, 100, 200, 300);
    return moves;
}

outcome hosts_move(const hosts *two)
{
    plan_verify(hosts_bulk(two, FAR_READ), NULL);
    return plan_verify(hosts_bulk(two, FAR_WRITE), NULL);
}

far_status hosts_move_listed(const plan *all, uint32_t first, uint32_t count)
{
    far_agent *agent = all->local->owner->agent;
    far_list *local;
    far_list *remote;
    far_transfer *transfer;
    uint32_t indices[64];
    check(count <= FAR_COUNT(indices));
    for (uint32_t i = 0; i < count; i++)
        indices[i] = first + i;
    check_ok(far_list_create(agent, NULL, FAR_KIND_HOST, all->local_blocks, all->count, &local));
    check_ok(
        far_list_create(agent, all->peer, FAR_KIND_HOST, all->remote_blocks, all->count, &remote));
    check_ok(
        far_transfer_make(all->operation, local, indices, remote, indices, count, NULL, &transfer));
    check_ok(far_transfer_post(transfer));
    far_error ended;
    far_error_keep(&ended, far_transfer_wait(transfer, PATIENCE));
    check_ok(far_transfer_release(transfer));
    check(far_list_release(local) == FAR_OK && far_list_release(remote) == FAR_OK);
    return far_error_raise(&ended);
}

void hosts_await(job *moving)
{
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moving->plan);
    buffer_check(moving->plan->local);
    buffer_check(moving->plan->remote);
}

far_rail_info hosts_rail(const hosts *two, int local, int remote)
{
    far_rail_info rails[2 * CARD_PER_HOST * CARD_PER_HOST] = {{.size = sizeof *rails}};
    const char *name = test_text("%s:1>%s:1", card_describe(CARD(0, local)).name,
                                 card_describe(CARD(1, remote)).name);
    far_rail_info found = {0};
    size_t count;
    check_ok(far_agent_rails(two->initiator->agent, two->peer, rails, FAR_COUNT(rails), &count));
    check(count <= FAR_COUNT(rails));
    for (size_t i = 0; i < count; i++)
        if (strcmp(rails[i].name, name) == 0) {
            check_that(!found.size, "%s is listed twice", name);
            found = rails[i];
        }
    return found;
}

static far_status wait_pinned(void *agent)
{
    return far_agent_wait_pinned(*(far_agent **)agent, PATIENCE);
}

far_status node_wait_pinned(node *self)
{
    return process_call(self->home, wait_pinned, (void *)&self->agent, sizeof(void *));
}

void hosts_connect_messages(const hosts *two)
{
    uint64_t before = card_count(CARD_ALL).requests[IBV_WR_SEND];
    check_soon(node_notify(two->initiator, two->peer, "", 0) == FAR_OK &&
               card_count(CARD_ALL).requests[IBV_WR_SEND] > before);
    for (note received; node_receive(two->owner, 0, &received) == FAR_OK;)
        continue;
}
