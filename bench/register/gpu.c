/* Times pinning host memory for a GPU: through the cache, and anew for each use. */
#include "harness/gpu.h"
#include "register/register.h"

#include "memory/gpu_copy.h"

#include <farcopy/backend/gpu_mapping.h>

#include <stdio.h>
#include <string.h>

enum { COPY_BYTES = 4096 };

struct use {
    uint8_t *host;
    void *device; /* the copy's destination, or null to pin without copying */
    bool cached;
    far_cache_owner owner;
};

static far_status copy_in(const struct use *use, uint64_t from)
{
    far_gpu_copy *copy;
    far_gpu_plan plan = {.multiprocessors = FAR_OFF, .link = FAR_GPU_LINK_PCIE, .urgent = true};
    FAR_TRY(far_gpu_copy_begin(&plan, &copy));
    far_gpu_copy_add(copy, (uintptr_t)use->device, from, COPY_BYTES);
    far_gpu_copy_start(copy);
    far_status status;
    while ((status = far_gpu_copy_test(copy)) == FAR_PENDING)
        far_relax();
    return status;
}

static void drop_pins(struct use *use)
{
    far_cache_disown(&use->owner);
    use->owner = (far_cache_owner){0};
}

static far_status use_once(void *context, uint64_t number)
{
    (void)number;
    struct use *use = context;
    far_gpu_host_range range = {(uintptr_t)use->host, REGISTER_VIEW_BYTES, &use->owner, true};
    far_registration *pin;
    uint64_t seen;
    FAR_TRY(far_gpu_pin_acquire(0, &range, &pin, &seen));
    far_status status = use->device ? copy_in(use, seen) : FAR_OK;
    far_cache_release(pin);
    if (!use->cached)
        drop_pins(use);
    return status;
}

static far_status check_copies(const struct use *uses, bool *verified)
{
    uint8_t arrived[COPY_BYTES];
    for (size_t i = 0; i < 2 && uses[i].device; i++) {
        FAR_TRY(gpu_copy(arrived, uses[i].device, sizeof arrived));
        FAR_TRY(gpu_finish());
        *verified &= memcmp(arrived, uses[i].host, sizeof arrived) == 0;
    }
    return FAR_OK;
}

static far_status compare(struct bench *bench, uint8_t *host, uint8_t *device)
{
    struct use uses[] = {{.host = view_at(host, 0), .device = device, .cached = true},
                         {.host = view_at(host, 2), .device = device ? device + COPY_BYTES : NULL}};
    const struct bench_method methods[] = {
        {"farcopy", bench_repeat, &(struct repetition){bench, use_once, &uses[0]}},
        {"pin and unpin each time", bench_repeat, &(struct repetition){bench, use_once, &uses[1]}}};
    struct bench_row row = {.unit = BENCH_MICROSECONDS, .target = device ? 0 : 100};
    (void)snprintf(row.name, sizeof row.name, "%s",
                   device ? "4KiB to the GPU from a 64KiB buffer"
                          : "hit, 64KiB pinned for the GPU");
    bench_pattern_fill(host, REGISTER_POOL_BYTES, bench->seed, 0);
    far_status status = bench_compare(bench, methods, FAR_COUNT(methods), 0, &row);
    drop_pins(&uses[0]);
    FAR_TRY(status);
    FAR_TRY(check_copies(uses, &row.verified));
    return bench_report(bench, &row);
}

far_status bench_register_on_gpu(struct bench *bench, struct registered_buffer *buffer)
{
    char detail[256];
    if (!far_gpu_probe(detail, sizeof detail)) {
        bench_remark("skipped the cases with a GPU: %s", detail);
        return FAR_OK;
    }
    void *device;
    FAR_TRY(gpu_use(0));
    FAR_TRY(gpu_allocate((size_t)2 * COPY_BYTES, &device));
    far_status status = compare(bench, buffer->bytes, NULL);
    if (status == FAR_OK)
        status = compare(bench, buffer->bytes, device);
    gpu_free(device);
    return status;
}
