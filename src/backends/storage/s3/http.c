/* libcurl's TLS takes process-wide locks, so each call that may reach it holds off forks. */
#include "backends/storage/s3/http.h"

#include "backends/storage/s3/curl.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/fork.h>

#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

/* The most that one system call moves. libcurl's own buffers are a quarter of this or less. */
#define BUFFER_BYTES (256 * FAR_KIB)
#define LEAST_BUFFER_BYTES (16 * FAR_KIB)

typedef struct watched_socket {
    far_watch watch;
    far_s3_client *client;
} watched_socket;

/* ---- Answers ---- */

static const char *header_of(const far_s3_exchange *exchange, const char *name)
{
    struct curl_header *found;
    CURLHcode code = far_curl.easy_header(exchange->handle, name, 0, CURLH_HEADER, -1, &found);
    return code == CURLHE_OK && found->amount == 1 ? found->value : "";
}

/* Returns `otherwise` for a number that libcurl does not know. */
static uint64_t number_of(const far_s3_exchange *exchange, CURLINFO which, uint64_t otherwise)
{
    curl_off_t number = -1;
    (void)far_curl.easy_getinfo(exchange->handle, which, &number);
    return number < 0 ? otherwise : (uint64_t)number;
}

static void read_headers(far_s3_exchange *exchange)
{
    far_s3_answer *answer = &exchange->answer;
    long status = 0;
    (void)far_curl.easy_getinfo(exchange->handle, CURLINFO_RESPONSE_CODE, &status);
    if (status < 200)
        return;
    answer->status = (unsigned)status;
    answer->length = number_of(exchange, CURLINFO_CONTENT_LENGTH_DOWNLOAD_T, FAR_S3_UNKNOWN);
    answer->retry_after = number_of(exchange, CURLINFO_RETRY_AFTER, 0);
    answer->modified = (int64_t)number_of(exchange, CURLINFO_FILETIME_T, 0);
    far_s3_answer_set_range(answer, header_of(exchange, "content-range"));
    far_s3_copy_header(answer->etag, sizeof answer->etag, header_of(exchange, "etag"));
    far_s3_copy_header(answer->mark, sizeof answer->mark, header_of(exchange, FAR_S3_MARK_HEADER));
    far_s3_copy_header(answer->region, sizeof answer->region,
                       header_of(exchange, "x-amz-bucket-region"));
}

static far_s3_transport transport_of(CURLcode code)
{
    switch (code) {
    case CURLE_OK:
        return FAR_S3_TRANSPORT_OK;
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_CONNECT:
    case CURLE_SSL_CONNECT_ERROR:
        return FAR_S3_TRANSPORT_UNREACHED;
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
        return FAR_S3_TRANSPORT_UNTRUSTED;
    case CURLE_UNSUPPORTED_PROTOCOL:
    case CURLE_URL_MALFORMAT:
    case CURLE_NOT_BUILT_IN:
    case CURLE_BAD_FUNCTION_ARGUMENT:
    case CURLE_OUT_OF_MEMORY:
        return FAR_S3_TRANSPORT_FAILED;
    default:
        return FAR_S3_TRANSPORT_BROKEN;
    }
}

static void end_exchange(far_s3_exchange *exchange, CURLcode code)
{
    if (!exchange->answer.status)
        read_headers(exchange);
    far_s3_exchange_stop(exchange);
    exchange->transport = transport_of(code);
    if (code != CURLE_OK && !*exchange->trouble)
        (void)snprintf(exchange->trouble, sizeof exchange->trouble, "%s",
                       far_curl.easy_strerror(code));
    exchange->ended(exchange);
}

/* ---- libcurl on the loop ---- */

