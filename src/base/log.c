#include "base/log.h"

#include <errno.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <time.h>
#include <unistd.h>

static const char *const names[] = {
    [FAR_LOG_OFF] = "off",   [FAR_LOG_ERROR] = "error", [FAR_LOG_WARN] = "warn",
    [FAR_LOG_INFO] = "info", [FAR_LOG_DEBUG] = "debug", [FAR_LOG_TRACE] = "trace",
};

static _Atomic int threshold = FAR_LOG_WARN;
static far_log_handler *_Atomic redirected;

far_status far_log_configure(const char *name)
{
    for (int level = FAR_LOG_OFF; level <= FAR_LOG_TRACE; level++)
        if (strcmp(name, names[level]) == 0) {
            atomic_store_explicit(&threshold, level, memory_order_relaxed);
            return FAR_OK;
        }
    return FAR_FAIL(FAR_ERR_INVALID,
                    "log (FARCOPY_LOG): '%s' is not off, error, warn, info, debug or trace", name);
}

void far_log_redirect(far_log_handler *handler)
{
    atomic_store(&redirected, handler);
}

bool far_log_enabled(far_log_level level)
{
    return level > FAR_LOG_OFF &&
           (int)level <= atomic_load_explicit(&threshold, memory_order_relaxed);
}

/* One write, so that lines do not mix and no stdio lock is held across a fork. A closed pipe on
 * stderr must not raise SIGPIPE in the caller's process. */
static void write_to_stderr(const char *line, size_t length)
{
    sigset_t pipe_only;
    sigset_t before;
    sigemptyset(&pipe_only);
    sigaddset(&pipe_only, SIGPIPE);
    pthread_sigmask(SIG_BLOCK, &pipe_only, &before);
    if (write(STDERR_FILENO, line, length) < 0 && errno == EPIPE)
        (void)sigtimedwait(&pipe_only, NULL, &(struct timespec){0, 0});
    pthread_sigmask(SIG_SETMASK, &before, NULL);
}

void far_log(far_log_level level, const char *format, ...)
{
    if (!far_log_enabled(level))
        return;
    int saved_errno = errno;
    char text[2 * FAR_MESSAGE_BYTES] = "";
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    far_log_handler *handler = atomic_load(&redirected);
    if (handler) {
        handler(level, text);
    } else {
        char line[sizeof text + 64];
        int length =
            snprintf(line, sizeof line, "farcopy[%d] %s: %s\n", getpid(), names[level], text);
        if (length > 0)
            write_to_stderr(line, (size_t)length);
    }
    errno = saved_errno;
}
