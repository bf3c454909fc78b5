/* An intrusive, circular, doubly linked list. A node that is on no list points at itself. */
#ifndef FARCOPY_BACKEND_DLIST_H
#define FARCOPY_BACKEND_DLIST_H

#include <farcopy/backend/common.h>

typedef struct far_dlist {
    struct far_dlist *next;
    struct far_dlist *previous;
} far_dlist;

static inline void far_dlist_init(far_dlist *item)
{
    item->next = item;
    item->previous = item;
}

static inline bool far_dlist_empty(const far_dlist *head)
{
    return head->next == head;
}

static inline void far_dlist_append(far_dlist *head, far_dlist *item)
{
    item->next = head;
    item->previous = head->previous;
    head->previous->next = item;
    head->previous = item;
}

/* Returns whether the node was on a list. */
static inline bool far_dlist_remove(far_dlist *item)
{
    bool linked = item->next != item;
    item->previous->next = item->next;
    item->next->previous = item->previous;
    far_dlist_init(item);
    return linked;
}

/* Takes the first node off, or returns null. */
static inline far_dlist *far_dlist_pop(far_dlist *head)
{
    far_dlist *item = head->next;
    if (item == head)
        return NULL;
    head->next = item->next;
    item->next->previous = head;
    far_dlist_init(item);
    return item;
}

/* The body may remove `node`, and no other. */
#define FAR_DLIST_EACH(node, head)                                                                 \
    for (far_dlist * (node) = (head)->next, *node##_next = (node)->next; (node) != (head);         \
         (node) = node##_next, node##_next = (node)->next)

#endif
