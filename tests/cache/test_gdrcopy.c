/* Small copies between host and GPU memory, on the stand-ins for the driver and for GDRCopy. */
#include "cache/gdrcopy_standin.h"
#include "gpu/media.h"
#include "harness/plan.h"

#include <farcopy/cache.h>

#include <dlfcn.h>
#include <string.h>

static gdr_standin_state *gdr;

typedef struct sides {
    buffer *host;
    buffer *gpu;
} sides;

static sides open_unmapped(const medium *host, const char *options)
{
    void *library = dlopen("libgdrapi.so.2", RTLD_NOW);
    gdr = library ? dlsym(library, "gdr_standin") : NULL;
    if (!gdr || gpu_lacking())
        skip_because("it needs the stand-ins on LD_LIBRARY_PATH");
    check_ok(far_cache_flush());
    check(gdr->live == 0);
    memset(gdr, 0, sizeof *gdr);
    node *agent = node_start(NULL, "agent", options);
    sides two = {buffer_create(agent, host, FAR_MIB), buffer_create(agent, &gpu_medium, FAR_MIB)};
    buffer_open(two.host, 0);
    buffer_open(two.gpu, 0);
    return two;
}

/* Returns whether it went through GDRCopy. A write goes into the GPU. */
static bool copy(const sides *two, far_operation operation, uint64_t offset, uint64_t length)
{
    size_t before = gdr->written + gdr->read;
    plan *moves = plan_create(operation, two->host, NULL, two->gpu, 1);
    plan_add(moves, test_between(0, FAR_MIB - length), offset, length);
    check(strcmp(plan_verify(moves, NULL).path, "cuda") == 0);
    return gdr->written + gdr->read >= before + length;
}

/* The first copy to a part of the GPU's memory only maps it. */
static sides open_sides(const medium *host, const char *options)
{
    sides two = open_unmapped(host, options);
    (void)copy(&two, FAR_WRITE, 0, 1);
    return two;
}

static void a_post_maps_one_section_at_most(void)
{
    enum { SECTIONS = 8, SECTION = 2 << 20 };
    sides two = open_unmapped(&host_medium, NULL);
    gdr->largest = SECTION;
    two.gpu = buffer_create(two.gpu->owner, &gpu_medium, (uint64_t)SECTIONS * SECTION);
    buffer_open(two.gpu, 0);
    plan *moves = plan_create(FAR_WRITE, two.host, NULL, two.gpu, SECTIONS - 1);
    uint64_t edge = SECTION - two.gpu->place.address % (64 * FAR_KIB); /* a page of the GPU */
    for (uint64_t i = 0; i < SECTIONS - 1; i++) /* each block lies in two sections */
        plan_add(moves, i * 100, edge + i * SECTION - 50, 100);
    for (unsigned post = 1; post <= SECTIONS + 2; post++) {
        size_t before = gdr->written;
        buffer_fill(two.host);
        plan_verify(moves, NULL);
        check(gdr->refusals == 0 && gdr->pins == far_min(post, SECTIONS));
        check(post <= SECTIONS || gdr->written == before + (size_t)(SECTIONS - 1) * 100);
    }
    check(copy(&two, FAR_READ, edge - 50, 100));
}

static void repeated_copies_pin_and_map_once(void)
{
    sides two = open_sides(&host_medium, NULL);
    for (unsigned round = test_rounds(60); round > 0; round--) {
        uint64_t length = test_magnitude(1, 2048);
        buffer_register(two.gpu, test_between(0, FAR_MIB / 2), FAR_MIB / 2, 0);
        check(copy(&two, round % 2 ? FAR_READ : FAR_WRITE, test_between(0, FAR_MIB - length),
                   length));
    }
    check(copy(&two, FAR_WRITE, 0, 1) && copy(&two, FAR_READ, FAR_MIB - 1, 1));
    far_cache_info info = FAR_INIT(info);
    check_ok(far_cache_describe(FAR_CACHE_GDRCOPY, &info));
    check(gdr->pins == 1 && gdr->maps == 1 && info.entries == 1 && info.hits >= test_rounds(60));
}

