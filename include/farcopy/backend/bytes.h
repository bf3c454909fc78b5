/* Little-endian fields in a buffer. Going past the end sets `failed`, and reads zeros, so a parser
 * checks once after a group of fields. A writer without a buffer only counts. */
#ifndef FARCOPY_BACKEND_BYTES_H
#define FARCOPY_BACKEND_BYTES_H

#include <farcopy/backend/common.h>

#include <string.h>

typedef struct far_reader {
    const uint8_t *at;
    size_t left;
    bool failed;
} far_reader;

typedef struct far_writer {
    uint8_t *buffer;
    size_t capacity;
    size_t used;
    bool failed;
} far_writer;

/* Converts between this processor's byte order and little-endian, in either direction. */
static inline uint64_t far_little_endian(uint64_t value)
{
    return __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__ ? value : __builtin_bswap64(value);
}

/* Returns the next `length` bytes in place, or null. */
static inline const uint8_t *far_read_bytes(far_reader *reader, size_t length)
{
    if (reader->failed || length > reader->left) {
        reader->failed = true;
        return NULL;
    }
    const uint8_t *bytes = reader->at;
    reader->at += length;
    reader->left -= length;
    return bytes;
}

/* Reads an unsigned number of `width` bytes, up to 8. */
static inline uint64_t far_read_number(far_reader *reader, size_t width)
{
    uint64_t value = 0;
    const uint8_t *bytes = far_read_bytes(reader, width);
    if (bytes)
        memcpy(&value, bytes, width);
    return far_little_endian(value);
}

static inline void far_write_bytes(far_writer *writer, const void *bytes, size_t length)
{
    if (writer->buffer && !far_within(writer->used, length, writer->capacity)) {
        writer->failed = true;
        return;
    }
    if (writer->buffer && length)
        memcpy(writer->buffer + writer->used, bytes, length);
    writer->used += length;
}

static inline void far_write_number(far_writer *writer, uint64_t value, size_t width)
{
    uint64_t little = far_little_endian(value);
    far_write_bytes(writer, &little, width);
}

#endif
