/* Takes the place of uring.c in a build without liburing. */
#include "backends/storage/file/uring.h"

far_status far_uring_probe(void)
{
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this build has no liburing");
}

far_status far_uring_start(far_io_queue *queue, unsigned depth, uint64_t spin)
{
    (void)queue;
    (void)depth;
    (void)spin;
    return far_uring_probe();
}
