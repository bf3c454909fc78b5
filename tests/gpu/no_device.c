/* Takes the place of device.c in a build without the toolkit, where every GPU test skips. */
#include "gpu/device.h"

#include <stdlib.h>

const char *gpu_lacking(void)
{
    return "farcopy was built without the CUDA toolkit";
}

bool gpu_is_standin(void)
{
    return false;
}

int gpu_count(void)
{
    return 0;
}

void *gpu_allocate(int device, gpu_memory memory, size_t length)
{
    (void)device;
    (void)memory;
    (void)length;
    abort();
}

void gpu_free(void *address)
{
    (void)address;
    abort();
}

void gpu_copy(void *to, const void *from, size_t length)
{
    (void)to;
    (void)from;
    (void)length;
    abort();
}

void gpu_sleep(void *address)
{
    (void)address;
    abort();
}

void gpu_wake(void *address)
{
    (void)address;
    abort();
}

void gpu_remap(void *address, size_t offset, size_t length)
{
    (void)address;
    (void)offset;
    (void)length;
    abort();
}
