/* Copies that a GPU carries out, between any addresses that it can reach.
 *
 * A `device` is a CUDA ordinal of this process. A caller needs no CUDA context, and a thread that
 * is capturing a graph is not disturbed. A copy is used by one thread at a time. */
#ifndef FAR_MEMORY_GPU_COPY_H
#define FAR_MEMORY_GPU_COPY_H

#include "memory/cuda/launch.h"
#include "memory/gpu.h"

#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/work_queue.h>

/* The part of a copy that far_gpu_copy_add needs. */
typedef struct far_gpu_copy {
    far_gpu_piece *next;
    far_gpu_piece *end;
    uint64_t bytes; /* in the pieces that have not been launched */
} far_gpu_copy;

/* The interconnect between a GPU and the memory that it accesses. */
typedef enum far_gpu_link {
    FAR_GPU_LINK_NONE,
    FAR_GPU_LINK_PCIE,
    FAR_GPU_LINK_NVLINK,
} far_gpu_link;

typedef struct far_gpu_plan {
    int device;
    uint64_t multiprocessors; /* the most that the copy may use, or FAR_OFF */
    far_gpu_link link;
    bool outward;    /* whether the destination is across the link */
    bool urgent;     /* whether the copy is small, and overtakes larger copies */
    bool foreign;    /* as in far_stage */
    uint64_t pieces; /* how many blocks will be added, at most */
} far_gpu_plan;

/* `other` is an ordinal, FAR_GPU_HOST for host memory, or FAR_GPU_UNSEEN for a GPU that is not
 * visible to this process. */
enum { FAR_GPU_HOST = -1 };
far_gpu_link far_gpu_link_between(int device, int other);

/* The first copy that needs the kernels loads them, which waits for all of the process's GPU work.
 * An urgent copy uses the copy engine instead. After such a copy this function returns, once, a
 * task that loads the kernels. Otherwise it returns null. */
far_task *far_gpu_take_loader(int device);

far_status far_gpu_copy_begin(const far_gpu_plan *plan, far_gpu_copy **copy);

void far_gpu_copy_add_slowly(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length);

/* Adds a block, whose bytes may start to move at once. `length` is not 0. An error is reported when
 * the copy ends. */
static inline void far_gpu_copy_add(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length)
{
    if (FAR_UNLIKELY(copy->next == copy->end || length > FAR_GPU_PIECE_BYTES)) {
        far_gpu_copy_add_slowly(copy, to, from, length);
        return;
    }
    *copy->next++ = far_gpu_piece_make(to, from, (uint32_t)length);
    copy->bytes += length;
}

/* Accounts for pieces of `length` bytes each that the caller has written itself, up to `next`. */
static inline void far_gpu_copy_wrote(far_gpu_copy *copy, far_gpu_piece *next, uint32_t length)
{
    copy->bytes += (uint64_t)(next - copy->next) * length;
    copy->next = next;
}

/* Has the copy engine move a block after all earlier pieces, and before all later ones. */
void far_gpu_copy_add_in_order(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length);

#define FAR_GPU_MOST_PICKS 65536U

typedef struct far_gpu_picks {
    far_gpu_runs runs;         /* without its `place` field */
    const uint64_t *addresses; /* the address of each run */
    uint32_t last_index;       /* the highest valid index; only the last run may be short */
    const uint32_t *indices;
} far_gpu_picks;

/* Replaces all calls that add blocks: copies `count` pieces of `length` bytes. The caller keeps
 * within FAR_GPU_MOST_PICKS, FAR_GPU_PIECE_BYTES and FAR_GPU_INLINE_RUNS. Returns false, and copies
 * nothing, if an index is above `last_index`. */
bool far_gpu_copy_pick(far_gpu_copy *copy, const far_gpu_picks *to, const far_gpu_picks *from,
                       uint32_t count, uint32_t length);

/* Call this after the last block has been added. */
void far_gpu_copy_start(far_gpu_copy *copy);

/* Polls a started copy. Any result but FAR_PENDING means that the copy has ended and is freed. */
far_status far_gpu_copy_test(far_gpu_copy *copy);

/* ---- Pins, which bring host memory within a GPU's reach ---- */

/* Gets the address at which `device` can access the range until far_cache_release. Uses a pin that
 * covers the range, which may be the program's own, or else creates one. FAR_ERR_UNSUPPORTED means
 * that the range must be staged. */
far_status far_gpu_pin_acquire(int device, const far_gpu_host_range *range, far_registration **pin,
                               uint64_t *address);

/* Works like far_gpu_pin_acquire, but neither creates a pin nor waits for one. FAR_ERR_NOT_FOUND
 * means that far_gpu_pin_later is worth calling. Set `own_only` for memory that only farcopy pins.
 * A pin that is being ended is then never taken for the program's and made anew, which would block
 * the next far_gpu_pin_acquire. */
far_status far_gpu_pin_find(int device, const far_gpu_host_range *range, bool own_only,
                            far_registration **pin, uint64_t *address);

/* Has `queue` pin a range that has an owner, unless a pin for that owner is already in
 * progress. */
void far_gpu_pin_later(far_work_queue *queue, int device, const far_gpu_host_range *range);

#endif
