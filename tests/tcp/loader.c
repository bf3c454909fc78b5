/* A plug-in that gives the table which the test program has put here. */
#include <farcopy/backend/table.h>

FAR_API const far_backend *loader_table;

const far_backend *far_backend_entry(uint32_t version)
{
    (void)version;
    return loader_table;
}
