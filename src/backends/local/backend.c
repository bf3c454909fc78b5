/* The backendpoint's table, and what it keeps for the whole agent. */
#include "backends/local/guest.h"
#include "backends/local/link.h"
#include "backends/local/share.h"
#include "base/clock.h"
#include "base/thread.h"
#include "memory/copy.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/uio.h>
#include <unistd.h>

/* Carries an outcome from the loop's thread to the one that called it. */
struct opening {
    far_local *local;
    far_error outcome;
};

static void open_on_loop(void *argument)
{
    struct opening *opening = argument;
    far_local *local = opening->local;
    far_status status =
        far_control_create(&local->control, far_agent_identity(local->agent)->incarnation);
    far_error_keep(&opening->outcome, status == FAR_OK ? far_guests_open(local) : status);
}

static void close_on_loop(void *argument)
{
    far_local *local = argument;
    far_guests_close(local);
    far_rendezvous_close(&local->rendezvous);
    far_control_destroy(&local->control);
}

static void close_backend(void *state)
{
    far_local *local = state;
    far_loop_call(local->loop, close_on_loop, local);
    far_cuda_close(local);
    far_table_clear(&local->allocations);
    free(local);
}

static far_status start(far_local *local)
{
    FAR_TRY(far_cuda_open(local));
    /* EINVAL means that the kernel has no Yama, and so no restriction to lift. */
    if (local->settings->allow_ptrace == FAR_ON &&
        prctl(PR_SET_PTRACER, PR_SET_PTRACER_ANY, 0, 0, 0) != 0 && errno != EINVAL)
        return far_fail_errno(errno, "allow_ptrace: PR_SET_PTRACER");
    FAR_TRY(far_rendezvous_open(&local->rendezvous, far_agent_identity(local->agent),
                                local->settings->runtime_dir));
    struct opening opening = {.local = local};
    far_loop_call(local->loop, open_on_loop, &opening);
    return far_error_raise(&opening.outcome);
}

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    far_local *local = calloc(1, sizeof *local);
    if (!local)
        return FAR_FAIL_MEMORY("the same-host backend");
    local->agent = agent;
    local->loop = far_agent_loop(agent);
    local->settings = far_agent_settings(agent);
    local->index = index;
    local->allowed = allowed;
    far_mutex_init(&local->lock);
    far_chain_init(&local->guests);
    far_chain_init(&local->lingering);
    far_chain_init(&local->ends);
    far_status status = start(local);
    if (status != FAR_OK) {
        close_backend(local);
        return status;
    }
    *state = local;
    return FAR_OK;
}

/* Reports whether `cma` is likely to work. Only a connection can tell whether one process may read
 * another. */
static bool probe_cma(const far_local *local, char *detail, size_t size)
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
        (*scope == '1' && local->settings->allow_ptrace == FAR_ON)) {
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
    const far_local *local = state;
    const char *directory = local->rendezvous.here.directory;
    if (path == FAR_PATH_CMA)
        return probe_cma(local, detail, size);
    if (path == FAR_PATH_CUDA)
        return far_gpu_probe(detail, size);
    if (path == FAR_PATH_MAPPED)
        (void)snprintf(detail, size, "memory from farcopy's allocator; %s, %" PRIu64 " threads",
                       far_copy_instructions(), local->settings->threads);
    else
        (void)snprintf(detail, size, "any memory; peers in this network namespace%s%s",
                       *directory ? ", or that share " : "", directory);
    return true;
}

static const void *address(void *state, size_t *length)
{
    const far_local *local = state;
    *length = local->rendezvous.address_length;
    return local->rendezvous.address;
}

static far_status open_region(void *state, far_region *region)
{
    far_local *local = state;
    const far_region_view *view = far_region_view_of(region);
    if (view->allocation)
        FAR_TRY(far_share_count_region(local, view->allocation));
    if (view->kind == FAR_KIND_GPU)
        FAR_TRY(far_cuda_open_region(local, region));
    if (view->kind != FAR_KIND_FILE)
        far_control_open_key(local->control.page, view->key);
    return FAR_OK;
}

static void close_region(void *state, far_region *region)
{
    far_local *local = state;
    const far_region_view *view = far_region_view_of(region);
    far_control_close_key(local->control.page, view->key);
    if (view->allocation)
        far_share_discount_region(local, view->allocation);
    if (view->kind == FAR_KIND_GPU)
        far_cuda_close_region(local, region);
}

struct revocation {
    far_local *local;
    bool done;
};

static void revoke_on_loop(void *argument)
{
    struct revocation *revocation = argument;
    revocation->done = far_guests_dismiss_revoked(revocation->local);
}

/* The calling thread waits for GPU copies to drain, so that the loop does not have to. */
static void revoke_sessions(void *state)
{
    struct revocation revocation = {state, false};
    far_loop_call(revocation.local->loop, revoke_on_loop, &revocation);
    while (!revocation.done) {
        far_nap(FAR_END_RETRY_PAUSE);
        far_loop_call(revocation.local->loop, revoke_on_loop, &revocation);
    }
}

struct inquiry {
    far_local *local;
    const char *name;
    bool occupied;
};

static void inquire_on_loop(void *argument)
{
    struct inquiry *inquiry = argument;
    inquiry->occupied = far_guests_linger(inquiry->local, inquiry->name);
}

static bool is_occupied(void *state, const char *name)
{
    struct inquiry inquiry = {state, name, false};
    far_loop_call(inquiry.local->loop, inquire_on_loop, &inquiry);
    return inquiry.occupied;
}

static const char *const paths[] = {
    [FAR_PATH_MAPPED] = "mapped",
    [FAR_PATH_CMA] = "cma",
    [FAR_PATH_RING] = "ring",
    [FAR_PATH_CUDA] = "cuda",
    NULL,
};

const far_backend far_local_backend = {
    .version = FAR_BACKEND_VERSION,
    .flags = FAR_BACKEND_NOTIFIES | FAR_BACKEND_CALLS | FAR_BACKEND_ALWAYS,
    .name = "local",
    .paths = paths,
    .rank = 10,
    .open = open_backend,
    .close = close_backend,
    .probe = probe,
    .address = address,
    .region_open = open_region,
    .region_close = close_region,
    .revoke = revoke_sessions,
    .link_open = far_local_link_open,
    .link_close = far_local_link_close,
    .route = far_local_route,
    .submit = far_local_submit,
    .sweep = far_local_sweep,
    .poll = far_local_poll,
    .attend = far_local_attend,
    .map = far_local_map,
    .occupied = is_occupied,
};
