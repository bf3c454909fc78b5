/* Work that the program has begun and not seen the end of. It runs to its end unless the program
 * cancels it, and a failure that the program never saw is logged. */
#ifndef FAR_PYTHON_UNFINISHED_H
#define FAR_PYTHON_UNFINISHED_H

#include "transfer.h"

/* Puts a posted transfer or a window on its agent's chain, unless it is there. */
void unfinished_add(handle *work);

/* The last reference to a running transfer is going. Another object takes over its run and its
 * memory, or if too many have, this waits for its end. */
void unfinished_adopt(transfer_handle *dropped);

/* Frees the dropped transfers that have ended, and gives the number of the others. After 0, the
 * next one that is dropped starts a new thread. */
PyObject *unfinished_sweep(PyObject *module, PyObject *unused);

/* Waits for an agent's transfers and window operations, or for its dropped transfers alone. It
 * fails only if a signal handler raises. */
bool unfinished_await(handle *agent, bool dropped_alone);

/* Logs the failures that nobody has seen, since the program will have no more chance to. */
void unfinished_report(handle *agent);

#endif
