/* A link is the initiator's side of a connection. */
#ifndef FAR_SHM_LINK_H
#define FAR_SHM_LINK_H

#include "backends/shm/endpoint.h"

#include <farcopy/backend/handshake.h>

/* The methods by which a chunk can be moved. Each method has its own route. */
typedef enum far_shm_method {
    FAR_METHOD_SELF,
    FAR_METHOD_MAPPED_READ, /* the initiator pulls */
    FAR_METHOD_CMA_READ,
    FAR_METHOD_MAPPED_WRITE, /* the owner pulls, on request */
    FAR_METHOD_CMA_WRITE,
    FAR_METHOD_RING, /* reads, writes, notifications and calls */

    /* The remaining methods are on `cuda`. A pull is a read, or any transfer within one agent. */
    FAR_METHOD_RELAY, /* a request as on `ring` */
    FAR_METHOD_GPU_WRITE,
    FAR_METHOD_BUS_WRITE,  /* from host memory, or from another GPU */
    FAR_METHOD_HOST_WRITE, /* into host memory, or staged */
    /* From pinned memory, through the initiator's bounce buffer. */
    FAR_METHOD_BOUNCED_WRITE,
    FAR_METHOD_GPU_PULL,
    FAR_METHOD_BUS_PULL,
    FAR_METHOD_IMPORT_PULL, /* into pinned memory */
    FAR_METHOD_STAGED_PULL,
    FAR_METHOD_FABRIC_PULL, /* from another host */
    FAR_METHODS,
} far_shm_method;

typedef enum far_shm_dial_state {
    FAR_DIAL_IDLE, /* or connected */
    FAR_DIAL_BUSY,
    FAR_DIAL_FAILED,
} far_shm_dial_state;

typedef struct far_shm_dial {
    /* The endpoint's lock protects these fields. */
    far_shm_dial_state state;
    uint64_t begun_at;
    far_error failure;
    bool final; /* no other backend could reach the peer either */

    /* Only the loop's thread uses these fields. */
    far_task task;
    far_handshake *handshake; /* null unless it is under way */
    unsigned hang_ups;
    bool was_up;
    bool died;
} far_shm_dial;

/* The initiator's record of a request. */
typedef struct far_shm_slot {
    far_chunk *chunk; /* null if the chunk was handed back early */
    uint32_t units;
    /* True from the posting of the request until its answer is taken. During that time the
     * endpoint's lock protects the other fields. */
    atomic_bool posted;
    bool blocking;
    /* The bit of the bounce buffer's part that the request holds, or 0. */
    uint8_t bounce;
    bool on_gpu; /* the local side is GPU memory */
    /* The range of the chunk that the request covers. A chunk of very many regions takes several
     * requests in a row. */
    far_cursor begin;
    far_cursor end;
    uint64_t payload; /* the payload's offset in the body */
    uint64_t work;    /* the bytes that the owner has to pull */
} far_shm_slot;

