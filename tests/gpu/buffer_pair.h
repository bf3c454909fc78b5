/* What the tests of the `cuda` path share: two registered buffers, and transfers between them. */
#ifndef TESTS_GPU_BUFFER_PAIR_H
#define TESTS_GPU_BUFFER_PAIR_H

#include "gpu/media.h"
#include "harness/plan.h"

#include <stdlib.h>
#include <string.h>

/* Stands out among what a driver allocates for itself. */
#define LARGE ((gpu_is_standin() ? 4 : 96) * FAR_MIB)

typedef struct buffer_pair {
    buffer *local;
    far_peer *peer;
    buffer *remote;
} buffer_pair;

static inline node *start(process *home, const char *name, const char *options)
{
    if (gpu_lacking())
        skip_because("%s", gpu_lacking());
    return node_start(home, name, options);
}

static inline node *start_apart(const char *name, const char *options)
{
    if (gpu_lacking())
        skip_because("%s", gpu_lacking());
    return node_start(process_start(NULL), name, options);
}

static inline void need_standin(const char *what)
{
    if (!gpu_is_standin())
        skip_because("only the stand-in driver can %s", what);
}

static inline buffer_pair pair_open(node *here, const medium *local, node *there,
                                    const medium *remote, uint64_t bytes)
{
    buffer_pair two = {buffer_create(here, local, bytes), NULL,
                       buffer_create(there, remote, bytes)};
    buffer_open(two.local, 0);
    buffer_open(two.remote, 0);
    if (here != there)
        two.peer = node_meet(here, there);
    return two;
}

static inline void pair_close(buffer_pair two)
{
    buffer_close(two.local);
    buffer_close(two.remote);
    buffer_free(two.local);
    buffer_free(two.remote);
}

static inline plan *scattered(buffer_pair two, far_operation operation, size_t count, uint64_t most)
{
    plan *moves = plan_create(operation, two.local, two.peer, two.remote, count);
    plan_scatter(moves, 1, most);
    return moves;
}

static inline outcome verify(const plan *moves, bool fallback)
{
    outcome ended = plan_verify(moves, NULL);
    check_that(strcmp(ended.path, "cuda") == 0 && ended.fallback == fallback && *ended.reason,
               "the path was '%s'%s: %s", ended.path, ended.fallback ? ", as a fallback" : "",
               ended.reason);
    return ended;
}

/* A transfer that its caller's thread posts, and one that is cut into chunks. */
static inline void verify_direction(buffer_pair two, far_operation operation, bool fallback)
{
    verify(scattered(two, operation, 3, 100), fallback);
    verify(scattered(two, operation, 4096, two.local->place.length / 8), fallback);
}

static inline void verify_both_directions(buffer_pair two, bool fallback)
{
    verify_direction(two, FAR_READ, fallback);
    verify_direction(two, FAR_WRITE, fallback);
}

static inline void need_streams(void)
{
    if (getenv("FARCOPY_TEST_COMPUTE_SANITIZER"))
        skip_because("under compute-sanitizer no launch passes a stalled stream");
}

static inline void end_stall(void *stall)
{
    gpu_stall_end(stall);
}

static inline far_status measure_free_bytes(void *bytes)
{
    *(size_t *)bytes = gpu_free_bytes(0);
    return FAR_OK;
}

static inline size_t free_bytes(const node *where)
{
    size_t bytes = 0;
    check_ok(process_call(where->home, measure_free_bytes, &bytes, sizeof bytes));
    return bytes;
}

static inline far_status fall_asleep(void *address)
{
    gpu_sleep(*(void **)address);
    return FAR_OK;
}

static inline far_status wake_up(void *address)
{
    gpu_wake(*(void **)address);
    return FAR_OK;
}

static inline void put_to_sleep(buffer *memory)
{
    check_ok(process_call(memory->owner->home, fall_asleep, &memory->place.address, 8));
}

static inline void wake(buffer *memory)
{
    check_ok(process_call(memory->owner->home, wake_up, &memory->place.address, 8));
    buffer_fill(memory);
}

static inline void need_fabric(void)
{
    if (!gpu_has_fabric())
        skip_because("the driver makes no memory with fabric handles here");
}

#endif
