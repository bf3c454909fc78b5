/* Initialization, devices and contexts. */
#include "standin.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define STACK 16

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct CUctx_st contexts[GPUS];
static int visible[GPUS];
static int visible_count;
static atomic_bool initialized;
static bool forked;
static _Thread_local CUcontext stack[STACK];
static _Thread_local int depth;

void standin_fault(const char *what, uint64_t address)
{
    fprintf(stderr, "stand-in CUDA: %s, at %#llx\n", what, (unsigned long long)address);
    abort();
}

void *standin_allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        standin_fault("out of host memory", 0);
    return memory;
}

long standin_setting(const char *name, long preset)
{
    const char *text = getenv(name);
    return text ? strtol(text, NULL, 10) : preset;
}

static void in_child(void)
{
    forked = true;
}

static void initialize(void)
{
    const char *list = getenv("CUDA_VISIBLE_DEVICES");
    long present = standin_setting("STANDIN_CUDA_GPUS", 2);
    for (const char *at = list ? list : "0,1,2,3,4,5,6,7"; visible_count < GPUS; at += 2) {
        if (*at < '0' || *at >= '0' + GPUS || *at >= '0' + present)
            break;
        visible[visible_count++] = *at - '0';
        if (at[1] != ',')
            break;
    }
    for (int gpu = 0; gpu < GPUS; gpu++)
        contexts[gpu].gpu = gpu;
    pthread_atfork(NULL, NULL, in_child);
    initialized = visible_count > 0;
}

CUresult cuInit(unsigned Flags)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (Flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    pthread_once(&once, initialize);
    return initialized ? standin_ready() : CUDA_ERROR_NO_DEVICE;
}

CUresult standin_ready(void)
{
    return initialized && !forked ? CUDA_SUCCESS : CUDA_ERROR_NOT_INITIALIZED;
}

CUresult standin_current(CUcontext *context)
{
    TRY(standin_ready());
    if (depth == 0)
        return CUDA_ERROR_INVALID_CONTEXT;
    *context = stack[depth - 1];
    return CUDA_SUCCESS;
}

CUcontext standin_context(int gpu)
{
    return &contexts[gpu];
}

int standin_ordinal(int gpu)
{
    for (int ordinal = 0; ordinal < visible_count; ordinal++)
        if (visible[ordinal] == gpu)
            return ordinal;
    return -1;
}

int standin_gpu(int ordinal)
{
    return ordinal >= 0 && ordinal < visible_count ? visible[ordinal] : -1;
}

bool standin_linked(int gpu, int other)
{
    return gpu == other || standin_setting("STANDIN_CUDA_PEERS", 1) != 0;
}

static CUresult known(CUdevice device)
{
    TRY(standin_ready());
    return standin_gpu(device) < 0 ? CUDA_ERROR_INVALID_DEVICE : CUDA_SUCCESS;
}

CUresult cuDriverGetVersion(int *driverVersion)
{
    *driverVersion = (int)standin_setting("STANDIN_CUDA_DRIVER", CUDA_VERSION);
    return CUDA_SUCCESS;
}

CUresult cuGetErrorName(CUresult error, const char **pStr)
{
    *pStr = error == CUDA_ERROR_NO_DEVICE ? "CUDA_ERROR_NO_DEVICE" : "an error of the stand-in";
    return CUDA_SUCCESS;
}

CUresult cuGetErrorString(CUresult error, const char **pStr)
{
    return cuGetErrorName(error, pStr);
}

CUresult cuDeviceGetCount(int *count)
{
    *count = visible_count;
    return standin_ready();
}

CUresult cuDeviceGet(CUdevice *device, int ordinal)
{
    *device = ordinal;
    return known(ordinal);
}

CUresult cuDeviceGetName(char *name, int len, CUdevice dev)
{
    snprintf(name, (size_t)len, "stand-in GPU");
    return known(dev);
}

CUresult cuDeviceGetUuid_v2(CUuuid *uuid, CUdevice dev)
{
    memset(uuid->bytes, 0x50 + standin_gpu(dev), sizeof(uuid->bytes));
    return known(dev);
}

