/* The process's one session with the vendor's library, which all agents share. */
#ifndef FAR_STORAGE_GDS_DRIVER_H
#define FAR_STORAGE_GDS_DRIVER_H

#include "backends/storage/gds/vendor.h"
#include "backends/storage/table.h"

#include <farcopy/backend/link.h>
#include <farcopy/backend/pinning.h>

extern const far_gds_vendor *const far_gds;

/* Loads the library without opening it, and reports the capabilities that are known so far. */
far_status far_gds_probe(far_gds_caps *caps);

/* Opens the library, which may take seconds the first time. After a failure the next call tries
 * again. */
far_status far_gds_open(far_gds_caps *caps);

/* Makes a GPU's context current on the calling thread, which must be one of farcopy's threads. A
 * device of -1 leaves the thread as it is. Call this before every call to the library, because
 * cuFile may pop a context that it has not pushed. */
far_status far_gds_bind(int device);

/* Returns the library's handle for an entered file, and registers the file on first use. Returns
 * null if the library refuses the file. */
void *far_gds_handle(far_file *file);

/* Returns the registered buffer that contains `address`, which lies in an entered region. The
 * buffer may end before the region does. Release it with far_cache_release. If the result is null,
 * the library copies GPU memory through its own buffers, and uses host memory as it is. */
far_registration *far_gds_buffer(far_region *region, uint64_t address);

/* Calls `ask` on the file of each region in turn, and returns the first text that it gives, or
 * null. */
const char *far_gds_query_files(const far_side *files,
                                const char *(*ask)(const far_file *file, const void *context),
                                const void *context);

/* Returns a static text that says why the library refused one of these files, or null if it refused
 * none. */
const char *far_gds_refusal(const far_side *files);

/* Counts one batch entry against `gpu_limit`. Returns false if the limit is reached. */
bool far_gds_reserve(void);
void far_gds_unreserve(void);

#endif
