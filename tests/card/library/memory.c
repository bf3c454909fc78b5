/* Protection domains, registrations and memory windows. The checks that the kernel makes on the
 * calling process are here, and those that concern the card are in the fabric. */
#include "library.h"

#include "gpu/standin/pages.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <linux/capability.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/syscall.h>

typedef struct user_mr {
    struct ibv_mr mr;
    uint64_t locked; /* bytes that count against RLIMIT_MEMLOCK */
} user_mr;

static _Atomic uint64_t locked_bytes;

struct ibv_pd *ibv_alloc_pd(struct ibv_context *context)
{
    command message = {.verb = ALLOC_PD};
    struct ibv_pd *pd = malloc(sizeof *pd);
    if (!pd || device_call(context, &message, NULL))
        return refuse(pd, errno);
    *pd = (struct ibv_pd){context, message.handle};
    return pd;
}

static int destroy_and_free(struct ibv_context *context, uint32_t handle, void *object)
{
    int error = device_destroy(context, handle);
    if (!error)
        free(object);
    return error;
}

int ibv_dealloc_pd(struct ibv_pd *pd)
{
    return destroy_and_free(pd->context, pd->handle, pd);
}

/* ---- Registrations ------------------------------------------------------------------------- */

/* Linux, ib_check_mr_access and the two handlers that call it. A dma-buf takes five flags alone
 * (uverbs_std_types_mr.c), and other memory ignores optional flags that are unknown. */
static int check_request(uint64_t start, uint64_t length, uint64_t iova, unsigned access,
                         bool dmabuf)
{
    unsigned changing = IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_ATOMIC;
    unsigned known =
        changing | IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_READ | IBV_ACCESS_RELAXED_ORDERING;
    if (!dmabuf)
        known |= IBV_ACCESS_MW_BIND | IBV_ACCESS_ZERO_BASED | IBV_ACCESS_ON_DEMAND |
                 IBV_ACCESS_HUGETLB | IBV_ACCESS_OPTIONAL_RANGE;
    if ((start ^ iova) % (uint64_t)getpagesize() || access & ~known ||
        (access & changing && !(access & IBV_ACCESS_LOCAL_WRITE)) || start + length <= start)
        return EINVAL;
    return access & IBV_ACCESS_ON_DEMAND ? EOPNOTSUPP : 0;
}

static bool may_lock_any_amount(void)
{
    struct __user_cap_header_struct header = {.version = _LINUX_CAPABILITY_VERSION_3};
    struct __user_cap_data_struct held[_LINUX_CAPABILITY_U32S_3] = {0};
    return syscall(SYS_capget, &header, held) == 0 && held[0].effective & 1U << CAP_IPC_LOCK;
}

int lock_memory(struct ibv_context *context, uint64_t bytes)
{
    const pinning_rules *rules = (pinning_rules *)device_of(context)->arena;
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    if (rules->memlock && !may_lock_any_amount())
        getrlimit(RLIMIT_MEMLOCK, &limit);
    if (atomic_fetch_add(&locked_bytes, bytes) + bytes <= limit.rlim_cur)
        return 0;
    unlock_memory(bytes);
    return limit.rlim_cur ? ENOMEM : EPERM;
}

void unlock_memory(uint64_t bytes)
{
    locked_bytes -= bytes;
}

/* Linux, ib_umem_get: every registration counts in full, also where it overlaps another, and its
 * pages are faulted in. They must be writable if ib_access_writable says so. Up to Linux 6.1 a
 * shared mapping had to be writable in any case. */
static int pin_host(user_mr *region, unsigned access)
{
    uint64_t page = (uint64_t)getpagesize();
    uint64_t offset = (uintptr_t)region->mr.addr % page;
    uint64_t bytes = (offset + region->mr.length + page - 1) / page * page;
    int error = lock_memory(region->mr.context, bytes);
    if (error)
        return error;
    region->locked = bytes;
    bool writable = access & (IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_MW_BIND);
    int advice = writable ? MADV_POPULATE_WRITE : MADV_POPULATE_READ;
    return madvise((char *)region->mr.addr - offset, region->locked, advice) == 0 ? 0 : EFAULT;
}

/* Gives a table of pages if the range is memory of the stand-in CUDA driver, and otherwise -1. */
static int find_gpu_pages(uint64_t address, uint64_t length)
{
    __typeof__(standin_pages) *find = NULL;
    void *driver = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
    if (!driver)
        return -1;
    *(void **)&find = dlsym(driver, "standin_pages");
    int table = find ? find(address, length) : -1;
    dlclose(driver);
    return table;
}

