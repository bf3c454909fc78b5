/* The notifications that an outbox keeps, as a stream of bytes. Each lies in it as a record: its
 * length, and then its bytes. The outbox's lock guards it. */
#ifndef FAR_CORE_SEND_BUFFER_H
#define FAR_CORE_SEND_BUFFER_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/dlist.h>

typedef struct far_record far_record;

typedef struct far_send_buffer {
    far_agent *agent;
    far_dlist records;
    far_dlist *cursor; /* the record that holds `sent`, or the head of the list */
    uint64_t memory;   /* its share of the agent's `outbox_memory` */

    /* Offsets in the stream. */
    uint64_t received; /* how far the peer is known to have received */
    uint64_t sent;     /* where the next piece starts */
    uint64_t end;
} far_send_buffer;

void far_send_buffer_init(far_send_buffer *buffer, far_agent *agent);

static inline bool far_send_buffer_empty(const far_send_buffer *buffer)
{
    return far_dlist_empty(&buffer->records);
}

/* Where the oldest record starts, or else the next one will. */
uint64_t far_send_buffer_floor(const far_send_buffer *buffer);

/* Reserve and unreserve room for a notification of `length` bytes. A buffer may take as much as it
 * leaves free of `notification_memory`, so a stalled peer does not shut out the others. */
bool far_send_buffer_reserve(far_send_buffer *buffer, size_t length);
void far_send_buffer_unreserve(far_send_buffer *buffer, size_t length);

/* Needs no lock. Returns null if there is no memory. */
far_record *far_record_create(const void *message, size_t length);

/* The first adds a record for which room is reserved. The second removes the newest record, of
 * which no byte may have been sent. */
void far_send_buffer_append(far_send_buffer *buffer, far_record *record);
void far_send_buffer_retract(far_send_buffer *buffer);

/* Writes as much as fits from `sent` on, and returns the offset that it got to. */
uint64_t far_send_buffer_read(const far_send_buffer *buffer, far_writer *writer);

/* Moves `sent` to an offset from the floor to the end. */
void far_send_buffer_seek(far_send_buffer *buffer, uint64_t offset);

/* Sets `received`, and frees the records that lie wholly before it. Returns their number. */
size_t far_send_buffer_confirm(far_send_buffer *buffer, uint64_t offset);

#endif
