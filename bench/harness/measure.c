/* Rounds, medians and percentiles. */
#include "harness/bench.h"

#include <farcopy/backend/clock.h>

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* Each screening round halves the candidates, so that most of the time goes to those that may be
 * the best. */
enum { FINALISTS = 3, LATE_ROUNDS = 3 };

/* A candidate is dropped if even its best screening round is this many times slower than the best
 * candidate's. */
#define CUTOFF_RATIO 1.6

/* The kernel updates a running thread's CPU time only at a tick, but a thread's time is added at
 * once when it sleeps. This delay is long enough for spinning threads to go to sleep. */
#define SETTLING_TIME (150 * FAR_MICROSECOND)

struct candidate {
    const struct bench_method *method;
    double best_cost;        /* the lowest in the warm-up and screening rounds */
    uint64_t screening_time; /* of its last screening round, with drawing and checking */
    double costs[BENCH_MAX_ROUNDS];
    struct bench_round total;
};

struct comparison {
    const struct bench *bench;
    struct bench_row *row;
    pid_t peer;
    size_t rounds;
    size_t count;
    struct candidate candidates[BENCH_MAX_METHODS]; /* farcopy first */
};

uint64_t bench_cpu_time(pid_t process)
{
    clockid_t clock = CLOCK_PROCESS_CPUTIME_ID;
    struct timespec used;
    if ((process && clock_getcpuclockid(process, &clock) != 0) || clock_gettime(clock, &used) != 0)
        return 0; /* the process has died, which the next transfer reports */
    return (uint64_t)used.tv_sec * FAR_SECOND + (uint64_t)used.tv_nsec;
}

size_t bench_rounds(const struct bench *bench)
{
    return far_now() < bench->soft_deadline ? bench->rounds : far_min(bench->rounds, LATE_ROUNDS);
}

size_t bench_processors(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (size_t)CPU_COUNT(&allowed) : 1;
}

void bench_leave_processor(int processor)
{
    cpu_set_t allowed;
    if (processor < 0 || sched_getcpu() != processor ||
        sched_getaffinity(0, sizeof allowed, &allowed) != 0)
        return;
    cpu_set_t others = allowed;
    CPU_CLR((size_t)processor, &others);
    if (sched_setaffinity(0, sizeof others, &others) == 0)
        (void)sched_setaffinity(0, sizeof allowed, &allowed);
}

/* The unsigned sums wrap below zero here, and bench_stop wraps them back. */
void bench_start(struct bench_round *round)
{
    if (round->peer)
        round->peer_cpu -= bench_cpu_time(round->peer);
    round->cpu -= bench_cpu_time(0);
    round->time -= far_now();
}

void bench_stop(struct bench_round *round)
{
    round->time += far_now();
    far_nap(SETTLING_TIME);
    round->cpu += bench_cpu_time(0);
    if (round->peer)
        round->peer_cpu += bench_cpu_time(round->peer);
}

