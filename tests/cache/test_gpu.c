/* The registration cache with GPU memory, and with host memory that is pinned for a GPU. */
#include "cache/fake.h"
#include "gpu/media.h"
#include "harness/plan.h"
#include "memory/gpu.h"

#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/pinning.h>

#include <string.h>

static fake *open_driver(void)
{
    if (gpu_lacking())
        skip_because("%s", gpu_lacking());
    fake *driver = fake_open(false);
    driver->blind = true;
    return driver;
}

/* Registers a view, uses it once, and deregisters it. Returns whether that was a hit. */
static bool use_view(fake *driver, far_agent *agent, uint8_t *address, size_t length)
{
    uint64_t before = driver->asked;
    far_region *view;
    far_registration *held;
    check_ok(far_region_register(agent, address, length, NULL, &view));
    check_ok(far_region_pin(view, &driver->registrar, &held));
    check(held->device == 0 &&
          far_within((uintptr_t)address - held->address, length, held->length));
    far_cache_release(held);
    check_ok(far_region_deregister(view));
    return driver->asked == before;
}

static void a_hundred_thousand_views_pin_their_allocation_once(void)
{
    fake *driver = open_driver();
    far_agent *agent = node_start(NULL, "viewer", NULL)->agent;
    uint8_t *memory = gpu_allocate(0, GPU_PLAIN, 8 * FAR_MIB);
    for (size_t i = 0; i < (TEST_TSAN ? 10000U : 100000U); i++)
        check(use_view(driver, agent, memory + 64 * i, 64) == (i > 0));
    check(driver->live == 1 && driver->live_bytes >= 8 * FAR_MIB);
    gpu_free(memory);
}

static void memory_allocated_again_at_an_address_is_never_a_hit(void)
{
    fake *driver = open_driver();
    far_agent *agent = node_start(NULL, "viewer", NULL)->agent;
    uint64_t invalidations = fake_counters().invalidations;
    unsigned repeats = 0;
    uint8_t *last = NULL;
    for (int life = 0; life < 20; life++) {
        uint8_t *memory = gpu_allocate(0, GPU_PLAIN, 4 * FAR_MIB);
        repeats += memory == last;
        check(!use_view(driver, agent, memory, 100) && use_view(driver, agent, memory + 500, 100));
        gpu_free(memory);
        last = memory;
    }
    if (!repeats)
        skip_because("the driver never gave an address again");
    check(fake_counters().invalidations >= invalidations + repeats);
}

/* A part of a chain can be replaced without a trace, and some pins keep freed memory. */
static void a_registration_without_a_buffer_id_ends_with_its_region(void)
{
    fake *driver = open_driver();
    far_agent *agent = node_start(NULL, "viewer", NULL)->agent;
    for (int plain = 0; plain <= 1; plain++) {
        uint8_t *memory = gpu_allocate(0, plain ? GPU_PLAIN : GPU_CHAIN, 6 * FAR_MIB);
        driver->holds_memory = plain;
        check(!use_view(driver, agent, memory, 5 * FAR_MIB) && driver->live == 0);
        gpu_free(memory);
    }
}

static void an_ipc_handle_is_kept_for_its_allocation_alone(void)
{
    open_driver();
    far_gpu_handle handles[2][2];
    far_cache_info before = FAR_INIT(before);
    far_cache_info after = FAR_INIT(after);
    check_ok(far_cache_describe(FAR_CACHE_CUDA_IPC, &before));
    for (size_t life = 0; life < 2; life++) {
        uint8_t *memory = gpu_allocate(0, GPU_PLAIN, 4 * FAR_MIB);
        for (size_t view = 0; view < 2; view++) {
            far_region_view region = {.address = (uintptr_t)memory + view, .length = 100};
            int descriptors[FAR_GPU_HANDLE_ALLOCATIONS];
            check_ok(far_gpu_export(&region, 0, &handles[life][view], descriptors));
        }
        check(memcmp(handles[life][0].ipc, handles[life][1].ipc, sizeof handles[0][0].ipc) == 0);
        gpu_free(memory);
    }
    check(memcmp(handles[0][0].ipc, handles[1][0].ipc, sizeof handles[0][0].ipc) != 0);
    check_ok(far_cache_describe(FAR_CACHE_CUDA_IPC, &after));
    check(after.misses == before.misses + 2 && after.hits == before.hits + 2);
}

/* The GPU would go on seeing the old pages through a pin that had stayed. */
static void host_memory_that_is_mapped_again_is_pinned_again(void)
{
    open_driver();
    node *agent = node_start(NULL, "agent", "gpu_pinning=on");
    buffer *host = buffer_create(agent, &host_medium, 4 * FAR_MIB);
    buffer *gpu = buffer_create(agent, &gpu_medium, 4 * FAR_MIB);
    void *bytes = far_pointer(host->place.address);
    buffer_open(gpu, 0);
    for (int life = 0; life < 3; life++) {
        buffer_open(host, 0);
        plan *moves = plan_create(FAR_WRITE, host, NULL, gpu, 1);
        plan_add(moves, 0, 0, 4 * FAR_MIB);
        plan_verify(moves, NULL);
        check_soon(gpu_is_pinned(bytes));
        buffer_close(host);
        check(!gpu_is_pinned(bytes));
        pages_map(bytes, 4 * FAR_MIB / page_bytes());
        buffer_fill(host);
    }
}

static void unregistered_memory_of_both_kinds_moves(void)
{
    open_driver();
    node *here = node_start(NULL, "here", "gpu_pinning=on");
    node *there = node_start(process_start(NULL), "there", NULL);
    buffer *remote = buffer_create(there, &gpu_medium, 4 * FAR_MIB);
    buffer_open(remote, 0);
    far_peer *peer = node_meet(here, there);
    static const medium *const kinds[] = {&gpu_medium, &chain_medium, &host_medium, &pinned_medium};
    for (size_t i = 0; i < 2 * FAR_COUNT(kinds); i++) {
        buffer *local = buffer_create(here, kinds[i / 2], 4 * FAR_MIB);
        plan *moves = plan_create(i % 2 ? FAR_READ : FAR_WRITE, local, peer, remote, 100);
        plan_scatter(moves, 1, 64 * FAR_KIB);
        check(strcmp(plan_verify(moves, NULL).path, "cuda") == 0);
        buffer_free(local);
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_hundred_thousand_views_pin_their_allocation_once),
        TEST(memory_allocated_again_at_an_address_is_never_a_hit),
        TEST(a_registration_without_a_buffer_id_ends_with_its_region),
        TEST(an_ipc_handle_is_kept_for_its_allocation_alone),
        TEST(host_memory_that_is_mapped_again_is_pinned_again),
        TEST(unregistered_memory_of_both_kinds_moves),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
