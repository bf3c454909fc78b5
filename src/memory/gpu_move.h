/* Moves a batch of segments that has a GPU at one end or both. What that GPU can address goes in
 * one launch, and the rest passes through a staging buffer. No call waits for the GPU. */
#ifndef FAR_MEMORY_GPU_MOVE_H
#define FAR_MEMORY_GPU_MOVE_H

#include "base/picks.h"
#include "memory/copy.h"
#include "memory/gpu_copy.h"
#include "memory/gpu_mapping.h"
#include "memory/staging.h"

typedef enum far_gpu_end_kind {
    FAR_GPU_END_DEVICE, /* this process's GPU memory */
    FAR_GPU_END_IMPORT, /* another's, which only the GPU that imported it can address */
    FAR_GPU_END_HOST,   /* host memory that this process has mapped */
} far_gpu_end_kind;

/* A region, as the moving process finds it. */
typedef struct far_gpu_end {
    far_gpu_end_kind kind;
    int device; /* -1 for host memory */
    uint64_t address;
    uint64_t length;
    far_gpu_host_range around; /* for host memory, what is pinned for it; for a device, its owner */
    int home;                  /* for an import, the GPU that it lies on, or FAR_GPU_UNSEEN */
    bool remappable;           /* see FAR_GPU_SPAN_REMAPPABLE */

    /* The move's. */
    uint64_t seen; /* its address on the moving GPU, or 0 */
    far_gpu_pin *pin;
} far_gpu_end;

/* A region that is not where it says has no bytes. */
static inline far_gpu_end far_gpu_end_of_import(const far_gpu_import *import,
                                                const far_region_view *region, int home)
{
    uint64_t offset = region->address - import->origin;
    bool inside = far_within(offset, region->length, import->span);
    return (far_gpu_end){.kind = FAR_GPU_END_IMPORT,
                         .device = import->device,
                         .home = home,
                         .address = import->base + offset,
                         .length = inside ? region->length : 0};
}

typedef struct far_gpu_side {
    uint32_t count;
    far_gpu_end *ends;
} far_gpu_side;

/* A place among the segments. */
typedef struct far_gpu_place {
    uint32_t segment;
    uint32_t offset;
} far_gpu_place;

typedef struct far_gpu_move {
    /* A segment is moved by its destination's GPU, or failing that by its source's. Those that fall
     * to another GPU than this one are left out. */
    int device;
    uint64_t multiprocessors;
    uint64_t gdrcopy_bytes; /* the option gdrcopy_threshold, with 0 for off */
    far_staging *staging;
    far_pool *pinner; /* pins host memory that has an owner, which is staged until then; or null */
    bool urgent;      /* these two as in far_gpu_plan */
    bool foreign;
    far_copy_style style; /* of the processor's copies */

    /* Either segments, or picks with their local and remote indices. Each segment or index is
     * checked as it is used, so those may lie in memory that a peer can write. */
    const far_segment *segments;
    const far_picks *picks;
    const uint32_t *indices[2];
    uint32_t count;
    bool into_remote; /* their `remote` side is the destination */
    far_gpu_side to;
    far_gpu_side from;

    /* The move's. */
    far_status (*step)(struct far_gpu_move *move);
    far_status outcome;
    bool staged; /* some segments are */
    far_gpu_copy *copy;
    far_stage *stage;
    far_gpu_place first; /* what the stage holds */
    far_gpu_place end;
} far_gpu_move;

/* These give FAR_PENDING until the move has ended, and then how it ended. Until then its memory
 * must stay, and one thread at a time advances it. With `stop` it ends once the GPU has done what
 * it was given, with FAR_ERR_CANCELLED unless that was all. */
far_status far_gpu_move_start(far_gpu_move *move);
far_status far_gpu_move_advance(far_gpu_move *move, bool stop);

#endif
