/* Device memory, pinned host memory, and both ways of sharing between processes. */
#include "standin.h"

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#define CAPACITY ((size_t)16 << 30)

/* What a CUmemGenericAllocationHandle points at. The memfd has one byte more for each GPU number,
 * so that its descriptor alone tells where it lies. */
typedef struct backing {
    int descriptor;
    int gpu;
    size_t size;
    unsigned handle_types; /* that it may be exported as */
    _Atomic int references;
} backing;

typedef enum kind { CLASSIC, IMPORTED, MAPPED, RESERVED, REGISTERED, HOST } kind;

typedef struct range {
    struct range *next;
    kind kind;
    uint64_t address;
    size_t size;
    backing *backing;
    int gpu;          /* the backing's, for a copy that outlives it */
    char *bytes;      /* where the CPU finds them */
    unsigned readers; /* a bit for each GPU */
    unsigned writers;
    int opened;
    unsigned long long id;
} range;

typedef struct ipc_handle {
    pid_t process;
    int descriptor;
    ino_t inode;
} ipc_handle;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static unsigned long long last_id;
static range *ranges; /* newest first, so a mapping comes before its reservation */

static range *find(uint64_t address, bool reserved)
{
    for (range *each = ranges; each; each = each->next)
        if (address - each->address < each->size && (each->kind == RESERVED) == reserved)
            return each;
    return NULL;
}

/* A copy, which is all zero if nothing is there. */
static range look_up(uint64_t address, bool reserved)
{
    pthread_mutex_lock(&lock);
    range *found = find(address, reserved);
    range copy = found ? *found : (range){0};
    pthread_mutex_unlock(&lock);
    return copy;
}

static void *map(void *address, size_t size, int descriptor)
{
    void *mapped = descriptor < 0
                       ? mmap(address, size, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0)
                       : mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (mapped == MAP_FAILED)
        standin_fault("mmap failed", size);
    return mapped;
}

static uint64_t insert(range entry)
{
    range *added = memcpy(standin_allocate(sizeof(entry)), &entry, sizeof(entry));
    if (!added->address)
        added->address = (uintptr_t)map(NULL, added->size, -1);
    if (added->backing)
        added->bytes = map(NULL, added->size, added->backing->descriptor);
    added->gpu = added->backing ? added->backing->gpu : 0;
    pthread_mutex_lock(&lock);
    added->id = ++last_id;
    added->next = ranges;
    ranges = added;
    uint64_t address = added->address;
    pthread_mutex_unlock(&lock);
    return address;
}

static void release(backing *memory)
{
    if (--memory->references > 0)
        return;
    close(memory->descriptor);
    free(memory);
}

static CUresult erase(uint64_t address, kind expected)
{
    TRY(standin_unsafe());
    pthread_mutex_lock(&lock);
    range **link = &ranges;
    while (*link && ((*link)->address != address || (*link)->kind != expected))
        link = &(*link)->next;
    range *found = *link;
    bool last = found && --found->opened <= 0;
    if (last)
        *link = found->next;
    pthread_mutex_unlock(&lock);
    if (!last)
        return found ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    if (found->backing) {
        munmap(found->bytes, found->size);
        release(found->backing);
    }
    if (expected != MAPPED && expected != REGISTERED)
        munmap(standin_pointer(address), found->size);
    free(found);
    return CUDA_SUCCESS;
}

static backing *adopt(int descriptor, unsigned handle_types)
{
    struct stat status;
    if (descriptor < 0 || fstat(descriptor, &status) != 0)
        return NULL;
    backing *memory = standin_allocate(sizeof(*memory));
    memory->descriptor = descriptor;
    memory->gpu = (int)(status.st_size % 256);
    memory->size = (size_t)(status.st_size - memory->gpu);
    memory->handle_types = handle_types;
    memory->references = 1;
    return memory;
}

static backing *create(int gpu, size_t size, unsigned handle_types)
{
    int descriptor = memfd_create("stand-in-gpu", MFD_CLOEXEC);
    if (descriptor < 0 || ftruncate(descriptor, (off_t)((size + 255) / 256 * 256) + gpu) != 0)
        standin_fault("no memfd", size);
    return adopt(descriptor, handle_types);
}

