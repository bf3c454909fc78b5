/* Times registering and deregistering a view of memory that is already registered, against
 * ucp_mem_map and ucp_mem_unmap. UCX is told the memory's type, and the fastest of several UCX
 * settings is the baseline. */
#include "register/register.h"

#include <farcopy/backend/clock.h>

#include <stdio.h>
#include <ucp/api/ucp.h>

static const struct setting {
    const char *name;
    const char *transports;
    const char *cache;
} settings[] = {
    {"UCX, all transports", "all", "try"},
    {"UCX, all transports, no rcache", "all", "no"},
    {"UCX, sm and tcp", "self,sm,tcp", "try"},
    {"UCX, sm and tcp, no rcache", "self,sm,tcp", "no"},
};

struct peer {
    ucp_context_h context;
    ucp_mem_h whole;
    uint8_t *bytes;
};

static far_status check(ucs_status_t status, const char *call)
{
    if (status != UCS_OK)
        return FAR_FAIL(FAR_ERR_SYSTEM, "%s: %s", call, ucs_status_string(status));
    return FAR_OK;
}

static far_status map(const struct peer *peer, void *address, size_t length, ucp_mem_h *handle)
{
    ucp_mem_map_params_t parameters = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                     UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                     UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                       .address = address,
                                       .length = length,
                                       .memory_type = UCS_MEMORY_TYPE_HOST};
    return check(ucp_mem_map(peer->context, &parameters, handle), "ucp_mem_map");
}

static far_status map_view(void *context, uint64_t number)
{
    const struct peer *peer = context;
    ucp_mem_h view;
    FAR_TRY(map(peer, view_at(peer->bytes, number), REGISTER_VIEW_BYTES, &view));
    return check(ucp_mem_unmap(peer->context, view), "ucp_mem_unmap");
}

static far_status open_peer(struct peer *peer, const struct setting *setting)
{
    ucp_config_t *config;
    ucp_params_t parameters = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    FAR_TRY(check(ucp_config_read(NULL, NULL, &config), "ucp_config_read"));
    ucs_status_t status = ucp_config_modify(config, "TLS", setting->transports);
    if (status == UCS_OK)
        status = ucp_config_modify(config, "RCACHE_ENABLE", setting->cache);
    if (status == UCS_OK)
        status = ucp_init(&parameters, config, &peer->context);
    ucp_config_release(config);
    FAR_TRY(check(status, "ucp_init"));
    return map(peer, peer->bytes, REGISTER_POOL_BYTES, &peer->whole);
}

static far_status compare(struct bench *bench, struct registered_buffer *buffer, struct peer *peers)
{
    struct repetition repetitions[1 + FAR_COUNT(settings)] = {
        {bench, registered_buffer_view, buffer}};
    struct bench_method methods[1 + FAR_COUNT(settings)] = {{"farcopy", bench_repeat, repetitions}};
    FAR_TRY(registered_buffer_open(bench, buffer));
    for (size_t i = 0; i < FAR_COUNT(settings); i++) {
        peers[i].bytes = buffer->bytes;
        FAR_TRY(open_peer(&peers[i], &settings[i]));
        repetitions[1 + i] = (struct repetition){bench, map_view, &peers[i]};
        methods[1 + i] = (struct bench_method){settings[i].name, bench_repeat, &repetitions[1 + i]};
    }
    struct bench_row row = {
        .name = "register and deregister a view", .unit = BENCH_MICROSECONDS, .target = 2};
    FAR_TRY(bench_compare(bench, methods, FAR_COUNT(methods), 0, &row));
    far_agent_info info = FAR_INIT(info);
    FAR_TRY(far_agent_describe(buffer->agent, &info));
    row.verified &= info.regions == 1;
    bench_add_text(&row, "ucx", ucp_get_version_string());
    return bench_report(bench, &row);
}

int main(void)
{
    struct bench bench = {.scenario = "register",
                          .json = true,
                          .rounds = 15,
                          .soft_deadline = FAR_FOREVER,
                          .round_time = 50 * FAR_MILLISECOND,
                          .options = FAR_INIT(bench.options)};
    struct registered_buffer buffer = {0};
    struct peer peers[FAR_COUNT(settings)] = {0};
    far_status status = compare(&bench, &buffer, peers);
    if (status != FAR_OK)
        (void)fprintf(stderr, "register_peers: %s\n", far_last_error());
    for (struct peer *peer = peers; peer < peers + FAR_COUNT(peers) && peer->context; peer++) {
        if (peer->whole)
            (void)ucp_mem_unmap(peer->context, peer->whole);
        ucp_cleanup(peer->context);
    }
    registered_buffer_close(&buffer);
    return status != FAR_OK || bench.unverified;
}
