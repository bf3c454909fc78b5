#include "next.h"

#include <dlfcn.h>
#include <stdlib.h>

void *far_mpi_find_next(const char *name)
{
    void *function = dlsym(RTLD_NEXT, name);
    if (!function) {
        fprintf(stderr, "libfarcopy-mpi: no MPI library after it has %s\n", name);
        abort();
    }
    return function;
}

far_status far_mpi_check(int code, const char *what)
{
    if (code == MPI_SUCCESS)
        return FAR_OK;
    char text[MPI_MAX_ERROR_STRING] = "";
    int length = 0;
    PMPI_Error_string(code, text, &length);
    return FAR_FAIL(FAR_ERR_SYSTEM, "%s: %s", what, text);
}
