#include "weights/message.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/crypto.h>
#include <farcopy/backend/fork.h>

#include <limits.h>
#include <openssl/evp.h>
#include <stdlib.h>

/* A sealed message ends in its nonce and its tag. */
enum { NONCE_BYTES = 12, TAG_BYTES = 16, TRAILER_BYTES = NONCE_BYTES + TAG_BYTES };

far_message far_message_begin(far_message_type type)
{
    far_message message = {0};
    far_message_number(&message, type);
    return message;
}

void far_message_raw(far_message *message, const void *bytes, size_t length)
{
    if (message->error.status == FAR_OK)
        far_error_keep(&message->error,
                       FAR_RESERVE(message->bytes, message->capacity, message->length + length));
    if (message->error.status != FAR_OK || !length)
        return;
    memcpy(message->bytes + message->length, bytes, length);
    message->length += length;
}

void far_message_number(far_message *message, uint64_t number)
{
    uint64_t little = far_little_endian(number);
    far_message_raw(message, &little, sizeof little);
}

void far_message_field(far_message *message, const void *bytes, size_t length)
{
    far_message_number(message, length);
    far_message_raw(message, bytes, length);
}

void far_message_text(far_message *message, const char *text)
{
    far_message_field(message, text, strlen(text));
}

void far_message_metadata(far_message *message, far_agent *agent, far_region *const *regions,
                          size_t count)
{
    static far_region *const none[1];
    void *blob = NULL;
    size_t length = 0;
    if (message->error.status == FAR_OK)
        far_error_keep(&message->error,
                       far_agent_metadata(agent, count ? regions : none, count, &blob, &length));
    far_message_field(message, blob, length);
    far_free(blob);
}

/* Encrypts or decrypts `length` bytes, which the trailer follows. OpenSSL takes process-wide locks,
 * so this holds off forks. */
static bool run_cipher(uint8_t *bytes, size_t length, const uint8_t *key, bool seals)
{
    uint8_t *nonce = bytes + length;
    uint8_t *tag = nonce + NONCE_BYTES;
    int written;
    far_fork_block();
    EVP_CIPHER_CTX *cipher = EVP_CIPHER_CTX_new();
    bool done = cipher && length <= INT_MAX &&
                EVP_CipherInit_ex(cipher, EVP_aes_256_gcm(), NULL, key, nonce, seals) > 0 &&
                EVP_CipherUpdate(cipher, bytes, &written, bytes, (int)length) > 0 &&
                (seals || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_SET_TAG, TAG_BYTES, tag) > 0) &&
                EVP_CipherFinal_ex(cipher, bytes + length, &written) > 0 &&
                (!seals || EVP_CIPHER_CTX_ctrl(cipher, EVP_CTRL_GCM_GET_TAG, TAG_BYTES, tag) > 0);
    EVP_CIPHER_CTX_free(cipher);
    far_fork_unblock();
    return done;
}

far_status far_message_seal(far_message *message, const uint8_t *key)
{
    uint8_t trailer[TRAILER_BYTES] = {0};
    size_t length = message->length;
    FAR_TRY(far_random(trailer, NONCE_BYTES));
    far_message_raw(message, trailer, sizeof trailer);
    FAR_TRY(far_error_raise(&message->error));
    if (!run_cipher(message->bytes, length, key, true))
        return FAR_FAIL(FAR_ERR_SYSTEM, "OpenSSL could not encrypt %zu bytes", length);
    return FAR_OK;
}

far_status far_message_open(uint8_t *bytes, size_t length, const uint8_t *key, far_reader *reader)
{
    if (length < TRAILER_BYTES || !run_cipher(bytes, length - TRAILER_BYTES, key, false))
        return FAR_FAIL(FAR_ERR_AUTH, "a message was not sealed with the directory's key");
    *reader = (far_reader){bytes, length - TRAILER_BYTES, false};
    return FAR_OK;
}

far_status far_read_error(far_reader *reader)
{
    far_status status = far_status_of_peer((unsigned)far_read_word(reader));
    far_bytes text = far_read_field(reader);
    return FAR_FAIL(status, "%.*s", (int)far_min(text.length, FAR_MESSAGE_BYTES),
                    text.at ? (const char *)text.at : "");
}

far_status far_bytes_keep(far_bytes *kept, far_bytes given)
{
    uint8_t *copy = malloc(given.length + 1);
    if (!copy)
        return FAR_FAIL_MEMORY("a message");
    if (given.length)
        memcpy(copy, given.at, given.length);
    far_bytes_free(kept);
    *kept = (far_bytes){copy, given.length};
    return FAR_OK;
}

void far_bytes_free(far_bytes *kept)
{
    free((void *)kept->at);
    *kept = (far_bytes){0};
}
