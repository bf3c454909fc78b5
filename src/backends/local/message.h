/* What crosses a connection's socket. Both ends are on one host, so these are plain structs without
 * padding. The version in the handshake covers them, the control page and the lane. */
#ifndef FAR_LOCAL_MESSAGE_H
#define FAR_LOCAL_MESSAGE_H

#include "base/error.h"
#include "memory/gpu_mapping.h"

#define FAR_LOCAL_VERSION 2
#define FAR_NONCE_BYTES 16
#define FAR_MESSAGE_DESCRIPTORS FAR_GPU_LINKS

typedef enum far_message_type {
    /* The handshake, in order. */
    FAR_MESSAGE_HELLO = 1, /* initiator: a greeting with its nonce */
    FAR_MESSAGE_CHALLENGE, /* owner: a greeting with its nonce and its proof */
    FAR_MESSAGE_PROOF,     /* initiator: an introduction, with its control page and the lane */
    FAR_MESSAGE_WELCOME,   /* owner: a verdict, with its control page if that is FAR_OK */

    FAR_MESSAGE_BELL, /* either: look at the lane */

    /* Each of these comes from the initiator, with an attachment in shared memory. */
    FAR_MESSAGE_SPOOL,   /* the next file of the spool */
    FAR_MESSAGE_REQUEST, /* in place of a queue of the lane: serve this long notification */

    /* Each of these is a loan. */
    FAR_MESSAGE_WANT,   /* initiator: lend me the allocation around this key */
    FAR_MESSAGE_OFFER,  /* either: map this allocation; or a status, as the answer to a WANT */
    FAR_MESSAGE_TAKEN,  /* owner: the answer to an OFFER */
    FAR_MESSAGE_FORGET, /* either: unmap this allocation */

    /* Each of these is a loan of GPU memory. cuda_loan.h says who sends which. */
    FAR_MESSAGE_GPU_WANT,
    FAR_MESSAGE_GPU_OFFER,
    FAR_MESSAGE_GPU_TAKEN,
    FAR_MESSAGE_GPU_FORGET,
    FAR_MESSAGE_GPU_RETURN,
    FAR_MESSAGE_GPU_CHECK,
    FAR_MESSAGE_GPU_CHECKED,
} far_message_type;

typedef struct far_greeting {
    uint32_t oldest_version; /* that the sender speaks */
    uint32_t newest_version;
    uint8_t nonce[FAR_NONCE_BYTES];
    uint8_t proof[FAR_PROOF_BYTES];
} far_greeting;

typedef struct far_introduction {
    uint8_t proof[FAR_PROOF_BYTES];
    uint64_t incarnation;
    uint64_t epoch;
    uint64_t lane_units;
    char name[FAR_MAX_NAME + 1];
} far_introduction;

typedef struct far_verdict {
    char text[FAR_MESSAGE_BYTES - 64]; /* why it is not FAR_OK */
} far_verdict;

typedef struct far_attachment {
    uint64_t length;
    uint64_t request; /* its number in the lane */
} far_attachment;

typedef struct far_loan {
    uint64_t allocation;
    uint64_t length;
    uint64_t key;
    uint64_t serial; /* tells the answer to this offer from that to an earlier one */
} far_loan;

typedef struct far_gpu_loan {
    uint64_t span;
    uint8_t uuid[FAR_UUID_BYTES]; /* of the GPU that is to read it */
    uint64_t key;                 /* in a WANT: of a region in the span */
    uint64_t serial;              /* of the lender's record */
    far_gpu_handle handle;
} far_gpu_loan;

typedef struct far_message {
    uint32_t type;
    uint32_t status;
    union {
        far_greeting greeting;
        far_introduction introduction;
        far_verdict verdict;
        far_attachment attachment;
        far_loan loan;
        far_gpu_loan gpu_loan;
    };
} far_message;

typedef struct far_parcel {
    far_message message;
    size_t descriptor_count;
    int descriptors[FAR_MESSAGE_DESCRIPTORS];
} far_parcel;

/* Both give FAR_PENDING if the socket is not ready, and FAR_ERR_PEER_LOST once it has ended.
 * A parcel arrives without its descriptors if this process has no room for them. */
far_status far_parcel_send(int socket, const far_parcel *parcel);
far_status far_parcel_receive(int socket, far_parcel *parcel);

/* Closes the descriptors of a parcel that was received. */
void far_parcel_close(far_parcel *parcel);

/* Maps a parcel's attachment to read. */
far_status far_attachment_map(const far_parcel *parcel, void **address);

/* What both ends of a handshake prove the secret over. */
typedef struct far_transcript {
    char purpose[15];
    uint8_t type; /* of the message that holds the proof */
    uint8_t initiator_nonce[FAR_NONCE_BYTES];
    uint8_t owner_nonce[FAR_NONCE_BYTES];
} far_transcript;

/* Makes this end's greeting, with a fresh nonce that also goes into the transcript. */
far_status far_greeting_make(far_transcript *transcript, far_message_type type,
                             far_message *message);

/* Takes the nonce of the other end's greeting. Gives FAR_ERR_VERSION if no version is common. */
far_status far_greeting_take(far_transcript *transcript, const far_message *message);

far_status far_transcript_prove(far_transcript *transcript, far_message_type type,
                                const uint8_t *secret, uint8_t *proof);
far_status far_transcript_check(far_transcript *transcript, far_message_type type,
                                const uint8_t *secret, const uint8_t *proof);

#endif
