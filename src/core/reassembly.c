#include "core/reassembly.h"

#include "core/agent.h"
#include "core/queue.h"

#include <farcopy/backend/clock.h>

#include <stdlib.h>

/* Only this many idle streams are remembered. For a forgotten stream, the sender's own floor is
 * trusted as the offset that was received. */
enum { MOST_IDLE = 4096 };

/* A notification that has not grown for this long loses its room to one that needs it. */
#define STALL_LIMIT FAR_SECOND

/* A window's call begins with its opcode, and none of those is 0. */
static const uint8_t request_tag[8] = {0, 0, 'r', 'e', 'c', 'e', 'i', 'p'};

struct far_reassembly {
    uint64_t key;
    size_t sessions;
    far_dlist idle_node;
    uint64_t received;
    far_notification *partial; /* the record that `received` lies in, or null */
    uint64_t partial_start;
    uint64_t grown_at;
    far_dlist partial_node;
};

/* ---- The format ---- */

void far_piece_header_write(far_writer *writer, const far_piece_header *header)
{
    far_write_number(writer, header->stream, 8);
    far_write_number(writer, header->floor, 8);
    far_write_number(writer, header->offset, 8);
}

void far_receipt_request_write(uint8_t *message, uint64_t stream, uint64_t floor)
{
    far_writer writer = {.capacity = FAR_RECEIPT_REQUEST_BYTES};
    writer.buffer = message;
    far_write_bytes(&writer, request_tag, sizeof request_tag);
    far_write_number(&writer, stream, 8);
    far_write_number(&writer, floor, 8);
}

uint64_t far_receipt_read(const uint8_t *receipt)
{
    return far_read_number(&(far_reader){.at = receipt, .left = FAR_RECEIPT_BYTES}, 8);
}

bool far_is_receipt_request(const void *message, size_t length, size_t reply_length)
{
    return length == FAR_RECEIPT_REQUEST_BYTES && reply_length == FAR_RECEIPT_BYTES &&
           memcmp(message, request_tag, sizeof request_tag) == 0;
}

/* ---- Streams; under the lock ---- */

void far_reassemblies_init(far_reassemblies *all)
{
    far_dlist_init(&all->idle);
    far_dlist_init(&all->partial);
}

static void forget_oldest(far_reassemblies *all)
{
    far_reassembly *oldest = FAR_CONTAINER(far_dlist_pop(&all->idle), far_reassembly, idle_node);
    far_table_remove(&all->by_stream, oldest->key);
    all->idle_count--;
    free(oldest);
}

void far_reassemblies_free(far_reassemblies *all)
{
    while (all->idle_count)
        forget_oldest(all);
    far_table_clear(&all->by_stream);
}

static void drop_partial(far_agent *agent, far_reassembly *stream)
{
    if (!stream->partial)
        return;
    far_queue_discard(agent->queue, stream->partial);
    stream->partial = NULL;
    stream->received = stream->partial_start;
    far_dlist_remove(&stream->partial_node);
}

/* Drops the partial notification that has stalled longest, if that is beyond STALL_LIMIT. Its
 * sender learns of the loss from its next receipt, and sends the notification again. */
static bool evict_stalled(far_agent *agent)
{
    far_dlist *partial = &agent->reassemblies.partial;
    if (far_dlist_empty(partial))
        return false;
    far_reassembly *oldest = FAR_CONTAINER(partial->next, far_reassembly, partial_node);
    if (far_now() - oldest->grown_at < STALL_LIMIT)
        return false;
    drop_partial(agent, oldest);
    return true;
}

/* A sender that has gone must not keep room in the queue. If it comes back, it still has all of
 * the notification that it had begun. */
static void release(far_sender *sender)
{
    far_reassemblies *all = &sender->agent->reassemblies;
    far_reassembly *stream = sender->reassembly;
    sender->reassembly = NULL;
    if (!stream || --stream->sessions > 0)
        return;
    drop_partial(sender->agent, stream);
    far_dlist_append(&all->idle, &stream->idle_node);
    if (++all->idle_count > MOST_IDLE)
        forget_oldest(all);
}

static far_status attach(far_sender *sender, uint64_t key)
{
    far_reassemblies *all = &sender->agent->reassemblies;
    release(sender);
    far_reassembly *stream = far_table_get(&all->by_stream, key);
    if (stream) {
        all->idle_count -= far_dlist_remove(&stream->idle_node);
    } else {
        FAR_TRY(far_table_reserve(&all->by_stream, 1));
        if (!(stream = calloc(1, sizeof *stream)))
            return FAR_FAIL_MEMORY("a stream of notifications");
        stream->key = key;
        far_dlist_init(&stream->idle_node);
        far_dlist_init(&stream->partial_node);
        (void)far_table_put(&all->by_stream, key, stream); /* has room */
    }
    stream->sessions++;
    sender->reassembly = stream;
    return FAR_OK;
}

