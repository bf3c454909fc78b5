#include "backends/rdma/topology.h"

#include <farcopy/backend/gpu.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/thread.h>

#include <limits.h>
#include <linux/mempolicy.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { LARGEST_MTU = 5 };

void far_rdma_address_write(far_writer *writer, const far_rdma_address *address)
{
    far_write_bytes(writer, address->gid, sizeof address->gid);
    far_write_number(writer, address->lid, 2);
    far_write_number(writer, address->mtu, 1);
    far_write_number(writer, address->reads, 1);
    far_write_number(writer, address->ethernet, 1);
    far_write_bytes(writer, address->name, sizeof address->name);
}

void far_rdma_address_read(far_reader *reader, far_rdma_address *address)
{
    const uint8_t *gid = far_read_bytes(reader, sizeof address->gid);
    address->lid = (uint16_t)far_read_number(reader, 2);
    address->mtu = (uint8_t)far_read_number(reader, 1);
    address->reads = (uint8_t)far_read_number(reader, 1);
    address->ethernet = far_read_number(reader, 1);
    const uint8_t *name = far_read_bytes(reader, sizeof address->name);
    if (!gid || !name || !address->mtu || address->mtu > LARGEST_MTU || !address->reads ||
        name[sizeof address->name - 1]) {
        reader->failed = true;
        return;
    }
    memcpy(address->gid, gid, sizeof address->gid);
    memcpy(address->name, name, sizeof address->name);
}

bool far_rdma_gid_is_ipv4(const uint8_t *gid)
{
    static const uint8_t mapped[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid, mapped, sizeof mapped) == 0;
}

uint64_t far_rdma_items_naming(const char *list, const char *device, unsigned port, uint64_t *all)
{
    char full[128];
    size_t full_length = (size_t)snprintf(full, sizeof full, "%s:%u", device, port);
    uint64_t naming = 0;
    const char *item;
    size_t length;
    *all = 0;
    for (uint64_t bit = 1; bit && far_parse_item(&list, &item, &length); bit <<= 1) {
        *all |= bit;
        if ((length == strlen(device) || length == full_length) && strncmp(item, full, length) == 0)
            naming |= bit;
    }
    return naming;
}

/* ---- Pairs ---- */

/* Returns 0 if the two ports cannot talk. On Ethernet a longer common prefix suggests one subnet,
 * and so one rail of the fabric. Where prefixes do not decide, cards are taken to be cabled in the
 * same order. */
static unsigned affinity(const far_rdma_address *a, const far_rdma_address *b, bool same_index)
{
    unsigned bits = 0;
    while (bits < 128 && !((a->gid[bits / 8] ^ b->gid[bits / 8]) & 0x80 >> bits % 8))
        bits++;
    if (a->ethernet != b->ethernet ||
        (a->ethernet ? far_rdma_gid_is_ipv4(a->gid) != far_rdma_gid_is_ipv4(b->gid) : bits < 64))
        return 0;
    return 1 + 2 * (a->ethernet ? bits : 0) + same_index;
}

size_t far_rdma_pair_ports(const far_rdma_address *local, size_t local_count,
                           const far_rdma_address *remote, size_t remote_count,
                           far_rdma_port_pair *pairs)
{
    unsigned local_uses[FAR_RDMA_PORTS] = {0};
    unsigned remote_uses[FAR_RDMA_PORTS] = {0};
    size_t count = 0;
    for (; count < FAR_RDMA_PORTS; count++) {
        unsigned best = 0;
        for (unsigned i = 0; i < local_count; i++)
            for (unsigned j = 0; j < remote_count; j++) {
                unsigned score = affinity(&local[i], &remote[j], i == j);
                if (!score || (local_uses[i] && remote_uses[j]))
                    continue;
                score += (2 * FAR_RDMA_PORTS - local_uses[i] - remote_uses[j]) * 1024;
                if (score > best)
                    pairs[count] = (far_rdma_port_pair){i, j};
                best = (unsigned)far_max(best, score);
            }
        if (!best)
            break;
        local_uses[pairs[count].local]++;
        remote_uses[pairs[count].remote]++;
    }
    return count;
}

/* ---- Locations ---- */

void far_rdma_location_of_device(const char *device, far_rdma_location *location)
{
    char path[PATH_MAX];
    char text[32];
    *location = (far_rdma_location){.node = -1};
    if (realpath(device, path))
        (void)snprintf(location->path, sizeof location->path, "%s", path);
    (void)snprintf(path, sizeof path, "%s/numa_node", device);
    if (far_read_text(path, text, sizeof text))
        location->node = (int)strtol(text, NULL, 10);
}

void far_rdma_location_of_memory(const far_region_view *region, far_rdma_location *location)
{
    char bus_id[32];
    char device[64];
    *location = (far_rdma_location){.node = -1};
    if (region->kind == FAR_KIND_HOST) {
        (void)syscall(SYS_get_mempolicy, &location->node, NULL, 0UL, region->address,
                      (unsigned long)(MPOL_F_NODE | MPOL_F_ADDR)); /* else the node stays unknown */
    } else if (far_gpu_bus_id(region->device, bus_id, sizeof bus_id) == FAR_OK) {
        (void)snprintf(device, sizeof device, "/sys/bus/pci/devices/%s", bus_id);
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
