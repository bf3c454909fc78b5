/* The control channel, through which a network backend sets up its own transport.
 *
 * An agent has one port, and one set of authenticated TCP connections to each peer. The library
 * dials them, notices silence, and repeats requests across breaks. A backend sees none of that:
 *
 *     service   the owner's side of a backend; it answers requests
 *     control   the initiator's side, towards one peer
 *     client    what a service keeps for one control, such as its queue pairs
 *
 * A client outlives connections. It ends when its initiator is revoked, has had no connection for
 * some seconds, or opens another. Every callback runs on the agent's loop and must not wait. */
#ifndef FARCOPY_BACKEND_NETWORK_H
#define FARCOPY_BACKEND_NETWORK_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/outcome.h>
#include <farcopy/backend/session.h>

#define FAR_MAX_CONTROL 16000 /* bytes in a request, and in its reply */

typedef struct far_net_service far_net_service;
typedef struct far_control far_control;

typedef struct far_net_service_ops {
    size_t size;

    /* Serves a request, which is untrusted, inside the client's session. `*client` is null at first
     * and is the backend's to set. An error goes back with this thread's message, but
     * FAR_ERR_CLOSED and FAR_ERR_REVOKED reset the control. FAR_PENDING has the request repeated a
     * little later, so slow work is begun on another thread and reported when it is asked for
     * again. */
    far_status (*serve)(void *state, far_session *session, void **client, far_reader *request,
                        far_writer *reply);

    /* Ends a client that is not null. The call is repeated while it gives FAR_PENDING, which it
     * must until nothing that the initiator has sent can take effect. Revoking waits for that. */
    far_status (*client_close)(void *state, void *client);

    /* Optional. The control has a new client. */
    void (*opened)(void *context);

    /* The control has no client, so whatever was set up through the last one must be dropped, and
     * its writes that were under way need a fence. With FAR_ERR_CLOSED another is opened as soon as
     * a transfer needs it. Any other status comes with this thread's message, and is one that
     * queued transfers should fail with. Requests to the last client end with FAR_ERR_CLOSED,
     * though they may have been served or may yet be: a chunk that one of them would complete needs
     * a fence too. */
    void (*reset)(void *context, far_status status);

    /* Optional. May set the outcome of a chunk whose fence has completed, and which is otherwise
     * retried, unless it has an error. `reply` is the one to the fence, or null if the whole client
     * has ended instead. */
    void (*fenced)(void *context, far_chunk *chunk, const far_reader *reply);
} far_net_service_ops;

/* Call these from the backend's `open` and `close`. Opening gives FAR_ERR_UNSUPPORTED on a host
 * without a usable interface, and closing ends every client. `name` and `ops` are not copied. */
FAR_API far_status far_net_service_open(far_agent *agent, const char *name,
                                        const far_net_service_ops *ops, void *state,
                                        far_net_service **service);
FAR_API void far_net_service_close(far_net_service *service);

/* Call these from `link_open` and `link_close`. Opening connects nothing. No callback comes after
 * closing has returned, not even for a request that is unanswered. */
FAR_API far_status far_control_open(far_net_service *service, far_link *link, void *context,
                                    far_control **control);
FAR_API void far_control_close(far_control *control);

/* Call this first in `route`, also when asked for a notification, and return any status but FAR_OK.
 * It gives FAR_OK while the control has a client, even if TCP is silent, and is then quick. */
FAR_API far_status far_control_check(far_control *control, const far_query *query,
                                     far_answer *answer);

/* Gives FAR_ERR_REVOKED for a chunk whose transfer was posted before the owner revoked this agent.
 * Such a chunk must not use a client that was opened since. */
FAR_API far_status far_control_admit(const far_control *control, const far_chunk *chunk);

/* With an error, `reply` is null and this thread's message has the cause. */
typedef void far_control_done(void *argument, far_status status, far_reader *reply);

/* Sends a copy of `request` to the present client, from any thread and under any lock. Gives
 * FAR_ERR_CLOSED if there is none. Unless it fails, `done` is called later, and may be null.
 *
 * Requests are first served in the order of sending. One may be served again until it is answered,
 * and never afterwards, so serving it twice must be harmless. An empty request does not reach the
 * service: it only finds out whether the client is still there. */
FAR_API far_status far_control_send(far_control *control, const void *request, size_t length,
                                    size_t reply_capacity, far_control_done *done, void *argument);

/* Hands back chunks that are in doubt, such as the writes of a failed queue pair, and sends a
 * request that the service answers once none of them can take effect any more. The core keeps the
 * chunks until then, or until the client has ended. It fails those that it has to abandon
 * meanwhile, and holds new transfers back for them. The backend must no longer touch their local
 * memory. With an empty request the whole client is ended. The caller may hold any lock, and
 * `chunks` is left empty. */
FAR_API void far_control_fence(far_control *control, far_chunk_queue *chunks, const void *request,
                               size_t length, size_t reply_capacity);

#endif
