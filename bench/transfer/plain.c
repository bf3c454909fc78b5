#include "transfer/plain.h"

#include "harness/net.h"

#include <farcopy/backend/clock.h>

#include <errno.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/uio.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#define PIECE_BYTES FAR_MIB /* the most that a thread claims at a time */
#define STEP_BYTES (64 * FAR_KIB)
#define RING_STEPS 16
#define VECTORS 1024 /* the kernel's limit for one call */

typedef _Atomic uint64_t counter;

/* Both counters count steps of up to STEP_BYTES, and are equal between iterations. */
struct ring {
    _Alignas(2 * FAR_CACHE_LINE) counter written;
    _Alignas(2 * FAR_CACHE_LINE) counter read;
    _Alignas(4096) char steps[RING_STEPS][STEP_BYTES];
};

struct plain_rings {
    counter arrivals; /* grows by two at each barrier */
    atomic_int leaders_processor;
    struct ring channels[PLAIN_MAX_CHANNELS];
};

/* The threads of one process, for one iteration. */
struct team {
    const struct plain_job *job;
    int first_processor; /* where its first thread runs */
    counter ready;
    counter started;
    counter finished;
    _Atomic far_status status; /* set by the first thread to fail, which also writes `message` */
    char message[FAR_MESSAGE_BYTES];
    _Alignas(FAR_CACHE_LINE) counter pieces_claimed;
    _Alignas(FAR_CACHE_LINE) counter pieces_done;
};

struct worker {
    struct team *team;
    size_t channel;
    pthread_t thread;
};

/* ---- Streaming stores, of whole and aligned cache lines ------------------------------------- */

#if defined(__x86_64__)
__attribute__((target("avx"))) static void stream_avx(char *to, const char *from, size_t length)
{
    for (size_t at = 0; at < length; at += sizeof(__m256i))
        _mm256_stream_si256((__m256i *)(to + at), _mm256_load_si256((const __m256i *)(from + at)));
}
#endif

static inline void stream(char *to, const char *from, size_t length)
{
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx")) {
        stream_avx(to, from, length);
        return;
    }
    for (size_t at = 0; at < length; at += sizeof(__m128i))
        _mm_stream_si128((__m128i *)(to + at), _mm_load_si128((const __m128i *)(from + at)));
#elif defined(__aarch64__)
    for (size_t at = 0; at < length; at += 32)
        __asm__ volatile("ldp q0, q1, [%1]\n\tstnp q0, q1, [%0]"
                         :
                         : "r"(to + at), "r"(from + at)
                         : "v0", "v1", "memory");
#else
    memcpy(to, from, length);
#endif
}

/* On x86 a release store does not order streaming stores; elsewhere it does. */
static inline void finish_streaming(void)
{
#if defined(__x86_64__)
    _mm_sfence();
#endif
}

bool plain_can_stream(uint64_t block_size)
{
#if defined(__x86_64__) || defined(__aarch64__)
    return block_size % FAR_CACHE_LINE == 0;
#else
    (void)block_size;
    return false;
#endif
}

/* ---- Walking a batch's blocks as one run of bytes ------------------------------------------- */

struct cursor {
    const uint32_t *from;
    const uint32_t *to;
    uint64_t block_size;
    uint64_t offset; /* in the current block */
    uint64_t left;
};

/* A byte range within one block. `from` and `to` are offsets in the pools. */
struct span {
    uint64_t from;
    uint64_t to;
    uint64_t length;
};

static inline struct cursor cursor_at(const struct plain_job *job, uint64_t batch, uint64_t begin,
                                      uint64_t end)
{
    uint64_t size = job->plan->block_size;
    uint64_t block = plan_batch_start(job->plan, batch) + begin / size;
    return (struct cursor){job->from + block, job->to + block, size, begin % size, end - begin};
}

static inline struct span cursor_next(struct cursor *cursor)
{
    uint64_t size = cursor->block_size;
    struct span span = {*cursor->from++ * size + cursor->offset,
                        *cursor->to++ * size + cursor->offset,
                        far_min(size - cursor->offset, cursor->left)};
    cursor->offset = 0;
    cursor->left -= span.length;
    return span;
}

