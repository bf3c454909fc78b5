#include "backends/storage/s3/credentials.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/sync.h>
#include <farcopy/backend/thread.h>

#include <stdlib.h>
#include <string.h>

/* While the keys have not expired, a refresh that has failed or that a refusal has caused is not
 * repeated for this long. A store may refuse each key that a cache lacks. */
#define REFRESH_PAUSE (5 * FAR_SECOND)

struct far_s3_provider {
    far_refs refs; /* the bucket's, and one while the callback runs */
    far_credentials_fetch *fetch;
    void *context;
    void (*release)(void *context);

    far_mutex lock;
    far_s3_keys *keys; /* null until they are fetched */
    uint64_t fetched_at;
    uint64_t refused_at; /* when a refusal last asked for a fetch */
    uint64_t refresh_at;
    uint64_t expires_at;
    bool fetching;
    far_error failure; /* of the last fetch, which ended at `fetched_at` */
};

void far_s3_keys_drop(far_s3_keys *keys)
{
    if (!keys || !far_refs_drop(&keys->refs))
        return;
    explicit_bzero(&keys->text, sizeof keys->text);
    free(keys);
}

static far_status allocate_keys(far_s3_keys **keys)
{
    *keys = calloc(1, sizeof **keys);
    if (!*keys)
        return FAR_FAIL_MEMORY("credentials");
    (*keys)->refs = 1;
    return FAR_OK;
}

/* A control character could end a header and begin another. */
static far_status check_text(const char *text, size_t size, const char *what)
{
    size_t length = strnlen(text, size);
    if (length == size)
        return FAR_FAIL(FAR_ERR_LIMIT, "the %s has more than %zu bytes", what, size - 1);
    for (size_t i = 0; i < length; i++)
        if ((unsigned char)text[i] < ' ')
            return FAR_FAIL(FAR_ERR_INVALID, "the %s holds a control character", what);
    return FAR_OK;
}

static far_status check_keys(const far_credentials *text)
{
    FAR_TRY(check_text(text->access_key, sizeof text->access_key, "access key"));
    FAR_TRY(check_text(text->secret_key, sizeof text->secret_key, "secret key"));
    FAR_TRY(check_text(text->session_token, sizeof text->session_token, "session token"));
    if (!*text->access_key != !*text->secret_key || (*text->session_token && !*text->access_key))
        return FAR_FAIL(FAR_ERR_INVALID, "credentials need both an access key and a secret key");
    return FAR_OK;
}

static bool is_given(const char *text)
{
    return text && *text;
}

/* A text that is too long is left without its zero byte, which check_keys refuses. */
static void copy_text(char *to, size_t size, const char *text)
{
    if (text)
        memcpy(to, text, strnlen(text, size));
}

static far_status fix_keys(far_s3_provider *provider, const char *access, const char *secret,
                           const char *token)
{
    FAR_TRY(allocate_keys(&provider->keys));
    far_credentials *text = &provider->keys->text;
    copy_text(text->access_key, sizeof text->access_key, access);
    copy_text(text->secret_key, sizeof text->secret_key, secret);
    copy_text(text->session_token, sizeof text->session_token, token);
    provider->refresh_at = provider->expires_at = FAR_FOREVER;
    return check_keys(text);
}

far_status far_s3_provider_create(const far_bucket_options *options, far_s3_provider **provider)
{
    bool given = is_given(options->access_key) || is_given(options->secret_key) ||
                 is_given(options->session_token);
    if (given && options->fetch)
        return FAR_FAIL(FAR_ERR_INVALID, "a bucket takes keys or a callback for them, not both");
    far_s3_provider *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("credentials");
    made->refs = 1;
    far_status status = FAR_OK;
    if (given)
        status = fix_keys(made, options->access_key, options->secret_key, options->session_token);
    else if (!options->fetch)
        status = fix_keys(made, getenv("AWS_ACCESS_KEY_ID"), getenv("AWS_SECRET_ACCESS_KEY"),
                          getenv("AWS_SESSION_TOKEN"));
    if (status != FAR_OK) {
        far_s3_provider_release(made);
        return given ? status : FAR_FAIL(status, "AWS's variables: %s", far_last_error());
    }
    made->fetch = options->fetch;
    made->context = options->context;
    made->release = options->release;
    *provider = made;
    return FAR_OK;
}

void far_s3_provider_release(far_s3_provider *provider)
{
    if (!far_refs_drop(&provider->refs))
        return;
    if (provider->release)
        provider->release(provider->context);
    far_s3_keys_drop(provider->keys);
    free(provider);
}

