#include "net/link/link.h"

/* A command that the owner has put off is repeated after a quarter of its wait so far. */
#define SHORTEST_PAUSE (20 * FAR_MICROSECOND)
#define LONGEST_PAUSE (20 * FAR_MILLISECOND)

static far_net_command *command_at(far_dlist *node)
{
    return FAR_CONTAINER(node, far_net_command, node);
}

void far_net_command_post(far_net_link *link, far_net_command *command)
{
    atomic_store(&command->answered, false);
    command->pending_since = command->due = 0;
    if (far_inbox_put(&link->command_inbox, command))
        far_net_link_schedule(link, 0);
}

static void empty_inbox(far_net_link *link)
{
    for (far_net_command *each = far_inbox_take(&link->command_inbox); each; each = each->next)
        far_dlist_append(&link->commands, &each->node);
}

static void finish(far_net_command *command, far_status status)
{
    far_dlist_remove(&command->node);
    command->done(command, status);
}

static void take_answer(far_net_command *command, uint64_t now)
{
    command->stream = NULL;
    if (command->status == FAR_PENDING) {
        atomic_store(&command->answered, false);
        command->pending_since = command->pending_since ? command->pending_since : now;
        command->due =
            now + far_min(SHORTEST_PAUSE + (now - command->pending_since) / 4, LONGEST_PAUSE);
        return;
    }
    if (command->status != FAR_OK)
        (void)far_fail(command->status, "%.*s", (int)command->reply_length, command->reply);
    finish(command, command->status);
}

/* Commands keep to the stream that has any, and so to their order. */
static far_net_stream *choose_stream(far_net_link *link)
{
    FAR_DLIST_EACH (node, &link->commands)
        if (command_at(node)->stream)
            return command_at(node)->stream;
    const far_net_rail *heard_last = NULL;
    FAR_NET_EACH (rail, link->rails, link->rail_count)
        if (rail->candidate && (!heard_last || rail->heard_at > heard_last->heard_at))
            heard_last = rail;
    return heard_last ? &heard_last->connections->stream : NULL;
}

void far_net_commands_update(far_net_link *link, uint64_t now)
{
    FAR_DLIST_EACH (node, &link->commands)
        if (atomic_load(&command_at(node)->answered))
            take_answer(command_at(node), now);
    empty_inbox(link);

    far_net_stream *stream = far_dlist_empty(&link->commands) ? NULL : choose_stream(link);
    FAR_DLIST_EACH (node, &link->commands) {
        far_net_command *command = command_at(node);
        bool control = command->kind == FAR_NET_CONTROL;
        if (control && link->failed) {
            finish(command, far_error_raise(&link->error));
            continue;
        }
        if (!command->stream && command->current_ticket &&
            far_net_word(command->fields, 1) != atomic_load(command->current_ticket)) {
            finish(command, FAR_ERR_CLOSED);
            continue;
        }
        /* An unfenced connection may still deliver earlier requests. */
        if (!stream || command->stream || (control && link->unfenced_controls))
            continue;
        if (command->due > now) {
            far_net_link_schedule(link, command->due - now);
            continue;
        }
        command->stream = stream;
        far_net_stream_send_command(stream, command);
        far_net_link_schedule(link, FAR_NET_TICK); /* the link then watches for silence */
    }
}

bool far_net_commands_take_back(far_net_link *link, const far_net_stream *stream)
{
    bool any_control = false;
    FAR_DLIST_EACH (node, &link->commands) {
        far_net_command *command = command_at(node);
        if (command->stream != stream)
            continue;
        command->stream = NULL;
        any_control |= command->kind == FAR_NET_CONTROL && !atomic_load(&command->answered);
    }
    return any_control;
}

void far_net_commands_close(far_net_link *link)
{
    empty_inbox(link);
    FAR_DLIST_EACH (node, &link->commands)
        finish(command_at(node), FAR_ERR_CLOSED);
}
