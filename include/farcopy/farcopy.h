/* farcopy: copies lists of blocks between host memory, GPU memory and files, inside a process,
 * between processes and between hosts. Only one side calls.
 *
 * Rules that hold for every call:
 *  - It is thread-safe. A handle must not be used during or after the call that frees it.
 *  - It returns a far_status. After an error, far_last_error() gives the cause, nothing has moved,
 *    no output was written, and the agent stays usable.
 *  - A struct that begins with `size` may grow. Set `size` to its sizeof (FAR_INIT does) and leave
 *    the rest zero for the defaults. A null options pointer means all defaults.
 *  - Times are nanoseconds, and points in time are on CLOCK_MONOTONIC.
 *  - In a forked child, the parent's handles give FAR_ERR_FORKED. The child may make its own agent.
 */
#ifndef FARCOPY_FARCOPY_H
#define FARCOPY_FARCOPY_H

#include <farcopy/options.h>
#include <farcopy/status.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_agent far_agent;
typedef struct far_region far_region;
typedef struct far_peer far_peer;
typedef struct far_list far_list;
typedef struct far_transfer far_transfer;
typedef struct far_queue far_queue;
struct far_block;

/* Limits. Going over one gives FAR_ERR_LIMIT. */
#define FAR_MAX_NAME 255                /* bytes in an agent's name */
#define FAR_MAX_REGIONS (1U << 22)      /* regions registered with one agent at a time */
#define FAR_MAX_BLOCKS 0x7fffffffU      /* blocks in a list, and in a transfer */
#define FAR_MAX_NOTIFICATION (1U << 26) /* bytes in a notification */

/* As the timeout of a wait: no limit. A timeout of zero only looks. */
#define FAR_FOREVER UINT64_MAX

/* ---- Agents -------------------------------------------------------------------------------- */

/* Starts an agent and its threads. Peers see `name`, which need not be unique; null picks one. */
FAR_API far_status far_agent_create(const char *name, const far_agent_options *options,
                                    far_agent **agent);

/* Cancels the agent's transfers, removes its peers, deregisters its regions and stops its threads.
 * It first lets posted notifications arrive, for as long as their peers make progress.
 * Its region and peer handles go with it. Lists, transfers and queues are still released by their
 * own calls, before or after this one; afterwards they refuse new work with FAR_ERR_CLOSED. */
FAR_API far_status far_agent_destroy(far_agent *agent);

typedef struct far_agent_info {
    size_t size;
    const char *name;                 /* lives as long as the agent */
    uint64_t incarnation;             /* random; tells this agent from any other of its name */
    const far_agent_options *options; /* in force, with the defaults filled in */
    uint64_t regions;
    uint64_t peers;
    uint64_t sessions; /* agents that are connected to this one */
    uint64_t transfers_done;
    uint64_t transfers_failed; /* cancelled and timed out ones too */
    uint64_t bytes_done;       /* of the transfers that this agent posted */
    uint64_t notifications_received;
    uint64_t notifications_dropped; /* refused, as the queue was full; their senders were told */
    uint64_t workers;               /* that threads have used; one that exits passes its own on */
    uint64_t bytes_served;          /* that peers read or wrote here, other than through a card */
} far_agent_info;

FAR_API far_status far_agent_describe(far_agent *agent, far_agent_info *info);

typedef struct far_path_info {
    size_t size;
    const char *name;    /* such as "cma"; lives as long as the agent */
    const char *backend; /* such as "local" */
    int available;       /* whether this agent can use it on this host */
    char detail[256];    /* what it runs on, or why it is not available */
} far_path_info;

/* Probes the path numbered `index`, from 0. Gives FAR_ERR_NOT_FOUND past the last one. */
FAR_API far_status far_agent_path(far_agent *agent, size_t index, far_path_info *info);

/* Describes the option numbered `index`, from 0, with its value in this agent: first the fields of
 * far_agent_options, and then the backends' own. Gives FAR_ERR_NOT_FOUND past the last one. */
FAR_API far_status far_agent_option(far_agent *agent, size_t index, far_option_info *info);

/* Ends the sessions of every agent called `name`, whether or not it is one of this agent's peers.
 * On return no byte of its earlier transfers will land here, and none of its reads that overlapped
 * the call is reported as done. It gets FAR_ERR_REVOKED until it loads metadata made after this.
 * FAR_ERR_BUSY says that it was stopped in the midst of a store into an allocated window: it is
 * shut out, but that store may yet land. Call again until it has ended or that process has died. */
