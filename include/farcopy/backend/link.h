/* A link is the core's record of one backend towards one peer, and it outlives connections. A route
 * is one way over a link, on one path: a queue of transfers and a set of rails. */
#ifndef FARCOPY_BACKEND_LINK_H
#define FARCOPY_BACKEND_LINK_H

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/options.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_link far_link;
typedef struct far_route far_route;

#define FAR_SECRET_BYTES 32

/* Identifies the agent at one end of a connection. */
typedef struct far_identity {
    const char *name;
    uint64_t incarnation;
    const uint8_t *secret; /* FAR_SECRET_BYTES */
} far_identity;

FAR_API const far_identity *far_agent_identity(const far_agent *agent);
FAR_API const far_identity *far_link_identity(const far_link *link);
FAR_API bool far_link_is_self(const far_link *link);

/* What this backend's `address` gave in the peer's process. Null if it has no such backend. */
FAR_API const void *far_link_address(const far_link *link, size_t *length);

/* The same from the metadata that was loaded last, where the other keeps to the first. Both last as
 * long as the link, so the address has changed only if the pointer has. */
FAR_API const void *far_link_latest_address(const far_link *link, size_t *length);

/* Says what keeps the link from working, for the error of a transfer that times out. The text is
 * copied, and an empty one takes it back. */
FAR_API void far_link_set_diagnosis(far_link *link, const char *text);

/* The epoch of the newest metadata that was loaded; the peer wants it for far_session_open. */
FAR_API uint64_t far_link_metadata_epoch(const far_link *link);

/* Makes the core route again the transfers for which `route` gave FAR_PENDING. */
FAR_API void far_link_changed(far_link *link);

/* Between these two calls, which nest, no new transfer to the peer begins on any path. If the link
 * is closed in between, transfers stay blocked until the next link towards that agent gives a route
 * for a notification. */
FAR_API void far_link_block_transfers(far_link *link);
FAR_API void far_link_unblock_transfers(far_link *link);

/* A backend calls this when it has lost a connection with a write in doubt, and the peer stops that
 * write when it accepts the next connection. No transfer to the peer begins until the link gives a
 * route for a notification. */
FAR_API void far_link_require_connection(far_link *link);

/* Posts a call to the `answer` of the same backend in the peer's agent, over any path that carries
 * calls. The message is copied, and may be answered twice. The caller tests and releases `*call`,
 * which is left null after an error. */
FAR_API far_status far_link_call(far_link *link, const void *message, size_t length, void *reply,
                                 size_t reply_length, far_transfer **call);

enum far_route_flags {
    /* Submit mostly finishes a chunk itself, and the route has one rail that is always up: a small
     * transfer skips the queue and its lock. */
    FAR_ROUTE_DIRECT = 1 << 0,
    FAR_ROUTE_FLUSHES = 1 << 1, /* wants a FAR_CHUNK_FLUSH at the end of a durable write */
    FAR_ROUTE_SAMPLED = 1 << 2, /* its rails are network links, whose speed is measured */

    /* Submit is quick, so the thread that makes room for a chunk submits it, and no copy thread is
     * woken. Poll is then only called by threads that wait. */
    FAR_ROUTE_EAGER = 1 << 3,

    /* Poll never gives FAR_POLL_NEEDED for its chunks, so a thread that posts does not call it. */
    FAR_ROUTE_SIGNALLED = 1 << 4,

    /* It stages GPU memory, and each chunk may wait a millisecond for its launch. So a large
     * transfer with a GPU gets chunks of up to FAR_ROUTE_GPU_FACTOR times `chunk_bytes`. */
    FAR_ROUTE_STAGES = 1 << 5,

    /* Every transfer is one chunk, whatever its size: see <farcopy/backend/whole_chunk.h>. */
    FAR_ROUTE_WHOLE = 1 << 6,
};

#define FAR_ROUTE_GPU_FACTOR 8

typedef struct far_route_shape {
    unsigned path; /* index into the backend's paths */
    uint32_t flags;
    uint64_t chunk_bytes; /* the most in a chunk; below 4 GiB */
    uint64_t chunk_blocks;
    uint64_t least_chunk_bytes; /* chunks shrink to this to spread a transfer; 0: they do not */
    /* A transfer within both of the next two limits is one urgent chunk, which the posting thread
     * submits. */
    uint64_t small_bytes;
    uint64_t small_blocks; /* the most blocks in such a transfer */
    unsigned queue_depth;  /* bulk chunks in flight on each rail */
    unsigned max_pollers;  /* threads that may submit and poll at a time */
} far_route_shape;

/* The shape may grow at its end. The fields beyond the caller's `size` count as zero. */
FAR_API far_status far_route_create_sized(far_link *link, const far_route_shape *shape, size_t size,
                                          far_route **route);

/* Routes and rails last as long as their link. A new rail is up. `name` is copied. */
static inline far_status far_route_create(far_link *link, const far_route_shape *shape,
                                          far_route **route)
{
    return far_route_create_sized(link, shape, sizeof *shape, route);
}

FAR_API far_status far_rail_add(far_route *route, const char *name, void *context, far_rail **rail);

/* A rail that is down gets no chunks; the backend hands back those that it has. */
FAR_API void far_rail_set_up(far_rail *rail, bool up);

/* The round trip of an idle rail, for which the scheduler keeps more in flight. */
FAR_API void far_rail_set_latency(far_rail *rail, uint64_t latency);

/* Once every rail is down and the peer is known to be gone: until a rail is up again, the transfers
 * that are queued on the route fail with this status and this thread's message. */
FAR_API void far_route_fail(far_route *route, far_status status);

/* Works like far_route_fail, but starts those transfers afresh on what `route` answers now. */
FAR_API void far_route_reroute(far_route *route);

/* Has a copy thread poll the link, unless a thread is polling this route already. A backend calls
 * this when work that only polling will finish has begun outside `submit` and `poll`. */
FAR_API void far_route_ensure_poller(far_route *route);

/* Returns whether the route has queued transfers, or chunks in flight. */
FAR_API bool far_route_is_busy(far_route *route);

typedef struct far_side {
    far_kind kind;
    bool mapped; /* every region has an allocation */
    size_t count;
    far_region *const *regions;
} far_side;

typedef struct far_query {
    far_chunk_kind
        kind;         /* for FAR_CHUNK_NOTIFY, which stands for a call too, the sides are empty */
    uint32_t allowed; /* a bit for each of this backend's paths */
    bool named;       /* the caller named the allowed paths */
    uint64_t blocks;
    uint64_t bytes;
    uint64_t posted_at; /* a connection that failed before this is tried again */
    far_side local;
    far_side remote;
    const struct far_window_op *window_op; /* null, but see <farcopy/backend/window_op.h> */
    uint32_t hint;        /* all that far_chunk_reroute_with was given since the post */
    bool last_resort;     /* for a network backend: no later one could take this data */
    uint64_t reply_bytes; /* of a call */
    bool posted; /* a posted notification, or the call for its receipt: these keep to one backend */
    bool connects_only; /* nothing is to be sent, so FAR_OK needs no route */
} far_query;

typedef struct far_answer {
    far_route *route;
    const char *reason;  /* why this path, or why none; lives as long as the agent; may be null */
    bool fallback;       /* a faster path would have served, but is denied */
    bool final;          /* with an error: ask no other backend */
    uint64_t generation; /* the backend's own, such as which connection it means */
} far_answer;

#ifdef __cplusplus
}
#endif

#endif
