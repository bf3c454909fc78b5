/* The control connection of the rdma path, once its handshake is over. Its user's lock guards it.
 *
 * A message is 64 bytes and a tail. The initiator numbers its requests, and the owner answers them
 * in order under the same kind and number, with the text of any error as the tail. */
#ifndef FAR_RDMA_CONTROL_H
#define FAR_RDMA_CONTROL_H

#include "net/channel.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/chunk.h>
#include <farcopy/backend/loop.h>

#define FAR_RDMA_SERVICE 'R'

enum {
    FAR_RDMA_QPS_PER_RAIL = 2, /* queue pairs on a rail: for bulk data, and for small transfers */
    FAR_RDMA_CHUNK_BYTES = 512 * 1024,
    FAR_RDMA_CHUNK_BLOCKS = FAR_BATCH_REGIONS,
    FAR_RDMA_SLOTS = 4,        /* the owner's staging buffers for one initiator */
    FAR_RDMA_RANGE_BYTES = 20, /* key 8, offset 8, length 4 */
};

/* A staging buffer is granted like a region, under a key of generation 0. FAR_ERR_BUSY tells the
 * initiator to ask again later. */
#define FAR_RDMA_SLOT_KEY(slot) (((uint64_t)(slot) + 1) << 42)

/* Each comment lists the words of the request, and after the arrow those of the answer. */
typedef enum far_rdma_kind {
    /* Ends the initiator's earlier connections. Metadata epoch -> a number that no other session
     * has had. */
    FAR_RDMA_OPEN = 1,
    /* Rail, the owner's port, each queue pair's far_rdma_qp_info; the tail is the initiator's
     * address
     * -> rail, 0, the same for the owner's queue pairs, the address and key of the owner's sink. */
    FAR_RDMA_CONNECT = 2,
    FAR_RDMA_DISCONNECT = 3, /* rail; after the answer, no byte lands through that rail */
    /* Port, region key -> port, region key, address, remote key. FAR_ERR_UNSUPPORTED means that the
     * region must be staged. */
    FAR_RDMA_GRANT = 4,
    FAR_RDMA_NOTIFY = 5,  /* number, floor; the tail is the message */
    FAR_RDMA_GATHER = 6,  /* slot; the tail is ranges, which are packed into the slot */
    FAR_RDMA_SCATTER = 7, /* the same, but copied out of the slot */
    FAR_RDMA_CALL = 12,   /* the reply's length; the tail is the message -> the tail is the reply */

    /* These are not answered, and have the number 0. */
    FAR_RDMA_PING = 8,
    FAR_RDMA_WITHDRAWN = 9,    /* from the owner: port, region key */
    FAR_RDMA_FORGET = 10,      /* the same words, once the remote key is unused; also for a slot */
    FAR_RDMA_EVICTED = 11,     /* from the owner: access has ended; only an open is served */
    FAR_RDMA_UNCONFIRMED = 13, /* the tail is the message */
} far_rdma_kind;

typedef struct far_rdma_message {
    uint8_t kind;
    far_status status;
    uint64_t id;
    uint64_t words[6];
    const void *tail; /* in a received message, valid until the next receive */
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
    far_loop *loop; /* null while the connection is closed */
    far_watch watch;
    bool throttled; /* read nothing while much output is waiting */
    bool paused;    /* the loop does not watch for input */
    uint32_t interest;
    far_rdma_buffer in;
    far_rdma_buffer out;
} far_rdma_control;

/* These two run on the loop. Set `watch.ready` first. Closing twice is harmless. */
void far_rdma_control_open(far_rdma_control *control, far_loop *loop, far_channel channel);
void far_rdma_control_close(far_rdma_control *control);

/* These three run on any thread. A failure shuts the socket down, and so shows in the next
 * receive. */
void far_rdma_control_put(far_rdma_control *control, const void *bytes, size_t length);
void far_rdma_control_send(far_rdma_control *control, const far_rdma_message *message);
void far_rdma_control_flush(far_rdma_control *control);

/* Runs on the loop. Call it until it gives FAR_PENDING, and then flush. */
far_status far_rdma_control_receive(far_rdma_control *control, far_rdma_message *message);

/* Sets the thread's error message from an answer, and returns the answer's status. */
far_status far_rdma_answer_status(const far_rdma_message *answer);

#endif
