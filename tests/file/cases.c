#include "file/cases.h"

#include "harness/census.h"

#include <errno.h>
#include <fcntl.h>
#include <fnmatch.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define BLOCK (64 * FAR_KIB)

struct instance {
    const setup *setup;
    const test_case *test;
    char name[128];
};

rig rig_open(process *home, const char *options, const medium *memory, const medium *file,
             uint64_t bytes)
{
    rig both = {.owner = node_start(home, "storage", options)};
    both.memory = buffer_create(both.owner, memory, bytes);
    both.file = buffer_create(both.owner, file, bytes);
    buffer_open(both.memory, 0);
    buffer_open(both.file, 0);
    return both;
}

plan *rig_plan(rig both, far_operation operation, size_t count, uint64_t length)
{
    plan *moves = plan_create(operation, both.memory, NULL, both.file, count);
    for (size_t i = 0; i < count; i++)
        plan_add(moves, (count - 1 - i) * length, i * length, length);
    return moves;
}

static void check_block_landed(const plan *moves, size_t block)
{
    uint64_t length = moves->local_blocks[block].length;
    uint8_t *bytes = test_memory(2, length);
    buffer_read(moves->local, moves->local_blocks[block].address - moves->local->place.address,
                bytes, length);
    buffer_read(moves->remote, moves->remote_blocks[block].address - moves->remote->place.address,
                bytes + length, length);
    check_that(bytes_differ_at(bytes, bytes + length, length) == length, "block %zu differs",
               block);
}

void check_blocks_fail(const plan *moves, size_t first, size_t end, far_status status,
                       const char *words)
{
    job *moving = job_start(moves, NULL);
    check_error(job_wait(moving, PATIENCE), status, words);
    for (int again = 0; again < 3; again++)
        check_error(job_wait(moving, 0), status, test_text("block %zu: ", first));
    const far_status *results = job_results(moving);
    for (size_t i = 0; i < moves->count; i++) {
        far_status expected = i >= first && i < end ? status : FAR_OK;
        check_that(results[i] == expected, "block %zu gave '%s'", i, far_status_name(results[i]));
        if (expected == FAR_OK)
            check_block_landed(moves, i);
    }
    job_release(moving);
}

static const setup *this_setup(void)
{
    return ((const struct instance *)test_data())->setup;
}

/* A null `file` stands for the setup's own. */
static rig open_rig(process *home, const medium *file, uint64_t bytes)
{
    const setup *chosen = this_setup();
    return rig_open(home, chosen->options, chosen->local, file ? file : chosen->remote, bytes);
}

static void skip_if_refused(rig both)
{
    outcome ended = plan_run(rig_plan(both, FAR_READ, 1, BLOCK), NULL);
    if (ended.status == FAR_ERR_NO_PATH && strstr(ended.message, "refuses the file"))
        skip_because("%s", ended.message);
}

static void check_next_transfers_work(rig both)
{
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        plan *moves = rig_plan(both, operation, 2, BLOCK);
        buffer_fill(both.memory);
        check_ok(plan_run(moves, NULL).status);
        check_block_landed(moves, 0);
        check_block_landed(moves, 1);
    }
}

static uint64_t size_of(const buffer *file)
{
    struct stat facts;
    check(fstat((int)file->place.handle, &facts) == 0);
    return (uint64_t)facts.st_size;
}

static void resize(const buffer *file, uint64_t size)
{
    check(ftruncate((int)file->place.handle, (off_t)size) == 0);
}

/* ---- Alignment ---- */

/* Either side of each boundary at which a request changes its form. */
static uint64_t near_boundary(uint64_t most)
{
    static const uint64_t units[] = {1, 512, 4096, BLOCK};
    uint64_t unit = units[test_between(0, FAR_COUNT(units) - 1)];
    uint64_t value = test_magnitude(1, most) / unit * unit;
    return value && test_between(0, 2) == 0 ? value + test_between(0, 2) - 1 : value;
}

