/* A connection carries one request at a time through its attempts, on a worker's loop. */
#ifndef FAR_STORAGE_S3_CONNECTION_H
#define FAR_STORAGE_S3_CONNECTION_H

#include "backends/storage/s3/body.h"
#include "backends/storage/s3/http.h"

typedef struct far_s3_worker far_s3_worker;

typedef struct far_s3_connection {
    far_agent *agent;
    far_s3_client *client;
    far_s3_worker *worker;
    far_dlist node; /* among its worker's busy or idle connections */

    /* The scheduler sets these for each request. */
    far_s3_job *job;
    far_s3_request *request;
    bool attached;   /* it counts in the job's `attached` */
    far_dlist fence; /* among the scheduler's fences, under its lock */

    /* These last for a request. */
    uint64_t began_at;
    uint64_t furthest; /* bytes beyond this offset are progress */
    unsigned setbacks; /* failed attempts since the last progress */
    unsigned stalls;
    uint64_t keys_from; /* unless 0, its credentials were refused, and it takes none older */
    bool moved;         /* there was progress since the scheduler last cleared this */
    char trouble[FAR_MESSAGE_BYTES]; /* why it has not ended yet */

    /* These last for an attempt. */
    enum { FAR_S3_WAITING, FAR_S3_RUNNING, FAR_S3_DRAINING } state;
    far_task attempt;
    uint64_t heard_at;
    far_s3_keys *keys;
    char *document; /* the body of a COMPLETE */
    size_t document_length;
    size_t document_sent;
    bool sent;           /* libcurl has the last byte of the body */
    far_s3_gates commit; /* the object's regions, from then until the answer */
    bool accepted;       /* the answer's data has been checked */
    uint64_t unwanted;   /* bytes of that data that are still to be dropped */
    far_error rejection; /* why a callback broke the exchange off, unless the body knows */
    far_s3_body body;
    far_s3_exchange exchange;
} far_s3_connection;

/* Returns null if there is no memory. */
far_s3_connection *far_s3_connection_create(far_agent *agent, far_s3_worker *worker,
                                            far_s3_client *client);
void far_s3_connection_free(far_s3_connection *self);

/* Runs the request, and passes it to far_s3_scheduler_finish, but never within this call. */
void far_s3_connection_start(far_s3_connection *self);

/* Ends a request that is no longer wanted, or with `at_once` any, unless that must wait for a GPU
 * or for the store's answer. It lets go of an abandoned job without that answer. */
void far_s3_connection_review(far_s3_connection *self, bool at_once);

/* Gives up an attempt on which nothing has moved for long, to try again on a new socket. */
void far_s3_connection_check_stall(far_s3_connection *self, uint64_t now);

#endif
