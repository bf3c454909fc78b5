/* Epochs and flushes. farcopy allows any operation at any time, so epochs are tracked only to pair
 * the calls and to report MPI_ERR_RMA_SYNC. */
#include "window.h"

#include <stdlib.h>

static inline int finish(const far_mpi_window *window, far_status status)
{
    return far_mpi_finish(window, status, MPI_ERR_RMA_SYNC);
}

/* The same for a call that a program may repeat until another rank has acted. That rank may in turn
 * be waiting for a write that the program has not flushed, as in the queue of an MCS lock. farcopy
 * may hold such a write back, so a thread that seems to poll flushes the whole window. */
static inline int finish_poll(const far_mpi_window *window, far_status status)
{
    enum { POLLS_BEFORE_FLUSH = 8 };
    FAR_MPI_TRY(finish(window, status));
    if (FAR_UNLIKELY(far_mpi_progress_sometimes() ||
                     ++far_mpi_polls.since_write == POLLS_BEFORE_FLUSH))
        return finish(window, far_window_flush(window->window, FAR_ALL_RANKS));
    return MPI_SUCCESS;
}

/* ---- Fences ---- */

FAR_MPI_DEFINE(Win_fence)(int assertions, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_fence, assertions, win);
    atomic_store_explicit(&window->fenced, !(assertions & MPI_MODE_NOSUCCEED),
                          memory_order_relaxed);
    return finish_poll(window, far_window_fence(window->window));
}

/* ---- Locks ---- */

/* The latest lock may be deferred, so that it shares a round trip with its operations. No other is:
 * a program avoids deadlock by the order in which it asks for locks, so they are taken in that
 * order. Under MPI_THREAD_MULTIPLE none is, or one thread's flush could wait for another's lock. */
static struct {
    const far_mpi_window *window; /* null if that lock is known to be taken or given up */
    int rank;
} deferred;

void far_mpi_locks_forget(const far_mpi_window *window)
{
    if (deferred.window == window)
        deferred.window = NULL;
}

static int take_deferred_lock(void)
{
    const far_mpi_window *window = deferred.window;
    if (!window)
        return MPI_SUCCESS;
    deferred.window = NULL;
    return finish(window, far_window_flush(window->window, (uint32_t)deferred.rank));
}

static int lock_rank(const far_mpi_window *window, int rank, far_lock_mode mode)
{
    if (window->threaded)
        return finish(window, far_window_lock(window->window, (uint32_t)rank, mode));
    FAR_MPI_TRY(take_deferred_lock());
    FAR_MPI_TRY(finish(window, far_window_lock_deferred(window->window, (uint32_t)rank, mode)));
    deferred.window = window;
    deferred.rank = rank;
    return MPI_SUCCESS;
}

static enum far_mpi_lock lock_for(int assertions)
{
    return assertions & MPI_MODE_NOCHECK ? FAR_MPI_UNCHECKED : FAR_MPI_LOCKED;
}

FAR_MPI_DEFINE(Win_lock)(int type, int rank, int assertions, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_lock, type, rank, assertions, win);
    if (type != MPI_LOCK_SHARED && type != MPI_LOCK_EXCLUSIVE)
        return far_mpi_raise(window, MPI_ERR_LOCKTYPE, "%d is not a type of lock", type);
    if (rank == MPI_PROC_NULL)
        return MPI_SUCCESS;
    FAR_MPI_TRY(far_mpi_check_rank(window, rank));
    far_mpi_target *target = &window->targets[rank];
    if (target->lock || window->lock_all)
        return far_mpi_raise(window, MPI_ERR_RMA_SYNC, "rank %d is locked already", rank);
    enum far_mpi_lock lock = lock_for(assertions);
    far_lock_mode mode = type == MPI_LOCK_SHARED ? FAR_LOCK_SHARED : FAR_LOCK_EXCLUSIVE;
    if (lock == FAR_MPI_LOCKED)
        FAR_MPI_TRY(lock_rank(window, rank, mode));
    atomic_store_explicit(&target->lock, lock, memory_order_relaxed);
    return MPI_SUCCESS;
}

FAR_MPI_DEFINE(Win_unlock)(int rank, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_unlock, rank, win);
    if (rank == MPI_PROC_NULL)
        return MPI_SUCCESS;
    FAR_MPI_TRY(far_mpi_check_rank(window, rank));
    far_mpi_target *target = &window->targets[rank];
    enum far_mpi_lock lock = target->lock;
    if (!lock)
        return far_mpi_raise(window, MPI_ERR_RMA_SYNC, "rank %d is not locked", rank);
    atomic_store_explicit(&target->lock, FAR_MPI_UNLOCKED, memory_order_relaxed);
    if (deferred.rank == rank)
        far_mpi_locks_forget(window);
    return finish_poll(window, lock == FAR_MPI_LOCKED
                                   ? far_window_unlock(window->window, (uint32_t)rank)
                                   : far_window_flush(window->window, (uint32_t)rank));
}

