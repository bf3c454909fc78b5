/* Prepared lists: how small they are, what their indices mean, and what they refuse. */
#include "fixture.h"
#include "harness/census.h"

#include <string.h>

/* As a server has them: 160 layers of 50,000 pages, each layer a region of its own. */
static void eight_million_blocks_take_under_a_mebibyte(void)
{
    enum { LAYERS = 160, PAGES = 50000, BLOCK = 256, COUNT = LAYERS * PAGES };
    node *owner = node_start(NULL, "owner", NULL);
    uint64_t layer_bytes = (uint64_t)PAGES * BLOCK + 4096;
    uint64_t base = fixture_reserve(owner, LAYERS * layer_bytes);
    far_block *blocks = test_memory(COUNT, sizeof *blocks);
    for (uint64_t layer = 0; layer < LAYERS; layer++) {
        far_region *region;
        uint64_t start = base + layer * layer_bytes;
        check_ok(far_region_register(owner->agent, far_pointer(start), layer_bytes, NULL, &region));
        for (uint64_t page = 0; page < PAGES; page++)
            blocks[layer * PAGES + page] = (far_block){start + page * BLOCK, BLOCK, 0};
    }

    far_list *list;
    size_t before = census_heap();
    check_ok(far_list_create(owner->agent, NULL, FAR_KIND_MEMORY, blocks, COUNT, &list));
    check(census_heap() < before + FAR_MIB);
    far_list_info info = fixture_describe(list);
    check(info.blocks == COUNT && info.bytes == (uint64_t)COUNT * BLOCK && info.runs == LAYERS);
    check(info.kind == FAR_KIND_HOST && info.footprint < FAR_MIB);

    uint32_t from = COUNT - 1;
    uint32_t to = 77 * PAGES + 5;
    far_transfer *transfer;
    test_random_bytes(far_pointer(blocks[from].address), BLOCK);
    check_ok(far_transfer_make(FAR_READ, list, &to, list, &from, 1, NULL, &transfer));
    check_ok(fixture_finish(transfer));
    check(memcmp(far_pointer(blocks[to].address), far_pointer(blocks[from].address), BLOCK) == 0);
    check_ok(far_list_release(list));
}

static void the_last_of_the_most_blocks_is_reached(void)
{
    node *owner = node_start(NULL, "owner", NULL);
    uint64_t base = fixture_reserve(owner, 8 * FAR_GIB);
    far_run runs[] = {{base, 4, 0, 4, FAR_MAX_BLOCKS}, {base, 4, 0, 4, 1}};
    far_list *list;
    check_error(far_list_create_runs(owner->agent, NULL, FAR_KIND_HOST, runs, 2, &list),
                FAR_ERR_LIMIT, "2147483647");
    check_ok(far_list_create_runs(owner->agent, NULL, FAR_KIND_HOST, runs, 1, &list));
    check(fixture_describe(list).footprint < 4096);

    uint32_t *words = far_pointer(base);
    uint32_t last = FAR_MAX_BLOCKS - 1;
    far_transfer *transfer;
    words[last] = 0xfeedf00d;
    check_ok(far_transfer_make(FAR_READ, list, NULL, list, &last, 1, NULL, &transfer));
    check_ok(fixture_finish(transfer));
    check(words[0] == 0xfeedf00d);
    check_ok(far_list_release(list));
}

/* Runs of any count, stride and length; some go backwards, stand still or continue the last. */
static size_t random_blocks(const buffer *memory, far_block *blocks, size_t capacity)
{
    uint64_t longest = test_magnitude(1, capacity);
    uint64_t length = test_between(1, 16);
    size_t count = 0;
    for (uint64_t runs = test_magnitude(1, capacity); runs > 0 && count < capacity; runs--) {
        uint64_t offset = memory->place.length / 2 + test_between(0, 1000);
        uint64_t stride = test_between(0, 40) - 20;
        if (test_between(0, 9) == 0)
            length = test_between(0, 16);
        uint64_t left = test_between(0, 3) ? longest : test_between(1, longest);
        for (; left > 0 && count < capacity; left--, offset += stride)
            blocks[count++] = buffer_block(memory, offset, length);
    }
    return count;
}

