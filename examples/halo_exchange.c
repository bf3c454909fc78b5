/* Heat spreads over a plate whose rows are dealt out to the ranks. After each step a rank puts its
 * first and last rows into its neighbours' halos, and a fence ends the step. At the end rank 0 gets
 * every strip, and compares the plate with one that it has worked out alone.
 *
 *     mpirun -n 4 -x FARCOPY_RENDEZVOUS=127.0.0.1:7100 build/examples/halo_exchange
 *     torchrun --nproc-per-node 4 --no-python build/examples/halo_exchange
 */
#include <farcopy/window.h>

#include <stdio.h>
#include <stdlib.h>

enum { ROWS = 125, COLUMNS = 256, STEPS = 100 };

typedef double row[COLUMNS];

/* A rank's rows lie between two halo rows. Steps read one such grid and write the other, so that a
 * neighbour which is a step ahead never puts into a row that is being read. */
typedef row grid[ROWS + 2];

struct strip {
    size_t first; /* its place in the plate */
    size_t rows;
};

static void check(far_status status)
{
    if (status != FAR_OK) {
        fprintf(stderr, "halo_exchange: %s\n", far_last_error());
        exit(EXIT_FAILURE);
    }
}

static struct strip strip_of(uint32_t rank, uint32_t ranks)
{
    size_t first = (size_t)ROWS * rank / ranks;
    return (struct strip){first, (size_t)ROWS * (rank + 1) / ranks - first};
}

static uint64_t offset_of(size_t step, size_t row_number)
{
    return step % 2 * sizeof(grid) + row_number * sizeof(row);
}

static void heat(row *rows, struct strip strip)
{
    for (size_t y = 0; y < strip.rows; y++)
        for (size_t x = 1; x < COLUMNS - 1; x++)
            rows[y + 1][x] = (double)((strip.first + y) * x % 101);
}

/* The plate's edges stay at zero. */
static void spread(row *next, row *now, size_t rows)
{
    for (size_t y = 1; y <= rows; y++)
        for (size_t x = 1; x < COLUMNS - 1; x++)
            next[y][x] = (now[y - 1][x] + now[y + 1][x] + now[y][x - 1] + now[y][x + 1]) / 4;
}

static void simulate(far_window *window, grid *grids, uint32_t rank, uint32_t ranks)
{
    struct strip mine = strip_of(rank, ranks);
    heat(grids[0], mine);
    for (size_t step = 0; step < STEPS; step++) {
        row *now = grids[step % 2];
        if (rank > 0) {
            uint64_t lower_halo = offset_of(step, strip_of(rank - 1, ranks).rows + 1);
            check(far_window_put(window, now[1], sizeof(row), rank - 1, lower_halo, NULL));
        }
        if (rank + 1 < ranks) {
            uint64_t upper_halo = offset_of(step, 0);
            check(far_window_put(window, now[mine.rows], sizeof(row), rank + 1, upper_halo, NULL));
        }
        check(far_window_fence(window));
        spread(grids[(step + 1) % 2], now, mine.rows);
    }
    check(far_window_fence(window));
}

static int compare_with_serial(far_window *window, uint32_t ranks)
{
    static grid gathered;
    uint32_t direct = 0;
    for (uint32_t rank = 0; rank < ranks; rank++) {
        struct strip strip = strip_of(rank, ranks);
        check(far_window_get(window, gathered[strip.first + 1], strip.rows * sizeof(row), rank,
                             offset_of(STEPS, 1), NULL));
        far_window_info info = FAR_INIT(info);
        check(far_window_describe(window, rank, &info));
        direct += rank > 0 && info.direct;
    }
    check(far_window_flush(window, FAR_ALL_RANKS));

    static grid serial[2];
    heat(serial[0], strip_of(0, 1));
    for (size_t step = 0; step < STEPS; step++)
        spread(serial[(step + 1) % 2], serial[step % 2], ROWS);

    size_t wrong = 0;
    for (size_t y = 1; y <= ROWS; y++)
        for (size_t x = 0; x < COLUMNS; x++)
            wrong += gathered[y][x] != serial[STEPS % 2][y][x];
    printf("%u ranks, %u of the others mapped by rank 0: after %d steps %zu of %d cells differ "
           "from the serial result\n",
           ranks, direct, STEPS, wrong, ROWS * COLUMNS);
    return wrong ? EXIT_FAILURE : EXIT_SUCCESS;
}

int main(void)
{
    far_agent *agent;
    far_group *world;
    far_group_info me = FAR_INIT(me);
    check(far_agent_create(NULL, NULL, &agent));
    check(far_group_join(agent, NULL, &world));
    check(far_group_describe(world, &me));
    if (me.ranks > ROWS) {
        fprintf(stderr, "halo_exchange: there are rows for %d ranks at most\n", ROWS);
        return EXIT_FAILURE;
    }

    void *grids;
    far_window *window;
    check(far_window_allocate(world, 2 * sizeof(grid), &grids, &window));
    simulate(window, grids, me.rank, me.ranks);
    int outcome = me.rank == 0 ? compare_with_serial(window, me.ranks) : EXIT_SUCCESS;

    check(far_window_free(window)); /* waits for rank 0 */
    check(far_group_release(world));
    check(far_agent_destroy(agent));
    return outcome;
}
