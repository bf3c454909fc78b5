/* A backend's table: its size and version, the kinds of memory that it takes, its options and its
 * calls. */
#include "kit/stub.h"

#include <farcopy/file.h>

#include <string.h>

static char memory[2][64];

static void check_refused(const far_backend *table, far_status status, const char *words)
{
    far_agent *agent = NULL;
    stub_install(table);
    check_error(far_agent_create(NULL, NULL, &agent), status, words);
}

static far_agent *start_with(const far_backend *table)
{
    far_region *region;
    stub_install(table);
    far_agent *agent = node_start(NULL, "host", NULL)->agent;
    check_ok(far_region_register(agent, memory, sizeof memory, NULL, &region));
    return agent;
}

/* Writes a block of host memory to `remote` within the agent, and returns the path taken. */
static const char *path_to(far_agent *agent, far_kind kind, far_block remote)
{
    far_transfer_options options = {sizeof options, .remote_kind = kind};
    far_transfer_info info = FAR_INIT(info);
    far_transfer *transfer;
    far_block local = {(uintptr_t)memory[0], remote.length, 0};
    check_ok(far_transfer_create(agent, FAR_WRITE, &local, NULL, &remote, 1, &options, &transfer));
    check_ok(far_transfer_post(transfer));
    check_ok(far_transfer_wait(transfer, PATIENCE));
    check_ok(far_transfer_describe(transfer, &info));
    const char *path = test_text("%s", info.path);
    check_ok(far_transfer_release(transfer));
    return path;
}

static const char *path_to_memory(far_agent *agent)
{
    return path_to(agent, FAR_KIND_MEMORY, (far_block){(uintptr_t)memory[1], 64, 0});
}

static const char *path_to_file(far_agent *agent)
{
    far_file_options options = {sizeof options, .flags = FAR_FILE_CREATE, .id = 7};
    far_region *region;
    check_ok(far_file_open(agent, test_text("%s/file", test_directory()), &options, &region));
    return path_to(agent, FAR_KIND_FILE, (far_block){0, 64, 7});
}

/* ---- Sizes and versions ---- */

static void a_table_of_older_headers_loads(void)
{
    static far_backend table;
    table = stub_table();
    table.size = offsetof(far_backend, poll);
    memset((char *)&table + table.size, 0xff, sizeof table - table.size); /* no part of the table */
    far_agent *agent = start_with(&table);
    check(strcmp(path_to_memory(agent), "stub") == 0);
    check_ok(far_agent_revoke(agent, "other"));
}

static void a_table_of_newer_headers_loads_unless_it_needs_more(void)
{
    static struct {
        far_backend known;
        const void *later;
    } newer;
    newer.known = stub_table();
    newer.known.size = sizeof newer;
    newer.later = &newer;
    check_refused(&newer.known, FAR_ERR_VERSION, "an entry that farcopy");
    newer.later = NULL;
    newer.known.flags = 1U << 30;
    check_refused(&newer.known, FAR_ERR_VERSION, "a flag");
    newer.known.flags = 0;
    check(strcmp(path_to_memory(start_with(&newer.known)), "stub") == 0);
}

static far_status open_link_with_newer_shapes(void *state, far_link *link, void **context)
{
    struct {
        far_route_shape known;
        uint64_t later;
    } shape = {{.chunk_bytes = FAR_MIB, .chunk_blocks = 1, .queue_depth = 1, .max_pollers = 1}, 1};
    far_route *route;
    check_error(far_route_create_sized(link, &shape.known, sizeof shape, &route), FAR_ERR_VERSION,
                "lacks");
    shape.later = 0;
    check_ok(far_route_create_sized(link, &shape.known, sizeof shape, &route));
    return stub_table().link_open(state, link, context);
}

static void a_shape_of_newer_headers_works_unless_it_needs_more(void)
{
    static far_backend table;
    table = stub_table();
    table.link_open = open_link_with_newer_shapes;
    check(strcmp(path_to_memory(start_with(&table)), "stub") == 0);
}

static void a_wrong_version_or_size_is_named(void)
{
    far_backend table = stub_table();
    table.version--;
    check_refused(&table, FAR_ERR_VERSION, "plugin.so has no backend table of version");
    check_refused(NULL, FAR_ERR_VERSION, "build it with the headers of");
    table.version++;
    table.size = 0;
    check_refused(&table, FAR_ERR_INVALID, "sizeof(far_backend)");
}