static void the_threshold_decides(void)
{
    sides two = open_sides(&mapped_medium, "gdrcopy_threshold=16k");
    check(copy(&two, FAR_WRITE, 5, 16384) && !copy(&two, FAR_WRITE, 5, 16385));
    check(copy(&two, FAR_READ, 5, 1024) && !copy(&two, FAR_READ, 5, 1025));
    sides off = open_sides(&host_medium, "gdrcopy_threshold=off");
    check(!copy(&off, FAR_WRITE, 0, 8) && gdr->pins == 0);
}

static void memory_that_was_freed_is_mapped_afresh(void)
{
    sides two = open_unmapped(&host_medium, NULL);
    for (unsigned life = 1; life <= 5; life++) {
        check(!copy(&two, FAR_WRITE, 100, 100) && copy(&two, FAR_WRITE, 100, 100));
        buffer_close(two.gpu);
        buffer_open(two.gpu, 0);
        check(copy(&two, FAR_READ, 100, 100) && gdr->pins == life);
        buffer_close(two.gpu);
        buffer_free(two.gpu);
        two.gpu = buffer_create(two.gpu->owner, &gpu_medium, FAR_MIB);
        buffer_open(two.gpu, 0);
    }
}

static void the_gpu_copies_what_cannot_be_mapped(void)
{
    sides two = open_unmapped(&host_medium, NULL);
    gdr->largest = 128 * FAR_KIB;
    check(!copy(&two, FAR_WRITE, 0, 8) && !copy(&two, FAR_READ, 0, 8));
    check(gdr->refusals == 1 && gdr->pins == 0);
}

static void memory_that_can_be_remapped_is_never_mapped(void)
{
    sides two = open_unmapped(&host_medium, NULL);
    two.gpu = buffer_create(two.gpu->owner, &chain_medium, FAR_MIB);
    buffer_open(two.gpu, 0);
    check(!copy(&two, FAR_WRITE, 0, 8) && !copy(&two, FAR_READ, 0, 8) && gdr->pins == 0);
}

static void copy_on_a_thread(unsigned number, void *plans)
{
    for (int round = 0; round < 20; round++) {
        const plan *moves = ((plan **)plans)[number];
        far_transfer *transfer;
        check_ok(far_transfer_create(moves->local->owner->agent, FAR_WRITE, moves->local_blocks,
                                     NULL, moves->remote_blocks, moves->count, NULL, &transfer));
        check_ok(far_transfer_post(transfer));
        check_ok(far_transfer_wait(transfer, PATIENCE));
        check_ok(far_transfer_release(transfer));
        check_ok(far_cache_flush());
    }
}

static void threads_map_and_unmap_in_turn(void)
{
    sides two = open_sides(&host_medium, NULL);
    plan *plans[4];
    for (size_t i = 0; i < FAR_COUNT(plans); i++) {
        buffer *own = buffer_create(two.host->owner, &gpu_medium, 64 * FAR_KIB);
        buffer_open(own, 0);
        plans[i] = plan_create(FAR_WRITE, two.host, NULL, own, 10);
        plan_scatter(plans[i], 1, 1000);
    }
    test_threads(FAR_COUNT(plans), copy_on_a_thread, plans);
    for (size_t i = 0; i < FAR_COUNT(plans); i++) {
        plan_apply(plans[i]);
        buffer_check(plans[i]->remote);
    }
    check(gdr->pins >= FAR_COUNT(plans));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(repeated_copies_pin_and_map_once),
        TEST(the_threshold_decides),
        TEST(memory_that_was_freed_is_mapped_afresh),
        TEST(the_gpu_copies_what_cannot_be_mapped),
        TEST(threads_map_and_unmap_in_turn),
        TEST(a_post_maps_one_section_at_most),
        TEST(memory_that_can_be_remapped_is_never_mapped),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
