#include "backends/storage/s3/body.h"

#include <farcopy/backend/array.h>

#include <string.h>

/* The least is more than libcurl hands over at a time. */
#define LEAST_WINDOW (128 * FAR_KIB)
#define LARGEST_WINDOW (512 * FAR_KIB)

/* Stages that wait for a store may take this many quarters of the staging memory. */
enum { STAGING_QUARTERS = 2 };

static far_status enter(far_s3_gates *gates, far_region *region, const char *whose)
{
    FAR_TRY(FAR_RESERVE(gates->regions, gates->capacity, gates->count + 1));
    if (far_region_enter(region) != FAR_OK)
        return FAR_FAIL(FAR_ERR_STALE, "the %s region was deregistered", whose);
    gates->regions[gates->count++] = region;
    return FAR_OK;
}

far_status far_s3_gates_enter(far_s3_gates *gates, const far_s3_piece *pieces, size_t count,
                              bool local)
{
    far_status status = FAR_OK;
    for (size_t i = 0; i < count && status == FAR_OK; i++) {
        if (i == 0 || pieces[i].remote != pieces[i - 1].remote)
            status = enter(gates, pieces[i].remote, "object's");
        if (status == FAR_OK && local && (i == 0 || pieces[i].local != pieces[i - 1].local))
            status = enter(gates, pieces[i].local, "memory's");
    }
    if (status != FAR_OK)
        far_s3_gates_leave(gates);
    return status;
}

void far_s3_gates_leave(far_s3_gates *gates)
{
    while (gates->count)
        far_region_leave(gates->regions[--gates->count]);
}

static bool is_read(const far_s3_body *body)
{
    return body->request->step == FAR_S3_GET;
}

/* Copies between the blocks and the object's bytes from `begin` to `end`, which are at `bytes`.
 * With a stage it only lists what is to be copied. The regions stay entered. */
static far_status copy_pieces(far_s3_body *body, char *bytes, uint64_t begin, uint64_t end)
{
    const far_s3_piece *pieces = body->request->pieces;
    size_t count = body->request->piece_count;
    while (body->piece < count && pieces[body->piece].offset + pieces[body->piece].length <= begin)
        body->piece++;
    size_t after = body->piece;
    while (after < count && pieces[after].offset < end)
        after++;
    FAR_TRY(far_s3_gates_enter(&body->gates, pieces + body->piece, after - body->piece, true));

    for (const far_s3_piece *piece = pieces + body->piece; piece < pieces + after; piece++) {
        const far_region_view *view = far_region_view_of(piece->local);
        uint64_t from = far_max(begin, piece->offset);
        size_t length = far_min(end, piece->offset + piece->length) - from;
        uint64_t offset = piece->local_offset + (from - piece->offset);
        if (body->stage)
            FAR_TRY(far_stage_add(body->stage, view, offset, from - begin, length));
        else if (is_read(body))
            far_copy_spans(
                &(far_span){view->address + offset, (uintptr_t)bytes + (from - begin), length}, 1,
                body->style);
        else
            memcpy(bytes + (from - begin), far_pointer(view->address + offset), length);
    }
    return FAR_OK;
}

static far_status copy_host(far_s3_body *body, char *bytes, size_t length)
{
    far_error_keep(&body->error, copy_pieces(body, bytes, body->position, body->position + length));
    far_s3_gates_leave(&body->gates);
    FAR_TRY(body->error.status);
    body->position += length;
    if (is_read(body))
        body->request->landed = body->position;
    return FAR_OK;
}

/* ---- The window on GPU memory ---- */

static void finish_copy(far_s3_body *body, far_status status)
{
    far_error_keep(&body->error, status);
    far_s3_gates_leave(&body->gates);
    body->copying = false;
    if (status == FAR_OK && is_read(body))
        body->request->landed = body->window_begin = body->window_end;
    body->copied(body);
}

