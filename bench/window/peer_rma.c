/* A plain MPI program that times one-sided calls, and knows nothing of farcopy. The `unmodified`
 * script runs it with and without libfarcopy-mpi:
 *     mpirun -n 2 window_rma allocated|created|dynamic
 * Rank 0 is the origin. For each case it prints the name, the median microseconds of a step, and
 * whether all values were right, between tabs. */
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { WORDS = 1 << 17, BLOCKS = 1024, BLOCK_WORDS = 8, BURST = 64, ROUNDS = 5 };

#define ROUND_SECONDS 0.005

static int rank;
static const char *flavor;
static MPI_Group other;
static MPI_Datatype blocks; /* every second block */
static int64_t origin[WORDS];

struct window {
    MPI_Win win;
    int64_t *words;
    MPI_Aint base; /* of rank 1's words */
};

static struct window open_window(int words)
{
    struct window window = {0};
    MPI_Aint bytes = words * (MPI_Aint)sizeof(int64_t);
    if (strcmp(flavor, "allocated") == 0) {
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, (void *)&window.words,
                         &window.win);
        return window;
    }
    window.words = aligned_alloc(4096, (size_t)bytes);
    if (strcmp(flavor, "created") == 0) {
        MPI_Win_create(window.words, bytes, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &window.win);
        return window;
    }
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &window.win);
    MPI_Win_attach(window.win, window.words, bytes);
    MPI_Get_address(window.words, &window.base);
    MPI_Bcast(&window.base, 1, MPI_AINT, 1, MPI_COMM_WORLD);
    return window;
}

static void close_window(struct window *window)
{
    MPI_Win_free(&window->win);
    if (strcmp(flavor, "allocated") != 0)
        free(window->words);
}

/* ---- The steps. Each origin word is 1, and each target word begins as 0 ---- */

static void put_words(const struct window *window, int first, int count)
{
    MPI_Put(origin, count, MPI_INT64_T, 1, window->base + 8 * (MPI_Aint)first, count, MPI_INT64_T,
            window->win);
}

static int64_t put(const struct window *window)
{
    put_words(window, 0, 1);
    return MPI_Win_flush(1, window->win);
}

static int64_t get(const struct window *window)
{
    int64_t word = 1;
    MPI_Get(&word, 1, MPI_INT64_T, 1, window->base, 1, MPI_INT64_T, window->win);
    MPI_Win_flush(1, window->win);
    return word;
}

static int64_t fetch_and_add(const struct window *window)
{
    int64_t word = -1;
    MPI_Fetch_and_op(origin, &word, MPI_INT64_T, 1, window->base, MPI_SUM, window->win);
    MPI_Win_flush(1, window->win);
    return word < 0;
}

static int64_t add_words(const struct window *window, int count)
{
    MPI_Accumulate(origin, count, MPI_INT64_T, 1, window->base, count, MPI_INT64_T, MPI_SUM,
                   window->win);
    return MPI_Win_flush(1, window->win);
}

static int64_t add(const struct window *window)
{
    return add_words(window, 1);
}

static int64_t add_many(const struct window *window)
{
    return add_words(window, BLOCKS);
}

static int64_t put_burst(const struct window *window)
{
    for (int i = 0; i < BURST; i++)
        put_words(window, i, 1);
    return MPI_Win_flush(1, window->win);
}

static int64_t put_large(const struct window *window)
{
    put_words(window, 0, WORDS);
    return MPI_Win_flush(1, window->win);
}

static int64_t put_blocks(const struct window *window)
{
    MPI_Put(origin, BLOCKS * BLOCK_WORDS, MPI_INT64_T, 1, window->base, 1, blocks, window->win);
    return MPI_Win_flush(1, window->win);
}

static int64_t lock(const struct window *window)
{
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 1, 0, window->win);
    put_words(window, 0, 1);
    return MPI_Win_unlock(1, window->win);
}

static int64_t fence(const struct window *window)
{
    if (rank == 0)
        put_words(window, 0, 1);
    return MPI_Win_fence(0, window->win);
}

static int64_t post_and_start(const struct window *window)
{
    if (rank == 1) {
        MPI_Win_post(other, 0, window->win);
        return MPI_Win_wait(window->win);
    }
    MPI_Win_start(other, 0, window->win);
    put_words(window, 0, 1);
    return MPI_Win_complete(window->win);
}

static int64_t make_window(const struct window *window)
{
    (void)window;
    struct window made = open_window(512);
    close_window(&made);
    return 0;
}

/* ---- Timing ---- */

/* Under the first two only the origin takes steps, and the target waits in a barrier. */
enum epoch { PASSIVE, ORIGIN_ALONE, FENCED, BOTH_RANKS };

