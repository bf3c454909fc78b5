/* Which cards the rdma path pairs, how it connects them, and what it does when they fail. */
#include "gpu/media.h"
#include "rdma/hosts.h"
#include "window/ranks.h"

#include <stdlib.h>
#include <string.h>

/* Opens two hosts with two cards each, and has both rails up. */
static hosts open_two_rails(const char *cards)
{
    hosts two = hosts_open((hosts_shape){.cards = test_text("cards=2 %s", cards)});
    check_soon(plan_verify(hosts_tiny(&two, FAR_READ), NULL).status == FAR_OK &&
               hosts_rail(&two, 0, 0).up && hosts_rail(&two, 1, 1).up);
    return two;
}

/* Returns the settings with which a card has connected, after a transfer over it. */
static struct ibv_qp_attr settings_with(const char *cards, const char *options)
{
    hosts two = hosts_open((hosts_shape){.cards = cards, .options = options});
    plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
    struct ibv_qp_attr settings = card_describe(HERE).connected;
    check(settings.ah_attr.grh.traffic_class ==
          card_describe(THERE).connected.ah_attr.grh.traffic_class);
    test_clean_up();
    return settings;
}

/* ---- The nearest cards --------------------------------------------------------------------- */

#define ON_GPU(device)                                                                             \
    static void allocate_on_##device(store *place)                                                 \
    {                                                                                              \
        place->address = (uintptr_t)gpu_allocate(device, GPU_PLAIN, place->length);                \
    }
ON_GPU(0)
ON_GPU(1)
ON_GPU(2)
ON_GPU(3)
ON_GPU(4)
ON_GPU(5)
ON_GPU(6)
ON_GPU(7)

static void release(store *place)
{
    gpu_medium.release(place);
}

static void write_gpu(const store *place, uint64_t offset, const void *bytes, size_t length)
{
    gpu_medium.write(place, offset, bytes, length);
}

static void read_gpu(const store *place, uint64_t offset, void *bytes, size_t length)
{
    gpu_medium.read(place, offset, bytes, length);
}

#define MEDIUM(device)                                                                             \
    {                                                                                              \
        FAR_KIND_GPU, allocate_on_##device, release, write_gpu, read_gpu, NULL                     \
    }
static const medium gpus[CARD_GPUS] = {MEDIUM(0), MEDIUM(1), MEDIUM(2), MEDIUM(3),
                                       MEDIUM(4), MEDIUM(5), MEDIUM(6), MEDIUM(7)};

static int card_of_gpu(int host, int gpu)
{
    int index = 0;
    while (card_describe(CARD(host, index)).gpu != gpu)
        index++;
    return index;
}

static hosts open_eight_gpus(const char *cards, buffer **local, buffer **remote)
{
    hosts two = hosts_open((hosts_shape){
        .cards = test_text("cards=8 %s", cards), .local = &gpu_medium, .bytes = 4096});
    if (!gpu_is_standin())
        skip_because("the stand-in cards reach only the stand-in's GPUs");
    for (int gpu = 0; gpu < CARD_GPUS; gpu++) {
        buffer_open(local[gpu] = buffer_create(two.initiator, &gpus[gpu], 4096), 0);
        buffer_open(remote[gpu] = buffer_create(two.owner, &gpus[gpu], 4096), 0);
    }
    node_meet(two.initiator, two.owner);
    return two;
}

static void every_pair_of_gpus_uses_the_nearest_card_at_both_ends(void)
{
    buffer *local[CARD_GPUS];
    buffer *remote[CARD_GPUS];
    hosts two = open_eight_gpus("skew=3", local, remote);
    for (int ours = 0; ours < CARD_GPUS; ours++)
        for (int theirs = 0; theirs < CARD_GPUS; theirs++) {
            two.local = local[ours];
            two.remote = remote[theirs];
            plan *moves = hosts_tiny(&two, (ours + theirs) % 2 ? FAR_READ : FAR_WRITE);
            outcome ended = plan_verify(moves, NULL);
            check(
                strstr(ended.reason, test_text("GPU %d here and the peer's GPU %d", ours, theirs)));
            check(hosts_rail(&two, card_of_gpu(0, ours), card_of_gpu(1, theirs)).bytes ==
                  moves->bytes);
        }
    for (int card = 0; card < CARD_MOST; card += card == CARD(1, 7) ? CARD_MOST : 1)
        for (int gpu = 0; gpu < CARD_GPUS; gpu++)
            check((card_count(card).gpu_bytes[gpu] > 0) == (card_describe(card).gpu == gpu));
}

