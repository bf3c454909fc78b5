/* The messages between the directory, the publishers and the subscribers.
 *
 * A message is its type and then its fields. A number has 8 bytes, and any other field is its
 * length as a number and then its bytes. Messages carry metadata, which is a credential, so they
 * are sealed with AES-GCM under a key that the directory's listener gives out for the token. */
#ifndef FAR_WEIGHTS_MESSAGE_H
#define FAR_WEIGHTS_MESSAGE_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/error.h>

#include <string.h>

#define FAR_WEIGHTS_KEY_BYTES 32

/* An *edition* is the directory's own number for a version, which no other directory uses. A
 * *serial* numbers a subscriber's pulls, and a *request* its attempts to follow a relay. */
typedef enum far_message_type {
    /* To the directory. */
    FAR_WEIGHTS_HELLO = 1, /* metadata */
    FAR_WEIGHTS_PING,
    FAR_WEIGHTS_BYE,
    FAR_WEIGHTS_LAYOUT,  /* rank, ranks, whether it was with an earlier directory, layout */
    FAR_WEIGHTS_PUBLISH, /* version, export */
    FAR_WEIGHTS_RETRACT, /* version */
    FAR_WEIGHTS_WANT,    /* serial, the least and the most version, whether it has weights */
    FAR_WEIGHTS_JOIN,    /* request, serial, edition, flags, host, signature */
    FAR_WEIGHTS_STATE,   /* flags */

    /* From the directory. */
    FAR_WEIGHTS_PONG, /* 0, and a text that says which version exists, or why none does */
    FAR_WEIGHTS_CLOSING,
    FAR_WEIGHTS_REFUSAL, /* a serial, or 0 for a publisher; status, text */
    FAR_WEIGHTS_NOTED,   /* version, which a rank has published */
    FAR_WEIGHTS_DRAINED, /* version */
    FAR_WEIGHTS_OFFER,   /* serial, edition, version, generation, metadata, two blocks */
    FAR_WEIGHTS_SOURCE,  /* request, the relay's serial, its metadata or nothing */

    /* Between subscribers. */
    FAR_WEIGHTS_FOLLOW,   /* request, the relay's serial, edition, metadata */
    FAR_WEIGHTS_EXPORT,   /* request, export, each shard's address and region */
    FAR_WEIGHTS_PROGRESS, /* request, first and end of new pieces, whether their checksums follow */
    FAR_WEIGHTS_WITHDRAWN, /* request */
} far_message_type;

/* The flags of JOIN and STATE. */
enum {
    FAR_WEIGHTS_PULLING = 1 << 0,
    FAR_WEIGHTS_SERVING = 1 << 1,
    FAR_WEIGHTS_ANY_RELAY = 1 << 2, /* the publishers have failed, so a busy relay will do */
};

typedef struct far_bytes {
    const uint8_t *at;
    size_t length;
} far_bytes;

/* A message that is being written. The first failure is kept in `error`, and ends the writing. */
typedef struct far_message {
    uint8_t *bytes;
    size_t length;
    size_t capacity;
    far_error error;
} far_message;

far_message far_message_begin(far_message_type type);
void far_message_raw(far_message *message, const void *bytes, size_t length);
void far_message_number(far_message *message, uint64_t number);
void far_message_field(far_message *message, const void *bytes, size_t length);
void far_message_text(far_message *message, const char *text);

/* Writes metadata that lists these regions, which may be none. */
void far_message_metadata(far_message *message, far_agent *agent, far_region *const *regions,
                          size_t count);

/* Encrypts the message in place. Gives the first failure of its writing too. */
far_status far_message_seal(far_message *message, const uint8_t *key);

/* Decrypts a message in place, and leaves `reader` on its type. Gives FAR_ERR_AUTH if it was not
 * sealed with this key. */
far_status far_message_open(uint8_t *bytes, size_t length, const uint8_t *key, far_reader *reader);

static inline uint64_t far_read_word(far_reader *reader)
{
    return far_read_number(reader, sizeof(uint64_t));
}

/* Gives no bytes if the reader fails. */
static inline far_bytes far_read_field(far_reader *reader)
{
    size_t length = far_read_word(reader);
    const uint8_t *at = far_read_bytes(reader, length);
    return (far_bytes){at, at ? length : 0};
}

/* Reads a status, and makes the text that follows it this thread's message. */
far_status far_read_error(far_reader *reader);

/* Replaces `*kept` with a copy of `given` that is aligned as malloc aligns. */
far_status far_bytes_keep(far_bytes *kept, far_bytes given);
void far_bytes_free(far_bytes *kept);

#endif
