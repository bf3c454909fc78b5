/* Watching transfers in a lab: how they progress, and what the samplers log. */
#ifndef TESTS_TCP_TRAFFIC_H
#define TESTS_TCP_TRAFFIC_H

#include "tcp/duo.h"
#include "tcp/lab.h"

/* Adds links of these rates, up to a 0, and opens a duo over them with every rail up. */
duo *traffic_open(lab *hosts, const unsigned *megabits, uint64_t bytes, const char *options);

typedef enum link_fault { CUT, BLACKHOLE, FLAP } link_fault;

/* Runs a plan with a notification, and has link 0 fail once an eighth of it is done. Checks every
 * byte and the notification, and gives the longest time in which the transfer made no progress.
 * The link is then left as it was before. */
uint64_t traffic_survive(lab *hosts, duo *two, plan *moves, link_fault what);

/* Collects the samples in this process's log, afresh, until the case ends. The agent must have
 * been started with log=trace. */
void traffic_collect(void);

/* Of one link's samples so far, in bytes a second: the one that this share of them is below.
 * 0 while there are fewer than `least`. */
double traffic_sample(unsigned link, double share, size_t least);

#endif
