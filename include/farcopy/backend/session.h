/* A session is the owner's record of another agent that has connected to it. */
#ifndef FARCOPY_BACKEND_SESSION_H
#define FARCOPY_BACKEND_SESSION_H

#include <farcopy/backend/region.h>

#include <stdbool.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_session far_session;

/* Opens a session for an agent that has proved the secret. Gives FAR_ERR_REVOKED if its metadata
 * epoch is too old for its name. Connections that pass the same incarnation and `id` share one
 * session, and each closes it. */
FAR_API far_status far_session_open(far_agent *agent, const char *name, uint64_t incarnation,
                                    uint64_t id, uint64_t metadata_epoch, far_session **session);
FAR_API void far_session_close(far_session *session);

/* A peer's request is served only between these two. Revoking waits for that, and entering then
 * gives FAR_ERR_REVOKED. */
FAR_API far_status far_session_enter(far_session *session);
FAR_API void far_session_leave(far_session *session);
FAR_API bool far_session_revoked(const far_session *session);

/* Counts bytes that the session's agent has read from this one's regions, or written to them. */
FAR_API void far_session_count(far_session *session, far_operation operation, uint64_t bytes);

/* For a peer that does its own counting, in shared memory: names two counters, of the bytes read
 * and of those written. They are loaded atomically. Pass null before closing the session, which
 * keeps what they have counted. */
FAR_API void far_session_set_counters(far_session *session, const void *counters);

/* Finds the region of a key that a peer sent, checks that peers may do `operation` to it, and
 * enters it. The caller checks the ranges, and leaves it. */
FAR_API far_status far_region_authorize(far_agent *agent, uint64_t key, far_operation operation,
                                        far_region **region);

/* Queues a notification, unless the session has had this number. The sender will never again send
 * one below `floor`, provided that all notifications of a session take one route. Gives
 * FAR_ERR_LIMIT if the queue is full. */
FAR_API far_status far_session_notify(far_session *session, uint64_t number, uint64_t floor,
                                      const void *message, size_t length);

/* Answers a call, on the calling thread and without waiting. With FAR_OK all of `reply` is written,
 * and otherwise this thread's message goes back to the caller. */
#define FAR_MAX_CALL (1U << 16) /* bytes in a message, and in a reply */
FAR_API far_status far_session_call(far_session *session, const void *message, size_t length,
                                    void *reply, size_t reply_length);

#ifdef __cplusplus
}
#endif

#endif
