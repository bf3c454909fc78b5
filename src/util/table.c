/* Linear probing, at most half full. */

#include <farcopy/backend/hash_table.h>

#include <stdlib.h>

uint64_t far_hash_number(uint64_t number)
{
    const uint64_t golden = UINT64_C(0x9e3779b97f4a7c15);
    number = (number ^ number >> 32) * golden;
    number = (number ^ number >> 29) * golden;
    return number ^ number >> 32;
}

uint64_t far_hash_text(const char *text)
{
    uint64_t hash = 1;
    for (; *text; text++)
        hash = far_hash_number(hash + (unsigned char)*text);
    return hash;
}

/* Where `key` is, or the free entry where it would go. */
static struct far_table_entry *probe(const far_table *table, uint64_t key)
{
    size_t mask = table->capacity - 1;
    size_t at = far_hash_number(key) & mask;
    while (table->entries[at].value && table->entries[at].key != key)
        at = (at + 1) & mask;
    return &table->entries[at];
}

void *far_table_get(const far_table *table, uint64_t key)
{
    return table->count ? probe(table, key)->value : NULL;
}

far_status far_table_reserve(far_table *table, size_t more)
{
    if (2 * (table->count + more) <= table->capacity)
        return FAR_OK;
    far_table grown = {.capacity = 4, .count = table->count};
    while (grown.capacity < 2 * (table->count + more))
        grown.capacity *= 2;
    grown.entries = calloc(grown.capacity, sizeof *grown.entries);
    if (!grown.entries)
        return FAR_FAIL_MEMORY("a table");
    for (size_t i = 0; i < table->capacity; i++)
        if (table->entries[i].value)
            *probe(&grown, table->entries[i].key) = table->entries[i];
    free(table->entries);
    *table = grown;
    return FAR_OK;
}

far_status far_table_put(far_table *table, uint64_t key, void *value)
{
    struct far_table_entry *entry = table->capacity ? probe(table, key) : NULL;
    if (!entry || (!entry->value && 2 * (table->count + 1) > table->capacity)) {
        FAR_TRY(far_table_reserve(table, 1));
        entry = probe(table, key);
    }
    table->count += !entry->value;
    *entry = (struct far_table_entry){key, value};
    return FAR_OK;
}

void *far_table_remove(far_table *table, uint64_t key)
{
    if (!table->count)
        return NULL;
    size_t mask = table->capacity - 1;
    size_t hole = (size_t)(probe(table, key) - table->entries);
    void *value = table->entries[hole].value;
    if (!value)
        return NULL;

    /* Later entries whose probe passes the hole move into it, so that no tombstone is needed. */
    for (size_t at = (hole + 1) & mask; table->entries[at].value; at = (at + 1) & mask) {
        size_t home = far_hash_number(table->entries[at].key) & mask;
        if (((at - home) & mask) >= ((at - hole) & mask)) {
            table->entries[hole] = table->entries[at];
            hole = at;
        }
    }
    table->entries[hole].value = NULL;
    table->count--;
    return value;
}

void *far_table_next(const far_table *table, size_t *position)
{
    while (*position < table->capacity) {
        void *value = table->entries[(*position)++].value;
        if (value)
            return value;
    }
    return NULL;
}

void far_table_clear(far_table *table)
{
    free(table->entries);
    *table = (far_table){0};
}
