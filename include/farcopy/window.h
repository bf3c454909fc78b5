/* Groups of ranks, and windows: memory that a group exposes for put, get and atomics.
 * The rules at the top of <farcopy/farcopy.h> hold here too. docs/windows.md maps this to MPI.
 *
 * A *collective* call is made by every rank of the group, and in the same order as the other
 * collective calls on that group, or for a fence on that window. It waits for the others as long as
 * they live. Once one has failed for another rank's sake, all later ones there fail too.
 *
 * A put, or an atomic that writes, is a *lost write* if it fails, unless it is refused at once for
 * its arguments or only its result is lost. That fails each fence, all-gather and lock that would
 * tell its target that the bytes have arrived. */
#ifndef FARCOPY_WINDOW_H
#define FARCOPY_WINDOW_H

#include <farcopy/farcopy.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_group far_group;
typedef struct far_window far_window;
typedef struct far_request far_request;

#define FAR_MAX_RANKS (1U << 20)
#define FAR_ALL_RANKS UINT32_MAX

/* ---- Groups -------------------------------------------------------------------------------- */

/* Gives every rank the `length` bytes of each, in the order of ranks. Returns 0 if it has. */
typedef int far_allgather(void *context, const void *own, void *all, size_t length);

typedef struct far_group_options {
    size_t size;
    uint64_t timeout; /* the longest wait for a living rank, in a collective call or for a lock;
                         0: no limit, and 5 minutes at a rendezvous. Subgroups inherit it. */

    /* For far_group_join. */
    const char *rendezvous; /* "host:port" of rank 0 */
    const char *token;      /* as for a listener; null: FARCOPY_TOKEN, or else the user's own */

    /* If not null, a thread that waits for another rank calls this about every 100 ms. Other than 0
     * ends the wait with FAR_ERR_CANCELLED, as a timeout would. It must not use the group or window
     * that waits. Subgroups inherit it. */
    int (*interrupted)(void *context);
    void *context;
} far_group_options;

/* Collective. Makes a world group, in which this agent has `rank`. Its members become peers, and
 * only those addresses are exchanged that some member lacks. `allgather` is not kept. */
FAR_API far_status far_group_create(far_agent *agent, uint32_t rank, uint32_t size,
                                    far_allgather *allgather, void *context,
                                    const far_group_options *options, far_group **group);

/* The same for a process that mpirun, srun or torchrun started, or that has FARCOPY_RANK and
 * FARCOPY_SIZE. Without the option, the ranks meet at FARCOPY_RENDEZVOUS, or else at MASTER_ADDR on
 * the port after MASTER_PORT. Rank 0 listens there until the call returns. Gives
 * FAR_ERR_MISMATCH if two launchers disagree on the rank, or if another job meets there. */
FAR_API far_status far_group_join(far_agent *agent, const far_group_options *options,
                                  far_group **group);

/* Makes the group of these ranks of `parent`, in this order. Each of them calls it, and no other.
 * It sends nothing and waits for nobody. */
FAR_API far_status far_group_select(far_group *parent, const uint32_t *ranks, uint32_t count,
                                    far_group **group);

/* Not collective. The group's windows keep working, and its members stay peers. */
FAR_API far_status far_group_release(far_group *group);

typedef struct far_group_info {
    size_t size;
    uint32_t rank;
    uint32_t ranks;
    uint64_t addresses_exchanged; /* to make this group */
} far_group_info;

FAR_API far_status far_group_describe(const far_group *group, far_group_info *info);

/* Gives a member's rank in the world group, and its row of the address table. Either may be null.
 */
FAR_API far_status far_group_member(const far_group *group, uint32_t rank, uint32_t *world_rank,
                                    far_peer **peer);

/* Collective. `all` is host memory with room for `length` bytes of each rank, and is undefined
 * after an error. With a length of 0 this is a barrier. After a member's lost write to another
 * that no fence has reported, it fails once on every rank, and the group stays usable. */
FAR_API far_status far_group_allgather(far_group *group, const void *own, void *all, size_t length);

/* ---- Windows ------------------------------------------------------------------------------- */

/* Collective. Exposes host or GPU memory, which stays mapped until the window is gone. Lengths may
 * differ between ranks, and may be 0. If it fails on one rank it fails on all. */
FAR_API far_status far_window_create(far_group *group, void *address, size_t length,
                                     far_window **window);

/* The same with a tag for this rank's part, which every rank finds in far_window_info. It means
 * nothing to the library. Python keeps the type of the array's items there, with 0 for bytes. */
FAR_API far_status far_window_create_tagged(far_group *group, void *address, size_t length,
                                            uint16_t tag, far_window **window);

/* The same with zeroed host memory that lasts as long as the window. This is the fastest kind:
 * ranks on one host load and store it directly. */
FAR_API far_status far_window_allocate(far_group *group, size_t length, void **address,
                                       far_window **window);

/* The same with no memory yet. In such a window, an offset is an address in the target's process,
 * and each operation first asks the target what is attached there. */
FAR_API far_status far_window_create_dynamic(far_group *group, far_window **window);

/* Attached ranges do not overlap. Once detach has returned, nothing lands in the range. */
FAR_API far_status far_window_attach(far_window *window, void *address, size_t length);
FAR_API far_status far_window_detach(far_window *window, void *address);

