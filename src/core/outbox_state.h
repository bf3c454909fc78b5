/* The inside of an outbox, which outbox.c shares with outbox_closing.c. */
#ifndef FAR_CORE_OUTBOX_STATE_H
#define FAR_CORE_OUTBOX_STATE_H

#include "core/outbox.h"
#include "core/reassembly.h"
#include "core/send_buffer.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/thread.h>

/* One receipt covers what was posted within this time. */
#define FAR_RECEIPT_DELAY (5 * FAR_MILLISECOND)

struct far_outbox {
    far_peer *peer; /* changes only while the outbox is detached */
    uint64_t stream;
    far_task task; /* on the agent's loop */

    far_mutex lock; /* taken before a transfer's, and not held during a post */
    far_send_buffer buffer;
    bool pumping;
    bool lingering;

    /* Transfers whose notification a pump has yet to send, each with a hold. While there are any, a
     * thread is pumping or the task is due. They keep the peer's gate from becoming empty. */
    far_dlist held;

    uint64_t furthest;   /* no byte of the stream from here on has ever left */
    uint64_t send_limit; /* how far `sent` may be ahead of `received` */

    far_transfer *piece;
    uint64_t piece_start;
    uint64_t piece_end;
    far_transfer *request; /* for a receipt */
    uint64_t expected;     /* `sent` when the request was posted */
    uint8_t receipt[FAR_RECEIPT_BYTES];

    uint64_t due; /* when to ask for the next receipt; 0 if none is wanted */
    uint64_t pause;
    uint64_t timer;  /* when the task runs; 0 if that is not known */
    unsigned misses; /* receipts in a row that showed a gap and no progress */
    bool halted;     /* a piece has failed, and no other leaves before a receipt has come */
    uint64_t failed_pieces;

    unsigned failures; /* of requests, in a row */
    uint64_t failing_since;
    far_error error; /* the last failure since a receipt came */
    bool refusing;   /* new notifications get `error`, until newer metadata is loaded */
    uint64_t error_metadata_epoch;
    bool lost; /* notifications were dropped, and no flush has said so */

    uint64_t progress_at;
    unsigned waiters;
    _Atomic uint32_t changes;
};

/* ---- Under the lock ---- */

void far_outbox_wake_waiters(far_outbox *outbox);

/* Has the agent's loop pump the outbox at `time`, or earlier. */
void far_outbox_run_at(far_outbox *outbox, uint64_t time);

/* These two release the lock meanwhile. The second returns false, without waiting, once the time is
 * up or the peer's gate is closed. */
void far_outbox_request_receipt_now(far_outbox *outbox);
bool far_outbox_await_change(far_outbox *outbox, uint64_t until);

/* ---- For a detached outbox, which needs no lock ---- */

/* Takes the results of the last piece and the last request for a receipt, which have ended. */
void far_outbox_collect_last(far_outbox *outbox);

/* Drops all unconfirmed notifications, and logs the cause. */
void far_outbox_give_up(far_outbox *outbox, const far_peer *peer, const char *cause);

#endif
