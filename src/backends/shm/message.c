#include "backends/shm/message.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/shared_memory.h>

#include <errno.h>
#include <string.h>
#include <sys/socket.h>

union ancillary {
    struct cmsghdr alignment;
    char bytes[CMSG_SPACE(FAR_MESSAGE_DESCRIPTORS * sizeof(int))];
};

static far_status explain(int error, const char *call)
{
    if (error == EAGAIN)
        return FAR_PENDING;
    if (error == EPIPE || error == ECONNRESET)
        return FAR_FAIL(FAR_ERR_PEER_LOST, "the connection has ended");
    return far_fail_errno(error, "%s", call);
}

far_status far_shm_packet_send(int socket, const far_shm_packet *packet)
{
    union ancillary ancillary = {0};
    struct iovec body = {(void *)&packet->message, sizeof packet->message};
    struct msghdr header = {.msg_iov = &body, .msg_iovlen = 1};
    if (packet->message.type == FAR_MESSAGE_DOORBELL)
        body.iov_len = offsetof(far_shm_message, connect_info);
    if (packet->descriptor_count) {
        size_t length = packet->descriptor_count * sizeof(int);
        header.msg_control = ancillary.bytes;
        header.msg_controllen = CMSG_SPACE(length);
        struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(length);
        memcpy(CMSG_DATA(rights), packet->descriptors, length);
    }
    return sendmsg(socket, &header, MSG_NOSIGNAL) < 0 ? explain(errno, "sendmsg") : FAR_OK;
}

/* Keeps all of a message's descriptors or none. */
static void adopt_descriptors(struct msghdr *header, far_shm_packet *packet)
{
    const struct cmsghdr *rights = CMSG_FIRSTHDR(header);
    if (!rights || rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS)
        return;
    bool whole = !(header->msg_flags & MSG_CTRUNC);
    packet->descriptor_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(packet->descriptors, CMSG_DATA(rights), packet->descriptor_count * sizeof(int));
    for (size_t i = 0; i < packet->descriptor_count; i++) {
        packet->descriptors[i] = FAR_OWN(packet->descriptors[i]);
        whole = whole && packet->descriptors[i] >= 0;
    }
    if (!whole)
        far_shm_packet_close(packet);
}

far_status far_shm_packet_receive(int socket, far_shm_packet *packet)
{
    union ancillary ancillary;
    struct iovec body = {&packet->message, sizeof packet->message};
    struct msghdr header = {.msg_iov = &body,
                            .msg_iovlen = 1,
                            .msg_control = ancillary.bytes,
                            .msg_controllen = sizeof ancillary.bytes};
    memset(&packet->message, 0, sizeof packet->message);
    packet->descriptor_count = 0;

    far_fork_block();
    ssize_t length = recvmsg(socket, &header, MSG_CMSG_CLOEXEC);
    int error = length < 0 ? errno : EPIPE;
    if (length >= 0)
        adopt_descriptors(&header, packet);
    far_fork_unblock();
    if (length > 0)
        return FAR_OK;
    far_shm_packet_close(packet);
    return explain(error, "recvmsg");
}

void far_shm_packet_close(far_shm_packet *packet)
{
    while (packet->descriptor_count)
        far_descriptor_close(packet->descriptors[--packet->descriptor_count]);
}

far_status far_attachment_map(const far_shm_packet *packet, void **address)
{
    if (packet->descriptor_count != 1)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free to receive a notification");
    return far_shared_map(packet->descriptors[0], packet->message.attachment.length, false,
                          address);
}
