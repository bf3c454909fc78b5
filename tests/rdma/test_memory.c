/* What the rdma path registers with a card, and when. */
#include "gpu/media.h"
#include "rdma/hosts.h"

#include <farcopy/backend/gpu.h>
#include <farcopy/backend/library.h>
#include <farcopy/cache.h>

#include <sys/mman.h>

/* ---- GPU memory ---------------------------------------------------------------------------- */

static void check_direct(const hosts *two, uint64_t dmabufs, uint64_t peer_memories)
{
    const far_transfer_options strict = {.flags = FAR_TRANSFER_NO_FALLBACK};
    plan *moves = hosts_bulk(two, FAR_READ);
    outcome ended = plan_verify(moves, &strict);
    check(!ended.fallback && strstr(ended.reason, "GPU 0 here and the peer's GPU 0 directly"));
    for (int card = HERE; card <= THERE; card += THERE) {
        card_counts counts = card_count(card);
        check(counts.dmabuf_made == dmabufs && counts.peer_memory_made == peer_memories);
        check(counts.gpu_bytes[0] >= moves->bytes && counts.windows == 0);
    }
    plan_verify(hosts_bulk(two, FAR_WRITE), &strict);
}

static void gpu_memory_goes_by_dmabuf(void)
{
    hosts two = hosts_open((hosts_shape){.local = &gpu_medium, .remote = &chain_medium});
    check_direct(&two, 1, 0);
}

static void peer_memory_serves_without_dmabuf_and_ends_with_its_region(void)
{
    hosts two = hosts_open((hosts_shape){"dmabuf=0 peer_memory=1", .local = &gpu_medium,
                                         .remote = &gpu_medium, .bytes = 512 * FAR_KIB});
    check_direct(&two, 0, 1);
    buffer_close(two.local);
    buffer_close(two.remote);
    check(card_count(HERE).registrations == OF_A_PORT);
    check(card_count(THERE).registrations == OF_A_PORT);
}

static void staging_is_a_fallback(void)
{
    static const struct {
        const medium *local;
        const medium *remote;
        const char *reason;
    } cases[] = {{&gpu_medium, &host_medium, "this agent's GPU memory, which is staged"},
                 {&host_medium, &gpu_medium, "peer's card cannot reach its GPU memory"},
                 {&gpu_medium, &gpu_medium, "staged at both ends"}};
    for (size_t i = 0; i < FAR_COUNT(cases); i++, test_clean_up()) {
        hosts two = hosts_open((hosts_shape){"dmabuf=0", "log=warn", .local = cases[i].local,
                                             .remote = cases[i].remote});
        test_log_capture();
        outcome ended = plan_run(hosts_bulk(&two, FAR_WRITE),
                                 &(far_transfer_options){.flags = FAR_TRANSFER_NO_FALLBACK});
        check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_NO_PATH, cases[i].reason);
        buffer_check(two.remote);

        ended = hosts_move(&two);
        check(ended.fallback && strcmp(ended.path, "rdma") == 0);
        check_that(strstr(ended.reason, cases[i].reason), "%s", ended.reason);
        check_soon(test_log_count("falling back to rdma") == 1);
    }
}

/* Without a read of the GPU, the stand-in lets writes to it land long after the test has ended. */
static void done_means_in_the_gpu(void)
{
    static const uint32_t flags[] = {0, FAR_REGION_NO_REMOTE_READ};
    for (size_t i = 0; i < FAR_COUNT(flags); i++, test_clean_up()) {
        hosts two = hosts_open((hosts_shape){"gpu_lag=600s", .local = &gpu_medium,
                                             .remote = &gpu_medium, .remote_flags = flags[i]});
        plan_verify(hosts_bulk(&two, FAR_WRITE), NULL);
        plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
        if (!flags[i])
            plan_verify(hosts_bulk(&two, FAR_READ), NULL);
    }
}

static void a_chunk_flushes_each_gpu_once(void)
{
    enum { LAYERS = 32, LAYER = 16384 };
    hosts two = hosts_open((hosts_shape){.remote = &gpu_medium});
    buffer_register_many(two.remote, LAYER, LAYER, LAYERS);
    node_meet(two.initiator, two.owner);
    plan *moves = plan_create(FAR_WRITE, two.local, two.peer, two.remote, LAYERS);
    for (uint64_t i = 0; i < LAYERS; i++)
        plan_add(moves, i * LAYER, i * LAYER, 1024);
    plan_verify(moves, NULL);
    card_counts before = card_count(HERE);
    plan_verify(moves, NULL);
    card_counts after = card_count(HERE);
    check(after.requests[IBV_WR_RDMA_WRITE] - before.requests[IBV_WR_RDMA_WRITE] == LAYERS);
    check(after.requests[IBV_WR_RDMA_READ] - before.requests[IBV_WR_RDMA_READ] == 1);
    check(after.signalled - before.signalled == 1);
}

