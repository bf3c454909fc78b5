/* Libraries that an agent must refuse to load. The build picks the flaw. */
#include <farcopy/backend/table.h>

#ifndef NO_ENTRY
const far_backend *far_backend_entry(uint32_t version)
{
    static far_backend table = {.size = sizeof table};
    if (far_backend_builtin("local", &table) != FAR_OK)
        return NULL;
    table.version = version;
#ifdef OLD_VERSION
    table.version = 0;
#else
    table.submit = NULL;
#endif
    return &table;
}
#endif
