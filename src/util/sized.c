#include <farcopy/backend/sized.h>

#include <string.h>

/* Larger than any struct will become, and small enough to catch a size that was never set. */
enum { LARGEST = 4096 };

static far_status size_of(const void *theirs, const char *what, size_t *size)
{
    memcpy(size, theirs, sizeof *size);
    if (*size < sizeof *size || *size > LARGEST || *size % sizeof(uint32_t))
        return FAR_FAIL(FAR_ERR_INVALID, "%s.size is %zu: set it to the struct's size", what,
                        *size);
    return FAR_OK;
}

far_status far_sized_read(void *ours, size_t our_size, const void *theirs, const char *what)
{
    memset(ours, 0, our_size);
    if (theirs) {
        size_t size;
        FAR_TRY(size_of(theirs, what, &size));
        for (size_t i = our_size; i < size; i++)
            if (((const char *)theirs)[i])
                return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s sets a field that farcopy %s lacks", what,
                                far_version());
        memcpy(ours, theirs, far_min(size, our_size));
    }
    memcpy(ours, &our_size, sizeof our_size);
    return FAR_OK;
}

far_status far_sized_write(void *theirs, const void *ours, size_t our_size, const char *what)
{
    size_t size;
    FAR_TRY(size_of(theirs, what, &size));
    memset(theirs, 0, size);
    memcpy(theirs, ours, far_min(size, our_size));
    memcpy(theirs, &size, sizeof size);
    return FAR_OK;
}

far_status far_sized_write_array(void *theirs, const void *ours, size_t our_size, size_t count,
                                 const char *what)
{
    size_t size = 0;
    if (count)
        FAR_TRY(size_of(theirs, what, &size));
    for (size_t i = 0; i < count; i++) {
        char *element = (char *)theirs + i * size;
        memcpy(element, &size, sizeof size);
        FAR_TRY(far_sized_write(element, (const char *)ours + i * our_size, our_size, what));
    }
    return FAR_OK;
}
