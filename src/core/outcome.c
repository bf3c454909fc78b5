#include "core/chunk.h"

#include <farcopy/backend/outcome.h>

#include <stdlib.h>
#include <string.h>

void far_chunk_set_outcome(far_chunk *chunk, far_status outcome)
{
    far_work_item *item = far_work_item_of(chunk);
    if (item->outcome > FAR_PENDING && outcome != FAR_ERR_UNKNOWN_OUTCOME)
        return;
    item->outcome = outcome;
    if (outcome > FAR_PENDING && outcome != FAR_ERR_CANCELLED && !item->cause)
        item->cause = strdup(far_last_error());
}

far_status far_chunk_outcome(const far_chunk *chunk)
{
    return far_work_item_of(chunk)->outcome;
}

void far_chunks_hand_back(far_chunk_queue *queue)
{
    for (far_chunk *chunk; (chunk = far_chunk_pop(queue));) {
        far_work_item *item = far_work_item_of(chunk);
        far_status outcome = item->outcome;
        if (outcome > FAR_PENDING)
            (void)far_fail(outcome, "%s", item->cause ? item->cause : far_status_name(outcome));
        free(item->cause);
        item->cause = NULL;
        item->outcome = FAR_OK;
        if (outcome == FAR_PENDING)
            far_chunk_retry(chunk);
        else
            far_chunk_done(chunk, outcome);
    }
}
