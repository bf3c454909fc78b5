#include "card/protocol.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

int fabric_connect(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    const char *folder = getenv(FABRIC_VARIABLE);
    if (!folder) {
        errno = ENOSYS; /* ibv_get_device_list(3) gives this on a kernel without RDMA. */
        return -1;
    }
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (made < 0 ||
        TEMP_FAILURE_RETRY(connect(made, (struct sockaddr *)&address, sizeof address)) == 0)
        return made;
    close(made);
    errno = ENODEV;
    return -1;
}

int fabric_send(int socket, const command *message, const int *descriptors)
{
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(MOST_DESCRIPTORS * sizeof(int))] = {0};
    struct iovec bytes = {(void *)message, sizeof *message};
    struct msghdr header = {.msg_iov = &bytes, .msg_iovlen = 1};
    size_t count = 0;
    while (descriptors && descriptors[count] >= 0)
        count++;
    if (count) {
        header.msg_control = control;
        header.msg_controllen = CMSG_SPACE(count * sizeof(int));
        struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
        rights->cmsg_len = CMSG_LEN(count * sizeof(int));
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        memcpy(CMSG_DATA(rights), descriptors, count * sizeof(int));
    }
    if (TEMP_FAILURE_RETRY(sendmsg(socket, &header, MSG_NOSIGNAL)) > 0)
        return 0;
    return errno == EBADF ? EBADF : EIO; /* The kernel gives EIO for a device that is gone. */
}

int fabric_call(int socket, command *message, const int *descriptors)
{
    int error = fabric_send(socket, message, descriptors);
    if (error)
        return error;
    return TEMP_FAILURE_RETRY(recv(socket, message, sizeof *message, 0)) > 0 ? message->error : EIO;
}

int fabric_call_once(command *message)
{
    int socket = fabric_connect();
    if (socket < 0)
        return errno;
    int error = fabric_call(socket, message, NULL);
    close(socket);
    return error;
}

void fabric_enter(const char *folder, int host, void (*set)(const char *name, const char *value))
{
    char text[PATH_MAX];
    snprintf(text, sizeof text, "%s/host%d", folder, host);
    set("SYSFS_PATH", text); /* rdma-core's own variable, from libibverbs/sysfs.c */
    snprintf(text, sizeof text, "%d", host);
    set(HOST_VARIABLE, text);
}
