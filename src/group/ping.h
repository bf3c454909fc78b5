/* How a rank learns that the message it waits for will never come.
 *
 * The waiter pings the sender, and gives up if the sender has died or has gone past the step. A
 * rank whose collective context is broken counts as past every step, so a failure spreads without a
 * message of its own. A sender that has met the failure elsewhere may never begin the exchange, so
 * its reply names the rank that it suspects, and the waiter pings that rank too. */
#ifndef FAR_GROUP_PING_H
#define FAR_GROUP_PING_H

#include "group/collective.h"

/* These values of `sent` lie past every step. They mark a broken context and a released one. */
#define FAR_SENT_BROKEN (UINT64_MAX - 1)
#define FAR_SENT_RELEASED UINT64_MAX

/* The reply to a PING. */
typedef struct far_collective_progress {
    uint64_t sent;
    uint64_t suspect; /* 1 + a rank that seems lost, or 0; always 0 during an exchange */
} far_collective_progress;

/* Fails if the rank has died, or if its `sent` has reached `limit`. So FAR_SENT_RELEASED asks
 * whether it still has the group or window, and FAR_SENT_BROKEN also whether its context is
 * unbroken. */
far_status far_collective_ping(const far_collective *collective, uint32_t rank, uint64_t limit);

/* Fails if the step can no longer be expected from the rank `from`. The caller zeroes `progress`
 * when a wait begins, and passes it to every check during that wait. */
far_status far_collective_check_sender(far_collective *collective, uint32_t from, uint64_t step,
                                       far_collective_progress *progress);

far_status far_collective_answer_ping(far_rma_state *rma, const far_rma_call *call);

#endif
