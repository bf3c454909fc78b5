/* The calls of an acceptor that backends do not need. All but the first run on its loop. */
#ifndef FAR_NET_ACCEPTOR_H
#define FAR_NET_ACCEPTOR_H

#include "net/channel.h"
#include "net/socket.h"

/* Begins to listen on ports that were only reserved, and otherwise does nothing. If the system
 * refuses, the error is logged and the acceptor tries again later. */
void far_acceptor_start(far_acceptor *acceptor);

/* Makes ports that are bound to single addresses listen at `addresses` too. Failures are logged. */
void far_acceptor_extend(far_acceptor *acceptor, const far_address *addresses, size_t count);

/* Restarts the connection's timeout. */
void far_incoming_reset_timeout(far_incoming *incoming);

#endif
