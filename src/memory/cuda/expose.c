/* Exposes GPU memory to other devices on the bus. */
#include "memory/cuda/device.h"
#include "memory/gpu.h"

#include <farcopy/backend/fork.h>

#include <fcntl.h>
#include <stdio.h>

enum { CONTEXT_SYNC_MEMOPS = 0x80 }; /* CU_CTX_SYNC_MEMOPS, which cuda.h has from CUDA 12.1 on */

void far_gpu_expose(int device, uint64_t address)
{
    unsigned on = 1;
    FAR_CUDA_SCOPE(scope);
    if (far_cuda_enter_device(device, &scope) != FAR_OK)
        return;
    /* Memory from cuMemMap has no such attribute, and needs the flag of the whole context. */
    unsigned flags = 0;
    if (far_cuda.cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address) !=
            CUDA_SUCCESS &&
        far_cuda.set_context_flags && far_cuda.cuCtxGetFlags(&flags) == CUDA_SUCCESS &&
        !(flags & CONTEXT_SYNC_MEMOPS))
        (void)far_cuda.set_context_flags(flags | CONTEXT_SYNC_MEMOPS); /* there is no other way */
}

far_status far_gpu_dmabuf(int device, uint64_t address, uint64_t length, int *descriptor)
{
    int made = -1;
    FAR_CUDA_SCOPE(scope);
    FAR_TRY(far_cuda_enter_device(device, &scope));
    far_fork_block(); /* A child that kept the descriptor would keep the memory. */
    CUresult result = far_cuda.cuMemGetHandleForAddressRange(
        &made, address, length, CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0);
    far_status status = far_cuda_check(result, "cuMemGetHandleForAddressRange");
    if (result == CUDA_ERROR_NOT_SUPPORTED || result == CUDA_ERROR_INVALID_VALUE)
        status = FAR_ERR_UNSUPPORTED;
    if (status == FAR_OK)
        (void)fcntl(made, F_SETFD, FD_CLOEXEC); /* cannot fail on an open descriptor */
    *descriptor = far_descriptor_adopt(status == FAR_OK ? made : -1);
    if (status == FAR_OK && *descriptor < 0)
        return FAR_FAIL_MEMORY("a descriptor");
    return status;
}

far_status far_gpu_bus_id(int device, char *text, size_t size)
{
    static const CUdevice_attribute names[] = {CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID,
                                               CU_DEVICE_ATTRIBUTE_PCI_BUS_ID,
                                               CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID};
    int parts[FAR_COUNT(names)];
    far_cuda_device *found = NULL;
    FAR_TRY(far_cuda_device_open(device, &found));
    for (size_t i = 0; i < FAR_COUNT(names); i++)
        FAR_TRY(FAR_CUDA(cuDeviceGetAttribute, &parts[i], names[i], found->handle));
    (void)snprintf(text, size, "%04x:%02x:%02x.0", parts[0], parts[1], parts[2]);
    return FAR_OK;
}
