#include "backends/local/guest.h"

#include "backends/local/share.h"
#include "base/clock.h"
#include "memory/shared.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* A connection that has not proved the secret yet. */
struct caller {
    far_caller caller;
    far_transcript transcript;
    bool challenged;
};

void far_guest_drop(far_guest *guest)
{
    if (!far_refs_drop(&guest->refs))
        return;
    far_end_unmap(&guest->end);
    free(guest);
}

static bool is_inside(const far_end *end)
{
    if (!end->lane || (end->life && !far_life_goes_on(end->life)))
        return false;
    for (size_t i = 0; i < FAR_COUNT(end->lane->accesses); i++)
        if (atomic_load(&end->lane->accesses[i].count))
            return true;
    return false;
}

/* This also drops the closed connections whose accesses have ended meanwhile. */
bool far_guests_linger(far_local *local, const char *name)
{
    bool found = false;
    FAR_CHAIN_EACH (node, &local->lingering) {
        far_guest *guest = FAR_CONTAINER(node, far_guest, node);
        if (name && is_inside(&guest->end)) {
            found |= strcmp(guest->name, name) == 0;
        } else {
            far_chain_remove(node);
            far_guest_drop(guest);
        }
    }
    return found;
}

/* An initiator that has gone may have left spool files in the socket. If it left messages from this
 * side unread, the socket first reports one error, and only then delivers the remaining packets. */
static void empty_spool(far_guest *guest)
{
    far_end *end = &guest->end;
    far_status status = FAR_OK;
    for (int errors = 0; status == FAR_OK && errors < 2 && far_end_has_hung_up(end);) {
        far_parcel parcel;
        errors += far_parcel_receive(end->watch.descriptor, &parcel) != FAR_OK;
        if (parcel.message.type == FAR_MESSAGE_SPOOL)
            status = far_spool_switch(end, guest->session, &parcel);
        far_parcel_close(&parcel);
    }
    (void)far_spool_read(end, guest->session); /* the connection ends in any case */
}

/* The caller holds `use` to write, and this function releases it. Once the initiator sees the
 * socket close, none of its requests is in flight here. */
static void remove_and_unlock(far_guest *guest)
{
    far_end *end = &guest->end;
    far_loop_recall(end->local->loop, &guest->retry);
    far_end_stop(end);
    far_write_unlock(&end->use);
    if (guest->session)
        far_session_close(guest->session);
    far_chain_remove(&guest->node);
    far_chain_append(&end->local->lingering, &guest->node);
    (void)far_guests_linger(end->local, "");
}

/* Returns whether the connection is gone. */
static bool try_to_remove(far_guest *guest)
{
    bool idle = far_end_try_lock_idle(&guest->end);
    if (idle)
        remove_and_unlock(guest);
    else
        far_loop_defer(guest->end.local->loop, &guest->retry, FAR_END_RETRY_PAUSE);
    return idle;
}

static void retry_removal(far_task *task)
{
    (void)try_to_remove(FAR_CONTAINER(task, far_guest, retry));
}

static void shut_out(far_guest *guest, far_status why)
{
    far_end *end = &guest->end;
    if (end->up && !guest->leaving)
        empty_spool(guest);
    if (end->lane && (!guest->leaving || why == FAR_ERR_REVOKED))
        atomic_store(&end->lane->closed, why);
    atomic_thread_fence(memory_order_seq_cst); /* as in far_control_close_key */
    guest->leaving = true;
    guest->retry.run = retry_removal;
}

/* Returns whether the connection is gone. If not, it is removed once its work has drained. */
static bool dismiss(far_guest *guest, far_status why)
{
    shut_out(guest, why);
    return try_to_remove(guest);
}

/* ---- Messages from the initiator ---- */

static far_status take_offer(far_end *end, const far_parcel *offer)
{
    far_status status = far_share_borrow(end, offer);
    if (status != FAR_OK)
        far_log(FAR_LOG_INFO, "%s", far_last_error());
    far_parcel answer = {.message = {FAR_MESSAGE_TAKEN, status, .loan = offer->message.loan}};
    far_lock(&end->lock);
    status = far_end_send(end, &answer);
    far_unlock(&end->lock);
    return status;
}

