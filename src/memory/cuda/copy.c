/* A copy writes its pieces into piece tables in pinned memory, and submits each table to the GPU as
 * it fills, so the GPU works while the host continues. A copy with few pieces passes them in the
 * launch's parameter instead.
 *
 * A kernel moves a short piece in nanoseconds, but takes multiprocessors from the program. The copy
 * engine takes none, but costs the host half a microsecond for each piece. */
#include "memory/cuda/device.h"
#include "memory/gpu_copy.h"
#include "util/picks.h"

#include <stdlib.h>
#include <string.h>

/* While a model runs, a launch may wait a millisecond for its multiprocessors, so the tables are
 * large enough to keep launches few. */
#define SMALL_TABLE_PIECES 8192U
#define LARGE_TABLE_PIECES 32768U

/* From these piece lengths on, the copy engine keeps up with a kernel. Without the driver's batch
 * call, submitting a piece to the copy engine takes six times as long. */
#define LONG_ON_PCIE (64 * FAR_KIB)
#define LONG_ON_NVLINK FAR_MIB
#define LONG_ON_DEVICE (32 * FAR_MIB)
#define UNBATCHED_FACTOR 4
/* On a contended GPU the copy engine takes pieces from this length on. It is slower than a kernel,
 * but does not disturb the model. */
#define LONG_IF_CONTENDED (2 * FAR_KIB)

#define BATCH 128         /* pieces; the engine runs one batch while the host fills the next */
#define FEW_PIECES 4      /* So few pieces are not worth loading the kernels for. */
#define MANY_PIECES 1024U /* More pieces than this are worth waiting for the kernels to load. */

#define NARROW_BLOCK 256U /* threads in a block, if the GPU is free to spread the blocks */
#define WIDE_BLOCK 1024U  /* threads in a block, if each block stands for a multiprocessor */

/* A narrow block takes about this many bytes, in at most this many pieces, so that the load evens
 * out. */
#define NARROW_BYTES (64 * FAR_KIB)
#define NARROW_PIECES 32U

/* This many wide blocks saturate a link, even while a model keeps the GPU's memory busy. */
#define PCIE_BLOCKS 4U
#define NVLINK_BLOCKS 16U

/* The bytes that each has on PCIe. A store takes a load's time more to be confirmed, and both take
 * longer where each tile is in a page of its own. */
#define INWARD_IN_FLIGHT_BYTES (40U << 10)
#define OUTWARD_IN_FLIGHT_BYTES (48U << 10)
#define SCATTERED_INWARD_IN_FLIGHT_BYTES (56U << 10)
#define SCATTERED_OUTWARD_IN_FLIGHT_BYTES (72U << 10)

typedef struct far_cuda_piece_table {
    struct far_cuda_piece_table *next;
    bool large;
    far_gpu_piece pieces[];
} piece_table;

_Static_assert(2 * sizeof(uint32_t) * FAR_GPU_MOST_PICKS <=
                   LARGE_TABLE_PIECES * sizeof(far_gpu_piece),
               "a large piece table holds the indices of the most picks");
_Static_assert(sizeof(far_gpu_picks_launch) <= 4096, "a launch has room for its parameter");

typedef struct far_cuda_copy {
    far_gpu_copy head;
    struct far_cuda_copy *next_idle;
    far_cuda_device *device;
    far_gpu_plan plan;
    CUevent event;
    CUstream stream;
    unsigned cap;         /* the most multiprocessors to use, or 0 for no limit */
    uint64_t long_bytes;  /* a block from this length goes to the copy engine */
    piece_table *tables;  /* The first is being filled. Null while the pieces fit inline. */
    far_gpu_piece *first; /* the first piece that has not been submitted */
    CUresult failure;     /* the first error; no copy is queued after it */
    const char *failed_call;
    bool recorded;
    far_gpu_pieces_launch launch;

    /* For the copy engine. */
    size_t batched;
    CUdeviceptr to[BATCH];
    CUdeviceptr from[BATCH];
    size_t lengths[BATCH];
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
    FAR_CUDA_SCOPE(scope);
    FAR_TRY(far_cuda_enter(device->context, &scope));
    job *self = calloc(1, sizeof(*self));
    if (!self)
        return FAR_FAIL_MEMORY("a GPU copy");
    far_status status = FAR_CUDA(cuEventCreate, &self->event, CU_EVENT_DISABLE_TIMING);
    if (status != FAR_OK) {
        free(self);
        return status;
    }
    self->device = device;
    *made = self;
    return FAR_OK;
}

