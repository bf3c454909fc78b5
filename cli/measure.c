/* Rounds, medians and percentiles. */
#include "bench.h"

#include "base/clock.h"

#include <math.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>

/* Each screening round halves the candidates, so that most of the time goes to those that may be
 * the best. */
enum { FINALISTS = 3, HURRIED_ROUNDS = 3 };

/* A candidate is dropped if even its best screening round is this many times slower than the best
 * candidate's. */
#define HOPELESS 1.6

/* The kernel updates a running thread's CPU time only at a tick, but a thread's time is added at
 * once when it sleeps. This delay is long enough for spinning threads to go to sleep. */
#define SETTLING_TIME (150 * FAR_MICROSECOND)

struct contender {
    const struct bench_method *method;
    double best_cost;   /* the lowest in the warm-up and screening rounds */
    uint64_t heat_time; /* of its last screening round, with drawing and checking */
    double costs[BENCH_MAX_ROUNDS];
    struct bench_round total;
};

struct contest {
    const struct bench *bench;
    struct bench_row *row;
    pid_t peer;
    size_t rounds;
    size_t count;
    struct contender contenders[BENCH_MAX_METHODS]; /* farcopy first */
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
    return far_now() < bench->hurry_at ? bench->rounds : far_min(bench->rounds, HURRIED_ROUNDS);
}

size_t bench_processors(void)
{
    cpu_set_t allowed;
    return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? (size_t)CPU_COUNT(&allowed) : 1;
}

void bench_step_aside(int processor)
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
    size_t rank = (size_t)ceil(percent * (double)count / 100);
    return values[far_min(far_max(rank, 1), count) - 1];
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
static far_status run_round(struct contest *contest, struct contender *contender,
                            struct bench_round round, double *cost)
{
    round.peer = contest->peer;
    FAR_TRY(contender->method->run(contender->method->context, &round));
    uint64_t work = contest->row->unit == BENCH_GB_PER_SECOND ? round.bytes : round.operations;
    if (work == 0 || round.time == 0)
        return FAR_FAIL(FAR_ERR_INVALID, "%s: a round of %s did nothing", contest->row->name,
                        contender->method->name);
    *cost = (double)round.time / (double)work;
    if (round.wrong)
        contest->row->verified = false;
    if (!round.warm_up) {
        contender->total.time += round.time;
        contender->total.cpu += round.cpu;
        contender->total.peer_cpu += round.peer_cpu;
    }
    return FAR_OK;
}

static int by_best_cost(const void *left, const void *right)
{
    return by_value(&((const struct contender *)left)->best_cost,
                    &((const struct contender *)right)->best_cost);
}

static far_status run_heat(struct contest *contest, size_t first)
{
    for (size_t i = first; i < contest->count; i++) {
        struct contender *contender = &contest->contenders[i];
        double cost;
        uint64_t began = far_now();
        FAR_TRY(run_round(contest, contender, (struct bench_round){.warm_up = true}, &cost));
        contender->heat_time = far_now() - began;
        contender->best_cost = fmin(contender->best_cost, cost);
    }
    qsort(contest->contenders + 1, contest->count - 1, sizeof *contest->contenders, by_best_cost);
    return FAR_OK;
}

/* Returns how many rounds fit into the time that a run with no flags has left. Cases differ in
 * length, so one case may take twice its even share. */
static size_t affordable_rounds(const struct contest *contest, uint64_t began)
{
    const struct bench *bench = contest->bench;
    size_t rounds = bench_rounds(bench);
    if (bench->hurry_at == FAR_FOREVER || began >= bench->hurry_at ||
        bench->cases <= bench->reported)
        return rounds;
    uint64_t until = began + 2 * (bench->hurry_at - began) / (bench->cases - bench->reported + 1);
    uint64_t round_time = 1;
    for (size_t i = 0; i < contest->count; i++)
        round_time += contest->contenders[i].heat_time;
    uint64_t fitting = (until - far_min(far_now(), until)) / round_time;
    return far_min(rounds, far_max(fitting, HURRIED_ROUNDS));
}

/* No candidate is dropped after a single round, which may have been disturbed. */
static far_status choose_finalists(struct contest *contest)
{
    FAR_TRY(run_heat(contest, 0));
    while (contest->count > 2) {
        FAR_TRY(run_heat(contest, 1));
        contest->count = far_min(contest->count, 1 + far_max(contest->count / 2, FINALISTS));
        double limit = HOPELESS * contest->contenders[1].best_cost;
        while (contest->contenders[contest->count - 1].best_cost > limit)
            contest->count--;
        if (contest->count <= 1 + FINALISTS)
            break;
    }
    return FAR_OK;
}

static far_status run_contest(struct contest *contest)
{
    const struct bench *bench = contest->bench;
    uint64_t began = far_now();
    bench_progress(bench, contest->row->name, 0, 0);
    FAR_TRY(choose_finalists(contest));
    contest->rounds = affordable_rounds(contest, began);
    for (size_t round = 0; round < contest->rounds; round++) {
        bench_progress(bench, contest->row->name, round + 1, contest->rounds);
        for (size_t turn = 0; turn < contest->count; turn++) {
            struct contender *contender = &contest->contenders[turn];
            FAR_TRY(run_round(contest, contender,
                              (struct bench_round){.last = round + 1 == contest->rounds},
                              &contender->costs[round]));
        }
    }
    return FAR_OK;
}

static double median_cost(const struct contest *contest, struct contender *contender)
{
    return bench_percentile(contender->costs, contest->rounds, 50);
}

static void sum_up(const struct contest *contest, struct contender *contender, double *value,
                   struct bench_load *load)
{
    double cost = median_cost(contest, contender);
    *value = contest->row->unit == BENCH_GB_PER_SECOND ? 1 / cost : cost / (double)FAR_MICROSECOND;
    load->own = (double)contender->total.cpu / (double)contender->total.time;
    load->peer = (double)contender->total.peer_cpu / (double)contender->total.time;
}

far_status bench_compare(const struct bench *bench, const struct bench_method *methods,
                         size_t count, pid_t peer, struct bench_row *row)
{
    if (count < 2 || count > BENCH_MAX_METHODS)
        return FAR_FAIL(FAR_ERR_INVALID, "%s: cannot compare %zu methods", row->name, count);
    struct contest *contest = calloc(1, sizeof *contest);
    if (!contest)
        return FAR_FAIL_MEMORY("the rounds");
    contest->bench = bench;
    contest->row = row;
    contest->peer = peer;
    contest->count = count;
    for (size_t i = 0; i < count; i++) {
        contest->contenders[i].method = &methods[i];
        contest->contenders[i].best_cost = INFINITY;
    }

    row->verified = true;
    far_status status = run_contest(contest);
    if (status == FAR_OK) {
        struct contender *best = &contest->contenders[1];
        for (size_t i = 2; i < contest->count; i++)
            if (median_cost(contest, &contest->contenders[i]) < median_cost(contest, best))
                best = &contest->contenders[i];
        sum_up(contest, &contest->contenders[0], &row->value, &row->load);
        sum_up(contest, best, &row->baseline_value, &row->baseline_load);
        (void)snprintf(row->baseline, sizeof row->baseline, "%s", best->method->name);
        bench_add_number(row, "rounds", (double)contest->rounds);
    }
    free(contest);
    return status;
}
