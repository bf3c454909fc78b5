/* The owner's end of the tcp path. */
#ifndef FAR_TCP_SERVER_H
#define FAR_TCP_SERVER_H

#include "backends/tcp/tcp.h"

/* Starts accepting on the host's ports. */
far_status far_tcp_servers_open(far_tcp *tcp);

/* On the agent's loop. Ends the connections for bulk data that have been idle for `bulk_idle`, and
 * the express ones of callers that have been for `idle`. Returns how many. */
size_t far_tcp_servers_close_idle(far_tcp *tcp, uint64_t bulk_idle, uint64_t idle);

/* Closes those ports, and returns once every connection has ended. */
void far_tcp_servers_close(far_tcp *tcp);

#endif
