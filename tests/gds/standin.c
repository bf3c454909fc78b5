#include "standin.h"

#include <cufile.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

enum { MOST_ENTRIES = 128, SLABS = 64, WORKERS = 2, PAGE = 4096, FILES = 4096 };

#ifndef STANDIN_CUDA_12_0
#define STANDIN_CUDA_12_0 0
#endif

#define RULE(condition, text) ((condition) ? (void)0 : broken(text))
#define RESULT(code) ((CUfileError_t){(code), CUDA_SUCCESS})

typedef struct file {
    bool open;
    bool direct;
    int given;
    int descriptor; /* without O_DIRECT */
    unsigned users;
} file;

typedef struct buffer {
    const char *base;
    size_t length;
    unsigned users;
} buffer;

typedef struct batch_entry {
    enum { UNUSED, QUEUED, RUNNING, ENDED } state;
    struct batch_entry *next;
    CUfileIOParams_t wanted;
    CUcontext context; /* null for host memory */
    buffer *buffer;
    CUfileIOEvents_t event;
} entry;

typedef struct batch {
    unsigned size;
    unsigned used; /* entries that have not been reported */
    bool cancelled;
    bool stopped; /* by a cancel that succeeded */
    entry entries[MOST_ENTRIES];
} batch;

standin_controls standin_cufile;
static standin_faults *const faults = &standin_cufile.faults;
static standin_counts *const counts = &standin_cufile.counts;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t queued = PTHREAD_COND_INITIALIZER;
static pthread_cond_t ended = PTHREAD_COND_INITIALIZER;
static _Atomic bool opened;
static file files[FILES];
static void *buffers;
static entry *queue;
static entry **queue_end = &queue;
static unsigned slabs_taken;

static _Noreturn void broken(const char *rule)
{
    fprintf(stderr, "stand-in cuFile: %s\n", rule);
    abort();
}

static int setting(const char *name)
{
    const char *text = getenv(name);
    return text ? (int)strtol(text, NULL, 10) : 0;
}

static bool count_down(_Atomic int *failures)
{
    int left = *failures;
    while (left > 0 && !atomic_compare_exchange_weak(failures, &left, left - 1))
        continue;
    return left > 0;
}

static void enter(void)
{
    RULE(opened, "the driver is not open");
    pthread_mutex_lock(&lock);
}

static CUfileError_t leave(CUfileOpError code)
{
    pthread_mutex_unlock(&lock);
    return RESULT(code);
}

/* ---- Files and buffers ---- */

static CUcontext context_for(const void *memory)
{
    unsigned type = 0;
    CUcontext context = NULL;
    cuPointerGetAttributes(1, &(CUpointer_attribute){CU_POINTER_ATTRIBUTE_MEMORY_TYPE},
                           &(void *){&type}, (uintptr_t)memory);
    if (type == CU_MEMORYTYPE_DEVICE)
        RULE(cuCtxGetCurrent(&context) == CUDA_SUCCESS && context, "GPU memory needs a context");
    RULE(context || !STANDIN_CUDA_12_0, "host memory needs CUDA 12.2");
    return context;
}

/* cuFile 1.15 aborts on a range that leaves its allocation, even into one mapped right after it. */
static void check_one_allocation(const void *memory, size_t length)
{
    CUdeviceptr base = 0;
    size_t size = 0;
    if (context_for(memory))
        RULE(cuMemGetAddressRange(&base, &size, (uintptr_t)memory) == CUDA_SUCCESS &&
                 (uintptr_t)memory + length <= base + size,
             "a range leaves its allocation");
}

CUfileError_t cuFileHandleRegister(CUfileHandle_t *fh, CUfileDescr_t *descr)
{
    enter();
    RULE(descr->type == CU_FILE_HANDLE_TYPE_OPAQUE_FD && !descr->fs_ops, "not a descriptor");
    int given = descr->handle.fd;
    if (faults->refuse_files || given >= FILES)
        return leave(CU_FILE_IO_NOT_SUPPORTED);
    if (STANDIN_CUDA_12_0 && !(fcntl(given, F_GETFL) & O_DIRECT))
        return leave(CU_FILE_INVALID_FILE_OPEN_FLAG);
    if (files[given].open)
        return leave(CU_FILE_HANDLE_ALREADY_REGISTERED);
    char link[32];
    snprintf(link, sizeof link, "/proc/self/fd/%d", given);
    int descriptor = open(link, (fcntl(given, F_GETFL) & O_ACCMODE) | O_CLOEXEC);
    if (descriptor < 0)
        return leave(CU_FILE_GETNEWFD_FAILED);
    files[given] = (file){.open = true,
                          .direct = fcntl(given, F_GETFL) & O_DIRECT,
                          .given = given,
                          .descriptor = descriptor};
    *fh = &files[given];
    counts->files++;
    return leave(CU_FILE_SUCCESS);
}

