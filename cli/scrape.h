/* Collects the metrics of this user's agents in this network namespace. Root gets every user's. */
#ifndef CLI_SCRAPE_H
#define CLI_SCRAPE_H

#include "samples.h"

#include <sys/types.h>

struct scraped_agent {
    char id[17]; /* its incarnation, in hexadecimal */
    pid_t pid;   /* 0 if it runs in a PID namespace that this process cannot see */
    bool answered;
    struct samples samples;

    char *text;
    size_t length;
    size_t capacity;
    int socket;
};

/* The agents are in the order of their processes' ids. */
struct scrape {
    struct scraped_agent *agents;
    size_t count;
    size_t capacity;
    uint64_t began_at;
};

/* Asks all agents at once, and waits up to `timeout` for those that are stopped. With a `pid` other
 * than 0 it takes only that process's. Free the result after a failure too. */
far_status scrape_agents(struct scrape *scrape, pid_t pid, uint64_t timeout);
void scrape_free(struct scrape *scrape);

#endif
