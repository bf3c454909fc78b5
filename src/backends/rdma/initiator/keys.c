/* The keys that a rail has asked the owner for. They last as long as its connection. */
#include "backends/rdma/initiator/rail.h"

#include <stdlib.h>

/* A chunk that lacks a key also prefetches those of its whole list, if that has no more regions. */
enum { MOST_PREFETCHED = 1024, REPLY_ROOM = FAR_MAX_CONTROL - FAR_MESSAGE_BYTES };

static const far_rdma_key **recent_entry(far_rdma_rail *rail, uint64_t region)
{
    return &rail->recent_keys[FAR_KEY_SLOT(region) % FAR_COUNT(rail->recent_keys)];
}

static void free_key(far_rdma_rail *rail, far_rdma_key *key)
{
    if (!key)
        return;
    *recent_entry(rail, key->region) = NULL;
    free(key->cause);
    free(key);
}

void far_rdma_key_forget(far_rdma_rail *rail, uint64_t region)
{
    far_rdma_key *key = far_table_get(&rail->keys, FAR_KEY_SLOT(region));
    if (key && key->region == region && key->status != FAR_PENDING)
        free_key(rail, far_table_remove(&rail->keys, FAR_KEY_SLOT(region)));
}

void far_rdma_keys_clear(far_rdma_rail *rail)
{
    far_rdma_key *key;
    for (size_t position = 0; (key = far_table_next(&rail->keys, &position));)
        free_key(rail, key);
    far_table_clear(&rail->keys);
}

/* ---- Answers ---- */

/* Reads one region's part of a reply. `key` is null if a newer region has taken its slot. */
static void read_key(far_reader *reply, far_rdma_key *key)
{
    unsigned code = (unsigned)far_read_number(reply, 1);
    far_rdma_key read = {.status = code == FAR_PENDING ? FAR_ERR_NOT_FOUND : FAR_OK};
    if (code > FAR_PENDING)
        read.status = far_status_of_peer(code);
    reply->failed |= code == FAR_ERR_NOT_FOUND;
    if (read.status == FAR_OK) {
        read.serial = far_read_number(reply, 8);
        read.flush = far_rdma_place_read(reply);
        read.count = far_read_number(reply, 2);
        reply->failed |= key && read.count != key->count;
    }
    for (size_t i = 0; i < read.count && !reply->failed; i++) {
        far_rdma_place piece = far_rdma_place_read(reply);
        if (key)
            key->pieces[i] = piece;
    }
    if (!key)
        return;
    key->status = read.status;
    key->serial = read.serial;
    key->flush = read.flush;
}

static far_rdma_key *next_asked(far_rdma_rail *rail, far_reader *asked)
{
    uint64_t region = far_read_number(asked, 8);
    far_rdma_key *key = far_table_get(&rail->keys, FAR_KEY_SLOT(region));
    *recent_entry(rail, region) = NULL; /* the answer may be an error */
    return key && key->region == region ? key : NULL;
}

static void on_keys(far_rdma_question *question, far_status status, far_reader *reply)
{
    far_rdma_rail *rail = question->rail;
    for (far_reader asked = question->body; status == FAR_OK && asked.left;)
        read_key(reply, next_asked(rail, &asked));
    if (status == FAR_OK && reply->failed)
        status = FAR_FAIL(FAR_ERR_PROTOCOL, "the answer to a request for keys is malformed");
    if (status != FAR_OK) {
        far_rdma_rail_fail(rail);
        return;
    }
    uint64_t now = far_now();
    for (far_reader asked = question->body; asked.left;) {
        far_rdma_key *key = next_asked(rail, &asked);
        if (!key || key->status == FAR_OK || key->status == FAR_ERR_NOT_FOUND)
            continue;
        key->answered_at = now;
        if (reply->left && key->status != FAR_ERR_STALE)
            key->cause = strndup((const char *)reply->at, reply->left);
    }
    rail->rescan = true;
}

/* ---- Asking ---- */

/* Gives FAR_ERR_NOT_FOUND, without a message, if the owner has to be asked. An error holds only for
 * the transfers that were posted before it came. */
static far_status look_up(far_rdma_rail *rail, const far_chunk *chunk, const far_region_view *view,
                          const far_rdma_key **found)
{
    const far_rdma_key *key = *found = far_table_get(&rail->keys, FAR_KEY_SLOT(view->key));
    if (!key || key->region < view->key)
        return FAR_ERR_NOT_FOUND;
    if (key->region > view->key)
        return FAR_ERR_STALE;
    if (key->status <= FAR_PENDING || key->status == FAR_ERR_UNSUPPORTED)
        return key->status;
    bool staged = far_rdma_is_staged_for_now(view, key->status);
    if (key->answered_at + (staged ? FAR_RDMA_GPU_PAUSE : 0) < far_chunk_posted_at(chunk))
        return FAR_ERR_NOT_FOUND;
    return staged ? FAR_ERR_UNSUPPORTED : key->status;
}

struct request {
    far_rdma_kind kind;
    uint8_t bytes[FAR_MAX_CONTROL];
    far_writer writer;
    size_t reply_length;
};

