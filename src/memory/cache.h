/* The process's one cache of expensive registrations.
 *
 * A registration is found again only while it is known to show the memory that is at its address:
 *  - while its owner lasts, which keeps all of it mapped, unless GPU memory was mapped anew;
 *  - GPU memory, while the allocation has the same buffer id;
 *  - private anonymous host memory, until userfaultfd reports that it was unmapped or discarded.
 *
 * A backend takes one with far_region_pin (core/pin.h), and releases it when its chunk has ended.
 */
#ifndef FAR_MEMORY_CACHE_H
#define FAR_MEMORY_CACHE_H

#include "base/sync.h"

#include <farcopy/cache.h>

/* It never changes once `pin` has returned. */
typedef struct far_registration {
    uint64_t address; /* it covers what was asked for, and may be wider */
    uint64_t length;
    int device; /* the GPU whose memory it is, or -1 */
    bool writable;

    /* For `pin` to set. */
    void *handle;
    bool holds_memory; /* it would keep freed GPU memory from being reused, so is never kept */
} far_registration;

/* One driver's way to register. Fill in the fields down to `unpin`, and zero the rest. */
typedef struct far_registrar {
    far_cache_kind kind;

    /* The driver finds these by address, so the program's own calls meet them too. They are exact
     * to the byte, never overlap, and are gone when their owner has ended. */
    bool exclusive;

    /* Both are called on any thread, with no lock held. FAR_ERR_LIMIT has the cache evict and try
     * again. FAR_ERR_UNSUPPORTED is remembered, with its message, for as long as the owner lasts.
     */
    far_status (*pin)(struct far_registrar *registrar, far_registration *registration);
    void (*unpin)(struct far_registrar *registrar, const far_registration *registration);

    far_gate entries;
} far_registrar;

/* Something that keeps memory mapped, such as a region. Set the first two fields, or leave
 * them zero like the rest. */
typedef struct far_cache_owner {
    uint64_t since; /* far_cache_moment, at a time from which the memory has been mapped; or 0 */

    /* Called on a miss, to acquire something wider that its neighbours can share. */
    far_status (*widen)(struct far_cache_owner *owner, far_registrar *registrar,
                        far_registration **registration);

    struct far_cache_entry *first;
    far_gate entries;
    far_gate pinning; /* entered for a pin that another thread is yet to make */
} far_cache_owner;

typedef struct far_cache_request {
    uint64_t address;
    uint64_t length; /* not 0, and without overflow */
    int device;
    bool writable;
    bool optional;          /* a narrower request would do, so evict nothing that has an owner */
    far_cache_owner *owner; /* null: the memory stays mapped only until the release */
} far_cache_request;

uint64_t far_cache_moment(void);

/* Gives a hit, a remembered refusal, or FAR_ERR_NOT_FOUND without a message. It allocates nothing.
 * It makes no system call, except for one to vouch for host memory that has outlived its owner:
 * once for a new owner, and each time for none. */
far_status far_cache_find(far_registrar *registrar, const far_cache_request *request,
                          far_registration **registration);

/* The same, but gives FAR_ERR_BUSY where that would wait for another thread's registration. */
far_status far_cache_peek(far_registrar *registrar, const far_cache_request *request,
                          far_registration **registration);

/* Like far_cache_find, but registers on a miss. FAR_ERR_UNSUPPORTED says that the memory must be
 * staged. */
far_status far_cache_acquire(far_registrar *registrar, const far_cache_request *request,
                             far_registration **registration);

/* Ignores null. It may call `unpin`. */
void far_cache_release(far_registration *registration);

/* The owner ends, and no call that names it is under way. Waits for the users of its exclusive
 * registrations, so those must not be held while waiting for a peer. */
void far_cache_disown(far_cache_owner *owner);

/* Entries are added only by calls that have ended, so an owner without any needs no lock. */
static inline bool far_cache_owns_any(const far_cache_owner *owner)
{
    return atomic_load_explicit(&owner->pinning, memory_order_acquire) != 0 ||
           atomic_load_explicit(&owner->entries, memory_order_acquire) != 0;
}

/* Ends the registrations of GPU memory that has been unmapped, which would keep it from being
 * freed. Returns whether any memory that could be is registered. */
bool far_cache_drop_remapped(void);

/* Ends all of a registrar's registrations, and waits for those that are still in use. */
void far_cache_close(far_registrar *registrar);

/* For whoever pins memory past the cache. The first evicts about that many idle bytes, and returns
 * whether anything went. The second names the limit before this thread's message. */
bool far_cache_make_room(uint64_t bytes, bool spare_owned);
far_status far_cache_explain_limit(uint64_t bytes);

/* Sets the bounds on what is kept without an owner. 0 leaves one as it is, and FAR_OFF keeps none.
 */
void far_cache_configure(uint64_t entries, uint64_t bytes);

#endif