typedef struct far_shm_link {
    far_shm_endpoint endpoint;
    far_link *link;
    bool same_host;
    struct far_fabric *_Atomic fabric; /* from the first read that could use it */
    far_shm_dial dial;
    far_task liveness_check;

    /* Only the loop's thread uses these fields, while it tears down a lost connection. */
    far_task teardown;
    far_error loss; /* FAR_OK at other times */
    /* The owner has stopped serving, so none of the connection's requests can still take effect. */
    bool owner_stopped;

    /* `use` protects these fields, as it does the endpoint's. A transfer stays on the connection
     * that it was routed to, so that a transfer which began before a revocation cannot go on after
     * it. */
    uint64_t generation;
    far_route *routes[FAR_METHODS];
    far_shm_slot *slots; /* by request number */
    bool revoked;        /* the last connection ended by revocation */

    atomic_bool mapped_denied;
    /* These choose between `cma` and `ring`, one for reads and one for writes. */
    far_tuner tuners[2];

    /* A thread that posts changes these fields without a lock. */
    _Atomic uint64_t busy_units[FAR_SHM_QUEUE_MAX_UNITS / 64];
    _Atomic uint32_t urgent_put;
    _Atomic uint32_t bulk_put;
    /* The unit at which a large transfer first looks for room. */
    _Atomic uint32_t next_unit;
    _Atomic uint32_t posted;      /* the number of posted requests */
    _Atomic uint64_t posted_work; /* the sum of their `work` */
    /* When a poller rings the doorbell that was left out for a call, or 0. See waiter.c. */
    _Atomic uint64_t ring_at;
    /* An answer from a GPU is due before this time. */
    _Atomic uint64_t poll_until;
    /* A liveness check is scheduled. A poster reads this flag after increasing `posted`, and the
     * check clears the flag before reading `posted`. */
    atomic_bool check_scheduled;

    /* These fields are written under the endpoint's lock. */
    _Atomic uint32_t answers_taken;
    uint32_t pollers;
    /* Chunks that wait for room in the shared queue, or for an export or import. */
    far_chunk *parked;
    /* The allocations that the owner was asked to export. */
    far_table requested;
} far_shm_link;

/* Returns a chunk's method, which is stored as the context of its rail. */
static inline far_shm_method far_shm_method_of(const far_chunk *chunk)
{
    return (far_shm_method)(uintptr_t)chunk->rail_context;
}

/* Returns the path that a request of this method names in its header. */
static inline unsigned far_shm_path_of(far_shm_method method)
{
    if (method == FAR_METHOD_RING || method == FAR_METHOD_RELAY)
        return FAR_PATH_RING;
    if (method > FAR_METHOD_RELAY)
        return FAR_PATH_CUDA;
    return method == FAR_METHOD_CMA_READ || method == FAR_METHOD_CMA_WRITE ? FAR_PATH_CMA
                                                                           : FAR_PATH_MAPPED;
}

/* The mean block size from which `cma` is preferred to `ring`, unless an option says otherwise. */
#define FAR_CMA_THRESHOLD (16 * FAR_KIB)

static inline far_tuner *far_shm_tuner_of(far_shm_link *link, far_chunk_kind kind)
{
    return &link->tuners[kind == FAR_CHUNK_WRITE];
}

/* ---- link.c ---- */

far_status far_shm_link_open(void *state, far_link *core_link, void **context);
void far_shm_link_close(void *context);
void far_shm_submit(void *context, far_chunk *chunk);

/* Takes `use` to read, or fails if the connection that the chunk was routed to has ended. */
far_status far_shm_link_enter(far_shm_link *link, const far_chunk *chunk);

/* Hands a chunk back to the core. No lock may be held. FAR_PENDING means that the chunk is still in
 * flight or parked, and then nothing happens. */
void far_shm_hand_back(far_shm_link *link, far_chunk *chunk, far_status status);

/* Parking keeps a chunk until far_shm_unpark has all parked chunks issued again. The caller of
 * far_shm_park holds the endpoint's lock. */
void far_shm_park(far_shm_link *link, far_chunk *chunk);
void far_shm_unpark(far_shm_link *link);

/* Has the loop check periodically whether the owner is alive, while chunks are outstanding. */
void far_shm_watch_liveness(far_shm_link *link);

/* ---- dial.c ---- */

/* Starts connecting if necessary and returns FAR_PENDING, or returns why the peer could not be
 * reached. In the latter case it also fills in `answer`. */
far_status far_shm_dial_request(far_shm_link *link, const far_query *query, far_answer *answer);

/* These run on the loop. Forgetting drops a handshake that is under way. */
void far_shm_dial_forget(far_shm_link *link);
void far_shm_dial_run(far_task *task);
void far_shm_dial_advance(far_shm_link *link);

/* ---- routing.c ---- */

/* Does nothing if the link has the route already. */
far_status far_shm_make_route(far_shm_link *link, far_shm_method method);
far_status far_shm_route(void *context, const far_query *query, far_answer *answer);