static void read_context_flags(void *flags)
{
    int (*get_flags)(unsigned *);
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    check(far_library_bind(driver, "cuCtxGetFlags", (void *)&get_flags) && get_flags(flags) == 0);
    check(dlclose(driver) == 0);
}

static void mapped_gpu_memory_gets_synchronous_copies(void)
{
    enum { SYNC_MEMOPS = 0x80 };
    hosts two = hosts_open((hosts_shape){.local = &chain_medium});
    hosts_move(&two);
    unsigned flags = 0;
    far_gpu_call(0, read_context_flags, &flags);
    check(flags & SYNC_MEMOPS);
}

/* ---- Registrations ------------------------------------------------------------------------- */

static void thirty_two_peers_share_one_registration(void)
{
    hosts two = hosts_open((hosts_shape){"profile=bnxt_re", .bytes = FAR_MIB});
    for (int i = 0; i < 32; i++) {
        node *peer = node_start(NULL, test_text("peer%d", i), "paths=rdma threads=1");
        hosts each = {peer, two.owner, node_meet(peer, two.owner),
                      buffer_create(peer, &host_medium, 4096), two.remote};
        buffer_open(each.local, 0);
        plan_verify(hosts_tiny(&each, i % 2 ? FAR_READ : FAR_WRITE), NULL);
    }
    check(card_count(THERE).registrations_made == OF_A_PORT + 1);
    check(card_count(THERE).windows == 0);
}

static void a_region_has_one_registration_for_both_roles_and_for_its_views(void)
{
    enum { VIEWS = 500 };
    hosts two = hosts_open((hosts_shape){0});
    hosts back = {two.owner, two.initiator, node_meet(two.owner, two.initiator), two.remote,
                  two.local};
    check_ok(node_wait_pinned(two.initiator));
    check_ok(node_wait_pinned(two.owner));
    hosts_move(&two);
    hosts_move(&back);

    far_region **views = buffer_register_many(two.local, 1000, 2000, VIEWS);
    plan *moves = plan_create(FAR_WRITE, two.local, two.peer, two.remote, VIEWS);
    for (uint64_t i = 0; i < VIEWS; i++)
        plan_add(moves, 2000 * i, 2000 * (VIEWS - 1 - i), 1000);
    plan_verify(moves, NULL);
    check(card_count(HERE).registrations_made == OF_A_PORT + 1);
    check(card_count(THERE).registrations_made == OF_A_PORT + 1);

    buffer_close(two.local);
    buffer_fill(two.local);
    plan_verify(moves, NULL);
    check_ok(node_deregister(two.initiator, views[0]));
}

static void chunks_look_nothing_up_in_the_cache(void)
{
    hosts two = hosts_open((hosts_shape){.bytes = 512 * FAR_KIB});
    far_cache_info before = FAR_INIT(before);
    far_cache_info after = FAR_INIT(after);
    hosts_move(&two);
    check_ok(far_cache_describe(FAR_CACHE_VERBS, &before));
    hosts_move(&two);
    check_ok(far_cache_describe(FAR_CACHE_VERBS, &after));
    check(before.entries == 1 && after.hits == before.hits && after.misses == before.misses);
}

static void registrations_use_relaxed_ordering_unless_told_not_to(void)
{
    for (int on = 1; on >= 0; on--, test_clean_up()) {
        if (!on)
            test_setenv("FARCOPY_RDMA_RELAXED_ORDERING", "off");
        hosts two = hosts_open((hosts_shape){.remote = &gpu_medium});
        hosts_move(&two);
        card_counts counts = card_count(CARD_ALL);
        check(counts.relaxed_made == (on ? counts.registrations_made : 0));
    }
}

static void a_long_region_takes_several_registrations(void)
{
    hosts two = hosts_open((hosts_shape){"profile=ionic max_mr_size=1500K", .remote = &gpu_medium,
                                         .bytes = 4 * FAR_MIB + 1});
    plan *moves = plan_create(FAR_WRITE, two.local, two.peer, two.remote, 1);
    plan_add(moves, 0, 777, 4 * FAR_MIB - 776);
    plan_verify(moves, NULL);
    hosts_move(&two);
    check(card_count(HERE).registrations == OF_A_PORT + 5);
    check(card_count(THERE).registrations == OF_A_PORT + 5);
}

/* The stand-in issues a key again after 256 registrations. */
static void a_key_that_recurs_opens_nothing(void)
{
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    buffer *other = hosts_add(0, "other", NULL, 4096);
    job *stale = job_start(hosts_tiny(&two, FAR_WRITE), NULL);
    hosts_await(stale);
    for (int round = 0; round < 256; round++) {
        buffer_close(two.remote);
        buffer_open(two.remote, 0);
        hosts fresh = {other->owner, two.owner, node_meet(other->owner, two.owner), other,
                       two.remote};
        check_ok(plan_run(hosts_tiny(&fresh, FAR_READ), NULL).status);
    }
    buffer_fill(two.remote);
    check_ok(job_post(stale));
    check_status(job_wait(stale, PATIENCE), FAR_ERR_STALE);
    buffer_check(two.remote);
}

