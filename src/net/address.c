#include "net/address.h"

#include "net/interface_filter.h"

#include <farcopy/backend/fork.h>

#include <arpa/inet.h>
#include <errno.h>
#include <ifaddrs.h>
#include <linux/rtnetlink.h>
#include <netdb.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

bool far_address_copy(far_address *to, const struct sockaddr *from)
{
    if (!from || (from->sa_family != AF_INET && from->sa_family != AF_INET6))
        return false;
    memset(to, 0, sizeof *to);
    memcpy(to, from, from->sa_family == AF_INET ? sizeof to->v4 : sizeof to->v6);
    return true;
}

far_address far_address_make(const uint8_t *bytes, size_t length, uint16_t port)
{
    far_address address = {.v6 = {0}};
    address.any.sa_family = length == sizeof address.v4.sin_addr ? AF_INET : AF_INET6;
    if (address.any.sa_family == AF_INET)
        memcpy(&address.v4.sin_addr, bytes, sizeof address.v4.sin_addr);
    else
        memcpy(&address.v6.sin6_addr, bytes, sizeof address.v6.sin6_addr);
    far_address_set_port(&address, port);
    return address;
}

const uint8_t *far_address_bytes(const far_address *address, size_t *length)
{
    if (address->any.sa_family == AF_INET) {
        *length = sizeof address->v4.sin_addr;
        return (const uint8_t *)&address->v4.sin_addr;
    }
    *length = sizeof address->v6.sin6_addr;
    return address->v6.sin6_addr.s6_addr;
}

uint16_t far_address_port(const far_address *address)
{
    return ntohs(address->any.sa_family == AF_INET ? address->v4.sin_port : address->v6.sin6_port);
}

void far_address_set_port(far_address *address, uint16_t port)
{
    if (address->any.sa_family == AF_INET)
        address->v4.sin_port = htons(port);
    else
        address->v6.sin6_port = htons(port);
}

bool far_address_is_loopback(const far_address *address)
{
    if (address->any.sa_family == AF_INET)
        return ntohl(address->v4.sin_addr.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    return IN6_IS_ADDR_LOOPBACK(&address->v6.sin6_addr);
}

bool far_address_is_unicast(const far_address *address)
{
    if (address->any.sa_family == AF_INET) {
        uint32_t number = ntohl(address->v4.sin_addr.s_addr);
        return number != INADDR_ANY && number != INADDR_BROADCAST && !IN_MULTICAST(number);
    }
    const struct in6_addr *v6 = &address->v6.sin6_addr;
    return !IN6_IS_ADDR_UNSPECIFIED(v6) && !IN6_IS_ADDR_MULTICAST(v6) && !IN6_IS_ADDR_LINKLOCAL(v6);
}

bool far_address_match(const far_address *a, const far_address *b, unsigned bits)
{
    if (a->any.sa_family != b->any.sa_family)
        return false;
    size_t length;
    const uint8_t *first = far_address_bytes(a, &length);
    const uint8_t *second = far_address_bytes(b, &length);
    size_t whole = far_min(bits / 8, length);
    return memcmp(first, second, whole) == 0 &&
           (whole == length || (first[whole] ^ second[whole]) >> (8 - bits % 8) == 0);
}

const char *far_address_format(const far_address *address, char text[FAR_ADDRESS_TEXT])
{
    char host[INET6_ADDRSTRLEN] = "?";
    size_t length;
    (void)inet_ntop(address->any.sa_family, far_address_bytes(address, &length), host, sizeof host);
    unsigned port = far_address_port(address);
    if (port == 0)
        (void)snprintf(text, FAR_ADDRESS_TEXT, "%s", host);
    else if (address->any.sa_family == AF_INET)
        (void)snprintf(text, FAR_ADDRESS_TEXT, "%s:%u", host, port);
    else
        (void)snprintf(text, FAR_ADDRESS_TEXT, "[%s]:%u", host, port);
    return text;
}

far_status far_address_resolve(const char *host, uint16_t port, far_address *addresses,
                               size_t capacity, size_t *count)
{
    struct addrinfo *found;
    int error = getaddrinfo(host, NULL, &(struct addrinfo){.ai_socktype = SOCK_STREAM}, &found);
    if (error)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "cannot resolve '%s': %s", host, gai_strerror(error));
    size_t kept = 0;
    for (const struct addrinfo *one = found; one && kept < capacity; one = one->ai_next) {
        if (!far_address_copy(&addresses[kept], one->ai_addr))
            continue;
        far_address_set_port(&addresses[kept], port);
        bool repeated = false;
        for (size_t i = 0; i < kept; i++)
            repeated |= far_address_match(&addresses[i], &addresses[kept], 128);
        kept += !repeated;
    }
    freeaddrinfo(found);
    *count = kept;
    return kept ? FAR_OK : FAR_FAIL(FAR_ERR_NOT_FOUND, "'%s' has no IP address", host);
}

