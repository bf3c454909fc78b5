/* A mapped window is a region of an agent on this host, mapped here for direct loads and stores.
 * This is the only way in which a process writes another's memory, so each access is announced. The
 * accessor increments its count and then checks whether it is revoked, and the owner revokes it and
 * then checks the counts. */
#ifndef FAR_CORE_APERTURE_H
#define FAR_CORE_APERTURE_H

#include "base/life.h"
#include "core/worker.h"

/* Each worker has its own count, so that threads share no cache line. */
typedef struct far_access_count {
    _Alignas(FAR_CACHE_LINE) _Atomic uint32_t count;
} far_access_count;

/* All that a mapped window points to stays mapped until it is closed, whatever becomes of the
 * owner. */
struct far_aperture {
    uint8_t *address;
    far_access_count *accesses;     /* FAR_WORKERS of them */
    const _Atomic uint32_t *closed; /* not 0 once the session is over */
    const _Atomic uint32_t *life;
    const _Atomic uint64_t *key_shown;
    uint64_t key;
    /* Points at the peer's count. The core sets this pointer, and the caller keeps the peer
     * alive. */
    const _Atomic uint32_t *unsettled;
    void (*close)(far_aperture *aperture);
};

/* Gives FAR_ERR_NO_PATH or FAR_ERR_STALE if no later try can work, and waits for nothing. The
 * agent's own host memory can always be mapped, and in that case the caller keeps the region
 * registered. */
far_status far_aperture_open(far_peer *peer, const far_region_view *region,
                             far_aperture **aperture);

/* Ignores null. */
void far_aperture_close(far_aperture *aperture);

/* Returns whether the session is over. The region may then be mapped again on a new connection. */
static inline bool far_aperture_has_ended(const far_aperture *aperture)
{
    return atomic_load(aperture->closed) != 0;
}

/* Returns whether the session is over and no access is under way. */
bool far_aperture_is_vacated(const far_aperture *aperture);

static inline bool far_aperture_stands(const far_aperture *aperture)
{
    return !far_aperture_has_ended(aperture) && atomic_load(aperture->key_shown) == aperture->key &&
           far_life_goes_on(aperture->life);
}

/* Checks after a read that the bytes came from a mapping that was still valid. */
static inline bool far_aperture_still_stands(const far_aperture *aperture)
{
    atomic_thread_fence(memory_order_acquire);
    return far_aperture_stands(aperture);
}

/* Checks the key alone after an atomic, whose result stays true if only the session has ended. */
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