static void a_built_in_table_is_copied_to_the_callers_size(void)
{
    far_backend table = {0};
    check_error(far_backend_builtin("local", &table), FAR_ERR_INVALID, "size");
    table.size = offsetof(far_backend, poll);
    check_error(far_backend_builtin("absent", &table), FAR_ERR_NOT_FOUND, "absent");
    check_ok(far_backend_builtin("local", &table));
    check(table.size == offsetof(far_backend, poll) && table.cancel_pending && !table.poll);
}

/* ---- Kinds of memory ---- */

static uint32_t kinds_opened;

static far_status note_region(void *state, far_region *region)
{
    (void)state;
    kinds_opened |= FAR_KIND_BIT(far_region_view_of(region)->kind);
    return FAR_OK;
}

static far_agent *start_with_kinds(uint32_t local, uint32_t remote)
{
    static far_backend table;
    table = stub_table();
    table.local_kinds = local;
    table.remote_kinds = remote;
    table.region_open = note_region;
    kinds_opened = 0;
    return start_with(&table);
}

static void a_backend_takes_memory_and_no_files_by_default(void)
{
    far_agent *agent = start_with_kinds(0, 0);
    check(strcmp(path_to_memory(agent), "stub") == 0);
    check(strcmp(path_to_file(agent), "file") == 0);
    check(kinds_opened == FAR_KIND_BIT(FAR_KIND_HOST));
}

static void each_side_must_be_of_a_declared_kind(void)
{
    far_agent *agent = start_with_kinds(0, FAR_KIND_BIT(FAR_KIND_FILE));
    check(strcmp(path_to_memory(agent), "mapped") == 0);
    check(strcmp(path_to_file(agent), "stub") == 0);
    test_clean_up();
    agent = start_with_kinds(FAR_KIND_BIT(FAR_KIND_GPU), FAR_KIND_BIT(FAR_KIND_FILE));
    check(strcmp(path_to_file(agent), "file") == 0);
    check(kinds_opened == FAR_KIND_BIT(FAR_KIND_FILE));
}

/* ---- Options ---- */

enum { DEPTH, PAUSE, LABEL, EAGER, UNSET };

static const far_option options[] = {
    [DEPTH] = {"stub_depth", "FARCOPY_STUB_DEPTH", FAR_OPTION_COUNT, false, 1, 64, "8", "depth"},
    [PAUSE] = {"stub_pause", "FARCOPY_STUB_PAUSE", FAR_OPTION_DURATION, true, 1, FAR_SECOND, "2ms",
               "pause"},
    [LABEL] = {"stub_label", "FARCOPY_STUB_LABEL", .preset = "plain", .help = "label"},
    [EAGER] = {"stub_eager", "FARCOPY_STUB_EAGER", FAR_OPTION_SWITCH, .preset = "on",
               .help = "eager"},
    [UNSET] = {"stub_unset", "FARCOPY_STUB_UNSET", .preset = "", .help = "unset"},
    {0},
};

static const far_option_value *values;

static far_status open_with_options(far_agent *agent, unsigned index, uint32_t allowed,
                                    void **state)
{
    (void)allowed;
    values = far_backend_options(agent, index);
    *state = NULL;
    return FAR_OK;
}

static const far_backend *table_with(const far_option *list)
{
    static far_backend table;
    table = stub_table();
    table.options = list;
    table.open = open_with_options;
    return &table;
}

static const char *listed_value(far_agent *agent, const char *variable)
{
    far_option_info info = FAR_INIT(info);
    for (size_t i = 0; far_agent_option(agent, i, &info) == FAR_OK; i++)
        if (strcmp(info.variable, variable) == 0)
            return test_text("%s", info.value);
    fail_because("%s is not listed", variable);
}

