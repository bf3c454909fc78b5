/* Copies that a GPU carries out, between any addresses that it can reach.
 *
 * A `device` is an ordinal of this process. No caller needs a CUDA context, and none that captures
 * a graph is disturbed. A copy is used by one thread at a time. */
#ifndef FAR_MEMORY_GPU_COPY_H
#define FAR_MEMORY_GPU_COPY_H

#include "memory/cuda/launch.h"
#include "memory/gpu.h"

/* The part of a copy that far_gpu_copy_add needs. */
typedef struct far_gpu_copy {
    far_gpu_piece *next;
    far_gpu_piece *end;
    uint64_t bytes; /* in the pieces that have not been launched */
} far_gpu_copy;

/* What lies between a GPU and memory. */
typedef enum far_gpu_link {
    FAR_GPU_LINK_NONE,
    FAR_GPU_LINK_PCIE,
    FAR_GPU_LINK_NVLINK,
} far_gpu_link;

typedef struct far_gpu_plan {
    int device;
    uint64_t multiprocessors; /* the most that it may take, or FAR_OFF */
    far_gpu_link link;
    bool outward; /* the destination is across the link */
    bool urgent;  /* it is small, and passes larger copies */

    /* The GPU's memory is another process's, which may be running a model. Two processes take turns
     * to run kernels, and share the copy engine. */
    bool foreign;
    uint64_t pieces; /* how many blocks will be added, at most */
} far_gpu_plan;

/* Whether a GPU could be used, and `detail` says which, or why not. It creates no context. */
bool far_gpu_probe(char *detail, size_t size);

/* The ordinal of the GPU with this name. Loads and initializes the driver if need be. */
far_status far_gpu_find(const uint8_t *uuid, int *device);

/* Whether `device` can address one of this process's GPU regions. Enables peer access for that. */
bool far_gpu_reaches(int device, const far_region_view *region);

/* `other` is an ordinal, or one of these. */
enum { FAR_GPU_HOST = -1, FAR_GPU_UNSEEN = -2 };
far_gpu_link far_gpu_link_between(int device, int other);

/* Whether this process has a context on a GPU that far_gpu_find has given. */
bool far_gpu_is_in_use(int device);

/* GPU memory of the library's own. It may be destroyed while another process has it imported, which
 * memory from cuMemAlloc may not. Destroying ignores an address of 0. */
far_status far_gpu_buffer_create(int device, uint64_t length, uint64_t *address);
void far_gpu_buffer_destroy(int device, uint64_t address, uint64_t length);

/* The kernels are loaded by the first copy that needs them, which waits for all of the process's
 * work. An urgent one uses the copy engine instead. After that this gives, once, a task that loads
 * them; otherwise null. */
far_task *far_gpu_take_loader(int device);

far_status far_gpu_copy_begin(const far_gpu_plan *plan, far_gpu_copy **copy);

void far_gpu_copy_add_slowly(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length);

/* The bytes may start to move at once. `length` is not 0. An error shows when the copy ends. */
static inline void far_gpu_copy_add(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length)
{
    if (FAR_UNLIKELY(copy->next == copy->end || length > FAR_GPU_PIECE_BYTES)) {
        far_gpu_copy_add_slowly(copy, to, from, length);
        return;
    }
    *copy->next++ = far_gpu_piece_make(to, from, (uint32_t)length);
    copy->bytes += length;
}

/* For a loop that writes pieces of one length by itself, and has got as far as `next`. */
static inline void far_gpu_copy_wrote(far_gpu_copy *copy, far_gpu_piece *next, uint32_t length)
{
    copy->bytes += (uint64_t)(next - copy->next) * length;
    copy->next = next;
}

/* Has the copy engine move a block after all earlier pieces, and before all later ones. */
void far_gpu_copy_add_in_order(far_gpu_copy *copy, uint64_t to, uint64_t from, uint64_t length);

#define FAR_GPU_MOST_PICKS 65536U

typedef struct far_gpu_picks {
    far_gpu_runs runs;         /* but for `place` */
    const uint64_t *addresses; /* of the runs */
    uint32_t last_index;       /* in the last run, which alone may be short */
    const uint32_t *indices;
} far_gpu_picks;

/* In place of all adds: `count` pieces of `length` bytes, within the limits of both and of the
 * runs. Returns false, and copies nothing, if an index is above the last. */
bool far_gpu_copy_pick(far_gpu_copy *copy, const far_gpu_picks *to, const far_gpu_picks *from,
                       uint32_t count, uint32_t length);

/* Follows the last add. */
void far_gpu_copy_start(far_gpu_copy *copy);

/* On a started copy. Anything but FAR_PENDING says that it has ended, and frees it. */
far_status far_gpu_copy_test(far_gpu_copy *copy);

#endif
