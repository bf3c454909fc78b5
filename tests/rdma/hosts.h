/* Two hosts on the stand-in for cards: the initiator is in this process on host 0, and the owner in
 * another on host 1. */
#ifndef TESTS_RDMA_HOSTS_H
#define TESTS_RDMA_HOSTS_H

#include "card/card.h"
#include "harness/plan.h"

#include <farcopy/network.h>

enum { HERE = CARD(0, 0), THERE = CARD(1, 0) };
enum { OF_A_PORT = 2 }; /* registrations: its sink and its scratch memory */

typedef struct hosts {
    node *initiator;
    node *owner;
    far_peer *peer;
    buffer *local;
    buffer *remote;
} hosts;

/* Every field is optional. */
typedef struct hosts_shape {
    const char *cards;   /* settings of card.h, after "hosts=2 cards=1 hurry=20" */
    const char *options; /* of both agents, after "paths=rdma log=error" */
    const medium *local;
    const medium *remote;
    uint64_t bytes; /* in each buffer; by default 2 MiB */
    uint32_t remote_flags;
    bool owner_here; /* both agents are in this process and on host 0 */
} hosts_shape;

/* Nothing has connected yet. Skips the case if it needs a GPU and there is none. */
hosts hosts_open(hosts_shape shape);

/* Starts a further agent in a process of its own, with a registered buffer of host memory. */
buffer *hosts_add(int host, const char *name, const char *options, uint64_t bytes);

/* Scattered blocks that fill both buffers, with fresh bytes in the source; or a few bytes. */
plan *hosts_bulk(const hosts *two, far_operation operation);
plan *hosts_tiny(const hosts *two, far_operation operation);

/* Verifies a bulk plan each way, and returns the outcome of the write. */
outcome hosts_move(const hosts *two);

/* Moves `count` blocks of a plan, from `first` on, with lists of all its blocks. The plan's local
 * buffer is in this process. The models stay as they are. */
far_status hosts_move_listed(const plan *all, uint32_t first, uint32_t count);

/* Waits for a job to be done, and checks both of its buffers. */
void hosts_await(job *moving);

/* Returns the rail between two cards, by their indices. It is zeroed if it has never been up. */
far_rail_info hosts_rail(const hosts *two, int local, int remote);

far_status node_wait_pinned(node *self);

/* Notifies the owner until a notification travels over the card, and empties its queue. */
void hosts_connect_messages(const hosts *two);

#endif
