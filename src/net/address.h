/* IPv4 and IPv6 addresses, and those of this host's interfaces. */
#ifndef FAR_NET_ADDRESS_H
#define FAR_NET_ADDRESS_H

#include <farcopy/backend/common.h>

#include <net/if.h>
#include <netinet/in.h>

#define FAR_ADDRESS_TEXT 56 /* holds "[address]:port" */

typedef union far_address {
    struct sockaddr any;
    struct sockaddr_in v4;
    struct sockaddr_in6 v6;
} far_address;

/* `length` is 4 or 16. */
far_address far_address_make(const uint8_t *bytes, size_t length, uint16_t port);
const uint8_t *far_address_bytes(const far_address *address, size_t *length);
uint16_t far_address_port(const far_address *address);
void far_address_set_port(far_address *address, uint16_t port);
bool far_address_is_loopback(const far_address *address);

/* Returns whether an address can stand for one host. A link-local one of IPv6 does not count, as it
 * means nothing without an interface of the host that dials. */
bool far_address_is_unicast(const far_address *address);

/* Returns false if `from` is null or of another family. */
bool far_address_copy(far_address *to, const struct sockaddr *from);

/* Returns whether two addresses are of one family and agree in their first `bits` bits, or in all
 * their bits if they have fewer. */
bool far_address_match(const far_address *a, const far_address *b, unsigned bits);

/* Formats an address, without the port if that is 0. Returns `text`. */
const char *far_address_format(const far_address *address, char text[FAR_ADDRESS_TEXT]);

/* Looks up a name or a literal, which may block. Gives between 1 and `capacity` addresses. */
far_status far_address_resolve(const char *host, uint16_t port, far_address *addresses,
                               size_t capacity, size_t *count);

/* One address of one interface. */
typedef struct far_interface {
    far_address address;
    unsigned prefix; /* bits in its subnet */
    unsigned number; /* from 0; equal among the addresses of one interface */
    char name[IF_NAMESIZE];
} far_interface;

/* The user frees `list`. */
typedef struct far_interfaces {
    size_t count;
    far_interface *list;
} far_interfaces;

/* Lists the addresses of the interfaces that are up and, unless `names` is null, pass that
 * filter (interface_filter.h). Link-local IPv6 addresses are left out. For the first listing
 * `earlier` is null, and the filter is checked. A later listing keeps the addresses of `earlier`
 * whose interface is merely down, since the interface may come back. */
far_status far_interfaces_list(const char *names, const far_interfaces *earlier,
                               far_interfaces *interfaces);

/* Returns the first entry with that address, or null. */
const far_interface *far_interfaces_find(const far_interfaces *interfaces,
                                         const far_address *address);

/* A monitor is a descriptor on which the kernel announces changes to interfaces and their
 * addresses, or -1 if the kernel refuses. Polling returns whether anything may have changed since
 * the last poll. */
int far_interfaces_monitor(void);
bool far_interfaces_poll(int monitor);

#endif