/* Returns the offset in a batch at which this channel's share begins and the previous one's
 * ends. */
static uint64_t channel_start(const struct plain_job *job, size_t channel)
{
    uint64_t bytes = plan_batch_bytes(job->plan);
    return far_min(far_round_up(bytes * channel / job->threads, FAR_CACHE_LINE), bytes);
}

/* Spins until a counter reaches `least`, yielding in case there are more threads than
 * processors. */
static far_status await(struct team *team, counter *count, uint64_t least)
{
    enum { SPINS = 1024, SPINS_BETWEEN_CHECKS = 16 * SPINS };
    uint64_t until = 0;
    for (uint64_t spins = 1; atomic_load_explicit(count, memory_order_acquire) < least; spins++) {
        far_relax();
        if (spins % SPINS == 0)
            (void)sched_yield();
        if (spins % SPINS_BETWEEN_CHECKS)
            continue;
        if (atomic_load(&team->status) != FAR_OK || net_hung_up(team->job->link->control))
            return FAR_FAIL(FAR_ERR_PEER_LOST, "the other side has gone");
        if (!until)
            until = far_now() + NET_TIMEOUT_SECONDS * FAR_SECOND;
        if (far_now() > until)
            return FAR_FAIL(FAR_ERR_TIMEOUT, "the baseline made no progress");
    }
    return FAR_OK;
}

/* ---- Methods in which the destination copies ------------------------------------------------ */

bool plain_can_read(const struct plain_link *link, uint64_t address)
{
    char byte;
    struct iovec local = {&byte, 1};
    struct iovec remote = {far_pointer(address), 1};
    return link->other && process_vm_readv(link->other, &local, 1, &remote, 1, 0) == 1;
}

static inline far_status read_process(const struct plain_job *job, struct cursor cursor)
{
    while (cursor.left) {
        struct iovec local[VECTORS];
        struct iovec remote[VECTORS];
        uint64_t left = cursor.left;
        size_t count = 0;
        for (; count < VECTORS && cursor.left; count++) {
            struct span span = cursor_next(&cursor);
            local[count] = (struct iovec){job->destination + span.to, span.length};
            remote[count] = (struct iovec){job->source + span.from, span.length};
        }
        ssize_t got = process_vm_readv(job->link->other, local, count, remote, count, 0);
        if (got != (ssize_t)(left - cursor.left))
            return far_fail_errno(got < 0 ? errno : EFAULT, "the baseline's process_vm_readv");
    }
    return FAR_OK;
}

static inline far_status pull(const struct plain_job *job, struct cursor cursor)
{
    if (job->method == PLAIN_VM_READ)
        return read_process(job, cursor);
    char *destination = job->destination;
    const char *source = job->source;
    bool streaming = job->method == PLAIN_STREAM;
    while (cursor.left) {
        struct span span = cursor_next(&cursor);
        if (streaming)
            stream(destination + span.to, source + span.from, span.length);
        else
            memcpy(destination + span.to, source + span.from, span.length);
    }
    if (streaming)
        finish_streaming();
    return FAR_OK;
}

static far_status pull_alone(const struct plain_job *job)
{
    uint64_t bytes = plan_batch_bytes(job->plan);
    for (uint64_t batch = 0; batch < job->plan->batches; batch++)
        for (uint64_t at = 0; at < bytes; at += FAR_GIB) /* one call moves less than 2 GiB */
            FAR_TRY(pull(job, cursor_at(job, batch, at, far_min(at + FAR_GIB, bytes))));
    return FAR_OK;
}

