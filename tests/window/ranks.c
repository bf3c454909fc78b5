#include "window/ranks.h"

#include "net/socket.h"

#include <malloc.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

const char *const mixed_paths[] = {"threads=1", "threads=1 paths=tcp", "threads=1 paths=ring,tcp",
                                   "threads=1 paths=cma,tcp", NULL};
const char *const default_paths[] = {"", NULL};
const char *const tcp_paths[] = {"paths=tcp", NULL};

struct rank_threads {
    rank *ranks;
    const void **parts;
    pthread_barrier_t barrier;
    void (*function)(rank *self);
};

void ranks_meet(rank *self)
{
    int outcome = pthread_barrier_wait(&self->rank_threads->barrier);
    check(outcome == 0 || outcome == PTHREAD_BARRIER_SERIAL_THREAD);
}

int ranks_allgather(void *context, const void *own, void *all, size_t length)
{
    rank *self = context;
    self->rank_threads->parts[self->number] = own;
    ranks_meet(self);
    for (uint32_t i = 0; i < self->size; i++)
        memcpy((char *)all + i * length, self->rank_threads->parts[i], length);
    ranks_meet(self);
    return 0;
}

static void run_rank(unsigned number, void *shared)
{
    struct rank_threads *rank_threads = shared;
    rank *self = &rank_threads->ranks[number];
    check_ok(far_group_create(self->agent, number, self->size, ranks_allgather, self, NULL,
                              &self->world));
    rank_threads->function(self);
    if (self->world)
        check_ok(far_group_release(self->world));
}

void ranks_run(uint32_t size, const char *const *options, void (*function)(rank *self))
{
    struct rank_threads rank_threads = {.ranks = test_memory(size, sizeof(rank)),
                                        .parts = test_memory(size, sizeof(void *)),
                                        .function = function};
    for (uint32_t i = 0, turn = 0; i < size; i++, turn = options[turn + 1] ? turn + 1 : 0)
        rank_threads.ranks[i] =
            (rank){.number = i,
                   .size = size,
                   .agent = node_start(NULL, test_text("rank%u", i), options[turn])->agent,
                   .rank_threads = &rank_threads};
    check(pthread_barrier_init(&rank_threads.barrier, NULL, size) == 0);
    test_threads(size, run_rank, &rank_threads);
    check(pthread_barrier_destroy(&rank_threads.barrier) == 0);
}

void ranks_revoke(rank *self, uint32_t owner, uint32_t other)
{
    char name[32];
    (void)snprintf(name, sizeof name, "rank%u", other);
    ranks_meet(self);
    if (self->number == owner)
        check_soon(far_agent_revoke(self->agent, name) == FAR_OK);
    ranks_meet(self);
}

void ranks_readmit(rank *self, uint32_t owner, uint32_t other)
{
    ranks_meet(self);
    if (self->number == other) {
        void *address;
        size_t length;
        far_peer *peer;
        check_ok(far_agent_metadata(self->rank_threads->ranks[owner].agent, &(far_region *){0}, 0,
                                    &address, &length));
        check_ok(far_peer_add(self->agent, address, length, &peer));
        far_free(address);
    }
    ranks_meet(self);
}

static bool is_direct_after_a_get(far_window *window, uint32_t target)
{
    char byte;
    far_window_info info = FAR_INIT(info);
    check_ok(far_window_get(window, &byte, 1, target, 0, NULL));
    check_ok(far_window_flush(window, target));
    check_ok(far_window_describe(window, target, &info));
    return info.direct;
}

void await_direct(far_window *window, uint32_t target)
{
    check_soon(is_direct_after_a_get(window, target));
}

uint64_t calls_made(const rank *self)
{
    far_agent_info info = FAR_INIT(info);
    check_ok(far_agent_describe(self->agent, &info));
    return info.transfers_done;
}

size_t heap_in_use(void)
{
    struct mallinfo2 info = mallinfo2();
    return info.uordblks + info.hblkhd;
}

unsigned free_port(void)
{
    far_ports ports;
    far_address loopback = far_address_make((const uint8_t[]){127, 0, 0, 1}, 4, 0);
    check_ok(far_ports_open(&ports, &loopback, 1, 0));
    unsigned port = ports.port;
    far_ports_close(&ports);
    return port;
}

struct joining {
    far_agent *agent;
    far_group *world;
    uint32_t number;
    uint32_t size;
    unsigned port;
    uint64_t timeout;
};

static far_status join_there(void *arguments)
{
    struct joining *joining = arguments;
    char text[32];
    (void)snprintf(text, sizeof text, "%u", joining->number);
    check(setenv("FARCOPY_RANK", text, 1) == 0);
    (void)snprintf(text, sizeof text, "%u", joining->size);
    check(setenv("FARCOPY_SIZE", text, 1) == 0);
    (void)snprintf(text, sizeof text, "127.0.0.1:%u", joining->port);
    far_group_options options = {.size = sizeof options,
                                 .timeout = joining->timeout,
                                 .rendezvous = text,
                                 .token = "a token"};
    return far_group_join(joining->agent, &options, &joining->world);
}

struct join_plan {
    member *members;
    struct joining joining;
};

static void join_member(unsigned number, void *shared)
{
    const struct join_plan *join_plan = shared;
    member *self = &join_plan->members[number];
    struct joining joining = join_plan->joining;
    joining.agent = self->node->agent;
    joining.number = number;
    check_ok(process_call(self->node->home, join_there, &joining, sizeof joining));
    self->world = joining.world;
}

member *members_start(uint32_t size, const char *options, uint64_t timeout)
{
    struct join_plan join_plan = {.members = test_memory(size, sizeof(member))};
    for (uint32_t i = 0; i < size; i++)
        join_plan.members[i].node =
            node_start(process_start(NULL), test_text("rank%u", i), options);
    join_plan.joining = (struct joining){.size = size, .port = free_port(), .timeout = timeout};
    test_threads(size, join_member, &join_plan);
    return join_plan.members;
}
