/* Registering and querying files, and what is refused before a byte moves. */
#include "file/calls.h"
#include "harness/census.h"

#include <fcntl.h>
#include <linux/loop.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <unistd.h>

/* Writes the start of the memory to a place in the file, and reads it back to its middle. */
static void check_round_trip(rig both, far_block remote)
{
    check_ok(move_file(both, FAR_WRITE, 0, remote));
    check_ok(move_file(both, FAR_READ, FAR_MIB / 2, remote));
    memcpy(both.memory->model + FAR_MIB / 2, both.memory->model, remote.length);
    buffer_check(both.memory);
}

static void a_descriptor_may_be_closed_at_once(void)
{
    rig both = plain_rig();
    int descriptor = open(fresh_path(), O_RDWR | O_CREAT, 0600);
    far_region *region;
    check_ok(far_file_register(both.owner->agent, descriptor, NULL, &region));
    check(close(descriptor) == 0);
    far_region_info info = describe_region(region);
    check(info.kind == FAR_KIND_FILE && info.address == 0);
    check_round_trip(both, (far_block){5 * FAR_GIB + 1, 1000, info.file});
    check_round_trip(both, (far_block){3, 1000, (uint64_t)descriptor});
}

static void regions_of_one_file_share_a_descriptor_until_the_last_is_gone(void)
{
    rig both = plain_rig();
    check_round_trip(both, buffer_block(both.file, 0, 1)); /* starts the engine */
    const char *path = fresh_path();
    unsigned before = census_descriptors(getpid());
    far_region *regions[100];
    for (size_t i = 0; i < FAR_COUNT(regions); i++)
        check_ok(far_file_open(both.owner->agent, path,
                               OPTIONS(.flags = FAR_FILE_CREATE, .offset = i * 100, .length = 100),
                               &regions[i]));
    check(census_descriptors(getpid()) == before + 1 && unlink(path) == 0);
    check(describe_region(regions[0]).file != describe_region(regions[1]).file);
    for (size_t i = 1; i < FAR_COUNT(regions); i++)
        check_ok(far_region_deregister(regions[i]));
    check_round_trip(both, (far_block){0, 100, describe_region(regions[0]).file});
    check_ok(far_region_deregister(regions[0]));
    check(census_descriptors(getpid()) == before);
}

static void the_flags_reach_the_descriptor(void)
{
    static const struct {
        uint32_t ours;
        int theirs;
    } flags[] = {{FAR_FILE_READ_ONLY, O_RDONLY},
                 {FAR_FILE_SYNC, O_RDWR | O_SYNC},
                 {FAR_FILE_NOATIME, O_RDWR | O_NOATIME},
                 {FAR_FILE_DIRECT, O_RDWR | O_DIRECT}};
    rig both = plain_rig();
    for (size_t i = 0; i < FAR_COUNT(flags) - (direct_lacking() != NULL); i++) {
        const char *path = fresh_path();
        far_region *region;
        check_ok(far_file_open(both.owner->agent, path,
                               OPTIONS(.flags = flags[i].ours | FAR_FILE_CREATE), &region));
        struct stat wanted;
        struct stat found = {0};
        int descriptor = 0;
        check(stat(path, &wanted) == 0);
        while (fstat(descriptor, &found) != 0 || found.st_ino != wanted.st_ino)
            check(++descriptor < 1000);
        int kept = O_ACCMODE | O_SYNC | O_NOATIME | O_DIRECT | O_NONBLOCK;
        check((fcntl(descriptor, F_GETFL) & kept) == flags[i].theirs);
        check(fcntl(descriptor, F_GETFD) == FD_CLOEXEC);
        check(describe_region(region).flags == (i == 0 ? FAR_REGION_READ_ONLY : 0));
    }
}

static void a_block_device_is_a_file(void)
{
    rig both = plain_rig();
    int control = open_for_case("/dev/loop-control", O_RDWR);
    const char *path = test_text("/dev/loop%d", ioctl(control, LOOP_CTL_GET_FREE));
    struct loop_config config = {.fd = (uint32_t)both.file->place.handle,
                                 .info.lo_flags = LO_FLAGS_AUTOCLEAR};
    if (ioctl(open_for_case(path, O_RDWR), LOOP_CONFIGURE, &config) != 0)
        skip_because("no loop device can be set up here");

    far_file_info info = FAR_INIT(info);
    check_ok(far_file_query(&path, 1, &info));
    check(S_ISBLK(info.mode) && info.length == FAR_MIB);
    far_region *region;
    check_ok(far_file_open(both.owner->agent, path, OPTIONS(.flags = FAR_FILE_DIRECT), &region));
    uint64_t id = describe_region(region).file;
    check_round_trip(both, (far_block){1001, 200000, id});
    check_error(move_file(both, FAR_READ, 0, (far_block){FAR_MIB - 10, 11, id}), FAR_ERR_IO,
                "past the end");
    check_error(move_file(both, FAR_WRITE, 0, (far_block){FAR_MIB, 4096, id}), FAR_ERR_IO,
                "no space");
    check_ok(far_region_deregister(region));
}