FAR_API far_status far_agent_revoke(far_agent *agent, const char *name);

/* ---- Memory and regions -------------------------------------------------------------------- */

typedef enum far_kind {
    FAR_KIND_MEMORY = 0, /* as an input: host or GPU memory, whichever the address is */
    FAR_KIND_HOST = 1,
    FAR_KIND_GPU = 2,
    FAR_KIND_FILE = 3,
    /* For lists and remote blocks: memory, where a block's `file` is 0 or the key of its region.
     * Once that region is gone the block gives FAR_ERR_STALE, whatever has taken its place. */
    FAR_KIND_KEYED = 4,
    FAR_KIND_OBJECT = 5, /* in an object store; a block names it as it would a file */
} far_kind;

/* Allocates zeroed, page-aligned host memory that other processes on this host can map. Regions
 * inside it take the `mapped` path, the fastest. Each allocation holds one descriptor, so make few
 * large ones. A forked child shares the memory and gets no copy. */
FAR_API far_status far_memory_allocate(size_t length, void **address);

/* Frees what far_memory_allocate returned. Gives FAR_ERR_BUSY while a region lies inside it. */
FAR_API far_status far_memory_free(void *address);

enum far_region_flags {
    FAR_REGION_NO_REMOTE_READ = 1 << 0,
    FAR_REGION_NO_REMOTE_WRITE = 1 << 1,
    FAR_REGION_READ_ONLY = 1 << 2, /* never a destination; set for you on unwritable memory */
};

typedef struct far_region_options {
    size_t size;
    uint32_t flags; /* far_region_flags */
    far_kind kind;  /* if not FAR_KIND_MEMORY, other memory is refused */
} far_region_options;

/* Registers memory, which must stay mapped until it is deregistered. Regions may overlap or repeat;
 * an address then resolves to the newest region that covers its whole block. */
FAR_API far_status far_region_register(far_agent *agent, void *address, size_t length,
                                       const far_region_options *options, far_region **region);

/* Registers each block as a region, or none. Many views of one pool take a fraction of the time
 * that single calls would. `regions` has room for `count`, and is undefined after an error. */
FAR_API far_status far_region_register_blocks(far_agent *agent, const struct far_block *blocks,
                                              size_t count, const far_region_options *options,
                                              far_region **regions);

/* Closes a region and frees its handle. On return no transfer will write to it, and no read that
 * overlapped the call is reported as done, so the memory may be reused or freed. Transfers that
 * still need it fail with FAR_ERR_STALE. Blocks while a disk or GPU operation on it drains.
 * Memory that also lies in an older region stays open through that one, which takes over. */
FAR_API far_status far_region_deregister(far_region *region);

/* An RDMA card needs memory pinned, which takes seconds for a large pool and happens in the
 * background. This waits until the agent's regions of 1 MiB or more are pinned for their nearest
 * cards, so that no transfer has to. Gives FAR_PENDING after `timeout`, or the error of a region
 * that could not be pinned. Without a card it gives FAR_OK at once. */
FAR_API far_status far_agent_wait_pinned(far_agent *agent, uint64_t timeout);

typedef struct far_region_info {
    size_t size;
    uint64_t address; /* in the owner's address space; for a file, an offset */
    uint64_t length;
    uint64_t file; /* for a file, what its blocks put in their `file` field */
    uint64_t key;  /* never repeats within an agent */
    far_kind kind;
    uint32_t flags; /* far_region_flags */
    int device;     /* the GPU's ordinal in the owner's process, or -1 */
    int mapped;     /* whether it lies in memory from far_memory_allocate */
} far_region_info;

FAR_API far_status far_region_describe(const far_region *region, far_region_info *info);

/* ---- Metadata and peers -------------------------------------------------------------------- */

/* Makes a blob that lets its holder reach this agent. It is a credential: pass it as you would a
 * password. With null `regions` it lists every memory region, and otherwise those `count` alone,
 * which may be none. Free it with far_free. */
FAR_API far_status far_agent_metadata(far_agent *agent, far_region *const *regions, size_t count,
                                      void **blob, size_t *length);

/* Frees a blob, a text or a notification that farcopy handed out. Null is ignored. */
FAR_API void far_free(void *memory);

/* Loads a blob. Nothing connects until the first transfer. Further blobs of the same agent add
 * their regions and give the same handle; a restarted agent is a new peer. An agent's own blob
 * gives a handle for itself, which is what a null peer means elsewhere. If another thread is
 * removing that peer, this waits until it has. */