static uint64_t long_bytes_of(const far_gpu_plan *plan, bool capped)
{
    /* Within one GPU the driver may copy with a kernel of its own, which ignores the cap. */
    if (plan->link == FAR_GPU_LINK_NONE)
        return capped ? UINT64_MAX : LONG_ON_DEVICE;
    uint64_t bytes = plan->link == FAR_GPU_LINK_NVLINK ? LONG_ON_NVLINK : LONG_ON_PCIE;
    return far_cuda.copy_batch ? bytes : UNBATCHED_FACTOR * bytes;
}

/* Copies with a cap on multiprocessors share one stream. Bulk copies over a link have one stream
 * for each direction. The other copies rotate through several streams, so that the start of one
 * overlaps the tail of another. */
static CUstream stream_of(far_cuda_device *device, const far_gpu_plan *plan, bool capped)
{
    if (capped)
        return device->streams[0];
    if (plan->link != FAR_GPU_LINK_NONE && !plan->urgent)
        return device->streams[plan->outward ? FAR_STREAM_OUTWARD : FAR_STREAM_INWARD];
    return device->streams[atomic_fetch_add(&device->turn, 1) % FAR_STREAMS_IN_TURN];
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

    bool capped = plan->multiprocessors < device->multiprocessors;
    self->plan = *plan;
    self->stream = stream_of(device, plan, capped);
    self->long_bytes = long_bytes_of(plan, capped);
    self->cap = capped ? (unsigned)plan->multiprocessors : 0;
    if (plan->link != FAR_GPU_LINK_NONE)
        self->cap = (unsigned)far_min(
            plan->multiprocessors, plan->link == FAR_GPU_LINK_PCIE ? PCIE_BLOCKS : NVLINK_BLOCKS);
    self->first = self->launch.inline_pieces;
    self->batched = 0;
    self->failure = CUDA_SUCCESS;
    self->recorded = false;
    self->head = (far_gpu_copy){self->launch.inline_pieces,
                                self->launch.inline_pieces + FAR_GPU_INLINE_PIECES, 0};
    *copy = &self->head;
    return FAR_OK;
}

/* ---- The copy engine, within a scope ---- */

static void flush_batch(job *self)
{
    enum { IN_STREAM_ORDER = 1, OVERLAP_WITH_COMPUTE = 1 };
    far_cuda_copy_attributes attributes = {IN_STREAM_ORDER, .flags = OVERLAP_WITH_COMPUTE};
    size_t count = self->batched;
    size_t first = 0;
    size_t failed = 0;
    self->batched = 0;
    if (count > 1 && far_cuda.copy_batch && self->failure == CUDA_SUCCESS) {
        note(self,
             far_cuda.copy_batch(self->to, self->from, self->lengths, count, &attributes, &first, 1,
                                 &failed, self->stream),
             "cuMemcpyBatchAsync");
        return;
    }
    for (size_t i = 0; i < count && self->failure == CUDA_SUCCESS; i++)
        note(self,
             far_cuda.cuMemcpyAsync(self->to[i], self->from[i], self->lengths[i], self->stream),
             "cuMemcpyAsync");
}

static void add_to_batch(job *self, uint64_t to, uint64_t from, uint64_t length)
{
    if (self->batched == BATCH)
        flush_batch(self);
    self->to[self->batched] = to;
    self->from[self->batched] = from;
    self->lengths[self->batched++] = length;
}

static void batch_piece(job *self, far_gpu_piece piece)
{
    if (far_gpu_piece_length(piece))
        add_to_batch(self, far_gpu_piece_address(piece.to), far_gpu_piece_address(piece.from),
                     far_gpu_piece_length(piece));
}

/* ---- The kernels, within a scope ---- */

static bool has_kernels(job *self, uint32_t count)
{
    far_cuda_device *device = self->device;
    far_cuda_kernels state = atomic_load(&device->kernels);
    if (state >= FAR_KERNELS_LOADED)
        return state == FAR_KERNELS_LOADED;
    if (count <= FEW_PIECES)
        return false;
    if (!self->plan.urgent || count > MANY_PIECES)
        return far_cuda_kernels_load(device);
    state = FAR_KERNELS_ABSENT;
    atomic_compare_exchange_strong(&device->kernels, &state, FAR_KERNELS_WANTED);
    return false;
}

static bool suits_kernel(job *self, uint32_t count, uint64_t mean)
{
    if (mean >= self->long_bytes || !has_kernels(self, count))
        return false;
    return !self->plan.foreign || (mean < LONG_IF_CONTENDED && count > FEW_PIECES) ||
           !far_cuda_is_contended(self->device);
}

static uint32_t in_flight_bytes_of(const far_gpu_plan *plan, bool scattered)
{
    if (plan->link != FAR_GPU_LINK_PCIE)
        return 0;
    if (scattered)
        return plan->outward ? SCATTERED_OUTWARD_IN_FLIGHT_BYTES : SCATTERED_INWARD_IN_FLIGHT_BYTES;
    return plan->outward ? OUTWARD_IN_FLIGHT_BYTES : INWARD_IN_FLIGHT_BYTES;
}

