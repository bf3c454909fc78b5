#include "window/board.h"

#include "window/window.h"

/* The state of one access to a rank's sync words. */
struct visit {
    far_aperture *aperture;
    unsigned worker;
};

/* Returns null if the rank has no sync words, they are not mapped, or the agent is closed. */
static far_board *enter(far_window *window, uint32_t rank, struct visit *visit)
{
    const far_target *target = &window->targets[rank];
    if (target->view.length == target->length || far_gate_closed(&window->hub->agent->open))
        return NULL;
    visit->worker = far_worker_number();
    visit->aperture = far_target_enter(window, rank, visit->worker);
    return visit->aperture ? (void *)(visit->aperture->address + far_board_offset(target->length))
                           : NULL;
}

/* Returns false if the window was released during the access, since its pages then read as zero. */
static bool leave(const struct visit *visit)
{
    bool stands = far_aperture_key_stands(visit->aperture);
    far_aperture_leave(visit->aperture, visit->worker);
    return stands;
}

/* ---- The lock ---- */

bool far_board_lock(far_window *window, uint32_t rank, far_lock_mode mode)
{
    struct visit visit;
    far_board *board = enter(window, rank, &visit);
    if (!board)
        return false;
    uint64_t vacant = 0;
    uint64_t ours = (window->group->rank + UINT64_C(1)) |
                    (mode == FAR_LOCK_EXCLUSIVE ? FAR_BOARD_EXCLUSIVE : 0);
    bool taken = atomic_compare_exchange_strong(&board->lock, &vacant, ours);
    return leave(&visit) && taken;
}

bool far_board_release(far_board *board, uint32_t holder)
{
    uint64_t seen = atomic_load(&board->lock);
    while ((seen & FAR_BOARD_HOLDER) == holder + UINT64_C(1))
        if (atomic_compare_exchange_weak(&board->lock, &seen, seen & FAR_BOARD_LINE))
            return true;
    return false;
}

bool far_board_unlock(far_window *window, uint32_t rank)
{
    struct visit visit;
    far_board *board = enter(window, rank, &visit);
    if (!board)
        return false;
    bool released = far_board_release(board, window->group->rank);
    (void)leave(&visit); /* once unlocked, the window may well be released */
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

bool far_board_signal(far_window *window, uint32_t rank, uint64_t step)
{
    struct visit visit;
    far_board *board = enter(window, rank, &visit);
    if (!board)
        return false;
    uint64_t before =
        atomic_exchange(&board->steps[step % FAR_COUNT(board->steps)], signalled(step));
    (void)leave(&visit); /* if the rank has given up, those who wait for it find out */
    return before != asleep(step);
}

bool far_board_is_signalled(const far_board *board, uint64_t step)
{
    return atomic_load(&board->steps[step % FAR_COUNT(board->steps)]) == signalled(step);
}

bool far_board_ask_for_mail(far_board *board, uint64_t step)
{
    return atomic_exchange(&board->steps[step % FAR_COUNT(board->steps)], asleep(step)) !=
           signalled(step);
}
