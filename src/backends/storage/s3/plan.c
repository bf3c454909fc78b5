/* Cuts a transfer or a query into requests. */
#include "backends/storage/s3/job.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/storage.h>
#include <farcopy/backend/whole_chunk.h>

#include <stdlib.h>

/* Reading this many bytes that nobody wants takes about as long as another request. */
#define LARGEST_GAP (256 * FAR_KIB)

enum { LEAST_PARALLEL = 4 };

/* These are S3's limits. */
#define LEAST_PART (5 * FAR_MIB)
#define LARGEST_PART (5 * FAR_GIB)
#define MOST_PARTS 10000

typedef struct planner {
    far_s3_job *job;
    uint64_t part_bytes;
    size_t object_capacity;
    size_t range_capacity;
    far_table objects; /* by the hash of its name, or the next free number: 1 + an object's index */
} planner;

static far_status create_job(far_s3_job **job)
{
    far_s3_job *made = *job = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a transfer of objects");
    made->refs = 1;
    far_dlist_init(&made->queue);
    far_dlist_init(&made->node);
    far_dlist_init(&made->ready_node);
    return FAR_OK;
}

/* ---- Pieces ---- */

static far_status find_object(planner *self, far_s3_name *name, uint32_t *index)
{
    far_s3_job *job = self->job;
    uint64_t slot = name->hash;
    for (uintptr_t known; (known = (uintptr_t)far_table_get(&self->objects, slot)); slot++) {
        *index = (uint32_t)(known - 1);
        if (job->objects[*index].name->bucket == name->bucket &&
            far_s3_name_equals(job->objects[*index].name, name))
            return FAR_OK;
    }
    FAR_TRY(FAR_RESERVE(job->objects, self->object_capacity, job->object_count + 1));
    FAR_TRY(far_table_put(&self->objects, slot, far_pointer(job->object_count + 1)));
    far_refs_hold(&name->refs);
    *index = (uint32_t)job->object_count;
    job->objects[job->object_count++] = (far_s3_object){.name = name};
    return FAR_OK;
}

static far_status find_object_of(planner *self, far_region *region, uint32_t *index)
{
    if (far_region_enter(region) != FAR_OK)
        return FAR_FAIL(FAR_ERR_STALE, "the object's region was deregistered");
    far_status status = find_object(self, far_storage_record(region), index);
    far_region_leave(region);
    return status;
}

static int by_place(const void *one, const void *other)
{
    const far_s3_piece *first = one;
    const far_s3_piece *second = other;
    if (first->object != second->object)
        return first->object > second->object ? 1 : -1;
    if (first->offset != second->offset)
        return first->offset > second->offset ? 1 : -1;
    return (first->length > second->length) - (first->length < second->length);
}

static far_status collect_pieces(planner *self)
{
    far_s3_job *job = self->job;
    job->pieces = malloc(job->chunk->blocks * sizeof *job->pieces);
    if (!job->pieces)
        return FAR_FAIL_MEMORY("a transfer of objects");
    const far_s3_piece *last = NULL;
    bool sorted = true;
    far_block_pair pair;
    for (uint32_t block = 0; far_chunk_block(job->chunk, block, &pair); block++) {
        if (!pair.length)
            continue;
        far_s3_piece *piece = &job->pieces[job->piece_count++];
        uint64_t offset = far_region_view_of(pair.remote)->address + pair.remote_offset;
        *piece = (far_s3_piece){pair.local,
                                pair.remote,
                                pair.local_offset,
                                offset,
                                pair.length,
                                block,
                                .object = last ? last->object : 0};
        if (!last || last->remote != pair.remote)
            FAR_TRY(find_object_of(self, pair.remote, &piece->object));
        job->gpu = far_region_view_of(pair.local)->kind == FAR_KIND_GPU;
        sorted = sorted && (!last || by_place(last, piece) <= 0);
        last = piece;
    }
    if (!sorted)
        qsort(job->pieces, job->piece_count, sizeof *job->pieces, by_place);
    for (size_t i = job->piece_count; i-- > 0;) {
        far_s3_object *object = &job->objects[job->pieces[i].object];
        object->pieces = &job->pieces[i];
        object->piece_count++;
    }
    return FAR_OK;
}

static uint64_t end_of(const far_s3_piece *piece)
{
    return piece->offset + piece->length;
}

/* ---- Requests ---- */

/* Cuts the bytes from the first piece to the last into ranges of `size`, and a shorter last one. */
static far_status cut(planner *self, far_s3_object *object, far_s3_step step, far_s3_piece *first,
                      far_s3_piece *last, uint64_t size)
{
    far_s3_job *job = self->job;
    far_s3_piece *after = first;
    for (uint64_t begin = first->offset; begin < end_of(last); begin += size) {
        uint64_t end = far_min(begin + size, end_of(last));
        while (end_of(first) <= begin)
            first++;
        while (after <= last && after->offset < end)
            after++;
        FAR_TRY(FAR_RESERVE(job->ranges, self->range_capacity, job->range_count + 1));
        job->ranges[job->range_count++] = (far_s3_request){
            {0}, object, step, begin, end, first, (size_t)(after - first), .landed = begin};
        object->range_count++;
    }
    return FAR_OK;
}

