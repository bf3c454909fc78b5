/* What all windows of a process share: the agent, and a group for each communicator. */
#ifndef FAR_MPI_RUNTIME_H
#define FAR_MPI_RUNTIME_H

#include "next.h"

#include <farcopy/window.h>

/* Collective. Gives the group of an intracommunicator, which lives as long as that does. The first
 * call starts the agent. If it fails on one rank it fails on all. */
far_status far_mpi_group_of(MPI_Comm comm, far_group **group);

/* Makes a window of the MPI's own, with no memory and no other rank. */
far_status far_mpi_make_local_window(MPI_Info info, MPI_Win *handle);

/* Gives one of the MPI's own requests that is complete already. */
int far_mpi_make_done_request(MPI_Request *request);

/* The cancel function of a generalized request that cannot be cancelled. */
int far_mpi_ignore_cancel(void *state, int complete);

/* Answers other ranks' operations on this thread, for a call that a program repeats while it waits
 * for them. Returns 1 if there were any, and otherwise 0. */
int far_mpi_serve(void);

/* Lets the MPI move the program's messages, which another rank may be waiting for. */
void far_mpi_progress(void);

/* This thread's counts of the calls that a program may repeat until another rank has acted. */
extern FAR_MPI_THREAD_LOCAL struct far_mpi_polls {
    uint8_t all;
    uint8_t since_write; /* since the last put or accumulate */
} far_mpi_polls;

/* Counts such a call. Most of them return at once, so only one in 256 pays for progress. Returns
 * whether this one has. */
static inline bool far_mpi_progress_sometimes(void)
{
    if (++far_mpi_polls.all)
        return false;
    far_mpi_progress();
    return true;
}

/* These two follow the MPI's own MPI_Finalize. After the first, nothing calls the MPI. */
void far_mpi_runtime_detach(void);
void far_mpi_runtime_stop(void);

#endif
