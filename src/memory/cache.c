/* Lookups in the registration cache, and the creation of entries on a miss. */
#include "memory/cache.h"

#include "memory/cache_monitor.h"
#include "memory/cache_store.h"

#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/parse.h>

#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* ---- Lookups ---- */

/* Evidence about the memory that is at the address now. An entry without an owner is a hit only if
 * this evidence shows that the entry is current. */
struct evidence {
    bool caught_up;
    uint64_t buffer_id;
    bool wanted; /* whether an entry was skipped for lack of evidence */
};

static entry *look_up(const far_registrar *registrar, const far_cache_request *request,
                      struct evidence *evidence)
{
    FAR_INTERVALS_EACH (range, far_cache.tree,
                        far_covering(request->address, request->address + request->length)) {
        entry *it = entry_at(range);
        if (it->registrar != registrar || !it->listed ||
            it->registration.device != request->device ||
            (request->writable && !it->registration.writable))
            continue;
        if (it->owner ||
            (it->buffer_id ? it->buffer_id == evidence->buffer_id : evidence->caught_up)) {
            far_refs_hold(&it->refs);
            return it;
        }
        evidence->wanted = true;
    }
    return NULL;
}

/* Turns a held entry into a hit, and first waits if another thread is still pinning it. If that pin
 * fails, returns the remembered refusal or a miss. */
static far_status await_pin(entry *it, far_registration **registration)
{
    uint32_t state;
    while ((state = atomic_load_explicit(&it->state, memory_order_acquire)) == PINNING)
        far_futex_wait(&it->state, PINNING, FAR_FOREVER);
    if (FAR_UNLIKELY(state != READY)) {
        far_status status =
            state == REFUSED ? FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s", it->refusal) : FAR_ERR_NOT_FOUND;
        far_cache_drop(it);
        return status;
    }
    atomic_store_explicit(&it->used, true, memory_order_relaxed);
    atomic_fetch_add_explicit(&far_cache.counters[it->registrar->kind].hits, 1,
                              memory_order_relaxed);
    *registration = &it->registration;
    return FAR_OK;
}

static bool is_remapped(const entry *it)
{
    return it->stamped &&
           far_gpu_stamp(it->range.start, it->range.end - it->range.start) != it->stamp;
}

/* Invalidates the entry, and drops the caller's reference to it. */
static void forget_remapped(entry *it)
{
    far_dlist dropped;
    far_cache_lock(&dropped);
    far_cache_invalidate(it, &dropped);
    far_cache_unlock(&dropped);
    far_cache_drop(it);
}

static far_status find(const far_registrar *registrar, const far_cache_request *request,
                       struct evidence *evidence, bool may_wait, far_registration **registration)
{
    *evidence = (struct evidence){.caught_up = request->owner &&
                                               far_monitor_has_passed(request->owner->since)};
    far_read_lock(&far_cache.lock);
    entry *it = look_up(registrar, request, evidence);
    far_read_unlock(&far_cache.lock);
    if (!it && evidence->wanted) {
        if (request->device >= 0)
            evidence->buffer_id = far_gpu_buffer_of(request->address, request->length).id;
        else
            evidence->caught_up = far_monitor_catch_up();
        far_read_lock(&far_cache.lock);
        it = look_up(registrar, request, evidence);
        far_read_unlock(&far_cache.lock);
    }
    if (it && FAR_UNLIKELY(is_remapped(it))) {
        forget_remapped(it);
        return FAR_ERR_NOT_FOUND;
    }
    if (it && !may_wait && atomic_load(&it->state) == PINNING) {
        far_cache_drop(it);
        return FAR_ERR_BUSY;
    }
    return it ? await_pin(it, registration) : FAR_ERR_NOT_FOUND;
}

far_status far_cache_find(far_registrar *registrar, const far_cache_request *request,
                          far_registration **registration)
{
    struct evidence evidence;
    return find(registrar, request, &evidence, true, registration);
}

far_status far_cache_peek(far_registrar *registrar, const far_cache_request *request,
                          far_registration **registration)
{
    struct evidence evidence;
    return find(registrar, request, &evidence, false, registration);
}

/* ---- Misses ---- */

/* Unlists the entries that the new entry proves stale, and the idle exclusive entries that lie
 * within it. Returns FAR_PENDING if such an exclusive entry must be unpinned first, or if another
 * thread has evicted an entry of `owner` and is still unpinning it. */
static far_status remove_conflicts(const entry *made, const far_cache_owner *owner,
                                   far_dlist *dropped)
{
    far_status status = FAR_OK;
    FAR_INTERVALS_EACH (range, far_cache.tree,
                        far_overlapping(made->range.start, made->range.end)) {
        entry *it = entry_at(range);
        if (!it->owner && it->buffer_id && it->buffer_id != made->buffer_id)
            far_cache_invalidate(it, dropped);
        if (it->registrar != made->registrar || !it->registrar->exclusive)
            continue;
        if (!it->listed && owner && it->owner == owner)
            return FAR_PENDING;
        if (!it->listed || atomic_load(&it->refs) > 1 || range->start < made->range.start ||
            range->end > made->range.end)
            return FAR_ERR_UNSUPPORTED;
        info_of(it)->evictions++;
        far_cache_unlist(it, dropped);
        status = FAR_PENDING;
    }
    return status;
}

