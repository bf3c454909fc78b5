#include "core/send_buffer.h"

#include "core/agent.h"

#include <stdlib.h>

struct far_record {
    far_dlist node;
    uint64_t start;
    uint64_t size; /* of `bytes` */
    uint8_t bytes[];
};

static far_record *record_of(const far_dlist *node)
{
    return FAR_CONTAINER(node, far_record, node);
}

static uint64_t end_of(const far_record *record)
{
    return record->start + record->size;
}

static size_t cost_of(size_t length)
{
    return sizeof(far_record) + FAR_RECORD_HEADER_BYTES + length;
}

void far_send_buffer_init(far_send_buffer *buffer, far_agent *agent)
{
    *buffer = (far_send_buffer){.agent = agent, .cursor = &buffer->records};
    far_dlist_init(&buffer->records);
}

uint64_t far_send_buffer_floor(const far_send_buffer *buffer)
{
    return far_send_buffer_empty(buffer) ? buffer->end : record_of(buffer->records.next)->start;
}

bool far_send_buffer_reserve(far_send_buffer *buffer, size_t length)
{
    far_agent *agent = buffer->agent;
    uint64_t others = atomic_fetch_add(&agent->outbox_memory, cost_of(length));
    buffer->memory += cost_of(length);
    if (!others || others + buffer->memory <= agent->options.notification_memory)
        return true;
    far_send_buffer_unreserve(buffer, length);
    return false;
}

void far_send_buffer_unreserve(far_send_buffer *buffer, size_t length)
{
    buffer->memory -= cost_of(length);
    atomic_fetch_sub(&buffer->agent->outbox_memory, cost_of(length));
}

far_record *far_record_create(const void *message, size_t length)
{
    far_record *record = malloc(cost_of(length));
    if (!record)
        return NULL;
    record->size = FAR_RECORD_HEADER_BYTES + length;
    far_writer writer = {.buffer = record->bytes, .capacity = record->size};
    far_write_number(&writer, length, FAR_RECORD_HEADER_BYTES);
    far_write_bytes(&writer, message, length);
    return record;
}

void far_send_buffer_append(far_send_buffer *buffer, far_record *record)
{
    record->start = buffer->end;
    buffer->end = end_of(record);
    far_dlist_append(&buffer->records, &record->node);
    if (buffer->cursor == &buffer->records)
        buffer->cursor = &record->node;
}

static void free_record(far_send_buffer *buffer, far_record *record)
{
    if (buffer->cursor == &record->node)
        buffer->cursor = record->node.next;
    far_dlist_remove(&record->node);
    far_send_buffer_unreserve(buffer, record->size - FAR_RECORD_HEADER_BYTES);
    free(record);
}

void far_send_buffer_retract(far_send_buffer *buffer)
{
    far_record *newest = record_of(buffer->records.previous);
    buffer->end = newest->start;
    free_record(buffer, newest);
}

/* A piece never ends inside a record's header, so the receiver need not keep a part of one. */
uint64_t far_send_buffer_read(const far_send_buffer *buffer, far_writer *writer)
{
    uint64_t offset = buffer->sent;
    for (const far_dlist *node = buffer->cursor; node != &buffer->records; node = node->next) {
        const far_record *record = record_of(node);
        size_t room = writer->capacity - writer->used;
        if (offset == record->start && room < FAR_RECORD_HEADER_BYTES)
            break;
        size_t length = far_min(room, end_of(record) - offset);
        far_write_bytes(writer, record->bytes + (offset - record->start), length);
        offset += length;
        if (offset < end_of(record))
            break;
    }
    return offset;
}

void far_send_buffer_seek(far_send_buffer *buffer, uint64_t offset)
{
    if (offset < buffer->sent)
        buffer->cursor = buffer->records.next;
    while (buffer->cursor != &buffer->records && end_of(record_of(buffer->cursor)) <= offset)
        buffer->cursor = buffer->cursor->next;
    buffer->sent = offset;
}

size_t far_send_buffer_confirm(far_send_buffer *buffer, uint64_t offset)
{
    size_t count = 0;
    buffer->received = offset;
    if (offset > buffer->sent)
        far_send_buffer_seek(buffer, offset);
    FAR_DLIST_EACH (node, &buffer->records) {
        if (end_of(record_of(node)) > offset)
            break;
        free_record(buffer, record_of(node));
        count++;
    }
    return count;
}
