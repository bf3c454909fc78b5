/* `farcopy metrics`: the metrics of all agents as one page for Prometheus. */
#include "command.h"
#include "flags.h"
#include "scrape.h"

#include <stdio.h>
#include <string.h>

static struct flag_value pid;
static struct flag_value timeout;

static const struct flag flags[] = {
    {"pid", FLAG_COUNT, &pid, .help = "only the agents of this process", .min = 1,
     .max = INT32_MAX},
    {"timeout", FLAG_DURATION, &timeout, .help = "how long to wait for an agent that is stopped",
     .preset = "2s", .min = 1},
    {0},
};

/* Names need not be unique, so each sample also says which agent it is of. */
static void print_samples(const struct scraped_agent *agent, const char *family)
{
    for (size_t i = 0; i < agent->samples.count; i++) {
        const struct sample *sample = &agent->samples.each[i];
        if (strcmp(sample->family, family) == 0)
            printf("%s{pid=\"%d\",id=\"%s\",%s}%s\n", sample->name, agent->pid, agent->id,
                   sample->labels, sample->number);
    }
}

static bool has_family(const struct scraped_agent *agents, size_t count, const char *name)
{
    for (size_t a = 0; a < count; a++)
        for (size_t f = 0; f < agents[a].samples.family_count; f++)
            if (strcmp(agents[a].samples.families[f].name, name) == 0)
                return true;
    return false;
}

/* The format wants each family once, with all its samples together. Agents of different versions
 * may have different families. */
static void print_page(const struct scrape *scrape)
{
    printf("# HELP farcopy_up Whether the agent answered.\n# TYPE farcopy_up gauge\n");
    for (size_t a = 0; a < scrape->count; a++)
        printf("farcopy_up{pid=\"%d\",id=\"%s\"} %d\n", scrape->agents[a].pid, scrape->agents[a].id,
               scrape->agents[a].answered);
    for (size_t a = 0; a < scrape->count; a++)
        for (size_t f = 0; f < scrape->agents[a].samples.family_count; f++) {
            const struct family *family = &scrape->agents[a].samples.families[f];
            if (has_family(scrape->agents, a, family->name))
                continue;
            printf("# HELP %s %s\n# TYPE %s %s\n", family->name, family->help, family->name,
                   family->type);
            for (size_t other = a; other < scrape->count; other++)
                print_samples(&scrape->agents[other], family->name);
        }
}

int command_metrics(int count, char **arguments)
{
    if (flags_ask_for_help(count, arguments)) {
        printf("Usage: farcopy metrics [FLAGS]\n\n"
               "Prints the counters of this user's agents on this host, in Prometheus's text "
               "format.\n\n");
        flags_print_help(flags);
        return EXIT_DONE;
    }
    if (flags_parse((const struct flag *[]){flags, NULL}, count, arguments) != FAR_OK)
        return command_misused("farcopy metrics");

    struct scrape scrape;
    far_status status = scrape_agents(&scrape, (pid_t)pid.at[0], timeout.at[0]);
    if (status == FAR_OK)
        print_page(&scrape);
    scrape_free(&scrape);
    return status == FAR_OK ? EXIT_DONE : command_failed();
}
