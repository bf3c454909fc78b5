/* A command is a request without a chunk: a fence, or a control's request. The link keeps its
 * commands in order, and sends them on one express connection at a time until they are answered.
 * Everything but far_net_command_post runs on the agent's loop. */
#ifndef FAR_NET_LINK_COMMAND_H
#define FAR_NET_LINK_COMMAND_H

#include "net/wire.h"

#include <farcopy/backend/dlist.h>

struct far_net_link;
struct far_net_stream;

typedef struct far_net_command {
    /* The command has left the link when this is called, and may be posted again. An error comes
     * with this thread's message, and is the link's own unless the command was `answered`. The
     * error of a link that closes is FAR_ERR_CLOSED. */
    void (*done)(struct far_net_command *command, far_status status);
    far_net_kind kind;
    uint64_t metadata_epoch;
    const _Atomic uint64_t *current_ticket; /* of its control, if it is for a client */
    uint8_t *fields;
    size_t length;
    uint8_t *reply; /* has room for an error's text too */
    size_t reply_capacity;

    /* The stream writes these, and `answered` last. */
    far_status status;
    size_t reply_length;
    atomic_bool answered;

    far_dlist node;
    struct far_net_command *next;  /* in the link's inbox, or among a stream's unsent commands */
    struct far_net_stream *stream; /* that has the command, or null */
    uint64_t pending_since;        /* when the owner first answered FAR_PENDING, or 0 */
    uint64_t due;
} far_net_command;

void far_net_command_post(struct far_net_link *link, far_net_command *command);

/* Completes the commands that are answered, and sends those that are due. While the link error
 * stands, controls' requests fail with it, and fences wait. */
void far_net_commands_update(struct far_net_link *link, uint64_t now);

/* Takes back the commands of a stream that has been reset. Returns whether the owner may still
 * serve a control's request from its connection. */
bool far_net_commands_take_back(struct far_net_link *link, const struct far_net_stream *stream);

/* Ends every command of a closed link, whose streams are gone. */
void far_net_commands_close(struct far_net_link *link);

#endif