FAR_API far_status far_peer_add(far_agent *agent, const void *blob, size_t length, far_peer **peer);

/* Finds the peer of this name that was added last. */
FAR_API far_status far_peer_find(far_agent *agent, const char *name, far_peer **peer);

/* Cancels the transfers to a peer, disconnects, unmaps its memory and frees the handle, however
 * often it was added. That peer's own transfers towards this agent go on, and the notifications
 * that were posted to it still arrive. */
FAR_API far_status far_peer_remove(far_peer *peer);

/* Forgets a peer's regions, and keeps its handle and its connections: the next blob starts afresh.
 * Lists and transfers keep the keys that they have. */
FAR_API far_status far_peer_forget(far_peer *peer);

typedef struct far_peer_info {
    size_t size;
    const char *name; /* lives as long as the peer */
    uint64_t incarnation;
    uint64_t regions;
} far_peer_info;

FAR_API far_status far_peer_describe(far_peer *peer, far_peer_info *info);

/* Describes a peer's regions, oldest first. `*count` becomes their number, and the first `capacity`
 * are written. Set `size` in the first element. */
FAR_API far_status far_peer_regions(far_peer *peer, far_region_info *regions, size_t capacity,
                                    size_t *count);

/* ---- Lists --------------------------------------------------------------------------------- */

/* A range inside one region. */
typedef struct far_block {
    uint64_t address; /* in the owner's address space; for a file, an offset */
    uint64_t length;
    uint64_t file; /* which file; ignored for memory, except under FAR_KIND_KEYED */
} far_block;

/* `count` blocks of `length` bytes, whose starts lie `stride` bytes apart. */
typedef struct far_run {
    uint64_t address;
    uint64_t length;
    uint64_t file;
    uint64_t stride;
    uint64_t count;
} far_run;

/* Checks blocks against the regions of `peer`, or of the agent if that is null, and keeps them as
 * runs. They must all be of one kind. The list keeps the keys that it found: once such a region is
 * deregistered, an older region that covers a block serves it, if that allows the access. Without
 * one the block gives FAR_ERR_STALE, even if its address is registered again. */
FAR_API far_status far_list_create(far_agent *agent, far_peer *peer, far_kind kind,
                                   const far_block *blocks, size_t count, far_list **list);

/* The same from runs. Indices count blocks, through the runs in order. */
FAR_API far_status far_list_create_runs(far_agent *agent, far_peer *peer, far_kind kind,
                                        const far_run *runs, size_t count, far_list **list);

/* Frees the handle. Transfers that were made from the list keep working. */
FAR_API far_status far_list_release(far_list *list);

typedef struct far_list_info {
    size_t size;
    far_kind kind;
    uint64_t blocks;
    uint64_t runs;
    uint64_t bytes;     /* in all blocks */
    uint64_t footprint; /* memory that the list itself takes */
} far_list_info;

FAR_API far_status far_list_describe(const far_list *list, far_list_info *info);

/* Gives one of its blocks. For memory, `file` is the key of the region that it was found in. */
FAR_API far_status far_list_block(const far_list *list, size_t index, far_block *block);

/* ---- Transfers ----------------------------------------------------------------------------- */

typedef enum far_operation {
    FAR_READ = 1,  /* remote blocks to local blocks */
    FAR_WRITE = 2, /* local blocks to remote blocks */
} far_operation;

enum far_transfer_flags {
    FAR_TRANSFER_INDICES_64 = 1 << 0,   /* the indices are 64 bits wide, and not 32 */
    FAR_TRANSFER_NO_FALLBACK = 1 << 1,  /* fail where the best path is denied */
    FAR_TRANSFER_AFTER_STREAM = 1 << 2, /* start once the work now queued on `stream` is done */
    FAR_TRANSFER_DURABLE = 1 << 3,      /* a write to a file is done only once it is on the disk */
    FAR_TRANSFER_REGISTERED_ONLY = 1 << 4, /* refuse local blocks that are in no region */

    /* Done once the last byte has landed: the notification follows as from far_notify_post. */
    FAR_TRANSFER_POST_NOTIFICATION = 1 << 8,
};

