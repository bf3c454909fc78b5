#include "file/plain.h"

#include "backends/storage/file/uring.h"

#include <farcopy/backend/error.h>
#include <farcopy/backend/sync.h>

#include <errno.h>
#include <stdio.h>
#include <unistd.h>

#ifdef BENCH_HAS_URING
#include <liburing.h>
#endif

far_status plain_check(const struct mover *self, int64_t result)
{
    if (result == (int64_t)self->work->shape.block_size)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_IO, "a plain %s of %" PRIu64 " bytes gave %" PRId64,
                    self->write ? "write" : "read", self->work->shape.block_size, result);
}

struct team {
    const struct mover *mover;
    plain_call *call;
    _Atomic uint32_t started;
    _Atomic uint32_t working;
    _Atomic size_t next;
    _Atomic int64_t result; /* the block size, unless some call returned another result */
};

static void *run_worker(void *argument)
{
    struct team *team = argument;
    const struct workload *work = team->mover->work;
    while (!atomic_load(&team->started))
        far_futex_wait(&team->started, 0, FAR_FOREVER);
    for (size_t number; (number = atomic_fetch_add(&team->next, 1)) < work->count;) {
        int64_t result = team->call(team->mover, workload_locate(work, number));
        if (result != (int64_t)work->shape.block_size)
            atomic_store(&team->result, result);
    }
    if (atomic_fetch_sub(&team->working, 1) == 1)
        far_futex_wake(&team->working, 1);
    return NULL;
}

far_status plain_threads(const struct mover *self, size_t threads, plain_call *call,
                         struct bench_round *round)
{
    struct team team = {self, call, .result = (int64_t)self->work->shape.block_size};
    pthread_t ids[WORKLOAD_MAX_DEPTH];
    uint32_t count = 0;
    int error = 0;
    while (count < far_min(threads, self->work->depth) &&
           !(error = pthread_create(&ids[count], NULL, run_worker, &team)))
        count++;
    atomic_store(&team.working, count);

    bench_start(round);
    atomic_store(&team.started, 1);
    far_futex_wake(&team.started, INT32_MAX);
    for (uint32_t left; (left = atomic_load(&team.working));)
        far_futex_wait(&team.working, left, FAR_FOREVER);
    bench_stop(round);
    while (count)
        (void)pthread_join(ids[--count], NULL);
    return error ? far_fail_errno(error, "cannot start a thread") : plain_check(self, team.result);
}

static int64_t system_call(const struct mover *self, struct io_location location)
{
    int descriptor = self->work->descriptors[location.file];
    char *memory = self->pool->memory + location.memory_offset;
    size_t length = self->work->shape.block_size;
    ssize_t result = self->write ? pwrite(descriptor, memory, length, (off_t)location.offset)
                                 : pread(descriptor, memory, length, (off_t)location.offset);
    return result < 0 ? -errno : result;
}

#ifdef BENCH_HAS_URING

static bool open_ring(struct io_uring *ring, size_t depth)
{
#ifdef IORING_SETUP_DEFER_TASKRUN
    if (io_uring_queue_init((unsigned)depth, ring,
                            IORING_SETUP_SINGLE_ISSUER | IORING_SETUP_DEFER_TASKRUN) == 0)
        return true;
#endif
    return io_uring_queue_init((unsigned)depth, ring, 0) == 0;
}

static far_status submit_and_reap(const struct mover *self, struct io_uring *ring)
{
    const struct workload *work = self->work;
    far_status status = FAR_OK;
    for (size_t sent = 0, done = 0; done < work->count;) {
        for (; sent < work->count && sent - done < work->depth; sent++) {
            struct io_location location = workload_locate(work, sent);
            io_uring_prep_rw(self->write ? IORING_OP_WRITE : IORING_OP_READ, io_uring_get_sqe(ring),
                             work->descriptors[location.file],
                             self->pool->memory + location.memory_offset,
                             (unsigned)work->shape.block_size, location.offset);
        }
        int result = io_uring_submit_and_wait(ring, 1);
        if (result < 0 && result != -EINTR)
            return far_fail_errno(-result, "io_uring_enter");
        struct io_uring_cqe *completion;
        for (; io_uring_cq_ready(ring) && io_uring_peek_cqe(ring, &completion) == 0; done++) {
            if (status == FAR_OK)
                status = plain_check(self, completion->res);
            io_uring_cqe_seen(ring, completion);
        }
    }
    return status;
}

struct ring_run {
    const struct mover *mover;
    struct bench_round *round;
    far_error outcome;
};

static void *run_ring(void *argument)
{
    struct ring_run *run = argument;
    struct io_uring ring;
    if (!open_ring(&ring, run->mover->work->depth))
        return NULL;
    bench_start(run->round);
    far_status status = submit_and_reap(run->mover, &ring);
    bench_stop(run->round);
    io_uring_queue_exit(&ring);
    far_error_keep(&run->outcome, status);
    return NULL;
}

/* The ring gets a thread of its own, because closing a ring interrupts its thread a moment later,
 * and cuFile treats the interruption as a failure. */
static far_status move_with_ring(const struct mover *self, struct bench_round *round)
{
    struct ring_run run = {self, round, {FAR_ERR_SYSTEM, "cannot set up an io_uring"}};
    pthread_t thread;
    if (pthread_create(&thread, NULL, run_ring, &run) == 0)
        (void)pthread_join(thread, NULL);
    return far_error_raise(&run.outcome);
}

#endif

static bool has_ring(void)
{
    static far_status probed = FAR_PENDING;
    if (probed == FAR_PENDING)
        probed = far_uring_probe();
    return probed == FAR_OK;
}

far_status plain_move(struct mover *self, struct bench_round *round)
{
#ifdef BENCH_HAS_URING
    if (has_ring())
        return move_with_ring(self, round);
#endif
    return plain_threads(self, self->work->depth, system_call, round);
}

const char *plain_name(void)
{
    return has_ring() ? "io_uring" : "pread and pwrite";
}
