/* Copying the indices of a transfer. */
#ifndef FAR_UTIL_PICKS_H
#define FAR_UTIL_PICKS_H

#include <farcopy/backend/common.h>

/* Copies 32-bit indices, which need not be aligned. Returns whether none is above `last`. */
bool far_indices_copy(uint32_t *to, const void *from, size_t count, uint32_t last);

/* Copies like far_indices_copy but with non-temporal stores, for indices that a GPU will read.
 * `from` must be aligned. */
bool far_indices_stream(uint32_t *to, const uint32_t *from, size_t count, uint32_t last);

#endif
