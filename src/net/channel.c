#include "net/channel.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/link.h>
#include <farcopy/backend/sync.h>

#include <errno.h>
#include <openssl/err.h>
#include <openssl/ssl.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>

enum {
    RECORD = 16384,
    RECORD_OVERHEAD = 256, /* of a record and a preceding key update */
    CIPHERTEXT_BYTES = 8 * (RECORD + RECORD_OVERHEAD),
    RECORDS_PER_KEY = 1 << 20, /* well within what AES-GCM allows */
};

/* OpenSSL sees only a BIO pair and never the socket. So OpenSSL cannot raise SIGPIPE, many records
 * go out in one system call, and no write has to be repeated from the caller's memory. */
struct far_tls {
    SSL *session;
    BIO *ciphertext; /* the socket's side of the BIO pair */
    uint64_t records;
    uint8_t key[FAR_SECRET_BYTES];
};

static far_status transfer(far_channel *channel, bool sending, struct iovec *pieces, size_t count,
                           size_t *moved)
{
    struct msghdr message = {.msg_iov = pieces, .msg_iovlen = count};
    int socket = channel->descriptor;
    ssize_t done;
    if (count == 1)
        done = sending ? send(socket, pieces->iov_base, pieces->iov_len, MSG_NOSIGNAL)
                       : recv(socket, pieces->iov_base, pieces->iov_len, 0);
    else
        done = sending ? sendmsg(socket, &message, MSG_NOSIGNAL) : recvmsg(socket, &message, 0);
    *moved = done > 0 ? (size_t)done : 0;
    if (done > 0)
        return FAR_OK;
    if (done < 0 && (errno == EAGAIN || errno == EINTR))
        return FAR_PENDING;
    if (done < 0 && errno == EFAULT)
        return FAR_FAIL(FAR_ERR_INVALID, "registered memory is no longer mapped as it was");
    channel->error = done < 0 ? errno : 0;
    if (done == 0)
        return FAR_FAIL(FAR_ERR_PEER_LOST, "the other end closed the connection");
    (void)far_fail_errno(channel->error, "the connection failed");
    return FAR_ERR_PEER_LOST;
}

static unsigned copy_psk(SSL *session, unsigned char *key, unsigned room)
{
    const struct far_tls *tls = SSL_get_app_data(session);
    if (room < sizeof tls->key)
        return 0;
    memcpy(key, tls->key, sizeof tls->key);
    return sizeof tls->key;
}

static unsigned client_psk_callback(SSL *session, const char *hint, char *identity,
                                    unsigned identity_room, unsigned char *key, unsigned room)
{
    (void)hint;
    (void)snprintf(identity, identity_room, "farcopy");
    return copy_psk(session, key, room);
}

static unsigned server_psk_callback(SSL *session, const char *identity, unsigned char *key,
                                    unsigned room)
{
    (void)identity;
    return copy_psk(session, key, room);
}

static SSL_CTX *make_context(void)
{
    SSL_CTX *context = SSL_CTX_new(TLS_method());
    if (!context || !SSL_CTX_set_min_proto_version(context, TLS1_3_VERSION) ||
        !SSL_CTX_set_ciphersuites(context, "TLS_AES_128_GCM_SHA256") ||
        !SSL_CTX_set_num_tickets(context, 0)) {
        SSL_CTX_free(context);
        return NULL;
    }
    SSL_CTX_set_session_cache_mode(context, SSL_SESS_CACHE_OFF);
    SSL_CTX_set_psk_client_callback(context, client_psk_callback);
    SSL_CTX_set_psk_server_callback(context, server_psk_callback);
    return context;
}

/* Called with forks blocked. The context is made on first use, which takes milliseconds. */
static SSL *make_session(void)
{
    static far_mutex lock = FAR_MUTEX_INIT;
    static SSL_CTX *context;
    far_lock(&lock);
    if (!context)
        context = make_context();
    SSL *session = context ? SSL_new(context) : NULL;
    far_unlock(&lock);
    return session;
}

