/* An endpoint is one side of a connection. This part is common to the initiator and the owner. */
#ifndef FAR_LOCAL_END_H
#define FAR_LOCAL_END_H

#include "backends/local/lane.h"
#include "backends/local/local.h"
#include "backends/local/message.h"
#include "backends/local/race.h"
#include "backends/local/spool.h"
#include "base/rwlock.h"

/* Why a process cannot read another's memory. These values are stored in the shared queue. */
typedef enum far_denial {
    FAR_DENIAL_NONE = 0,
    FAR_DENIAL_OPTION,
    FAR_DENIAL_NAMESPACE,
    FAR_DENIAL_SYSTEM,
} far_denial;

/* A counted reference that keeps a connection's shared queue and control page mapped for its mapped
 * windows, which may outlast the connection. */
typedef struct far_anchor far_anchor;

typedef struct far_end {
    far_local *local;
    const char *name; /* the peer's name */
    far_watch watch;  /* the socket, or -1 */

    /* A thread other than the loop's holds `use` to read while it uses the socket or the fields
     * below, and never while it waits for the peer. Only the loop changes those fields, so the loop
     * reads them without the lock. */
    far_rwlock use;
    bool up;
    pid_t pid;
    far_lane *lane;
    uint32_t lane_units;
    const far_control *control; /* the peer's control page */
    const _Atomic uint32_t *life;
    /* The peer's allocations that are mapped in this process. */
    far_table borrowed;

    _Atomic far_denial cma_denial;
    /* When process_vm_readv last found no such process, or 0. */
    _Atomic uint64_t vanished_at;
    /* Chooses between cached and streaming stores for filling the shared queue. */
    far_race filling;

    far_mutex lock;
    /* The packets for which the socket has had no room. */
    far_chain outbox;
    size_t letters;
    /* This process's allocations that were exported to the peer. */
    far_table lent;
    /* Some of the allocations that the peer has mapped, indexed by the low bits of their ids. This
     * cache is read without a lock. */
    _Atomic uint64_t taken[64];
    uint64_t last_serial;
    far_anchor *anchor; /* created on first use */
    /* At the owner, only the loop uses the spool. */
    far_spool spool;

    far_chain node; /* under the backendpoint's lock */

    far_cuda_end cuda;
} far_end;

void far_end_init(far_end *end, far_local *local, const char *name,
                  void (*ready)(far_watch *watch, uint32_t events));

/* Maps the peer's control page, and probes whether `cma` can read the peer's memory. Runs on the
 * loop. */
far_status far_end_meet(far_end *end, int control_descriptor, uint64_t incarnation);

/* Begins to stop the endpoint, and returns true with `use` held to write once nothing is in flight.
 * Runs on the loop, which must wait neither for a GPU nor for a thread that is copying. So after
 * false, the caller tries again after FAR_ENDPOINT_RETRY_PAUSE. */
#define FAR_END_RETRY_PAUSE (250 * FAR_MICROSECOND)
bool far_end_try_lock_idle(far_end *end);

/* The blocking form, for an endpoint that no transfer uses any more. Its wait is therefore
 * brief. */
void far_end_lock_idle(far_end *end);

/* Marks the endpoint as up. Runs on the loop, with `use` held to write. */
void far_end_start(far_end *end);

/* Closes the socket and ends all exports and imports. The shared queue and the control page stay
 * mapped. Runs on the loop, with `use` held to write. */
void far_end_stop(far_end *end);
void far_end_unmap(far_end *end);

/* The caller of the first function holds `use`. The second function ignores null. */
far_status far_end_hold_anchor(far_end *end, far_anchor **anchor);
void far_anchor_drop(far_anchor *anchor);

/* Sends a packet now or later, but in order. The caller holds `lock`, and keeps ownership of the
 * packet's descriptors. */
far_status far_end_send(far_end *end, const far_parcel *parcel);

/* Passes the packets that have arrived to `handle`, and sends the backlog. Runs on the loop. After
 * an error, the caller ends the connection. */
far_status far_end_exchange(far_end *end, uint32_t events,
                            far_status (*handle)(far_end *end, const far_parcel *parcel));

/* Wakes the peer, unless it is polling or is already being woken. Call this after adding work to
 * what `doorbell` stands for. */
void far_end_ring(far_end *end, far_bell *bell);

bool far_end_has_hung_up(const far_end *end);

static inline bool far_end_other_lives(const far_end *end)
{
    return end->life ? far_life_goes_on(end->life) : !far_end_has_hung_up(end);
}

/* Records that process_vm_readv has found no such process. Either the peer's first thread has
 * exited, or all of its threads are dying one by one and the thread that holds the robust mutex has
 * not died yet. */
void far_end_note_vanished(far_end *end);

/* Returns whether the peer vanished so recently that it may still turn out to have died. */
bool far_end_other_may_be_dying(const far_end *end);

static inline bool far_end_is_revoked(const far_end *end)
{
    return end->lane && atomic_load(&end->lane->closed) == FAR_ERR_REVOKED;
}

/* Returns the error that says why the connection has ended. */
far_status far_end_explain_loss(const far_end *end, bool revoked);

/* Fails if the connection is closed or the peer has died. */
static inline far_status far_end_check(const far_end *end)
{
    if (FAR_UNLIKELY(atomic_load_explicit(&end->lane->closed, memory_order_acquire) ||
                     !far_end_other_lives(end)))
        return far_end_explain_loss(end, far_end_is_revoked(end));
    return FAR_OK;
}

static inline far_status far_end_check_key(const far_end *end, const far_region_view *region)
{
    if (FAR_UNLIKELY(!far_control_has_key(end->control, region->key)))
        return FAR_FAIL(FAR_ERR_STALE, "'%s' has deregistered the region at 0x%" PRIx64, end->name,
                        region->address);
    return FAR_OK;
}

#endif
