/* The initiator's side of <farcopy/backend/network.h>.
 *
 * A request names its client by the ticket that the owner gave. The ticket 0 opens a client, and
 * the owner answers that only once it has ended the earlier one. So opening is the fence of last
 * resort: it needs no memory, and covers all that a backend has sent. */
#include "core/agent.h"
#include "core/fence.h"
#include "core/link.h"
#include "net/link/link.h"
#include "net/server/client.h"

#include <farcopy/backend/clock.h>

#include <stdlib.h>

struct far_control {
    const far_net_service *service;
    void *context;
    far_link *core; /* the backend's */
    far_net_link *link;
    far_fence fence; /* completed by the answer to the next open */

    /* Any thread may use these. */
    _Atomic uint64_t ticket;         /* 0 without a client */
    _Atomic uint64_t metadata_epoch; /* 0 until the owner refuses that as revoked */
    _Atomic uint64_t least_epoch;    /* a transfer with older metadata was revoked */
    atomic_bool used;                /* a transfer has asked for the control */

    /* The owner's refusal of the last open, which the loop writes under the link's lock. */
    far_error refusal;
    uint64_t refused_at;

    /* Only the agent's loop uses these. */
    bool closed;
    far_net_command probe; /* opens a client, or asks whether it is still there */
    bool probing;
    uint64_t needed_at; /* when a transfer was last seen to need the client that is being probed */
    uint8_t probe_fields[FAR_NET_CONTROL_BYTES];
    uint8_t probe_reply[FAR_NET_MAX_TEXT];
};

struct request {
    far_net_command command;
    far_control *control;
    far_control_done *done;
    void *argument;
    far_fence fence;
    uint8_t bytes[]; /* the fields, and then the reply */
};

#define EACH_CONTROL(control, link)                                                                \
    for (size_t index = 0; index < FAR_MAX_BACKENDS; index++)                                      \
        for (far_control * (control) = (link)->controls[index]; (control) && !(control)->closed;   \
             (control) = NULL)

static uint64_t ticket_of(const far_net_command *command)
{
    return far_net_word(command->fields, 1);
}

static void post(far_control *control, far_net_command *command, uint64_t ticket)
{
    far_writer writer = {.buffer = command->fields, .capacity = FAR_NET_CONTROL_BYTES};
    far_write_number(&writer, control->closed ? FAR_NET_GOODBYE : control->service->id, 8);
    far_write_number(&writer, ticket, 8);
    command->kind = FAR_NET_CONTROL;
    command->current_ticket = ticket ? &control->ticket : NULL;
    command->metadata_epoch = atomic_load(&control->metadata_epoch);
    far_net_command_post(control->link, command);
}

/* ---- The client's life --------------------------------------------------------------------- */

static void reset(far_control *control, far_status status)
{
    if (!atomic_exchange(&control->ticket, 0))
        return;
    control->service->ops.reset(control->context, status);
    far_net_link_schedule(control->link, 0); /* to end the client's requests */
}

static void complete_fence(far_control *control, far_fence *fence, const far_reader *reply)
{
    far_chunk_queue chunks = far_fence_complete(fence);
    for (far_chunk *chunk = chunks.first; control->service->ops.fenced && chunk;
         chunk = chunk->next)
        control->service->ops.fenced(control->context, chunk, reply);
    far_chunks_hand_back(&chunks);
}

static bool has_newer_metadata(const far_control *control)
{
    return far_link_metadata_epoch(control->core) > atomic_load(&control->metadata_epoch);
}

static void set_refusal(far_control *control, far_status status)
{
    far_lock(&control->link->lock);
    far_error_keep(&control->refusal, status);
    control->refused_at = far_now();
    far_unlock(&control->link->lock);
}

static void post_probe(far_control *control)
{
    if (control->refusal.status == FAR_ERR_REVOKED && has_newer_metadata(control)) {
        set_refusal(control, FAR_OK);
        atomic_store(&control->metadata_epoch, far_link_metadata_epoch(control->core));
    }
    control->probing = true;
    post(control, &control->probe, atomic_load(&control->ticket));
}

static void on_opened(far_control *control, far_status status)
{
    if (status == FAR_OK &&
        (control->probe.reply_length != 16 || !far_net_word(control->probe_reply, 0)))
        status = FAR_FAIL(FAR_ERR_PROTOCOL, "the owner has opened a client without a ticket");
    if (status != FAR_OK)
        atomic_store(&control->used, false); /* the transfers that have asked get the refusal */
    set_refusal(control, status);
    complete_fence(control, &control->fence, NULL);
    if (status == FAR_ERR_REVOKED && has_newer_metadata(control)) {
        post_probe(control);
        return;
    }
    if (status != FAR_OK) {
        control->service->ops.reset(control->context, far_error_raise(&control->refusal));
    } else {
        atomic_store(&control->least_epoch, far_net_word(control->probe_reply, 1));
        atomic_store(&control->ticket, far_net_word(control->probe_reply, 0));
        if (control->service->ops.opened)
            control->service->ops.opened(control->context);
    }
    far_link_changed(control->core);
}

