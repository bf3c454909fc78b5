/* Turns requests into entries for the vendor's library. Both engines use this code. */
#ifndef FAR_STORAGE_GDS_ENTRY_H
#define FAR_STORAGE_GDS_ENTRY_H

#include "backends/storage/gds/driver.h"
#include "backends/storage/request.h"

typedef enum far_gds_step {
    FAR_GDS_ENDED,  /* The request has completed or failed. */
    FAR_GDS_LATER,  /* Call again later. */
    FAR_GDS_ISSUED, /* Carry out the entry, and pass its result to far_gds_end. */
} far_gds_step;

static inline int far_gds_device(const far_storage_request *request)
{
    return far_region_view_of(request->memory_region)->device;
}

/* Makes the entry for the rest of a request that has begun, and binds the thread to the request's
 * GPU. */
far_gds_step far_gds_begin(far_storage_request *request, far_gds_entry *entry);

/* Returns true if the request has ended, and false if the rest needs another entry. */
bool far_gds_end(far_storage_request *request, int64_t result);

/* Carries out the entry with a blocking call, and returns the result of far_gds_end. */
bool far_gds_move(far_storage_request *request, const far_gds_entry *entry);

/* Carries out a request that has begun, with blocking calls. This is a far_io_queue_handler. */
void far_gds_perform(far_storage_request *request);

#endif
