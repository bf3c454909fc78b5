#include "util/options.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/sized.h>

#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define SPACES " \t\r\n"
#define QUOTES "\"'"

static const struct {
    const char *name;
    const char *example;
} types[] = {
    [FAR_OPTION_TEXT] = {"text", ""},
    [FAR_OPTION_COUNT] = {"count", "a whole number"},
    [FAR_OPTION_SIZE] = {"size", "a size, such as 4096, 4k or 1GiB"},
    [FAR_OPTION_DURATION] = {"duration", "a duration with its unit, such as 30s or 500ms"},
    [FAR_OPTION_SWITCH] = {"switch", "on or off"},
};

/* How a text is tidied before anything reads it. */
enum form {
    VERBATIM,
    LIST,  /* single commas separate its items, and it has no quotes */
    WORDS, /* the same, in lower case */
};

/* An option that is a field of far_agent_options. */
struct field {
    size_t offset;
    enum form form;
    far_option option;
};

#define FIELD(...) FIELD_IN_FORM(VERBATIM, __VA_ARGS__)
#define TEXT_FIELD(form, field, capitals, ...)                                                     \
    FIELD_IN_FORM(form, field, capitals, IS_TEXT, __VA_ARGS__)
#define FIELD_IN_FORM(form, field, capitals, ...)                                                  \
    {                                                                                              \
        offsetof(far_agent_options, field), form,                                                  \
        {                                                                                          \
#field, "FARCOPY_" #capitals, __VA_ARGS__                                              \
        }                                                                                          \
    }
#define IS_TEXT FAR_OPTION_TEXT, false, 0, 0
#define IS_SWITCH FAR_OPTION_SWITCH, false, 0, 0
#define WITHIN(type, least, most) type, false, least, most
#define OFF_OR(type, least, most) type, true, least, most
#define YEAR (FAR_SECOND * 3600 * 24 * 365)

