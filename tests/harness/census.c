#include "harness/census.h"

#include <dirent.h>
#include <glob.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

size_t census_heap(void)
{
    struct mallinfo2 heap = mallinfo2();
    return heap.uordblks + heap.hblkhd;
}

unsigned census_entries(const char *folder)
{
    unsigned count = 0;
    DIR *entries = opendir(folder);
    if (!entries)
        return 0;
    for (struct dirent *entry; (entry = readdir(entries));)
        count += entry->d_name[0] != '.';
    closedir(entries);
    return count;
}

static unsigned entries_of(pid_t id, const char *name)
{
    char path[64];
    snprintf(path, sizeof path, "/proc/%d/%s", id, name);
    return census_entries(path);
}

unsigned census_descriptors(pid_t id)
{
    return entries_of(id, "fd");
}

unsigned census_threads(pid_t id)
{
    return entries_of(id, "task");
}

/* Sums `value` over the lines of the files that match /proc/ID/PATTERN. */
static uint64_t sum_lines(pid_t id, const char *pattern, uint64_t (*value)(const char *line))
{
    char text[1024];
    glob_t paths;
    uint64_t sum = 0;
    snprintf(text, sizeof text, "/proc/%d/%s", id, pattern);
    check_that(glob(text, GLOB_NOSORT, NULL, &paths) == 0, "there is no %s", text);
    for (size_t i = 0; i < paths.gl_pathc; i++) {
        FILE *file = fopen(paths.gl_pathv[i], "re");
        if (!file)
            continue; /* the thread has ended */
        while (fgets(text, sizeof text, file))
            sum += value(text);
        fclose(file);
    }
    globfree(&paths);
    return sum;
}

static uint64_t is_shared(const char *line)
{
    const char *rights = strchr(line, ' ');
    return rights && strlen(rights) > 4 && rights[4] == 's';
}

unsigned census_mappings(pid_t id)
{
    return (unsigned)sum_lines(id, "maps", is_shared);
}

static const char *field(const char *line, const char *name)
{
    return strncmp(line, name, strlen(name)) == 0 ? line + strlen(name) : NULL;
}

static uint64_t is_running(const char *line)
{
    const char *state = field(line, "State:\t");
    return state && !strchr("TtZX", *state);
}

bool census_is_stopped(pid_t id)
{
    return sum_lines(id, "task/*/status", is_running) == 0;
}

static uint64_t sleeps(const char *line)
{
    const char *count = field(line, "voluntary_ctxt_switches:");
    return count ? strtoull(count, NULL, 10) : 0;
}

uint64_t census_sleeps(pid_t id)
{
    return sum_lines(id, "task/*/status", sleeps);
}

uint64_t census_cpu_time(pid_t id)
{
    clockid_t clock;
    struct timespec time;
    check(clock_getcpuclockid(id, &clock) == 0 && clock_gettime(clock, &time) == 0);
    return (uint64_t)time.tv_sec * FAR_SECOND + (uint64_t)time.tv_nsec;
}

static bool read_line(pid_t id, const char *thread, const char *name, char *line, int size)
{
    char path[320];
    snprintf(path, sizeof path, "/proc/%d/task/%s/%s", id, thread, name);
    FILE *file = fopen(path, "re");
    bool read = file && fgets(line, size, file);
    if (file)
        fclose(file);
    return read;
}

uint64_t census_driver_time(pid_t id)
{
    char line[128];
    uint64_t sum = 0;
    snprintf(line, sizeof line, "/proc/%d/task", id);
    DIR *threads = opendir(line);
    check(threads != NULL);
    for (struct dirent *entry; (entry = readdir(threads));)
        if (entry->d_name[0] != '.' && read_line(id, entry->d_name, "comm", line, sizeof line) &&
            strncmp(line, "cuda", strlen("cuda")) == 0 &&
            read_line(id, entry->d_name, "schedstat", line, sizeof line))
            sum += strtoull(line, NULL, 10);
    closedir(threads);
    return sum;
}
