#include "net/payload.h"

#include <stdlib.h>

enum {
    /* Below this mean size, copying pieces through the buffer with prefetches is faster than the
     * kernel's walk over them, which misses the cache at each piece. */
    PACK_BELOW = 2048,
    PREFETCH_PIECES = 8,
    PREFETCH_BYTES = 512,
    WARM_BYTES = 256,
    LEAST_STAGE = 128 * 1024,
    LINGERING_QUARTERS = 2,
};

static struct iovec *pieces_of(far_net_payload *payload)
{
    return payload->slots + 1;
}

void far_net_payload_begin(far_net_payload *payload, far_session *session)
{
    payload->session = session;
    payload->regions.count = 0;
    payload->bytes = payload->moved = payload->begin = payload->end = 0;
    payload->count = payload->next = 0;
    payload->discarding = payload->warm = false;
}

void far_net_payload_set(far_net_payload *payload, const void *bytes, size_t length)
{
    far_net_payload_begin(payload, NULL);
    *pieces_of(payload) = (struct iovec){(void *)bytes, length};
    payload->count = length > 0;
    payload->bytes = length;
    payload->discarding = !bytes;
}

static far_status enter(far_net_payload *payload)
{
    if (payload->session)
        FAR_TRY(far_session_enter(payload->session));
    far_status status = far_regions_enter(&payload->regions);
    if (status != FAR_OK && payload->session)
        far_session_leave(payload->session);
    return status;
}

static void leave(far_net_payload *payload)
{
    far_regions_leave(&payload->regions);
    if (payload->session)
        far_session_leave(payload->session);
}

/* ---- Host memory --------------------------------------------------------------------------- */

static bool is_packed(const far_net_payload *payload)
{
    return payload->bytes < (size_t)payload->count * PACK_BELOW;
}

static void advance(far_net_payload *payload, size_t bytes)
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

/* Copies between the next pieces and up to `room` bytes at `buffer`. Returns the bytes copied. */
static inline size_t copy_pieces(far_net_payload *payload, uint8_t *buffer, size_t room, bool out)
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

/* The kernel copies one piece after the other, and would wait for each piece's page table and first
 * cache lines in turn. Prefetching overlaps those misses, which is a fifth faster with blocks of 4
 * KiB. */
static void warm(far_net_payload *payload)
{
    if (payload->warm)
        return;
    payload->warm = true;
    for (size_t i = payload->next; i < payload->count; i++)
        for (size_t at = 0; at < WARM_BYTES; at += FAR_CACHE_LINE)
            __builtin_prefetch((const char *)pieces_of(payload)[i].iov_base + at, 0, 2);
}

static far_status send_host(far_net_payload *payload, far_net_socket *socket)
{
    far_net_buffer *out = &socket->out;
    while (payload->moved < payload->bytes) {
        if (is_packed(payload)) {
            if (out->end == socket->capacity)
                FAR_TRY(far_net_socket_flush(socket));
            out->end +=
                copy_pieces(payload, out->bytes + out->end, socket->capacity - out->end, true);
            continue;
        }
        size_t moved;
        warm(payload);
        FAR_TRY(far_net_socket_send(socket, pieces_of(payload) + payload->next,
                                    payload->count - payload->next, &moved));
        advance(payload, moved);
    }
    return FAR_OK;
}

static far_status receive_host(far_net_payload *payload, far_net_socket *socket)
{
    far_net_buffer *in = &socket->in;
    while (payload->moved < payload->bytes) {
        if (far_net_buffered(in) > 0) {
            in->start += copy_pieces(payload, in->bytes + in->start, far_net_buffered(in), false);
        } else if (is_packed(payload)) {
            FAR_TRY(far_net_socket_refill(socket));
        } else {
            size_t moved;
            warm(payload);
            FAR_TRY(far_net_socket_receive(socket, pieces_of(payload) + payload->next,
                                           payload->count - payload->next, &moved));
            advance(payload, moved);
        }
    }
    return FAR_OK;
}

