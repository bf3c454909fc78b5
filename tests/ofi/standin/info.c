/* The calls that describe the library and its cards. */
#include "ofi/standin/standin.h"

uint32_t fi_version(void)
{
    return plays("efa_emulated_2_1") ? FI_VERSION(2, 1) : FI_VERSION(2, 3);
}

const char *fi_strerror(int errnum)
{
    return errnum == FI_ENODATA ? "No data available" : "Stand-in's error";
}

static void *duplicate(const void *original, size_t size)
{
    void *made = allocate(size);
    return original ? memcpy(made, original, size) : made;
}

static char *duplicate_text(const char *text)
{
    return text ? duplicate(text, strlen(text) + 1) : NULL;
}

struct fi_info *fi_dupinfo(const struct fi_info *info)
{
    struct fi_info *made = duplicate(info, sizeof *info);
    made->next = NULL;
    made->tx_attr = duplicate(made->tx_attr, sizeof *made->tx_attr);
    made->rx_attr = duplicate(made->rx_attr, sizeof *made->rx_attr);
    made->ep_attr = duplicate(made->ep_attr, sizeof *made->ep_attr);
    made->domain_attr = duplicate(made->domain_attr, sizeof *made->domain_attr);
    made->fabric_attr = duplicate(made->fabric_attr, sizeof *made->fabric_attr);
    made->domain_attr->name = duplicate_text(made->domain_attr->name);
    made->fabric_attr->prov_name = duplicate_text(made->fabric_attr->prov_name);
    return made;
}

void fi_freeinfo(struct fi_info *info)
{
    for (struct fi_info *next; info; info = next) {
        next = info->next;
        free(info->domain_attr->name);
        free(info->fabric_attr->prov_name);
        free(info->tx_attr);
        free(info->rx_attr);
        free(info->ep_attr);
        free(info->domain_attr);
        free(info->fabric_attr);
        free(info);
    }
}

/* The host has two cards, which are listed against the order of their names. */
int fi_getinfo(uint32_t version, const char *node, const char *service, uint64_t flags,
               const struct fi_info *hints, struct fi_info **info)
{
    RULE(!node && !service);
    if (flags & FI_PROV_ATTR_ONLY && getenv("STANDIN_CHANGES")) /* as any thread may meanwhile */
        setenv("STANDIN_CHANGES", "after", 1);
    const char *card = getenv("STANDIN_FABRIC");
    if (!card || flags & FI_PROV_ATTR_ONLY)
        return -FI_ENODATA;
    bool cxi = strcmp(card, "cxi") == 0;
    const char *provider = cxi ? "cxi" : "efa";
    const char *asked = hints->fabric_attr->prov_name;
    int modes = FI_MR_ALLOCATED | FI_MR_PROV_KEY |
                (cxi ? FI_MR_ENDPOINT : FI_MR_VIRT_ADDR | FI_MR_LOCAL | FI_MR_HMEM);
    if ((asked && strcmp(asked, provider) != 0) || modes & ~hints->domain_attr->mr_mode ||
        hints->ep_attr->type != FI_EP_RDM)
        return -FI_ENODATA;
    RULE(version >= FI_VERSION(1, 18)); /* or EFA would do no RDMA */
    *info = NULL;
    for (int i = 0; i < 2; i++) {
        struct fi_info *offer = fi_dupinfo(hints);
        char name[32];
        snprintf(name, sizeof name, cxi ? "cxi%d" : "rdmap%ds0-rdm", i);
        offer->domain_attr->name = duplicate_text(name);
        offer->domain_attr->mr_mode = modes;
        offer->domain_attr->mr_key_size = cxi ? 8 : 4;
        offer->ep_attr->max_msg_size = 1 << 30;
        offer->ep_attr->protocol = cxi ? 2 : 1;
        offer->tx_attr->size = offer->rx_attr->size = 8192;
        if (!asked)
            offer->fabric_attr->prov_name = duplicate_text(provider);
        offer->next = *info;
        *info = offer;
    }
    return 0;
}