/* Returns whether the client that a command was for is gone, and resets the control if that is
 * news. */
static bool has_lost_client(far_control *control, const far_net_command *command, far_status status)
{
    if (ticket_of(command) != atomic_load(&control->ticket))
        return true;
    bool lost = status == FAR_ERR_CLOSED || status == FAR_ERR_REVOKED;
    if (lost)
        reset(control, FAR_ERR_CLOSED);
    return lost;
}

static void on_probe_answer(far_net_command *command, far_status status)
{
    far_control *control = FAR_CONTAINER(command, far_control, probe);
    control->probing = false;
    if (control->closed || !atomic_load(&command->answered))
        return;
    if (ticket_of(command))
        (void)has_lost_client(control, command, status);
    else
        on_opened(control, status);
}

/* Returns whether the control needs the link to connect. */
static bool update(far_control *control)
{
    const far_net_link *link = control->link;
    far_fences_abandon(control->core);
    bool unfenced = far_fence_is_pending(&control->fence);
    if (link->failed) {
        if (unfenced && far_dial_shows_gone(link->error.status)) {
            far_link_require_connection(control->core); /* the peer may only be cut off */
            far_fences_fail(control->core, far_error_raise(&link->error));
            complete_fence(control, &control->fence, NULL);
        }
        return false;
    }
    if (unfenced)
        reset(control, FAR_ERR_CLOSED);
    if (atomic_load(&control->ticket) && link->rails_up > 0)
        return false;

    /* Without a connection the owner ends the client soon, and one that is idle is left to that. */
    bool busy = far_link_is_busy(control->core);
    if (control->probing && !atomic_load(&control->ticket))
        return busy || unfenced;
    bool used = atomic_exchange(&control->used, false);
    bool needed = used || unfenced || (busy && control->refusal.status == FAR_OK);
    if (needed)
        control->needed_at = far_now();
    if (control->probing && far_now() < control->needed_at + FAR_NET_CLIENT_LINGER)
        return true;
    if (!needed) {
        reset(control, FAR_ERR_CLOSED);
        return false;
    }
    if (!control->probing)
        post_probe(control);
    return true;
}

bool far_net_controls_update(far_net_link *link)
{
    bool wanted = false;
    EACH_CONTROL (control, link)
        wanted |= update(control);
    return wanted;
}

void far_net_controls_fail(far_net_link *link)
{
    EACH_CONTROL (control, link) {
        atomic_store(&control->ticket, 0);
        control->service->ops.reset(control->context, far_error_raise(&link->error));
    }
}

bool far_net_controls_in_doubt(const far_net_link *link)
{
    bool in_doubt = false;
    EACH_CONTROL (control, link) {
        in_doubt |= far_fences_pending(control->core) ||
                    (atomic_load(&control->ticket) && far_link_is_busy(control->core));
    }
    return in_doubt;
}

/* ---- Opening and closing ------------------------------------------------------------------- */

static void wake_if_without_client(void *argument)
{
    far_control *control = argument;
    if (!atomic_load(&control->ticket))
        far_net_link_schedule(control->link, 0);
}

far_status far_control_open(far_net_service *service, far_link *link, void *context,
                            far_control **control)
{
    FAR_TRY(far_link_open_locked(link->peer, service->network->index));
    far_control *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a link");
    made->service = service;
    made->context = context;
    made->core = link;
    made->link = link->peer->network_link;
    made->probe = (far_net_command){.done = on_probe_answer,
                                    .fields = made->probe_fields,
                                    .length = sizeof made->probe_fields,
                                    .reply = made->probe_reply,
                                    .reply_capacity = 16};
    far_fence_init(&made->fence, link);
    far_refs_hold(&made->link->users);
    link->on_no_rail = wake_if_without_client;
    link->no_rail_argument = made;
    *control = made;
    return FAR_OK;
}

static void close_on_loop(void *argument)
{
    far_control *control = argument;
    control->closed = true;
    (void)far_fence_complete(&control->fence); /* it has no chunks */
    /* If this does not get out, the owner ends the client a little after the connections. */
    if (atomic_load(&control->ticket) && !control->probing) {
        post(control, &control->probe, atomic_load(&control->ticket));
        far_net_commands_update(control->link, far_now());
    }
}

/* A control that has been used is freed with the link, which may still have its commands. */
void far_control_close(far_control *control)
{
    far_net_link *link = control->link;
    if (link->controls[control->core->backend_index])
        far_loop_call(link->network->loop, close_on_loop, control);
    else
        free(control);
    far_net_link_close(link);
}

