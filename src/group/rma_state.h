/* The RMA state: what an agent keeps for its groups and windows, and the calls that it answers for
 * them. These are the parts, first in the folder of groups and then in that of windows:
 *
 *     rma_state   this state, and the dispatch of calls
 *     collective  collective exchanges of messages
 *     ping        detection of failed ranks during a wait
 *     wait        spinning and sleeping until another rank has acted
 *     loss        writes that failed, and which ranks must be told
 *     group       ranks and their peers
 *     launcher    this process's rank and job, from its environment
 *     join        the rendezvous
 *     slab        the shared memory that windows are allocated from
 *
 *     window      exposed memory
 *     dynamic     attached memory, and what origins remember of it
 *     access      put, get and atomics: directly, by a call, or by a transfer
 *     strided     the same with layouts
 *     piece       the walk through layouts
 *     batch       small pieces that travel as one call
 *     replies     what a batch fetches
 *     answer      the target's side of all these
 *     direct      the mappings of the targets' memory
 *     atomic      the arithmetic of atomics
 *     sync_words  shared words, for locks, fences and epochs without calls
 *     pending     operations in flight, and flushes
 *     epoch       post, start, complete and wait
 *     lock        each window's queue of lock requests */
#ifndef FAR_GROUP_RMA_STATE_H
#define FAR_GROUP_RMA_STATE_H

#include "core/agent.h"
#include "core/serving.h"
#include "group/slab.h"

#include <farcopy/backend/error.h>
#include <farcopy/window.h>

/* One worker's operations in flight, over all windows. */
typedef struct far_pending_list {
    _Alignas(FAR_CACHE_LINE) far_mutex lock;
    far_dlist requests; /* oldest first */
    size_t running;     /* the number of requests that are not known to have failed */
    uint64_t last_serial;
} far_pending_list;

typedef struct far_rma_state {
    far_pending_list pending_lists[FAR_WORKERS];
    _Atomic uint64_t pending_lists_used; /* a bit for each list that was ever used */

    far_service service;
    far_agent *agent;
    _Atomic uint64_t worlds; /* the number of world groups that were begun */
    far_slabs slabs;
    far_mutex element_lock; /* the `owner_lock` of window/atomic.h */

    far_mutex lock;
    far_table instance_counts; /* the number of groups created, by hash of their members */
    far_table groups;          /* by id */
    far_table windows;         /* by id */
    far_table messages;        /* unread collective messages, by context and step */
    uint64_t message_bytes;
    far_dlist unreported;      /* windows with a loss not yet reported to its target */
    _Atomic uint32_t arrivals; /* counts messages; a futex for their readers */
    _Atomic uint32_t sleepers;
} far_rma_state;

/* Returns the agent's RMA state, which is created on first use and freed with the agent's
 * struct. */
far_status far_rma_state_of(far_agent *agent, far_rma_state **rma);

/* These numbers are part of the wire format. docs/wire-format.md gives each opcode's words, body
 * and reply. */
typedef enum far_rma_opcode {
    FAR_RMA_PUT = 1,
    FAR_RMA_GET = 2,
    FAR_RMA_REDUCE = 3,
    FAR_RMA_COMPARE = 4,
    FAR_RMA_LOOK_UP = 5,
    FAR_RMA_LOCK = 6,
    FAR_RMA_UNLOCK = 7,
    FAR_RMA_MESSAGE = 8,
    FAR_RMA_PING = 9,
    FAR_RMA_QUERY_TICKET = 10,
    FAR_RMA_BATCH = 11,
    FAR_RMA_SIGNAL = 12,
    FAR_RMA_QUERY_SIGNAL = 13,
} far_rma_opcode;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "calls are little-endian structs");

/* Every call begins with this header. */
typedef struct far_rma_header {
    uint16_t opcode;
    uint8_t type; /* far_type, far_lock_mode or far_signal */
    uint8_t reduction;
    uint32_t rank; /* the rank that locks, unlocks or signals */
    uint64_t words[4];
} far_rma_header;

/* The maximum length of a call's body, and of its reply. */
#define FAR_RMA_MAX_BODY (32 * FAR_KIB)

/* A call, as the caller or the target sees it. At the target the header is a private copy, but the
 * caller may still be able to change the bytes of `body`. */
typedef struct far_rma_call {
    far_rma_header header;
    const void *body;
    size_t body_length;
    void *reply;
    size_t reply_length;
} far_rma_call;

far_status far_rma_call_make(far_peer *peer, const far_rma_call *call, far_transfer **transfer);

/* How a thread serves while it waits for an answer, and expects no call. It begins only if the
 * answer is late, as it is when the target's thread is itself waiting for this rank. */
static inline far_serving far_serving_if_late(far_agent *agent)
{
    return (far_serving){.agent = agent, .delay = FAR_MICROSECOND};
}

/* Posts a call, waits for its answer and releases it. */
far_status far_rma_transfer_run(far_transfer *transfer);

/* Makes the call and waits for its answer. */
far_status far_rma_call_run(far_peer *peer, const far_rma_call *call);

/* ThreadSanitizer finds an order only at one address, and ranks in one process each map their sync
 * words and queues at their own. So it is shown a common word before each store to those and after
 * each load. */
#ifdef __SANITIZE_THREAD__
extern atomic_uint far_rma_order;
#define far_rma_show_order() ((void)atomic_fetch_add(&far_rma_order, 1))
#else
#define far_rma_show_order() ((void)0)
#endif

static inline far_status far_rma_call_refuse(const far_rma_call *call)
{
    return FAR_FAIL(FAR_ERR_PROTOCOL, "a call of kind %u is malformed", call->header.opcode);
}

#endif
