/* Who can read a file that farcopy has written: other users, other hosts, and this host after a
 * crash. The program defines the C library's flushing calls, to see what farcopy flushes. */
#include "file/calls.h"
#include "file/network_fs.h"

#include <errno.h>
#include <fcntl.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static _Atomic ino_t flushed[64];
static _Atomic size_t flush_count;
static _Atomic ino_t failing;
static _Atomic unsigned file_system_flushes;

static int flush(long call, int descriptor)
{
    struct stat facts;
    check(fstat(descriptor, &facts) == 0);
    flushed[flush_count++ % FAR_COUNT(flushed)] = facts.st_ino;
    errno = EIO;
    return facts.st_ino == failing ? -1 : (int)syscall(call, descriptor);
}

/* NOLINTBEGIN(readability-inconsistent-declaration-parameter-name) */
int fsync(int descriptor)
{
    return flush(SYS_fsync, descriptor);
}

int fdatasync(int descriptor)
{
    return flush(SYS_fdatasync, descriptor);
}

int syncfs(int descriptor)
{
    (void)descriptor; /* a real one would wait for every other test's files */
    file_system_flushes++;
    return 0;
}
/* NOLINTEND(readability-inconsistent-declaration-parameter-name) */

static struct stat facts_of(const char *path)
{
    struct stat facts;
    check(stat(path, &facts) == 0);
    return facts;
}

static unsigned flushes_of(const char *path)
{
    unsigned count = 0;
    for (size_t i = 0; i < far_min(flush_count, FAR_COUNT(flushed)); i++)
        count += flushed[i] == facts_of(path).st_ino;
    return count;
}

static rig start(void)
{
    flush_count = 0;
    failing = 0;
    file_system_flushes = 0;
    return plain_rig();
}

static const char *fresh_folder(void)
{
    const char *folder = fresh_path();
    check(mkdir(folder, 0700) == 0);
    return folder;
}

static far_region *create(rig both, const char *path, uint32_t flags)
{
    far_region *region;
    check_ok(
        far_file_open(both.owner->agent, path, OPTIONS(.flags = FAR_FILE_CREATE | flags), &region));
    return region;
}

static far_status write_durably(rig both, const far_region *region)
{
    return move(
        both, FAR_WRITE, buffer_block(both.memory, 0, 100),
        (far_block){0, 100, describe_region(region).file},
        (far_transfer_options){.remote_kind = FAR_KIND_FILE, .flags = FAR_TRANSFER_DURABLE});
}

/* ---- Other users ---- */

static void a_new_file_is_private_unless_a_mode_is_given(void)
{
    rig both = start();
    const char *paths[] = {fresh_path(), fresh_path()};
    far_region *region;
    mode_t mask = umask(022);
    create(both, paths[0], 0);
    far_status status = far_file_open(both.owner->agent, paths[1],
                                      OPTIONS(.flags = FAR_FILE_CREATE, .mode = 0666), &region);
    umask(mask);
    check_ok(status);
    create(both, paths[1], 0);
    check(facts_of(paths[0]).st_mode == (S_IFREG | 0600));
    check(facts_of(paths[1]).st_mode == (S_IFREG | 0644));

    check_error(far_file_open(both.owner->agent, paths[0], OPTIONS(.mode = 0644), &region),
                FAR_ERR_INVALID, "FAR_FILE_CREATE");
    check_error(far_file_open(both.owner->agent, fresh_path(),
                              OPTIONS(.flags = FAR_FILE_CREATE, .mode = 644), &region),
                FAR_ERR_INVALID, "01204");
}

/* ---- A crash ---- */

static void the_first_durable_write_flushes_the_files_folder(void)
{
    rig both = start();
    const char *folder = fresh_folder();
    far_region *region = create(both, test_text("%s/spill", folder), 0);
    check_ok(move_file(both, FAR_WRITE, 0, (far_block){0, 100, describe_region(region).file}));
    check(flush_count == 0);
    for (unsigned round = 1; round <= 2; round++) {
        check_ok(write_durably(both, region));
        check(flushes_of(folder) == 1 && flushes_of(test_text("%s/spill", folder)) == round);
    }
    check(file_system_flushes == 0);
}

static void the_folder_is_the_one_that_holds_the_file_now(void)
{
    rig both = start();
    const char *folders[] = {fresh_folder(), fresh_folder()};
    const char *link = fresh_path();
    check(symlink(test_text("%s/linked", folders[0]), link) == 0);
    check_ok(write_durably(both, create(both, link, 0)));

    const char *path = fresh_path();
    far_region *region;
    check_ok(
        far_file_register(both.owner->agent, open_for_case(path, O_RDWR | O_CREAT), NULL, &region));
    check(rename(path, test_text("%s/moved", folders[1])) == 0);
    check_ok(write_durably(both, region));
    check(flushes_of(folders[0]) == 1 && flushes_of(folders[1]) == 1);
}

