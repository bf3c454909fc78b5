/* S3's protocol: what each step sends, and what the store's answer means. */
#ifndef FAR_STORAGE_S3_PROTOCOL_H
#define FAR_STORAGE_S3_PROTOCOL_H

#include "backends/storage/s3/http.h"
#include "backends/storage/s3/job.h"

/* Fills in all but the message's `keys`. `*document` becomes the body of a
 * COMPLETE, for the caller to free, and otherwise null. */
far_status far_s3_word_request(far_s3_request *request, far_s3_message *message, char **document);

/* Whether the body of this answer is the object's data. */
bool far_s3_carries_data(const far_s3_request *request, const far_s3_answer *answer);

/* Checks such an answer before its first byte is used, and says how many bytes precede those that
 * were asked for. */
far_status far_s3_accept_data(far_s3_request *request, const far_s3_answer *answer,
                              uint64_t *unwanted);

typedef enum far_s3_verdict {
    FAR_S3_SUCCEEDED,
    FAR_S3_FAILED,
    FAR_S3_TRANSIENT, /* a later attempt may succeed */
    FAR_S3_EXPIRED,   /* one with new credentials should */
    FAR_S3_REFUSED,   /* one with other credentials may */
} far_s3_verdict;

/* Judges an attempt that has ended, and keeps what the request was to find out. `sent` says that
 * all of the request's body was handed to libcurl. Unless the attempt succeeded, `*status`
 * and this thread's message give the cause, which holds nothing of `keys`. */
far_s3_verdict far_s3_judge(far_s3_request *request, const far_s3_exchange *exchange,
                            const far_s3_keys *keys, bool sent, far_status *status);

#endif
