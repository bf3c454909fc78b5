/* Calls: a short message that the owner's processor acts on at once, and its reply. They carry
 * atomics, and whatever else the layer above the core has to ask of a peer. */
#ifndef FAR_CORE_CALL_H
#define FAR_CORE_CALL_H

#include <farcopy/backend/common.h>

/* The service answers an agent's calls. It lasts as long as the agent's struct. */
typedef struct far_service {
    /* Runs on any thread, and must not wait. `message` may lie in memory that the caller can
     * change. */
    far_status (*answer)(struct far_service *service, const void *message, size_t length,
                         void *reply, size_t reply_length);
    void (*destroy)(struct far_service *service);
} far_service;

/* Null until one is installed. */
far_service *far_agent_service(far_agent *agent);

/* Installs `service` unless the agent has one already, and returns the one that the agent has. */
far_service *far_agent_install_service(far_agent *agent, far_service *service);

/* The message is `head` followed by `body`, and is copied. */
typedef struct far_call {
    const void *head;
    size_t head_length;
    const void *body;
    size_t body_length;
    void *reply; /* written before the transfer ends as done, and never after it has ended */
    size_t reply_length;
    bool repeatable; /* answering it twice does no harm */
} far_call;

/* Makes a transfer that carries the call. */
far_status far_call_make(far_peer *peer, const far_call *call, far_transfer **transfer);

far_status far_call_answer(far_agent *agent, const void *message, size_t length, void *reply,
                           size_t reply_length);

#endif
