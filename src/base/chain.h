/* An intrusive, circular, doubly linked list. A node that is on no list points at itself. */
#ifndef FAR_BASE_CHAIN_H
#define FAR_BASE_CHAIN_H

#include "base/common.h"

typedef struct far_chain {
    struct far_chain *next;
    struct far_chain *previous;
} far_chain;

static inline void far_chain_init(far_chain *node)
{
    node->next = node;
    node->previous = node;
}

static inline bool far_chain_empty(const far_chain *head)
{
    return head->next == head;
}

static inline void far_chain_append(far_chain *head, far_chain *node)
{
    node->next = head;
    node->previous = head->previous;
    head->previous->next = node;
    head->previous = node;
}

/* Returns whether the node was on a list. */
static inline bool far_chain_remove(far_chain *node)
{
    bool linked = node->next != node;
    node->previous->next = node->next;
    node->next->previous = node->previous;
    far_chain_init(node);
    return linked;
}

/* Takes the first node off, or returns null. */
static inline far_chain *far_chain_pop(far_chain *head)
{
    far_chain *node = head->next;
    if (node == head)
        return NULL;
    head->next = node->next;
    node->next->previous = head;
    far_chain_init(node);
    return node;
}

/* The body may remove `node`, and no other. */
#define FAR_CHAIN_EACH(node, head)                                                                 \
    for (far_chain * (node) = (head)->next, *node##_next = (node)->next; (node) != (head);         \
         (node) = node##_next, node##_next = (node)->next)

#endif