static int by_value(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double bench_percentile(double *values, size_t count, double percent)
{
    if (count == 0)
        return 0;
    qsort(values, count, sizeof *values, by_value);
    size_t position = (size_t)ceil(percent * (double)count / 100);
    return values[far_min(far_max(position, 1), count) - 1];
}

void bench_samples_add(struct bench_samples *samples, double value)
{
    uint64_t state = samples->seen++;
    if (samples->count < FAR_COUNT(samples->values)) {
        samples->values[samples->count++] = value;
        return;
    }
    uint64_t slot = bench_random(&state) % samples->seen;
    if (slot < samples->count)
        samples->values[slot] = value;
}

/* Runs one round, and sets `*cost` to the nanoseconds for each byte or operation. */
static far_status run_round(struct comparison *comparison, struct candidate *candidate,
                            struct bench_round round, double *cost)
{
    round.peer = comparison->peer;
    FAR_TRY(candidate->method->run(candidate->method->context, &round));
    uint64_t work = comparison->row->unit == BENCH_GB_PER_SECOND ? round.bytes : round.operations;
    if (work == 0 || round.time == 0)
        return FAR_FAIL(FAR_ERR_INVALID, "%s: a round of %s did nothing", comparison->row->name,
                        candidate->method->name);
    *cost = (double)round.time / (double)work;
    if (round.wrong)
        comparison->row->verified = false;
    if (!round.warm_up) {
        candidate->total.time += round.time;
        candidate->total.cpu += round.cpu;
        candidate->total.peer_cpu += round.peer_cpu;
    }
    return FAR_OK;
}

static int by_best_cost(const void *left, const void *right)
{
    return by_value(&((const struct candidate *)left)->best_cost,
                    &((const struct candidate *)right)->best_cost);
}

static far_status run_screening_round(struct comparison *comparison, size_t first)
{
    for (size_t i = first; i < comparison->count; i++) {
        struct candidate *candidate = &comparison->candidates[i];
        double cost;
        uint64_t began = far_now();
        FAR_TRY(run_round(comparison, candidate, (struct bench_round){.warm_up = true}, &cost));
        candidate->screening_time = far_now() - began;
        candidate->best_cost = fmin(candidate->best_cost, cost);
    }
    qsort(comparison->candidates + 1, comparison->count - 1, sizeof *comparison->candidates,
          by_best_cost);
    return FAR_OK;
}

/* Returns how many rounds fit into the time that a run with no flags has left. Cases differ in
 * length, so one case may take twice its even share. */
static size_t affordable_rounds(const struct comparison *comparison, uint64_t began)
{
    const struct bench *bench = comparison->bench;
    size_t rounds = bench_rounds(bench);
    if (bench->soft_deadline == FAR_FOREVER || began >= bench->soft_deadline ||
        bench->cases <= bench->reported)
        return rounds;
    uint64_t until =
        began + 2 * (bench->soft_deadline - began) / (bench->cases - bench->reported + 1);
    uint64_t round_time = 1;
    for (size_t i = 0; i < comparison->count; i++)
        round_time += comparison->candidates[i].screening_time;
    uint64_t fitting = (until - far_min(far_now(), until)) / round_time;
    return far_min(rounds, far_max(fitting, LATE_ROUNDS));
}

/* No candidate is dropped after a single round, which may have been disturbed. */
static far_status choose_finalists(struct comparison *comparison)
{
    FAR_TRY(run_screening_round(comparison, 0));
    while (comparison->count > 2) {
        FAR_TRY(run_screening_round(comparison, 1));
        comparison->count =
            far_min(comparison->count, 1 + far_max(comparison->count / 2, FINALISTS));
        double limit = CUTOFF_RATIO * comparison->candidates[1].best_cost;
        while (comparison->candidates[comparison->count - 1].best_cost > limit)
            comparison->count--;
        if (comparison->count <= 1 + FINALISTS)
            break;
    }
    return FAR_OK;
}

static far_status run_comparison(struct comparison *comparison)
{
    const struct bench *bench = comparison->bench;
    uint64_t began = far_now();
    bench_progress(bench, comparison->row->name, 0, 0);
    FAR_TRY(choose_finalists(comparison));
    comparison->rounds = affordable_rounds(comparison, began);
    for (size_t round = 0; round < comparison->rounds; round++) {
        bench_progress(bench, comparison->row->name, round + 1, comparison->rounds);
        for (size_t turn = 0; turn < comparison->count; turn++) {
            struct candidate *candidate = &comparison->candidates[turn];
            FAR_TRY(run_round(comparison, candidate,
                              (struct bench_round){.last = round + 1 == comparison->rounds},
                              &candidate->costs[round]));
        }
    }
    return FAR_OK;
}

static double median_cost(const struct comparison *comparison, struct candidate *candidate)
{
    return bench_percentile(candidate->costs, comparison->rounds, 50);
}

static void summarize(const struct comparison *comparison, struct candidate *candidate,
                      double *value, struct bench_load *load)
{
    double cost = median_cost(comparison, candidate);
    *value =
        comparison->row->unit == BENCH_GB_PER_SECOND ? 1 / cost : cost / (double)FAR_MICROSECOND;
    load->own = (double)candidate->total.cpu / (double)candidate->total.time;
    load->peer = (double)candidate->total.peer_cpu / (double)candidate->total.time;
}

far_status bench_compare(const struct bench *bench, const struct bench_method *methods,
                         size_t count, pid_t peer, struct bench_row *row)
{
    if (count < 2 || count > BENCH_MAX_METHODS)
        return FAR_FAIL(FAR_ERR_INVALID, "%s: cannot compare %zu methods", row->name, count);
    struct comparison *comparison = calloc(1, sizeof *comparison);
    if (!comparison)
        return FAR_FAIL_MEMORY("the rounds");
    comparison->bench = bench;
    comparison->row = row;
    comparison->peer = peer;
    comparison->count = count;
    for (size_t i = 0; i < count; i++) {
        comparison->candidates[i].method = &methods[i];
        comparison->candidates[i].best_cost = INFINITY;
    }

    row->verified = true;
    far_status status = run_comparison(comparison);
    if (status == FAR_OK) {
        struct candidate *best = &comparison->candidates[1];
        for (size_t i = 2; i < comparison->count; i++)
            if (median_cost(comparison, &comparison->candidates[i]) < median_cost(comparison, best))
                best = &comparison->candidates[i];
        summarize(comparison, &comparison->candidates[0], &row->value, &row->load);
        summarize(comparison, best, &row->baseline_value, &row->baseline_load);
        (void)snprintf(row->baseline, sizeof row->baseline, "%s", best->method->name);
        bench_add_number(row, "rounds", (double)comparison->rounds);
    }
    free(comparison);
    return status;
}
