#include "backends/rdma/topology.h"

#include "backends/rdma/cards.h"

#include <farcopy/backend/gpu.h>
#include <farcopy/backend/parse.h>

#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

/* No subnet is taken to be narrower than this prefix, which is /28 in IPv4. */
enum { LONGEST_PREFIX = 124 };

void far_rdma_address_write(far_writer *writer, const far_rdma_address *address)
{
    far_write_bytes(writer, address->name, sizeof address->name);
    far_write_bytes(writer, address->network, sizeof address->network);
    far_write_number(writer, address->fabric, 8);
    far_write_number(writer, address->ordinal, 1);
    far_write_number(writer, address->piece_bits, 1);
}

void far_rdma_address_read(far_reader *reader, far_rdma_address *address)
{
    const uint8_t *name = far_read_bytes(reader, sizeof address->name);
    const uint8_t *network = far_read_bytes(reader, sizeof address->network);
    address->fabric = far_read_number(reader, 8);
    address->ordinal = (uint8_t)far_read_number(reader, 1);
    address->piece_bits = (uint8_t)far_read_number(reader, 1);
    if (!name || !network || name[sizeof address->name - 1] ||
        address->piece_bits < FAR_RDMA_LEAST_PIECE_BITS ||
        address->piece_bits > FAR_RDMA_MOST_PIECE_BITS) {
        reader->failed = true;
        return;
    }
    memcpy(address->name, name, sizeof address->name);
    memcpy(address->network, network, sizeof address->network);
}

/* ---- Pairs ---- */

/* Returns 0 if the two ports cannot talk. A longer common prefix suggests one subnet, and so one
 * rail of the fabric. Where prefixes do not decide, cards are taken to be cabled in one order. */
static unsigned affinity(const far_rdma_address *a, const far_rdma_address *b)
{
    unsigned bits = 0;
    while (bits < LONGEST_PREFIX &&
           !((a->network[bits / 8] ^ b->network[bits / 8]) & 0x80 >> bits % 8))
        bits++;
    return a->fabric == b->fabric ? 1 + 2 * bits + (a->ordinal == b->ordinal) : 0;
}

/* The state of the search for one tier. */
struct pairing {
    const far_rdma_end *local;
    const far_rdma_end *remote;
    unsigned tier;
    uint32_t taken[FAR_RDMA_PORTS]; /* for each local port, its partners in any tier */
    unsigned local_uses[FAR_RDMA_PORTS];
    unsigned remote_uses[FAR_RDMA_PORTS];
};

/* Returns 0 unless the pair is allowed in this tier and gives a partner to a port that needs one.
 * Ports are shared only where no free one is left. */
static unsigned score(const struct pairing *pairing, unsigned i, unsigned j)
{
    bool local_needs = pairing->tier == 2 || pairing->local->near >> i & 1;
    bool remote_needs = pairing->tier == 2 || pairing->remote->near >> j & 1;
    bool helps =
        (local_needs && !pairing->local_uses[i]) || (remote_needs && !pairing->remote_uses[j]);
    if (!helps || pairing->taken[i] >> j & 1 ||
        (pairing->tier == 0 && !(local_needs && remote_needs)))
        return 0;
    unsigned fit = affinity(&pairing->local->ports[i], &pairing->remote->ports[j]);
    unsigned uses = pairing->local_uses[i] + pairing->remote_uses[j];
    return fit ? fit + (2 * FAR_RDMA_PORTS - uses) * 1024 : 0;
}

static bool find_best(const struct pairing *pairing, far_rdma_pair *pair)
{
    unsigned best = 0;
    for (unsigned i = 0; i < pairing->local->count; i++)
        for (unsigned j = 0; j < pairing->remote->count; j++) {
            unsigned each = score(pairing, i, j);
            if (each > best)
                *pair = (far_rdma_pair){i, j, pairing->tier};
            best = (unsigned)far_max(best, each);
        }
    return best;
}

size_t far_rdma_pair_ports(const far_rdma_end *local, const far_rdma_end *remote,
                           far_rdma_pair *pairs)
{
    struct pairing pairing = {.local = local, .remote = remote};
    size_t count = 0;
    for (; pairing.tier <= 2; pairing.tier++) {
        /* The last tier is only for ports that have no partner yet. */
        if (pairing.tier == 1) {
            memset(pairing.local_uses, 0, sizeof pairing.local_uses);
            memset(pairing.remote_uses, 0, sizeof pairing.remote_uses);
        }
        for (; count < FAR_RDMA_MOST_PAIRS && find_best(&pairing, &pairs[count]); count++) {
            pairing.taken[pairs[count].local] |= UINT32_C(1) << pairs[count].remote;
            pairing.local_uses[pairs[count].local]++;
            pairing.remote_uses[pairs[count].remote]++;
        }
    }
    return count;
}

/* ---- Locations ---- */

void far_rdma_location_of_device(const char *device, far_rdma_location *location)
{
    char path[PATH_MAX];
    char text[32];
    *location = (far_rdma_location){.node = -1};
    if (!realpath(device, path))
        return;
    const char *within = strstr(path, "/devices/pci");
    (void)snprintf(location->path, sizeof location->path, "%s", within ? within : path);
    (void)snprintf(path, sizeof path, "%s/numa_node", device);
    if (far_read_text(path, text, sizeof text))
        location->node = (int)strtol(text, NULL, 10);
}

void far_rdma_location_of_memory(const far_region_view *region, far_rdma_location *location)
{
    char bus_id[32];
    char device[PATH_MAX];
    *location = (far_rdma_location){.node = -1};
    if (region->kind == FAR_KIND_HOST) {
        (void)syscall(SYS_get_mempolicy, &location->node, NULL, 0UL, region->address,
                      (unsigned long)(MPOL_F_NODE | MPOL_F_ADDR)); /* else the node stays unknown */
    } else if (far_gpu_bus_id(region->device, bus_id, sizeof bus_id) == FAR_OK) {
        (void)snprintf(device, sizeof device, "%s/bus/pci/devices/%s", far_rdma_sysfs(), bus_id);
        far_rdma_location_of_device(device, location);
    }
}

/* The folders of PCI roots and bridges have a colon in their names. */
static unsigned closeness(const far_rdma_location *a, const far_rdma_location *b)
{
    unsigned shared = 0;
    bool on_bus = false;
    for (size_t i = 0; a->path[i] && a->path[i] == b->path[i]; i++) {
        shared += on_bus && a->path[i] == '/';
        on_bus = a->path[i] == ':' || (on_bus && a->path[i] != '/');
    }
    return 2 * shared + (a->node >= 0 && a->node == b->node);
}

uint32_t far_rdma_nearest(const far_rdma_location *cards, size_t count,
                          const far_rdma_location *memory)
{
    uint32_t nearest = 0;
    unsigned best = 0;
    for (size_t i = 0; i < count; i++) {
        unsigned score = closeness(&cards[i], memory);
        if (score > best)
            nearest = 0;
        if (score >= best)
            nearest |= UINT32_C(1) << i;
        best = (unsigned)far_max(best, score);
    }
    return nearest;
}
