/* A job is a batch of segments that is ready for the processor to copy. The segments may lie in
 * memory that another process can change, so each is read once and checked before it is used. */
#ifndef FAR_SHM_JOB_H
#define FAR_SHM_JOB_H

#include "backends/shm/endpoint.h"

typedef struct far_extent {
    uint64_t address;
    uint64_t length;
} far_extent;

/* One side of the segments: a table of regions, or a single buffer that holds them back to back. */
typedef struct far_shm_side {
    bool packed;
    uint32_t count;
    far_extent extents[FAR_BATCH_REGIONS];
} far_shm_side;

typedef struct far_shm_job {
    const far_segment *segments;
    uint32_t count;
    far_chunk_kind kind; /* a read copies from the `remote` fields to the `local` ones */
    uint32_t flags;      /* far_chunk_flags */
    far_shm_side local;
    far_shm_side remote;
} far_shm_job;

/* The caller still has to fill in the two sides. */
static inline void far_shm_job_begin(far_shm_job *job, far_chunk_kind kind, uint32_t flags,
                                     const far_segment *segments, uint32_t count)
{
    job->kind = kind;
    job->flags = flags;
    job->segments = segments;
    job->count = count;
}

static inline void far_shm_side_of_buffer(far_shm_side *side, void *buffer, uint64_t length)
{
    side->packed = true;
    side->count = 1;
    side->extents[0] = (far_extent){(uintptr_t)buffer, length};
}

/* Sets a side to regions of this process. Returns FAR_ERR_MISMATCH unless all are host memory. */
far_status far_shm_side_of_regions(far_shm_side *side, const far_region_table *table);

/* Collects the views of a table of the peer's regions, and returns their number. */
static inline uint32_t far_sources_of(const far_region_table *table,
                                      const far_region_view **sources)
{
    for (uint32_t i = 0; i < table->count; i++)
        sources[i] = far_region_view_of(table->regions[i]);
    return table->count;
}

/* Copies within this process. */
far_status far_shm_job_copy(const far_shm_job *job);

/* Copies within this process, into or out of a payload in the shared queue. */
far_status far_shm_job_copy_payload(const far_shm_job *job, far_shm_endpoint *endpoint);

/* Copies from the peer on `mapped` or `cma`, and checks before and after that the source is still
 * valid. `sources` are the peer's regions, and become the job's source side. Returns FAR_PENDING,
 * with nothing copied, if one of them is not mapped here, and FAR_REQUEST_DENIED if the path has
 * turned out to be denied. */
far_status far_shm_job_pull(far_shm_job *job, far_shm_endpoint *endpoint, unsigned path,
                            const far_region_view *const *sources, uint32_t count);

/* Checks that the connection and the keys of the peer's regions are still valid. This must follow
 * each copy out of those regions. */
far_status far_sources_check(const far_shm_endpoint *endpoint,
                             const far_region_view *const *sources, uint32_t count);

#endif
