/* Chooses which ports to use, pairs two agents' ports, and finds the ports near some memory. */
#ifndef FAR_RDMA_TOPOLOGY_H
#define FAR_RDMA_TOPOLOGY_H

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/region.h>

#define FAR_RDMA_PORTS 32 /* so that a set of ports is one word */
#define FAR_RDMA_LOCATION_BYTES 256

/* A port, as the metadata gives it. */
typedef struct far_rdma_address {
    uint8_t gid[16];
    uint16_t lid;
    uint8_t mtu;   /* an enum ibv_mtu */
    uint8_t reads; /* the most reads that it serves at a time on a queue pair */
    bool ethernet;
    char name[32]; /* such as "mlx5_0:1" */
} far_rdma_address;

#define FAR_RDMA_ADDRESS_BYTES 53

void far_rdma_address_write(far_writer *writer, const far_rdma_address *address);

/* Fails the reader if the address is invalid. */
void far_rdma_address_read(far_reader *reader, far_rdma_address *address);

bool far_rdma_gid_is_ipv4(const uint8_t *gid);

/* Returns a bit for each item of a list like "mlx5_0,mlx5_1:2" that names the port. `*all` gets a
 * bit for every item. */
uint64_t far_rdma_items_naming(const char *list, const char *device, unsigned port, uint64_t *all);

typedef struct far_rdma_port_pair {
    unsigned local;
    unsigned remote;
} far_rdma_port_pair;

/* Gives each port of either side the partner that suits it best, and shares a partner only where no
 * free one is left. Returns the number of pairs, up to FAR_RDMA_PORTS. */
size_t far_rdma_pair_ports(const far_rdma_address *local, size_t local_count,
                           const far_rdma_address *remote, size_t remote_count,
                           far_rdma_port_pair *pairs);

/* Where a card or some memory is. */
typedef struct far_rdma_location {
    int node;                           /* the NUMA node, or -1 */
    char path[FAR_RDMA_LOCATION_BYTES]; /* of a PCI device under /sys/devices, or empty */
} far_rdma_location;

/* `device` is a folder of sysfs, or a link to one. */
void far_rdma_location_of_device(const char *device, far_rdma_location *location);
void far_rdma_location_of_memory(const far_region_view *region, far_rdma_location *location);

/* Returns a mask of the cards that share the most PCI bridges with the memory, or else its NUMA
 * node, or else of all cards. */
uint32_t far_rdma_nearest(const far_rdma_location *cards, size_t count,
                          const far_rdma_location *memory);

#endif
