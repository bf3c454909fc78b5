/* A rail is one connection between a port of each agent, and the operations on their way over it.
 *
 * Its lock guards all of it, and no other rail shares that lock. Whoever has the lock releases it
 * through far_rdma_rail_unlock, which does the work that other threads have left. */
#ifndef FAR_RDMA_INITIATOR_RAIL_H
#define FAR_RDMA_INITIATOR_RAIL_H

#include "backends/rdma/initiator/link.h"
#include "backends/rdma/mailbox.h"
#include "backends/rdma/pins.h"

#include <farcopy/backend/inbox.h>
#include <farcopy/backend/staging.h>

/* The owner's answer for one of its regions. */
typedef struct far_rdma_key {
    uint64_t region;
    far_status status; /* FAR_PENDING until the answer; FAR_ERR_NOT_FOUND if that had no key */
    uint64_t answered_at;
    char *cause; /* of an error, or null */
    uint64_t serial;
    far_rdma_place flush;
    size_t count;
    far_rdma_place pieces[];
} far_rdma_key;

/* Keeps one local region registered for an operation. */
typedef struct far_rdma_hold {
    const far_rdma_memory *pieces; /* null while unregistered memory has still to be pinned */
    uint64_t offset;               /* of the region's first byte in the first piece */
    far_rdma_pin *pin;
    far_region *entered; /* a region that has no pin of its own */
    far_registration *cached;
} far_rdma_hold;

typedef struct far_rdma_question far_rdma_question;

/* A chunk on its way. It is on one of its rail's lists, unless another thread has it. */
typedef struct far_rdma_op {
    far_rdma_work work;
    far_dlist node;
    far_rdma_rail *rail;
    far_chunk *chunk;
    uint64_t attempt;      /* of the rail, once the operation has begun; 0 before */
    uint64_t waited_since; /* for a pin, or 0 */
    far_rdma_question *question;
    far_task task;

    size_t hold_count;
    bool remappable;  /* some hold is of such memory */
    bool unreachable; /* the card cannot reach its unregistered memory */
    size_t check_length;

    /* For staging. */
    int slot;       /* of the lease or the message, or -1 */
    uint64_t lease; /* its number */
    bool leased;
    bool scattering; /* the owner has been told to */
    far_rdma_place leased_buffer;
    far_stage *stage;
    far_region_table *staged_regions; /* entered while the stage is copied */

    /* These arrays serve the next chunk too. */
    size_t request_capacity;
    far_rdma_hold *holds;
    size_t hold_capacity;
    uint8_t *checks; /* for FAR_RDMA_CHECK */
    size_t check_capacity;
} far_rdma_op;

typedef enum far_rdma_rail_state {
    FAR_RDMA_RAIL_CLOSED,
    FAR_RDMA_RAIL_CREATING, /* in this state, in CONNECTING and in CLOSING, a task is at work */
    FAR_RDMA_RAIL_ASKING,
    FAR_RDMA_RAIL_CONNECTING,
    FAR_RDMA_RAIL_PROBING,
    FAR_RDMA_RAIL_READY,
    FAR_RDMA_RAIL_CLOSING,
} far_rdma_rail_state;

/* A rail stays up while it reconnects after a reset, and stays failed while it is tried again. */
typedef enum far_rdma_health {
    FAR_RDMA_UNTRIED,
    FAR_RDMA_UP,
    FAR_RDMA_FAILED,
} far_rdma_health;

struct far_rdma_rail {
    /* Threads that poll the link read these, so they have a cache line that seldom changes. */
    far_rdma_rail *next;
    atomic_bool expects; /* a completion */
    far_rdma_link *link;
    far_rdma_domain *domain;
    const far_rdma_provider *provider;
    unsigned number;
    unsigned remote_port;
    bool for_messages;

