/* The native halves of farcopy.weights.Publisher and Subscriber. */
#ifndef FAR_PYTHON_WEIGHTS_H
#define FAR_PYTHON_WEIGHTS_H

#include "handle.h"

extern handle_class publisher_class;
extern handle_class subscriber_class;

/* For the interpreter's exit, since each has an agent and a thread of its own. */
void members_close(void);

#endif