static const struct step {
    const char *name;
    int64_t (*take)(const struct window *window); /* gives 0 unless something is wrong */
    enum epoch epoch;
    int words; /* that a step changes at the target */
    bool adds;
} steps[] = {
    {"put and flush", put, PASSIVE, 1, false},
    {"get and flush", get, PASSIVE, 0, false},
    {"fetch-and-add", fetch_and_add, PASSIVE, 1, true},
    {"accumulate and flush", add, PASSIVE, 1, true},
    {"accumulate 1024 words", add_many, PASSIVE, BLOCKS, true},
    {"64 puts and a flush", put_burst, PASSIVE, BURST, false},
    {"put 1 MiB", put_large, PASSIVE, WORDS, false},
    {"put 1024 blocks of 64 B", put_blocks, PASSIVE, BLOCKS *BLOCK_WORDS, false},
    {"lock, put, unlock", lock, ORIGIN_ALONE, 1, false},
    {"put and fence", fence, FENCED, 1, false},
    {"post, start, put, complete, wait", post_and_start, BOTH_RANKS, 1, false},
    {"make and free a window", make_window, BOTH_RANKS, 0, false},
};

/* Returns the sum of the target's words on that rank, and clears them. */
static int64_t take_sum(const struct window *window)
{
    int64_t sum = 0;
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, window->win);
    for (int i = 0; rank == 1 && i < WORDS; i++) {
        sum += window->words[i];
        window->words[i] = 0;
    }
    MPI_Win_unlock(rank, window->win);
    MPI_Barrier(MPI_COMM_WORLD);
    return sum;
}

/* Returns the origin's seconds on both ranks. */
static double run_round(const struct window *window, const struct step *step, int64_t count,
                        int *wrong)
{
    bool locks = step->epoch == PASSIVE && rank == 0;
    if (locks)
        MPI_Win_lock(MPI_LOCK_SHARED, 1, 0, window->win);
    if (step->epoch == FENCED)
        MPI_Win_fence(MPI_MODE_NOPRECEDE, window->win);
    MPI_Barrier(MPI_COMM_WORLD);
    int64_t faults = 0;
    double seconds = -MPI_Wtime();
    for (int64_t i = 0; i < count && (rank == 0 || step->epoch >= FENCED); i++)
        faults |= step->take(window);
    seconds += MPI_Wtime();
    if (locks)
        MPI_Win_unlock(1, window->win);
    if (step->epoch == FENCED)
        MPI_Win_fence(MPI_MODE_NOSUCCEED, window->win);
    int64_t sum = take_sum(window);
    *wrong |= faults || (rank == 1 && sum != step->words * (step->adds ? count : 1));
    MPI_Bcast(&seconds, 1, MPI_DOUBLE, 0, MPI_COMM_WORLD);
    return seconds;
}

static int compare(const void *a, const void *b)
{
    return (*(const double *)a > *(const double *)b) - (*(const double *)a < *(const double *)b);
}

static void measure(const struct window *window, const struct step *step)
{
    int wrong = 0;
    int64_t count = 1;
    double seconds[ROUNDS];
    run_round(window, step, count, &wrong);
    while (run_round(window, step, count, &wrong) < ROUND_SECONDS / 2 || count < 4)
        count *= 4;
    for (int i = 0; i < ROUNDS; i++)
        seconds[i] = run_round(window, step, count, &wrong);
    qsort(seconds, ROUNDS, sizeof *seconds, compare);
    MPI_Allreduce(MPI_IN_PLACE, &wrong, 1, MPI_INT, MPI_MAX, MPI_COMM_WORLD);
    if (rank == 0)
        printf("%s\t%.6g\t%s\n", step->name, seconds[ROUNDS / 2] * 1e6 / (double)count,
               wrong ? "wrong" : "right");
    fflush(stdout);
}

int main(int argc, char **argv)
{
    flavor = argc == 2 ? argv[1] : "";
    if (strcmp(flavor, "allocated") != 0 && strcmp(flavor, "created") != 0 &&
        strcmp(flavor, "dynamic") != 0) {
        fputs("Usage: mpirun -n 2 window_rma allocated|created|dynamic\n", stderr);
        return 2;
    }
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Group world;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, (int[]){!rank}, &other);
    MPI_Type_vector(BLOCKS, BLOCK_WORDS, 2 * BLOCK_WORDS, MPI_INT64_T, &blocks);
    MPI_Type_commit(&blocks);
    struct window window = open_window(WORDS);
    for (int i = 0; i < WORDS; i++) {
        origin[i] = 1;
        window.words[i] = 0;
    }
    for (size_t i = 0; i < sizeof steps / sizeof *steps; i++)
        measure(&window, &steps[i]);
    close_window(&window);
    MPI_Type_free(&blocks);
    MPI_Group_free(&other);
    MPI_Group_free(&world);
    return MPI_Finalize();
}
