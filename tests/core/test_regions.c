/* Registering memory, the allocator, and how an address finds its region. */
#include "fixture.h"

#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static far_region_info describe(const far_region *region)
{
    far_region_info info = FAR_INIT(info);
    check_ok(far_region_describe(region, &info));
    return info;
}

static void bad_ranges_and_options_are_refused(void)
{
    node *owner = node_start(NULL, "owner", NULL);
    far_agent *agent = owner->agent;
    char *bytes = test_memory(100, 1);
    far_region *region = NULL;
    check_error(far_region_register(agent, NULL, 100, NULL, &region), FAR_ERR_INVALID, "null");
    check_error(far_region_register(agent, bytes, 0, NULL, &region), FAR_ERR_INVALID, "length");
    check_error(far_region_register(agent, bytes, SIZE_MAX, NULL, &region), FAR_ERR_RANGE,
                "overflow");
    far_region_options options = {sizeof options, .flags = 1U << 20};
    check_error(far_region_register(agent, bytes, 100, &options, &region), FAR_ERR_INVALID,
                "flags");
    options = (far_region_options){sizeof options, .kind = FAR_KIND_FILE};
    check_error(far_region_register(agent, bytes, 100, &options, &region), FAR_ERR_INVALID, "kind");
    options.kind = FAR_KIND_GPU;
    check_error(far_region_register(agent, bytes, 100, &options, &region), FAR_ERR_MISMATCH, "GPU");
    check(!region && node_describe(owner).regions == 0);
}