    _Alignas(FAR_CACHE_LINE) far_mutex lock;
    far_inbox inbox; /* of chunks */
    far_rdma_rail_state state;
    far_rdma_connection *connection;
    uint64_t attempt;
    bool armed;
    bool rescan;          /* something that a waiting operation needs may have come */
    bool down;            /* the core has been told so, and chunks that still come go back */
    uint64_t completions; /* only grows */
    far_dlist waiting;    /* for the connection, a key, a pin, a slot or a stage */
    far_dlist ready;      /* for room in the connection */
    far_dlist posted;
    far_dlist asking; /* for the owner's answer */
    far_dlist spares;
    far_chunk_queue ended;
    far_chunk_queue rerouted;
    far_table
        keys; /* by the slot of the region's key, so it grows no larger than the owner's map */
    const far_rdma_key *recent_keys[256]; /* good ones, by the low bits of that slot */
    far_rdma_waiter waiter;               /* its task also takes the provider's wakes */
    far_dlist questions;

    /* Connecting and failing. */
    far_rdma_health health;
    unsigned shown; /* routes in which the core has it up; only the loop uses this */
    far_task task;
    bool working;
    bool small_packets;
    bool owner_has_it; /* a connect has been sent for this attempt */
    uint32_t moves;    /* of the port, when it connected */
    uint8_t endpoint[FAR_RDMA_ENDPOINT_BYTES];
    size_t endpoint_length;
    far_rdma_place sink;
    far_rdma_work probe;
    far_rdma_request probe_request;
    unsigned probes_passed;
    uint64_t probed_at;
    uint64_t latency;
    unsigned refusals; /* since a chunk was last moved */
    uint64_t pause;
    uint64_t failed_at;
    uint64_t retry_at;

    /* Watching for a stall. */
    far_task tick;
    bool ticking;
    bool pinging;
    uint64_t completions_seen;
    uint64_t moved_at;

    /* Leases, or on a rail for messages the slots of its mailbox. */
    far_rdma_op *slots[FAR_RDMA_MESSAGE_SLOTS];
    uint64_t sequence;
    far_rdma_mailbox *mailbox;
};

static inline far_rdma_op *far_rdma_op_at(far_dlist *node)
{
    return FAR_CONTAINER(node, far_rdma_op, node);
}

static inline void far_rdma_op_move(far_rdma_op *op, far_dlist *list)
{
    far_dlist_remove(&op->node);
    far_dlist_append(list, &op->node);
}

/* ---- rail.c ---- */

/* Creating and freeing run on the loop. A rail is freed once it is closed. */
far_status far_rdma_rail_create(far_rdma_link *link, const far_rdma_pair *pair, bool for_messages,
                                far_rdma_rail **rail);
void far_rdma_rail_free(far_rdma_rail *rail);

/* Posts, reaps and arms as needed, unlocks, and hands chunks back. Returns whether it did the last.
 * The link may be gone by then, unless the caller is the loop, a helper, or called by the core. */
bool far_rdma_rail_unlock(far_rdma_rail *rail);

/* Returns whether any work has ended. */
bool far_rdma_rail_reap(far_rdma_rail *rail);

/* ---- connection.c ---- */

void far_rdma_rail_connect(far_rdma_rail *rail);
void far_rdma_rail_probed(far_rdma_rail *rail);

/* Closes the connection and has its chunks retried, its writes only after a fence. */
void far_rdma_rail_reset(far_rdma_rail *rail);

/* Resets the rail and takes it down for a while, with this thread's message as the cause. */
void far_rdma_rail_fail(far_rdma_rail *rail);

/* ---- questions.c: requests to the owner ---- */

/* Runs under the rail's lock, and only if the rail is still in the attempt that asked. It may keep
 * this thread's message of an error. */
typedef void far_rdma_answered(far_rdma_question *question, far_status status, far_reader *reply);

struct far_rdma_question {
    far_dlist node;
    far_rdma_rail *rail;
    uint64_t attempt;
    far_rdma_answered *answered;
    far_rdma_op *op; /* null if none waits for the answer any more */
    far_reader body; /* of the request */
    uint8_t bytes[];
};

