/* What the `cuda` path does beyond the conformance suite. */
#include "gpu/buffer_pair.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>

/* ---- Kinds of memory ----------------------------------------------------------------------- */

static void check_all_kinds(node *here, node *there)
{
    static const medium *const kinds[] = {&gpu_medium,    &chain_medium, &unshareable_medium,
                                          &pinned_medium, &host_medium,  &mapped_medium};
    for (size_t i = 0; i < FAR_COUNT(kinds) * FAR_COUNT(kinds); i++) {
        const medium *local = kinds[i / FAR_COUNT(kinds)];
        const medium *remote = kinds[i % FAR_COUNT(kinds)];
        if (local->kind != FAR_KIND_GPU && remote->kind != FAR_KIND_GPU)
            continue;
        buffer_pair two = pair_open(here, local, there, remote, 3 * FAR_MIB);
        verify_direction(two, FAR_READ, there->home && remote == &unshareable_medium);
        verify_direction(two, FAR_WRITE, there->home && local == &unshareable_medium);
        pair_close(two);
    }
}

static void all_kinds_meet_between_processes(void)
{
    check_all_kinds(start(NULL, "here", "paths=cuda"), start_apart("there", "paths=cuda"));
}

static void all_kinds_meet_within_an_agent(void)
{
    node *alone = start(NULL, "alone", NULL);
    check_all_kinds(alone, alone);
}

static void a_chain_of_many_allocations_is_imported_whole(void)
{
    buffer_pair two = pair_open(start(NULL, "here", NULL), &chain_medium,
                                start_apart("there", NULL), &chain_medium, 70 * FAR_MIB);
    verify(scattered(two, FAR_READ, 1000, FAR_MIB), false);
    plan *whole = plan_create(FAR_WRITE, two.local, two.peer, two.remote, 1);
    plan_add(whole, 1, 3, 70 * FAR_MIB - 3);
    verify(whole, false);
}

static void many_views_of_one_allocation_move_together(void)
{
    enum { VIEWS = 600, LENGTH = 5000, STRIDE = 6001, BYTES = VIEWS * STRIDE };
    node *here = start(NULL, "here", NULL);
    node *there = start_apart("there", NULL);
    buffer *local = buffer_create(here, &gpu_medium, BYTES);
    buffer *remote = buffer_create(there, &gpu_medium, BYTES);
    buffer_register_many(local, LENGTH, STRIDE, VIEWS);
    far_region **views = buffer_register_many(remote, LENGTH, STRIDE, VIEWS);
    far_peer *peer = node_meet(here, there);
    for (int round = 0; round < 3; round++) {
        plan *moves = plan_create(round == 1 ? FAR_WRITE : FAR_READ, local, peer, remote, VIEWS);
        uint32_t *order = test_permutation(VIEWS);
        for (uint64_t i = round == 2; i < VIEWS; i++)
            plan_add(moves, (uint64_t)order[i] * STRIDE, i * STRIDE, LENGTH);
        verify(moves, false);
        if (round == 1)
            check_ok(node_deregister(there, views[0])); /* the others share its import */
    }
}

static void many_small_blocks_fill_several_launches(void)
{
    buffer_pair two = pair_open(start(NULL, "here", NULL), &gpu_medium, start_apart("there", NULL),
                                &gpu_medium, 8 * FAR_MIB);
    verify(scattered(two, FAR_READ, 100000, 64), false);
    verify(scattered(two, FAR_WRITE, 100000, 64), false);
}

/* Each side is LAYERS regions of equally spaced blocks, as a KV cache is. */
enum { LAYERS = 6, LAYER_BLOCKS = 700, BLOCK = 200, BLOCK_STRIDE = 209, LAYER_STRIDE = 150000 };

