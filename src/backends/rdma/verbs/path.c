/* Chooses a port's GID, partition, MTU and traffic class. */
#include "backends/rdma/verbs/verbs.h"

#include <farcopy/backend/parse.h>

#include <arpa/inet.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

enum {
    MAX_GIDS = 256,
    FULL_MEMBER = 0x8000,
    USUAL_TRAFFIC_CLASS = 106, /* DSCP 26 with ECN, for which sites build their lossless queue */
    PATH_BYTES = IBV_SYSFS_PATH_MAX + 96,
};

bool far_verbs_gid_is_ipv4(const union ibv_gid *gid)
{
    static const uint8_t mapped[12] = {[10] = 0xff, [11] = 0xff};
    return memcmp(gid->raw, mapped, sizeof mapped) == 0;
}

bool far_verbs_names_port(const char *text, size_t length, const char *device, unsigned number)
{
    char full[IBV_SYSFS_NAME_MAX + 8];
    size_t full_length = (size_t)snprintf(full, sizeof full, "%s:%u", device, number);
    return (length == strlen(device) || length == full_length) && strncmp(text, full, length) == 0;
}

/* Reads the first line of a file in the port's folder of sysfs. */
static bool read_attribute(const far_verbs_port *port, const char *folder, int index, char *text,
                           size_t size)
{
    char path[PATH_BYTES];
    (void)snprintf(path, sizeof path, "%s/ports/%u/%s/%d", port->context->device->ibdev_path,
                   port->number, folder, index);
    if (!far_read_text(path, text, size))
        return false;
    text[strcspn(text, "\n")] = '\0';
    return true;
}

/* ---- The option ---- */

/* Which of a port's GIDs the option allows. */
struct wish {
    int index;           /* or -1 */
    uint8_t network[16]; /* of which `bits` count */
    unsigned bits;
};

static bool parse_network(char *text, struct wish *wish)
{
    char *slash = strchr(text, '/');
    uint64_t bits;
    if (!slash || !far_parse_count(slash + 1, &bits) || bits > 128)
        return false;
    *slash = '\0';
    wish->network[10] = wish->network[11] = 0xff;
    bool ipv4 = inet_pton(AF_INET, text, wish->network + 12) == 1;
    wish->bits = (unsigned)bits + (ipv4 ? 96 : 0);
    return wish->bits <= 128 && (ipv4 || inet_pton(AF_INET6, text, wish->network) == 1);
}

static bool parse_wish(const char *item, size_t length, struct wish *wish)
{
    char text[64];
    uint64_t index;
    *wish = (struct wish){.index = -1};
    if (length >= sizeof text)
        return false;
    (void)snprintf(text, sizeof text, "%.*s", (int)length, item);
    if (!far_parse_count(text, &index))
        return strcmp(text, "auto") == 0 || parse_network(text, wish);
    wish->index = (int)far_min(index, MAX_GIDS);
    return index < MAX_GIDS;
}

/* An item is a wish, after "PORT=" if it is not for all ports. The last that applies decides.
 * `port` may be null. */
static far_status read_option(const char *option, const far_verbs_port *port, struct wish *wish)
{
    const char *item;
    size_t length;
    *wish = (struct wish){.index = -1};
    for (const char *rest = option; far_parse_item(&rest, &item, &length);) {
        const char *equals = memchr(item, '=', length);
        size_t skipped = equals ? (size_t)(equals - item) + 1 : 0;
        struct wish each;
        if (!parse_wish(item + skipped, length - skipped, &each))
            return FAR_FAIL(FAR_ERR_INVALID,
                            "rdma_gid_index (FARCOPY_RDMA_GID_INDEX): '%.*s' is not auto, 0 to %d, "
                            "a subnet such as 10.1.0.0/16, or one of these after PORT=",
                            (int)length, item, MAX_GIDS - 1);
        if (!equals || (port && far_verbs_names_port(item, skipped - 1, port->context->device->name,
                                                     port->number)))
            *wish = each;
    }
    return FAR_OK;
}

far_status far_verbs_check_gid_option(const char *text)
{
    struct wish wish;
    return read_option(text, NULL, &wish);
}

/* ---- GIDs ---- */

static bool is_wished(const struct wish *wish, const union ibv_gid *gid)
{
    for (unsigned bit = 0; bit < wish->bits; bit++)
        if ((gid->raw[bit / 8] ^ wish->network[bit / 8]) & 0x80 >> bit % 8)
            return false;
    return true;
}

/* The GIDs of the interfaces that are stacked on a card, such as a container network's, are in its
 * table too. The card's own interface, or its bond, is listed in its folder. */
static bool is_own_interface(const far_verbs_port *port, int index)
{
    char name[32];
    char path[PATH_BYTES];
    if (!read_attribute(port, "gid_attrs/ndevs", index, name, sizeof name))
        return false;
    (void)snprintf(path, sizeof path, "%s/device/net/%s", port->context->device->ibdev_path, name);
    if (access(path, F_OK) == 0)
        return true;
    (void)snprintf(path, sizeof path, "%s/class/net/%s/bonding", far_rdma_sysfs(), name);
    return access(path, F_OK) == 0;
}