static void any_address_offset_and_length_moves(void)
{
    rig both = open_rig(NULL, NULL, 3 * FAR_MIB);
    for (unsigned round = test_rounds(60); round > 0; round--) {
        plan *moves =
            plan_create(round % 2 ? FAR_READ : FAR_WRITE, both.memory, NULL, both.file, 3);
        uint64_t offset = near_boundary(BLOCK);
        for (uint64_t i = 0; i < 3; i++) {
            uint64_t length = near_boundary(900 * FAR_KIB);
            plan_add(moves, i * FAR_MIB + near_boundary(BLOCK), offset, length);
            offset += length;
        }
        if (moves->operation == FAR_WRITE)
            buffer_fill(both.memory);
        plan_verify(moves, NULL);
    }
}

static void a_write_gives_the_file_its_exact_size(void)
{
    rig both = open_rig(NULL, NULL, 4 * BLOCK);
    for (unsigned round = test_rounds(40); round > 0; round--) {
        uint64_t before = near_boundary(BLOCK);
        uint64_t offset = near_boundary(BLOCK);
        uint64_t length = far_max(near_boundary(2 * BLOCK), 1);
        buffer_fill(both.file);
        resize(both.file, before);
        memset(both.file->model + before, 0, 4 * BLOCK - before);

        plan *moves = plan_create(FAR_WRITE, both.memory, NULL, both.file, 1);
        plan_add(moves, near_boundary(BLOCK), offset, length);
        check_ok(plan_run(moves, NULL).status);
        check(size_of(both.file) == far_max(before, offset + length));
        plan_apply(moves);
        resize(both.file, 4 * BLOCK);
        buffer_check(both.file);
    }
}

/* Two agents, so that no lock of one engine can be what keeps them apart. */
static void writes_that_share_a_sector_all_land(void)
{
    enum { PIECES = 200, LONGEST = 9000 };
    rig both = open_rig(NULL, NULL, (uint64_t)PIECES * LONGEST);
    buffer *twins = test_memory(2, sizeof *twins); /* the jobs' clean-up reads them */
    twins[0] = *both.memory;
    twins[1] = *both.file;
    twins[0].owner = twins[1].owner = node_start(NULL, "second", this_setup()->options);
    buffer_open(&twins[0], 0);
    buffer_open(&twins[1], 0);
    for (unsigned round = test_rounds(6); round > 0; round--) {
        buffer_fill(both.memory);
        plan *halves[] = {plan_create(FAR_WRITE, both.memory, NULL, both.file, PIECES),
                          plan_create(FAR_WRITE, &twins[0], NULL, &twins[1], PIECES)};
        uint64_t size = 0;
        for (size_t i = 0; i < PIECES; i++) {
            uint64_t length = test_magnitude(1, LONGEST);
            plan_add(halves[i % 2], i * LONGEST, size, length);
            size += length;
        }
        if (round % 2)
            resize(both.file, 0);
        job *jobs[] = {job_start(halves[0], NULL), job_start(halves[1], NULL)};
        for (size_t i = 0; i < 2; i++) {
            check_ok(job_wait(jobs[i], PATIENCE));
            job_release(jobs[i]);
            plan_apply(halves[i]);
        }
        if (round % 2) {
            check(size_of(both.file) == size);
            buffer_write(both.file, size, both.file->place.length - size);
        }
        buffer_check(both.file);
    }
    node_destroy(twins[0].owner);
}

/* ---- Failures ---- */

static void a_read_past_the_end_names_its_block(void)
{
    rig both = open_rig(NULL, NULL, 8 * BLOCK);
    static const uint64_t sizes[] = {6 * BLOCK - 1, 5 * BLOCK + 4096, 5 * BLOCK + 1, 5 * BLOCK};
    for (size_t i = 0; i < FAR_COUNT(sizes); i++) {
        resize(both.file, sizes[i]);
        buffer_fill(both.memory);
        check_blocks_fail(rig_plan(both, FAR_READ, 8, BLOCK), 5, 8, FAR_ERR_IO,
                          test_text("at offset %" PRIu64 ": that is past the end", sizes[i]));
    }
    check_next_transfers_work(both);
}

static void a_read_may_end_with_the_file(void)
{
    rig both = open_rig(NULL, NULL, 2 * BLOCK + 77);
    for (uint64_t offset = 0; offset < 2 * BLOCK; offset += BLOCK / 2 - 3) {
        plan *moves = plan_create(FAR_READ, both.memory, NULL, both.file, 1);
        plan_add(moves, 0, offset, both.file->place.length - offset);
        plan_verify(moves, NULL);
    }
}

