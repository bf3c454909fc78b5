/* The initiator's side: one peer, its rails, and the chunks on their way to that peer.
 *
 * The link's lock guards all of a link. After a change, the lock is released through
 * far_rdma_unlock. Completion queues and connections are created and destroyed on the backend's
 * loop. */
#ifndef FAR_RDMA_LINK_H
#define FAR_RDMA_LINK_H

#include "backends/rdma/rdma.h"
#include "net/dial.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/inbox.h>
#include <farcopy/backend/table.h>

#define FAR_RDMA_ROUTES 16

/* A rail that completes nothing for this long fails, even if its card reports no error. */
#define FAR_RDMA_STALL_TIMEOUT (4 * FAR_SECOND)

/* The owner's answer for one of its regions on one of its ports. */
typedef struct far_rdma_key {
    uint64_t region;
    uint64_t address;
    uint32_t remote_key;
    unsigned port;
    unsigned users;    /* operations, plus 1 while the key is in the link's table */
    far_status status; /* FAR_PENDING until the answer; FAR_ERR_UNSUPPORTED: the owner stages */
    bool withdrawn;
    char *refusal;
} far_rdma_key;

typedef struct far_rdma_queue {
    struct ibv_qp *qp;
    far_rdma_qp_info qp_info;
    uint32_t room;    /* free entries in the send queue */
    far_dlist posted; /* operations, in the order of posting */
} far_rdma_queue;

typedef enum far_rdma_rail_state {
    FAR_RDMA_RAIL_CLOSED,
    FAR_RDMA_RAIL_CONNECTING,
    FAR_RDMA_RAIL_PROBING, /* an empty write shows whether packets get through */
    FAR_RDMA_RAIL_READY,
} far_rdma_rail_state;

typedef struct far_rdma_rail {
    struct far_rdma_link *link;
    unsigned index;
    far_rdma_port *port;
    unsigned remote_port;
    far_rdma_rail_state state;
    bool up;     /* takes chunks; stays set while reconnecting after a local reset */
    bool failed; /* has failed, and has not been up since */
    uint64_t connect_id;
    uint64_t moved_at; /* time of the last completion, or of a post to the idle rail */
    uint64_t failed_at;
    uint64_t retry_at;
    uint64_t pause;
    uint64_t latency;
    uint64_t sink_address;
    uint32_t sink_key;
    struct ibv_cq *completions;
    bool armed;
    far_rdma_queue queues[FAR_RDMA_QPS_PER_RAIL];
} far_rdma_rail;

/* The rails for memory that is nearest to one set of ports. */
typedef struct far_rdma_route {
    uint32_t ports;
    far_route *route;
    far_rail *rails[FAR_RDMA_PORTS]; /* each is added when it is first needed */
    uint32_t up;
} far_rdma_route;

typedef enum far_rdma_await {
    FAR_RDMA_AWAIT_ANSWER,
    FAR_RDMA_AWAIT_FENCE, /* the owner's confirmation that an attempt has stopped */
} far_rdma_await;

/* The state of one chunk. An operation is on one of the link's lists, or belongs to a thread that
 * is filling its stage. */
typedef struct far_rdma_op {
    far_dlist node;
    struct far_rdma_op *next_in_inbox;
    far_chunk *chunk;
    far_rdma_rail *rail; /* null for a notification or a call */

    /* These are also used without the lock. */
    far_status status; /* for the hand-back; FAR_PENDING has it retried */
    char *message;
    bool entered; /* the local regions are entered */
    bool staged_locally;
    far_stage *stage;
    far_registration *stage_pin;

    uint64_t generation;
    uint32_t requests; /* the number of work requests that it has posted */
    int slot;          /* the owner's staging buffer, or -1 */
    bool gathered;
    bool refused; /* the owner's card refused the access */
    far_rdma_key *slot_key;
    uint64_t id; /* of the answer that it waits for */
    far_rdma_await await;

    far_registration **pins; /* for each region of the batch */
    far_rdma_key **keys;
    far_batch batch;
} far_rdma_op;

typedef enum far_rdma_link_state {
    FAR_RDMA_LINK_IDLE,
    FAR_RDMA_LINK_DIALING,
    FAR_RDMA_LINK_OPENING,
    FAR_RDMA_LINK_OPEN,
} far_rdma_link_state;