static far_status call_back(const far_s3_provider *provider, far_s3_keys **keys)
{
    char cause[FAR_MESSAGE_BYTES / 2] = "";
    FAR_TRY(allocate_keys(keys));
    far_status status = provider->fetch(provider->context, &(*keys)->text, cause, sizeof cause);
    cause[sizeof cause - 1] = '\0';
    if (status != FAR_OK)
        return FAR_FAIL(FAR_ERR_AUTH, "%s", *cause ? cause : far_status_name(status));
    return check_keys(&(*keys)->text);
}

/* Takes over `keys`, which may be null after a failure, and drops the fetch's reference. */
static void end_fetch(far_s3_provider *provider, far_status status, far_s3_keys *keys)
{
    if (status != FAR_OK)
        far_log(FAR_LOG_WARN, "cannot get credentials: %s", far_last_error());
    far_lock(&provider->lock);
    uint64_t now = far_now();
    provider->fetching = false;
    provider->fetched_at = now;
    provider->refresh_at = now + REFRESH_PAUSE;
    far_error_keep(&provider->failure, status);
    if (status == FAR_OK) {
        uint64_t lifetime = keys->text.lifetime;
        provider->refresh_at = lifetime ? far_after(now, lifetime / 2) : FAR_FOREVER;
        provider->expires_at = lifetime ? far_after(now, lifetime) : FAR_FOREVER;
        far_s3_keys *old = provider->keys;
        provider->keys = keys;
        keys = old;
    }
    far_unlock(&provider->lock);
    far_s3_keys_drop(keys);
    far_s3_provider_release(provider);
}

static void *fetch(void *provider)
{
    far_s3_keys *keys = NULL;
    far_status status = call_back(provider, &keys);
    end_fetch(provider, status, keys);
    return NULL;
}

static void begin_fetch(far_s3_provider *provider, const cpu_set_t *cpus)
{
    pthread_t thread;
    far_refs_hold(&provider->refs);
    far_status status = far_thread_start(&thread, "far-s3-keys", cpus, fetch, provider);
    if (status == FAR_OK)
        (void)pthread_detach(thread);
    else
        end_fetch(provider, status, NULL);
}

far_status far_s3_provider_get(far_s3_provider *provider, const cpu_set_t *cpus, uint64_t since,
                               uint64_t from, far_s3_keys **keys)
{
    uint64_t now = far_now();
    far_status status = FAR_PENDING;
    far_lock(&provider->lock);
    bool fresh = provider->fetched_at >= since;
    bool failed = provider->failure.status != FAR_OK;
    bool awaited = provider->fetched_at < from;
    /* Keys that were fetched for this request serve it, however short their lifetime is. */
    if (!awaited && provider->keys && (now < provider->expires_at || (fresh && !failed))) {
        far_refs_hold(&provider->keys->refs);
        *keys = provider->keys;
        status = FAR_OK;
    } else if (!awaited && fresh && failed) {
        status = FAR_FAIL(FAR_ERR_AUTH, "cannot get credentials: %s", provider->failure.message);
    }
    bool begins = !provider->fetching &&
                  (status == FAR_PENDING || (status == FAR_OK && now >= provider->refresh_at));
    provider->fetching |= begins;
    far_unlock(&provider->lock);
    if (begins)
        begin_fetch(provider, cpus);
    return status;
}

uint64_t far_s3_provider_refused(far_s3_provider *provider, const far_s3_keys *keys, bool expired)
{
    if (!provider->fetch)
        return 0;
    uint64_t from = 0;
    far_lock(&provider->lock);
    uint64_t now = far_now();
    if (provider->keys != keys)
        from = provider->fetched_at;
    else if (provider->refused_at > provider->fetched_at)
        from = provider->refused_at;
    else if (expired || !provider->refused_at || now - provider->refused_at >= REFRESH_PAUSE)
        from = provider->refused_at = now;
    far_unlock(&provider->lock);
    return from;
}

static bool begins_in(const char *secret, const char *text)
{
    enum { TELLING_BYTES = 8 };
    return *secret && memmem(text, strlen(text), secret, strnlen(secret, TELLING_BYTES));
}

bool far_s3_keys_appear_in(const far_s3_keys *keys, const char *text)
{
    return begins_in(keys->text.secret_key, text) || begins_in(keys->text.session_token, text);
}
