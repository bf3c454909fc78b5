#include "file/network_fs.h"

#include "file/calls.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/fuse.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

enum { FILE_NODE = FUSE_ROOT_ID + 1, MOST_WRITTEN = 1 << 17 };

/* The server has a process to itself. */
static int device;
static int stored_file;

static void reply(const struct fuse_in_header *request, int error, void *body, size_t length)
{
    struct fuse_out_header header = {(uint32_t)(sizeof header + length), -error, request->unique};
    struct iovec parts[] = {{&header, sizeof header}, {body, length}};
    check(writev(device, parts, 2) > 0 || errno == ENOENT); /* the caller may be gone */
}

#define REPLY(type, ...) reply(request, 0, &(struct type){__VA_ARGS__}, sizeof(struct type))

static struct fuse_attr attributes(uint64_t inode)
{
    return (struct fuse_attr){.ino = inode,
                              .size = (uint64_t)lseek(stored_file, 0, SEEK_END),
                              .mode = (inode == FILE_NODE ? S_IFREG : S_IFDIR) | 0700,
                              .nlink = 1};
}

static void answer(const struct fuse_in_header *request)
{
    static char bytes[MOST_WRITTEN];
    const struct fuse_read_in *reading = (const void *)(request + 1);
    const struct fuse_write_in *writing = (const void *)(request + 1);
    switch (request->opcode) {
    case FUSE_INIT:
        REPLY(fuse_init_out, .major = FUSE_KERNEL_VERSION, .minor = FUSE_KERNEL_MINOR_VERSION,
              .flags = FUSE_WRITEBACK_CACHE | FUSE_BIG_WRITES, .max_write = MOST_WRITTEN);
        break;
    case FUSE_LOOKUP:
        REPLY(fuse_entry_out, .nodeid = FILE_NODE, .attr = attributes(FILE_NODE));
        break;
    case FUSE_GETATTR:
    case FUSE_SETATTR:
        REPLY(fuse_attr_out, .attr = attributes(request->nodeid));
        break;
    case FUSE_OPEN:
        REPLY(fuse_open_out, .fh = 1);
        break;
    case FUSE_READ: {
        ssize_t length =
            pread(stored_file, bytes, far_min(reading->size, sizeof bytes), (off_t)reading->offset);
        check(length >= 0);
        reply(request, 0, bytes, (size_t)length);
        break;
    }
    case FUSE_WRITE:
        check(pwrite(stored_file, writing + 1, writing->size, (off_t)writing->offset) ==
              writing->size);
        REPLY(fuse_write_out, .size = writing->size);
        break;
    case FUSE_STATFS:
        REPLY(fuse_statfs_out, .st.bsize = 4096);
        break;
    case FUSE_FSYNC:
    case FUSE_FLUSH:
    case FUSE_RELEASE:
        reply(request, 0, NULL, 0);
        break;
    case FUSE_FORGET:
    case FUSE_BATCH_FORGET:
        break;
    default:
        reply(request, ENOSYS, NULL, 0);
    }
}

static void *serve(void *unused)
{
    static _Alignas(uint64_t) char request[2 * MOST_WRITTEN];
    for (;;)
        if (read(device, request, sizeof request) > 0)
            answer((const void *)request);
        else if (errno != EINTR && errno != ENOENT)
            return unused;
}

typedef struct paths {
    char stored[PATH_MAX];
    char folder[PATH_MAX];
} paths;

static far_status start_server(void *given)
{
    const paths *where = given;
    char options[64];
    pthread_t thread;
    device = open("/dev/fuse", O_RDWR | O_CLOEXEC);
    snprintf(options, sizeof options, "fd=%d,rootmode=40000,user_id=0,group_id=0", device);
    if (device < 0 || mount("server", where->folder, "fuse", 0, options) != 0)
        return FAR_ERR_UNSUPPORTED;
    stored_file = open(where->stored, O_RDWR | O_CLOEXEC);
    check(stored_file >= 0 && pthread_create(&thread, NULL, serve, NULL) == 0);
    check(pthread_detach(thread) == 0);
    return FAR_OK;
}

const char *network_fs_serve(const char *stored)
{
    if (!process_can_launch(own_mounts))
        skip_because("a network file system needs a mount namespace");
    process *server = process_start(own_mounts);
    paths where;
    snprintf(where.stored, sizeof where.stored, "%s", stored);
    snprintf(where.folder, sizeof where.folder, "%s", fresh_path());
    check(mkdir(where.folder, 0700) == 0);
    if (process_call(server, start_server, &where, sizeof where) != FAR_OK)
        skip_because("FUSE cannot be mounted here");
    return test_text("/proc/%d/root%s/file", (int)process_id(server), where.folder);
}
