#include "net/handshake.h"

#include "util/crypto.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/crypto.h>

enum {
    NONCE_BYTES = 32,
    FLAG_TLS = 1,

    /* Where each message starts in the transcript. */
    CHOICE = FAR_GREETING_BYTES,
    HELLO = CHOICE + FAR_CHOICE_BYTES,
    WELCOME = HELLO + FAR_HELLO_BYTES,
    END = WELCOME + FAR_WELCOME_BYTES,
};

enum step { START, GREETING, CHOOSING, SECURING, PROVING, WELCOMING };

static const uint8_t greeting_magic[7] = {'f', 'a', 'r', 'c', 'o', 'p', 'y'};
static const uint8_t choice_magic[4] = {'f', 'a', 'r', 'C'};

far_status far_name_digest(const char *name, uint64_t *digest)
{
    uint8_t checksum[FAR_CHECKSUM_BYTES];
    FAR_TRY(far_checksum(name, strlen(name), checksum));
    *digest = far_read_number(&(far_reader){.at = checksum, .left = sizeof checksum}, 8);
    return FAR_OK;
}

static far_writer writer_at(far_handshake *handshake, size_t start)
{
    return (far_writer){.buffer = handshake->transcript, .capacity = END, .used = start};
}

static far_reader reader_at(const far_handshake *handshake, size_t start)
{
    return (far_reader){.at = handshake->transcript + start, .left = END - start};
}

static far_status write_nonce(far_writer *writer)
{
    uint8_t nonce[NONCE_BYTES];
    FAR_TRY(far_random(nonce, sizeof nonce));
    far_write_bytes(writer, nonce, sizeof nonce);
    return FAR_OK;
}

/* A proof ends its message and covers the whole transcript before it. So neither end's proof can be
 * replayed as the other's, and no earlier byte can have been changed. */
static far_status prove(far_handshake *handshake, size_t end)
{
    size_t length = end - FAR_PROOF_BYTES;
    return far_proof_make(handshake->owner->secret, handshake->transcript, length,
                          handshake->transcript + length);
}

static far_status check_proof(const far_handshake *handshake, size_t end)
{
    size_t length = end - FAR_PROOF_BYTES;
    return far_proof_check(handshake->owner->secret, handshake->transcript, length,
                           handshake->transcript + length);
}

static far_status send_until(far_handshake *handshake, far_channel *channel, size_t end)
{
    handshake->sending = true;
    return far_channel_send_all(channel, handshake->transcript, end, &handshake->done);
}

static far_status receive_until(far_handshake *handshake, far_channel *channel, size_t end)
{
    handshake->sending = false;
    return far_channel_receive_all(channel, handshake->transcript, end, &handshake->done);
}

static far_status secure(far_handshake *handshake, far_channel *channel, bool accepting)
{
    static const char label[] = "farcopy tcp tls 1";
    if (!channel->tls) {
        uint8_t key[FAR_PROOF_BYTES];
        FAR_TRY(far_proof_make(handshake->owner->secret, label, sizeof label - 1, key));
        FAR_TRY(far_channel_start_tls(channel, key, accepting));
    }
    far_status status = far_channel_negotiate(channel);
    handshake->sending = far_channel_has_backlog(channel);
    return status;
}

static far_status write_greeting(far_handshake *handshake)
{
    uint64_t digest;
    FAR_TRY(far_name_digest(handshake->owner->name, &digest));
    far_writer writer = writer_at(handshake, 0);
    far_write_bytes(&writer, greeting_magic, sizeof greeting_magic);
    far_write_bytes(&writer, &handshake->service, 1);
    far_write_number(&writer, FAR_WIRE_VERSION, 2); /* the oldest supported version */
    far_write_number(&writer, FAR_WIRE_VERSION, 2); /* the newest supported version */
    far_write_number(&writer, handshake->tls ? FLAG_TLS : 0, 4);
    far_write_number(&writer, handshake->owner->incarnation, 8);
    far_write_number(&writer, digest, 8);
    return write_nonce(&writer);
}

static far_status read_greeting(far_handshake *handshake)
{
    if (memcmp(handshake->transcript, greeting_magic, sizeof greeting_magic) != 0)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "something other than farcopy listens there");
    far_reader reader = reader_at(handshake, sizeof greeting_magic);
    if (far_read_number(&reader, 1) != (uint8_t)handshake->service)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "another of farcopy's paths listens there");
    unsigned oldest = (unsigned)far_read_number(&reader, 2);
    unsigned newest = (unsigned)far_read_number(&reader, 2);
    handshake->tls |= (far_read_number(&reader, 4) & FLAG_TLS) != 0;
    if (far_read_number(&reader, 8) != handshake->owner->incarnation) {
        uint64_t digest;
        FAR_TRY(far_name_digest(handshake->owner->name, &digest));
        if (far_read_number(&reader, 8) == digest)
            return FAR_FAIL(FAR_ERR_STALE, "it has restarted: load its new metadata");
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "another agent listens there");
    }
    if (oldest > FAR_WIRE_VERSION || newest < FAR_WIRE_VERSION)
        return FAR_FAIL(FAR_ERR_VERSION, "it speaks versions %u to %u, and this library %u", oldest,
                        newest, FAR_WIRE_VERSION);
    return FAR_OK;
}