far_status far_cache_explain_limit(uint64_t bytes)
{
    struct rlimit limit;
    char allowed[32] = "unlimited";
    if (getrlimit(RLIMIT_MEMLOCK, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY)
        far_format_size(limit.rlim_cur, allowed, sizeof allowed);
    return FAR_FAIL(FAR_ERR_LIMIT,
                    "cannot pin %" PRIu64 " bytes with all that is unused evicted; the "
                    "locked-memory limit (RLIMIT_MEMLOCK, ulimit -l) is %s: %s",
                    bytes, allowed, far_last_error());
}

/* Registers the memory of a listed entry, and moves the entry out of the state PINNING. */
static far_status pin(entry *it, const far_cache_request *request, bool optional)
{
    far_status status;
    char cause[FAR_MESSAGE_BYTES];
    do {
        status = it->registrar->pin(it->registrar, &it->registration);
        if (status != FAR_OK) /* Unpinning other entries may overwrite the message. */
            (void)snprintf(cause, sizeof cause, "%s", far_last_error());
    } while (status == FAR_ERR_LIMIT && far_cache_make_room(it->registration.length, optional));
    if (status == FAR_ERR_UNSUPPORTED && request->owner && !optional)
        it->refusal = strdup(cause);

    far_dlist dropped;
    far_cache_lock(&dropped);
    atomic_store(&it->state, status == FAR_OK ? READY : it->refusal ? REFUSED : FAILED);
    info_of(it)->entries += status == FAR_OK;
    info_of(it)->bytes += status == FAR_OK ? pinned_bytes_of(it) : 0;
    if ((status != FAR_OK && !it->refusal) || (!it->owner && !may_outlive(it)))
        far_cache_unlist(it, &dropped);
    far_cache_unlock(&dropped);
    far_futex_wake(&it->state, INT32_MAX);
    if (status == FAR_OK)
        return FAR_OK;

    uint64_t bytes = it->registration.length;
    far_cache_drop(it);
    far_fail(status, "%s", cause);
    return status == FAR_ERR_LIMIT ? far_cache_explain_limit(bytes) : status;
}

/* Returns FAR_PENDING if the caller must try again. */
static far_status add(const entry *plan, const far_cache_request *request,
                      struct evidence *evidence, bool optional, far_registration **registration)
{
    entry *made = malloc(sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a registration");
    *made = *plan;
    made->range.start = made->registration.address;
    made->range.end = made->registration.address + made->registration.length;
    made->stamped = request->device >= 0 && !far_gpu_buffer_of(made->range.start, 1).id;
    if (made->stamped)
        made->stamp = far_gpu_stamp(made->range.start, made->registration.length);

    far_dlist dropped;
    far_cache_lock(&dropped);
    entry *earlier = look_up(plan->registrar, request, evidence);
    far_status status = earlier ? FAR_PENDING : remove_conflicts(made, request->owner, &dropped);
    if (status == FAR_OK) {
        /* The gate is open until far_cache_close. */
        (void)far_gate_enter(&made->registrar->entries);
        far_cache_list(made, request->owner);
    }
    far_cache_unlock(&dropped);
    if (status != FAR_OK)
        free(made);
    if (earlier) {
        status = await_pin(earlier, registration);
        return status == FAR_ERR_NOT_FOUND ? FAR_PENDING : status;
    }
    if (status == FAR_ERR_UNSUPPORTED)
        return FAR_FAIL(status, "it overlaps memory that is pinned for another region");
    FAR_TRY(status);

    if (plan->watched)
        far_cache_watch(made);
    FAR_TRY(pin(made, request, optional));
    *registration = &made->registration;
    return FAR_OK;
}

static far_status add_retrying(const entry *plan, const far_cache_request *request,
                               struct evidence *evidence, bool optional,
                               far_registration **registration)
{
    far_status status;
    while ((status = add(plan, request, evidence, optional, registration)) == FAR_PENDING)
        (void)sched_yield();
    return status;
}

far_status far_cache_acquire(far_registrar *registrar, const far_cache_request *request,
                             far_registration **registration)
{
    struct evidence evidence;
    far_status status = find(registrar, request, &evidence, true, registration);
    if (status != FAR_ERR_NOT_FOUND)
        return status;
    if (request->owner && request->owner->widen && !request->optional &&
        request->owner->widen(request->owner, registrar, registration) == FAR_OK)
        return FAR_OK;

    entry plan = {.registration = {.address = request->address,
                                   .length = request->length,
                                   .device = request->device,
                                   .writable = request->writable},
                  .registrar = registrar,
                  .refs = 2};
    if (!registrar->exclusive && request->device < 0) {
        uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
        plan.registration.address -= request->address % page;
        plan.registration.length = far_round_up(request->address % page + request->length, page);
        plan.watched = far_cache_may_keep(plan.registration.length);
    } else if (!registrar->exclusive) {
        /* A GPU allocation is freed as a whole, so an owner that keeps a part of it mapped keeps
         * all of it mapped. */
        far_gpu_buffer buffer = far_gpu_buffer_of(request->address, request->length);
        plan.buffer_id = evidence.buffer_id = buffer.id;
        entry whole = plan;
        whole.registration.address = buffer.address;
        whole.registration.length = buffer.length;
        if (buffer.length > request->length &&
            add_retrying(&whole, request, &evidence, true, registration) == FAR_OK)
            return FAR_OK;
    }
    return add_retrying(&plan, request, &evidence, request->optional, registration);
}
