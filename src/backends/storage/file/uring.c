/* The kernel ties an io_uring request to the thread that submitted it: the kernel interrupts that
 * thread's system calls to complete the request, and cancels the request if the thread exits. No
 * caller's thread therefore ever enters the ring. The engine's thread does, and submits in one
 * system call everything that was posted since its previous call. */
#include "backends/storage/file/uring.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>

#include <errno.h>
#include <liburing.h>
#include <sys/eventfd.h>
#include <unistd.h>

/* A larger copy to or from the page cache is passed to the kernel's worker threads, so that such
 * copies run in parallel. */
#define INLINE_COPY_BYTES (256 * FAR_KIB)

enum { REAP = 64, STARTING = INT32_MAX };

/* The engine lies on its thread's stack. */
typedef struct far_uring {
    far_io_queue *queue;
    unsigned depth;
    uint64_t spin;
    int doorbell;
    _Atomic uint32_t *start_error; /* the starter's: STARTING, and then an errno value or 0 */

    struct io_uring ring; /* has room for every request and for the read of the doorbell */
    bool listening;
    eventfd_t doorbell_count;
} far_uring;

static void close_ring(struct io_uring *ring)
{
    int descriptor = ring->ring_fd;
    ring->ring_fd = -1;
    io_uring_queue_exit(ring);
    far_descriptor_close(descriptor);
}

/* Submits a no-op, because a sandbox may allow creating a ring and still forbid its use. */
static int test_ring(struct io_uring *ring)
{
    if (!(ring->features & IORING_FEAT_FAST_POLL)) /* Linux 5.7 */
        return ENOSYS;
    io_uring_prep_nop(io_uring_get_sqe(ring));
    int result = io_uring_submit_and_wait(ring, 1);
    if (result < 0)
        return -result;
    io_uring_cq_advance(ring, 1);
    return 0;
}

/* Returns an errno value or 0. */
static int open_ring(struct io_uring *ring, unsigned entries, unsigned flags)
{
    far_fork_block();
    int result = io_uring_queue_init(entries, ring, flags);
    if (result == -EINVAL && flags)
        result = io_uring_queue_init(entries, ring, 0);
    if (result == 0)
        (void)io_uring_ring_dontfork(ring); /* A child's mapping would keep the ring alive. */
    int descriptor = far_descriptor_adopt(result < 0 ? -1 : ring->ring_fd);
    if (result < 0)
        return -result;
    ring->ring_fd = descriptor;
    int error = descriptor < 0 ? ENOMEM : test_ring(ring);
    if (error)
        close_ring(ring);
    return error;
}

static far_status denied(int error)
{
    return error ? far_fail_errno(error, "io_uring is not available") : FAR_OK;
}

static void *probe(void *error)
{
    struct io_uring ring;
    *(int *)error = open_ring(&ring, 1, 0);
    if (!*(int *)error)
        close_ring(&ring);
    return NULL;
}

/* Probes on a temporary thread, because closing a ring interrupts every thread that has used the
 * ring, a moment later. */
far_status far_uring_probe(void)
{
    pthread_t thread;
    int result = 0;
    int error = pthread_create(&thread, NULL, probe, &result);
    if (!error)
        error = pthread_join(thread, NULL);
    return denied(error ? error : result);
}

static void queue_request(far_uring *engine, far_storage_request *request)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&engine->ring);
    const struct iovec *vectors = request->vectors;
    if (request->vector_count == 1)
        io_uring_prep_rw(request->write ? IORING_OP_WRITE : IORING_OP_READ, entry,
                         request->descriptor, vectors->iov_base, (unsigned)vectors->iov_len,
                         request->offset);
    else
        io_uring_prep_rw(request->write ? IORING_OP_WRITEV : IORING_OP_READV, entry,
                         request->descriptor, vectors, request->vector_count, request->offset);
    if (request->retries || (!request->file->direct && request->length > INLINE_COPY_BYTES))
        io_uring_sqe_set_flags(entry, IOSQE_ASYNC);
    io_uring_sqe_set_data(entry, request);
}

