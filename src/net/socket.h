/* Non-blocking TCP sockets. Each is closed with far_descriptor_close. */
#ifndef FAR_NET_SOCKET_H
#define FAR_NET_SOCKET_H

#include "net/address.h"

#include <farcopy/backend/sockets.h>

/* Listens on one port at each of `count` addresses, or with none at every address of the host.
 * Port 0 is any. Gives FAR_ERR_BUSY if the port is taken. */
far_status far_ports_open(far_ports *ports, const far_address *addresses, size_t count,
                          uint16_t port);

/* These do the work of far_ports_open in two steps. */
far_status far_ports_reserve(far_ports *ports, const far_address *addresses, size_t count,
                             uint16_t port);
far_status far_ports_listen(far_ports *ports);

/* Fills `addresses`, which has room for FAR_MAX_ADDRESSES, and warns if the interfaces have
 * more. */
size_t far_ports_addresses(const far_interfaces *interfaces, far_address *addresses);

/* Binds the port at one more address, unless it is bound there. far_ports_listen must follow. */
far_status far_ports_add(far_ports *ports, const far_address *address);

/* These two return a descriptor, or -1 with errno set. Connecting does not wait for the result;
 * `from` and `device` may be null. */
int far_socket_accept(int listening);
int far_socket_connect(const far_address *to, const far_address *from, const char *device);

/* Returns the errno value with which connecting has ended, or 0. */
int far_socket_error(int descriptor);

/* Finds the address that the routing table would send from. Sends nothing. */
bool far_socket_source(const far_address *to, far_address *from);

/* Lets the kernel buffer as much unread input as it allows: half of net.ipv4.tcp_rmem's maximum. */
void far_socket_grow_receive_buffer(int descriptor);

/* Makes closing the socket reset it: unsent data is dropped, and the port is free at once. */
void far_socket_abort(int descriptor);

#endif
