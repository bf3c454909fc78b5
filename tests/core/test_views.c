/* Prepared lists whose views are deregistered while their pool stays. The conformance suite has the
 * plain cases on every path. */
#include "core/fixture.h"

#include <string.h>

enum { BLOCK = 64 };

struct pools {
    buffer *local;
    buffer *remote;
    far_peer *peer;
};

static struct pools open_pools(uint64_t length)
{
    struct pools made = {fixture_buffer("reader", length), fixture_buffer("owner", length), NULL};
    made.peer = node_meet(made.local->owner, made.remote->owner);
    return made;
}

static far_list *list_of(const struct pools *two, const buffer *side, uint64_t blocks)
{
    return fixture_list(two->local->owner, side == two->remote ? two->peer : NULL, side, 0, BLOCK,
                        blocks);
}

static far_status move(far_operation operation, far_list *local, far_list *remote,
                       const uint32_t *indices, size_t count)
{
    far_transfer *transfer;
    FAR_TRY(far_transfer_make(operation, local, indices, remote, indices, count, NULL, &transfer));
    return fixture_finish(transfer);
}

static void check_read(const struct pools *two, far_list *local, far_list *remote,
                       const uint32_t *indices, size_t count)
{
    check_ok(move(FAR_READ, local, remote, indices, count));
    for (size_t i = 0; i < count; i++) {
        size_t offset = (size_t)BLOCK * (indices ? indices[i] : i);
        memcpy(two->local->model + offset, two->remote->model + offset, BLOCK);
    }
    buffer_check(two->local);
}

/* With a stride of 0 all views lie on one block. Either way the owner answers only a few calls. */
static void outlive_many_views(uint64_t stride)
{
    size_t views = TEST_SANITIZED ? 10000 : 100000;
    struct pools two = open_pools(views * BLOCK);
    far_region **ours = buffer_register_many(two.local, BLOCK, stride, views);
    far_region **theirs = buffer_register_many(two.remote, BLOCK, stride, views);
    node_meet(two.local->owner, two.remote->owner);
    far_list *local = list_of(&two, two.local, views);
    far_list *remote = list_of(&two, two.remote, views);
    for (size_t i = 0; i < views; i++) {
        check_ok(far_region_deregister(ours[i]));
        check_ok(far_region_deregister(theirs[i]));
    }
    check_read(&two, local, remote, test_permutation(views), views);
    buffer_fill(two.remote);
    check_read(&two, local, remote, test_permutation(views), views / 2);
    check(node_describe(two.local->owner).transfers_done < 40);
    check(fixture_describe(list_of(&two, two.remote, views)).runs == 1);
}

static void a_list_outlives_many_views_side_by_side(void)
{
    outlive_many_views(BLOCK);
}

static void a_list_outlives_many_views_of_one_block(void)
{
    outlive_many_views(0);
}

/* The first view's pool goes and the view stays, so only the second view may be replaced. */
static void a_view_that_stays_is_not_replaced(void)
{
    struct pools two = open_pools(2 * BLOCK);
    buffer_close(two.remote);
    far_region **pools = buffer_register_many(two.remote, BLOCK, BLOCK, 2);
    far_region **views = buffer_register_many(two.remote, BLOCK, BLOCK, 2);
    node_meet(two.local->owner, two.remote->owner);
    far_list *local = list_of(&two, two.local, 2);
    far_list *remote = list_of(&two, two.remote, 2);
    check_ok(far_region_deregister(pools[0]));
    check_ok(far_region_deregister(views[1]));
    check_read(&two, local, remote, NULL, 2);

    check_ok(far_region_deregister(views[0]));
    check_status(move(FAR_READ, local, remote, NULL, 2), FAR_ERR_STALE);
    check_status(move(FAR_READ, local, list_of(&two, two.remote, 2), NULL, 2), FAR_ERR_STALE);
    check_read(&two, local, remote, (uint32_t[]){1}, 1);
}

