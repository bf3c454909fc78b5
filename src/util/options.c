#include "util/options.h"

#include "util/sized.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/parse.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum type { TEXT, COUNT, SIZE, DURATION, SWITCH };

static const struct {
    const char *name;
    const char *example;
} types[] = {
    [TEXT] = {"text", ""},
    [COUNT] = {"count", "a whole number"},
    [SIZE] = {"size", "a size, such as 4096, 4k or 4KiB"},
    [DURATION] = {"duration", "a duration, such as 2s or 500ms"},
    [SWITCH] = {"switch", "on or off"},
};

struct option {
    const char *name;
    const char *variable;
    size_t offset;
    enum type type;
    bool may_be_off;
    uint64_t least;
    uint64_t most;
    const char *preset;
    const char *help;
};

#define NAMED(field, capitals) #field, "FARCOPY_" #capitals, offsetof(far_agent_options, field)
#define IS_TEXT TEXT, false, 0, 0
#define IS_SWITCH SWITCH, true, FAR_ON, FAR_ON
#define WITHIN(type, least, most) type, false, least, most
#define OFF_OR(type, least, most) type, true, least, most
#define YEAR (FAR_SECOND * 3600 * 24 * 365)

static const struct option table[] = {
    {NAMED(paths, PATHS), IS_TEXT, "",
     "paths allowed for data, such as tcp or ring,file; unset: all"},
    {NAMED(fallback, FALLBACK), IS_SWITCH, "on", "take a slower path where the best is denied"},
    {NAMED(timeout, TIMEOUT), OFF_OR(DURATION, FAR_MILLISECOND, YEAR), "30s",
     "a transfer fails after this long without progress; or off"},
    {NAMED(log, LOG), IS_TEXT, "",
     "off, error, warn, info, debug or trace, for the whole process; unset: warn"},
    {NAMED(backend_dir, BACKEND_DIR), IS_TEXT, "", "a folder of further backends to load"},
    {NAMED(notification_memory, NOTIFICATION_MEMORY), WITHIN(SIZE, FAR_KIB, FAR_GIB << 10),
     "256MiB", "the most that unread notifications take, and that undelivered ones do"},

    {NAMED(threads, THREADS), WITHIN(COUNT, 1, 256), "",
     "threads that copy; unset: the processors that affinity and cgroup allow, up to 8"},
    {NAMED(affinity, AFFINITY), IS_TEXT, "",
     "processors for the agent's threads, such as 0-3,8; unset: the caller's on its NUMA node, "
     "or all of that node's if the caller is bound to one core"},
    {NAMED(spin, SPIN), OFF_OR(DURATION, 1, FAR_SECOND), "50us",
     "how long a thread polls before it sleeps; or off"},
    {NAMED(staging_memory, STAGING_MEMORY), WITHIN(SIZE, 2 * FAR_MIB, 64 * FAR_GIB), "64MiB",
     "the most that each ring, and all pinned buffers together, may take"},

    {NAMED(runtime_dir, RUNTIME_DIR), IS_TEXT, "",
     "where agents on one host find each other's sockets; unset: /dev/shm/farcopy-UID"},
    {NAMED(cma_threshold, CMA_THRESHOLD), WITHIN(SIZE, 1, FAR_GIB << 10), "",
     "the mean block size from which cma is preferred to ring; unset: 16KiB, and large transfers "
     "take whichever is measured to be faster"},
    {NAMED(allow_ptrace, ALLOW_PTRACE), IS_SWITCH, "off",
     "lift Yama's ban on cma, which lets any process of this user trace this one"},

    {NAMED(gpu_multiprocessors, GPU_MULTIPROCESSORS), OFF_OR(COUNT, 1, 4096), "off",
     "the most multiprocessors that the copy kernel takes; off: all"},
    {NAMED(gpu_pinning, GPU_PINNING), IS_SWITCH, "off",
     "pin ordinary host regions for the GPU on first use; off: stage their bytes"},

    {NAMED(interfaces, INTERFACES), IS_TEXT, "",
     "network interfaces to use, such as lo or eth0,eth1; unset: all that are up"},
    {NAMED(ports, PORTS), IS_TEXT, "", "TCP ports to listen on, such as 7000-7099; unset: any"},
    {NAMED(advertise, ADVERTISE), IS_TEXT, "",
     "addresses that peers are told in place of the interfaces' own"},
    {NAMED(tcp_streams, TCP_STREAMS), WITHIN(COUNT, 1, 64), "",
     "connections for bulk data on each rail; unset: from the number of threads"},
    {NAMED(tls, TLS), IS_SWITCH, "off", "encrypt TCP connections with TLS 1.3"},
    {NAMED(rail_sampling, RAIL_SAMPLING), IS_SWITCH, "on",
     "split transfers over rails by measured speed; off: evenly"},

    {NAMED(file_engine, FILE_ENGINE), IS_TEXT, "auto",
     "uring, threads, or auto for io_uring where it is allowed"},
    {NAMED(file_depth, FILE_DEPTH), WITHIN(COUNT, 1, 4096), "128", "file requests in flight"},
    {NAMED(file_threads, FILE_THREADS), WITHIN(COUNT, 1, 1024), "16",
     "threads of the file engine `threads`"},
    {NAMED(gds_mode, GDS_MODE), IS_TEXT, "batch", "the cuFile engine: batch or mt"},
    {NAMED(gds_batch_pool_size, GDS_BATCH_POOL_SIZE), WITHIN(COUNT, 1, 1024), "16",
     "cuFile batch handles"},
    {NAMED(gds_batch_limit, GDS_BATCH_LIMIT), WITHIN(COUNT, 1, 4096), "128",
     "entries in a cuFile batch"},
    {NAMED(gds_max_request_size, GDS_MAX_REQUEST_SIZE), WITHIN(SIZE, 4 * FAR_KIB, FAR_GIB), "16MiB",
     "bytes in one cuFile request"},
    {NAMED(gds_threads, GDS_THREADS), WITHIN(COUNT, 1, 1024), "8",
     "threads that make blocking cuFile calls, and the most that drive batches"},

    {NAMED(cache_entries, CACHE_ENTRIES), OFF_OR(COUNT, 1, 1 << 24), "",
     "registrations kept without a region, for the whole process; or off; unset: 4096"},
    {NAMED(cache_memory, CACHE_MEMORY), OFF_OR(SIZE, 1, FAR_GIB << 20), "",
     "the memory that they may keep pinned; or off; unset: 1GiB"},
    {NAMED(gdrcopy_threshold, GDRCOPY_THRESHOLD), OFF_OR(SIZE, 1, 16 * FAR_MIB), "32KiB",
     "the largest copy into a GPU that goes through GDRCopy, and a sixteenth of it out; or off"},

    {NAMED(rdma_devices, RDMA_DEVICES), IS_TEXT, "",
     "RDMA devices and ports, such as mlx5_0,mlx5_1:2; unset: every active port"},
    {NAMED(rdma_gid_index, RDMA_GID_INDEX), IS_TEXT, "auto",
     "the GID of each port; auto prefers RoCE v2, and IPv4 to IPv6"},
    {NAMED(rdma_traffic_class, RDMA_TRAFFIC_CLASS), OFF_OR(COUNT, 1, 255), "off",
     "the traffic class of RoCE packets, which is 4 times their DSCP; off: 0"},
    {NAMED(rdma_service_level, RDMA_SERVICE_LEVEL), OFF_OR(COUNT, 1, 15), "off",
     "the service level of RDMA packets; off: 0"},
    {NAMED(rdma_windows, RDMA_WINDOWS), IS_SWITCH, "on",
     "open regions to peers through memory windows where the card has them"},
};

