/* A pull is a batch that a GPU copies for one endpoint. It is prepared while `use` is held. Once it
 * has started, whichever threads poll that endpoint advance it. */
#ifndef FAR_SHM_GPU_IPC_PULL_H
#define FAR_SHM_GPU_IPC_PULL_H

#include "backends/shm/endpoint.h"

/* This many segments fill one kernel launch. */
#define FAR_GPU_PULL_SEGMENTS 32768

typedef enum far_gpu_pull_side { FAR_GPU_PULL_TO, FAR_GPU_PULL_FROM } far_gpu_pull_side;

typedef struct far_gpu_pull {
    far_dlist node; /* must be the first member */
    far_shm_endpoint *endpoint;

    /* Called with no lock held, once the pull has released all memory. The pull is freed
     * afterwards. */
    void (*finish)(struct far_gpu_pull *pull, far_status status);

    /* Whoever starts the pull sets these fields. */
    /* Null at the owner. The pull stops when this chunk is ordered to stop. */
    far_chunk *chunk;
    far_cursor cursor;
    uint32_t number;
    far_shm_request_header header;

    /* The peer's source regions, which must still be open after the copy. */
    uint32_t source_count;
    const far_region_view *sources[FAR_BATCH_REGIONS];

    /* The number of the remap check whose answer the pull waits for, or 0. */
    uint64_t check;
    bool begun;
    /* The pull has left the regions in `entered`, because it waits for the owner. */
    bool outside;
    /* The sources are imported, separately for each GPU. */
    bool imports;
    /* The pull is counted in its endpoint's `staging`. */
    bool stages;
    uint64_t devices; /* a bit for each GPU that has yet to do its part */
    far_region_table entered[2];
    uint32_t held_count;
    far_gpu_resource *held[FAR_BATCH_REGIONS];
    far_gpu_move move;
    far_gpu_region ends[2][FAR_BATCH_REGIONS];

    /* Storage for callers that have nowhere else to keep the sources, segments or indices. */
    far_region_view views[FAR_BATCH_REGIONS];
    far_picks picks;
    union {
        far_segment segments[FAR_GPU_PULL_SEGMENTS];
        uint32_t indices[2 * FAR_GPU_PULL_SEGMENTS];
    };
} far_gpu_pull;

/* `kind` and `flags` are those of a chunk. A pull that was created must be passed to
 * far_gpu_pull_start or far_gpu_pull_discard, even if preparing it fails. */
far_status far_gpu_pull_create(far_shm_endpoint *endpoint, far_chunk_kind kind, uint32_t flags,
                               far_gpu_pull **made);

/* link.c: gives the move the next batch of the pull's chunk, as picks or as segments. */
void far_gpu_pull_resolve(far_gpu_pull *pull, far_cursor from, far_batch *batch);

/* Each side is set by one of these four, the destination first. */
far_status far_gpu_pull_regions(far_gpu_pull *pull, far_gpu_pull_side side,
                                const far_region_table *own);

/* Sets a side to a payload in the shared queue, where the segments lie back to back. The segments
 * must be in `pull->segments`, and are rewritten. */
far_status far_gpu_pull_payload(far_gpu_pull *pull, far_gpu_pull_side side, const uint8_t *payload,
                                uint64_t length);

/* Does the same for a destination in the endpoint's bounce buffer. */
void far_gpu_pull_bounce(far_gpu_pull *pull, uint64_t offset, uint64_t length);

/* Sets the source to `pull->sources`. Returns FAR_PENDING if one of them is not imported. */
far_status far_gpu_pull_sources(far_gpu_pull *pull);

/* Returns the error that the owner reports for a write whose source has no import. */
static inline far_status far_gpu_pull_explain_no_import(const far_gpu_pull *pull)
{
    return FAR_FAIL(FAR_ERR_STALE, "memory of '%s' is not mapped, or was not exported",
                    pull->endpoint->name);
}

/* Starts the pull, unless `prepared` is an error. The preparation must have given the move its
 * `count` and its segments or indices. Returns FAR_PENDING if `finish` will be called, and
 * otherwise frees the pull. On a loop, all driver calls are left to the threads that poll, since
 * any such call may wait for the program's kernels. */
far_status far_gpu_pull_start(far_gpu_pull *pull, far_status prepared);
void far_gpu_pull_discard(far_gpu_pull *pull);

/* Advances one pull. This function and the next two are called with no lock held. On a loop, the
 * first two leave the work to a copy thread. */
far_poll far_gpu_ipc_poll(far_shm_endpoint *endpoint);

/* Advances the pulls whose chunks were ordered to stop. */
void far_gpu_ipc_cancel_pending(far_shm_endpoint *endpoint);

/* Stops all pulls, waits for the GPU, and refuses new pulls until the endpoint has stopped. */
void far_gpu_ipc_drain(far_shm_endpoint *endpoint);

#endif