static void the_pages_are_looked_at(void)
{
    far_agent *agent = node_start(NULL, "owner", NULL)->agent;
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    char *pages = mmap(NULL, 3 * page, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(pages != MAP_FAILED);
    far_region *region;
    check_ok(far_region_register(agent, pages, 3 * page, NULL, &region));
    check(describe(region).flags == FAR_REGION_READ_ONLY);
    check_ok(far_region_deregister(region));

    check(mprotect(pages, page, PROT_NONE) == 0);
    check_error(far_region_register(agent, pages, page, NULL, &region), FAR_ERR_PERMISSION, "read");
    check(mprotect(pages, page, PROT_READ) == 0 && munmap(pages + page, page) == 0);
    check_error(far_region_register(agent, pages, 3 * page, NULL, &region), FAR_ERR_RANGE,
                "mapped");
    check(munmap(pages, 3 * page) == 0);
}

static void the_allocator_gives_zeroed_pages_and_guards_them(void)
{
    enum { LENGTH = 100001 };
    far_agent *agent = node_start(NULL, "owner", NULL)->agent;
    void *memory;
    check_ok(far_memory_allocate(LENGTH, &memory));
    check((uintptr_t)memory % (uintptr_t)sysconf(_SC_PAGESIZE) == 0);
    check(bytes_differ_at(memory, test_memory(LENGTH, 1), LENGTH) == LENGTH);

    far_region *region;
    check_ok(far_region_register(agent, (char *)memory + 7, 100, NULL, &region));
    check(describe(region).mapped && describe(region).kind == FAR_KIND_HOST);
    check_error(far_memory_free(memory), FAR_ERR_BUSY, "region");
    check_ok(far_region_deregister(region));
    check_status(far_memory_free((char *)memory + 4096), FAR_ERR_INVALID);
    check_ok(far_memory_free(memory));
    check_status(far_memory_free(memory), FAR_ERR_INVALID);
    check_status(far_memory_allocate(0, &memory), FAR_ERR_INVALID);
    check_status(far_memory_allocate(SIZE_MAX, &memory), FAR_ERR_NO_MEMORY);
}

static int by_value(const void *left, const void *right)
{
    uint64_t a = *(const uint64_t *)left;
    uint64_t b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

enum { CHURNERS = 4, CHURNS = 2000 };

struct churn {
    buffer *memory;
    uint64_t keys[CHURNERS * CHURNS];
};

static void churn(unsigned number, void *shared)
{
    struct churn *all = shared;
    far_agent *agent = all->memory->owner->agent;
    far_block block = buffer_block(all->memory, number * 100, 100);
    for (size_t i = 0; i < CHURNS; i++) {
        far_region *region;
        far_list *list;
        check_ok(far_region_register(agent, far_pointer(block.address), 100, NULL, &region));
        all->keys[(size_t)number * CHURNS + i] = describe(region).key;
        check_ok(far_list_create(agent, NULL, FAR_KIND_HOST, &block, 1, &list));
        check_ok(far_region_deregister(region));
        check_ok(far_list_release(list));
    }
}

static void keys_never_repeat_though_threads_race(void)
{
    struct churn *all = test_memory(1, sizeof *all);
    all->memory = buffer_create(node_start(NULL, "owner", NULL), &host_medium, 4096);
    test_threads(CHURNERS, churn, all);
    qsort(all->keys, FAR_COUNT(all->keys), sizeof all->keys[0], by_value);
    for (size_t i = 1; i < FAR_COUNT(all->keys); i++)
        check(all->keys[i - 1] != all->keys[i]);
    check(node_describe(all->memory->owner).regions == 0);
}

struct modelled {
    far_region *region;
    uint64_t offset;
    uint64_t length;
    unsigned age;
    bool read_only;
};

/* What making a write to this range gives: the newest region's permission shows which was found. */
static far_status model_answer(const struct modelled *regions, size_t count, uint64_t offset,
                               uint64_t length)
{
    const struct modelled *found = NULL;
    for (const struct modelled *next = regions; next < regions + count; next++)
        if (next->region && next->offset <= offset &&
            offset + length <= next->offset + next->length && (!found || next->age > found->age))
            found = next;
    if (!found)
        return FAR_ERR_RANGE;
    return found->read_only ? FAR_ERR_PERMISSION : FAR_OK;
}

static void overlapping_regions_resolve_as_a_plain_model_says(void)
{
    enum { SPACE = 2000, REGIONS = 40, BLOCKS = 4 };
    buffer *source = fixture_buffer("owner", SPACE);
    buffer *memory = buffer_create(source->owner, &host_medium, 2 * (uint64_t)SPACE);
    struct modelled regions[REGIONS] = {0};
    for (unsigned age = 1; age <= test_rounds(30000); age++) {
        struct modelled *changed = &regions[test_between(0, REGIONS - 1)];
        if (changed->region)
            check_ok(far_region_deregister(changed->region));
        *changed = (struct modelled){NULL, test_between(0, SPACE), test_magnitude(1, SPACE), age,
                                     test_between(0, 3) == 0};
        if (test_between(0, 2))
            changed->region = buffer_register(memory, changed->offset, changed->length,
                                              changed->read_only ? FAR_REGION_READ_ONLY : 0);

        /* Evenly spaced, so that they are taken as one run that may cross regions. */
        uint64_t offset = test_between(0, SPACE);
        uint64_t length = test_magnitude(1, 100);
        uint64_t stride = test_magnitude(1, 100);
        far_block local[BLOCKS];
        far_block remote[BLOCKS];
        far_status expected = FAR_OK;
        for (size_t i = 0; i < BLOCKS; i++, offset += stride) {
            local[i] = buffer_block(source, 0, length);
            remote[i] = buffer_block(memory, offset, length);
            far_status answer = model_answer(regions, REGIONS, offset, length);
            if (answer != FAR_OK && expected != FAR_ERR_RANGE)
                expected = answer;
        }
        far_transfer *transfer;
        check_status(far_transfer_create(source->owner->agent, FAR_WRITE, local, NULL, remote,
                                         BLOCKS, NULL, &transfer),
                     expected);
        if (expected == FAR_OK)
            check_ok(far_transfer_release(transfer));
    }
}

static void the_limit_on_regions_is_reached_and_named(void)
{
    buffer *memory = fixture_buffer("owner", 4096);
    far_agent *agent = memory->owner->agent;
    void *address = far_pointer(memory->place.address);
    far_region *region;
    for (uint32_t count = 1; count < FAR_MAX_REGIONS; count++)
        check_ok(far_region_register(agent, address, 4096, NULL, &region));
    check_error(far_region_register(agent, address, 1, NULL, &region), FAR_ERR_LIMIT, "4194304");
    check_ok(far_region_deregister(region));
    check_ok(far_region_register(agent, address, 1, NULL, &region));
}

static void blocks_are_registered_together_as_they_would_be_singly(void)
{
    enum { COUNT = 1000, SHUT = 300, HOLE = 900 };
    node *owner = node_start(NULL, "owner", NULL);
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    void *pool =
        mmap(NULL, COUNT * page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(pool != MAP_FAILED);
    far_block *blocks = test_memory(COUNT, sizeof *blocks);
    far_region **regions = test_memory(COUNT, sizeof(far_region *));
    for (size_t i = 0; i < COUNT; i++)
        blocks[i] = (far_block){(uintptr_t)pool + i * page, page - 8, 0};
    check(mprotect(far_pointer(blocks[SHUT].address), page, PROT_READ) == 0);
    check_ok(far_region_register_blocks(owner->agent, blocks, COUNT, NULL, regions));
    for (size_t i = 0; i < COUNT; i++) {
        far_region_info info = describe(regions[i]);
        check(info.address == blocks[i].address && info.length == blocks[i].length);
        check(info.flags == (i == SHUT ? FAR_REGION_READ_ONLY : 0));
        check_ok(far_region_deregister(regions[i]));
    }

    far_agent_info info = FAR_INIT(info);
    check(mprotect(far_pointer(blocks[HOLE].address), page, PROT_NONE) == 0);
    check_error(far_region_register_blocks(owner->agent, blocks, COUNT, NULL, regions),
                FAR_ERR_PERMISSION, "cannot be read");
    check_ok(far_agent_describe(owner->agent, &info));
    check(info.regions == 0);
    check(munmap(pool, COUNT * page) == 0);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(blocks_are_registered_together_as_they_would_be_singly),
        TEST(bad_ranges_and_options_are_refused),
        TEST(the_pages_are_looked_at),
        TEST(the_allocator_gives_zeroed_pages_and_guards_them),
        TEST(keys_never_repeat_though_threads_race),
        TEST(overlapping_regions_resolve_as_a_plain_model_says),
        TEST(the_limit_on_regions_is_reached_and_named),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
