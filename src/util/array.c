
#include <farcopy/backend/array.h>

#include <stdlib.h>
#include <string.h>

far_status far_array_grow(void *array_pointer, size_t *capacity, size_t needed, size_t element)
{
    void *array;
    memcpy(&array, array_pointer, sizeof array);
    size_t grown = far_max(far_max(needed, 1), 2 * *capacity);
    array = reallocarray(array, grown, element);
    if (!array)
        return FAR_FAIL(FAR_ERR_NO_MEMORY, "out of memory for %zu entries of %zu bytes", grown,
                        element);
    memcpy(array_pointer, &array, sizeof array);
    *capacity = grown;
    return FAR_OK;
}
