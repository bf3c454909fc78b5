/* Errors and the log. A function that fails sets its thread's message and returns a status. */
#ifndef FARCOPY_BACKEND_ERROR_H
#define FARCOPY_BACKEND_ERROR_H

#include <farcopy/farcopy.h>

#include <stdbool.h>
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FAR_MESSAGE_BYTES 512
#define FAR_UNLIKELY(condition) __builtin_expect(!!(condition), 0)

/* Sets this thread's message and returns `status`. far_last_error() may be among the arguments. */
FAR_API far_status far_fail(far_status status, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

/* The same, with the status and the end of the message taken from an errno value. */
FAR_API far_status far_fail_errno(int error, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

FAR_API bool far_log_enabled(far_log_level level);
FAR_API void far_log(far_log_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Returns from the calling function unless `call` gives FAR_OK. */
#define FAR_TRY(call)                                                                              \
    do {                                                                                           \
        far_status tried_ = (call);                                                                \
        if (FAR_UNLIKELY(tried_ != FAR_OK))                                                        \
            return tried_;                                                                         \
    } while (0)

/* far_fail, written so that the compiler and the analyzer see which status comes back. */
#define FAR_FAIL(status, ...) (far_fail((status), __VA_ARGS__), (status))
#define FAR_FAIL_MEMORY(what) FAR_FAIL(FAR_ERR_NO_MEMORY, "out of memory for %s", (what))

/* Converts an error code from a peer, whose later version may have codes that this one lacks. */
static inline far_status far_status_of_peer(unsigned code)
{
    return code > FAR_PENDING && code <= FAR_ERR_FORKED ? (far_status)code : FAR_ERR_PROTOCOL;
}

/* Returns FAR_ERR_INVALID from the calling function if a pointer argument is null. */
#define FAR_REQUIRE(argument)                                                                      \
    do {                                                                                           \
        if (FAR_UNLIKELY(!(argument)))                                                             \
            return FAR_FAIL(FAR_ERR_INVALID, "%s: `%s` is null", __func__, #argument);             \
    } while (0)

/* An outcome that has to outlast further calls, or to cross to another thread. */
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

#ifdef __cplusplus
}
#endif

#endif
