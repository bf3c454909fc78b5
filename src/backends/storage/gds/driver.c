#include "backends/storage/gds/driver.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/gpu.h>
#include <farcopy/backend/pinning.h>

#include <stdio.h>

/* GPU memory is pinned in pages of this size, so a smaller region is not worth registering. */
#define LEAST_BUFFER (64 * FAR_KIB)

enum { NOT_LOADED, LOADED, OPEN, REFUSALS = 64 };

const far_gds_vendor *const far_gds = &far_cufile;

/* Opening the library takes too long to block forks meanwhile, so a child may inherit `lock` in the
 * locked state. Such a child never takes the lock: `first_used` is set earlier, and tells the child
 * that the library belongs to its parent. */
static far_mutex lock = FAR_MUTEX_INIT;
static _Atomic uint32_t first_used; /* the fork epoch plus 1 */
static int library_state = NOT_LOADED;
static far_gds_caps library_caps; /* fixed once the library is open */

static _Atomic bool any_refused;
/* These messages are indexed by error code. Each is written once, under `lock`. */
static char refusals[REFUSALS][160];

static _Atomic unsigned reserved;

static far_status advance_to(int wanted, far_gds_caps *caps)
{
    far_status status = FAR_OK;
    uint32_t fork_epoch = 0;
    if (!atomic_compare_exchange_strong(&first_used, &fork_epoch, far_fork_count() + 1) &&
        fork_epoch != far_fork_count() + 1)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                        "cuFile was in use before a fork, and is the parent's");
    far_lock(&lock);
    while (status == FAR_OK && library_state < wanted) {
        status = library_state == NOT_LOADED ? far_gds->load(&library_caps)
                                             : far_gds->open(&library_caps);
        library_state += status == FAR_OK;
    }
    *caps = library_caps;
    far_unlock(&lock);
    return status;
}

far_status far_gds_probe(far_gds_caps *caps)
{
    return advance_to(LOADED, caps);
}

far_status far_gds_open(far_gds_caps *caps)
{
    return advance_to(OPEN, caps);
}

far_status far_gds_bind(int device)
{
    return device < 0 ? FAR_OK : far_gpu_bind(device);
}

static void refuse(far_file *file, int code)
{
    char *text = refusals[code % REFUSALS];
    far_lock(&lock);
    if (!*text)
        (void)snprintf(text, sizeof refusals[0], "%s refuses the file: %s (%d)", library_caps.name,
                       far_gds->explain(code), code);
    far_unlock(&lock);
    atomic_store(&file->refusal, code);
    atomic_store(&any_refused, true);
}

void *far_gds_handle(far_file *file)
{
    void *handle = atomic_load(&file->handle);
    if (handle)
        return handle;
    far_lock(&file->lock);
    handle = atomic_load(&file->handle);
    if (!handle && !atomic_load(&file->refusal)) {
        int code = far_gds->add_file(file->descriptor, &handle);
        if (code) {
            handle = NULL;
            refuse(file, code);
        }
        file->release_handle = far_gds->remove_file;
        atomic_store(&file->handle, handle);
    }
    far_unlock(&file->lock);
    return handle;
}

/* Memory that was mapped with cuMemMap stays unregistered. Its allocator may map other pages there
 * while the region exists, and a registration would keep the old pages. */
static far_status pin(far_registrar *registrar, far_registration *buffer)
{
    (void)registrar;
    if (!far_gpu_buffer_of(buffer->address, buffer->length).id)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the memory is not from cudaMalloc");
    int code = far_gds->add_buffer(far_pointer(buffer->address), buffer->length);
    if (!code)
        return FAR_OK;
    far_log(FAR_LOG_INFO, "gds: %" PRIu64 " bytes at %#" PRIx64 " stay unregistered: %s (%d)",
            buffer->length, buffer->address, far_gds->explain(code), code);
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s", far_gds->explain(code));
}

static void unpin(far_registrar *registrar, const far_registration *buffer)
{
    (void)registrar;
    far_gds->remove_buffer(far_pointer(buffer->address), buffer->device);
}

/* The library identifies a registered buffer by its first byte, and assumes that a request which
 * starts there lies within that buffer. It does so even for a request of an overlapping region that
 * could not be registered, so this function also looks for the buffers of other regions. */
far_registration *far_gds_buffer(far_region *region, uint64_t address)
{
    static far_registrar buffers = {
        .kind = FAR_CACHE_CUFILE, .exclusive = true, .pin = pin, .unpin = unpin};
    const far_region_view *view = far_region_view_of(region);
    if (view->kind != FAR_KIND_GPU)
        return NULL;
    far_cache_request first_byte = {.address = address, .length = 1, .device = view->device};
    far_registration *buffer = NULL;
    if ((view->length >= LEAST_BUFFER && far_region_pin(region, &buffers, &buffer) == FAR_OK) ||
        far_cache_find(&buffers, &first_byte, &buffer) == FAR_OK)
        return buffer;
    return NULL;
}

const char *far_gds_query_files(const far_side *files,
                                const char *(*ask)(const far_file *file, const void *context),
                                const void *context)
{
    const char *text = NULL;
    for (size_t i = 0; !text && i < files->count; i++) {
        if (far_region_enter(files->regions[i]) != FAR_OK)
            continue; /* The region's blocks will report the error. */
        text = ask(far_file_of(files->regions[i]), context);
        far_region_leave(files->regions[i]);
    }
    return text;
}

static const char *refusal_of(const far_file *file, const void *unused)
{
    (void)unused;
    int code = atomic_load(&file->refusal);
    return code ? refusals[code % REFUSALS] : NULL;
}

const char *far_gds_refusal(const far_side *files)
{
    return atomic_load(&any_refused) ? far_gds_query_files(files, refusal_of, NULL) : NULL;
}

bool far_gds_reserve(void)
{
    if (!library_caps.gpu_limit)
        return true;
    for (unsigned seen = atomic_load(&reserved); seen < library_caps.gpu_limit;)
        if (atomic_compare_exchange_weak(&reserved, &seen, seen + 1))
            return true;
    return false;
}

void far_gds_unreserve(void)
{
    if (library_caps.gpu_limit)
        atomic_fetch_sub(&reserved, 1);
}