static bool describe_interface(const struct ifaddrs *entry, far_interface *interface)
{
    far_address mask;
    if (!far_address_copy(&interface->address, entry->ifa_addr) ||
        !far_address_copy(&mask, entry->ifa_netmask))
        return false;
    if (interface->address.any.sa_family == AF_INET6 &&
        IN6_IS_ADDR_LINKLOCAL(&interface->address.v6.sin6_addr))
        return false;
    size_t length;
    const uint8_t *bits = far_address_bytes(&mask, &length);
    interface->prefix = 0;
    for (size_t i = 0; i < length; i++)
        interface->prefix += (unsigned)__builtin_popcount(bits[i]);
    /* An alias such as eth0:1 is the same card. */
    (void)snprintf(interface->name, sizeof interface->name, "%.*s",
                   (int)strcspn(entry->ifa_name, ":"), entry->ifa_name);
    return true;
}

const far_interface *far_interfaces_find(const far_interfaces *interfaces,
                                         const far_address *address)
{
    for (size_t i = 0; i < interfaces->count; i++)
        if (far_address_match(&interfaces->list[i].address, address, 128))
            return &interfaces->list[i];
    return NULL;
}

static far_status collect(const struct ifaddrs *all, const char *names,
                          const far_interfaces *earlier, far_interfaces *interfaces)
{
    size_t entries = 1;
    for (const struct ifaddrs *one = all; one; one = one->ifa_next)
        entries++;
    far_interface *list = calloc(entries, sizeof *list);
    if (!list)
        return FAR_FAIL_MEMORY("the list of interfaces");
    size_t kept = 0;
    unsigned numbers = 0;
    for (const struct ifaddrs *one = all; one; one = one->ifa_next) {
        far_interface interface = {.number = numbers};
        if (!describe_interface(one, &interface) ||
            (names && !far_interface_filter_allows(names, all, one)))
            continue;
        if (!(one->ifa_flags & IFF_UP) &&
            !(earlier && far_interfaces_find(earlier, &interface.address)))
            continue;
        for (size_t i = 0; i < kept && interface.number == numbers; i++)
            if (strcmp(list[i].name, interface.name) == 0)
                interface.number = list[i].number;
        numbers += interface.number == numbers;
        list[kept++] = interface;
    }
    *interfaces = (far_interfaces){kept, list};
    return FAR_OK;
}

far_status far_interfaces_list(const char *names, const far_interfaces *earlier,
                               far_interfaces *interfaces)
{
    struct ifaddrs *all;
    if (getifaddrs(&all) != 0)
        return far_fail_errno(errno, "getifaddrs");
    far_status status = names && !earlier ? far_interface_filter_check(names, all) : FAR_OK;
    if (status == FAR_OK)
        status = collect(all, names, earlier, interfaces);
    freeifaddrs(all);
    return status;
}

int far_interfaces_monitor(void)
{
    struct sockaddr_nl groups = {.nl_family = AF_NETLINK,
                                 .nl_groups =
                                     RTMGRP_LINK | RTMGRP_IPV4_IFADDR | RTMGRP_IPV6_IFADDR};
    int monitor =
        FAR_OWN(socket(AF_NETLINK, SOCK_RAW | SOCK_NONBLOCK | SOCK_CLOEXEC, NETLINK_ROUTE));
    if (monitor < 0 || bind(monitor, (const struct sockaddr *)&groups, sizeof groups) == 0)
        return monitor;
    far_descriptor_close(monitor);
    return -1;
}

/* The content of a netlink message does not matter. ENOBUFS means that messages were dropped. */
bool far_interfaces_poll(int monitor)
{
    bool changed = monitor < 0;
    char ignored;
    while (monitor >= 0 && (recv(monitor, &ignored, 1, 0) >= 0 || errno == ENOBUFS))
        changed = true;
    return changed;
}
