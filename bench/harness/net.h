/* Blocking stream sockets, for a benchmark's control messages and its plain baseline. */
#ifndef BENCH_HARNESS_NET_H
#define BENCH_HARNESS_NET_H

#include <farcopy/backend/common.h>

#include <sys/types.h>

#define NET_TIMEOUT_SECONDS 60

/* Checks the form of HOST:PORT or [IPV6]:PORT, and looks nothing up. */
far_status net_check_address(const char *text);

/* Listens on `address`. Port 0 picks any free port. */
far_status net_listen(const char *address, int *listener);

/* Gives the port that a socket is bound to. */
far_status net_port(int socket, unsigned *port);

/* Waits for a connection, for NET_TIMEOUT_SECONDS unless `no_timeout` is set. */
far_status net_accept(int listener, bool no_timeout, int *socket);

/* Tries each address of the host, and retries for a few seconds while nothing listens. */
far_status net_connect(const char *address, int *socket);

/* Opens another connection to the remote address of `connected`. */
far_status net_connect_again(int connected, int *socket);

/* Makes calls on this socket fail after NET_TIMEOUT_SECONDS without progress. */
far_status net_set_timeouts(int socket);

/* Switches a socket to Reno congestion control, or back to the system's default. If the kernel
 * refuses, the socket keeps its current algorithm. */
void net_use_reno(int connected, bool reno);

far_status net_write(int socket, const void *bytes, size_t length);
far_status net_read(int socket, void *bytes, size_t length);

/* Gives FAR_ERR_TIMEOUT unless all the bytes have come by the time `until`. */
far_status net_read_until(int socket, void *bytes, size_t length, uint64_t until);

/* Returns the error for a send or receive that returned `result`, which is zero or negative. */
far_status net_failure(ssize_t result);

bool net_hung_up(int socket);

/* Closes `*socket` unless it is -1, and sets it to -1. */
void net_close(int *socket);

#endif