static const struct field table[] = {
    TEXT_FIELD(WORDS, paths, PATHS, "",
               "paths allowed for data, such as tcp or ring,file; unset: all"),
    FIELD(fallback, FALLBACK, IS_SWITCH, "on", "take a slower path where the best is denied"),
    FIELD(timeout, TIMEOUT, OFF_OR(FAR_OPTION_DURATION, FAR_MILLISECOND, YEAR), "30s",
          "a transfer fails after this long without progress; or off"),
    TEXT_FIELD(WORDS, log, LOG, "",
               "off, error, warn, info, debug or trace, for the whole process; unset: warn"),
    FIELD(backend_dir, BACKEND_DIR, IS_TEXT, "", "a folder of further backends to load"),
    FIELD(notification_memory, NOTIFICATION_MEMORY, WITHIN(FAR_OPTION_SIZE, FAR_KIB, FAR_GIB << 10),
          "256MiB", "the most that unread notifications take, and that undelivered ones do"),

    FIELD(threads, THREADS, WITHIN(FAR_OPTION_COUNT, 1, 256), "",
          "threads that copy; unset: the processors that affinity and cgroup allow, up to 8"),
    TEXT_FIELD(
        LIST, affinity, AFFINITY, "",
        "processors for the agent's threads, such as 0-3,8; unset: the caller's on its NUMA node, "
        "or all of that node's if the caller is bound to one core"),
    FIELD(spin, SPIN, OFF_OR(FAR_OPTION_DURATION, 1, FAR_SECOND), "50us",
          "how long a thread polls before it sleeps; or off"),
    FIELD(staging_memory, STAGING_MEMORY, WITHIN(FAR_OPTION_SIZE, 2 * FAR_MIB, 64 * FAR_GIB),
          "64MiB", "the most that each ring, and all pinned buffers together, may take"),

    FIELD(runtime_dir, RUNTIME_DIR, IS_TEXT, "",
          "where agents on one host find each other's sockets; unset: /dev/shm/farcopy-UID"),
    FIELD(cma_threshold, CMA_THRESHOLD, WITHIN(FAR_OPTION_SIZE, 1, FAR_GIB << 10), "",
          "the mean block size from which cma is preferred to ring; unset: 16KiB, and large "
          "transfers "
          "take whichever is measured to be faster"),
    FIELD(allow_ptrace, ALLOW_PTRACE, IS_SWITCH, "off",
          "lift Yama's ban on cma, which lets any process of this user trace this one"),

    FIELD(gpu_multiprocessors, GPU_MULTIPROCESSORS, OFF_OR(FAR_OPTION_COUNT, 1, 4096), "off",
          "the most multiprocessors that the copy kernel takes; off: all"),
    FIELD(gpu_pinning, GPU_PINNING, IS_SWITCH, "off",
          "pin ordinary host regions for the GPU on first use; off: stage their bytes"),

    TEXT_FIELD(LIST, interfaces, INTERFACES, "",
               "network interfaces to use, such as eth0,eth1, ib*, 10.0.0.0/8 or ^docker; unset: "
               "all that are up"),
    TEXT_FIELD(LIST, ports, PORTS, "",
               "TCP ports to listen on, such as 7000-7099 or 7000,7100; unset: any"),
    TEXT_FIELD(LIST, advertise, ADVERTISE, "",
               "addresses that peers are told in place of the interfaces' own"),
    FIELD(tcp_streams, TCP_STREAMS, WITHIN(FAR_OPTION_COUNT, 1, 64), "",
          "connections for bulk data on each rail; unset: from the number of threads"),
    FIELD(tls, TLS, IS_SWITCH, "off", "encrypt TCP connections with TLS 1.3"),
    FIELD(rail_sampling, RAIL_SAMPLING, IS_SWITCH, "on",
          "split transfers over rails by measured speed; off: evenly"),

    TEXT_FIELD(WORDS, file_engine, FILE_ENGINE, "auto",
               "uring, threads, or auto for io_uring where it is allowed"),
    FIELD(file_depth, FILE_DEPTH, WITHIN(FAR_OPTION_COUNT, 1, 4096), "128",
          "file requests in flight"),
    FIELD(file_threads, FILE_THREADS, WITHIN(FAR_OPTION_COUNT, 1, 1024), "16",
          "threads of the file engine `threads`"),
    TEXT_FIELD(WORDS, gds_mode, GDS_MODE, "batch", "the cuFile engine: batch or mt"),
    FIELD(gds_batch_pool_size, GDS_BATCH_POOL_SIZE, WITHIN(FAR_OPTION_COUNT, 1, 1024), "16",
          "cuFile batch handles"),
    FIELD(gds_batch_limit, GDS_BATCH_LIMIT, WITHIN(FAR_OPTION_COUNT, 1, 4096), "128",
          "entries in a cuFile batch"),
    FIELD(gds_max_request_size, GDS_MAX_REQUEST_SIZE, WITHIN(FAR_OPTION_SIZE, 4 * FAR_KIB, FAR_GIB),
          "16MiB", "bytes in one cuFile request"),
    FIELD(gds_threads, GDS_THREADS, WITHIN(FAR_OPTION_COUNT, 1, 1024), "8",
          "threads that make blocking cuFile calls, and the most that drive batches"),

    FIELD(cache_entries, CACHE_ENTRIES, OFF_OR(FAR_OPTION_COUNT, 1, 1 << 24), "",
          "registrations kept without a region, for the whole process; or off; unset: 4096"),
    FIELD(cache_memory, CACHE_MEMORY, OFF_OR(FAR_OPTION_SIZE, 1, FAR_GIB << 20), "",
          "the memory that they may keep pinned; or off; unset: 1GiB"),
    FIELD(
        gdrcopy_threshold, GDRCOPY_THRESHOLD, OFF_OR(FAR_OPTION_SIZE, 1, 16 * FAR_MIB), "32KiB",
        "the largest copy into a GPU that goes through GDRCopy, and a sixteenth of it out; or off"),

    TEXT_FIELD(LIST, rdma_devices, RDMA_DEVICES, "",
               "RDMA devices and ports, such as mlx5_0,mlx5_1:2; unset: every active port"),
    FIELD(rdma_gid_index, RDMA_GID_INDEX, IS_TEXT, "auto",
          "an index or a subnet, for all ports or after PORT=; auto prefers RoCE v2, the card's "
          "own interface and IPv4"),
    FIELD(rdma_traffic_class, RDMA_TRAFFIC_CLASS, OFF_OR(FAR_OPTION_COUNT, 1, 255), "",
          "the traffic class of RoCE packets, which is 4 times their DSCP; off: 0; unset: the "
          "card's own setting, or else 106"),
    FIELD(rdma_service_level, RDMA_SERVICE_LEVEL, OFF_OR(FAR_OPTION_COUNT, 1, 15), "off",
          "the service level of RDMA packets; off: 0"),
};