/* Within `lock`. Where the CPU finds an address, and how many bytes follow it there. */
static char *translate(CUcontext context, uint64_t address, size_t *length, bool write, bool engine)
{
    range *found = find(address, false);
    if (!found && engine && !find(address, true))
        return standin_pointer(address);
    if (!found)
        standin_fault("the GPU touched memory that is not mapped", address);
    unsigned bit = 1U << context->gpu;
    bool peer = found->kind == CLASSIC && (engine || context->peers & 1U << found->backing->gpu);
    if (!((write ? found->writers : found->readers) & bit) && !peer)
        standin_fault("the GPU touched memory that it has no access to", address);
    size_t offset = address - found->address;
    if (*length > found->size - offset && found->kind != MAPPED)
        standin_fault("the GPU ran over the end of an allocation", address);
    if (*length > found->size - offset)
        *length = found->size - offset;
    return found->bytes + offset;
}

/* Two streams may race for the same bytes, as on a GPU; the lock hides that from ThreadSanitizer.
 */
void standin_move(CUcontext context, uint64_t to, uint64_t from, size_t length, bool engine)
{
    for (size_t done = 0, part = 0; done < length; done += part) {
        part = length - done < GRANULE ? length - done : GRANULE;
        pthread_mutex_lock(&lock);
        char *target = translate(context, to + done, &part, true, engine);
        char *source = translate(context, from + done, &part, false, engine);
        memmove(target, source, part);
        pthread_mutex_unlock(&lock);
    }
}

unsigned long long standin_bar_moment(void)
{
    pthread_mutex_lock(&lock);
    unsigned long long id = last_id;
    pthread_mutex_unlock(&lock);
    return id;
}

void *standin_bar_bytes(uint64_t address, size_t length, unsigned long long moment)
{
    range found = look_up(address, false);
    bool valid = found.backing && found.kind != IMPORTED && found.id <= moment &&
                 length <= found.size - (address - found.address);
    return valid ? found.bytes + (address - found.address) : NULL;
}

CUresult cuMemAlloc(CUdeviceptr *dptr, size_t bytesize)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    TRY(standin_unsafe());
    standin_await_driver();
    if (bytesize == 0 || bytesize > CAPACITY)
        return CUDA_ERROR_OUT_OF_MEMORY;
    unsigned bit = 1U << context->gpu;
    *dptr = insert((range){.kind = CLASSIC,
                           .size = bytesize,
                           .readers = bit,
                           .writers = bit,
                           .backing = create(context->gpu, bytesize, 0)});
    return CUDA_SUCCESS;
}

CUresult cuMemFree(CUdeviceptr dptr)
{
    return erase(dptr, CLASSIC);
}

/* Counts only what this process has mapped. */
CUresult cuMemGetInfo(size_t *free, size_t *total)
{
    *total = CAPACITY;
    *free = CAPACITY;
    pthread_mutex_lock(&lock);
    for (range *each = ranges; each; each = each->next)
        *free -= each->backing ? each->size : 0;
    pthread_mutex_unlock(&lock);
    return standin_ready();
}

CUresult cuMemGetAddressRange(CUdeviceptr *pbase, size_t *psize, CUdeviceptr dptr)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    range found = look_up(dptr, false);
    *pbase = found.address;
    *psize = found.size;
    return found.size ? CUDA_SUCCESS : CUDA_ERROR_NOT_FOUND;
}

CUresult cuPointerGetAttributes(unsigned numAttributes, CUpointer_attribute *attributes,
                                void **data, CUdeviceptr ptr)
{
    TRY(standin_ready());
    range found = look_up(ptr, false);
    range whole = found.size && found.kind == MAPPED ? look_up(ptr, true) : found;
    int gpu = found.gpu;
    bool classic = found.size && found.kind == CLASSIC;
    for (unsigned i = 0; i < numAttributes; i++) {
        if (attributes[i] == CU_POINTER_ATTRIBUTE_CONTEXT)
            *(CUcontext *)data[i] = classic ? standin_context(gpu) : NULL;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_MEMORY_TYPE)
            *(unsigned *)data[i] = found.backing ? CU_MEMORYTYPE_DEVICE
                                   : found.size  ? CU_MEMORYTYPE_HOST
                                                 : 0;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_MANAGED)
            *(unsigned *)data[i] = 0;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE)
            *(bool *)data[i] = classic;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL)
            *(int *)data[i] = found.size ? standin_ordinal(gpu) : -2;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_START_ADDR)
            *(CUdeviceptr *)data[i] = whole.address;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_RANGE_SIZE)
            *(size_t *)data[i] = whole.size;
        else if (attributes[i] == CU_POINTER_ATTRIBUTE_BUFFER_ID)
            *(unsigned long long *)data[i] = found.id;
        else
            return CUDA_ERROR_NOT_SUPPORTED;
    }
    return CUDA_SUCCESS;
}

