#include "harness/net.h"

#include "net/address.h"
#include "util/thread.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/parse.h>

#include <errno.h>
#include <netdb.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <poll.h>
#include <stdio.h>
#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

#define CONNECT_RETRY_TIME (3 * FAR_SECOND)

struct endpoint {
    char host[NI_MAXHOST];
    char port[8];
};

static far_status split(const char *text, struct endpoint *endpoint)
{
    int port = -1;
    if (!far_parse_host(text, strlen(text), endpoint->host, sizeof endpoint->host, &port) ||
        port < 0)
        return FAR_FAIL(FAR_ERR_INVALID, "'%s' is not HOST:PORT or [IPV6]:PORT", text);
    (void)snprintf(endpoint->port, sizeof endpoint->port, "%u", (uint16_t)port);
    return FAR_OK;
}

far_status net_check_address(const char *text)
{
    struct endpoint endpoint;
    return split(text, &endpoint);
}

static far_status resolve(const char *text, struct addrinfo **addresses)
{
    struct endpoint endpoint;
    FAR_TRY(split(text, &endpoint));
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    int error = getaddrinfo(endpoint.host, endpoint.port, &hints, addresses);
    if (error)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "cannot find %s: %s", endpoint.host,
                        gai_strerror(error));
    return FAR_OK;
}

static bool set_option(int socket, int level, int name, int value)
{
    return setsockopt(socket, level, name, &value, sizeof value) == 0;
}

/* Keepalive ends a wait that has no timeout once the other host is gone. */
static bool tune(int socket)
{
    return set_option(socket, IPPROTO_TCP, TCP_NODELAY, 1) &&
           set_option(socket, SOL_SOCKET, SO_KEEPALIVE, 1) &&
           set_option(socket, IPPROTO_TCP, TCP_KEEPIDLE, NET_TIMEOUT_SECONDS) &&
           set_option(socket, IPPROTO_TCP, TCP_KEEPINTVL, 5);
}

static bool set_timeouts(int socket)
{
    struct timeval limit = {.tv_sec = NET_TIMEOUT_SECONDS};
    return setsockopt(socket, SOL_SOCKET, SO_RCVTIMEO, &limit, sizeof limit) == 0 &&
           setsockopt(socket, SOL_SOCKET, SO_SNDTIMEO, &limit, sizeof limit) == 0;
}

far_status net_set_timeouts(int socket)
{
    return set_timeouts(socket) ? FAR_OK : far_fail_errno(errno, "cannot set a socket's timeout");
}

void net_use_reno(int connected, bool reno)
{
    char name[32] = "reno";
    if (!reno && !far_read_text("/proc/sys/net/ipv4/tcp_congestion_control", name, sizeof name))
        return;
    (void)setsockopt(connected, IPPROTO_TCP, TCP_CONGESTION, name, (socklen_t)strcspn(name, "\n"));
}

/* listen_at and connect_to return 0 or an errno value. */
static int listen_at(const struct sockaddr *address, socklen_t length, int *listener)
{
    *listener = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*listener >= 0 && set_option(*listener, SOL_SOCKET, SO_REUSEADDR, 1) &&
        bind(*listener, address, length) == 0 && listen(*listener, SOMAXCONN) == 0)
        return 0;
    int error = errno;
    net_close(listener);
    return error;
}

