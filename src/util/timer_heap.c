/* A pairing heap. A task's children are linked by `next`, and `previous` leads back along those
 * siblings and then to the parent. In a root, neither pointer has a meaning. */
#include "util/timer_heap.h"

static far_task *join(far_task *one, far_task *other)
{
    if (!one || !other)
        return one ? one : other;
    bool earlier = one->due != other->due ? one->due < other->due : one->sequence < other->sequence;
    far_task *parent = earlier ? one : other;
    far_task *child = earlier ? other : one;
    child->previous = parent;
    child->next = parent->child;
    if (child->next)
        child->next->previous = child;
    parent->child = child;
    return parent;
}

/* Joining the siblings in pairs first is what keeps the cost logarithmic. */
static far_task *join_siblings(far_task *task)
{
    far_task *pairs = NULL;
    while (task) {
        far_task *rest = task->next ? task->next->next : NULL;
        far_task *pair = join(task, task->next);
        pair->next = pairs;
        pairs = pair;
        task = rest;
    }
    far_task *root = NULL;
    while (pairs) {
        far_task *rest = pairs->next;
        root = join(root, pairs);
        pairs = rest;
    }
    return root;
}

void far_timer_heap_add(far_timer_heap *heap, far_task *task, uint64_t due)
{
    task->due = due;
    task->sequence = heap->next_sequence++;
    task->child = NULL;
    task->queued = true;
    heap->first = join(heap->first, task);
}

void far_timer_heap_remove(far_timer_heap *heap, far_task *task)
{
    far_task *children = join_siblings(task->child);
    task->queued = false;
    if (task == heap->first) {
        heap->first = children;
        return;
    }
    far_task *previous = task->previous;
    *(previous->child == task ? &previous->child : &previous->next) = task->next;
    if (task->next)
        task->next->previous = previous;
    heap->first = join(heap->first, children);
}
