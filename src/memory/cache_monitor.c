#include "memory/cache_monitor.h"

#include "memory/cache.h"
#include "memory/host.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/thread.h>

#include <errno.h>
#include <fcntl.h>
#include <linux/userfaultfd.h>
#include <poll.h>
#include <sys/eventfd.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

#ifndef UFFD_USER_MODE_ONLY
#define UFFD_USER_MODE_ONLY 1
#endif

enum { CATCH_UP_TRIES = 64 };
enum { CLEANUP_IDLE, CLEANUP_WANTED, CLEANUP_STOP };

static struct monitor {
    const far_monitor_client *client; /* null while the monitor is not running */
    bool denied;
    far_rwlock guard; /* keeps `events` open for far_monitor_catch_up */
    int events;
    int stop;
    pthread_t reader;
    pthread_t cleanup_thread;
    _Atomic uint32_t cleanup_state;
} monitor;

static _Atomic uint64_t generations_begun;
static _Atomic uint64_t generations_passed;

static void report(const struct uffd_msg *event)
{
    if (event->event == UFFD_EVENT_REMAP)
        monitor.client->changed(event->arg.remap.from, event->arg.remap.from + event->arg.remap.len,
                                true);
    else if (event->event == UFFD_EVENT_UNMAP || event->event == UFFD_EVENT_REMOVE)
        monitor.client->changed(event->arg.remove.start, event->arg.remove.end,
                                event->event == UFFD_EVENT_UNMAP);
}

static void *read_events(void *unused)
{
    (void)unused;
    struct pollfd waits[] = {{monitor.events, POLLIN, 0}, {monitor.stop, POLLIN, 0}};
    while (poll(waits, FAR_COUNT(waits), -1) < 0 || !waits[1].revents) {
        struct uffd_msg events[16];
        far_write_lock(monitor.client->lock);
        ssize_t length = read(monitor.events, events, sizeof events);
        for (ssize_t i = 0; i < length / (ssize_t)sizeof *events; i++)
            report(&events[i]);
        far_write_unlock(monitor.client->lock);
        uint32_t idle = CLEANUP_IDLE;
        if (atomic_compare_exchange_strong(&monitor.cleanup_state, &idle, CLEANUP_WANTED))
            far_futex_wake(&monitor.cleanup_state, 1);
    }
    /* Close the userfaultfd before this thread ends and discards its stack, which may once have
     * been watched. Replacing the descriptor with dup3 needs none of the locks that
     * far_descriptor_close takes. */
    (void)dup3(monitor.stop, monitor.events, O_CLOEXEC);
    return NULL;
}

static void *clean_up(void *unused)
{
    (void)unused;
    for (;;) {
        uint32_t state = CLEANUP_WANTED;
        if (atomic_compare_exchange_strong(&monitor.cleanup_state, &state, CLEANUP_IDLE))
            monitor.client->clean_up();
        else if (state == CLEANUP_STOP)
            return NULL;
        else
            far_futex_wait(&monitor.cleanup_state, CLEANUP_IDLE, FAR_FOREVER);
    }
}

static void stop_cleanup_thread(void)
{
    atomic_store(&monitor.cleanup_state, CLEANUP_STOP);
    far_futex_wake(&monitor.cleanup_state, 1);
    (void)pthread_join(monitor.cleanup_thread, NULL);
}

static far_status start_threads(void)
{
    atomic_store(&monitor.cleanup_state, CLEANUP_IDLE);
    FAR_TRY(far_thread_start(&monitor.cleanup_thread, "far-unpin", NULL, clean_up, NULL));
    far_status status = far_thread_start(&monitor.reader, "far-monitor", NULL, read_events, NULL);
    if (status != FAR_OK)
        stop_cleanup_thread();
    return status;
}

static void close_descriptors(void)
{
    far_descriptor_close(monitor.events);
    far_descriptor_close(monitor.stop);
    monitor.client = NULL;
}

