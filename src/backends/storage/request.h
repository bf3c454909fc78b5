/* A request is one read or write of one range of a file, and is the unit of work of an engine.
 *
 * O_DIRECT accepts only aligned I/O, so jobs are split into three forms of request. Aligned I/O
 * uses the caller's memory directly. An unaligned read, and a write of whole pages from unaligned
 * memory, go through a bounce buffer. A write of part of a page goes through the page cache: the
 * kernel then merges writes that share a sector, from any process, and sets the file's size
 * exactly. A page is thus never written directly and through the cache at once, which would lose
 * bytes. */
#ifndef FAR_STORAGE_REQUEST_H
#define FAR_STORAGE_REQUEST_H

#include "backends/storage/file.h"
#include "backends/storage/job.h"

#include <farcopy/backend/staging.h>

#include <sys/uio.h>

/* An engine's rules for splitting jobs into requests. */
typedef struct far_storage_request_rules {
    uint64_t most_bytes;
    unsigned most_parts; /* ranges of memory in one request */
    unsigned spread;     /* a large chunk becomes at least this many requests */
    size_t bounce_bytes; /* set by the I/O queue */

    /* Set if a GPU vendor's library does the I/O. That library accepts GPU memory at any alignment.
     * It may use O_DIRECT on any file, so a write of part of a page always gets its own request,
     * whose bytes leave the GPU through `staging`. */
    bool vendor;
    far_staging *staging;
} far_storage_request_rules;

typedef enum far_storage_request_form {
    FAR_FORM_PLAIN,
    FAR_FORM_BOUNCED,
    FAR_FORM_EDGE, /* a write within one page */
} far_storage_request_form;

typedef struct far_storage_request {
    /* Whoever holds the request may use `next` and `held`. */
    struct far_storage_request *next;
    void *held;

    /* The I/O that remains to be done. far_storage_request_advance updates these fields. */
    int descriptor;
    bool write;
    uint64_t offset;
    struct iovec *vectors;
    unsigned vector_count;

    far_storage_request_form form;
    far_storage_job *job;
    far_file *file;
    far_region *memory_region; /* of the first part */
    uint64_t position;         /* the offset in the chunk */
    uint64_t start;            /* the offset in the file */
    uint64_t length;
    uint64_t moved; /* A bounced read counts from the sector's start, and may exceed `length`. */
    unsigned retries;
    bool entered;  /* whether the request has entered its file */
    bool fetching; /* whether the request counts against far_files_fetch_limit */
    bool blocking; /* whether an engine that has a choice should use a blocking call */

    /* Why the request ended early: an errno value, a text, both or neither. */
    int error;
    const char *cause;
    bool cancelled;
    bool refused; /* the transfer should take another path */

    /* These fields are kept when the request is reused. */
    const far_storage_request_rules *rules;
    struct iovec *parts;
    unsigned part_count;
    uint8_t *bounce;
    struct iovec bounce_vector;
} far_storage_request;

/* Fills in the job's next request. Returns whether the job needs further requests. */
bool far_storage_request_next(far_storage_request *request, far_storage_job *job);

static inline bool far_storage_request_stopped(const far_storage_request *request)
{
    return far_chunk_order(request->job->chunk) != FAR_ORDER_GO;
}

/* Enters the file and readies the bounce buffer. Returns false if the request has failed. */
bool far_storage_request_begin(far_storage_request *request);

/* Records the result of one attempt: the bytes moved, or minus an errno value. Returns true if the
 * request has ended, and false if the rest is to be tried again. */
bool far_storage_request_advance(far_storage_request *request, int64_t result);

/* Carries out a request that has begun, with blocking system calls. */
void far_storage_request_perform(far_storage_request *request);

/* Records in the job how the request ended, and leaves the file. */
void far_storage_request_report(const far_storage_request *request);

#endif
