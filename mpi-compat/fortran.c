/* The Fortran bindings of both MPIs reach this library through the C calls, except for those here.
 * The names without a suffix serve mpif.h and `use mpi`. In mpi_f08, `error` may be null. */
#include "window.h"

#include <dlfcn.h>

typedef void get_attr(const MPI_Fint *win, const MPI_Fint *key, MPI_Aint *value, MPI_Fint *flag,
                      MPI_Fint *error);

FAR_API get_attr mpi_win_get_attr_;
FAR_API get_attr mpi_win_get_attr_f08_ __attribute__((alias("mpi_win_get_attr_")));
FAR_API void mpi_finalize_(MPI_Fint *error);
FAR_API void mpi_finalize_f08_(MPI_Fint *error) __attribute__((alias("mpi_finalize_")));

/* MPICH numbers each predefined attribute one higher in Fortran than in C. */
#ifdef MPICH_VERSION
#define FORTRAN_KEY(key) ((key) + 1)
#else
#define FORTRAN_KEY(key) (key)
#endif

/* If the caller is a plugin, such as a Python module, only it may see the Fortran library. */
static get_attr *find_get_attr(const void *caller)
{
    static const char name[] = "pmpi_win_get_attr_";
    void *function = NULL;
    Dl_info info;
    void *plugin = dladdr(caller, &info) ? dlopen(info.dli_fname, RTLD_LAZY | RTLD_NOLOAD) : NULL;
    if (plugin) {
        function = dlsym(plugin, name);
        dlclose(plugin);
    }
    return (get_attr *)(function ? function : far_mpi_find_next(name));
}

/* Fortran gets an attribute's value where C gets its address, so the bindings bypass the C call. */
void mpi_win_get_attr_(const MPI_Fint *win, const MPI_Fint *key, MPI_Aint *value, MPI_Fint *flag,
                       MPI_Fint *error)
{
    static get_attr *_Atomic next;
    if (!next)
        next = find_get_attr(__builtin_return_address(0));
    MPI_Fint code = MPI_SUCCESS;
    next(win, key, value, flag, &code);
    if (error)
        *error = code;
    const far_mpi_window *window = far_mpi_window_find_for_query(MPI_Win_f2c(*win));
    if (!window || code != MPI_SUCCESS)
        return;
    if (*key == FORTRAN_KEY(MPI_WIN_BASE))
        *value = (MPI_Aint)window->base;
    else if (*key == FORTRAN_KEY(MPI_WIN_SIZE))
        *value = window->length;
    else if (*key == FORTRAN_KEY(MPI_WIN_DISP_UNIT))
        *value = window->unit;
    else if (*key == FORTRAN_KEY(MPI_WIN_CREATE_FLAVOR))
        *value = window->flavor;
    else if (*key == FORTRAN_KEY(MPI_WIN_MODEL))
        *value = MPI_WIN_UNIFIED;
}

/* A linker drops a library from which the program names nothing, and every program names this. */
void mpi_finalize_(MPI_Fint *error)
{
    int code = MPI_Finalize();
    if (error)
        *error = code;
}
