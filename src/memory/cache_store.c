#include "memory/cache_store.h"

#include "memory/cache_monitor.h"
#include "util/fork.h"

#include <farcopy/backend/sized.h>

#include <stdlib.h>

struct far_cache far_cache;

static _Atomic uint64_t most_entries = 4096;
static _Atomic uint64_t most_bytes = FAR_GIB;

static void reset(void)
{
    far_cache = (struct far_cache){.watch_lock = FAR_MUTEX_INIT};
    far_dlist_init(&far_cache.kept);
    far_dlist_init(&far_cache.owned);
    far_dlist_init(&far_cache.invalid);
    far_monitor_forget();
}

__attribute__((constructor)) static void prepare(void)
{
    reset();
    (void)pthread_atfork(NULL, NULL, reset); /* it fails only without memory, at start-up */
}

/* ---- Changes, under the write lock ---- */

static bool is_over_limit(void)
{
    return far_cache.kept_entries > most_entries || far_cache.kept_bytes > most_bytes;
}

/* `sign` is 1 or -1. */
static void count_kept(const entry *it, int sign)
{
    uint64_t bytes = (uint64_t)sign * pinned_bytes_of(it);
    far_cache.kept_entries += (uint64_t)sign;
    far_cache.kept_bytes += bytes;
    info_of(it)->kept_entries += (uint64_t)sign;
    info_of(it)->kept_bytes += bytes;
    atomic_store(&far_cache.over_limit, is_over_limit());
}

/* The reference that the listing held moves to `dropped`. */
void far_cache_unlist(entry *it, far_dlist *dropped)
{
    if (!it->listed)
        return;
    it->listed = false;
    if (!it->owner)
        count_kept(it, -1);
    far_dlist_remove(&it->node);
    far_dlist_append(dropped, &it->node);
}

static void leave_owner(entry *it)
{
    *it->link = it->sibling;
    if (it->sibling)
        it->sibling->link = it->link;
    far_cache_owner *owner = it->owner;
    it->owner = NULL;
    far_gate_leave(&owner->entries);
}

void far_cache_list(entry *it, far_cache_owner *owner)
{
    far_intervals_insert(&far_cache.tree, &it->range);
    it->listed = true;
    it->owner = owner;
    far_dlist_append(owner ? &far_cache.owned : &far_cache.kept, &it->node);
    far_cache.watched_entries += it->watched;
    info_of(it)->misses++;
    if (!owner) {
        count_kept(it, 1);
        return;
    }
    (void)far_gate_enter(&owner->entries); /* The gate is open until far_cache_disown. */
    it->sibling = owner->first;
    it->link = &owner->first;
    if (it->sibling)
        it->sibling->link = &it->sibling;
    owner->first = it;
}

/* Unlists the oldest idle entry of `list`, and gives recently used entries a second chance. Returns
 * the entry's length, or 0 if no entry is idle. */
static uint64_t evict_one(far_dlist *list, far_dlist *dropped)
{
    far_dlist passed;
    far_dlist_init(&passed);
    entry *victim = NULL;
    for (int round = 0; round < 2 && !victim; round++) {
        far_dlist *node;
        while (!victim && (node = far_dlist_pop(list))) {
            entry *it = FAR_CONTAINER(node, entry, node);
            if (!atomic_exchange_explicit(&it->used, false, memory_order_relaxed) &&
                atomic_load(&it->refs) == 1)
                victim = it;
            far_dlist_append(&passed, node);
        }
        while ((node = far_dlist_pop(&passed)))
            far_dlist_append(list, node);
    }
    if (!victim)
        return 0;
    info_of(victim)->evictions++;
    far_cache_unlist(victim, dropped);
    return victim->registration.length;
}

void far_cache_invalidate(entry *it, far_dlist *dropped)
{
    info_of(it)->invalidations += it->listed;
    far_cache_unlist(it, dropped);
}

static void set_unwatched(entry *it)
{
    far_cache.watched_entries -= it->watched;
    it->watched = false;
}

