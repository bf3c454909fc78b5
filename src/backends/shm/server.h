/* The owner's side of a connection. server.c accepts and closes such connections, and serve.c
 * serves their requests. */
#ifndef FAR_SHM_SERVER_H
#define FAR_SHM_SERVER_H

#include "backends/shm/endpoint.h"

typedef struct far_shm_server_connection {
    far_shm_endpoint endpoint;
    /* The loop has one reference, and `task` has one while it is queued or running. The shared
     * queue stays mapped until the last reference is dropped. */
    far_refs refs;
    far_dlist node;
    far_dlist served_node;
    far_session *session; /* valid while the endpoint is up */
    uint64_t incarnation;
    far_task task;

    /* Only the loop's thread uses these fields. */
    /* Retries the welcome or the removal. */
    far_task retry;
    /* The connection has begun to close. */
    bool closing;

    /* These fields are written under the endpoint's lock. */
    _Atomic uint32_t urgent_taken;
    _Atomic uint32_t bulk_taken;
    _Atomic unsigned serving_threads;
    _Atomic uint32_t answers_put;
    unsigned answers_since_doorbell; /* answers since the last doorbell */

    char name[];
} far_shm_server_connection;

/* ---- server.c. These functions run on the loop ---- */
far_status far_shm_server_open(far_shm *shm);
void far_shm_server_close(far_shm *shm);

/* Closes the connections of revoked sessions. Returns false while one of them still has work in
 * flight. */
bool far_shm_server_close_revoked(far_shm *shm);

/* Returns whether a closed connection from the agent `name` is still in the middle of an access
 * through a mapped window. A null name drops all closed connections. */
bool far_shm_server_has_active_access(far_shm *shm, const char *name);

void far_shm_server_connection_drop(far_shm_server_connection *connection);

/* ---- serve.c ---- */
void far_shm_serve(far_task *task);

/* Serves the notification that a FAR_MESSAGE_REQUEST brings. Runs on the loop. */
far_status far_shm_serve_attached(far_shm_server_connection *connection,
                                  const far_shm_packet *packet);

/* Has the queued requests served after a doorbell. Runs on the loop. */
void far_shm_server_wake(far_shm_server_connection *connection);

bool far_shm_has_urgent(const far_shm_server_connection *connection);

/* Serves the next urgent request if it is a call. The caller holds `use`, and the endpoint is up.
 */
bool far_shm_serve_call(far_shm_server_connection *connection);

/* ---- waiter.c ---- */
bool far_shm_serve_as_waiter(void *state, uint64_t incarnation, void **held);
void far_shm_leases_check(far_task *task);

#endif
