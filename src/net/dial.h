/* Makes the connections of one stream to an agent, and goes through their handshakes, without
 * blocking. Every function, and the callback, runs on one loop. */
#ifndef FAR_NET_DIAL_H
#define FAR_NET_DIAL_H

#include "net/handshake.h"
#include "net/listener.h"

/* If a peer has more addresses than this, they are dialled in turn and with a shorter timeout. */
#define FAR_MAX_DIALS 32

typedef struct far_dial_leg {
    struct far_dial *dial;
    far_handshake handshake;
    far_channel channel;
    far_watch watch;
    bool connected;
} far_dial_leg;

typedef struct far_dial {
    /* Called once for each far_dial_start, and never from within it; it starts no dial. With FAR_OK
     * the callback may take the legs' channels, and those that it leaves are reset. Otherwise this
     * thread's error message has the cause:
     *
     *   FAR_ERR_TIMEOUT    no answer, no route or a broken connection: a later try may work
     *   FAR_ERR_PEER_LOST  the host answered that nothing listens there
     *   others             as far_handshake_initiate gives them
     */
    void (*done)(struct far_dial *dial, far_status status);
    far_dial_leg legs[2]; /* the second is an express connection's one-way connection */
    unsigned leg_count;
    unsigned legs_left;
    bool active;     /* from the start until the callback */
    bool connected;  /* the other host has accepted */
    char cause[128]; /* of the last failure, until a dial succeeds */

    far_loop *loop;
    far_task timer;
    int error;
} far_dial;

/* Set `done` first. `timeout` limits the wait for the other host's kernel to accept; the handshakes
 * then have a few seconds more. */
void far_dial_start(far_dial *dial, far_loop *loop, const far_pairing *pairing,
                    const far_handshake *handshake, uint64_t timeout);

/* Returns whether a failure, at an address where the agent has answered before, shows that the
 * agent has ended. After any other failure the agent may still be serving an earlier connection. */
static inline bool far_dial_shows_gone(far_status status)
{
    return status == FAR_ERR_PEER_LOST || status == FAR_ERR_NOT_FOUND || status == FAR_ERR_STALE;
}

/* Stops a dial without calling its callback. Does nothing unless the dial is active. */
void far_dial_cancel(far_dial *dial);

/* Text for an error message: the addresses that were dialled, and each one's result. Zero it
 * first. */
typedef struct far_dial_report {
    char text[FAR_MESSAGE_BYTES * 2 / 3];
    size_t used;
    size_t left_out;
} far_dial_report;

/* Adds one address to the report, unless its dial is inactive and has not failed. */
void far_dial_report_add(far_dial_report *report, const far_dial *dial, const far_pairing *pairing);

/* Returns the report's text, which ends with a count of any addresses that did not fit. */
const char *far_dial_report_end(far_dial_report *report);

#endif
