#include "net/chunk_private.h"

#include <stdlib.h>
#include <string.h>

void far_net_chunk_set_outcome(far_chunk *chunk, far_status outcome)
{
    /* An unknown outcome replaces an earlier error: that the peer may still act matters more than
     * why the chunk was stopped. */
    if (far_net_chunk_outcome(chunk) > FAR_PENDING && outcome != FAR_ERR_UNKNOWN_OUTCOME)
        return;
    chunk->scratch[FAR_NET_OUTCOME].number = outcome;
    if (outcome > FAR_PENDING && outcome != FAR_ERR_CANCELLED &&
        !chunk->scratch[FAR_NET_CAUSE].pointer)
        chunk->scratch[FAR_NET_CAUSE].pointer = strdup(far_last_error());
}

void far_net_hand_back(far_net_chunks *chunks)
{
    for (far_chunk *chunk; (chunk = far_net_chunks_pop(chunks));) {
        far_status outcome = far_net_chunk_outcome(chunk);
        char *cause = chunk->scratch[FAR_NET_CAUSE].pointer;
        if (outcome > FAR_PENDING)
            (void)far_fail(outcome, "%s", cause ? cause : far_status_name(outcome));
        free(cause);
        if (outcome == FAR_PENDING)
            far_chunk_retry(chunk);
        else
            far_chunk_done(chunk, outcome);
    }
}
