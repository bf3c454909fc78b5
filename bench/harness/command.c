/* `farcopy bench`: picks the scenario and reads the flags that all of them take. */
#include "harness/bench.h"

#include "command.h"
#include "harness/table.h"

#include <farcopy/backend/clock.h>

#include <stdio.h>
#include <string.h>
#include <unistd.h>

/* A run with no flags aims to take this long, so that it ends within 45 s even on a busy
 * machine. */
#define TIME_BUDGET (30 * FAR_SECOND)

#define SCENARIO(name) extern const struct bench_scenario bench_##name##_scenario;
#include "scenarios.inc"
#undef SCENARIO

static const struct bench_scenario *const scenarios[] = {
#define SCENARIO(name) &bench_##name##_scenario,
#include "scenarios.inc"
#undef SCENARIO
    NULL,
};

static struct bench bench = {.options = FAR_INIT(bench.options)};

static struct {
    struct flag_value json, rounds, round_time, seed, paths, option;
} given;

static far_status set_paths(const char *text)
{
    return far_option_parse(&bench.options, "paths", text);
}

static far_status set_option(const char *text)
{
    const char *equals = strchr(text, '=');
    if (!equals)
        return FAR_FAIL(FAR_ERR_INVALID, "--option: '%s' is not NAME=VALUE", text);
    char name[64];
    (void)snprintf(name, sizeof name, "%.*s", (int)(equals - text), text);
    return far_option_parse(&bench.options, name, equals + 1);
}

static const struct flag common_flags[] = {
    {"json", FLAG_SWITCH, &given.json, .help = "print one JSON object a line"},
    {"rounds", FLAG_COUNT, &given.rounds, .preset = "7", .min = 1, .max = BENCH_MAX_ROUNDS,
     .help = "rounds of farcopy, and of the baseline, behind each median"},
    {"round-time", FLAG_DURATION, &given.round_time, .preset = "20ms", .min = 1,
     .max = 600 * FAR_SECOND, .help = "how long a round keeps going, at least"},
    {"seed", FLAG_COUNT, &given.seed, .help = "for the random indices, to repeat a run"},
    {"paths", FLAG_TEXT, &given.paths, .operand = "PATH,...", .each = set_paths,
     .help = "the paths that farcopy may take, as FARCOPY_PATHS"},
    {"option", FLAG_TEXT, &given.option, .operand = "NAME=VALUE", .each = set_option,
     .help = "set an option of `farcopy info --options`, such as spin=off; may be repeated"},
    {0},
};

static int print_help(const struct bench_scenario *scenario)
{
    if (scenario) {
        printf("Usage: farcopy bench %s [FLAGS]\n\nMeasures %s.\n\n", scenario->name,
               scenario->summary);
        if (scenario->flags)
            flags_print_help(scenario->flags);
    } else {
        printf("Usage: farcopy bench SCENARIO [FLAGS]\n\nScenarios:\n");
        for (size_t i = 0; scenarios[i]; i++)
            printf("  %-10s %s\n", scenarios[i]->name, scenarios[i]->summary);
    }
    printf("\nFlags of every scenario:\n");
    flags_print_help(common_flags);
    return EXIT_DONE;
}

static far_status read_flags(const struct bench_scenario *scenario, int count, char **arguments)
{
    FAR_TRY(flags_parse((const struct flag *[]){common_flags, scenario->flags, NULL}, count,
                        arguments));
    bench.scenario = scenario->name;
    bench.json = given.json.given;
    bench.rounds = given.rounds.at[0];
    bench.round_time = given.round_time.at[0];
    bench.seed = given.seed.given ? given.seed.at[0] : far_now() ^ (uint64_t)getpid() << 32;
    bool no_flags = count == (bench.json ? 1 : 0);
    bench.soft_deadline = no_flags ? far_now() + TIME_BUDGET : FAR_FOREVER;
    return scenario->check ? scenario->check(&bench) : FAR_OK;
}

int command_bench(int count, char **arguments)
{
    const struct bench_scenario *scenario = NULL;
    for (size_t i = 0; count > 0 && scenarios[i]; i++)
        if (strcmp(arguments[0], scenarios[i]->name) == 0)
            scenario = scenarios[i];
    if (flags_ask_for_help(count, arguments))
        return print_help(scenario);
    if (!scenario) {
        if (count > 0 && *arguments[0] != '-')
            far_fail(FAR_ERR_INVALID, "unknown scenario '%s'", arguments[0]);
        else
            far_fail(FAR_ERR_INVALID, "name a scenario, as in 'farcopy bench transfer'");
        return command_misused("farcopy bench");
    }
    if (read_flags(scenario, count - 1, arguments + 1) != FAR_OK) {
        char command[64];
        (void)snprintf(command, sizeof command, "farcopy bench %s", scenario->name);
        return command_misused(command);
    }

    bench_host_watch(&bench.host);
    far_status status = scenario->run(&bench);
    bench_progress(&bench, NULL, 0, 0);
    if (status == FAR_OK && bench.reported && !bench.json)
        table_print_legend(&bench);
    int code = status == FAR_OK ? EXIT_DONE : command_failed();
    if (!bench.unverified)
        return code;
    bench_remark("%zu of %zu cases were not verified", bench.unverified, bench.reported);
    return EXIT_UNVERIFIED;
}