static far_status discard(far_net_payload *payload, far_net_socket *socket)
{
    while (payload->moved < payload->bytes) {
        if (far_net_buffered(&socket->in) == 0)
            FAR_TRY(far_net_socket_refill(socket));
        size_t part = far_min(far_net_buffered(&socket->in), payload->bytes - payload->moved);
        socket->in.start += part;
        payload->moved += part;
    }
    return FAR_OK;
}

/* ---- GPU memory: the socket's buffers keep the link busy while the GPU works ---------------- */

static bool is_on_gpu(const far_net_payload *payload)
{
    return payload->regions.count > 0 &&
           far_region_view_of(payload->regions.regions[0])->kind == FAR_KIND_GPU;
}

static far_status take_stage(far_net_payload *payload, far_net_socket *socket)
{
    if (payload->stage)
        return FAR_OK;
    size_t left = payload->bytes - payload->moved;
    far_status status =
        far_stage_acquire(payload->staging, far_min(left, LEAST_STAGE), left, &payload->stage);
    socket->polling |= status == FAR_PENDING;
    if (status == FAR_OK) {
        payload->stage->loop = socket->loop;
        payload->stage->task = &socket->again;
    }
    payload->begin = payload->end = payload->moved;
    return status;
}

static void return_stage(far_net_payload *payload)
{
    if (payload->stage)
        far_stage_release(payload->stage);
    if (payload->copying)
        leave(payload);
    payload->stage = NULL;
    payload->copying = false;
}

static far_status add_pieces(far_net_payload *payload)
{
    size_t position = 0;
    for (size_t i = 0; i < payload->count && position < payload->end; i++) {
        const struct iovec *piece = &pieces_of(payload)[i];
        size_t from = far_max(position, payload->begin);
        size_t to = far_min(position + piece->iov_len, payload->end);
        if (from < to) {
            const far_region_view *view =
                far_region_view_of(payload->regions.regions[payload->region_of[i]]);
            uint64_t offset = (uintptr_t)piece->iov_base - view->address + (from - position);
            FAR_TRY(far_stage_add(payload->stage, view, offset, from - payload->begin, to - from));
        }
        position += piece->iov_len;
    }
    return FAR_OK;
}

static far_status start_copy(far_net_payload *payload, void (*copy)(far_stage *))
{
    FAR_TRY(enter(payload));
    far_status status = add_pieces(payload);
    if (status != FAR_OK) {
        leave(payload);
        return status;
    }
    copy(payload->stage);
    payload->copying = true;
    return FAR_OK;
}

static far_status await_copy(far_net_payload *payload, far_net_socket *socket)
{
    if (!payload->copying)
        return FAR_OK;
    far_status status = far_stage_test(payload->stage);
    socket->polling |= status == FAR_PENDING;
    payload->copying = status == FAR_PENDING;
    if (!payload->copying)
        leave(payload);
    return status;
}

static size_t furthest_end(const far_net_payload *payload)
{
    return far_min(payload->bytes, payload->begin + payload->stage->capacity);
}

static far_status send_staged(far_net_payload *payload, far_net_socket *socket)
{
    while (payload->moved < payload->bytes) {
        FAR_TRY(take_stage(payload, socket));
        if (payload->moved == payload->end) {
            payload->begin = payload->moved;
            payload->end = furthest_end(payload);
            FAR_TRY(start_copy(payload, far_stage_gather));
        }
        FAR_TRY(await_copy(payload, socket));
        size_t moved;
        struct iovec ready[2] = {[1] = {payload->stage->bytes + (payload->moved - payload->begin),
                                        payload->end - payload->moved}};
        far_status status = far_net_socket_send(socket, &ready[1], 1, &moved);
        if (status == FAR_PENDING &&
            !far_stage_may_hold_for_peer(payload->stage, LINGERING_QUARTERS))
            return_stage(payload); /* the rest is gathered again */
        FAR_TRY(status);
        payload->moved += moved;
    }
    return_stage(payload);
    return FAR_OK;
}