static far_list *list_layers(node *here, far_peer *peer, const buffer *memory)
{
    far_run runs[LAYERS];
    for (uint64_t i = 0; i < LAYERS; i++)
        runs[i] = (far_run){memory->place.address + i * LAYER_STRIDE, BLOCK, 0, BLOCK_STRIDE,
                            LAYER_BLOCKS};
    far_list *list;
    check_ok(far_list_create_runs(here->agent, peer, FAR_KIND_MEMORY, runs, LAYERS, &list));
    return list;
}

static uint64_t offset_of_block(uint32_t index)
{
    return (uint64_t)index / LAYER_BLOCKS * LAYER_STRIDE +
           (uint64_t)index % LAYER_BLOCKS * BLOCK_STRIDE;
}

/* The last layer is deregistered on both sides, and only a transfer that touches it may notice. */
static void check_layers(node *here, const medium *kind, node *there)
{
    enum { COUNT = (LAYERS - 1) * LAYER_BLOCKS, BYTES = LAYERS * LAYER_STRIDE };
    buffer *local = buffer_create(here, kind, BYTES);
    buffer *remote = buffer_create(there, &gpu_medium, BYTES);
    far_region **ours = buffer_register_many(local, LAYER_STRIDE, LAYER_STRIDE, LAYERS);
    far_region **theirs = buffer_register_many(remote, LAYER_STRIDE, LAYER_STRIDE, LAYERS);
    far_peer *peer = here == there ? NULL : node_meet(here, there);
    far_list *lists[] = {list_layers(here, NULL, local), list_layers(here, peer, remote)};
    check_ok(node_deregister(here, ours[LAYERS - 1]));
    check_ok(node_deregister(there, theirs[LAYERS - 1]));
    for (int round = 0; round < 6; round++) {
        bool stale = round >= 4;
        plan *moves = plan_create(round % 2 ? FAR_WRITE : FAR_READ, local, peer, remote, COUNT);
        uint32_t *mine = round < 2 ? NULL : test_permutation(COUNT);
        uint32_t *its = test_permutation(COUNT);
        its[COUNT / 2] = stale ? COUNT : its[COUNT / 2];
        for (uint32_t i = 0; i < COUNT; i++)
            plan_add(moves, offset_of_block(mine ? mine[i] : i), offset_of_block(its[i]), BLOCK);
        buffer_fill(plan_source(moves));
        far_transfer *transfer;
        check_ok(far_transfer_make(moves->operation, lists[0], mine, lists[1], its, COUNT, NULL,
                                   &transfer));
        check_ok(far_transfer_post(transfer));
        check_status(far_transfer_wait(transfer, PATIENCE), stale ? FAR_ERR_STALE : FAR_OK);
        check_ok(far_transfer_release(transfer));
        if (!stale) {
            plan_apply(moves);
            buffer_check(plan_destination(moves));
        }
    }
    check_ok(far_list_release(lists[0]));
    check_ok(far_list_release(lists[1]));
}

static void indices_pick_blocks_from_layers(void)
{
    node *here = start(NULL, "here", NULL);
    node *there = start_apart("there", NULL);
    check_layers(here, &gpu_medium, there);
    check_layers(here, &mapped_medium, there);
    check_layers(here, &host_medium, there);
    check_layers(here, &pinned_medium, here);
}

static void a_forbidden_fallback_moves_nothing(void)
{
    buffer_pair two = pair_open(start(NULL, "here", NULL), &unshareable_medium,
                                start_apart("there", NULL), &unshareable_medium, FAR_MIB);
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        outcome ended = plan_run(scattered(two, operation, 100, 8000),
                                 &(far_transfer_options){.flags = FAR_TRANSFER_NO_FALLBACK});
        check_status(ended.status, FAR_ERR_NO_PATH);
        check_that(strstr(ended.message, "forbidden"), "it says: %s", ended.message);
    }
    buffer_check(two.local);
    buffer_check(two.remote);
}