typedef struct far_transfer_options {
    size_t size;
    uint32_t flags;       /* far_transfer_flags */
    far_kind remote_kind; /* for far_transfer_create; needed for files and for objects */
    uint64_t timeout;     /* fail after this long without progress; 0: the agent's; or FAR_OFF */
    uint64_t deadline;    /* fail this long after each post; 0: none */
    const void *notification; /* if not null, copied, and sent after the last byte has landed */
    size_t notification_length;
    far_queue *queue;  /* if not null, gets an event whenever the transfer ends */
    uint64_t tag;      /* comes back in that event */
    void *stream;      /* for FAR_TRANSFER_AFTER_STREAM: as a far_stream whose `device` is -1 */
    const char *paths; /* narrows the agent's paths, such as "ring" or "cma,ring" */
} far_transfer_options;

/* Pairs block local_indices[i] of `local` with block remote_indices[i] of `remote`, for i below
 * `count`. The indices are copied; null stands for 0, 1, 2 and so on. `local` is a list of the
 * agent's own memory; `remote` is a list of a peer's memory, or of the agent's memory or files.
 * Blocks move in no set order, so a destination should overlap no other block of the transfer. */
FAR_API far_status far_transfer_make(far_operation operation, far_list *local,
                                     const void *local_indices, far_list *remote,
                                     const void *remote_indices, size_t count,
                                     const far_transfer_options *options, far_transfer **transfer);

/* The same in one step, from `count` pairs of blocks. With no blocks and a notification, this is a
 * way to notify without waiting.
 *
 * A local block lies inside a region, or else touches none. Such unregistered memory stays closed
 * to peers, and must be mapped in this call and from each post until the end. */
FAR_API far_status far_transfer_create(far_agent *agent, far_operation operation,
                                       const far_block *local, far_peer *peer,
                                       const far_block *remote, size_t count,
                                       const far_transfer_options *options,
                                       far_transfer **transfer);

/* The same from `count` pairs of runs, whose blocks are numbered through the runs in order. The two
 * of a pair have equally many blocks. An unregistered run must be mapped between its blocks too. */
FAR_API far_status far_transfer_create_runs(far_agent *agent, far_operation operation,
                                            const far_run *local, far_peer *peer,
                                            const far_run *remote, size_t count,
                                            const far_transfer_options *options,
                                            far_transfer **transfer);

/* Replaces all options of a transfer that is not running. */
FAR_API far_status far_transfer_configure(far_transfer *transfer,
                                          const far_transfer_options *options);

/* Starts a transfer, or starts an ended one again. A small one may end within the call.
 * FAR_OK says that it was posted: how it went, even if it failed at once, comes from test, wait or
 * its queue. Posting a running transfer gives FAR_ERR_BUSY. */
FAR_API far_status far_transfer_post(far_transfer *transfer);

/* Each GPU has its own default streams, under the same handles (0, 1 and 2), so `device` says whose
 * is meant. With -1 it is that of every GPU of this process that the transfer's memory lies on, and
 * that of the calling thread's current GPU. Other streams know their GPU, and ignore `device`. */
typedef struct far_stream {
    void *handle;        /* a CUstream or cudaStream_t */
    int device;          /* an ordinal, or -1 */
    int unless_captured; /* while a graph is captured from it, pass it over instead of failing */
} far_stream;

/* Like post, but this run starts once the work now queued on each of the streams is done. */
FAR_API far_status far_transfer_post_after(far_transfer *transfer, const far_stream *streams,
                                           size_t count);

/* Waits until the work now queued on the streams is done, as is needed before memory that they
 * write is registered or given to a window. Gives FAR_PENDING once `timeout` has run out. */
FAR_API far_status far_streams_wait(const far_stream *streams, size_t count, uint64_t timeout);

/* Gives FAR_PENDING until the transfer has ended, and from then on how it ended. After the end its
 * local memory is never written again. The calling thread may move a chunk on the way. */
FAR_API far_status far_transfer_test(far_transfer *transfer);

/* Like test, but helps and then sleeps for up to `timeout`. When that runs out the answer is
 * FAR_PENDING, and the transfer goes on. */
FAR_API far_status far_transfer_wait(far_transfer *transfer, uint64_t timeout);

/* Stops a transfer. FAR_OK says that it has ended, and test tells how: it may have been done first.
 * FAR_PENDING says that a disk or GPU operation is still draining after a second. */
FAR_API far_status far_transfer_cancel(far_transfer *transfer);

/* Has a transfer stop, and does not wait for its end. Many stop in the time of one that way. */
FAR_API far_status far_transfer_cancel_async(far_transfer *transfer);

