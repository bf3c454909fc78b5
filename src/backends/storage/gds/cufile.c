/* NVIDIA's cuFile, opened at run time. The header and the library may each be of any release from
 * CUDA 12.0 on, so this file uses no later declaration from the header. */
#include "backends/storage/gds/vendor.h"

#include <farcopy/backend/gpu.h>
#include <farcopy/backend/library.h>

#include <cufile.h>
#include <dlfcn.h>
#include <errno.h>
#include <limits.h>
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LIBRARY "libcufile.so.0"

enum {
    FIRST_RELEASE = 1000, /* versions are 1000 * major + 10 * minor */
    SLAB_SIZES = 3,
    USUAL_SLABS = 64,
};

#define CALLS(EACH)                                                                                \
    EACH(cuFileDriverOpen)                                                                         \
    EACH(cuFileDriverGetProperties)                                                                \
    EACH(cuFileHandleRegister)                                                                     \
    EACH(cuFileHandleDeregister)                                                                   \
    EACH(cuFileBufRegister)                                                                        \
    EACH(cuFileBufDeregister)                                                                      \
    EACH(cuFileRead)                                                                               \
    EACH(cuFileWrite)                                                                              \
    EACH(cuFileBatchIOSetUp)                                                                       \
    EACH(cuFileBatchIOSubmit)                                                                      \
    EACH(cuFileBatchIOGetStatus)                                                                   \
    EACH(cuFileBatchIOCancel)                                                                      \
    EACH(cuFileBatchIODestroy)

static struct {
#define MEMBER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */
    CALLS(MEMBER)
#undef MEMBER
    CUfileError_t (*get_version)(int *version); /* from after cuFile 1.7 */
    CUfileError_t (*get_slabs)(size_t *sizes, size_t *counts, int length); /* from cuFile 1.15 */
} calls;

/* The batch keeps its entries, because cuFile may read each one until its event has arrived. */
typedef struct batch {
    CUfileBatchHandle_t handle;
    unsigned submitted;
    CUfileIOParams_t entries[];
} batch;

static const char *explain(int code)
{
    return cufileop_status_error((CUfileOpError)code);
}

/* Takes the version from the library's file name, for releases that cannot report it. */
static void name_after_file(void *library, far_gds_caps *caps)
{
    struct link_map *loaded;
    char path[PATH_MAX];
    const char *found =
        dlinfo(library, RTLD_DI_LINKMAP, &loaded) == 0 && realpath(loaded->l_name, path)
            ? strstr(path, "libcufile.so.1")
            : NULL;
    (void)snprintf(caps->name, sizeof caps->name, "cuFile %.20s",
                   found ? found + strlen("libcufile.so.") : "of an early release");
}

