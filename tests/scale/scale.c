/* FARCOPY_SCALE=full takes the sizes of real use, and the best of three runs. Without it the sizes
 * are a twentieth of that, and each runs once. */
#include "scale.h"

#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

enum { MOST_STEPS = 16, FULL_RUNS = 3, BRIEF_DIVISOR = 20 };

/* What a step may take beyond its share: buffers and caches that fill up once. */
#define ALLOWANCE (2.0 * FAR_MIB)

static const workload workloads[] = {
    {"lists/equal", scale_lists, 1000000, "", EQUAL},
    {"lists/mixed", scale_lists, 1000000, "", MIXED},
    {"blocks/equal/host", scale_transfers, 120000, "", EQUAL},
    {"blocks/mixed/host", scale_transfers, 120000, "", MIXED},
    {"blocks/equal/tcp", scale_transfers, 120000, "paths=tcp", EQUAL},
    {"blocks/mixed/tcp", scale_transfers, 120000, "paths=tcp", MIXED},
    {"regions/ascending", scale_regions, 1300, "", ASCENDING},
    {"regions/descending", scale_regions, 1300, "", DESCENDING},
    {"regions/shuffled", scale_regions, 1300, "", SHUFFLED},
    {"regions/repeated", scale_regions, 1300, "", REPEATED},
    {"regions/shrinking", scale_regions, 1300, "", SHRINKING},
    {"regions/growing", scale_regions, 1300, "", GROWING},
    {"regions/sliding", scale_regions, 1300, "", SLIDING},
    {"regions/views", scale_regions, 100000, "", VIEWS},
    {"table/distinct", scale_table, 1000, "", DISTINCT},
    {"table/namesakes", scale_table, 1000, "", SHARED},
    {"connections/host", scale_connections, 64, "paths=cma,ring", 0},
    {"connections/tcp", scale_connections, 64, "paths=tcp", 0},
    {"flight/read/host", scale_flight, 2000, "paths=ring", FAR_READ},
    {"flight/write/host", scale_flight, 2000, "paths=ring", FAR_WRITE},
    {"flight/read/tcp", scale_flight, 2000, "paths=tcp", FAR_READ},
    {"flight/write/tcp", scale_flight, 2000, "paths=tcp", FAR_WRITE},
    {"windows", scale_windows, 200, "", 0},
    {"attachments", scale_attachments, 1300, "", 0},
};

/* For each unit of work. */
struct cost {
    double time;
    double bytes;
    size_t units;
};

static struct step {
    const char *name;
    struct cost costs[2]; /* at the usual size, and at the large one */
} steps[MOST_STEPS];

static bool full;
static bool large;
static size_t step_count;
static uint64_t began_at;
static double began_with;

size_t scale_most(void)
{
    const workload *work = test_data();
    return GROWTH * (full ? work->usual : work->usual / BRIEF_DIVISOR);
}

static double heap_bytes(void)
{
    struct mallinfo2 heap = mallinfo2();
    return (double)(heap.uordblks + heap.hblkhd);
}

void step_begin(void)
{
    began_with = heap_bytes();
    began_at = far_now();
}

void step_end(const char *name, size_t units)
{
    double time = (double)(far_now() - began_at) / (double)units;
    double bytes = (heap_bytes() - began_with) / (double)units;
    check(step_count < MOST_STEPS);
    struct step *step = &steps[step_count++];
    struct cost *best = &step->costs[large];
    step->name = name;
    if (!best->units || time < best->time)
        *best = (struct cost){time, bytes, units};
    step_begin();
}

static void report(const workload *work, const struct step *step)
{
    const struct cost *usual = &step->costs[0];
    const struct cost *grown = &step->costs[1];
    printf("%-19s %-26s %8zu | %10.1f %10.1f ns %5.2fx | %8.1f %8.1f B\n", work->name, step->name,
           usual->units, usual->time, grown->time, grown->time / usual->time, usual->bytes,
           grown->bytes);
    /* An array that doubles as it grows may be full at one size and half empty at the other. */
    double share = usual->bytes > 0 ? 2 * usual->bytes : 0;
    check_that(grown->bytes <= share + ALLOWANCE / (double)grown->units,
               "'%s' takes more memory for each unit as their number grows", step->name);
}

static void measure(void)
{
    const workload *work = test_data();
    memset(steps, 0, sizeof steps);
    for (unsigned run = 0; run < 2 * (full ? FULL_RUNS : 1); run++) {
        large = run % 2;
        step_count = 0;
        work->run(work, large ? scale_most() : scale_most() / GROWTH);
        test_clean_up();
    }
    for (size_t i = 0; i < step_count; i++)
        report(work, &steps[i]);
}

int main(int argc, char **argv)
{
    const char *scale = getenv("FARCOPY_SCALE");
    full = scale && strcmp(scale, "full") == 0;
    struct rlimit limit;
    check(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = limit.rlim_max;
    check(setrlimit(RLIMIT_NOFILE, &limit) == 0);

    test_case cases[FAR_COUNT(workloads)];
    for (size_t i = 0; i < FAR_COUNT(workloads); i++)
        cases[i] = (test_case){workloads[i].name, measure, &workloads[i]};
    if (!process_is_peer(argc, argv))
        printf("%-19s %-26s %8s | %31s | %19s\n", "workload", "step", "units",
               "time a unit: usual, 10x, ratio", "heap: usual, 10x");
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
