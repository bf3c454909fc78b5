/* A region of an agent on this host, mapped here for direct loads and stores. This is the one way
 * in which a process writes another's memory, so each access is announced: the accessor counts
 * itself in and then looks whether it is shut out, and the owner shuts it out and then looks at the
 * counts.
 */
#ifndef FAR_CORE_APERTURE_H
#define FAR_CORE_APERTURE_H

#include "base/life.h"
#include "core/worker.h"

/* One for each worker, so that threads share no cache line. */
typedef struct far_access_count {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t count;
} far_access_count;

/* All that it points to stays mapped until it is closed, whatever becomes of the owner. */
struct far_aperture {
    uint8_t *address;
    far_access_count *accesses;     /* FAR_WORKERS of them */
    const _Atomic uint32_t *closed; /* not 0 once the session is over */
    const _Atomic uint32_t *life;
    const _Atomic uint64_t *key_shown;
    uint64_t key;
    const _Atomic uint32_t *unsettled; /* the peer's; the core sets it, and the caller holds that */
    void (*close)(far_aperture *aperture);
};

/* Gives FAR_ERR_NO_PATH or FAR_ERR_STALE if no later try can work, and waits for nothing. The
 * agent's own host memory always has one, for which the caller keeps the region registered. */
far_status far_aperture_open(far_peer *peer, const far_region_view *region,
                             far_aperture **aperture);

/* Ignores null. */
void far_aperture_close(far_aperture *aperture);

/* Whether its session is over. Another aperture may then be had on a new connection. */
static inline bool far_aperture_has_ended(const far_aperture *aperture)
{
    return atomic_load(aperture->closed) != 0;
}

/* Whether it has ended, and no thread is inside. */
bool far_aperture_is_vacated(const far_aperture *aperture);

static inline bool far_aperture_stands(const far_aperture *aperture)
{
    return !far_aperture_has_ended(aperture) && atomic_load(aperture->key_shown) == aperture->key &&
           far_life_goes_on(aperture->life);
}

/* The look that follows a read. */
static inline bool far_aperture_still_stands(const far_aperture *aperture)
{
    atomic_thread_fence(memory_order_acquire);
    return far_aperture_stands(aperture);
}

/* The look that follows an atomic, whose result stays true if only the session has ended. */
static inline bool far_aperture_key_stands(const far_aperture *aperture)
{
    return atomic_load(aperture->key_shown) == aperture->key;
}

static inline void far_aperture_leave(far_aperture *aperture, unsigned worker)
{
    atomic_fetch_sub_explicit(&aperture->accesses[worker].count, 1, memory_order_release);
}

static inline bool far_aperture_enter(far_aperture *aperture, unsigned worker)
{
    atomic_fetch_add(&aperture->accesses[worker].count, 1);
    /* A write whose outcome is unknown must not land after this access. */
    if (far_aperture_stands(aperture) && !atomic_load(aperture->unsettled))
        return true;
    far_aperture_leave(aperture, worker);
    return false;
}

#endif
