/* The owner's end of a connection: how it comes and goes (guest.c), and its requests (serve.c). */
#ifndef FAR_LOCAL_GUEST_H
#define FAR_LOCAL_GUEST_H

#include "backends/local/end.h"

typedef struct far_guest {
    far_end end;
    far_refs refs; /* the loop's, and one while its task is queued or runs; the lane goes last */
    far_chain node;
    far_session *session; /* while the end is up */
    uint64_t incarnation;
    far_task task;

    /* The loop's thread alone. */
    far_task retry; /* of its welcome, or of its dismissal */
    bool leaving;   /* its dismissal has begun */

    /* Written under the end's lock. */
    _Atomic uint32_t urgent_taken;
    _Atomic uint32_t bulk_taken;
    _Atomic unsigned servers;
    _Atomic uint32_t answers_put;
    unsigned unrung; /* answers since the last bell */

    char name[];
} far_guest;

/* guest.c, on the loop. */
far_status far_guests_open(far_local *local);
void far_guests_close(far_local *local);

/* Returns false while one of them still has work under way. */
bool far_guests_dismiss_revoked(far_local *local);

/* Whether a dismissed guest of this name is still inside an aperture. Null forgets them all. */
bool far_guests_linger(far_local *local, const char *name);

void far_guest_drop(far_guest *guest);

/* serve.c */
void far_guest_serve(far_task *task);

/* On the loop: serves the notification that a FAR_MESSAGE_REQUEST brings. */
far_status far_guest_serve_attached(far_guest *guest, const far_parcel *parcel);

/* On the loop, after a bell: has the requests served. */
void far_guest_wake(far_guest *guest);

#endif
