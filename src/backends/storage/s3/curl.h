/* libcurl, which is opened at run time and never closed. */
#ifndef FAR_STORAGE_S3_CURL_H
#define FAR_STORAGE_S3_CURL_H

#include <farcopy/backend/common.h>

#define CURL_DISABLE_TYPECHECK
#include <curl/curl.h>

/* clang-format off */
#define FAR_CURL_FUNCTIONS(EACH) \
    EACH(easy_cleanup) EACH(easy_getinfo) EACH(easy_header) EACH(easy_init) EACH(easy_pause) \
    EACH(easy_reset) EACH(easy_setopt) EACH(easy_strerror) EACH(global_init) \
    EACH(multi_add_handle) EACH(multi_assign) EACH(multi_cleanup) EACH(multi_info_read) \
    EACH(multi_init) EACH(multi_remove_handle) EACH(multi_setopt) EACH(multi_socket_action) \
    EACH(slist_append) EACH(slist_free_all) EACH(version_info)
/* clang-format on */

#define FAR_CURL_MEMBER(name) __typeof__(&curl_##name) name; /* NOLINT(*-macro-parentheses) */

/* Filled in once far_curl_load has succeeded. */
extern struct far_curl {
    FAR_CURL_FUNCTIONS(FAR_CURL_MEMBER)
    const curl_version_info_data *version;
} far_curl;

/* The first call takes some milliseconds. Gives FAR_ERR_UNSUPPORTED, and says why. */
far_status far_curl_load(void);

#endif
