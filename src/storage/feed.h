/* What stands between the core and an engine. Any thread puts chunks in; the engine's threads take
 * requests out, and give them back when they have ended. A fixed number of requests exists, and a
 * chunk is resolved only when one is free, so a transfer of any size needs the same memory.
 *
 * The engine's threads are the only ones to do I/O: posting never waits for a disk, and nothing
 * depends on a caller's thread staying alive. */
#ifndef FAR_STORAGE_FEED_H
#define FAR_STORAGE_FEED_H

#include "storage/request.h"

typedef struct far_feed far_feed;

far_status far_feed_create(far_agent *agent, const far_storage_request_rules *rules,
                           size_t requests, far_feed **feed);

/* Starts `count` threads that each run `function` until far_feed_wait returns false. */
far_status far_feed_start(far_feed *feed, const char *name, unsigned count,
                          void *(*function)(void *), void *argument);

/* The same for an engine that makes one blocking call after another. */
typedef void far_feed_handler(void *context, far_storage_request *request);
far_status far_feed_start_blocking(far_feed *feed, const char *name, unsigned count,
                                   far_feed_handler *handler, void *context);

/* No chunk is left. Joins the threads. Null is ignored. */
void far_feed_destroy(far_feed *feed);

/* A read, a write or a flush. `job` is null, or the chunk's job if that is open already. */
void far_feed_submit(far_feed *feed, far_chunk *chunk, far_storage_job *job);

/* Ends what has been ordered to stop and has not reached the engine. */
void far_feed_sweep(far_feed *feed);

/* Gives up to `most` requests, linked through `next`, without waiting. */
far_storage_request *far_feed_take(far_feed *feed, size_t most);

/* Takes back a list of requests that have ended, and hands back the chunks that they complete. */
void far_feed_return(far_feed *feed, far_storage_request *requests);

/* Whether far_feed_take has something to give. */
bool far_feed_ready(const far_feed *feed);

/* Spins and then sleeps until that may be so. Returns false once the feed is being destroyed. */
bool far_feed_wait(far_feed *feed);

/* For an engine of one thread that sleeps elsewhere: `doorbell` is an eventfd, which is written to
 * when the feed is destroyed, and when it becomes ready between the two calls below. The first
 * returns false if it is ready already. */
void far_feed_set_doorbell(far_feed *feed, int doorbell);
bool far_feed_doze(far_feed *feed);
void far_feed_rouse(far_feed *feed);
bool far_feed_stopping(const far_feed *feed);

#endif
