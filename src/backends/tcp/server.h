/* The owner's end of the tcp path. */
#ifndef FAR_TCP_SERVER_H
#define FAR_TCP_SERVER_H

#include "backends/tcp/tcp.h"

/* Starts accepting on the host's ports. */
far_status far_tcp_servers_open(far_tcp *tcp);

/* Closes those ports, and returns once every connection has ended. */
void far_tcp_servers_close(far_tcp *tcp);

#endif
