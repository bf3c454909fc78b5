#include "backends/tcp/payload.h"

enum {
    /* Below this mean size, copying pieces through the buffer with prefetches is faster than the
     * kernel's walk over them, which misses the cache at each. */
    PACK_BELOW = 2048,
    PREFETCH_PIECES = 8,
    PREFETCH_BYTES = 512,
    WARM_BYTES = 256,
    /* A GPU copy covers at least this much, so that its start-up is paid seldom, and the first
     * covers no more, so that the socket soon has work. */
    SLICE = 128 * 1024,
};

static struct iovec *pieces_of(far_tcp_payload *payload)
{
    return payload->slots + 1;
}

void far_tcp_payload_begin(far_tcp_payload *payload, far_session *session)
{
    payload->session = session;
    payload->regions.count = 0;
    payload->bytes = payload->moved = payload->copied = payload->started = 0;
    payload->count = payload->next = 0;
    payload->discarding = payload->warm = false;
}

void far_tcp_payload_set(far_tcp_payload *payload, const void *bytes, size_t length)
{
    far_tcp_payload_begin(payload, NULL);
    *pieces_of(payload) = (struct iovec){(void *)bytes, length};
    payload->count = length > 0;
    payload->bytes = length;
    payload->discarding = !bytes;
}

static far_status enter(far_tcp_payload *payload)
{
    if (payload->session)
        FAR_TRY(far_session_enter(payload->session));
    far_status status = far_regions_enter(&payload->regions);
    if (status != FAR_OK && payload->session)
        far_session_leave(payload->session);
    return status;
}

static void leave(far_tcp_payload *payload)
{
    far_regions_leave(&payload->regions);
    if (payload->session)
        far_session_leave(payload->session);
}

/* ---- Host memory --------------------------------------------------------------------------- */

static bool is_packed(const far_tcp_payload *payload)
{
    return payload->bytes < (size_t)payload->count * PACK_BELOW;
}

static void advance(far_tcp_payload *payload, size_t bytes)
{
    payload->moved += bytes;
    while (bytes > 0) {
        struct iovec *piece = &pieces_of(payload)[payload->next];
        size_t part = far_min(bytes, piece->iov_len);
        piece->iov_base = (char *)piece->iov_base + part;
        piece->iov_len -= part;
        payload->next += piece->iov_len == 0;
        bytes -= part;
    }
}

/* Copies between the next pieces and up to `room` bytes at `buffer`. Returns how many. */
static inline size_t copy_pieces(far_tcp_payload *payload, uint8_t *buffer, size_t room, bool out)
{
    const struct iovec *pieces = pieces_of(payload);
    size_t done = 0;
    for (size_t i = payload->next; i < payload->count && done < room; i++) {
        if (i + PREFETCH_PIECES < payload->count) {
            const struct iovec *ahead = &pieces[i + PREFETCH_PIECES];
            size_t length = far_min(ahead->iov_len, PREFETCH_BYTES);
            for (size_t at = 0; at < length; at += FAR_CACHE_LINE)
                __builtin_prefetch((const char *)ahead->iov_base + at);
        }
        size_t part = far_min(pieces[i].iov_len, room - done);
        if (out)
            memcpy(buffer + done, pieces[i].iov_base, part);
        else
            memcpy(pieces[i].iov_base, buffer + done, part);
        done += part;
    }
    advance(payload, done);
    return done;
}

/* The kernel copies one piece after the other, and would wait for each one's page table and first
 * lines in turn. Asked for together they arrive together: a fifth faster with blocks of 4 KiB. */
static void warm(far_tcp_payload *payload)
{
    if (payload->warm)
        return;
    payload->warm = true;
    for (size_t i = payload->next; i < payload->count; i++)
        for (size_t at = 0; at < WARM_BYTES; at += FAR_CACHE_LINE)
            __builtin_prefetch((const char *)pieces_of(payload)[i].iov_base + at, 0, 2);
}

