#include "core/file_ids.h"

#include "core/agent.h"

#include <farcopy/backend/sized.h>
#include <farcopy/backend/storage.h>

#include <limits.h>
#include <stdlib.h>

/* What a region in storage owns. */
typedef struct {
    far_agent *agent;
    far_storage_range range;
    uint64_t id;
    struct far_file_number *number; /* null unless the region affects what a number means */
    far_dlist node;
} file_entry;

/* The regions that decide what one possible descriptor number means in a block. */
typedef struct far_file_number {
    uint64_t value;
    /* How many regions have this number as an id that their caller chose. Such an id takes
     * precedence. */
    size_t chosen;
    far_dlist entries; /* regions registered through the number, oldest first */
    size_t changes;    /* how many entries differ in file from the one before */
} file_number;

/* Ids start above every descriptor, and stay exact in a double for callers that hold numbers in
 * one. */
static _Atomic uint64_t next_id = UINT64_C(1) << 48;

/* Gives null for the head of the list. */
static file_entry *entry_at(const file_number *number, far_dlist *node)
{
    return node == &number->entries ? NULL : FAR_CONTAINER(node, file_entry, node);
}

static const file_entry *newest_of(const file_number *number)
{
    return FAR_CONTAINER(number->entries.previous, file_entry, node);
}

bool far_storage_is_same(const void *owned, const void *other)
{
    const far_storage_range *first = &((const file_entry *)owned)->range;
    const far_storage_range *second = &((const file_entry *)other)->range;
    return first->inode == second->inode && first->device == second->device;
}

static size_t is_change(const file_entry *one, const file_entry *other)
{
    return one && other && !far_storage_is_same(one, other);
}

static file_number *find_or_add(far_agent *agent, uint64_t value)
{
    file_number *number = far_table_get(&agent->file_numbers, value);
    if (number)
        return number;
    number = malloc(sizeof *number);
    if (!number || far_table_put(&agent->file_numbers, value, number) != FAR_OK) {
        free(number);
        return NULL;
    }
    *number = (file_number){.value = value};
    far_dlist_init(&number->entries);
    return number;
}

/* Ranges that are registered through one descriptor in turn share an id. */
static void append(file_number *number, file_entry *entry)
{
    if (!far_dlist_empty(&number->entries)) {
        const file_entry *newest = newest_of(number);
        entry->id = newest->range.record == entry->range.record ? newest->id : entry->id;
        number->changes += is_change(newest, entry);
    }
    far_dlist_append(&number->entries, &entry->node);
}

static far_status assign_id(file_entry *entry)
{
    const uint64_t *chosen = entry->range.id;
    entry->id = chosen ? *chosen : atomic_fetch_add(&next_id, 1);
    far_dlist_init(&entry->node);
    uint64_t value = chosen ? *chosen : (uint64_t)entry->range.descriptor;
    if (value > INT_MAX || entry->range.kind != FAR_KIND_FILE)
        return FAR_OK;

    far_rwlock *lock = &entry->agent->self->regions.lock;
    far_write_lock(lock);
    file_number *number = entry->number = find_or_add(entry->agent, value);
    if (number && chosen)
        number->chosen++;
    else if (number)
        append(number, entry);
    far_write_unlock(lock);
    if (!number)
        return FAR_FAIL_MEMORY("a file's id");
    return FAR_OK;
}

/* Undoes assign_id, even one that has failed. */
static void withdraw_id(file_entry *entry)
{
    far_agent *agent = entry->agent;
    file_number *number = entry->number;
    if (!number)
        return;
    far_write_lock(&agent->self->regions.lock);
    const file_entry *before = entry_at(number, entry->node.previous);
    const file_entry *after = entry_at(number, entry->node.next);
    if (far_dlist_remove(&entry->node))
        number->changes +=
            is_change(before, after) - is_change(before, entry) - is_change(entry, after);
    else
        number->chosen--;
    if (!number->chosen && far_dlist_empty(&number->entries))
        free(far_table_remove(&agent->file_numbers, number->value));
    if (!agent->file_numbers.count)
        far_table_clear(&agent->file_numbers);
    far_write_unlock(&agent->self->regions.lock);
}

void far_storage_release(void *owned)
{
    file_entry *entry = owned;
    withdraw_id(entry);
    entry->range.release(entry->range.record);
}

far_status far_storage_register(far_agent *agent, const far_storage_range *range,
                                far_region **region)
{
    file_entry *entry = calloc(1, sizeof *entry);
    far_status status =
        entry ? far_sized_read(&entry->range, sizeof entry->range, range, "far_storage_range")
              : far_fail(FAR_ERR_NO_MEMORY, "out of memory for a region");
    if (!entry || status != FAR_OK) {
        range->release(range->record);
        free(entry);
        return status;
    }
    entry->agent = agent;
    far_region_view view = {.address = range->offset,
                            .length = range->length,
                            .kind = range->kind,
                            .flags = range->flags,
                            .device = -1};
    if ((status = assign_id(entry)) == FAR_OK)
        status = far_region_add(agent, &view, entry->id, entry, region);
    if (status != FAR_OK) {
        far_storage_release(entry);
        free(entry);
    }
    return status;
}

void *far_storage_record(const far_region *region)
{
    return ((const file_entry *)region->owned)->range.record;
}

bool far_file_id_resolve(const far_agent *agent, uint64_t *file)
{
    const file_number *number =
        *file <= INT_MAX ? far_table_get(&agent->file_numbers, *file) : NULL;
    if (!number || number->chosen)
        return true;
    if (!number->changes)
        *file = newest_of(number)->id;
    return !number->changes;
}
