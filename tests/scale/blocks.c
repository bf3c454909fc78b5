/* Scattered blocks. The pools are the same at both sizes, so that both miss the caches alike. */
#include "scale.h"

enum { SLOT_BYTES = 256 };

/* Block i has the same length in every array. They lie apart as long as the pool has room. */
static far_block *scatter(const pool *memory, enum lengths lengths, size_t count)
{
    size_t slots = memory->place.length / SLOT_BYTES;
    const uint32_t *order = test_permutation(slots);
    far_block *blocks = test_memory(count, sizeof *blocks);
    for (size_t i = 0; i < count; i++) {
        blocks[i].address = memory->place.address + (uint64_t)order[i % slots] * SLOT_BYTES;
        blocks[i].length = lengths == EQUAL ? SLOT_BYTES : 1 + i * 37 % SLOT_BYTES;
    }
    return blocks;
}

void scale_lists(const workload *self, size_t count)
{
    node *here = node_start(NULL, "here", self->options);
    const far_block *blocks = scatter(pool_create(here, 32 * FAR_MIB), self->variant, count);
    far_list *list;
    step_begin();
    check_ok(far_list_create(here->agent, NULL, FAR_KIND_HOST, blocks, count, &list));
    step_end("create, a block", count);
    check_ok(far_list_release(list));
}

static void move(far_transfer *transfer, const char *posting, const char *moving, size_t count)
{
    check_ok(far_transfer_post(transfer));
    step_end(posting, count);
    see_through(transfer);
    step_end(moving, count);
}

void scale_transfers(const workload *self, size_t count)
{
    pair two = pair_open(self->options, scale_most() * SLOT_BYTES);
    const far_block *local = scatter(two.local, self->variant, count);
    const far_block *remote = scatter(two.remote, self->variant, count);
    const uint32_t *indices = test_permutation(count);
    far_list *lists[2];
    far_transfer *transfers[2];
    check_ok(far_list_create(two.agent, NULL, FAR_KIND_HOST, local, count, &lists[0]));
    check_ok(far_list_create(two.agent, two.peer, FAR_KIND_HOST, remote, count, &lists[1]));

    step_begin();
    check_ok(far_transfer_make(FAR_READ, lists[0], indices, lists[1], indices, count, NULL,
                               &transfers[0]));
    step_end("make from indices", count);
    move(transfers[0], "post it", "read", count);
    check_ok(far_transfer_create(two.agent, FAR_WRITE, local, two.peer, remote, count, NULL,
                                 &transfers[1]));
    step_end("make in one step", count);
    move(transfers[1], "post that", "write", count);
    for (size_t i = 0; i < 2; i++) {
        check_ok(far_transfer_release(transfers[i]));
        check_ok(far_list_release(lists[i]));
    }
}
