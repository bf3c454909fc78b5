/* A span of GPU memory is lent for one GPU of the borrower at a time.
 *
 *     WANT     initiator   for a read; for a write it is the lender, and just offers
 *     OFFER    lender      a handle, or why there is none
 *     TAKEN    borrower    it is whole, or refused, or FAR_PENDING asks for the next links
 *     FORGET   lender      its last region is closed, or it has been unmapped
 *     RETURN   borrower    it is unmapped
 *     CHECK    initiator   with each read of memory that its owner could have mapped anew
 *     CHECKED  owner       follows a FORGET for each span that it has
 *
 * One offer is under way at a time, because a long chain has more links than a process may have
 * descriptors. The copy threads export and import, and report back on the loop. */
#ifndef FAR_LOCAL_CUDA_LOAN_H
#define FAR_LOCAL_CUDA_LOAN_H

#include "backends/local/end.h"

/* As an offer's status: the span is registered, and no memory is mapped there. */
#define FAR_OFFER_UNMAPPED FAR_ERR_BUSY

typedef enum far_loan_standing {
    FAR_LOAN_UNDER_WAY,
    FAR_LOAN_WHOLE,
    FAR_LOAN_REFUSED,
    FAR_LOAN_UNMAPPED,
} far_loan_standing;

/* Either end's record of a loan. Those of one span are a list. */
typedef struct far_gpu_record {
    struct far_gpu_record *next;
    uint64_t id; /* of the span */
    uint8_t uuid[FAR_UUID_BYTES];
    far_loan_standing standing;
    uint64_t serial; /* tells it from an earlier loan of the same span */

    /* The lender's. */
    const far_gpu_span *span; /* until it is called in */
    uint64_t stamp;           /* of the memory that was exported */
} far_gpu_record;

/* All of these are called under the end's lock. */

far_gpu_record *far_gpu_record_find(const far_table *table, uint64_t id, const uint8_t *uuid);

/* Room has been reserved. */
void far_gpu_record_insert(far_table *table, far_gpu_record *added, uint64_t id,
                           const uint8_t *uuid);
void far_gpu_record_withdraw(far_table *table, far_gpu_record *gone);

far_parcel far_gpu_record_parcel(const far_gpu_record *about, far_message_type type,
                                 far_status status);
far_status far_gpu_record_tell(far_end *end, const far_gpu_record *about, far_message_type type,
                               far_status status);
void far_gpu_record_settle(far_end *end, far_gpu_record *settled, far_status status);

/* No answer will come to a message that was not sent. A connection that is over needs no relay. */
void far_gpu_record_note_sent(far_end *end, far_gpu_record *about, far_status status);

/* cuda_lend.c. */
far_status far_cuda_lend_span(far_end *end, const far_gpu_span *span, const uint8_t *uuid,
                              far_gpu_record **found);
far_status far_cuda_take_want(far_end *end, const far_gpu_loan *wanted); /* takes the lock itself */
far_status far_cuda_take_taken(far_end *end, const far_message *message);
far_status far_cuda_take_check(far_end *end);
void far_cuda_take_return(far_end *end, const far_gpu_loan *terms);
void far_cuda_stop_lending(far_end *end);

/* cuda_borrow.c */
far_status far_cuda_borrow_span(far_end *end, const far_region_view *source, const uint8_t *uuid,
                                uint64_t posted_at, far_gpu_record **found);
far_status far_cuda_take_offer(far_end *end, const far_parcel *parcel);
far_status far_cuda_take_forget(far_end *end, const far_gpu_loan *terms);
far_status far_cuda_take_checked(far_end *end);
void far_cuda_stop_borrowing(far_end *end);

#endif