static void every_index_finds_its_block_in_a_list_of_any_shape(void)
{
    enum { MOST = 600 };
    buffer *remote = fixture_buffer("owner", 32 * FAR_KIB);
    buffer *local = buffer_create(remote->owner, &host_medium, 16 * (uint64_t)MOST);
    far_agent *agent = remote->owner->agent;
    buffer_open(local, 0);
    buffer_register_many(remote, 200, 150, 200);
    for (unsigned round = test_rounds(300); round > 0; round--) {
        far_block blocks[MOST];
        size_t count = random_blocks(remote, blocks, MOST);
        const uint32_t *order = test_permutation(count);
        plan *moves = plan_create(FAR_READ, local, NULL, remote, count);
        for (size_t i = 0; i < count; i++)
            plan_add(moves, 16 * i, blocks[order[i]].address - remote->place.address,
                     blocks[order[i]].length);

        far_list *ours;
        far_list *theirs;
        far_transfer *transfer;
        check_ok(far_list_create(agent, NULL, FAR_KIND_MEMORY, moves->local_blocks, count, &ours));
        check_ok(far_list_create(agent, NULL, FAR_KIND_MEMORY, blocks, count, &theirs));
        check(fixture_describe(theirs).bytes == moves->bytes);
        check_ok(far_transfer_make(FAR_READ, ours, NULL, theirs, order, count, NULL, &transfer));
        check_ok(fixture_finish(transfer));
        check_ok(far_list_release(ours));
        check_ok(far_list_release(theirs));
        plan_apply(moves);
        buffer_check(local);
    }
}

static void bad_runs_are_refused_and_the_block_is_named(void)
{
    buffer *memory = fixture_buffer("owner", 4096);
    uint64_t base = memory->place.address;
    const struct {
        far_run run;
        far_status status;
        const char *words;
    } wrong[] = {
        {{0, 8, 0, 8, 1}, FAR_ERR_INVALID, "block 2 has a null address"},
        {{base - 1, 8, 0, 8, 1}, FAR_ERR_RANGE, "block 2"},
        {{base, 4097, 0, 0, 1}, FAR_ERR_RANGE, "block 2"},
        {{base, 8, 0, 8, 513}, FAR_ERR_RANGE, "block 514"},
        {{base, UINT64_MAX, 0, 0, 1}, FAR_ERR_RANGE, "overflow"},
        {{UINT64_MAX - 3, 8, 0, 0, 1}, FAR_ERR_RANGE, "overflow"},
        {{base, 8, 0, UINT64_C(1) << 63, 3}, FAR_ERR_RANGE, "overflow"},
        {{base + 8, 8, 0, (uint64_t)-8, 2}, FAR_ERR_RANGE, "overflow"},
        {{base, 8, 0, 0, UINT64_MAX}, FAR_ERR_LIMIT, "at most"},
    };
    for (size_t i = 0; i < FAR_COUNT(wrong); i++) {
        far_run runs[] = {{base, 8, 0, 8, 2}, wrong[i].run};
        far_list *list = NULL;
        check_error(far_list_create_runs(memory->owner->agent, NULL, FAR_KIND_HOST, runs, 2, &list),
                    wrong[i].status, wrong[i].words);
        check(!list);
    }
}

static void bad_kinds_and_arrays_are_refused(void)
{
    buffer *memory = fixture_buffer("owner", 4096);
    far_agent *agent = memory->owner->agent;
    far_block block = buffer_block(memory, 0, 8);
    far_list *list;
    check_error(far_list_create(agent, NULL, FAR_KIND_GPU, &block, 1, &list), FAR_ERR_MISMATCH,
                "GPU");
    check_error(far_list_create(agent, NULL, FAR_KIND_FILE, &block, 1, &list), FAR_ERR_RANGE,
                "file");
    check_error(far_list_create(agent, NULL, (far_kind)9, &block, 1, &list), FAR_ERR_INVALID,
                "kind");
    check_error(far_list_create(agent, NULL, FAR_KIND_HOST, NULL, 1, &list), FAR_ERR_INVALID,
                "null");
    check_status(far_list_create(agent, NULL, FAR_KIND_HOST, &block, SIZE_MAX, &list),
                 FAR_ERR_LIMIT);
}

