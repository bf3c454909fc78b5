/* The questions about a window that its handle would answer wrongly, as that has no memory and no
 * other rank. */
#include "window.h"

static const int model = MPI_WIN_UNIFIED;

FAR_MPI_DEFINE(Win_get_group)(MPI_Win win, MPI_Group *group)
{
    far_mpi_window *window = far_mpi_window_find_for_query(win);
    if (!window || !group)
        return FAR_MPI_NEXT(Win_get_group)(win, group);
    return PMPI_Group_union(window->group, MPI_GROUP_EMPTY, group);
}

FAR_MPI_DEFINE(Win_get_attr)(MPI_Win win, int key, void *value, int *flag)
{
    FAR_MPI_TRY(FAR_MPI_NEXT(Win_get_attr)(win, key, value, flag));
    const far_mpi_window *window = far_mpi_window_find_for_query(win);
    const void **answer = value;
    if (!window)
        return MPI_SUCCESS;
    if (key == MPI_WIN_BASE)
        *answer = window->base;
    else if (key == MPI_WIN_SIZE)
        *answer = &window->length;
    else if (key == MPI_WIN_DISP_UNIT)
        *answer = &window->unit;
    else if (key == MPI_WIN_CREATE_FLAVOR)
        *answer = &window->flavor;
    else if (key == MPI_WIN_MODEL)
        *answer = &model;
    return MPI_SUCCESS;
}

/* Since MPI-4.1 any window may be asked, and a size of 0 says that loads do not reach that rank. */
#define DEFINE_SHARED_QUERY(suffix, unit_type)                                                     \
    FAR_MPI_DEFINE(Win_shared_query##suffix)                                                       \
    (MPI_Win win, int rank, MPI_Aint *size, unit_type *unit, void *base) /* NOLINT(*-macro-*) */   \
    {                                                                                              \
        FAR_MPI_FIND_OR_PASS(win, Win_shared_query##suffix, win, rank, size, unit, base);          \
        if (!FAR_MPI_AT_LEAST(4, 1) || window->flavor == MPI_WIN_FLAVOR_DYNAMIC)                   \
            return far_mpi_raise(window, MPI_ERR_RMA_FLAVOR, "it is not a shared window");         \
        if (rank == MPI_PROC_NULL)                                                                 \
            rank = 0;                                                                              \
        FAR_MPI_TRY(far_mpi_check_rank(window, rank));                                             \
        *size = rank == window->rank ? window->length : 0;                                         \
        *unit = (unit_type)window->targets[rank].unit;                                             \
        *(void **)base = rank == window->rank ? window->base : NULL;                               \
        return MPI_SUCCESS;                                                                        \
    }

DEFINE_SHARED_QUERY(, int)
#if FAR_MPI_AT_LEAST(4, 0)
DEFINE_SHARED_QUERY(_c, MPI_Aint)
#endif