FAR_MPI_DEFINE(Win_lock_all)(int assertions, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_lock_all, assertions, win);
    if (window->lock_all)
        return far_mpi_raise(window, MPI_ERR_RMA_SYNC, "all ranks are locked already");
    for (int rank = 0; rank < window->size; rank++)
        if (window->targets[rank].lock)
            return far_mpi_raise(window, MPI_ERR_RMA_SYNC, "rank %d is locked already", rank);
    enum far_mpi_lock lock = lock_for(assertions);
    if (lock == FAR_MPI_LOCKED) {
        FAR_MPI_TRY(take_deferred_lock());
        FAR_MPI_TRY(finish(window, far_window_lock_all(window->window)));
    }
    window->lock_all = lock;
    return MPI_SUCCESS;
}

FAR_MPI_DEFINE(Win_unlock_all)(MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_unlock_all, win);
    enum far_mpi_lock lock = atomic_exchange(&window->lock_all, FAR_MPI_UNLOCKED);
    if (!lock)
        return far_mpi_raise(window, MPI_ERR_RMA_SYNC, "MPI_Win_lock_all has not been called");
    return finish_poll(window, lock == FAR_MPI_LOCKED
                                   ? far_window_unlock_all(window->window)
                                   : far_window_flush(window->window, FAR_ALL_RANKS));
}

/* ---- Flushes ---- */

FAR_MPI_DEFINE(Win_flush)(int rank, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_flush, rank, win);
    if (rank == MPI_PROC_NULL)
        return MPI_SUCCESS;
    FAR_MPI_TRY(far_mpi_check_rank(window, rank));
    return finish_poll(window, far_window_flush(window->window, (uint32_t)rank));
}

FAR_MPI_DEFINE(Win_flush_local)(int rank, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_flush_local, rank, win);
    if (rank == MPI_PROC_NULL)
        return MPI_SUCCESS;
    FAR_MPI_TRY(far_mpi_check_rank(window, rank));
    return finish_poll(window, far_window_flush_local(window->window, (uint32_t)rank));
}

FAR_MPI_DEFINE(Win_flush_all)(MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_flush_all, win);
    return finish_poll(window, far_window_flush(window->window, FAR_ALL_RANKS));
}

FAR_MPI_DEFINE(Win_flush_local_all)(MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_flush_local_all, win);
    return finish_poll(window, far_window_flush_local(window->window, FAR_ALL_RANKS));
}

FAR_MPI_DEFINE(Win_sync)(MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_sync, win);
    far_mpi_serve();
    atomic_thread_fence(memory_order_seq_cst);
    return finish_poll(window, FAR_OK);
}

/* ---- Post, start, complete and wait ---- */

typedef far_status open_function(far_window *window, const uint32_t *ranks, uint32_t count,
                                 uint32_t flags);

/* `ranks` has room for twice the `count` members of the group. */
static int open_with(const far_mpi_window *window, open_function *open, MPI_Group group,
                     int assertions, int *ranks, int count)
{
    int *members = ranks + count;
    for (int i = 0; i < count; i++)
        members[i] = i;
    if (count)
        FAR_MPI_TRY(PMPI_Group_translate_ranks(group, count, members, window->group, ranks));
    for (int i = 0; i < count; i++)
        if (ranks[i] == MPI_UNDEFINED)
            return far_mpi_raise(window, MPI_ERR_GROUP, "member %d of the group is not in it", i);
    return finish(window, open(window->window, (const uint32_t *)ranks, (uint32_t)count,
                               assertions & MPI_MODE_NOCHECK ? FAR_EPOCH_NO_CHECK : 0));
}

static int open_epoch(const far_mpi_window *window, open_function *open, MPI_Group group,
                      int assertions)
{
    enum { FEW = 32 };
    if (group == MPI_GROUP_NULL)
        return far_mpi_raise(window, MPI_ERR_GROUP, "the group is null");
    int count = 0;
    FAR_MPI_TRY(PMPI_Group_size(group, &count));
    int few[2 * FEW];
    int *ranks = count <= FEW ? few : calloc((size_t)count, 2 * sizeof *ranks);
    if (!ranks)
        return finish(window, FAR_FAIL_MEMORY("an epoch"));
    int code = open_with(window, open, group, assertions, ranks, count);
    if (ranks != few)
        free(ranks);
    return code;
}

FAR_MPI_DEFINE(Win_post)(MPI_Group group, int assertions, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_post, group, assertions, win);
    return open_epoch(window, far_window_post, group, assertions);
}

FAR_MPI_DEFINE(Win_start)(MPI_Group group, int assertions, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_start, group, assertions, win);
    FAR_MPI_TRY(open_epoch(window, far_window_start, group, assertions));
    atomic_store_explicit(&window->started, true, memory_order_relaxed);
    return MPI_SUCCESS;
}

FAR_MPI_DEFINE(Win_complete)(MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_complete, win);
    atomic_store_explicit(&window->started, false, memory_order_relaxed);
    return finish_poll(window, far_window_complete(window->window));
}

FAR_MPI_DEFINE(Win_wait)(MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Win_wait, win);
    return finish_poll(window, far_window_wait(window->window, FAR_FOREVER));
}

FAR_MPI_DEFINE(Win_test)(MPI_Win win, int *flag)
{
    FAR_MPI_FIND_OR_PASS(win, Win_test, win, flag);
    if (!flag)
        return far_mpi_raise(window, MPI_ERR_ARG, "the flag is null");
    far_status status = far_window_wait(window->window, 0);
    *flag = status != FAR_PENDING;
    if (*flag)
        return finish(window, status);
    far_mpi_progress();
    return MPI_SUCCESS;
}
