/* The protocol that shares GPU memory. A span is exported separately for each GPU on which the
 * importer reads it. The messages are FAR_MESSAGE_GPU_*:
 *
 *     EXPORT_REQUEST  initiator  asks for the source of a read; for a write it just exports
 *     EXPORT          exporter   carries a handle, or the reason why there is none
 *     IMPORTED        importer   reports success or refusal; FAR_PENDING asks for the next part
 *     REVOKE_EXPORT   exporter   the span's last region is closed, or its memory was unmapped
 *     RELEASED        importer   the import is unmapped
 *     CHECK           initiator  goes with each read of memory that its owner could have remapped
 *     CHECKED         owner      follows a REVOKE_EXPORT for each span that it has remapped
 *
 * A span is exported one part at a time, because it may consist of more allocations than a process
 * may have descriptors. The copy threads export and import, and report back on the loop. */
#ifndef FAR_SHM_GPU_IPC_SHARE_H
#define FAR_SHM_GPU_IPC_SHARE_H

#include "backends/shm/endpoint.h"

/* As the status of an EXPORT, this says that the span is registered but has no memory mapped. */
#define FAR_EXPORT_UNMAPPED FAR_ERR_BUSY

typedef enum far_gpu_share_state {
    FAR_SHARE_PENDING,
    FAR_SHARE_READY,
    FAR_SHARE_REFUSED,
    FAR_SHARE_UNMAPPED,
} far_gpu_share_state;

/* The exporter's or the importer's record of a span that is shared for one GPU. The records of one
 * span form a list. */
typedef struct far_gpu_record {
    struct far_gpu_record *next;
    far_dlist node; /* in the endpoint's `exports` or `imports` */
    uint64_t id;    /* of the span */
    uint8_t uuid[FAR_UUID_BYTES];
    far_gpu_share_state state;
    /* Distinguishes this export from an earlier export of the same span. */
    uint64_t serial;

    /* Only the exporter uses these fields. */
    const far_gpu_span *span; /* null once the export is revoked */
    uint64_t stamp;           /* identifies the memory that was exported */
} far_gpu_record;

/* The functions below are called under the endpoint's lock. */

far_gpu_record *far_gpu_record_find(const far_table *table, uint64_t id, const uint8_t *uuid);

/* The caller has reserved room in the table. */
void far_gpu_record_insert(far_table *table, far_gpu_record *record, uint64_t id,
                           const uint8_t *uuid);
void far_gpu_record_remove(far_table *table, far_gpu_record *record);

far_shm_packet far_gpu_record_packet(const far_gpu_record *record, far_shm_message_type type,
                                     far_status status);
far_status far_gpu_record_send(far_shm_endpoint *endpoint, const far_gpu_record *record,
                               far_shm_message_type type, far_status status);
void far_gpu_record_finish(far_shm_endpoint *endpoint, far_gpu_record *record, far_status status);

/* Marks the record as refused if its message could not be sent, because no answer will come. A
 * connection that has ended is the exception, since it needs no fallback to relaying. */
void far_gpu_record_note_sent(far_shm_endpoint *endpoint, far_gpu_record *record,
                              far_status status);

/* ---- export.c ---- */
far_status far_gpu_ipc_export_span(far_shm_endpoint *endpoint, const far_gpu_span *span,
                                   const uint8_t *uuid, far_gpu_record **found);
/* Unlike the others, this function takes the lock itself. */
far_status far_gpu_ipc_handle_export_request(far_shm_endpoint *endpoint,
                                             const far_gpu_export_info *wanted);
far_status far_gpu_ipc_handle_imported(far_shm_endpoint *endpoint, const far_shm_message *message);
far_status far_gpu_ipc_handle_check(far_shm_endpoint *endpoint);
void far_gpu_ipc_handle_released(far_shm_endpoint *endpoint, const far_gpu_export_info *info);
void far_gpu_ipc_stop_exporting(far_shm_endpoint *endpoint);

/* ---- import.c ---- */
far_status far_gpu_ipc_import_span(far_shm_endpoint *endpoint, const far_region_view *source,
                                   const uint8_t *uuid, uint64_t posted_at, far_gpu_record **found);
far_status far_gpu_ipc_handle_export(far_shm_endpoint *endpoint, far_shm_packet *packet);
far_status far_gpu_ipc_handle_revoke_export(far_shm_endpoint *endpoint,
                                            const far_gpu_export_info *info);
far_status far_gpu_ipc_handle_checked(far_shm_endpoint *endpoint);
void far_gpu_ipc_stop_importing(far_shm_endpoint *endpoint);

#endif
