/* A thread that logs only puts the line into a ring. A thread of the log's own, the writer, takes
 * it to stderr or to the handler, either of which may block for ever. The writer runs only while
 * there are lines. */
#include "util/log.h"

#include "util/text.h"
#include "util/thread.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/sync.h>

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define RING_BYTES FAR_MIB
#define LINE_BYTES (2 * FAR_MESSAGE_BYTES)

/* The writer waits this long for another line before it exits. */
#define IDLE_TIMEOUT (100 * FAR_MILLISECOND)

/* A flush gives up on a writer that has spent this long on one line. */
#define STALL_TIMEOUT (2 * FAR_SECOND)

/* The ring holds each line's header, and then its text without the final zero. */
struct header {
    uint16_t level;
    uint16_t length;
};

struct queue {
    far_mutex lock;
    size_t start; /* where in the ring the oldest line is */
    size_t used;
    uint64_t lines_put;
    uint64_t lines_removed;  /* by the writer, or to make room */
    uint64_t lines_finished; /* no line before this one is queued or being written */
    uint64_t dropped;
    uint64_t drops_reported;
    bool has_writer;
    uint64_t active_at; /* when the writer was started or last took a line, or 0 while it is idle */
    _Atomic uint32_t arrivals; /* the idle writer sleeps on this word */
    _Atomic uint32_t progress; /* a flush sleeps on this word */
    unsigned flushers;
};

static struct queue queue;
static char ring[RING_BYTES];
static _Thread_local bool is_writer;

static const char *const names[] = {
    [FAR_LOG_OFF] = "off",   [FAR_LOG_ERROR] = "error", [FAR_LOG_WARN] = "warn",
    [FAR_LOG_INFO] = "info", [FAR_LOG_DEBUG] = "debug", [FAR_LOG_TRACE] = "trace",
};

static const char *const synonyms[FAR_COUNT(names)] = {
    [FAR_LOG_OFF] = "none", [FAR_LOG_ERROR] = "err", [FAR_LOG_WARN] = "warning"};

static _Atomic int threshold = FAR_LOG_WARN;
static far_log_handler *_Atomic redirected;

far_status far_log_configure(const char *name)
{
    for (int level = FAR_LOG_OFF; level <= FAR_LOG_TRACE; level++)
        if (strcmp(name, names[level]) == 0 ||
            (synonyms[level] && strcmp(name, synonyms[level]) == 0)) {
            atomic_store_explicit(&threshold, level, memory_order_relaxed);
            return FAR_OK;
        }
    return FAR_FAIL(FAR_ERR_INVALID,
                    "log (FARCOPY_LOG): '%s' is not off, error, warn, info, debug or trace", name);
}

bool far_log_enabled(far_log_level level)
{
    return level > FAR_LOG_OFF &&
           (int)level <= atomic_load_explicit(&threshold, memory_order_relaxed);
}

/* ---- The ring, under the lock ---- */

static void put_bytes(const void *bytes, size_t length)
{
    size_t at = (queue.start + queue.used) % RING_BYTES;
    size_t first = far_min(length, RING_BYTES - at);
    memcpy(ring + at, bytes, first);
    memcpy(ring, (const char *)bytes + first, length - first);
    queue.used += length;
}

/* An empty ring starts over, so a log that keeps up touches only its first page. */
static void take_bytes(void *bytes, size_t length)
{
    size_t first = far_min(length, RING_BYTES - queue.start);
    memcpy(bytes, ring + queue.start, first);
    memcpy((char *)bytes + first, ring, length - first);
    queue.used -= length;
    queue.start = queue.used ? (queue.start + length) % RING_BYTES : 0;
}

static far_log_level take_line(char *text)
{
    struct header header;
    take_bytes(&header, sizeof header);
    take_bytes(text, header.length);
    text[header.length] = '\0';
    queue.lines_removed++;
    return (far_log_level)header.level;
}

/* The oldest lines make room, since the last ones before an exit or a hang tell the most. */
static void put_line(far_log_level level, const char *text, size_t length)
{
    struct header header = {(uint16_t)level, (uint16_t)length};
    for (char lost[LINE_BYTES]; queue.used + sizeof header + length > RING_BYTES; queue.dropped++)
        (void)take_line(lost);
    put_bytes(&header, sizeof header);
    put_bytes(text, length);
    queue.lines_put++;
}

/* ---- The writer ---- */

/* A line is one write, so that lines do not mix and no stdio lock is held across a fork. The writer
 * blocks every signal, so a closed pipe raises no SIGPIPE. */
static void write_to_stderr(far_log_level level, const char *text)
{
    char line[LINE_BYTES + 64];
    int length = snprintf(line, sizeof line, "farcopy[%d] %s: %s\n", getpid(), names[level], text);
    for (ssize_t done = 0; done < length;) {
        ssize_t written = write(STDERR_FILENO, line + done, (size_t)(length - done));
        if (written > 0)
            done += written;
        else if (written < 0 && (errno == EAGAIN || errno == EINTR))
            (void)poll(&(struct pollfd){.fd = STDERR_FILENO, .events = POLLOUT}, 1, -1);
        else
            return;
    }
}