void cuFileHandleDeregister(CUfileHandle_t fh)
{
    file *self = fh;
    enter();
    RULE(self->open && !self->users, "a file is deregistered twice, or during its I/O");
    RULE(fcntl(self->given, F_GETFD) >= 0, "a descriptor was closed before its handle");
    close(self->descriptor);
    self->open = false;
    counts->files--;
    leave(CU_FILE_SUCCESS);
}

static int by_base(const void *left, const void *right)
{
    uintptr_t a = (uintptr_t)((const buffer *)left)->base;
    uintptr_t b = (uintptr_t)((const buffer *)right)->base;
    return (a > b) - (a < b);
}

static buffer *find_buffer(const void *base)
{
    buffer **found = tfind(&(buffer){.base = base}, &buffers, by_base);
    return found ? *found : NULL;
}

CUfileError_t cuFileBufRegister(const void *bufPtr_base, size_t length, int flags)
{
    check_one_allocation(bufPtr_base, length);
    enter();
    RULE(length && !flags, "a buffer is empty, or has flags");
    if (faults->refuse_buffers)
        return leave(CU_FILE_GPU_MEMORY_PINNING_FAILED);
    if (find_buffer(bufPtr_base))
        return leave(CU_FILE_MEMORY_ALREADY_REGISTERED);
    buffer *made = malloc(sizeof *made);
    RULE(made, "out of memory");
    *made = (buffer){bufPtr_base, length, 0};
    RULE(tsearch(made, &buffers, by_base), "out of memory");
    counts->buffers++;
    return leave(CU_FILE_SUCCESS);
}

CUfileError_t cuFileBufDeregister(const void *bufPtr_base)
{
    (void)context_for(bufPtr_base);
    enter();
    buffer *found = find_buffer(bufPtr_base);
    RULE(found && !found->users, "a buffer is deregistered twice, or during its I/O");
    tdelete(found, &buffers, by_base);
    free(found);
    counts->buffers--;
    return leave(CU_FILE_SUCCESS);
}

/* ---- Entries ---- */

/* These two are called under the lock. */
static void admit(entry *self, const CUfileIOParams_t *wanted)
{
    file *target = wanted->fh;
    size_t size = wanted->u.batch.size;
    RULE(wanted->mode == CUFILE_BATCH && size, "an entry is malformed");
    RULE(target >= files && target < files + FILES && target->open, "a file is not registered");
    *self = (entry){.state = QUEUED,
                    .wanted = *wanted,
                    .context = context_for(wanted->u.batch.devPtr_base),
                    .buffer = find_buffer(wanted->u.batch.devPtr_base),
                    .event.cookie = wanted->cookie};
    uintptr_t address = (uintptr_t)wanted->u.batch.devPtr_base;
    RULE(self->context || !target->direct || address % 4 == 0, "host memory is not aligned");
    check_one_allocation(wanted->u.batch.devPtr_base, (size_t)wanted->u.batch.devPtr_offset + size);
    target->users++;
    if (self->buffer) {
        RULE((size_t)wanted->u.batch.devPtr_offset + size <= self->buffer->length,
             "an entry reaches past its registered buffer");
        self->buffer->users++;
    }
    counts->unregistered += !self->buffer;
    counts->unfinished++;
    counts->partial_page_writes +=
        wanted->opcode == CUFILE_WRITE && ((size_t)wanted->u.batch.file_offset | size) % PAGE;
    if (size > counts->longest_entry)
        counts->longest_entry = size;
}

static void finish(entry *self, CUfileStatus_t status, ssize_t result)
{
    ((file *)self->wanted.fh)->users--;
    if (self->buffer)
        self->buffer->users--;
    self->state = ENDED;
    self->event.status = status;
    self->event.ret = (size_t)result;
    counts->unfinished--;
    pthread_cond_broadcast(&ended);
}

static ssize_t move(const entry *self, size_t size)
{
    int descriptor = ((const file *)self->wanted.fh)->descriptor;
    off_t offset = self->wanted.u.batch.file_offset;
    char *memory = (char *)self->wanted.u.batch.devPtr_base + self->wanted.u.batch.devPtr_offset;
    bool write = self->wanted.opcode == CUFILE_WRITE;
    char *host = self->context ? malloc(size) : memory;
    RULE(host, "out of memory");
    if (self->context && write)
        RULE(cuMemcpyDtoH(host, (uintptr_t)memory, size) == CUDA_SUCCESS, "a copy failed");
    ssize_t result =
        write ? pwrite(descriptor, host, size, offset) : pread(descriptor, host, size, offset);
    result = result < 0 ? -errno : result;
    if (self->context && !write && result > 0)
        RULE(cuMemcpyHtoD((uintptr_t)memory, host, (size_t)result) == CUDA_SUCCESS,
             "a copy failed");
    if (self->context)
        free(host);
    return result;
}

