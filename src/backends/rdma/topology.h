/* Pairs two agents' ports, and finds the ports near some memory. */
#ifndef FAR_RDMA_TOPOLOGY_H
#define FAR_RDMA_TOPOLOGY_H

#include "backends/rdma/provider.h"

#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/region.h>

#define FAR_RDMA_ADDRESS_BYTES 58
#define FAR_RDMA_MOST_PAIRS (4 * FAR_RDMA_PORTS)

void far_rdma_address_write(far_writer *writer, const far_rdma_address *address);

/* Fails the reader if the address is invalid. */
void far_rdma_address_read(far_reader *reader, far_rdma_address *address);

/* ---- Pairs ---- */

/* One agent's ports, and as bits those that are nearest to its side of a transfer. */
typedef struct far_rdma_end {
    const far_rdma_address *ports;
    size_t count;
    uint32_t near;
} far_rdma_end;

/* A tier is used only while every pair of the tiers before it has failed. In tier 0 both ports are
 * near. Tier 1 gives each near port another partner, and tier 2 gives one to the other ports. */
typedef struct far_rdma_pair {
    unsigned local;
    unsigned remote;
    unsigned tier;
} far_rdma_pair;

/* Returns the number of pairs, which are in the order of their tiers. */
size_t far_rdma_pair_ports(const far_rdma_end *local, const far_rdma_end *remote,
                           far_rdma_pair *pairs);

/* ---- Locations ---- */

/* Where a card or some memory is. */
typedef struct far_rdma_location {
    int node;       /* the NUMA node, or -1 */
    char path[256]; /* of a PCI device in sysfs, or empty */
} far_rdma_location;

/* `device` is a folder of sysfs, or a link to one. */
void far_rdma_location_of_device(const char *device, far_rdma_location *location);
void far_rdma_location_of_memory(const far_region_view *region, far_rdma_location *location);

/* Returns a mask of the cards that share the most PCI bridges with the memory, or else its NUMA
 * node, or else of all cards. */
uint32_t far_rdma_nearest(const far_rdma_location *cards, size_t count,
                          const far_rdma_location *memory);

/* Remembers the ports nearest to one agent's memory, without a lock. An entry may push another out.
 * Each has half of an id's hash above the ports. */
typedef struct far_rdma_nearness {
    _Atomic uint64_t entries[512];
} far_rdma_nearness;

/* Regions with one id are taken to lie in one place: those of one GPU, and short regions of host
 * memory that are close together. */
static inline uint64_t far_rdma_nearness_id(const far_region_view *region)
{
    enum { CLOSE_BITS = 26 };
    if (region->kind == FAR_KIND_GPU)
        return (uint32_t)region->device;
    if (region->length >> CLOSE_BITS)
        return region->key | UINT64_C(1) << 41;
    return region->address >> CLOSE_BITS | UINT64_C(1) << 40;
}

/* Returns 0 if nothing is known. */
static inline uint32_t far_rdma_nearness_find(far_rdma_nearness *nearness, uint64_t id)
{
    uint64_t hash = far_hash_number(id);
    uint64_t entry = atomic_load(&nearness->entries[id % FAR_COUNT(nearness->entries)]);
    return entry >> 32 == hash >> 32 ? (uint32_t)entry : 0;
}

static inline void far_rdma_nearness_store(far_rdma_nearness *nearness, uint64_t id, uint32_t ports)
{
    atomic_store(&nearness->entries[id % FAR_COUNT(nearness->entries)],
                 far_hash_number(id) >> 32 << 32 | ports);
}

#endif
