#include "weights/catalog.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>
#include <string.h>

far_status far_catalog_add(far_catalog *catalog, const far_layout *layout)
{
    FAR_LAYOUT_EACH (box, layout) {
        FAR_TRY(FAR_RESERVE(catalog->entries, catalog->entry_capacity, catalog->entry_count + 1));
        catalog->entries[catalog->entry_count++] = (far_catalog_entry){box, catalog->source_count};
    }
    catalog->source_count++;
    return FAR_OK;
}

static int compare_names(const far_box *a, const far_box *b)
{
    return strcmp(far_box_name(a), far_box_name(b));
}

/* Sources lie in the storage in their order, and so do the boxes of each. */
static int by_name(const void *left, const void *right)
{
    const far_box *a = ((const far_catalog_entry *)left)->box;
    const far_box *b = ((const far_catalog_entry *)right)->box;
    int order = compare_names(a, b);
    return order ? order : (a > b) - (a < b);
}

static bool agree(const far_box *a, const far_box *b)
{
    return a->item_bytes == b->item_bytes && a->dimensions == b->dimensions &&
           strcmp(far_box_type(a), far_box_type(b)) == 0 &&
           memcmp(far_box_global_shape(a), far_box_global_shape(b),
                  a->dimensions * sizeof(uint64_t)) == 0;
}

static far_shape_text shape_of(const far_box *box)
{
    return far_shape_format(far_box_global_shape(box), box->dimensions);
}

static far_status check_together(const far_catalog *catalog, const far_catalog_entry *a,
                                 const far_catalog_entry *b)
{
    if (catalog->of_files)
        return FAR_FAIL(FAR_ERR_METADATA, "the checkpoint has '%.200s' twice",
                        far_box_name(a->box));
    if (agree(a->box, b->box))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_MISMATCH,
                    "the ranks disagree about '%.200s': it is %.40s of shape %s on rank %" PRIu32
                    ", and %.40s of shape %s on rank %" PRIu32,
                    far_box_name(a->box), far_box_type(a->box), shape_of(a->box).text, a->source,
                    far_box_type(b->box), shape_of(b->box).text, b->source);
}

far_status far_catalog_finish(far_catalog *catalog)
{
    catalog->tensors = calloc(catalog->entry_count + 1, sizeof *catalog->tensors);
    if (!catalog->tensors)
        return FAR_FAIL_MEMORY("the catalog");
    if (catalog->entry_count)
        qsort(catalog->entries, catalog->entry_count, sizeof *catalog->entries, by_name);
    const far_catalog_entry *first = NULL;
    for (size_t i = 0; i < catalog->entry_count; i++) {
        const far_catalog_entry *entry = &catalog->entries[i];
        if (first && compare_names(first->box, entry->box) == 0) {
            FAR_TRY(check_together(catalog, first, entry));
        } else {
            first = entry;
            catalog->tensors[catalog->tensor_count++] = i;
        }
    }
    catalog->tensors[catalog->tensor_count] = catalog->entry_count;
    return FAR_OK;
}

const char *far_catalog_origin(const far_catalog *catalog)
{
    return catalog->of_files ? "the checkpoint's files" : "the publishers";
}

far_status far_catalog_find(const far_catalog *catalog, const far_box *wanted,
                            const far_catalog_entry **entries, size_t *count)
{
    for (size_t low = 0, high = catalog->tensor_count; low < high;) {
        size_t middle = low + (high - low) / 2;
        const far_catalog_entry *first = &catalog->entries[catalog->tensors[middle]];
        int order = compare_names(first->box, wanted);
        if (order) {
            *(order < 0 ? &low : &high) = middle + (order < 0);
            continue;
        }
        if (!agree(first->box, wanted))
            return FAR_FAIL(FAR_ERR_MISMATCH,
                            "'%.200s' is wanted as %.40s of shape %s, and %s have it as %.40s of "
                            "shape %s",
                            far_box_name(wanted), far_box_type(wanted), shape_of(wanted).text,
                            far_catalog_origin(catalog), far_box_type(first->box),
                            shape_of(first->box).text);
        *entries = first;
        *count = catalog->tensors[middle + 1] - catalog->tensors[middle];
        return FAR_OK;
    }
    return FAR_FAIL(FAR_ERR_NOT_FOUND, "%s have no tensor '%.200s'", far_catalog_origin(catalog),
                    far_box_name(wanted));
}

void far_catalog_clear(far_catalog *catalog)
{
    free(catalog->storage);
    free(catalog->entries);
    free(catalog->tensors);
    memset(catalog, 0, sizeof *catalog);
}
