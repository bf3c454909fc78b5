/* Lists of runs that grow, and merge what is added to them wherever the order of the bytes allows.
 * Addresses and strides wrap around, as in a far_window_layout, so they may stand for negative
 * numbers. */
#ifndef FAR_MPI_RUNS_H
#define FAR_MPI_RUNS_H

#include <farcopy/backend/common.h>
#include <farcopy/window.h>

/* Zero is an empty list. */
typedef struct far_mpi_runs {
    far_run *items;
    size_t count;
    size_t capacity;
} far_mpi_runs;

far_status far_mpi_runs_add(far_mpi_runs *runs, far_run run);

/* Adds `count` copies of `part`. The first lies at `offset`, and the others `stride` bytes apart.
 */
far_status far_mpi_runs_repeat(far_mpi_runs *runs, const far_mpi_runs *part, uint64_t offset,
                               uint64_t count, uint64_t stride);

/* Adds the first `bytes` of a layout, which has at least that many. */
far_status far_mpi_runs_add_prefix(far_mpi_runs *runs, const far_window_layout *layout,
                                   uint64_t bytes);

/* Returns the bytes in all blocks, or UINT64_MAX if that overflows. */
uint64_t far_mpi_runs_bytes(const far_mpi_runs *runs);

void far_mpi_runs_clear(far_mpi_runs *runs);

#endif
