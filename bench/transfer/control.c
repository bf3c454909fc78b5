/* The control messages between leader and follower. Commands and replies are little-endian words,
 * of which the first identifies this format. */
#include "transfer/side.h"

#include "harness/net.h"

#include <endian.h>
#include <stdlib.h>
#include <string.h>

#define FORMAT UINT64_C(0x3168636e65627266) /* "frbench1" */
#define MAX_WORDS (1 + sizeof(struct command) / sizeof(uint64_t))
#define MAX_BLOB FAR_MIB

struct reply_header {
    uint64_t status;
    uint64_t values[2];
    uint64_t length; /* of the blob that follows, or of the error's message */
};

static far_status send_words(int socket, const void *message, size_t size)
{
    uint64_t words[MAX_WORDS] = {FORMAT};
    memcpy(words + 1, message, size);
    for (size_t i = 0; i < MAX_WORDS; i++)
        words[i] = htole64(words[i]);
    return net_write(socket, words, sizeof *words + size);
}

static far_status receive_words(int socket, void *message, size_t size)
{
    uint64_t words[MAX_WORDS] = {0};
    FAR_TRY(net_read(socket, words, sizeof *words));
    if (le64toh(words[0]) != FORMAT)
        return FAR_FAIL(FAR_ERR_PROTOCOL,
                        "the other side is not `farcopy bench transfer` of this version");
    FAR_TRY(net_read(socket, words, size));
    for (size_t i = 0; i < MAX_WORDS; i++)
        words[i] = le64toh(words[i]);
    memcpy(message, words, size);
    return FAR_OK;
}

far_status control_send_command(const struct side *leader, const struct command *command)
{
    return send_words(leader->link.control, command, sizeof *command);
}

far_status control_receive_command(const struct side *follower, struct command *command)
{
    return receive_words(follower->link.control, command, sizeof *command);
}

far_status control_send_reply(const struct side *follower, far_status status,
                              const struct reply *reply)
{
    const void *bytes = status == FAR_OK ? reply->blob : far_last_error();
    struct reply_header header = {status,
                                  {reply->values[0], reply->values[1]},
                                  status == FAR_OK ? reply->blob_length : strlen(bytes)};
    FAR_TRY(send_words(follower->link.control, &header, sizeof header));
    return net_write(follower->link.control, bytes, header.length);
}

far_status control_receive_reply(const struct side *leader, struct reply *reply)
{
    struct reply_header header;
    FAR_TRY(receive_words(leader->link.control, &header, sizeof header));
    if (header.length > MAX_BLOB || header.status > FAR_ERR_FORKED)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the other side's answer makes no sense");
    char *blob = header.length ? calloc(1, header.length + 1) : NULL;
    if (header.length && !blob)
        return FAR_FAIL_MEMORY("the other side's answer");

    far_status status = net_read(leader->link.control, blob, header.length);
    if (status == FAR_OK && header.status != FAR_OK)
        status = FAR_FAIL((far_status)header.status, "on the other side: %s", blob ? blob : "");
    if (status == FAR_OK && reply)
        *reply = (struct reply){{header.values[0], header.values[1]}, blob, header.length};
    else
        free(blob);
    return status;
}
