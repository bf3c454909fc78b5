/* A bucket's credentials: fixed ones, or those that the program's callback gave last. */
#ifndef FAR_STORAGE_S3_CREDENTIALS_H
#define FAR_STORAGE_S3_CREDENTIALS_H

#include <farcopy/backend/common.h>
#include <farcopy/object.h>

#include <sched.h>

/* One set of credentials, which never changes. It is wiped when its last reference goes. */
typedef struct far_s3_keys {
    far_refs refs;
    far_credentials text;
} far_s3_keys;

typedef struct far_s3_provider far_s3_provider;

/* The options' texts are as the caller gave them. */
far_status far_s3_provider_create(const far_bucket_options *options, far_s3_provider **provider);

/* A callback that is running is not waited for. */
void far_s3_provider_release(far_s3_provider *provider);

/* Gives a reference to the present keys, or FAR_PENDING while the callback is being asked, on a
 * thread that runs on `cpus`. A failure of the callback counts if it came after `since`. Unless the
 * callback has returned at `from` or later, it is asked again. */
far_status far_s3_provider_get(far_s3_provider *provider, const cpu_set_t *cpus, uint64_t since,
                               uint64_t from, far_s3_keys **keys);

/* The store has refused these keys for one request, and the others go on using them. Returns the
 * `from` for that request's next attempt, or 0 if no other keys are to be had. */
uint64_t far_s3_provider_refused(far_s3_provider *provider, const far_s3_keys *keys, bool expired);

/* Null is ignored. */
void far_s3_keys_drop(far_s3_keys *keys);

/* Whether a text holds the start of the secret key or of the session token. */
bool far_s3_keys_appear_in(const far_s3_keys *keys, const char *text);

#endif
