/* Maps each target's part and sync words, and maps them again when its connection has ended.
 *
 * Threads reach a region's first mapping with no lock, so that mapping lasts as long as the window.
 * They reach a later mapping under a read lock, which they hold until they have entered the
 * mapping. That costs two more atomic instructions, and lets a later mapping be closed when it is
 * replaced. */
#include "window/window.h"

static far_mapped_window *open_mapping(far_window *window, uint32_t rank, far_mapping *mapping)
{
    far_mapped_window *made = NULL;
    far_status status =
        far_mapped_window_open(window->group->members[rank].peer, &mapping->view, &made);
    if (status == FAR_ERR_NO_PATH || status == FAR_ERR_STALE || status == FAR_ERR_CLOSED)
        atomic_store_explicit(&mapping->unmappable, true, memory_order_relaxed);
    return made;
}

/* Returns the mapping that the caller must close, if any: the replaced one, or `made` if unused. */
static far_mapped_window *install(far_mapping *mapping, far_mapped_window *made)
{
    far_mapped_window *earlier = mapping->later;
    if (!mapping->first) {
        mapping->first = made;
        atomic_store_explicit(&mapping->current, made, memory_order_release);
        return NULL;
    }
    if (earlier ? !far_mapped_window_is_drained(earlier)
                : !far_mapped_window_has_ended(mapping->first))
        return made;
    atomic_store_explicit(&mapping->current, NULL, memory_order_relaxed);
    mapping->later = made;
    return earlier;
}

/* Sets `*wanted` if the region has no mapping, or the mapping's connection has ended. */
static far_mapped_window *enter_newest(far_window *window, far_mapping *mapping, unsigned worker,
                                       bool *wanted)
{
    far_read_lock(&window->mappings_lock);
    far_mapped_window *mapped = mapping->later ? mapping->later : mapping->first;
    bool entered = mapped && far_mapped_window_enter(mapped, worker);
    *wanted = !entered && (!mapped || far_mapped_window_has_ended(mapped));
    far_read_unlock(&window->mappings_lock);
    return entered ? mapped : NULL;
}

far_mapped_window *far_mapping_enter_slow_path(far_window *window, uint32_t rank,
                                               far_mapping *mapping, unsigned worker)
{
    bool wanted;
    far_mapped_window *mapped = enter_newest(window, mapping, worker, &wanted);
    if (!wanted || !(mapped = open_mapping(window, rank, mapping)))
        return mapped;
    far_write_lock(&window->mappings_lock);
    mapped = install(mapping, mapped);
    far_write_unlock(&window->mappings_lock);
    far_mapped_window_close(mapped);
    return enter_newest(window, mapping, worker, &wanted);
}

bool far_mapping_is_open(far_window *window, far_mapping *mapping)
{
    unsigned worker = far_worker_number();
    bool wanted;
    far_mapped_window *mapped = enter_newest(window, mapping, worker, &wanted);
    if (mapped)
        far_mapped_window_leave(mapped, worker);
    return mapped != NULL;
}

void far_mapping_close(far_mapping *mapping)
{
    far_mapped_window_close(mapping->first);
    far_mapped_window_close(mapping->later);
}
