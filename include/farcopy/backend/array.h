/* Arrays that grow. */
#ifndef FARCOPY_BACKEND_ARRAY_H
#define FARCOPY_BACKEND_ARRAY_H

#include <farcopy/backend/common.h>

/* Makes the pointer `array`, which has room for `capacity` elements, hold at least `needed`. It
 * keeps the elements, and changes nothing if it fails. */
#define FAR_RESERVE(array, capacity, needed)                                                       \
    ((array) && (needed) <= (capacity)                                                             \
         ? FAR_OK                                                                                  \
         : far_array_grow(&(array), &(capacity), (needed),                                         \
                          sizeof *(array))) /* NOLINT(*-sizeof-expression) */

FAR_API far_status far_array_grow(void *array_pointer, size_t *capacity, size_t needed,
                                  size_t element);

#endif
