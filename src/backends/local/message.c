#include "backends/local/message.h"

#include "memory/shared.h"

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

far_status far_parcel_send(int socket, const far_parcel *parcel)
{
    union ancillary ancillary = {0};
    struct iovec body = {(void *)&parcel->message, sizeof parcel->message};
    struct msghdr header = {.msg_iov = &body, .msg_iovlen = 1};
    if (parcel->message.type == FAR_MESSAGE_BELL)
        body.iov_len = offsetof(far_message, greeting);
    if (parcel->descriptor_count) {
        size_t length = parcel->descriptor_count * sizeof(int);
        header.msg_control = ancillary.bytes;
        header.msg_controllen = CMSG_SPACE(length);
        struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
        rights->cmsg_level = SOL_SOCKET;
        rights->cmsg_type = SCM_RIGHTS;
        rights->cmsg_len = CMSG_LEN(length);
        memcpy(CMSG_DATA(rights), parcel->descriptors, length);
    }
    return sendmsg(socket, &header, MSG_NOSIGNAL) < 0 ? explain(errno, "sendmsg") : FAR_OK;
}

/* Keeps all of a message's descriptors or none. */
static void adopt_descriptors(struct msghdr *header, far_parcel *parcel)
{
    const struct cmsghdr *rights = CMSG_FIRSTHDR(header);
    if (!rights || rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS)
        return;
    bool whole = !(header->msg_flags & MSG_CTRUNC);
    parcel->descriptor_count = (rights->cmsg_len - CMSG_LEN(0)) / sizeof(int);
    memcpy(parcel->descriptors, CMSG_DATA(rights), parcel->descriptor_count * sizeof(int));
    for (size_t i = 0; i < parcel->descriptor_count; i++) {
        parcel->descriptors[i] = FAR_OWN(parcel->descriptors[i]);
        whole = whole && parcel->descriptors[i] >= 0;
    }
    if (!whole)
        far_parcel_close(parcel);
}

far_status far_parcel_receive(int socket, far_parcel *parcel)
{
    union ancillary ancillary;
    struct iovec body = {&parcel->message, sizeof parcel->message};
    struct msghdr header = {.msg_iov = &body,
                            .msg_iovlen = 1,
                            .msg_control = ancillary.bytes,
                            .msg_controllen = sizeof ancillary.bytes};
    memset(&parcel->message, 0, sizeof parcel->message);
    parcel->descriptor_count = 0;

    far_fork_block();
    ssize_t length = recvmsg(socket, &header, MSG_CMSG_CLOEXEC);
    int error = length < 0 ? errno : EPIPE;
    if (length >= 0)
        adopt_descriptors(&header, parcel);
    far_fork_unblock();
    if (length > 0)
        return FAR_OK;
    far_parcel_close(parcel);
    return explain(error, "recvmsg");
}

void far_parcel_close(far_parcel *parcel)
{
    while (parcel->descriptor_count)
        far_descriptor_close(parcel->descriptors[--parcel->descriptor_count]);
}

far_status far_attachment_map(const far_parcel *parcel, void **address)
{
    if (parcel->descriptor_count != 1)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free to receive a notification");
    return far_shared_map(parcel->descriptors[0], parcel->message.attachment.length, false,
                          address);
}

/* ---- The handshake ---- */

static uint8_t *nonce_of(far_transcript *transcript, uint32_t type)
{
    return type == FAR_MESSAGE_HELLO ? transcript->initiator_nonce : transcript->owner_nonce;
}

far_status far_greeting_make(far_transcript *transcript, far_message_type type,
                             far_message *message)
{
    message->type = type;
    message->greeting.oldest_version = FAR_LOCAL_VERSION;
    message->greeting.newest_version = FAR_LOCAL_VERSION;
    FAR_TRY(far_random(message->greeting.nonce, FAR_NONCE_BYTES));
    memcpy(nonce_of(transcript, type), message->greeting.nonce, FAR_NONCE_BYTES);
    return FAR_OK;
}

far_status far_greeting_take(far_transcript *transcript, const far_message *message)
{
    const far_greeting *greeting = &message->greeting;
    memcpy(nonce_of(transcript, message->type), greeting->nonce, FAR_NONCE_BYTES);
    if (greeting->oldest_version > FAR_LOCAL_VERSION ||
        greeting->newest_version < FAR_LOCAL_VERSION)
        return FAR_FAIL(FAR_ERR_VERSION,
                        "the peer speaks versions %" PRIu32 " to %" PRIu32
                        " of the same-host protocol, and this agent version %d",
                        greeting->oldest_version, greeting->newest_version, FAR_LOCAL_VERSION);
    return FAR_OK;
}

static void label(far_transcript *transcript, far_message_type type)
{
    static const char purpose[sizeof transcript->purpose] = "farcopy local";
    memcpy(transcript->purpose, purpose, sizeof purpose);
    transcript->type = (uint8_t)type;
}

far_status far_transcript_prove(far_transcript *transcript, far_message_type type,
                                const uint8_t *secret, uint8_t *proof)
{
    label(transcript, type);
    return far_proof_make(secret, transcript, sizeof *transcript, proof);
}

far_status far_transcript_check(far_transcript *transcript, far_message_type type,
                                const uint8_t *secret, const uint8_t *proof)
{
    label(transcript, type);
    return far_proof_check(secret, transcript, sizeof *transcript, proof);
}
