#include "backends/rdma/verbs/library.h"

#include "backends/rdma/cards.h"

#include <farcopy/backend/library.h>

#include <pthread.h>
#include <stdio.h>
#include <string.h>

far_verbs_library far_verbs;

static char load_error[256];

/* Before Linux 5.12 a fork can leave this process with a copy of a pinned page, and the card with
 * the original. ibv_fork_init keeps such pages from the child, along with whatever else lies on
 * them, so it is called only where the kernel needs it. */
static void protect_against_fork(void *library)
{
    enum { UNNEEDED = 2 }; /* Headers before rdma-core 35 lack IBV_FORK_UNNEEDED, and the call. */
    int (*fork_status)(void);
    if (far_library_bind(library, "ibv_is_fork_initialized", &fork_status) &&
        fork_status() == UNNEEDED)
        return;
    if (far_verbs.fork_init() != 0)
        far_log(FAR_LOG_WARN, "rdma: another library has pinned memory without ibv_fork_init; set "
                              "RDMAV_FORK_SAFE=1 if this program forks");
}

/* The library is never closed, since the providers that it loads stay. */
static void load(void)
{
    void *library = dlopen("libibverbs.so.1", RTLD_NOW | RTLD_LOCAL);
    if (!library) {
        (void)snprintf(load_error, sizeof load_error, "%s", dlerror()); /* NOLINT(concurrency-*) */
        return;
    }
#define BIND(name)                                                                                 \
    if (!far_library_bind(library, "ibv_" #name, &far_verbs.name))                                 \
        strcpy(load_error, "libibverbs has no ibv_" #name);
    FAR_VERBS_CALLS(BIND)
#undef BIND
    (void)far_library_bind(library, "ibv_reg_mr_iova2", &far_verbs.reg_mr_iova2);
    (void)far_library_bind(library, "ibv_reg_dmabuf_mr", &far_verbs.reg_dmabuf_mr);
    if (!*load_error)
        protect_against_fork(library);
}

far_status far_verbs_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (!far_rdma_count_devices("infiniband", NULL))
        return FAR_FAIL(FAR_ERR_UNSUPPORTED,
                        "this host shows no RDMA device in /sys/class/infiniband");
    (void)pthread_once(&once, load);
    return *load_error ? FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s", load_error) : FAR_OK;
}

far_status far_verbs_fail(int error, const char *call, const char *port)
{
    (void)far_fail_errno(error, "%s on %s", call, port);
    return FAR_ERR_DEVICE;
}