/* In this order: RoCE v2, which can be routed; an address that someone has configured; the card's
 * own interface; IPv4. */
static int score_gid(const far_verbs_port *port, int index, const union ibv_gid *gid)
{
    char type[32];
    bool routable =
        read_attribute(port, "gid_attrs/types", index, type, sizeof type) && strstr(type, "v2");
    bool ipv4 = far_verbs_gid_is_ipv4(gid);
    bool link_local = ipv4 ? gid->raw[12] == 169 && gid->raw[13] == 254 : gid->raw[0] == 0xfe;
    return 1 + 8 * routable + 4 * !link_local + 2 * is_own_interface(port, index) + ipv4;
}

static far_status choose_gid(const far_verbs_port *port, int table_length, far_verbs_path *path)
{
    enum { PERFECT = 16 };
    struct wish wish;
    FAR_TRY(read_option(port->settings->rdma_gid_index, port, &wish));
    if (!path->ethernet)
        wish = (struct wish){.index = wish.index < 0 ? 0 : wish.index};
    int first = wish.index < 0 ? 0 : wish.index;
    int limit = wish.index < 0 ? MAX_GIDS : first + 1;
    int best = 0;
    for (int index = first; index < limit && index < table_length && best < PERFECT; index++) {
        union ibv_gid gid;
        if (far_verbs.query_gid(port->context, port->number, index, &gid) != 0 ||
            !gid.global.interface_id || !is_wished(&wish, &gid))
            continue;
        int score = score_gid(port, index, &gid);
        if (score <= best)
            continue;
        best = score;
        path->gid = gid;
        path->gid_index = (uint8_t)index;
    }
    if (!best)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s has no GID%s", port->base.address.name,
                        wish.index < 0 && !wish.bits ? "" : " that rdma_gid_index allows");
    return FAR_OK;
}

/* ---- The rest ---- */

/* Two limited members of a partition cannot talk to each other. */
static far_status choose_pkey(const far_verbs_port *port, int table_length, far_verbs_path *path)
{
    const char *option = port->options[FAR_VERBS_PKEY].text;
    bool any = strcmp(option, "auto") == 0;
    char *end = NULL;
    unsigned long wanted = any ? 0 : strtoul(option, &end, 0);
    if (!any && (*end || wanted > UINT16_MAX || !(wanted & ~(unsigned long)FULL_MEMBER)))
        return FAR_FAIL(FAR_ERR_INVALID,
                        "rdma_pkey (FARCOPY_RDMA_PKEY): '%s' is not auto or a key such as 0x8001",
                        option);
    for (int index = 0; !path->ethernet && index < table_length; index++) {
        __be16 stored;
        if (far_verbs.query_pkey(port->context, port->number, index, &stored) != 0)
            continue;
        unsigned key = ntohs(stored);
        if (any ? key > FULL_MEMBER : (key | FULL_MEMBER) == (wanted | FULL_MEMBER)) {
            path->pkey_index = (uint16_t)index;
            return FAR_OK;
        }
    }
    return any || path->ethernet ? FAR_OK
                                 : FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s is not in the partition %s",
                                            port->base.address.name, option);
}

/* NVIDIA's own driver shows the class that the site has set for the card. */
static uint8_t choose_traffic_class(const far_verbs_port *port, bool ethernet)
{
    static const char label[] = "Global tclass=";
    char path[PATH_BYTES];
    char text[64];
    if (port->settings->rdma_traffic_class || !ethernet)
        return (uint8_t)far_or_zero(port->settings->rdma_traffic_class);
    (void)snprintf(path, sizeof path, "%s/tc/%u/traffic_class", port->context->device->ibdev_path,
                   port->number);
    const char *found = far_read_text(path, text, sizeof text) ? strstr(text, label) : NULL;
    long value = found ? strtol(found + strlen(label), NULL, 10) : -1;
    return value >= 0 && value <= UINT8_MAX ? (uint8_t)value : USUAL_TRAFFIC_CLASS;
}

far_status far_verbs_path_find(const far_verbs_port *port, far_verbs_path *path)
{
    const char *name = port->base.address.name;
    struct ibv_port_attr link = {0};
    int error = far_verbs.query_port(port->context, port->number, (void *)&link);
    if (error)
        return far_verbs_fail(error, "ibv_query_port", name);
    if (link.state != IBV_PORT_ACTIVE)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s is not active", name);
    *path = (far_verbs_path){.lid = link.lid,
                             .mtu = link.active_mtu,
                             .ethernet = link.link_layer == IBV_LINK_LAYER_ETHERNET};
    path->global = path->ethernet || link.flags & IBV_QPF_GRH_REQUIRED;
    path->traffic_class = choose_traffic_class(port, path->ethernet);
    while (path->mtu > IBV_MTU_256 &&
           UINT64_C(128) << path->mtu > port->options[FAR_VERBS_MTU].number)
        path->mtu--;
    FAR_TRY(choose_pkey(port, link.pkey_tbl_len, path));
    return choose_gid(port, link.gid_tbl_len, path);
}
