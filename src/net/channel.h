/* A non-blocking socket, in the clear or under TLS 1.3 with a pre-shared key. One thread at a time
 * may use a channel. Each call gives FAR_PENDING if it could do nothing yet, FAR_ERR_PEER_LOST once
 * the connection has ended, and FAR_ERR_INVALID for unmapped memory. No call raises SIGPIPE, and
 * none refers to the caller's memory after it has returned. */
#ifndef FAR_NET_CHANNEL_H
#define FAR_NET_CHANNEL_H

#include <farcopy/backend/sockets.h>

#include <sys/uio.h>

/* Encrypts everything that follows. `key` has FAR_SECRET_BYTES. */
far_status far_channel_start_tls(far_channel *channel, const uint8_t *key, bool accepting);

/* Runs the TLS handshake; repeat it until it gives FAR_OK. Gives FAR_ERR_AUTH if the keys
 * differ. */
far_status far_channel_negotiate(far_channel *channel);

/* `*moved` becomes at least 1 with FAR_OK, and otherwise 0. No piece may be empty. Under TLS, input
 * may be buffered where poll cannot see it, so receive until FAR_PENDING before sleeping. */
far_status far_channel_send(far_channel *channel, struct iovec *pieces, size_t count,
                            size_t *moved);
far_status far_channel_receive(far_channel *channel, struct iovec *pieces, size_t count,
                               size_t *moved);

/* These continue a message of which `*done` bytes have moved, and give FAR_OK once all have. */
far_status far_channel_send_all(far_channel *channel, const void *bytes, size_t length,
                                size_t *done);
far_status far_channel_receive_all(far_channel *channel, void *bytes, size_t length, size_t *done);

/* The backlog is encrypted output that the socket has not taken yet. Flushing tries to send it. */
bool far_channel_has_backlog(const far_channel *channel);
far_status far_channel_flush(far_channel *channel);

/* Closing a channel twice is harmless. */
void far_channel_close(far_channel *channel);

#endif
