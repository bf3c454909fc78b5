/* A treap whose priorities are hashes of the nodes' addresses, so recursion is logarithmic. */
#include "util/intervals.h"

#include <farcopy/backend/hash_table.h>

/* NOLINTBEGIN(misc-no-recursion) */

static bool precedes(const far_interval *a, const far_interval *b)
{
    return a->start != b->start ? a->start < b->start : (uintptr_t)a < (uintptr_t)b;
}

static far_interval *update_furthest(far_interval *node)
{
    node->furthest = far_max(node->end, far_max(node->left ? node->left->furthest : 0,
                                                node->right ? node->right->furthest : 0));
    return node;
}

static far_interval *merge(far_interval *low, far_interval *high)
{
    if (!low || !high)
        return low ? low : high;
    if (far_hash_number((uintptr_t)low) > far_hash_number((uintptr_t)high)) {
        low->right = merge(low->right, high);
        return update_furthest(low);
    }
    high->left = merge(low, high->left);
    return update_furthest(high);
}

/* Parts a tree into what comes before and after `pivot`, which itself is left out. */
static void split(far_interval *node, const far_interval *pivot, far_interval **low,
                  far_interval **high)
{
    if (!node || node == pivot) {
        *low = node ? node->left : NULL;
        *high = node ? node->right : NULL;
    } else if (precedes(node, pivot)) {
        split(node->right, pivot, &node->right, high);
        *low = update_furthest(node);
    } else {
        split(node->left, pivot, low, &node->left);
        *high = update_furthest(node);
    }
}

far_interval *far_intervals_next(far_interval *root, far_interval_query query,
                                 const far_interval *after)
{
    for (far_interval *node = root; node && node->furthest >= query.earliest_end;) {
        bool too_late = node->start > query.latest_start;
        if (!too_late && (!after || precedes(after, node))) {
            far_interval *earlier = far_intervals_next(node->left, query, after);
            if (earlier || node->end >= query.earliest_end)
                return earlier ? earlier : node;
        }
        node = too_late ? node->left : node->right;
    }
    return NULL;
}

/* NOLINTEND(misc-no-recursion) */

void far_intervals_insert(far_interval **root, far_interval *interval)
{
    far_interval *low;
    far_interval *high;
    split(*root, interval, &low, &high);
    interval->left = NULL;
    interval->right = NULL;
    *root = merge(merge(low, update_furthest(interval)), high);
}

void far_intervals_remove(far_interval **root, far_interval *interval)
{
    far_interval *low;
    far_interval *high;
    split(*root, interval, &low, &high);
    *root = merge(low, high);
}
