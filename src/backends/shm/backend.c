/* The backend's table, and what it keeps for the whole agent. */
#include "backends/shm/gpu_ipc/fabric.h"
#include "backends/shm/server.h"
#include "backends/shm/share.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/copy.h>
#include <farcopy/backend/parse.h>

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

/* Carries a question to the loop's thread, and its answer back. */
struct loop_call {
    far_shm *shm;
    const char *name;
    bool answer;
    far_error outcome;
};

static void open_on_loop(void *argument)
{
    struct loop_call *call = argument;
    far_shm *shm = call->shm;
    far_status status =
        far_control_create(&shm->control, far_agent_identity(shm->agent)->incarnation);
    far_error_keep(&call->outcome, status == FAR_OK ? far_shm_server_open(shm) : status);
}

static void close_on_loop(void *argument)
{
    far_shm *shm = argument;
    far_shm_server_close(shm);
    far_rendezvous_close(&shm->rendezvous);
    far_control_destroy(&shm->control);
}

static void close_backend(void *state)
{
    far_shm *shm = state;
    far_loop_call(shm->loop, close_on_loop, shm);
    far_gpu_ipc_close(shm);
    far_table_clear(&shm->allocations);
    free(shm);
}

static far_status start(far_shm *shm)
{
    far_gpu_ipc_open(shm);
    /* EINVAL means that the kernel has no Yama, and so no restriction to lift. */
    if (shm->settings->allow_ptrace == FAR_ON &&
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0) != 0 && errno != EINVAL)
        return far_fail_errno(errno, "allow_ptrace: PR_SET_PTRACER");
    FAR_TRY(far_rendezvous_open(&shm->rendezvous, far_agent_identity(shm->agent),
                                shm->settings->runtime_dir));
    struct loop_call call = {.shm = shm};
    far_loop_call(shm->loop, open_on_loop, &call);
    return far_error_raise(&call.outcome);
}

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    far_shm *shm = calloc(1, sizeof *shm);
    if (!shm)
        return FAR_FAIL_MEMORY("the same-host backend");
    shm->agent = agent;
    shm->loop = far_agent_loop(agent);
    shm->settings = far_agent_settings(agent);
    shm->index = index;
    shm->allowed = allowed;
    far_mutex_init(&shm->lock);
    far_dlist_init(&shm->connections);
    far_dlist_init(&shm->closed_connections);
    far_dlist_init(&shm->endpoints);
    far_dlist_init(&shm->served);
    shm->lease_check.run = far_shm_leases_check;
    far_status status = start(shm);
    if (status != FAR_OK) {
        close_backend(shm);
        return status;
    }
    *state = shm;
    return FAR_OK;
}

/* Reports whether `cma` is likely to work. Only a connection can tell whether one process may read
 * another. */
static bool probe_cma(const far_shm *shm, char *detail, size_t size)
{
    char byte = 0;
    char scope[8] = "0";
    struct iovec piece = {&byte, 1};
    if (process_vm_readv(getpid(), &piece, 1, &piece, 1, 0) != 1) {
        far_fail_errno(errno, "the system refuses process_vm_readv");
        (void)snprintf(detail, size, "%s", far_last_error());
        return false;
    }
    (void)far_read_text("/proc/sys/kernel/yama/ptrace_scope", scope, sizeof scope);
    if (*scope == '0' || (*scope < '3' && geteuid() == 0) ||
        (*scope == '1' && shm->settings->allow_ptrace == FAR_ON)) {
        (void)snprintf(detail, size, "process_vm_readv, probed for each peer");
        return true;
    }
    (void)snprintf(detail, size, "Yama's ptrace_scope is %c%s", *scope,
                   *scope == '1' ? ": only from a child process, unless FARCOPY_ALLOW_PTRACE is on"
                                 : "");
    return *scope == '1';
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    const far_shm *shm = state;
    const char *directory = shm->rendezvous.here.directory;
    if (path == FAR_PATH_CMA)
        return probe_cma(shm, detail, size);
    if (path == FAR_PATH_CUDA)
        return far_gpu_probe(detail, size);
    if (path == FAR_PATH_MAPPED)
        (void)snprintf(detail, size, "memory from farcopy's allocator; %s, %" PRIu64 " threads",
                       far_copy_instructions(), shm->settings->threads);
    else
        (void)snprintf(detail, size, "any memory; peers in this network namespace%s%s",
                       *directory ? ", or that share " : "", directory);
    return true;
}

static const void *address(void *state, size_t *length)
{
    const far_shm *shm = state;
    *length = shm->rendezvous.address_length;
    return shm->rendezvous.address;
}

static far_status open_region(void *state, far_region *region)
{
    far_shm *shm = state;
    const far_region_view *view = far_region_view_of(region);
    if (view->allocation)
        FAR_TRY(far_shm_count_region(shm, view->allocation));
    if (view->kind == FAR_KIND_GPU)
        FAR_TRY(far_gpu_ipc_open_region(shm, region));
    far_control_open_key(shm->control.page, view->key);
    return FAR_OK;
}

static void close_region(void *state, far_region *region)
{
    far_shm *shm = state;
    const far_region_view *view = far_region_view_of(region);
    far_control_close_key(shm->control.page, view->key);
    if (view->allocation)
        far_shm_uncount_region(shm, view->allocation);
    if (view->kind == FAR_KIND_GPU)
        far_gpu_ipc_close_region(shm, region);
}

static void revoke_on_loop(void *argument)
{
    struct loop_call *call = argument;
    call->answer = far_shm_server_close_revoked(call->shm);
}

static void query_access_on_loop(void *argument)
{
    struct loop_call *call = argument;
    call->answer = far_shm_server_has_active_access(call->shm, call->name);
}

static bool ask_loop(far_shm *shm, void (*question)(void *), const char *name)
{
    struct loop_call call = {.shm = shm, .name = name};
    far_loop_call(shm->loop, question, &call);
    return call.answer;
}

/* The calling thread waits for GPU copies to drain, so that the loop does not have to. */
static void revoke_sessions(void *state)
{
    while (!ask_loop(state, revoke_on_loop, NULL))
        far_nap(FAR_ENDPOINT_RETRY_PAUSE);
}

static bool has_active_access(void *state, const char *name)
{
    return ask_loop(state, query_access_on_loop, name);
}

static const char *const paths[] = {
    [FAR_PATH_MAPPED] = "mapped",
    [FAR_PATH_CMA] = "cma",
    [FAR_PATH_RING] = "ring",
    [FAR_PATH_CUDA] = "cuda",
    NULL,
};

const far_backend far_shm_backend = {
    .version = FAR_BACKEND_VERSION,
    .size = sizeof(far_backend),
    .flags = FAR_BACKEND_NOTIFIES | FAR_BACKEND_CALLS | FAR_BACKEND_ALWAYS,
    .name = "local",
    .paths = paths,
    .priority = 10,
    .open = open_backend,
    .close = close_backend,
    .probe = probe,
    .address = address,
    .region_open = open_region,
    .region_close = close_region,
    .revoke = revoke_sessions,
    .link_open = far_shm_link_open,
    .link_close = far_shm_link_close,
    .route = far_shm_route,
    .submit = far_shm_submit,
    .cancel_pending = far_shm_cancel_pending,
    .poll = far_shm_poll,
    .set_polling = far_shm_set_polling,
    .map = far_shm_map,
    .has_active_access = has_active_access,
    .answer = far_fabric_answer,
    .serve = far_shm_serve_as_waiter,
};
