/* Which file a block means, and what farcopy's own descriptors do to the program. */
#include "file/calls.h"
#include "harness/census.h"

#include <errno.h>
#include <fcntl.h>
#include <string.h>
#include <unistd.h>

enum { LIMIT = 1024, POOL = 900, BYTES = 700 };

static far_region *register_descriptor(rig both, int descriptor)
{
    far_region *region;
    check_ok(far_file_register(both.owner->agent, descriptor, NULL, &region));
    return region;
}

static uint64_t id_of(const far_region *region)
{
    return describe_region(region).file;
}

/* Opens a file that holds the one byte `mark`. */
static int open_marked(const char *path, uint8_t mark)
{
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    check(descriptor >= 0 && pwrite(descriptor, &mark, 1, 0) == 1);
    return descriptor;
}

static uint8_t read_mark(rig both, uint64_t file)
{
    uint8_t mark;
    check_ok(move_file(both, FAR_READ, 0, (far_block){0, 1, file}));
    buffer_read(both.memory, 0, &mark, 1);
    return mark;
}

/* ---- Ids ---- */

static void files_registered_through_one_number_stay_apart(void)
{
    rig both = plain_rig();
    far_region *regions[5];
    const char *paths[FAR_COUNT(regions)];
    for (size_t i = 0; i < FAR_COUNT(regions); i++) {
        int descriptor = open_marked(paths[i] = fresh_path(), (uint8_t)i);
        regions[i] = register_descriptor(both, descriptor);
        check(close(descriptor) == 0);
    }
    for (size_t i = 0; i < FAR_COUNT(regions); i++) {
        check(read_mark(both, id_of(regions[i])) == i);
        check_ok(move_file(both, FAR_WRITE, 0, (far_block){1, 1, id_of(regions[i])}));
        uint8_t bytes[3];
        check(read(open_for_case(paths[i], O_RDONLY), bytes, 3) == 2 && bytes[1] == i);
    }
}

static void the_id_of_a_deregistered_file_names_no_other(void)
{
    rig both = plain_rig();
    int number = open_marked(fresh_path(), 1);
    far_region *first = register_descriptor(both, number);
    uint64_t old = id_of(first);
    check_ok(far_region_deregister(first));
    check(close(number) == 0 && open_marked(fresh_path(), 2) == number);
    register_descriptor(both, number);
    check_error(move_file(both, FAR_WRITE, 0, (far_block){0, 1, old}), FAR_ERR_RANGE, "block 0");
    check(read_mark(both, (uint64_t)number) == 2 && close(number) == 0);
}

static void a_number_names_a_file_only_while_it_can_mean_no_other(void)
{
    rig both = plain_rig();
    const char *path = fresh_path();
    int number = open_marked(path, 1);
    far_region *writing = register_descriptor(both, number);
    far_region *again = register_descriptor(both, number);
    check(id_of(writing) == id_of(again));
    check(close(number) == 0 && open(path, O_RDONLY) == number);
    far_region *reading = register_descriptor(both, number);
    check(read_mark(both, (uint64_t)number) == 1);
    check_ok(move_file(both, FAR_WRITE, 0, (far_block){0, 1, id_of(writing)}));

    check(close(number) == 0 && open_marked(fresh_path(), 2) == number);
    register_descriptor(both, number);
    check_error(move_file(both, FAR_WRITE, 0, (far_block){0, 1, (uint64_t)number}), FAR_ERR_INVALID,
                "several files");
    check_ok(far_region_deregister(writing));
    check_ok(far_region_deregister(reading));
    check_error(move_file(both, FAR_WRITE, 0, (far_block){0, 1, (uint64_t)number}), FAR_ERR_INVALID,
                "block 0");
    check_ok(far_region_deregister(again));
    check(read_mark(both, (uint64_t)number) == 2 && close(number) == 0);
}

static void a_chosen_id_outranks_a_descriptor_of_that_number(void)
{
    rig both = plain_rig();
    int chosen = open_marked(fresh_path(), 1);
    int number = open_marked(fresh_path(), 2);
    far_region *region;
    check_ok(far_file_register(both.owner->agent, chosen,
                               OPTIONS(.id = (uint64_t)number, .length = 1), &region));
    far_region *other = register_descriptor(both, number);
    check(read_mark(both, id_of(region)) == 1 && read_mark(both, id_of(other)) == 2);
    check_status(move_file(both, FAR_WRITE, 0, (far_block){0, 2, id_of(region)}), FAR_ERR_RANGE);
    check(close(chosen) == 0 && close(number) == 0);
}

/* ---- The limit on descriptors ---- */

typedef struct pool {
    rig both;
    int descriptors[POOL];
    far_region *regions[POOL];
    far_block memory[POOL];
    far_block files[POOL];
} pool;