static far_option_value *value_in(far_agent_options *options, const struct field *field)
{
    return (far_option_value *)(void *)((char *)options + field->offset);
}

static void format_number(const far_option *option, uint64_t value, char *text, size_t size)
{
    if (value == FAR_OFF || (option->type == FAR_OPTION_SWITCH && value == FAR_ON))
        (void)snprintf(text, size, "%s", value == FAR_OFF ? "off" : "on");
    else if (option->type == FAR_OPTION_SIZE)
        far_format_size(value, text, size);
    else if (option->type == FAR_OPTION_DURATION)
        far_format_duration(value, text, size);
    else
        (void)snprintf(text, size, "%" PRIu64, value);
}

static far_status check_range(const far_option *option, uint64_t value)
{
    bool within =
        value == FAR_OFF ? option->may_be_off : value >= option->least && value <= option->most;
    if (option->type == FAR_OPTION_SWITCH ? value == FAR_ON || value == FAR_OFF : within)
        return FAR_OK;
    char given[32];
    char least[32];
    char most[32];
    format_number(option, value, given, sizeof given);
    format_number(option, option->least, least, sizeof least);
    format_number(option, option->most, most, sizeof most);
    if (option->type == FAR_OPTION_SWITCH)
        return FAR_FAIL(FAR_ERR_INVALID, "%s: %s is neither FAR_ON nor FAR_OFF", option->name,
                        given);
    return FAR_FAIL(FAR_ERR_INVALID, "%s (%s): %s is not between %s and %s", option->name,
                    option->variable, given, least, most);
}

static bool parse_number(const far_option *option, const char *text, uint64_t *value)
{
    bool on;
    if (far_parse_switch(text, &on) &&
        (option->type == FAR_OPTION_SWITCH || (!on && option->may_be_off))) {
        *value = on ? FAR_ON : FAR_OFF;
        return true;
    }
    switch (option->type) {
    case FAR_OPTION_COUNT:
        return far_parse_count(text, value);
    case FAR_OPTION_SIZE:
        return far_parse_size(text, value);
    case FAR_OPTION_DURATION:
        return far_parse_duration(text, value);
    default:
        return false;
    }
}

static far_status parse(const far_option *option, const char *text, far_option_value *value)
{
    if (option->type == FAR_OPTION_TEXT) {
        value->text = text;
        return FAR_OK;
    }
    uint64_t number;
    if (!parse_number(option, text, &number))
        return FAR_FAIL(FAR_ERR_INVALID, "%s (%s): '%s' is not %s", option->name, option->variable,
                        text, types[option->type].example);
    if (number == 0 && option->may_be_off)
        number = FAR_OFF;
    FAR_TRY(check_range(option, number));
    value->number = number;
    return FAR_OK;
}

static const struct field *find_field(const char *name)
{
    for (size_t i = 0; i < FAR_COUNT(table); i++)
        if (strcmp(name, table[i].option.name) == 0)
            return &table[i];
    return NULL;
}

size_t far_options_count(void)
{
    return FAR_COUNT(table);
}

bool far_options_include(const char *name)
{
    return find_field(name);
}

far_status far_option_parse(far_agent_options *options, const char *name, const char *text)
{
    FAR_REQUIRE(options);
    FAR_REQUIRE(name);
    FAR_REQUIRE(text);
    const struct field *field = find_field(name);
    if (!field)
        return FAR_FAIL(FAR_ERR_INVALID, "there is no option called '%s'", name);
    if (!far_within(field->offset, sizeof(uint64_t), options->size))
        return FAR_FAIL(FAR_ERR_INVALID, "far_agent_options.size is %zu, too small to hold %s",
                        options->size, name);
    return parse(&field->option, text, value_in(options, field));
}