static void options_come_from_the_environment_or_their_defaults(void)
{
    (void)start_with(table_with(options));
    const far_option_value *presets = values;
    test_setenv("FARCOPY_STUB_DEPTH", "64");
    test_setenv("FARCOPY_STUB_PAUSE", "off");
    test_setenv("FARCOPY_STUB_LABEL", "a,b c");
    test_setenv("FARCOPY_STUB_EAGER", "no");
    far_agent *agent = start_with(table_with(options));
    test_setenv("FARCOPY_STUB_LABEL", "changed");

    check(presets[DEPTH].number == 8 && presets[PAUSE].number == 2 * FAR_MILLISECOND);
    check(strcmp(presets[LABEL].text, "plain") == 0 && presets[EAGER].number == FAR_ON);
    check(values[DEPTH].number == 64 && values[PAUSE].number == FAR_OFF && !values[UNSET].text);
    check(strcmp(values[LABEL].text, "a,b c") == 0 && values[EAGER].number == FAR_OFF);
    check(strcmp(listed_value(agent, "FARCOPY_STUB_DEPTH"), "64") == 0);
    check(strcmp(listed_value(agent, "FARCOPY_STUB_UNSET"), "") == 0);
    check(strcmp(listed_value(agent, "FARCOPY_FILE_DEPTH"), "128") == 0);
}

static void a_bad_value_names_its_variable(void)
{
    test_setenv("FARCOPY_STUB_DEPTH", "65");
    check_refused(table_with(options), FAR_ERR_INVALID, "(FARCOPY_STUB_DEPTH): 65 is not between");
    test_setenv("FARCOPY_STUB_DEPTH", NULL);
    test_setenv("FARCOPY_STUB_EAGER", "maybe");
    check_refused(table_with(options), FAR_ERR_INVALID, "(FARCOPY_STUB_EAGER): 'maybe' is not");
}

static void a_bad_declaration_is_refused(void)
{
    far_option list[3] = {options[DEPTH], options[DEPTH]};
    check_refused(table_with(list), FAR_ERR_INVALID, "another's name");
    list[1] = (far_option){"threads", "FARCOPY_THREADS", .preset = "", .help = "threads"};
    check_refused(table_with(list), FAR_ERR_INVALID, "another's name");
    list[1].name = "stub_threads";
    check_refused(table_with(list), FAR_ERR_INVALID, "its name in capitals");
}

/* ---- Calls between two agents' backends ---- */

static far_link *peer_link;

static far_status keep_link(void *state, far_link *link, void **context)
{
    peer_link = link;
    return stub_table().link_open(state, link, context);
}

static far_status pass(void *context, const far_query *query, far_answer *answer)
{
    (void)context, (void)query, (void)answer;
    return FAR_ERR_NO_PATH;
}

/* Replies with the message and the first letter of the agent's name. */
static far_status echo(void *agent, const void *message, size_t length, void *reply,
                       size_t reply_length)
{
    if (reply_length != length + 1)
        return FAR_FAIL(FAR_ERR_INVALID, "no room for the echo");
    *(char *)mempcpy(reply, message, length) = *far_agent_identity(agent)->name;
    return FAR_OK;
}

static far_status call_peer(char *reply, size_t reply_length)
{
    far_transfer *call;
    check_ok(far_link_call(peer_link, "to ", 3, reply, reply_length, &call));
    far_status status = far_transfer_wait(call, PATIENCE);
    check_ok(far_transfer_release(call));
    return status;
}

static void a_backend_calls_its_counterpart_over_another_path(void)
{
    static far_backend table;
    char reply[8] = "";
    table = stub_table();
    table.flags = FAR_BACKEND_NOTIFIES;
    table.link_open = keep_link;
    table.route = pass;
    stub_install(&table);
    node *caller = node_start(NULL, "caller", NULL);
    check_ok(node_notify(caller, node_meet(caller, node_start(NULL, "deaf", NULL)), "", 0));
    check_error(call_peer(reply, 4), FAR_ERR_UNSUPPORTED, "no such backend that answers");

    table.answer = echo;
    check_ok(node_notify(caller, node_meet(caller, node_start(NULL, "owner", NULL)), "", 0));
    check_error(call_peer(reply, 5), FAR_ERR_INVALID, "no room for the echo");
    check_ok(call_peer(reply, 4));
    check(strcmp(reply, "to o") == 0);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_table_of_older_headers_loads),
        TEST(a_table_of_newer_headers_loads_unless_it_needs_more),
        TEST(a_shape_of_newer_headers_works_unless_it_needs_more),
        TEST(a_wrong_version_or_size_is_named),
        TEST(a_built_in_table_is_copied_to_the_callers_size),
        TEST(a_backend_takes_memory_and_no_files_by_default),
        TEST(each_side_must_be_of_a_declared_kind),
        TEST(options_come_from_the_environment_or_their_defaults),
        TEST(a_bad_value_names_its_variable),
        TEST(a_bad_declaration_is_refused),
        TEST(a_backend_calls_its_counterpart_over_another_path),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
