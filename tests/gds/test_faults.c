/* What only the stand-in cuFile can show: the calls that farcopy makes, and faults in them. */
#include "file/calls.h"
#include "gds/standin.h"
#include "gpu/media.h"

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
#include <stdlib.h>
#include <string.h>
#include <sys/statfs.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BLOCK (64 * FAR_KIB)

static standin_faults *faults;
static standin_counts *counts;

static const char *const modes[] = {"gds_mode=batch", "gds_mode=mt"};

static void lift_faults(void *unused)
{
    (void)unused;
    faults->fault = FAULT_NONE;
    faults->cancel = CANCEL_SWALLOWS;
    faults->hold = faults->refuse_files = faults->refuse_buffers = false;
    faults->failing_setups = faults->failing_submits = faults->failing_polls = 0;
}

static void check_nothing_is_left(void *unused)
{
    (void)unused;
    if (!test_abandoned())
        check(!counts->files && !counts->buffers && !counts->batches && !counts->unfinished);
}

static void find_standin(void)
{
    void *library = gpu_lacking() ? NULL : dlopen("libcufile.so.0", RTLD_NOW);
    standin_controls *controls = library ? dlsym(library, "standin_cufile") : NULL;
    if (!controls)
        skip_because("the stand-in cuFile is not on LD_LIBRARY_PATH");
    faults = &controls->faults;
    counts = &controls->counts;
}

static rig open_rig(const char *options, uint64_t bytes)
{
    find_standin();
    if (!counts->files && !counts->batches)
        test_defer(check_nothing_is_left, NULL);
    rig both = rig_open(NULL, options, &gpu_medium, &cached_medium, bytes);
    test_defer(lift_faults, NULL);
    lift_faults(NULL);
    counts->setups = counts->cancels = counts->entries = counts->blocking_calls = 0;
    counts->unregistered = counts->partial_page_writes = counts->submitters = 0;
    counts->widest_batch = counts->longest_entry = 0;
    return both;
}

static void verify_on(const char *path, const plan *moves)
{
    buffer_fill(plan_source(moves));
    outcome ended = plan_verify(moves, NULL);
    check_that(strcmp(ended.path, path) == 0, "it took %s: %s", ended.path, ended.reason);
}

/* Should the case fail, the hold is lifted before the job is released. */
static job *start_held(const plan *moves)
{
    faults->hold = true;
    job *moving = job_start(moves, NULL);
    test_defer(lift_faults, NULL);
    return moving;
}

/* ---- Choosing the path ---- */

static void gpu_memory_takes_it_and_host_memory_only_when_asked(void)
{
    rig both = open_rig(NULL, FAR_MIB);
    outcome ended = plan_verify(rig_plan(both, FAR_READ, 4, BLOCK), NULL);
    check(strcmp(ended.path, "gds") == 0 && !ended.fallback);
    check_that(strstr(ended.reason, "compatibility mode, which does no DMA"), "%s", ended.reason);
    check(strstr(path_probe(NULL, "gds").detail, "compatibility mode"));

    both.memory = buffer_create(both.owner, &host_medium, FAR_MIB);
    buffer_open(both.memory, 0);
    plan *moves = rig_plan(both, FAR_WRITE, 4, BLOCK);
    verify_on("file", moves);
    check(strcmp(plan_verify(moves, &(far_transfer_options){.paths = "gds"}).path, "gds") == 0);
}

static outcome run_elsewhere(const char *variable, const char *value)
{
    find_standin();
    test_setenv(variable, value);
    rig both = rig_open(process_start(NULL), "log=off", &gpu_medium, &cached_medium, FAR_MIB);
    return plan_verify(rig_plan(both, FAR_READ, 256, 4096), NULL);
}

static void check_taken_over(outcome ended, const char *words)
{
    check_that(strcmp(ended.path, "file") == 0 && ended.fallback && strstr(ended.reason, words),
               "it took %s: %s", ended.path, ended.reason);
}

static void dma_is_not_called_compatibility_mode(void)
{
    outcome ended = run_elsewhere("STANDIN_CUFILE_DMA", "16");
    check(strcmp(ended.path, "gds") == 0 && !strstr(ended.reason, "compatibility"));
}

