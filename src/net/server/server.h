/* The owner's end of the tcp path. */
#ifndef FAR_NET_SERVER_SERVER_H
#define FAR_NET_SERVER_SERVER_H

#include "net/network.h"

/* Starts accepting on the host's ports. */
far_status far_net_servers_open(far_network *network);

/* Closes the bulk connections that have been idle for `bulk_idle`, and the express connections of
 * initiators that have been idle for `idle`. Returns how many. Runs on the agent's loop. */
size_t far_net_servers_close_idle(far_network *network, uint64_t bulk_idle, uint64_t idle);

/* Closes the ports, and returns once every connection has ended. */
void far_net_servers_close(far_network *network);

#endif
