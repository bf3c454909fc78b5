#include "harness/gpu.h"

#include <farcopy/backend/library.h>

#include <dlfcn.h>

#define PINNED_PORTABLE_AND_MAPPED 3U
#define MULTIPROCESSOR_COUNT 16
#define NON_BLOCKING 1U

/* Each of these functions returns a CUresult, which is 0 for success. */
static struct {
    int (*init)(unsigned flags);
    int (*get_device)(int *device, int ordinal);
    int (*retain_context)(void **context, int device);
    int (*set_context)(void *context);
    int (*allocate)(uint64_t *address, size_t size);
    int (*free)(uint64_t address);
    int (*allocate_pinned)(void **memory, size_t size, unsigned flags);
    int (*free_pinned)(void *memory);
    int (*copy)(uint64_t destination, uint64_t source, size_t length, void *stream);
    int (*synchronize)(void *stream);
    int (*clear)(uint64_t address, unsigned char value, size_t length);
    int (*load_module)(void **module, const void *image);
    int (*get_function)(void **function, void *module, const char *name);
    int (*get_attribute)(int *value, int attribute, int device);
    int (*create_stream)(void **stream, unsigned flags);
    int (*launch)(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                  unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared_bytes,
                  void *stream, void **parameters, void **extra);
    int (*error_name)(int result, const char **name);
} driver;

static far_status check(int result, const char *what)
{
    if (result == 0)
        return FAR_OK;
    const char *name = NULL;
    if (driver.error_name(result, &name) != 0 || !name)
        name = "an unknown error";
    return FAR_FAIL(FAR_ERR_DEVICE, "cannot %s: %s (%d)", what, name, result);
}

static far_status open_driver(void)
{
    static const struct {
        const char *name;
        void *slot;
    } symbols[] = {
        {"cuInit", (void *)&driver.init},
        {"cuDeviceGet", (void *)&driver.get_device},
        {"cuDevicePrimaryCtxRetain", (void *)&driver.retain_context},
        {"cuCtxSetCurrent", (void *)&driver.set_context},
        {"cuMemAlloc_v2", (void *)&driver.allocate},
        {"cuMemFree_v2", (void *)&driver.free},
        {"cuMemHostAlloc", (void *)&driver.allocate_pinned},
        {"cuMemFreeHost", (void *)&driver.free_pinned},
        {"cuMemcpyAsync", (void *)&driver.copy},
        {"cuStreamSynchronize", (void *)&driver.synchronize},
        {"cuMemsetD8_v2", (void *)&driver.clear},
        {"cuModuleLoadData", (void *)&driver.load_module},
        {"cuModuleGetFunction", (void *)&driver.get_function},
        {"cuDeviceGetAttribute", (void *)&driver.get_attribute},
        {"cuStreamCreate", (void *)&driver.create_stream},
        {"cuLaunchKernel", (void *)&driver.launch},
        {"cuGetErrorName", (void *)&driver.error_name},
    };
    void *library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "GPU memory needs the CUDA driver: %s", dlerror());
    for (size_t i = 0; i < FAR_COUNT(symbols); i++)
        if (!far_library_bind(library, symbols[i].name, symbols[i].slot))
            return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the CUDA driver lacks %s", symbols[i].name);
    return FAR_OK;
}

far_status gpu_use(unsigned ordinal)
{
    static bool opened; /* The first call is made before any other thread uses the driver. */
    int device;
    void *context;
    if (!opened) {
        FAR_TRY(open_driver());
        opened = true;
    }
    FAR_TRY(check(driver.init(0), "start CUDA"));
    FAR_TRY(check(driver.get_device(&device, (int)ordinal), "find the GPU"));
    FAR_TRY(check(driver.retain_context(&context, device), "make a context on the GPU"));
    return check(driver.set_context(context), "use the GPU's context");
}

far_status gpu_allocate(size_t size, void **memory)
{
    uint64_t address;
    FAR_TRY(check(driver.allocate(&address, size), "allocate GPU memory"));
    *memory = far_pointer(address);
    return FAR_OK;
}

far_status gpu_allocate_pinned(size_t size, void **memory)
{
    return check(driver.allocate_pinned(memory, size, PINNED_PORTABLE_AND_MAPPED),
                 "allocate pinned memory");
}

/* Freeing fails only in a context that is broken, which an earlier call has reported. */
void gpu_free(void *memory)
{
    (void)driver.free((uintptr_t)memory);
}

void gpu_free_pinned(void *memory)
{
    (void)driver.free_pinned(memory);
}

far_status gpu_copy(void *destination, const void *source, size_t length)
{
    return check(driver.copy((uintptr_t)destination, (uintptr_t)source, length, NULL),
                 "copy with the GPU");
}

far_status gpu_finish(void)
{
    return check(driver.synchronize(NULL), "finish a copy with the GPU");
}

far_status gpu_clear(void *memory, size_t length)
{
    FAR_TRY(check(driver.clear((uintptr_t)memory, 0, length), "clear GPU memory"));
    return gpu_finish();
}

far_status gpu_load_kernel(const char *code, const char *name, void **kernel)
{
    void *module;
    FAR_TRY(check(driver.load_module(&module, code), "load a kernel"));
    return check(driver.get_function(kernel, module, name), "find a kernel");
}

far_status gpu_count_multiprocessors(unsigned ordinal, int *count)
{
    int device;
    FAR_TRY(check(driver.get_device(&device, (int)ordinal), "find the GPU"));
    return check(driver.get_attribute(count, MULTIPROCESSOR_COUNT, device), "describe the GPU");
}

far_status gpu_create_stream(void **stream)
{
    return check(driver.create_stream(stream, NON_BLOCKING), "make a stream");
}

far_status gpu_launch(void *kernel, unsigned blocks, unsigned threads, void *stream,
                      void **parameters)
{
    return check(driver.launch(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, parameters, NULL),
                 "launch a kernel");
}

far_status gpu_finish_stream(void *stream)
{
    return check(driver.synchronize(stream), "finish a stream's work");
}