/* ---- pull.c ---- */

/* Copies a chunk on the calling thread. The caller holds `use`, unless the method is
 * FAR_METHOD_SELF. */
far_status far_shm_pull(far_shm_link *link, far_chunk *chunk);

/* Asks the owner to export the allocation that contains a source, unless it is already imported or
 * requested. The caller holds the endpoint's lock. */
far_status far_shm_request_export(far_shm_link *link, const far_region_view *source);

/* Asks for the allocations that contain the sources. Returns FAR_PENDING once the chunk is
 * parked. */
far_status far_shm_await_imports(far_shm_link *link, far_chunk *chunk,
                                 const far_region_table *sources);

/* ---- gpu_ipc/link.c. The callers hold `use`, unless the link is to the agent itself ---- */

void far_gpu_ipc_shape(far_shm_method method, unsigned threads, far_route_shape *shape);
far_shm_method far_gpu_ipc_choose(far_shm_link *link, const far_query *query, far_answer *answer);
far_status far_gpu_ipc_pull(far_shm_link *link, far_chunk *chunk, far_cursor from);

/* Writes a whole chunk into a request's body as a far_picks and indices. Returns false if the chunk
 * cannot be expressed in that form. */
bool far_gpu_ipc_write_picks(const far_chunk *chunk, uint8_t *body, far_batch *batch);

/* Copies between this agent's GPU regions and a request's payload, or from the agent's pinned
 * memory into the slot's part of the bounce buffer. Returns FAR_PENDING if a call of far_shm_resume
 * will follow. */
far_status far_gpu_ipc_relay(far_shm_link *link, const far_shm_slot *slot, uint8_t *payload);

/* ---- gpu_ipc/bounce.c. The callers hold `use` ---- */

#define FAR_BOUNCE_PARTS 4
#define FAR_BOUNCE_PART_BYTES (16 * FAR_MIB)

static inline uint64_t far_bounce_offset(const far_shm_slot *slot)
{
    return (uint64_t)__builtin_ctz(slot->bounce) * FAR_BOUNCE_PART_BYTES;
}

/* Returns whether this process can use a bounce buffer to write to these GPU regions of the
 * owner. */
bool far_gpu_ipc_may_bounce(far_shm_link *link, const far_side *to);

/* Creates the bounce buffer, unless it exists. The caller does not hold the endpoint's lock. */
void far_gpu_ipc_make_bounce(far_shm_link *link, const far_batch *batch);

/* Reserves a part of the bounce buffer for the slot. Returns FAR_PENDING if the chunk has to wait,
 * and FAR_REQUEST_DENIED if the buffer cannot be used. The caller holds the endpoint's lock. */
far_status far_gpu_ipc_reserve_bounce(far_shm_link *link, far_shm_slot *slot,
                                      const far_batch *batch);

/* Rewrites a request, whose only view is at `source`, so that it reads from the slot's part. */
void far_gpu_ipc_redirect_to_bounce(far_shm_link *link, const far_shm_slot *slot,
                                    const far_batch *batch, far_region_view *source);

/* ---- mapped_window.c ---- */

far_status far_shm_map(void *context, const far_region_view *region,
                       far_mapped_window **mapped_window);

/* ---- request.c ---- */

far_status far_shm_post_request(far_shm_link *link, far_chunk *chunk);

/* ---- answer.c ---- */

void far_shm_resume(far_shm_link *link, far_shm_slot *slot, far_status status);
void far_shm_cancel_pending(void *context);
far_poll far_shm_poll(void *context);
void far_shm_set_polling(void *context, bool polling);

/* Processes the answers that have arrived. No lock may be held. */
void far_shm_reap(far_shm_link *link);

/* Clears the requests of an endpoint that has stopped, and returns all of their chunks and the
 * parked ones. Adds the number of requests that block new transfers to `*blocking`. */
far_chunk *far_shm_abandon_requests(far_shm_link *link, unsigned *blocking);

#endif
