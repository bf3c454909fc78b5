/* On a route with FAR_ROUTE_WHOLE a chunk is a whole transfer, for a backend that must see all of
 * its blocks together. Such a backend takes blocks by their numbers and resolves no segments. */
#ifndef FARCOPY_BACKEND_WHOLE_CHUNK_H
#define FARCOPY_BACKEND_WHOLE_CHUNK_H

#include <farcopy/backend/chunk.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_block_pair {
    far_region *local;
    far_region *remote;
    uint64_t local_offset; /* into the two regions, already checked against them */
    uint64_t remote_offset;
    uint64_t length; /* may be 0 */
} far_block_pair;

/* Gives a block by its number in the transfer. Returns false past the last one. */
FAR_API bool far_chunk_block(const far_chunk *chunk, uint32_t number, far_block_pair *pair);

/* Starts the transfer's timeout again. */
FAR_API void far_chunk_note_progress(far_chunk *chunk);

/* Before far_chunk_done with FAR_OK, and in the order of their numbers: fails one block with this
 * thread's message. `status` is FAR_ERR_CANCELLED for a block that was stopped on order. A block
 * that is `in_doubt` may yet take effect, and the backend keeps later transfers behind it. */
FAR_API void far_chunk_fail_block(far_chunk *chunk, uint32_t number, far_status status,
                                  bool in_doubt);

/* Adds this thread's message to that of a transfer that has timed out. */
FAR_API void far_chunk_explain_timeout(far_chunk *chunk);

#ifdef __cplusplus
}
#endif

#endif
