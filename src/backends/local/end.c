#include "backends/local/end.h"

#include "backends/local/cuda_pull.h"
#include "backends/local/share.h"
#include "base/clock.h"
#include "memory/shared.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum {
    MESSAGES_A_TURN = 64,
    /* A longer backlog means that the peer keeps asking and has stopped reading. */
    MOST_LETTERS = 1 << 16,
};

#define DYING_PATIENCE (500 * FAR_MILLISECOND)

/* A packet in the send backlog. It owns duplicates of the sender's descriptors. */
struct letter {
    far_chain node;
    far_parcel parcel;
};

void far_end_init(far_end *end, far_local *local, const char *name,
                  void (*ready)(far_watch *watch, uint32_t events))
{
    end->local = local;
    end->name = name;
    end->watch = (far_watch){ready, -1};
    far_mutex_init(&end->lock);
    far_race_init(&end->filling, 8 * FAR_MIB);
    far_chain_init(&end->outbox);
    far_chain_init(&end->node);
    far_cuda_end_init(&end->cuda);
}

/* ---- The peer's process ---- */

static far_denial probe_cma(far_end *end, uint64_t incarnation)
{
    struct ucred credentials;
    socklen_t size = sizeof credentials;
    if (!(end->local->allowed & FAR_PATH_BIT(FAR_PATH_CMA)))
        return FAR_DENIAL_OPTION;
    if (getsockopt(end->watch.descriptor, SOL_SOCKET, SO_PEERCRED, &credentials, &size) != 0 ||
        credentials.pid <= 0)
        return FAR_DENIAL_NAMESPACE;
    end->pid = credentials.pid;

    uint64_t seen = 0;
    struct iovec ours = {&seen, sizeof seen};
    struct iovec theirs = {far_pointer(end->control->address + offsetof(far_control, incarnation)),
                           sizeof seen};
    bool read = process_vm_readv(end->pid, &ours, 1, &theirs, 1, 0) == sizeof seen;
    if (!read && errno == ESRCH)
        far_end_note_vanished(end);
    return read && seen == incarnation ? FAR_DENIAL_NONE : FAR_DENIAL_SYSTEM;
}

far_status far_end_meet(far_end *end, int control_descriptor, uint64_t incarnation)
{
    void *page = NULL;
    FAR_TRY(far_shared_map(control_descriptor, sizeof(far_control), false, &page));
    end->control = page;
    if (end->control->incarnation != incarnation)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' sent another agent's control page", end->name);
    end->life = far_control_life(end->control);
    atomic_store(&end->vanished_at, 0);
    atomic_store(&end->cma_denial, probe_cma(end, incarnation));
    far_cuda_end_meet(end);
    return FAR_OK;
}

bool far_end_has_hung_up(const far_end *end)
{
    struct pollfd socket = {.fd = end->watch.descriptor, .events = POLLRDHUP};
    return poll(&socket, 1, 0) > 0;
}

void far_end_note_vanished(far_end *end)
{
    atomic_store(&end->vanished_at, far_now());
}

bool far_end_other_may_be_dying(const far_end *end)
{
    uint64_t vanished_at = atomic_load(&end->vanished_at);
    return vanished_at && far_now() < vanished_at + DYING_PATIENCE;
}

far_status far_end_explain_loss(const far_end *end, bool revoked)
{
    if (revoked)
        return FAR_FAIL(FAR_ERR_REVOKED, "the session with '%s' was revoked", end->name);
    return FAR_FAIL(FAR_ERR_PEER_LOST, "'%s' has died or closed the connection", end->name);
}

/* ---- Starting and stopping ---- */

void far_end_start(far_end *end)
{
    end->up = true;
    far_lock(&end->local->lock);
    far_chain_append(&end->local->ends, &end->node);
    far_unlock(&end->local->lock);
}

bool far_end_try_lock_idle(far_end *end)
{
    far_loop_unwatch(end->local->loop, &end->watch);
    atomic_store(&end->cuda.closing, true);
    far_poll polled;
    while ((polled = far_cuda_poll(end)) == FAR_POLL_WORKED)
        continue;
    return polled == FAR_POLL_LATER && far_write_try_lock(&end->use);
}

void far_end_lock_idle(far_end *end)
{
    far_cuda_drain(end);
    far_write_lock(&end->use);
}

static void discard_first_letter(far_end *end)
{
    struct letter *letter = FAR_CONTAINER(far_chain_pop(&end->outbox), struct letter, node);
    far_parcel_close(&letter->parcel);
    free(letter);
    end->letters--;
}

void far_end_stop(far_end *end)
{
    end->up = false;
    far_lock(&end->local->lock);
    far_chain_remove(&end->node);
    far_unlock(&end->local->lock);

    while (!far_chain_empty(&end->outbox))
        discard_first_letter(end);
    far_cuda_end_stop(end);
    far_share_end_all(end);
    far_spool_close(&end->spool);
    if (end->watch.descriptor >= 0)
        far_loop_unwatch(end->local->loop, &end->watch);
    far_descriptor_close(end->watch.descriptor);
    end->watch.descriptor = -1;
}

