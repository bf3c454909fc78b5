/* What the two halves of the staging pipeline share: its memory (staging.c) and its copies
 * (staging_copy.c). */
#ifndef FAR_MEMORY_STAGING_INTERNAL_H
#define FAR_MEMORY_STAGING_INTERNAL_H

#include <farcopy/backend/dlist.h>
#include <farcopy/backend/error.h>
#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/sync.h>

#include "memory/staging.h"

/* Memory is mapped and pinned one slab at a time. A stage is a run of adjacent units of one
 * slab. */
typedef struct far_slab {
    struct far_slab *next;
    uint8_t *bytes;
    uint64_t free_units; /* a bit for each free unit; under the pool's lock */
    size_t offset;       /* the bytes of all earlier slabs */
} far_slab;

typedef struct far_stage_piece {
    uint64_t address;
    uint32_t position;
    uint32_t length;
    int device;
} far_stage_piece;

/* A region that its allocator may have unmapped. */
typedef struct far_stage_range {
    uint64_t address;
    uint64_t length;
    int device;
} far_stage_range;

/* A stage with its internal state. The pieces of one GPU are copied at a time, and those of the
 * next GPU are queued when that copy has ended. */
typedef struct far_stage_slot {
    far_stage stage;
    far_dlist node;
    far_staging *pool;
    far_slab *slab;
    uint64_t units;
    bool held_for_peer;

    far_stage_piece *pieces; /* not yet started */
    size_t count;
    size_t capacity;
    far_stage_range *ranges;
    size_t range_count;
    size_t range_capacity;

    bool gathers;
    bool packed;
    atomic_bool running; /* cleared under the pool's lock */
    void (*ended)(far_stage *stage, far_status status);
    far_error outcome;
    far_registration *pin;
    uint64_t gpu_address; /* the buffer's address on the GPU */
} far_stage_slot;

struct far_staging {
    size_t slab_bytes;
    size_t unit_bytes;
    size_t memory; /* the limit on the bytes of all slabs */
    uint64_t multiprocessors;
    uint64_t spin;
    const cpu_set_t *cpus;
    far_cache_owner pins;

    far_mutex lock;
    far_slab *slabs; /* oldest first */
    size_t mapped;   /* `mapped`, `held` and `held_for_peers` count bytes. */
    size_t held;
    size_t held_for_peers;
    far_dlist idle;     /* slots without memory */
    far_dlist queued;   /* slots that wait for a copy */
    far_dlist finished; /* slots that wait for their `ended` callback */
    bool has_thread;
    pthread_t thread;

    /* The thread sets `sleeping` before it reads `events` for the last time, so no wake-up is
     * lost. */
    _Atomic uint32_t events;
    atomic_bool sleeping;
    atomic_bool stopping;
    atomic_bool pin_wanted;
    _Atomic size_t awaited; /* running stages that rely on the thread */

    far_mutex progress_lock; /* held by the thread that calls the driver, and never waited for */
    far_dlist waiting;       /* slots taken from `queued` that are in no batch */
    far_dlist batches;
    uint64_t
        pack_buffer;   /* GPU memory, laid out like the slabs, in which pieces are packed; or 0 */
    size_t twin_bytes; /* 0 until it has been asked for */
    int pack_device;
};

static inline far_stage_slot *far_stage_slot_of(const far_stage *stage)
{
    return FAR_CONTAINER(stage, far_stage_slot, stage);
}

/* staging_copy.c defines these. far_staging_start_thread is called under the pool's lock. */
far_status far_staging_start_thread(far_staging *pool);
void far_staging_stop_thread(far_staging *pool);

#endif