/* Cancels the transfer if it runs, waits until it has ended, and frees it and its queued event. */
FAR_API far_status far_transfer_release(far_transfer *transfer);

typedef enum far_state {
    FAR_STATE_MADE = 0,
    FAR_STATE_RUNNING = 1,
    FAR_STATE_DRAINING = 2, /* stopping, and not yet ended */
    FAR_STATE_ENDED = 3,
} far_state;

/* Its texts live until the transfer is posted again or released. None is null. */
typedef struct far_transfer_info {
    size_t size;
    far_state state;
    far_status status;   /* what test would give */
    far_status cause;    /* the same, except under FAR_ERR_UNKNOWN_OUTCOME: why it was stopped */
    int fallback;        /* whether a faster path was denied */
    const char *message; /* the cause of a failure */
    const char *path;    /* empty until one is chosen */
    const char *reason;  /* why that path, and no faster one */
    uint64_t blocks;
    uint64_t bytes;
    uint64_t bytes_done;
    uint64_t posted_at;
    uint64_t post_time;     /* spent in the post call */
    uint64_t transfer_time; /* from the post to the end */
    uint64_t gpus; /* a bit for the ordinal of each GPU that this agent's side, or sides, lie on */
} far_transfer_info;

FAR_API far_status far_transfer_describe(far_transfer *transfer, far_transfer_info *info);

/* For an ended transfer, gives the results of `count` blocks from `first`, in the caller's order:
 * FAR_OK where every byte of the block landed, and otherwise why that is not sure. */
FAR_API far_status far_transfer_results(far_transfer *transfer, size_t first, size_t count,
                                        far_status *results);

/* ---- Notifications ------------------------------------------------------------------------- */

/* Sends a notification alone, and waits until the peer's queue has it. Gives FAR_ERR_LIMIT if that
 * is full. No order is promised among notifications that are under way together. */
FAR_API far_status far_notify(far_agent *agent, far_peer *peer, const void *message, size_t length);

/* Takes a copy of a notification, and does not wait for the peer. With FAR_OK it arrives once, and
 * after those that were posted to that peer before it, unless the peer dies or revokes this agent.
 * That holds however long the peer is stopped or its queue is full. What has reached a connection
 * also arrives if this process has ended by then.
 *
 * Gives FAR_ERR_LIMIT once what waits for the peer exceeds what is free of `notification_memory`,
 * and the cause if the peer is known to be out of reach. */
FAR_API far_status far_notify_post(far_agent *agent, far_peer *peer, const void *message,
                                   size_t length);

/* Waits until the peer's queue has all that was posted to it. Gives FAR_PENDING when `timeout` runs
 * out, and an error if any notification was given up since the last call. */
FAR_API far_status far_notify_flush(far_agent *agent, far_peer *peer, uint64_t timeout);

/* ---- Queues -------------------------------------------------------------------------------- */

typedef struct far_notification {
    const char *sender; /* its name, whether or not it is a peer of this agent */
    uint64_t incarnation;
    const void *message; /* followed by a zero byte that `length` does not count */
    size_t length;
} far_notification;

/* Either the end of a transfer or a notification: exactly one of the two pointers is set. */
typedef struct far_event {
    far_transfer *transfer;
    far_notification *notification; /* yours now: free it with far_free */
    uint64_t tag;
    far_status status;
} far_event;

/* Gives a handle for the queue where the agent's notifications arrive. Transfers may use it too. */
FAR_API far_status far_agent_queue(far_agent *agent, far_queue **queue);

/* Makes a further queue, for the ends of transfers. */
FAR_API far_status far_queue_create(far_agent *agent, far_queue **queue);

/* Gives up a handle from either call. */
FAR_API far_status far_queue_release(far_queue *queue);

/* Takes up to `capacity` events, oldest first, waiting up to `timeout` for the first. With none it
 * sets `*count` to 0 and gives FAR_PENDING, or FAR_ERR_CLOSED once the agent is destroyed. Posting
 * a transfer again takes back its event if that is still queued. */
FAR_API far_status far_queue_wait(far_queue *queue, far_event *events, size_t capacity,
                                  uint64_t timeout, size_t *count);

/* Gives a descriptor that polls readable while the queue holds an event or its agent is destroyed.
 * It belongs to the queue: neither read nor close it. */
FAR_API far_status far_queue_descriptor(far_queue *queue, int *descriptor);

#ifdef __cplusplus
}
#endif

#endif
