/* Structs that begin with their size, so that the caller's may be older or newer than ours. */
#ifndef FARCOPY_BACKEND_SIZED_H
#define FARCOPY_BACKEND_SIZED_H

#include <farcopy/backend/common.h>

/* Copies the caller's struct, which may be null, into ours. Fields that it lacks become zero, and
 * fields that we lack must be zero. `what` names the type in errors. */
FAR_API far_status far_sized_read(void *ours, size_t our_size, const void *theirs,
                                  const char *what);

/* Copies as much of ours as the caller's has room for, and zeroes the rest. Keeps its `size`. */
FAR_API far_status far_sized_write(void *theirs, const void *ours, size_t our_size,
                                   const char *what);

/* The same for `count` elements, of which the caller has set `size` in the first alone. */
FAR_API far_status far_sized_write_array(void *theirs, const void *ours, size_t our_size,
                                         size_t count, const char *what);

#endif
