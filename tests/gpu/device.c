#include "gpu/device.h"

#include <cuda.h>
#include <dlfcn.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define LINK ((size_t)2 << 20)
#define FABRIC ((CUmemAllocationHandleType)8) /* cuda.h has it from CUDA 12.3 on */
#define QUOTE(name) #name
#define TRY_CALL(name, ...)                                                                        \
    ((union {                                                                                      \
        void *symbol;                                                                              \
        __typeof__(name) *function;                                                                \
    }){symbol(QUOTE(name))})                                                                       \
        .function(__VA_ARGS__)
#define CALL(name, ...) require(TRY_CALL(name, __VA_ARGS__), #name)

typedef struct allocation {
    struct allocation *next;
    CUdeviceptr address;
    size_t length;
    int device;
    gpu_memory memory;
} allocation;

struct gpu_stall {
    CUstream stream;
    atomic_bool lifted;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static allocation *allocations;
static void *library;
static const char *lacking;

static void require(unsigned failure, const char *what)
{
    if (!failure)
        return;
    fprintf(stderr, "%s failed with %u\n", what, failure);
    abort();
}

static void *symbol(const char *name)
{
    void *found = dlsym(library, name);
    require(!found, name);
    return found;
}

static void *pointer(CUdeviceptr address)
{
    return (void *)(uintptr_t)address; /* NOLINT(performance-no-int-to-ptr) */
}

static void load(void)
{
    library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library)
        lacking = "there is no CUDA driver";
    else if (TRY_CALL(cuInit, 0) != CUDA_SUCCESS)
        lacking = "the CUDA driver finds no GPU";
}

const char *gpu_lacking(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load);
    return lacking;
}

bool gpu_is_standin(void)
{
    return !gpu_lacking() && dlsym(library, "standin_widest_launch");
}

static unsigned take_count(const char *name)
{
    return gpu_is_standin() ? atomic_exchange((_Atomic unsigned *)symbol(name), 0) : 0;
}

unsigned gpu_widest_launch(void)
{
    return take_count("standin_widest_launch");
}

unsigned gpu_launches(void)
{
    return take_count("standin_launches");
}

unsigned gpu_modules_loaded(void)
{
    return take_count("standin_modules");
}

int gpu_count(void)
{
    int count = 0;
    if (!gpu_lacking())
        CALL(cuDeviceGetCount, &count);
    return count;
}

static void enter(int ordinal)
{
    CUdevice device = 0;
    CUcontext context = NULL;
    require(gpu_lacking() != NULL, "finding a GPU");
    CALL(cuDeviceGet, &device, ordinal);
    CALL(cuDevicePrimaryCtxRetain, &context, device);
    CALL(cuCtxPushCurrent, context);
}

static void leave(void)
{
    CUcontext context = NULL;
    CALL(cuCtxPopCurrent, &context);
}

static CUmemAllocationProp properties_of(int device, gpu_memory memory)
{
    CUmemAllocationProp properties = {.type = CU_MEM_ALLOCATION_TYPE_PINNED};
    properties.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
    properties.location.id = device;
    if (memory == GPU_CHAIN)
        properties.requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    if (memory == GPU_FABRIC)
        properties.requestedHandleTypes = FABRIC;
    return properties;
}

bool gpu_has_fabric(void)
{
    CUmemAllocationProp properties = properties_of(0, GPU_FABRIC);
    CUmemGenericAllocationHandle handle = 0;
    if (gpu_lacking() || TRY_CALL(cuMemCreate, &handle, LINK, &properties, 0) != CUDA_SUCCESS)
        return false;
    CALL(cuMemRelease, handle);
    return true;
}

