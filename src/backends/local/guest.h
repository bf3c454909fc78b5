/* The owner's side of a connection. server.c accepts and closes such connections, and serve.c
 * serves their requests. */
#ifndef FAR_LOCAL_GUEST_H
#define FAR_LOCAL_GUEST_H

#include "backends/local/end.h"

typedef struct far_guest {
    far_end end;
    /* The loop has one reference, and `task` has one while it is queued or running. The shared
     * queue stays mapped until the last reference is dropped. */
    far_refs refs;
    far_chain node;
    far_session *session; /* valid while the endpoint is up */
    uint64_t incarnation;
    far_task task;

    /* Only the loop's thread uses these fields. */
    /* Retries the welcome or the removal. */
    far_task retry;
    /* The connection has begun to close. */
    bool leaving;

    /* These fields are written under the endpoint's lock. */
    _Atomic uint32_t urgent_taken;
    _Atomic uint32_t bulk_taken;
    _Atomic unsigned servers;
    _Atomic uint32_t answers_put;
    unsigned unrung; /* answers since the last doorbell */

    char name[];
} far_guest;

/* ---- server.c. These functions run on the loop ---- */
far_status far_guests_open(far_local *local);
void far_guests_close(far_local *local);

/* Closes the connections of revoked sessions. Returns false while one of them still has work in
 * flight. */
bool far_guests_dismiss_revoked(far_local *local);

/* Returns whether a closed connection from the agent `name` is still in the middle of an access
 * through a mapped window. A null name drops all closed connections. */
bool far_guests_linger(far_local *local, const char *name);

void far_guest_drop(far_guest *guest);

/* ---- serve.c ---- */
void far_guest_serve(far_task *task);

/* Serves the notification that a FAR_MESSAGE_REQUEST brings. Runs on the loop. */
far_status far_guest_serve_attached(far_guest *guest, const far_parcel *parcel);

/* Has the queued requests served after a doorbell. Runs on the loop. */
void far_guest_wake(far_guest *guest);

#endif
