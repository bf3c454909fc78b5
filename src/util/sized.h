/* Arrays of structs that begin with their size. */
#ifndef FAR_UTIL_SIZED_H
#define FAR_UTIL_SIZED_H

#include <farcopy/backend/sized.h>

/* Works like far_sized_write for `count` elements, of which the caller has set `size` in the first
 * alone. */
far_status far_sized_write_array(void *theirs, const void *ours, size_t our_size, size_t count,
                                 const char *what);

#endif