/* The card would go on reading the old pages if the registration were used again. */
static void memory_is_pinned_again_only_once_it_has_changed(void)
{
    hosts two = hosts_open((hosts_shape){.bytes = 512 * FAR_KIB});
    uint64_t kept = 0;
    for (uint64_t round = 0; round < 6; round++) {
        if (round >= 3)
            check(mmap(far_pointer(two.local->place.address), 512 * FAR_KIB, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) != MAP_FAILED);
        if (round)
            buffer_open(two.local, 0);
        buffer_fill(two.local);
        plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
        buffer_close(two.local);
        kept = round ? kept : card_count(HERE).registrations - OF_A_PORT;
        if (!kept)
            skip_because("without userfaultfd the cache keeps nothing");
        check(card_count(HERE).registrations_made - OF_A_PORT == (round < 3 ? 1 : round - 1));
    }
}

static void unregistered_memory_is_pinned_for_each_post(void)
{
    static const medium *const media[] = {&host_medium, &gpu_medium};
    for (size_t i = 0; i < 2 * FAR_COUNT(media); i++, test_clean_up()) {
        hosts two = hosts_open((hosts_shape){i < 2 ? "" : "dmabuf=0", .local = media[i % 2]});
        buffer_close(two.local);
        check(hosts_move(&two).fallback == (i == 3));
        plan_verify(hosts_tiny(&two, FAR_READ), NULL);
        check(i % 2 == 0 || i == 3 || card_count(HERE).registrations == OF_A_PORT);
    }
}

/* ---- Pinning in the background ------------------------------------------------------------- */

static void regions_are_pinned_ahead_once_metadata_is_made(void)
{
    hosts two = hosts_open((hosts_shape){0});
    check_soon(card_count(THERE).registrations == OF_A_PORT + 1);
    check(card_count(HERE).registrations == OF_A_PORT);
    check_ok(far_agent_wait_pinned(two.initiator->agent, PATIENCE));
    check(card_count(HERE).registrations == OF_A_PORT + 1);
    hosts_move(&two);
    check(card_count(CARD_ALL).registrations_made == 2 * (OF_A_PORT + 1));
}

/* A large region takes 3 s to pin, and a small one half a millisecond. Meanwhile the same two
 * agents connect a new peer, pin for it and move its bytes. */
static void slow_pinning_delays_nothing_else(void)
{
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    buffer *other = hosts_add(1, "other", NULL, 4096);
    hosts slow = {two.initiator, two.owner, two.peer,
                  buffer_create(two.initiator, &host_medium, 32 * FAR_MIB),
                  buffer_create(two.owner, &host_medium, 32 * FAR_MIB)};
    card_set(CARD_ALL, "pin_delay=96s");
    buffer_open(slow.local, 0);
    buffer_open(slow.remote, 0);
    node_meet(two.initiator, two.owner);
    job *waiting = job_start(hosts_tiny(&slow, FAR_WRITE), NULL);
    check_status(job_wait(waiting, 0), FAR_PENDING);

    hosts from_here = {two.initiator, other->owner, node_meet(two.initiator, other->owner),
                       two.local, other};
    hosts to_there = {other->owner, two.owner, node_meet(other->owner, two.owner), other,
                      two.remote};
    plan_verify(hosts_tiny(&from_here, FAR_READ), NULL);
    plan_verify(hosts_tiny(&to_there, FAR_WRITE), NULL);
    plan_verify(hosts_tiny(&two, FAR_READ), NULL);
    check_ok(job_cancel(waiting));
    check_status(job_wait(waiting, 0), FAR_ERR_CANCELLED);
    check_status(far_agent_wait_pinned(two.initiator->agent, 0), FAR_PENDING);

    check_ok(job_post(waiting));
    hosts_await(waiting);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(gpu_memory_goes_by_dmabuf),
        TEST(peer_memory_serves_without_dmabuf_and_ends_with_its_region),
        TEST(staging_is_a_fallback),
        TEST(done_means_in_the_gpu),
        TEST(a_chunk_flushes_each_gpu_once),
        TEST(mapped_gpu_memory_gets_synchronous_copies),
        TEST(thirty_two_peers_share_one_registration),
        TEST(a_region_has_one_registration_for_both_roles_and_for_its_views),
        TEST(chunks_look_nothing_up_in_the_cache),
        TEST(registrations_use_relaxed_ordering_unless_told_not_to),
        TEST(a_long_region_takes_several_registrations),
        TEST(a_key_that_recurs_opens_nothing),
        TEST(memory_is_pinned_again_only_once_it_has_changed),
        TEST(unregistered_memory_is_pinned_for_each_post),
        TEST(regions_are_pinned_ahead_once_metadata_is_made),
        TEST(slow_pinning_delays_nothing_else),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