/* Gives the space of blocks 3 and 4 to the file's end, until the disk has no more. */
static far_status fill_disk(void *handle)
{
    int descriptor = *(int *)handle;
    check(fallocate(descriptor, FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE, 3 * BLOCK, 2 * BLOCK) ==
          0);
    static const char page[4096];
    for (off_t at = 8 * BLOCK; pwrite(descriptor, page, sizeof page, at) > 0;)
        at += (off_t)sizeof page;
    check(errno == ENOSPC);
    return FAR_OK;
}

static void a_full_disk_names_its_block(void)
{
    if (!process_can_launch(own_mounts))
        skip_because("a small file system needs a mount namespace");
    rig both = open_rig(process_start(own_mounts), &small_disk_medium, 8 * BLOCK);
    skip_if_refused(both);
    check_ok(process_call(both.owner->home, fill_disk, &(int){(int)both.file->place.handle},
                          sizeof(int)));
    /* One block a request, since a request that fails takes its later blocks with it. */
    plan *moves = plan_create(FAR_WRITE, both.memory, NULL, both.file, 8);
    for (uint64_t i = 0; i < 8; i++)
        plan_add(moves, i * BLOCK, (7 - i) * BLOCK, BLOCK);
    check_blocks_fail(moves, 3, 5, FAR_ERR_IO, "no space left on device");
    check_next_transfers_work(both);
}

static void an_io_error_names_its_block(void)
{
    rig both = open_rig(NULL, &failing_medium, 8 * BLOCK);
    skip_if_refused(both);
    resize(both.file, 6 * BLOCK + BLOCK / 2);
    check_blocks_fail(rig_plan(both, FAR_READ, 8, BLOCK), 6, 8, FAR_ERR_IO, "input/output error");
    check_next_transfers_work(both);
}

static void a_read_only_file_names_its_block(void)
{
    rig both = open_rig(NULL, NULL, 8 * BLOCK);
    far_region *guard = buffer_register(both.file, 4 * BLOCK, BLOCK, FAR_REGION_READ_ONLY);
    outcome ended = plan_run(rig_plan(both, FAR_WRITE, 8, BLOCK), NULL);
    check_error(ended.status, FAR_ERR_PERMISSION, "block 4");
    check(test_error_says("read-only"));
    buffer_check(both.file);
    plan_verify(rig_plan(both, FAR_READ, 8, BLOCK), NULL);
    check_ok(node_deregister(both.owner, guard));
    check_next_transfers_work(both);
}

static void a_durable_write_is_done_only_once_it_is_flushed(void)
{
    rig both = open_rig(process_start(NULL), NULL, 8 * BLOCK);
    far_transfer_options durable = {.flags = FAR_TRANSFER_DURABLE};
    plan *moves = rig_plan(both, FAR_WRITE, 8, BLOCK - 1);
    plan_verify(moves, &durable);

    process_deny(both.owner->home, SYS_fdatasync, EIO);
    job *moving = job_start(moves, &durable);
    check_error(job_wait(moving, PATIENCE), FAR_ERR_IO, "cannot flush");
    const far_status *results = job_results(moving);
    for (size_t i = 0; i < moves->count; i++)
        check(results[i] == FAR_ERR_IO);
    check_next_transfers_work(both);
}

/* ---- Scale ---- */

