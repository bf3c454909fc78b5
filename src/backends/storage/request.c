#include "backends/storage/request.h"

#include "backends/storage/table.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* A range shorter than this is cheaper to copy through the bounce buffer than to give its own
 * request. */
#define LEAST_DIRECT_BYTES (64 * FAR_KIB)
#define LEAST_SPREAD FAR_MIB

enum { MOST_RETRIES = 1000 };

static uint64_t round_down(uint64_t value, uint64_t unit)
{
    return value & ~(unit - 1); /* Every unit here is a power of two. */
}

/* Fills the request's parts with the memory of the next segments that are contiguous in the file.
 * Returns their length, which is at most `limit`. */
static uint64_t collect(far_storage_request *request, const far_storage_job *job, uint64_t limit)
{
    uint64_t length = 0;
    uint64_t within = job->within;
    request->part_count = 0;
    for (uint32_t i = job->segment; i < job->count && length < limit; i++, within = 0) {
        const far_segment *segment = &job->segments[i];
        if (length && (request->part_count == request->rules->most_parts ||
                       far_storage_job_file_offset(job, segment) != request->start + length ||
                       far_file_of(far_storage_job_file_region(job, segment)) != request->file))
            break;
        uint64_t bytes = far_min(segment->length - within, limit - length);
        uint8_t *memory = job->pieces[i].memory + within;
        struct iovec *part = &request->parts[request->part_count];
        if (length && (uint8_t *)part[-1].iov_base + part[-1].iov_len == memory) {
            part[-1].iov_len += bytes;
        } else {
            *part = (struct iovec){memory, bytes};
            request->part_count++;
        }
        length += bytes;
    }
    return length;
}

/* Returns how many of the request's leading bytes O_DIRECT can move without a bounce buffer. */
static uint64_t aligned_bytes(const far_storage_request *request)
{
    uint64_t bytes = 0;
    for (unsigned i = 0; i < request->part_count; i++) {
        const struct iovec *part = &request->parts[i];
        if ((uintptr_t)part->iov_base & (request->file->memory_alignment - 1))
            break;
        uint64_t whole = round_down(part->iov_len, request->file->sector);
        bytes += whole;
        if (whole != part->iov_len)
            break;
    }
    return bytes;
}

static bool needs_alignment(const far_storage_request *request)
{
    return request->file->direct &&
           !(request->rules->vendor &&
             far_region_view_of(request->memory_region)->kind == FAR_KIND_GPU);
}

/* shape_read and shape_write choose the request's form, and return how many of the `length` bytes
 * the request takes. */
static uint64_t shape_read(far_storage_request *request, uint64_t length)
{
    const far_file *file = request->file;
    if (!needs_alignment(request))
        return length;
    uint64_t into_sector = request->start & (file->sector - 1);
    uint64_t aligned = into_sector ? 0 : aligned_bytes(request);
    if (aligned == length || aligned >= LEAST_DIRECT_BYTES)
        return aligned;

    request->form = FAR_FORM_BOUNCED;
    uint64_t head = file->sector - into_sector;
    const struct iovec *first = request->parts;
    if (into_sector && first->iov_len >= head + LEAST_DIRECT_BYTES &&
        !(((uintptr_t)first->iov_base + head) & (file->memory_alignment - 1)))
        return head; /* The bytes after the head need no bounce buffer. */
    return far_min(length, request->rules->bounce_bytes - into_sector);
}

static uint64_t shape_write(far_storage_request *request, uint64_t length)
{
    const far_file *file = request->file;
    if (!file->direct && !request->rules->vendor)
        return length;
    uint64_t into_page = request->start & (file->page - 1);
    if (into_page || length < file->page) {
        request->form = FAR_FORM_EDGE;
        return far_min(length, file->page - into_page);
    }
    length = round_down(length, file->page);
    uint64_t aligned =
        needs_alignment(request) ? round_down(aligned_bytes(request), file->page) : length;
    if (aligned == length || aligned >= LEAST_DIRECT_BYTES)
        return aligned;
    request->form = FAR_FORM_BOUNCED;
    return far_min(length, request->rules->bounce_bytes);
}

static void trim_parts(far_storage_request *request)
{
    uint64_t left = request->length;
    unsigned last = 0;
    while (left > request->parts[last].iov_len)
        left -= request->parts[last++].iov_len;
    request->parts[last].iov_len = left;
    request->part_count = last + 1;
}

static void consume(far_storage_job *job, uint64_t length)
{
    job->position += length;
    job->within += length;
    while (job->segment < job->count && job->within >= job->segments[job->segment].length)
        job->within -= job->segments[job->segment++].length;
}

bool far_storage_request_next(far_storage_request *request, far_storage_job *job)
{
    const far_segment *segment = &job->segments[job->segment];
    const far_storage_request_rules *rules = request->rules;
    request->job = job;
    request->file = far_file_of(far_storage_job_file_region(job, segment));
    request->memory_region = far_storage_job_memory_region(job, segment);
    request->write = job->chunk->kind == FAR_CHUNK_WRITE;
    request->position = job->position;
    request->start = far_storage_job_file_offset(job, segment) + job->within;
    request->form = FAR_FORM_PLAIN;
    request->moved = request->retries = 0;
    request->error = 0;
    request->cause = NULL;
    request->entered = request->blocking = request->cancelled = request->refused = false;
    request->fetching = atomic_load_explicit(&request->file->was_parked, memory_order_relaxed);

    uint64_t share = far_round_up((job->chunk->bytes - 1) / rules->spread + 1, LEAST_SPREAD);
    uint64_t limit = round_down(far_min(share, rules->most_bytes), request->file->page);
    uint64_t length = collect(request, job, far_max(limit, request->file->page));
    request->length = request->write ? shape_write(request, length) : shape_read(request, length);
    trim_parts(request);
    request->offset = request->start;
    request->vectors = request->parts;
    request->vector_count = request->part_count;

    consume(job, request->length);
    job->requests++;
    return job->segment < job->count;
}

