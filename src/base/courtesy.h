/* The spin policy for a process that a launcher has bound to one or two processors. While the
 * program waits for a peer's reply, that peer may be waiting for a reply from this agent's threads.
 * The kernel would let each spinning thread use up its time slice first, so the program's thread
 * yields as it spins, and the agent's threads sleep instead of spinning. */
#ifndef FAR_BASE_COURTESY_H
#define FAR_BASE_COURTESY_H

#include "base/clock.h"

typedef struct far_courtesy {
    bool needed;
    _Atomic uint64_t wanted_at;  /* when the program last spun or was woken */
    _Atomic uint64_t resumes_at; /* no thread yields before then */
} far_courtesy;

void far_courtesy_init(far_courtesy *courtesy, unsigned processors);

/* Pauses or yields once, in a thread of the program that has been waiting for the time `idle`. */
void far_courtesy_pause(far_courtesy *courtesy, uint64_t idle, uint64_t now);

/* Records that a waiting thread of the program is being woken, and will need a processor. */
void far_courtesy_make_way(far_courtesy *courtesy);

/* Returns whether the agent's own threads must leave the processors to the program. */
bool far_courtesy_bars_spinning(const far_courtesy *courtesy);

#endif
