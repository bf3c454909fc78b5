/* How a connection begins: both ends agree on a version and prove the owner's secret over fresh
 * challenges. Every message has a fixed size, so nothing is parsed or allocated for a stranger. */
#ifndef FAR_BASE_HANDSHAKE_H
#define FAR_BASE_HANDSHAKE_H

#include "base/channel.h"

enum {
    FAR_WIRE_VERSION = 2,
    FAR_GREETING_BYTES = 64,
    FAR_CHOICE_BYTES = 8,
    FAR_HELLO_BYTES = 344,
    FAR_WELCOME_BYTES = 48,
};

/* Who is calling. */
typedef struct far_hello {
    uint64_t incarnation;
    uint64_t link; /* equal among the connections of one link */
    bool bulk;
    char name[FAR_MAX_NAME + 1];
} far_hello;

/* Zero it, and set the first four fields. */
typedef struct far_handshake {
    char
        service; /* what the connection is for, such as 'T' for the tcp path; the proofs cover it */
    const far_identity *owner;
    bool tls;            /* this end demands it */
    far_hello hello;     /* the caller sets it, and the owner learns it */
    uint64_t ticket;     /* the owner's name for the connection, which the caller learns */
    uint64_t round_trip; /* how long the caller waited for the owner's proof */

    uint64_t proved_at;
    unsigned step;
    size_t done;  /* bytes of the transcript that have moved */
    bool sending; /* after FAR_PENDING: what to wait for */
    uint8_t transcript[FAR_GREETING_BYTES + FAR_CHOICE_BYTES + FAR_HELLO_BYTES + FAR_WELCOME_BYTES];
} far_handshake;

/* The caller's part; repeat it while it gives FAR_PENDING. It gives FAR_ERR_STALE if another agent
 * of the owner's name answers, and FAR_ERR_NOT_FOUND if something else does. */
far_status far_handshake_call(far_handshake *handshake, far_channel *channel);

/* The owner's part, up to the caller's proof. */
far_status far_handshake_answer(far_handshake *handshake, far_channel *channel);

/* Then makes the owner's last message. The caller sends no request before it has that, so whatever
 * fences `ticket` later finds the connection on record. */
far_status far_handshake_welcome(far_handshake *handshake, uint64_t ticket,
                                 uint8_t welcome[FAR_WELCOME_BYTES]);

/* Tells names apart without showing them. */
far_status far_name_digest(const char *name, uint64_t *digest);

#endif
