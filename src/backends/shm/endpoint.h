/* An endpoint is one side of a connection. This part is common to the initiator and the owner. */
#ifndef FAR_SHM_ENDPOINT_H
#define FAR_SHM_ENDPOINT_H

#include "backends/shm/message.h"
#include "backends/shm/queue.h"
#include "backends/shm/shm.h"
#include "backends/shm/spool.h"
#include "backends/shm/tuner.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/mapped_window.h>
#include <farcopy/backend/rwlock.h>

/* Why a process cannot read another's memory. These values are stored in the shared queue. */
typedef enum far_denial {
    FAR_DENIAL_NONE = 0,
    FAR_DENIAL_OPTION,
    FAR_DENIAL_NAMESPACE,
    FAR_DENIAL_SYSTEM,
} far_denial;

/* A shared queue, a control page or an imported allocation, as this process has mapped it. */
typedef struct far_shm_mapping {
    /* One for the endpoint, and one for each mapped window, which may outlast the connection. */
    far_refs refs;
    void *address;
    uint64_t length;
    far_task dropping;
} far_shm_mapping;

/* Takes over mapped memory, and unmaps it if that fails. Dropping ignores null. */
far_status far_shm_mapping_adopt(void *address, uint64_t length, far_shm_mapping **mapping);
void far_shm_mapping_drop(far_shm_mapping *mapping);

typedef struct far_shm_endpoint {
    far_shm *shm;
    const char *name; /* the peer's name */
    far_watch watch;  /* the socket, or -1 */

    /* A thread other than the loop's holds `use` to read while it uses the socket or the fields
     * below, and never while it waits for the peer. Only the loop changes those fields, so the loop
     * reads them without the lock. */
    far_rwlock use;
    bool up;
    pid_t pid;
    far_shm_queue *queue;
    uint32_t queue_units;
    const far_control_page *control; /* the peer's control page */
    const _Atomic uint32_t *life;
    far_shm_mapping *queue_mapping;
    far_shm_mapping *control_mapping;
    /* The mappings of the peer's allocations. */
    far_table imported;

    _Atomic far_denial cma_denial;
    /* When process_vm_readv last found no such process, or 0. */
    _Atomic uint64_t vanished_at;
    /* Chooses between cached and streaming stores for filling the shared queue. */
    far_tuner fill_tuner;

    far_mutex lock;
    /* The packets for which the socket has had no room. */
    far_dlist backlog;
    size_t backlog_count;
    /* This process's allocations that were exported to the peer. */
    far_table exported;
    /* Some of the allocations that the peer has mapped, indexed by the low bits of their ids. This
     * cache is read without a lock. */
    _Atomic uint64_t acknowledged[64];
    uint64_t last_serial;
    /* At the owner, only the loop uses the spool. */
    far_spool spool;

    far_dlist node; /* under the backend's lock */

    far_gpu_ipc_endpoint cuda;
} far_shm_endpoint;

void far_shm_endpoint_init(far_shm_endpoint *endpoint, far_shm *shm, const char *name,
                           void (*ready)(far_watch *watch, uint32_t events));

/* Maps the peer's control page, and probes whether `cma` can read the peer's memory. Runs on the
 * loop. */
far_status far_shm_endpoint_attach(far_shm_endpoint *endpoint, int control_descriptor,
                                   uint64_t incarnation);

/* Begins to stop the endpoint, and returns true with `use` held to write once nothing is in flight.
 * Runs on the loop, which must wait neither for a GPU nor for a thread that is copying. So after
 * false, the caller tries again after FAR_ENDPOINT_RETRY_PAUSE. */
#define FAR_ENDPOINT_RETRY_PAUSE (250 * FAR_MICROSECOND)
bool far_shm_endpoint_try_lock_idle(far_shm_endpoint *endpoint);

/* The blocking form, for an endpoint that no transfer uses any more. Its wait is therefore
 * brief. */
void far_shm_endpoint_lock_idle(far_shm_endpoint *endpoint);

/* Marks the endpoint as up. Runs on the loop. */
void far_shm_endpoint_start(far_shm_endpoint *endpoint);

/* Closes the socket and ends all exports and imports. The shared queue and the control page stay
 * mapped. Runs on the loop, with `use` held to write. */
void far_shm_endpoint_stop(far_shm_endpoint *endpoint);
void far_shm_endpoint_unmap(far_shm_endpoint *endpoint);

/* Sends a packet now or later, but in order. The caller holds `lock`, and keeps ownership of the
 * packet's descriptors. */
far_status far_shm_endpoint_send(far_shm_endpoint *endpoint, const far_shm_packet *packet);

/* Passes the packets that have arrived to `handle`, and sends the backlog. Runs on the loop. The
 * descriptors that `handle` leaves in a packet are closed. After an error, the caller ends the
 * connection. */
far_status far_shm_endpoint_exchange(far_shm_endpoint *endpoint, uint32_t events,
                                     far_status (*handle)(far_shm_endpoint *endpoint,
                                                          far_shm_packet *packet));

/* Wakes the peer, unless it is polling or is already being woken. Call this after adding work to
 * what `doorbell` stands for. */
void far_shm_ring_doorbell(far_shm_endpoint *endpoint, far_shm_doorbell *doorbell);

bool far_shm_peer_has_hung_up(const far_shm_endpoint *endpoint);

static inline bool far_shm_peer_is_alive(const far_shm_endpoint *endpoint)
{
    return endpoint->life ? far_robust_mutex_owner_lives(endpoint->life)
                          : !far_shm_peer_has_hung_up(endpoint);
}

/* Records that process_vm_readv has found no such process. Either the peer's first thread has
 * exited, or all of its threads are dying one by one and the thread that holds the robust mutex has
 * not died yet. */
void far_shm_note_peer_vanished(far_shm_endpoint *endpoint);

/* Returns whether the peer vanished so recently that it may still turn out to have died. */
bool far_shm_peer_may_be_dying(const far_shm_endpoint *endpoint);

static inline bool far_shm_endpoint_is_revoked(const far_shm_endpoint *endpoint)
{
    return endpoint->queue && atomic_load(&endpoint->queue->closed) == FAR_ERR_REVOKED;
}

/* Returns the error that says why the connection has ended. */
far_status far_shm_endpoint_explain_loss(const far_shm_endpoint *endpoint, bool revoked);

/* Fails if the connection is closed or the peer has died. */
static inline far_status far_shm_endpoint_check(const far_shm_endpoint *endpoint)
{
    if (FAR_UNLIKELY(atomic_load_explicit(&endpoint->queue->closed, memory_order_acquire) ||
                     !far_shm_peer_is_alive(endpoint)))
        return far_shm_endpoint_explain_loss(endpoint, far_shm_endpoint_is_revoked(endpoint));
    return FAR_OK;
}

static inline far_status far_shm_endpoint_check_key(const far_shm_endpoint *endpoint,
                                                    const far_region_view *region)
{
    if (FAR_UNLIKELY(!far_control_has_key(endpoint->control, region->key)))
        return FAR_FAIL(FAR_ERR_STALE, "'%s' has deregistered the region at 0x%" PRIx64,
                        endpoint->name, region->address);
    return FAR_OK;
}

#endif
