/* OpenSSL takes process-wide locks, so every call to it holds off forks. */
#include "util/crypto.h"

#include <farcopy/backend/crypto.h>
#include <farcopy/backend/fork.h>
#include <farcopy/backend/link.h>

#include <errno.h>
#include <openssl/crypto.h>
#include <openssl/evp.h>
#include <openssl/hmac.h>
#include <string.h>
#include <sys/random.h>

/* OpenSSL would free its state at exit, under the threads of agents that are still open. Only the
 * process's first call to it can prevent that. A failure here shows in the first real call. */
__attribute__((constructor)) static void keep_openssl_at_exit(void)
{
    (void)OPENSSL_init_crypto(OPENSSL_INIT_NO_ATEXIT, NULL);
}

far_status far_checksum(const void *bytes, size_t length, uint8_t *checksum)
{
    uint8_t digest[EVP_MAX_MD_SIZE];
    far_fork_block();
    int done = EVP_Digest(bytes, length, digest, NULL, EVP_sha256(), NULL);
    far_fork_unblock();
    if (!done)
        return FAR_FAIL(FAR_ERR_SYSTEM, "OpenSSL could not compute SHA-256");
    memcpy(checksum, digest, FAR_CHECKSUM_BYTES);
    return FAR_OK;
}

far_status far_proof_make(const uint8_t *secret, const void *text, size_t length, uint8_t *proof)
{
    far_fork_block();
    bool done = HMAC(EVP_sha256(), secret, FAR_SECRET_BYTES, text, length, proof, NULL);
    far_fork_unblock();
    return done ? FAR_OK : FAR_FAIL(FAR_ERR_SYSTEM, "OpenSSL could not compute HMAC-SHA-256");
}

far_status far_proof_check(const uint8_t *secret, const void *text, size_t length,
                           const uint8_t *proof)
{
    uint8_t expected[FAR_PROOF_BYTES];
    FAR_TRY(far_proof_make(secret, text, length, expected));
    if (CRYPTO_memcmp(expected, proof, sizeof expected) != 0)
        return FAR_FAIL(FAR_ERR_AUTH, "the other end did not prove the metadata's secret");
    return FAR_OK;
}

far_status far_random(void *bytes, size_t length)
{
    for (size_t done = 0; done < length;) {
        ssize_t got = getrandom((char *)bytes + done, length - done, 0);
        if (got < 0 && errno != EINTR)
            return far_fail_errno(errno, "getrandom");
        done += got > 0 ? (size_t)got : 0;
    }
    return FAR_OK;
}
