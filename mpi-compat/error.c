#include "window.h"

#include <stdarg.h>

int far_mpi_raise(const far_mpi_window *window, int code, const char *format, ...)
{
    char cause[FAR_MESSAGE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    far_log(FAR_LOG_ERROR, "MPI window %016" PRIx64 ", rank %d: %s", window->id, window->rank,
            cause);
    far_log_flush(); /* the default handler aborts */
    PMPI_Win_call_errhandler(window->handle, code);
    return code;
}

int far_mpi_class_of(far_status status, int invalid)
{
    switch (status) {
    case FAR_OK:
        return MPI_SUCCESS;
    case FAR_ERR_INVALID:
        return invalid;
    case FAR_ERR_RANGE:
        return MPI_ERR_RMA_RANGE;
    case FAR_ERR_NO_MEMORY:
        return MPI_ERR_NO_MEM;
    case FAR_ERR_UNSUPPORTED:
        return MPI_ERR_UNSUPPORTED_OPERATION;
    default:
        return MPI_ERR_OTHER;
    }
}
