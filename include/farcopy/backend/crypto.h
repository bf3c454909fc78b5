/* Proofs of an agent's secret, and random bytes. */
#ifndef FARCOPY_BACKEND_CRYPTO_H
#define FARCOPY_BACKEND_CRYPTO_H

#include <farcopy/farcopy.h>

#ifdef __cplusplus
extern "C" {
#endif

/* HMAC-SHA-256 of `text` under `secret`, and a comparison in constant time. */
#define FAR_PROOF_BYTES 32
FAR_API far_status far_proof_make(const uint8_t *secret, const void *text, size_t length,
                                  uint8_t *proof);
FAR_API far_status far_proof_check(const uint8_t *secret, const void *text, size_t length,
                                   const uint8_t *proof);
FAR_API far_status far_random(void *bytes, size_t length);

#ifdef __cplusplus
}
#endif

#endif
