/* The I/O queue between the core and a storage engine. Any thread submits chunks. The engine's
 * threads take requests from the queue, and return them when they have ended. The number of
 * requests is fixed, and a chunk is resolved only when a request is free, so a transfer of any size
 * needs the same memory.
 *
 * Only the engine's threads do I/O. Posting therefore never waits for a disk, and nothing depends
 * on a caller's thread staying alive. */
#ifndef FAR_STORAGE_FEED_H
#define FAR_STORAGE_FEED_H

#include "storage/request.h"

typedef struct far_feed far_feed;

far_status far_feed_create(far_agent *agent, const far_storage_request_rules *rules,
                           size_t requests, far_feed **feed);

/* Starts `count` threads that run `function`, which must return once far_io_queue_wait returns
 * false. */
far_status far_feed_start(far_feed *feed, const char *name, unsigned count,
                          void *(*function)(void *), void *argument);

/* Starts `count` threads that each take one request at a time and pass it to `handler`, which may
 * block. */
typedef void far_feed_handler(void *context, far_storage_request *request);
far_status far_feed_start_blocking(far_feed *feed, const char *name, unsigned count,
                                   far_feed_handler *handler, void *context);

/* Joins the threads and frees the queue, which must hold no chunk. Null is ignored. */
void far_feed_destroy(far_feed *feed);

/* Submits a read, a write or a flush. `job` is the chunk's job if that is already open, or null. */
void far_feed_submit(far_feed *feed, far_chunk *chunk, far_storage_job *job);

/* Cancels the work that has been ordered to stop and has not reached the engine. */
void far_feed_sweep(far_feed *feed);

/* Returns up to `most` requests, linked through `next`, without waiting. */
far_storage_request *far_feed_take(far_feed *feed, size_t most);

/* Takes back a list of requests that have ended, and hands back the chunks that they complete. */
void far_feed_return(far_feed *feed, far_storage_request *requests);

/* Returns whether far_io_queue_take has a request to return. */
bool far_feed_ready(const far_feed *feed);

/* Spins and then sleeps until a request may be ready. Returns false once the queue is being
 * destroyed. */
bool far_feed_wait(far_feed *feed);

/* These calls serve an engine whose single thread sleeps outside far_io_queue_wait. `doorbell` is
 * an eventfd. The queue writes to it on destruction, and on becoming ready between
 * far_io_queue_prepare_sleep and far_io_queue_end_sleep. far_io_queue_prepare_sleep returns false
 * if the queue is already ready. */
void far_feed_set_doorbell(far_feed *feed, int doorbell);
bool far_feed_doze(far_feed *feed);
void far_feed_rouse(far_feed *feed);
bool far_feed_stopping(const far_feed *feed);

#endif
