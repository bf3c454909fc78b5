/* Which ports to use, which of two agents' belong together, and which are near some memory. */
#ifndef FAR_RDMA_TOPOLOGY_H
#define FAR_RDMA_TOPOLOGY_H

#include "base/bytes.h"

#define FAR_RDMA_PORTS 32 /* so that a set of them is one word */
#define FAR_RDMA_PLACE_BYTES 256

/* A port, as the metadata gives it. */
typedef struct far_rdma_address {
    uint8_t gid[16];
    uint16_t lid;
    uint8_t mtu;   /* an enum ibv_mtu */
    uint8_t reads; /* that it serves at a time on a queue pair */
    bool ethernet;
    char name[32]; /* such as "mlx5_0:1" */
} far_rdma_address;

#define FAR_RDMA_ADDRESS_BYTES 53

void far_rdma_address_write(far_writer *writer, const far_rdma_address *address);

/* Fails the reader if it makes no sense. */
void far_rdma_address_read(far_reader *reader, far_rdma_address *address);

bool far_rdma_gid_is_ipv4(const uint8_t *gid);

/* The items of a text like "mlx5_0,mlx5_1:2" that name a port, as a bit each; `*all` gets them all.
 */
uint64_t far_rdma_items_naming(const char *list, const char *device, unsigned port, uint64_t *all);

typedef struct far_rdma_pair {
    unsigned local;
    unsigned remote;
} far_rdma_pair;

/* Gives each port of either side the partner that suits it best, and shares one only where none is
 * left. Returns the number of pairs, up to FAR_RDMA_PORTS. */
size_t far_rdma_pair_ports(const far_rdma_address *local, size_t local_count,
                           const far_rdma_address *remote, size_t remote_count,
                           far_rdma_pair *pairs);

/* Where a card or some memory is. */
typedef struct far_rdma_place {
    int node;                        /* NUMA, or -1 */
    char path[FAR_RDMA_PLACE_BYTES]; /* of a PCI device under /sys/devices, or empty */
} far_rdma_place;

/* `device` is a folder of sysfs, or a link to one. */
void far_rdma_place_of_device(const char *device, far_rdma_place *place);
void far_rdma_place_of_memory(const far_region_view *region, far_rdma_place *place);

/* The cards that share the most PCI bridges with the memory, or else its node, or else all. */
uint32_t far_rdma_nearest(const far_rdma_place *cards, size_t count, const far_rdma_place *memory);

#endif
