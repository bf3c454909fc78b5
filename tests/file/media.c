#include "file/media.h"

#include <fcntl.h>
#include <limits.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

const char *const own_mounts[] = {"unshare", "--map-root-user", "--mount", NULL};

static void create_in(const char *folder, store *place)
{
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s/file-XXXXXX", folder);
    place->handle = mkostemp(path, O_CLOEXEC);
    check(place->handle >= 0);
}

static void allocate(store *place)
{
    create_in(test_directory(), place);
}

static void allocate_on_small_disk(store *place)
{
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s/disk-XXXXXX", test_directory());
    check(mkdtemp(folder) && mount("small", folder, "tmpfs", 0, "size=4m,huge=never") == 0);
    create_in(folder, place);
}

static void path_of(const store *place, char *path)
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", (int)place->handle);
    check(realpath(link, path));
}

static void release(store *place)
{
    char path[PATH_MAX];
    path_of(place, path);
    check(unlink(path) == 0 && close((int)place->handle) == 0);
}

static void write_file(const store *place, uint64_t offset, const void *bytes, size_t length)
{
    check(pwrite((int)place->handle, bytes, length, (off_t)offset) == (ssize_t)length);
}

static void read_file(const store *place, uint64_t offset, void *bytes, size_t length)
{
    check(pread((int)place->handle, bytes, length, (off_t)offset) == (ssize_t)length);
}

static far_file_options options_of(const store *place, uint64_t offset, uint64_t length,
                                   uint32_t flags)
{
    return (far_file_options){.size = sizeof(far_file_options),
                              .flags = flags & FAR_REGION_READ_ONLY ? FAR_FILE_READ_ONLY : 0,
                              .offset = place->address + offset,
                              .length = length,
                              .id = (uint64_t)place->handle};
}

static far_status enroll_cached(far_agent *agent, const store *place, uint64_t offset,
                                uint64_t length, uint32_t flags, far_region **region)
{
    far_file_options options = options_of(place, offset, length, flags);
    return far_file_register(agent, (int)place->handle, &options, region);
}

static far_status enroll_direct(far_agent *agent, const store *place, uint64_t offset,
                                uint64_t length, uint32_t flags, far_region **region)
{
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", (int)place->handle);
    far_file_options options = options_of(place, offset, length, flags);
    options.flags |= FAR_FILE_DIRECT;
    return far_file_open(agent, link, &options, region);
}

static void allocate_failing(store *place)
{
    place->handle = memfd_create("failing", MFD_CLOEXEC);
    check(place->handle >= 0 && ftruncate((int)place->handle, (off_t)place->length) == 0);
    void *mapping =
        mmap(NULL, place->length, PROT_READ | PROT_WRITE, MAP_SHARED, (int)place->handle, 0);
    check(mapping != MAP_FAILED);
    place->address = (uintptr_t)mapping;
}

static void release_failing(store *place)
{
    check(munmap(far_pointer(place->address), place->length) == 0);
    check(close((int)place->handle) == 0);
}

static far_status enroll_failing(far_agent *agent, const store *place, uint64_t offset,
                                 uint64_t length, uint32_t flags, far_region **region)
{
    far_file_options options = options_of(place, offset, length, flags);
    return far_file_open(agent, "/proc/self/mem", &options, region);
}

#define MEDIUM(allocate, release, enroll)                                                          \
    {                                                                                              \
        FAR_KIND_FILE, allocate, release, write_file, read_file, enroll                            \
    }

const medium cached_medium = MEDIUM(allocate, release, enroll_cached);
const medium direct_medium = MEDIUM(allocate, release, enroll_direct);
const medium small_disk_medium = MEDIUM(allocate_on_small_disk, release, enroll_cached);
const medium failing_medium = MEDIUM(allocate_failing, release_failing, enroll_failing);

const char *direct_lacking(void)
{
    store place = {0};
    allocate(&place);
    bool allowed = fcntl((int)place.handle, F_SETFL, O_DIRECT) == 0;
    release(&place);
    return allowed ? NULL : "the file system of TMPDIR has no O_DIRECT";
}

far_path_info path_probe(const char *options, const char *name)
{
    node *asked = node_start(NULL, "probe", options);
    far_path_info info = FAR_INIT(info);
    for (size_t i = 0; !info.name || strcmp(info.name, name) != 0; i++)
        check_ok(far_agent_path(asked->agent, i, &info));
    node_destroy(asked);
    return info;
}

const char *uring_lacking(void)
{
    static far_path_info info;
    if (!info.size)
        info = path_probe("paths=file file_engine=uring", "file");
    return info.available ? direct_lacking() : info.detail;
}
