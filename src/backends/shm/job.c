#include "backends/shm/job.h"

#include "backends/shm/share.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/copy.h>

#include <errno.h>
#include <sys/uio.h>

enum { SPANS = 256 };

/* How far a job has got. */
struct progress {
    uint32_t segments;
    uint64_t bytes;
};

far_status far_shm_side_of_regions(far_shm_side *side, const far_region_table *table)
{
    side->packed = false;
    side->count = table->count;
    for (uint32_t i = 0; i < table->count; i++) {
        const far_region_view *view = far_region_view_of(table->regions[i]);
        if (FAR_UNLIKELY(view->kind != FAR_KIND_HOST))
            return FAR_FAIL(FAR_ERR_MISMATCH, "the region at 0x%" PRIx64 " is not host memory",
                            view->address);
        side->extents[i] = (far_extent){view->address, view->length};
    }
    return FAR_OK;
}

static inline bool place(const far_shm_side *side, uint32_t region, uint64_t offset,
                         uint64_t length, uint64_t packed_offset, uint64_t *address)
{
    if (side->packed) {
        region = 0;
        offset = packed_offset;
    }
    if (region >= side->count || !far_within(offset, length, side->extents[region].length))
        return false;
    *address = side->extents[region].address + offset;
    return true;
}

/* Turns the next segments into up to SPANS spans. */
static far_status next_spans(const far_shm_job *job, struct progress *progress, far_span *spans,
                             size_t *count)
{
    const volatile far_segment *segments = job->segments + progress->segments;
    bool inward = job->kind == FAR_CHUNK_READ;
    uint64_t bytes = progress->bytes;
    size_t wanted = far_min(job->count - progress->segments, SPANS);
    for (size_t i = 0; i < wanted; i++) {
        uint64_t length = segments[i].length;
        uint64_t local;
        uint64_t remote;
        if (FAR_UNLIKELY(!place(&job->local, segments[i].local_region, segments[i].local, length,
                                bytes, &local) ||
                         !place(&job->remote, segments[i].remote_region, segments[i].remote, length,
                                bytes, &remote)))
            return FAR_FAIL(FAR_ERR_RANGE, "a block lies outside its region");
        spans[i] = inward ? (far_span){local, remote, length} : (far_span){remote, local, length};
        bytes += length;
    }
    progress->segments += (uint32_t)wanted;
    progress->bytes = bytes;
    *count = wanted;
    return FAR_OK;
}

static far_status copy(const far_shm_job *job, bool streamed)
{
    far_span spans[SPANS];
    for (struct progress progress = {0}; progress.segments < job->count;) {
        size_t count = 0;
        FAR_TRY(next_spans(job, &progress, spans, &count));
        far_copy_spans(spans, count, streamed ? FAR_COPY_STREAMED : FAR_COPY_CACHED);
    }
    return FAR_OK;
}

far_status far_shm_job_copy(const far_shm_job *job)
{
    return copy(job, job->flags & FAR_CHUNK_LARGE);
}

/* Where the two processors share a cache, a payload is best left in that cache. Where they do not,
 * each line would first have to be taken from the other processor's cache, and streaming stores are
 * nearly twice as fast. */
far_status far_shm_job_copy_payload(const far_shm_job *job, far_shm_endpoint *endpoint)
{
    const far_shm_side *destination = job->kind == FAR_CHUNK_READ ? &job->local : &job->remote;
    if (!destination->packed || !(job->flags & FAR_CHUNK_LARGE) || job->flags & FAR_HEADER_RELAYED)
        return far_shm_job_copy(job);
    bool streamed = far_tuner_picks_second(&endpoint->fill_tuner);
    uint64_t begun_at = far_now();
    FAR_TRY(copy(job, streamed));
    far_tuner_record(&endpoint->fill_tuner, streamed, destination->extents[0].length, begun_at,
                     far_now());
    return FAR_OK;
}

/* ---- Pulling ---- */

