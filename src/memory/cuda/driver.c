#include "memory/cuda/driver.h"

#include "memory/gpu.h"
#include "util/fork.h"

#include <farcopy/backend/library.h>
#include <farcopy/backend/sync.h>

#include <dlfcn.h>
#include <link.h>
#include <string.h>
#include <time.h>

#define LIBRARY "libcuda.so.1"
#define QUOTE(name) #name

far_cuda_driver far_cuda;

static far_mutex load_lock = FAR_MUTEX_INIT;
static atomic_bool loaded;
/* The loader's count of loaded objects when the driver was last found to be absent. */
static _Atomic uint64_t objects_seen;
static _Atomic uint32_t started_fork_epoch; /* the fork epoch plus 1 */

static far_status resolve(void *library)
{
    static const struct {
        const char *name;
        size_t offset;
    } calls[] = {
#define ENTRY(name) {QUOTE(name), offsetof(far_cuda_driver, name)},
        FAR_CUDA_CALLS(ENTRY)
#undef ENTRY
    };
    for (size_t i = 0; i < FAR_COUNT(calls); i++) {
        if (!far_library_bind(library, calls[i].name, (char *)&far_cuda + calls[i].offset))
            return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the CUDA driver is too old: it has no %s",
                            calls[i].name);
    }
    FAR_TRY(FAR_CUDA(cuDriverGetVersion, &far_cuda.version));
    if (far_cuda.version >= 12080)
        (void)far_library_bind(library, "cuMemcpyBatchAsync", (void *)&far_cuda.copy_batch);
    (void)far_library_bind(library, "cuCtxSetFlags", (void *)&far_cuda.set_context_flags);
    atomic_store(&loaded, true);
    return FAR_OK;
}

/* The library is never closed: its threads outlive any use of it. */
static far_status load(int flags)
{
    if (atomic_load(&loaded))
        return FAR_OK;
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL | flags);
    if (!library) {
        const char *why = dlerror(); /* NOLINT(concurrency-mt-unsafe): it is per thread */
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "no CUDA driver: %s", why ? why : "it is not loaded");
    }
    far_fork_block();
    far_lock(&load_lock);
    far_status status = atomic_load(&loaded) ? FAR_OK : resolve(library);
    far_unlock(&load_lock);
    far_fork_unblock();
    return status;
}

/* A callback of dl_iterate_phdr. It stops at the first object if no object has been loaded since
 * the last search. */
static int check_object(struct dl_phdr_info *object, size_t size, void *argument)
{
    (void)size;
    uint64_t *objects = argument;
    *objects = object->dlpi_adds;
    if (*objects == atomic_load(&objects_seen))
        return -1;
    return strstr(object->dlpi_name, "libcuda.so") != NULL;
}

bool far_cuda_present(void)
{
    if (atomic_load(&loaded))
        return true;
    uint64_t objects = 0;
    far_fork_block(); /* A child would inherit the loader's lock. */
    int found = dl_iterate_phdr(check_object, &objects);
    far_fork_unblock();
    if (found > 0 && load(RTLD_NOLOAD) == FAR_OK)
        return true;
    if (found >= 0)
        atomic_store(&objects_seen, objects);
    return false;
}

bool far_gpu_may_be_in_use(void)
{
    static _Atomic long absent_at = -1;
    struct timespec now;
    if (atomic_load_explicit(&loaded, memory_order_relaxed))
        return true;
    (void)clock_gettime(CLOCK_MONOTONIC_COARSE, &now); /* cannot fail for this clock */
    long tick = now.tv_sec * 1000 + now.tv_nsec / 1000000;
    if (tick == atomic_load_explicit(&absent_at, memory_order_relaxed))
        return false;
    if (far_cuda_present())
        return true;
    atomic_store_explicit(&absent_at, tick, memory_order_relaxed);
    return false;
}

far_status far_cuda_start(void)
{
    uint32_t started = atomic_load(&started_fork_epoch);
    if (started == far_fork_epoch + 1)
        return FAR_OK;
    if (started != 0)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "CUDA was in use before a fork, and is the parent's");
    FAR_TRY(far_fork_prepare());
    FAR_TRY(load(0));
    if (FAR_CUDA(cuInit, 0) != FAR_OK)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "no GPU can be used: %s", far_last_error());
    atomic_store(&started_fork_epoch, far_fork_epoch + 1);
    return FAR_OK;
}

far_status far_cuda_check(CUresult result, const char *call)
{
    if (result == CUDA_SUCCESS)
        return FAR_OK;
    const char *name = NULL;
    if (far_cuda.cuGetErrorName(result, &name) != CUDA_SUCCESS || !name)
        name = "an unknown error";
    far_status status = result == CUDA_ERROR_OUT_OF_MEMORY ? FAR_ERR_NO_MEMORY : FAR_ERR_DEVICE;
    return FAR_FAIL(status, "%s gave %s (%d)", call, name, (int)result);
}
