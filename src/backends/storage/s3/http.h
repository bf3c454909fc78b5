/* Signed HTTP requests, through libcurl on a loop. Only the loop's thread makes these calls. */
#ifndef FAR_STORAGE_S3_HTTP_H
#define FAR_STORAGE_S3_HTTP_H

#include "backends/storage/s3/answer.h"
#include "backends/storage/s3/bucket.h"

#include <farcopy/backend/loop.h>

/* A pool of sockets, and the exchanges that run on them. */
typedef struct far_s3_client {
    far_loop *loop;
    void *multi;
    far_task timer;
} far_s3_client;

typedef enum far_s3_transport {
    FAR_S3_TRANSPORT_OK,        /* the whole answer has come */
    FAR_S3_TRANSPORT_BROKEN,    /* the connection broke, or a callback gave up */
    FAR_S3_TRANSPORT_UNREACHED, /* no connection was made */
    FAR_S3_TRANSPORT_UNTRUSTED, /* the certificate did not pass */
    FAR_S3_TRANSPORT_FAILED,    /* for a cause that another attempt would meet too */
} far_s3_transport;

/* One request and its answer at a time. Zero it, and set the three callbacks. */
typedef struct far_s3_exchange {
    /* These two run inside libcurl, where no lock may be taken. FAR_PENDING pauses the exchange
     * until far_s3_exchange_resume, and an error breaks it off. `send` puts up to `*length` bytes
     * of the request's body at `bytes`, and says how many. `receive` takes all that it is given,
     * unless it pauses, and the answer's headers have been read by then. */
    far_status (*send)(struct far_s3_exchange *exchange, char *bytes, size_t *length);
    far_status (*receive)(struct far_s3_exchange *exchange, const char *bytes, size_t length);
    void (*ended)(struct far_s3_exchange *exchange);

    far_s3_transport transport;
    char trouble[256]; /* libcurl's words, unless the transport is OK */
    far_s3_answer answer;

    far_s3_client *client; /* null unless it runs */
    void *handle;
    void *headers;
    far_task broken;
} far_s3_exchange;

enum { FAR_S3_UPLOAD_ID_BYTES = 2048 };

typedef struct far_s3_message {
    const char *method;
    const far_s3_name *name;
    const far_s3_keys *keys;
    uint64_t length;          /* of the body that a PUT or a POST sends, or that a GET expects */
    const char *content_type; /* a whole line, or null */
    char header[128];         /* a further line, or empty */
    char query[3 * FAR_S3_UPLOAD_ID_BYTES + 64]; /* escaped, in order and with its "?"; or empty */
} far_s3_message;

/* It keeps up to `sockets` idle connections. */
far_status far_s3_client_open(far_s3_client *client, far_loop *loop, unsigned sockets);

/* No exchange may be running. */
void far_s3_client_close(far_s3_client *client);

/* Copies what it needs of the message. No callback runs within this call. */
far_status far_s3_exchange_start(far_s3_exchange *exchange, far_s3_client *client,
                                 const far_s3_message *message);

/* `send` and `receive` may run within this call, and `ended` does not. */
void far_s3_exchange_resume(far_s3_exchange *exchange);

/* If it runs, closes its connection as broken. No callback follows, not even `ended`. */
void far_s3_exchange_stop(far_s3_exchange *exchange);

void far_s3_exchange_free(far_s3_exchange *exchange);

#endif
