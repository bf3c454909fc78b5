/* A copy writes its pieces on sheets of pinned memory, and launches the kernel on each sheet as it
 * fills, so the GPU works while the host goes on. A few pieces travel within the launch itself. */
#include "base/clock.h"
#include "base/picks.h"
#include "memory/cuda/device.h"
#include "memory/gpu_copy.h"

#include <stdlib.h>
#include <string.h>

#define SHEET_PIECES 8192
#define SHEETS_AT_ONCE 8

/* From these lengths the copy engine, at a few microseconds a call, keeps up with the kernel. */
#define LONG_ON_BUS (2 * FAR_MIB)
#define LONG_ON_DEVICE (32 * FAR_MIB)

#define WARP 32U
#define NARROW_BLOCK 256U /* threads, where the GPU is free to spread the blocks */
#define WIDE_BLOCK 1024U  /* and where each block stands for a multiprocessor */
#define TILES_A_WARP 2U   /* of a narrow block: few, so that the load evens out */
#define BUS_BLOCKS 8U     /* wide ones: this many fill the bus, and more would only wait */

#define SPIN (200 * FAR_MICROSECOND)
#define NAP (20 * FAR_MICROSECOND)

typedef struct far_cuda_sheet {
    union {
        far_gpu_piece pieces[SHEET_PIECES];
        uint32_t indices[2 * FAR_GPU_MOST_PICKS];
    };
    struct far_cuda_sheet *next;
} sheet;

typedef struct far_cuda_copy {
    far_gpu_copy head;
    struct far_cuda_copy *next_idle;
    far_cuda_device *device;
    CUevent event;
    CUstream stream;
    unsigned cap;        /* multiprocessors, or 0 */
    uint64_t long_bytes; /* a block from this length goes to the copy engine */
    sheet *sheets;       /* the first is being written; none while the pieces fit `launch.few` */
    CUresult failure;    /* the first; nothing is queued after it */
    const char *failed_call;
    bool recorded;
    far_gpu_launch launch;
} job;

static job *job_of(far_gpu_copy *copy)
{
    return FAR_CONTAINER(copy, job, head);
}

static bool note(job *self, CUresult result, const char *call)
{
    if (result != CUDA_SUCCESS && self->failure == CUDA_SUCCESS) {
        self->failure = result;
        self->failed_call = call;
    }
    return result == CUDA_SUCCESS;
}

static bool enter(job *self, far_cuda_scope *scope)
{
    return far_cuda_enter(self->device->context, scope) == FAR_OK ||
           note(self, CUDA_ERROR_INVALID_CONTEXT, "cuCtxPushCurrent");
}

static far_status make_job(far_cuda_device *device, job **made)
{
    job *self = calloc(1, sizeof(*self));
    if (!self)
        return FAR_FAIL_MEMORY("a GPU copy");
    far_cuda_scope scope;
    far_status status = far_cuda_enter(device->context, &scope);
    if (status == FAR_OK) {
        status = FAR_CUDA(cuEventCreate, &self->event, CU_EVENT_DISABLE_TIMING);
        far_cuda_leave(&scope);
    }
    if (status != FAR_OK) {
        free(self);
        return status;
    }
    self->device = device;
    *made = self;
    return FAR_OK;
}

far_status far_gpu_copy_begin(const far_gpu_plan *plan, far_gpu_copy **copy)
{
    far_cuda_device *device = NULL;
    FAR_TRY(far_cuda_device_open(plan->device, &device));
    far_lock(&device->lock);
    job *self = device->idle_copies;
    if (self)
        device->idle_copies = self->next_idle;
    far_unlock(&device->lock);
    if (!self)
        FAR_TRY(make_job(device, &self));

    /* Capped copies share one stream, or together they would take more. The others take turns, so
     * that one's start covers another's tail. */
    bool capped = plan->multiprocessors < device->multiprocessors;
    self->stream =
        device->streams[capped ? 0 : atomic_fetch_add(&device->turn, 1) % FAR_CUDA_STREAMS];
    self->cap = capped ? (unsigned)plan->multiprocessors : 0;
    if (plan->crosses_bus) {
        self->cap = (unsigned)far_min(plan->multiprocessors, BUS_BLOCKS);
        self->long_bytes = LONG_ON_BUS;
    } else {
        /* Within one GPU the driver may use a kernel of its own, which knows no cap. */
        self->long_bytes = capped ? UINT64_MAX : LONG_ON_DEVICE;
    }
    self->failure = CUDA_SUCCESS;
    self->recorded = false;
    self->head = (far_gpu_copy){self->launch.few, self->launch.few + FAR_GPU_INLINE_PIECES, 0};
    *copy = &self->head;
    return FAR_OK;
}

/* Within a scope. Launches what is on the first sheet, or with none in the launch itself. */
static void launch_pieces(job *self, uint32_t count, uint64_t bytes)
{
    far_gpu_launch *arguments = &self->launch;
    if (count == 0 || self->failure != CUDA_SUCCESS)
        return;

    uint32_t tiles = (uint32_t)((bytes / count - 1) / FAR_GPU_TILE_BYTES + 1);
    uint16_t split = 0;
    while (2U << split <= tiles)
        split++;
    uint32_t group = self->cap ? (count + self->cap - 1) / self->cap
                               : TILES_A_WARP * NARROW_BLOCK / WARP >> split;
    group = (uint32_t)far_min(group, FAR_GPU_GROUP_PIECES);
    uint32_t blocks = (count + group - 1) / group;
    if (self->cap)
        blocks = (uint32_t)far_min(blocks, self->cap);

    arguments->sheet = (uintptr_t)self->sheets; /* addressing is unified */
    arguments->count = count;
    arguments->group = (uint16_t)group;
    arguments->split = split;
    void *parameters[] = {arguments};
    note(self,
         far_cuda.cuLaunchKernel(self->device->kernel, blocks, 1, 1,
                                 self->cap ? WIDE_BLOCK : NARROW_BLOCK, 1, 1, 0, self->stream,
                                 parameters, NULL),
         "cuLaunchKernel");
}

