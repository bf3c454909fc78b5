/* A plug-in whose table is whichever the test program has put into `plugin_table`. */
#include <farcopy/backend/table.h>

extern const far_backend *plugin_table;
const far_backend *plugin_table;

const far_backend *far_backend_entry(uint32_t version)
{
    (void)version;
    return plugin_table;
}
