/* The reply to a batch, and the places in the caller's memory where its bytes belong. */
#ifndef FAR_WINDOW_REPLIES_H
#define FAR_WINDOW_REPLIES_H

#include "window/piece.h"

typedef struct far_replies {
    uint8_t *bytes; /* allocated when the batch is sent */
    size_t length;
    struct far_destination *destinations;
    size_t count;
    size_t capacity;
} far_replies;

/* Appends the result side of a piece, whose `type` is 0 for a get. `*replies` is created if it is
 * null. */
far_status far_replies_add(far_replies **replies, const far_piece *piece, far_type type);

/* Both ignore null. */
void far_replies_deliver(const far_replies *replies);
void far_replies_free(far_replies *replies);

#endif