/* Called with the lock, and returns with it. */
static void write_next_line(void)
{
    char text[LINE_BYTES];
    uint64_t drops = queue.dropped - queue.drops_reported;
    far_log_level level = take_line(text);
    uint64_t removed = queue.lines_removed;
    queue.drops_reported = queue.dropped;
    queue.active_at = far_now();
    far_unlock(&queue.lock);

    far_log_handler *handler = atomic_load(&redirected);
    handler = handler ? handler : write_to_stderr;
    if (drops) {
        char notice[128];
        (void)snprintf(notice, sizeof notice,
                       "%" PRIu64 " log lines were dropped, because the log's reader fell behind",
                       drops);
        handler(FAR_LOG_WARN, notice);
    }
    handler(level, text);

    far_lock(&queue.lock);
    queue.lines_finished = removed;
    atomic_fetch_add(&queue.progress, 1);
    if (queue.flushers)
        far_futex_wake(&queue.progress, INT32_MAX);
}

/* Called with the lock, and returns with it. Waits for a line, and returns false if no line has
 * come. */
static bool await_line(void)
{
    uint32_t seen = atomic_load(&queue.arrivals);
    queue.active_at = 0;
    far_unlock(&queue.lock);
    far_futex_wait(&queue.arrivals, seen, far_now() + IDLE_TIMEOUT);
    far_lock(&queue.lock);
    return queue.used;
}

static void *run_writer(void *unused)
{
    is_writer = true;
    (void)pthread_setname_np(pthread_self(), "far-log"); /* only for people to read */
    far_lock(&queue.lock);
    while (queue.used || await_line())
        write_next_line();
    queue.has_writer = false;
    far_unlock(&queue.lock);
    return unused;
}

static bool start_writer(void)
{
    pthread_t thread;
    if (far_thread_create(&thread, run_writer, NULL) != 0)
        return false;
    (void)pthread_detach(thread); /* cannot fail for a thread that was just made */
    return true;
}

/* Under the lock. If no thread can be started, the next line or flush tries again. */
static void wake_writer(void)
{
    if (queue.has_writer && queue.active_at)
        return;
    queue.active_at = far_now();
    if (queue.has_writer) {
        atomic_fetch_add(&queue.arrivals, 1);
        far_futex_wake(&queue.arrivals, 1);
    } else {
        queue.has_writer = start_writer();
    }
}

/* ---- Callers ---- */

void far_log(far_log_level level, const char *format, ...)
{
    if (!far_log_enabled(level))
        return;
    int saved_errno = errno;
    char raw[LINE_BYTES] = "";
    char text[LINE_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(raw, sizeof raw, format, arguments);
    va_end(arguments);
    size_t length = far_copy_printable(text, sizeof text, raw);

    far_lock(&queue.lock);
    put_line(level, text, length);
    wake_writer();
    far_unlock(&queue.lock);
    errno = saved_errno;
}

void far_log_flush(void)
{
    if (is_writer)
        return;
    far_lock(&queue.lock);
    uint64_t wanted = queue.lines_put;
    if (queue.used)
        wake_writer();
    queue.flushers++;
    while (queue.lines_finished < wanted && queue.has_writer &&
           far_now() < queue.active_at + STALL_TIMEOUT) {
        uint32_t seen = atomic_load(&queue.progress);
        uint64_t until = queue.active_at + STALL_TIMEOUT;
        far_unlock(&queue.lock);
        far_futex_wait(&queue.progress, seen, until);
        far_lock(&queue.lock);
    }
    queue.flushers--;
    far_unlock(&queue.lock);
}

/* The second flush waits for a line that came between the first one and the change. */
void far_log_redirect(far_log_handler *handler)
{
    far_log_flush();
    atomic_store(&redirected, handler);
    far_log_flush();
}

uint64_t far_log_dropped(void)
{
    far_lock(&queue.lock);
    uint64_t dropped = queue.dropped;
    far_unlock(&queue.lock);
    return dropped;
}

/* ---- Fork and exit ---- */

/* The writer and any holder of the lock are gone, and the queued lines are the parent's to write.
 * So a fork need not wait for the log, nor the log for a fork. */
static void reset_in_child(void)
{
    queue = (struct queue){0};
}

static __attribute__((constructor)) void install_fork_handler(void)
{
    (void)pthread_atfork(NULL, NULL, reset_in_child); /* fails only without any memory */
}

/* A destructor runs after the program's own exit handlers, which may still log. */
static __attribute__((destructor)) void flush_at_exit(void)
{
    far_log_flush();
}
