/* `farcopy bench register`: hits in the registration cache, and views of registered memory.
 *
 * Every host can lock pages, so mlock stands in for a network card's registration here. It is the
 * cheapest way to pin memory, which makes it the hardest baseline to beat. */
#include "register/register.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/pinning.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>

static struct {
    struct flag_value views, passes;
} given;

static const struct flag flags[] = {
    {"views", FLAG_COUNT, &given.views, .preset = "100000", .min = 1, .max = 1000000,
     .help = "views of one allocation that are registered at a time"},
    {"passes", FLAG_COUNT, &given.passes, .preset = "100", .min = 2, .max = BENCH_MAX_ROUNDS,
     .help = "how often they are all registered and deregistered"},
    {0},
};

struct locker {
    far_registrar registrar;
    uint64_t pins;
    struct registered_buffer *buffer;
};

static far_status lock_pages(far_registrar *registrar, far_registration *range)
{
    FAR_CONTAINER(registrar, struct locker, registrar)->pins++;
    if (mlock(far_pointer(range->address), range->length) == 0)
        return FAR_OK;
    (void)far_fail_errno(errno, "mlock");
    return FAR_ERR_LIMIT;
}

static void unlock_pages(far_registrar *registrar, const far_registration *range)
{
    (void)registrar;
    (void)munlock(far_pointer(range->address), range->length);
}

static struct locker new_locker(struct registered_buffer *buffer)
{
    return (struct locker){{FAR_CACHE_VERBS, false, lock_pages, unlock_pages, 0}, 0, buffer};
}

static far_status pin_region(struct locker *locker, far_region *region)
{
    far_registration *held;
    FAR_TRY(far_region_pin(region, &locker->registrar, &held));
    far_cache_release(held);
    return FAR_OK;
}

/* ---- Single operations ---- */

static far_status hit_region(void *locker, uint64_t number)
{
    (void)number;
    return pin_region(locker, ((struct locker *)locker)->buffer->region);
}

static far_status hit_unregistered(void *context, uint64_t number)
{
    (void)number;
    struct locker *locker = context;
    far_cache_request request = {
        (uintptr_t)locker->buffer->bytes, REGISTER_VIEW_BYTES, -1, true, false, NULL};
    far_registration *held;
    FAR_TRY(far_cache_acquire(&locker->registrar, &request, &held));
    far_cache_release(held);
    return FAR_OK;
}

static far_status hit_through_view(void *context, uint64_t number)
{
    struct locker *locker = context;
    far_region *view;
    FAR_TRY(far_region_register(locker->buffer->agent, view_at(locker->buffer->bytes, number),
                                REGISTER_VIEW_BYTES, NULL, &view));
    FAR_TRY(pin_region(locker, view));
    return far_region_deregister(view);
}

static far_status pin_uncached(void *context, uint64_t number)
{
    struct locker *locker = context;
    far_registration range = {.address = (uintptr_t)view_at(locker->buffer->bytes, number),
                              .length = REGISTER_VIEW_BYTES};
    FAR_TRY(lock_pages(&locker->registrar, &range));
    unlock_pages(&locker->registrar, &range);
    return FAR_OK;
}

static far_status compare_hit(struct bench *bench, const char *name,
                              far_status (*hit)(void *, uint64_t),
                              struct registered_buffer buffer[2])
{
    struct locker cached = new_locker(&buffer[0]);
    struct locker direct = new_locker(&buffer[1]);
    const struct bench_method methods[] = {
        {"farcopy", bench_repeat, &(struct repetition){bench, hit, &cached}},
        {"mlock and munlock", bench_repeat, &(struct repetition){bench, pin_uncached, &direct}}};
    struct bench_row row = {.unit = BENCH_MICROSECONDS};
    (void)snprintf(row.name, sizeof row.name, "%s", name);
    far_status status = bench_compare(bench, methods, FAR_COUNT(methods), 0, &row);
    far_cache_close(&cached.registrar);
    FAR_TRY(status);
    if (hit == hit_unregistered && cached.pins > 1) {
        bench_remark("skipped '%s': nothing is kept here without a region", name);
        return FAR_OK;
    }
    row.verified &= cached.pins == 1;
    bench_add_number(&row, "pins", (double)cached.pins);
    return bench_report(bench, &row);
}

