/* A link: one backend towards one peer. A link is closed when the peer is removed, and freed with
 * the peer. */
#ifndef FAR_CORE_LINK_H
#define FAR_CORE_LINK_H

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/sync.h>
#include <farcopy/backend/table.h>

struct far_link {
    far_peer *peer;
    const far_backend *backend;
    void *state; /* of the backend */
    unsigned backend_index;
    void *context;

    _Atomic uint32_t transfer_blocks; /* this link's share of the peer's count */
    _Atomic uint64_t last_number;     /* the last notification's number */

    far_mutex lock;
    far_dlist routes;

    /* If set, this is called with a route's lock when a queued transfer finds no rail. The last
     * rail may have gone down since the backend gave the route. */
    void (*on_no_rail)(void *argument);
    void *no_rail_argument;

    far_mutex fence_lock; /* no other is taken under it */
    far_dlist fences;     /* those that are pending */

    far_mutex diagnosis_lock; /* no other is taken under it */
    char diagnosis[FAR_MESSAGE_BYTES];
};

/* The peer's link for one of the agent's open backends. The caller is inside the peer's gate. */
far_status far_link_get(far_peer *peer, unsigned backend_index, far_link **link);

/* The same for a `link_open` that needs another backend's link, and so has the peer's `linking`. */
far_status far_link_open_locked(far_peer *peer, unsigned backend_index);

/* Whether any transfer to the link's peer waits for a route. */
bool far_link_is_awaited(const far_link *link);

/* Whether any of the link's routes is busy. */
bool far_link_is_busy(far_link *link);

/* Returns a bit for each backend whose link is blocking transfers. */
uint32_t far_links_blocking(const far_peer *peer);

/* Adds to this thread's message what keeps the peer's links from working. Returns `status`. */
far_status far_links_diagnose(const far_peer *peer, far_status status);

void far_links_close(far_peer *peer);
void far_links_free(far_peer *peer);

#endif
