/* Finds how much of the processors' time has gone to other programs. */
#include "harness/bench.h"

#include <farcopy/backend/clock.h>

#include <ctype.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>
#include <unistd.h>

/* The kernel counts in ticks of 10 ms, so a shorter span would say little. */
#define SHORTEST_SPAN (200 * FAR_MILLISECOND)

/* The columns of a processor's line in /proc/stat. */
enum { USER, NICE, SYSTEM, IDLE, IO_WAIT, IRQ, SOFT_IRQ, STEAL, COLUMNS };

/* Interrupts mostly serve the benchmark, so they are not counted as taken. */
static void add_processor(char *columns, struct bench_host *host)
{
    uint64_t tick = FAR_SECOND / (uint64_t)sysconf(_SC_CLK_TCK);
    for (size_t i = 0; i < COLUMNS; i++) {
        uint64_t time = strtoull(columns, &columns, 10) * tick;
        host->total += time;
        host->taken += i <= SYSTEM || i == STEAL ? time : 0;
    }
}

static bool add_allowed_processors(struct bench_host *host)
{
    cpu_set_t allowed;
    FILE *file = sched_getaffinity(0, sizeof allowed, &allowed) ? NULL : fopen("/proc/stat", "re");
    if (!file)
        return false;
    for (char line[256]; fgets(line, sizeof line, file) && strncmp(line, "cpu", 3) == 0;) {
        char *columns;
        size_t processor = strtoul(line + 3, &columns, 10);
        if (isdigit((unsigned char)line[3]) && CPU_ISSET(processor, &allowed))
            add_processor(columns, host);
    }
    (void)fclose(file);
    return true;
}

static uint64_t nanoseconds(struct timeval time)
{
    return (uint64_t)time.tv_sec * FAR_SECOND + (uint64_t)time.tv_usec * FAR_MICROSECOND;
}

/* Counts this process and its children, both those that run and those that have ended. */
static bool add_own_processes(struct bench_host *host)
{
    struct rusage ended;
    FILE *file =
        getrusage(RUSAGE_CHILDREN, &ended) ? NULL : fopen("/proc/thread-self/children", "re");
    if (!file)
        return false;
    host->own = bench_cpu_time(0) + nanoseconds(ended.ru_utime) + nanoseconds(ended.ru_stime);
    for (char child[16]; fscanf(file, "%15s", child) == 1;)
        host->own += bench_cpu_time((pid_t)strtol(child, NULL, 10));
    (void)fclose(file);
    return true;
}

void bench_host_watch(struct bench_host *host)
{
    *host = (struct bench_host){.at = far_now()};
    if (add_allowed_processors(host) && add_own_processes(host))
        host->watcher = getpid();
}

double bench_host_others(struct bench_host *host)
{
    if (host->watcher != getpid() || far_now() - host->at < SHORTEST_SPAN)
        return host->others;
    struct bench_host before = *host;
    bench_host_watch(host);
    double others =
        (double)host->taken - (double)before.taken - ((double)host->own - (double)before.own);
    if (host->watcher && host->total > before.total && others > 0)
        host->others = others / (double)(host->total - before.total);
    return host->others;
}