far_status far_option_write_info(const far_option *option, far_option_value value,
                                 far_option_info *info)
{
    far_option_info ours = {
        .name = option->name,
        .variable = option->variable,
        .type = types[option->type].name,
        .preset = option->preset,
        .help = option->help,
    };
    if (option->type == FAR_OPTION_TEXT && value.text)
        (void)snprintf(ours.value, sizeof ours.value, "%s", value.text);
    else if (option->type != FAR_OPTION_TEXT && value.number)
        format_number(option, value.number, ours.value, sizeof ours.value);
    return far_sized_write(info, &ours, sizeof ours, "far_option_info");
}

far_status far_option_describe(const far_agent_options *options, size_t index,
                               far_option_info *info)
{
    FAR_REQUIRE(info);
    if (index >= FAR_COUNT(table))
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "there are %zu options", FAR_COUNT(table));
    far_agent_options values;
    FAR_TRY(far_sized_read(&values, sizeof values, options, "far_agent_options"));
    return far_option_write_info(&table[index].option, *value_in(&values, &table[index]), info);
}

/* Finds a variable's value without the blanks and the quotes around it, which an env file of Docker
 * passes on. Returns its length, which is 0 if the variable is not set. */
static size_t read_variable(const char *variable, const char **text)
{
    const char *start = secure_getenv(variable);
    if (!start)
        return 0;
    start += strspn(start, SPACES);
    size_t length = strlen(start);
    while (length > 0 && strchr(SPACES, start[length - 1]))
        length--;
    bool quoted = length >= 2 && strchr(QUOTES, *start) && start[length - 1] == *start;
    *text = start + quoted;
    return quoted ? length - 2 : length;
}

far_status far_option_resolve(const far_option *option, far_option_value given,
                              far_option_value *value)
{
    bool is_text = option->type == FAR_OPTION_TEXT;
    if (!is_text && given.number) {
        *value = given;
        return check_range(option, given.number);
    }
    const char *text = is_text && given.text ? given.text : "";
    size_t length = strlen(text);
    if (!length)
        length = read_variable(option->variable, &text);
    if (!length)
        length = strlen(text = option->preset);
    if (!length)
        return FAR_OK;
    char *copy = strndup(text, length);
    if (!copy)
        return FAR_FAIL_MEMORY("the options");
    far_status status = parse(option, copy, value);
    if (!is_text)
        free(copy);
    return status;
}

/* Rewrites a list in place. Blanks and semicolons separate items too, but not after ^ or around the
 * dash of a range. A text without any item stays as it is, for its reader to refuse. */
static void tidy_list(char *text, enum form form)
{
    char *to = text;
    bool separated = false;
    for (const char *from = text; *from; from++) {
        if (strchr(SPACES QUOTES ",;", *from)) {
            separated = true;
            continue;
        }
        if (separated && to > text && *from != '-' && !strchr("-^", to[-1]))
            *to++ = ',';
        separated = false;
        *to++ = (char)(form == WORDS ? tolower((unsigned char)*from) : *from);
    }
    if (to > text)
        *to = '\0';
}

far_status far_options_resolve(far_agent_options *resolved, const far_agent_options *given)
{
    far_agent_options options;
    FAR_TRY(far_sized_read(&options, sizeof options, given, "far_agent_options"));
    *resolved = (far_agent_options){.size = sizeof *resolved};
    for (const struct field *field = table; field < table + FAR_COUNT(table); field++) {
        far_option_value *value = value_in(resolved, field);
        FAR_TRY(far_option_resolve(&field->option, *value_in(&options, field), value));
        if (field->form != VERBATIM && value->text)
            tidy_list((char *)value->text, field->form);
    }
    return FAR_OK;
}

void far_options_release(far_agent_options *resolved)
{
    for (size_t i = 0; i < FAR_COUNT(table); i++)
        if (table[i].option.type == FAR_OPTION_TEXT)
            free((void *)value_in(resolved, &table[i])->text);
}
