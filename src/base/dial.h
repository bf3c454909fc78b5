/* Makes one connection to an agent, and goes through the handshake, without blocking. Every call,
 * and the callback, is on one loop. */
#ifndef FAR_BASE_DIAL_H
#define FAR_BASE_DIAL_H

#include "base/handshake.h"
#include "base/station.h"

typedef struct far_dial {
    /* Called once for each start, never within it. With FAR_OK `channel` is the callee's, and
     * otherwise this thread's message has the cause:
     *     FAR_ERR_TIMEOUT    no answer, no route or a broken connection: a later try may work
     *     FAR_ERR_PEER_LOST  the host answered that nothing listens there
     *     others             as far_handshake_call gives them */
    void (*done)(struct far_dial *dial, far_status status);
    far_handshake handshake;
    far_channel channel;
    bool active;    /* from the start until the callback */
    bool connected; /* the other host has accepted */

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

#endif
