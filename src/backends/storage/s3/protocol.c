#include "backends/storage/s3/protocol.h"

#include <farcopy/backend/crypto.h>

#include <stdlib.h>
#include <string.h>

enum {
    HTTP_OK = 200,
    HTTP_PARTIAL = 206,
    HTTP_REDIRECT = 300,
    HTTP_BAD_REQUEST = 400,
    HTTP_UNAUTHORIZED = 401,
    HTTP_FORBIDDEN = 403,
    HTTP_NOT_FOUND = 404,
    HTTP_REQUEST_TIMEOUT = 408,
    HTTP_BAD_RANGE = 416,
    HTTP_TOO_MANY_REQUESTS = 429,
    HTTP_SERVER_ERROR = 500,
    HTTP_NOT_IMPLEMENTED = 501,
    HTTP_UNAVAILABLE = 503,
    HTTP_STORAGE_FULL = 507,
};

/* ---- Requests ---- */

static far_status list_parts(const far_s3_object *object, char **document, uint64_t *length)
{
    size_t size;
    FILE *stream = open_memstream(document, &size);
    bool whole = stream && fputs("<CompleteMultipartUpload>", stream) >= 0;
    for (size_t i = 0; whole && i < object->range_count; i++)
        whole = fprintf(stream, "<Part><PartNumber>%zu</PartNumber><ETag>%s</ETag></Part>", i + 1,
                        object->ranges[i].etag) > 0;
    whole = whole && fputs("</CompleteMultipartUpload>", stream) >= 0;
    if (!stream || fclose(stream) != 0 || !whole)
        return FAR_FAIL_MEMORY("a list of parts");
    *length = size;
    return FAR_OK;
}

/* The mark becomes part of the object, and tells this upload from any other under its key. */
static far_status mark_upload(far_s3_object *object, far_s3_message *message)
{
    uint64_t random[2];
    FAR_TRY(far_random(random, sizeof random));
    (void)snprintf(object->mark, sizeof object->mark, "%016" PRIx64 "%016" PRIx64, random[0],
                   random[1]);
    (void)snprintf(message->header, sizeof message->header, FAR_S3_MARK_HEADER ": %s",
                   object->mark);
    return FAR_OK;
}

far_status far_s3_word_request(far_s3_request *request, far_s3_message *message, char **document)
{
    static const char *const methods[] = {
        [FAR_S3_GET] = "GET",     [FAR_S3_HEAD] = "HEAD",    [FAR_S3_PUT] = "PUT",
        [FAR_S3_CREATE] = "POST", [FAR_S3_PART] = "PUT",     [FAR_S3_COMPLETE] = "POST",
        [FAR_S3_VERIFY] = "HEAD", [FAR_S3_ABORT] = "DELETE",
    };
    far_s3_object *object = request->object;
    *message = (far_s3_message){methods[request->step], object->name,
                                .length = request->end - request->begin};
    *document = NULL;
    if (*message->method == 'P')
        message->content_type = request->step == FAR_S3_COMPLETE
                                    ? "Content-Type: application/xml"
                                    : "Content-Type: application/octet-stream";
    switch (request->step) {
    case FAR_S3_GET:
        (void)snprintf(message->header, sizeof message->header, "Range: bytes=%" PRIu64 "-%" PRIu64,
                       request->landed, request->end - 1);
        return FAR_OK;
    case FAR_S3_CREATE:
        (void)snprintf(message->query, sizeof message->query, "?uploads=");
        return mark_upload(object, message);
    case FAR_S3_PART:
        (void)snprintf(message->query, sizeof message->query, "?partNumber=%td&uploadId=%s",
                       request - object->ranges + 1, object->upload);
        return FAR_OK;
    case FAR_S3_COMPLETE:
    case FAR_S3_ABORT:
        (void)snprintf(message->query, sizeof message->query, "?uploadId=%s", object->upload);
        return request->step == FAR_S3_ABORT ? FAR_OK
                                             : list_parts(object, document, &message->length);
    default:
        return FAR_OK;
    }
}

/* ---- Data ---- */

bool far_s3_carries_data(const far_s3_request *request, const far_s3_answer *answer)
{
    return request->step == FAR_S3_GET &&
           (answer->status == HTTP_OK || answer->status == HTTP_PARTIAL);
}

/* A store that takes a key for something else, such as the bucket itself, gives no ETag. */
static far_status require_etag(const far_s3_answer *answer)
{
    if (*answer->etag)
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_PROTOCOL, "the store's answer has no ETag, so it is of no object");
}

static far_status check_version(far_s3_object *object, const char *etag)
{
    char *first = atomic_load(&object->version);
    if (!first) {
        char *copy = strdup(etag);
        if (!copy)
            return FAR_FAIL_MEMORY("an ETag");
        if (atomic_compare_exchange_strong(&object->version, &first, copy))
            return FAR_OK;
        free(copy);
    }
    if (strcmp(first, etag) != 0)
        return FAR_FAIL(FAR_ERR_STALE, "the object changed between two of its ranges");
    return FAR_OK;
}

