/* The handshake that begins a connection: both ends agree on a version and prove the owner's secret
 * over fresh challenges. Every message has a fixed size, so nothing is parsed or allocated for an
 * unauthenticated peer. */
#ifndef FARCOPY_BACKEND_HANDSHAKE_H
#define FARCOPY_BACKEND_HANDSHAKE_H

#include <farcopy/backend/link.h>
#include <farcopy/backend/sockets.h>

enum {
    FAR_WIRE_VERSION = 2,
    FAR_GREETING_BYTES = 64,
    FAR_CHOICE_BYTES = 8,
    FAR_HELLO_BYTES = 344,
    FAR_WELCOME_BYTES = 48,
};

/* The initiator's identity. */
typedef struct far_hello {
    uint64_t incarnation;
    uint64_t link; /* equal among the connections of one link */
    bool bulk;
    char name[FAR_MAX_NAME + 1];
} far_hello;

/* Zero the struct, and set its first five fields. */
typedef struct far_handshake {
    char
        service; /* what the connection is for, such as 'T' for the tcp path; the proofs cover it */
    const far_identity *owner;
    bool tls;            /* this end demands TLS */
    bool packets;        /* the socket keeps the bounds of messages, as SOCK_SEQPACKET does */
    far_hello hello;     /* the initiator sets it, and the owner learns it */
    uint64_t ticket;     /* the owner's id for the connection, which the initiator learns */
    uint64_t round_trip; /* how long the initiator waited for the owner's proof */

    uint64_t proved_at;
    unsigned step;
    size_t done;  /* bytes of the transcript that have moved */
    bool sending; /* after FAR_PENDING: wait to send, and not for input */
    uint8_t transcript[FAR_GREETING_BYTES + FAR_CHOICE_BYTES + FAR_HELLO_BYTES + FAR_WELCOME_BYTES];
} far_handshake;

/* Runs the initiator's side; repeat it while it gives FAR_PENDING. Gives FAR_ERR_STALE if another
 * agent of the owner's name answers, and FAR_ERR_NOT_FOUND if something else does. */
FAR_API far_status far_handshake_initiate(far_handshake *handshake, far_channel *channel);

/* Runs the owner's side, until the initiator's proof has been checked. */
FAR_API far_status far_handshake_respond(far_handshake *handshake, far_channel *channel);

/* Makes the owner's last message, which follows that check. The initiator sends no request before
 * it has this message, so a later fence of `ticket` finds the connection on record. */
FAR_API far_status far_handshake_welcome(far_handshake *handshake, uint64_t ticket,
                                         uint8_t welcome[FAR_WELCOME_BYTES]);

#endif
