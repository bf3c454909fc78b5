#include "window/sync_words.h"

#include "window/window.h"

/* The state of one access to a rank's sync words. */
struct access {
    far_mapped_window *mapping;
    bool counted;
    unsigned worker;
};

/* Returns null if the sync words are not mapped, or the agent is closed.
 *
 * A late store into the sync words harms none of the owner's bytes, so a revocation need not wait
 * for it. An access is therefore counted only where the count keeps the mapping from being closed.
 */
static inline far_sync_words *enter(far_window *window, uint32_t rank, struct access *access)
{
    far_mapping *mapping = &window->targets[rank].sync_words;
    if (far_gate_closed(&window->rma->agent->open))
        return NULL;
    far_mapped_window *first = atomic_load_explicit(&mapping->current, memory_order_acquire);
    *access = (struct access){.mapping = first};
    if (FAR_UNLIKELY(!first || !far_mapped_window_is_valid(first) ||
                     atomic_load(first->transfer_blocks))) {
        access->counted = true;
        access->worker = far_worker_number();
        access->mapping = far_mapping_enter(window, rank, mapping, access->worker);
    }
    far_rma_show_order();
    return access->mapping ? (void *)access->mapping->address : NULL;
}

/* Returns false if the window was released during the access, since nobody then heeds the words. */
static inline bool leave(const struct access *access)
{
    far_rma_show_order();
    bool valid = far_mapped_window_key_is_valid(access->mapping);
    if (access->counted)
        far_mapped_window_leave(access->mapping, access->worker);
    return valid;
}

/* ---- The lock ---- */

bool far_sync_lock(far_window *window, uint32_t rank, far_lock_mode mode)
{
    struct access access;
    far_sync_words *sync_words = enter(window, rank, &access);
    if (!sync_words)
        return false;
    uint64_t vacant = 0;
    uint64_t ours =
        (window->group->rank + UINT64_C(1)) | (mode == FAR_LOCK_EXCLUSIVE ? FAR_SYNC_EXCLUSIVE : 0);
    bool taken = atomic_compare_exchange_strong(&sync_words->lock, &vacant, ours);
    return leave(&access) && taken;
}

bool far_sync_release(far_sync_words *sync_words, uint32_t holder)
{
    far_rma_show_order();
    uint64_t seen = atomic_load(&sync_words->lock);
    while ((seen & FAR_SYNC_HOLDER) == holder + UINT64_C(1))
        if (atomic_compare_exchange_weak(&sync_words->lock, &seen, seen & FAR_SYNC_QUEUED))
            return true;
    return false;
}

bool far_sync_unlock(far_window *window, uint32_t rank)
{
    struct access access;
    far_sync_words *sync_words = enter(window, rank, &access);
    if (!sync_words)
        return false;
    bool released = far_sync_release(sync_words, window->group->rank);
    (void)leave(&access); /* once unlocked, the window may well be released */
    return released;
}

/* ---- Fence steps. Whichever rank swaps the word second sees the other rank's value ---- */

static uint64_t signalled(uint64_t step)
{
    return 2 * step + 2;
}

static uint64_t asleep(uint64_t step)
{
    return 2 * step + 3;
}

bool far_sync_signal(far_window *window, uint32_t rank, uint64_t step)
{
    struct access access;
    far_sync_words *sync_words = enter(window, rank, &access);
    if (!sync_words)
        return false;
    uint64_t before =
        atomic_exchange(&sync_words->steps[step % FAR_COUNT(sync_words->steps)], signalled(step));
    (void)leave(&access); /* if the rank has given up, those who wait for it find out */
    return before != asleep(step);
}

bool far_sync_is_signalled(const far_sync_words *sync_words, uint64_t step)
{
    uint64_t word = atomic_load(&sync_words->steps[step % FAR_COUNT(sync_words->steps)]);
    far_rma_show_order();
    return word == signalled(step);
}

bool far_sync_request_message(far_sync_words *sync_words, uint64_t step)
{
    uint64_t before =
        atomic_exchange(&sync_words->steps[step % FAR_COUNT(sync_words->steps)], asleep(step));
    far_rma_show_order();
    return before != signalled(step);
}

/* ---- Counts of signals, which wrap around ---- */

enum { OWNER_ASLEEP = 1 };

static bool has_reached(uint32_t word, uint32_t count)
{
    return (int32_t)(word - 2 * count) >= 0;
}

bool far_sync_send_count(far_window *window, uint32_t rank, far_signal signal, uint32_t count)
{
    struct access access;
    far_sync_words *sync_words = enter(window, rank, &access);
    if (!sync_words)
        return false;
    uint32_t before = atomic_exchange(&sync_words->counts[window->group->rank][signal], 2 * count);
    (void)leave(&access); /* if the rank has given up, those who wait for it find out */
    return !(before & OWNER_ASLEEP);
}

void far_sync_raise_count(far_sync_words *sync_words, uint32_t rank, far_signal signal,
                          uint32_t count)
{
    _Atomic uint32_t *word = &sync_words->counts[rank][signal];
    uint32_t seen = atomic_load(word);
    while (!has_reached(seen, count) && !atomic_compare_exchange_weak(word, &seen, 2 * count))
        continue;
}

bool far_sync_has_count(const far_sync_words *sync_words, uint32_t rank, far_signal signal,
                        uint32_t count)
{
    uint32_t word = atomic_load(&sync_words->counts[rank][signal]);
    far_rma_show_order();
    return has_reached(word, count);
}

void far_sync_request_call(far_sync_words *sync_words, uint32_t rank, far_signal signal)
{
    atomic_fetch_or(&sync_words->counts[rank][signal], OWNER_ASLEEP);
}
