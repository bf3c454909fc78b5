/* How a rank learns that it waits in vain.
 *
 * While it waits for a letter it pings the sender, and gives up if that has died or has gone past
 * the step, as a rank does whose circle has broken. So a failure spreads without any message of its
 * own. A sender that has met the failure elsewhere may never begin the exchange, so it names the
 * rank that it suspects, and the waiter pings that too. */
#ifndef FAR_WINDOW_PING_H
#define FAR_WINDOW_PING_H

#include "window/circle.h"

/* Counts of sent steps that lie past every step. */
#define FAR_SENT_BROKEN (UINT64_MAX - 1)
#define FAR_SENT_GONE UINT64_MAX

/* The reply to a PING. */
typedef struct far_standing {
    uint64_t sent;
    uint64_t suspect; /* 1 + a rank, or 0. There is none while an exchange is under way. */
} far_standing;

/* Gives FAR_OK if the rank lives and still has the circle. */
far_status far_circle_ping(const far_circle *circle, uint32_t rank);

/* Fails if the step is not to be expected from that rank any more. `standing` starts as zeroes, and
 * is kept from call to call of one wait. */
far_status far_circle_check_on(far_circle *circle, uint32_t from, uint64_t step,
                               far_standing *standing);

far_status far_circle_answer_ping(far_hub *hub, const far_ask *ask);

#endif
