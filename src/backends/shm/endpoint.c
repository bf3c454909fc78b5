#include "backends/shm/endpoint.h"

#include "backends/shm/gpu_ipc/pull.h"
#include "backends/shm/share.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/shared_memory.h>

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/uio.h>

enum {
    MESSAGES_PER_EVENT = 64,
    /* A longer backlog means that the peer keeps asking and has stopped reading. */
    MAX_BACKLOG = 1 << 16,
};

#define DYING_TIMEOUT (500 * FAR_MILLISECOND)

/* A packet in the send backlog. It owns duplicates of the sender's descriptors. */
struct queued_packet {
    far_dlist node;
    far_shm_packet packet;
};

void far_shm_endpoint_init(far_shm_endpoint *endpoint, far_shm *shm, const char *name,
                           void (*ready)(far_watch *watch, uint32_t events))
{
    endpoint->shm = shm;
    endpoint->name = name;
    endpoint->watch = (far_watch){ready, -1};
    far_mutex_init(&endpoint->lock);
    far_tuner_init(&endpoint->fill_tuner, 8 * FAR_MIB);
    far_dlist_init(&endpoint->backlog);
    far_dlist_init(&endpoint->node);
    far_gpu_ipc_endpoint_init(&endpoint->cuda);
}

/* ---- Mappings ---- */

far_status far_shm_mapping_adopt(void *address, uint64_t length, far_shm_mapping **mapping)
{
    if (!(*mapping = malloc(sizeof **mapping))) {
        far_shared_unmap(address, length);
        return FAR_FAIL_MEMORY("a mapping");
    }
    **mapping = (far_shm_mapping){.refs = 1, .address = address, .length = length};
    return FAR_OK;
}

void far_shm_mapping_drop(far_shm_mapping *mapping)
{
    if (!mapping || !far_refs_drop(&mapping->refs))
        return;
    far_shared_unmap(mapping->address, mapping->length);
    free(mapping);
}

/* ---- The peer's process ---- */

static far_denial probe_cma(far_shm_endpoint *endpoint, uint64_t incarnation)
{
    if (!(endpoint->shm->allowed & FAR_PATH_BIT(FAR_PATH_CMA)))
        return FAR_DENIAL_OPTION;
    if (endpoint->pid <= 0)
        return FAR_DENIAL_NAMESPACE;

    uint64_t seen = 0;
    struct iovec ours = {&seen, sizeof seen};
    struct iovec theirs = {
        far_pointer(endpoint->control->address + offsetof(far_control_page, incarnation)),
        sizeof seen};
    bool read = process_vm_readv(endpoint->pid, &ours, 1, &theirs, 1, 0) == sizeof seen;
    if (!read && errno == ESRCH)
        far_shm_note_peer_vanished(endpoint);
    return read && seen == incarnation ? FAR_DENIAL_NONE : FAR_DENIAL_SYSTEM;
}

far_status far_shm_endpoint_attach(far_shm_endpoint *endpoint, int control_descriptor,
                                   uint64_t incarnation)
{
    void *page = NULL;
    FAR_TRY(far_shared_map(control_descriptor, sizeof(far_control_page), false, &page));
    FAR_TRY(far_shm_mapping_adopt(page, sizeof(far_control_page), &endpoint->control_mapping));
    endpoint->control = page;
    if (endpoint->control->incarnation != incarnation)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "'%s' sent another agent's control page", endpoint->name);
    endpoint->life = far_control_life(endpoint->control);
    struct ucred peer = {0}; /* A failure leaves the process unknown. */
    (void)getsockopt(endpoint->watch.descriptor, SOL_SOCKET, SO_PEERCRED, &peer,
                     &(socklen_t){sizeof peer});
    endpoint->pid = peer.pid;
    atomic_store(&endpoint->vanished_at, 0);
    atomic_store(&endpoint->cma_denial, probe_cma(endpoint, incarnation));
    far_gpu_ipc_endpoint_attach(endpoint);
    return FAR_OK;
}