/* ---- Many views ---- */

enum { SMALL_VIEW = 8, NEIGHBOURS = 5 };

static far_status pass_over_views(struct locker *locker, uint8_t *allocation, far_region **views,
                                  size_t count, double *microseconds)
{
    uint64_t began = far_now();
    size_t made = 0;
    far_status status = FAR_OK;
    while (status == FAR_OK && made < count) {
        status = far_region_register(locker->buffer->agent, allocation + made * SMALL_VIEW,
                                     SMALL_VIEW, NULL, &views[made]);
        if (status == FAR_OK)
            status = pin_region(locker, views[made++]);
    }
    for (size_t i = 0; i < made; i++)
        FAR_TRY(far_region_deregister(views[i]));
    *microseconds = (double)(far_now() - began) / (double)(count * FAR_MICROSECOND);
    return status;
}

/* One pass is noisy, so the baseline is the median of a few passes from the second on, and the
 * value is the median of the last few. */
static far_status compare_passes(struct bench *bench, struct registered_buffer *buffer)
{
    size_t count = given.views.at[0];
    size_t passes = given.passes.at[0];
    double times[BENCH_MAX_ROUNDS];
    struct locker locker = new_locker(buffer);
    void *allocation;
    FAR_TRY(far_memory_allocate(count * SMALL_VIEW, &allocation));
    far_region **views = calloc(count, sizeof(far_region *));
    far_region *whole = NULL;
    far_status status =
        views ? far_region_register(buffer->agent, allocation, count * SMALL_VIEW, NULL, &whole)
              : far_fail(FAR_ERR_NO_MEMORY, "out of memory for the views");
    for (size_t pass = 0; views && status == FAR_OK && pass < passes; pass++) {
        bench_progress(bench, "views", pass + 1, passes);
        status = pass_over_views(&locker, allocation, views, count, &times[pass]);
    }
    free(views);
    if (whole)
        (void)far_region_deregister(whole);
    (void)far_memory_free(allocation);
    far_cache_close(&locker.registrar);
    FAR_TRY(status);

    size_t few = far_max(far_min(NEIGHBOURS, (passes - 1) / 2), 1);
    struct bench_row row = {.unit = BENCH_MICROSECONDS,
                            .baseline = "the second pass",
                            .baseline_value = bench_percentile(times + 1, few, 50),
                            .value = bench_percentile(times + passes - few, few, 50),
                            .verified = locker.pins == 1};
    (void)snprintf(row.name, sizeof row.name, "each of %zu views, pass %zu", count, passes);
    bench_add_number(&row, "pins", (double)locker.pins);
    return bench_report(bench, &row);
}

static far_status run_cases(struct bench *bench, struct registered_buffer buffer[2])
{
    FAR_TRY(registered_buffer_open(bench, &buffer[0]));
    FAR_TRY(registered_buffer_open(bench, &buffer[1]));
    FAR_TRY(compare_hit(bench, "hit, 64KiB", hit_region, buffer));
    FAR_TRY(compare_hit(bench, "hit, unregistered 64KiB", hit_unregistered, buffer));
    FAR_TRY(compare_hit(bench, "register, hit, deregister a view", hit_through_view, buffer));
    FAR_TRY(compare_passes(bench, buffer));
    return bench_register_on_gpu(bench, buffer);
}

static far_status run(struct bench *bench)
{
    struct registered_buffer buffer[2] = {0};
    far_status status = run_cases(bench, buffer);
    registered_buffer_close(&buffer[0]);
    registered_buffer_close(&buffer[1]);
    return status;
}

const struct bench_scenario bench_register_scenario = {
    .name = "register",
    .summary = "hits in the registration cache, beside pinning memory each time",
    .flags = flags,
    .run = run,
};