/* Writes the header of a request of this rail's present attempt. */
far_writer far_rdma_request_begin(const far_rdma_rail *rail, far_rdma_kind kind, uint8_t *buffer,
                                  size_t capacity);

/* `op`, unless it is null, waits in `asking` for the answer. */
far_status far_rdma_ask(far_rdma_rail *rail, const far_writer *request, size_t reply_capacity,
                        far_rdma_answered *answered, far_rdma_op *op);

/* ---- keys.c ---- */

/* Finds the key of each region. Gives FAR_PENDING while it asks for some, and FAR_ERR_UNSUPPORTED
 * if the owner's card cannot reach one. The keys last until the lock is released. */
far_status far_rdma_keys_find(far_rdma_rail *rail, const far_chunk *chunk,
                              const far_region_table *regions, const far_rdma_key **keys);
void far_rdma_key_forget(far_rdma_rail *rail, uint64_t region);
void far_rdma_keys_clear(far_rdma_rail *rail);

/* ---- holds.c ---- */

/* Takes a hold for each region. Gives FAR_PENDING while one is being pinned, and
 * FAR_ERR_UNSUPPORTED if the card cannot reach one. With FAR_ERR_NOT_FOUND the holds lack only
 * far_rdma_holds_pin. */
far_status far_rdma_holds_take(far_rdma_op *op, const far_region_table *regions);

/* Pins the unregistered memory among the holds, on a thread that may block. */
far_status far_rdma_holds_pin(far_rdma_op *op);
void far_rdma_holds_release(far_rdma_op *op);

/* Returns whether the holds still have the pages that are mapped at their regions. */
bool far_rdma_holds_are_current(const far_rdma_op *op);

/* Returns whether a deregistration waits for one of the holds. */
bool far_rdma_holds_are_awaited(const far_rdma_op *op);

/* ---- operation.c ---- */

/* A chunk's segments and regions. It is resolved anew for each step that needs it. */
typedef struct far_rdma_batch {
    far_batch batch;
    far_segment segments[FAR_RDMA_CHUNK_BLOCKS];
} far_rdma_batch;

far_batch *far_rdma_resolve(const far_chunk *chunk, far_rdma_batch *room);

void far_rdma_op_accept(far_rdma_rail *rail, far_chunk *chunk);
void far_rdma_op_advance(far_rdma_op *op); /* for one that is waiting */
void far_rdma_op_completed(far_rdma_op *op);

/* The card must be done with the operation. FAR_PENDING stands for a retry. */
void far_rdma_op_end(far_rdma_op *op, far_status outcome);

/* Releases all that the operation has, and returns its chunk. */
far_chunk *far_rdma_op_detach(far_rdma_op *op);
void far_rdma_ops_free(far_dlist *spares);

/* Has a thread that may block run the operation's task. That thread, or one after it, returns the
 * operation with the outcome of its work. It then waits again, unless it has ended or failed. */
void far_rdma_op_lend(far_rdma_op *op, void (*run)(far_task *));
void far_rdma_op_return(far_rdma_op *op, far_status status, bool has_ended);

/* ---- staging.c ---- */

/* These two give FAR_PENDING while no buffer is free. With FAR_OK the operation has left the
 * waiting list, and comes back to it once the buffer is ready for the card. */
far_status far_rdma_lease_begin(far_rdma_op *op, const far_batch *batch);
far_status far_rdma_stage_begin(far_rdma_op *op);

/* These end the operation, now or later. */
void far_rdma_scatter_there(far_rdma_op *op);
void far_rdma_scatter_here(far_rdma_op *op);
void far_rdma_scatter_abandon(far_rdma_op *op);

/* Frees the slot of a lease or of a message. */
void far_rdma_slot_release(far_rdma_op *op);

/* ---- messages.c ---- */

/* Gives FAR_PENDING while no slot is free. */
far_status far_rdma_message_send(far_rdma_op *op);

/* Takes work of the mailbox that is done. */
far_status far_rdma_message_completed(far_rdma_rail *rail, far_rdma_work *work);

#endif
