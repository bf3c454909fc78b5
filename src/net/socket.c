#include "net/socket.h"

#include <farcopy/backend/fork.h>

#include <errno.h>
#include <netinet/tcp.h>
#include <string.h>

static socklen_t size_of(const far_address *address)
{
    return address->any.sa_family == AF_INET ? sizeof address->v4 : sizeof address->v6;
}

/* Sets an option and ignores a failure. Use it only for options that the socket works without. */
static void set_optional(int descriptor, int level, int option, int value)
{
    (void)setsockopt(descriptor, level, option, &value, sizeof value);
}

/* An accepted socket inherits these options from the listening socket. */
static int open_socket(int family)
{
    int descriptor = FAR_OWN(socket(family, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (descriptor < 0)
        return -1;
    set_optional(descriptor, IPPROTO_TCP, TCP_NODELAY, 1);
    /* Keep-alive frees the idle connections of a vanished host after a minute, and wakes no thread
     * until then. */
    set_optional(descriptor, SOL_SOCKET, SO_KEEPALIVE, 1);
    set_optional(descriptor, IPPROTO_TCP, TCP_KEEPIDLE, 30);
    set_optional(descriptor, IPPROTO_TCP, TCP_KEEPINTVL, 10);
    set_optional(descriptor, IPPROTO_TCP, TCP_KEEPCNT, 3);
    return descriptor;
}

/* Two sockets that do not listen can share a port under SO_REUSEADDR, so the option is used only if
 * the port still has the connections of an earlier listener. */
static bool bind_exclusive(int descriptor, const far_address *address)
{
    if (bind(descriptor, &address->any, size_of(address)) == 0)
        return true;
    set_optional(descriptor, SOL_SOCKET, SO_REUSEADDR, 1);
    if (bind(descriptor, &address->any, size_of(address)) != 0)
        return false;
    set_optional(descriptor, SOL_SOCKET, SO_REUSEADDR, 0);
    return true;
}

/* Returns an errno value. */
static int bind_at(far_ports *ports, far_address address)
{
    int descriptor = open_socket(address.any.sa_family);
    if (descriptor < 0)
        return errno;
    if (address.any.sa_family == AF_INET6) {
        set_optional(descriptor, IPPROTO_IPV6, IPV6_V6ONLY, 0);
        /* A newly set address cannot otherwise be bound until duplicate detection has ended. */
        set_optional(descriptor, IPPROTO_IP, IP_FREEBIND,
                     !IN6_IS_ADDR_UNSPECIFIED(&address.v6.sin6_addr));
    }
    far_address_set_port(&address, ports->port);
    socklen_t size = size_of(&address);
    if (!bind_exclusive(descriptor, &address) ||
        getsockname(descriptor, &address.any, &size) != 0) {
        far_descriptor_close(descriptor);
        return errno;
    }
    ports->port = far_address_port(&address);
    ports->descriptors[ports->count++] = descriptor;
    return 0;
}

static int bind_everywhere(far_ports *ports, const far_address *addresses, size_t count)
{
    static const uint8_t anywhere[16];
    if (count == 0) {
        int error = bind_at(ports, far_address_make(anywhere, 16, 0));
        bool lacks_ipv6 = error == EAFNOSUPPORT || error == EADDRNOTAVAIL;
        return lacks_ipv6 ? bind_at(ports, far_address_make(anywhere, 4, 0)) : error;
    }
    int error = 0;
    for (size_t i = 0; i < count && i < FAR_MAX_ADDRESSES && !error; i++) {
        bool repeated = false;
        for (size_t j = 0; j < i; j++)
            repeated |= far_address_match(&addresses[i], &addresses[j], 128);
        error = repeated ? 0 : bind_at(ports, addresses[i]);
    }
    return error;
}

far_status far_ports_reserve(far_ports *ports, const far_address *addresses, size_t count,
                             uint16_t port)
{
    /* The port that the kernel picks at the first address may be taken at another. */
    int error = EADDRINUSE;
    for (int tries = port ? 1 : 16; tries > 0 && error == EADDRINUSE; tries--) {
        *ports = (far_ports){.port = port, .reserved = true};
        error = bind_everywhere(ports, addresses, count);
        if (error)
            far_ports_close(ports);
    }
    if (error == EADDRINUSE)
        return FAR_FAIL(FAR_ERR_BUSY, "TCP port %u is taken", port);
    return error ? far_fail_errno(error, "cannot listen on TCP port %u", port) : FAR_OK;
}

far_status far_ports_listen(far_ports *ports)
{
    for (size_t i = 0; i < ports->count; i++) {
        set_optional(ports->descriptors[i], SOL_SOCKET, SO_REUSEADDR, 1);
        if (listen(ports->descriptors[i], SOMAXCONN) != 0)
            return far_fail_errno(errno, "cannot listen on TCP port %u", ports->port);
    }
    ports->reserved = false;
    return FAR_OK;
}

far_status far_ports_open(far_ports *ports, const far_address *addresses, size_t count,
                          uint16_t port)
{
    FAR_TRY(far_ports_reserve(ports, addresses, count, port));
    far_status status = far_ports_listen(ports);
    if (status != FAR_OK)
        far_ports_close(ports);
    return status;
}

size_t far_ports_addresses(const far_interfaces *interfaces, far_address *addresses)
{
    size_t count = far_min(interfaces->count, FAR_MAX_ADDRESSES);
    if (count < interfaces->count)
        far_log(FAR_LOG_WARN,
                "interfaces (FARCOPY_INTERFACES): they have %zu addresses, and only the first %zu "
                "are listened at",
                interfaces->count, count);
    for (size_t i = 0; i < count; i++)
        addresses[i] = interfaces->list[i].address;
    return count;
}

far_status far_ports_add(far_ports *ports, const far_address *address)
{
    for (size_t i = 0; i < ports->count; i++) {
        far_address bound = {.v6 = {0}};
        if (getsockname(ports->descriptors[i], &bound.any, &(socklen_t){sizeof bound}) == 0 &&
            far_address_match(&bound, address, 128))
            return FAR_OK;
    }
    int error = ports->count < FAR_MAX_ADDRESSES ? bind_at(ports, *address) : EMFILE;
    char text[FAR_ADDRESS_TEXT];
    return error ? far_fail_errno(error, "cannot listen on TCP port %u at %s", ports->port,
                                  far_address_format(address, text))
                 : FAR_OK;
}

void far_ports_close(far_ports *ports)
{
    while (ports->count > 0)
        far_descriptor_close(ports->descriptors[--ports->count]);
}

int far_socket_accept(int listening)
{
    return FAR_OWN(accept4(listening, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
}

int far_socket_connect(const far_address *to, const far_address *from, const char *device)
{
    int descriptor = open_socket(to->any.sa_family);
    if (descriptor < 0)
        return -1;
    /* Before Linux 5.7 this needs a privilege; without it, only the source address is bound. */
    if (device)
        (void)setsockopt(descriptor, SOL_SOCKET, SO_BINDTODEVICE, device,
                         (socklen_t)strlen(device));
    if (from)
        set_optional(descriptor, IPPROTO_IP, IP_BIND_ADDRESS_NO_PORT, 1);
    if ((from && bind(descriptor, &from->any, size_of(from)) != 0) ||
        (connect(descriptor, &to->any, size_of(to)) != 0 && errno != EINPROGRESS)) {
        far_descriptor_close(descriptor);
        return -1;
    }
    return descriptor;
}

int far_socket_error(int descriptor)
{
    int error;
    socklen_t size = sizeof error;
    return getsockopt(descriptor, SOL_SOCKET, SO_ERROR, &error, &size) == 0 ? error : errno;
}

bool far_socket_source(const far_address *to, far_address *from)
{
    int descriptor = FAR_OWN(socket(to->any.sa_family, SOCK_DGRAM | SOCK_CLOEXEC, 0));
    socklen_t size = sizeof *from;
    bool found = descriptor >= 0 && connect(descriptor, &to->any, size_of(to)) == 0 &&
                 getsockname(descriptor, &from->any, &size) == 0;
    far_descriptor_close(descriptor);
    return found;
}

/* Linux grows the buffer to hold the low-water mark, and leaves it so. SO_RCVBUF would be capped at
 * net.core.rmem_max, which is far lower, and would stop the buffer from growing any further. */
void far_socket_grow_receive_buffer(int descriptor)
{
    set_optional(descriptor, SOL_SOCKET, SO_RCVLOWAT, INT32_MAX);
    set_optional(descriptor, SOL_SOCKET, SO_RCVLOWAT, 1);
}

void far_socket_abort(int descriptor)
{
    struct linger at_once = {.l_onoff = 1};
    (void)setsockopt(descriptor, SOL_SOCKET, SO_LINGER, &at_once, sizeof at_once);
}