/* Returns how many bytes a bounced read fetches ahead of the requested range. */
static uint64_t bounce_prefix(const far_storage_request *request)
{
    return request->form == FAR_FORM_BOUNCED ? request->start & (request->file->sector - 1) : 0;
}

static uint64_t bytes_done(const far_storage_request *request)
{
    uint64_t skipped = bounce_prefix(request);
    return far_min(far_max(request->moved, skipped) - skipped, request->length);
}

static void copy_parts(const far_storage_request *request, uint64_t length)
{
    uint8_t *bounce = request->bounce + bounce_prefix(request);
    for (const struct iovec *part = request->parts; length; part++) {
        size_t bytes = far_min(part->iov_len, length);
        if (request->write)
            memcpy(bounce, part->iov_base, bytes);
        else
            memcpy(part->iov_base, bounce, bytes);
        bounce += bytes;
        length -= bytes;
    }
}

static bool begin_bounce(far_storage_request *request)
{
    if (!request->bounce)
        request->bounce = aligned_alloc(LEAST_DIRECT_BYTES, request->rules->bounce_bytes);
    if (!request->bounce) {
        request->error = ENOMEM;
        return false;
    }
    request->offset -= bounce_prefix(request);
    request->bounce_vector.iov_base = request->bounce;
    request->bounce_vector.iov_len =
        far_round_up(bounce_prefix(request) + request->length, request->file->sector);
    request->vectors = &request->bounce_vector;
    request->vector_count = 1;
    if (request->write)
        copy_parts(request, request->length);
    return true;
}

bool far_storage_request_begin(far_storage_request *request)
{
    request->error = far_file_enter(request->file);
    request->entered = !request->error;
    if (!request->entered)
        return false;
    request->descriptor = request->file->descriptor;
    if (request->form == FAR_FORM_BOUNCED)
        return begin_bounce(request);
    if (request->form == FAR_FORM_EDGE)
        request->descriptor = far_file_cached_descriptor(request->file);
    if (request->descriptor >= 0)
        return true;
    request->error = -request->descriptor;
    request->cause = "an unaligned write needs the file opened again through /proc/self/fd";
    return false;
}

/* Advances the request past `bytes`. Returns false if a direct read has stopped within a sector,
 * because a retry could only find the end of the file again. */
static bool skip_moved(far_storage_request *request, uint64_t bytes)
{
    request->offset += bytes;
    for (; bytes >= request->vectors->iov_len; request->vector_count--)
        bytes -= request->vectors++->iov_len;
    request->vectors->iov_base = (uint8_t *)request->vectors->iov_base + bytes;
    request->vectors->iov_len -= bytes;
    return request->write || !needs_alignment(request) ||
           !(request->offset & (request->file->sector - 1));
}

bool far_storage_request_advance(far_storage_request *request, int64_t result)
{
    if ((result == -EINTR || result == -EAGAIN) && request->retries++ < MOST_RETRIES)
        return false;
    if (result < 0)
        request->error = (int)-result;
    if (result > 0) {
        request->moved += (uint64_t)result;
        if (bytes_done(request) < request->length && skip_moved(request, (uint64_t)result))
            return false;
    }
    if (request->form == FAR_FORM_BOUNCED && !request->write)
        copy_parts(request, bytes_done(request));
    return true;
}

void far_storage_request_perform(far_storage_request *request)
{
    ssize_t result;
    do {
        result =
            (request->write ? pwritev : preadv)(request->descriptor, request->vectors,
                                                (int)request->vector_count, (off_t)request->offset);
    } while (!far_storage_request_advance(request, result < 0 ? -errno : result));
}

static far_status explain(const far_storage_request *request, uint64_t offset)
{
    const char *verb = request->write ? "write" : "read";
    const char *cause = request->cause;
    if (request->error == EBADF)
        cause = request->write ? "it is not open for writing" : "it is not open for reading";
    else if (!cause && !request->error)
        cause = request->write ? "it takes no more bytes" : "that is past the end of the file";

    char name[FAR_MESSAGE_BYTES / 2];
    far_file_name(request->file, name, sizeof name);
    (void)far_fail(FAR_ERR_IO, "cannot %s %s at offset %" PRIu64 "%s%s", verb, name, offset,
                   cause ? ": " : "", cause ? cause : "");
    if (!request->error)
        return FAR_ERR_IO;
    if (request->error == EBADF)
        return FAR_ERR_PERMISSION;
    far_status status = far_fail_errno(request->error, "%s", far_last_error());
    return status == FAR_ERR_SYSTEM || status == FAR_ERR_NOT_FOUND ? FAR_ERR_IO : status;
}

void far_storage_request_report(const far_storage_request *request)
{
    far_storage_job *job = request->job;
    uint64_t done = bytes_done(request);
    job->requests--;
    if (request->write && (job->chunk->flags & FAR_CHUNK_DURABLE))
        atomic_fetch_add(&request->file->durable_writes, 1);
    if (done < request->length) {
        if (request->refused)
            job->reroute = true;
        else if (request->cancelled)
            job->status = FAR_ERR_CANCELLED;
        else
            far_storage_job_fail(job, request->position + done, request->length - done,
                                 explain(request, request->start + done));
    }
    if (request->entered)
        far_file_leave(request->file);
}
