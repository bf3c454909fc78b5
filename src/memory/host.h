/* Checks of host memory that turn a later crash into an error now. */
#ifndef FAR_MEMORY_HOST_H
#define FAR_MEMORY_HOST_H

#include "base/common.h"

/* Checks that a range is mapped, and that its two ends can be read. Says whether they can be
 * written. Changes no byte. */
far_status far_host_probe(uint64_t address, uint64_t length, bool *writable);

/* Whether all from `start` to `end` is mapped, and private memory with no file behind it. */
bool far_host_is_private(uint64_t start, uint64_t end);

#endif
