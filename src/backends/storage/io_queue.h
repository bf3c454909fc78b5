/* The I/O queue between the core and a storage engine. Any thread submits chunks. The engine's
 * threads take requests from the queue, and return them when they have ended. The number of
 * requests is fixed, and a chunk is resolved only when a request is free, so a transfer of any size
 * needs the same memory.
 *
 * Only the engine's threads do I/O. Posting therefore never waits for a disk, and nothing depends
 * on a caller's thread staying alive. */
#ifndef FAR_STORAGE_IO_QUEUE_H
#define FAR_STORAGE_IO_QUEUE_H

#include "backends/storage/request.h"

#include <farcopy/backend/link.h>
#include <farcopy/backend/work_queue.h>

typedef struct far_io_queue far_io_queue;

/* Makes a route with one rail, whose chunks carry `context` as their rail_context. The storage
 * backends serve only an agent's link to itself. */
far_status far_storage_route(far_link *link, const char *name, uint64_t chunk_bytes,
                             unsigned queue_depth, void *context, far_route **route);

far_status far_io_queue_create(far_agent *agent, const far_storage_request_rules *rules,
                               size_t requests, far_io_queue **queue);

/* Starts `count` threads that run `function`, which must return once far_io_queue_wait returns
 * false. */
far_status far_io_queue_start(far_io_queue *queue, const char *name, unsigned count,
                              void *(*function)(void *), void *argument);

/* Starts as many threads as the queue has requests. Each takes one request at a time and passes it
 * to `handler`, which may block. */
typedef void far_io_queue_handler(far_storage_request *request);
far_status far_io_queue_start_blocking(far_io_queue *queue, const char *name,
                                       far_io_queue_handler *handler);

/* Joins the threads and frees the queue, which must hold no chunk. Null is ignored. */
void far_io_queue_destroy(far_io_queue *queue);

/* Submits a read, a write or a flush. `job` is the chunk's job if that is already open, or null. */
void far_io_queue_submit(far_io_queue *queue, far_chunk *chunk, far_storage_job *job);

/* Cancels the work that has been ordered to stop and has not reached the engine. */
void far_io_queue_cancel_pending(far_io_queue *queue);

/* Returns up to `most` requests, linked through `next`, without waiting. */
far_storage_request *far_io_queue_take(far_io_queue *queue, size_t most);

/* Takes back a list of requests that have ended, and hands back the chunks that they complete. */
void far_io_queue_return(far_io_queue *queue, far_storage_request *requests);

/* Returns whether far_io_queue_take has a request to return. */
bool far_io_queue_ready(const far_io_queue *queue);

/* Spins and then sleeps until a request may be ready. Returns false once the queue is being
 * destroyed. */
bool far_io_queue_wait(far_io_queue *queue);

/* These calls serve an engine whose single thread sleeps outside far_io_queue_wait. `doorbell` is
 * an eventfd of the queue's. The queue writes to it on destruction, and on becoming ready between
 * far_io_queue_prepare_sleep and far_io_queue_end_sleep. far_io_queue_prepare_sleep returns false
 * if the queue is already ready. */
far_status far_io_queue_open_doorbell(far_io_queue *queue, int *doorbell);
bool far_io_queue_prepare_sleep(far_io_queue *queue);
void far_io_queue_end_sleep(far_io_queue *queue);
bool far_io_queue_stopping(const far_io_queue *queue);

/* flush.c: submits a chunk of the kind FAR_CHUNK_FLUSH. */
void far_flush_submit(far_work_queue *flushes, far_chunk *chunk);

#endif