/* An address that was unmapped may be in use for other memory by now, so its entries must not end
 * the watch on it later. */
static void memory_changed(uint64_t start, uint64_t end, bool unmapped)
{
    FAR_INTERVALS_EACH (range, far_cache.tree, far_overlapping(start, end)) {
        entry *it = entry_at(range);
        if (it->watched)
            far_cache_invalidate(it, &far_cache.invalid);
        if (unmapped)
            set_unwatched(it);
    }
}

/* ---- The end of an entry ---- */

/* Stops watching those of the entry's pages that no other watched entry covers. */
static void unwatch(const entry *it)
{
    far_lock(&far_cache.watch_lock);
    for (uint64_t at = it->range.start; at < it->range.end;) {
        uint64_t gap_end = it->range.end;
        uint64_t next = it->range.end;
        far_read_lock(&far_cache.lock);
        FAR_INTERVALS_EACH (range, far_cache.tree, far_overlapping(at, it->range.end))
            if (entry_at(range)->watched) {
                gap_end = range->start;
                next = range->end;
                break;
            }
        far_read_unlock(&far_cache.lock);
        if (at < gap_end)
            far_monitor_unwatch(at, gap_end);
        at = next;
    }
    far_cache.watched_entries--;
    far_unlock(&far_cache.watch_lock);
}

void far_cache_drop(entry *it)
{
    if (!far_refs_drop(&it->refs))
        return;
    far_registrar *registrar = it->registrar;
    bool pinned = atomic_load_explicit(&it->state, memory_order_relaxed) == READY;
    if (pinned)
        registrar->unpin(registrar, &it->registration);

    far_write_lock(&far_cache.lock);
    bool watched = it->watched;
    far_intervals_remove(&far_cache.tree, &it->range);
    info_of(it)->entries -= pinned;
    info_of(it)->bytes -= pinned ? pinned_bytes_of(it) : 0;
    if (it->owner)
        leave_owner(it);
    far_write_unlock(&far_cache.lock);
    if (watched)
        unwatch(it);
    free(it->refusal);
    free(it);
    far_gate_leave(&registrar->entries);
}

void far_cache_lock(far_dlist *dropped)
{
    far_dlist_init(dropped);
    far_write_lock(&far_cache.lock);
    for (far_dlist *node; (node = far_dlist_pop(&far_cache.invalid));)
        far_dlist_append(dropped, node);
}

bool far_cache_unlock(far_dlist *dropped)
{
    while (is_over_limit() && evict_one(&far_cache.kept, dropped))
        continue;
    far_write_unlock(&far_cache.lock);
    bool any = !far_dlist_empty(dropped);
    for (far_dlist *node; (node = far_dlist_pop(dropped));)
        far_cache_drop(FAR_CONTAINER(node, entry, node));
    return any;
}

static void clean_up(void)
{
    far_dlist dropped;
    far_cache_lock(&dropped);
    far_cache_unlock(&dropped);
}

/* The reference is dropped before `over_limit` is loaded, and eviction sets `over_limit` before it
 * looks for idle entries. One of the two threads therefore finds the idle entry. */
void far_cache_release(far_registration *registration)
{
    if (!registration)
        return;
    far_cache_drop(FAR_CONTAINER(registration, entry, registration));
    if (FAR_UNLIKELY(atomic_load(&far_cache.over_limit)))
        clean_up();
}

void far_cache_disown(far_cache_owner *owner)
{
    if (!far_cache_owns_any(owner))
        return;
    (void)far_gate_close(&owner->pinning);
    far_gate_drain(&owner->pinning);
    far_dlist dropped;
    far_cache_lock(&dropped);
    for (entry *it = owner->first, *next; it; it = next) {
        next = it->sibling;
        if (!may_outlive(it) || pinned_bytes_of(it) > most_bytes)
            far_cache_unlist(it, &dropped);
        if (!it->registrar->exclusive)
            leave_owner(it);
        if (it->listed) {
            far_dlist_remove(&it->node);
            far_dlist_append(&far_cache.kept, &it->node);
            count_kept(it, 1);
        }
    }
    far_cache_unlock(&dropped);
    (void)far_gate_close(&owner->entries);
    far_gate_drain(&owner->entries);
}