static far_status fail_tls(far_status status, const char *what)
{
    const char *reason = ERR_reason_error_string(ERR_get_error());
    ERR_clear_error();
    return FAR_FAIL(status, "%s: %s", what, reason ? reason : "the TLS session has ended");
}

far_status far_channel_start_tls(far_channel *channel, const uint8_t *key, bool accepting)
{
    struct far_tls *tls = calloc(1, sizeof *tls);
    if (!tls)
        return FAR_FAIL_MEMORY("a TLS session");
    channel->tls = tls;
    memcpy(tls->key, key, sizeof tls->key);
    BIO *inner = NULL;
    far_fork_block();
    tls->session = make_session();
    bool made = tls->session && SSL_set_app_data(tls->session, tls) &&
                BIO_new_bio_pair(&inner, CIPHERTEXT_BYTES, &tls->ciphertext, CIPHERTEXT_BYTES);
    far_fork_unblock();
    if (!made)
        return fail_tls(FAR_ERR_SYSTEM, "OpenSSL could not start a TLS 1.3 session");
    SSL_set_bio(tls->session, inner, inner);
    if (accepting)
        SSL_set_accept_state(tls->session);
    else
        SSL_set_connect_state(tls->session);
    return FAR_OK;
}

bool far_channel_has_backlog(const far_channel *channel)
{
    return channel->tls && BIO_ctrl_pending(channel->tls->ciphertext) > 0;
}

far_status far_channel_flush(far_channel *channel)
{
    while (far_channel_has_backlog(channel)) {
        char *bytes;
        size_t moved;
        int length = BIO_nread0(channel->tls->ciphertext, &bytes);
        FAR_TRY(transfer(channel, true, &(struct iovec){bytes, (size_t)length}, 1, &moved));
        (void)BIO_nread(channel->tls->ciphertext, &bytes, (int)moved);
    }
    return FAR_OK;
}

/* OpenSSL asks for more input only when it has drained the BIO pair, so the pair has room. */
static far_status refill(far_channel *channel)
{
    char *room;
    size_t moved;
    int length = BIO_nwrite0(channel->tls->ciphertext, &room);
    if (length <= 0)
        return fail_tls(FAR_ERR_PROTOCOL, "no room for a TLS record");
    FAR_TRY(transfer(channel, false, &(struct iovec){room, (size_t)length}, 1, &moved));
    (void)BIO_nwrite(channel->tls->ciphertext, &room, (int)moved);
    return FAR_OK;
}

far_status far_channel_negotiate(far_channel *channel)
{
    SSL *session = channel->tls->session;
    for (;;) {
        far_fork_block();
        ERR_clear_error();
        int error = SSL_get_error(session, SSL_do_handshake(session));
        far_fork_unblock();
        far_status flushed = far_channel_flush(channel); /* this also sends any TLS alert */
        if (error != SSL_ERROR_NONE && error != SSL_ERROR_WANT_READ)
            return fail_tls(FAR_ERR_AUTH, "the other end did not prove the key");
        FAR_TRY(flushed);
        if (error == SSL_ERROR_NONE)
            break;
        FAR_TRY(refill(channel));
    }
    /* A server may ignore the key and show a certificate instead, which proves nothing here. */
    if (!SSL_session_reused(session))
        return FAR_FAIL(FAR_ERR_AUTH, "the other end did not use the key");
    return FAR_OK;
}

/* Counts a record, and updates the key when that is due: OpenSSL leaves this to its user. */
static bool renew_key(struct far_tls *tls)
{
    return ++tls->records % RECORDS_PER_KEY != 0 ||
           SSL_key_update(tls->session, SSL_KEY_UPDATE_NOT_REQUESTED);
}

