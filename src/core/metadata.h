/* The metadata blob. docs/wire-format.md gives its layout. */
#ifndef FAR_CORE_METADATA_H
#define FAR_CORE_METADATA_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/intern.h>
#include <farcopy/backend/region.h>

/* A blob that has been checked from end to end. Its pointers lead into the blob. */
typedef struct far_metadata {
    bool whole; /* it lists every memory region that its agent had */
    uint64_t incarnation;
    uint64_t metadata_epoch; /* how many revocations came before the blob */
    uint64_t generation;     /* no region up to this generation was still being registered */
    const uint8_t *secret;
    const uint8_t *addresses;
    size_t addresses_length;
    const uint8_t *regions;
    size_t region_count;
    size_t region_bytes; /* of each */
    char name[FAR_MAX_NAME + 1];
} far_metadata;

far_status far_metadata_parse(const void *blob, size_t length, far_metadata *metadata);

/* A memory region as it crosses to a peer. */
#define FAR_REGION_RECORD_BYTES 64
void far_region_write(far_writer *writer, const far_region_view *view);
far_region_view far_region_read(const uint8_t *record);

/* Whether what a peer says of a memory region is well formed. */
bool far_region_view_is_valid(const far_region_view *view);

/* Adds what a blob says to a peer, or on failure changes nothing. */
far_status far_metadata_load(const far_metadata *metadata, far_peer *peer);

/* One backend's address in a peer's, or null. */
const void *far_metadata_address(const far_interned *addresses, const char *backend,
                                 size_t *length);

#endif
