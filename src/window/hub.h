/* What an agent keeps for its groups and windows, and the calls that it answers for them.
 *
 *     hub        this, and the dispatch of calls
 *     circle     collective exchanges, by mail
 *     group      ranks
 *     launcher   this process's rank and job, from its environment
 *     join       the rendezvous
 *     window     exposed memory
 *     access     put, get and atomics: directly, by a call, or by a transfer
 *     direct     the targets' apertures
 *     atomic     the arithmetic
 *     board      words in an allocated window, for locks and fences without calls
 *     pending    operations in flight, and flushes
 *     loss       writes that failed, and whom to tell
 *     lock       each window's line of lockers */
#ifndef FAR_WINDOW_HUB_H
#define FAR_WINDOW_HUB_H

#include "base/error.h"
#include "core/agent.h"

#include <farcopy/window.h>

/* One worker's operations in flight, over all windows. */
typedef struct far_desk {
    _Alignas(FAR_CACHE_LINE) far_mutex lock;
    far_chain requests; /* oldest first */
    size_t running;     /* those of them that are not known to have failed */
    uint64_t last_serial;
} far_desk;

typedef struct far_hub {
    far_desk desks[FAR_WORKERS];
    _Atomic uint64_t desks_used; /* a bit for each */

    far_service service;
    far_agent *agent;

    far_mutex lock;
    far_table lineages; /* by a list of members: how many groups of them were made */
    far_table groups;   /* by id */
    far_table windows;  /* by id */
    far_table letters;  /* mail that waits, by circle and step */
    uint64_t letter_bytes;
    far_chain untold;          /* windows with a loss that its target has not been told of */
    _Atomic uint32_t arrivals; /* of letters; their readers sleep on it */
    _Atomic uint32_t sleepers;
} far_hub;

/* Gives the agent's hub, which lasts as long as its struct. */
far_status far_hub_of(far_agent *agent, far_hub **hub);

/* The numbers cross the wire. docs/wire-format.md gives each one's words, body and reply. */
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

/* How every call begins. */
typedef struct far_head {
    uint16_t verb;
    uint8_t type; /* far_type, or far_lock_mode */
    uint8_t reduction;
    uint32_t rank; /* the caller's, for a lock */
    uint64_t words[4];
} far_head;

/* The most in a body, or in a reply. */
#define FAR_MAX_BODY (32 * FAR_KIB)

/* A call, at either end. At the owner `head` is a copy, and `body` may still change. */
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