/* Reads a stream and its floor, makes that stream the sender's, and skips what it has given up. */
static far_status select_stream(far_sender *sender, far_reader *reader)
{
    uint64_t key = far_read_number(reader, 8) ^ sender->incarnation;
    uint64_t floor = far_read_number(reader, 8);
    if (!sender->reassembly || sender->reassembly->key != key)
        FAR_TRY(attach(sender, key));
    far_reassembly *stream = sender->reassembly;
    if (floor > stream->received) {
        drop_partial(sender->agent, stream);
        stream->received = floor;
    }
    return FAR_OK;
}

/* Gives FAR_PENDING if the queue has no room for the record that starts here. */
static far_status begin_record(far_sender *sender, far_reader *reader)
{
    far_reassembly *stream = sender->reassembly;
    uint64_t length = far_read_number(reader, FAR_RECORD_HEADER_BYTES);
    if (reader->failed || length > FAR_MAX_NOTIFICATION)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a notification has an impossible length");
    while (far_queue_reserve(sender->agent->queue, sender->name, sender->incarnation, length,
                             &stream->partial) != FAR_OK)
        if (!evict_stalled(sender->agent))
            return FAR_PENDING;
    stream->partial_start = stream->received;
    stream->received += FAR_RECORD_HEADER_BYTES;
    return FAR_OK;
}

static void continue_record(far_sender *sender, far_reader *reader)
{
    far_reassembly *stream = sender->reassembly;
    size_t filled = stream->received - stream->partial_start - FAR_RECORD_HEADER_BYTES;
    size_t length = far_min(reader->left, stream->partial->length - filled);
    memcpy((uint8_t *)stream->partial->message + filled, far_read_bytes(reader, length), length);
    stream->received += length;
    far_dlist_remove(&stream->partial_node);
    if (filled + length < stream->partial->length) {
        stream->grown_at = far_now();
        far_dlist_append(&sender->agent->reassemblies.partial, &stream->partial_node);
        return;
    }
    far_queue_deliver(sender->agent->queue, stream->partial);
    stream->partial = NULL;
}

static far_status take(far_sender *sender, far_reader *reader)
{
    FAR_TRY(select_stream(sender, reader));
    far_reassembly *stream = sender->reassembly;
    uint64_t offset = far_read_number(reader, 8);
    if (offset > stream->received || !far_read_bytes(reader, stream->received - offset))
        return FAR_OK;
    while (reader->left) {
        if (!stream->partial)
            FAR_TRY(begin_record(sender, reader));
        continue_record(sender, reader);
    }
    return FAR_OK;
}

far_status far_reassembly_take(far_sender *sender, const void *piece, size_t length)
{
    if (length < FAR_PIECE_HEADER_BYTES || length > FAR_MAX_UNCONFIRMED)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a piece of notifications has an impossible length");
    far_lock(&sender->agent->reassemblies.lock);
    far_status status = take(sender, &(far_reader){.at = piece, .left = length});
    far_unlock(&sender->agent->reassemblies.lock);
    return status == FAR_PENDING ? FAR_OK : status;
}

far_status far_reassembly_answer(far_sender *sender, const void *request, void *receipt)
{
    far_reader reader = {.at = request, .left = FAR_RECEIPT_REQUEST_BYTES};
    (void)far_read_bytes(&reader, sizeof request_tag);
    far_lock(&sender->agent->reassemblies.lock);
    far_status status = select_stream(sender, &reader);
    if (status == FAR_OK)
        far_write_number(&(far_writer){.buffer = receipt, .capacity = FAR_RECEIPT_BYTES},
                         sender->reassembly->received, 8);
    far_unlock(&sender->agent->reassemblies.lock);
    return status;
}

bool far_reassembly_evict(far_agent *agent)
{
    far_lock(&agent->reassemblies.lock);
    bool evicted = evict_stalled(agent);
    far_unlock(&agent->reassemblies.lock);
    return evicted;
}

void far_reassembly_release(far_sender *sender)
{
    far_lock(&sender->agent->reassemblies.lock);
    release(sender);
    far_unlock(&sender->agent->reassemblies.lock);
}
