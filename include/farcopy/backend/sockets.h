/* Accepting connections, for a backend that listens on sockets of its own. An acceptor limits the
 * number and the lifetime of the connections that have not authenticated yet. Every callback runs
 * on its loop, and so does every call but far_acceptor_create. */
#ifndef FARCOPY_BACKEND_SOCKETS_H
#define FARCOPY_BACKEND_SOCKETS_H

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/loop.h>

/* A non-blocking socket. A backend sets or reads `descriptor`, and leaves the rest zero. */
typedef struct far_channel {
    int descriptor; /* or -1 */
    int error;      /* errno of the failure; 0 for the end of the stream */
    struct far_tls *tls;
} far_channel;

#define FAR_MAX_ADDRESSES 64 /* the most at which one port is bound */

/* Non-blocking sockets that listen, each made with FAR_OWN. */
typedef struct far_ports {
    int descriptors[FAR_MAX_ADDRESSES];
    size_t count;
    uint16_t port;
    bool reserved; /* bound but not listening, so connections are refused */
} far_ports;

FAR_API void far_ports_close(far_ports *ports);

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
FAR_API far_status far_acceptor_create(far_loop *loop, far_ports *ports,
                                       const far_incoming_ops *ops, void *context,
                                       far_acceptor **acceptor);

FAR_API void far_acceptor_destroy(far_acceptor *acceptor);

/* Passes ownership of the channel to the user; `advance` must then return FAR_OK. */
FAR_API far_channel far_incoming_detach(far_incoming *incoming);

#endif