static far_status send_host(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    far_tcp_buffer *out = &conduit->out;
    while (payload->moved < payload->bytes) {
        if (is_packed(payload)) {
            if (out->end == conduit->capacity)
                FAR_TRY(far_tcp_conduit_flush(conduit));
            out->end +=
                copy_pieces(payload, out->bytes + out->end, conduit->capacity - out->end, true);
            continue;
        }
        size_t moved;
        warm(payload);
        FAR_TRY(far_tcp_conduit_send(conduit, pieces_of(payload) + payload->next,
                                     payload->count - payload->next, &moved));
        advance(payload, moved);
    }
    return FAR_OK;
}

static far_status receive_host(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    far_tcp_buffer *in = &conduit->in;
    while (payload->moved < payload->bytes) {
        if (far_tcp_buffered(in) > 0) {
            in->start += copy_pieces(payload, in->bytes + in->start, far_tcp_buffered(in), false);
        } else if (is_packed(payload)) {
            FAR_TRY(far_tcp_conduit_refill(conduit));
        } else {
            size_t moved;
            warm(payload);
            FAR_TRY(far_tcp_conduit_receive(conduit, pieces_of(payload) + payload->next,
                                            payload->count - payload->next, &moved));
            advance(payload, moved);
        }
    }
    return FAR_OK;
}

static far_status discard(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    while (payload->moved < payload->bytes) {
        if (far_tcp_buffered(&conduit->in) == 0)
            FAR_TRY(far_tcp_conduit_refill(conduit));
        size_t part = far_min(far_tcp_buffered(&conduit->in), payload->bytes - payload->moved);
        conduit->in.start += part;
        payload->moved += part;
    }
    return FAR_OK;
}

/* ---- GPU memory: the socket works on one part of the stage while the GPU works on another --- */

static bool is_on_gpu(const far_tcp_payload *payload)
{
    return payload->regions.count > 0 &&
           far_region_view_of(payload->regions.regions[0])->kind == FAR_KIND_GPU;
}

static far_status take_stage(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    if (payload->stage)
        return FAR_OK;
    far_status status = far_stage_acquire(payload->stages->pool, &payload->stage);
    conduit->polling |= status == FAR_PENDING;
    FAR_TRY(status);
    payload->stages->held++;
    payload->copied = payload->started = payload->moved;
    if (payload->stage->capacity < payload->bytes)
        return FAR_FAIL(FAR_ERR_LIMIT, "staging_memory is too small for the tcp path");
    return FAR_OK;
}

static void return_stage(far_tcp_payload *payload)
{
    if (!payload->stage)
        return;
    far_stage_release(payload->stage);
    payload->stage = NULL;
    payload->stages->held--;
    if (payload->copying)
        leave(payload);
    payload->copying = false;
}

/* While they are scarce nobody keeps a stage to wait for a peer, which could starve other peers or
 * even this connection's other end. */
static bool stages_are_scarce(const far_tcp_payload *payload)
{
    return 2 * payload->stages->held > far_staging_stages(payload->stages->pool);
}

static far_status add_pieces(far_tcp_payload *payload, size_t end)
{
    size_t position = 0;
    for (size_t i = 0; i < payload->count && position < end; i++) {
        const struct iovec *piece = &pieces_of(payload)[i];
        size_t from = far_max(position, payload->started);
        size_t to = far_min(position + piece->iov_len, end);
        if (from < to) {
            const far_region_view *view =
                far_region_view_of(payload->regions.regions[payload->region_of[i]]);
            uint64_t offset = (uintptr_t)piece->iov_base - view->address + (from - position);
            FAR_TRY(far_stage_add(payload->stage, view, offset, from, to - from));
        }
        position += piece->iov_len;
    }
    return FAR_OK;
}

static far_status start_copy(far_tcp_payload *payload, size_t end, far_status (*copy)(far_stage *))
{
    FAR_TRY(enter(payload));
    far_status status = add_pieces(payload, end);
    if (status == FAR_OK)
        status = copy(payload->stage);
    if (status != FAR_OK) {
        leave(payload);
        return status;
    }
    payload->copying = true;
    payload->started = end;
    return FAR_OK;
}

/* Gives FAR_OK too while the copy runs. */
static far_status test_copy(far_tcp_payload *payload)
{
    far_status status = payload->copying ? far_stage_test(payload->stage) : FAR_PENDING;
    if (status == FAR_PENDING)
        return FAR_OK;
    leave(payload);
    payload->copying = false;
    payload->copied = payload->started;
    return status;
}

