/* Small copies between host and GPU memory that the processor makes itself, through GDRCopy's
 * mapping of the GPU's memory. The GDRCopy library is opened at run time. */
#ifndef FAR_MEMORY_GDRCOPY_H
#define FAR_MEMORY_GDRCOPY_H

#include "memory/cache.h"

/* Reading across the bus is this much slower than writing. */
#define FAR_GDRCOPY_READ_PENALTY 16

/* Returns whether the library and its driver are installed. The first call loads the library. */
bool far_gdrcopy_present(void);

/* Acquires a mapping from the cache. Release it with far_cache_release. After an error, copy in
 * another way. */
far_status far_gdrcopy_map(const far_cache_request *request, far_registration **mapping);

/* Reads or writes at `address` on the GPU. Written bytes have arrived once a later read has
 * returned.
 *
 * The memory is mapped in sections of 2 MiB. A call that meets an unmapped section maps it for
 * later calls and returns an error. A caller that then copies in another way has paid for mapping
 * one section at most. */
far_status far_gdrcopy_copy(const far_registration *range, uint64_t address, char *host,
                            size_t length, bool write);

#endif
