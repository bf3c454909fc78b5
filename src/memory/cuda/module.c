/* Holds and loads the code of the copy kernels, and uses a probe launch to detect other users of
 * the GPU. */
#include "memory/cuda/device.h"
#include "memory/gpu_copy.h"

#include <farcopy/backend/clock.h>

#define OLDEST_DRIVER 12000
#define OLDEST_GPU 75

/* An idle GPU runs an empty kernel in 15 us. A shared GPU gives each process a time slice of 2
 * ms. */
#define PROBE_TIMEOUT (400 * FAR_MICROSECOND)
#define PROBE_PERIOD (20 * FAR_MILLISECOND)
#define CONTENDED_FOR FAR_SECOND

#define EMBED(name, file)                                                                          \
    __asm__(".pushsection .rodata\n.balign 16\n.global " #name "\n.hidden " #name "\n" #name       \
            ":\n.incbin \"" file "\"\n.byte 0\n.popsection\n");                                    \
    extern const char name[] /* NOLINT(bugprone-macro-parentheses) */

EMBED(far_cuda_image, FAR_KERNEL_IMAGE);
EMBED(far_cuda_text, FAR_KERNEL_TEXT);

/* Machine code runs on later GPUs of the same major capability. */
static bool has_machine_code(int capability)
{
    static const int targets[] = {FAR_KERNEL_TARGETS};
    bool found = false;
    for (size_t i = 0; i < FAR_COUNT(targets); i++)
        found |= targets[i] / 10 == capability / 10 && targets[i] <= capability;
    return found && far_cuda.version / 1000 >= CUDA_VERSION / 1000;
}

const char *far_cuda_kernel_origin(int capability, const far_cuda_device *device)
{
    if (device && atomic_load(&device->kernels) == FAR_KERNELS_FAILED)
        return "the copy kernels did not load, so the copy engine moves each block";
    if (far_cuda.version < OLDEST_DRIVER || capability < OLDEST_GPU)
        return "too old for the copy kernels, so the copy engine moves each block";
    return has_machine_code(capability) ? "the copy kernels are compiled for it"
                                        : "the driver compiles the copy kernels at their first use";
}

static far_status load_module(far_cuda_device *device)
{
    CUmodule module = NULL;
    if (!has_machine_code(device->capability) ||
        far_cuda.cuModuleLoadData(&module, far_cuda_image) != CUDA_SUCCESS)
        FAR_TRY(FAR_CUDA(cuModuleLoadData, &module, far_cuda_text));
    FAR_TRY(FAR_CUDA(cuModuleGetFunction, &device->copy_pieces, module, FAR_GPU_PIECES_KERNEL));
    return FAR_CUDA(cuModuleGetFunction, &device->copy_picks, module, FAR_GPU_PICKS_KERNEL);
}

bool far_cuda_kernels_load(far_cuda_device *device)
{
    far_lock(&device->loading);
    if (atomic_load(&device->kernels) < FAR_KERNELS_LOADED) {
        bool loaded = load_module(device) == FAR_OK;
        if (!loaded)
            far_log(FAR_LOG_WARN,
                    "the copy kernels did not load, so the copy engine moves each block, which is "
                    "slow for small ones: %s",
                    far_last_error());
        atomic_store(&device->kernels, loaded ? FAR_KERNELS_LOADED : FAR_KERNELS_FAILED);
    }
    far_unlock(&device->loading);
    return atomic_load(&device->kernels) == FAR_KERNELS_LOADED;
}

static void load_now(far_task *task)
{
    far_cuda_device *device = FAR_CONTAINER(task, far_cuda_device, loader);
    FAR_CUDA_SCOPE(scope);
    if (far_cuda_enter(device->context, &scope) == FAR_OK)
        (void)far_cuda_kernels_load(device);
}

far_task *far_gpu_take_loader(int device)
{
    far_cuda_device *found = NULL;
    far_cuda_kernels wanted = FAR_KERNELS_WANTED;
    if (far_cuda_device_open(device, &found) != FAR_OK ||
        atomic_load_explicit(&found->kernels, memory_order_relaxed) != wanted ||
        !atomic_compare_exchange_strong(&found->kernels, &wanted, FAR_KERNELS_LOADING))
        return NULL;
    found->loader.run = load_now;
    return &found->loader;
}

/* Call this with `probing` held. Returns false if the probe cannot be launched. */
static bool launch_is_slow(far_cuda_device *device)
{
    far_gpu_pieces_launch empty = {.work.group = 1};
    void *parameters[] = {&empty};
    CUstream stream = device->streams[FAR_STREAM_PROBE];
    if (far_cuda.cuStreamQuery(stream) == CUDA_ERROR_NOT_READY)
        return true;
    if (far_cuda.cuLaunchKernel(device->copy_pieces, 1, 1, 1, 32, 1, 1, 0, stream, parameters,
                                NULL) != CUDA_SUCCESS)
        return false;
    for (uint64_t until = far_now() + PROBE_TIMEOUT;; far_relax()) {
        bool late = far_now() >= until;
        if (far_cuda.cuStreamQuery(stream) != CUDA_ERROR_NOT_READY)
            return false;
        if (late)
            return true;
    }
}

bool far_cuda_is_contended(far_cuda_device *device)
{
    if (far_now() >= atomic_load(&device->next_probe) && far_try_lock(&device->probing)) {
        bool slow = launch_is_slow(device);
        atomic_store(&device->contended, slow);
        atomic_store(&device->next_probe, far_now() + (slow ? CONTENDED_FOR : PROBE_PERIOD));
        far_unlock(&device->probing);
    }
    return atomic_load(&device->contended);
}
