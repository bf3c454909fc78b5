/* The messages on a connection's socket. Both endpoints are on one host, so the messages are plain
 * structs without padding. They follow the handshake. The version in an agent's address covers
 * them, the control page and the shared queue. */
#ifndef FAR_SHM_MESSAGE_H
#define FAR_SHM_MESSAGE_H

#include <farcopy/backend/error.h>
#include <farcopy/backend/gpu_mapping.h>

#define FAR_SHM_VERSION 3
#define FAR_SHM_SERVICE 'L' /* in the handshake */
#define FAR_MESSAGE_DESCRIPTORS FAR_GPU_HANDLE_ALLOCATIONS

typedef enum far_shm_message_type {
    /* Initiator, first: a far_shm_connect_info, with its control page and the shared queue. */
    FAR_MESSAGE_CONNECT = 1,
    /* Owner: FAR_OK with its control page, or an error with a far_shm_refusal. */
    FAR_MESSAGE_WELCOME,

    FAR_MESSAGE_DOORBELL, /* either side: check the shared queue */

    /* Each of these comes from the initiator, with an attachment in shared memory. */
    FAR_MESSAGE_SPOOL, /* the next file of the spool */
    /* Serve this long notification. The message takes the place of a put into a FIFO. */
    FAR_MESSAGE_REQUEST,

    /* Each of these carries a far_shm_export_info. */
    /* Initiator: export the allocation that contains the region with this key. */
    FAR_MESSAGE_EXPORT_REQUEST,
    /* Either side: map this allocation. As the answer to an EXPORT_REQUEST it may carry an
     * error. */
    FAR_MESSAGE_EXPORT,
    FAR_MESSAGE_IMPORTED,      /* owner: the answer to an EXPORT */
    FAR_MESSAGE_REVOKE_EXPORT, /* either side: unmap this allocation */

    /* These share GPU memory. gpu_ipc/share.h says who sends which. */
    FAR_MESSAGE_GPU_EXPORT_REQUEST,
    FAR_MESSAGE_GPU_EXPORT,
    FAR_MESSAGE_GPU_IMPORTED,
    FAR_MESSAGE_GPU_REVOKE_EXPORT,
    FAR_MESSAGE_GPU_RELEASED,
    FAR_MESSAGE_GPU_CHECK,
    FAR_MESSAGE_GPU_CHECKED,
} far_shm_message_type;

typedef struct far_shm_connect_info {
    uint64_t metadata_epoch;
    uint64_t queue_units;
} far_shm_connect_info;

typedef struct far_shm_refusal {
    char text[FAR_MESSAGE_BYTES - 64]; /* why the connection was refused */
} far_shm_refusal;

typedef struct far_attachment {
    uint64_t length;
    uint64_t request; /* the request's number in the shared queue */
} far_attachment;

typedef struct far_shm_export_info {
    uint64_t allocation;
    uint64_t length;
    uint64_t key;
    /* Distinguishes the answer to this export from the answer to an earlier one. */
    uint64_t serial;
} far_shm_export_info;

typedef struct far_gpu_export_info {
    uint64_t span;
    uint8_t uuid[FAR_UUID_BYTES]; /* the GPU that is to read the span */
    /* In an EXPORT_REQUEST, the key of a region in the span. */
    uint64_t key;
    uint64_t serial; /* the serial of the exporter's record */
    far_gpu_handle handle;
} far_gpu_export_info;

typedef struct far_shm_message {
    uint32_t type;
    uint32_t status;
    union {
        far_shm_connect_info connect_info;
        far_shm_refusal refusal;
        far_attachment attachment;
        far_shm_export_info export_info;
        far_gpu_export_info gpu_export;
    };
} far_shm_message;

typedef struct far_shm_packet {
    far_shm_message message;
    size_t descriptor_count;
    int descriptors[FAR_MESSAGE_DESCRIPTORS];
} far_shm_packet;

/* A packet is a message together with the descriptors that it passes. Sending and receiving return
 * FAR_PENDING if the socket is not ready, and FAR_ERR_PEER_LOST once the connection has ended. A
 * packet arrives without its descriptors if this process has no room for them. */
far_status far_shm_packet_send(int socket, const far_shm_packet *packet);
far_status far_shm_packet_receive(int socket, far_shm_packet *packet);

/* Closes the descriptors that a packet holds. */
void far_shm_packet_close(far_shm_packet *packet);

/* Maps a packet's attachment read-only. */
far_status far_attachment_map(const far_shm_packet *packet, void **address);

#endif