static void act(far_s3_client *client, curl_socket_t socket, int events)
{
    int count;
    far_fork_block();
    (void)far_curl.multi_socket_action(client->multi, socket, events, &count);
    far_fork_unblock();
    for (const CURLMsg *message; (message = far_curl.multi_info_read(client->multi, &count));) {
        char *exchange;
        if (far_curl.easy_getinfo(message->easy_handle, CURLINFO_PRIVATE, &exchange) == CURLE_OK)
            end_exchange((void *)exchange, message->data.result);
    }
}

static void on_ready(far_watch *watch, uint32_t events)
{
    int reading = events & (EPOLLIN | EPOLLHUP | EPOLLERR) ? CURL_CSELECT_IN : 0;
    int writing = events & (EPOLLOUT | EPOLLERR) ? CURL_CSELECT_OUT : 0;
    act(FAR_CONTAINER(watch, watched_socket, watch)->client, watch->descriptor, reading | writing);
}

static void on_timer(far_task *timer)
{
    act(FAR_CONTAINER(timer, far_s3_client, timer), CURL_SOCKET_TIMEOUT, 0);
}

/* An error here would end all of libcurl's requests. So a socket that cannot be watched is left to
 * stall, and its request is sent again. */
static int watch_socket(CURL *handle, curl_socket_t socket, int wanted, void *context, void *known)
{
    (void)handle;
    far_s3_client *client = context;
    watched_socket *watched = known;
    if (wanted == CURL_POLL_REMOVE) {
        if (watched)
            far_loop_unwatch(client->loop, &watched->watch);
        free(watched);
        return 0;
    }
    if (!watched && (watched = malloc(sizeof *watched))) {
        *watched = (watched_socket){{on_ready, socket}, client};
        (void)far_curl.multi_assign(client->multi, socket, watched);
    }
    if (watched)
        (void)far_loop_watch(client->loop, &watched->watch,
                             (wanted & CURL_POLL_IN ? EPOLLIN : 0U) |
                                 (wanted & CURL_POLL_OUT ? EPOLLOUT : 0U));
    return 0;
}

static int set_timer(CURLM *multi, long milliseconds, void *context)
{
    (void)multi;
    far_s3_client *client = context;
    far_loop_cancel(client->loop, &client->timer);
    if (milliseconds >= 0)
        far_loop_defer(client->loop, &client->timer, (uint64_t)milliseconds * FAR_MILLISECOND);
    return 0;
}

/* Closing resets the connection. Or the kernel would go on sending a write that was given up, which
 * could then replace a later one. */
static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address)
{
    (void)context;
    (void)purpose;
    int opened =
        FAR_OWN(socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol));
    struct linger reset = {.l_onoff = 1};
    if (opened >= 0 && setsockopt(opened, SOL_SOCKET, SO_LINGER, &reset, sizeof reset) != 0) {
        far_descriptor_close(opened);
        return CURL_SOCKET_BAD;
    }
    return opened;
}

static int close_socket(void *context, curl_socket_t socket)
{
    (void)context;
    far_descriptor_close(socket);
    return 0;
}

far_status far_s3_client_open(far_s3_client *client, far_loop *loop, unsigned sockets)
{
    *client = (far_s3_client){.loop = loop, .multi = far_curl.multi_init(), .timer.run = on_timer};
    if (!client->multi)
        return FAR_FAIL_MEMORY("libcurl");
    /* These only store their values. */
    (void)far_curl.multi_setopt(client->multi, CURLMOPT_SOCKETFUNCTION, watch_socket);
    (void)far_curl.multi_setopt(client->multi, CURLMOPT_SOCKETDATA, client);
    (void)far_curl.multi_setopt(client->multi, CURLMOPT_TIMERFUNCTION, set_timer);
    (void)far_curl.multi_setopt(client->multi, CURLMOPT_TIMERDATA, client);
    (void)far_curl.multi_setopt(client->multi, CURLMOPT_MAXCONNECTS, (long)sockets);
    return FAR_OK;
}

void far_s3_client_close(far_s3_client *client)
{
    far_fork_block();
    (void)far_curl.multi_cleanup(client->multi);
    far_fork_unblock();
    far_loop_cancel(client->loop, &client->timer);
}

