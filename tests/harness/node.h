/* A node is an agent in this process or in a peer process, driven in the same way in both.
 * Handles that these calls give belong to the node's process. */
#ifndef FAR_HARNESS_NODE_H
#define FAR_HARNESS_NODE_H

#include "harness/process.h"

typedef struct node {
    process *home;
    far_agent *agent; /* null once destroyed */
    far_queue *queue; /* the agent's own */
    const char *name;
} node;

/* `options` is null or a text such as "paths=ring timeout=2s"; a later word overrides an earlier.
 * The agent is destroyed when the case ends. */
node *node_start(process *home, const char *name, const char *options);
void node_destroy(node *self);

typedef struct blob {
    uint8_t *bytes; /* in this process, until the case ends */
    size_t length;
} blob;

blob node_metadata(node *self, far_region *const *regions, size_t count);
far_peer *node_load(node *self, blob metadata);

/* Loads the whole metadata of `other`. */
far_peer *node_meet(node *self, node *other);

far_status node_remove(node *self, far_peer *peer);
far_status node_revoke(node *self, const char *name);
far_status node_deregister(node *self, far_region *region);

/* Its pointers mean nothing outside the node's process. */
far_agent_info node_describe(node *self);

/* Where its tcp path listens, or 0 if it has none. */
uint16_t node_port(const node *self);

far_status node_notify(node *self, far_peer *peer, const void *message, size_t length);

typedef struct note {
    char sender[FAR_MAX_NAME + 1];
    uint64_t incarnation;
    size_t length;
    const char *message; /* until the next call into the node's process */
} note;

/* Takes one notification, or gives FAR_PENDING. */
far_status node_receive(node *self, uint64_t timeout, note *received);

#endif
