/* A publisher's layout, and the plan that a subscriber makes from it. Whatever the layout says, a
 * plan fills the subscriber's shard exactly once. */
#include "fuzz/fuzz.h"
#include "weights/plan.h"

#include <stdlib.h>

static uint16_t wanted[6][8];
static far_shards shards;
static far_slicing slicing;

void fuzz_prepare(void)
{
    static const uint64_t whole[] = {8, 8};
    far_shard shard = {sizeof shard, "w",   "float16",         2, 2, wanted, (uint64_t[]){6, 8},
                       NULL,         whole, (uint64_t[]){1, 0}};
    require(far_shards_open(&shards, fuzz_agent("subscriber"), &shard, 1, true) == FAR_OK);
    require(far_slicing_open(&slicing, &shards) == FAR_OK);

    far_layout layout = {0};
    shard.shape = (uint64_t[]){4, 8};
    for (uint64_t row = 0; row < 8; row += 4) {
        shard.offset = (uint64_t[]){row, 0};
        shard.strides = row ? (int64_t[]){2, -8} : NULL;
        require(far_layout_add(&layout, &shard) == FAR_OK);
    }
    fuzz_seed(layout.bytes, layout.length);
    free(layout.bytes);
}

static void check_plan(const far_plan *plan)
{
    uint64_t bytes = 0;
    for (const far_plan_run *run = plan->runs; run < plan->runs + plan->run_count; run++) {
        bool staged = run->local_region == FAR_PLAN_STAGED;
        require(far_within(run->local - (staged ? 0 : (uintptr_t)wanted),
                           (run->count - 1) * run->local_stride + run->length,
                           staged ? plan->pieces->staging_bytes : sizeof wanted));
        bytes += run->count * run->length;
    }
    require(bytes == sizeof wanted);
    void *staging = calloc(1, far_max(plan->pieces->staging_bytes, 1));
    require(staging);
    for (size_t i = 0; i < plan->scatter_count; i++) {
        far_nest nest;
        far_plan_scatter_nest(plan, &plan->scatters[i], (uintptr_t)staging, &nest);
        far_nest_copy(&nest);
    }
    free(staging);
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    far_catalog catalog = {.storage = malloc(far_max(length, 1))};
    require(catalog.storage);
    far_layout layout = {memcpy(catalog.storage, bytes, length), length, 0};
    far_plan plan = {0};
    if (far_layout_check(&layout) == FAR_OK && far_catalog_add(&catalog, &layout) == FAR_OK &&
        far_catalog_finish(&catalog) == FAR_OK &&
        far_plan_from_catalog(&plan, &slicing, 0, &catalog, NULL) == FAR_OK)
        check_plan(&plan);
    far_plan_clear(&plan);
    far_catalog_clear(&catalog);
    return 0;
}
