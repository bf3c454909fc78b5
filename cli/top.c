/* `farcopy top`: what the agents on this host are doing. */
#include "activity.h"
#include "command.h"
#include "flags.h"
#include "json.h"
#include "scrape.h"
#include "units.h"

#include <farcopy/backend/clock.h>

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define ANSWER_TIMEOUT FAR_SECOND

static struct flag_value pid;
static struct flag_value interval;
static struct flag_value frames;
static struct flag_value most_peers;
static struct flag_value want_json;

static const struct flag flags[] = {
    {"pid", FLAG_COUNT, &pid, .help = "only the agents of this process", .min = 1,
     .max = INT32_MAX},
    {"interval", FLAG_DURATION, &interval, .help = "the time that each table covers",
     .preset = "1s", .min = 10 * FAR_MILLISECOND},
    {"count", FLAG_COUNT, &frames,
     .help = "stop after this many tables; unset: never on a terminal, and otherwise after one",
     .min = 1},
    {"peers", FLAG_COUNT, &most_peers, .help = "how many of an agent's busiest peers a table shows",
     .preset = "8"},
    {"json", FLAG_SWITCH, &want_json, .help = "print one JSON object a row, for every peer"},
    {0},
};

static const struct {
    const char *heading;
    const char *key;
    struct figure (*format)(double value);
} columns[COLUMNS] = {
    [COLUMN_READ] = {"READ/s", "read_bytes_per_second", figure_of_count},
    [COLUMN_WRITTEN] = {"WRITE/s", "written_bytes_per_second", figure_of_count},
    [COLUMN_SERVED] = {"SERVE/s", "served_bytes_per_second", figure_of_count},
    [COLUMN_TRANSFERS] = {"DONE/s", "transfers_per_second", figure_of_count},
    [COLUMN_MEDIAN] = {"MEDIAN", "median_seconds", figure_of_seconds},
    [COLUMN_P99] = {"P99", "p99_seconds", figure_of_seconds},
    [COLUMN_BYTES] = {"BYTES", "bytes", figure_of_count},
    [COLUMN_FALLBACKS] = {"FALLBK", "fallbacks", figure_of_count},
    [COLUMN_ERRORS] = {"ERRORS", "errors", figure_of_count},
};

static const char *const kinds[] = {[ROW_AGENT] = "agent",
                                    [ROW_PATH] = "path",
                                    [ROW_ERROR] = "error",
                                    [ROW_PEER] = "peer",
                                    [ROW_RAIL] = "rail"};

static void print_json(const struct scraped_agent *agent, const struct row *row)
{
    struct json object = json_begin(stdout);
    json_number(&object, "pid", agent->pid);
    json_text(&object, "id", agent->id);
    json_flag(&object, "answered", row);
    if (row) {
        json_text(&object, "kind", kinds[row->kind]);
        json_text(&object, "name", row->name);
        if (*row->peer) {
            json_text(&object, "peer_id", row->peer);
            json_text(&object, "path", row->path);
        }
        if (row->kind == ROW_RAIL) {
            json_flag(&object, "up", row->up);
            json_number(&object, "bytes_per_second", row->bytes_per_second);
        }
        for (size_t i = 0; i < COLUMNS; i++)
            if (!isnan(row->values[i]))
                json_number(&object, columns[i].key, row->values[i]);
    }
    json_end(&object);
    putchar('\n');
}

static void print_row(const struct scraped_agent *agent, const struct row *row)
{
    if (row->kind == ROW_AGENT)
        printf("%7d", agent->pid);
    else
        printf("%7s", "");
    for (size_t i = 0; i < COLUMNS; i++)
        printf(" %7s", isnan(row->values[i]) ? "" : columns[i].format(row->values[i]).text);
    if (row->kind == ROW_AGENT)
        printf("  %s\n", row->name);
    else if (row->kind == ROW_PEER)
        printf("    peer %s, on %s\n", row->name, row->path);
    else if (row->kind == ROW_RAIL && row->up)
        printf("      %s %s, %s/s\n", row->path, row->name,
               figure_of_count(row->bytes_per_second).text);
    else if (row->kind == ROW_RAIL)
        printf("      %s %s, DOWN\n", row->path, row->name);
    else
        printf("    %s %s\n", kinds[row->kind], row->name);
}

static int by_kind_and_load(const void *left, const void *right)
{
    const struct row *a = left;
    const struct row *b = right;
    if (a->kind != b->kind)
        return a->kind < b->kind ? -1 : 1;
    double more = (a->values[COLUMN_READ] + a->values[COLUMN_WRITTEN]) -
                  (b->values[COLUMN_READ] + b->values[COLUMN_WRITTEN]);
    return a->kind == ROW_PEER && more != 0 ? (more < 0) - (more > 0) : strcmp(a->name, b->name);
}

