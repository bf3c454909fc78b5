/* The texts of options: numbers with units, and the filter of interfaces. */
#include "fuzz/fuzz.h"
#include "net/address.h"
#include "net/interface_filter.h"
#include "util/log.h"
#include "util/options.h"

#include <farcopy/backend/parse.h>

#include <stdlib.h>
#include <string.h>

void fuzz_prepare(void)
{
    static const char *const seeds[] = {"1.5 GiB", "'30 seconds'",
                                        "eth, ^=eth1;10.0.0.0/8 ::/0 e*"};
    for (size_t i = 0; i < FAR_COUNT(seeds); i++)
        fuzz_seed(seeds[i], strlen(seeds[i]));
    require(far_log_configure("off") == FAR_OK);
}

static void check_round_trip(const char *text, bool (*parse)(const char *, uint64_t *),
                             void (*format)(uint64_t, char *, size_t))
{
    uint64_t value;
    uint64_t again;
    char written[32];
    if (!parse(text, &value))
        return;
    format(value, written, sizeof written);
    require(parse(written, &again) && again == value);
}

static void check_filter(const char *filter)
{
    far_address address = far_address_make((const uint8_t[]){10, 0, 0, 1}, 4, 0);
    struct ifaddrs second = {.ifa_name = "eth10"};
    struct ifaddrs first = {.ifa_next = &second, .ifa_name = "eth1", .ifa_addr = &address.any};
    if (far_interface_filter_check(filter, &first) == FAR_OK)
        require(far_interface_filter_allows(filter, &first, &first) ||
                far_interface_filter_allows(filter, &first, &second));
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    char *text = strndup((const char *)bytes, length);
    require(text);
    check_round_trip(text, far_parse_size, far_format_size);
    check_round_trip(text, far_parse_duration, far_format_duration);
    far_agent_options resolved;
    far_agent_options given = {.size = sizeof given, .interfaces = text};
    require(far_options_resolve(&resolved, &given) == FAR_OK);
    if (resolved.interfaces)
        check_filter(resolved.interfaces);
    far_options_release(&resolved);
    free(text);
    return 0;
}
