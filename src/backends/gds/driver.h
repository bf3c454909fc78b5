/* The process's one session with the vendor's library, which all agents share. */
#ifndef FAR_BACKENDS_GDS_DRIVER_H
#define FAR_BACKENDS_GDS_DRIVER_H

#include "backends/gds/vendor.h"
#include "memory/cache.h"
#include "storage/table.h"

extern const far_gds_vendor *const far_gds;

/* What is known without opening the library, or after that if it is open. */
far_status far_gds_probe(far_gds_facts *facts);

/* The first call may take seconds. A failure is not remembered. */
far_status far_gds_open(far_gds_facts *facts);

/* Makes a GPU the calling thread's own, which must be one of farcopy's. -1 stands for any.
 * It goes before every call: cuFile may pop a context that it has not pushed. */
far_status far_gds_bind(int device);

/* Registers a file that is entered, on first use. Null if the library refuses it. */
void *far_gds_handle(far_file *file);

/* The registered buffer around `address`, which lies in an entered region, for far_cache_release.
 * It may end before the region does. With null the library copies through buffers of its own,
 * or takes host memory as it is. */
far_registration *far_gds_buffer(far_region *region, uint64_t address);

/* The first text that `ask` gives for the file of one of these regions, or null. */
const char *far_gds_ask_files(const far_side *files,
                              const char *(*ask)(const far_file *file, const void *context),
                              const void *context);

/* Why one of these file regions was refused, as a static text, or null if none was. */
const char *far_gds_refusal(const far_side *files);

/* Counts an entry against `gpu_limit`. Returns false if that is reached. */
bool far_gds_reserve(void);
void far_gds_unreserve(void);

#endif