/* ---- Requests ---- */

static size_t on_read(char *bytes, size_t size, size_t count, void *context)
{
    far_s3_exchange *exchange = context;
    size_t length = size * count;
    far_status status = exchange->send(exchange, bytes, &length);
    if (status == FAR_PENDING)
        return CURL_READFUNC_PAUSE;
    return status == FAR_OK ? length : CURL_READFUNC_ABORT;
}

static size_t on_write(char *bytes, size_t size, size_t count, void *context)
{
    far_s3_exchange *exchange = context;
    if (!exchange->client) /* Stopping may flush what a pause has held back. */
        return CURL_WRITEFUNC_ERROR;
    if (!exchange->answer.status)
        read_headers(exchange);
    far_status status = exchange->receive(exchange, bytes, size * count);
    if (status == FAR_PENDING)
        return CURL_WRITEFUNC_PAUSE;
    return status == FAR_OK ? size * count : CURL_WRITEFUNC_ERROR;
}

/* libcurl must not send a body a second time by itself: the first may have taken effect. */
static int refuse_seek(void *context, curl_off_t offset, int origin)
{
    (void)context;
    (void)offset;
    (void)origin;
    return CURL_SEEKFUNC_FAIL;
}

#define SET(option, value) (far_curl.easy_setopt(exchange->handle, (option), (value)) == CURLE_OK)

static bool add_header(far_s3_exchange *exchange, const char *line)
{
    struct curl_slist *longer = far_curl.slist_append(exchange->headers, line);
    if (longer)
        exchange->headers = longer;
    return longer;
}

static bool set_callbacks(far_s3_exchange *exchange)
{
    _Static_assert(sizeof exchange->trouble >= CURL_ERROR_SIZE, "libcurl's words fit");
    return SET(CURLOPT_PRIVATE, exchange) && SET(CURLOPT_ERRORBUFFER, exchange->trouble) &&
           SET(CURLOPT_READFUNCTION, on_read) && SET(CURLOPT_READDATA, exchange) &&
           SET(CURLOPT_WRITEFUNCTION, on_write) && SET(CURLOPT_WRITEDATA, exchange) &&
           SET(CURLOPT_SEEKFUNCTION, refuse_seek) && SET(CURLOPT_OPENSOCKETFUNCTION, open_socket) &&
           SET(CURLOPT_CLOSESOCKETFUNCTION, close_socket) && SET(CURLOPT_NOSIGNAL, 1L) &&
           SET(CURLOPT_QUICK_EXIT, 1L); /* Stopping must not wait for a name server. */
}

static bool set_target(far_s3_exchange *exchange, const far_s3_message *message)
{
    const far_bucket *bucket = message->name->bucket;
    char *url;
    if (asprintf(&url, "%s%s", message->name->url, message->query) < 0)
        return false;
    /* A key may hold "..". HTTP/2 would put all requests on one connection. */
    bool done = SET(CURLOPT_URL, url) && SET(CURLOPT_PATH_AS_IS, 1L) &&
                SET(CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1) &&
                SET(CURLOPT_USERAGENT, "farcopy") &&
                (!bucket->ca_bundle || SET(CURLOPT_CAINFO, bucket->ca_bundle));
    free(url);
    /* With a folder of certificates beside the file, libcurl parses the file for each connection.
     */
    if (bucket->ca_bundle || far_curl.version->cainfo)
        (void)SET(CURLOPT_CAPATH, NULL);
    return done;
}

