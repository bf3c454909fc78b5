/* Regions in files and in objects, which a backend's own public calls register. */
#ifndef FARCOPY_BACKEND_STORAGE_H
#define FARCOPY_BACKEND_STORAGE_H

#include <farcopy/backend/region.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_storage_range {
    size_t size;
    far_kind kind;  /* FAR_KIND_FILE or FAR_KIND_OBJECT */
    uint32_t flags; /* far_region_flags */
    uint64_t offset;
    uint64_t length;
    const uint64_t *id; /* by which blocks name it; null has the core choose one */

    /* Without an `id`, blocks may also name it by this descriptor of the program's, while all
     * regions that were registered through that number have one device and inode. It is -1 for
     * none. */
    int descriptor;

    /* These two tell one file or object from another. An older region takes over the blocks of a
     * deregistered one only if both are equal. */
    uint64_t device;
    uint64_t inode;

    /* The backend's record of the file or the object. `release` gets it once the region is closed
     * and drained, or at once if registering fails. */
    void *record;
    void (*release)(void *record);
} far_storage_range;

FAR_API far_status far_storage_register(far_agent *agent, const far_storage_range *range,
                                        far_region **region);

/* Returns the `record` of an entered region that far_storage_register has made. */
FAR_API void *far_storage_record(const far_region *region);

#ifdef __cplusplus
}
#endif

#endif