CUresult cuPointerSetAttribute(const void *value, CUpointer_attribute attribute, CUdeviceptr ptr)
{
    range found = look_up(ptr, false);
    bool valid = value && attribute == CU_POINTER_ATTRIBUTE_SYNC_MEMOPS;
    return valid && found.size && found.kind == CLASSIC ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

static ino_t inode_of(int descriptor)
{
    struct stat status;
    return fstat(descriptor, &status) == 0 ? status.st_ino : 0;
}

/* The last page of an allocation belongs to it as a whole. */
int standin_pages(uint64_t address, uint64_t length)
{
    uint64_t page = (uint64_t)sysconf(_SC_PAGESIZE);
    int table = memfd_create(STANDIN_DMABUF, MFD_CLOEXEC);
    pthread_mutex_lock(&lock);
    while (table >= 0 && length > 0) {
        range *found = find(address, false);
        if (!found || (found->kind != CLASSIC && found->kind != MAPPED))
            break;
        int descriptor = found->backing->descriptor;
        uint64_t offset = address - found->address;
        uint64_t rest = (found->size + page - 1) / page * page - offset;
        standin_extent extent = {.offset = offset,
                                 .length = length < rest ? length : rest,
                                 .inode = inode_of(descriptor),
                                 .size = found->size,
                                 .descriptor = descriptor,
                                 .gpu = found->gpu};
        if ((length > rest && found->kind == CLASSIC) || write(table, &extent, sizeof(extent)) < 0)
            break;
        address += extent.length;
        length -= extent.length;
    }
    pthread_mutex_unlock(&lock);
    if (table >= 0 && length > 0)
        close(table);
    return length > 0 ? -1 : table;
}

/* Only the stand-in for RDMA cards can use this dma-buf. */
CUresult cuMemGetHandleForAddressRange(void *handle, CUdeviceptr dptr, size_t size,
                                       CUmemRangeHandleType handleType, unsigned long long flags)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    if (!handle || dptr % page || size % page || flags ||
        handleType != CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD)
        standin_fault("a dma-buf must be of whole pages", dptr);
    if (!standin_setting("STANDIN_CUDA_DMABUF", 1))
        return CUDA_ERROR_NOT_SUPPORTED;
    *(int *)handle = size ? standin_pages(dptr, size) : -1;
    return *(int *)handle < 0 ? CUDA_ERROR_INVALID_VALUE : CUDA_SUCCESS;
}

/* ---- Host memory --------------------------------------------------------------------------- */

static CUresult pin(kind how, void *address, size_t size, unsigned writers)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    TRY(standin_unsafe());
    uint64_t start = (uintptr_t)address;
    bool overlaps = false;
    pthread_mutex_lock(&lock);
    for (range *each = ranges; each; each = each->next)
        overlaps |= each->address < start + size && start < each->address + each->size;
    pthread_mutex_unlock(&lock);
    if (overlaps && how == HOST)
        standin_fault("a pin has outlived its memory", start);
    if (overlaps)
        return CUDA_ERROR_HOST_MEMORY_ALREADY_REGISTERED;
    insert((range){.kind = how,
                   .address = start,
                   .size = size,
                   .bytes = address,
                   .readers = ~0U,
                   .writers = writers});
    return CUDA_SUCCESS;
}

