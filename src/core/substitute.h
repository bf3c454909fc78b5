/* Serving the blocks of a deregistered view through the pool around it (see far_selection).
 *
 * A transfer pays nothing for this until one of its chunks comes back stale. The run then lets its
 * other chunks return, takes lists of its own in which the substitutes stand, and starts afresh.
 * A refusal does not tell which of a peer's regions have gone, so a call asks the peer for that. */
#ifndef FAR_CORE_SUBSTITUTE_H
#define FAR_CORE_SUBSTITUTE_H

#include "core/chunk.h"

/* Whether a stale chunk is worth another attempt. */
bool far_substitutes_may_serve(const far_work_item *item);

/* Finds the substitutes and then routes the transfer again. The caller has the only hold. */
void far_substitutes_find(far_transfer *transfer);

/* Replaces the regions that are known to be closed, in a transfer that has no chunk. Gives
 * FAR_ERR_NOT_FOUND, and sets no message, if none of them has a substitute. */
far_status far_substitutes_apply(far_transfer *transfer);

/* Gives a transfer that is being recycled its first lists back. */
void far_substitutes_drop(far_transfer *transfer);

/* The owner's side of the call. */
bool far_key_query_is(const void *message, size_t length);
far_status far_key_query_answer(far_agent *agent, const void *message, size_t length, void *reply,
                                size_t reply_length);

#endif