static void close_pool(void *opened)
{
    pool *self = opened;
    for (size_t i = 0; i < POOL; i++)
        check(self->descriptors[i] <= 0 || close(self->descriptors[i]) == 0);
    memset(self->descriptors, 0, sizeof self->descriptors);
}

/* The files have no names, so that only a descriptor leads to them. */
static pool *open_pool(const char *options, int flags)
{
    limit_descriptors(LIMIT);
    pool *self = test_memory(1, sizeof *self);
    self->both = rig_open(NULL, options, &host_medium, &cached_medium, FAR_MIB);
    test_defer(close_pool, self);
    for (size_t i = 0; i < POOL; i++) {
        const char *path = fresh_path();
        self->descriptors[i] = open(path, O_RDWR | O_CREAT | O_CLOEXEC | flags, 0600);
        check_that(self->descriptors[i] >= 0, "file %zu: errno %d", i, errno);
        check(unlink(path) == 0);
        self->regions[i] = register_descriptor(self->both, self->descriptors[i]);
        self->memory[i] = buffer_block(self->both.memory, i * BYTES, BYTES);
        self->files[i] = (far_block){0, BYTES, id_of(self->regions[i])};
    }
    return self;
}

static void move_pool(const pool *self, far_operation operation, size_t first, size_t count)
{
    far_transfer_options options = {.size = sizeof options, .remote_kind = FAR_KIND_FILE};
    far_transfer *transfer;
    check_ok(far_transfer_create(self->both.owner->agent, operation, self->memory + first, NULL,
                                 self->files + first, count, &options, &transfer));
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
    check_ok(far_transfer_release(transfer));
}

static void check_pool_reads_back(const pool *self)
{
    buffer_scribble(self->both.memory);
    buffer_write(self->both.memory, (uint64_t)POOL * BYTES, FAR_MIB - (uint64_t)POOL * BYTES);
    move_pool(self, FAR_READ, 0, POOL);
    buffer_check(self->both.memory);
}

static void open_files_nearly_to_the_limit_can_be_registered_and_used(void)
{
    static const char *const engines[] = {"file_engine=auto", "file_engine=threads"};
    for (size_t i = 0; i < FAR_COUNT(engines); i++) {
        pool *self = open_pool(engines[i], i || direct_lacking() ? 0 : O_DIRECT);
        move_pool(self, FAR_WRITE, 0, POOL);
        for (size_t file = 0; file < POOL; file++) {
            uint8_t bytes[BYTES + 1];
            check(fcntl(self->descriptors[file], F_SETFL, 0) == 0);
            check(pread(self->descriptors[file], bytes, sizeof bytes, 0) == BYTES);
            check(memcmp(bytes, self->both.memory->model + file * BYTES, BYTES) == 0);
        }
        check(open_for_case("/dev/null", O_RDONLY) >= 0);
        test_clean_up();
    }
}

static void a_pool_stays_itself_when_its_numbers_go_to_other_files(void)
{
    pool *self = open_pool(NULL, 0);
    move_pool(self, FAR_WRITE, 0, POOL / 2);
    int decoy = open_for_case(fresh_path(), O_RDWR | O_CREAT);
    for (size_t i = 0; i < POOL; i++)
        check(dup2(decoy, self->descriptors[i]) >= 0);
    move_pool(self, FAR_WRITE, POOL / 2, POOL / 2);
    check_pool_reads_back(self);
    check(lseek(decoy, 0, SEEK_END) == 0);
}

static void use_a_quarter(unsigned number, void *opened)
{
    for (unsigned round = test_rounds(300); round > 0; round--)
        move_pool(opened, FAR_WRITE, number * (POOL / 4) + test_between(0, POOL / 4 - 8), 8);
}

static void threads_share_a_pool_and_leave_nothing_behind(void)
{
    pool *self = open_pool(NULL, 0);
    move_pool(self, FAR_WRITE, 0, POOL);
    test_threads(4, use_a_quarter, self);
    check_pool_reads_back(self);
    close_pool(self);
    for (size_t i = 0; i < POOL; i++)
        check_ok(far_region_deregister(self->regions[i]));
    test_clean_up();

    unsigned descriptors = census_descriptors(getpid());
    unsigned threads = census_threads(getpid());
    open_pool(NULL, 0);
    test_clean_up();
    check(census_descriptors(getpid()) == descriptors);
    check_soon(census_threads(getpid()) <= threads);
}