static far_status send_request(far_rdma_rail *rail, struct request *request)
{
    far_status status = request->reply_length
                            ? far_rdma_ask(rail, &request->writer,
                                           request->reply_length + FAR_MESSAGE_BYTES, on_keys, NULL)
                            : FAR_OK;
    request->writer =
        far_rdma_request_begin(rail, request->kind, request->bytes, sizeof request->bytes);
    request->reply_length = 0;
    return status;
}

static far_status add_region(far_rdma_rail *rail, struct request *request,
                             const far_region_view *view)
{
    unsigned bits = rail->link->remote_ports[rail->remote_port].piece_bits;
    /* The owner refuses a region with more pieces than this. */
    size_t count = far_min(far_rdma_piece_count(view->length, bits), FAR_RDMA_MOST_PIECES);
    size_t reply_length = FAR_RDMA_KEY_BYTES + count * FAR_RDMA_PLACE_BYTES;
    if (request->reply_length + reply_length > REPLY_ROOM)
        FAR_TRY(send_request(rail, request));
    FAR_TRY(far_table_reserve(&rail->keys, 1));
    far_rdma_key *key = malloc(sizeof *key + count * sizeof *key->pieces);
    if (!key)
        return FAR_FAIL_MEMORY("a remote key");
    *key = (far_rdma_key){.region = view->key, .status = FAR_PENDING, .count = count};
    free_key(rail, far_table_get(&rail->keys, FAR_KEY_SLOT(view->key)));
    far_write_number(&request->writer, view->key, 8);
    request->reply_length += reply_length;
    return far_table_put(&rail->keys, FAR_KEY_SLOT(view->key), key); /* has room */
}

static far_status ask_for(far_rdma_rail *rail, const far_chunk *chunk, far_rdma_kind kind,
                          far_region *const *regions, size_t count)
{
    struct request request;
    request.kind = kind;
    request.reply_length = 0;
    FAR_TRY(send_request(rail, &request));
    for (size_t i = 0; i < count; i++) {
        const far_region_view *view = far_region_view_of(regions[i]);
        const far_rdma_key *key;
        if (look_up(rail, chunk, view, &key) == FAR_ERR_NOT_FOUND &&
            (kind == FAR_RDMA_KEYS || !key || key->region != view->key))
            FAR_TRY(add_region(rail, &request, view));
    }
    return send_request(rail, &request);
}

/* The two requests leave together. They are answered apart, so that a region which is still being
 * pinned holds up no key but those of its own chunk. */
static far_status ask_for_missing(far_rdma_rail *rail, const far_chunk *chunk,
                                  const far_region_table *needed)
{
    size_t count;
    far_region *const *listed = far_chunk_remote_regions(chunk, &count);
    FAR_TRY(ask_for(rail, chunk, FAR_RDMA_KEYS, needed->regions, needed->count));
    return count > MOST_PREFETCHED ? FAR_OK
                                   : ask_for(rail, chunk, FAR_RDMA_PREFETCH, listed, count);
}

static far_status explain(const far_rdma_rail *rail, const far_region_view *view,
                          const far_rdma_key *key, far_status status)
{
    const char *peer = far_rdma_peer_name(rail->link);
    if (status == FAR_ERR_STALE)
        return FAR_FAIL(status, "the owner has deregistered %sthe region of key 0x%" PRIx64,
                        far_rdma_is_remappable(view) ? "or unmapped " : "", view->key);
    return far_fail(status, "'%s' cannot open the region at 0x%" PRIx64 ": %s", peer, view->address,
                    key->cause ? key->cause : far_status_name(status));
}

far_status far_rdma_keys_find(far_rdma_rail *rail, const far_chunk *chunk,
                              const far_region_table *regions, const far_rdma_key **keys)
{
    unsigned bits = rail->link->remote_ports[rail->remote_port].piece_bits;
    far_status all = FAR_OK;
    bool missing = false;
    for (uint32_t i = 0; i < regions->count; i++) {
        const far_region_view *view = far_region_view_of(regions->regions[i]);
        const far_rdma_key **recent = recent_entry(rail, view->key);
        keys[i] = *recent;
        far_status status =
            keys[i] && keys[i]->region == view->key ? FAR_OK : look_up(rail, chunk, view, &keys[i]);
        if (status == FAR_OK &&
            FAR_UNLIKELY(far_rdma_piece_count(view->length, bits) > keys[i]->count))
            return FAR_FAIL(FAR_ERR_PROTOCOL, "the owner has given too few keys for a region");
        if (status == FAR_OK) {
            *recent = keys[i];
            continue;
        }
        if (status != FAR_PENDING && status != FAR_ERR_NOT_FOUND && status != FAR_ERR_UNSUPPORTED)
            return explain(rail, view, keys[i], status);
        missing |= status == FAR_ERR_NOT_FOUND;
        all = all == FAR_PENDING || status != FAR_ERR_UNSUPPORTED ? FAR_PENDING : status;
    }
    /* Keys that count as asked for would never come, so the rail starts afresh without them. */
    if (missing && ask_for_missing(rail, chunk, regions) != FAR_OK)
        far_rdma_rail_fail(rail);
    return all;
}