static far_status handle(far_end *end, const far_parcel *parcel)
{
    far_guest *guest = FAR_CONTAINER(end, far_guest, end);
    const far_message *message = &parcel->message;
    switch (message->type) {
    case FAR_MESSAGE_SPOOL:
        return far_spool_switch(end, guest->session, parcel);
    case FAR_MESSAGE_REQUEST:
        return far_guest_serve_attached(guest, parcel);
    case FAR_MESSAGE_WANT:
        return far_share_grant(end, &message->loan);
    case FAR_MESSAGE_OFFER:
        return take_offer(end, parcel);
    case FAR_MESSAGE_FORGET:
        far_share_forget(end, message->loan.allocation);
        return FAR_OK;
    default:
        return far_cuda_handle(end, parcel);
    }
}

static void on_socket(far_watch *watch, uint32_t events)
{
    far_guest *guest = FAR_CONTAINER(watch, far_guest, end.watch);
    /* A late message to the initiator has caused the socket to be watched again. */
    if (guest->leaving)
        return;
    far_status status = far_end_exchange(&guest->end, events, handle);
    if (status == FAR_OK)
        status = far_spool_read(&guest->end, guest->session);
    if (status == FAR_OK) {
        far_guest_wake(guest);
        return;
    }
    far_log(status == FAR_ERR_PEER_LOST ? FAR_LOG_DEBUG : FAR_LOG_WARN, "'%s' is disconnected: %s",
            guest->name, far_last_error());
    dismiss(guest, far_session_revoked(guest->session) ? FAR_ERR_REVOKED : FAR_ERR_PEER_LOST);
}

/* ---- The handshake ---- */

static far_status challenge(struct caller *caller, const far_message *hello)
{
    const far_local *local = caller->caller.context;
    far_parcel answer = {0};
    /* An initiator of another version gets the challenge too, so that it can report the
     * mismatch. */
    far_status understood = far_greeting_take(&caller->transcript, hello);
    FAR_TRY(far_greeting_make(&caller->transcript, FAR_MESSAGE_CHALLENGE, &answer.message));
    FAR_TRY(far_transcript_prove(&caller->transcript, FAR_MESSAGE_CHALLENGE,
                                 far_agent_identity(local->agent)->secret,
                                 answer.message.greeting.proof));
    FAR_TRY(far_parcel_send(caller->caller.channel.descriptor, &answer));
    FAR_TRY(understood);
    caller->challenged = true;
    return FAR_PENDING;
}

static far_status settle_in(far_guest *guest, const far_parcel *proof, uint64_t session_id)
{
    const far_introduction *introduction = &proof->message.introduction;
    far_end *end = &guest->end;
    if (proof->descriptor_count != 2)
        return FAR_FAIL(FAR_ERR_LIMIT, "no descriptor is free for another connection");
    if (!introduction->lane_units || introduction->lane_units > FAR_LANE_MOST_UNITS)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the lane has an impossible size");
    FAR_TRY(far_session_open(end->local->agent, guest->name, guest->incarnation, session_id,
                             introduction->epoch, &guest->session));
    FAR_TRY(far_end_meet(end, proof->descriptors[0], guest->incarnation));

    void *lane = NULL;
    end->lane_units = (uint32_t)introduction->lane_units;
    FAR_TRY(far_shared_map(proof->descriptors[1], far_lane_bytes(end->lane_units), true, &lane));
    end->lane = lane;
    atomic_store(&end->lane->cma_denial, atomic_load(&end->cma_denial));
    return FAR_OK;
}

/* Closes the earlier connections of the same initiator, because a write that it gave up on may
 * still be running on one. Returns whether all of them are gone. */
static bool dismiss_earlier(far_guest *guest)
{
    bool gone = true;
    FAR_CHAIN_EACH (node, &guest->end.local->guests) {
        far_guest *earlier = FAR_CONTAINER(node, far_guest, node);
        if (earlier == guest)
            break;
        if (earlier->incarnation == guest->incarnation)
            gone &= dismiss(earlier, FAR_ERR_PEER_LOST);
    }
    return gone;
}

static far_status send_verdict(far_guest *guest, far_status verdict)
{
    far_parcel parcel = {.message = {.type = FAR_MESSAGE_WELCOME, .status = verdict}};
    if (verdict == FAR_OK)
        parcel.descriptors[parcel.descriptor_count++] = guest->end.local->control.descriptor;
    else
        (void)snprintf(parcel.message.verdict.text, sizeof parcel.message.verdict.text, "%s",
                       far_last_error());
    far_status sent = far_parcel_send(guest->end.watch.descriptor, &parcel);
    return verdict != FAR_OK ? verdict : sent;
}

