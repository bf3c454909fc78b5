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

    /* If not null, such a thread also calls this with `context`, at least every millisecond, so
     * that another library can make progress. The same rules hold for it. */
    void (*progress)(void *context);
} far_group_options;

/* Collective. Makes a world group, in which this agent has `rank`. Its members become peers, and
 * only those addresses are exchanged that some member lacks, or beyond 512 ranks their neighbours'
 * too. `allgather` is not kept. */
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

/* Answers the small operations of other ranks that have arrived, on the calling thread, and gives
 * FAR_PENDING if there were none. It may yield, but never waits, and is optional: the agent's
 * threads answer otherwise. It is for a loop that polls something else on the processor that those
 * threads would need, as an MPI's progress engine does. For up to 0.4 ms after the last call, a
 * request from the network may wait for the next. */
FAR_API far_status far_agent_serve(far_agent *agent);

/* ---- Windows ------------------------------------------------------------------------------- */

/* Collective. Exposes host or GPU memory, which stays mapped until the window is gone. Lengths may
 * differ between ranks, and may be 0. If it fails on one rank it fails on all. */
FAR_API far_status far_window_create(far_group *group, void *address, size_t length,
                                     far_window **window);

/* The same with a tag for this rank's part, which every rank finds in far_window_info. It means
 * nothing to the library. Python keeps the type of the array's items there, with 0 for bytes. */
FAR_API far_status far_window_create_tagged(far_group *group, void *address, size_t length,
                                            uint16_t tag, far_window **window);

/* The same with zeroed, page-aligned host memory that lasts as long as the window. This is the
 * fastest kind: ranks on one host load and store it directly. */
FAR_API far_status far_window_allocate(far_group *group, size_t length, void **address,
                                       far_window **window);

/* The same with no memory yet. In such a window, an offset is an address in the target's process.
 * The first operation on a range asks the target what is attached there, and is refused if nothing
 * is. One on a range that has been detached since may begin, and then fails with FAR_ERR_RANGE. */
FAR_API far_status far_window_create_dynamic(far_group *group, far_window **window);

/* Attached ranges do not overlap. An operation may run on from one into an adjacent one of the same
 * kind of memory. Once detach has returned, nothing lands in the range. */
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
 * Operations are in no order until a flush has come between them. Small ones that follow each other
 * travel together, at the next flush or after about a millisecond.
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

/* Where the bytes of one side of an operation lie: the blocks of `runs` in their order, and all of
 * that `count` times, `extent` bytes apart. This is an MPI datatype with its count.
 *
 * A run's `address` is added to that side's address or offset, and its `file` is ignored. Sums wrap
 * around, so an address, a stride or an extent may be a negative number. */
typedef struct far_window_layout {
    const far_run *runs;
    size_t run_count;
    uint64_t count;
    uint64_t extent;
} far_window_layout;

/* Put and get with a layout on each side. The two have the same number of bytes, and may divide
 * them differently. They are not kept. All blocks of a side are in one kind of memory, and `origin`
 * may be null if its runs hold whole addresses. Small blocks travel packed together. */
FAR_API far_status far_window_put_strided(far_window *window, const void *origin,
                                          const far_window_layout *origin_layout, uint32_t rank,
                                          uint64_t offset, const far_window_layout *target_layout,
                                          far_request **request);
FAR_API far_status far_window_get_strided(far_window *window, void *origin,
                                          const far_window_layout *origin_layout, uint32_t rank,
                                          uint64_t offset, const far_window_layout *target_layout,
                                          far_request **request);

/* ---- Atomics ------------------------------------------------------------------------------- */

typedef enum far_type {
    FAR_INT32 = 1,
    FAR_UINT32 = 2,
    FAR_INT64 = 3,
    FAR_UINT64 = 4,
    FAR_FLOAT = 5,
    FAR_DOUBLE = 6,
    FAR_INT8 = 7,
    FAR_UINT8 = 8,
    FAR_INT16 = 9,
    FAR_UINT16 = 10,
    FAR_INT128 = 11,
    FAR_BOOL = 12, /* one byte */
    FAR_LONG_DOUBLE = 13,
    FAR_FLOAT128 = 14, /* IEEE binary128, which is Fortran's REAL*16 */
    FAR_FLOAT_COMPLEX = 15,
    FAR_DOUBLE_COMPLEX = 16,
    FAR_LONG_DOUBLE_COMPLEX = 17,
    FAR_FLOAT128_COMPLEX = 18,

    /* Pairs: a C struct of a value and its location. An element includes the struct's padding,
     * which keeps its value. */
    FAR_INT16_INT32 = 19,
    FAR_INT32_INT32 = 20,
    FAR_INT64_INT32 = 21,
    FAR_FLOAT_INT32 = 22,
    FAR_DOUBLE_INT32 = 23,
    FAR_LONG_DOUBLE_INT32 = 24,
    FAR_FLOAT_FLOAT = 25,
    FAR_DOUBLE_DOUBLE = 26,
} far_type;

/* Returns the bytes of one element, or 0 if `type` is no far_type. */
FAR_API size_t far_type_size(far_type type);