CUresult cuMemHostAlloc(void **pp, size_t bytesize, unsigned Flags)
{
    (void)Flags;
    *pp = mmap(NULL, bytesize, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return *pp == MAP_FAILED ? CUDA_ERROR_OUT_OF_MEMORY : pin(HOST, *pp, bytesize, ~0U);
}

CUresult cuMemAllocHost(void **pp, size_t bytesize)
{
    return cuMemHostAlloc(pp, bytesize, 0);
}

CUresult cuMemFreeHost(void *p)
{
    return erase((uintptr_t)p, HOST);
}

CUresult cuMemHostRegister(void *p, size_t bytesize, unsigned Flags)
{
    usleep((useconds_t)standin_setting("STANDIN_CUDA_PIN_DELAY", 0) * (useconds_t)(bytesize >> 20));
    return pin(REGISTERED, p, bytesize, Flags & CU_MEMHOSTREGISTER_READ_ONLY ? 0 : ~0U);
}

CUresult cuMemHostUnregister(void *p)
{
    char *page = (char *)p - (uintptr_t)p % (size_t)sysconf(_SC_PAGESIZE);
    unsigned char resident = 0;
    if (mincore(page, 1, &resident) != 0)
        standin_fault("memory was unmapped while it was pinned", (uintptr_t)p);
    TRY(standin_await_idle());
    return erase((uintptr_t)p, REGISTERED);
}

CUresult cuMemHostGetDevicePointer(CUdeviceptr *pdptr, void *p, unsigned Flags)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    range found = look_up((uintptr_t)p, false);
    *pdptr = (uintptr_t)p;
    return found.size && !found.backing && !Flags ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

/* ---- IPC handles --------------------------------------------------------------------------- */

/* An IPC handle and a fabric handle both have 64 bytes. */
static void describe(const backing *memory, void *bytes)
{
    ipc_handle handle = {getpid(), memory->descriptor, inode_of(memory->descriptor)};
    memcpy(memset(bytes, 0, CU_IPC_HANDLE_SIZE), &handle, sizeof(handle));
}

/* Null once the exporter has let go of the memory. */
static backing *open_described(const ipc_handle *handle)
{
    char path[64];
    snprintf(path, sizeof(path), "/proc/%d/fd/%d", (int)handle->process, handle->descriptor);
    backing *memory = adopt(open(path, O_RDWR | O_CLOEXEC), 0);
    if (!memory || inode_of(memory->descriptor) == handle->inode)
        return memory;
    release(memory);
    return NULL;
}

CUresult cuIpcGetMemHandle(CUipcMemHandle *pHandle, CUdeviceptr dptr)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    standin_await_driver();
    range found = look_up(dptr, false);
    if (!found.size || found.kind != CLASSIC)
        return CUDA_ERROR_INVALID_VALUE;
    describe(found.backing, pHandle);
    return CUDA_SUCCESS;
}

CUresult cuIpcOpenMemHandle(CUdeviceptr *pdptr, CUipcMemHandle handle, unsigned Flags)
{
    CUcontext context = NULL;
    TRY(standin_current(&context));
    TRY(standin_unsafe());
    ipc_handle fields;
    memcpy(&fields, &handle, sizeof(fields));
    if (fields.process == getpid() || Flags != CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS)
        return CUDA_ERROR_INVALID_CONTEXT;
    backing *memory = open_described(&fields);
    if (!memory)
        return CUDA_ERROR_INVALID_HANDLE;
    if (!standin_linked(context->gpu, memory->gpu)) {
        release(memory);
        return CUDA_ERROR_PEER_ACCESS_UNSUPPORTED;
    }
    unsigned bit = 1U << context->gpu;
    *pdptr = insert((range){
        .kind = IMPORTED, .size = memory->size, .backing = memory, .readers = bit, .writers = bit});
    return CUDA_SUCCESS;
}

CUresult cuIpcCloseMemHandle(CUdeviceptr dptr)
{
    TRY(standin_await_idle());
    return erase(dptr, IMPORTED);
}

/* ---- Virtual memory management ------------------------------------------------------------- */

