/* A window that farcopy carries.
 *
 * The program's handle is a window of the MPI's own, with no memory and no other rank. It keeps the
 * name, the info, the error handler and the program's attributes, and converts to Fortran, so that
 * this library need not. A handle that is not in far_mpi_windows belongs to the MPI alone. */
#ifndef FAR_MPI_WINDOW_H
#define FAR_MPI_WINDOW_H

#include "handles.h"
#include "runtime.h"

#include <farcopy/backend/dlist.h>

enum far_mpi_lock {
    FAR_MPI_UNLOCKED,
    FAR_MPI_LOCKED,
    FAR_MPI_UNCHECKED, /* locked with MPI_MODE_NOCHECK, so farcopy holds no lock */
};

typedef struct far_mpi_target {
    MPI_Aint unit;        /* the bytes in one displacement */
    _Atomic uint8_t lock; /* far_mpi_lock */
} far_mpi_target;

typedef struct far_mpi_window {
    far_window *window;
    MPI_Win handle;
    int rank;
    int size;

    /* The access epochs that are open. */
    atomic_bool fenced;
    atomic_bool started;
    _Atomic uint8_t lock_all; /* far_mpi_lock */

    bool threaded; /* the program has MPI_THREAD_MULTIPLE */
    bool counting; /* operations are counted only for the log */
    _Atomic uint64_t operations;

    MPI_Group group;
    uint64_t id; /* the same on all ranks */
    far_dlist node;

    /* The predefined attributes. MPI_Win_get_attr hands out their addresses. */
    void *base;
    MPI_Aint length;
    int unit;
    int flavor;

    /* The addresses at which no bytes are attached. MPI allows that, and farcopy does not. */
    far_mutex empty_lock;
    const void **empty;
    size_t empty_count;
    size_t empty_capacity;

    far_mpi_target targets[];
} far_mpi_window;

extern far_mpi_handles far_mpi_windows;

static inline far_mpi_window *far_mpi_window_find(MPI_Win handle)
{
    return far_mpi_handles_get(&far_mpi_windows, FAR_MPI_KEY(handle));
}

/* The same, but it also finds a window whose attributes this thread is deleting. */
far_mpi_window *far_mpi_window_find_for_query(MPI_Win handle);

/* Declares `window`, or returns what the MPI's own call gives if the window is not farcopy's. */
#define FAR_MPI_FIND_OR_PASS(handle, name, ...)                                                    \
    far_mpi_window *window = far_mpi_window_find(handle);                                          \
    if (FAR_UNLIKELY(!window))                                                                     \
    return FAR_MPI_NEXT(name)(__VA_ARGS__)

/* ---- error.c ---- */

/* Logs the cause, calls the window's error handler, and returns `code`. */
int far_mpi_raise(const far_mpi_window *window, int code, const char *format, ...)
    __attribute__((cold, format(printf, 3, 4)));

/* Returns the error class of a status. What FAR_ERR_INVALID means depends on the call. */
int far_mpi_class_of(far_status status, int invalid);

/* Raises the status of one of farcopy's calls, unless it is FAR_OK. */
static inline int far_mpi_finish(const far_mpi_window *window, far_status status, int invalid)
{
    if (FAR_UNLIKELY(status != FAR_OK))
        return far_mpi_raise(window, far_mpi_class_of(status, invalid), "%s", far_last_error());
    return MPI_SUCCESS;
}

static inline int far_mpi_check_rank(const far_mpi_window *window, int rank)
{
    if (FAR_UNLIKELY((unsigned)rank >= (unsigned)window->size))
        return far_mpi_raise(window, MPI_ERR_RANK, "it has no rank %d", rank);
    return MPI_SUCCESS;
}

/* ---- sync.c ---- */

/* Forgets the locks of a window that is about to be freed. */
void far_mpi_locks_forget(const far_mpi_window *window);

/* ---- request.c ---- */

/* Gives the program a request for an operation, and takes `operation` over. Null stands for one
 * that is complete. */
int far_mpi_request_make(const far_mpi_window *window, far_request *operation, MPI_Request *handle);

#endif