static bool set_method(far_s3_exchange *exchange, const far_s3_message *message)
{
    long buffer = (long)far_min(message->length + LEAST_BUFFER_BYTES, BUFFER_BYTES);
    if (strcmp(message->method, "GET") == 0)
        return SET(CURLOPT_BUFFERSIZE, buffer);
    if (strcmp(message->method, "HEAD") == 0)
        return SET(CURLOPT_NOBODY, 1L) && SET(CURLOPT_FILETIME, 1L);
    if (strcmp(message->method, "DELETE") == 0)
        return SET(CURLOPT_CUSTOMREQUEST, message->method);
    /* As a POST, only a body of more than 1 MiB waits a round trip for "100 Continue". */
    return SET(CURLOPT_POST, 1L) && SET(CURLOPT_CUSTOMREQUEST, message->method) &&
           SET(CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)message->length) &&
           SET(CURLOPT_UPLOAD_BUFFERSIZE, buffer);
}

static bool set_signature(far_s3_exchange *exchange, const far_s3_message *message)
{
    static const char token_header[] = "x-amz-security-token: ";
    const far_credentials *keys = &message->keys->text;
    if (!*keys->access_key)
        return true;
    if (*keys->session_token) {
        char line[sizeof token_header + sizeof keys->session_token];
        (void)stpcpy(stpcpy(line, token_header), keys->session_token);
        if (!add_header(exchange, line))
            return false;
    }
    return add_header(exchange, "x-amz-content-sha256: UNSIGNED-PAYLOAD") &&
           SET(CURLOPT_AWS_SIGV4, message->name->bucket->scope) &&
           SET(CURLOPT_USERNAME, keys->access_key) && SET(CURLOPT_PASSWORD, keys->secret_key);
}

static bool prepare(far_s3_exchange *exchange, const far_s3_message *message)
{
    if (exchange->handle)
        far_curl.easy_reset(exchange->handle);
    else if (!(exchange->handle = far_curl.easy_init()))
        return false;
    far_curl.slist_free_all(exchange->headers);
    exchange->headers = NULL;
    if ((*message->header && !add_header(exchange, message->header)) ||
        (message->content_type && !add_header(exchange, message->content_type)))
        return false;
    return set_callbacks(exchange) && set_target(exchange, message) &&
           set_method(exchange, message) && set_signature(exchange, message) &&
           SET(CURLOPT_HTTPHEADER, exchange->headers);
}

far_status far_s3_exchange_start(far_s3_exchange *exchange, far_s3_client *client,
                                 const far_s3_message *message)
{
    far_s3_answer_clear(&exchange->answer);
    exchange->trouble[0] = '\0';
    if (!prepare(exchange, message) ||
        far_curl.multi_add_handle(client->multi, exchange->handle) != CURLM_OK)
        return FAR_FAIL(FAR_ERR_SYSTEM, "libcurl is out of memory, or lacks request signing");
    exchange->client = client;
    return FAR_OK;
}

static void end_broken(far_task *task)
{
    far_s3_exchange *exchange = FAR_CONTAINER(task, far_s3_exchange, broken);
    end_exchange(exchange, CURLE_WRITE_ERROR);
}

void far_s3_exchange_resume(far_s3_exchange *exchange)
{
    far_fork_block();
    CURLcode code = far_curl.easy_pause(exchange->handle, CURLPAUSE_CONT);
    far_fork_unblock();
    /* libcurl does not end a request for a callback that has given up in there. */
    exchange->broken.run = end_broken;
    if (code != CURLE_OK)
        far_loop_defer(exchange->client->loop, &exchange->broken, 0);
}

void far_s3_exchange_stop(far_s3_exchange *exchange)
{
    far_s3_client *client = exchange->client;
    if (!client)
        return;
    exchange->client = NULL;
    exchange->transport = FAR_S3_TRANSPORT_BROKEN;
    far_loop_cancel(client->loop, &exchange->broken);
    far_fork_block();
    (void)far_curl.multi_remove_handle(client->multi, exchange->handle);
    far_fork_unblock();
}

void far_s3_exchange_free(far_s3_exchange *exchange)
{
    far_fork_block();
    far_curl.easy_cleanup(exchange->handle);
    far_fork_unblock();
    far_curl.slist_free_all(exchange->headers);
}
