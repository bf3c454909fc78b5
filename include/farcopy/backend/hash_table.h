/* A hash table from 64-bit keys to pointers that are not null. Zero is an empty table. */
#ifndef FARCOPY_BACKEND_HASH_TABLE_H
#define FARCOPY_BACKEND_HASH_TABLE_H

#include <farcopy/backend/common.h>

typedef struct far_table {
    struct far_table_entry {
        uint64_t key;
        void *value;
    } * entries;
    size_t capacity; /* 0 or a power of two */
    size_t count;
} far_table;

FAR_API uint64_t far_hash_number(uint64_t number);
FAR_API uint64_t far_hash_text(const char *text);

FAR_API void *far_table_get(const far_table *table, uint64_t key);

/* Makes room for `more` keys, so that putting them cannot fail. */
FAR_API far_status far_table_reserve(far_table *table, size_t more);

/* Adds or replaces. Replacing cannot fail. */
FAR_API far_status far_table_put(far_table *table, uint64_t key, void *value);

/* Returns what it removed, or null. */
FAR_API void *far_table_remove(far_table *table, uint64_t key);

/* Steps through the values from `*position` = 0, while the table does not change. Ends with null.
 */
FAR_API void *far_table_next(const far_table *table, size_t *position);

/* Frees the table's own memory and leaves it empty. */
FAR_API void far_table_clear(far_table *table);

#endif
