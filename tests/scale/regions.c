/* Regions, side by side in several orders, and overlapping in the ways that are hard on a search.
 */
#include "scale.h"

enum { UNIT = 64 };

/* Region `number` of `count`, within twice as many units. */
static far_block place(enum layout layout, const uint32_t *order, size_t number, size_t count)
{
    size_t backwards = count - 1 - number;
    switch (layout) {
    case ASCENDING:
        return (far_block){number, 1, 0};
    case DESCENDING:
        return (far_block){backwards, 1, 0};
    case REPEATED:
        return (far_block){0, 1, 0};
    case SHRINKING: /* each lies inside the one before */
        return (far_block){number, 2 * backwards + 1, 0};
    case GROWING:
        return (far_block){backwards, 2 * number + 1, 0};
    case SLIDING: /* each overlaps all others */
        return (far_block){order[number], count, 0};
    default:
        return (far_block){order[number], 1, 0};
    }
}

static void release_store(void *memory)
{
    host_medium.release(memory);
}

static void exchange_whole(node *owner, node *other, size_t count, far_peer **peer)
{
    void *bytes;
    size_t length;
    check_ok(far_agent_metadata(owner->agent, NULL, 0, &bytes, &length));
    step_end("export", count);
    check_ok(far_peer_add(other->agent, bytes, length, peer));
    step_end("load", count);
    check_ok(far_peer_add(other->agent, bytes, length, peer));
    step_end("load again", count);
    far_free(bytes);
}

static void exchange_singly(node *owner, node *other, far_region **regions, size_t count)
{
    step_begin();
    for (size_t i = 0; i < count; i++) {
        void *bytes;
        size_t length;
        far_peer *peer;
        check_ok(far_agent_metadata(owner->agent, &regions[i], 1, &bytes, &length));
        check_ok(far_peer_add(other->agent, bytes, length, &peer));
        far_free(bytes);
    }
    step_end("export and load singly", count);
}

/* A list for each, since one list would remember the region of the block before. */
static void look_up(node *other, far_peer *peer, const far_block *ranges, size_t count)
{
    const uint32_t *order = test_permutation(count);
    step_begin();
    for (size_t i = 0; i < count; i++) {
        const far_block *range = &ranges[order[i]];
        far_block block = {range->address + test_between(0, range->length - 1), 1, 0};
        far_list *list;
        check_ok(far_list_create(other->agent, peer, FAR_KIND_HOST, &block, 1, &list));
        check_ok(far_list_release(list));
    }
    step_end("look up", count);
}

void scale_regions(const workload *self, size_t count)
{
    store *memory = test_memory(1, sizeof *memory);
    memory->length = 2 * count * UNIT;
    host_medium.allocate(memory);
    test_defer(release_store, memory);
    node *owner = node_start(NULL, "owner", self->options);
    node *other = node_start(NULL, "other", self->options);
    const uint32_t *order = test_permutation(count);
    far_block *ranges = test_memory(count, sizeof *ranges);
    far_region **regions = test_memory(count, sizeof(far_region *));
    for (size_t i = 0; i < count; i++) {
        far_block units = place(self->variant, order, i, count);
        ranges[i] = (far_block){memory->address + units.address * UNIT, units.length * UNIT, 0};
    }
    if (self->variant == VIEWS)
        check_ok(far_region_register(owner->agent, far_pointer(memory->address), memory->length,
                                     NULL, &regions[0]));

    far_peer *peer;
    step_begin();
    for (size_t i = 0; i < count; i++)
        check_ok(far_region_register(owner->agent, far_pointer(ranges[i].address), ranges[i].length,
                                     NULL, &regions[i]));
    step_end("register", count);
    exchange_whole(owner, other, count, &peer);
    look_up(other, peer, ranges, count);
    check_ok(far_peer_forget(peer));
    exchange_singly(owner, other, regions, count);
    for (size_t i = 0; i < count; i++)
        check_ok(far_region_deregister(regions[i]));
    step_end("deregister", count);
}
