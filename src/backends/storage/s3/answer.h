/* What a store has answered. Nothing in it is trusted. */
#ifndef FAR_STORAGE_S3_ANSWER_H
#define FAR_STORAGE_S3_ANSWER_H

#include <farcopy/backend/common.h>

#define FAR_S3_UNKNOWN UINT64_MAX

#define FAR_S3_MARK_HEADER "x-amz-meta-farcopy-upload"

enum { FAR_S3_ETAG_BYTES = 256, FAR_S3_MARK_BYTES = 33, FAR_S3_TEXT_BYTES = 16384 };

/* A text is empty, and a number FAR_S3_UNKNOWN, where its header was missing or malformed. */
typedef struct far_s3_answer {
    unsigned status;      /* HTTP's, or 0 without an answer */
    uint64_t length;      /* Content-Length */
    uint64_t first;       /* from Content-Range: the offset of the body in the object */
    uint64_t total;       /* from Content-Range: the object's length */
    uint64_t retry_after; /* in seconds, or 0 */
    int64_t modified;     /* in seconds since 1970, or 0 */
    char etag[FAR_S3_ETAG_BYTES];
    char mark[FAR_S3_MARK_BYTES]; /* that farcopy gave a multipart upload */
    char region[64];              /* where the store says that the bucket is */

    /* The start of a body that is not an object's data, which is mostly XML. */
    size_t text_length;
    char text[FAR_S3_TEXT_BYTES];
} far_s3_answer;

void far_s3_answer_clear(far_s3_answer *answer);

/* Reads the value of Content-Range, such as "bytes 0-99/1000". */
void far_s3_answer_set_range(far_s3_answer *answer, const char *value);

/* Copies a header's value if it fits, and can stand in XML as it is. */
void far_s3_copy_header(char *to, size_t size, const char *value);

void far_s3_answer_add_text(far_s3_answer *answer, const char *bytes, size_t length);

/* Whether the text opens an element of this name. */
bool far_s3_answer_has(const far_s3_answer *answer, const char *element);

/* Copies the text of the first such element, with its entities decoded. Gives an empty text and
 * false if it is missing, cut short, malformed or too long. */
bool far_s3_answer_element(const far_s3_answer *answer, const char *element, char *to, size_t size);

#endif
