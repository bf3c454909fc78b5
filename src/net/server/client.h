/* The owner's side of <farcopy/backend/network.h>: other backends' services, and their clients. */
#ifndef FAR_NET_SERVER_CLIENT_H
#define FAR_NET_SERVER_CLIENT_H

#include "net/handshake.h"
#include "net/network.h"

#include <farcopy/backend/network.h>

/* How long a client outlives its last connection. An initiator that needs its client dials again at
 * once, which takes three round trips. */
#define FAR_NET_CLIENT_LINGER (2 * FAR_SECOND)

struct far_net_service {
    far_network *network; /* null once that has closed */
    far_dlist node;
    uint64_t id; /* from its name, and so the same in every process */
    far_net_service_ops ops;
    void *state;
    far_dlist clients;
};

/* These three run on the agent's loop. `request` has the fields of a FAR_NET_CONTROL. */
far_status far_net_clients_serve(far_network *network, const far_hello *hello,
                                 uint64_t metadata_epoch, far_reader *request, far_writer *reply);
void far_net_clients_note_disconnect(far_network *network, const far_hello *hello);
void far_net_clients_sweep(far_task *task);

/* These two return once the clients have ended: those that are revoked, or all. */
void far_net_clients_revoke(void *state);
void far_net_services_detach(far_network *network);

#endif