/* Threads claim pieces, so that one that is held up does not hold up the rest. */
static far_status pull_together(struct team *team)
{
    const struct plain_job *job = team->job;
    uint64_t bytes = plan_batch_bytes(job->plan);
    uint64_t size =
        far_min(far_min(channel_start(job, 1), PIECE_BYTES), job->plan->block_size * VECTORS);
    size = far_max(size, FAR_CACHE_LINE);
    uint64_t in_batch = (bytes + size - 1) / size;
    for (;;) {
        uint64_t piece = atomic_fetch_add_explicit(&team->pieces_claimed, 1, memory_order_relaxed);
        uint64_t batch = piece / in_batch;
        if (batch >= job->plan->batches)
            return FAR_OK;
        FAR_TRY(await(team, &team->pieces_done, batch * in_batch));
        uint64_t begin = piece % in_batch * size;
        FAR_TRY(pull(job, cursor_at(job, batch, begin, far_min(begin + size, bytes))));
        atomic_fetch_add_explicit(&team->pieces_done, 1, memory_order_release);
    }
}

/* ---- The shared ring ------------------------------------------------------------------------ */

far_status plain_rings_create(struct plain_rings **rings)
{
    void *memory =
        mmap(NULL, sizeof **rings, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return far_fail_errno(errno, "cannot map the baseline's rings");
    *rings = memory;
    return FAR_OK;
}

void plain_rings_destroy(struct plain_rings *rings)
{
    if (rings)
        (void)munmap(rings, sizeof *rings);
}

static void copy_step(const struct plain_job *job, struct cursor cursor, char *step)
{
    char *pool = job->receives ? job->destination : job->source;
    bool receives = job->receives;
    bool streaming = job->method == PLAIN_RING_STREAM;
    while (cursor.left) {
        struct span span = cursor_next(&cursor);
        if (!receives)
            memcpy(step, pool + span.from, span.length);
        else if (streaming)
            stream(pool + span.to, step, span.length);
        else
            memcpy(pool + span.to, step, span.length);
        step += span.length;
    }
}

static far_status through_ring(struct team *team, size_t channel)
{
    const struct plain_job *job = team->job;
    struct ring *ring = &job->link->rings->channels[channel];
    counter *mine = job->receives ? &ring->read : &ring->written;
    uint64_t steps = atomic_load(mine);
    uint64_t begin = channel_start(job, channel);
    uint64_t end = channel_start(job, channel + 1);
    for (uint64_t batch = 0; batch < job->plan->batches; batch++) {
        for (uint64_t at = begin; at < end; at += STEP_BYTES) {
            if (job->receives)
                FAR_TRY(await(team, &ring->written, steps + 1));
            else if (at == begin) /* a batch starts only when the previous one has arrived */
                FAR_TRY(await(team, &ring->read, steps));
            else if (steps >= RING_STEPS)
                FAR_TRY(await(team, &ring->read, steps + 1 - RING_STEPS));
            copy_step(job, cursor_at(job, batch, at, far_min(at + STEP_BYTES, end)),
                      ring->steps[steps % RING_STEPS]);
            atomic_store_explicit(mine, ++steps, memory_order_release);
        }
        finish_streaming();
    }
    return FAR_OK;
}

/* ---- The socket ----------------------------------------------------------------------------- */

static far_status send_or_receive(const struct plain_job *job, int socket, uint64_t batch,
                                  uint64_t at, uint64_t end)
{
    while (at < end) {
        struct iovec vectors[VECTORS];
        struct msghdr message = {.msg_iov = vectors};
        struct cursor cursor = cursor_at(job, batch, at, end);
        while (message.msg_iovlen < VECTORS && cursor.left) {
            struct span span = cursor_next(&cursor);
            char *base = job->receives ? job->destination + span.to : job->source + span.from;
            vectors[message.msg_iovlen++] = (struct iovec){base, span.length};
        }
        ssize_t moved = job->receives ? recvmsg(socket, &message, MSG_WAITALL)
                                      : sendmsg(socket, &message, MSG_NOSIGNAL);
        if (moved > 0)
            at += (uint64_t)moved;
        else if (moved == 0 || errno != EINTR)
            return net_failure(moved);
    }
    return FAR_OK;
}

static far_status pass_byte(int socket, bool sends)
{
    char byte = 0;
    return sends ? net_write(socket, &byte, 1) : net_read(socket, &byte, 1);
}

/* The receiver sends one byte for each batch: a request before the data if the receiver is the
 * leader, and otherwise an acknowledgement after the data. */
static far_status through_socket(const struct plain_job *job, size_t channel)
{
    int socket = job->link->sockets[channel];
    bool requested = job->leads == job->receives;
    for (uint64_t batch = 0; batch < job->plan->batches; batch++) {
        if (requested)
            FAR_TRY(pass_byte(socket, job->receives));
        FAR_TRY(send_or_receive(job, socket, batch, channel_start(job, channel),
                                channel_start(job, channel + 1)));
        if (!requested)
            FAR_TRY(pass_byte(socket, job->receives));
    }
    return FAR_OK;
}

/* ---- The threads ---------------------------------------------------------------------------- */

static far_status copy_share(struct team *team, size_t channel)
{
    switch (team->job->method) {
    case PLAIN_SOCKET:
    case PLAIN_SOCKET_RENO:
        return through_socket(team->job, channel);
    case PLAIN_RING:
    case PLAIN_RING_STREAM:
        return through_ring(team, channel);
    default:
        return team->job->threads == 1 ? pull_alone(team->job) : pull_together(team);
    }
}

static void record_error(struct team *team, far_status status)
{
    far_status none = FAR_OK;
    if (status != FAR_OK && atomic_compare_exchange_strong(&team->status, &none, status))
        (void)snprintf(team->message, sizeof team->message, "%s", far_last_error());
}

static void *run_worker(void *argument)
{
    struct worker *worker = argument;
    struct team *team = worker->team;
    bench_leave_processor(team->first_processor);
    atomic_fetch_add(&team->ready, 1);
    far_status status = await(team, &team->started, 1);
    record_error(team, status == FAR_OK ? copy_share(team, worker->channel) : status);
    atomic_fetch_add(&team->finished, 1);
    return NULL;
}

static far_status ring_barrier(struct team *team)
{
    counter *arrivals = &team->job->link->rings->arrivals;
    return await(team, arrivals, (atomic_fetch_add(arrivals, 1) | 1) + 1);
}

static far_status sync_with_other_side(struct team *team)
{
    const struct plain_job *job = team->job;
    if (job->method >= PLAIN_SOCKET)
        return pass_byte(job->link->sockets[0], !job->leads);
    if (job->method < PLAIN_RING)
        return FAR_OK;
    atomic_int *leaders_processor = &job->link->rings->leaders_processor;
    if (job->leads)
        atomic_store(leaders_processor, sched_getcpu());
    FAR_TRY(ring_barrier(team));
    if (!job->leads)
        bench_leave_processor(atomic_load(leaders_processor));
    return ring_barrier(team);
}

static far_status run_first_thread(struct team *team, struct bench_round *round)
{
    size_t other_threads = team->job->threads - 1;
    FAR_TRY(await(team, &team->ready, other_threads));
    FAR_TRY(sync_with_other_side(team));
    bench_start(round);
    atomic_store(&team->started, 1);
    FAR_TRY(copy_share(team, 0));
    while (atomic_load(&team->finished) < other_threads)
        (void)sched_yield();
    bench_stop(round);
    return FAR_OK;
}

far_status plain_run(const struct plain_job *job, struct bench_round *round)
{
    struct team team = {.job = job, .first_processor = sched_getcpu()};
    struct worker workers[PLAN_MAX_THREADS];
    size_t count = 1;
    int error = 0;
    for (size_t channel = 0; job->method >= PLAIN_SOCKET && channel < job->threads; channel++)
        net_use_reno(job->link->sockets[channel], job->method == PLAIN_SOCKET_RENO);
    while (count < job->threads && !error) {
        workers[count] = (struct worker){.team = &team, .channel = count};
        error = pthread_create(&workers[count].thread, NULL, run_worker, &workers[count]);
        count += !error;
    }
    record_error(&team, error ? far_fail_errno(error, "cannot start a thread")
                              : run_first_thread(&team, round));
    while (--count > 0)
        (void)pthread_join(workers[count].thread, NULL);
    far_status status = atomic_load(&team.status);
    return status == FAR_OK ? FAR_OK : FAR_FAIL(status, "%s", team.message);
}