/* Returns a size, of about `wanted` or less, that cuts `bytes` into even parts. */
static uint64_t even_size(uint64_t bytes, uint64_t wanted)
{
    uint64_t count = (bytes - 1) / wanted + 1;
    return (bytes - 1) / count + 1;
}

static far_status plan_read(planner *self, far_s3_object *object)
{
    far_s3_piece *end = object->pieces + object->piece_count;
    for (far_s3_piece *first = object->pieces, *last; first < end; first = last + 1) {
        last = first;
        while (last + 1 < end && last[1].offset <= end_of(last) + LARGEST_GAP &&
               end_of(last + 1) >= end_of(last))
            last++;
        uint64_t bytes = end_of(last) - first->offset;
        /* A block that reaches far past any object's end must not take long to fail. */
        uint64_t wanted = far_max(self->part_bytes, bytes / MOST_PARTS);
        FAR_TRY(cut(self, object, FAR_S3_GET, first, last, even_size(bytes, wanted)));
    }
    return FAR_OK;
}

/* Checks that the pieces leave no gap. Where they overlap, the later one gives way. */
static far_status tile(far_s3_object *object, uint64_t *size)
{
    *size = 0;
    for (far_s3_piece *piece = object->pieces; piece < object->pieces + object->piece_count;
         piece++) {
        if (piece->offset > *size)
            return FAR_FAIL(FAR_ERR_INVALID,
                            "cannot write at offset %" PRIu64
                            ": a write replaces the whole object, "
                            "and no block has its byte %" PRIu64,
                            piece->offset, *size);
        uint64_t covered = far_min(*size - piece->offset, piece->length);
        piece->local_offset += covered;
        piece->length -= covered;
        piece->offset = *size;
        *size += piece->length;
    }
    if (*size > MOST_PARTS * LARGEST_PART)
        return FAR_FAIL(FAR_ERR_LIMIT, "an object has at most %d parts of 5 GiB", MOST_PARTS);
    return FAR_OK;
}

static far_status plan_write(planner *self, far_s3_object *object)
{
    uint64_t size;
    far_status status = tile(object, &size);
    if (status != FAR_OK) {
        far_s3_request_fail(&object->control, status);
        far_s3_request_fail_object(&object->control);
        return FAR_OK;
    }
    far_s3_piece *last = object->pieces + object->piece_count - 1;
    /* Parts cost two more round trips, and a store joins them at a price. */
    if (size < far_min(2 * self->part_bytes, LARGEST_PART))
        return cut(self, object, FAR_S3_PUT, object->pieces, last, size);
    uint64_t part = far_max(even_size(size, self->part_bytes), (size - 1) / MOST_PARTS + 1);
    return cut(self, object, FAR_S3_PART, object->pieces, last, far_max(part, LEAST_PART));
}

static void queue_first_requests(far_s3_job *job)
{
    far_s3_request *ranges = job->ranges;
    for (far_s3_object *object = job->objects; object < job->objects + job->object_count;
         object++) {
        if (!object->range_count)
            continue;
        object->ranges = ranges;
        ranges += object->range_count;
        if (object->ranges->step == FAR_S3_PART)
            far_s3_job_enqueue(job, &object->control);
        else
            for (size_t i = 0; i < object->range_count; i++)
                far_s3_job_enqueue(job, &object->ranges[i]);
    }
}

static far_status plan_transfer(planner *self)
{
    far_s3_job *job = self->job;
    FAR_TRY(collect_pieces(self));
    for (far_s3_object *object = job->objects; object < job->objects + job->object_count;
         object++) {
        object->control = (far_s3_request){.object = object, .step = FAR_S3_CREATE};
        FAR_TRY(job->writes ? plan_write(self, object) : plan_read(self, object));
    }
    queue_first_requests(job);
    return FAR_OK;
}

far_status far_s3_plan_transfer(far_chunk *chunk, uint64_t part_bytes, far_s3_job **job)
{
    /* Large parts cost a store less, but a short transfer needs several to run in parallel. */
    planner self = {
        .part_bytes = far_min(far_max(chunk->bytes / LEAST_PARALLEL, part_bytes / 2), part_bytes)};
    FAR_TRY(create_job(job));
    self.job = *job;
    self.job->chunk = chunk;
    self.job->large = chunk->flags & FAR_CHUNK_LARGE;
    self.job->writes = chunk->kind == FAR_CHUNK_WRITE;
    far_status status = plan_transfer(&self);
    far_table_clear(&self.objects);
    return status;
}

far_status far_s3_plan_query(far_bucket *bucket, const char *const *keys, size_t count,
                             far_s3_job **job)
{
    FAR_TRY(create_job(job));
    far_s3_job *query = *job;
    query->objects = calloc(count, sizeof *query->objects);
    if (!query->objects)
        return FAR_FAIL_MEMORY("a query");
    for (; query->object_count < count; query->object_count++) {
        far_s3_object *object = &query->objects[query->object_count];
        const char *key = keys[query->object_count];
        far_status status = key ? far_s3_name_create(bucket, key, &object->name)
                                : far_fail(FAR_ERR_INVALID, "it is null");
        if (status != FAR_OK)
            return FAR_FAIL(status, "key %zu: %s", query->object_count, far_last_error());
        object->control = (far_s3_request){.object = object, .step = FAR_S3_HEAD};
        far_s3_job_enqueue(query, &object->control);
    }
    return FAR_OK;
}
