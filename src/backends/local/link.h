/* The initiator's end of a connection. */
#ifndef FAR_LOCAL_LINK_H
#define FAR_LOCAL_LINK_H

#include "backends/local/end.h"

/* How a chunk is moved. Each has a route. */
typedef enum far_way {
    FAR_WAY_SELF,
    FAR_WAY_MAPPED_READ, /* pulled here */
    FAR_WAY_CMA_READ,
    FAR_WAY_MAPPED_WRITE, /* pulled by the owner, on request */
    FAR_WAY_CMA_WRITE,
    FAR_WAY_RING, /* reads, writes, notifications and calls */

    /* On `cuda`. A pull is a read, or any transfer within one agent. */
    FAR_WAY_RELAY, /* a request as on `ring` */
    FAR_WAY_GPU_WRITE,
    FAR_WAY_BUS_WRITE,     /* from host memory, or from another GPU */
    FAR_WAY_HOST_WRITE,    /* into host memory, or staged */
    FAR_WAY_BOUNCED_WRITE, /* from pinned memory, through GPU memory of the initiator's */
    FAR_WAY_GPU_PULL,
    FAR_WAY_BUS_PULL,
    FAR_WAY_IMPORT_PULL, /* into pinned memory */
    FAR_WAY_STAGED_PULL,
    FAR_WAY_FABRIC_PULL, /* from another host */
    FAR_WAYS,
} far_way;

typedef enum far_local_dial_state {
    FAR_DIAL_IDLE, /* or connected */
    FAR_DIAL_BUSY,
    FAR_DIAL_FAILED,
} far_local_dial_state;

typedef struct far_local_dial {
    /* Under the end's lock. */
    far_local_dial_state state;
    uint64_t begun_at;
    far_status failure;
    bool final; /* no other backend could reach the peer either */
    char message[FAR_MESSAGE_BYTES];

    /* The loop's thread alone. */
    far_task task;
    far_transcript transcript;
    unsigned hang_ups;
    bool proved;
    bool was_up;
    bool died;
} far_local_dial;

/* The initiator's record of a request. */
typedef struct far_slot {
    far_chunk *chunk; /* null if that was handed back early */
    uint32_t units;
    /* And its answer has not been taken. Meanwhile the rest is under the end's lock. */
    atomic_bool posted;
    bool unsettled;
    uint8_t bounce;   /* a bit for the part of the bounce buffer that it has, or 0 */
    bool on_gpu;      /* its local side */
    far_cursor begin; /* a chunk of very many regions takes several requests in a row */
    far_cursor end;
    uint64_t payload; /* where in the body */
    uint64_t work;    /* the bytes that the owner has to pull */
} far_slot;

typedef struct far_local_link {
    far_end end;
    far_link *link;
    bool same_host;
    struct far_fabric *_Atomic fabric; /* from the first read that could use it */
    far_local_dial dial;
    far_task pulse;

    /* The loop's thread alone, while it ends a connection that is lost. */
    far_task ending;
    far_error loss;     /* FAR_OK at other times */
    bool owner_stopped; /* so none of the connection's requests can still take effect */

    /* Like the end's fields under `use`. A transfer stays on the connection that it was routed to,
     * so that one which began before a revocation cannot go on after it. */
    uint64_t generation;
    far_route *routes[FAR_WAYS];
    far_slot *slots; /* by request number */
    bool revoked;    /* that is how the last connection ended */

    atomic_bool mapped_denied;
    far_race races[2]; /* of `cma` against `ring`: for reads, and for writes */

    /* A thread that posts changes these with no lock. */
    _Atomic uint64_t busy_units[FAR_LANE_MOST_UNITS / 64];
    _Atomic uint32_t urgent_put;
    _Atomic uint32_t bulk_put;
    _Atomic uint32_t next_in_round; /* the unit where a large transfer looks for room first */
    _Atomic uint32_t posted;        /* requests */
    _Atomic uint64_t posted_work;   /* the sum of theirs */
    _Atomic uint64_t eager_until;   /* an answer from a GPU is due before this time */
    atomic_bool pulsing; /* looked at after `posted` has grown, and cleared before it is read */

    /* Written under the end's lock. */
    _Atomic uint32_t answers_taken;
    uint32_t attendants;
    far_chunk *parked; /* they wait for room in the lane, or for a loan */
    far_table wanted;  /* the allocations that were asked for */
} far_local_link;

/* A rail's context holds its way. */
static inline far_way far_way_of(const far_chunk *chunk)
{
    return (far_way)(uintptr_t)chunk->rail_context;
}

/* What a request of this way names. */
static inline unsigned far_path_of(far_way way)
{
    if (way == FAR_WAY_RING || way == FAR_WAY_RELAY)
        return FAR_PATH_RING;
    if (way > FAR_WAY_RELAY)
        return FAR_PATH_CUDA;
    return way == FAR_WAY_CMA_READ || way == FAR_WAY_CMA_WRITE ? FAR_PATH_CMA : FAR_PATH_MAPPED;
}