/* The userfaultfd excludes faults in kernel mode, because an unprivileged process may open only
 * that kind. */
static bool start(const far_monitor_client *client)
{
    struct uffdio_api api = {.api = UFFD_API,
                             .features = UFFD_FEATURE_EVENT_UNMAP | UFFD_FEATURE_EVENT_REMOVE |
                                         UFFD_FEATURE_EVENT_REMAP | UFFD_FEATURE_PAGEFAULT_FLAG_WP};
    far_write_lock(&monitor.guard);
    monitor.client = client;
    monitor.stop = FAR_OWN(eventfd(0, EFD_CLOEXEC));
    monitor.events =
        FAR_OWN((int)syscall(SYS_userfaultfd, O_CLOEXEC | O_NONBLOCK | UFFD_USER_MODE_ONLY));
    far_status status =
        monitor.stop < 0 || monitor.events < 0 || ioctl(monitor.events, UFFDIO_API, &api) != 0
            ? far_fail_errno(errno, "userfaultfd")
            : start_threads();
    if (status != FAR_OK) {
        far_log(FAR_LOG_INFO, "registrations of host memory end with their regions: %s",
                far_last_error());
        monitor.denied = true;
        close_descriptors();
    }
    far_write_unlock(&monitor.guard);
    return status == FAR_OK;
}

/* Registers the range in write-protect mode and protects nothing, so no access ever faults. Only
 * private anonymous memory is accepted: other memory can lose its pages without an event, when a
 * hole is punched in its file. */
bool far_monitor_watch(const far_monitor_client *client, uint64_t start_address, uint64_t end)
{
    if (monitor.denied || !far_host_is_private(start_address, end) ||
        (!monitor.client && !start(client)))
        return false;
    struct uffdio_register watch = {.range = {start_address, end - start_address},
                                    .mode = UFFDIO_REGISTER_MODE_WP};
    return ioctl(monitor.events, UFFDIO_REGISTER, &watch) == 0;
}

void far_monitor_unwatch(uint64_t start_address, uint64_t end)
{
    struct uffdio_range range = {start_address, end - start_address};
    if (monitor.client)
        /* The range may be unmapped by now. */
        (void)ioctl(monitor.events, UFFDIO_UNREGISTER, &range);
}

void far_monitor_stop(void)
{
    if (!monitor.client)
        return;
    stop_cleanup_thread();
    far_write_lock(&monitor.guard);
    (void)eventfd_write(monitor.stop, 1); /* cannot overflow */
    (void)pthread_join(monitor.reader, NULL);
    close_descriptors();
    far_write_unlock(&monitor.guard);
}

uint64_t far_cache_generation(void)
{
    return atomic_load(&generations_begun) + 1;
}

bool far_monitor_has_passed(uint64_t generation)
{
    return generation && atomic_load(&generations_passed) >= generation;
}

/* The ioctl fails with EAGAIN from before an unmap releases the address space until the unmap's
 * event has been read. At other times it fails with EINVAL, because the range is empty. */
bool far_monitor_catch_up(void)
{
    uint64_t generation = atomic_fetch_add(&generations_begun, 1) + 1;
    struct uffdio_writeprotect nothing = {0};
    int error = EAGAIN;
    far_read_lock(&monitor.guard);
    for (unsigned i = 0; monitor.client && error == EAGAIN && i < CATCH_UP_TRIES; i++) {
        if (i)
            (void)sched_yield();
        error = ioctl(monitor.events, UFFDIO_WRITEPROTECT, &nothing) == 0 ? 0 : errno;
    }
    far_read_unlock(&monitor.guard);
    if (error != EINVAL)
        return false;
    uint64_t passed = atomic_load(&generations_passed);
    while (passed < generation &&
           !atomic_compare_exchange_weak(&generations_passed, &passed, generation))
        continue;
    return true;
}

void far_monitor_forget(void)
{
    monitor = (struct monitor){0};
}