static void it_needs_no_copy_kernel(void)
{
    outcome ended = run_elsewhere("STANDIN_CUDA_KERNELS", "0");
    check_that(strcmp(ended.path, "gds") == 0, "it took %s: %s", ended.path, ended.reason);
}

/* Takes the place of the C library's, so that a peer process can see any file system. */
/* NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name) */
int fstatfs(int descriptor, struct statfs *facts)
{
    const char *type = getenv("STANDIN_FILE_SYSTEM");
    int result = (int)syscall(SYS_fstatfs, descriptor, facts);
    if (type)
        facts->f_type = strtol(type, NULL, 16);
    return result;
}

static void the_reason_says_where_a_file_gets_no_dma(void)
{
    static const char every_kind[] = "1023";
    static const char nvme[] = "16";
    static const char nfs[] = "4";
    static const struct {
        const char *file_system, *storage_with_dma, *options, *words;
    } cases[] = {
        {"18031977", every_kind, "gds_mode=batch", "Weka in batches"},
        {"47504653", every_kind, "gds_mode=batch", "Spectrum Scale in batches"},
        {"19830326", every_kind, "gds_mode=batch", "BeeGFS in batches"},
        {"18031977", every_kind, "gds_mode=mt", NULL},
        {"18031977", nvme, "gds_mode=mt", "Weka"},
        {"6969", nvme, "gds_mode=batch", "NFS"},
        {"6969", nfs, "gds_mode=batch", NULL},
        {"ef53", nfs, "gds_mode=batch", "a local disk"},
        {"ef53", nvme, "gds_mode=batch", NULL},
        {"01021994", every_kind, "gds_mode=mt", "tmpfs"},
    };
    find_standin();
    for (size_t i = 0; i < FAR_COUNT(cases); i++) {
        test_setenv("STANDIN_FILE_SYSTEM", cases[i].file_system);
        test_setenv("STANDIN_CUFILE_DMA", cases[i].storage_with_dma);
        rig both =
            rig_open(process_start(NULL), cases[i].options, &gpu_medium, &cached_medium, BLOCK);
        outcome ended = plan_verify(rig_plan(both, FAR_READ, 1, BLOCK), NULL);
        const char *words =
            test_text("no DMA for a file on %s", cases[i].words ? cases[i].words : "");
        check_that(strcmp(ended.path, "gds") == 0 &&
                       !strstr(ended.reason, words) == !cases[i].words,
                   "case %zu took %s: %s", i, ended.path, ended.reason);
        test_clean_up();
    }
}

static void the_cufile_of_cuda_12_0_moves_what_it_can(void)
{
    find_standin();
    if (direct_lacking())
        skip_because("%s", direct_lacking());
    const char *folder = test_text("%s/../standin", test_program_directory());
    test_setenv("LD_LIBRARY_PATH", test_text("%s:%s/gds_12_0", folder, folder));
    rig both = rig_open(process_start(NULL), "log=off", &gpu_medium, &direct_medium, FAR_MIB);
    outcome ended = plan_verify(rig_plan(both, FAR_WRITE, 10, 100001), NULL);
    check_that(strcmp(ended.path, "gds") == 0 && strstr(ended.reason, "cuFile 1.5.1"), "%s: %s",
               ended.path, ended.reason);

    rig other = {both.owner, both.memory, buffer_create(both.owner, &cached_medium, FAR_MIB)};
    buffer_open(other.file, 0);
    check_taken_over(plan_verify(rig_plan(other, FAR_READ, 4, BLOCK), NULL), "refuses the file");

    both.memory = buffer_create(both.owner, &host_medium, FAR_MIB);
    buffer_open(both.memory, 0);
    ended = plan_run(rig_plan(both, FAR_READ, 4, BLOCK), &(far_transfer_options){.paths = "gds"});
    check(ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "no host memory"));
}

static void file_takes_over_where_cufile_is_missing(void)
{
    outcome ended =
        run_elsewhere("LD_LIBRARY_PATH", test_text("%s/../standin", test_program_directory()));
    if (!strstr(ended.reason, "missing") && strstr(ended.reason, "cuFile 1."))
        skip_because("this machine has the real cuFile");
    check_taken_over(ended, "cuFile is missing");
}

static void file_takes_over_where_cufile_does_not_start(void)
{
    check_taken_over(run_elsewhere("STANDIN_CUFILE_BROKEN", "1"), "did not start");
}