/* `dmabuf` is -1 for memory that is named by its address. */
static struct ibv_mr *register_memory(struct ibv_pd *pd, void *start, uint64_t length,
                                      uint64_t iova, unsigned access, int dmabuf)
{
    pinning_rules *rules = (pinning_rules *)device_of(pd->context)->arena;
    command message = {.verb = REG_MR,
                       .handle = pd->handle,
                       .memory = {(uintptr_t)start, length, iova, access, .dmabuf = dmabuf >= 0}};
    int error = check_request((uintptr_t)start, length, iova, access, dmabuf >= 0);
    user_mr *region = error ? NULL : calloc(1, sizeof *region);
    if (!region)
        return refuse(region, error ? error : errno);
    region->mr = (struct ibv_mr){pd->context, pd, start, length, 0, 0, 0};

    /* Without a peer-memory module, GPU memory is a mapping without access to the kernel. */
    int peer = dmabuf < 0 && rules->peer_memory ? find_gpu_pages((uintptr_t)start, length) : -1;
    if (peer >= 0)
        message.memory.start = 0;
    else if (dmabuf < 0)
        error = length > rules->max_mr_size ? ENOMEM : pin_host(region, access);
    if (!error) {
        block_for((uint64_t)((double)rules->pin_delay * (double)length / (1 << 30)));
        error = device_call(pd->context, &message, (int[]){peer >= 0 ? peer : dmabuf, -1});
    }
    if (peer >= 0)
        close(peer);
    if (error) {
        unlock_memory(region->locked);
        return refuse(region, error);
    }
    region->mr.handle = message.handle;
    region->mr.lkey = region->mr.rkey = message.memory.key;
    return &region->mr;
}

struct ibv_mr *ibv_reg_mr_iova2(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                                unsigned access)
{
    return register_memory(pd, addr, length, iova, access, -1);
}

struct ibv_mr *ibv_reg_mr_iova(struct ibv_pd *pd, void *addr, size_t length, uint64_t iova,
                               int access)
{
    return register_memory(pd, addr, length, iova, (unsigned)access, -1);
}

struct ibv_mr *ibv_reg_mr(struct ibv_pd *pd, void *addr, size_t length, int access)
{
    return register_memory(pd, addr, length, (uintptr_t)addr, (unsigned)access, -1);
}

/* libibverbs/cmd_mr.c: the `addr` of such a registration is its offset. */
struct ibv_mr *ibv_reg_dmabuf_mr(struct ibv_pd *pd, uint64_t offset, size_t length, uint64_t iova,
                                 int fd, int access)
{
    void *start = (void *)(uintptr_t)offset; /* NOLINT(performance-no-int-to-ptr) */
    if (fcntl(fd, F_GETFD) < 0)
        return NULL;
    return register_memory(pd, start, length, iova, (unsigned)access, fd);
}

int ibv_dereg_mr(struct ibv_mr *mr)
{
    uint64_t locked = ((user_mr *)mr)->locked;
    int error = destroy_and_free(mr->context, mr->handle, mr);
    if (!error)
        unlock_memory(locked);
    return error;
}

/* ---- Memory windows ------------------------------------------------------------------------ */

struct ibv_mw *alloc_mw(struct ibv_pd *pd, enum ibv_mw_type type)
{
    command message = {.verb = ALLOC_MW, .handle = pd->handle, .memory = {.type = type}};
    struct ibv_mw *mw = malloc(sizeof *mw);
    if (!mw || device_call(pd->context, &message, NULL))
        return refuse(mw, errno);
    *mw = (struct ibv_mw){pd->context, pd, message.memory.key, message.handle, type};
    return mw;
}

/* ibv_bind_mw(3): the structure has the new key at once, and the card has it on completion. */
int bind_mw(struct ibv_qp *qp, struct ibv_mw *mw, struct ibv_mw_bind *bind)
{
    struct ibv_send_wr *refused;
    struct ibv_send_wr request = {.wr_id = bind->wr_id,
                                  .opcode = IBV_WR_BIND_MW,
                                  .send_flags = bind->send_flags,
                                  .bind_mw = {mw, ibv_inc_rkey(mw->rkey), bind->bind_info}};
    int error = post_send(qp, &request, &refused);
    if (!error)
        mw->rkey = request.bind_mw.rkey;
    return error;
}

int dealloc_mw(struct ibv_mw *mw)
{
    return destroy_and_free(mw->context, mw->handle, mw);
}