bool far_shm_peer_has_hung_up(const far_shm_endpoint *endpoint)
{
    struct pollfd socket = {.fd = endpoint->watch.descriptor, .events = POLLRDHUP};
    return poll(&socket, 1, 0) > 0;
}

void far_shm_note_peer_vanished(far_shm_endpoint *endpoint)
{
    atomic_store(&endpoint->vanished_at, far_now());
}

bool far_shm_peer_may_be_dying(const far_shm_endpoint *endpoint)
{
    uint64_t vanished_at = atomic_load(&endpoint->vanished_at);
    return vanished_at && far_now() < vanished_at + DYING_TIMEOUT;
}

far_status far_shm_endpoint_explain_loss(const far_shm_endpoint *endpoint, bool revoked)
{
    if (revoked)
        return FAR_FAIL(FAR_ERR_REVOKED, "the session with '%s' was revoked", endpoint->name);
    return FAR_FAIL(FAR_ERR_PEER_LOST, "'%s' has died or closed the connection", endpoint->name);
}

/* ---- Starting and stopping ---- */

void far_shm_endpoint_start(far_shm_endpoint *endpoint)
{
    far_write_lock(&endpoint->use);
    endpoint->up = true;
    far_lock(&endpoint->shm->lock);
    far_dlist_append(&endpoint->shm->endpoints, &endpoint->node);
    far_unlock(&endpoint->shm->lock);
    far_write_unlock(&endpoint->use);
}

bool far_shm_endpoint_try_lock_idle(far_shm_endpoint *endpoint)
{
    far_loop_unwatch(endpoint->shm->loop, &endpoint->watch);
    atomic_store(&endpoint->cuda.closing, true);
    far_poll polled;
    while ((polled = far_gpu_ipc_poll(endpoint)) == FAR_POLL_WORKED)
        continue;
    return polled == FAR_POLL_LATER && far_write_try_lock(&endpoint->use);
}

void far_shm_endpoint_lock_idle(far_shm_endpoint *endpoint)
{
    far_gpu_ipc_drain(endpoint);
    far_write_lock(&endpoint->use);
}

static void discard_first_packet(far_shm_endpoint *endpoint)
{
    struct queued_packet *queued_packet =
        FAR_CONTAINER(far_dlist_pop(&endpoint->backlog), struct queued_packet, node);
    far_shm_packet_close(&queued_packet->packet);
    free(queued_packet);
    endpoint->backlog_count--;
}

void far_shm_endpoint_stop(far_shm_endpoint *endpoint)
{
    endpoint->up = false;
    far_lock(&endpoint->shm->lock);
    far_dlist_remove(&endpoint->node);
    far_unlock(&endpoint->shm->lock);

    while (!far_dlist_empty(&endpoint->backlog))
        discard_first_packet(endpoint);
    far_gpu_ipc_endpoint_stop(endpoint);
    far_shm_stop_sharing(endpoint);
    far_spool_close(&endpoint->spool);
    if (endpoint->watch.descriptor >= 0)
        far_loop_unwatch(endpoint->shm->loop, &endpoint->watch);
    far_descriptor_close(endpoint->watch.descriptor);
    endpoint->watch.descriptor = -1;
}

void far_shm_endpoint_unmap(far_shm_endpoint *endpoint)
{
    far_shm_mapping_drop(endpoint->queue_mapping);
    far_shm_mapping_drop(endpoint->control_mapping);
    endpoint->queue_mapping = endpoint->control_mapping = NULL;
    endpoint->queue = NULL;
    endpoint->control = NULL;
    endpoint->life = NULL;
}

/* ---- Messages ---- */

