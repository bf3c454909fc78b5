/* IPv4 and IPv6 addresses, and those of this host's interfaces. */
#ifndef FAR_BASE_ADDRESS_H
#define FAR_BASE_ADDRESS_H

#include "base/common.h"

#include <net/if.h>
#include <netinet/in.h>

#define FAR_MAX_ADDRESSES 64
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

/* Whether two addresses are of one family and agree in their first `bits`, or in all they have. */
bool far_address_match(const far_address *a, const far_address *b, unsigned bits);

/* Leaves out a port of 0. Returns `text`. */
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

/* Lists up to FAR_MAX_ADDRESSES addresses of the interfaces that are up and, unless `names` is
 * null, in that comma-separated list. Link-local IPv6 addresses are left out. Gives
 * FAR_ERR_INVALID for a name that no interface has. */
far_status far_interfaces_list(const char *names, far_interface *interfaces, size_t *count);

#endif