far_status far_s3_accept_data(far_s3_request *request, const far_s3_answer *answer,
                              uint64_t *unwanted)
{
    /* HTTP lets a server ignore the range, and send the whole object. */
    *unwanted = answer->status == HTTP_OK ? request->landed : 0;
    if (answer->status == HTTP_OK ? answer->first != FAR_S3_UNKNOWN && answer->first != 0
                                  : answer->first != request->landed)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the store did not send the range at offset %" PRIu64,
                        request->landed);
    FAR_TRY(require_etag(answer));
    return check_version(request->object, answer->etag);
}

/* ---- Answers ---- */

static bool is_among(const char *code, const char *const *codes)
{
    while (*codes && strcmp(*codes, code) != 0)
        codes++;
    return *codes;
}

/* Sets this thread's message. A store may quote the request, and with it the session token. */
static void explain_error(const far_s3_answer *answer, const far_s3_keys *keys, const char *code)
{
    char words[200];
    (void)far_s3_answer_element(answer, "Message", words, sizeof words);
    far_fail(FAR_ERR_IO, "the store answered %u", answer->status);
    if (*code && !far_s3_keys_appear_in(keys, code))
        far_fail(FAR_ERR_IO, "%s %s", far_last_error(), code);
    if (*words && !far_s3_keys_appear_in(keys, words))
        far_fail(FAR_ERR_IO, "%s: %s", far_last_error(), words);
    if (*answer->region && !far_s3_keys_appear_in(keys, answer->region) &&
        answer->status < HTTP_UNAUTHORIZED)
        far_fail(FAR_ERR_IO, "%s (the bucket is in the region %s)", far_last_error(),
                 answer->region);
}

static far_s3_verdict judge_error(const far_s3_answer *answer, const far_s3_keys *keys,
                                  const char *code, far_status *status)
{
    static const char *const transient[] = {"InternalError",  "OperationAborted",
                                            "RequestTimeout", "ServiceUnavailable",
                                            "SlowDown",       NULL};
    static const char *const expired[] = {"ExpiredToken", "InvalidToken", "TokenRefreshRequired",
                                          NULL};
    unsigned number = answer->status;
    explain_error(answer, keys, code);
    *status = number == HTTP_NOT_FOUND ? FAR_ERR_NOT_FOUND : FAR_ERR_IO;
    if (number == HTTP_UNAUTHORIZED || number == HTTP_FORBIDDEN || is_among(code, expired)) {
        bool anonymous = !*keys->text.access_key;
        *status =
            !anonymous && strcmp(code, "AccessDenied") == 0 ? FAR_ERR_PERMISSION : FAR_ERR_AUTH;
        if (anonymous)
            far_fail(*status, "%s (no credentials were found)", far_last_error());
        return is_among(code, expired) ? FAR_S3_EXPIRED : FAR_S3_REFUSED;
    }
    /* The answer to a HEAD has no body, so this is all that it says of an expired token. */
    if (number == HTTP_BAD_REQUEST && !*code && *keys->text.session_token)
        return FAR_S3_EXPIRED;
    bool busy = number == HTTP_REQUEST_TIMEOUT || number == HTTP_TOO_MANY_REQUESTS;
    bool broken = number >= HTTP_SERVER_ERROR && number != HTTP_NOT_IMPLEMENTED &&
                  number != HTTP_STORAGE_FULL;
    return busy || broken || is_among(code, transient) ? FAR_S3_TRANSIENT : FAR_S3_FAILED;
}

static far_s3_verdict judge_transport(const far_s3_exchange *exchange, far_status *status)
{
    far_s3_transport transport = exchange->transport;
    bool trusted = transport != FAR_S3_TRANSPORT_UNTRUSTED;
    *status = far_fail(trusted ? FAR_ERR_PEER_LOST : FAR_ERR_AUTH, "%s",
                       *exchange->trouble ? exchange->trouble : "the store's answer was cut short");
    return trusted && transport != FAR_S3_TRANSPORT_FAILED ? FAR_S3_TRANSIENT : FAR_S3_FAILED;
}

/* Each of the next few gives FAR_PENDING for an answer that is cut short. */
static far_status take_end_of_data(far_s3_request *request, const far_s3_answer *answer)
{
    uint64_t total = answer->status == HTTP_OK ? answer->length : answer->total;
    if (answer->status != HTTP_BAD_RANGE && request->landed < total)
        return FAR_PENDING;
    request->spares_others = true;
    if (total == FAR_S3_UNKNOWN)
        return FAR_FAIL(FAR_ERR_IO, "offset %" PRIu64 " is past the object's end", request->landed);
    return FAR_FAIL(FAR_ERR_IO, "the read goes past the object's end, at %" PRIu64 " bytes", total);
}

