/* A chunk is a piece of a transfer, which the backend resolves into batches of segments. */
#ifndef FARCOPY_BACKEND_CHUNK_H
#define FARCOPY_BACKEND_CHUNK_H

#include <farcopy/backend/region.h>

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_rail far_rail;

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
    FAR_CHUNK_URGENT = 1 << 0,     /* a whole small transfer: let it pass bulk data */
    FAR_CHUNK_LARGE = 1 << 1,      /* its transfer has FAR_LARGE_BYTES: stream the stores */
    FAR_CHUNK_DURABLE = 1 << 2,    /* its transfer has FAR_TRANSFER_DURABLE */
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

/* Works like far_chunk_resolve for a FAR_CHUNK_FLUSH, and gives all that its transfer has written.
 */
FAR_API bool far_chunk_resolve_flush(const far_chunk *chunk, far_cursor *cursor, far_batch *batch);

/* Enters all regions of a table, or none. */
FAR_API far_status far_regions_enter(const far_region_table *table);
FAR_API void far_regions_leave(const far_region_table *table);

/* The regions of the lists that a chunk's transfer was made from. */
FAR_API far_region *const *far_chunk_remote_regions(const far_chunk *chunk, size_t *count);

/* Returns what far_link_metadata_epoch gave when the chunk's transfer was posted. */
FAR_API uint64_t far_chunk_metadata_epoch(const far_chunk *chunk);

/* The `posted_at` of the query that gave the chunk's transfer its route. */
FAR_API uint64_t far_chunk_posted_at(const far_chunk *chunk);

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

/* The same, and adds bits of the backend's own to the `hint` of the transfer's queries. */
FAR_API void far_chunk_reroute_with(far_chunk *chunk, uint32_t hint);

/* Before far_chunk_done: fails the blocks that overlap this range of the chunk's bytes, with this
 * thread's message, and lets the rest of the transfer go on. */
FAR_API void far_chunk_fail_range(far_chunk *chunk, uint64_t offset, uint64_t length,
                                  far_status status);

#ifdef __cplusplus
}
#endif

#endif
