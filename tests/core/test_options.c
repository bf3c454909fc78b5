/* Options: from code, from the environment, from text, and in structs of other sizes. */
#include "fixture.h"

#include <ctype.h>
#include <string.h>

static void check_unreadable(const char *name, const char *text)
{
    far_agent_options options = FAR_INIT(options);
    const far_agent_options untouched = options;
    check_error(far_option_parse(&options, name, text), FAR_ERR_INVALID, name);
    check_that(bytes_differ_at(&options, &untouched, sizeof options) == sizeof options,
               "%s=%s changed the options", name, text);
}

static void sizes_are_read_as_people_write_them(void)
{
    static const char *const same[] = {"4096", "4k", "4K", "4KiB", "4 KiB", " 4k\r\n", "4096B"};
    far_agent_options options = FAR_INIT(options);
    for (size_t i = 0; i < FAR_COUNT(same); i++) {
        options.cma_threshold = 0;
        check_ok(far_option_parse(&options, "cma_threshold", same[i]));
        check(options.cma_threshold == 4096);
    }
    check_ok(far_option_parse(&options, "cma_threshold", "1.5M"));
    check(options.cma_threshold == 3 * FAR_MIB / 2);

    static const char *const wrong[] = {
        "", "k", "-1", "4x", "4k4", "0x10", "1.5", "1.", "off", "18446744073709551616", "99999999T",
    };
    for (size_t i = 0; i < FAR_COUNT(wrong); i++)
        check_unreadable("cma_threshold", wrong[i]);
}

static void durations_need_a_unit(void)
{
    static const struct {
        const char *text;
        uint64_t value;
    } durations[] = {
        {"2s", 2 * FAR_SECOND},           {"500ms", 500 * FAR_MILLISECOND},
        {"0.25s", 250 * FAR_MILLISECOND}, {"1500us", 1500 * FAR_MICROSECOND},
        {"2m", 120 * FAR_SECOND},         {"off", FAR_OFF},
    };
    far_agent_options options = FAR_INIT(options);
    for (size_t i = 0; i < FAR_COUNT(durations); i++) {
        check_ok(far_option_parse(&options, "timeout", durations[i].text));
        check(options.timeout == durations[i].value);
    }
    static const char *const wrong[] = {"30", "soon", "-2s", "2s2", "1ns", "on", "99999999999h"};
    for (size_t i = 0; i < FAR_COUNT(wrong); i++)
        check_unreadable("timeout", wrong[i]);
}

static void switches_and_counts_are_checked(void)
{
    far_agent_options options = FAR_INIT(options);
    check_ok(far_option_parse(&options, "fallback", "OFF"));
    check(options.fallback == FAR_OFF);
    check_ok(far_option_parse(&options, "fallback", "1"));
    check(options.fallback == FAR_ON);
    check_ok(far_option_parse(&options, "threads", "3"));
    check(options.threads == 3);
    check_unreadable("fallback", "2");
    check_unreadable("threads", "0");
    check_unreadable("threads", "100000");
    check_unreadable("threads", "2k");
    check_unreadable("thread", "2");
}

static void code_beats_the_environment_and_that_the_default(void)
{
    test_setenv("FARCOPY_TIMEOUT", "");
    check(node_describe(node_start(NULL, "a", NULL)).options->timeout == 30 * FAR_SECOND);
    test_setenv("FARCOPY_TIMEOUT", "2s");
    check(node_describe(node_start(NULL, "b", NULL)).options->timeout == 2 * FAR_SECOND);
    check(node_describe(node_start(NULL, "c", "timeout=3s")).options->timeout == 3 * FAR_SECOND);
}

static void check_agent_refused(const far_agent_options *options, far_status status,
                                const char *words)
{
    far_agent *agent = NULL;
    check_error(far_agent_create(NULL, options, &agent), status, words);
    check(!agent);
}

static void a_variable_that_cannot_be_read_is_named(void)
{
    static const char *const settings[][2] = {
        {"FARCOPY_TIMEOUT", "soon"},
        {"FARCOPY_PATHS", "pigeon"},
        {"FARCOPY_PATHS", ","},
        {"FARCOPY_LOG", "loud"},
        {"FARCOPY_THREADS", "-1"},
        {"FARCOPY_AFFINITY", "0-"},
        {"FARCOPY_AFFINITY", "1000"},
        {"FARCOPY_STAGING_MEMORY", "1"},
        {"FARCOPY_FILE_ENGINE", "diesel"},
    };
    for (size_t i = 0; i < FAR_COUNT(settings); i++) {
        test_setenv(settings[i][0], settings[i][1]);
        check_agent_refused(NULL, FAR_ERR_INVALID, settings[i][0]);
        test_setenv(settings[i][0], NULL);
    }
    test_setenv("FARCOPY_BACKEND_DIR", test_text("%s/absent", test_directory()));
    check_agent_refused(NULL, FAR_ERR_NOT_FOUND, "FARCOPY_BACKEND_DIR");
}

static void a_field_out_of_range_is_named(void)
{
    far_agent_options options = {sizeof options, .threads = 1000000};
    check_agent_refused(&options, FAR_ERR_INVALID, "threads");
    options = (far_agent_options){sizeof options, .fallback = 2};
    check_agent_refused(&options, FAR_ERR_INVALID, "fallback");
}