/* Unlists all entries of `registrar`, or with null the idle entries of all registrars. */
static void unlist_all(const far_registrar *registrar)
{
    far_dlist dropped;
    far_cache_lock(&dropped);
    FAR_INTERVALS_EACH (range, far_cache.tree, far_overlapping(0, UINT64_MAX)) {
        entry *it = entry_at(range);
        if (registrar ? it->registrar == registrar : atomic_load(&it->refs) == 1)
            far_cache_unlist(it, &dropped);
    }
    far_cache_unlock(&dropped);
}

/* Joining the cleanup thread under the mutex cannot deadlock: while nothing is watched, that thread
 * does not take the mutex. */
static void stop_monitor_if_idle(void)
{
    far_lock(&far_cache.watch_lock);
    if (far_cache.watched_entries == 0)
        far_monitor_stop();
    far_unlock(&far_cache.watch_lock);
}

void far_cache_close(far_registrar *registrar)
{
    unlist_all(registrar);
    (void)far_gate_close(&registrar->entries);
    far_gate_drain(&registrar->entries);
    stop_monitor_if_idle();
}

bool far_cache_make_room(uint64_t bytes, bool spare_owned)
{
    far_dlist dropped;
    far_cache_lock(&dropped);
    for (uint64_t freed = 0, more = 1; more && freed < bytes; freed += more) {
        more = evict_one(&far_cache.kept, &dropped);
        if (!more && !spare_owned)
            more = evict_one(&far_cache.owned, &dropped);
    }
    return far_cache_unlock(&dropped);
}

void far_cache_watch(entry *it)
{
    static const far_monitor_client client = {&far_cache.lock, memory_changed, clean_up};
    far_lock(&far_cache.watch_lock);
    bool started =
        far_fork_prepare() == FAR_OK && far_monitor_watch(&client, it->range.start, it->range.end);
    far_unlock(&far_cache.watch_lock);
    if (started)
        return;
    far_write_lock(&far_cache.lock);
    set_unwatched(it);
    far_write_unlock(&far_cache.lock);
}

bool far_cache_may_keep(uint64_t bytes)
{
    return most_entries && bytes <= most_bytes;
}

/* ---- Settings and counters ---- */

void far_cache_configure(uint64_t entries, uint64_t bytes)
{
    if (entries)
        most_entries = entries == FAR_OFF ? 0 : entries;
    if (bytes)
        most_bytes = bytes == FAR_OFF ? 0 : bytes;
    clean_up();
}

far_status far_cache_flush(void)
{
    unlist_all(NULL);
    stop_monitor_if_idle();
    return FAR_OK;
}

far_status far_cache_describe(far_cache_kind kind, far_cache_info *info)
{
    static const char *const names[KINDS] = {"all",      "verbs",  "host_pin",
                                             "cuda_ipc", "cufile", "gdrcopy"};
    FAR_REQUIRE(info);
    if ((unsigned)kind >= KINDS)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "%d is not a kind of registration", (int)kind);
    far_cache_info sum = {.name = names[kind]};
    far_read_lock(&far_cache.lock);
    for (unsigned i = kind; i <= (kind == FAR_CACHE_ALL ? KINDS - 1 : kind); i++) {
        const far_cache_info *part = &far_cache.counters[i].info;
        sum.hits += atomic_load_explicit(&far_cache.counters[i].hits, memory_order_relaxed);
        sum.misses += part->misses;
        sum.evictions += part->evictions;
        sum.invalidations += part->invalidations;
        sum.entries += part->entries;
        sum.bytes += part->bytes;
        sum.kept_entries += part->kept_entries;
        sum.kept_bytes += part->kept_bytes;
    }
    far_read_unlock(&far_cache.lock);
    return far_sized_write(info, &sum, sizeof sum, "far_cache_info");
}
