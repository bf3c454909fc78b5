#include "net/interface_filter.h"

#include "net/address.h"

#include <farcopy/backend/parse.h>

#include <arpa/inet.h>
#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#define OPTION "interfaces (FARCOPY_INTERFACES): "

/* A position in the filter, and the item there. */
struct cursor {
    const char *rest;
    bool excludes;
    bool whole;
    char text[64];
    bool is_subnet; /* an address is a subnet with all its bits */
    far_address subnet;
    uint64_t bits;
};

static bool parse_subnet(struct cursor *item)
{
    char host[sizeof item->text];
    uint8_t bytes[16];
    const char *slash = strchrnul(item->text, '/');
    (void)snprintf(host, sizeof host, "%.*s", (int)(slash - item->text), item->text);
    size_t length = strchr(host, ':') ? 16 : 4;
    if (inet_pton(length == 4 ? AF_INET : AF_INET6, host, bytes) != 1)
        return false;
    item->subnet = far_address_make(bytes, length, 0);
    /* As in bind, the address of zeros stands for all. */
    item->bits = memcmp(bytes, (const uint8_t[16]){0}, length) == 0 ? 0 : 8 * length;
    return !*slash || (far_parse_count(slash + 1, &item->bits) && item->bits <= 8 * length);
}

static bool next_item(struct cursor *item)
{
    const char *text;
    size_t length;
    if (!far_parse_item(&item->rest, &text, &length))
        return false;
    for (; length > 0 && (*text == '^' || *text == '='); text++, length--)
        *(*text == '^' ? &item->excludes : &item->whole) = true;
    (void)snprintf(item->text, sizeof item->text, "%.*s", (int)length, text);
    item->is_subnet = parse_subnet(item);
    return true;
}

static bool has_interface(const struct ifaddrs *all, const char *name)
{
    while (all && strcmp(all->ifa_name, name) != 0)
        all = all->ifa_next;
    return all;
}

/* A prefix does not split a number, so eth1 never selects eth10. The name of an interface is no
 * prefix, so eth0 does not select eth0.100. */
static bool is_prefix(const char *text, const char *name, const struct ifaddrs *all)
{
    size_t length = strlen(text);
    return length > 0 && strncasecmp(text, name, length) == 0 &&
           !(isdigit((unsigned char)name[length - 1]) && isdigit((unsigned char)name[length])) &&
           !has_interface(all, text);
}

static bool matches(const struct cursor *item, const struct ifaddrs *all,
                    const struct ifaddrs *entry)
{
    far_address address;
    if (item->is_subnet)
        return far_address_copy(&address, entry->ifa_addr) &&
               far_address_match(&address, &item->subnet, (unsigned)item->bits);
    return strcasecmp(item->text, "all") == 0 || fnmatch(item->text, entry->ifa_name, 0) == 0 ||
           (!item->whole && is_prefix(item->text, entry->ifa_name, all));
}

bool far_interface_filter_allows(const char *filter, const struct ifaddrs *all,
                                 const struct ifaddrs *entry)
{
    bool allowed = *filter == '^';
    for (struct cursor item = {.rest = filter}; next_item(&item);)
        if (matches(&item, all, entry))
            allowed = !item.excludes;
    return allowed;
}

static far_status refuse(const char *filter, const struct ifaddrs *all)
{
    char names[160] = "";
    size_t used = 0;
    for (const struct ifaddrs *one = all; one && used < sizeof names; one = one->ifa_next)
        if (!has_interface(one->ifa_next, one->ifa_name))
            used += (size_t)snprintf(names + used, sizeof names - used, "%s%s", used ? ", " : "",
                                     one->ifa_name);
    return FAR_FAIL(FAR_ERR_INVALID,
                    OPTION
                    "'%.64s' selects no interface; give names, prefixes, globs, addresses or "
                    "subnets, and ^ before those to leave out. This host has %s%s",
                    filter, names, used < sizeof names ? "" : "...");
}

far_status far_interface_filter_check(const char *filter, const struct ifaddrs *all)
{
    for (struct cursor item = {.rest = filter}; next_item(&item);)
        if (!item.is_subnet && strchr(item.text, '/'))
            return FAR_FAIL(FAR_ERR_INVALID, OPTION "'%s' is not a subnet such as 10.0.0.0/8",
                            item.text);

    const struct ifaddrs *one = all;
    while (one && !far_interface_filter_allows(filter, all, one))
        one = one->ifa_next;
    if (!one)
        return refuse(filter, all);

    for (struct cursor item = {.rest = filter}; next_item(&item) && !item.excludes;) {
        for (one = all; one && !matches(&item, all, one);)
            one = one->ifa_next;
        if (!one)
            far_log(FAR_LOG_WARN, OPTION "'%s' selects no interface of this host", item.text);
    }
    return FAR_OK;
}