/* `work` is the first member of the kernel's parameter. The caller has set its piece table and its
 * count. */
static void launch_kernel(job *self, CUfunction kernel, far_gpu_work *work, uint64_t mean)
{
    uint32_t tiles = (uint32_t)((mean - 1) / FAR_GPU_TILE_BYTES + 1);
    work->split = 0;
    while (2U << work->split <= tiles)
        work->split++;
    uint64_t group = self->cap ? (work->count + self->cap - 1) / self->cap
                               : far_min(NARROW_BYTES / mean, NARROW_PIECES);
    work->group = (uint16_t)far_min(group, FAR_GPU_GROUP_PIECES);
    work->outward = self->plan.outward;
    work->in_flight_bytes = in_flight_bytes_of(&self->plan, tiles == 1);
    uint32_t blocks = (work->count + work->group - 1) / work->group;
    if (self->cap)
        blocks = (uint32_t)far_min(blocks, self->cap);

    /* Matrix kernels take multiprocessors in pairs, so two blocks in different pairs would keep
     * four multiprocessors from them. */
    CUlaunchAttribute pairs = {.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION,
                               .value.clusterDim = {2, 1, 1}};
    CUlaunchConfig shape = {.gridDimX = blocks,
                            .gridDimY = 1,
                            .gridDimZ = 1,
                            .blockDimX = self->cap ? WIDE_BLOCK : NARROW_BLOCK,
                            .blockDimY = 1,
                            .blockDimZ = 1,
                            .hStream = self->stream,
                            .attrs = &pairs,
                            .numAttrs = self->cap && blocks % 2 == 0 && self->device->clusters};
    void *parameters[] = {work};
    if (self->failure == CUDA_SUCCESS)
        note(self, far_cuda.cuLaunchKernelEx(&shape, kernel, parameters, NULL), "cuLaunchKernelEx");
}

/* Submits the pieces that were written since the last call, and flushes the copy engine's batch. */
static void submit_pieces(job *self)
{
    far_gpu_piece *first = self->first;
    uint32_t count = (uint32_t)(self->head.next - first);
    uint64_t mean = count ? self->head.bytes / count : 0;
    if (count && suits_kernel(self, count, mean)) {
        self->launch.work.piece_table =
            self->tables ? (uintptr_t)first : 0; /* Addressing is unified. */
        self->launch.work.count = count;
        launch_kernel(self, self->device->copy_pieces, &self->launch.work, mean);
    } else {
        for (uint32_t i = 0; i < count; i++)
            batch_piece(self, first[i]);
    }
    flush_batch(self);
    if (!self->tables)
        self->head.next = first; /* A launch takes a copy of its parameter. */
    self->first = self->head.next;
    self->head.bytes = 0;
}

/* ---- Piece tables ---- */

static uint32_t table_capacity(bool large)
{
    return large ? LARGE_TABLE_PIECES : SMALL_TABLE_PIECES;
}

/* Call this within a scope. Piece tables are never freed, because freeing would wait for the whole
 * GPU. */
static piece_table *take_table(job *self, bool large)
{
    far_cuda_device *device = self->device;
    far_lock(&device->lock);
    piece_table *taken = device->idle_tables[large];
    if (taken)
        device->idle_tables[large] = taken->next;
    far_unlock(&device->lock);
    if (!taken) {
        /* One allocation makes about 1 MiB of tables. */
        size_t bytes = sizeof(piece_table) + table_capacity(large) * sizeof(far_gpu_piece);
        size_t count = 2 * LARGE_TABLE_PIECES / table_capacity(large);
        void *memory = NULL;
        if (!note(self, far_cuda.cuMemHostAlloc(&memory, count * bytes, CU_MEMHOSTALLOC_DEVICEMAP),
                  "cuMemHostAlloc"))
            return NULL;
        far_lock(&device->lock);
        for (size_t i = 0; i < count; i++) {
            if (taken)
                device->idle_tables[large] = taken;
            taken = far_pointer((uintptr_t)memory + i * bytes);
            *taken = (piece_table){device->idle_tables[large], large};
        }
        far_unlock(&device->lock);
    }
    taken->next = self->tables;
    self->tables = taken;
    return taken;
}

static bool next_table(job *self)
{
    FAR_CUDA_SCOPE(scope);
    if (!enter(self, &scope))
        return false;
    bool inline_full = !self->tables;
    if (!inline_full)
        submit_pieces(self);
    /* Within one GPU a launch starts quickly, and the host fills the next table meanwhile, so small
     * tables are used there. */
    bool large = self->plan.link != FAR_GPU_LINK_NONE && self->plan.pieces > SMALL_TABLE_PIECES;
    piece_table *fresh = take_table(self, large);
    if (!fresh)
        return false;
    self->first = self->head.next = fresh->pieces;
    self->head.end = fresh->pieces + table_capacity(large);
    if (inline_full) {
        memcpy(fresh->pieces, self->launch.inline_pieces, sizeof(self->launch.inline_pieces));
        self->head.next += FAR_GPU_INLINE_PIECES;
    }
    return true;
}

