/* The steps of `farcopy bench window`, with Open MPI as the baseline. The `peers` script runs
 *     mpirun -n 2 window_peers ucx|plain allocated|created|tcp
 * An MPI error aborts the job. MPI runs single-threaded and is given the hints that it can use. */
#include "window/compare.h"

#include <farcopy/backend/clock.h>

#include <mpi.h>
#include <stdio.h>
#include <string.h>

static int rank;
static MPI_Info hints;

static far_status open_window(void *context, struct bench_window *window)
{
    (void)context;
    MPI_Win handle;
    void *memory = (void *)window->memory;
    if (memory)
        MPI_Win_create(memory, WINDOW_BYTES, 1, hints, MPI_COMM_WORLD, &handle);
    else
        MPI_Win_allocate(WINDOW_BYTES, 1, hints, MPI_COMM_WORLD, (void *)&memory, &handle);
    *window = (struct bench_window){handle, memory};
    return FAR_OK;
}

static far_status close_window(void *context, struct bench_window *window)
{
    (void)context;
    MPI_Win handle = window->handle;
    MPI_Win_free(&handle);
    return FAR_OK;
}

static inline void take_step(MPI_Win window, enum window_step step, uint64_t *word)
{
    static const uint64_t one = 1;
    if (step == STEP_LOCK)
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window);

    if (step == STEP_GET)
        MPI_Get(word, 1, MPI_UINT64_T, 1, 0, 1, MPI_UINT64_T, window);
    else if (step == STEP_ADD)
        MPI_Fetch_and_op(&one, word, MPI_UINT64_T, 1, 0, MPI_SUM, window);
    else
        MPI_Put(word, 1, MPI_UINT64_T, 1, 0, 1, MPI_UINT64_T, window);

    if (step == STEP_LOCK)
        MPI_Win_unlock(1, window);
    else if (step == STEP_FENCE)
        MPI_Win_fence(0, window);
    else
        MPI_Win_flush(1, window);
}

/* The target polls in the last barrier, which is where MPI makes its progress. */
static far_status repeat(void *context, const struct bench_window *window, enum window_step step,
                         uint64_t count, uint64_t *sum, struct bench_round *round)
{
    (void)context;
    MPI_Win handle = window->handle;
    bool holds_lock = rank == 0 && step < STEP_LOCK;
    if (holds_lock)
        MPI_Win_lock(MPI_LOCK_SHARED, 1, MPI_MODE_NOCHECK, handle);
    if (step == STEP_FENCE)
        MPI_Win_fence(MPI_MODE_NOPRECEDE, handle);
    MPI_Barrier(MPI_COMM_WORLD);

    if (rank == 0) {
        bench_start(round);
        for (uint64_t i = 1; i <= count; i++) {
            uint64_t word = i;
            take_step(handle, step, &word);
            *sum += word;
        }
        bench_stop(round);
    }
    for (uint64_t i = 0; rank == 1 && step == STEP_FENCE && i < count; i++)
        MPI_Win_fence(0, handle);

    if (holds_lock)
        MPI_Win_unlock(1, handle);
    if (step == STEP_FENCE)
        MPI_Win_fence(MPI_MODE_NOSUCCEED, handle);
    MPI_Barrier(MPI_COMM_WORLD);
    return FAR_OK;
}

static int allgather(void *context, const void *own, void *all, size_t length)
{
    (void)context;
    return MPI_Allgather(own, (int)length, MPI_BYTE, all, (int)length, MPI_BYTE, MPI_COMM_WORLD);
}

static void set_targets(struct comparison *comparison, bool ucx)
{
    if (comparison->kind == KIND_ALLOCATED) {
        comparison->targets[STEP_PUT] = ucx ? 3 : 0.8;
        comparison->targets[STEP_ADD] = ucx ? 10 : 0.8;
    } else if (comparison->kind == KIND_TCP && ucx) {
        comparison->targets[STEP_PUT] = 1;
        comparison->targets[STEP_ADD] = 2;
    }
}

int main(int argc, char **argv)
{
    enum window_kind kind = 0;
    while (argc == 3 && kind < KINDS && strcmp(argv[2], window_kind_names[kind]) != 0)
        kind++;
    if (argc != 3 || kind == KINDS) {
        (void)fputs("Usage: window_peers ucx|plain allocated|created|tcp\n", stderr);
        return 2;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Info_create(&hints);
    MPI_Info_set(hints, "same_size", "true");
    MPI_Info_set(hints, "same_disp_unit", "true");
    MPI_Info_set(hints, "accumulate_ordering", "none");

    bool ucx = strcmp(argv[1], "ucx") == 0;
    char name[64];
    (void)snprintf(name, sizeof name, "Open MPI %d.%d.%d %s", OMPI_MAJOR_VERSION,
                   OMPI_MINOR_VERSION, OMPI_RELEASE_VERSION, ucx ? "osc/ucx" : "without UCX");
    struct bench bench = {.scenario = "window",
                          .json = true,
                          .rounds = 9,
                          .soft_deadline = FAR_FOREVER,
                          .round_time = 10 * FAR_MILLISECOND,
                          .options = FAR_INIT(bench.options)};
    struct comparison comparison = {
        &bench,    (uint32_t)rank,
        kind,      (1U << STEPS) - 1,
        allgather, .baseline = {name, NULL, open_window, close_window, repeat}};
    set_targets(&comparison, ucx);
    if (comparison_run(&comparison) != FAR_OK) {
        (void)fprintf(stderr, "window_peers: rank %d: %s\n", rank, far_last_error());
        MPI_Abort(MPI_COMM_WORLD, 1);
    }
    MPI_Info_free(&hints);
    MPI_Finalize();
    return bench.unverified != 0;
}
