/* The process's one cache of expensive registrations.
 *
 * A lookup finds a registration only while it is known to refer to the memory that is at its
 * address:
 *  - any memory, while the registration's owner exists and so keeps all of it mapped, unless it is
 *    GPU memory that was remapped;
 *  - GPU memory, while the allocation has the same buffer id;
 *  - private anonymous host memory, until userfaultfd reports that it was unmapped or discarded.
 *
 * A backend acquires a registration with far_region_pin, and releases it when the
 * chunk has ended. */
#ifndef FARCOPY_BACKEND_PINNING_H
#define FARCOPY_BACKEND_PINNING_H

#include <farcopy/backend/sync.h>
#include <farcopy/cache.h>

/* A registration never changes once `pin` has returned. */
typedef struct far_registration {
    uint64_t address; /* The range covers the request, and may be wider. */
    uint64_t length;
    int device; /* the GPU that holds the memory, or -1 */
    bool writable;

    /* The registrar's `pin` sets these fields. */
    void *handle;
    /* Set if the registration would keep freed GPU memory from being reused. Such a registration is
     * never kept without an owner. */
    bool holds_memory;
} far_registration;

/* The callbacks for one kind of registration. Fill in the fields down to `unpin`, and zero the
 * rest. */
typedef struct far_registrar {
    far_cache_kind kind;

    /* Set if the driver looks registrations up by address, so that they also affect the program's
     * own calls. Such registrations are exact to the byte, never overlap, and end with their
     * owner. */
    bool exclusive;

    /* Both callbacks run on any thread, with no lock held. If `pin` returns FAR_ERR_LIMIT, the
     * cache evicts entries and tries again. The cache remembers FAR_ERR_UNSUPPORTED, with its
     * message, for as long as the owner exists. */
    far_status (*pin)(struct far_registrar *registrar, far_registration *registration);
    void (*unpin)(struct far_registrar *registrar, const far_registration *registration);

    far_gate entries;
} far_registrar;

/* An object that keeps memory mapped, such as a region. The first two fields are optional. Zero the
 * rest. */
typedef struct far_cache_owner {
    /* The far_cache_generation since which the memory has been mapped, or 0. */
    uint64_t since;

    /* Called on a miss, to acquire a wider registration that neighbouring owners can share. */
    far_status (*widen)(struct far_cache_owner *owner, far_registrar *registrar,
                        far_registration **registration);

    struct far_cache_entry *first;
    far_gate entries;
    far_gate pinning; /* entered while a pin is queued for another thread */
} far_cache_owner;

typedef struct far_cache_request {
    uint64_t address;
    uint64_t length; /* not 0, and without overflow */
    int device;
    bool writable;
    bool optional;          /* Set if a narrower request would do; evicts no entry with an owner. */
    far_cache_owner *owner; /* null: the memory stays mapped only until the release */
} far_cache_request;

/* Returns a hit, a remembered refusal, or FAR_ERR_NOT_FOUND without a message. Allocates nothing.
 * Makes a system call only to check that host memory which has outlived its owner is still mapped:
 * once for each new owner, and on every lookup without an owner. */
FAR_API far_status far_cache_find(far_registrar *registrar, const far_cache_request *request,
                                  far_registration **registration);

/* Works like far_cache_find, but registers the memory on a miss. FAR_ERR_UNSUPPORTED means that the
 * memory must be staged. */
FAR_API far_status far_cache_acquire(far_registrar *registrar, const far_cache_request *request,
                                     far_registration **registration);

/* Releases a registration, which may call `unpin`. Null is ignored. */
FAR_API void far_cache_release(far_registration *registration);

/* Ends an owner. No other call that names the owner may be in progress. Waits for the users of the
 * owner's exclusive registrations, so no user may hold one while waiting for a peer. */
FAR_API void far_cache_disown(far_cache_owner *owner);

/* Ends all of a registrar's registrations, and waits for those that are still in use. */
FAR_API void far_cache_close(far_registrar *registrar);

/* These two calls serve code that pins memory without the cache. far_cache_make_room evicts about
 * `bytes` of idle registrations, and returns whether it dropped any. far_cache_explain_limit puts
 * the locked-memory limit in front of this thread's error message. */
FAR_API bool far_cache_make_room(uint64_t bytes, bool spare_owned);
FAR_API far_status far_cache_explain_limit(uint64_t bytes);

/* Gives a registration that covers one of the agent's own memory regions, which the caller has
 * entered. It is writable unless the region is read-only. On a miss it registers the allocation or
 * the widest region around this one, so that all views of them share it. Deregistering takes care
 * of the cache: a backend only calls far_cache_release. */
FAR_API far_status far_region_pin(far_region *region, far_registrar *registrar,
                                  far_registration **registration);

/* Works like far_region_pin, but neither registers nor waits. Gives FAR_ERR_NOT_FOUND, without a
 * message, where that would. */
FAR_API far_status far_region_find_pin(far_region *region, far_registrar *registrar,
                                       far_registration **registration);

/* Enters and returns the longest other region that encloses an entered one, and that is writable if
 * that one is. Returns null if there is none. */
FAR_API far_region *far_region_enter_widest(far_region *region);

/* Returns the region's cache owner, for a request that the caller builds itself and that is widened
 * in the same way. Returns null for unregistered memory. */
FAR_API far_cache_owner *far_region_owner(far_region *region);

/* This is the `widen` callback of a region's cache owner. Gives FAR_ERR_NOT_FOUND if nothing is
 * wider. */
FAR_API far_status far_region_pin_around(far_cache_owner *owner, far_registrar *registrar,
                                         far_registration **registration);

#endif
