/* Reads from another host of one NVLink domain. The reader imports the owner's memory by its fabric
 * handles, and its GPU copies as on one host. Two calls over the network take the place of the
 * socket and the control page: one gives the handles, and the other says after each copy whether
 * the memory is still registered and still the same.
 *
 * Whatever goes wrong sends the transfer to the next path, which gives the result or the error. */
#ifndef FAR_LOCAL_CUDA_FABRIC_H
#define FAR_LOCAL_CUDA_FABRIC_H

#include "backends/local/link.h"

/* docs/wire-format.md gives the layout of the calls. */
enum {
    FAR_FABRIC_HEAD_BYTES = 40,
    FAR_FABRIC_REPLY_LINKS = 128,
    FAR_FABRIC_REPLY_BYTES = 32 + FAR_FABRIC_REPLY_LINKS * sizeof(struct far_gpu_fabric_link),
    FAR_FABRIC_MOST_KEYS = 4096,
};

/* ---- cuda_fabric_export.c: the owner ---- */

void far_fabric_serve(far_local *local);
void far_fabric_stop_serving(far_local *local); /* once the holdings have drained */

/* ---- cuda_fabric_import.c: one span at the reader ---- */

typedef struct far_fabric_import {
    far_holding holding;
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
    uint8_t *reply;
} far_fabric_import;

far_status far_fabric_import_create(far_local *local, int device, uint64_t key,
                                    far_fabric_import **made);

/* Goes on as far as it can without waiting, and returns its status. */
far_status far_fabric_import_advance(far_fabric_import *import, far_peer *peer);

/* It is unmapped once no copy holds it. Waits for a call that is under way. */
void far_fabric_import_drop(far_fabric_import *import);

/* Posts a call, and leaves `*call` null if that fails. */
far_status far_fabric_call(far_peer *peer, uint16_t verb, const uint64_t words[2], const void *body,
                           size_t body_length, void *reply, size_t reply_length,
                           far_transfer **call);

/* ---- cuda_fabric.c: the reader's link ---- */

far_status far_fabric_route(far_local_link *link, const far_query *query, far_answer *answer);
far_status far_fabric_submit(far_local_link *link, far_chunk *chunk);
far_poll far_fabric_poll(far_local_link *link); /* it also acts on orders */
void far_fabric_close(far_local_link *link);

#endif