typedef struct far_rdma_link {
    far_rdma *rdma;
    far_link *core;
    const char *no_path_reason; /* why no rail can exist, or null */
    far_rdma_address remote_ports[FAR_RDMA_PORTS];
    size_t rail_count;
    far_rdma_rail *rails;
    uint64_t id;
    far_route *notifications;

    far_mutex lock;
    far_inbox inbox;      /* submitted operations; the lock is told of each */
    atomic_bool usable;   /* the link is open, and a rail is up */
    atomic_bool degraded; /* a rail has failed */
    far_task tick;
    uint64_t tick_at;
    unsigned pollers;
    _Atomic size_t route_count; /* a route's first two fields never change */
    far_rdma_route routes[FAR_RDMA_ROUTES];

    /* The control connection. */
    far_rdma_link_state state;
    far_rdma_control control;
    far_pairings pairings;
    struct far_rdma_dial *dials; /* one for each pairing, while dialing */
    size_t known_pairing;        /* 1 + the index of the pairing that last worked */
    bool reached;                /* the owner has answered, perhaps at an address that is gone */
    uint64_t dial_at;
    uint64_t dial_pause;
    uint64_t generation;     /* grows when keys and slots are lost */
    uint64_t requested;      /* the number of the last request */
    uint64_t answered;       /* every request up to this number is answered */
    uint64_t heard_at;       /* time of the last input, or of the start of a wait */
    uint64_t session;        /* the owner's session number from the last successful open */
    uint64_t metadata_epoch; /* sent with each open; older transfers are refused */
    bool revoked;            /* the owner has revoked that metadata epoch */
    uint64_t blocked_until;  /* 0, or the answer after which abandoned requests have stopped */
    far_status failure;      /* of the last attempt */
    bool silent;             /* that attempt failed for lack of an answer */
    uint64_t failed_at;
    char cause[FAR_MESSAGE_BYTES];

    far_table keys[FAR_RDMA_PORTS]; /* by the owner's port, and then by region */
    uint64_t slots[FAR_RDMA_SLOTS]; /* each slot is free once this request has been answered */
    uint32_t slot_uses[FAR_RDMA_SLOTS];
    uint64_t slot_taken_at; /* 0 while the owner keeps no buffer for this link */
    uint64_t slot_refused_at;
    far_dlist waiting;         /* operations that lack a key, a rail, room or a buffer */
    far_dlist awaiting_answer; /* in the order of their ids */
    far_dlist to_stage;        /* for far_rdma_unlock to stage; it also empties `finished` */
    far_dlist finished;
    bool needs_staging; /* an operation waits for a stage or slot, which must be polled for */
} far_rdma_link;

#define FAR_RDMA_NEVER UINT64_MAX

static inline far_rdma_op *far_rdma_op_at(far_dlist *node)
{
    return FAR_CONTAINER(node, far_rdma_op, node);
}

/* link.c: the backend's entries, and what follows every change. */
far_status far_rdma_link_open(void *state, far_link *core, void **context);
void far_rdma_link_close(void *context);
far_status far_rdma_link_route(void *context, const far_query *query, far_answer *answer);
void far_rdma_link_submit(void *context, far_chunk *chunk);
void far_rdma_link_cancel_pending(void *context);
far_poll far_rdma_link_poll(void *context);
void far_rdma_link_set_polling(void *context, bool polling);

/* Advances waiting operations, sends and arms what is due, unlocks, and hands chunks back. The link
 * may be gone afterwards, unless the caller is its loop or was called by the core. */
void far_rdma_unlock(far_rdma_link *link);
void far_rdma_schedule_tick(far_rdma_link *link, uint64_t time);

/* Returns whether transfers need the link now. */
bool far_rdma_is_busy(far_rdma_link *link);

/* Tells the core which rails are up. */
void far_rdma_routes_update(far_rdma_link *link);
void far_rdma_routes_fail(far_rdma_link *link, far_status status);

/* connection.c. Sending a request numbers it, and returns the number. */
uint64_t far_rdma_send_request(far_rdma_link *link, far_rdma_message request);
void far_rdma_connection_tick(far_rdma_link *link, uint64_t now);
void far_rdma_connection_close(far_rdma_link *link);

/* rail.c. Reaping returns whether there was a completion. */
void far_rdma_rail_tick(far_rdma_rail *rail, uint64_t now);
void far_rdma_rail_connected(far_rdma_rail *rail, const far_rdma_message *answer);
bool far_rdma_rail_reap(far_rdma_rail *rail);
bool far_rdma_rail_arm(far_rdma_rail *rail);
bool far_rdma_rail_has_posted(const far_rdma_rail *rail);
void far_rdma_rail_reset(far_rdma_rail *rail);   /* stops its requests; it will reconnect */
void far_rdma_rail_fail(far_rdma_rail *rail);    /* resets it, marks it down and logs why */
void far_rdma_rail_release(far_rdma_rail *rail); /* on the loop, without a connection */
void far_rdma_on_completions(far_watch *watch, uint32_t events);

/* operation.c. The first two and far_rdma_op_hand_back are called without the lock. Filling
 * gives FAR_PENDING if the staging thread will continue the operation. */
far_status far_rdma_op_create(far_chunk *chunk, far_rdma_op **made);
far_status far_rdma_op_fill_stage(far_rdma_op *op);
void far_rdma_op_staged(far_rdma_link *link, far_rdma_op *op, far_status status);
void far_rdma_slots_tick(far_rdma_link *link, uint64_t now);
void far_rdma_op_advance(far_rdma_link *link, far_rdma_op *op);
void far_rdma_op_completed(far_rdma_link *link, far_rdma_op *op);
void far_rdma_op_interrupted(far_rdma_link *link, far_rdma_op *op, uint64_t fence);
void far_rdma_op_answered(far_rdma_link *link, far_rdma_op *op, const far_rdma_message *answer);
void far_rdma_op_abandon(far_rdma_link *link, far_rdma_op *op);
void far_rdma_op_release_keys(far_rdma_link *link, far_rdma_op *op); /* and the slot */
void far_rdma_op_finish(far_rdma_link *link, far_rdma_op *op, far_status status);
void far_rdma_op_hand_back(far_rdma_op *op);
void far_rdma_key_drop(far_rdma_link *link, far_rdma_key *key);
void far_rdma_key_withdraw(far_rdma_link *link, far_rdma_key *key); /* it is in its table */

/* post.c. Gives FAR_PENDING while the send queue lacks room. */
far_status far_rdma_post(far_rdma_op *op);

#endif