static uint64_t *number_in(far_agent_options *options, const struct option *option)
{
    return (uint64_t *)(void *)((char *)options + option->offset);
}

static const char **text_in(far_agent_options *options, const struct option *option)
{
    return (const char **)(void *)((char *)options + option->offset);
}

static void format_number(const struct option *option, uint64_t value, char *text, size_t size)
{
    if (value == FAR_OFF || (option->type == SWITCH && value == FAR_ON))
        (void)snprintf(text, size, "%s", value == FAR_OFF ? "off" : "on");
    else if (option->type == SIZE)
        far_format_size(value, text, size);
    else if (option->type == DURATION)
        far_format_duration(value, text, size);
    else
        (void)snprintf(text, size, "%" PRIu64, value);
}

static far_status check_range(const struct option *option, uint64_t value)
{
    if (value == FAR_OFF ? option->may_be_off : value >= option->least && value <= option->most)
        return FAR_OK;
    char given[32];
    char least[32];
    char most[32];
    format_number(option, value, given, sizeof given);
    format_number(option, option->least, least, sizeof least);
    format_number(option, option->most, most, sizeof most);
    if (option->type == SWITCH)
        return FAR_FAIL(FAR_ERR_INVALID, "%s: %s is neither FAR_ON nor FAR_OFF", option->name,
                        given);
    return FAR_FAIL(FAR_ERR_INVALID, "%s (%s): %s is not between %s and %s", option->name,
                    option->variable, given, least, most);
}

