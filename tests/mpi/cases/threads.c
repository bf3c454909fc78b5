/* Programs with MPI_THREAD_MULTIPLE. */
#include "cases.h"

#include <pthread.h>
#include <unistd.h>

enum { THREADS = 3, THREAD_ROUNDS = 30 };

struct worker {
    pthread_t thread;
    MPI_Comm comm;
    const struct window *common;
    MPI_Datatype type; /* all threads use it for the first time at once */
};

static void *work(void *argument)
{
    const struct worker *worker = argument;
    const int64_t ones[2] = {1, 1};
    int64_t last = -1;
    struct window own = window_open(worker->comm, 1);
    MPI_Win_lock_all(0, own.win);
    for (int i = 0; i < THREAD_ROUNDS; i++) {
        int64_t before[2];
        MPI_Request request;
        MPI_Rget_accumulate(ones, 2, MPI_INT64_T, before, 2, MPI_INT64_T, next,
                            at(worker->common, next, 0), 1, worker->type, MPI_SUM,
                            worker->common->win, &request);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        CHECK(before[0] > last);
        last = before[0];
        MPI_Fetch_and_op(ones, before, MPI_INT64_T, next, at(&own, next, 0), MPI_SUM, own.win);
        MPI_Win_flush(next, own.win);
        CHECK(before[0] == i);
    }
    MPI_Win_unlock_all(own.win);
    window_close(&own);
    return NULL;
}

static void threads_share_a_window(void)
{
    struct window common = window_open(MPI_COMM_WORLD, 3);
    struct worker workers[THREADS];
    MPI_Datatype type;
    MPI_Type_vector(2, 1, 2, MPI_INT64_T, &type);
    MPI_Type_commit(&type);
    MPI_Win_lock_all(0, common.win);
    for (int i = 0; i < THREADS; i++) {
        workers[i] = (struct worker){.common = &common, .type = type};
        MPI_Comm_dup(MPI_COMM_WORLD, &workers[i].comm);
    }
    for (int i = 0; i < THREADS; i++) {
        struct worker *worker = &workers[(i + rank) % THREADS]; /* in another order on each rank */
        CHECK(pthread_create(&worker->thread, NULL, work, worker) == 0);
    }
    for (int i = 0; i < THREADS; i++)
        pthread_join(workers[i].thread, NULL);
    for (int i = 0; i < THREADS; i++)
        MPI_Comm_free(&workers[i].comm);
    MPI_Win_unlock_all(common.win);
    synchronize(&common);
    CHECK(common.words[0] == THREADS * THREAD_ROUNDS && !common.words[1] &&
          common.words[2] == common.words[0]);
    MPI_Type_free(&type);
    window_close(&common);
}

static void *write_to_rank_1(void *argument)
{
    const struct window *window = argument;
    const int64_t one = 1;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window->win);
    MPI_Put(&one, 1, MPI_INT64_T, 1, at(window, 1, 0), 1, MPI_INT64_T, window->win);
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_unlock(1, window->win);
    return NULL;
}

/* Rank 1 keeps the lock that one thread of rank 0 has asked for until another has polled. */
static void a_thread_does_not_wait_for_the_lock_of_another(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    if (rank == 1)
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window.win);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 0) {
        pthread_t thread;
        CHECK(pthread_create(&thread, NULL, write_to_rank_1, &window) == 0);
        usleep(20000); /* lets the thread ask first, which only sharpens the case */
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, window.win);
        for (int i = 0; i < 1000; i++)
            MPI_Win_flush(0, window.win);
        MPI_Win_unlock(0, window.win);
        MPI_Send(NULL, 0, MPI_BYTE, 1, 0, MPI_COMM_WORLD);
        pthread_join(thread, NULL);
    } else {
        if (rank == 1) {
            MPI_Recv(NULL, 0, MPI_BYTE, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
            MPI_Win_unlock(1, window.win);
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
    synchronize(&window);
    CHECK(window.words[0] == (rank == 1));
    window_close(&window);
}

static void *ask_until_complete(void *request)
{
    for (int done = 0; !done;)
        MPI_Request_get_status(*(MPI_Request *)request, &done, MPI_STATUS_IGNORE);
    return NULL;
}

/* Unlike a test or a wait, this call leaves the request alone, so threads may make it together. */
static void threads_ask_for_the_status_of_one_request(void)
{
    enum { WORDS = 1 << 18 };
    struct window window = window_open(MPI_COMM_WORLD, WORDS);
    int64_t *got = malloc(WORDS * sizeof *got);
    MPI_Win_lock_all(0, window.win);
    for (int round = 0; rank == 0 && round < THREAD_ROUNDS; round++) {
        MPI_Request request;
        pthread_t threads[THREADS];
        got[WORDS - 1] = -1;
        MPI_Rget(got, WORDS, MPI_INT64_T, next, at(&window, next, 0), WORDS, MPI_INT64_T,
                 window.win, &request);
        for (int i = 0; i < THREADS; i++)
            CHECK(pthread_create(&threads[i], NULL, ask_until_complete, &request) == 0);
        for (int i = 0; i < THREADS; i++)
            pthread_join(threads[i], NULL);
        CHECK(got[WORDS - 1] == 0);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
    }
    MPI_Win_unlock_all(window.win);
    free(got);
    window_close(&window);
}

const struct test_case thread_cases[] = {
    EVERY_FLAVOR(threads_share_a_window),
    EVERY_FLAVOR(a_thread_does_not_wait_for_the_lock_of_another),
    ONCE(threads_ask_for_the_status_of_one_request),
    {0},
};
