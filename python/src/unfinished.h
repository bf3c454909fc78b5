/* Work that the program has begun and not seen the end of. It runs to its end unless the program
 * cancels it, and a failure that the program never saw is logged. */
#ifndef FAR_PYTHON_UNFINISHED_H
#define FAR_PYTHON_UNFINISHED_H

#include "transfer.h"

/* Puts a posted transfer or a window on its agent's list, unless it is already there. */
void unfinished_add(handle *work);

/* Called when the last reference to a running transfer is dropped. A new object takes over the
 * transfer and its memory. If too many are already adopted, this waits for the transfer instead. */
void unfinished_adopt(transfer_handle *dropped);

/* Frees the dropped transfers that have ended, and returns how many remain. Once it has returned 0,
 * the next dropped transfer starts a new reaper thread. */
PyObject *unfinished_reap(PyObject *module, PyObject *unused);

/* Waits for an agent's transfers and window operations, or for its dropped transfers alone. It
 * fails only if a signal handler raises. */
bool unfinished_await(handle *agent, bool dropped_alone);

/* Logs the failures that nobody has seen, since the program will have no more chance to. */
void unfinished_report(handle *agent);

#endif
