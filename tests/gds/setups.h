/* The ways in which the `gds` path is tested, on whichever cuFile the loader finds. */
#ifndef TESTS_GDS_SETUPS_H
#define TESTS_GDS_SETUPS_H

#include "file/cases.h"
#include "gpu/media.h"

static exemption exemptions[2];

static const char *gds_lacking(void)
{
    static far_path_info info;
    if (gpu_lacking())
        return gpu_lacking();
    if (!gpu_is_standin())
        exemptions[0] = (exemption){"idle_agents_sleep", "cuFile's own threads poll while idle"};
    if (!info.size)
        info = path_probe("paths=gds", "gds");
    return info.available ? direct_lacking() : info.detail;
}

#define SETUP(title, settings, memory, file)                                                       \
    {                                                                                              \
        .name = (title), .path = "gds", .options = "paths=gds " settings, .placement = SAME_AGENT, \
        .local = &memory##_medium, .remote = &file##_medium, .unavailable = gds_lacking,           \
        .exemptions = exemptions                                                                   \
    }

static const setup setups[] = {
    SETUP("batch", "gds_mode=batch", gpu, direct),
    SETUP("mt", "gds_mode=mt", gpu, direct),
    SETUP("batch_host", "gds_mode=batch", host, direct),
    SETUP("narrow", "gds_batch_limit=1 gds_batch_pool_size=1 gds_max_request_size=64KiB", gpu,
          cached),
};

#endif