static void cards_on_isolated_rails_give_up_one_nearest_end(void)
{
    buffer *local[CARD_GPUS];
    buffer *remote[CARD_GPUS];
    hosts two = open_eight_gpus("rails=isolated", local, remote);
    two.local = local[1];
    two.remote = remote[6];
    plan *moves = hosts_tiny(&two, FAR_WRITE);
    plan_verify(moves, NULL);
    check(hosts_rail(&two, 1, 1).bytes + hosts_rail(&two, 6, 6).bytes == moves->bytes);
}

static void an_inactive_port_does_not_shift_the_others(void)
{
    card_start("profile=mlx5_ib hosts=2 cards=3");
    card_set(CARD(1, 0), "up=0");
    buffer *remote = hosts_add(1, "owner", NULL, 4096);
    node *initiator = node_start(NULL, "initiator", "paths=rdma");
    hosts two = {initiator, remote->owner, node_meet(initiator, remote->owner),
                 buffer_create(initiator, &host_medium, 4096), remote};
    buffer_open(two.local, 0);
    check_soon(plan_verify(hosts_tiny(&two, FAR_READ), NULL).status == FAR_OK &&
               hosts_rail(&two, 1, 1).up && hosts_rail(&two, 2, 2).up);
    check(!hosts_rail(&two, 1, 2).size && !hosts_rail(&two, 2, 1).size);
}

/* ---- Connecting ---------------------------------------------------------------------------- */

static void a_rail_has_several_queue_pairs_with_every_read_that_the_card_allows(void)
{
    hosts two = hosts_open((hosts_shape){.cards = "profile=bnxt_re"});
    hosts_move(&two);
    check(card_count(HERE).queue_pairs == 5 && card_count(THERE).queue_pairs == 5);
    check(card_describe(HERE).connected.max_rd_atomic == 64);
    test_clean_up();

    test_setenv("FARCOPY_RDMA_QUEUE_PAIRS", "1");
    two = hosts_open((hosts_shape){0});
    hosts_move(&two);
    check(card_count(HERE).queue_pairs == 2 && card_describe(HERE).connected.max_rd_atomic == 16);
}

/* After the first block the owner is stopped, and answers no further request. */
static void the_keys_of_a_list_are_asked_for_together(void)
{
    enum { LAYERS = 16 };
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    buffer *layers = buffer_create(two.owner, &host_medium, LAYERS * FAR_MIB);
    buffer_register_many(layers, FAR_MIB, FAR_MIB, LAYERS);
    node_meet(two.initiator, two.owner);
    check_ok(node_wait_pinned(two.owner));
    plan *all = plan_create(FAR_READ, two.local, two.peer, layers, LAYERS);
    for (uint64_t i = 0; i < LAYERS; i++)
        plan_add(all, 100 * i, i * FAR_MIB, 100);
    check_ok(hosts_move_listed(all, 0, 1));
    check_ok(hosts_move_listed(all, 1, 1)); /* the answer with the other keys has come */
    process_stop(two.owner->home);
    check_ok(hosts_move_listed(all, 0, LAYERS));
    process_resume(two.owner->home);
    plan_apply(all);
    buffer_check(two.local);
}

static void the_traffic_class_is_the_options_the_cards_or_106(void)
{
    check(settings_with("", "").ah_attr.grh.traffic_class == 106);
    check(settings_with("traffic_class=162", "").ah_attr.grh.traffic_class == 162);
    check(settings_with("traffic_class=162", "rdma_traffic_class=96").ah_attr.grh.traffic_class ==
          96);
    check(settings_with("", "rdma_traffic_class=off").ah_attr.grh.traffic_class == 0);
    check(settings_with("profile=mlx5_ib", "rdma_service_level=3").ah_attr.sl == 3);
}

static void the_partition_is_the_first_with_full_membership(void)
{
    check(settings_with("profile=mlx5_ib", "").pkey_index == 0);
    check(settings_with("profile=mlx5_ib limited_pkey=1", "").pkey_index == 1);
    test_setenv("FARCOPY_RDMA_PKEY", "1");
    check(settings_with("profile=mlx5_ib limited_pkey=1", "").pkey_index == 1);
}

static void the_gid_is_that_of_the_cards_own_interface(void)
{
    check(settings_with("", "").ah_attr.grh.sgid_index == 3);
    check(settings_with("overlay=1", "").ah_attr.grh.sgid_index == 5);
    check(settings_with("overlay=1 gid_shift=2", "rdma_gid_index=10.0.0.0/8")
              .ah_attr.grh.sgid_index == 7);
    check(settings_with("", "rdma_gid_index=9,mlx5_0=2,mlx5_0:2=8").ah_attr.grh.sgid_index == 2);
}