/* Called with the lock, which it lets go of meanwhile. */
static void carry_out(entry *self)
{
    size_t size = self->wanted.u.batch.size;
    uint64_t into = faults->fault_at - (uint64_t)self->wanted.u.batch.file_offset;
    standin_fault fault = into < size ? faults->fault : FAULT_NONE;
    const ssize_t false_results[] = {
        [FAULT_ERRNO] = -EIO,
        [FAULT_CODE] = -CU_FILE_INTERNAL_ERROR,
        [FAULT_NEGATIVE] = -ENOSPC,
        [FAULT_SILENT] = (ssize_t)size,
        [FAULT_EXCESS] = (ssize_t)size + 1,
    };
    self->state = RUNNING;
    pthread_mutex_unlock(&lock);
    ssize_t result = fault == FAULT_NONE    ? move(self, size)
                     : fault == FAULT_SHORT ? move(self, size < PAGE ? size : PAGE)
                                            : false_results[fault];
    pthread_mutex_lock(&lock);
    bool failed = fault == FAULT_SILENT || (result < 0 && fault != FAULT_NEGATIVE);
    finish(self, failed ? CUFILE_FAILED : CUFILE_COMPLETE, result);
}

static void await_release(void)
{
    while (faults->hold) {
        pthread_mutex_unlock(&lock);
        usleep(200);
        pthread_mutex_lock(&lock);
    }
}

static ssize_t call(CUfileOpcode_t opcode, CUfileHandle_t fh, const void *base, size_t size,
                    off_t file_offset, off_t base_offset)
{
    entry self;
    enter();
    admit(&self,
          &(CUfileIOParams_t){
              CUFILE_BATCH, {{(void *)base, file_offset, base_offset, size}}, fh, opcode, NULL});
    counts->blocking_calls++;
    await_release();
    carry_out(&self);
    leave(CU_FILE_SUCCESS);
    cuCtxSetCurrent(NULL); /* as cuFile's unpaired pops may */
    ssize_t result = (ssize_t)self.event.ret;
    if (result >= 0 && self.event.status == CUFILE_FAILED)
        result = -EIO;
    if (result >= 0 || result < -CUFILEOP_BASE_ERR)
        return result;
    errno = (int)-result;
    return -1;
}

ssize_t cuFileRead(CUfileHandle_t fh, void *bufPtr_base, size_t size, off_t file_offset,
                   off_t bufPtr_offset)
{
    return call(CUFILE_READ, fh, bufPtr_base, size, file_offset, bufPtr_offset);
}

ssize_t cuFileWrite(CUfileHandle_t fh, const void *bufPtr_base, size_t size, off_t file_offset,
                    off_t bufPtr_offset)
{
    return call(CUFILE_WRITE, fh, bufPtr_base, size, file_offset, bufPtr_offset);
}

/* ---- Batches ---- */

static void unqueue(entry **at)
{
    *at = (*at)->next;
    if (!*at)
        queue_end = at;
}

static void *work(void *unused)
{
    pthread_mutex_lock(&lock);
    for (;;) {
        await_release();
        entry *self = queue;
        if (!self) {
            pthread_cond_wait(&queued, &lock);
            continue;
        }
        unqueue(&queue);
        cuCtxSetCurrent(self->context);
        carry_out(self);
    }
    return unused;
}

CUfileError_t cuFileBatchIOSetUp(CUfileBatchHandle_t *batch_idp, unsigned nr)
{
    RULE(opened, "the driver is not open");
    if (!nr || nr > MOST_ENTRIES || count_down(&faults->failing_setups))
        return RESULT(CU_FILE_INTERNAL_ERROR);
    batch *made = calloc(1, sizeof *made);
    RULE(made, "out of memory");
    made->size = nr;
    *batch_idp = made;
    counts->setups++;
    counts->batches++;
    return RESULT(CU_FILE_SUCCESS);
}

CUfileError_t cuFileBatchIOSubmit(CUfileBatchHandle_t batch_idp, unsigned nr,
                                  CUfileIOParams_t *iocbp, unsigned int flags)
{
    static _Thread_local bool has_submitted;
    batch *self = batch_idp;
    enter();
    RULE(!self->cancelled, "a cancelled batch is used again");
    RULE(!self->used, "a batch is submitted before all of its events were taken");
    RULE(nr && nr <= self->size && !flags, "a batch is empty, too large, or has flags");
    bool fails = count_down(&faults->failing_submits);
    for (; self->used < (fails ? nr / 2 : nr); self->used++) {
        entry *added = &self->entries[self->used];
        admit(added, &iocbp[self->used]);
        RULE(added->context, "host memory in a batch may move wrongly, or crash a poll");
        slabs_taken++;
        *queue_end = added;
        queue_end = &added->next;
    }
    RULE(slabs_taken <= SLABS || setting("STANDIN_CUFILE_DMA"),
         "a submit waits for ever for a slab");
    counts->entries += nr;
    counts->submitters += !has_submitted;
    has_submitted = true;
    if (nr > counts->widest_batch)
        counts->widest_batch = nr;
    pthread_cond_broadcast(&queued);
    return leave(fails ? CU_FILE_BATCH_SUBMIT_FAILED : CU_FILE_SUCCESS);
}

