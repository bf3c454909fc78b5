/* The RMA state: what an agent keeps for its groups and windows, and the calls that it answers for
 * them. These are the parts, first in the folder of groups and then in that of windows:
 *
 *     rma_state   this state, and the dispatch of calls
 *     collective  collective exchanges of messages
 *     ping        detection of failed ranks during a wait
 *     loss        writes that failed, and which ranks must be told
 *     group       ranks and their peers
 *     launcher    this process's rank and job, from its environment
 *     join        the rendezvous
 *
 *     window      exposed memory
 *     access      put, get and atomics: directly, by a call, or by a transfer
 *     direct      the mappings of the targets' memory
 *     atomic      the arithmetic of atomics
 *     sync_words  words in an allocated window, for locks and fences without calls
 *     pending     operations in flight, and flushes
 *     lock        each window's queue of lock requests */
#ifndef FAR_WINDOW_HUB_H
#define FAR_WINDOW_HUB_H

#include "base/error.h"
#include "core/agent.h"

#include <farcopy/window.h>

/* One worker's operations in flight, over all windows. */
typedef struct far_desk {
    _Alignas(FAR_CACHE_LINE) far_mutex lock;
    far_chain requests; /* oldest first */
    size_t running;     /* the number of requests that are not known to have failed */
    uint64_t last_serial;
} far_desk;

typedef struct far_hub {
    far_desk desks[FAR_WORKERS];
    _Atomic uint64_t desks_used; /* a bit for each list that was ever used */

    far_service service;
    far_agent *agent;

    far_mutex lock;
    far_table lineages; /* the number of groups created, by hash of their members */
    far_table groups;   /* by id */
    far_table windows;  /* by id */
    far_table letters;  /* unread collective messages, by context and step */
    uint64_t letter_bytes;
    far_chain untold;          /* windows with a loss not yet reported to its target */
    _Atomic uint32_t arrivals; /* counts messages; a futex for their readers */
    _Atomic uint32_t sleepers;
} far_hub;

/* Returns the agent's RMA state, which is created on first use and freed with the agent's
 * struct. */
far_status far_hub_of(far_agent *agent, far_hub **hub);

/* These numbers are part of the wire format. docs/wire-format.md gives each opcode's words, body
 * and reply. */
typedef enum far_verb {
    FAR_VERB_PUT = 1,
    FAR_VERB_GET = 2,
    FAR_VERB_REDUCE = 3,
    FAR_VERB_COMPARE = 4,
    FAR_VERB_LOOK_UP = 5,
    FAR_VERB_LOCK = 6,
    FAR_VERB_UNLOCK = 7,
    FAR_VERB_MAIL = 8,
    FAR_VERB_PING = 9,
    FAR_VERB_DISOWN = 10,
} far_verb;

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "calls are little-endian structs");

/* Every call begins with this header. */
typedef struct far_head {
    uint16_t verb;
    uint8_t type; /* far_type, or far_lock_mode */
    uint8_t reduction;
    uint32_t rank; /* the rank that locks or unlocks */
    uint64_t words[4];
} far_head;

/* The maximum length of a call's body, and of its reply. */
#define FAR_MAX_BODY (32 * FAR_KIB)

/* A call, as the caller or the target sees it. At the target the header is a private copy, but the
 * caller may still be able to change the bytes of `body`. */
typedef struct far_ask {
    far_head head;
    const void *body;
    size_t body_length;
    void *reply;
    size_t reply_length;
} far_ask;

far_status far_ask_make(far_peer *peer, const far_ask *ask, far_transfer **transfer);

/* Makes the call and waits for its answer. */
far_status far_ask_now(far_peer *peer, const far_ask *ask);

static inline far_status far_ask_refuse(const far_ask *ask)
{
    return FAR_FAIL(FAR_ERR_PROTOCOL, "a call of kind %u is malformed", ask->head.verb);
}

#endif