CUresult cuMemGetAllocationGranularity(size_t *granularity, const CUmemAllocationProp *prop,
                                       CUmemAllocationGranularity_flags option)
{
    (void)prop;
    (void)option;
    *granularity = GRANULE;
    return standin_ready();
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size,
                     const CUmemAllocationProp *prop, unsigned long long flags)
{
    TRY(standin_ready());
    int gpu = standin_gpu(prop->location.id);
    if (gpu < 0 || size == 0 || size % GRANULE != 0 || flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    *handle = (uintptr_t)create(gpu, size, prop->requestedHandleTypes);
    return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle)
{
    release(standin_pointer(handle));
    return CUDA_SUCCESS;
}

CUresult cuMemRetainAllocationHandle(CUmemGenericAllocationHandle *handle, void *addr)
{
    range found = look_up((uintptr_t)addr, false);
    if (!found.size || found.kind != MAPPED)
        return CUDA_ERROR_INVALID_VALUE;
    found.backing->references++;
    *handle = (uintptr_t)found.backing;
    return CUDA_SUCCESS;
}

CUresult cuMemExportToShareableHandle(void *shareableHandle, CUmemGenericAllocationHandle handle,
                                      CUmemAllocationHandleType handleType,
                                      unsigned long long flags)
{
    backing *memory = standin_pointer(handle);
    standin_await_driver();
    if (!(memory->handle_types & handleType) || flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    if (handleType == FABRIC) {
        describe(memory, shareableHandle);
        return CUDA_SUCCESS;
    }
    *(int *)shareableHandle = dup(memory->descriptor);
    return *(int *)shareableHandle < 0 ? CUDA_ERROR_OPERATING_SYSTEM : CUDA_SUCCESS;
}

CUresult cuMemImportFromShareableHandle(CUmemGenericAllocationHandle *handle, void *osHandle,
                                        CUmemAllocationHandleType shHandleType)
{
    TRY(standin_ready());
    *handle = 0;
    if (shHandleType == FABRIC) {
        ipc_handle fields;
        if (!standin_setting("STANDIN_CUDA_IMEX", 1))
            return CUDA_ERROR_NOT_PERMITTED;
        *handle = (uintptr_t)open_described(memcpy(&fields, osHandle, sizeof(fields)));
    } else if (shHandleType == CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
        *handle = (uintptr_t)adopt(fcntl((int)(uintptr_t)osHandle, F_DUPFD_CLOEXEC, 0), 0);
    }
    return *handle ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuMemAddressReserve(CUdeviceptr *ptr, size_t size, size_t alignment, CUdeviceptr addr,
                             unsigned long long flags)
{
    TRY(standin_ready());
    if (size == 0 || size % GRANULE != 0 || alignment != 0 || addr != 0 || flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    *ptr = insert((range){.kind = RESERVED, .size = size});
    return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr ptr, size_t size)
{
    if (look_up(ptr, true).size != size || look_up(ptr, false).size != 0)
        return CUDA_ERROR_INVALID_VALUE;
    return erase(ptr, RESERVED);
}

CUresult cuMemMap(CUdeviceptr ptr, size_t size, size_t offset, CUmemGenericAllocationHandle handle,
                  unsigned long long flags)
{
    backing *memory = standin_pointer(handle);
    range whole = look_up(ptr, true);
    if (!whole.size || size != memory->size || size > whole.address + whole.size - ptr ||
        look_up(ptr, false).size != 0 || offset != 0 || flags != 0)
        return CUDA_ERROR_INVALID_VALUE;
    memory->references++;
    insert((range){.kind = MAPPED, .address = ptr, .size = size, .backing = memory});
    return CUDA_SUCCESS;
}

CUresult cuMemUnmap(CUdeviceptr ptr, size_t size)
{
    for (size_t done = 0, part = 0; done < size; done += part) {
        part = look_up(ptr + done, false).size;
        TRY(erase(ptr + done, MAPPED));
    }
    return CUDA_SUCCESS;
}

CUresult cuMemSetAccess(CUdeviceptr ptr, size_t size, const CUmemAccessDesc *desc, size_t count)
{
    int gpu = standin_gpu(desc->location.id);
    CUresult result = count == 1 && gpu >= 0 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
    pthread_mutex_lock(&lock);
    for (size_t done = 0; done < size && result == CUDA_SUCCESS;) {
        range *found = find(ptr + done, false);
        if (!found || found->kind != MAPPED || !standin_linked(gpu, found->backing->gpu)) {
            result = CUDA_ERROR_INVALID_DEVICE;
            break;
        }
        found->readers |= 1U << gpu;
        found->writers |= desc->flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE ? 1U << gpu : 0;
        done += found->size;
    }
    pthread_mutex_unlock(&lock);
    return result;
}

CUresult cuMemGetAccess(unsigned long long *flags, const CUmemLocation *location, CUdeviceptr ptr)
{
    range found = look_up(ptr, false);
    int gpu = standin_gpu(location->id);
    if (!found.size || found.kind != MAPPED || gpu < 0)
        return CUDA_ERROR_INVALID_VALUE;
    *flags = (unsigned)(found.writers & 1U << gpu   ? CU_MEM_ACCESS_FLAGS_PROT_READWRITE
                        : found.readers & 1U << gpu ? CU_MEM_ACCESS_FLAGS_PROT_READ
                                                    : CU_MEM_ACCESS_FLAGS_PROT_NONE);
    return CUDA_SUCCESS;
}