static void cufile_is_not_started_where_it_would_spin(void)
{
    if (access("/proc/modules", R_OK) == 0)
        skip_because("this kernel has /proc/modules");
    check_taken_over(run_elsewhere("STANDIN_CUFILE_VERSION", "1150"), "/proc/modules");
}

static void file_takes_over_a_file_that_cufile_refuses(void)
{
    for (size_t i = 0; i < FAR_COUNT(modes); i++) {
        rig both = open_rig(test_text("%s log=off", modes[i]), 4 * FAR_MIB);
        faults->refuse_files = true;
        plan *moves = rig_plan(both, FAR_WRITE, 1024, 4096);
        for (int round = 0; round < 2; round++)
            check_taken_over(plan_verify(moves, NULL), "refuses the file");
        outcome ended = plan_run(moves, &(far_transfer_options){.flags = FAR_TRANSFER_NO_FALLBACK});
        check(ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "(5008)"));

        faults->refuse_files = false;
        both.file = buffer_create(both.owner, &cached_medium, 4 * FAR_MIB);
        buffer_open(both.file, 0);
        verify_on("gds", rig_plan(both, FAR_WRITE, 1024, 4096));
    }
}

/* ---- The calls ---- */

static void split_requests_pass_the_registered_base(void)
{
    for (size_t i = 0; i < FAR_COUNT(modes); i++) {
        rig both = open_rig(test_text("%s gds_max_request_size=64KiB", modes[i]), 2 * FAR_MIB);
        verify_on("gds", rig_plan(both, FAR_READ, 2, FAR_MIB));
        check(counts->entries + counts->blocking_calls == 32 && counts->longest_entry == BLOCK);
        check(counts->unregistered == 0 && (i ? counts->entries : counts->blocking_calls) == 0);
        verify_on("gds", rig_plan(both, FAR_WRITE, 20, 100001));
        check(counts->unregistered == 0 && counts->partial_page_writes == 0);
    }
}

static void memory_that_cufile_will_not_register_still_moves(void)
{
    rig both = open_rig(NULL, FAR_MIB);
    faults->refuse_buffers = true;
    verify_on("gds", rig_plan(both, FAR_READ, 16, BLOCK));
    check(counts->unregistered == 16);
}

static void regions_may_overlap_a_registered_buffer(void)
{
    rig both = open_rig(NULL, 8 * BLOCK);
    buffer_close(both.memory);
    far_region *first = buffer_register(both.memory, 2 * BLOCK, 3 * BLOCK, 0);
    plan *inside = plan_create(FAR_READ, both.memory, NULL, both.file, 1);
    plan_add(inside, 2 * BLOCK, 0, 3 * BLOCK);
    verify_on("gds", inside);

    /* It cannot be registered, and one of its blocks starts where the first region does. */
    buffer_register(both.memory, 3 * BLOCK, 5 * BLOCK, 0);
    plan *across = plan_create(FAR_READ, both.memory, NULL, both.file, 1);
    plan_add(across, 3 * BLOCK, 0, 5 * BLOCK);
    verify_on("gds", across);
    buffer_open(both.memory, 0);
    verify_on("gds", rig_plan(both, FAR_READ, 2, 4 * BLOCK));
    check_ok(node_deregister(both.owner, first));
    verify_on("gds", rig_plan(both, FAR_READ, 2, 4 * BLOCK));
}

static void a_chain_of_allocations_stays_unregistered_and_gets_whole_pages(void)
{
    for (size_t i = 0; i < FAR_COUNT(modes); i++) {
        rig both = open_rig(modes[i], 6 * FAR_MIB);
        both.memory = buffer_create(both.owner, &chain_medium, 6 * FAR_MIB);
        buffer_open(both.memory, 0);
        plan *moves = plan_create(FAR_WRITE, both.memory, NULL, both.file, 1);
        plan_add(moves, 512, 0, 5 * FAR_MIB);
        verify_on("gds", moves);
        check(!counts->buffers && counts->unregistered >= 3 && !counts->partial_page_writes);
        buffer_close(both.memory);
    }
}