static far_status add_to_backlog(far_shm_endpoint *endpoint, const far_shm_packet *packet)
{
    if (endpoint->backlog_count == MAX_BACKLOG)
        return FAR_FAIL(FAR_ERR_LIMIT, "'%s' has stopped reading its socket", endpoint->name);
    FAR_TRY(far_loop_watch(endpoint->shm->loop, &endpoint->watch, EPOLLIN | EPOLLOUT));
    struct queued_packet *queued_packet = malloc(sizeof *queued_packet);
    if (!queued_packet)
        return FAR_FAIL_MEMORY("a message");
    queued_packet->packet.message = packet->message;
    queued_packet->packet.descriptor_count = 0;
    for (size_t i = 0; i < packet->descriptor_count; i++) {
        int copy = FAR_OWN(fcntl(packet->descriptors[i], F_DUPFD_CLOEXEC, 0));
        if (copy < 0) {
            far_status status = far_fail_errno(errno, "cannot keep a descriptor for a peer");
            far_shm_packet_close(&queued_packet->packet);
            free(queued_packet);
            return status;
        }
        queued_packet->packet.descriptors[queued_packet->packet.descriptor_count++] = copy;
    }
    far_dlist_append(&endpoint->backlog, &queued_packet->node);
    endpoint->backlog_count++;
    return FAR_OK;
}

far_status far_shm_endpoint_send(far_shm_endpoint *endpoint, const far_shm_packet *packet)
{
    far_status status = far_dlist_empty(&endpoint->backlog)
                            ? far_shm_packet_send(endpoint->watch.descriptor, packet)
                            : FAR_PENDING;
    if (status == FAR_ERR_PEER_LOST)
        return far_shm_endpoint_explain_loss(endpoint, far_shm_endpoint_is_revoked(endpoint));
    return status == FAR_PENDING ? add_to_backlog(endpoint, packet) : status;
}

static far_status flush_backlog(far_shm_endpoint *endpoint)
{
    far_status status = FAR_OK;
    far_lock(&endpoint->lock);
    while (status == FAR_OK && !far_dlist_empty(&endpoint->backlog)) {
        status = far_shm_packet_send(
            endpoint->watch.descriptor,
            &FAR_CONTAINER(endpoint->backlog.next, struct queued_packet, node)->packet);
        if (status == FAR_OK)
            discard_first_packet(endpoint);
    }
    if (status == FAR_OK)
        status = far_loop_watch(endpoint->shm->loop, &endpoint->watch, EPOLLIN);
    far_unlock(&endpoint->lock);
    return status == FAR_PENDING ? FAR_OK : status;
}

far_status far_shm_endpoint_exchange(far_shm_endpoint *endpoint, uint32_t events,
                                     far_status (*handle)(far_shm_endpoint *endpoint,
                                                          far_shm_packet *packet))
{
    for (int i = 0; i < MESSAGES_PER_EVENT; i++) {
        far_shm_packet packet;
        far_status status = far_shm_packet_receive(endpoint->watch.descriptor, &packet);
        if (status == FAR_PENDING)
            break;
        FAR_TRY(status);
        if (packet.message.type == FAR_MESSAGE_DOORBELL && !packet.descriptor_count)
            /* The caller checks the shared queue at once, and epoll reports any later packets. */
            break;
        status = handle(endpoint, &packet);
        far_shm_packet_close(&packet);
        FAR_TRY(status);
    }
    return events & EPOLLOUT ? flush_backlog(endpoint) : FAR_OK;
}

/* A doorbell that finds the socket full is not needed, because any message makes its reader check
 * the shared queue. */
void far_shm_ring_doorbell(far_shm_endpoint *endpoint, far_shm_doorbell *doorbell)
{
    static const far_shm_packet packet = {.message.type = FAR_MESSAGE_DOORBELL};
    if (atomic_load(&doorbell->pollers) || atomic_exchange(&doorbell->rung, 1))
        return;
    if (far_shm_packet_send(endpoint->watch.descriptor, &packet) != FAR_OK)
        atomic_store(&doorbell->rung, 0);
}
