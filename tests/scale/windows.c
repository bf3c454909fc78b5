/* Windows of a group whose ranks are threads, and ranges attached to one. Rank 0 marks the steps,
 * and the heap that it sees is that of all ranks. */
#include "scale.h"

#include "harness/gathering.h"

#include <farcopy/window.h>

enum { RANKS = 2, PART_BYTES = 64 };

struct world {
    size_t count;
    gathering gathering;
    struct rank {
        struct world *world;
        unsigned number;
        far_agent *agent;
        far_group *group;
        far_window **windows;
        uint8_t *memory;
        const uint32_t *order;
    } ranks[RANKS];
    void (*work)(struct rank *rank, size_t count);
};

static int gather(void *context, const void *own, void *all, size_t length)
{
    struct rank *rank = context;
    return gathering_join(&rank->world->gathering, rank->number, RANKS, own, all, length);
}

/* No step begins before all have ended the last. A null name counts for nothing. */
static void mark(struct rank *rank, const char *name)
{
    check_ok(far_group_allgather(rank->group, NULL, NULL, 0));
    if (rank->number == 0 && name)
        step_end(name, rank->world->count);
    else if (rank->number == 0)
        step_begin();
    check_ok(far_group_allgather(rank->group, NULL, NULL, 0));
}

static void run_rank(unsigned number, void *shared)
{
    struct world *world = shared;
    struct rank *rank = &world->ranks[number];
    check_ok(far_group_create(rank->agent, number, RANKS, gather, rank, NULL, &rank->group));
    mark(rank, NULL);
    world->work(rank, world->count);
    check_ok(far_group_release(rank->group));
}

static void run_world(const workload *self, size_t count, void (*work)(struct rank *, size_t))
{
    struct world *world = test_memory(1, sizeof *world);
    world->count = count;
    world->work = work;
    for (unsigned i = 0; i < RANKS; i++) {
        struct rank *rank = &world->ranks[i];
        *rank = (struct rank){world, i, .memory = test_memory(count, PART_BYTES)};
        rank->windows = test_memory(count, sizeof(far_window *));
        rank->order = test_permutation(count);
        rank->agent = node_start(NULL, test_text("rank %u", i), self->options)->agent;
    }
    test_threads(RANKS, run_rank, world);
}

static uint8_t *part(const struct rank *rank, size_t number)
{
    return rank->memory + number * PART_BYTES;
}

static void use_windows(struct rank *rank, size_t count)
{
    static const uint64_t word = 1;
    uint32_t next = (rank->number + 1) % RANKS;
    for (size_t i = 0; i < count; i++)
        check_ok(far_window_create(rank->group, part(rank, i), PART_BYTES, &rank->windows[i]));
    mark(rank, "create");
    for (size_t i = 0; i < count; i++)
        check_ok(far_window_put(rank->windows[i], &word, sizeof word, next, 0, NULL));
    for (size_t i = 0; i < count; i++)
        check_ok(far_window_flush(rank->windows[rank->order[i]], next));
    mark(rank, "put and flush");
    for (size_t i = 0; i < count; i++)
        check_ok(far_window_free(rank->windows[i]));
    mark(rank, "fence and free");

    for (size_t i = 0; i < count; i++)
        check_ok(far_window_allocate(rank->group, PART_BYTES, &(void *){NULL}, &rank->windows[i]));
    mark(rank, "allocate");
    for (size_t i = 0; i < count; i++)
        check_ok(far_window_fetch_and_op(rank->windows[i], &word, &(uint64_t){0}, FAR_UINT64,
                                         FAR_SUM, next, 0));
    mark(rank, "first atomic");
    for (size_t i = 0; i < count; i++)
        check_ok(far_window_free(rank->windows[i]));
    mark(rank, "fence and free those");
}

void scale_windows(const workload *self, size_t count)
{
    run_world(self, count, use_windows);
}

static void use_attachments(struct rank *rank, size_t count)
{
    far_window *window;
    check_ok(far_window_create_dynamic(rank->group, &window));
    mark(rank, NULL);
    for (size_t i = count; i-- > 0;)
        check_ok(far_window_attach(window, part(rank, i), PART_BYTES));
    mark(rank, "attach, descending");
    for (size_t i = 0; i < count; i++)
        check_ok(far_window_detach(window, part(rank, i)));
    mark(rank, "detach, ascending");
    check_ok(far_window_free(window));
}

void scale_attachments(const workload *self, size_t count)
{
    run_world(self, count, use_attachments);
}
