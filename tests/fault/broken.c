/* Libraries that an agent must refuse to load. The build picks the flaw. */
#include <farcopy/backend/table.h>

#ifndef NO_ENTRY
const far_backend *far_backend_entry(uint32_t version)
{
    static far_backend table;
    table = *far_backend_builtin("local");
    table.version = version;
#ifdef OLD_VERSION
    table.version = 0;
#else
    table.submit = NULL;
#endif
    return &table;
}
#endif
