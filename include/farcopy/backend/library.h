/* Vendors' libraries, which are opened at run time. */
#ifndef FARCOPY_BACKEND_LIBRARY_H
#define FARCOPY_BACKEND_LIBRARY_H

#include <dlfcn.h>
#include <stdbool.h>
#include <string.h>

/* Sets the function pointer at `slot`. Returns false, and makes it null, if the name is missing. */
static inline bool far_library_bind(void *library, const char *name, void *slot)
{
    void *function = dlsym(library, name);
    memcpy(slot, (void *)&function, sizeof function); /* ISO C has no cast for this */
    return function;
}

#endif
