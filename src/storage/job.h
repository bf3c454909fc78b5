/* A chunk whose I/O has begun: its segments are resolved and its regions entered. */
#ifndef FAR_STORAGE_JOB_H
#define FAR_STORAGE_JOB_H

#include "base/common.h"

/* The most in a chunk, so that it always resolves into one batch. */
#define FAR_STORAGE_JOB_BLOCKS FAR_BATCH_REGIONS

typedef struct far_storage_job {
    far_chunk *chunk;
    far_status status; /* FAR_OK, or FAR_ERR_CANCELLED if some of it was left undone on order */
    bool reroute;

    unsigned requests; /* in flight */
    uint32_t segment;  /* where the next request starts: a segment, */
    uint64_t within;   /* the bytes of it that are taken, */
    uint64_t position; /* and the bytes of the chunk that are */

    /* Set where `memory` points into a buffer that stands in for the local regions. The job is then
     * handed to `detour` in place of being closed. */
    void (*detour)(struct far_storage_job *job);
    void *owner;
    struct far_storage_job *next;

    struct far_storage_job_piece {
        uint8_t *memory;
        uint32_t good; /* with a detour: the leading bytes of the segment that have not failed */
    } * pieces;        /* one for each segment */
    far_segment *segments;
    uint32_t count;
    far_region **regions; /* those of memory, and then */
    far_region **files;
    size_t region_count; /* of both */
} far_storage_job;

far_status far_storage_job_open(far_chunk *chunk, far_storage_job **job);

/* Leaves the regions and frees the job. */
void far_storage_job_discard(far_storage_job *job);

/* The same, and hands its chunk back. Hold no lock. */
void far_storage_job_close(far_storage_job *job, far_status status);

/* Fails the blocks in a range of the chunk's bytes, with this thread's message. */
void far_storage_job_fail(far_storage_job *job, uint64_t position, uint64_t length,
                          far_status status);

static inline far_region *far_storage_job_file_region(const far_storage_job *job,
                                                      const far_segment *segment)
{
    return job->files[segment->remote_region];
}

static inline far_region *far_storage_job_memory_region(const far_storage_job *job,
                                                        const far_segment *segment)
{
    return job->regions[segment->local_region];
}

static inline uint64_t far_storage_job_file_offset(const far_storage_job *job,
                                                   const far_segment *segment)
{
    return far_region_view_of(far_storage_job_file_region(job, segment))->address + segment->remote;
}

#endif
