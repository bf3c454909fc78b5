/* Maps each target's part of a window, and maps it again when its connection has ended.
 *
 * Threads reach a target's first mapping with no lock, so that mapping lasts as long as the window.
 * They reach a later mapping under a read lock, which they hold until they have entered the
 * mapping. That costs two more atomic instructions, and lets a later mapping be closed when it is
 * replaced. */
#include "window/window.h"

static far_mapped_window *open_mapping(far_window *window, uint32_t rank)
{
    far_target *target = &window->targets[rank];
    far_mapped_window *made = NULL;
    far_status status =
        far_mapped_window_open(window->group->members[rank].peer, &target->view, &made);
    if (status == FAR_ERR_NO_PATH || status == FAR_ERR_STALE || status == FAR_ERR_CLOSED)
        atomic_store_explicit(&target->unmappable, true, memory_order_relaxed);
    return made;
}

/* Returns the mapping that the caller must close, if any: the replaced one, or `made` if unused. */
static far_mapped_window *install(far_target *target, far_mapped_window *made)
{
    far_mapped_window *earlier = target->later;
    if (!target->first) {
        target->first = made;
        atomic_store_explicit(&target->mapping, made, memory_order_release);
        return NULL;
    }
    if (earlier ? !far_mapped_window_is_drained(earlier)
                : !far_mapped_window_has_ended(target->first))
        return made;
    atomic_store_explicit(&target->mapping, NULL, memory_order_relaxed);
    target->later = made;
    return earlier;
}

/* Sets `*wanted` if the target has no mapping, or the mapping's connection has ended. */
static far_mapped_window *enter_newest(far_window *window, far_target *target, unsigned worker,
                                       bool *wanted)
{
    far_read_lock(&window->mappings_lock);
    far_mapped_window *mapping = target->later ? target->later : target->first;
    bool entered = mapping && far_mapped_window_enter(mapping, worker);
    *wanted = !entered && (!mapping || far_mapped_window_has_ended(mapping));
    far_read_unlock(&window->mappings_lock);
    return entered ? mapping : NULL;
}

far_mapped_window *far_target_enter_slow_path(far_window *window, uint32_t rank, unsigned worker)
{
    far_target *target = &window->targets[rank];
    bool wanted;
    far_mapped_window *mapping = enter_newest(window, target, worker, &wanted);
    if (!wanted || !(mapping = open_mapping(window, rank)))
        return mapping;
    far_write_lock(&window->mappings_lock);
    mapping = install(target, mapping);
    far_write_unlock(&window->mappings_lock);
    far_mapped_window_close(mapping);
    return enter_newest(window, target, worker, &wanted);
}

bool far_target_is_direct(far_window *window, uint32_t rank)
{
    unsigned worker = far_worker_number();
    bool wanted;
    far_mapped_window *mapping = enter_newest(window, &window->targets[rank], worker, &wanted);
    if (mapping)
        far_mapped_window_leave(mapping, worker);
    return mapping != NULL;
}

void far_target_close(far_target *target)
{
    far_mapped_window_close(target->first);
    far_mapped_window_close(target->later);
}