void far_gpu_copy_add_slowly(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length)
{
    job *self = job_of(copy);
    if (self->failure != CUDA_SUCCESS)
        return;
    bool has_few = self->plan.pieces <= FEW_PIECES && length > FAR_GPU_PIECE_BYTES;
    if (length >= self->long_bytes ||
        (has_few && atomic_load(&self->device->kernels) != FAR_KERNELS_LOADED)) {
        FAR_CUDA_SCOPE(scope);
        if (enter(self, &scope))
            add_to_batch(self, to, from, length);
        return;
    }
    for (uint64_t done = 0; done < length; done += FAR_GPU_PIECE_BYTES) {
        if (copy->next == copy->end && !next_table(self))
            return;
        uint32_t part = (uint32_t)far_min(length - done, FAR_GPU_PIECE_BYTES);
        *copy->next++ = far_gpu_piece_make(to + done, from + done, part);
        copy->bytes += part;
    }
}

void far_gpu_copy_add_in_order(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length)
{
    job *self = job_of(copy);
    FAR_CUDA_SCOPE(scope);
    if (!enter(self, &scope))
        return;
    submit_pieces(self);
    add_to_batch(self, to, from, length);
    flush_batch(self);
}

static void place_runs(far_gpu_picks_launch *launch, far_gpu_runs *runs, uint32_t place,
                       const far_gpu_picks *picks)
{
    *runs = picks->runs;
    runs->place = place;
    memcpy(launch->addresses + place, picks->addresses, runs->count * sizeof(uint64_t));
}

bool far_gpu_copy_pick(far_gpu_copy *copy, const far_gpu_picks *to, const far_gpu_picks *from,
                       uint32_t count, uint32_t length)
{
    job *self = job_of(copy);
    FAR_CUDA_SCOPE(scope);
    piece_table *taken =
        enter(self, &scope) ? take_table(self, count > 2 * SMALL_TABLE_PIECES) : NULL;
    if (!taken)
        return true; /* The failure is reported when the copy ends. */
    uint32_t *indices = (void *)taken->pieces;
    if (!far_indices_stream(indices, to->indices, count, to->last_index) ||
        !far_indices_stream(indices + count, from->indices, count, from->last_index))
        return false;
    far_gpu_picks_launch launch;
    launch.work = (far_gpu_work){.piece_table = (uintptr_t)indices, .count = count};
    launch.length = length;
    place_runs(&launch, &launch.to, 0, to);
    place_runs(&launch, &launch.from, to->runs.count, from);
    if (suits_kernel(self, count, length))
        launch_kernel(self, self->device->copy_picks, &launch.work, length);
    else
        for (uint32_t i = 0; i < count; i++)
            batch_piece(self, far_gpu_piece_pick(&launch, indices[i], indices[count + i]));
    return true;
}

/* ---- Ending ---- */

void far_gpu_copy_start(far_gpu_copy *copy)
{
    job *self = job_of(copy);
    FAR_CUDA_SCOPE(scope);
    if (!enter(self, &scope))
        return;
    submit_pieces(self);
    /* The event is recorded even after a failure, because the work that was queued earlier must end
     * before the copy does. */
    self->recorded = note(self, far_cuda.cuEventRecord(self->event, self->stream), "cuEventRecord");
    if (!self->recorded)
        (void)far_cuda.cuStreamSynchronize(self->stream);
}

static far_status retire(job *self)
{
    far_status status = far_cuda_check(self->failure, self->failed_call);
    far_cuda_device *device = self->device;
    far_lock(&device->lock);
    while (self->tables) {
        piece_table *used = self->tables;
        self->tables = used->next;
        used->next = device->idle_tables[used->large];
        device->idle_tables[used->large] = used;
    }
    self->next_idle = device->idle_copies;
    device->idle_copies = self;
    far_unlock(&device->lock);
    return status;
}

far_status far_gpu_copy_test(far_gpu_copy *copy)
{
    job *self = job_of(copy);
    FAR_CUDA_SCOPE(scope);
    if (self->recorded && enter(self, &scope)) {
        CUresult result = far_cuda.cuEventQuery(self->event);
        far_cuda_leave(&scope);
        if (result == CUDA_ERROR_NOT_READY)
            return FAR_PENDING;
        note(self, result, "a copy on the GPU"); /* Such an error has stopped the whole context. */
    }
    return retire(self);
}
