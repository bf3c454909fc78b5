/* Checks of host memory that turn a later crash into an error now. */
#ifndef FAR_MEMORY_HOST_H
#define FAR_MEMORY_HOST_H

#include <farcopy/backend/common.h>

/* Checks that a range is mapped, and that its first and last bytes can be read. Sets `*writable` to
 * whether those bytes can be written. Changes no byte. */
far_status far_host_probe(uint64_t address, uint64_t length, bool *writable);

/* Anonymous memory that can be read and written, so that no range inside it needs a probe. */
typedef struct far_host_span {
    uint64_t address;
    uint64_t length;
} far_host_span;

/* Returns the span around `address`, or an empty span if the mapping there is of another kind. The
 * call can take as long as some hundred probes. */
far_host_span far_host_span_around(uint64_t address);

static inline bool far_host_span_covers(far_host_span span, uint64_t address, uint64_t length)
{
    return far_within(address - span.address, length, span.length);
}

/* Returns whether the whole range from `start` to `end` is mapped as private anonymous memory. */
bool far_host_is_private(uint64_t start, uint64_t end);

#endif
