/* Accepts connections on a loop, and limits the number and the lifetime of those that have not
 * authenticated yet. Every callback, and every function but the first three, runs on that loop. */
#ifndef FAR_NET_ACCEPTOR_H
#define FAR_NET_ACCEPTOR_H

#include "net/channel.h"
#include "net/socket.h"

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/loop.h>

typedef struct far_acceptor far_acceptor;

/* A connection that has not authenticated yet. It is the first member of the user's own struct,
 * which starts out zeroed. */
typedef struct far_incoming {
    far_channel channel; /* closed at the end, unless the user has detached it */
    void *context;       /* as given to far_acceptor_create */
    bool sending;        /* after FAR_PENDING: wait to send, and not for input */

    far_acceptor *acceptor;
    far_dlist node;
    far_watch watch;
    uint64_t started_at;
} far_incoming;

typedef struct far_incoming_ops {
    size_t size;
    far_status (*advance)(far_incoming *incoming); /* any result but FAR_PENDING frees the struct */
    void (*release)(far_incoming *incoming);       /* optional: frees what the struct points to */
    void (*make_room)(void *context);              /* optional: descriptors have run out */
} far_incoming_ops;

/* The user keeps `ports`, and closes them after far_acceptor_destroy. */
far_status far_acceptor_create(far_loop *loop, far_ports *ports, const far_incoming_ops *ops,
                               void *context, far_acceptor **acceptor);

/* Begins to listen on ports that were only reserved, and otherwise does nothing. If the system
 * refuses, the error is logged and the acceptor tries again later. */
void far_acceptor_start(far_acceptor *acceptor);

/* Makes ports that are bound to single addresses listen at `addresses` too. Failures are logged. */
void far_acceptor_extend(far_acceptor *acceptor, const far_address *addresses, size_t count);

void far_acceptor_destroy(far_acceptor *acceptor);

/* Restarts the connection's timeout. */
void far_incoming_reset_timeout(far_incoming *incoming);

/* Passes ownership of the channel to the user; `advance` must then return FAR_OK. */
far_channel far_incoming_detach(far_incoming *incoming);

#endif