/* The mean block size from which `cma` is preferred to `ring`, unless an option says otherwise. */
#define FAR_CMA_THRESHOLD (16 * FAR_KIB)

static inline far_race *far_race_of(far_local_link *link, far_chunk_kind kind)
{
    return &link->races[kind == FAR_CHUNK_WRITE];
}

/* ---- link.c ---- */

far_status far_local_link_open(void *state, far_link *core_link, void **context);
void far_local_link_close(void *context);
void far_local_submit(void *context, far_chunk *chunk);

/* Takes `use` to read if the chunk's connection still stands. */
far_status far_local_link_enter(far_local_link *link, const far_chunk *chunk);

/* With no lock held. FAR_PENDING stands for a chunk that is somebody else's now. */
void far_local_hand_back(far_local_link *link, far_chunk *chunk, far_status status);

/* Under the end's lock: keeps a chunk until far_local_unpark has all of them issued again. */
void far_local_park(far_local_link *link, far_chunk *chunk);
void far_local_unpark(far_local_link *link);

/* Has the loop look whether the owner lives: now, or from time to time while chunks are out. */
void far_local_take_pulse(far_local_link *link);
void far_local_keep_pulse(far_local_link *link);

/* ---- dial.c ---- */

/* Gives FAR_PENDING, or why the peer could not be reached. Sets `answer` with the latter. */
far_status far_local_dial_request(far_local_link *link, const far_query *query, far_answer *answer);

/* On the loop. */
void far_local_dial_run(far_task *task);
void far_local_dial_advance(far_local_link *link);

/* ---- choose.c ---- */

far_status far_local_make_route(far_local_link *link, far_way way, far_route **route);
far_status far_local_route(void *context, const far_query *query, far_answer *answer);

/* ---- pull.c: these two finish a chunk on the calling thread ---- */

far_status far_local_copy_within(far_chunk *chunk);
far_status far_local_pull(far_local_link *link, far_chunk *chunk);

/* Under the end's lock: asks for the allocation around a source, unless it is here or asked for. */
far_status far_local_want(far_local_link *link, const far_region_view *source);

/* Asks for the allocations around the sources. Gives FAR_PENDING once the chunk is parked. */
far_status far_local_await_loans(far_local_link *link, far_chunk *chunk,
                                 const far_region_view *const *sources, uint32_t count);

/* ---- cuda_link.c. The callers hold `use`, unless the link is the agent's own ---- */

void far_cuda_shape(far_way way, unsigned threads, far_route_shape *shape);
far_status far_cuda_route(far_local_link *link, const far_query *query, far_answer *answer);
far_status far_cuda_pull(far_local_link *link, far_chunk *chunk);

/* Writes a whole chunk into a request's body as picks, if it lends itself to that. */
bool far_cuda_write_picks(const far_chunk *chunk, uint8_t *body, far_batch *batch);

/* Copies between this agent's GPU regions and a request's payload, or from its pinned memory
 * into the slot's part of the bounce buffer. Gives FAR_PENDING if far_local_resume will follow. */
far_status far_cuda_relay(far_local_link *link, const far_slot *slot, uint8_t *payload);

/* ---- cuda_bounce.c. The callers hold `use` ---- */

#define FAR_BOUNCE_PARTS 4
#define FAR_BOUNCE_PART_BYTES (16 * FAR_MIB)

static inline uint64_t far_bounce_offset(const far_slot *slot)
{
    return (uint64_t)__builtin_ctz(slot->bounce) * FAR_BOUNCE_PART_BYTES;
}

/* Whether this process can pass pinned memory on to these GPU regions of the owner's. */
bool far_cuda_may_bounce(far_local_link *link, const far_side *to);

/* Makes the buffer, unless there is one. No lock is held. */
void far_cuda_make_bounce(far_local_link *link, const far_batch *batch);

/* Under the end's lock. Gives the slot a part, or FAR_PENDING, or FAR_REQUEST_DENIED. */
far_status far_cuda_reserve_bounce(far_local_link *link, far_slot *slot, const far_batch *batch);

/* Rewrites a request, whose only view is at `source`, so that it reads from the slot's part. */
void far_cuda_aim_at_bounce(far_local_link *link, const far_slot *slot, const far_batch *batch,
                            far_region_view *source);

/* ---- aperture.c ---- */

far_status far_local_map(void *context, const far_region_view *region, far_aperture **aperture);

/* ---- request.c ---- */

far_status far_local_request(far_local_link *link, far_chunk *chunk);
void far_local_resume(far_local_link *link, far_slot *slot, far_status status);
void far_local_sweep(void *context);
far_poll far_local_poll(void *context);
void far_local_attend(void *context, bool attending);

/* With no lock held: takes the answers that are there. */
void far_local_reap(far_local_link *link);

/* For an end that has stopped. Returns all chunks, and counts the unsettled requests. */
far_chunk *far_local_abandon_requests(far_local_link *link, unsigned *unsettled);

#endif
