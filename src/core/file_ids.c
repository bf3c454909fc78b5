#include "core/file_ids.h"

#include "core/agent.h"

#include <limits.h>
#include <stdlib.h>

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
static far_file_entry *entry_at(const file_number *number, far_dlist *node)
{
    return node == &number->entries ? NULL : FAR_CONTAINER(node, far_file_entry, node);
}

static const far_file_entry *newest_of(const file_number *number)
{
    return FAR_CONTAINER(number->entries.previous, far_file_entry, node);
}

static size_t is_change(const far_file_entry *one, const far_file_entry *other)
{
    return one && other && (one->inode != other->inode || one->device != other->device);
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
static void append(file_number *number, far_file_entry *entry)
{
    if (!far_dlist_empty(&number->entries)) {
        const far_file_entry *newest = newest_of(number);
        entry->id = newest->file == entry->file ? newest->id : entry->id;
        number->changes += is_change(newest, entry);
    }
    far_dlist_append(&number->entries, &entry->node);
}

far_status far_file_id_assign(far_file_entry *entry, const uint64_t *chosen, int descriptor)
{
    entry->id = chosen ? *chosen : atomic_fetch_add(&next_id, 1);
    entry->number = NULL;
    far_dlist_init(&entry->node);
    uint64_t value = chosen ? *chosen : (uint64_t)descriptor;
    if (value > INT_MAX)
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

void far_file_id_withdraw(far_file_entry *entry)
{
    far_agent *agent = entry->agent;
    file_number *number = entry->number;
    if (!number)
        return;
    far_write_lock(&agent->self->regions.lock);
    const far_file_entry *before = entry_at(number, entry->node.previous);
    const far_file_entry *after = entry_at(number, entry->node.next);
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
