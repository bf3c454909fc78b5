/* The cards: their profiles, settings and addresses, and which of them reach each other. */
#include "fabric.h"

#include <endian.h>

/* Limits that come from firmware have values that are usual for the family.
 *
 * mlx5      providers/mlx5/qp.c binds at most 2 GiB to a window.
 * bnxt_re   Linux's hw/bnxt_re advertises windows and refuses more than 2^39 bytes with ENOMEM. Its
 *           provider has no call to allocate a window.
 * ionic     Linux's hw/ionic/ionic_ibdev.c has RoCE v2 alone, and lets one registration take half
 *           of the card's page table. It advertises IBV_ATOMIC_GLOB, which the fabric cannot keep.
 */
static const profile profiles[] = {
    {"mlx5", "mlx5_", 0x15b3, 0x1021, .roce_v1 = true, .limits = ""},
    {"mlx5_ib", "mlx5_", 0x15b3, 0x1021, .infiniband = true, .limits = ""},
    {"bnxt_re", "bnxt_re", 0x14e4, 0x1760, .roce_v1 = true,
     .limits = "max_mr_size=512G max_window=0 max_sge=6 max_inline=96 max_rd_atom=126 "
               "max_mr=256K max_qp=64K"},
    {"ionic", "ionic_", 0x1dd8, 0x1002,
     .limits = "max_mr_size=2G max_pages=1M max_sge=8 max_inline=32 max_qp_wr=65535 "
               "max_cqe=65435 max_message=2G max_mr=128K max_qp=8K"},
    {"null", "null_", 0, 0, .roce_v1 = true, .null = true, .limits = ""},
};

static const settings presets = {.up = 1,
                                 .hurry = 1,
                                 .mtu = 4096,
                                 .switch_mtu = 4096,
                                 .dmabuf = 1,
                                 .max_mr_size = UINT64_MAX,
                                 .max_pages = UINT64_MAX,
                                 .max_mr = 1 << 23,
                                 .max_qp = 1 << 17,
                                 .max_qp_wr = 1 << 15,
                                 .max_cqe = (1 << 22) - 1,
                                 .max_sge = 30,
                                 .max_inline = 828,
                                 .max_rd_atom = 16,
                                 .max_message = 1 << 30,
                                 .max_window = UINT64_C(1) << 31,
                                 .atomics = 1};

enum { MOST_GID_SHIFT = 8, MOST_ADDRESS = 6, OVERLAY_NET = 172 };

const profile *model = profiles;

static card cards[CARD_MOST];
static uint64_t host_count = 1, card_count_per_host = 2, skew;
static enum { FLAT, ROUTED, ISOLATED } rails;

card *card_numbered(int number)
{
    bool exists = number >= 0 && (uint64_t)number / CARD_PER_HOST < host_count &&
                  (uint64_t)number % CARD_PER_HOST < card_count_per_host;
    return exists ? &cards[number] : NULL;
}

/* ---- What a card shows --------------------------------------------------------------------- */

/* Linux, core/roce_gid_mgmt.c: an address has an entry for each RoCE version of the card. */
static uint32_t add_gids(card_view *view, uint32_t index, union ibv_gid gid, uint32_t interface)
{
    if (model->roce_v1) {
        view->gids[index] = (struct ibv_gid_entry){gid, index, 1, IBV_GID_TYPE_ROCE_V1, interface};
        index++;
    }
    view->gids[index] = (struct ibv_gid_entry){gid, index, 1, IBV_GID_TYPE_ROCE_V2, interface};
    return index + 1;
}

static union ibv_gid ipv4_gid(int a, int b, int c, int d)
{
    return (union ibv_gid){
        .raw = {[10] = 0xff, 0xff, (uint8_t)a, (uint8_t)b, (uint8_t)c, (uint8_t)d}};
}

