/* Streams, events, graph capture and the work that they carry. */
#include "standin.h"

#include "memory/cuda/launch.h"

#include <signal.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

typedef struct work {
    struct work *next;
    enum { PIECES, PICKS, COPY, FUNCTION } kind;
    uint64_t to;
    uint64_t from;
    size_t length;
    bool follows; /* another copy of its batch */
    CUhostFn function;
    void *argument;
    union {
        far_gpu_work head;
        far_gpu_pieces_launch pieces;
        far_gpu_picks_launch picks;
    };
} work;

/* Streams are never freed, since events point at them. */
struct CUstream_st {
    CUstream next;
    CUcontext context;
    pthread_cond_t changed;
    work *first;
    work *last;
    uint64_t queued;
    uint64_t done;
    bool has_thread;
    bool capturing;
};

struct CUevent_st {
    CUcontext context;
    CUstream stream;
    uint64_t ticket;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_mutex_t driver_lock = PTHREAD_MUTEX_INITIALIZER;
static CUstream streams;
static atomic_int captures;
static atomic_bool capture_broken;
static _Thread_local CUstreamCaptureMode capture_mode = CU_STREAM_CAPTURE_MODE_GLOBAL;
static char kernels[2]; /* for PIECES and for PICKS */

/* Tests read and clear these: the most thread blocks in a launch, the launches that had pieces, and
 * the modules that were loaded. */
_Atomic unsigned standin_widest_launch;
_Atomic unsigned standin_launches;
_Atomic unsigned standin_modules;

static uint32_t index_at(CUcontext context, const far_gpu_work *head, uint32_t number)
{
    uint32_t index;
    standin_move(context, (uintptr_t)&index, head->piece_table + number * sizeof(index),
                 sizeof(index), true);
    return index;
}

static void run_kernel(CUcontext context, const work *item)
{
    const far_gpu_work *head = &item->head;
    for (uint32_t i = 0; i < head->count; i++) {
        far_gpu_piece piece;
        if (item->kind == PICKS)
            piece = far_gpu_piece_pick(&item->picks, index_at(context, head, i),
                                       index_at(context, head, head->count + i));
        else if (head->piece_table)
            standin_move(context, (uintptr_t)&piece, head->piece_table + i * sizeof(piece),
                         sizeof(piece), true);
        else
            piece = item->pieces.inline_pieces[i];
        uint32_t length = far_gpu_piece_length(piece);
        if ((length == 0 && item->kind == PIECES) || length > FAR_GPU_PIECE_BYTES)
            standin_fault("a piece of a bad length", length);
        standin_move(context, far_gpu_piece_address(piece.to), far_gpu_piece_address(piece.from),
                     length, false);
    }
}

static void *serve(void *argument)
{
    CUstream stream = argument;
    useconds_t delay = (useconds_t)standin_setting("STANDIN_CUDA_DELAY", 0);
    useconds_t turn = (useconds_t)standin_setting("STANDIN_CUDA_TURN", 0);
    pthread_mutex_lock(&lock);
    for (;;) {
        while (!stream->first)
            pthread_cond_wait(&stream->changed, &lock);
        work *item = stream->first;
        pthread_mutex_unlock(&lock);
        if (item->kind <= PICKS && turn > 0)
            usleep(turn);
        if (delay > 0 && !item->follows)
            usleep(delay);
        if (item->kind <= PICKS)
            run_kernel(stream->context, item);
        else if (item->kind == COPY)
            standin_move(stream->context, item->to, item->from, item->length, true);
        else
            item->function(item->argument);
        pthread_mutex_lock(&lock);
        stream->first = item->next;
        stream->done++;
        pthread_cond_broadcast(&stream->changed);
        free(item);
    }
    return NULL;
}

CUstream standin_stream_make(CUcontext context)
{
    CUstream stream = standin_allocate(sizeof(*stream));
    stream->context = context;
    pthread_cond_init(&stream->changed, NULL);
    pthread_mutex_lock(&lock);
    stream->next = streams;
    streams = stream;
    pthread_mutex_unlock(&lock);
    return stream;
}

static CUresult resolve(CUstream *stream)
{
    CUcontext context = NULL;
    if (*stream && *stream != CU_STREAM_LEGACY && *stream != CU_STREAM_PER_THREAD)
        return standin_ready();
    TRY(standin_current(&context));
    *stream = context->legacy;
    return CUDA_SUCCESS;
}

static void start_thread(CUstream stream)
{
    sigset_t all;
    sigset_t before;
    pthread_t thread;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    if (pthread_create(&thread, NULL, serve, stream) != 0)
        standin_fault("no thread for a stream", 0);
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    pthread_detach(thread);
    stream->has_thread = true;
}

static CUresult enqueue(CUstream stream, const work *item)
{
    CUcontext context = NULL;
    TRY(resolve(&stream));
    TRY(standin_current(&context));
    if (context != stream->context)
        return CUDA_ERROR_INVALID_HANDLE;
    standin_await_driver();
    pthread_mutex_lock(&lock);
    if (!stream->capturing) {
        work *copy = memcpy(standin_allocate(sizeof(*item)), item, sizeof(*item));
        *(stream->first ? &stream->last->next : &stream->first) = copy;
        stream->last = copy;
        stream->queued++;
        if (!stream->has_thread)
            start_thread(stream);
        pthread_cond_broadcast(&stream->changed);
    }
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuCtxGetStreamPriorityRange(int *leastPriority, int *greatestPriority)
{
    *leastPriority = 0;
    *greatestPriority = -5;
    return standin_ready();
}

CUresult cuStreamCreate(CUstream *phStream, unsigned Flags)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    if (Flags != CU_STREAM_NON_BLOCKING)
        return CUDA_ERROR_NOT_SUPPORTED;
    *phStream = standin_stream_make(context);
    return CUDA_SUCCESS;
}

CUresult cuStreamCreateWithPriority(CUstream *phStream, unsigned flags, int priority)
{
    (void)priority;
    TRY(cuStreamCreate(phStream, flags));
    start_thread(*phStream); /* now, or a count of threads would take it for a leak */
    return CUDA_SUCCESS;
}

CUresult cuStreamDestroy(CUstream hStream)
{
    return resolve(&hStream);
}

CUresult cuStreamGetCtx(CUstream hStream, CUcontext *pctx)
{
    TRY(resolve(&hStream));
    *pctx = hStream->context;
    return CUDA_SUCCESS;
}

static void drain(CUstream stream)
{
    uint64_t ticket = stream->queued;
    while (stream->done < ticket)
        pthread_cond_wait(&stream->changed, &lock);
}

CUresult cuStreamSynchronize(CUstream hStream)
{
    TRY(resolve(&hStream));
    TRY(standin_unsafe());
    pthread_mutex_lock(&lock);
    drain(hStream);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuStreamQuery(CUstream hStream)
{
    TRY(resolve(&hStream));
    TRY(standin_unsafe());
    pthread_mutex_lock(&lock);
    bool captured = hStream->capturing;
    bool idle = hStream->done == hStream->queued;
    pthread_mutex_unlock(&lock);
    if (!captured)
        return idle ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
    capture_broken = true; /* in any mode */
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

static CUresult drain_context(void)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    pthread_mutex_lock(&lock);
    for (CUstream stream = streams; stream; stream = stream->next)
        if (stream->context == context)
            drain(stream);
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize(void)
{
    if (captures > 0)
        capture_broken = true; /* in any mode */
    return drain_context();
}

CUresult standin_await_idle(void)
{
    pthread_mutex_lock(&driver_lock);
    CUresult result = drain_context();
    pthread_mutex_unlock(&driver_lock);
    return result;
}

void standin_await_driver(void)
{
    pthread_mutex_lock(&driver_lock);
    pthread_mutex_unlock(&driver_lock);
}

CUresult cuEventCreate(CUevent *phEvent, unsigned Flags)
{
    (void)Flags;
    CUcontext context = NULL;
    TRY(standin_current(&context));
    *phEvent = standin_allocate(sizeof(**phEvent));
    (*phEvent)->context = context;
    return CUDA_SUCCESS;
}

CUresult cuEventDestroy(CUevent hEvent)
{
    free(hEvent);
    return CUDA_SUCCESS;
}

CUresult cuEventRecord(CUevent hEvent, CUstream hStream)
{
    TRY(resolve(&hStream));
    if (hEvent->context != hStream->context)
        return CUDA_ERROR_INVALID_HANDLE;
    pthread_mutex_lock(&lock);
    hEvent->stream = hStream;
    hEvent->ticket = hStream->queued;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

CUresult cuEventQuery(CUevent hEvent)
{
    TRY(standin_unsafe());
    pthread_mutex_lock(&lock);
    bool reached = !hEvent->stream || hEvent->stream->done >= hEvent->ticket;
    pthread_mutex_unlock(&lock);
    if (!reached)
        sched_yield(); /* the GPU is a thread, and may need the poller's processor */
    return reached ? CUDA_SUCCESS : CUDA_ERROR_NOT_READY;
}

CUresult standin_unsafe(void)
{
    TRY(standin_ready());
    if (captures == 0 || capture_mode == CU_STREAM_CAPTURE_MODE_RELAXED)
        return CUDA_SUCCESS;
    capture_broken = true;
    return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
}

CUresult cuThreadExchangeStreamCaptureMode(CUstreamCaptureMode *mode)
{
    CUstreamCaptureMode before = capture_mode;
    capture_mode = *mode;
    *mode = before;
    return standin_ready();
}

static CUresult set_capturing(CUstream stream, bool capturing)
{
    TRY(resolve(&stream));
    pthread_mutex_lock(&lock);
    stream->capturing = capturing;
    pthread_mutex_unlock(&lock);
    captures += capturing ? 1 : -1;
    return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream hStream, CUstreamCaptureMode mode)
{
    return mode == CU_STREAM_CAPTURE_MODE_GLOBAL ? set_capturing(hStream, true)
                                                 : CUDA_ERROR_NOT_SUPPORTED;
}

CUresult cuStreamEndCapture(CUstream hStream, CUgraph *phGraph)
{
    TRY(set_capturing(hStream, false));
    *phGraph = NULL;
    return atomic_exchange(&capture_broken, false) ? CUDA_ERROR_STREAM_CAPTURE_INVALIDATED
                                                   : CUDA_SUCCESS;
}

CUresult cuGraphDestroy(CUgraph hGraph)
{
    (void)hGraph;
    return CUDA_SUCCESS;
}

CUresult cuStreamIsCapturing(CUstream hStream, CUstreamCaptureStatus *captureStatus)
{
    TRY(resolve(&hStream));
    pthread_mutex_lock(&lock);
    *captureStatus =
        hStream->capturing ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
    pthread_mutex_unlock(&lock);
    return CUDA_SUCCESS;
}

/* Machine code needs a driver of its toolkit's major release. CUDA 12.N knows PTX up to 8.N. */
static CUresult check_image(const char *image)
{
    static const uint8_t fatbin[] = {0x50, 0xed, 0x55, 0xba};
    int driver = 0;
    TRY(cuDriverGetVersion(&driver));
    if (!standin_setting("STANDIN_CUDA_KERNELS", 1))
        return CUDA_ERROR_JIT_COMPILER_NOT_FOUND;
    if (memcmp(image, fatbin, sizeof(fatbin)) == 0)
        return driver / 1000 >= CUDA_VERSION / 1000 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_IMAGE;
    const char *line = strstr(image, "\n.version ");
    if (!line)
        return CUDA_ERROR_INVALID_PTX;
    int needed = 1000 * (line[10] - '0' + 4) + 10 * (line[12] - '0');
    return driver >= needed ? CUDA_SUCCESS : CUDA_ERROR_UNSUPPORTED_PTX_VERSION;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image)
{
    TRY(standin_unsafe());
    TRY(check_image(image));
    *module = (void *)kernels;
    standin_modules++;
    return standin_await_idle();
}

CUresult cuModuleGetFunction(CUfunction *hfunc, CUmodule hmod, const char *name)
{
    bool picks = strcmp(name, FAR_GPU_PICKS_KERNEL) == 0;
    *hfunc = (void *)((char *)hmod + picks);
    return picks || strcmp(name, FAR_GPU_PIECES_KERNEL) == 0 ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuLaunchKernel(CUfunction f, unsigned gridDimX, unsigned gridDimY, unsigned gridDimZ,
                        unsigned blockDimX, unsigned blockDimY, unsigned blockDimZ,
                        unsigned sharedMemBytes, CUstream hStream, void **kernelParams,
                        void **extra)
{
    bool picks = (void *)f == &kernels[PICKS];
    if ((!picks && (void *)f != kernels) || gridDimX == 0 ||
        gridDimY * gridDimZ * blockDimY * blockDimZ != 1 || blockDimX > 1024 ||
        blockDimX % 32 != 0 || sharedMemBytes != 0 || extra)
        return CUDA_ERROR_INVALID_VALUE;
    work item = {.kind = picks ? PICKS : PIECES};
    memcpy(&item.picks, kernelParams[0], picks ? sizeof(item.picks) : sizeof(item.pieces));
    const far_gpu_work *head = &item.head;
    if (head->group == 0 || head->group > FAR_GPU_GROUP_PIECES || head->group > blockDimX ||
        (!head->piece_table && head->count > FAR_GPU_INLINE_PIECES))
        standin_fault("a launch that the kernel cannot take", head->group);
    unsigned widest = standin_widest_launch;
    while (widest < gridDimX &&
           !atomic_compare_exchange_weak(&standin_widest_launch, &widest, gridDimX))
        continue;
    standin_launches += head->count > 0;
    return enqueue(hStream, &item);
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction f, void **kernelParams,
                          void **extra)
{
    for (unsigned i = 0; i < config->numAttrs; i++)
        if (config->attrs[i].id != CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION ||
            config->gridDimX % config->attrs[i].value.clusterDim.x != 0)
            return CUDA_ERROR_INVALID_CLUSTER_SIZE;
    return cuLaunchKernel(f, config->gridDimX, config->gridDimY, config->gridDimZ,
                          config->blockDimX, config->blockDimY, config->blockDimZ,
                          config->sharedMemBytes, config->hStream, kernelParams, extra);
}

CUresult cuLaunchHostFunc(CUstream hStream, CUhostFn fn, void *userData)
{
    return enqueue(hStream, &(work){.kind = FUNCTION, .function = fn, .argument = userData});
}

CUresult cuMemcpyAsync(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount, CUstream hStream)
{
    return enqueue(hStream, &(work){.kind = COPY, .to = dst, .from = src, .length = ByteCount});
}

/* Under its name in CUDA 12.8, which later headers give to another symbol. A batch has no order, so
 * this one goes backwards. */
CUresult standin_copy_batch(const CUdeviceptr *dsts, const CUdeviceptr *srcs, const size_t *sizes,
                            size_t count, const unsigned *attrs, const size_t *attrsIdxs,
                            size_t numAttrs, size_t *failIdx,
                            CUstream hStream) __asm__("cuMemcpyBatchAsync");

CUresult standin_copy_batch(const CUdeviceptr *dsts, const CUdeviceptr *srcs, const size_t *sizes,
                            size_t count, const unsigned *attrs, const size_t *attrsIdxs,
                            size_t numAttrs, size_t *failIdx, CUstream hStream)
{
    int driver = 0;
    TRY(cuDriverGetVersion(&driver));
    if (driver < 12080)
        standin_fault("this driver has no cuMemcpyBatchAsync", 0);
    *failIdx = SIZE_MAX;
    if (!hStream || numAttrs != 1 || attrsIdxs[0] != 0 || attrs[0] == 0)
        return CUDA_ERROR_INVALID_VALUE;
    for (size_t i = count; i-- > 0;)
        TRY(enqueue(hStream, &(work){.kind = COPY,
                                     .to = dsts[i],
                                     .from = srcs[i],
                                     .length = sizes[i],
                                     .follows = i + 1 < count}));
    return CUDA_SUCCESS;
}

CUresult cuMemcpyDtoDAsync(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount,
                           CUstream hStream)
{
    return cuMemcpyAsync(dstDevice, srcDevice, ByteCount, hStream);
}

CUresult cuMemcpy(CUdeviceptr dst, CUdeviceptr src, size_t ByteCount)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    TRY(cuStreamSynchronize(NULL));
    standin_move(context, dst, src, ByteCount, true);
    return CUDA_SUCCESS;
}

CUresult cuMemcpyHtoD(CUdeviceptr dstDevice, const void *srcHost, size_t ByteCount)
{
    return cuMemcpy(dstDevice, (uintptr_t)srcHost, ByteCount);
}

CUresult cuMemcpyDtoH(void *dstHost, CUdeviceptr srcDevice, size_t ByteCount)
{
    return cuMemcpy((uintptr_t)dstHost, srcDevice, ByteCount);
}

CUresult cuMemcpyDtoD(CUdeviceptr dstDevice, CUdeviceptr srcDevice, size_t ByteCount)
{
    return cuMemcpy(dstDevice, srcDevice, ByteCount);
}

CUresult cuMemsetD8(CUdeviceptr dstDevice, unsigned char uc, size_t N)
{
    void *bytes = memset(standin_allocate(N + 1), uc, N);
    CUresult result = cuMemcpyHtoD(dstDevice, bytes, N);
    free(bytes);
    return result;
}
