/* A window's atomics, small puts and small gets, which a backend may carry natively.
 *
 * Each of these operations is a call: a message on which the owner's processor acts. The core also
 * says what the call means, in the `window_op` of the query and through far_chunk_window_op. A
 * backend with FAR_BACKEND_WINDOW_OPS is asked for the route of such a call, even if it carries no
 * calls. It may then have its device perform the operation in place of sending the message. If it
 * passes, or hands the chunk to far_chunk_reroute and passes then, the next backend sends the call.
 *
 * Atomics on one location must stay atomic with respect to each other, whichever way each travels.
 * The owner's processors perform them too: for calls, for ranks that have mapped the window, and
 * for the owner's program. So a backend performs an atomic natively only if the OWNER has told it
 * that the owner's device is atomic with respect to that host's processors, as a card with
 * IBV_ATOMIC_GLOB is. A device that is atomic only among its own operations, as with
 * IBV_ATOMIC_HCA, may carry puts and gets, and no atomics.
 *
 * The chunk is a FAR_CHUNK_CALL, and ends by the rules of one. In particular, an operation that is
 * not repeatable is retried or rerouted only if it certainly has not been performed. The chunk is
 * done once the owner's processors would see the effect, and `result` is written. The backend
 * guards the region as it does for a write: no access follows a deregistration or a revocation. */
#ifndef FARCOPY_BACKEND_WINDOW_OP_H
#define FARCOPY_BACKEND_WINDOW_OP_H

#include <farcopy/backend/chunk.h>
#include <farcopy/window.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef enum far_window_op_kind {
    FAR_WINDOW_PUT = 1,
    FAR_WINDOW_GET = 2,
    FAR_WINDOW_REDUCE = 3,  /* an atomic: combines each element with its operand */
    FAR_WINDOW_COMPARE = 4, /* an atomic: sets one element to `value` if it holds `expected` */
} far_window_op_kind;

typedef struct far_window_op {
    far_window_op_kind kind;
    far_type type;           /* of an atomic, whose target is aligned to this type */
    far_reduction reduction; /* of FAR_WINDOW_REDUCE */

    /* The target is host memory that peers may read and write, and the range lies within it. The
     * region need not be in the peer's metadata. */
    far_region_view region;
    uint64_t offset;
    uint64_t length;

    /* These two have `length` bytes, which need not be aligned and lie in no region. */
    const void *operands; /* of a put or a reduction */
    void *result;         /* gets what the target held; null if the caller does not want that */

    uint64_t expected; /* of FAR_WINDOW_COMPARE, as bits */
    uint64_t value;
} far_window_op;

/* Returns null unless the chunk is a call that stands for such an operation. */
FAR_API const far_window_op *far_chunk_window_op(const far_chunk *chunk);

#ifdef __cplusplus
}
#endif

#endif
