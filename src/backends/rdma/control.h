/* The control connection of the rdma path, once its handshake is over. Its user's lock guards it.
 *
 * A message is 64 bytes and a tail. The initiator numbers its requests, and the owner answers them
 * in order under the same kind and number, with the text of any error as the tail. */
#ifndef FAR_RDMA_CONTROL_H
#define FAR_RDMA_CONTROL_H

#include "base/bytes.h"
#include "base/channel.h"

#define FAR_RDMA_SERVICE 'R'

enum {
    FAR_RDMA_LANES = 2, /* queue pairs on a rail: for bulk data, and for small transfers */
    FAR_RDMA_CHUNK_BYTES = 512 * 1024,
    FAR_RDMA_CHUNK_BLOCKS = FAR_BATCH_REGIONS,
    FAR_RDMA_SLOTS = 4,        /* the owner's staging buffers for one initiator */
    FAR_RDMA_RANGE_BYTES = 20, /* key 8, offset 8, length 4 */
};

/* A staging buffer is granted like a region, under a key of generation 0. FAR_ERR_BUSY says
 * to ask again later. */
#define FAR_RDMA_SLOT_KEY(slot) (((uint64_t)(slot) + 1) << 42)

/* Each with the words of the request, and after the arrow those of the answer. */
typedef enum far_rdma_kind {
    /* Ends the caller's earlier connections. Epoch -> a number that no other session has had. */
    FAR_RDMA_OPEN = 1,
    /* Rail, the owner's port, an end for each lane; the tail is the caller's address
     * -> rail, 0, the owner's ends, the address and key of its sink. */
    FAR_RDMA_CONNECT = 2,
    FAR_RDMA_DISCONNECT = 3, /* rail; once that is answered, no byte lands through it */
    /* Port, region key -> port, region key, address, remote key. FAR_ERR_UNSUPPORTED: stage it. */
    FAR_RDMA_GRANT = 4,
    FAR_RDMA_NOTIFY = 5,  /* number, floor; the tail is the message */
    FAR_RDMA_GATHER = 6,  /* slot; the tail is ranges, which are copied into it one after another */
    FAR_RDMA_SCATTER = 7, /* the same, out of it */
    FAR_RDMA_CALL = 12,   /* the reply's length; the tail is the message -> the tail is the reply */

    /* These are not answered, and have the number 0. */
    FAR_RDMA_PING = 8,
    FAR_RDMA_WITHDRAWN = 9,    /* from the owner: port, region key */
    FAR_RDMA_FORGET = 10,      /* in return, once nothing uses its remote key; or for a slot */
    FAR_RDMA_EVICTED = 11,     /* from the owner: all is shut, and only an open will be heard */
    FAR_RDMA_UNCONFIRMED = 13, /* the tail is the message */
} far_rdma_kind;

typedef struct far_rdma_message {
    uint8_t kind;
    far_status status;
    uint64_t id;
    uint64_t words[6];
    const void *tail; /* of one that was received: until the next receive */
    size_t tail_length;
} far_rdma_message;

typedef struct far_rdma_buffer {
    uint8_t *bytes;
    size_t capacity;
    size_t start;
    size_t end;
} far_rdma_buffer;

typedef struct far_rdma_control {
    far_channel channel;
    far_loop *loop; /* null while it is closed */
    far_watch watch;
    bool throttled; /* it reads nothing while much of its output waits */
    bool paused;    /* it is not told of input */
    uint32_t interest;
    far_rdma_buffer in;
    far_rdma_buffer out;
} far_rdma_control;

/* These two on the loop. Set `watch.ready` first. Closing may be repeated. */
void far_rdma_control_open(far_rdma_control *control, far_loop *loop, far_channel channel);
void far_rdma_control_close(far_rdma_control *control);

/* These three on any thread. A failure shuts the socket down, and so shows in the next receive. */
void far_rdma_control_put(far_rdma_control *control, const void *bytes, size_t length);
void far_rdma_control_send(far_rdma_control *control, const far_rdma_message *message);
void far_rdma_control_flush(far_rdma_control *control);

/* On the loop. Call it until it gives FAR_PENDING, and then flush. */
far_status far_rdma_control_receive(far_rdma_control *control, far_rdma_message *message);

/* Sets the thread's message from an answer, and returns its status. */
far_status far_rdma_answer_status(const far_rdma_message *answer);

#endif
