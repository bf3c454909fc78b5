/* Warns of FARCOPY_ variables that nothing reads, which are most likely misspelt. Their values stay
 * out of the log, as one may be a token. */
#include "core/agent.h"

#include <ctype.h>
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define PREFIX "FARCOPY_"

enum { LONGEST_NAME = 96 };

/* The variables that are no option of an agent. */
static const char *const others[] = {
    PREFIX "TOKEN",      PREFIX "RANK", PREFIX "SIZE",     PREFIX "JOB_ID",
    PREFIX "RENDEZVOUS", PREFIX "NIXL", PREFIX "MOONCAKE",
};

/* Patterns for NAME=VALUE, after the prefix. */
static const char *const ignored[] = {
    /* Kubernetes sets these for a service whose name begins with farcopy. */
    "*SERVICE_HOST=*",
    "*SERVICE_PORT*",
    "*PORT=*://*",
    "*PORT_[0-9]*",
    /* The project's tests and benchmarks read these. */
    "TEST_*",
    "BENCH_*",
    "FAULT_*",
    "FUZZ_*",
    "*_PREFIX=*",
    "BUILD=*",
    "TALLY=*",
    "SOAK=*",
    "SCALE=*",
};

struct search {
    char name[LONGEST_NAME];
    const char *nearest;
    size_t distance;
    bool known;
};

/* Returns the Levenshtein distance, whatever the case of the letters in `typed`. */
static size_t distance_between(const char *typed, const char *known)
{
    size_t length = strlen(typed);
    size_t row[LONGEST_NAME];
    for (size_t i = 0; i < LONGEST_NAME; i++)
        row[i] = i;
    for (; *known; known++) {
        size_t diagonal = row[0]++;
        for (size_t i = 1; i <= length; i++) {
            size_t replaced = diagonal + (toupper((unsigned char)typed[i - 1]) != *known);
            diagonal = row[i];
            row[i] = far_min(replaced, far_min(row[i], row[i - 1]) + 1);
        }
    }
    return row[length];
}

/* A name that continues a known one, as FARCOPY_LOG_LEVEL does, is near it however long it is. */
static void compare(struct search *search, const char *known)
{
    size_t distance = distance_between(search->name, known);
    if (strncasecmp(search->name, known, strlen(known)) == 0)
        distance = far_min(distance, 2);
    search->known |= strcmp(search->name, known) == 0;
    if (distance < search->distance) {
        search->distance = distance;
        search->nearest = known;
    }
}

static void check(far_agent *agent, const char *setting)
{
    for (size_t i = 0; i < FAR_COUNT(ignored); i++)
        if (fnmatch(ignored[i], setting + strlen(PREFIX), 0) == 0)
            return;
    struct search search = {.distance = SIZE_MAX};
    (void)snprintf(search.name, sizeof search.name, "%.*s", (int)strcspn(setting, "="), setting);
    far_option_info option = FAR_INIT(option);
    for (size_t i = 0; far_agent_option(agent, i, &option) == FAR_OK; i++)
        compare(&search, option.variable);
    for (size_t i = 0; i < FAR_COUNT(others); i++)
        compare(&search, others[i]);
    if (!search.known)
        far_log(FAR_LOG_WARN, "the variable %s is unknown and has no effect; the nearest is %s",
                search.name, search.nearest);
}

void far_variables_check(far_agent *agent)
{
    static atomic_flag checked = ATOMIC_FLAG_INIT;
    if (atomic_flag_test_and_set(&checked))
        return;
    for (char **setting = environ; setting && *setting; setting++)
        if (strncasecmp(*setting, PREFIX, strlen(PREFIX)) == 0)
            check(agent, *setting);
}