static void a_card_tries_for_seconds_before_it_gives_up(void)
{
    struct ibv_qp_attr settings = settings_with("", "");
    check(settings.timeout == 18 && settings.retry_cnt == 6); /* 7 tries of 1.07 s */
    test_setenv("FARCOPY_RDMA_TIMEOUT", "1s");
    check(settings_with("", "").timeout == 15);
}

static void check_unavailable(const char *options, const char *words)
{
    far_agent *agent = node_start(NULL, "lacking", options)->agent;
    far_path_info path = {.size = sizeof path, .name = ""};
    for (size_t index = 0; strcmp(path.name, "rdma") != 0; index++)
        check_ok(far_agent_path(agent, index, &path));
    check_that(!path.available && strstr(path.detail, words), "%s", path.detail);
}

static void bad_options_are_refused(void)
{
    static const struct {
        far_agent_options options;
        const char *words;
    } cases[] = {{{.rdma_devices = "mlx5_0,mlx5_1:2"}, "item 2"},
                 {{.rdma_devices = "mlx5_"}, "item 1"},
                 {{.rdma_gid_index = "256"}, "rdma_gid_index"},
                 {{.rdma_gid_index = "3,mlx5_0=10.0.0.0/33"}, "mlx5_0=10.0.0.0/33"}};
    far_agent *agent;
    card_start("");
    for (size_t i = 0; i < FAR_COUNT(cases); i++) {
        far_agent_options options = cases[i].options;
        options.size = sizeof options;
        check_error(far_agent_create(NULL, &options, &agent), FAR_ERR_INVALID, cases[i].words);
    }
    check_unavailable("rdma_gid_index=9 log=error", "no GID");
    check_unavailable("tls=on", "not encrypted");
    test_setenv("FARCOPY_RDMA_PKEY", "0x8000");
    check_error(far_agent_create(NULL, NULL, &agent), FAR_ERR_INVALID, "rdma_pkey");
}

static far_status start_twice(void *unused)
{
    (void)unused;
    test_log_capture();
    for (int i = 0; i < 2; i++) {
        far_agent *agent;
        check_ok(far_agent_create(NULL, NULL, &agent));
        check_ok(far_agent_destroy(agent));
    }
    check_soon(test_log_count("none of this host's RDMA cards can be used") == 1);
    check(test_log_count("is not active") == 1);
    test_clean_up();
    return FAR_OK;
}

static void cards_that_cannot_be_used_get_one_warning(void)
{
    card_start("");
    card_set(CARD_ALL, "up=0");
    check_ok(process_call(process_start(NULL), start_twice, NULL, 0));
}

static void one_port_serves_all_paths(void)
{
    unsigned port = free_port();
    hosts two = hosts_open((hosts_shape){.options = "paths=rdma,tcp"});
    two.remote = hosts_add(1, "narrow", test_text("paths=rdma,tcp ports=%u", port), 2 * FAR_MIB);
    two.owner = two.remote->owner;
    two.peer = node_meet(two.initiator, two.owner);
    check(node_port(two.owner) == port && strcmp(hosts_move(&two).path, "rdma") == 0);
    outcome ended =
        plan_verify(hosts_bulk(&two, FAR_READ), &(far_transfer_options){.paths = "tcp"});
    check(strcmp(ended.path, "tcp") == 0);
}

/* ---- Failures ------------------------------------------------------------------------------ */

static void packets_shrink_behind_a_switch_with_a_smaller_mtu(void)
{
    hosts two = hosts_open((hosts_shape){.cards = "switch_mtu=1500", .options = "log=warn"});
    test_log_capture();
    check(!hosts_move(&two).fallback && card_describe(HERE).connected.path_mtu == IBV_MTU_1024);
    check_soon(test_log_count("check the switches' MTU") == 1);
    test_clean_up();

    test_setenv("FARCOPY_RDMA_MTU", "512");
    check(settings_with("switch_mtu=600", "").path_mtu == IBV_MTU_512);
}

static void tcp_takes_over_where_no_full_packet_passes(void)
{
    static const char *const faults[] = {"switch_mtu=600", "cut=1"};
    for (size_t i = 0; i < FAR_COUNT(faults); i++, test_clean_up()) {
        hosts two = hosts_open((hosts_shape){.cards = faults[i], .options = "paths=rdma,tcp"});
        outcome ended = hosts_move(&two);
        check(strcmp(ended.path, "tcp") == 0 && ended.fallback &&
              strstr(ended.reason, "RDMA ports"));
        ended = plan_run(hosts_tiny(&two, FAR_READ), &(far_transfer_options){.paths = "rdma"});
        check_status(ended.status, FAR_ERR_NO_PATH);

        card_set(CARD_ALL, "switch_mtu=4096 cut=0");
        check_soon(!plan_verify(hosts_tiny(&two, FAR_WRITE), NULL).fallback);
    }
}

