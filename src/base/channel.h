/* A non-blocking socket, in the clear or under TLS 1.3 with a key that both ends know.
 *
 * One thread at a time may use a channel. Each call gives FAR_PENDING if it could do nothing yet,
 * FAR_ERR_PEER_LOST once the connection has ended, and FAR_ERR_INVALID for unmapped memory. None
 * raises SIGPIPE, and none refers to the caller's memory after it has returned. */
#ifndef FAR_BASE_CHANNEL_H
#define FAR_BASE_CHANNEL_H

#include "base/common.h"

#include <sys/uio.h>

typedef struct far_channel {
    int descriptor; /* or -1 */
    int error;      /* the errno value that ended it; 0 for the end of the stream */
    bool keeps_input;
    struct far_tls *tls;
} far_channel;

/* For input that must be read even if its sender ends while this process is stopped. The kernel
 * gets room for megabytes of it, and output to an end that has gone is discarded and no error. */
void far_channel_keep_input(far_channel *channel);

/* From here on all is encrypted. `key` has FAR_SECRET_BYTES. */
far_status far_channel_secure(far_channel *channel, const uint8_t *key, bool accepting);

/* Call it until it gives FAR_OK. Gives FAR_ERR_AUTH if the keys differ. */
far_status far_channel_negotiate(far_channel *channel);

/* `*moved` becomes at least 1 with FAR_OK, and otherwise 0. No piece may be empty. Under TLS bytes
 * may be waiting that poll knows nothing of, so receive until FAR_PENDING before sleeping. */
far_status far_channel_send(far_channel *channel, struct iovec *pieces, size_t count,
                            size_t *moved);
far_status far_channel_receive(far_channel *channel, struct iovec *pieces, size_t count,
                               size_t *moved);

/* Go on with a message of which `*done` bytes have moved, and give FAR_OK once all have. */
far_status far_channel_send_all(far_channel *channel, const void *bytes, size_t length,
                                size_t *done);
far_status far_channel_receive_all(far_channel *channel, void *bytes, size_t length, size_t *done);

/* Whether encrypted bytes wait for the socket to take them, and the call that offers them again. */
bool far_channel_backlog(const far_channel *channel);
far_status far_channel_flush(far_channel *channel);

/* May be repeated. */
void far_channel_close(far_channel *channel);

#endif
