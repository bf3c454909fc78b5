/* Small copies between host and GPU memory that the processor makes itself, through a mapping of
 * the GPU's memory from GDRCopy. That library is opened at run time. */
#ifndef FAR_MEMORY_GDRCOPY_H
#define FAR_MEMORY_GDRCOPY_H

#include "memory/cache.h"

/* Reading across the bus is this much slower than writing. */
#define FAR_GDRCOPY_READ_PENALTY 16

/* Whether the library and its driver are there. The first call looks. */
bool far_gdrcopy_present(void);

/* Takes a mapping from the cache, for far_cache_release. After an error, copy in another way. */
far_status far_gdrcopy_map(const far_cache_request *request, far_registration **mapping);

/* `address` is on the GPU. Written bytes have arrived once a later read has returned.
 *
 * The memory is mapped in windows of 2 MiB. A call that lacks one maps it for the next time and
 * gives an error, so that a caller who then copies in another way has paid for one window at most.
 */
far_status far_gdrcopy_write(const far_registration *mapping, uint64_t address, const void *from,
                             size_t length);
far_status far_gdrcopy_read(const far_registration *mapping, void *to, uint64_t address,
                            size_t length);

#endif
