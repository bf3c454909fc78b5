/* Maps each target's part of a window, and maps it again when its connection has ended.
 *
 * Threads reach a target's first mapping with no lock, so that mapping lasts as long as the window.
 * They reach a later mapping under a read lock, which they hold until they have entered the
 * mapping. That costs two more atomic instructions, and lets a later mapping be closed when it is
 * replaced. */
#include "window/window.h"

static far_aperture *open_aperture(far_window *window, uint32_t rank)
{
    far_target *target = &window->targets[rank];
    far_aperture *made = NULL;
    far_status status = far_aperture_open(window->group->members[rank].peer, &target->view, &made);
    if (status == FAR_ERR_NO_PATH || status == FAR_ERR_STALE || status == FAR_ERR_CLOSED)
        atomic_store_explicit(&target->distant, true, memory_order_relaxed);
    return made;
}

/* Returns the mapping that the caller must close, if any: the replaced one, or `made` if unused. */
static far_aperture *install(far_target *target, far_aperture *made)
{
    far_aperture *earlier = target->later;
    if (!target->first) {
        target->first = made;
        atomic_store_explicit(&target->aperture, made, memory_order_release);
        return NULL;
    }
    if (earlier ? !far_aperture_is_vacated(earlier) : !far_aperture_has_ended(target->first))
        return made;
    atomic_store_explicit(&target->aperture, NULL, memory_order_relaxed);
    target->later = made;
    return earlier;
}

/* Sets `*wanted` if the target has no mapping, or the mapping's connection has ended. */
static far_aperture *enter_newest(far_window *window, far_target *target, unsigned worker,
                                  bool *wanted)
{
    far_read_lock(&window->apertures);
    far_aperture *aperture = target->later ? target->later : target->first;
    bool entered = aperture && far_aperture_enter(aperture, worker);
    *wanted = !entered && (!aperture || far_aperture_has_ended(aperture));
    far_read_unlock(&window->apertures);
    return entered ? aperture : NULL;
}

far_aperture *far_target_enter_slowly(far_window *window, uint32_t rank, unsigned worker)
{
    far_target *target = &window->targets[rank];
    bool wanted;
    far_aperture *aperture = enter_newest(window, target, worker, &wanted);
    if (!wanted || !(aperture = open_aperture(window, rank)))
        return aperture;
    far_write_lock(&window->apertures);
    aperture = install(target, aperture);
    far_write_unlock(&window->apertures);
    far_aperture_close(aperture);
    return enter_newest(window, target, worker, &wanted);
}

bool far_target_is_direct(far_window *window, uint32_t rank)
{
    unsigned worker = far_worker_number();
    bool wanted;
    far_aperture *aperture = enter_newest(window, &window->targets[rank], worker, &wanted);
    if (aperture)
        far_aperture_leave(aperture, worker);
    return aperture != NULL;
}

void far_target_close(far_target *target)
{
    far_aperture_close(target->first);
    far_aperture_close(target->later);
}