/* ---- Transfers ----------------------------------------------------------------------------- */

static far_status check_refusal(far_control *control, const far_query *query, far_answer *answer)
{
    far_lock(&control->link->lock);
    bool revoked = control->refusal.status == FAR_ERR_REVOKED;
    answer->final = revoked && !has_newer_metadata(control);
    bool stands = revoked ? answer->final : query->posted_at <= control->refused_at;
    far_status status = stands ? far_error_raise(&control->refusal) : FAR_OK;
    far_unlock(&control->link->lock);
    return status;
}

far_status far_control_check(far_control *control, const far_query *query, far_answer *answer)
{
    far_net_link *link = control->link;
    if (atomic_load(&control->ticket)) {
        if (!atomic_load_explicit(&control->used, memory_order_relaxed))
            atomic_store(&control->used, true);
        far_net_link_wake_if_down(link);
        return FAR_OK;
    }
    far_status status = check_refusal(control, query, answer);
    if (status == FAR_OK)
        status = far_net_link_await(link, query, answer);
    if (status == FAR_PENDING) {
        link->controls[control->core->backend_index] = control;
        atomic_store(&control->used, true);
        far_net_link_schedule(link, 0);
    } else if (status != FAR_ERR_NO_PATH) {
        answer->fallback = true;
        answer->reason = "a faster path has no control channel to the peer";
    }
    return status;
}

far_status far_control_admit(const far_control *control, const far_chunk *chunk)
{
    if (far_chunk_metadata_epoch(chunk) >= atomic_load(&control->least_epoch))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_REVOKED, "'%s' revoked this agent after the transfer was posted",
                    far_link_identity(control->core)->name);
}

/* ---- Requests ------------------------------------------------------------------------------ */

static void finish_request(struct request *request, far_status status)
{
    far_control *control = request->control;
    const far_net_command *command = &request->command;
    far_reader reply = {.at = command->reply, .left = command->reply_length};
    if (status == FAR_OK)
        complete_fence(control, &request->fence, &reply);
    else
        far_fence_merge(&control->fence, &request->fence);
    if (has_lost_client(control, command, status))
        status = far_fail(FAR_ERR_CLOSED, "'%s' has ended what was set up with it",
                          far_link_identity(control->core)->name);
    if (request->done)
        request->done(request->argument, status, status == FAR_OK ? &reply : NULL);
}

static void on_answer(far_net_command *command, far_status status)
{
    struct request *request = FAR_CONTAINER(command, struct request, command);
    if (request->control->closed)
        (void)far_fence_complete(&request->fence); /* it has no chunks */
    else
        finish_request(request, status);
    free(request);
}

static struct request *make_request(far_control *control, const void *bytes, size_t length,
                                    size_t reply_capacity)
{
    size_t fields = FAR_NET_CONTROL_BYTES + length;
    struct request *request =
        malloc(sizeof *request + fields + far_max(reply_capacity, FAR_NET_MAX_TEXT));
    if (!request)
        return NULL;
    *request = (struct request){.command = {.done = on_answer,
                                            .fields = request->bytes,
                                            .length = fields,
                                            .reply = request->bytes + fields,
                                            .reply_capacity = reply_capacity},
                                .control = control};
    far_write_bytes(&(far_writer){request->bytes, fields, FAR_NET_CONTROL_BYTES, false}, bytes,
                    length);
    far_fence_init(&request->fence, control->core);
    return request;
}

far_status far_control_send(far_control *control, const void *request, size_t length,
                            size_t reply_capacity, far_control_done *done, void *argument)
{
    if (length > FAR_MAX_CONTROL || reply_capacity > FAR_MAX_CONTROL)
        return FAR_FAIL(FAR_ERR_LIMIT, "a control's request and its reply have at most %d bytes",
                        FAR_MAX_CONTROL);
    uint64_t ticket = atomic_load(&control->ticket);
    if (!ticket)
        return FAR_FAIL(FAR_ERR_CLOSED, "the control has no client");
    struct request *made = make_request(control, request, length, reply_capacity);
    if (!made)
        return FAR_FAIL_MEMORY("a request");
    made->done = done;
    made->argument = argument;
    post(control, &made->command, ticket);
    return FAR_OK;
}

void far_control_fence(far_control *control, far_chunk_queue *chunks, const void *request,
                       size_t length, size_t reply_capacity)
{
    uint64_t ticket = atomic_load(&control->ticket);
    struct request *made =
        ticket && length > 0 && length <= FAR_MAX_CONTROL && reply_capacity <= FAR_MAX_CONTROL
            ? make_request(control, request, length, reply_capacity)
            : NULL;
    bool any = chunks->first;
    far_fence_add(made ? &made->fence : &control->fence, chunks);
    if (made)
        post(control, &made->command, ticket);
    else if (any)
        far_net_link_schedule(control->link, 0);
}
