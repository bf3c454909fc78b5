/* Lets a test program be a backend from outside, whose only path is `stub`. */
#ifndef TESTS_KIT_STUB_H
#define TESTS_KIT_STUB_H

#include "harness/node.h"

#include <farcopy/backend/table.h>

/* Returns a table with every required entry. It is asked first, gives every query a route, and
 * reports each chunk as done without moving a byte. The context of a link is its route. */
far_backend stub_table(void);

/* Has the agents that start from now on in this case load `table`. */
void stub_install(const far_backend *table);

#endif