CUresult cuDeviceGetAttribute(int *pi, CUdevice_attribute attrib, CUdevice dev)
{
    enum { FABRIC_SUPPORTED = 128 };
    switch ((int)attrib) {
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
        *pi = MULTIPROCESSORS;
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
        *pi = 9;
        break;
    case CU_DEVICE_ATTRIBUTE_PCI_BUS_ID:
        *pi = standin_gpu_bus(standin_gpu(dev));
        break;
    case CU_DEVICE_ATTRIBUTE_DMA_BUF_SUPPORTED:
        *pi = standin_setting("STANDIN_CUDA_DMABUF", 1) != 0;
        break;
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_SUPPORTED:
    case CU_DEVICE_ATTRIBUTE_CLUSTER_LAUNCH:
    case FABRIC_SUPPORTED:
        *pi = 1;
        break;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR:
    case CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID:
    case CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_FLUSH_WRITES_OPTIONS:
    case CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WRITES_ORDERING:
    case CU_DEVICE_ATTRIBUTE_HOST_NATIVE_ATOMIC_SUPPORTED:
        *pi = 0;
        break;
    default:
        return CUDA_ERROR_NOT_SUPPORTED;
    }
    return known(dev);
}

/* The GPUs are joined by PCIe. */
CUresult cuDeviceGetP2PAttribute(int *value, CUdevice_P2PAttribute attrib, CUdevice srcDevice,
                                 CUdevice dstDevice)
{
    TRY(known(srcDevice));
    TRY(known(dstDevice));
    *value = 0;
    if (srcDevice == dstDevice)
        return CUDA_ERROR_INVALID_DEVICE;
    return attrib == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED ? CUDA_SUCCESS
                                                                     : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuDeviceCanAccessPeer(int *canAccessPeer, CUdevice dev, CUdevice peerDev)
{
    TRY(known(dev));
    *canAccessPeer = dev != peerDev && standin_linked(standin_gpu(dev), standin_gpu(peerDev));
    return known(peerDev);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice dev, unsigned *flags, int *active)
{
    TRY(known(dev));
    pthread_mutex_lock(&lock);
    *flags = 0;
    *active = contexts[standin_gpu(dev)].legacy != NULL;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *pctx, CUdevice dev)
{
    TRY(known(dev));
    *pctx = &contexts[standin_gpu(dev)];
    pthread_mutex_lock(&lock);
    if (!(*pctx)->legacy)
        (*pctx)->legacy = standin_stream_make(*pctx);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice dev)
{
    return known(dev);
}

CUresult cuCtxPushCurrent(CUcontext ctx)
{
    TRY(standin_ready());
    if (!ctx || depth == STACK)
        standin_fault("a null context, or one that was never popped", 0);
    stack[depth++] = ctx;
    return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext *pctx)
{
    CUcontext top = NULL;
    TRY(standin_current(&top));
    depth--;
    if (pctx)
        *pctx = top;
    return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext ctx)
{
    if (depth > 0)
        depth--;
    return ctx ? cuCtxPushCurrent(ctx) : standin_ready();
}

CUresult cuCtxGetCurrent(CUcontext *pctx)
{
    *pctx = depth > 0 ? stack[depth - 1] : NULL;
    return standin_ready();
}

CUresult cuCtxGetDevice(CUdevice *device)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    *device = standin_ordinal(context->gpu);
    return CUDA_SUCCESS;
}

#if CUDA_VERSION >= 12010
/* CU_CTX_SYNC_MEMOPS changes nothing, since a synchronous copy here always ends before it returns.
 */
CUresult cuCtxSetFlags(unsigned flags)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    if (flags & ~(unsigned)CU_CTX_FLAGS_MASK)
        return CUDA_ERROR_INVALID_VALUE;
    context->flags = flags;
    return CUDA_SUCCESS;
}
#endif

CUresult cuCtxGetFlags(unsigned *flags)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    *flags = context->flags;
    return CUDA_SUCCESS;
}

CUresult cuCtxEnablePeerAccess(CUcontext peerContext, unsigned Flags)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    if (Flags != 0 || context == peerContext || !standin_linked(context->gpu, peerContext->gpu))
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    unsigned bit = 1U << peerContext->gpu;
    return atomic_fetch_or(&context->peers, bit) & bit ? CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED
                                                       : CUDA_SUCCESS;
}