static far_status pause_staged(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    if (payload->copying)
        conduit->polling = true;
    else if (stages_are_scarce(payload))
        return_stage(payload);
    return FAR_PENDING;
}

static far_status send_staged(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    FAR_TRY(take_stage(payload, conduit));
    while (payload->moved < payload->bytes) {
        FAR_TRY(test_copy(payload));
        if (!payload->copying && payload->started < payload->bytes) {
            bool idle = payload->started == payload->moved;
            size_t end = idle ? far_min(payload->started + SLICE, payload->bytes) : payload->bytes;
            FAR_TRY(start_copy(payload, end, far_stage_gather));
            continue;
        }
        if (payload->moved == payload->copied)
            return pause_staged(payload, conduit);
        size_t moved;
        struct iovec ready[2] = {
            [1] = {payload->stage->bytes + payload->moved, payload->copied - payload->moved}};
        far_status status = far_tcp_conduit_send(conduit, &ready[1], 1, &moved);
        if (status != FAR_OK)
            return status == FAR_PENDING ? pause_staged(payload, conduit) : status;
        payload->moved += moved;
    }
    return_stage(payload);
    return FAR_OK;
}

static far_status fill_stage(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    far_tcp_buffer *in = &conduit->in;
    size_t left = payload->bytes - payload->moved;
    struct iovec room[2] = {{payload->stage->bytes + payload->moved, left}};
    size_t moved = far_min(far_tcp_buffered(in), left);
    if (left == 0)
        return FAR_PENDING;
    if (moved > 0) {
        memcpy(room->iov_base, in->bytes + in->start, moved);
        in->start += moved;
    } else {
        /* The last slice is short, since nothing overlaps with its copy. */
        room->iov_len = left > SLICE ? left - SLICE : left;
        FAR_TRY(far_tcp_conduit_receive(conduit, room, 1, &moved));
    }
    payload->moved += moved;
    return FAR_OK;
}

static far_status receive_staged(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    FAR_TRY(take_stage(payload, conduit));
    for (;;) {
        far_status filled = fill_stage(payload, conduit);
        if (filled != FAR_OK && filled != FAR_PENDING)
            return filled;
        FAR_TRY(test_copy(payload));
        if (payload->copied == payload->bytes)
            break;
        size_t fresh = payload->moved - payload->started;
        bool due = fresh >= SLICE || payload->moved == payload->bytes ||
                   (filled == FAR_PENDING && stages_are_scarce(payload));
        if (!payload->copying && fresh > 0 && due)
            FAR_TRY(start_copy(payload, payload->moved, far_stage_scatter));
        else if (filled == FAR_PENDING && (payload->copying || fresh == 0))
            return pause_staged(payload, conduit);
        else if (filled == FAR_PENDING)
            return FAR_PENDING;
    }
    return_stage(payload);
    return FAR_OK;
}

/* ---- Either -------------------------------------------------------------------------------- */

static far_status step(far_tcp_payload *payload, far_tcp_conduit *conduit,
                       far_status (*move)(far_tcp_payload *, far_tcp_conduit *))
{
    FAR_TRY(enter(payload));
    far_status status = move(payload, conduit);
    leave(payload);
    return status;
}

far_status far_tcp_payload_send(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    return is_on_gpu(payload) ? send_staged(payload, conduit) : step(payload, conduit, send_host);
}

far_status far_tcp_payload_receive(far_tcp_payload *payload, far_tcp_conduit *conduit)
{
    if (payload->discarding)
        return discard(payload, conduit);
    return is_on_gpu(payload) ? receive_staged(payload, conduit)
                              : step(payload, conduit, receive_host);
}

far_status far_tcp_payload_flush(const far_tcp_payload *unfinished, far_tcp_conduit *conduit)
{
    if (unfinished && unfinished->moved == 0 && unfinished->copying)
        return far_channel_flush(&conduit->channel);
    return far_tcp_conduit_flush(conduit);
}

void far_tcp_payload_detach(far_tcp_payload *payload)
{
    return_stage(payload);
    payload->discarding = true;
}
