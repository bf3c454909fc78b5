/* The counters of the registration cache, which the agents of a process share.
 * The rules at the top of <farcopy/farcopy.h> hold here too. */
#ifndef FARCOPY_CACHE_H
#define FARCOPY_CACHE_H

#include <farcopy/status.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum far_cache_kind {
    FAR_CACHE_ALL = 0,      /* the sum of the others */
    FAR_CACHE_VERBS = 1,    /* memory regions of RDMA cards */
    FAR_CACHE_HOST_PIN = 2, /* host memory that is pinned for a GPU */
    FAR_CACHE_CUDA_IPC = 3,
    FAR_CACHE_CUFILE = 4,
    FAR_CACHE_GDRCOPY = 5,
} far_cache_kind;

typedef struct far_cache_info {
    size_t size;
    const char *name; /* of the kind, such as "verbs" */
    uint64_t hits;
    uint64_t misses;        /* each asked a driver to register memory */
    uint64_t evictions;     /* valid and unused, but room was needed */
    uint64_t invalidations; /* the memory was unmapped, discarded or freed */
    uint64_t entries;       /* that exist now */
    uint64_t bytes;
    uint64_t kept_entries; /* those of them that no region accounts for, which the options */
    uint64_t kept_bytes;   /* `cache_entries` and `cache_memory` bound */
} far_cache_info;

/* Gives FAR_ERR_NOT_FOUND past the last kind. */
FAR_API far_status far_cache_describe(far_cache_kind kind, far_cache_info *info);

/* Ends every registration that is not in use at this moment. A region is registered again by its
 * next transfer. */
FAR_API far_status far_cache_flush(void);

#ifdef __cplusplus
}
#endif

#endif
