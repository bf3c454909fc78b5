/* A spool carries a connection's unconfirmed messages. The initiator appends them to a file in
 * shared memory, and passes the owner a new file when that one is full. So it never waits for the
 * owner, and what it has written is there after it has died. */
#ifndef FAR_LOCAL_SPOOL_H
#define FAR_LOCAL_SPOOL_H

#include "backends/local/message.h"

typedef struct far_spool {
    struct far_spool_file *file; /* the newest, or null */
    uint64_t size;
    uint64_t position; /* of the next message to write, or to read */
    uint32_t files;    /* that were passed so far */
} far_spool;

struct far_end;

/* The initiator's. The caller holds `use`, and the end is up. */
far_status far_spool_write(struct far_end *end, const void *message, size_t length);

/* The owner's, on the loop: hands on the new messages, and for the second then turns to a new file.
 */
far_status far_spool_read(struct far_end *end, far_session *session);
far_status far_spool_switch(struct far_end *end, far_session *session, const far_parcel *parcel);

void far_spool_close(far_spool *spool);

#endif