static void give_addresses(card *self)
{
    card_view *view = &self->view;
    int index = self->number % CARD_PER_HOST;
    int station = 1 + self->number + CARD_MOST * (int)self->set.address;
    union ibv_gid link_local = {
        .global = {htobe64(UINT64_C(0xfe80) << 48), view->device.node_guid}};
    memset(view->gids, 0, sizeof view->gids);
    view->pkeys[0] = self->set.limited_pkey && model->infiniband ? 0x7fff : 0xffff;
    view->pkeys[1] = self->set.limited_pkey ? 0x8001 : 0;
    if (model->infiniband) {
        view->port.lid = (uint16_t)station;
        view->gids[0] = (struct ibv_gid_entry){link_local, 0, 1, IBV_GID_TYPE_IB, 0};
        return;
    }
    uint32_t interface = 1000 + (uint32_t)index;
    uint32_t next = add_gids(view, 0, link_local, interface) + (uint32_t)self->set.gid_shift;
    if (self->set.overlay)
        next = add_gids(view, next, ipv4_gid(OVERLAY_NET, 17, 0, station), interface + 100);
    add_gids(view, next, ipv4_gid(10, rails == FLAT ? 0 : 1 + index, 0, station), interface);
}

static enum ibv_mtu mtu_code(uint64_t bytes)
{
    enum ibv_mtu code = IBV_MTU_256;
    while (code < IBV_MTU_4096 && 256U << code <= bytes)
        code++;
    return code;
}

static void update_view(card *self)
{
    enum { WIDTH_4X = 2, SPEED_NDR = 128, DISABLED = 3, LINK_UP = 5 };
    const settings *set = &self->set;
    card_view *view = &self->view;
    __be64 guid = htobe64(UINT64_C(0x020000fffe000001) + (uint64_t)self->number);
    view->device = (struct ibv_device_attr){
        .fw_ver = "stand-in",
        .node_guid = guid,
        .sys_image_guid = guid,
        .max_mr_size = set->max_mr_size,
        .page_size_cap = ~UINT64_C(0xfff),
        .vendor_id = model->vendor,
        .vendor_part_id = model->part,
        .max_qp = (int)set->max_qp,
        .max_qp_wr = (int)set->max_qp_wr,
        .device_cap_flags = IBV_DEVICE_PORT_ACTIVE_EVENT | IBV_DEVICE_RC_RNR_NAK_GEN |
                            IBV_DEVICE_MEM_WINDOW | IBV_DEVICE_MEM_WINDOW_TYPE_2B,
        .max_sge = (int)set->max_sge,
        .max_sge_rd = (int)set->max_sge,
        .max_cq = 1 << 24,
        .max_cqe = (int)set->max_cqe,
        .max_mr = (int)set->max_mr,
        .max_mw = (int)set->max_mr,
        .max_pd = 1 << 23,
        .max_qp_rd_atom = (int)set->max_rd_atom,
        .max_qp_init_rd_atom = (int)set->max_rd_atom,
        .max_res_rd_atom = (int)(set->max_rd_atom * set->max_qp),
        .atomic_cap = set->atomics ? IBV_ATOMIC_HCA : IBV_ATOMIC_NONE,
        .max_pkeys = model->infiniband ? PKEYS : 1,
        .phys_port_cnt = 1};
    view->port = (struct ibv_port_attr){.state = set->up ? IBV_PORT_ACTIVE : IBV_PORT_DOWN,
                                        .max_mtu = IBV_MTU_4096,
                                        .active_mtu = mtu_code(set->mtu),
                                        .gid_tbl_len = GIDS,
                                        .max_msg_sz = (uint32_t)set->max_message,
                                        .pkey_tbl_len = view->device.max_pkeys,
                                        .max_vl_num = 1,
                                        .active_width = WIDTH_4X,
                                        .active_speed = SPEED_NDR,
                                        .phys_state = set->up ? LINK_UP : DISABLED,
                                        .link_layer = model->infiniband ? IBV_LINK_LAYER_INFINIBAND
                                                                        : IBV_LINK_LAYER_ETHERNET,
                                        .flags = model->infiniband ? 0 : IBV_QPF_GRH_REQUIRED};
    view->max_window = set->max_window;
    view->null = model->null;
    give_addresses(self);
}