static void map_chain(const allocation *made)
{
    CUmemAllocationProp properties = properties_of(made->device, made->memory);
    for (size_t offset = 0; offset < made->length; offset += LINK) {
        CUmemGenericAllocationHandle handle = 0;
        CALL(cuMemCreate, &handle, LINK, &properties, 0);
        CALL(cuMemMap, made->address + offset, LINK, 0, handle, 0);
        CALL(cuMemRelease, handle);
    }
    CUmemAccessDesc access = {properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CALL(cuMemSetAccess, made->address, made->length, &access, 1);
}

void *gpu_allocate(int device, gpu_memory memory, size_t length)
{
    allocation *made = malloc(sizeof(*made));
    if (!made)
        abort();
    *made = (allocation){.length = length, .device = device, .memory = memory};
    enter(device);
    if (memory == GPU_PLAIN) {
        CALL(cuMemAlloc, &made->address, length);
    } else if (memory == GPU_PINNED) {
        void *host = NULL;
        CALL(cuMemHostAlloc, &host, length, 0);
        made->address = (uintptr_t)host;
    } else {
        made->length = (length + LINK - 1) / LINK * LINK;
        /* Room for one more allocation stays unmapped, as an expandable segment can grow. */
        CALL(cuMemAddressReserve, &made->address, made->length + LINK, 0, 0, 0);
        map_chain(made);
    }
    leave();
    pthread_mutex_lock(&lock);
    made->next = allocations;
    allocations = made;
    pthread_mutex_unlock(&lock);
    return pointer(made->address);
}

/* Within `lock`. */
static allocation **find(const void *address)
{
    allocation **link = &allocations;
    while (*link && (uintptr_t)address - (*link)->address >= (*link)->length)
        link = &(*link)->next;
    return link;
}

void gpu_free(void *address)
{
    pthread_mutex_lock(&lock);
    allocation **link = find(address);
    allocation *found = *link;
    if (!found)
        abort();
    *link = found->next;
    pthread_mutex_unlock(&lock);
    enter(found->device);
    if (found->memory == GPU_PLAIN) {
        CALL(cuMemFree, found->address);
    } else if (found->memory == GPU_PINNED) {
        CALL(cuMemFreeHost, address);
    } else {
        CALL(cuMemUnmap, found->address, found->length);
        CALL(cuMemAddressFree, found->address, found->length + LINK);
    }
    leave();
    free(found);
}

static allocation enter_owner(const void *address)
{
    pthread_mutex_lock(&lock);
    const allocation *found = *find(address);
    if (!found)
        abort();
    allocation copy = *found;
    pthread_mutex_unlock(&lock);
    enter(copy.device);
    return copy;
}

void gpu_sleep(void *address)
{
    allocation chain = enter_owner(address);
    CALL(cuMemUnmap, chain.address, chain.length);
    leave();
}

void gpu_wake(void *address)
{
    allocation chain = enter_owner(address);
    map_chain(&chain);
    leave();
}

void gpu_remap(void *address, size_t offset, size_t length)
{
    allocation part = enter_owner(address);
    part.address += offset;
    part.length = length;
    CALL(cuMemUnmap, part.address, part.length);
    map_chain(&part);
    leave();
}

void gpu_copy(void *to, const void *from, size_t length)
{
    pthread_mutex_lock(&lock);
    allocation *found = *find(to);
    if (!found || found->memory == GPU_PINNED)
        found = *find(from);
    int device = found ? found->device : 0;
    pthread_mutex_unlock(&lock);
    enter(device);
    CALL(cuMemcpy, (uintptr_t)to, (uintptr_t)from, length);
    CALL(cuStreamSynchronize, NULL);
    leave();
}

size_t gpu_free_bytes(int device)
{
    size_t free_bytes = 0;
    size_t total = 0;
    enter(device);
    CALL(cuMemGetInfo, &free_bytes, &total);
    leave();
    return free_bytes;
}

bool gpu_is_pinned(const void *address)
{
    CUpointer_attribute name = CU_POINTER_ATTRIBUTE_MEMORY_TYPE;
    unsigned type = 0;
    void *value = &type;
    CALL(cuPointerGetAttributes, 1, &name, &value, (uintptr_t)address);
    return type == CU_MEMORYTYPE_HOST;
}

static void stand_still(void *argument)
{
    gpu_stall *stall = argument;
    while (!stall->lifted)
        usleep(200);
}

gpu_stall *gpu_stall_begin(void *to, const void *from, size_t length)
{
    gpu_stall *stall = calloc(1, sizeof(*stall));
    if (!stall)
        abort();
    enter(0);
    CALL(cuStreamCreate, &stall->stream, CU_STREAM_NON_BLOCKING);
    CALL(cuLaunchHostFunc, stall->stream, stand_still, stall);
    CALL(cuMemcpyAsync, (uintptr_t)to, (uintptr_t)from, length, stall->stream);
    leave();
    return stall;
}

void *gpu_stall_stream(gpu_stall *stall)
{
    return stall->stream;
}

void gpu_stall_lift(gpu_stall *stall)
{
    stall->lifted = true;
}

void gpu_stall_end(gpu_stall *stall)
{
    gpu_stall_lift(stall);
    enter(0);
    CALL(cuStreamSynchronize, stall->stream);
    CALL(cuStreamDestroy, stall->stream);
    leave();
    free(stall);
}

void *gpu_capture_begin(void)
{
    CUstream stream = NULL;
    enter(0);
    CALL(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    CALL(cuStreamBeginCapture, stream, CU_STREAM_CAPTURE_MODE_GLOBAL);
    leave();
    return stream;
}

bool gpu_capture_end(void *stream)
{
    CUgraph graph = NULL;
    enter(0);
    bool valid = TRY_CALL(cuStreamEndCapture, stream, &graph) == CUDA_SUCCESS;
    if (valid)
        CALL(cuGraphDestroy, graph);
    CALL(cuStreamDestroy, stream);
    leave();
    return valid;
}
