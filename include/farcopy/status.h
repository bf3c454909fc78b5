/* The version, the status of every call, and the log. */
#ifndef FARCOPY_STATUS_H
#define FARCOPY_STATUS_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FAR_VERSION_MAJOR 0
#define FAR_VERSION_MINOR 1
#define FAR_VERSION_PATCH 0

#define FAR_API __attribute__((visibility("default")))

/* Initializes a struct that begins with its size:
 *     far_agent_options options = FAR_INIT(options); */
#ifndef __cplusplus
#define FAR_INIT(variable)                                                                         \
    {                                                                                              \
        .size = sizeof(variable)                                                                   \
    }
#endif

#ifdef __cplusplus
extern "C++" {
/* C++ has no designators before C++20, and warns of each member that they leave out. */
template <typename Struct> inline Struct far_sized_struct(const Struct *)
{
    Struct zeroed = Struct();
    zeroed.size = sizeof zeroed;
    return zeroed;
}
}
#define FAR_INIT(variable) far_sized_struct(static_cast<decltype(&(variable))>(nullptr))
#endif

/* The numbers are fixed: they cross the wire. */
typedef enum far_status {
    FAR_OK = 0,
    FAR_PENDING = 1,        /* not an error: it has not ended yet */
    FAR_ERR_INVALID = 2,    /* an argument or option makes no sense */
    FAR_ERR_RANGE = 3,      /* an index or range is out of bounds, or overflows */
    FAR_ERR_MISMATCH = 4,   /* lengths or kinds that must agree do not */
    FAR_ERR_NOT_FOUND = 5,  /* no such peer, file or entry */
    FAR_ERR_PERMISSION = 6, /* the region or file does not allow this access */
    FAR_ERR_STALE = 7,      /* the region was deregistered, or the peer restarted */
    FAR_ERR_BUSY = 8,       /* still running or in use */
    FAR_ERR_TIMEOUT = 9,    /* no progress within the timeout, or past the deadline */
    FAR_ERR_CANCELLED = 10,
    FAR_ERR_UNKNOWN_OUTCOME = 11, /* stopped here, but the peer did not confirm that it stopped */
    FAR_ERR_PEER_LOST = 12,       /* the peer died, closed or cannot be reached */
    FAR_ERR_REVOKED = 13,         /* the peer revoked this agent's session */
    FAR_ERR_NO_PATH = 14,         /* no allowed path can carry this */
    FAR_ERR_UNSUPPORTED = 15,
    FAR_ERR_NO_MEMORY = 16,
    FAR_ERR_LIMIT = 17,    /* a limit of farcopy or of the system */
    FAR_ERR_METADATA = 18, /* the blob is damaged, or not farcopy's */
    FAR_ERR_VERSION = 19,  /* a blob, peer or backend of a version that this one cannot use */
    FAR_ERR_AUTH = 20,     /* the secret was not proved */
    FAR_ERR_PROTOCOL = 21, /* the peer sent something malformed */
    FAR_ERR_IO = 22,       /* a short read, a full disk or another failure of a file */
    FAR_ERR_DEVICE = 23,   /* the GPU or the network card failed */
    FAR_ERR_SYSTEM = 24,   /* another system call failed */
    FAR_ERR_CLOSED = 25,   /* the agent was destroyed, or the peer removed */
    FAR_ERR_FORKED = 26,   /* the handle belongs to the parent process */
} far_status;

/* The library's version, such as "0.1.0". */
FAR_API const char *far_version(void);

/* A short fixed name, such as "stale". */
FAR_API const char *far_status_name(far_status status);

/* The cause of the last error that a call gave on this thread. Valid until its next call.
 * Like a log line it is one line of UTF-8: any other byte of a name or a path shows as \xNN. */
FAR_API const char *far_last_error(void);

typedef enum far_log_level {
    FAR_LOG_OFF = 1,
    FAR_LOG_ERROR = 2,
    FAR_LOG_WARN = 3,
    FAR_LOG_INFO = 4,
    FAR_LOG_DEBUG = 5,
    FAR_LOG_TRACE = 6,
} far_log_level;

/* Called for one line at a time, on a thread that does nothing else, so it may block. Meanwhile
 * 1 MiB of lines can wait. Beyond that the oldest are dropped, and a warning says how many. */
typedef void far_log_handler(far_log_level level, const char *line);

/* Flushes the log, and sends the process's further lines to `handler`, or with null to stderr. */
FAR_API void far_log_redirect(far_log_handler *handler);

/* Waits until the lines so far are written, or until one has been stuck for 2 s. `exit` does this
 * by itself; `_exit`, `exec` and `abort` do not. */
FAR_API void far_log_flush(void);

#ifdef __cplusplus
}
#endif

#endif