static far_status write_choice_and_hello(far_handshake *handshake)
{
    const far_hello *hello = &handshake->hello;
    size_t name_length = strlen(hello->name);
    far_writer writer = writer_at(handshake, CHOICE);
    far_write_bytes(&writer, choice_magic, sizeof choice_magic);
    far_write_number(&writer, FAR_WIRE_VERSION, 2);
    far_write_number(&writer, handshake->tls ? FLAG_TLS : 0, 2);
    FAR_TRY(write_nonce(&writer));
    far_write_number(&writer, hello->incarnation, 8);
    far_write_number(&writer, hello->link, 8);
    far_write_number(&writer, 0, 7); /* features */
    far_write_number(&writer, hello->bulk, 1);
    far_write_number(&writer, name_length, 1);
    far_write_bytes(&writer, hello->name, name_length);
    return prove(handshake, WELCOME);
}

static far_status read_choice(far_handshake *handshake)
{
    if (memcmp(handshake->transcript + CHOICE, choice_magic, sizeof choice_magic) != 0)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the caller is not farcopy");
    far_reader reader = reader_at(handshake, CHOICE + sizeof choice_magic);
    unsigned version = (unsigned)far_read_number(&reader, 2);
    bool tls = far_read_number(&reader, 2) & FLAG_TLS;
    if (version != FAR_WIRE_VERSION)
        return FAR_FAIL(FAR_ERR_VERSION, "the caller chose version %u, which was not offered",
                        version);
    if (handshake->tls && !tls)
        return FAR_FAIL(FAR_ERR_AUTH, "the caller did not take up TLS");
    handshake->tls = tls;
    return FAR_OK;
}

static void read_hello(far_handshake *handshake)
{
    far_hello *hello = &handshake->hello;
    far_reader reader = reader_at(handshake, HELLO + NONCE_BYTES);
    hello->incarnation = far_read_number(&reader, 8);
    hello->link = far_read_number(&reader, 8);
    (void)far_read_number(&reader, 7); /* features, of which this version knows none */
    hello->bulk = far_read_number(&reader, 1) != 0;
    size_t name_length = far_read_number(&reader, 1);
    memcpy(hello->name, reader.at, name_length);
    hello->name[name_length] = '\0';
}

far_status far_handshake_initiate(far_handshake *handshake, far_channel *channel)
{
    if (handshake->step == START) {
        FAR_TRY(receive_until(handshake, channel, CHOICE));
        FAR_TRY(read_greeting(handshake));
        FAR_TRY(write_choice_and_hello(handshake));
        handshake->step = handshake->tls || handshake->packets ? CHOOSING : PROVING;
    }
    if (handshake->step == CHOOSING) {
        FAR_TRY(send_until(handshake, channel, HELLO));
        handshake->step = handshake->tls ? SECURING : PROVING;
    }
    if (handshake->step == SECURING) {
        FAR_TRY(secure(handshake, channel, false));
        handshake->step = PROVING;
    }
    if (handshake->step == PROVING) {
        FAR_TRY(send_until(handshake, channel, WELCOME));
        handshake->proved_at = far_now();
        handshake->step = WELCOMING;
    }
    FAR_TRY(receive_until(handshake, channel, END));
    FAR_TRY(check_proof(handshake, END));
    far_reader reader = reader_at(handshake, WELCOME);
    handshake->ticket = far_read_number(&reader, 8);
    handshake->round_trip = far_now() - handshake->proved_at;
    return FAR_OK;
}

far_status far_handshake_respond(far_handshake *handshake, far_channel *channel)
{
    if (handshake->step == START) {
        FAR_TRY(write_greeting(handshake));
        handshake->step = GREETING;
    }
    if (handshake->step == GREETING) {
        FAR_TRY(send_until(handshake, channel, CHOICE));
        handshake->step = CHOOSING;
    }
    if (handshake->step == CHOOSING) {
        FAR_TRY(receive_until(handshake, channel, HELLO));
        FAR_TRY(read_choice(handshake));
        handshake->step = handshake->tls ? SECURING : PROVING;
    }
    if (handshake->step == SECURING) {
        FAR_TRY(secure(handshake, channel, true));
        handshake->step = PROVING;
    }
    FAR_TRY(receive_until(handshake, channel, WELCOME));
    if (check_proof(handshake, WELCOME) != FAR_OK) {
        /* A welcome of zeros lets the initiator tell a wrong secret from a broken link. */
        (void)send_until(handshake, channel, END);
        return FAR_FAIL(FAR_ERR_AUTH, "the caller did not prove the metadata's secret");
    }
    read_hello(handshake);
    return FAR_OK;
}

far_status far_handshake_welcome(far_handshake *handshake, uint64_t ticket,
                                 uint8_t welcome[FAR_WELCOME_BYTES])
{
    far_writer writer = writer_at(handshake, WELCOME);
    far_write_number(&writer, ticket, 8);
    far_write_number(&writer, 0, 8); /* features */
    FAR_TRY(prove(handshake, END));
    memcpy(welcome, handshake->transcript + WELCOME, FAR_WELCOME_BYTES);
    return FAR_OK;
}
