/* A catalog lists, for each tensor, the boxes that the sources hold. The sources are the ranks of
 * the publishers, or the files of a checkpoint. */
#ifndef FAR_WEIGHTS_CATALOG_H
#define FAR_WEIGHTS_CATALOG_H

#include "weights/layout.h"

typedef struct far_catalog_entry {
    const far_box *box;
    uint32_t source;
} far_catalog_entry;

/* Zero is an empty catalog. */
typedef struct far_catalog {
    void *storage; /* the layouts, which are freed with the catalog */
    bool of_files;
    uint32_t source_count;

    far_catalog_entry *entries; /* by name, and then by source */
    size_t entry_count;
    size_t entry_capacity;
    size_t *tensors; /* the first entry of each, and then `entry_count` */
    size_t tensor_count;
} far_catalog;

/* Adds the next source. Its layout has been checked, and lies in `storage`. */
far_status far_catalog_add(far_catalog *catalog, const far_layout *layout);

/* Follows the last source. Gives FAR_ERR_MISMATCH if two boxes disagree about their tensor. */
far_status far_catalog_finish(far_catalog *catalog);

/* Finds the `*count` entries of the tensor that `wanted` is a box of, and checks that it has the
 * same type and shape. */
far_status far_catalog_find(const far_catalog *catalog, const far_box *wanted,
                            const far_catalog_entry **entries, size_t *count);

/* "the publishers" or "the checkpoint's files". */
const char *far_catalog_origin(const far_catalog *catalog);

void far_catalog_clear(far_catalog *catalog);

#endif
