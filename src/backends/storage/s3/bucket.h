/* Buckets, and the names of objects in them. Neither changes once it is made. */
#ifndef FAR_STORAGE_S3_BUCKET_H
#define FAR_STORAGE_S3_BUCKET_H

#include "backends/storage/s3/credentials.h"

enum { FAR_S3_LONGEST_NAME = 255, FAR_S3_LONGEST_REGION = 63, FAR_S3_LONGEST_ENDPOINT = 1024 };

struct far_bucket {
    far_refs refs;
    uint32_t fork_count;
    char name[FAR_S3_LONGEST_NAME + 1];
    char url[sizeof "https://./" + FAR_S3_LONGEST_NAME + FAR_S3_LONGEST_ENDPOINT]; /* ends in '/' */
    char scope[sizeof "aws:amz::s3" + FAR_S3_LONGEST_REGION]; /* of signatures, for libcurl */
    char *ca_bundle;                                          /* or null */
    far_s3_provider *provider;
    atomic_bool answered; /* some request has had an answer, so the endpoint is no mistake */
};

far_status far_s3_bucket_check(const far_bucket *bucket);

/* An object's bucket and key. Two names with the same URL mean the same object. */
typedef struct far_s3_name {
    far_refs refs;
    far_bucket *bucket;
    uint64_t hash; /* of the URL */
    const char *key;
    char url[];
} far_s3_name;

far_status far_s3_name_create(far_bucket *bucket, const char *key, far_s3_name **name);
void far_s3_name_drop(far_s3_name *name);
bool far_s3_name_equals(const far_s3_name *one, const far_s3_name *other);

/* Puts the object's name before this thread's message, and returns `status`. */
far_status far_s3_name_blame(const far_s3_name *name, far_status status);

/* Percent-encodes all but letters, digits, "-._~" and the characters of `kept`. `to` has room for
 * three times the text and a zero byte. Returns the length of the result. */
size_t far_s3_escape(char *to, const char *text, const char *kept);

#endif