static void a_file_whose_folder_is_unknown_has_its_file_system_flushed(void)
{
    rig both = start();
    const char *path = fresh_path();
    far_region *nameless = create(both, path, 0);
    check(unlink(path) == 0);
    check_ok(write_durably(both, nameless));
    check(flush_count == 1 && file_system_flushes == 0);

    far_region *linked = create(both, path, 0);
    check(link(path, fresh_path()) == 0 && unlink(path) == 0);
    check_ok(write_durably(both, linked));
    check(file_system_flushes == 1);
}

static void a_folder_that_cannot_be_flushed_fails_the_write(void)
{
    rig both = start();
    const char *folder = fresh_folder();
    failing = facts_of(folder).st_ino;
    check_error(write_durably(both, create(both, test_text("%s/spill", folder), 0)), FAR_ERR_IO,
                "cannot flush");
}

/* The list has the blocks of four files in turn, and the transfer takes those of the first two. */
static void only_the_files_that_were_written_are_flushed(void)
{
    enum { FILES = 4, BLOCKS = 2000, LENGTH = 8 };
    rig both = start();
    const char *paths[FILES];
    far_region *regions[FILES];
    far_block *blocks = test_memory(BLOCKS, sizeof *blocks);
    uint32_t *picked = test_memory(BLOCKS / 2, sizeof *picked);
    for (size_t i = 0; i < FILES; i++)
        regions[i] = create(both, paths[i] = fresh_path(), 0);
    for (uint32_t i = 0; i < BLOCKS; i++) {
        blocks[i] =
            (far_block){(uint64_t)i * LENGTH, LENGTH, describe_region(regions[i % FILES]).file};
        if (i % FILES < 2)
            picked[i / FILES * 2 + i % FILES] = i;
    }
    far_run memory = {both.memory->place.address, LENGTH, 0, LENGTH, BLOCKS / 2};
    far_list *lists[2];
    check_ok(far_list_create_runs(both.owner->agent, NULL, FAR_KIND_MEMORY, &memory, 1, &lists[0]));
    check_ok(far_list_create(both.owner->agent, NULL, FAR_KIND_FILE, blocks, BLOCKS, &lists[1]));
    failing = facts_of(paths[2]).st_ino;
    check_status(write_durably(both, regions[2]), FAR_ERR_IO);

    far_transfer_options options = {.size = sizeof options, .flags = FAR_TRANSFER_DURABLE};
    far_transfer *transfer;
    check_ok(far_transfer_make(FAR_WRITE, lists[0], NULL, lists[1], picked, BLOCKS / 2, &options,
                               &transfer));
    for (unsigned round = 1; round <= 2; round++) {
        check_ok(far_transfer_post(transfer));
        check_ok(far_transfer_wait(transfer, PATIENCE));
        check(flushes_of(paths[0]) == round && flushes_of(paths[1]) == round);
        check(flushes_of(paths[2]) == 1 && flushes_of(paths[3]) == 0);
        check_ok(far_region_deregister(regions[FILES - round]));
    }
    check_ok(far_transfer_release(transfer));
    check_ok(far_list_release(lists[0]));
    check_ok(far_list_release(lists[1]));
}

/* ---- Other hosts ---- */

static void an_unaligned_direct_write_has_reached_the_server_when_it_is_done(void)
{
    static const char *const engines[] = {"file_engine=auto", "file_engine=threads"};
    static const far_block blocks[] = {{1000, 20000, 0}, {5, 7, 0}, {65536, 4097, 0}};
    for (size_t i = 0; i < FAR_COUNT(engines) * FAR_COUNT(blocks); i++) {
        const char *stored = fresh_path();
        int other_host = open_for_case(stored, O_RDWR | O_CREAT);
        const char *path = network_fs_serve(stored);
        rig both = rig_open(NULL, engines[i % 2], &host_medium, &cached_medium, FAR_MIB);
        far_block block = blocks[i / 2];
        block.file = describe_region(create(both, path, FAR_FILE_DIRECT)).file;
        check_ok(move_file(both, FAR_WRITE, 0, block));

        uint8_t *bytes = test_memory(1, block.length + 1);
        check(pread(other_host, bytes, block.length + 1, (off_t)block.address) ==
              (ssize_t)block.length);
        check(memcmp(bytes, both.memory->model, block.length) == 0);
        test_clean_up();
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_new_file_is_private_unless_a_mode_is_given),
        TEST(the_first_durable_write_flushes_the_files_folder),
        TEST(the_folder_is_the_one_that_holds_the_file_now),
        TEST(a_file_whose_folder_is_unknown_has_its_file_system_flushed),
        TEST(a_folder_that_cannot_be_flushed_fails_the_write),
        TEST(only_the_files_that_were_written_are_flushed),
        TEST(an_unaligned_direct_write_has_reached_the_server_when_it_is_done),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