struct far_anchor {
    far_refs refs;
    const far_lane *lane;
    uint32_t lane_units;
    const far_control *control;
};

static void unmap_pages(const far_lane *lane, uint32_t lane_units, const far_control *control)
{
    far_shared_unmap(lane, far_lane_bytes(lane_units));
    far_shared_unmap(control, sizeof(far_control));
}

far_status far_end_hold_anchor(far_end *end, far_anchor **anchor)
{
    far_lock(&end->lock);
    if (!end->anchor && (end->anchor = malloc(sizeof *end->anchor)))
        *end->anchor = (far_anchor){1, end->lane, end->lane_units, end->control};
    *anchor = end->anchor;
    far_unlock(&end->lock);
    if (!*anchor)
        return FAR_FAIL_MEMORY("a window");
    far_refs_hold(&(*anchor)->refs);
    return FAR_OK;
}

void far_anchor_drop(far_anchor *anchor)
{
    if (!anchor || !far_refs_drop(&anchor->refs))
        return;
    unmap_pages(anchor->lane, anchor->lane_units, anchor->control);
    free(anchor);
}

void far_end_unmap(far_end *end)
{
    if (end->anchor)
        far_anchor_drop(end->anchor);
    else
        unmap_pages(end->lane, end->lane_units, end->control);
    end->anchor = NULL;
    end->lane = NULL;
    end->control = NULL;
    end->life = NULL;
}

/* ---- Messages ---- */

static far_status keep_for_later(far_end *end, const far_parcel *parcel)
{
    if (end->letters == MOST_LETTERS)
        return FAR_FAIL(FAR_ERR_LIMIT, "'%s' has stopped reading its socket", end->name);
    FAR_TRY(far_loop_watch(end->local->loop, &end->watch, EPOLLIN | EPOLLOUT));
    struct letter *letter = malloc(sizeof *letter);
    if (!letter)
        return FAR_FAIL_MEMORY("a message");
    letter->parcel.message = parcel->message;
    letter->parcel.descriptor_count = 0;
    for (size_t i = 0; i < parcel->descriptor_count; i++) {
        int copy = FAR_OWN(fcntl(parcel->descriptors[i], F_DUPFD_CLOEXEC, 0));
        if (copy < 0) {
            far_status status = far_fail_errno(errno, "cannot keep a descriptor for a peer");
            far_parcel_close(&letter->parcel);
            free(letter);
            return status;
        }
        letter->parcel.descriptors[letter->parcel.descriptor_count++] = copy;
    }
    far_chain_append(&end->outbox, &letter->node);
    end->letters++;
    return FAR_OK;
}

far_status far_end_send(far_end *end, const far_parcel *parcel)
{
    far_status status = far_chain_empty(&end->outbox)
                            ? far_parcel_send(end->watch.descriptor, parcel)
                            : FAR_PENDING;
    if (status == FAR_ERR_PEER_LOST)
        return far_end_explain_loss(end, far_end_is_revoked(end));
    return status == FAR_PENDING ? keep_for_later(end, parcel) : status;
}

static far_status empty_outbox(far_end *end)
{
    far_status status = FAR_OK;
    far_lock(&end->lock);
    while (status == FAR_OK && !far_chain_empty(&end->outbox)) {
        status = far_parcel_send(end->watch.descriptor,
                                 &FAR_CONTAINER(end->outbox.next, struct letter, node)->parcel);
        if (status == FAR_OK)
            discard_first_letter(end);
    }
    if (status == FAR_OK)
        status = far_loop_watch(end->local->loop, &end->watch, EPOLLIN);
    far_unlock(&end->lock);
    return status == FAR_PENDING ? FAR_OK : status;
}

far_status far_end_exchange(far_end *end, uint32_t events,
                            far_status (*handle)(far_end *end, const far_parcel *parcel))
{
    for (int i = 0; i < MESSAGES_A_TURN; i++) {
        far_parcel parcel;
        far_status status = far_parcel_receive(end->watch.descriptor, &parcel);
        if (status == FAR_PENDING)
            break;
        FAR_TRY(status);
        if (parcel.message.type == FAR_MESSAGE_BELL && !parcel.descriptor_count)
            /* The caller checks the shared queue at once, and epoll reports any later packets. */
            break;
        status = handle(end, &parcel);
        far_parcel_close(&parcel);
        FAR_TRY(status);
    }
    return events & EPOLLOUT ? empty_outbox(end) : FAR_OK;
}

/* A doorbell that finds the socket full is not needed, because any message makes its reader check
 * the shared queue. */
void far_end_ring(far_end *end, far_bell *bell)
{
    static const far_parcel parcel = {.message.type = FAR_MESSAGE_BELL};
    if (atomic_load(&bell->attended) || atomic_exchange(&bell->rung, 1))
        return;
    if (far_parcel_send(end->watch.descriptor, &parcel) != FAR_OK)
        atomic_store(&bell->rung, 0);
}