/* The first transfer is of a tenth of the blocks, and makes whatever is made on demand. */
static void a_hundred_thousand_blocks_need_no_more_memory(void)
{
    enum { BLOCKS = 100000, LENGTH = 64 };
    if (TEST_ASAN || TEST_TSAN)
        skip_because("the sanitizers replace the heap that this measures");
    rig both = open_rig(NULL, &cached_medium, (uint64_t)BLOCKS * LENGTH);
    plan_verify(rig_plan(both, FAR_READ, BLOCKS / 10, LENGTH), NULL);
    plan *moves = plan_create(FAR_READ, both.memory, NULL, both.file, BLOCKS);
    const uint32_t *order = test_permutation(BLOCKS);
    for (uint64_t i = 0; i < BLOCKS; i++)
        plan_add(moves, i * LENGTH, (uint64_t)order[i] * LENGTH, LENGTH);
    job *moving = job_create(moves, NULL);

    size_t before = census_heap();
    size_t most = before;
    check_ok(job_post(moving));
    while (job_wait(moving, 200 * FAR_MICROSECOND) == FAR_PENDING)
        most = far_max(most, census_heap());
    check_ok(job_wait(moving, 0));
    check_that(most - before < 2 * FAR_MIB, "the heap grew by %zu bytes", most - before);
    plan_apply(moves);
    buffer_check(both.memory);
}

static void one_transfer_spans_many_files(void)
{
    enum { FILES = 20, BLOCKS = 3 * FILES };
    rig both = open_rig(NULL, NULL, BLOCKS * BLOCK);
    buffer *files[FILES];
    far_block local[BLOCKS];
    far_block remote[BLOCKS];
    for (size_t i = 0; i < BLOCKS; i++) {
        if (i < FILES) {
            files[i] = buffer_create(both.owner, this_setup()->remote, BLOCKS * BLOCK / 16);
            buffer_open(files[i], 0);
        }
        /* Each block ends where the next begins, in another file. */
        local[i] = buffer_block(both.memory, i * 4096, 4096);
        remote[i] = buffer_block(files[i % FILES], i * 4096, 4096);
        memcpy(files[i % FILES]->model + i * 4096, both.memory->model + i * 4096, 4096);
    }
    far_transfer_options options = FAR_INIT(options);
    options.remote_kind = FAR_KIND_FILE;
    options.flags = FAR_TRANSFER_DURABLE;
    far_transfer *transfer;
    check_ok(far_transfer_create(both.owner->agent, FAR_WRITE, local, NULL, remote, BLOCKS,
                                 &options, &transfer));
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
    check_ok(far_transfer_release(transfer));
    for (size_t i = 0; i < FILES; i++)
        buffer_check(files[i]);
}

/* ---- The list of cases ---- */

static void run_instance(void)
{
    const struct instance *instance = test_data();
    const setup *chosen = instance->setup;
    const char *reason = chosen->unavailable ? chosen->unavailable() : NULL;
    for (const exemption *exempt = chosen->exemptions; !reason && exempt && exempt->cases; exempt++)
        if (fnmatch(exempt->cases, instance->test->name, 0) == 0)
            reason = exempt->reason;
    if (reason)
        skip_because("%s", reason);
    instance->test->run();
}

int storage_main(int argc, char **argv, const setup *setups, size_t count, const test_case *others,
                 size_t other_count)
{
    static const test_case tests[] = {
        TEST(any_address_offset_and_length_moves),
        TEST(a_write_gives_the_file_its_exact_size),
        TEST(writes_that_share_a_sector_all_land),
        TEST(a_read_past_the_end_names_its_block),
        TEST(a_read_may_end_with_the_file),
        TEST(a_full_disk_names_its_block),
        TEST(an_io_error_names_its_block),
        TEST(a_read_only_file_names_its_block),
        TEST(a_durable_write_is_done_only_once_it_is_flushed),
        TEST(a_hundred_thousand_blocks_need_no_more_memory),
        TEST(one_transfer_spans_many_files),
    };
    size_t total = count * FAR_COUNT(tests);
    struct instance *instances = calloc(total, sizeof *instances);
    test_case *cases = calloc(total + other_count, sizeof *cases);
    check(instances && cases);
    for (size_t i = 0; i < total; i++) {
        struct instance *instance = &instances[i];
        instance->setup = &setups[i / FAR_COUNT(tests)];
        instance->test = &tests[i % FAR_COUNT(tests)];
        snprintf(instance->name, sizeof instance->name, "%s/%s", instance->setup->name,
                 instance->test->name);
        cases[i] = (test_case){instance->name, run_instance, instance};
    }
    for (size_t i = 0; i < other_count; i++)
        cases[total + i] = others[i];
    int status = test_main(argc, argv, cases, total + other_count);
    free(cases);
    free(instances);
    return status;
}