static void an_empty_list_has_no_index(void)
{
    buffer *memory = fixture_buffer("owner", 4096);
    far_list *empty = fixture_list(memory->owner, NULL, memory, 0, 8, 0);
    check(fixture_describe(empty).blocks == 0 && fixture_describe(empty).bytes == 0);
    uint32_t index = 0;
    far_transfer *transfer;
    check_status(far_transfer_make(FAR_READ, empty, &index, empty, &index, 1, NULL, &transfer),
                 FAR_ERR_RANGE);
    check_ok(far_transfer_make(FAR_READ, empty, NULL, empty, NULL, 0, NULL, &transfer));
    check_ok(fixture_finish(transfer));
}

static void lists_outlive_their_peer_and_their_agent(void)
{
    buffer *local = fixture_buffer("user", 4096);
    buffer *remote = fixture_buffer("owner", 4096);
    far_peer *peer = node_meet(local->owner, remote->owner);
    far_list *ours = fixture_list(local->owner, NULL, local, 0, 8, 10);
    far_list *theirs = fixture_list(local->owner, peer, remote, 0, 8, 10);
    far_transfer *transfer;
    check_ok(far_peer_remove(peer));
    node_meet(local->owner, remote->owner);
    check_error(far_transfer_make(FAR_READ, ours, NULL, theirs, NULL, 1, NULL, &transfer),
                FAR_ERR_CLOSED, "owner");
    node_destroy(local->owner);
    check_status(far_transfer_make(FAR_READ, ours, NULL, ours, NULL, 1, NULL, &transfer),
                 FAR_ERR_CLOSED);
    check(fixture_describe(theirs).blocks == 10);
}

static void a_block_with_a_key_is_in_that_region_alone(void)
{
    node *owner = node_start(NULL, "owner", NULL);
    far_agent *agent = owner->agent;
    uint64_t base = fixture_reserve(owner, 8192);
    far_region *old;
    far_region *newer;
    far_region_info info = FAR_INIT(info);
    check_ok(far_region_register(agent, far_pointer(base), 4096, NULL, &old));
    check_ok(far_region_describe(old, &info));
    check_ok(far_region_register(agent, far_pointer(base), 8192, NULL, &newer));

    far_block blocks[] = {{base + 64, 64, 0}, {base, 64, info.key}, {base + 4096, 64, info.key}};
    far_list *list;
    far_transfer *transfer;
    check_status(far_list_create(agent, NULL, FAR_KIND_KEYED, blocks, 3, &list), FAR_ERR_RANGE);
    check_ok(far_list_create(agent, NULL, FAR_KIND_KEYED, blocks, 2, &list));
    check(fixture_describe(list).kind == FAR_KIND_HOST);
    check_ok(far_transfer_make(FAR_READ, list, NULL, list, &(uint32_t){1}, 1, NULL, &transfer));
    check_ok(far_list_release(list));
    check_ok(far_region_deregister(old));
    check_status(fixture_finish(transfer), FAR_ERR_STALE);
    check_error(far_list_create(agent, NULL, FAR_KIND_KEYED, blocks, 2, &list), FAR_ERR_STALE,
                "block 1");
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(eight_million_blocks_take_under_a_mebibyte),
        TEST(the_last_of_the_most_blocks_is_reached),
        TEST(every_index_finds_its_block_in_a_list_of_any_shape),
        TEST(bad_runs_are_refused_and_the_block_is_named),
        TEST(bad_kinds_and_arrays_are_refused),
        TEST(an_empty_list_has_no_index),
        TEST(a_block_with_a_key_is_in_that_region_alone),
        TEST(lists_outlive_their_peer_and_their_agent),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