static far_status send_encrypted(far_channel *channel, const struct iovec *pieces, size_t count,
                                 size_t *moved)
{
    FAR_TRY(far_channel_flush(channel));
    struct far_tls *tls = channel->tls;
    uint8_t joined[RECORD];
    size_t offset = 0;
    size_t total = 0;
    while (count > 0 &&
           BIO_ctrl_pending(tls->ciphertext) + RECORD + RECORD_OVERHEAD <= CIPHERTEXT_BYTES) {
        /* Short pieces share a record, which costs a copy but far less than a record each. */
        bool joining = count > 1 && pieces->iov_len - offset < RECORD;
        const uint8_t *record = joining ? joined : (const uint8_t *)pieces->iov_base + offset;
        size_t length = 0;
        do {
            size_t part = far_min(pieces->iov_len - offset, RECORD - length);
            if (joining)
                memcpy(joined + length, (const uint8_t *)pieces->iov_base + offset, part);
            length += part;
            offset += part;
            if (offset == pieces->iov_len) {
                pieces++;
                count--;
                offset = 0;
            }
        } while (joining && count > 0 && length < RECORD);
        if (!renew_key(tls) || SSL_write(tls->session, record, (int)length) != (int)length)
            return fail_tls(FAR_ERR_PEER_LOST, "cannot encrypt");
        total += length;
    }
    far_status status = far_channel_flush(channel);
    if (status != FAR_OK && status != FAR_PENDING)
        return status;
    *moved = total;
    return FAR_OK;
}

static far_status receive_encrypted(far_channel *channel, const struct iovec *pieces, size_t count,
                                    size_t *moved)
{
    SSL *session = channel->tls->session;
    size_t offset = 0;
    ERR_clear_error();
    while (count > 0) {
        size_t got;
        if (SSL_read_ex(session, (uint8_t *)pieces->iov_base + offset, pieces->iov_len - offset,
                        &got)) {
            *moved += got;
            offset += got;
            if (offset == pieces->iov_len) {
                pieces++;
                count--;
                offset = 0;
            }
        } else if (*moved > 0) {
            ERR_clear_error(); /* the next call meets the same failure */
            break;
        } else if (SSL_get_error(session, 0) == SSL_ERROR_WANT_READ) {
            FAR_TRY(refill(channel));
        } else {
            return fail_tls(FAR_ERR_PEER_LOST, "cannot decrypt");
        }
    }
    return FAR_OK;
}

far_status far_channel_send(far_channel *channel, struct iovec *pieces, size_t count, size_t *moved)
{
    *moved = 0;
    return channel->tls ? send_encrypted(channel, pieces, count, moved)
                        : transfer(channel, true, pieces, count, moved);
}

far_status far_channel_receive(far_channel *channel, struct iovec *pieces, size_t count,
                               size_t *moved)
{
    *moved = 0;
    return channel->tls ? receive_encrypted(channel, pieces, count, moved)
                        : transfer(channel, false, pieces, count, moved);
}

far_status far_channel_send_all(far_channel *channel, const void *bytes, size_t length,
                                size_t *done)
{
    while (*done < length) {
        size_t moved;
        struct iovec rest = {(char *)bytes + *done, length - *done};
        FAR_TRY(far_channel_send(channel, &rest, 1, &moved));
        *done += moved;
    }
    return far_channel_flush(channel);
}

far_status far_channel_receive_all(far_channel *channel, void *bytes, size_t length, size_t *done)
{
    while (*done < length) {
        size_t moved;
        struct iovec rest = {(char *)bytes + *done, length - *done};
        FAR_TRY(far_channel_receive(channel, &rest, 1, &moved));
        *done += moved;
    }
    return FAR_OK;
}

void far_channel_close(far_channel *channel)
{
    if (channel->tls) {
        far_fork_block();
        SSL_free(channel->tls->session);
        BIO_free(channel->tls->ciphertext);
        far_fork_unblock();
        OPENSSL_cleanse(channel->tls->key, sizeof channel->tls->key);
        free(channel->tls);
    }
    far_descriptor_close(channel->descriptor);
    *channel = (far_channel){.descriptor = -1};
}