/* Collective: a fence, and then far_window_release. The window is gone whatever this returns. */
FAR_API far_status far_window_free(far_window *window);

/* Not collective. Cancels this rank's operations, closes its memory and frees the handle. Other
 * ranks' operations on that memory then give FAR_ERR_STALE. */
FAR_API far_status far_window_release(far_window *window);

typedef struct far_window_info {
    size_t size;
    uint64_t address; /* in that rank's process; 0 in a dynamic window */
    uint64_t length;
    far_kind kind;
    int direct;         /* whether this rank loads and stores it directly at this moment */
    uint64_t footprint; /* memory that the window's own records take on this rank */
    uint64_t tag;       /* from far_window_create_tagged, or 0 */
} far_window_info;

FAR_API far_status far_window_describe(far_window *window, uint32_t rank, far_window_info *info);

/* ---- Put and get --------------------------------------------------------------------------- */

/* Both only begin. `origin` is host or GPU memory, registered or not. It stays untouched by the
 * caller until the operation is complete here: after a flush of any kind, or its request's end.
 * Operations are in no order until a flush has come between them.
 *
 * `request` may be null. Otherwise it gets a handle, to be released. */
FAR_API far_status far_window_put(far_window *window, const void *origin, size_t length,
                                  uint32_t rank, uint64_t offset, far_request **request);
FAR_API far_status far_window_get(far_window *window, void *origin, size_t length, uint32_t rank,
                                  uint64_t offset, far_request **request);

/* Gives FAR_PENDING if the operation has not ended within `timeout`, and otherwise how it ended.
 * FAR_OK says that it is complete at the target too. */
FAR_API far_status far_request_wait(far_request *request, uint64_t timeout);

/* Frees the handle. An operation that still runs goes on, and a flush covers it. */
FAR_API far_status far_request_release(far_request *request);

/* ---- Atomics ------------------------------------------------------------------------------- */

typedef enum far_type {
    FAR_INT32 = 1,
    FAR_UINT32 = 2,
    FAR_INT64 = 3,
    FAR_UINT64 = 4,
    FAR_FLOAT = 5,
    FAR_DOUBLE = 6,
} far_type;

typedef enum far_reduction {
    FAR_SUM = 1, /* integers wrap around */
    FAR_PRODUCT = 2,
    FAR_MINIMUM = 3,
    FAR_MAXIMUM = 4,
    FAR_AND = 5, /* these three take integers alone */
    FAR_OR = 6,
    FAR_XOR = 7,
    FAR_REPLACE = 8,
    FAR_KEEP = 9, /* changes nothing: an atomic read */
} far_reduction;

/* The target is host memory, aligned to its type. Each element changes atomically against all other
 * atomics, on any path, and against the owner's own C11 atomics. An operation happens once, or
 * fails; after FAR_ERR_UNKNOWN_OUTCOME it may have happened. Operands and results are host memory.
 *
 * Accumulate only begins, as a put does, but its operands are copied at once. */
FAR_API far_status far_window_accumulate(far_window *window, const void *operands, size_t count,
                                         far_type type, far_reduction reduction, uint32_t rank,
                                         uint64_t offset);

/* These three are complete when they return. `result` gets what the target held before. */
FAR_API far_status far_window_fetch_and_op(far_window *window, const void *operand, void *result,
                                           far_type type, far_reduction reduction, uint32_t rank,
                                           uint64_t offset);
FAR_API far_status far_window_swap(far_window *window, const void *value, void *result,
                                   far_type type, uint32_t rank, uint64_t offset);

/* Stores `value` if the target has the bits of `expected`. */
FAR_API far_status far_window_compare_and_swap(far_window *window, const void *expected,
                                               const void *value, void *result, far_type type,
                                               uint32_t rank, uint64_t offset);

/* ---- Completion and locks ------------------------------------------------------------------ */

/* Waits until the operations towards `rank`, or FAR_ALL_RANKS, that any thread began before the
 * call are complete at their targets. An operation's failure is reported by the first flush that
 * covers it, and if that was another thread's, again by its own thread's. */
FAR_API far_status far_window_flush(far_window *window, uint32_t rank);

/* The same until they are complete here: origins may be reused, and gets have their bytes. */
FAR_API far_status far_window_flush_local(far_window *window, uint32_t rank);

/* Collective. On return, the operations that any rank began before its call are complete. If one
 * fails, or the window has had a lost write, it fails on every rank, and so do all later ones. */
FAR_API far_status far_window_fence(far_window *window);

typedef enum far_lock_mode {
    FAR_LOCK_SHARED = 1,
    FAR_LOCK_EXCLUSIVE = 2,
} far_lock_mode;

/* Waits for the lock on one rank's part, which is granted in the order of asking. Locks exclude
 * each other, among threads too, and bar no operation. Gives FAR_ERR_PEER_LOST if a rank ahead in
 * line has died, since what the lock guards may be half changed. For the same reason it fails for
 * good once a rank has unlocked it after a lost write to that part. */
FAR_API far_status far_window_lock(far_window *window, uint32_t rank, far_lock_mode mode);

/* Flushes `rank`, and gives up a lock that this rank holds there, even if the flush failed. It
 * fails after any lost write of this rank to that part. */
FAR_API far_status far_window_unlock(far_window *window, uint32_t rank);

#ifdef __cplusplus
}
#endif

#endif
