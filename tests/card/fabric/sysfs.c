/* Each host's made-up sysfs, after Linux's Documentation/ABI/stable/sysfs-class-infiniband.
 *
 * A GPU and a card share a PCIe switch, two switches share a root complex, and two of those share a
 * NUMA node. */
#include "fabric.h"

#include "gpu/standin/pages.h"

#include <endian.h>
#include <fcntl.h>
#include <ftw.h>
#include <limits.h>
#include <stdarg.h>
#include <sys/stat.h>

#define FORMATTED(first) __attribute__((format(printf, first, (first) + 1)))

/* The text lasts for the next seven calls. */
FORMATTED(1) static const char *text(const char *format, ...)
{
    static char texts[8][PATH_MAX];
    static unsigned next;
    char *made = texts[next++ % COUNT(texts)];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(made, PATH_MAX, format, arguments);
    va_end(arguments);
    return made;
}

static void make_parents(const char *path)
{
    char parent[PATH_MAX];
    snprintf(parent, sizeof parent, "%s", path);
    *strrchr(parent, '/') = '\0';
    if (mkdir(parent, 0700) != 0 && errno == ENOENT) {
        make_parents(parent);
        mkdir(parent, 0700);
    }
}

/* A reader sees the old content or the new. Null content removes the file. */
static void put(const char *place, const char *name, const char *content)
{
    char path[PATH_MAX];
    char draft[PATH_MAX];
    snprintf(path, sizeof path, "%s/%s", place, name);
    snprintf(draft, sizeof draft, "%s/draft", folder);
    if (!content) {
        unlink(path);
        return;
    }
    make_parents(path);
    int file = open(draft, O_WRONLY | O_CREAT | O_CLOEXEC, 0400);
    if (file < 0 || dprintf(file, "%s\n", content) < 0 || close(file) || rename(draft, path))
        die(path);
}

static void link_to(const char *target, const char *path)
{
    make_parents(path);
    if (symlink(target, path) != 0)
        die(path);
}

/* Port 0 of a switch has the GPU, and port 1 the card. */
static const char *device_folder(int host, int gpu, int port)
{
    int root = standin_switch_bus(gpu & ~1) - 1;
    int bus = standin_switch_bus(gpu);
    return text("%s/host%d/devices/pci0000:%02x/0000:%02x:%02x.0/0000:%02x:00.0/0000:%02x:%02x.0/"
                "0000:%02x:00.0",
                folder, host, root, root, 1 + gpu % 2, bus, bus + 1, port,
                standin_gpu_bus(gpu) + port);
}

static void add_device(int host, int gpu, int port, uint32_t vendor, uint32_t part)
{
    char place[PATH_MAX];
    snprintf(place, sizeof place, "%s", device_folder(host, gpu, port));
    put(place, "vendor", text("0x%04x", vendor));
    put(place, "device", text("0x%04x", part));
    put(place, "class", port == 0 ? "0x030200" : model->infiniband ? "0x020700" : "0x020000");
    put(place, "numa_node", gpu < CARD_GPUS / 2 ? "0" : "1");
    link_to(place, text("%s/host%d/bus/pci/devices%s", folder, host, strrchr(place, '/')));
}

void sysfs_add_host(int host)
{
    for (int gpu = 0; gpu < CARD_GPUS; gpu++)
        add_device(host, gpu, 0, 0x10de, 0x2330);
}

static void add_card(const card *shown, const char *device, const char *place)
{
    int host = shown->number / CARD_PER_HOST;
    add_device(host, shown->view.facts.gpu, 1, model->vendor, model->part);
    put(place, "node_type", "1: CA");
    put(place, "ports/1/link_layer", model->infiniband ? "InfiniBand" : "Ethernet");
    put(place, "ports/1/rate", "400 Gb/sec (4X NDR)");
    put(device, text("net/rail%d/ifindex", shown->number % CARD_PER_HOST),
        text("%d", 1000 + shown->number % CARD_PER_HOST));
    link_to(device, text("%s/device", place));
    link_to(place, text("%s/host%d/class/infiniband/%s", folder, host, shown->view.facts.name));
}

/* The attributes of an empty entry cannot be read. */
static void show_gid(const char *place, unsigned index, const struct ibv_gid_entry *entry)
{
    char digits[41];
    const char *type = entry->gid_type == IBV_GID_TYPE_ROCE_V2 ? "RoCE v2" : "IB/RoCE v1";
    unsigned interface = entry->ndev_ifindex;
    for (size_t i = 0; i < 8; i++)
        snprintf(digits + 5 * i, 6, "%02x%02x:", entry->gid.raw[2 * i], entry->gid.raw[2 * i + 1]);
    digits[39] = '\0';
    put(place, text("ports/1/gids/%u", index), digits);
    put(place, text("ports/1/gid_attrs/types/%u", index), entry->port_num ? type : NULL);
    put(place, text("ports/1/gid_attrs/ndevs/%u", index),
        interface ? text("%s%u", interface < 1100 ? "rail" : "overlay", interface % 100) : NULL);
}

void sysfs_show(const card *shown, const card_view *before)
{
    const card_view *view = &shown->view;
    char device[PATH_MAX];
    char place[PATH_MAX];
    snprintf(device, sizeof device, "%s",
             device_folder(shown->number / CARD_PER_HOST, view->facts.gpu, 1));
    snprintf(place, sizeof place, "%s/infiniband/%s", device, view->facts.name);
    if (!before)
        add_card(shown, device, place);
    put(place, "ports/1/state", shown->set.up ? "4: ACTIVE" : "1: DOWN");
    put(place, "ports/1/lid", text("0x%x", view->port.lid));
    for (unsigned i = 0; i < view->port.pkey_tbl_len; i++)
        put(place, text("ports/1/pkeys/%u", i), text("0x%04x", view->pkeys[i]));
    for (unsigned i = 0; i < GIDS; i++) /* NOLINTNEXTLINE(*-comparison,cert-*) */
        if (!before || memcmp(&before->gids[i], &view->gids[i], sizeof *view->gids) != 0)
            show_gid(place, i, &view->gids[i]);
    /* NVIDIA's own driver has this file, in the form that UCX's ib_iface.c reads. */
    put(place, "tc/1/traffic_class",
        shown->set.traffic_class ? text("Global tclass=%d", (int)shown->set.traffic_class) : NULL);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

void sysfs_remove(void)
{
    nftw(folder, remove_entry, 16, FTW_DEPTH | FTW_PHYS);
}