/* Gives FAR_OK once the stage is full. */
static far_status fill_stage(far_net_payload *payload, far_net_socket *socket)
{
    far_net_buffer *in = &socket->in;
    for (size_t left; (left = furthest_end(payload) - payload->moved);) {
        struct iovec room[2] = {{payload->stage->bytes + (payload->moved - payload->begin), left}};
        size_t moved = far_min(far_net_buffered(in), left);
        memcpy(room->iov_base, in->bytes + in->start, moved);
        in->start += moved;
        if (!moved)
            FAR_TRY(far_net_socket_receive(socket, room, 1, &moved));
        payload->moved += moved;
    }
    return FAR_OK;
}

static far_status receive_staged(far_net_payload *payload, far_net_socket *socket)
{
    for (;;) {
        if (payload->copying) {
            FAR_TRY(await_copy(payload, socket));
            return_stage(payload);
        }
        if (!payload->stage && payload->moved == payload->bytes)
            return FAR_OK;
        FAR_TRY(take_stage(payload, socket));
        far_status status = fill_stage(payload, socket);
        if (status == FAR_PENDING && payload->moved == payload->begin)
            return_stage(payload);
        if (status > FAR_PENDING ||
            (status == FAR_PENDING &&
             (!payload->stage || far_stage_may_hold_for_peer(payload->stage, LINGERING_QUARTERS))))
            return status;
        payload->end = payload->moved;
        FAR_TRY(start_copy(payload, far_stage_scatter));
    }
}

/* ---- Either -------------------------------------------------------------------------------- */

static far_status step(far_net_payload *payload, far_net_socket *socket,
                       far_status (*move)(far_net_payload *, far_net_socket *))
{
    FAR_TRY(enter(payload));
    far_status status = move(payload, socket);
    leave(payload);
    return status;
}

far_status far_net_payload_send(far_net_payload *payload, far_net_socket *socket)
{
    return is_on_gpu(payload) ? send_staged(payload, socket) : step(payload, socket, send_host);
}

far_status far_net_payload_receive(far_net_payload *payload, far_net_socket *socket)
{
    if (payload->discarding)
        return discard(payload, socket);
    return is_on_gpu(payload) ? receive_staged(payload, socket)
                              : step(payload, socket, receive_host);
}

far_status far_net_payload_flush(const far_net_payload *unfinished, far_net_socket *socket)
{
    if (unfinished && unfinished->moved == 0 && unfinished->copying)
        return far_channel_flush(&socket->channel);
    return far_net_socket_flush(socket);
}

bool far_net_payload_is_busy(const far_net_payload *payload)
{
    return payload->copying && far_stage_is_running(payload->stage);
}

void far_net_payload_detach(far_net_payload *payload)
{
    return_stage(payload);
    payload->discarding = true;
}

struct abandoned_copy {
    far_chunk *chunk;
    far_region_table regions;
};

static void finish_abandoned_copy(far_stage *stage, far_status status)
{
    (void)status; /* the chunk already has an outcome */
    struct abandoned_copy *copy = stage->context;
    far_chunk_queue chunks = {0};
    far_stage_release(stage);
    far_regions_leave(&copy->regions);
    if (copy->chunk)
        far_chunk_push(&chunks, copy->chunk);
    free(copy);
    far_chunks_hand_back(&chunks);
}

bool far_net_payload_abandon(far_net_payload *payload, far_chunk *chunk)
{
    struct abandoned_copy *copy = far_net_payload_is_busy(payload) ? malloc(sizeof *copy) : NULL;
    if (copy) {
        *copy = (struct abandoned_copy){chunk, payload->regions};
        payload->stage->context = copy;
        far_stage_on_completion(payload->stage, finish_abandoned_copy);
        payload->stage = NULL;
        payload->copying = false;
    } else if (payload->copying) {
        (void)far_stage_wait(payload->stage); /* the copy has ended, unless malloc failed */
    }
    far_net_payload_detach(payload);
    return copy;
}
