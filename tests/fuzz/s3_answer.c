/* An object store's answer, judged for each step. An input is a byte for the step, one for the
 * status and one for the transport, a line each for Content-Range and the ETag, and the body. */
#include "backends/storage/s3/protocol.h"
#include "fuzz/fuzz.h"

#include <stdlib.h>
#include <string.h>

/* No escape ends in its first letter, so escaping cannot spell it out by chance. */
#define TOKEN "my-session-token"

static const unsigned statuses[] = {0, 200, 204, 206, 301, 400, 403, 404, 416, 429, 500, 503};
static far_s3_keys keys = {1, {"access", "secret-key", TOKEN, 0}};
static far_s3_exchange exchange;

static void seed(far_s3_step step, uint8_t status, const char *rest)
{
    uint8_t input[512] = {(uint8_t)step, status, FAR_S3_TRANSPORT_OK};
    fuzz_seed(input, (size_t)(stpcpy((char *)input + 3, rest) - (char *)input));
}

void fuzz_prepare(void)
{
    seed(FAR_S3_GET, 3, "bytes 10-19/100\n\"abc\"\ndata");
    seed(FAR_S3_GET, 8, "bytes */5\n\n<Error><Code>InvalidRange</Code></Error>");
    seed(FAR_S3_PART, 1, "\n\"abc\"\n");
    seed(FAR_S3_CREATE, 1, "\n\n<R><Key>a</Key><UploadId>a&amp;&#43;&#x2F;=</UploadId></R>");
    seed(FAR_S3_COMPLETE, 1, "\n\n<?xml?>\n  <CompleteMultipartUploadResult xmlns=\"x\">");
    seed(FAR_S3_PUT, 6, "\n\n<Error><Code>ExpiredToken</Code><Message>" TOKEN "</Message></Error>");
}

/* The copy is exactly as long as the line, so that a read past its end is caught. */
static char *take_line(const char **at, const char *end)
{
    const char *stop = memchr(*at, '\n', (size_t)(end - *at));
    char *line = strndup(*at, (size_t)((stop ? stop : end) - *at));
    require(line);
    *at = stop ? stop + 1 : end;
    return line;
}

static void read_answer(far_s3_answer *answer, const char *at, const char *end)
{
    char *range = take_line(&at, end);
    char *etag = take_line(&at, end);
    far_s3_answer_set_range(answer, range);
    far_s3_copy_header(answer->etag, sizeof answer->etag, etag);
    far_s3_copy_header(answer->region, sizeof answer->region, etag);
    require(answer->first == FAR_S3_UNKNOWN || answer->first < answer->total);
    require(!*answer->etag || (strcmp(answer->etag, etag) == 0 && !strpbrk(etag, "<>&\r")));
    free(range);
    free(etag);
    for (int times = 0; times < 5; times++) /* which can overfill the text */
        far_s3_answer_add_text(answer, at, (size_t)(end - at));
    require(strlen(answer->text) == answer->text_length);

    for (size_t size = 1; size <= 64; size *= 4) {
        char *text = malloc(size);
        require(text && (far_s3_answer_element(answer, "Code", text, size) || !*text));
        require(strlen(text) < size);
        free(text);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *bytes, size_t length)
{
    if (length < 3)
        return 0;
    far_s3_object object = {.mark = "0123"};
    far_s3_request request = {.object = &object,
                              .step = bytes[0] % (FAR_S3_ABORT + 1),
                              .begin = 10,
                              .end = 20,
                              .landed = 10};
    far_s3_answer *answer = &exchange.answer;
    far_s3_answer_clear(answer);
    answer->status = statuses[bytes[1] % FAR_COUNT(statuses)];
    answer->length = length;
    exchange.transport = bytes[2] % (FAR_S3_TRANSPORT_FAILED + 1);
    read_answer(answer, (const char *)bytes + 3, (const char *)bytes + length);

    uint64_t unwanted;
    if (far_s3_carries_data(&request, answer) &&
        far_s3_accept_data(&request, answer, &unwanted) == FAR_OK)
        require((answer->status == 206 ? answer->first : 0) + unwanted == request.landed);
    far_status status = FAR_OK;
    if (far_s3_judge(&request, &exchange, &keys, true, &status) == FAR_S3_SUCCEEDED)
        require(request.step != FAR_S3_GET && (answer->status / 100 == 2 || answer->status == 404));
    else
        require(status > FAR_PENDING && !strstr(far_last_error(), TOKEN));
    require(!object.upload || !strpbrk(object.upload, "&=?# \r\n"));
    free(object.upload);
    free(object.version);
    free(request.etag);
    return 0;
}
