#include "runs.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

/* Extends `last` by `run`, if the result is still one run. */
static bool merge(far_run *last, const far_run *run)
{
    if (last->count == 1 && run->count == 1 && last->address + last->length == run->address) {
        last->length += run->length;
        last->stride = last->length;
        return true;
    }
    uint64_t stride = last->count == 1 ? run->address - last->address : last->stride;
    if (last->length != run->length || last->address + last->count * stride != run->address ||
        (run->count > 1 && run->stride != stride))
        return false;
    last->stride = stride;
    last->count += run->count;
    return true;
}

far_status far_mpi_runs_add(far_mpi_runs *runs, far_run run)
{
    if (!run.length || !run.count)
        return FAR_OK;
    if (run.count == 1 || run.stride == run.length) {
        run.stride = run.length *= run.count;
        run.count = 1;
    }
    if (runs->count && merge(&runs->items[runs->count - 1], &run))
        return FAR_OK;
    FAR_TRY(FAR_RESERVE(runs->items, runs->capacity, runs->count + 1));
    runs->items[runs->count++] = run;
    return FAR_OK;
}

far_status far_mpi_runs_repeat(far_mpi_runs *runs, const far_mpi_runs *part, uint64_t offset,
                               uint64_t count, uint64_t stride)
{
    if (!part->count)
        return FAR_OK;
    far_run run = part->items[0];
    if (part->count == 1 && (run.count == 1 || run.count * run.stride == stride)) {
        run.address += offset;
        run.stride = run.count == 1 ? stride : run.stride;
        run.count *= count;
        return far_mpi_runs_add(runs, run);
    }
    for (uint64_t copy = 0; copy < count; copy++, offset += stride) {
        for (size_t i = 0; i < part->count; i++) {
            run = part->items[i];
            run.address += offset;
            FAR_TRY(far_mpi_runs_add(runs, run));
        }
    }
    return FAR_OK;
}

far_status far_mpi_runs_add_prefix(far_mpi_runs *runs, const far_window_layout *layout,
                                   uint64_t bytes)
{
    const far_mpi_runs part = {(far_run *)layout->runs, layout->run_count, 0};
    uint64_t each = far_mpi_runs_bytes(&part);
    if (!each)
        return FAR_OK;
    FAR_TRY(far_mpi_runs_repeat(runs, &part, 0, bytes / each, layout->extent));
    uint64_t offset = bytes / each * layout->extent;
    bytes %= each;
    for (const far_run *next = layout->runs; bytes; next++) {
        far_run run = *next;
        run.address += offset;
        run.count = far_min(run.count, bytes / run.length);
        bytes -= run.count * run.length;
        FAR_TRY(far_mpi_runs_add(runs, run));
        if (run.count < next->count)
            return far_mpi_runs_add(runs, (far_run){.address = run.address + run.count * run.stride,
                                                    .length = bytes,
                                                    .count = 1});
    }
    return FAR_OK;
}

uint64_t far_mpi_runs_bytes(const far_mpi_runs *runs)
{
    uint64_t sum = 0;
    for (size_t i = 0; i < runs->count; i++) {
        uint64_t bytes = 0;
        if (__builtin_mul_overflow(runs->items[i].length, runs->items[i].count, &bytes) ||
            __builtin_add_overflow(sum, bytes, &sum))
            return UINT64_MAX;
    }
    return sum;
}

void far_mpi_runs_clear(far_mpi_runs *runs)
{
    free(runs->items);
    *runs = (far_mpi_runs){0};
}
