/* What the rdma path does when a card, a GPU or the limit on locked memory leaves no room. */
#include "gpu/media.h"
#include "rdma/hosts.h"

#include <linux/capability.h>
#include <string.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <unistd.h>

static far_status accept_limit(void *bytes)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct none[2] = {0};
    struct rlimit limit = {*(uint64_t *)bytes, *(uint64_t *)bytes};
    check(setrlimit(RLIMIT_MEMLOCK, &limit) == 0 && syscall(SYS_capset, &header, none) == 0);
    return FAR_OK;
}

static node *start_limited(uint64_t limit)
{
    process *home = process_start(NULL);
    check_ok(process_call(home, accept_limit, &limit, sizeof limit));
    return node_start(home, "limited", "paths=rdma");
}

/* Lets a card register nothing beyond what it has. */
static void fill_card(int card)
{
    card_set(card, test_text("max_pages=%" PRIu64, card_count(card).pinned_pages));
}

/* Adds a region of host memory that is pinned ahead, and that nothing uses. */
static void pin_idle_region(node *owner, uint64_t bytes)
{
    buffer_open(buffer_create(owner, &host_medium, bytes), 0);
    check_ok(node_wait_pinned(owner));
}

/* ---- Errors -------------------------------------------------------------------------------- */

static void the_locked_memory_limit_evicts_and_then_is_named(void)
{
    const uint64_t part = 512 * FAR_KIB;
    hosts two = hosts_open((hosts_shape){"memlock=1", .bytes = 8 * FAR_MIB});
    node *limited = start_limited(3 * part);
    buffer *its = buffer_create(limited, &host_medium, 8 * FAR_MIB);
    buffer_register_many(its, part, part, 8);
    buffer_register(its, 8 * part, 8 * part, 0);
    check_error(node_wait_pinned(limited), FAR_ERR_LIMIT, "RLIMIT_MEMLOCK");
    far_peer *peer = node_meet(limited, two.owner);
    for (uint64_t i = 0; i <= 8; i++) {
        plan *moves = plan_create(FAR_READ, its, peer, two.remote, 1);
        plan_add(moves, i * part, i * part, 1000);
        outcome ended = i < 8 ? plan_verify(moves, NULL) : plan_run(moves, NULL);
        check_error(far_fail(ended.status, "%s", ended.message), i < 8 ? FAR_OK : FAR_ERR_LIMIT,
                    i < 8 ? "" : "(RLIMIT_MEMLOCK, ulimit -l) is 1536KiB");
    }

    /* The same where that agent is the owner. */
    plan *moves = plan_create(FAR_READ, two.local, node_meet(two.initiator, limited), its, 1);
    plan_add(moves, 0, 8 * part, 1000);
    outcome ended = plan_run(moves, NULL);
    check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_LIMIT, "RLIMIT_MEMLOCK");
}

static void a_full_card_is_not_blamed_on_the_limit(void)
{
    hosts two = hosts_open((hosts_shape){"profile=ionic max_pages=1K", .bytes = FAR_MIB});
    buffer *large = buffer_create(two.initiator, &host_medium, 1024 * (uint64_t)getpagesize());
    buffer_open(large, 0);
    hosts full = {two.initiator, two.owner, two.peer, large, two.remote};
    outcome ended = plan_run(hosts_tiny(&full, FAR_READ), NULL);
    check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_NO_MEMORY, "card has no room");
    check(!strstr(ended.message, "ulimit"));
    hosts_move(&two);
}

/* Each try takes 300 ms, so one failure is long past when the other comes. */
static void two_regions_that_fail_slowly_fail_their_transfer(void)
{
    const uint64_t part = 512 * FAR_KIB;
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    plan_verify(hosts_tiny(&two, FAR_READ), NULL);
    buffer *parts = buffer_create(two.owner, &host_medium, 2 * part);
    buffer_register_many(parts, part, part, 2);
    node_meet(two.initiator, two.owner);
    fill_card(THERE);
    card_set(THERE, "pin_delay=615s");
    plan *moves = plan_create(FAR_READ, two.local, two.peer, parts, 2);
    plan_add(moves, 0, 0, 100);
    plan_add(moves, 100, part, 100);
    outcome ended = plan_run(moves, NULL);
    check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_NO_MEMORY, "card has no room");
}

