/* Reads from another host of one NVLink domain. The reader imports the owner's memory by its fabric
 * handles, and its GPU copies as on one host. Two calls over the network take the place of the
 * socket and the control page: one gives the handles, and the other says after each copy whether
 * the memory is still registered and still the same.
 *
 * Whatever goes wrong sends the transfer to the next path, which gives the result or the error. */
#ifndef FAR_SHM_GPU_IPC_FABRIC_H
#define FAR_SHM_GPU_IPC_FABRIC_H

#include "backends/shm/link.h"

/* docs/wire-format.md gives the layout of the calls. */
enum {
    FAR_FABRIC_HANDLES = 1,
    FAR_FABRIC_STAMPS = 2,
    FAR_FABRIC_REPLY_ALLOCATIONS = 128,
    FAR_FABRIC_REPLY_BYTES =
        32 + FAR_FABRIC_REPLY_ALLOCATIONS * sizeof(struct far_gpu_fabric_allocation),
    FAR_FABRIC_MAX_KEYS = 4096,
};

/* ---- fabric_export.c: the owner ---- */

far_status far_fabric_answer(void *state, const void *message, size_t length, void *reply,
                             size_t reply_length);

/* ---- fabric_import.c: one span at the reader ---- */

typedef struct far_fabric_import {
    far_gpu_resource resource;
    uint64_t key; /* of a region in the span */
    uint64_t stamp;
    far_gpu_import mapping;

    /* FAR_PENDING until it is whole. FAR_ERR_UNSUPPORTED: the owner cannot export it.
     * FAR_ERR_NO_PATH: it cannot be imported here. */
    far_status status;

    far_transfer *call;
    far_task opener;
    atomic_bool opening; /* a copy thread has the reply and the mapping */
    far_status opened;
    uint8_t reply[FAR_FABRIC_REPLY_BYTES];
} far_fabric_import;

far_status far_fabric_import_create(far_shm *shm, int device, uint64_t key,
                                    far_fabric_import **made);

/* Goes on as far as it can without waiting, and returns what `status` is to become. */
far_status far_fabric_import_advance(far_fabric_import *self, far_link *link);

/* It is unmapped once no copy holds it. Waits for a call that is under way. */
void far_fabric_import_drop(far_fabric_import *import);

/* ---- fabric.c: the reader's link ---- */

far_status far_fabric_route(far_shm_link *link, const far_query *query, far_answer *answer);
far_status far_fabric_submit(far_shm_link *link, far_chunk *chunk);
far_poll far_fabric_poll(far_shm_link *link); /* it also acts on orders */
void far_fabric_close(far_shm_link *link);

#endif