/* Within a scope. Launches the pieces that were written since the last launch. */
static void launch(job *self)
{
    const far_gpu_piece *first = self->sheets ? self->sheets->pieces : self->launch.few;
    self->launch.length = 0;
    launch_pieces(self, (uint32_t)(self->head.next - first), self->head.bytes);
}

/* Within a scope. Sheets are never freed, because that would wait for the whole GPU. */
static sheet *take_sheet(job *self)
{
    far_cuda_device *device = self->device;
    far_lock(&device->lock);
    sheet *taken = device->idle_sheets;
    if (taken)
        device->idle_sheets = taken->next;
    far_unlock(&device->lock);
    if (taken)
        return taken;

    void *memory = NULL;
    if (!note(self,
              far_cuda.cuMemHostAlloc(&memory, SHEETS_AT_ONCE * sizeof(sheet),
                                      CU_MEMHOSTALLOC_DEVICEMAP),
              "cuMemHostAlloc"))
        return NULL;
    taken = memory;
    far_lock(&device->lock);
    for (size_t i = 1; i < SHEETS_AT_ONCE; i++) {
        taken[i].next = device->idle_sheets;
        device->idle_sheets = &taken[i];
    }
    far_unlock(&device->lock);
    return taken;
}

static bool turn_sheet(job *self)
{
    far_cuda_scope scope;
    if (!enter(self, &scope))
        return false;
    if (self->sheets)
        launch(self);
    sheet *fresh = take_sheet(self);
    far_cuda_leave(&scope);
    if (!fresh)
        return false;
    self->head.next = fresh->pieces;
    self->head.end = fresh->pieces + SHEET_PIECES;
    if (self->sheets) {
        self->head.bytes = 0;
    } else {
        memcpy(fresh->pieces, self->launch.few, sizeof(self->launch.few));
        self->head.next += FAR_GPU_INLINE_PIECES;
    }
    fresh->next = self->sheets;
    self->sheets = fresh;
    return true;
}

void far_gpu_copy_add_slowly(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length)
{
    job *self = job_of(copy);
    if (self->failure != CUDA_SUCCESS)
        return;
    if (length >= self->long_bytes) {
        far_cuda_scope scope;
        if (enter(self, &scope)) {
            note(self, far_cuda.cuMemcpyAsync(to, from, length, self->stream), "cuMemcpyAsync");
            far_cuda_leave(&scope);
        }
        return;
    }
    for (uint64_t done = 0; done < length; done += FAR_GPU_PIECE_BYTES) {
        if (copy->next == copy->end && !turn_sheet(self))
            return;
        uint32_t part = (uint32_t)far_min(length - done, FAR_GPU_PIECE_BYTES);
        *copy->next++ = far_gpu_piece_make(to + done, from + done, part);
        copy->bytes += part;
    }
}

bool far_gpu_copy_pick(far_gpu_copy *copy, const far_gpu_picks *to, const far_gpu_picks *from,
                       uint32_t count, uint32_t length)
{
    job *self = job_of(copy);
    far_cuda_scope scope;
    if (!turn_sheet(self))
        return true; /* the failure shows when the copy ends */
    uint32_t *indices = self->sheets->indices;
    copy->next = self->sheets->pieces;
    if (!far_indices_copy(indices, to->indices, count, to->blocks - 1) ||
        !far_indices_copy(indices + count, from->indices, count, from->blocks - 1))
        return false;
    self->launch.length = length;
    self->launch.to = to->row;
    self->launch.from = from->row;
    if (enter(self, &scope)) {
        launch_pieces(self, count, (uint64_t)count * length);
        far_cuda_leave(&scope);
    }
    return true;
}

void far_gpu_copy_start(far_gpu_copy *copy)
{
    job *self = job_of(copy);
    far_cuda_scope scope;
    if (!enter(self, &scope))
        return;
    launch(self);
    /* After a failure too: what was queued before it must end before the copy does. */
    self->recorded = note(self, far_cuda.cuEventRecord(self->event, self->stream), "cuEventRecord");
    if (!self->recorded)
        (void)far_cuda.cuStreamSynchronize(self->stream);
    far_cuda_leave(&scope);
}

static far_status retire(job *self)
{
    far_status status = far_cuda_check(self->failure, self->failed_call);
    far_cuda_device *device = self->device;
    far_lock(&device->lock);
    while (self->sheets) {
        sheet *used = self->sheets;
        self->sheets = used->next;
        used->next = device->idle_sheets;
        device->idle_sheets = used;
    }
    self->next_idle = device->idle_copies;
    device->idle_copies = self;
    far_unlock(&device->lock);
    return status;
}

far_status far_gpu_copy_test(far_gpu_copy *copy)
{
    job *self = job_of(copy);
    far_cuda_scope scope;
    if (self->recorded && enter(self, &scope)) {
        CUresult result = far_cuda.cuEventQuery(self->event);
        far_cuda_leave(&scope);
        if (result == CUDA_ERROR_NOT_READY)
            return FAR_PENDING;
        note(self, result, "a copy on the GPU"); /* such an error has stopped the whole context */
    }
    return retire(self);
}

far_status far_gpu_copy_wait(far_gpu_copy *copy)
{
    uint64_t spin_until = far_now() + SPIN;
    far_status status = FAR_PENDING;
    while ((status = far_gpu_copy_test(copy)) == FAR_PENDING) {
        if (far_now() < spin_until)
            far_relax();
        else
            far_nap(NAP);
    }
    return status;
}