static void a_query_answers_for_each_path(void)
{
    const char *file = fresh_path();
    const char *link = fresh_path();
    const char *circle = fresh_path();
    int descriptor = open_for_case(file, O_RDWR | O_CREAT);
    check(ftruncate(descriptor, 5 * FAR_GIB) == 0 && fchmod(descriptor, 0604) == 0);
    check(futimens(descriptor, (struct timespec[]){{1, 0}, {1700000000, 0}}) == 0);
    check(symlink(file, link) == 0 && symlink(circle, circle) == 0);
    const char *paths[] = {file, link,  test_directory(), fresh_path(), test_text("%s/x", file),
                           "",   circle};
    far_file_info infos[FAR_COUNT(paths)] = {FAR_INIT(infos[0])};
    check_ok(far_file_query(paths, FAR_COUNT(paths), infos));
    for (size_t i = 0; i < 2; i++)
        check(infos[i].status == FAR_OK && infos[i].mode == (S_IFREG | 0604) &&
              infos[i].length == 5 * FAR_GIB && infos[i].modified == 1700000000 * FAR_SECOND);
    check(infos[2].status == FAR_OK && S_ISDIR(infos[2].mode));
    for (size_t i = 3; i < 6; i++)
        check(infos[i].status == FAR_ERR_NOT_FOUND && infos[i].length == 0);
    check(infos[6].status == FAR_ERR_SYSTEM);

    paths[3] = NULL;
    check_error(far_file_query(paths, FAR_COUNT(paths), infos), FAR_ERR_INVALID, "path 3");
    check_status(far_file_query(paths, 1, &(far_file_info){0}), FAR_ERR_INVALID);
    check_ok(far_file_query(NULL, 0, NULL));
}

static void what_is_no_usable_file_is_refused(void)
{
    far_agent *agent = plain_rig().owner->agent;
    const char *path = fresh_path();
    const char *pipe = fresh_path();
    far_region *region = NULL;
    check(mkfifo(pipe, 0600) == 0);
    check_error(far_file_open(agent, path, NULL, &region), FAR_ERR_NOT_FOUND, path);
    check_error(far_file_open(agent, test_directory(), NULL, &region), FAR_ERR_INVALID,
                "directory");
    check_error(far_file_open(agent, pipe, OPTIONS(.flags = FAR_FILE_READ_ONLY), &region),
                FAR_ERR_INVALID, "regular file");
    check_error(far_file_register(agent, -1, NULL, &region), FAR_ERR_INVALID, "not open");
    check_error(
        far_file_register(agent, open_for_case(path, O_RDWR | O_CREAT | O_APPEND), NULL, &region),
        FAR_ERR_INVALID, "O_APPEND");
    check_error(far_file_register(agent, open_for_case(path, O_PATH), NULL, &region),
                FAR_ERR_INVALID, "O_PATH");
    check(!region);
}

static void an_unknown_mode_or_flag_is_named(void)
{
    rig both = plain_rig();
    const char *path = fresh_path();
    far_region *region;
    check_error(
        far_file_open(both.owner->agent, path, OPTIONS(.flags = FAR_FILE_CREATE | 0x100), &region),
        FAR_ERR_INVALID, "unknown flag 0x100");
    check(access(path, F_OK) != 0);
    check_error(far_file_register(both.owner->agent, (int)both.file->place.handle,
                                  OPTIONS(.flags = FAR_FILE_DIRECT), &region),
                FAR_ERR_INVALID, "far_file_open");
    far_agent *agent;
    far_agent_options options = {.size = sizeof options, .file_engine = "aio"};
    check_error(far_agent_create(NULL, &options, &agent), FAR_ERR_INVALID, "'aio' is not auto");
    options = (far_agent_options){.size = sizeof options, .gds_mode = "turbo"};
    check_error(far_agent_create(NULL, &options, &agent), FAR_ERR_INVALID, "'turbo' is not batch");
}

