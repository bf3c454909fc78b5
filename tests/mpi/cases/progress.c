/* Progress in both directions. A case that fails here hangs. */
#include "cases.h"

#include <stdatomic.h>

enum { MESSAGE_WORDS = 1 << 17 };

enum wait { FENCE, LOCK, START, WAIT, POLL_REMOTELY, POLL_LOCALLY, POLL_BY_REQUESTS, FREE, WAITS };

/* Rank 0's part: it waits in a one-sided call for something that rank 1 does. */
static void wait_for_rank_1(enum wait wait, struct window *window, MPI_Group other)
{
    MPI_Win win = window->win;
    int64_t word = 0;
    if (wait == LOCK) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, win);
        MPI_Get(&word, 1, MPI_INT64_T, 1, at(window, 1, 0), 1, MPI_INT64_T, win);
        MPI_Win_unlock(1, win);
    } else if (wait == START) {
        MPI_Win_start(other, 0, win);
        MPI_Win_complete(win);
    } else if (wait == WAIT) {
        MPI_Win_post(other, 0, win);
        MPI_Win_wait(win);
    } else if (wait == POLL_REMOTELY || wait == POLL_LOCALLY) {
        MPI_Win_lock_all(0, win);
        for (; wait == POLL_REMOTELY && !word; MPI_Win_flush(0, win))
            MPI_Fetch_and_op(NULL, &word, MPI_INT64_T, 0, at(window, 0, 0), MPI_NO_OP, win);
        while (!atomic_load((_Atomic int64_t *)window->words))
            MPI_Win_sync(win);
        MPI_Win_unlock_all(win);
    } else if (wait == POLL_BY_REQUESTS) {
        MPI_Request request;
        MPI_Win_lock_all(0, win);
        for (; !word; MPI_Wait(&request, MPI_STATUS_IGNORE))
            MPI_Rget(&word, 1, MPI_INT64_T, 0, at(window, 0, 0), 1, MPI_INT64_T, win, &request);
        MPI_Win_unlock_all(win);
    }
}

static void release_rank_0(enum wait wait, struct window *window, MPI_Group other)
{
    MPI_Win win = window->win;
    int64_t one = 1;
    if (wait == LOCK) {
        MPI_Win_unlock(1, win);
    } else if (wait == START) {
        MPI_Win_post(other, 0, win);
        MPI_Win_wait(win);
    } else if (wait == WAIT) {
        MPI_Win_start(other, 0, win);
        MPI_Win_complete(win);
    } else if (wait == POLL_REMOTELY || wait == POLL_LOCALLY || wait == POLL_BY_REQUESTS) {
        MPI_Win_lock(MPI_LOCK_SHARED, 0, 0, win);
        MPI_Accumulate(&one, 1, MPI_INT64_T, 0, at(window, 0, 0), 1, MPI_INT64_T, MPI_SUM, win);
        MPI_Win_unlock(0, win);
    }
}

/* Rank 1 acts only after a synchronous send, which ends only if rank 0's MPI takes the message. */
static void messages_move_while_a_rank_waits(void)
{
    int64_t *message = calloc(MESSAGE_WORDS, sizeof *message);
    MPI_Group world;
    MPI_Group other;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, (int[]){!rank}, &other);
    for (enum wait wait = 0; wait < WAITS; wait++) {
        struct window window = window_open(MPI_COMM_WORLD, 1);
        MPI_Request request = MPI_REQUEST_NULL;
        if (rank == 1 && wait == LOCK)
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window.win);
        MPI_Barrier(MPI_COMM_WORLD);
        if (rank == 0) {
            MPI_Irecv(message, MESSAGE_WORDS, MPI_INT64_T, 1, 0, MPI_COMM_WORLD, &request);
            wait_for_rank_1(wait, &window, other);
        } else if (rank == 1) {
            MPI_Ssend(message, MESSAGE_WORDS, MPI_INT64_T, 0, 0, MPI_COMM_WORLD);
            release_rank_0(wait, &window, other);
        }
        if (wait == FENCE)
            MPI_Win_fence(0, window.win);
        window_close(&window);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Group_free(&world);
    MPI_Group_free(&other);
    free(message);
}

/* Rank 1 is first inside MPI_Recv, and then in a loop that calls nothing at all. */
static void the_target_need_not_call(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    for (int64_t round = 1; rank == 0 && round <= 2; round++) {
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window.win);
        MPI_Accumulate(&round, 1, MPI_INT64_T, 1, at(&window, 1, 0), 1, MPI_INT64_T, MPI_SUM,
                       window.win);
        MPI_Win_unlock(1, window.win);
        if (round == 1)
            MPI_Ssend(NULL, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
    }
    if (rank == 1)
        MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    while (rank == 1 && atomic_load((_Atomic int64_t *)window.words) != 3)
        continue;
    window_close(&window);
}

/* Each rank waits for a write that its neighbour never flushes, as in mpi4py's mutex. */
static void writes_arrive_while_their_origin_polls(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    const int64_t one = 1;
    MPI_Win_lock_all(0, window.win);
    for (int i = 0; i < 3; i++)
        MPI_Accumulate(&one, 1, MPI_INT64_T, next, at(&window, next, 0), 1, MPI_INT64_T, MPI_SUM,
                       window.win);
    while (atomic_load((_Atomic int64_t *)window.words) != 3)
        MPI_Win_sync(window.win);
    MPI_Win_unlock_all(window.win);
    window_close(&window);
}

/* The origin completes its writes only locally, and then waits for a message that the target sends
 * once it has seen them. */
static void writes_arrive_while_their_origin_receives(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    const int64_t one = 1;
    MPI_Aint target = at(&window, 1, 0);
    MPI_Win_lock_all(0, window.win);
    for (int64_t round = 1; round <= 2; round++) {
        for (int i = 0; rank == 0 && i < 2; i++) {
            MPI_Request request = MPI_REQUEST_NULL;
            if (round == 1)
                MPI_Raccumulate(&one, 1, MPI_INT64_T, 1, target, 1, MPI_INT64_T, MPI_SUM,
                                window.win, &request);
            else
                MPI_Accumulate(&one, 1, MPI_INT64_T, 1, target, 1, MPI_INT64_T, MPI_SUM,
                               window.win);
            MPI_Wait(&request, MPI_STATUS_IGNORE);
        }
        if (round == 2)
            MPI_Win_flush_local(1, window.win);
        while (rank == 1 && atomic_load((_Atomic int64_t *)window.words) != 2 * round)
            MPI_Win_sync(window.win);
        MPI_Barrier(MPI_COMM_WORLD);
    }
    MPI_Win_unlock_all(window.win);
    window_close(&window);
}

const struct test_case progress_cases[] = {
    EVERY_FLAVOR(messages_move_while_a_rank_waits),
    EVERY_FLAVOR(the_target_need_not_call),
    EVERY_FLAVOR(writes_arrive_while_their_origin_polls),
    EVERY_FLAVOR(writes_arrive_while_their_origin_receives),
    {0},
};
