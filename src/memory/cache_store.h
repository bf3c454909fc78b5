/* The cache's entries and their lifetimes. cache.c looks entries up and creates them. */
#ifndef FAR_MEMORY_CACHE_STORE_H
#define FAR_MEMORY_CACHE_STORE_H

#include "memory/cache.h"
#include "util/intervals.h"

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/rwlock.h>

enum { KINDS = FAR_CACHE_GDRCOPY + 1 };
enum state { PINNING, READY, REFUSED, FAILED };

/* An entry is in the tree from before it is pinned until it has been unpinned. Lookups find an
 * entry only while it is listed, and being listed counts as a reference. */
typedef struct far_cache_entry {
    far_registration registration;
    far_registrar *registrar;
    far_interval range;
    uint64_t buffer_id; /* or 0 */
    bool stamped;       /* whether this is GPU memory that may be remapped while its owner exists */
    uint64_t stamp;
    far_refs refs;
    _Atomic uint32_t state; /* The store that leaves PINNING publishes the results of `pin`. */
    atomic_bool used;       /* whether the entry had a hit since eviction last examined it */
    char *refusal;

    /* The cache's lock guards these fields. */
    bool listed;
    bool watched;
    far_dlist node; /* in `kept` or `owned` while listed; afterwards in a list of entries to drop */
    far_cache_owner *owner;
    struct far_cache_entry *sibling;
    struct far_cache_entry **link; /* the pointer to this entry in its owner's list */
} entry;

struct kind_counters {
    _Atomic uint64_t hits;
    far_cache_info info; /* the other counters, under the lock */
};

/* No holder of `lock` allocates, frees or calls a driver: see cache_monitor.h. For the same reason
 * the holders do not block forks, and a child starts with an empty cache instead. */
struct far_cache {
    far_rwlock lock;
    far_interval *tree;
    far_dlist kept; /* entries without an owner, oldest first */
    far_dlist owned;
    far_dlist invalid; /* entries that the monitor has unlisted, and that are yet to be dropped */
    uint64_t kept_entries;
    uint64_t kept_bytes;
    _Atomic size_t watched_entries; /* An entry counts until its watch has ended. */
    atomic_bool over_limit;
    far_mutex watch_lock; /* serializes calls to the monitor; taken before `lock` */
    _Alignas(FAR_CACHE_LINE) struct kind_counters counters[KINDS];
};

extern struct far_cache far_cache;

static inline entry *entry_at(far_interval *range)
{
    return FAR_CONTAINER(range, entry, range);
}

static inline far_cache_info *info_of(const entry *it)
{
    return &far_cache.counters[it->registrar->kind].info;
}

/* An IPC handle pins nothing. */
static inline uint64_t pinned_bytes_of(const entry *it)
{
    return it->registrar->kind == FAR_CACHE_CUDA_IPC ? 0 : it->registration.length;
}

static inline bool may_outlive(const entry *it)
{
    return !it->registrar->exclusive && atomic_load(&it->state) == READY &&
           (it->watched || (it->buffer_id && !it->registration.holds_memory));
}

/* These calls take and release the write lock. Entries that are unlisted in between go on
 * `dropped`, and are dropped after the unlock. far_cache_unlock returns whether there were any. */
void far_cache_lock(far_dlist *dropped);
bool far_cache_unlock(far_dlist *dropped);

/* Call these with the write lock held. */
void far_cache_list(entry *it, far_cache_owner *owner);
void far_cache_unlist(entry *it, far_dlist *dropped);
void far_cache_invalidate(entry *it, far_dlist *dropped);

/* Call these without the lock. */
void far_cache_drop(entry *it);
/* Starts watching a listed entry that has `watched` set, and clears that flag on failure. */
void far_cache_watch(entry *it);
bool far_cache_may_keep(uint64_t bytes);

#endif