static void more_files_than_the_limit_can_be_opened_by_path(void)
{
    enum { FEW = 128, FILES = 3 * FEW };
    rig both = plain_rig();
    limit_descriptors(FEW);
    far_region *regions[FILES];
    for (size_t i = 0; i < FILES; i++) {
        const char *path = fresh_path();
        check(close(open_marked(path, (uint8_t)i)) == 0);
        check_ok(far_file_open(both.owner->agent, path, NULL, &regions[i]));
        check(unlink(path) == 0);
    }
    for (size_t i = 0; i < FILES; i++)
        check(read_mark(both, id_of(regions[i])) == (uint8_t)i);
}

static void a_forked_child_registers_a_pool_of_its_own(void)
{
    if (TEST_SANITIZED)
        skip_because("the sanitizers do not survive a fork that starts threads");
    pool *self = open_pool(NULL, 0);
    move_pool(self, FAR_WRITE, 0, POOL);
    pid_t child = test_fork();
    if (child == 0) {
        far_agent *agent;
        far_region *region;
        check_ok(far_agent_create(NULL, NULL, &agent));
        for (size_t i = 0; i < POOL; i++)
            check_ok(far_file_register(agent, self->descriptors[i], NULL, &region));
        check_ok(far_agent_destroy(agent));
        _exit(0);
    }
    test_join(child);
    check_pool_reads_back(self);
}

/* ---- Record locks ---- */

static void set_lock(int descriptor, int command, short type)
{
    check(fcntl(descriptor, command, &(struct flock){.l_type = type}) == 0);
}

/* A lock of the process stands in the way of its own open file descriptions too. */
static bool is_locked(int descriptor)
{
    struct flock found = {.l_type = F_WRLCK};
    check(fcntl(descriptor, F_OFD_GETLK, &found) == 0);
    return found.l_type != F_UNLCK;
}

static void the_programs_lock_outlasts_its_regions(void)
{
    rig both = plain_rig();
    const char *path = fresh_path();
    int descriptor = open_for_case(path, O_RDWR | O_CREAT);
    unsigned before = census_descriptors(getpid());
    set_lock(descriptor, F_SETLK, F_WRLCK);
    for (int round = 0; round < 50; round++) {
        far_region *region;
        check_ok(far_region_deregister(register_descriptor(both, descriptor)));
        check_ok(far_file_open(both.owner->agent, path,
                               OPTIONS(.flags = round % 2 ? FAR_FILE_READ_ONLY : 0), &region));
        check_ok(far_region_deregister(region));
        check(is_locked(descriptor) && census_descriptors(getpid()) <= before + 2);
    }
    set_lock(descriptor, F_SETLK, F_UNLCK);
    check_soon(census_descriptors(getpid()) == before);
}

static void a_shared_lock_is_kept_behind_another_holders(void)
{
    rig both = plain_rig();
    const char *path = fresh_path();
    int theirs = open_for_case(path, O_RDWR | O_CREAT);
    int ours = open_for_case(path, O_RDWR);
    unsigned before = census_descriptors(getpid());
    set_lock(theirs, F_OFD_SETLK, F_RDLCK);
    check_ok(far_region_deregister(register_descriptor(both, ours)));
    check(census_descriptors(getpid()) == before);

    set_lock(ours, F_SETLK, F_RDLCK);
    check_ok(far_region_deregister(register_descriptor(both, ours)));
    set_lock(theirs, F_OFD_SETLK, F_UNLCK);
    check(is_locked(theirs));
    set_lock(ours, F_SETLK, F_UNLCK);
    check_soon(census_descriptors(getpid()) == before);
}

static void locks_outlast_a_shortage_of_descriptors(void)
{
    pool *self = open_pool(NULL, 0);
    for (size_t i = 0; i < POOL; i += 100)
        set_lock(self->descriptors[i], F_SETLK, F_WRLCK);
    move_pool(self, FAR_WRITE, 0, POOL);
    check_pool_reads_back(self);
    for (size_t i = 0; i < POOL; i += 100)
        check(is_locked(self->descriptors[i]));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(files_registered_through_one_number_stay_apart),
        TEST(the_id_of_a_deregistered_file_names_no_other),
        TEST(a_number_names_a_file_only_while_it_can_mean_no_other),
        TEST(a_chosen_id_outranks_a_descriptor_of_that_number),
        TEST(open_files_nearly_to_the_limit_can_be_registered_and_used),
        TEST(a_pool_stays_itself_when_its_numbers_go_to_other_files),
        TEST(threads_share_a_pool_and_leave_nothing_behind),
        TEST(more_files_than_the_limit_can_be_opened_by_path),
        TEST(a_forked_child_registers_a_pool_of_its_own),
        TEST(the_programs_lock_outlasts_its_regions),
        TEST(a_shared_lock_is_kept_behind_another_holders),
        TEST(locks_outlast_a_shortage_of_descriptors),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
