/* A batch that a GPU moves for one end. It is prepared under `use`, and once started it is advanced
 * by whichever threads poll that end. */
#ifndef FAR_LOCAL_CUDA_PULL_H
#define FAR_LOCAL_CUDA_PULL_H

#include "backends/local/end.h"

/* As many as fill one launch. */
#define FAR_PULL_SEGMENTS 32768

typedef enum far_pull_side { FAR_PULL_TO, FAR_PULL_FROM } far_pull_side;

typedef struct far_pull {
    far_chain node; /* first */
    far_end *end;

    /* Called with no lock held, when the pull has let go of all memory. It is freed afterwards. */
    void (*finish)(struct far_pull *pull, far_status status);

    /* For whoever starts it. */
    far_chunk *chunk; /* null at the owner; the pull heeds its order */
    far_cursor cursor;
    uint32_t number;
    far_errand errand;

    /* The other's regions, which must still be open after the copy. */
    uint32_t source_count;
    far_region_view sources[FAR_BATCH_REGIONS];

    bool may_pin;
    uint64_t check; /* the owner's answer that it waits for, or 0 */
    bool begun;
    bool imports;     /* the sources are imported, anew for each GPU */
    bool stages;      /* it is counted in its end's `staging` */
    uint64_t devices; /* a bit for each GPU that has yet to do its part */
    far_region_table entered[2];
    uint32_t held_count;
    far_holding *held[FAR_BATCH_REGIONS];
    far_gpu_move move;
    far_gpu_end ends[2][FAR_BATCH_REGIONS];

    /* For those who have nowhere else to keep them. */
    far_picks picks;
    union {
        far_segment segments[FAR_PULL_SEGMENTS];
        uint32_t indices[2 * FAR_PULL_SEGMENTS];
    };
} far_pull;

/* `kind` and `flags` are a chunk's. It is followed by far_pull_start, whatever happens. */
far_status far_pull_create(far_end *end, far_chunk_kind kind, uint32_t flags, far_pull **made);

/* cuda_link.c: gives the move the next batch of the pull's chunk, as picks or as segments. */
void far_pull_resolve(far_pull *pull, far_cursor from, far_batch *batch);

/* Each side is set by one of these four, the destination first. */
far_status far_pull_regions(far_pull *pull, far_pull_side side, const far_region_table *own);

/* The segments lie back to back in the lane. They must be in `pull->segments`, and are changed. */
far_status far_pull_payload(far_pull *pull, far_pull_side side, const uint8_t *payload,
                            uint64_t length);

/* The same for a destination in the end's bounce buffer. */
void far_pull_bounce(far_pull *pull, uint64_t offset, uint64_t length);

/* The source is `pull->sources`. Gives FAR_PENDING if one has not been lent. */
far_status far_pull_sources(far_pull *pull);

/* For the owner of a write, where a source has no import. */
static inline far_status far_pull_explain_unlent(const far_pull *pull)
{
    return FAR_FAIL(FAR_ERR_STALE, "memory of '%s' is not mapped, or was not lent",
                    pull->end->name);
}

/* Takes the status of the preparation, in which the move was given its `count` and its segments or
 * picks. Gives FAR_PENDING if `finish` will be called, and otherwise frees the pull. A loop leaves
 * all calls of the driver to those who poll, since any may wait for the program's kernels. */
far_status far_pull_start(far_pull *pull, far_status prepared);
void far_pull_discard(far_pull *pull);

/* Advances one pull. No lock is held for these three. On a loop the first two leave the work to a
 * copy thread. */
far_poll far_cuda_poll(far_end *end);

/* Advances those whose chunks are to stop. */
void far_cuda_sweep(far_end *end);

/* Stops all, waits for the GPU, and refuses new ones until the end has stopped. */
void far_cuda_drain(far_end *end);

#endif
