/* Accepts connections on a loop, and bounds the number and the time of those that have not proved
 * themselves yet. Every callback, and every call but the first three, is on that loop. */
#ifndef FAR_BASE_ACCEPTOR_H
#define FAR_BASE_ACCEPTOR_H

#include "base/chain.h"
#include "base/channel.h"
#include "base/socket.h"

typedef struct far_acceptor far_acceptor;

/* The head of the user's own struct, which starts out zero. */
typedef struct far_caller {
    far_channel channel; /* closed at the end, unless the user has taken it */
    void *context;       /* as given to far_acceptor_create */
    bool sending;        /* with FAR_PENDING: wait for room, and not for input */

    far_acceptor *acceptor;
    far_chain node;
    far_watch watch;
    uint64_t since;
} far_caller;

typedef struct far_caller_kind {
    size_t size;
    far_status (*advance)(far_caller *caller); /* anything but FAR_PENDING ends the caller */
    void (*release)(far_caller *caller);       /* optional: frees what the struct points to */
    void (*make_room)(void *context);          /* optional: descriptors have run out */
} far_caller_kind;

/* `ports` stays the user's, to be closed after far_acceptor_destroy. */
far_status far_acceptor_create(far_loop *loop, far_ports *ports, const far_caller_kind *kind,
                               void *context, far_acceptor **acceptor);

/* Begins to listen on ports that were only reserved, and otherwise does nothing. If the system
 * refuses, that is logged and tried again. */
void far_acceptor_start(far_acceptor *acceptor);

/* Has ports that are bound to single addresses listen at these too. What fails is logged. */
void far_acceptor_extend(far_acceptor *acceptor, const far_address *addresses, size_t count);

void far_acceptor_destroy(far_acceptor *acceptor);

/* Starts the caller's time afresh. */
void far_caller_renew(far_caller *caller);

/* Gives the connection away; `advance` must then return FAR_OK. */
far_channel far_caller_take(far_caller *caller);

#endif
