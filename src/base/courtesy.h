/* How threads spin where a launcher has bound a rank to a processor or two. While the program waits
 * for a peer's answer, that peer may be waiting for one from this agent's threads. The scheduler
 * would let each spin out its time first, so the program's thread yields and the others sleep. */
#ifndef FAR_BASE_COURTESY_H
#define FAR_BASE_COURTESY_H

#include "base/clock.h"

typedef struct far_courtesy {
    bool needed;
    _Atomic uint64_t wanted_at;  /* when the program last waited awake, or was woken */
    _Atomic uint64_t resumes_at; /* no thread yields before then */
} far_courtesy;

void far_courtesy_init(far_courtesy *courtesy, unsigned processors);

/* One pause of a thread of the program that has been waiting for `idle`. */
void far_courtesy_pause(far_courtesy *courtesy, uint64_t idle, uint64_t now);

/* For whoever wakes such a thread. */
void far_courtesy_make_way(far_courtesy *courtesy);

/* For the agent's own threads. */
bool far_courtesy_bars_spinning(const far_courtesy *courtesy);

#endif