static void welcome(far_guest *guest, far_status verdict)
{
    far_end *end = &guest->end;
    if (verdict == FAR_OK)
        verdict = far_loop_watch(end->local->loop, &end->watch, EPOLLIN);
    if (send_verdict(guest, verdict) != FAR_OK) {
        far_log(FAR_LOG_INFO, "'%s' was refused: %s", guest->name, far_last_error());
        dismiss(guest, FAR_ERR_PEER_LOST);
        return;
    }
    far_write_lock(&end->use);
    far_end_start(end);
    far_write_unlock(&end->use);
}

static void welcome_when_alone(far_task *task)
{
    far_guest *guest = FAR_CONTAINER(task, far_guest, retry);
    if (dismiss_earlier(guest))
        welcome(guest, FAR_OK);
    else
        far_loop_defer(guest->end.local->loop, task, FAR_END_RETRY_PAUSE);
}

static far_status admit(struct caller *caller, const far_parcel *proof)
{
    far_local *local = caller->caller.context;
    const far_introduction *introduction = &proof->message.introduction;
    FAR_TRY(far_transcript_check(&caller->transcript, FAR_MESSAGE_PROOF,
                                 far_agent_identity(local->agent)->secret, introduction->proof));
    size_t name_length = strnlen(introduction->name, FAR_MAX_NAME);
    far_guest *guest = calloc(1, sizeof *guest + name_length + 1);
    if (!guest)
        return FAR_FAIL_MEMORY("a connection");
    memcpy(guest->name, introduction->name, name_length);
    far_end_init(&guest->end, local, guest->name, on_socket);
    guest->end.watch.descriptor = far_caller_take(&caller->caller).descriptor;
    guest->refs = 1;
    guest->incarnation = introduction->incarnation;
    guest->task.run = far_guest_serve;
    guest->retry.run = welcome_when_alone;
    far_chain_append(&local->guests, &guest->node);

    uint64_t session_id;
    memcpy(&session_id, caller->transcript.owner_nonce, sizeof session_id);
    far_status status = settle_in(guest, proof, session_id);
    if (status == FAR_OK)
        welcome_when_alone(&guest->retry);
    else
        welcome(guest, status);
    return FAR_OK;
}

static far_status advance(far_caller *head)
{
    struct caller *caller = FAR_CONTAINER(head, struct caller, caller);
    far_parcel parcel;
    FAR_TRY(far_parcel_receive(head->channel.descriptor, &parcel));
    far_status status;
    if (parcel.message.type != (caller->challenged ? FAR_MESSAGE_PROOF : FAR_MESSAGE_HELLO))
        status = FAR_FAIL(FAR_ERR_PROTOCOL, "it does not speak the same-host protocol");
    else if (caller->challenged)
        status = admit(caller, &parcel);
    else
        status = challenge(caller, &parcel.message);
    far_parcel_close(&parcel);
    return status;
}

/* ---- All server connections ---- */

far_status far_guests_open(far_local *local)
{
    static const far_caller_kind kind = {.size = sizeof(struct caller), .advance = advance};
    return far_acceptor_create(local->loop, &local->rendezvous.ports, &kind, local,
                               &local->acceptor);
}

void far_guests_close(far_local *local)
{
    if (local->acceptor)
        far_acceptor_destroy(local->acceptor);
    FAR_CHAIN_EACH (node, &local->guests) {
        far_guest *guest = FAR_CONTAINER(node, far_guest, node);
        shut_out(guest, FAR_ERR_PEER_LOST);
        far_end_lock_idle(&guest->end);
        remove_and_unlock(guest);
    }
    (void)far_guests_linger(local, NULL);
}

bool far_guests_dismiss_revoked(far_local *local)
{
    bool gone = true;
    FAR_CHAIN_EACH (node, &local->guests) {
        far_guest *guest = FAR_CONTAINER(node, far_guest, node);
        if (guest->session && far_session_revoked(guest->session))
            gone &= dismiss(guest, FAR_ERR_REVOKED);
    }
    return gone;
}
