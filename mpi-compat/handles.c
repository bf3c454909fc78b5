#include "handles.h"

#include <stdlib.h>

far_status far_mpi_handles_put(far_mpi_handles *handles, uint64_t key, void *value)
{
    size_t bucket = far_mpi_bucket(key);
    far_lock(&handles->lock);
    struct far_mpi_entry *entry = far_mpi_chain_find(handles->buckets[bucket], 0);
    if (!entry && (entry = calloc(1, sizeof *entry))) {
        entry->next = handles->buckets[bucket];
        handles->buckets[bucket] = entry;
    }
    if (entry) {
        entry->value = value;
        entry->key = key;
    }
    far_unlock(&handles->lock);
    return entry ? FAR_OK : FAR_FAIL_MEMORY("a handle");
}

void far_mpi_handles_remove(far_mpi_handles *handles, uint64_t key)
{
    far_lock(&handles->lock);
    struct far_mpi_entry *entry = far_mpi_chain_find(handles->buckets[far_mpi_bucket(key)], key);
    if (entry) {
        entry->value = NULL;
        entry->key = 0;
    }
    far_unlock(&handles->lock);
}
