/* Makes one connection to an agent, and goes through the handshake, without blocking. Every call,
 * and the callback, is on one loop. */
#ifndef FAR_BASE_DIAL_H
#define FAR_BASE_DIAL_H

#include "base/handshake.h"
#include "base/station.h"

/* A peer with more addresses than this has them dialled in turn, and each with less patience. */
#define FAR_MOST_DIALS 32

typedef struct far_dial {
    /* Called once for each start, never within it. With FAR_OK `channel` is the callee's, and
     * otherwise this thread's message has the cause:
     *     FAR_ERR_TIMEOUT    no answer, no route or a broken connection: a later try may work
     *     FAR_ERR_PEER_LOST  the host answered that nothing listens there
     *     others             as far_handshake_call gives them */
    void (*done)(struct far_dial *dial, far_status status);
    far_handshake handshake;
    far_channel channel;
    bool active;     /* from the start until the callback */
    bool connected;  /* the other host has accepted */
    char cause[128]; /* of the last failure, until a dial succeeds */

    far_loop *loop;
    far_watch watch;
    far_task timer;
    int error;
} far_dial;

/* Set `done`, and `handshake` as its header says, before each start. `patience` bounds the wait for
 * the other host's kernel; its process then has some seconds more. */
void far_dial_start(far_dial *dial, far_loop *loop, const far_pairing *pairing, uint64_t patience);

/* Whether a failure, at an address where the agent has answered before, shows that it has ended.
 * After any other it may still be serving an earlier connection. */
static inline bool far_dial_shows_gone(far_status status)
{
    return status == FAR_ERR_PEER_LOST || status == FAR_ERR_NOT_FOUND || status == FAR_ERR_STALE;
}

/* Drops a dial without a callback. Does nothing unless it is active. */
void far_dial_cancel(far_dial *dial);

/* The addresses that were dialled and what each gave, for an error. Zero it first. */
typedef struct far_dial_report {
    char text[FAR_MESSAGE_BYTES * 2 / 3];
    size_t used;
    size_t left_out;
} far_dial_report;

/* Adds nothing for a dial that is neither active nor has failed. */
void far_dial_report_add(far_dial_report *report, const far_dial *dial, const far_pairing *pairing);

/* Gives the whole text, which also counts the addresses that found no room in it. */
const char *far_dial_report_end(far_dial_report *report);

#endif
