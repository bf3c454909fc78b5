/* Posted notifications, on the sender's side. core/reassembly.h has the receiver's.
 *
 * A peer's outbox numbers the bytes of its notifications as one stream. It hands each piece of that
 * stream to a connection at once and awaits no answer, so that the piece outlives this process. A
 * little later it asks for a receipt, which says how far the peer has got. It keeps what the
 * receipt does not cover, and sends it again if it was lost or found the peer's queue full. */
#ifndef FAR_CORE_OUTBOX_H
#define FAR_CORE_OUTBOX_H

#include <farcopy/backend/common.h>

typedef struct far_outbox far_outbox;

/* Takes a copy of a transfer's notification, and never waits for the peer. If this thread cannot
 * send it, the outbox holds the transfer until another pump has tried. The caller has a hold. */
far_status far_outbox_add(far_transfer *transfer);

/* Says that one of the outbox's own transfers has ended. The caller is inside the peer's gate. */
void far_outbox_wake(far_outbox *outbox);

/* ---- The end of a peer, in outbox_closing.c ---- */

/* Before the agent ends, the first call asks for a receipt, and the second waits while the peer
 * makes progress. */
void far_outbox_request_receipt(far_peer *peer);
void far_outbox_drain(far_peer *peer);

/* Wakes the calls that wait inside the gate of a peer, which has just been closed. */
void far_outbox_interrupt(far_peer *peer);

/* Detaches the outbox of a peer whose gate is closed and empty. Returns the outbox if it still
 * holds notifications, and otherwise null. Must not be called on a loop. */
far_outbox *far_outbox_detach(far_peer *peer);

/* Lets a detached outbox go on sending through a new peer object for the same remote agent, which
 * nothing else uses. Once it is empty the outbox schedules the peer's `retirement`, unless
 * far_outbox_adopt has come first. */
void far_outbox_linger(far_outbox *outbox, far_peer *peer);
void far_outbox_adopt(far_peer *peer);

/* Frees a detached outbox, and logs what may be lost with it. Ignores null. */
void far_outbox_free(far_outbox *outbox, const far_peer *peer);

#endif
