/* What the rendezvous needs of a listener, beyond <farcopy/network.h>. */
#ifndef FAR_NET_EXCHANGE_LISTENER_H
#define FAR_NET_EXCHANGE_LISTENER_H

#include <farcopy/backend/common.h>
#include <farcopy/network.h>

/* far_listener_create and far_listener_publish in one, so that no caller comes between them. */
far_status far_listener_create_publishing(far_agent *agent, const far_listener_options *options,
                                          const void *blob, size_t length, far_listener **listener);

#endif
