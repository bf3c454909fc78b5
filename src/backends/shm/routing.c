/* The routes, and which of them a transfer takes. */
#include "backends/shm/gpu_ipc/fabric.h"

/* Up to this many blocks are read sooner with one system call than by waking the owner. */
enum { FEW_BLOCKS = 32 };

far_status far_shm_make_route(far_shm_link *link, far_shm_method method)
{
    if (link->routes[method])
        return FAR_OK;
    unsigned threads = (unsigned)link->endpoint.shm->settings->threads;
    far_route_shape shape = {
        .path = far_shm_path_of(method),
        .chunk_bytes = FAR_MIB,
        .chunk_blocks = 1024,
        .least_chunk_bytes = 64 * FAR_KIB,
        .small_bytes = 128 * FAR_KIB,
        .small_blocks = 64,
    };
    if (method >= FAR_METHOD_RELAY) {
        far_gpu_ipc_shape(method, threads, &shape);
    } else if (method == FAR_METHOD_RING) {
        /* The queue depth keeps the payloads within the second-level cache, and each side gets half
         * of the threads. */
        shape.flags = FAR_ROUTE_SIGNALLED;
        shape.chunk_bytes = 128 * FAR_KIB;
        shape.least_chunk_bytes = shape.small_bytes = 32 * FAR_KIB;
        shape.max_pollers = (threads + 1) / 2;
        shape.queue_depth = 4 + 4 * shape.max_pollers;
    } else if (method == FAR_METHOD_MAPPED_WRITE || method == FAR_METHOD_CMA_WRITE) {
        /* The queue depth is large, so that the initiator can sleep while the owner copies. */
        shape.flags = FAR_ROUTE_SIGNALLED;
        shape.max_pollers = 1;
        shape.queue_depth = 64;
    } else {
        shape.flags = FAR_ROUTE_DIRECT;
        shape.max_pollers = threads;
        shape.queue_depth = 64 + threads;
    }
    far_route *made = NULL;
    FAR_TRY(far_route_create(link->link, &shape, &made));
    FAR_TRY(far_rail_add(made, "memory", far_pointer(method), NULL));
    link->routes[method] = made;
    return FAR_OK;
}

static far_status use_method(far_shm_link *link, far_shm_method method, const char *reason,
                             far_answer *answer)
{
    answer->route = link->routes[method];
    if (!answer->reason)
        answer->reason = reason;
    return FAR_OK;
}

static void note_fallback(const char *denial, far_answer *answer)
{
    if (!answer->reason)
        answer->reason = denial;
    answer->fallback = true;
}

static const char *explain_denial(far_denial denial)
{
    if (denial == FAR_DENIAL_OPTION)
        return "cma is denied: the destination's agent does not have it among its paths";
    if (denial == FAR_DENIAL_NAMESPACE)
        return "cma is denied: the source's process is outside the destination's PID namespace";
    return "cma is denied: the system refuses process_vm_readv (Yama, seccomp or another user)";
}