static bool parse_number(const struct option *option, const char *text, uint64_t *value)
{
    bool on;
    if (far_parse_switch(text, &on) && (option->type == SWITCH || (!on && option->may_be_off))) {
        *value = on ? FAR_ON : FAR_OFF;
        return true;
    }
    switch (option->type) {
    case COUNT:
        return far_parse_count(text, value);
    case SIZE:
        return far_parse_size(text, value);
    case DURATION:
        return far_parse_duration(text, value);
    default:
        return false;
    }
}

static far_status set_from_text(far_agent_options *options, const struct option *option,
                                const char *text)
{
    if (option->type == TEXT) {
        *text_in(options, option) = text;
        return FAR_OK;
    }
    uint64_t value;
    if (!parse_number(option, text, &value))
        return FAR_FAIL(FAR_ERR_INVALID, "%s (%s): '%s' is not %s", option->name, option->variable,
                        text, types[option->type].example);
    if (value == 0 && option->may_be_off)
        value = FAR_OFF;
    FAR_TRY(check_range(option, value));
    *number_in(options, option) = value;
    return FAR_OK;
}

far_status far_option_parse(far_agent_options *options, const char *name, const char *text)
{
    FAR_REQUIRE(options);
    FAR_REQUIRE(name);
    FAR_REQUIRE(text);
    for (size_t i = 0; i < FAR_COUNT(table); i++) {
        if (strcmp(name, table[i].name) != 0)
            continue;
        if (!far_within(table[i].offset, sizeof(uint64_t), options->size))
            return FAR_FAIL(FAR_ERR_INVALID, "far_agent_options.size is %zu, too small to hold %s",
                            options->size, name);
        return set_from_text(options, &table[i], text);
    }
    return FAR_FAIL(FAR_ERR_INVALID, "there is no option called '%s'", name);
}

far_status far_option_describe(const far_agent_options *options, size_t index,
                               far_option_info *info)
{
    FAR_REQUIRE(info);
    if (index >= FAR_COUNT(table))
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "there are %zu options", FAR_COUNT(table));
    far_agent_options values;
    FAR_TRY(far_sized_read(&values, sizeof values, options, "far_agent_options"));

    const struct option *option = &table[index];
    far_option_info ours = {
        .name = option->name,
        .variable = option->variable,
        .type = types[option->type].name,
        .preset = option->preset,
        .help = option->help,
    };
    if (option->type == TEXT && *text_in(&values, option))
        (void)snprintf(ours.value, sizeof ours.value, "%s", *text_in(&values, option));
    else if (option->type != TEXT && *number_in(&values, option))
        format_number(option, *number_in(&values, option), ours.value, sizeof ours.value);
    return far_sized_write(info, &ours, sizeof ours, "far_option_info");
}

static far_status resolve_one(far_agent_options *options, const struct option *option)
{
    if (option->type == TEXT) {
        const char **text = text_in(options, option);
        if (*text && **text)
            return FAR_OK;
        *text = NULL;
    } else if (*number_in(options, option)) {
        return check_range(option, *number_in(options, option));
    }
    const char *text = secure_getenv(option->variable);
    if (!text || !*text)
        text = option->preset;
    return *text ? set_from_text(options, option, text) : FAR_OK;
}

far_status far_options_resolve(far_agent_options *resolved, const far_agent_options *given)
{
    far_agent_options options;
    FAR_TRY(far_sized_read(&options, sizeof options, given, "far_agent_options"));
    for (size_t i = 0; i < FAR_COUNT(table); i++)
        FAR_TRY(resolve_one(&options, &table[i]));

    bool copied = true;
    for (size_t i = 0; i < FAR_COUNT(table); i++) {
        const char **text = text_in(&options, &table[i]);
        if (table[i].type == TEXT && *text) {
            *text = strdup(*text);
            copied = copied && *text;
        }
    }
    if (!copied) {
        far_options_release(&options);
        return FAR_FAIL_MEMORY("the options");
    }
    *resolved = options;
    return FAR_OK;
}

void far_options_release(far_agent_options *resolved)
{
    for (size_t i = 0; i < FAR_COUNT(table); i++)
        if (table[i].type == TEXT)
            free((void *)*text_in(resolved, &table[i]));
}