static void host_memory_reaches_a_gpu_where_cma_is_denied(void)
{
    node *there = start_apart("there", NULL);
    process_deny(there->home, SYS_process_vm_readv, EPERM);
    buffer_pair two =
        pair_open(start(NULL, "here", NULL), &host_medium, there, &gpu_medium, 3 * FAR_MIB);
    plan_verify(scattered(two, FAR_WRITE, 4096, 256 * FAR_KIB), NULL);
    plan_verify(scattered(two, FAR_WRITE, 3, 100), NULL);
    verify_direction(two, FAR_READ, false);
}

/* ---- Pins ---------------------------------------------------------------------------------- */

static void ordinary_memory_is_pinned_only_on_request(void)
{
    for (int pinning = 0; pinning < 2; pinning++) {
        node *alone = start(NULL, "alone", pinning ? "gpu_pinning=on" : NULL);
        buffer_pair two = pair_open(alone, &host_medium, alone, &gpu_medium, 3 * FAR_MIB);
        const void *memory = far_pointer(two.local->place.address);
        outcome ended = verify(scattered(two, FAR_WRITE, 4096, 256 * FAR_KIB), false);
        check((strstr(ended.reason, "not pinned") == NULL) == pinning);
        check_soon(gpu_is_pinned(memory) == pinning);
        buffer_close(two.local);
        check(!gpu_is_pinned(memory));
    }
}

static void an_allocation_stays_pinned_until_it_is_freed(void)
{
    node *alone = start(NULL, "alone", NULL);
    buffer_pair two = pair_open(alone, &mapped_medium, alone, &gpu_medium, 3 * FAR_MIB);
    const void *memory = far_pointer(two.local->place.address);
    verify_direction(two, FAR_READ, false);
    buffer_close(two.local);
    check_soon(gpu_is_pinned(memory));
    buffer_free(two.local);
    check(!gpu_is_pinned(memory));
}

/* ---- Several GPUs -------------------------------------------------------------------------- */

/* Both in processes of their own, which read the environment afresh. */
static void check_two_gpus(bool linked)
{
    if (gpu_count() < 2)
        skip_because("there are not two GPUs");
    node *here = start_apart("here", NULL);
    node *there = start_apart("there", NULL);
    verify_both_directions(pair_open(here, &gpu_medium, there, &second_gpu_medium, 3 * FAR_MIB),
                           !linked);
    verify_both_directions(pair_open(here, &second_chain_medium, there, &chain_medium, 3 * FAR_MIB),
                           !linked);
    verify_both_directions(pair_open(here, &gpu_medium, here, &second_gpu_medium, 3 * FAR_MIB),
                           !linked);
}

static void two_gpus_use_peer_access(void)
{
    need_standin("vouch for peer access");
    check_two_gpus(true);
}

static void two_gpus_without_peer_access_stage(void)
{
    need_standin("take peer access away");
    test_setenv("STANDIN_CUDA_PEERS", "0");
    check_two_gpus(false);
}

static void one_transfer_spans_two_gpus(void)
{
    enum { LENGTH = 300000 };
    if (gpu_count() < 2)
        skip_because("there are not two GPUs");
    node *here = start(NULL, "here", NULL);
    node *there = start_apart("there", NULL);
    buffer_pair twos[] = {pair_open(here, &gpu_medium, there, &second_gpu_medium, LENGTH),
                          pair_open(here, &second_gpu_medium, there, &second_gpu_medium, LENGTH),
                          pair_open(here, &second_gpu_medium, there, &gpu_medium, LENGTH)};
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        far_block local[FAR_COUNT(twos)];
        far_block remote[FAR_COUNT(twos)];
        for (size_t i = 0; i < FAR_COUNT(twos); i++) {
            plan *moves = plan_create(operation, twos[i].local, twos[i].peer, twos[i].remote, 1);
            plan_add(moves, 1, 0, LENGTH - 1);
            buffer_fill(plan_source(moves));
            plan_apply(moves);
            local[i] = moves->local_blocks[0];
            remote[i] = moves->remote_blocks[0];
        }
        far_transfer *transfer;
        check_ok(far_transfer_create(here->agent, operation, local, twos[0].peer, remote,
                                     FAR_COUNT(twos), NULL, &transfer));
        check_ok(far_transfer_post(transfer));
        check_ok(far_transfer_wait(transfer, PATIENCE));
        check_ok(far_transfer_release(transfer));
        for (size_t i = 0; i < FAR_COUNT(twos); i++) {
            buffer_check(twos[i].local);
            buffer_check(twos[i].remote);
        }
    }
}

