#include "backends/storage/s3/bucket.h"

#include "backends/storage/s3/curl.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/sized.h>

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define LOWER_CASE "abcdefghijklmnopqrstuvwxyz0123456789-"
#define PLAIN LOWER_CASE "ABCDEFGHIJKLMNOPQRSTUVWXYZ._"

static bool consists_of(const char *text, const char *characters, size_t longest)
{
    size_t length = strspn(text, characters);
    return length > 0 && length <= longest && !text[length];
}

/* Returns the text, or else the first of two variables that is not empty, or null. */
static const char *setting(const char *given, const char *variable, const char *other)
{
    const char *choices[] = {given, getenv(variable), other ? getenv(other) : NULL};
    for (size_t i = 0; i < FAR_COUNT(choices); i++)
        if (choices[i] && *choices[i])
            return choices[i];
    return NULL;
}

/* An error does not show the endpoint, since a wrong one may hold a password. */
static far_status locate(far_bucket *bucket, const char *name, const char *endpoint, bool virtual)
{
    const char *scheme = strncasecmp(endpoint, "http://", 7) == 0 ? "http://" : "https://";
    if (strncasecmp(endpoint, scheme, strlen(scheme)) == 0)
        endpoint += strlen(scheme);
    if (!consists_of(endpoint, PLAIN ":/[]~", FAR_S3_LONGEST_ENDPOINT) || strchr(":/", *endpoint) ||
        strstr(endpoint, "//"))
        return FAR_FAIL(FAR_ERR_INVALID,
                        "the endpoint is not of the form [http:// or https://]HOST[:PORT][/PATH]");
    int length = (int)strlen(endpoint) - (strchr(endpoint, '\0')[-1] == '/');
    if (virtual)
        (void)snprintf(bucket->url, sizeof bucket->url, "%s%s.%.*s/", scheme, name, length,
                       endpoint);
    else
        (void)snprintf(bucket->url, sizeof bucket->url, "%s%.*s/%s/", scheme, length, endpoint,
                       name);
    return FAR_OK;
}

static far_status describe(far_bucket *bucket, const char *name, const far_bucket_options *options)
{
    const char *region = setting(options->region, "AWS_REGION", "AWS_DEFAULT_REGION");
    const char *endpoint = setting(options->endpoint, "AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL");
    const char *ca_bundle = setting(options->ca_bundle, "AWS_CA_BUNDLE", NULL);
    uint64_t virtual = options->virtual_addressing;
    region = region ? region : "us-east-1";
    if (!consists_of(name, PLAIN, FAR_S3_LONGEST_NAME) || *name == '.')
        return FAR_FAIL(FAR_ERR_INVALID, "'%.300s' is not a bucket's name", name);
    if (!consists_of(region, PLAIN, FAR_S3_LONGEST_REGION))
        return FAR_FAIL(FAR_ERR_INVALID, "'%.300s' is not a region's name", region);
    if (virtual && virtual != FAR_ON && virtual != FAR_OFF)
        return FAR_FAIL(FAR_ERR_INVALID, "virtual_addressing is not FAR_ON, FAR_OFF or 0");

    char usual[sizeof "s3..amazonaws.com.cn" + FAR_S3_LONGEST_REGION];
    (void)snprintf(usual, sizeof usual, "s3.%s.amazonaws.com%s", region,
                   strncmp(region, "cn-", 3) == 0 ? ".cn" : "");
    /* AWS's certificates do not cover a name with a dot. */
    if (!virtual && !endpoint && consists_of(name, LOWER_CASE, FAR_S3_LONGEST_NAME))
        virtual = FAR_ON;
    FAR_TRY(locate(bucket, name, endpoint ? endpoint : usual, virtual == FAR_ON));
    (void)snprintf(bucket->name, sizeof bucket->name, "%s", name);
    (void)snprintf(bucket->scope, sizeof bucket->scope, "aws:amz:%s:s3", region);
    if (ca_bundle && !(bucket->ca_bundle = strdup(ca_bundle)))
        return FAR_FAIL_MEMORY("a bucket");
    return far_s3_provider_create(options, &bucket->provider);
}

