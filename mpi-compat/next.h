/* How the library stands between a program and its MPI.
 *
 * It defines both MPI_X and PMPI_X for each call that it carries, because Open MPI's Fortran
 * bindings and MPICH's mpi_f08 call the PMPI_ names. The MPI's own function is FAR_MPI_NEXT(X). */
#ifndef FAR_MPI_NEXT_H
#define FAR_MPI_NEXT_H

#include <farcopy/backend/common.h>

#include <mpi.h>

#define FAR_MPI_AT_LEAST(major, minor) (MPI_VERSION * 10 + MPI_SUBVERSION >= (major)*10 + (minor))

/* Looks a function up in the libraries that come after this one, and aborts if none has it. */
void *far_mpi_find_next(const char *name);

#define FAR_MPI_NEXT(name)                                                                         \
    __extension__({                                                                                \
        static void *_Atomic found_;                                                               \
        void *next_ = atomic_load_explicit(&found_, memory_order_relaxed);                         \
        if (FAR_UNLIKELY(!next_))                                                                  \
            found_ = next_ = far_mpi_find_next("PMPI_" #name);                                     \
        (__typeof__(PMPI_##name) *)next_;                                                          \
    })

/* Begins the definition of a call under both of its names. The parameters follow. */
#define FAR_MPI_DEFINE(name)                                                                       \
    FAR_API __typeof__(PMPI_##name) MPI_##name __attribute__((alias("PMPI_" #name)));              \
    FAR_API int PMPI_##name

/* Returns from the calling function unless `call` gives MPI_SUCCESS. */
#define FAR_MPI_TRY(call)                                                                          \
    do {                                                                                           \
        int code_ = (call);                                                                        \
        if (FAR_UNLIKELY(code_ != MPI_SUCCESS))                                                    \
            return code_;                                                                          \
    } while (0)

/* Turns an error of the MPI's own call into a farcopy status. */
far_status far_mpi_check(int code, const char *what);

/* A handle is an integer in MPICH and a pointer in Open MPI. */
#define FAR_MPI_KEY(handle) ((uint64_t)(uintptr_t)(handle))

/* The library is loaded with the program, so its thread-local variables need no lookup. */
#define FAR_MPI_THREAD_LOCAL _Thread_local __attribute__((tls_model("initial-exec")))

#endif
