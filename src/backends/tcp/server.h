/* The owner's end of the tcp path. */
#ifndef FAR_TCP_SERVER_H
#define FAR_TCP_SERVER_H

#include "backends/tcp/tcp.h"

/* Starts accepting on the host's ports. */
far_status far_tcp_servers_open(far_tcp *tcp);

/* Closes the bulk connections that have been idle for `bulk_idle`, and the express connections of
 * initiators that have been idle for `idle`. Returns how many. Runs on the agent's loop. */
size_t far_tcp_servers_close_idle(far_tcp *tcp, uint64_t bulk_idle, uint64_t idle);

/* Closes the ports, and returns once every connection has ended. */
void far_tcp_servers_close(far_tcp *tcp);

#endif
