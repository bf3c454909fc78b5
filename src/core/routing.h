/* Choosing a route for a phase of a transfer, and waiting for one. */
#ifndef FAR_CORE_ROUTING_H
#define FAR_CORE_ROUTING_H

#include <farcopy/backend/common.h>
#include <farcopy/backend/thread.h>

/* Starts the transfer on a route, leaves it waiting for one, or stops it. The caller has a hold. */
void far_routing_start(far_transfer *transfer);

/* Ends the transfer's wait for a route, if it is waiting. The caller has a hold. */
void far_routing_withdraw(far_transfer *transfer);

/* Has the peer's waiting transfers routed again, by the peer's `retry_waiting` task. */
void far_routing_changed(far_peer *peer);
void far_routing_unblock(far_peer *peer); /* takes one from `transfer_blocks` */
void far_routing_retry_waiting(far_task *task);

/* Joins a choice's FAR_MOST_REASONS texts, up to a null one, into FAR_MESSAGE_BYTES. */
void far_reasons_join(const char *const *reasons, char *text);

#endif