static void files_that_were_parked_get_new_handles(void)
{
    enum { LIMIT = 128, FILES = 2 * LIMIT, LENGTH = 4096 };
    for (size_t mode = 0; mode < FAR_COUNT(modes); mode++) {
        rig both = open_rig(modes[mode], (uint64_t)FILES * LENGTH);
        verify_on("gds", rig_plan(both, FAR_READ, 1, LENGTH));
        limit_descriptors(LIMIT);
        uint64_t ids[FILES];
        for (size_t i = 0; i < FILES; i++) {
            far_region *region;
            check_ok(far_file_open(both.owner->agent, fresh_path(),
                                   OPTIONS(.flags = FAR_FILE_CREATE), &region));
            ids[i] = describe_region(region).file;
        }
        far_transfer_options options = {.remote_kind = FAR_KIND_FILE, .paths = "gds"};
        for (uint64_t i = 0; i < 2 * (uint64_t)FILES; i++) {
            if (i == FILES)
                buffer_scribble(both.memory);
            check_ok(move(both, i < FILES ? FAR_WRITE : FAR_READ,
                          buffer_block(both.memory, i % FILES * LENGTH, LENGTH),
                          (far_block){0, LENGTH, ids[i % FILES]}, options));
        }
        buffer_check(both.memory);
        test_clean_up();
    }
}

static void a_transfer_larger_than_the_pool_queues(void)
{
    for (unsigned limit = 1; limit <= 1000; limit *= 10) {
        rig both = open_rig(test_text("gds_batch_pool_size=2 gds_batch_limit=%u", limit), FAR_MIB);
        verify_on("gds", rig_plan(both, FAR_READ, 2048, 512));
        check(counts->entries == 2048 && counts->widest_batch <= limit && counts->setups <= 2);
    }
}

static void batches_are_submitted_from_several_threads(void)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0 || CPU_COUNT(&cpus) < 2)
        skip_because("there is one processor");
    rig both = open_rig("gds_batch_pool_size=2 gds_batch_limit=1", FAR_MIB);
    job *moving = start_held(rig_plan(both, FAR_READ, 16, BLOCK));
    check_soon(counts->submitters == 2);
    check_status(job_wait(moving, 0), FAR_PENDING);
    faults->hold = false;
    check_ok(job_wait(moving, PATIENCE));
}

static void mt_spreads_one_block_over_its_threads(void)
{
    rig both = open_rig("gds_mode=mt gds_threads=4", 8 * FAR_MIB);
    job *moving = start_held(rig_plan(both, FAR_READ, 1, 8 * FAR_MIB));
    check_soon(counts->unfinished == 4);
    faults->hold = false;
    check_ok(job_wait(moving, PATIENCE));
}

/* ---- Faults ---- */

static void each_entrys_status_and_count_are_checked(void)
{
    static const char *const causes[] = {
        [FAULT_ERRNO] = "input/output error", [FAULT_CODE] = "internal error",
        [FAULT_NEGATIVE] = "no space left",   [FAULT_SILENT] = "input/output error",
        [FAULT_EXCESS] = "more bytes",
    };
    for (size_t i = 0; i < FAR_COUNT(modes); i++) {
        rig both = open_rig(modes[i], FAR_MIB);
        for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
            plan *moves = rig_plan(both, operation, 16, BLOCK);
            faults->fault_at = 7 * BLOCK;
            for (standin_fault fault = FAULT_ERRNO; fault <= FAULT_EXCESS; fault++) {
                faults->fault = fault;
                buffer_fill(plan_source(moves));
                check_blocks_fail(moves, 7, 8, FAR_ERR_IO, causes[fault]);
            }
            faults->fault = FAULT_SHORT;
            faults->fault_at = 8 * BLOCK - 1;
            verify_on("gds", moves);
        }
    }
}

static void failing_batch_calls_lose_nothing(void)
{
    rig both = open_rig("gds_batch_pool_size=1 gds_batch_limit=8", FAR_MIB);
    plan *moves = rig_plan(both, FAR_READ, 64, 4096);
    faults->failing_setups = 1000;
    verify_on("gds", moves);
    check(counts->blocking_calls == 64);
    faults->failing_setups = 0;

    for (standin_cancel manner = CANCEL_SWALLOWS; manner <= CANCEL_FAILS; manner++) {
        faults->cancel = manner;
        faults->failing_submits = 1;
        verify_on("gds", moves);
        check(!faults->failing_submits && counts->batches == 1);
    }
    faults->cancel = CANCEL_SWALLOWS;
    faults->failing_polls = 1;
    verify_on("gds", moves);
    check(!faults->failing_polls && counts->batches == 1);
}