/* Without peer access, taking an ordinal for a name would end in a fallback. */
static void gpus_are_named_by_uuid(void)
{
    need_standin("order its GPUs otherwise");
    test_setenv("STANDIN_CUDA_PEERS", "0");
    node *here = start_apart("here", NULL);
    test_setenv("CUDA_VISIBLE_DEVICES", "1");
    node *there = start_apart("there", NULL);
    verify_both_directions(pair_open(here, &second_gpu_medium, there, &gpu_medium, 3 * FAR_MIB),
                           false);
    verify_both_directions(pair_open(here, &host_medium, there, &gpu_medium, 3 * FAR_MIB), false);
    verify_both_directions(pair_open(here, &gpu_medium, there, &gpu_medium, 3 * FAR_MIB), true);
}

static void a_process_that_sees_no_gpu_is_served(void)
{
    node *sighted = start(NULL, "sighted", NULL);
    test_setenv("CUDA_VISIBLE_DEVICES", "-1");
    node *blind = start_apart("blind", NULL);
    buffer_pair two = pair_open(blind, &host_medium, sighted, &gpu_medium, 3 * FAR_MIB);
    verify_direction(two, FAR_READ, true);
    verify_direction(two, FAR_WRITE, false);
    verify_direction(pair_open(sighted, &gpu_medium, blind, &mapped_medium, 3 * FAR_MIB), FAR_WRITE,
                     true);
}

/* ---- Sharing the GPU with the program ------------------------------------------------------ */

static void the_cap_holds_for_every_launch(void)
{
    node *here = start(NULL, "here", "gpu_multiprocessors=2");
    node *there = start_apart("there", NULL);
    buffer_pair gpus = pair_open(here, &gpu_medium, there, &gpu_medium, 8 * FAR_MIB);
    buffer_pair staged = pair_open(here, &host_medium, there, &gpu_medium, 8 * FAR_MIB);
    (void)gpu_widest_launch();
    verify_direction(gpus, FAR_READ, false);
    verify_direction(staged, FAR_READ, false);
    check(gpu_widest_launch() == (gpu_is_standin() ? 2 : 0));
}

static void a_graph_capture_is_not_disturbed(void)
{
    node *here = start(NULL, "here", NULL);
    node *there = start_apart("there", NULL);
    buffer_pair twos[] = {pair_open(here, &gpu_medium, there, &gpu_medium, 3 * FAR_MIB),
                          pair_open(here, &host_medium, there, &chain_medium, 3 * FAR_MIB),
                          pair_open(here, &gpu_medium, there, &mapped_medium, 3 * FAR_MIB)};
    void *stream = gpu_capture_begin();
    for (size_t i = 0; i < 2 * FAR_COUNT(twos); i++) {
        plan *moves = scattered(twos[i / 2], i % 2 ? FAR_WRITE : FAR_READ, 1000, 16 * FAR_KIB);
        check_ok(plan_run(moves, NULL).status);
        plan_apply(moves);
    }
    far_transfer_options after = {.flags = FAR_TRANSFER_AFTER_STREAM, .stream = stream};
    check_error(job_post(job_create(scattered(twos[0], FAR_READ, 1, 8), &after)), FAR_ERR_INVALID,
                "captured");
    for (size_t i = 0; i < FAR_COUNT(twos); i++)
        buffer_close(twos[i].local);
    node_destroy(here);
    check(gpu_capture_end(stream));
    for (size_t i = 0; i < FAR_COUNT(twos); i++) {
        buffer_check(twos[i].local);
        buffer_check(twos[i].remote);
    }
}

