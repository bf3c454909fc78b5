#include "backends/storage/s3/curl.h"

#include <farcopy/backend/fork.h>
#include <farcopy/backend/library.h>

#include <pthread.h>

#define LIBRARY "libcurl.so.4"

/* Before 7.87, libcurl cannot sign a request whose body is streamed. */
#define OLDEST_VERSION 0x075700U

struct far_curl far_curl;
static far_error outcome;

static far_status load(void)
{
    void *library = dlopen(LIBRARY, RTLD_NOW | RTLD_LOCAL | RTLD_NODELETE);
    if (!library)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "cannot open libcurl: %s", dlerror());
    bool whole = true;
#define BIND(name) whole &= far_library_bind(library, "curl_" #name, &far_curl.name);
    FAR_CURL_FUNCTIONS(BIND)
    far_curl.version = far_curl.version_info ? far_curl.version_info(CURLVERSION_NOW) : NULL;
    if (!whole || !far_curl.version || far_curl.version->version_num < OLDEST_VERSION)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "%s is version %s, and s3 needs 7.87 or later",
                        LIBRARY, far_curl.version ? far_curl.version->version : "unknown");
    CURLcode code = far_curl.global_init(CURL_GLOBAL_DEFAULT);
    if (code != CURLE_OK)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "libcurl does not start: %s",
                        far_curl.easy_strerror(code));
    return FAR_OK;
}

static void load_once(void)
{
    far_error_keep(&outcome, load());
}

far_status far_curl_load(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    far_fork_block();
    (void)pthread_once(&once, load_once);
    far_fork_unblock();
    return far_error_raise(&outcome);
}
