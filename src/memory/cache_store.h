/* The cache's entries and their lifetimes. cache.c looks them up and makes them. */
#ifndef FAR_MEMORY_CACHE_STORE_H
#define FAR_MEMORY_CACHE_STORE_H

#include "base/chain.h"
#include "base/intervals.h"
#include "base/rwlock.h"
#include "memory/cache.h"

enum { KINDS = FAR_CACHE_GDRCOPY + 1 };
enum state { PINNING, READY, REFUSED, FAILED };

/* An entry is in the tree from before it is pinned until it has been unpinned. Lookups find it only
 * while it is listed, which counts as a reference. */
typedef struct far_cache_entry {
    far_registration registration;
    far_registrar *registrar;
    far_interval range;
    uint64_t buffer_id; /* or 0 */
    bool stamped;       /* it is of GPU memory that may be mapped anew under its owner */
    uint64_t stamp;
    far_refs refs;
    _Atomic uint32_t state; /* the release that leaves PINNING publishes what `pin` did */
    atomic_bool used;       /* since eviction last looked at it */
    char *refusal;

    /* Under the lock. */
    bool listed;
    bool watched;
    far_chain node; /* while listed, in `kept` or `owned`; then on its way to being dropped */
    far_cache_owner *owner;
    struct far_cache_entry *sibling;
    struct far_cache_entry **link; /* what points at it among the owner's */
} entry;

struct tally {
    _Atomic uint64_t hits;
    far_cache_info info; /* the rest, under the lock */
};

/* No holder of `lock` allocates, frees or calls a driver: see cache_monitor.h. For the same reason
 * forks are not kept out, and a child starts from nothing instead. */
struct far_cache {
    far_rwlock lock;
    far_interval *tree;
    far_chain kept; /* oldest first */
    far_chain owned;
    far_chain invalid; /* unlisted by the monitor, and yet to be dropped */
    uint64_t kept_entries;
    uint64_t kept_bytes;
    _Atomic size_t watched_entries; /* each counts until its watch has ended */
    atomic_bool overfull;
    far_mutex watching; /* around the monitor's calls; taken before `lock` */
    _Alignas(FAR_CACHE_LINE) struct tally tallies[KINDS];
};

extern struct far_cache far_cache;

static inline entry *entry_at(far_interval *range)
{
    return FAR_CONTAINER(range, entry, range);
}

static inline far_cache_info *info_of(const entry *it)
{
    return &far_cache.tallies[it->registrar->kind].info;
}

/* An IPC handle pins nothing. */
static inline uint64_t weight_of(const entry *it)
{
    return it->registrar->kind == FAR_CACHE_CUDA_IPC ? 0 : it->registration.length;
}

static inline bool may_outlive(const entry *it)
{
    return !it->registrar->exclusive && atomic_load(&it->state) == READY &&
           (it->watched || (it->buffer_id && !it->registration.holds_memory));
}

/* Take and leave the write lock. Entries that are unlisted in between go on `dropped`, and are
 * unpinned after it. Leaving says whether there were any. */
void far_cache_lock(far_chain *dropped);
bool far_cache_unlock(far_chain *dropped);

/* Under the write lock. */
void far_cache_list(entry *it, far_cache_owner *owner);
void far_cache_unlist(entry *it, far_chain *dropped);
void far_cache_invalidate(entry *it, far_chain *dropped);

/* Without the lock. */
void far_cache_drop(entry *it);
void far_cache_watch(entry *it); /* one that is listed as `watched`, which it may clear */
bool far_cache_may_keep(uint64_t bytes);

#endif