static void a_transfer_waits_for_its_stream_and_no_other_does(void)
{
    need_streams();
    node *here = start(NULL, "here", NULL);
    node *there = start_apart("there", NULL);
    buffer_pair two = pair_open(here, &gpu_medium, there, &gpu_medium, FAR_MIB);
    buffer_pair other = pair_open(here, &gpu_medium, there, &gpu_medium, FAR_MIB);
    buffer *produced = buffer_create(here, &gpu_medium, FAR_MIB);
    gpu_stall *stall = gpu_stall_begin(far_pointer(two.local->place.address),
                                       far_pointer(produced->place.address), FAR_MIB);
    test_defer(end_stall, stall);
    far_transfer_options after = {.flags = FAR_TRANSFER_AFTER_STREAM,
                                  .stream = gpu_stall_stream(stall)};
    plan *moves = scattered(two, FAR_WRITE, 1000, 8000);
    job *waiting = job_start(moves, &after);
    job *cancelled = job_start(scattered(other, FAR_WRITE, 10, 8000), &after);
    check_status(job_wait(waiting, 20 * FAR_MILLISECOND), FAR_PENDING);
    check_ok(job_cancel(cancelled));
    check_status(job_wait(cancelled, 0), FAR_ERR_CANCELLED);
    plan *meanwhile = scattered(other, FAR_READ, 1000, 8000);
    check_ok(plan_run(meanwhile, NULL).status);
    check_status(job_wait(waiting, 0), FAR_PENDING);

    gpu_stall_lift(stall);
    check_ok(job_wait(waiting, PATIENCE));
    memcpy(two.local->model, produced->model, FAR_MIB);
    plan_apply(moves);
    plan_apply(meanwhile);
    buffer_check(two.remote);
    buffer_check(other.local);
    buffer_check(other.remote);
}

/* The driver lets go of an import only once the GPU is idle. */
static void a_busy_importer_delays_neither_deregistering_nor_its_agent(void)
{
    need_streams();
    node *here = start(NULL, "here", NULL);
    node *there = start_apart("there", NULL);
    buffer_pair two = pair_open(here, &gpu_medium, there, &gpu_medium, 3 * FAR_MIB);
    buffer_pair hosts = pair_open(here, &host_medium, there, &host_medium, FAR_MIB);
    verify_direction(two, FAR_READ, false);
    char *spare = far_pointer(two.local->place.address);
    test_defer(end_stall, gpu_stall_begin(spare, spare + FAR_MIB, FAR_MIB));
    buffer_close(two.remote);
    plan_verify(scattered(hosts, FAR_WRITE, 1000, 8000),
                &(far_transfer_options){.notification = ""});
}

static void a_slow_gpu_drains_while_waits_return(void)
{
    need_standin("be slowed down");
    test_setenv("STANDIN_CUDA_DELAY", "1500000");
    node *alone = start_apart("alone", NULL);
    buffer_pair two = pair_open(alone, &gpu_medium, alone, &gpu_medium, FAR_MIB);
    plan *moves = scattered(two, FAR_READ, 4, 100);
    job *moving = job_start(moves, NULL);
    check_status(job_wait(moving, FAR_MILLISECOND), FAR_PENDING);
    check_status(job_cancel(moving), FAR_PENDING);
    check(job_outcome(moving).state == FAR_STATE_DRAINING);
    buffer_close(two.local);
    buffer_fill(two.local);
    check(job_wait(moving, PATIENCE) != FAR_PENDING);
    buffer_check(two.local);
}

/* ---- Letting go of a peer's memory --------------------------------------------------------- */

enum parting { DEREGISTERED, REMOVED, KILLED, DEREGISTERED_WHILE_STOPPED };