/* Appends a piece, or merges it with the previous one. The kernel looks up and pins the pages of
 * each piece separately, so fewer pieces are faster. */
static inline void append(struct iovec *pieces, size_t *count, uint64_t address, uint64_t length)
{
    if (*count && (uintptr_t)pieces[*count - 1].iov_base + pieces[*count - 1].iov_len == address)
        pieces[*count - 1].iov_len += length;
    else
        pieces[(*count)++] = (struct iovec){far_pointer(address), length};
}

static far_status read_spans(far_shm_endpoint *endpoint, const far_span *spans, size_t count,
                             uint64_t bytes)
{
    struct iovec ours[SPANS];
    struct iovec theirs[SPANS];
    size_t our_count = 0;
    size_t their_count = 0;
    for (size_t i = 0; i < count; i++) {
        append(ours, &our_count, spans[i].to, spans[i].length);
        append(theirs, &their_count, spans[i].from, spans[i].length);
    }
    ssize_t moved = process_vm_readv(endpoint->pid, ours, our_count, theirs, their_count, 0);
    if (moved >= 0 && (uint64_t)moved == bytes)
        return FAR_OK;
    if (moved >= 0 || errno == EFAULT)
        return FAR_FAIL(FAR_ERR_INVALID,
                        "a block, here or at '%s', is registered and no longer mapped, or lies in "
                        "a device's memory that cma cannot read",
                        endpoint->name);
    if (errno == ENOMEM)
        return far_fail_errno(errno, "process_vm_readv");
    if (errno == ESRCH)
        far_shm_note_peer_vanished(endpoint);
    /* A seccomp filter was installed, a process has changed its user, or the peer's first thread
     * has exited. */
    atomic_store(&endpoint->cma_denial, FAR_DENIAL_SYSTEM);
    return FAR_FAIL(FAR_REQUEST_DENIED, "process_vm_readv is denied for '%s'", endpoint->name);
}

static far_status read_process(const far_shm_job *job, far_shm_endpoint *endpoint)
{
    far_span spans[SPANS];
    if (atomic_load_explicit(&endpoint->cma_denial, memory_order_relaxed))
        return FAR_FAIL(FAR_REQUEST_DENIED, "cma is denied for '%s'", endpoint->name);
    for (struct progress progress = {0}; progress.segments < job->count;) {
        size_t count = 0;
        uint64_t before = progress.bytes;
        FAR_TRY(next_spans(job, &progress, spans, &count));
        FAR_TRY(read_spans(endpoint, spans, count, progress.bytes - before));
    }
    return FAR_OK;
}

far_status far_sources_check(const far_shm_endpoint *endpoint,
                             const far_region_view *const *sources, uint32_t count)
{
    atomic_thread_fence(memory_order_acquire); /* pairs with far_control_close_key */
    FAR_TRY(far_shm_endpoint_check(endpoint));
    for (uint32_t i = 0; i < count; i++)
        FAR_TRY(far_shm_endpoint_check_key(endpoint, sources[i]));
    return FAR_OK;
}

far_status far_shm_job_pull(far_shm_job *job, far_shm_endpoint *endpoint, unsigned path,
                            const far_region_view *const *sources, uint32_t count)
{
    FAR_TRY(far_sources_check(endpoint, sources, count));
    far_shm_side *side = job->kind == FAR_CHUNK_READ ? &job->remote : &job->local;
    side->packed = false;
    side->count = count;
    for (uint32_t i = 0; i < count; i++) {
        side->extents[i] = (far_extent){sources[i]->address, sources[i]->length};
        if (path == FAR_PATH_MAPPED)
            FAR_TRY(far_shm_import_locate(endpoint, sources[i], &side->extents[i].address));
    }
    far_status status =
        path == FAR_PATH_MAPPED ? far_shm_job_copy(job) : read_process(job, endpoint);
    /* If the source has gone, that error explains a failed copy better than the copy's own
     * error. */
    FAR_TRY(far_sources_check(endpoint, sources, count));
    return status;
}
