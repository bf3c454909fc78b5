/* A subscriber's side of serving others: it exports its shards, and tells its readers how many of
 * the pieces have landed. */
#ifndef FAR_WEIGHTS_RELAY_H
#define FAR_WEIGHTS_RELAY_H

#include "weights/member.h"
#include "weights/shards.h"

typedef struct far_relay_reader {
    uint64_t id;
    uint64_t request;
    size_t told; /* pieces */
} far_relay_reader;

typedef struct far_relay_state {
    far_member *member;
    far_shards *shards; /* it serves while they are exported */
    size_t piece_count;

    /* Of the pull that it serves. */
    uint64_t serial;
    uint64_t edition;
    size_t landed;
    const uint64_t *checksums; /* of the pieces that have landed; null if none are kept */

    far_relay_reader *readers; /* those that have not been told of every piece */
    size_t reader_count;
    size_t reader_capacity;
} far_relay_state;

/* Begins to serve a pull of which nothing has landed yet. Any earlier one has been withdrawn. */
far_status far_relay_open(far_relay_state *relay, uint64_t serial, uint64_t edition);

/* Stops serving, if it does. On return the shards may change. */
void far_relay_withdraw(far_relay_state *relay);

/* Answers FOLLOW. */
void far_relay_admit(far_relay_state *relay, far_reader *fields);

/* Tells the readers of `landed`. Where that has not grown, they learn that the relay lives. */
void far_relay_report(far_relay_state *relay);

#endif
