/* A spool carries a connection's unconfirmed messages. The initiator appends them to a file in
 * shared memory, and passes the owner a new file when the current one is full. So the initiator
 * never waits for the owner, and its messages can still be read after it has died. */
#ifndef FAR_SHM_SPOOL_H
#define FAR_SHM_SPOOL_H

#include "backends/shm/message.h"

#include <farcopy/backend/session.h>

typedef struct far_spool {
    struct far_spool_file *file; /* the newest, or null */
    uint64_t size;
    uint64_t position; /* of the next message to write, or to read */
    uint32_t files;    /* the number of files passed so far */
} far_spool;

struct far_shm_endpoint;

/* Appends a message at the initiator. The caller holds `use`, and the endpoint is up. */
far_status far_spool_write(struct far_shm_endpoint *endpoint, const void *message, size_t length);

/* These run on the owner's loop, and deliver the new messages to the session. The second then
 * switches to the file that the packet brings. */
far_status far_spool_read(struct far_shm_endpoint *endpoint, far_session *session);
far_status far_spool_switch(struct far_shm_endpoint *endpoint, far_session *session,
                            const far_shm_packet *packet);

void far_spool_close(far_spool *spool);

#endif
