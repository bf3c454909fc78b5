#include "gpu/media.h"

static void release(store *place)
{
    gpu_free(far_pointer(place->address));
}

static void write_gpu(const store *place, uint64_t offset, const void *bytes, size_t length)
{
    gpu_copy(far_pointer(place->address + offset), bytes, length);
}

static void read_gpu(const store *place, uint64_t offset, void *bytes, size_t length)
{
    gpu_copy(bytes, far_pointer(place->address + offset), length);
}

#define MEDIUM(name, device, memory, kind, write, read)                                            \
    static void allocate_##name(store *place)                                                      \
    {                                                                                              \
        place->address = (uintptr_t)gpu_allocate(device, memory, place->length);                   \
    }                                                                                              \
    const medium name##_medium = {kind, allocate_##name, release, write, read, NULL}

MEDIUM(gpu, 0, GPU_PLAIN, FAR_KIND_GPU, write_gpu, read_gpu);
MEDIUM(chain, 0, GPU_CHAIN, FAR_KIND_GPU, write_gpu, read_gpu);
MEDIUM(unshareable, 0, GPU_UNSHAREABLE, FAR_KIND_GPU, write_gpu, read_gpu);
MEDIUM(fabric, 0, GPU_FABRIC, FAR_KIND_GPU, write_gpu, read_gpu);
MEDIUM(pinned, 0, GPU_PINNED, FAR_KIND_HOST, host_write, host_read);
MEDIUM(second_gpu, 1, GPU_PLAIN, FAR_KIND_GPU, write_gpu, read_gpu);
MEDIUM(second_chain, 1, GPU_CHAIN, FAR_KIND_GPU, write_gpu, read_gpu);