static void drop(far_bucket *bucket)
{
    if (!far_refs_drop(&bucket->refs))
        return;
    if (bucket->provider)
        far_s3_provider_release(bucket->provider);
    free(bucket->ca_bundle);
    free(bucket);
}

far_status far_bucket_create(const char *name, const far_bucket_options *options,
                             far_bucket **bucket)
{
    FAR_REQUIRE(name);
    FAR_REQUIRE(bucket);
    far_bucket_options given;
    FAR_TRY(far_sized_read(&given, sizeof given, options, "far_bucket_options"));
    FAR_TRY(far_curl_load());
    far_bucket *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a bucket");
    made->refs = 1;
    made->fork_count = far_fork_count();
    far_status status = describe(made, name, &given);
    if (status == FAR_OK)
        *bucket = made;
    else
        drop(made);
    return status;
}

far_status far_s3_bucket_check(const far_bucket *bucket)
{
    if (!bucket)
        return FAR_FAIL(FAR_ERR_INVALID, "the bucket is null");
    if (bucket->fork_count != far_fork_count())
        return FAR_FAIL(FAR_ERR_FORKED, "this bucket was made before a fork, and is the parent's");
    return FAR_OK;
}

far_status far_bucket_release(far_bucket *bucket)
{
    FAR_TRY(far_s3_bucket_check(bucket));
    drop(bucket);
    return FAR_OK;
}

/* ---- Names ---- */

size_t far_s3_escape(char *to, const char *text, const char *kept)
{
    static const char digits[] = "0123456789ABCDEF";
    size_t used = 0;
    for (; *text; text++) {
        if (strchr(PLAIN "~", *text) || strchr(kept, *text)) {
            to[used++] = *text;
            continue;
        }
        to[used++] = '%';
        to[used++] = digits[(unsigned char)*text >> 4];
        to[used++] = digits[*text & 15];
    }
    to[used] = '\0';
    return used;
}

far_status far_s3_name_create(far_bucket *bucket, const char *key, far_s3_name **name)
{
    size_t length = strnlen(key, FAR_MAX_KEY + 1);
    if (!length)
        return FAR_FAIL(FAR_ERR_INVALID, "an object's key cannot be empty");
    if (length > FAR_MAX_KEY)
        return FAR_FAIL(FAR_ERR_LIMIT, "the key '%.100s...' has more than %d bytes", key,
                        FAR_MAX_KEY);
    char path[3 * FAR_MAX_KEY + 1];
    size_t escaped = far_s3_escape(path, key, "/");
    far_s3_name *made = malloc(sizeof *made + strlen(bucket->url) + escaped + length + 2);
    if (!made)
        return FAR_FAIL_MEMORY("an object's name");
    made->refs = 1;
    made->bucket = bucket;
    made->key = memcpy(stpcpy(stpcpy(made->url, bucket->url), path) + 1, key, length + 1);
    made->hash = far_hash_text(made->url);
    far_refs_hold(&bucket->refs);
    *name = made;
    return FAR_OK;
}

void far_s3_name_drop(far_s3_name *name)
{
    if (!far_refs_drop(&name->refs))
        return;
    drop(name->bucket);
    free(name);
}

bool far_s3_name_equals(const far_s3_name *one, const far_s3_name *other)
{
    return one == other || (one->hash == other->hash && strcmp(one->url, other->url) == 0);
}

far_status far_s3_name_blame(const far_s3_name *name, far_status status)
{
    enum { SHOWN = 100 }; /* of each end of a long key, which leaves room for the cause */
    size_t length = strlen(name->key);
    if (length <= 2 * (size_t)SHOWN)
        return far_fail(status, "s3://%s/%s: %s", name->bucket->name, name->key, far_last_error());
    return far_fail(status, "s3://%s/%.*s...%s: %s", name->bucket->name, SHOWN, name->key,
                    name->key + length - SHOWN, far_last_error());
}