static void gpu_memory_is_staged_only_while_there_is_no_room(void)
{
    static const char *const ways[] = {"dmabuf=1", "dmabuf=0 peer_memory=1"};
    for (size_t i = 0; i < FAR_COUNT(ways); i++, test_clean_up()) {
        const medium *kind = i ? &chain_medium : &gpu_medium;
        hosts two = hosts_open((hosts_shape){ways[i], .local = kind, .bytes = 4096});
        for (int card = HERE; card <= THERE; card += THERE) {
            buffer **side = card == HERE ? &two.local : &two.remote;
            *side = buffer_create((*side)->owner, kind, 16 * FAR_MIB);
            card_set(card, test_text("max_pages=%" PRIu64, 12 * FAR_MIB / (uint64_t)getpagesize()));
            buffer_open(*side, 0);
        }
        node_meet(two.initiator, two.owner);
        outcome ended = plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
        check_that(ended.fallback && strstr(ended.reason, "staged at both ends"), "%s",
                   ended.reason);
        check_status(node_wait_pinned(two.owner), FAR_ERR_NO_MEMORY);

        card_set(CARD_ALL, "max_pages=1M");
        plan *moves = hosts_tiny(&two, FAR_READ);
        check_soon((ended = plan_run(moves, NULL)).status != FAR_OK || !ended.fallback);
        check(!plan_verify(moves, NULL).fallback);
    }
}

/* ---- Making room --------------------------------------------------------------------------- */

/* The card has room for three of the list's six regions, and the first three are pinned ahead. */
static void prefetched_keys_give_way_to_needed_ones(void)
{
    enum { REGIONS = 6 };
    static const uint32_t order[] = {0, 5, 4, 0};
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    buffer *layers = buffer_create(two.owner, &host_medium, REGIONS * FAR_MIB);
    card_set(THERE, test_text("max_pages=%" PRIu64, card_count(THERE).pinned_pages +
                                                        3 * FAR_MIB / (uint64_t)getpagesize()));
    buffer_register_many(layers, FAR_MIB, FAR_MIB, REGIONS);
    node_meet(two.initiator, two.owner);
    check_status(node_wait_pinned(two.owner), FAR_ERR_NO_MEMORY);
    plan *all = plan_create(FAR_READ, two.local, two.peer, layers, REGIONS);
    for (uint64_t i = 0; i < REGIONS; i++)
        plan_add(all, 100 * i, i * FAR_MIB, 100);
    for (size_t i = 0; i < FAR_COUNT(order); i++)
        check_ok(hosts_move_listed(all, order[i], 1));

    /* The key of a region that has lost its pin opens nothing, and is asked for again. */
    check_error(hosts_move_listed(all, 1, 1), FAR_ERR_NO_MEMORY, "card has no room");
    card_set(THERE, "max_pages=1M");
    check_soon(hosts_move_listed(all, 0, REGIONS) == FAR_OK);
    plan_apply(all);
    buffer_check(two.local);
}

static void idle_pins_give_way_to_messages(void)
{
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    pin_idle_region(two.initiator, FAR_MIB);
    pin_idle_region(two.owner, FAR_MIB);
    fill_card(HERE);
    fill_card(THERE);
    hosts_connect_messages(&two);
}

static void idle_pins_give_way_to_staging(void)
{
    hosts two = hosts_open((hosts_shape){"dmabuf=0", "staging_memory=2M", .local = &gpu_medium,
                                         .remote = &gpu_medium, .bytes = 4096});
    pin_idle_region(two.initiator, 4 * FAR_MIB);
    pin_idle_region(two.owner, 4 * FAR_MIB);
    fill_card(HERE);
    fill_card(THERE);
    check(plan_verify(hosts_tiny(&two, FAR_WRITE), NULL).fallback);
}

/* The idle region leaves under 256 KiB, and a rail's queue pairs lock more. */
static void idle_pins_give_way_to_queue_pairs(void)
{
    hosts two = hosts_open((hosts_shape){"memlock=1", .bytes = 4096});
    two.initiator = start_limited(4 * FAR_MIB + 256 * FAR_KIB);
    pin_idle_region(two.initiator, 4 * FAR_MIB);
    buffer_open(two.local = buffer_create(two.initiator, &host_medium, 4096), 0);
    two.peer = node_meet(two.initiator, two.owner);
    plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(the_locked_memory_limit_evicts_and_then_is_named),
        TEST(a_full_card_is_not_blamed_on_the_limit),
        TEST(two_regions_that_fail_slowly_fail_their_transfer),
        TEST(gpu_memory_is_staged_only_while_there_is_no_room),
        TEST(prefetched_keys_give_way_to_needed_ones),
        TEST(idle_pins_give_way_to_messages),
        TEST(idle_pins_give_way_to_staging),
        TEST(idle_pins_give_way_to_queue_pairs),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