typedef enum far_reduction {
    FAR_SUM = 1, /* these two take integers, which wrap around, and real and complex numbers */
    FAR_PRODUCT = 2,
    FAR_MINIMUM = 3, /* these two take integers and real numbers */
    FAR_MAXIMUM = 4,
    FAR_AND = 5, /* these three take integers and bools */
    FAR_OR = 6,
    FAR_XOR = 7,
    FAR_REPLACE = 8,      /* these two take every type */
    FAR_KEEP = 9,         /* changes nothing: an atomic read */
    FAR_LOGICAL_AND = 10, /* these three take integers and bools, and give 0 or 1 */
    FAR_LOGICAL_OR = 11,
    FAR_LOGICAL_XOR = 12,
    FAR_MINLOC = 13, /* these two take pairs; of equal values the lower location wins */
    FAR_MAXLOC = 14,
} far_reduction;

/* The target is host memory, aligned as C aligns its type. Each element changes atomically against
 * all other atomics of its type, on any path. If it has up to 8 bytes and is aligned to its size,
 * that also holds against the owner's own C11 atomics. An operation happens once, or fails; after
 * FAR_ERR_UNKNOWN_OUTCOME it may have happened. Operands and results are host memory.
 *
 * Accumulate only begins, in no order, as a put does, but its operands are copied at once. */
FAR_API far_status far_window_accumulate(far_window *window, const void *operands, size_t count,
                                         far_type type, far_reduction reduction, uint32_t rank,
                                         uint64_t offset);

typedef struct far_accumulation {
    size_t size;
    far_type type;
    far_reduction reduction;
    far_window_layout target_layout;
    const void *operands; /* these two are ignored under FAR_KEEP */
    far_window_layout operands_layout;
    void *result; /* gets what the target held, once the operation is complete here */
    far_window_layout result_layout; /* all zero if no result is wanted */
} far_accumulation;

/* Accumulate and get-accumulate, with layouts and in MPI's order: such operations of this rank on
 * one target take effect in the order of their calls, and before any later fetch-and-op, swap or
 * compare-and-swap. The operands are copied at once. While one operation is under way the next are
 * collected, as small puts are.
 *
 * The layouts have the same number of bytes, and each block has whole elements. These need not be
 * aligned. The padding of pairs keeps its value in the result too. */
FAR_API far_status far_window_accumulate_ordered(far_window *window,
                                                 const far_accumulation *accumulation,
                                                 uint32_t rank, uint64_t offset,
                                                 far_request **request);

/* These three are complete when they return. `result` gets what the target held before. */
FAR_API far_status far_window_fetch_and_op(far_window *window, const void *operand, void *result,
                                           far_type type, far_reduction reduction, uint32_t rank,
                                           uint64_t offset);
FAR_API far_status far_window_swap(far_window *window, const void *value, void *result,
                                   far_type type, uint32_t rank, uint64_t offset);

/* Stores `value` if the target has the bits of `expected`. The type has up to 8 bytes. */
FAR_API far_status far_window_compare_and_swap(far_window *window, const void *expected,
                                               const void *value, void *result, far_type type,
                                               uint32_t rank, uint64_t offset);

/* The same for a target at any alignment, as in a packed struct. */
FAR_API far_status far_window_compare_and_swap_unaligned(far_window *window, const void *expected,
                                                         const void *value, void *result,
                                                         far_type type, uint32_t rank,
                                                         uint64_t offset);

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

/* Locks as MPI does: the lock covers this rank's operations on that part until the unlock, and may
 * be taken as late as they need it. A lock, a few small operations and the unlock then share one
 * round trip. The call that takes the lock waits for it and reports its failure; a flush of that
 * one rank always takes it. The lock on this rank's own part is taken at once.
 *
 * The lock belongs to the whole rank, which must hold no other on that part meanwhile. */
FAR_API far_status far_window_lock_deferred(far_window *window, uint32_t rank, far_lock_mode mode);

/* A shared, deferred lock on every rank's part, and their unlocks. Ranks that no operation goes to
 * are sent nothing. These locks pass exclusive ones that are still waiting. */
FAR_API far_status far_window_lock_all(far_window *window);
FAR_API far_status far_window_unlock_all(far_window *window);

/* ---- Synchronizing with some ranks --------------------------------------------------------- */

/* A target *posts* to its origins, and later *waits* until each has completed. An origin *starts*,
 * which waits until each of its targets has posted, and *completes* after its operations. A rank
 * may have one epoch of each kind open on a window, and names each rank once; else these calls give
 * FAR_ERR_INVALID. `ranks` is copied. A wait fails as that of a collective call does, and any
 * failure closes the epoch. All later epochs and fences on the window then fail too. */

enum far_epoch_flags {
    /* The program knows that the post comes before the start, so nothing is sent or waited for.
     * Both sides give this flag, or neither. */
    FAR_EPOCH_NO_CHECK = 1 << 0,
};

FAR_API far_status far_window_post(far_window *window, const uint32_t *ranks, uint32_t count,
                                   uint32_t flags);
FAR_API far_status far_window_start(far_window *window, const uint32_t *ranks, uint32_t count,
                                    uint32_t flags);

/* Flushes, and tells the targets. After any lost write of this rank to one of them it fails, and so
 * does that target's wait. */
FAR_API far_status far_window_complete(far_window *window);

/* Gives FAR_PENDING, and leaves the epoch open, if an origin has not completed within `timeout`.
 * With a timeout of 0 this is MPI_Win_test. */
FAR_API far_status far_window_wait(far_window *window, uint64_t timeout);

#ifdef __cplusplus
}
#endif

#endif