static far_status load(far_gds_caps *caps)
{
    char gpus[FAR_MESSAGE_BYTES];
    if (!far_gpu_probe(gpus, sizeof gpus))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "cuFile needs a GPU: %s", gpus);
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library) /* NOLINTNEXTLINE(concurrency-mt-unsafe): the text is per thread */
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "cuFile is missing: %s", dlerror());
#define FIND(name)                                                                                 \
    if (!far_library_bind(library, #name, (void *)&calls.name))                                    \
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "cuFile is too old: it has no %s", #name);
    CALLS(FIND)
#undef FIND
    (void)far_library_bind(library, "cuFileGetParameterPosixPoolSlabArray",
                           (void *)&calls.get_slabs);

    int version = 0;
    if (far_library_bind(library, "cuFileGetVersion", (void *)&calls.get_version) &&
        calls.get_version(&version).err == CU_FILE_SUCCESS)
        (void)snprintf(caps->name, sizeof caps->name, "cuFile %d.%d", version / 1000,
                       version % 1000 / 10);
    else
        name_after_file(library, caps);
    /* cuFile 1.7 added both host memory and stream calls, so cuFileReadAsync implies host
     * memory. */
    caps->host_memory = calls.get_version || dlsym(library, "cuFileReadAsync");
    /* cuFileDriverOpen reads /proc/modules to its end, and spins forever if it cannot. */
    if (version >= FIRST_RELEASE && access("/proc/modules", R_OK) != 0)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s cannot start without /proc/modules", caps->name);
    (void)snprintf(caps->dma_summary, sizeof caps->dma_summary,
                   "not started yet, and nvidia-fs is %s",
                   access("/proc/driver/nvidia-fs", F_OK) == 0 ? "loaded" : "not loaded");
    return FAR_OK;
}

/* Returns the smallest slab count of cuFile's bounce pools. Each entry that cuFile cannot do by DMA
 * takes a slab when it is submitted, and frees the slab when it is polled. A submit that finds no
 * free slab waits forever. */
static unsigned fewest_slabs(void)
{
    size_t sizes[SLAB_SIZES];
    size_t counts[SLAB_SIZES];
    if (!calls.get_slabs || calls.get_slabs(sizes, counts, SLAB_SIZES).err != CU_FILE_SUCCESS)
        return USUAL_SLABS;
    uint64_t fewest = UINT32_MAX;
    for (size_t i = 0; i < SLAB_SIZES; i++)
        fewest = far_min(fewest, counts[i]);
    return (unsigned)far_max(fewest, 1);
}

#define NO_DMA(place) "cuFile does no DMA for a file on " place
#define STORAGE(kind, name, flags, batches)                                                        \
    {                                                                                              \
        kind, flags, name, NO_DMA(name),                                                           \
            (batches) ? NULL : NO_DMA(name " in batches, but does with gds_mode=mt")               \
    }
#define NETWORK_FLAGS                                                                              \
    (1U << CU_FILE_NFS_SUPPORTED | 1U << CU_FILE_LUSTRE_SUPPORTED | 1U << CU_FILE_GPFS_SUPPORTED | \
     1U << CU_FILE_WEKAFS_SUPPORTED | 1U << CU_FILE_BEEGFS_SUPPORTED | 1U << FLAG_YRCLOUDFILE |    \
     1U << FLAG_SCATEFS | 1U << FLAG_VIRTIOFS)

/* Bits of `dstatusflags` that old headers lack. */
enum { FLAG_YRCLOUDFILE = 10, FLAG_SCATEFS = 12, FLAG_VIRTIOFS = 13 };

/* A kind of storage can get DMA if `dstatusflags` has any bit of `flags`. Which file systems get
 * DMA in batches is from "Known Limitations of cuFile Batch APIs" in cuFile's manual. */
static const struct storage {
    far_file_system kind;
    unsigned flags;
    const char *name;
    const char *without_flags;
    const char *in_batches;
} storages[] = {
    STORAGE(FAR_FS_NFS, "NFS", 1U << CU_FILE_NFS_SUPPORTED, true),
    STORAGE(FAR_FS_LUSTRE, "Lustre", 1U << CU_FILE_LUSTRE_SUPPORTED, true),
    STORAGE(FAR_FS_GPFS, "Spectrum Scale", 1U << CU_FILE_GPFS_SUPPORTED, false),
    STORAGE(FAR_FS_WEKA, "Weka", 1U << CU_FILE_WEKAFS_SUPPORTED, false),
    STORAGE(FAR_FS_BEEGFS, "BeeGFS", 1U << CU_FILE_BEEGFS_SUPPORTED, false),
    STORAGE(FAR_FS_EXT4_OR_XFS, "a local disk", ~NETWORK_FLAGS, true),
    STORAGE(FAR_FS_BTRFS_OR_ZFS, "Btrfs or ZFS", 0, true),
    STORAGE(FAR_FS_TMPFS, "tmpfs", 0, true),
};

static void append_to_summary(far_gds_caps *caps, const char *separator, const char *text)
{
    size_t used = strlen(caps->dma_summary);
    (void)snprintf(caps->dma_summary + used, sizeof caps->dma_summary - used, "%s%s", separator,
                   text);
}

static void learn_dma(unsigned flags, far_gds_caps *caps)
{
    caps->dma = flags != 0;
    (void)snprintf(caps->dma_summary, sizeof caps->dma_summary, "%s",
                   caps->dma ? "with DMA" : "in compatibility mode, which does no DMA");
    const char *separator = " for ";
    for (size_t i = 0; caps->dma && i < FAR_COUNT(storages); i++) {
        const struct storage *each = &storages[i];
        bool able = flags & each->flags;
        caps->without_dma[false][each->kind] = able ? NULL : each->without_flags;
        caps->without_dma[true][each->kind] = able ? each->in_batches : each->without_flags;
        if (able) {
            append_to_summary(caps, separator, each->name);
            separator = ", ";
        }
    }
    if (access("/run/udev/data", F_OK) != 0)
        append_to_summary(caps, "; ", "without /run/udev it may refuse files on local disks");
}

static far_status open_driver(far_gds_caps *caps)
{
    CUfileDrvProps_t properties = {0};
    int code = (int)calls.cuFileDriverOpen().err;
    if (code == CU_FILE_SUCCESS || code == CU_FILE_DRIVER_ALREADY_OPEN)
        code = (int)calls.cuFileDriverGetProperties(&properties).err;
    if (code != CU_FILE_SUCCESS)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s did not start: %s (%d)", caps->name, explain(code),
                        code);
    learn_dma(properties.nvfs.dstatusflags, caps);
    caps->batch_limit = (unsigned)far_max(properties.max_batch_io_size, 1);
    if (!caps->dma || (properties.nvfs.dcontrolflags & 1U << CU_FILE_ALLOW_COMPAT_MODE))
        caps->gpu_limit = fewest_slabs();
    return FAR_OK;
}

