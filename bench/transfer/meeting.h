/* How a leader and a follower on two hosts meet. The leader makes all of its connections at the
 * start, and on each both sides prove the token that a far_listener would ask for. The follower
 * then stops listening, and leaves the port to its agent. */
#ifndef BENCH_TRANSFER_MEETING_H
#define BENCH_TRANSFER_MEETING_H

#include "transfer/plain.h"

/* Waits for a leader that has the token. Other callers get a remark, and end nothing. Sockets that
 * are stored in `link` are the caller's to close, even if these calls fail. */
far_status meeting_host(const char *address, struct plain_link *link, unsigned *port);
far_status meeting_join(const char *address, struct plain_link *link);

#endif