static void forget(batch *self, entry *reported)
{
    reported->state = UNUSED;
    slabs_taken--;
    self->used--;
}

/* Events come in the opposite order of their entries. */
CUfileError_t cuFileBatchIOGetStatus(CUfileBatchHandle_t batch_idp, unsigned min_nr, unsigned *nr,
                                     CUfileIOEvents_t *iocbp, struct timespec *timeout)
{
    batch *self = batch_idp;
    enter();
    RULE(timeout && !timeout->tv_sec && !timeout->tv_nsec && !min_nr, "a poll could block");
    unsigned given = 0;
    for (unsigned i = self->size; i-- > 0 && given < *nr;)
        if (self->entries[i].state == ENDED) {
            iocbp[given++] = self->entries[i].event;
            forget(self, &self->entries[i]);
        }
    *nr = given;
    bool loses_them = given && count_down(&faults->failing_polls);
    return leave(loses_them ? CU_FILE_INTERNAL_ERROR : CU_FILE_SUCCESS);
}

static void drain(batch *self)
{
    for (unsigned i = 0; i < self->size; i++) {
        while (self->entries[i].state == RUNNING)
            pthread_cond_wait(&ended, &lock);
        if (self->entries[i].state == ENDED)
            forget(self, &self->entries[i]);
    }
}

CUfileError_t cuFileBatchIOCancel(CUfileBatchHandle_t batch_idp)
{
    batch *self = batch_idp;
    standin_cancel manner = faults->cancel;
    enter();
    counts->cancels += !self->cancelled;
    self->cancelled = true;
    if (manner == CANCEL_FAILS)
        return leave(CU_FILE_INTERNAL_ERROR);
    for (entry **at = &queue; *at;) {
        entry *each = *at;
        if (each < self->entries || each >= self->entries + MOST_ENTRIES) {
            at = &each->next;
            continue;
        }
        unqueue(at);
        finish(each, CUFILE_CANCELED, 0);
    }
    self->stopped = true;
    if (manner == CANCEL_SWALLOWS)
        drain(self);
    return leave(CU_FILE_SUCCESS);
}

void cuFileBatchIODestroy(CUfileBatchHandle_t batch_idp)
{
    batch *self = batch_idp;
    enter();
    RULE(!self->used || self->stopped, "a batch is destroyed before it has drained");
    drain(self);
    counts->batches--;
    leave(CU_FILE_SUCCESS);
    free(self);
}

/* ---- The driver ---- */

#if !STANDIN_CUDA_12_0
/* NOLINTNEXTLINE(readability-redundant-declaration): old headers lack it */
CUfileError_t cuFileGetVersion(int *version);

CUfileError_t cuFileGetVersion(int *version)
{
    *version = setting("STANDIN_CUFILE_VERSION") ? setting("STANDIN_CUFILE_VERSION") : 10;
    return RESULT(CU_FILE_SUCCESS);
}
#endif

CUfileError_t cuFileDriverOpen(void)
{
    if (setting("STANDIN_CUFILE_BROKEN") || cuInit(0) != CUDA_SUCCESS)
        return RESULT(CU_FILE_DRIVER_NOT_INITIALIZED);
    if (atomic_exchange(&opened, true))
        return RESULT(CU_FILE_SUCCESS);
    for (int i = 0; i < WORKERS; i++) {
        pthread_t thread;
        RULE(pthread_create(&thread, NULL, work, NULL) == 0, "a thread did not start");
        pthread_detach(thread);
    }
    return RESULT(CU_FILE_SUCCESS);
}

CUfileError_t cuFileDriverGetProperties(CUfileDrvProps_t *props)
{
    *props = (CUfileDrvProps_t){.max_batch_io_size = MOST_ENTRIES};
    if (setting("STANDIN_CUFILE_DMA"))
        props->nvfs.dstatusflags = (unsigned)setting("STANDIN_CUFILE_DMA");
    else
        props->nvfs.dcontrolflags = 1U << CU_FILE_ALLOW_COMPAT_MODE;
    return RESULT(opened ? CU_FILE_SUCCESS : CU_FILE_DRIVER_NOT_INITIALIZED);
}