/* The importer is the initiator of a read, and the owner of a write. */
static void check_import_goes(enum parting parting, far_operation operation, const medium *kind)
{
    node *importer = start_apart("importer", NULL);
    node *exporter = start_apart("exporter", NULL);
    buffer_pair warm = pair_open(importer, &gpu_medium, exporter, &gpu_medium, FAR_MIB);
    size_t before = free_bytes(importer);
    buffer *source = buffer_create(exporter, kind, LARGE);
    buffer_open(source, 0);
    buffer_pair two = operation == FAR_READ
                          ? (buffer_pair){warm.local, node_meet(importer, exporter), source}
                          : (buffer_pair){source, node_meet(exporter, importer), warm.local};
    plan *moves = plan_create(operation, two.local, two.peer, two.remote, 1);
    plan_add(moves, 0, 0, FAR_MIB);
    check_ok(plan_run(moves, NULL).status);
    check(free_bytes(importer) < before - LARGE / 2);

    if (parting == DEREGISTERED_WHILE_STOPPED)
        process_stop(importer->home);
    if (parting == REMOVED)
        check_ok(node_remove(two.local->owner, two.peer));
    if (parting == KILLED) {
        process_kill(exporter->home);
    } else {
        if (parting != REMOVED || !gpu_is_standin()) /* whose count is for one process */
            buffer_close(source);
        if (!source->region)
            buffer_free(source);
    }
    if (parting == DEREGISTERED_WHILE_STOPPED)
        process_resume(importer->home);
    check_soon(free_bytes(importer) > before - LARGE / 2);
}

static void an_import_goes_with_its_region(void)
{
    check_import_goes(DEREGISTERED, FAR_READ, &gpu_medium);
    check_import_goes(DEREGISTERED, FAR_WRITE, &chain_medium);
}

static void an_import_goes_with_its_peer(void)
{
    check_import_goes(REMOVED, FAR_READ, &chain_medium);
    check_import_goes(REMOVED, FAR_WRITE, &gpu_medium);
}

static void an_import_goes_when_its_exporter_dies(void)
{
    check_import_goes(KILLED, FAR_READ, &gpu_medium);
    check_import_goes(KILLED, FAR_WRITE, &chain_medium);
}

static void a_stopped_importer_lets_go_when_it_resumes(void)
{
    check_import_goes(DEREGISTERED_WHILE_STOPPED, FAR_READ, &gpu_medium);
    check_import_goes(DEREGISTERED_WHILE_STOPPED, FAR_WRITE, &chain_medium);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(all_kinds_meet_between_processes),
        TEST(all_kinds_meet_within_an_agent),
        TEST(a_chain_of_many_allocations_is_imported_whole),
        TEST(many_views_of_one_allocation_move_together),
        TEST(many_small_blocks_fill_several_launches),
        TEST(indices_pick_blocks_from_layers),
        TEST(a_forbidden_fallback_moves_nothing),
        TEST(host_memory_reaches_a_gpu_where_cma_is_denied),
        TEST(ordinary_memory_is_pinned_only_on_request),
        TEST(an_allocation_stays_pinned_until_it_is_freed),
        TEST(two_gpus_use_peer_access),
        TEST(two_gpus_without_peer_access_stage),
        TEST(one_transfer_spans_two_gpus),
        TEST(gpus_are_named_by_uuid),
        TEST(a_process_that_sees_no_gpu_is_served),
        TEST(the_cap_holds_for_every_launch),
        TEST(a_graph_capture_is_not_disturbed),
        TEST(a_transfer_waits_for_its_stream_and_no_other_does),
        TEST(a_busy_importer_delays_neither_deregistering_nor_its_agent),
        TEST(a_slow_gpu_drains_while_waits_return),
        TEST(an_import_goes_with_its_region),
        TEST(an_import_goes_with_its_peer),
        TEST(an_import_goes_when_its_exporter_dies),
        TEST(a_stopped_importer_lets_go_when_it_resumes),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
