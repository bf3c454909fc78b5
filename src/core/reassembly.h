/* Posted notifications, on the receiver's side, and the format that it shares with core/outbox.h.
 * docs/wire-format.md describes that format. */
#ifndef FAR_CORE_REASSEMBLY_H
#define FAR_CORE_REASSEMBLY_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/dlist.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/sync.h>

enum {
    FAR_RECORD_HEADER_BYTES = 4,
    FAR_PIECE_HEADER_BYTES = 24,
    FAR_RECEIPT_REQUEST_BYTES = 24,
    FAR_RECEIPT_BYTES = 8,
};

typedef struct far_piece_header {
    uint64_t stream;
    uint64_t floor;  /* the sender has nothing before this offset, at which a record starts */
    uint64_t offset; /* of the bytes that follow */
} far_piece_header;

void far_piece_header_write(far_writer *writer, const far_piece_header *header);
void far_receipt_request_write(uint8_t *message, uint64_t stream, uint64_t floor);
uint64_t far_receipt_read(const uint8_t *receipt);

/* How far one sender's stream has been received. It outlasts the sender's sessions. */
typedef struct far_reassembly far_reassembly;

typedef struct far_reassemblies {
    far_mutex lock; /* taken before a queue's */
    far_table by_stream;
    far_dlist idle; /* those that no session uses, oldest first */
    size_t idle_count;
    far_dlist partial; /* those in the midst of a notification, the longest stalled first */
} far_reassemblies;

/* A session, as its stream sees it. */
typedef struct far_sender {
    far_agent *agent;
    const char *name;
    uint64_t incarnation;
    far_reassembly *reassembly; /* of the stream that it last named; under the lock */
} far_sender;

void far_reassemblies_init(far_reassemblies *all);
void far_reassemblies_free(far_reassemblies *all);

/* Queues the notifications that a piece completes. It ignores duplicates, bytes that follow a gap,
 * and records that find the queue full: the next receipt tells the sender. */
far_status far_reassembly_take(far_sender *sender, const void *piece, size_t length);

/* Whether a call asks for a receipt, and the answer to one that does. */
bool far_is_receipt_request(const void *message, size_t length, size_t reply_length);
far_status far_reassembly_answer(far_sender *sender, const void *request, void *receipt);

/* Takes back the queue's room from one notification whose sender has stalled halfway. Returns
 * false if there is none. */
bool far_reassembly_evict(far_agent *agent);

/* Detaches a session that is ending from its stream. */
void far_reassembly_release(far_sender *sender);

#endif
