/* Cutting a transfer into chunks, and turning a chunk into segments (slice.c); and what happens
 * when a backend hands one back (chunk.c). */
#ifndef FAR_CORE_CHUNK_H
#define FAR_CORE_CHUNK_H

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/link.h>

/* How far a transfer's blocks have been cut. */
typedef struct far_slicer {
    uint32_t block; /* no block from here on is wholly in a chunk yet */
    uint64_t offset;
    uint64_t bytes;
    uint64_t chunk_bytes; /* the most in a chunk of this transfer */
    bool small;           /* the phase is a single, urgent chunk */
    bool finished;
} far_slicer;

/* A work item is a chunk together with the core's private state for it. It has a hold on its
 * transfer. */
typedef struct far_work_item {
    far_chunk chunk;
    far_transfer *transfer;
    far_route *route;
    struct far_work_item *next; /* among the retries, or the spares */

    uint32_t first_block;
    uint32_t end_block;
    uint64_t first_offset;
    uint64_t failed_bytes;
    bool stale; /* some bytes failed for a deregistered region */

    far_status outcome; /* that the backend has set */
    char *cause;

    bool counted;          /* counted as in flight on its route and rail */
    uint32_t generation;   /* of its rail's sampler, when it was issued */
    far_dlist unconfirmed; /* a notification's place in its route */
} far_work_item;

static inline far_work_item *far_work_item_of(const far_chunk *chunk)
{
    return FAR_CONTAINER(chunk, far_work_item, chunk);
}

/* Makes `item` the next chunk of the transfer's phase, within these limits. */
void far_slice(far_transfer *transfer, far_route *route, uint64_t max_bytes, uint64_t max_blocks,
               far_work_item *item);

/* The block that holds a byte of a chunk. */
uint32_t far_work_item_block_at(const far_work_item *item, uint64_t byte);

#endif
