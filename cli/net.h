/* Blocking stream sockets, for a benchmark's orders and its plain baseline. */
#ifndef CLI_NET_H
#define CLI_NET_H

#include "base/common.h"

#include <sys/types.h>

#define NET_PATIENCE_SECONDS 60

/* Checks the form of HOST:PORT or [IPV6]:PORT, and looks nothing up. */
far_status net_check_address(const char *text);

/* Port 0 takes any that is free. */
far_status net_listen(const char *address, int *listener);

/* Gives the port that a socket is bound to. */
far_status net_port(int socket, unsigned *port);

/* `patient` waits without limit, and otherwise it is NET_PATIENCE_SECONDS. */
far_status net_accept(int listener, bool patient, int *socket);

/* Tries each address of the host, and again for a few seconds while nothing listens. */
far_status net_connect(const char *address, int *socket);

/* Makes one more connection to where `connected` leads. */
far_status net_connect_again(int connected, int *socket);

/* From now on a call on this socket fails after NET_PATIENCE_SECONDS without progress. */
far_status net_limit_waits(int socket);

/* Switches to Reno's congestion control, or back to the system's. One that refuses keeps its own.
 */
void net_use_reno(int connected, bool reno);

far_status net_write(int socket, const void *bytes, size_t length);
far_status net_read(int socket, void *bytes, size_t length);

/* The error for a send or receive that gave `result`, which is not above zero. */
far_status net_failure(ssize_t result);

bool net_hung_up(int socket);

/* Closes `*socket` unless it is -1, and makes it so. */
void net_close(int *socket);

#endif