static void bad_blocks_are_named_and_move_nothing(void)
{
    rig both = plain_rig();
    far_agent *agent = both.owner->agent;
    far_block memory = buffer_block(both.memory, 0, 100);
    far_block file = buffer_block(both.file, 0, 101);
    far_transfer_options options = {.remote_kind = FAR_KIND_FILE};
    check_error(move(both, FAR_WRITE, memory, file, options), FAR_ERR_MISMATCH, "block 0");
    check_error(move_file(both, FAR_WRITE, 0, (far_block){UINT64_MAX - 5, 100, file.file}),
                FAR_ERR_RANGE, "block 0");
    check(test_error_says("overflow"));
    check_error(move_file(both, FAR_WRITE, 0, (far_block){FAR_MIB - 5, 100, file.file}),
                FAR_ERR_RANGE, "block 0");
    check(move_file(both, FAR_WRITE, 0, (far_block){0, 100, 987654}) != FAR_OK);
    check(test_error_says("block 0") && test_error_says("987654"));
    far_region *region;
    check_error(far_file_register(agent, (int)both.file->place.handle,
                                  OPTIONS(.offset = INT64_MAX - 5, .length = 100), &region),
                FAR_ERR_RANGE, "overflow");

    far_list *list;
    far_transfer *transfer;
    check_ok(far_list_create(agent, NULL, FAR_KIND_FILE, &file, 1, &list));
    check_error(far_transfer_make(FAR_READ, list, NULL, list, NULL, 1, NULL, &transfer),
                FAR_ERR_MISMATCH, "file");
    check_ok(far_list_release(list));
    static const char *const paths[] = {"file", "gds"};
    for (size_t i = 0; i < FAR_COUNT(paths); i++)
        check_error(move(both, FAR_READ, memory, buffer_block(both.memory, 100, 100),
                         (far_transfer_options){.paths = paths[i]}),
                    FAR_ERR_NO_PATH, "does not join these kinds");
    buffer_check(both.memory);
    buffer_check(both.file);
    check_round_trip(both, file);
}

static void a_descriptor_keeps_its_access_mode(void)
{
    rig both = plain_rig();
    const char *path = fresh_path();
    far_region *region;
    check_ok(far_file_register(both.owner->agent, open_for_case(path, O_WRONLY | O_CREAT),
                               OPTIONS(.flags = FAR_FILE_USE_ID), &region));
    check_ok(far_file_register(both.owner->agent, open_for_case(path, O_RDONLY), OPTIONS(.id = 1),
                               &region));
    check_ok(move_file(both, FAR_WRITE, 0, (far_block){0, 100, 0}));
    check_error(move_file(both, FAR_READ, 0, (far_block){0, 100, 0}), FAR_ERR_PERMISSION,
                "not open for reading");
    check_error(move_file(both, FAR_WRITE, 0, (far_block){0, 100, 1}), FAR_ERR_PERMISSION,
                "read-only");
    check_ok(move_file(both, FAR_READ, 0, (far_block){0, 100, 1}));
    buffer_check(both.memory);
}

static void files_stay_out_of_metadata(void)
{
    rig both = plain_rig();
    far_peer_info info = FAR_INIT(info);
    check_ok(far_peer_describe(node_meet(node_start(NULL, "other", NULL), both.owner), &info));
    check(info.regions == 1);
}

static void a_forked_child_cannot_use_the_parents_agent(void)
{
    rig both = plain_rig();
    const char *path = fresh_path();
    pid_t child = test_fork();
    if (child == 0) {
        far_region *region;
        check_status(
            far_file_open(both.owner->agent, path, OPTIONS(.flags = FAR_FILE_CREATE), &region),
            FAR_ERR_FORKED);
        check_status(
            far_file_register(both.owner->agent, (int)both.file->place.handle, NULL, &region),
            FAR_ERR_FORKED);
        _exit(0);
    }
    test_join(child);
    check(access(path, F_OK) != 0);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_descriptor_may_be_closed_at_once),
        TEST(regions_of_one_file_share_a_descriptor_until_the_last_is_gone),
        TEST(the_flags_reach_the_descriptor),
        TEST(a_block_device_is_a_file),
        TEST(a_query_answers_for_each_path),
        TEST(what_is_no_usable_file_is_refused),
        TEST(an_unknown_mode_or_flag_is_named),
        TEST(bad_blocks_are_named_and_move_nothing),
        TEST(a_descriptor_keeps_its_access_mode),
        TEST(files_stay_out_of_metadata),
        TEST(a_forked_child_cannot_use_the_parents_agent),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