static int add_file(int descriptor, void **file)
{
    CUfileDescr_t described = {.type = CU_FILE_HANDLE_TYPE_OPAQUE_FD, .handle.fd = descriptor};
    return (int)calls.cuFileHandleRegister(file, &described).err;
}

static void remove_file(void *file)
{
    calls.cuFileHandleDeregister(file);
}

static int add_buffer(void *base, uint64_t length)
{
    return (int)calls.cuFileBufRegister(base, length, 0).err;
}

static void deregister_buffer(void *base)
{
    (void)calls.cuFileBufDeregister(base); /* This fails only for an unregistered buffer. */
}

static void remove_buffer(void *base, int device)
{
    far_gpu_call(device, deregister_buffer, base);
}

static int64_t move(const far_gds_entry *entry)
{
    off_t from = (off_t)entry->file_offset;
    off_t within = (off_t)entry->base_offset;
    errno = 0;
    ssize_t result = entry->write
                         ? calls.cuFileWrite(entry->file, entry->base, entry->length, from, within)
                         : calls.cuFileRead(entry->file, entry->base, entry->length, from, within);
    if (result != -1)
        return result;
    return errno ? -errno : -EIO;
}

static int create_batch(unsigned entries, void **created)
{
    batch *made = malloc(sizeof *made + entries * sizeof *made->entries);
    if (!made)
        return ENOMEM;
    int code = (int)calls.cuFileBatchIOSetUp(&made->handle, entries).err;
    if (code == CU_FILE_SUCCESS)
        *created = made;
    else
        free(made);
    return code;
}

static int submit(void *opaque, const far_gds_entry *entries, unsigned count)
{
    batch *self = opaque;
    for (unsigned i = 0; i < count; i++)
        self->entries[i] = (CUfileIOParams_t){
            .mode = CUFILE_BATCH,
            .u.batch = {.devPtr_base = entries[i].base,
                        .file_offset = (off_t)entries[i].file_offset,
                        .devPtr_offset = (off_t)entries[i].base_offset,
                        .size = entries[i].length},
            .fh = entries[i].file,
            .opcode = entries[i].write ? CUFILE_WRITE : CUFILE_READ,
            .cookie = entries[i].cookie,
        };
    self->submitted = count;
    return (int)calls.cuFileBatchIOSubmit(self->handle, count, self->entries, 0).err;
}

/* An event's byte count is unsigned, but may hold a negative error code, even with the status
 * CUFILE_COMPLETE. A count of -1 comes without an errno value, unlike in the blocking calls. */
static int64_t result_of(const CUfileIOEvents_t *event)
{
    int64_t result = (int64_t)event->ret;
    if (event->status == CUFILE_CANCELED)
        return -ECANCELED;
    if (result < -1 && result >= -INT32_MAX)
        return result;
    return event->status == CUFILE_COMPLETE && result >= 0 ? result : FAR_GDS_UNEXPLAINED;
}

static int poll_batch(void *opaque, far_gds_event events[FAR_GDS_BATCH_ENTRIES], unsigned *count)
{
    const batch *self = opaque;
    CUfileIOEvents_t found[FAR_GDS_BATCH_ENTRIES];
    struct timespec no_wait = {0}; /* A null pointer would block. */
    unsigned given = self->submitted;
    *count = 0;
    int code = (int)calls.cuFileBatchIOGetStatus(self->handle, 0, &given, found, &no_wait).err;
    for (unsigned i = 0; code == CU_FILE_SUCCESS && i < far_min(given, self->submitted); i++)
        if (found[i].status != CUFILE_WAITING && found[i].status != CUFILE_PENDING)
            events[(*count)++] = (far_gds_event){found[i].cookie, result_of(&found[i])};
    return code;
}

static int cancel(void *opaque)
{
    const batch *self = opaque;
    return (int)calls.cuFileBatchIOCancel(self->handle).err;
}

static void destroy_batch(void *opaque)
{
    batch *self = opaque;
    calls.cuFileBatchIODestroy(self->handle);
    free(self);
}

const far_gds_vendor far_cufile = {
    .load = load,
    .open = open_driver,
    .explain = explain,
    .add_file = add_file,
    .remove_file = remove_file,
    .add_buffer = add_buffer,
    .remove_buffer = remove_buffer,
    .move = move,
    .create_batch = create_batch,
    .submit = submit,
    .poll = poll_batch,
    .cancel = cancel,
    .destroy_batch = destroy_batch,
};