static void every_field_is_described_and_reads_back(void)
{
    const far_agent_options *settled = node_describe(node_start(NULL, "a", NULL)).options;
    far_option_info info = FAR_INIT(info);
    size_t count = 0;
    for (; far_option_describe(settled, count, &info) == FAR_OK; count++) {
        char *variable = test_text("FARCOPY_%s", info.name);
        for (char *letter = variable; *letter; letter++)
            *letter = (char)toupper(*letter);
        check(strcmp(variable, info.variable) == 0 && *info.help && *info.type);
        check_that(*info.value || !*info.preset, "%s has no value", info.name);
        if (!*info.value)
            continue;
        far_agent_options options = FAR_INIT(options);
        far_option_info again = FAR_INIT(again);
        check_ok(far_option_parse(&options, info.name, info.value));
        check_ok(far_option_describe(&options, count, &again));
        check(strcmp(again.value, info.value) == 0);
    }
    check_status(far_option_describe(NULL, count, &info), FAR_ERR_NOT_FOUND);
    check(count == (sizeof(far_agent_options) - sizeof(size_t)) / sizeof(uint64_t));
}

static void the_agent_keeps_its_own_copy_of_texts(void)
{
    char log[] = "warn";
    far_agent_options options = {sizeof options, .log = log};
    far_agent *agent;
    far_agent_info info = FAR_INIT(info);
    check_ok(far_agent_create(NULL, &options, &agent));
    log[0] = 'x';
    check_ok(far_agent_describe(agent, &info));
    check(strcmp(info.options->log, "warn") == 0 && info.options->threads > 0 && *info.name);
    check_ok(far_agent_destroy(agent));
}

static void structs_of_older_and_newer_programs_work(void)
{
    struct {
        far_agent_options known;
        uint64_t later;
    } newer = {.known.size = sizeof newer, .later = 1};
    check_agent_refused(&newer.known, FAR_ERR_UNSUPPORTED, "far_agent_options");
    check_agent_refused(&(far_agent_options){0}, FAR_ERR_INVALID, "size");

    far_agent *agent;
    newer.later = 0;
    check_ok(far_agent_create(NULL, &newer.known, &agent));
    check_ok(far_agent_destroy(agent));

    /* What lies past an older struct's end is neither read nor written. */
    far_agent_options older = {offsetof(far_agent_options, threads), .threads = 1000000};
    far_agent_info info = {offsetof(far_agent_info, regions), .regions = 77};
    check_error(far_option_parse(&older, "threads", "1"), FAR_ERR_INVALID, "size");
    check_ok(far_agent_create(NULL, &older, &agent));
    check_ok(far_agent_describe(agent, &info));
    check(info.incarnation != 0 && info.regions == 77);
    check_ok(far_agent_destroy(agent));
}

static void paths_that_are_left_out_say_so(void)
{
    far_agent *agent = node_start(NULL, "a", "paths=ring")->agent;
    far_path_info info = FAR_INIT(info);
    size_t count = 0;
    for (; far_agent_path(agent, count, &info) == FAR_OK; count++) {
        check(info.available == (strcmp(info.name, "ring") == 0) && *info.backend);
        check(info.available || strstr(info.detail, "FARCOPY_PATHS"));
    }
    check(count >= 3);
    check_status(far_agent_path(agent, count, &info), FAR_ERR_NOT_FOUND);
}

static void names_have_limits(void)
{
    char name[FAR_MAX_NAME + 2] = "";
    far_agent *agent;
    check_error(far_agent_create(name, NULL, &agent), FAR_ERR_INVALID, "name");
    memset(name, 'n', FAR_MAX_NAME + 1);
    check_error(far_agent_create(name, NULL, &agent), FAR_ERR_LIMIT, "255");

    name[FAR_MAX_NAME] = '\0';
    node *longest = node_start(NULL, name, NULL);
    node *odd = node_start(NULL, "../ a/\xc3\xa9%s\n", NULL);
    note got;
    check_ok(node_notify(longest, node_meet(longest, odd), "", 0));
    check_ok(node_receive(odd, 0, &got));
    check(strcmp(got.sender, name) == 0);
    check_ok(node_notify(odd, node_meet(odd, longest), "", 0));
    check_ok(node_receive(longest, 0, &got));
    check(strcmp(got.sender, odd->name) == 0);
}

static void every_status_has_a_name_of_its_own(void)
{
    for (far_status one = FAR_OK; one <= FAR_ERR_FORKED; one++)
        for (far_status other = one + 1; other <= FAR_ERR_FORKED + 1; other++)
            check(strcmp(far_status_name(one), far_status_name(other)) != 0);
    check(*far_status_name((far_status)-1));
    check(strcmp(far_version(), test_text("%d.%d.%d", FAR_VERSION_MAJOR, FAR_VERSION_MINOR,
                                          FAR_VERSION_PATCH)) == 0);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(sizes_are_read_as_people_write_them),
        TEST(durations_need_a_unit),
        TEST(switches_and_counts_are_checked),
        TEST(code_beats_the_environment_and_that_the_default),
        TEST(a_variable_that_cannot_be_read_is_named),
        TEST(a_field_out_of_range_is_named),
        TEST(every_field_is_described_and_reads_back),
        TEST(the_agent_keeps_its_own_copy_of_texts),
        TEST(structs_of_older_and_newer_programs_work),
        TEST(paths_that_are_left_out_say_so),
        TEST(names_have_limits),
        TEST(every_status_has_a_name_of_its_own),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
