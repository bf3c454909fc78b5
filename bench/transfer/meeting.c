#include "transfer/meeting.h"

#include "harness/net.h"
#include "net/exchange/token.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/crypto.h>
#include <farcopy/backend/link.h>

#include <string.h>

#define FORMAT "frbench2"
#define PROOF_TIME (3 * FAR_SECOND) /* for which a silent caller keeps the next one waiting */

enum { NONCE_BYTES = 32 };

/* The follower sends `greeting`, the leader `hello` and its proof, and the follower its own proof.
 * A proof covers this whole struct, with the prover's role. */
struct transcript {
    char role;
    struct {
        char format[sizeof FORMAT - 1];
        uint8_t nonce[NONCE_BYTES];
    } greeting;
    struct {
        char format[sizeof FORMAT - 1];
        uint8_t nonce[NONCE_BYTES]; /* the same on all of a leader's connections */
        uint8_t index;              /* 0 for control, and from 1 for the baseline's sockets */
    } hello;
};

static far_status check_format(const char *format)
{
    if (memcmp(format, FORMAT, sizeof FORMAT - 1) == 0)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_PROTOCOL,
                    "the other side is not `farcopy bench transfer` of this version");
}

static far_status send_proof(int socket, const uint8_t *key, struct transcript *said, char role)
{
    uint8_t proof[FAR_PROOF_BYTES];
    said->role = role;
    FAR_TRY(far_proof_make(key, said, sizeof *said, proof));
    return net_write(socket, proof, sizeof proof);
}

static far_status check_proof(int socket, const uint8_t *key, struct transcript *said, char role,
                              uint64_t until)
{
    uint8_t proof[FAR_PROOF_BYTES];
    said->role = role;
    FAR_TRY(net_read_until(socket, proof, sizeof proof, until));
    if (far_proof_check(key, said, sizeof *said, proof) == FAR_OK)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_AUTH, "the two sides' tokens differ: set FARCOPY_TOKEN to one value on "
                                  "both, such as that of one side's ~/.farcopy-token");
}

/* ---- The follower ---- */

static far_status examine(int socket, const uint8_t *key, struct transcript *said)
{
    uint64_t until = far_now() + PROOF_TIME;
    memcpy(said->greeting.format, FORMAT, sizeof said->greeting.format);
    FAR_TRY(far_random(said->greeting.nonce, NONCE_BYTES));
    FAR_TRY(net_write(socket, &said->greeting, sizeof said->greeting));
    FAR_TRY(net_read_until(socket, said->hello.format, sizeof said->hello.format, until));
    FAR_TRY(check_format(said->hello.format));
    FAR_TRY(net_read_until(socket, said->hello.nonce, NONCE_BYTES, until));
    FAR_TRY(net_read_until(socket, &said->hello.index, 1, until));
    far_status status = check_proof(socket, key, said, 'L', until);
    if (status == FAR_ERR_AUTH) /* a wrong proof tells the caller why, and nothing else */
        (void)net_write(socket, (uint8_t[FAR_PROOF_BYTES]){0}, FAR_PROOF_BYTES);
    return status == FAR_OK ? send_proof(socket, key, said, 'F') : status;
}

static far_status admit(int socket, const uint8_t *key, struct plain_link *link, uint8_t *leader)
{
    struct transcript said;
    FAR_TRY(examine(socket, key, &said));
    if (link->control < 0 && said.hello.index == 0) {
        memcpy(leader, said.hello.nonce, NONCE_BYTES);
        link->control = socket;
        return FAR_OK;
    }
    if (link->control < 0 || said.hello.index != link->socket_count + 1 ||
        memcmp(leader, said.hello.nonce, NONCE_BYTES) != 0)
        return FAR_FAIL(FAR_ERR_BUSY, "another run has begun");
    FAR_TRY(net_set_timeouts(socket));
    link->sockets[link->socket_count++] = socket;
    return FAR_OK;
}

static far_status admit_all(int listener, const uint8_t *key, struct plain_link *link)
{
    uint8_t leader[NONCE_BYTES] = {0};
    while (link->socket_count < PLAIN_MAX_CHANNELS) {
        int socket;
        FAR_TRY(net_accept(listener, link->control < 0, &socket));
        if (admit(socket, key, link, leader) != FAR_OK) {
            bench_remark("turned a caller away: %s", far_last_error());
            net_close(&socket);
        }
    }
    return FAR_OK;
}

far_status meeting_host(const char *address, struct plain_link *link, unsigned *port)
{
    uint8_t key[FAR_SECRET_BYTES];
    int listener;
    FAR_TRY(far_token_key(NULL, key));
    FAR_TRY(net_listen(address, &listener));
    far_status status = net_port(listener, port);
    if (status == FAR_OK) {
        bench_remark("listening on %.*s:%u", (int)(strrchr(address, ':') - address), address,
                     *port);
        status = admit_all(listener, key, link);
    }
    net_close(&listener);
    return status;
}

/* ---- The leader ---- */

static far_status introduce(int socket, const uint8_t *key, struct transcript *said)
{
    uint64_t until = far_now() + NET_TIMEOUT_SECONDS * FAR_SECOND;
    FAR_TRY(net_write(socket, &said->hello, sizeof said->hello));
    FAR_TRY(net_read_until(socket, &said->greeting, sizeof said->greeting, until));
    FAR_TRY(check_format(said->greeting.format));
    FAR_TRY(send_proof(socket, key, said, 'L'));
    return check_proof(socket, key, said, 'F', until);
}

far_status meeting_join(const char *address, struct plain_link *link)
{
    uint8_t key[FAR_SECRET_BYTES];
    struct transcript said = {0};
    memcpy(said.hello.format, FORMAT, sizeof said.hello.format);
    FAR_TRY(far_token_key(NULL, key));
    FAR_TRY(far_random(said.hello.nonce, NONCE_BYTES));
    FAR_TRY(net_connect(address, &link->control));
    FAR_TRY(introduce(link->control, key, &said));
    while (link->socket_count < PLAIN_MAX_CHANNELS) {
        int *socket = &link->sockets[link->socket_count];
        FAR_TRY(net_connect_again(link->control, socket));
        said.hello.index = (uint8_t)++link->socket_count;
        FAR_TRY(introduce(*socket, key, &said));
    }
    return FAR_OK;
}
