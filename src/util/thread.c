#include "util/thread.h"

#include <farcopy/backend/parse.h>

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>

int far_thread_create(pthread_t *thread, void *(*function)(void *), void *argument)
{
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    /* Blocking a fault would only hide it from the program's crash handler. */
    sigdelset(&all, SIGSEGV);
    sigdelset(&all, SIGBUS);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    int error = pthread_create(thread, NULL, function, argument);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return error;
}

far_status far_thread_start(pthread_t *thread, const char *name, const cpu_set_t *cpus,
                            void *(*function)(void *), void *argument)
{
    cpu_set_t near;
    if (!cpus) {
        FAR_TRY(far_cpus_choose(NULL, &near));
        cpus = &near;
    }
    int error = far_thread_create(thread, function, argument);
    if (error)
        return far_fail_errno(error, "cannot start the thread %s", name);

    (void)pthread_setname_np(*thread, name); /* only for people to read */
    error = pthread_setaffinity_np(*thread, sizeof *cpus, cpus);
    if (error)
        far_log(FAR_LOG_WARN, "the thread %s could not be given its processors (errno %d)", name,
                error);
    return FAR_OK;
}

void far_thread_move_away(pthread_t thread)
{
    cpu_set_t allowed;
    int here = sched_getcpu();
    if (here < 0 || pthread_getaffinity_np(thread, sizeof allowed, &allowed) != 0)
        return;
    cpu_set_t elsewhere = allowed;
    CPU_CLR((size_t)here, &elsewhere);
    if (CPU_COUNT(&elsewhere) && pthread_setaffinity_np(thread, sizeof elsewhere, &elsewhere) == 0)
        (void)pthread_setaffinity_np(thread, sizeof allowed, &allowed); /* cannot fail */
}

bool far_read_text(const char *path, char *text, size_t size)
{
    int file = open(path, O_RDONLY | O_CLOEXEC);
    if (file < 0)
        return false;
    ssize_t length = read(file, text, size - 1);
    (void)close(file);
    if (length < 0)
        return false;
    text[length] = '\0';
    return true;
}

static void keep_to_node(cpu_set_t *cpus)
{
    unsigned node;
    char path[64];
    char text[4096];
    cpu_set_t near;
    if (syscall(SYS_getcpu, NULL, &node, NULL) != 0)
        return;
    (void)snprintf(path, sizeof path, "/sys/devices/system/node/node%u/cpulist", node);
    if (!far_read_text(path, text, sizeof text) || !far_parse_cpus(text, &near))
        return;
    CPU_AND(&near, &near, cpus);
    if (CPU_COUNT(&near) > 0)
        *cpus = near;
}

far_status far_cpus_choose(const char *affinity, cpu_set_t *cpus)
{
    if (!affinity) {
        if (sched_getaffinity(0, sizeof *cpus, cpus) != 0)
            return far_fail_errno(errno, "sched_getaffinity");
        keep_to_node(cpus);
        return FAR_OK;
    }
    if (!far_parse_cpus(affinity, cpus))
        return FAR_FAIL(FAR_ERR_INVALID,
                        "affinity (FARCOPY_AFFINITY): '%s' is not a list such as 0-3,8", affinity);
    long present = sysconf(_SC_NPROCESSORS_CONF);
    for (long cpu = present; cpu > 0 && cpu < CPU_SETSIZE; cpu++)
        if (CPU_ISSET((size_t)cpu, cpus))
            return FAR_FAIL(FAR_ERR_INVALID,
                            "affinity (FARCOPY_AFFINITY): this host has no processor %ld", cpu);
    return FAR_OK;
}

static bool is_one_core(const cpu_set_t *cpus)
{
    char path[96];
    char text[256];
    cpu_set_t siblings;
    (void)snprintf(path, sizeof path, "/sys/devices/system/cpu/cpu%d/topology/thread_siblings_list",
                   sched_getcpu());
    if (CPU_COUNT(cpus) == 1)
        return true;
    if (!far_read_text(path, text, sizeof text) || !far_parse_cpus(text, &siblings))
        return false;
    CPU_AND(&siblings, &siblings, cpus);
    return CPU_EQUAL(&siblings, cpus);
}

/* The kernel limits a requested affinity to the cpuset, so asking for every processor reveals that
 * set. A new thread asks, so that the caller stays on its core. */
static void *find_allowed(void *cpus)
{
    cpu_set_t all;
    memset(&all, 0xff, sizeof all);
    if (sched_setaffinity(0, sizeof all, &all) == 0)
        (void)sched_getaffinity(0, sizeof all, cpus);
    return NULL;
}

bool far_cpus_widen_one_core(cpu_set_t *cpus)
{
    pthread_t thread;
    if (!is_one_core(cpus) || far_thread_create(&thread, find_allowed, cpus) != 0)
        return false;
    (void)pthread_join(thread, NULL);
    keep_to_node(cpus);
    return true;
}

/* Lowers `usable` to the whole processors that `quota` microseconds in each `period` pay for. */
static unsigned within_quota(unsigned usable, long quota, long period)
{
    if (quota <= 0 || period <= 0)
        return usable;
    return (unsigned)far_min(usable, far_max((uint64_t)(quota / period), 1));
}

/* Under cgroup v2 the quota of every ancestor binds too. */
static unsigned within_cgroup_v2(unsigned usable)
{
    char groups[PATH_MAX];
    if (!far_read_text("/proc/self/cgroup", groups, sizeof groups))
        return usable;
    char *group = strstr(groups, "0::/");
    if (!group)
        return usable;
    group += strlen("0::");
    for (char *end = group + strcspn(group, "\n"); end; end = strrchr(group, '/')) {
        *end = '\0';
        char path[PATH_MAX + 32];
        char text[64];
        char *period;
        (void)snprintf(path, sizeof path, "/sys/fs/cgroup%s/cpu.max", group);
        if (!far_read_text(path, text, sizeof text))
            continue;
        long quota = strtol(text, &period, 10); /* "max" reads as 0 */
        usable = within_quota(usable, quota, strtol(period, NULL, 10));
    }
    return usable;
}

unsigned far_cpus_usable(const cpu_set_t *cpus)
{
    unsigned usable = (unsigned)far_max((uint64_t)CPU_COUNT(cpus), 1);
    char quota[32];
    char period[32];
    if (far_read_text("/sys/fs/cgroup/cpu/cpu.cfs_quota_us", quota, sizeof quota) &&
        far_read_text("/sys/fs/cgroup/cpu/cpu.cfs_period_us", period, sizeof period))
        return within_quota(usable, strtol(quota, NULL, 10), strtol(period, NULL, 10));
    return within_cgroup_v2(usable);
}