/* Starts a transfer whose chunks stay in the send queues of the initiator's cards. */
static job *start_held(const hosts *two, far_operation operation, int card)
{
    card_set(card, "hold=1");
    job *moving =
        job_start(hosts_bulk(two, operation), &(far_transfer_options){.notification = ""});
    check_soon(hosts_rail(two, card, card).bytes_in_flight > 0);
    return moving;
}

static void a_running_transfer_moves_to_tcp_when_its_last_rail_fails(void)
{
    hosts two = hosts_open((hosts_shape){.options = "paths=rdma,tcp"});
    hosts_move(&two);
    job *moving = start_held(&two, FAR_WRITE, 0);
    card_set(HERE, "cut=1 hold=0");
    hosts_await(moving);
    check(strcmp(job_outcome(moving).path, "tcp") == 0 && job_outcome(moving).fallback);
    check(node_describe(two.owner).notifications_received == 1);
}

static void a_transfer_without_another_path_outlasts_an_outage(void)
{
    hosts two = hosts_open((hosts_shape){0});
    hosts_move(&two);
    job *moving = start_held(&two, FAR_READ, 0);
    card_set(HERE, "cut=1 hold=0");
    check_soon(!hosts_rail(&two, 0, 0).up);
    far_transfer_options hasty = {.timeout = 100 * FAR_MILLISECOND};
    outcome ended = plan_run(hosts_tiny(&two, FAR_WRITE), &hasty);
    check_error(far_fail(ended.status, "%s", ended.message), FAR_ERR_TIMEOUT, "mlx5_0:1>mlx5_0:1");
    card_set(HERE, "cut=0");
    hosts_await(moving);
}

/* A held queue never times out, so only the port's event, or the owner's word of it, can help. */
static void chunks_leave_a_port_that_goes_down_at_either_end(void)
{
    test_setenv("FARCOPY_RDMA_TIMEOUT", "600s");
    hosts two = open_two_rails("");
    for (int host = 0; host < 2; host++) {
        job *moving = start_held(&two, host ? FAR_WRITE : FAR_READ, 0);
        card_set(CARD(host, 0), "up=0");
        hosts_await(moving);
        check(!hosts_rail(&two, 0, 0).up);
        card_set(CARD_ALL, "up=1 hold=0");
        check_soon(plan_verify(hosts_tiny(&two, FAR_READ), NULL).status == FAR_OK &&
                   hosts_rail(&two, 0, 0).up);
    }
    check(node_describe(two.owner).notifications_received == 2);
}

static void rails_follow_a_new_address_without_new_metadata(void)
{
    static const char *const profiles[] = {"profile=mlx5", "profile=mlx5_ib"};
    for (size_t i = 0; i < FAR_COUNT(profiles); i++, test_clean_up()) {
        test_setenv("FARCOPY_RDMA_TIMEOUT", "600s");
        hosts two = hosts_open((hosts_shape){.cards = profiles[i]});
        hosts_move(&two);
        card_set(HERE, "address=1 gid_shift=2");
        hosts_move(&two);
        card_set(THERE, "address=2");
        hosts_move(&two);
    }
}

/* With no hurry, resolving an address behind a cut link takes a second for each try. */
static void a_dead_port_delays_no_other_peer(void)
{
    hosts two = hosts_open((hosts_shape){.cards = "hosts=3 hurry=1", .bytes = 4096});
    buffer *dead = hosts_add(2, "dead", NULL, 4096);
    card_set(CARD(2, 0), "cut=1");
    hosts to_dead = {two.initiator, dead->owner, node_meet(two.initiator, dead->owner), two.local,
                     dead};
    hosts from_dead = {dead->owner, two.owner, node_meet(dead->owner, two.owner), dead, two.remote};
    job *stuck[] = {job_start(hosts_tiny(&to_dead, FAR_READ), NULL),
                    job_start(hosts_tiny(&from_dead, FAR_READ), NULL)};
    check_soon(card_count(THERE).queue_pairs > 0);
    plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
    for (size_t i = 0; i < FAR_COUNT(stuck); i++)
        check_status(job_wait(stuck[i], 0), FAR_PENDING);
    for (size_t i = 0; i < FAR_COUNT(stuck); i++)
        check_status(job_wait(stuck[i], PATIENCE), FAR_ERR_NO_PATH);
}

