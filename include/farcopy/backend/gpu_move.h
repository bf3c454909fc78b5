/* Moves a batch of segments whose source, destination or both are GPU memory. The segments that the
 * GPU can address go in one launch, and the rest pass through a staging buffer. No call waits for
 * the GPU. */
#ifndef FARCOPY_BACKEND_GPU_MOVE_H
#define FARCOPY_BACKEND_GPU_MOVE_H

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/copy.h>
#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/picks.h>
#include <farcopy/backend/staging.h>
#include <farcopy/backend/work_queue.h>

typedef enum far_gpu_region_kind {
    FAR_GPU_REGION_DEVICE, /* this process's GPU memory */
    FAR_GPU_REGION_IMPORT, /* another process's GPU memory, for the importing GPU only */
    FAR_GPU_REGION_HOST,   /* host memory that this process has mapped */
} far_gpu_region_kind;

/* A region, as it appears to the process that moves the bytes. */
typedef struct far_gpu_region {
    far_gpu_region_kind kind;
    int device; /* -1 for host memory */
    uint64_t address;
    uint64_t length;
    far_gpu_host_range around; /* for host memory, the range to pin; for GPU memory, the owner */
    int home;                  /* for an import, the GPU that holds the memory, or FAR_GPU_UNSEEN */
    bool remappable;           /* see FAR_GPU_SPAN_REMAPPABLE */

    /* The move sets these fields. */
    uint64_t gpu_address; /* the region's address on the moving GPU, or 0 */
    far_registration *pin;
} far_gpu_region;

/* A region that is not where it says has no bytes. */
static inline far_gpu_region far_gpu_end_of_import(const far_gpu_import *import,
                                                   const far_region_view *region, int home)
{
    uint64_t offset = region->address - import->origin;
    bool inside = far_within(offset, region->length, import->span);
    return (far_gpu_region){.kind = FAR_GPU_REGION_IMPORT,
                            .device = import->device,
                            .home = home,
                            .address = import->base + offset,
                            .length = inside ? region->length : 0};
}

typedef struct far_gpu_side {
    uint32_t count;
    far_gpu_region *regions;
} far_gpu_side;

/* A position among the segments. */
typedef struct far_gpu_cursor {
    uint32_t segment;
    uint32_t offset;
} far_gpu_cursor;

typedef struct far_gpu_move {
    /* A segment is moved by its destination's GPU, or by its source's GPU if the destination is
     * host memory. The move skips the segments that belong to another GPU than `device`. */
    int device;
    uint64_t multiprocessors;
    uint64_t gdrcopy_bytes; /* the option gdrcopy_threshold, with 0 for off */
    far_staging *staging;
    /* This queue loads the kernels after an urgent move, and pins the host memory of any other move
     * if that memory has an owner. Such memory is staged until it is pinned. */
    far_work_queue *slow_calls;
    bool urgent;          /* whether the move is small, and overtakes larger ones */
    bool foreign;         /* as in far_stage */
    far_copy_style style; /* of the processor's copies */

    /* A move has either segments, or picks with their local and remote indices. Each segment or
     * index is checked as it is used, so they may lie in memory that a peer can write. */
    const far_segment *segments;
    const far_picks *picks;
    const uint32_t *indices[2];
    uint32_t count;
    bool into_remote; /* whether the remote side of the segments or picks is the destination */
    far_gpu_side to;
    far_gpu_side from;

    /* The remaining fields are the move's internal state. */
    far_status (*step)(struct far_gpu_move *move);
    far_status outcome;
    bool staged; /* whether some segments must be staged */
    struct far_gpu_copy *copy;
    far_stage *stage;
    far_gpu_cursor first; /* The stage holds the bytes from `first` to `end`. */
    far_gpu_cursor end;
} far_gpu_move;

/* These calls return FAR_PENDING until the move has ended, and then its result. Until then the
 * move's memory must stay valid, and only one thread at a time may advance it. With `stop`, the
 * move ends once the GPU has finished the work already queued, with FAR_ERR_CANCELLED unless that
 * work was the whole move. */
FAR_API far_status far_gpu_move_start(far_gpu_move *move);
FAR_API far_status far_gpu_move_advance(far_gpu_move *move, bool stop);

#endif