static far_status take_info(far_s3_object *object, const far_s3_answer *answer)
{
    const int64_t second = 1000000000;
    FAR_TRY(require_etag(answer));
    if (answer->length == FAR_S3_UNKNOWN)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the store did not give the object's length");
    object->info.exists = 1;
    object->info.length = answer->length;
    object->info.modified =
        answer->modified < INT64_MAX / second ? answer->modified * second : INT64_MAX;
    return FAR_OK;
}

static far_status take_upload(far_s3_object *object, const far_s3_exchange *exchange)
{
    char id[FAR_S3_UPLOAD_ID_BYTES];
    if (!far_s3_answer_element(&exchange->answer, "UploadId", id, sizeof id) || !*id)
        return exchange->transport != FAR_S3_TRANSPORT_OK
                   ? FAR_PENDING
                   : FAR_FAIL(FAR_ERR_PROTOCOL, "the store gave no id for the upload");
    object->upload = malloc(3 * strlen(id) + 1);
    if (!object->upload)
        return FAR_FAIL_MEMORY("an upload's id");
    far_s3_escape(object->upload, id, "");
    return FAR_OK;
}

static far_status take_success(far_s3_request *request, const far_s3_exchange *exchange, bool sent)
{
    const far_s3_answer *answer = &exchange->answer;
    bool whole = exchange->transport == FAR_S3_TRANSPORT_OK;
    switch (request->step) {
    case FAR_S3_GET:
        return far_s3_carries_data(request, answer)
                   ? take_end_of_data(request, answer)
                   : far_fail(FAR_ERR_PROTOCOL, "the store answered %u", answer->status);
    case FAR_S3_HEAD:
        return whole ? take_info(request->object, answer) : FAR_PENDING;
    case FAR_S3_PUT:
    case FAR_S3_PART:
        FAR_TRY(whole && sent ? require_etag(answer) : FAR_PENDING);
        if (request->step == FAR_S3_PART && !(request->etag = strdup(answer->etag)))
            return FAR_FAIL_MEMORY("an ETag");
        return FAR_OK;
    case FAR_S3_CREATE:
        return take_upload(request->object, exchange);
    case FAR_S3_COMPLETE:
        return far_s3_answer_has(answer, "CompleteMultipartUploadResult") ? FAR_OK : FAR_PENDING;
    case FAR_S3_VERIFY:
        FAR_TRY(whole ? FAR_OK : FAR_PENDING);
        return strcmp(answer->mark, request->object->mark) == 0
                   ? FAR_OK
                   : FAR_FAIL(FAR_ERR_IO, "the upload is gone, and the object is another's");
    default:
        return FAR_OK;
    }
}

far_s3_verdict far_s3_judge(far_s3_request *request, const far_s3_exchange *exchange,
                            const far_s3_keys *keys, bool sent, far_status *status)
{
    const far_s3_answer *answer = &exchange->answer;
    far_s3_step step = request->step;
    unsigned number = answer->status;
    bool committed = sent && far_s3_step_commits(step);
    if (step == FAR_S3_GET && request->landed == request->end)
        return FAR_S3_SUCCEEDED;
    if (number == HTTP_NOT_FOUND && (step == FAR_S3_HEAD || step == FAR_S3_ABORT))
        return FAR_S3_SUCCEEDED;
    if (number == HTTP_BAD_RANGE && step == FAR_S3_GET) {
        *status = take_end_of_data(request, answer);
        return FAR_S3_FAILED;
    }
    /* The answer to a COMPLETE begins as a success, and may end as an error. */
    if (number < HTTP_REDIRECT && !far_s3_answer_has(answer, "Error")) {
        *status = number ? take_success(request, exchange, sent) : FAR_PENDING;
        request->in_doubt |= committed && *status != FAR_OK;
        if (*status == FAR_PENDING)
            return judge_transport(exchange, status);
        return *status == FAR_OK ? FAR_S3_SUCCEEDED : FAR_S3_FAILED;
    }

    char code[64];
    (void)far_s3_answer_element(answer, "Code", code, sizeof code);
    far_s3_verdict verdict = judge_error(answer, keys, code, status);
    request->in_doubt |= committed && number != HTTP_UNAVAILABLE &&
                         (number >= HTTP_SERVER_ERROR || number < HTTP_REDIRECT) &&
                         verdict == FAR_S3_TRANSIENT;
    if (step == FAR_S3_COMPLETE && request->in_doubt && number == HTTP_NOT_FOUND) {
        request->step = FAR_S3_VERIFY;
        return FAR_S3_TRANSIENT;
    }
    return number < HTTP_REDIRECT && !*code ? FAR_S3_TRANSIENT : verdict;
}
