/* The `s3` path in the conformance suite. It runs under `with-store`. The buffers are filled and
 * checked by a client of their own, which reaches the store past the proxy. */
#include "conformance/conformance.h"
#include "gpu/media.h"

#include <farcopy/object.h>

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

typedef struct stored_object {
    char key[64];
    uint64_t id;
    uint8_t
        *filling; /* The harness writes a buffer piece by piece, and the store takes it whole. */
    uint64_t filled;
} stored_object;

static stored_object *object_of(const store *place)
{
    return far_pointer((uint64_t)place->handle);
}

typedef struct destination {
    uint8_t *bytes;
    size_t room;
} destination;

static size_t take(char *bytes, size_t size, size_t count, void *context)
{
    destination *to = context;
    size_t length = far_min(size * count, to->room);
    if (length)
        bytes_copy(to->bytes, bytes, length);
    to->bytes += length;
    to->room -= length;
    return length;
}

static void request(const char *method, const store *place, const char *range, destination *to)
{
    const stored_object *object = object_of(place);
    char url[256];
    snprintf(url, sizeof url, "%s/%s/%s", getenv("AWS_ENDPOINT_URL"), getenv("AWS_DEFAULT_BUCKET"),
             object->key);
    struct curl_slist *headers = curl_slist_append(NULL, "x-amz-content-sha256: UNSIGNED-PAYLOAD");
    CURL *handle = curl_easy_init();
    curl_easy_setopt(handle, CURLOPT_URL, url);
    curl_easy_setopt(handle, CURLOPT_CUSTOMREQUEST, method);
    curl_easy_setopt(handle, CURLOPT_HTTPHEADER, headers);
    curl_easy_setopt(handle, CURLOPT_AWS_SIGV4, "aws:amz:us-east-1:s3");
    curl_easy_setopt(handle, CURLOPT_USERNAME, getenv("AWS_ACCESS_KEY_ID"));
    curl_easy_setopt(handle, CURLOPT_PASSWORD, getenv("AWS_SECRET_ACCESS_KEY"));
    curl_easy_setopt(handle, CURLOPT_FAILONERROR, 1L);
    curl_easy_setopt(handle, CURLOPT_RANGE, range);
    curl_easy_setopt(handle, CURLOPT_WRITEFUNCTION, take);
    curl_easy_setopt(handle, CURLOPT_WRITEDATA, to);
    if (strcmp(method, "PUT") == 0) {
        curl_easy_setopt(handle, CURLOPT_POSTFIELDSIZE_LARGE, (curl_off_t)place->length);
        curl_easy_setopt(handle, CURLOPT_POSTFIELDS, object->filling);
    }
    CURLcode code = curl_easy_perform(handle);
    curl_easy_cleanup(handle);
    curl_slist_free_all(headers);
    check_that(code == CURLE_OK, "%s %s: %s", method, url, curl_easy_strerror(code));
    check_that(to->room == 0, "%s is too short", url);
}

static void allocate_object(store *place)
{
    static uint64_t count;
    stored_object *object = calloc(1, sizeof *object);
    check(object && (object->filling = malloc(place->length)));
    object->id = ++count;
    snprintf(object->key, sizeof object->key, "conformance/%" PRIu64, object->id);
    place->handle = (int64_t)(uintptr_t)object;
}

static void release_object(store *place)
{
    request("DELETE", place, NULL, &(destination){0});
    free(object_of(place)->filling);
    free(object_of(place));
}

static void write_object(const store *place, uint64_t offset, const void *bytes, size_t length)
{
    stored_object *object = object_of(place);
    check(offset == object->filled);
    bytes_copy(object->filling + offset, bytes, length);
    object->filled = (offset + length) % place->length;
    if (!object->filled)
        request("PUT", place, NULL, &(destination){0});
}

static void read_object(const store *place, uint64_t offset, void *bytes, size_t length)
{
    char range[64];
    check(object_of(place)->filled == 0);
    snprintf(range, sizeof range, "%" PRIu64 "-%" PRIu64, offset, offset + length - 1);
    request("GET", place, range, &(destination){bytes, length});
}

static far_bucket *bucket; /* of the running case */

static far_status enroll_object(far_agent *agent, const store *place, uint64_t offset,
                                uint64_t length, uint32_t flags, far_region **region)
{
    far_object_options options = {sizeof options,
                                  flags & FAR_REGION_READ_ONLY ? FAR_OBJECT_READ_ONLY : 0, offset,
                                  length, object_of(place)->id};
    return far_object_register(agent, bucket, object_of(place)->key, &options, region);
}

static const medium object_medium = {FAR_KIND_OBJECT, allocate_object, release_object,
                                     write_object,    read_object,     enroll_object};

static void release_bucket(void *unused)
{
    (void)unused;
    check_ok(far_bucket_release(bucket));
}

static void create_bucket(const char *endpoint)
{
    far_bucket_options options = {sizeof options, .endpoint = endpoint};
    check_ok(far_bucket_create(getenv("AWS_DEFAULT_BUCKET"), &options, &bucket));
    test_defer(release_bucket, NULL);
}

static void begin_direct(void)
{
    create_bucket(NULL);
}

static void begin_faulty(void)
{
    test_setenv("FARCOPY_S3_PART_SIZE", "1MiB");
    create_bucket(getenv("S3_FAULTY_ENDPOINT"));
}

static const char *store_lacking(void)
{
    return getenv("S3_FAULTY_ENDPOINT") ? NULL : "it runs under tests/s3/with-store";
}

static const char *staging_lacking(void)
{
    return store_lacking() ? store_lacking() : gpu_lacking();
}

#define PART_OF_AN_OBJECT "it writes a part of the buffer, and a write replaces a whole object"

static const exemption exemptions[] = {
    {"every_short_length_*/write", PART_OF_AN_OBJECT},
    {"one_long_block_arrives/write", PART_OF_AN_OBJECT},
    {"one_source_feeds_many_blocks/write", PART_OF_AN_OBJECT},
    {"empty_blocks_and_transfers_are_done/write", PART_OF_AN_OBJECT},
    {"indices_pick_blocks_from_strided_lists/write", PART_OF_AN_OBJECT},
    {"many_transfers_fly_together", PART_OF_AN_OBJECT},
    {"many_threads_share_one_agent", PART_OF_AN_OBJECT},
    {"cancelling_one_transfer_spares_the_others/write", PART_OF_AN_OBJECT},
    {"deregistering_one_region_spares_the_others/write", PART_OF_AN_OBJECT},
    {"the_newest_region_decides", PART_OF_AN_OBJECT},
    {"*_pool_serves_a_deregistered_view/write", PART_OF_AN_OBJECT},
    {"one_bad_block_moves_nothing/write", PART_OF_AN_OBJECT},
    {0},
};

#define SETUP(title, settings, memory, how, lacking)                                               \
    {                                                                                              \
        .name = (title), .path = "s3", .options = "paths=s3 " settings, .placement = SAME_AGENT,   \
        .local = &memory##_medium, .remote = &object_medium, .unavailable = (lacking),             \
        .begin = begin_##how, .exemptions = exemptions                                             \
    }

static const setup setups[] = {
    SETUP("direct", "", host, direct, store_lacking),
    SETUP("faulty", "", host, faulty, store_lacking),
    SETUP("staged", "staging_memory=2MiB", gpu, faulty, staging_lacking),
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
