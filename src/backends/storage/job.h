/* A job is a chunk whose I/O has begun: its segments are resolved and its regions are entered. */
#ifndef FAR_STORAGE_JOB_H
#define FAR_STORAGE_JOB_H

#include <farcopy/backend/chunk.h>
#include <farcopy/backend/common.h>

/* The most blocks in a chunk, chosen so that a chunk always resolves into one batch. */
#define FAR_STORAGE_JOB_BLOCKS FAR_BATCH_REGIONS

typedef struct far_storage_job {
    far_chunk *chunk;
    far_status status; /* FAR_OK, or FAR_ERR_CANCELLED if a stop order left some I/O undone */
    bool reroute;

    unsigned requests; /* the number of requests in flight */
    uint32_t segment;  /* the segment in which the next request starts */
    uint64_t within;   /* the next request's offset in that segment */
    uint64_t position; /* the next request's offset in the chunk */

    /* Set if the pieces point into a staging buffer instead of the local regions. When its I/O has
     * ended, the job is then passed to `on_io_done` instead of being closed. */
    void (*on_io_done)(struct far_storage_job *job);
    void *owner;
    struct far_storage_job *next;

    struct far_storage_job_piece {
        uint8_t *memory;
        uint32_t
            valid_bytes; /* in a staged job, the segment's leading bytes that have not failed */
    } * pieces;          /* one for each segment */
    far_segment *segments;
    uint32_t count;
    far_region **regions; /* the memory regions, followed by the file regions */
    far_region **files;
    size_t region_count; /* memory regions and file regions together */
} far_storage_job;

far_status far_storage_job_open(far_chunk *chunk, far_storage_job **job);

/* Leaves the regions and frees the job. */
void far_storage_job_discard(far_storage_job *job);

/* Discards the job and hands its chunk back to the core. The caller must hold no lock. */
void far_storage_job_close(far_storage_job *job, far_status status);

/* Fails the blocks in a byte range of the chunk, with this thread's error message. */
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
