/* A checksum from OpenSSL. Proofs and random bytes are in the backend kit. */
#ifndef FAR_UTIL_CRYPTO_H
#define FAR_UTIL_CRYPTO_H

#include <farcopy/backend/common.h>

#define FAR_CHECKSUM_BYTES 8

/* The first bytes of the SHA-256 digest. */
far_status far_checksum(const void *bytes, size_t length, uint8_t *checksum);

#endif