enum { HANDLES = 50 };

static void *cancel_transfer(void *transfer)
{
    far_status status = far_transfer_cancel(transfer);
    check(status == FAR_OK || status == FAR_PENDING);
    return NULL;
}

/* Has every handle of the pool hold an entry that cannot start. */
static job *occupy_the_pool(const plan *moves)
{
    job *moving = start_held(moves);
    check_soon(counts->unfinished == HANDLES);
    return moving;
}

static void a_thousand_cancels_leave_the_pool_whole(void)
{
    rig both = open_rig(test_text("gds_batch_pool_size=%d gds_batch_limit=1", HANDLES), FAR_MIB);
    plan *moves = rig_plan(both, FAR_READ, 2 * (size_t)HANDLES, 4096);
    for (unsigned round = 1; counts->cancels < 1000; round++) {
        faults->cancel = round % 3;
        job *moving = occupy_the_pool(moves);
        pthread_t canceller;
        check(pthread_create(&canceller, NULL, cancel_transfer, moving->transfer) == 0);
        check_soon(counts->cancels == round * HANDLES);
        if (faults->cancel == CANCEL_FAILS) {
            check(job_outcome(moving).state == FAR_STATE_DRAINING);
            faults->hold = false;
        }
        check_status(job_wait(moving, PATIENCE), FAR_ERR_CANCELLED);
        check(pthread_join(canceller, NULL) == 0 && counts->unfinished == 0);
        check_soon(counts->setups == (round + 1) * HANDLES && counts->batches == HANDLES);
        plan_check_partial(moves, job_results(moving));
        job_release(moving);
    }
    job *moving = occupy_the_pool(moves);
    faults->hold = false;
    check_ok(job_wait(moving, PATIENCE));
    plan_apply(moves);
    buffer_check(both.memory);
    check(counts->blocking_calls == 0);
}

static void a_batch_that_another_transfer_needs_is_not_cancelled(void)
{
    rig both = open_rig("gds_batch_pool_size=1", FAR_MIB);
    plan *moves[3];
    job *jobs[3];
    for (size_t i = 0; i < 3; i++) {
        moves[i] = plan_create(FAR_READ, both.memory, NULL, both.file, 1);
        plan_add(moves[i], i * BLOCK, i * BLOCK, BLOCK);
        jobs[i] = start_held(moves[i]);
        check_soon(counts->entries == 1);
    }
    /* The other two have waited for the handle, and share it next. */
    check_ok(job_cancel(jobs[0]));
    check_soon(counts->entries == 3);
    check_status(job_cancel(jobs[1]), FAR_PENDING);
    check(counts->cancels == 1);
    faults->hold = false;
    check(job_wait(jobs[1], PATIENCE) != FAR_PENDING);
    check_ok(job_wait(jobs[2], PATIENCE));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(gpu_memory_takes_it_and_host_memory_only_when_asked),
        TEST(dma_is_not_called_compatibility_mode),
        TEST(it_needs_no_copy_kernel),
        TEST(the_reason_says_where_a_file_gets_no_dma),
        TEST(the_cufile_of_cuda_12_0_moves_what_it_can),
        TEST(file_takes_over_where_cufile_is_missing),
        TEST(file_takes_over_where_cufile_does_not_start),
        TEST(cufile_is_not_started_where_it_would_spin),
        TEST(file_takes_over_a_file_that_cufile_refuses),
        TEST(split_requests_pass_the_registered_base),
        TEST(memory_that_cufile_will_not_register_still_moves),
        TEST(regions_may_overlap_a_registered_buffer),
        TEST(a_chain_of_allocations_stays_unregistered_and_gets_whole_pages),
        TEST(files_that_were_parked_get_new_handles),
        TEST(a_transfer_larger_than_the_pool_queues),
        TEST(batches_are_submitted_from_several_threads),
        TEST(mt_spreads_one_block_over_its_threads),
        TEST(each_entrys_status_and_count_are_checked),
        TEST(failing_batch_calls_lose_nothing),
        TEST(a_thousand_cancels_leave_the_pool_whole),
        TEST(a_batch_that_another_transfer_needs_is_not_cancelled),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
