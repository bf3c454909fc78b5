/* A caller that speaks the wire format by hand, to an agent in this process. Its calls wait, and
 * give FAR_ERR_PEER_LOST once the agent has hung up. They check nothing, so a fuzzer can use them.
 */
#ifndef TESTS_TCP_RAW_H
#define TESTS_TCP_RAW_H

#include "net/channel.h"
#include "net/wire.h"

#include <farcopy/backend/link.h>

/* Close it with far_channel_close. */
far_channel raw_connect(uint16_t port);

/* The handshake, as the holder of `owner`'s metadata. */
far_status raw_prove(far_channel *channel, const far_identity *owner, bool bulk, uint64_t *ticket);

far_status raw_send(far_channel *channel, const void *bytes, size_t length);
far_status raw_receive(far_channel *channel, void *bytes, size_t length);

/* Discards input until the agent hangs up, and gives how much there was; or -1 if it does not. */
ssize_t raw_drain(far_channel *channel);

/* Writes the header and the fields of a read or write of one range. */
void raw_write_move(far_writer *writer, far_net_kind kind, uint64_t key, uint64_t offset,
                    uint32_t length);

#endif
