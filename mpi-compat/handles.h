/* A map from MPI's handles to this library's objects, which every one-sided call reads without a
 * lock. Entries are reused and never freed, so a reader may walk a chain at any time. */
#ifndef FAR_MPI_HANDLES_H
#define FAR_MPI_HANDLES_H

#include <farcopy/backend/sync.h>

#define FAR_MPI_LIKELY(condition) (!FAR_UNLIKELY(!(condition)))

#define FAR_MPI_BUCKET_BITS 10

struct far_mpi_entry {
    _Atomic uint64_t key; /* 0 while the entry is free */
    void *_Atomic value;
    struct far_mpi_entry *next;
};

/* Zero is an empty map. */
typedef struct far_mpi_handles {
    far_mutex lock; /* among writers */
    struct far_mpi_entry *_Atomic buckets[1 << FAR_MPI_BUCKET_BITS];
} far_mpi_handles;

static inline size_t far_mpi_bucket(uint64_t key)
{
    return key * UINT64_C(0x9e3779b97f4a7c15) >> (64 - FAR_MPI_BUCKET_BITS);
}

static inline struct far_mpi_entry *far_mpi_chain_find(struct far_mpi_entry *entry, uint64_t key)
{
    while (FAR_MPI_LIKELY(entry) && FAR_UNLIKELY(entry->key != key))
        entry = entry->next;
    return entry;
}

static inline void *far_mpi_handles_get(far_mpi_handles *handles, uint64_t key)
{
    struct far_mpi_entry *entry = far_mpi_chain_find(handles->buckets[far_mpi_bucket(key)], key);
    return FAR_MPI_LIKELY(entry) ? entry->value : NULL;
}

/* The map must not have the key already. */
far_status far_mpi_handles_put(far_mpi_handles *handles, uint64_t key, void *value);
void far_mpi_handles_remove(far_mpi_handles *handles, uint64_t key);

#endif