/* The first write lands, and its sender hears nothing. It is repeated only after the fence. */
static void a_write_on_the_wire_never_lands_after_its_retry(void)
{
    hosts two = open_two_rails("");
    card_set(HERE, "latency=400ms");
    plan *moves = hosts_bulk(&two, FAR_WRITE);
    job *moving = job_start(moves, NULL);
    check_soon(hosts_rail(&two, 0, 0).bytes_in_flight > 0);
    check_ok(job_cancel(moving));
    card_set(HERE, "latency=0");
    buffer_fill(two.local);
    plan_verify(moves, NULL);
    test_sleep(400 * FAR_MILLISECOND);
    buffer_check(two.remote);
}

static void a_stalled_rail_does_not_hold_a_deregistration_up(void)
{
    test_setenv("FARCOPY_RDMA_TIMEOUT", "600s");
    hosts two = hosts_open((hosts_shape){0});
    hosts_move(&two);
    job *moving = start_held(&two, FAR_READ, 0);
    buffer_close(two.local);
    buffer_fill(two.local);
    card_set(HERE, "hold=0");
    check_status(job_wait(moving, PATIENCE), FAR_ERR_STALE);
    buffer_check(two.local);
}

static void remove_or_resume(unsigned number, void *argument)
{
    const hosts *two = argument;
    if (number == 0) {
        check_ok(far_peer_remove(two->peer));
        return;
    }
    test_sleep(50 * FAR_MILLISECOND);
    process_resume(two->owner->home);
}

/* Removing the peer waits for a mailbox that takes half a second to pin. Meanwhile the owner opens
 * a new client. AddressSanitizer would catch a later use of the link. */
static void a_client_that_opens_during_a_removal_is_ignored(void)
{
    hosts two = hosts_open((hosts_shape){.bytes = 4096});
    plan_verify(hosts_tiny(&two, FAR_READ), NULL);
    uint64_t before = card_count(THERE).registrations;
    card_set(HERE, "pin_delay=4000s");
    check_ok(node_notify(two.initiator, two.peer, "", 0));
    check_soon(card_count(THERE).registrations > before);
    test_sleep(20 * FAR_MILLISECOND);
    check_ok(node_revoke(two.owner, "initiator"));
    check_status(plan_run(hosts_tiny(&two, FAR_READ), NULL).status, FAR_ERR_REVOKED);
    node_meet(two.initiator, two.owner);
    process_stop(two.owner->home);
    check_status(job_wait(job_start(hosts_tiny(&two, FAR_READ), NULL), 20 * FAR_MILLISECOND),
                 FAR_PENDING);
    test_threads(2, remove_or_resume, &two);

    card_set(HERE, "pin_delay=0");
    two.peer = node_meet(two.initiator, two.owner);
    plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(every_pair_of_gpus_uses_the_nearest_card_at_both_ends),
        TEST(cards_on_isolated_rails_give_up_one_nearest_end),
        TEST(an_inactive_port_does_not_shift_the_others),
        TEST(a_rail_has_several_queue_pairs_with_every_read_that_the_card_allows),
        TEST(the_keys_of_a_list_are_asked_for_together),
        TEST(the_traffic_class_is_the_options_the_cards_or_106),
        TEST(the_partition_is_the_first_with_full_membership),
        TEST(the_gid_is_that_of_the_cards_own_interface),
        TEST(a_card_tries_for_seconds_before_it_gives_up),
        TEST(bad_options_are_refused),
        TEST(cards_that_cannot_be_used_get_one_warning),
        TEST(one_port_serves_all_paths),
        TEST(packets_shrink_behind_a_switch_with_a_smaller_mtu),
        TEST(tcp_takes_over_where_no_full_packet_passes),
        TEST(a_running_transfer_moves_to_tcp_when_its_last_rail_fails),
        TEST(a_transfer_without_another_path_outlasts_an_outage),
        TEST(chunks_leave_a_port_that_goes_down_at_either_end),
        TEST(rails_follow_a_new_address_without_new_metadata),
        TEST(a_dead_port_delays_no_other_peer),
        TEST(a_write_on_the_wire_never_lands_after_its_retry),
        TEST(a_stalled_rail_does_not_hold_a_deregistration_up),
        TEST(a_client_that_opens_during_a_removal_is_ignored),
    };
    setenv("STANDIN_CUDA_GPUS", "8", 1); /* NOLINT(concurrency-mt-unsafe) */
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
