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
#ifndef FAR_LOCAL_CUDA_LOAN_H
#define FAR_LOCAL_CUDA_LOAN_H

#include "backends/local/end.h"

/* As the status of an EXPORT, this says that the span is registered but has no memory mapped. */
#define FAR_OFFER_UNMAPPED FAR_ERR_BUSY

typedef enum far_loan_standing {
    FAR_LOAN_UNDER_WAY,
    FAR_LOAN_WHOLE,
    FAR_LOAN_REFUSED,
    FAR_LOAN_UNMAPPED,
} far_loan_standing;

/* The exporter's or the importer's record of a span that is shared for one GPU. The records of one
 * span form a list. */
typedef struct far_gpu_record {
    struct far_gpu_record *next;
    uint64_t id; /* of the span */
    uint8_t uuid[FAR_UUID_BYTES];
    far_loan_standing standing;
    /* Distinguishes this export from an earlier export of the same span. */
    uint64_t serial;

    /* Only the exporter uses these fields. */
    const far_gpu_span *span; /* null once the export is revoked */
    uint64_t stamp;           /* identifies the memory that was exported */
} far_gpu_record;

/* The functions below are called under the endpoint's lock. */

far_gpu_record *far_gpu_record_find(const far_table *table, uint64_t id, const uint8_t *uuid);

/* The caller has reserved room in the table. */
void far_gpu_record_insert(far_table *table, far_gpu_record *added, uint64_t id,
                           const uint8_t *uuid);
void far_gpu_record_withdraw(far_table *table, far_gpu_record *gone);

far_parcel far_gpu_record_parcel(const far_gpu_record *about, far_message_type type,
                                 far_status status);
far_status far_gpu_record_tell(far_end *end, const far_gpu_record *about, far_message_type type,
                               far_status status);
void far_gpu_record_settle(far_end *end, far_gpu_record *settled, far_status status);

/* Marks the record as refused if its message could not be sent, because no answer will come. A
 * connection that has ended is the exception, since it needs no fallback to relaying. */
void far_gpu_record_note_sent(far_end *end, far_gpu_record *about, far_status status);

/* ---- export.c ---- */
far_status far_cuda_lend_span(far_end *end, const far_gpu_span *span, const uint8_t *uuid,
                              far_gpu_record **found);
/* Unlike the others, this function takes the lock itself. */
far_status far_cuda_take_want(far_end *end, const far_gpu_loan *wanted);
far_status far_cuda_take_taken(far_end *end, const far_message *message);
far_status far_cuda_take_check(far_end *end);
void far_cuda_take_return(far_end *end, const far_gpu_loan *terms);
void far_cuda_stop_lending(far_end *end);

/* ---- import.c ---- */
far_status far_cuda_borrow_span(far_end *end, const far_region_view *source, const uint8_t *uuid,
                                uint64_t posted_at, far_gpu_record **found);
far_status far_cuda_take_offer(far_end *end, const far_parcel *parcel);
far_status far_cuda_take_forget(far_end *end, const far_gpu_loan *terms);
far_status far_cuda_take_checked(far_end *end);
void far_cuda_stop_borrowing(far_end *end);

#endif
