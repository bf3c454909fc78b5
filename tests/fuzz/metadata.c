/* Metadata, and the addresses in it. The length and the checksum are put right first, or nothing
 * would get past them. No address is ever dialled. */
#include "core/metadata.h"
#include "core/peer.h"
#include "fuzz/fuzz.h"
#include "net/listener.h"
#include "util/crypto.h"

#include <farcopy/backend/bytes.h>

#include <stdlib.h>

enum { LENGTH_AT = 12, HEADER_BYTES = 20 };

static far_agent *agent;

void fuzz_prepare(void)
{
    static uint8_t memory[4][64];
    agent = fuzz_agent("reader");
    far_agent *other = fuzz_agent("writer");
    for (size_t i = 0; i < FAR_COUNT(memory); i++) {
        void *blob;
        size_t length;
        far_region *region;
        require(far_agent_metadata(other, NULL, 0, &blob, &length) == FAR_OK);
        fuzz_seed(blob, length);
        far_free(blob);
        require(far_region_register(other, memory[i], sizeof memory[i], NULL, &region) == FAR_OK);
    }
    require(far_agent_destroy(other) == FAR_OK);
}

static void inspect(far_peer *peer)
{
    far_region_info regions[8] = {FAR_INIT(regions[0])};
    size_t count;
    require(far_peer_regions(peer, regions, FAR_COUNT(regions), &count) == FAR_OK);
    for (size_t i = 0; i < far_min(count, FAR_COUNT(regions)); i++) {
        far_list *list;
        far_block whole = {regions[i].address, regions[i].length, 0};
        require(whole.length > 0 && whole.address + whole.length > whole.address);
        if (far_list_create(agent, peer, regions[i].kind, &whole, 1, &list) == FAR_OK)
            require(far_list_release(list) == FAR_OK);
    }
    size_t length;
    far_endpoints endpoints;
    const void *address = far_metadata_address(peer->first_addresses, "tcp", &length);
    if (address && far_endpoints_parse(address, length, &endpoints) == FAR_OK) {
        require(endpoints.count <= FAR_MAX_ENDPOINTS);
        free(endpoints.list);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    far_peer *peer;
    if (far_peer_add(agent, bytes, length, &peer) == FAR_OK)
        require(far_peer_remove(peer) == FAR_OK);
    if (length < HEADER_BYTES + FAR_CHECKSUM_BYTES)
        return 0;
    uint8_t *blob = malloc(length);
    require(blob);
    memcpy(blob, bytes, length);
    far_write_number(&(far_writer){blob, length, LENGTH_AT, false}, length, 8);
    size_t covered = length - FAR_CHECKSUM_BYTES;
    require(far_checksum(blob, covered, blob + covered) == FAR_OK);
    if (far_peer_add(agent, blob, length, &peer) == FAR_OK) {
        far_peer *again;
        require(far_peer_add(agent, blob, length, &again) == FAR_OK && again == peer);
        inspect(peer);
        require(far_peer_remove(peer) == FAR_OK);
    }
    free(blob);
    return 0;
}