static void end_copy(far_task *task)
{
    far_s3_body *body = FAR_CONTAINER(task, far_s3_body, end_copy);
    finish_copy(body, far_stage_test(body->stage));
}

static void start_copy(far_task *task)
{
    far_s3_body *body = FAR_CONTAINER(task, far_s3_body, start_copy);
    far_status status =
        copy_pieces(body, (char *)body->stage->bytes, body->window_begin, body->window_end);
    /* A window may lie wholly between two blocks, and the pipeline ends no copy of nothing. */
    if (status != FAR_OK || !body->gates.count) {
        far_stage_forget(body->stage);
        finish_copy(body, status);
    } else if (is_read(body)) {
        far_stage_scatter(body->stage);
    } else {
        far_stage_gather(body->stage);
    }
}

/* The copy starts from the loop, since the pipeline takes locks. */
static far_status copy_window(far_s3_body *body)
{
    body->copying = true;
    far_loop_defer(body->loop, &body->start_copy, 0);
    return FAR_PENDING;
}

static far_status acquire_stage(far_s3_body *body)
{
    uint64_t rest = body->request->end - body->position;
    far_stage *stage;
    FAR_TRY(far_stage_acquire(body->staging, far_min(rest, LEAST_WINDOW),
                              far_min(rest, LARGEST_WINDOW), &stage));
    if (!far_stage_may_hold_for_peer(stage, STAGING_QUARTERS)) {
        far_stage_release(stage);
        return FAR_PENDING;
    }
    body->start_copy.run = start_copy;
    body->end_copy.run = end_copy;
    stage->loop = body->loop;
    stage->task = &body->end_copy;
    body->stage = stage;
    return FAR_OK;
}

/* ---- An attempt ---- */

far_status far_s3_body_open(far_s3_body *body, const far_s3_job *job, far_s3_request *request)
{
    body->style = job->large ? FAR_COPY_STREAMED : FAR_COPY_CACHED;
    body->request = request;
    body->position = is_read(body) ? request->landed : request->begin;
    body->window_begin = body->window_end = body->position;
    body->piece = 0;
    body->error.status = FAR_OK;
    return job->gpu && body->position < request->end ? acquire_stage(body) : FAR_OK;
}

far_status far_s3_body_store(far_s3_body *body, const char *bytes, size_t length)
{
    FAR_TRY(body->copying ? FAR_PENDING : body->error.status);
    if (!body->stage)
        return copy_host(body, (char *)bytes, length);
    uint64_t used = body->window_end - body->window_begin;
    if (length > body->stage->capacity) {
        far_error_keep(&body->error,
                       FAR_FAIL(FAR_ERR_LIMIT, "libcurl gave %zu bytes at once", length));
        return FAR_ERR_LIMIT;
    }
    if (used + length > body->stage->capacity)
        return copy_window(body);
    memcpy(body->stage->bytes + used, bytes, length);
    body->window_end = body->position += length;
    return FAR_OK;
}

far_status far_s3_body_load(far_s3_body *body, char *bytes, size_t *length)
{
    FAR_TRY(body->copying ? FAR_PENDING : body->error.status);
    *length = far_min(*length, body->request->end - body->position);
    if (!*length)
        return FAR_OK;
    if (!body->stage)
        return copy_host(body, bytes, *length);
    if (body->position == body->window_end) {
        body->window_begin = body->position;
        body->window_end = far_min(body->position + body->stage->capacity, body->request->end);
        return copy_window(body);
    }
    *length = far_min(*length, body->window_end - body->position);
    memcpy(bytes, body->stage->bytes + (body->position - body->window_begin), *length);
    body->position += *length;
    return FAR_OK;
}

bool far_s3_body_close(far_s3_body *body, bool wanted)
{
    if (!body->stage)
        return true;
    if (!body->copying && wanted && is_read(body) && body->error.status == FAR_OK &&
        body->window_end > body->window_begin)
        copy_window(body);
    if (body->copying)
        return false;
    far_stage_release(body->stage);
    body->stage = NULL;
    return true;
}