/* ---- Settings ------------------------------------------------------------------------------ */

static bool parse_number(const char *text, uint64_t *value)
{
    static const struct {
        const char *suffix;
        uint64_t factor;
    } units[] = {{"", 1},      {"K", 1 << 10},  {"M", 1 << 20},    {"G", 1 << 30},
                 {"us", 1000}, {"ms", 1000000}, {"s", NANOSECONDS}};
    char *end;
    uint64_t number = strtoull(text, &end, 10);
    for (size_t i = 0; *text >= '0' && *text <= '9' && i < COUNT(units); i++)
        if (strcmp(end, units[i].suffix) == 0)
            return !__builtin_mul_overflow(number, units[i].factor, value);
    return false;
}

static bool take_setting(settings *set, const char *name, const char *value)
{
#define MATCH(member)                                                                              \
    if (strcmp(name, #member) == 0)                                                                \
        return parse_number(value, &set->member) && set->hurry &&                                  \
               set->gid_shift <= MOST_GID_SHIFT && set->address <= MOST_ADDRESS;
    SETTINGS(MATCH)
#undef MATCH
    return false;
}

static bool take_first_setting(settings *set, const char *name, const char *value)
{
    static const char *const layouts[] = {"flat", "routed", "isolated"};
    for (size_t i = 0; i < COUNT(profiles); i++)
        if (strcmp(name, "profile") == 0 && strcmp(value, profiles[i].name) == 0) {
            model = &profiles[i];
            return true;
        }
    for (unsigned i = 0; i < COUNT(layouts); i++)
        if (strcmp(name, "rails") == 0 && strcmp(value, layouts[i]) == 0) {
            rails = i;
            return true;
        }
    if (strcmp(name, "hosts") == 0)
        return parse_number(value, &host_count) && host_count <= CARD_HOSTS;
    if (strcmp(name, "cards") == 0)
        return parse_number(value, &card_count_per_host) && card_count_per_host <= CARD_PER_HOST;
    return strcmp(name, "skew") == 0 ? parse_number(value, &skew) : take_setting(set, name, value);
}

static bool parse(const char *text, settings *set,
                  bool (*take)(settings *set, const char *name, const char *value))
{
    char word[64];
    for (int used; sscanf(text, "%63s%n", word, &used) == 1; text += used) {
        char *value = word;
        const char *name = strsep(&value, "=");
        if (!value || !take(set, name, value)) {
            fprintf(stderr, "with-cards: the setting '%s' is unknown or has a bad value\n", name);
            return false;
        }
    }
    return true;
}

bool cards_create(const char *text)
{
    /* The first reading finds the profile, and the second overrides the profile's limits. */
    settings set = presets;
    if (!parse(text, &set, take_first_setting) || !parse(model->limits, &set, take_setting) ||
        !parse(text, &set, take_first_setting))
        return false;
    for (int number = 0; number < CARD_MOST; number++) {
        int host = number / CARD_PER_HOST;
        int index = number % CARD_PER_HOST;
        card *self = card_numbered(number);
        if (!self)
            continue;
        *self = (card){.number = number, .set = set};
        card_facts *facts = &self->view.facts;
        snprintf(facts->name, sizeof facts->name, "%s%d", model->prefix, index);
        facts->gpu = (int)(((uint64_t)index + skew * (uint64_t)(host + 1)) % CARD_GPUS);
        update_view(self);
        if (index == 0)
            sysfs_add_host(host);
        sysfs_show(self, NULL);
    }
    return true;
}

static void change(card *self, const settings *set)
{
    card_view before = self->view;
    const card_view *after = &self->view;
    self->set = *set;
    update_view(self);
    sysfs_show(self, &before);
    publish_rules(self);
    if (before.port.state != after->port.state)
        raise_port_event(self, set->up ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
    if (before.port.lid != after->port.lid)
        raise_port_event(self, IBV_EVENT_LID_CHANGE);
    if (memcmp(before.gids, after->gids, sizeof before.gids) != 0) /* NOLINT(*-comparison,cert-*) */
        raise_port_event(self, IBV_EVENT_GID_CHANGE);
    if (before.pkeys[0] != after->pkeys[0])
        raise_port_event(self, IBV_EVENT_PKEY_CHANGE);
    gpu_writes_flush(self, -1);
}

static bool is_chosen(int each, int number)
{
    return (number == CARD_ALL || number == each) && card_numbered(each);
}

int cards_set(int number, const char *text)
{
    int error = ENODEV;
    for (int each = 0; each < CARD_MOST; each++) {
        if (!is_chosen(each, number))
            continue;
        settings set = cards[each].set;
        if (!parse(text, &set, take_setting))
            return EINVAL;
        change(&cards[each], &set);
        error = 0;
    }
    return error;
}

int cards_count(int number, card_counts *sum)
{
    uint64_t totals[sizeof *sum / sizeof(uint64_t)] = {0};
    uint64_t counts[COUNT(totals)];
    for (int each = 0; each < CARD_MOST; each++) {
        memcpy(counts, &cards[each].counts, sizeof counts);
        for (size_t i = 0; is_chosen(each, number) && i < COUNT(totals); i++)
            totals[i] += counts[i];
    }
    memcpy(sum, totals, sizeof *sum);
    return number == CARD_ALL || card_numbered(number) ? 0 : ENODEV;
}

/* ---- The switches -------------------------------------------------------------------------- */

static bool has_gid(const card *self, const union ibv_gid *gid, uint32_t type)
{
    for (const struct ibv_gid_entry *each = self->view.gids; each < self->view.gids + GIDS; each++)
        if (each->port_num && each->gid_type == type &&
            !memcmp(each->gid.raw, gid->raw, sizeof *gid))
            return true;
    return false;
}

static bool is_addressed(const card *target, const pair *sender)
{
    const struct ibv_ah_attr *path = &sender->attr.ah_attr;
    return (!model->infiniband || target->view.port.lid == path->dlid) &&
           (!path->is_global || has_gid(target, &path->grh.dgid, sender->source.gid_type));
}

/* A router passes neither RoCE v1, which has no IP header, nor a link-local address. */
static bool is_wired(const card *from, const card *to, const pair *sender)
{
    const uint8_t *source = sender->source.gid.raw;
    const uint8_t *destination = sender->attr.ah_attr.grh.dgid.raw;
    bool one_subnet = rails == FLAT || from->number % CARD_PER_HOST == to->number % CARD_PER_HOST;
    if (model->infiniband)
        return one_subnet || rails == ROUTED;
    bool ipv4 = source[0] == 0;
    if (ipv4 && (source[12] == OVERLAY_NET || destination[12] == OVERLAY_NET))
        return from->number / CARD_PER_HOST == to->number / CARD_PER_HOST;
    return one_subnet ||
           (rails == ROUTED && ipv4 && sender->source.gid_type == IBV_GID_TYPE_ROCE_V2);
}

card *card_reached(const pair *sender)
{
    card *from = card_of(sender);
    const struct ibv_gid_entry *present = &from->view.gids[sender->source.gid_index];
    if (!from->set.up || from->view.port.lid != sender->source_lid ||
        memcmp(present->gid.raw, sender->source.gid.raw, sizeof present->gid) != 0)
        return NULL;
    for (int number = 0; number < CARD_MOST; number++) {
        card *to = card_numbered(number);
        if (!to || !is_addressed(to, sender))
            continue;
        bool passes = to->set.up && !to->set.cut && !from->set.cut && is_wired(from, to, sender);
        return to == from || passes ? to : NULL;
    }
    return NULL;
}
