/* The interface between the core and a backend. Applications do not need it.
 *
 * A backend offers paths and moves chunks. The core slices transfers, picks rails, and owns
 * deadlines, cancellation, retries, notifications and statistics.
 *
 *     link     the core's record of one backend towards one peer; it outlives connections
 *     route    one way over a link, on one path: a queue of transfers and a set of rails
 *     chunk    a piece of a transfer, which the backend resolves into batches of segments
 *     session  the owner's record of another agent that has connected to it
 *
 * While it calls a backend, the core holds no lock that the calls below take. The backend must hold
 * none of its own when it hands a chunk back, because the core may go straight on to route and
 * submit.
 */
#ifndef FARCOPY_BACKEND_H
#define FARCOPY_BACKEND_H

#include <farcopy/farcopy.h>

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FAR_BACKEND_VERSION 1

typedef struct far_link far_link;
typedef struct far_route far_route;
typedef struct far_rail far_rail;
typedef struct far_session far_session;
typedef struct far_loop far_loop;
typedef struct far_mapped_window far_mapped_window;

/* ---- Errors and the log -------------------------------------------------------------------- */

/* Sets this thread's message and returns `status`. far_last_error() may be among the arguments. */
FAR_API far_status far_fail(far_status status, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

/* The same, with the status and the end of the message taken from an errno value. */
FAR_API far_status far_fail_errno(int error, const char *format, ...)
    __attribute__((cold, format(printf, 2, 3)));

FAR_API bool far_log_enabled(far_log_level level);
FAR_API void far_log(far_log_level level, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* ---- Regions ------------------------------------------------------------------------------- */

#define FAR_MAX_BACKENDS 8
#define FAR_SECRET_BYTES 32
#define FAR_UUID_BYTES 16

/* A key is a slot below FAR_MAX_REGIONS over a generation that grows with each registration. */
#define FAR_KEY_SLOT(key) ((uint64_t)(key) >> 42)

/* The first member of every region, the agent's own or a peer's. It never changes. */
typedef struct far_region_view {
    uint64_t key;
    uint64_t address;
    uint64_t length;
    /* The id of the far_memory_allocate allocation within its process, or 0 for other memory. */
    uint64_t allocation;
    uint64_t allocation_offset; /* where the region starts in that allocation */
    uint64_t span; /* in GPU memory: equal among an agent's regions in the same allocations */
    far_kind kind;
    uint32_t flags;
    int device;                   /* the GPU's ordinal in the owner's process, or -1 */
    uint8_t uuid[FAR_UUID_BYTES]; /* the GPU's id, the same in every process */
} far_region_view;

static inline const far_region_view *far_region_view_of(const far_region *region)
{
    return (const far_region_view *)(const void *)region;
}

/* One pointer in each of the agent's own regions that is the backend's to use. */
FAR_API void **far_region_context(far_region *region, unsigned backend_index);

/* The agent's own memory is touched only between enter and leave, and deregistering waits for that:
 * never stay inside while waiting for a peer. Entering a closed region gives FAR_ERR_STALE. */
FAR_API far_status far_region_enter(far_region *region);
FAR_API void far_region_leave(far_region *region);

/* Take and drop a reference, which keeps the struct alive but not the memory behind it. A chunk's
 * regions need no extra reference. */
FAR_API void far_region_hold(far_region *region);
FAR_API void far_region_drop(far_region *region);

/* ---- Chunks -------------------------------------------------------------------------------- */

typedef enum far_chunk_kind {
    FAR_CHUNK_READ = FAR_READ,
    FAR_CHUNK_WRITE = FAR_WRITE,
    FAR_CHUNK_NOTIFY = 3, /* done once far_session_notify has returned at the peer */
    FAR_CHUNK_FLUSH = 4, /* follows the writes of a durable transfer, on a route that asks for it */
    /* For a backend that declares FAR_BACKEND_CALLS; routed as a notification. It is done once
     * far_session_call has returned at the peer and its reply is here. Unless it is repeatable it
     * must not be served twice: if its connection breaks and it may have been served, it ends with
     * FAR_ERR_UNKNOWN_OUTCOME, or with FAR_ERR_PEER_LOST if the peer is known to be dead. */
    FAR_CHUNK_CALL = 5,
} far_chunk_kind;

/* From this size on, a cached copy would only push the caller's data out of the caches. */
#define FAR_LARGE_BYTES (UINT64_C(2) << 20)

enum far_chunk_flags {
    FAR_CHUNK_URGENT = 1 << 0,  /* a whole small transfer: let it pass bulk data */
    FAR_CHUNK_LARGE = 1 << 1,   /* its transfer has FAR_LARGE_BYTES: stream the stores */
    FAR_CHUNK_DURABLE = 1 << 2, /* its transfer has FAR_TRANSFER_DURABLE */
    FAR_CHUNK_RETRIED = 1 << 3,
    FAR_CHUNK_REPEATABLE = 1 << 4, /* a call that may be sent again once it has stopped */

    /* A backend may ignore these two flags. A harmless message may take effect at any later time,
     * so it is stopped as a read is, without a fence. An unconfirmed message is a harmless
     * notification with the number 0. It is done once it is in a connection, behind the earlier
     * ones, from which the peer can take it even after this process has ended. The core finds out
     * if it is lost. */
    FAR_CHUNK_HARMLESS = 1 << 5,
    FAR_CHUNK_UNCONFIRMED = 1 << 6,
};

#define FAR_MAX_UNCONFIRMED (1U << 14) /* bytes in an unconfirmed message */

typedef struct far_chunk {
    far_chunk_kind kind;
    uint32_t flags;
    uint64_t bytes;
    uint64_t blocks;   /* it resolves into no more segments than this */
    uint64_t transfer; /* equal among the chunks of one running transfer */
    far_rail *rail;
    void *rail_context;

    const void *message; /* FAR_CHUNK_NOTIFY and FAR_CHUNK_CALL: `bytes` long */
    uint64_t number;     /* FAR_CHUNK_NOTIFY: pass these two to far_session_notify */
    uint64_t floor;
    void *reply; /* FAR_CHUNK_CALL */
    uint64_t reply_length;

    /* The backend owns these fields from submit until it hands the chunk back. */
    struct far_chunk *next;
    union {
        void *pointer;
        uint64_t number;
    } scratch[8];
} far_chunk;

/* Neighbouring blocks merged, or a part of a long one. It is never empty. */
typedef struct far_segment {
    uint64_t local; /* offsets into the two regions, already checked against them */
    uint64_t remote;
    uint32_t length;
    uint16_t local_region; /* indices into the batch's tables */
    uint16_t remote_region;
} far_segment;

#define FAR_BATCH_REGIONS 256

typedef struct far_region_table {
    uint32_t count;
    far_region *regions[FAR_BATCH_REGIONS];
} far_region_table;

typedef struct far_batch {
    far_segment *segments; /* the backend's array */
    uint32_t capacity;
    uint32_t count;
    uint64_t bytes;
    far_region_table local;
    far_region_table remote;
} far_batch;

/* A place in a chunk. Zero is its start. */
typedef struct far_cursor {
    uint64_t bytes; /* resolved so far */
    uint64_t block;
    uint64_t offset;
} far_cursor;

/* Fills `batch` with the next segments, in order and up to `max_bytes`, and moves the cursor on.
 * Returns false at the chunk's end. A chunk of up to FAR_BATCH_REGIONS blocks, or one whose query
 * had no more regions than that on either side, fits one batch of `blocks` segments. */
FAR_API bool far_chunk_resolve(const far_chunk *chunk, far_cursor *cursor, uint64_t max_bytes,
                               far_batch *batch);

/* Enters all regions of a table, or none. */
FAR_API far_status far_regions_enter(const far_region_table *table);
FAR_API void far_regions_leave(const far_region_table *table);

/* The regions of the lists that a chunk's transfer was made from; for FAR_CHUNK_FLUSH. */
FAR_API far_region *const *far_chunk_remote_regions(const far_chunk *chunk, size_t *count);

/* Returns what far_link_metadata_epoch gave when the chunk's transfer was posted. */
FAR_API uint64_t far_chunk_metadata_epoch(const far_chunk *chunk);

/* The `generation` of the answer that gave the chunk's transfer its route. */
FAR_API uint64_t far_chunk_generation(const far_chunk *chunk);

typedef enum far_order {
    FAR_ORDER_GO = 0,
    FAR_ORDER_STOP = 1, /* end it soon; the peer may still be asked to confirm */
    FAR_ORDER_ABANDON =
        2, /* end it without the peer; only a disk or GPU operation may delay that */
} far_order;

FAR_API far_order far_chunk_order(const far_chunk *chunk);

/* Each submitted chunk is handed back exactly once, by one of the next three calls, from any thread
 * and even within submit. From then on the backend never touches its local memory.
 *
 * An error stops the transfer, with this thread's message as the cause. A chunk that was stopped on
 * order gives FAR_ERR_CANCELLED, or FAR_ERR_UNKNOWN_OUTCOME after far_link_block_transfers if it
 * may yet take effect at the peer. */
FAR_API void far_chunk_done(far_chunk *chunk, far_status status);

/* Has the core submit the chunk again, on any rail. No byte of this attempt may land later. */
FAR_API void far_chunk_retry(far_chunk *chunk);

/* The path has turned out to be denied: starts the transfer afresh on what `route` answers now. */
FAR_API void far_chunk_reroute(far_chunk *chunk);

/* Before far_chunk_done: fails the blocks that overlap this range of the chunk's bytes, with this
 * thread's message, and lets the rest of the transfer go on. */
FAR_API void far_chunk_fail_range(far_chunk *chunk, uint64_t offset, uint64_t length,
                                  far_status status);

/* ---- Links, routes and rails --------------------------------------------------------------- */

/* Identifies the agent at one end of a connection. */
typedef struct far_identity {
    const char *name;
    uint64_t incarnation;
    const uint8_t *secret; /* FAR_SECRET_BYTES */
} far_identity;

FAR_API const far_identity *far_agent_identity(const far_agent *agent);
FAR_API const far_agent_options *far_agent_settings(const far_agent *agent);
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

/* Take and drop a reference, which keeps a link, its routes and its rails safe to call after
 * `link_close`. */
FAR_API void far_link_hold(far_link *link);
FAR_API void far_link_drop(far_link *link);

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

/* Routes and rails last as long as their link. A new rail is up. `name` is copied. */
FAR_API far_status far_route_create(far_link *link, const far_route_shape *shape,
                                    far_route **route);
FAR_API far_status far_rail_add(far_route *route, const char *name, void *context, far_rail **rail);

/* A rail that is down gets no chunks; the backend hands back those that it has. */
FAR_API void far_rail_set_up(far_rail *rail, bool up);

/* The round trip of an idle rail, for which the scheduler keeps more in flight. */
FAR_API void far_rail_set_latency(far_rail *rail, uint64_t latency);

/* Once every rail is down and the peer is known to be gone: until a rail is up again, the transfers
 * that are queued on the route fail with this status and this thread's message. */
FAR_API void far_route_fail(far_route *route, far_status status);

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
} far_query;

typedef struct far_answer {
    far_route *route;
    const char *reason;  /* why this path, or why none; lives as long as the agent; may be null */
    bool fallback;       /* a faster path would have served, but is denied */
    bool final;          /* with an error: ask no other backend */
    uint64_t generation; /* the backend's own, such as which connection it means */
} far_answer;

/* ---- Sessions ------------------------------------------------------------------------------ */

/* Opens a session for an agent that has proved the secret. Gives FAR_ERR_REVOKED if its metadata
 * epoch is too old for its name. Connections that pass the same incarnation and `id` share one
 * session, and each closes it. */
FAR_API far_status far_session_open(far_agent *agent, const char *name, uint64_t incarnation,
                                    uint64_t id, uint64_t metadata_epoch, far_session **session);
FAR_API void far_session_close(far_session *session);

/* A peer's request is served only between these two. Revoking waits for that, and entering then
 * gives FAR_ERR_REVOKED. */
FAR_API far_status far_session_enter(far_session *session);
FAR_API void far_session_leave(far_session *session);
FAR_API bool far_session_revoked(const far_session *session);

/* Finds the region of a key that a peer sent, checks that peers may do `operation` to it, and
 * enters it. The caller checks the ranges, and leaves it. */
FAR_API far_status far_region_authorize(far_agent *agent, uint64_t key, far_operation operation,
                                        far_region **region);

/* Queues a notification, unless the session has had this number. The sender will never again send
 * one below `floor`, provided that all notifications of a session take one route. Gives
 * FAR_ERR_LIMIT if the queue is full. */
FAR_API far_status far_session_notify(far_session *session, uint64_t number, uint64_t floor,
                                      const void *message, size_t length);

/* Answers a call, on the calling thread and without waiting. With FAR_OK all of `reply` is written,
 * and otherwise this thread's message goes back to the caller. */
#define FAR_MAX_CALL (1U << 16) /* bytes in a message, and in a reply */
FAR_API far_status far_session_call(far_session *session, const void *message, size_t length,
                                    void *reply, size_t reply_length);

/* HMAC-SHA-256 of `text` under `secret`, and a comparison in constant time. */
#define FAR_PROOF_BYTES 32
FAR_API far_status far_proof_make(const uint8_t *secret, const void *text, size_t length,
                                  uint8_t *proof);
FAR_API far_status far_proof_check(const uint8_t *secret, const void *text, size_t length,
                                   const uint8_t *proof);
FAR_API far_status far_random(void *bytes, size_t length);

/* ---- Threads ------------------------------------------------------------------------------- */

/* Work for the copy threads or a loop. Set `run` and zero the rest. It is off its queue when it
 * runs, so it may free itself or be queued again, and then run on several copy threads at once. */
typedef struct far_task {
    void (*run)(struct far_task *task);
    struct far_task *next;
    struct far_task *previous;
    struct far_task *child;
    uint64_t due;
    uint64_t sequence;
    bool queued;
} far_task;

/* Queues a task for the copy threads. Returns false if it was queued already. */
FAR_API bool far_task_schedule(far_agent *agent, far_task *task);

/* Whether other tasks lack a thread, so that a long one should queue itself again and return. Call
 * it between steps: it also moves a copy thread that is stuck behind this one to another core. */
FAR_API bool far_task_should_yield(far_agent *agent);

/* A loop is one thread around epoll. Nothing on the agent's own loop may wait for a peer. */
FAR_API far_loop *far_agent_loop(far_agent *agent);

/* Runs a task on the loop after `delay`, or at its earlier time if it was queued already, in which
 * case this returns false. */
FAR_API bool far_loop_defer(far_loop *loop, far_task *task, uint64_t delay);

/* Cancels a deferred task. Returns false if the task was not queued. */
FAR_API bool far_loop_cancel(far_loop *loop, far_task *task);

/* Runs a function on the loop and waits for it. */
FAR_API void far_loop_call(far_loop *loop, void (*function)(void *), void *argument);

typedef struct far_watch {
    void (*ready)(struct far_watch *watch, uint32_t events);
    int descriptor;
} far_watch;

/* Starts watching for epoll `events`, or changes them. */
FAR_API far_status far_loop_watch(far_loop *loop, far_watch *watch, uint32_t events);

/* Stops watching, and the watch is not called again. Only the loop's own thread may call this. */
FAR_API void far_loop_unwatch(far_loop *loop, far_watch *watch);

/* A descriptor that a forked child must not keep is made as FAR_OWN(socket(...)) and closed with
 * far_descriptor_close. No fork comes between far_fork_block and far_fork_unblock, so what stands
 * between them must be short. They nest. */
#define FAR_OWN(call) (far_fork_block(), far_descriptor_adopt(call))
FAR_API void far_fork_block(void);
FAR_API void far_fork_unblock(void);
FAR_API int far_descriptor_adopt(int descriptor);  /* unblocks; passes -1 and errno through */
FAR_API void far_descriptor_close(int descriptor); /* ignores -1 */

/* ---- The table ----------------------------------------------------------------------------- */

typedef enum far_poll {
    FAR_POLL_LATER = 0, /* the backend's own threads or descriptors will finish what is in flight */
    FAR_POLL_SOON = 1,  /* the same, but it is worth spinning for */
    FAR_POLL_NEEDED = 2, /* only polling will finish it */
    FAR_POLL_WORKED = 3,
} far_poll;

enum far_backend_flags {
    FAR_BACKEND_NOTIFIES = 1 << 0,
    FAR_BACKEND_ALWAYS = 1 << 1, /* opened even with none of its paths allowed */
    FAR_BACKEND_CALLS = 1 << 2,
    FAR_BACKEND_NETWORK = 1 << 3, /* probe is quick, and says where it listens: that is logged */
};

/* `state` is what `open` gave, and `context` what `link_open` gave. Entries marked optional may be
 * null. Only open, close, probe, region_close, revoke and link_close may wait, for a bounded time.
 */
typedef struct far_backend {
    uint32_t version; /* FAR_BACKEND_VERSION */
    uint32_t flags;
    const char *name;
    const char *const *paths; /* their names, ending in null */
    int priority;             /* backends are asked for a route from the lowest value up */

    /* `index` is for far_region_context. FAR_ERR_UNSUPPORTED leaves the agent without this backend,
     * and the message becomes its paths' detail. Any other error fails far_agent_create. */
    far_status (*open)(far_agent *agent, unsigned index, uint32_t allowed, void **state);

    /* Every link and region is closed by now. The agent's threads still run. */
    void (*close)(void *state);

    /* Whether a path works on this host; `detail` says on what, or why not. */
    bool (*probe)(void *state, unsigned path, char *detail, size_t size);

    /* Optional. Up to 65,535 bytes for the metadata, asked for each time that is made. They stay
     * as they are until `close`, even if a later call gives others. No peer can know of the agent
     * before the first call, so a backend that listens begins to only then. */
    const void *(*address)(void *state, size_t *length);

    /* Optional. Close is called once nothing is inside the region, and none can enter. */
    far_status (*region_open)(void *state, far_region *region);
    void (*region_close)(void *state, far_region *region);

    /* Optional. Cuts off the sessions for which far_session_revoked has become true. */
    void (*revoke)(void *state);

    /* Open connects nothing yet, and is not called again for a peer once it has succeeded. Close is
     * called with no chunk in flight and no other call on the link under way. */
    far_status (*link_open)(void *state, far_link *link, void **context);
    void (*link_close)(void *context);

    /* Called for each post, so it must be quick. Gives FAR_OK and a route; FAR_PENDING while it
     * connects, with far_link_changed to follow; FAR_ERR_NO_PATH to pass; or another error with a
     * message, which the transfer gets if no later backend takes it. */
    far_status (*route)(void *context, const far_query *query, far_answer *answer);

    /* Posting threads call this, several at once. It should not make one of them wait for
     * another. */
    void (*submit)(void *context, far_chunk *chunk);

    /* Acts on far_chunk_order for each chunk that the link has. The core repeats the call until the
     * stopped chunks have been handed back. */
    void (*cancel_pending)(void *context);

    /* Optional. Lets a waiting thread finish chunks, without blocking. */
    far_poll (*poll)(void *context);

    /* Optional. Marks the start and the end of a period in which a thread polls the link, so that
     * the backend need wake no thread. Calls nest. */
    void (*set_polling)(void *context, bool polling);

    /* Optional, and only for the built-in same-host backend; a backend that stacks on it passes
     * both calls down. `map` opens a peer's region to direct stores, or gives FAR_PENDING or
     * FAR_ERR_NO_PATH. `has_active_access` is called after `revoke`, and says whether an agent of
     * that name may still be storing. */
    far_status (*map)(void *context, const far_region_view *region,
                      far_mapped_window **mapped_window);
    bool (*has_active_access)(void *state, const char *name);
} far_backend;

/* Each *.so in the `backend_dir` folder exports this function. It gets the core's
 * FAR_BACKEND_VERSION, and returns its table or null. A table with the name of a built-in backend
 * takes its place, and can pass calls down to it. */
FAR_API const far_backend *far_backend_entry(uint32_t version);

FAR_API const far_backend *far_backend_builtin(const char *name);

#ifdef __cplusplus
}
#endif

#endif
