/* One read or write of one range of a file: what an engine carries out.
 *
 * O_DIRECT takes only aligned I/O, so jobs are cut into three forms of request. What is aligned
 * goes straight to the caller's memory. An unaligned read, and a write of whole pages from
 * unaligned memory, go through a bounce buffer. A write of part of a page goes through the page
 * cache: the kernel then merges writes that share a sector, from any process, and sets the file's
 * size exactly. A page is thus never written both ways at once, which would lose bytes. */
#ifndef FAR_STORAGE_REQUEST_H
#define FAR_STORAGE_REQUEST_H

#include "storage/file.h"
#include "storage/job.h"

#include <sys/uio.h>

/* How an engine wants jobs cut. */
typedef struct far_storage_request_rules {
    uint64_t most_bytes;
    unsigned most_parts; /* ranges of memory in one request */
    unsigned spread;     /* a large chunk becomes at least this many requests */
    size_t bounce_bytes; /* set by the feed */

    /* A GPU vendor's library takes GPU memory at any alignment. It may use O_DIRECT on any file, so
     * it always gets edges apart. */
    bool vendor;
} far_storage_request_rules;

typedef enum far_storage_request_form {
    FAR_FORM_PLAIN,
    FAR_FORM_BOUNCED,
    FAR_FORM_EDGE, /* a write within one page */
} far_storage_request_form;

typedef struct far_storage_request {
    struct far_storage_request *next; /* these two are the holder's */
    void *held;

    /* What remains to be done. far_storage_request_advance moves these on. */
    int descriptor;
    bool write;
    uint64_t offset;
    struct iovec *vectors;
    unsigned vector_count;

    far_storage_request_form form;
    far_storage_job *job;
    far_file *file;
    far_region *memory_region; /* of the first part */
    uint64_t position;         /* in the chunk's bytes */
    uint64_t start;            /* in the file */
    uint64_t length;
    uint64_t
        moved; /* counted from the sector's start for a bounced read, so it may pass `length` */
    unsigned retries;
    bool entered;  /* its file */
    bool fetching; /* it counts against far_files_fetch_limit */
    bool blocking; /* an engine that has a choice should make a blocking call for it */

    /* Why it ended early: an errno value, a text, both or neither. */
    int error;
    const char *cause;
    bool cancelled;
    bool refused; /* the transfer should take another path */

    /* These stay with the slot. */
    const far_storage_request_rules *rules;
    struct iovec *parts;
    unsigned part_count;
    uint8_t *bounce;
    struct iovec bounce_vector;
} far_storage_request;

/* Makes the job's next request. Returns whether the job has more. */
bool far_storage_request_cut(far_storage_request *request, far_storage_job *job);

static inline bool far_storage_request_stopped(const far_storage_request *request)
{
    return far_chunk_order(request->job->chunk) != FAR_ORDER_GO;
}

/* Enters the file and readies the bounce buffer. Returns false if the request has failed. */
bool far_storage_request_begin(far_storage_request *request);

/* Takes the bytes that one attempt moved, or minus an errno value. Returns true if the request has
 * ended, and false if the rest is to be tried again. */
bool far_storage_request_advance(far_storage_request *request, int64_t result);

/* Carries out a request that has begun, with blocking system calls. */
void far_storage_request_perform(far_storage_request *request);

/* Records in the job how the request ended, and leaves the file. */
void far_storage_request_report(const far_storage_request *request);

#endif