static void a_read_only_view_forbids_only_while_it_is_registered(void)
{
    struct pools two = open_pools(4 * BLOCK);
    far_region *ours = buffer_register(two.local, BLOCK, BLOCK, FAR_REGION_READ_ONLY);
    far_region *theirs = buffer_register(two.remote, 0, BLOCK, FAR_REGION_NO_REMOTE_READ);
    node_meet(two.local->owner, two.remote->owner);
    far_list *local = list_of(&two, two.local, 4);
    far_list *remote = list_of(&two, two.remote, 4);
    check_ok(far_region_deregister(theirs));
    node_meet(two.local->owner, two.remote->owner);
    check_error(move(FAR_READ, local, remote, NULL, 4), FAR_ERR_PERMISSION, "local region");
    check_ok(far_region_deregister(ours));
    check_read(&two, local, remote, NULL, 4);
}

static void a_block_that_names_its_view_stays_stale(void)
{
    struct pools two = open_pools(2 * BLOCK);
    far_region *view = buffer_register(two.remote, 0, 2 * BLOCK, 0);
    far_region_info info = FAR_INIT(info);
    check_ok(far_region_describe(view, &info));
    node_meet(two.local->owner, two.remote->owner);
    far_block blocks[] = {{info.address, BLOCK, 0}, {info.address + BLOCK, BLOCK, info.key}};
    far_list *local = list_of(&two, two.local, 2);
    far_list *remote;
    check_ok(
        far_list_create(two.local->owner->agent, two.peer, FAR_KIND_KEYED, blocks, 2, &remote));
    check_ok(far_region_deregister(view));
    check_read(&two, local, remote, NULL, 1);
    check_status(move(FAR_READ, local, remote, (uint32_t[]){1}, 1), FAR_ERR_STALE);
    check_ok(far_list_release(remote));
}

struct churn {
    struct pools two;
    atomic_bool over;
};

static void read_or_churn(unsigned number, void *shared)
{
    struct churn *churn = shared;
    struct pools *two = &churn->two;
    uint64_t length = two->local->place.length;
    while (number && !churn->over) {
        buffer *side = number == 1 ? two->local : two->remote;
        far_region *view;
        void *metadata;
        size_t size;
        far_peer *peer;
        check_ok(far_region_register(side->owner->agent, far_pointer(side->place.address), length,
                                     NULL, &view));
        check_ok(far_agent_metadata(two->remote->owner->agent, NULL, 0, &metadata, &size));
        check_ok(far_peer_add(two->local->owner->agent, metadata, size, &peer));
        far_free(metadata);
        test_sleep(test_between(100, 500) * FAR_MICROSECOND);
        check_ok(far_region_deregister(view));
    }
    for (unsigned round = 0; !number && round < test_rounds(600); round++) {
        far_block local = buffer_block(two->local, 0, length);
        far_block remote = buffer_block(two->remote, 0, length);
        far_transfer *transfer;
        check_ok(far_transfer_create(two->local->owner->agent, round % 2 ? FAR_WRITE : FAR_READ,
                                     &local, two->peer, &remote, 1, NULL, &transfer));
        check_ok(far_transfer_post(transfer));
        if (round % 5 == 4)
            (void)far_transfer_wait(transfer, test_between(1, 300) * FAR_MICROSECOND);
        else
            check_ok(far_transfer_wait(transfer, PATIENCE));
        check_ok(far_transfer_release(transfer));
    }
    churn->over = true;
}

static void views_come_and_go_under_running_transfers(void)
{
    struct churn churn = {.two = open_pools(FAR_MIB)};
    test_threads(3, read_or_churn, &churn);
    memcpy(churn.two.local->model, churn.two.remote->model, FAR_MIB);
    buffer_check(churn.two.local);
    buffer_check(churn.two.remote);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_list_outlives_many_views_side_by_side),
        TEST(a_list_outlives_many_views_of_one_block),
        TEST(a_view_that_stays_is_not_replaced),
        TEST(a_read_only_view_forbids_only_while_it_is_registered),
        TEST(a_block_that_names_its_view_stays_stale),
        TEST(views_come_and_go_under_running_transfers),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