/* A peer's rails follow it. */
static void print_table(const struct scraped_agent *agent, const struct activity *activity)
{
    const struct row *end = activity->rows + activity->count;
    uint64_t peers = 0;
    for (const struct row *row = activity->rows; row < end && row->kind != ROW_RAIL; row++) {
        if (row->kind == ROW_PEER && ++peers > most_peers.at[0])
            continue;
        print_row(agent, row);
        for (const struct row *rail = row; row->kind == ROW_PEER && rail < end; rail++)
            if (rail->kind == ROW_RAIL && strcmp(rail->peer, row->peer) == 0)
                print_row(agent, rail);
    }
    if (peers > most_peers.at[0])
        printf("%*s    and %" PRIu64 " more\n", 7 + 8 * COLUMNS, "", peers - most_peers.at[0]);
}

static far_status show_agent(struct scraped_agent *agent, const struct scrape *earlier,
                             double seconds)
{
    const struct samples *then = &(struct samples){0};
    for (size_t i = 0; i < earlier->count; i++)
        if (strcmp(earlier->agents[i].id, agent->id) == 0)
            then = earlier->agents[i].answered ? &earlier->agents[i].samples : &agent->samples;
    samples_compare(&agent->samples, then);

    struct activity activity = {0};
    far_status status = activity_of(&agent->samples, seconds, &activity);
    if (status == FAR_OK && activity.count > 0) {
        qsort(activity.rows, activity.count, sizeof *activity.rows, by_kind_and_load);
        for (size_t i = 0; want_json.given && i < activity.count; i++)
            print_json(agent, &activity.rows[i]);
        if (!want_json.given)
            print_table(agent, &activity);
    } else if (status == FAR_OK && want_json.given) {
        print_json(agent, NULL);
    } else if (status == FAR_OK) {
        printf("%7d  This agent does not answer. Its process may be stopped.\n", agent->pid);
    }
    free(activity.rows);
    return status;
}

static far_status show(struct scrape *scrape, const struct scrape *earlier)
{
    if (!want_json.given) {
        if (isatty(STDOUT_FILENO))
            printf("\033[H\033[J"); /* clears the screen */
        printf("%7s", "PID");
        for (size_t i = 0; i < COLUMNS; i++)
            printf(" %7s", columns[i].heading);
        printf("  AGENT\n");
        if (scrape->count == 0)
            printf("No agent of this user runs in this network namespace.\n");
    }
    double seconds = (double)(scrape->began_at - earlier->began_at) / FAR_SECOND;
    for (size_t i = 0; i < scrape->count; i++)
        FAR_TRY(show_agent(&scrape->agents[i], earlier, seconds));
    return fflush(stdout) == 0 ? FAR_OK : FAR_FAIL(FAR_ERR_IO, "cannot write the output");
}

int command_top(int count, char **arguments)
{
    if (flags_ask_for_help(count, arguments)) {
        printf(
            "Usage: farcopy top [FLAGS]\n\n"
            "Shows this user's agents on this host, with their paths, errors, peers and rails.\n\n"
            "READ/s and WRITE/s are the bytes of an agent's own transfers, and SERVE/s those that\n"
            "its peers move. DONE/s counts transfers, and MEDIAN and P99 bound their times. "
            "BYTES,\n"
            "FALLBK (transfers on a slower path) and ERRORS count from the agent's start.\n\n");
        flags_print_help(flags);
        return EXIT_DONE;
    }
    if (flags_parse((const struct flag *[]){flags, NULL}, count, arguments) != FAR_OK)
        return command_misused("farcopy top");

    uint64_t left = isatty(STDOUT_FILENO) ? UINT64_MAX : 1;
    left = frames.given ? frames.at[0] : left;
    struct scrape scrape;
    far_status status = scrape_agents(&scrape, (pid_t)pid.at[0], ANSWER_TIMEOUT);
    for (; status == FAR_OK && left > 0; left--) {
        struct scrape earlier = scrape;
        for (uint64_t passed; (passed = far_now() - earlier.began_at) < interval.at[0];)
            far_nap(interval.at[0] - passed);
        status = scrape_agents(&scrape, (pid_t)pid.at[0], ANSWER_TIMEOUT);
        if (status == FAR_OK)
            status = show(&scrape, &earlier);
        scrape_free(&earlier);
    }
    scrape_free(&scrape);
    return status == FAR_OK ? EXIT_DONE : command_failed();
}
