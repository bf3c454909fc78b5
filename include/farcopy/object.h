/* Objects in S3, or in a store that speaks its protocol, as regions.
 *
 * An object region belongs to its agent and never appears in metadata. It is always the remote side
 * of a transfer, with a null peer and the kind FAR_KIND_OBJECT. A block's `address` is an offset in
 * the object, and its `file` is the region's id. far_region_describe tells that id, and
 * far_region_deregister ends the region.
 *
 * FAR_READ takes any ranges, and all that one transfer takes from an object are of one version.
 * FAR_WRITE replaces each object that it names, wholly or not at all. So the transfer's blocks in
 * an object must cover it from offset 0 without a gap, in any order, and it ends where they end.
 */
#ifndef FARCOPY_OBJECT_H
#define FARCOPY_OBJECT_H

#include <farcopy/farcopy.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct far_bucket far_bucket;

#define FAR_MAX_KEY 1024 /* bytes in an object's key */

/* The texts end in a zero byte. With an empty access key, requests go unsigned. */
typedef struct far_credentials {
    char access_key[256];
    char secret_key[256];
    char session_token[8192];
    uint64_t lifetime; /* how much longer they are good; 0: until the store refuses them */
} far_credentials;

/* Fills in `credentials`, which is zeroed, or else gives an error and may put its cause, without
 * any secret, into `cause`. It is called on a thread that does nothing else, so it may block: for
 * the first request, when half of the lifetime has passed, and when the store refuses them. */
typedef far_status far_credentials_fetch(void *context, far_credentials *credentials, char *cause,
                                         size_t size);

/* A text that is null or empty takes its value from the variables that are named beside it. */
typedef struct far_bucket_options {
    size_t size;

    /* Such as "http://minio:9000"; https unless it says otherwise. AWS_ENDPOINT_URL_S3, then
     * AWS_ENDPOINT_URL, and then AWS's own for the region. */
    const char *endpoint;
    const char *region;    /* AWS_REGION, then AWS_DEFAULT_REGION, and then us-east-1 */
    const char *ca_bundle; /* a file of trusted certificates; AWS_CA_BUNDLE, then the system's */

    /* Switch: name the bucket in the host and not in the path. By default only for AWS's own. */
    uint64_t virtual_addressing;

    /* With neither an access key nor `fetch`: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and
     * AWS_SESSION_TOKEN. Without those too, requests go unsigned. */
    const char *access_key;
    const char *secret_key;
    const char *session_token;

    far_credentials_fetch *fetch; /* in place of those three */
    void *context;
    void (*release)(void *context); /* if not null, called once `fetch` has run for the last time */
} far_bucket_options;

/* Describes a bucket, for any number of agents, and reaches nothing yet. The texts are copied.
 * Gives FAR_ERR_UNSUPPORTED without libcurl 7.87 or later. After an error `release` is not called.
 */
FAR_API far_status far_bucket_create(const char *name, const far_bucket_options *options,
                                     far_bucket **bucket);

/* Frees the handle. Regions that were registered with it keep working. */
FAR_API far_status far_bucket_release(far_bucket *bucket);

enum far_object_flags {
    FAR_OBJECT_READ_ONLY = 1 << 0,
    FAR_OBJECT_USE_ID = 1 << 1, /* `id` is meant even if it is zero */
};

typedef struct far_object_options {
    size_t size;
    uint32_t flags;  /* far_object_flags */
    uint64_t offset; /* where the region starts in the object */
    uint64_t length; /* may reach past the object's end; 0: no bound */

    /* What blocks put in their `file` field. By default farcopy chooses a number from 2^48 up that
     * will never name another object. Where you give regions one id, a block resolves to the newest
     * that covers it. Objects and files do not share their ids. */
    uint64_t id;
} far_object_options;

/* Registers a range of the object under `key`, which need not exist: this does no I/O. */
FAR_API far_status far_object_register(far_agent *agent, far_bucket *bucket, const char *key,
                                       const far_object_options *options, far_region **region);

typedef struct far_object_info {
    size_t size;
    int exists;
    uint64_t length;
    int64_t modified; /* nanoseconds since 1970, or 0 if the store does not say */
} far_object_info;

typedef struct far_object_query_options {
    size_t size;
    uint64_t timeout; /* The query fails after this long without an answer; 0: the agent's. */

    /* If not null, the caller's thread calls this about every 100 ms while it waits. Other than 0
     * ends the query with FAR_ERR_CANCELLED. */
    int (*interrupted)(void *context);
    void *context;
} far_object_query_options;

/* Looks up `count` keys at once. Set `size` in the first element of `infos`. If it cannot tell
 * whether one exists, the error names that key. */
FAR_API far_status far_object_query(far_agent *agent, far_bucket *bucket, const char *const *keys,
                                    size_t count, const far_object_query_options *options,
                                    far_object_info *infos);

#ifdef __cplusplus
}
#endif

#endif