static int connect_to(const struct sockaddr *address, socklen_t length, int *connected)
{
    *connected = socket(address->sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (*connected >= 0 && tune(*connected) && set_timeouts(*connected) &&
        connect(*connected, address, length) == 0)
        return 0;
    int error = errno == EINPROGRESS ? ETIMEDOUT : errno;
    net_close(connected);
    return error;
}

far_status net_listen(const char *address, int *listener)
{
    struct addrinfo *addresses;
    FAR_TRY(resolve(address, &addresses));
    int error = EADDRNOTAVAIL;
    for (struct addrinfo *each = addresses; each && error; each = each->ai_next)
        error = listen_at(each->ai_addr, each->ai_addrlen, listener);
    freeaddrinfo(addresses);
    return error ? far_fail_errno(error, "cannot listen on %s", address) : FAR_OK;
}

far_status net_port(int socket, unsigned *port)
{
    far_address address = {0};
    socklen_t length = sizeof address;
    if (getsockname(socket, &address.any, &length) != 0)
        return far_fail_errno(errno, "cannot find a socket's port");
    *port = far_address_port(&address);
    return FAR_OK;
}

far_status net_accept(int listener, bool no_timeout, int *socket)
{
    struct pollfd waiting = {.fd = listener, .events = POLLIN};
    if (poll(&waiting, 1, no_timeout ? -1 : NET_TIMEOUT_SECONDS * 1000) == 0)
        return FAR_FAIL(FAR_ERR_TIMEOUT, "the other side did not connect");
    *socket = accept4(listener, NULL, NULL, SOCK_CLOEXEC);
    if (*socket >= 0 && tune(*socket) && (no_timeout || set_timeouts(*socket)))
        return FAR_OK;
    far_status status = far_fail_errno(errno, "cannot accept a connection");
    net_close(socket);
    return status;
}

far_status net_connect(const char *address, int *socket)
{
    struct addrinfo *addresses;
    FAR_TRY(resolve(address, &addresses));
    int error = EADDRNOTAVAIL;
    for (uint64_t until = far_now() + CONNECT_RETRY_TIME;; (void)poll(NULL, 0, 50)) {
        for (struct addrinfo *each = addresses; each && error; each = each->ai_next)
            error = connect_to(each->ai_addr, each->ai_addrlen, socket);
        if (error != ECONNREFUSED || far_now() >= until)
            break;
    }
    freeaddrinfo(addresses);
    return error ? far_fail_errno(error, "cannot connect to %s", address) : FAR_OK;
}

far_status net_connect_again(int connected, int *socket)
{
    struct sockaddr_storage address = {0};
    socklen_t length = sizeof address;
    if (getpeername(connected, (struct sockaddr *)&address, &length) != 0)
        return far_fail_errno(errno, "cannot find the other side's address");
    int error = connect_to((struct sockaddr *)&address, length, socket);
    return error ? far_fail_errno(error, "cannot connect to the other side again") : FAR_OK;
}

far_status net_failure(ssize_t result)
{
    if (result == 0 || errno == EPIPE || errno == ECONNRESET)
        return FAR_FAIL(FAR_ERR_PEER_LOST, "the other side has gone");
    if (errno == EAGAIN)
        return FAR_FAIL(FAR_ERR_TIMEOUT, "the other side was silent for %d s", NET_TIMEOUT_SECONDS);
    return far_fail_errno(errno, "cannot reach the other side");
}

far_status net_write(int socket, const void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t sent = send(socket, (const char *)bytes + done, length - done, MSG_NOSIGNAL);
        if (sent > 0)
            done += (size_t)sent;
        else if (errno != EINTR)
            return net_failure(sent);
    }
    return FAR_OK;
}

far_status net_read(int socket, void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t got = recv(socket, (char *)bytes + done, length - done, 0);
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EINTR)
            return net_failure(got);
    }
    return FAR_OK;
}

far_status net_read_until(int socket, void *bytes, size_t length, uint64_t until)
{
    for (size_t done = 0; done < length;) {
        ssize_t got = recv(socket, (char *)bytes + done, length - done, MSG_DONTWAIT);
        uint64_t now = far_now();
        if (got > 0)
            done += (size_t)got;
        else if (got == 0 || errno != EAGAIN)
            return net_failure(got);
        else if (now >= until)
            return FAR_FAIL(FAR_ERR_TIMEOUT, "the other side is silent");
        else
            (void)poll(&(struct pollfd){.fd = socket, .events = POLLIN}, 1,
                       (int)((until - now) / FAR_MILLISECOND) + 1);
    }
    return FAR_OK;
}

bool net_hung_up(int socket)
{
    return poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) > 0;
}

void net_close(int *socket)
{
    if (*socket >= 0)
        (void)close(*socket);
    *socket = -1;
}
