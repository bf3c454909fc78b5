/* An outcome that has to outlast further calls, or to cross to another thread. */
#ifndef FAR_UTIL_ERROR_H
#define FAR_UTIL_ERROR_H

#include "util/common.h"

#include <stdio.h>

typedef struct far_error {
    far_status status;
    char message[FAR_MESSAGE_BYTES];
} far_error;

/* Stores the status and, unless that is FAR_OK, this thread's error message. */
static inline void far_error_keep(far_error *error, far_status status)
{
    error->status = status;
    if (status != FAR_OK)
        (void)snprintf(error->message, sizeof error->message, "%s", far_last_error());
}

/* Returns the status, and makes its message this thread's. */
static inline far_status far_error_raise(const far_error *error)
{
    return error->status == FAR_OK ? FAR_OK : far_fail(error->status, "%s", error->message);
}

#endif
