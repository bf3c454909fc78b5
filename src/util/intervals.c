/* A treap: a search tree by space, start and generation, and a heap by a hash of each node's
 * address. Its depth, and so that of the recursion, is logarithmic. */
#include "util/intervals.h"

/* NOLINTBEGIN(misc-no-recursion) */

static bool precedes(const far_interval *a, const far_interval *b)
{
    if (a->space != b->space)
        return a->space < b->space;
    if (a->start != b->start)
        return a->start < b->start;
    return a->generation != b->generation ? a->generation < b->generation
                                          : (uintptr_t)a < (uintptr_t)b;
}

static uint64_t priority_of(const far_interval *node)
{
    uint64_t mixed = (uintptr_t)node * UINT64_C(0x9e3779b97f4a7c15);
    return (mixed ^ mixed >> 32) * UINT64_C(0x9e3779b97f4a7c15);
}

static far_interval *refresh(far_interval *node)
{
    node->furthest = node->end;
    node->newest = node->generation;
    for (int side = 0; side < 2; side++)
        if (node->children[side]) {
            node->furthest = far_max(node->furthest, node->children[side]->furthest);
            node->newest = far_max(node->newest, node->children[side]->newest);
        }
    return node;
}

static far_interval *insert(far_interval *node, far_interval *interval)
{
    if (!node)
        return far_intervals_single(interval);
    int side = precedes(node, interval);
    far_interval *child = node->children[side] = insert(node->children[side], interval);
    if (child != interval || priority_of(child) <= priority_of(node)) {
        node->furthest = far_max(node->furthest, interval->end);
        node->newest = far_max(node->newest, interval->generation);
        return node;
    }
    node->children[side] = child->children[!side];
    child->children[!side] = refresh(node);
    return refresh(child);
}

static far_interval *join(far_interval *low, far_interval *high)
{
    if (!low || !high)
        return low ? low : high;
    if (priority_of(low) > priority_of(high)) {
        low->children[1] = join(low->children[1], high);
        return refresh(low);
    }
    high->children[0] = join(low, high->children[0]);
    return refresh(high);
}

static far_interval *extract(far_interval *node, const far_interval *interval)
{
    if (node == interval)
        return join(node->children[0], node->children[1]);
    int side = precedes(node, interval);
    node->children[side] = extract(node->children[side], interval);
    bool decisive = node->furthest == interval->end || node->newest == interval->generation;
    return decisive ? refresh(node) : node;
}

far_interval *far_intervals_next(far_interval *root, far_interval_query query,
                                 const far_interval *after)
{
    for (far_interval *node = root; node && node->furthest >= query.earliest_end;) {
        bool too_late = node->start > query.latest_start;
        if (!too_late && (!after || precedes(after, node))) {
            far_interval *earlier = far_intervals_next(node->children[0], query, after);
            if (earlier || node->end >= query.earliest_end)
                return earlier ? earlier : node;
        }
        node = node->children[!too_late];
    }
    return NULL;
}

static uint64_t newest_below(const far_interval *node, int side)
{
    return node->children[side] ? node->children[side]->newest : 0;
}

/* The subtree with the newer intervals is searched first, since a match there may rule out all of
 * the other subtree. */
void far_intervals_search(far_interval *root, far_interval_search *search)
{
    far_interval_query query = search->query;
    far_interval *node = root;
    while (node && node->furthest >= query.earliest_end && node->newest > search->generation) {
        if (node->space != search->space || node->start > query.latest_start) {
            node = node->children[node->space < search->space];
            continue;
        }
        if (node->end >= query.earliest_end && node->generation > search->generation &&
            (!search->accepts || search->accepts(search, node))) {
            search->generation = node->generation;
            search->found = node;
        }
        int newer = newest_below(node, 1) >= newest_below(node, 0);
        far_intervals_search(node->children[newer], search);
        node = node->children[!newer];
    }
}

/* NOLINTEND(misc-no-recursion) */

void far_intervals_insert(far_interval **root, far_interval *interval)
{
    *root = insert(*root, interval);
}

void far_intervals_remove(far_interval **root, far_interval *interval)
{
    *root = extract(*root, interval);
}
