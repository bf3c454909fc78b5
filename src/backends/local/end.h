/* What the two ends of a connection have in common. */
#ifndef FAR_LOCAL_END_H
#define FAR_LOCAL_END_H

#include "backends/local/lane.h"
#include "backends/local/local.h"
#include "backends/local/message.h"
#include "backends/local/race.h"
#include "backends/local/spool.h"
#include "base/rwlock.h"

/* Why a process cannot read another's memory. The numbers cross the lane. */
typedef enum far_denial {
    FAR_DENIAL_NONE = 0,
    FAR_DENIAL_OPTION,
    FAR_DENIAL_NAMESPACE,
    FAR_DENIAL_SYSTEM,
} far_denial;

/* Keeps a connection's lane and control page mapped for its apertures, which may outlast it. */
typedef struct far_anchor far_anchor;

typedef struct far_end {
    far_local *local;
    const char *name; /* of the other agent */
    far_watch watch;  /* the socket, or -1 */

    /* Held to read by whoever uses the fields below, or the socket, off the loop, and never while
     * waiting for the other process. Only the loop changes them, so it reads them freely. */
    far_rwlock use;
    bool up;
    pid_t pid;
    far_lane *lane;
    uint32_t lane_units;
    const far_control *control; /* the other agent's */
    const _Atomic uint32_t *life;
    far_table borrowed; /* the other's allocations that are mapped here */

    _Atomic far_denial cma_denial;
    _Atomic uint64_t vanished_at; /* or 0 */
    far_race filling;             /* of the lane: with cached stores against streamed ones */

    far_mutex lock;
    far_chain outbox; /* what the socket has had no room for */
    size_t letters;
    far_table lent;             /* this process's allocations that the other was offered */
    _Atomic uint64_t taken[64]; /* some that it has mapped, by their low bits; read with no lock */
    uint64_t last_serial;
    far_anchor *anchor; /* made on first use */
    far_spool spool;    /* at the owner, the loop's alone */

    far_chain node; /* under the backend's lock */

    far_cuda_end cuda;
} far_end;

void far_end_init(far_end *end, far_local *local, const char *name,
                  void (*ready)(far_watch *watch, uint32_t events));

/* On the loop: maps the other's control page, and tries whether its memory can be read. */
far_status far_end_meet(far_end *end, int control_descriptor, uint64_t incarnation);

/* On the loop, which must wait neither for a GPU nor for a thread that is copying. Begins to stop
 * the end, and returns true with `use` held to write once nothing is under way. Until then it is
 * called again after FAR_END_RETRY_PAUSE. */
#define FAR_END_RETRY_PAUSE (250 * FAR_MICROSECOND)
bool far_end_try_lock_idle(far_end *end);

/* The same for an end that no transfer uses any more, which leaves only moments to wait. */
void far_end_lock_idle(far_end *end);

/* On the loop, with `use` held to write. */
void far_end_start(far_end *end);

/* The same. Closes the socket and ends all loans; the lane and the control page stay mapped. */
void far_end_stop(far_end *end);
void far_end_unmap(far_end *end);

/* The caller of the first holds `use`. The second ignores null. */
far_status far_end_hold_anchor(far_end *end, far_anchor **anchor);
void far_anchor_drop(far_anchor *anchor);

/* Under `lock`. Sends in order, now or later. The descriptors stay the caller's. */
far_status far_end_send(far_end *end, const far_parcel *parcel);

/* On the loop: sends what waits, and hands on what has arrived. An error ends the connection. */
far_status far_end_exchange(far_end *end, uint32_t events,
                            far_status (*handle)(far_end *end, const far_parcel *parcel));

/* Follows a put into a queue that `bell` stands for. */
void far_end_ring(far_end *end, far_bell *bell);

bool far_end_has_hung_up(const far_end *end);

static inline bool far_end_other_lives(const far_end *end)
{
    return end->life ? far_life_goes_on(end->life) : !far_end_has_hung_up(end);
}

/* Notes that process_vm_readv has found no such process. Either the other's first thread has
 * exited, or all are dying one by one, and the one that shows its life has yet to. */
void far_end_note_vanished(far_end *end);

/* Whether that was so recently that it may still turn out to be a death. */
bool far_end_other_may_be_dying(const far_end *end);

static inline bool far_end_is_revoked(const far_end *end)
{
    return end->lane && atomic_load(&end->lane->closed) == FAR_ERR_REVOKED;
}

/* Says why the connection is over. */
far_status far_end_explain_loss(const far_end *end, bool revoked);

/* Whether the other process still stands by the connection. */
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