static void listen_to_doorbell(far_uring *engine)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&engine->ring);
    io_uring_prep_read(entry, engine->doorbell, &engine->doorbell_count,
                       sizeof engine->doorbell_count, 0);
    io_uring_sqe_set_data(entry, NULL);
    engine->listening = true;
}

static bool take_requests(far_uring *engine)
{
    if (!far_io_queue_ready(engine->queue))
        return false;
    far_storage_request *next;
    for (far_storage_request *request = far_io_queue_take(engine->queue, engine->depth); request;
         request = next) {
        next = request->next;
        request->next = NULL;
        if (far_storage_request_begin(request))
            queue_request(engine, request);
        else
            far_io_queue_return(engine->queue, request);
    }
    return true;
}

static bool reap(far_uring *engine)
{
    struct io_uring_cqe *completions[REAP];
    unsigned count = io_uring_peek_batch_cqe(&engine->ring, completions, REAP);
    far_storage_request *ended = NULL;
    for (unsigned i = count; i-- > 0;) {
        far_storage_request *request = io_uring_cqe_get_data(completions[i]);
        if (!request) {
            engine->listening = false;
            continue;
        }
        if (far_storage_request_advance(request, completions[i]->res)) {
            request->next = ended;
            ended = request;
        } else {
            queue_request(engine, request);
        }
    }
    io_uring_cq_advance(&engine->ring, count);
    if (ended)
        far_io_queue_return(engine->queue, ended);
    return count > 0;
}

/* Entries for which the kernel had no memory stay queued, and the next call submits them. */
static void enter(far_uring *engine, unsigned wait_for)
{
    int result = io_uring_submit_and_wait(&engine->ring, wait_for);
    if (result < 0 && result != -EINTR)
        far_nap(FAR_MILLISECOND);
}

static void serve(far_uring *engine)
{
    /* A thread that is about to post may be waiting for this processor. */
    far_backoff backoff = {.spin = engine->spin, .yields = true};
    while (engine->listening || !far_io_queue_stopping(engine->queue)) {
        if (!engine->listening)
            listen_to_doorbell(engine);
        bool worked = take_requests(engine);
        if (io_uring_sq_ready(&engine->ring))
            enter(engine, 0);
        if (reap(engine) || worked) {
            far_backoff_reset(&backoff);
        } else if (!far_backoff_spin(&backoff, far_now()) &&
                   far_io_queue_prepare_sleep(engine->queue)) {
            enter(engine, 1);
            far_io_queue_end_sleep(engine->queue);
        }
    }
}

static void *run(void *argument)
{
    far_uring engine = *(const far_uring *)argument;
    unsigned flags = 0;
#ifdef IORING_SETUP_DEFER_TASKRUN
    flags = IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN | IORING_SETUP_TASKRUN_FLAG;
#endif
    int error = open_ring(&engine.ring, engine.depth + 1, flags);
    atomic_store(engine.start_error, (uint32_t)error);
    far_futex_wake(engine.start_error, 1); /* The word may be gone, and a wake touches no memory. */
    if (error)
        return NULL;
    serve(&engine);
    close_ring(&engine.ring);
    return NULL;
}

far_status far_uring_start(far_io_queue *queue, unsigned depth, uint64_t spin)
{
    _Atomic uint32_t error = STARTING;
    far_uring engine = {.queue = queue, .depth = depth, .spin = spin, .start_error = &error};
    FAR_TRY(far_io_queue_open_doorbell(queue, &engine.doorbell));
    FAR_TRY(far_io_queue_start(queue, "far-uring", 1, run, &engine));
    while (atomic_load(&error) == STARTING)
        far_futex_wait(&error, STARTING, FAR_FOREVER);
    return denied((int)atomic_load(&error));
}