static far_status choose_for_host(far_shm_link *link, const far_query *query, far_answer *answer)
{
    bool read = query->kind == FAR_CHUNK_READ;
    bool mapped = read ? query->remote.mapped : query->local.mapped;
    if (mapped && query->allowed & FAR_PATH_BIT(FAR_PATH_MAPPED)) {
        if (!atomic_load_explicit(&link->mapped_denied, memory_order_relaxed))
            return use_method(link, read ? FAR_METHOD_MAPPED_READ : FAR_METHOD_MAPPED_WRITE,
                              "the source is memory from farcopy's allocator", answer);
        note_fallback("mapped is denied: the destination's process could not map the source",
                      answer);
    } else if (mapped) {
        answer->reason = "mapped is not among the allowed paths";
    }

    bool ring = query->allowed & FAR_PATH_BIT(FAR_PATH_RING);
    bool cma = query->allowed & FAR_PATH_BIT(FAR_PATH_CMA);
    uint64_t threshold = link->endpoint.shm->settings->cma_threshold;
    bool suits_cma = (read && query->blocks <= FEW_BLOCKS) ||
                     query->bytes / query->blocks >= (threshold ? threshold : FAR_CMA_THRESHOLD);
    if (cma && (suits_cma || !ring)) {
        far_denial denial = read ? atomic_load(&link->endpoint.cma_denial)
                                 : (far_denial)atomic_load(&link->endpoint.queue->cma_denial);
        /* A transfer from a dying peer must fail with FAR_ERR_PEER_LOST, and not as a forbidden
         * fallback. */
        if (denial && read && far_shm_peer_may_be_dying(&link->endpoint)) {
            far_shm_watch_liveness(link);
            return FAR_PENDING;
        }
        const far_tuner *tuner = far_shm_tuner_of(link, query->kind);
        if (!denial && ring && !threshold && query->bytes >= FAR_LARGE_BYTES &&
            far_tuner_picks_second(tuner))
            return use_method(link, FAR_METHOD_RING,
                              tuner->trial
                                  ? "ring is being timed against cma"
                                  : "ring was measured to be faster than cma with this peer",
                              answer);
        if (!denial)
            return use_method(
                link, read ? FAR_METHOD_CMA_READ : FAR_METHOD_CMA_WRITE,
                "the source is not memory from farcopy's allocator, which mapped needs", answer);
        answer->reason = NULL;
        note_fallback(explain_denial(denial), answer);
    }
    if (ring)
        return use_method(link, FAR_METHOD_RING,
                          suits_cma
                              ? "cma is not among the allowed paths"
                              : "the source is not memory from farcopy's allocator, which mapped "
                                "needs, and its blocks are too small for cma",
                          answer);
    if (!answer->reason)
        answer->reason = "the source is not memory from farcopy's allocator, which mapped needs";
    return FAR_ERR_NO_PATH;
}

static bool has_gpu(const far_query *query)
{
    return query->local.kind == FAR_KIND_GPU || query->remote.kind == FAR_KIND_GPU;
}

/* The caller holds `use`, and the endpoint is up. */
static far_status choose(far_shm_link *link, const far_query *query, far_answer *answer)
{
    /* The loop is about to find that the connection has ended, and will then have the transfer
     * routed again. */
    if (far_shm_endpoint_check(&link->endpoint) != FAR_OK) {
        far_loop_defer(link->endpoint.shm->loop, &link->liveness_check, 0);
        return FAR_PENDING;
    }
    answer->generation = link->generation;
    if (query->kind == FAR_CHUNK_NOTIFY)
        return use_method(link, FAR_METHOD_RING,
                          "a notification to this host goes through shared memory", answer);
    return has_gpu(query) ? use_method(link, far_gpu_ipc_choose(link, query, answer), NULL, answer)
                          : choose_for_host(link, query, answer);
}

far_status far_shm_route(void *context, const far_query *query, far_answer *answer)
{
    far_shm_link *link = context;
    if (has_gpu(query) && !(query->allowed & FAR_PATH_BIT(FAR_PATH_CUDA)))
        return FAR_ERR_NO_PATH;
    if (link->routes[FAR_METHOD_SELF] && has_gpu(query))
        return use_method(link, far_gpu_ipc_choose(link, query, answer), NULL, answer);
    if (link->routes[FAR_METHOD_SELF] && query->kind != FAR_CHUNK_NOTIFY &&
        query->allowed & FAR_PATH_BIT(FAR_PATH_MAPPED))
        return use_method(link, FAR_METHOD_SELF, "both ends are this agent's memory", answer);
    if (!link->same_host) {
        answer->reason = "the peer is on another host";
        return far_fabric_route(link, query, answer);
    }

    far_read_lock(&link->endpoint.use);
    bool up = link->endpoint.up;
    far_status status = up ? choose(link, query, answer) : FAR_PENDING;
    far_read_unlock(&link->endpoint.use);
    return up ? status : far_shm_dial_request(link, query, answer);
}
