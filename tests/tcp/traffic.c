#include "tcp/traffic.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

duo *traffic_open(lab *hosts, const unsigned *megabits, uint64_t bytes, const char *options)
{
    for (; *megabits; megabits++)
        lab_link(hosts, *megabits);
    duo *two = duo_open(hosts->far, bytes, options, "");
    far_rail_info rails[MOST_RAILS];
    check_soon(plan_run(duo_small(two, FAR_READ, 8), NULL).status == FAR_OK &&
               duo_rails(two, rails) == hosts->links);
    buffer_fill(two->local);
    return two;
}

/* ---- Link faults --------------------------------------------------------------------------- */

struct accident {
    lab *hosts;
    link_fault what;
    far_transfer *transfer;
    uint64_t pause;
};

static uint64_t progress_of(far_transfer *transfer, bool *ended)
{
    far_transfer_info info = FAR_INIT(info);
    check_ok(far_transfer_describe(transfer, &info));
    *ended = info.state == FAR_STATE_ENDED;
    return info.bytes_done * 1000000 / info.bytes;
}

static void time_pauses(struct accident *accident)
{
    uint64_t seen = 0;
    uint64_t seen_at = far_now();
    for (bool ended = false; !ended; test_sleep(FAR_MILLISECOND)) {
        uint64_t progress = progress_of(accident->transfer, &ended);
        accident->pause = far_max(accident->pause, far_now() - seen_at);
        if (progress != seen)
            seen_at = far_now();
        seen = progress;
    }
}

static void set_broken(const struct accident *accident, bool broken)
{
    (accident->what == BLACKHOLE ? lab_blackhole : lab_cut)(accident->hosts, 0, broken);
}

static void break_link(struct accident *accident)
{
    bool ended;
    while (progress_of(accident->transfer, &ended) < 125000 && !ended)
        test_sleep(FAR_MILLISECOND);
    bool broken = true;
    set_broken(accident, broken);
    /* Some spells are too short to be noticed, and some long enough. */
    while (accident->what == FLAP &&
           far_transfer_wait(accident->transfer, test_between(20, 300) * FAR_MILLISECOND) ==
               FAR_PENDING)
        set_broken(accident, broken = !broken);
    (void)far_transfer_wait(accident->transfer, FAR_FOREVER);
    if (broken)
        set_broken(accident, false);
}

static void play_part(unsigned number, void *accident)
{
    (number ? time_pauses : break_link)(accident);
}

uint64_t traffic_survive(lab *hosts, duo *two, plan *moves, link_fault what)
{
    far_transfer_options options = {
        .notification = "landed", .notification_length = 6, .timeout = PATIENCE};
    buffer_fill(plan_source(moves));
    job *moving = job_start(moves, &options);
    struct accident accident = {hosts, what, moving->transfer, 0};
    test_threads(2, play_part, &accident);
    check_ok(job_wait(moving, 0));
    plan_apply(moves);
    buffer_check(plan_destination(moves));
    duo_check_notified_once(two);
    job_release(moving);
    return accident.pause;
}

/* ---- Samples ------------------------------------------------------------------------------- */

enum { MOST_SAMPLES = 512 };

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static double samples[MOST_RAILS][MOST_SAMPLES];
static size_t counts[MOST_RAILS];

static void read_line(far_log_level level, const char *line)
{
    const char *rail = strstr(line, "rail near");
    const char *speed = strstr(line, " ns, ");
    if (level != FAR_LOG_TRACE || !rail || !speed)
        return;
    unsigned long link = strtoul(rail + strlen("rail near"), NULL, 10) % MOST_RAILS;
    pthread_mutex_lock(&lock);
    if (counts[link] < MOST_SAMPLES)
        samples[link][counts[link]++] = strtod(speed + strlen(" ns, "), NULL);
    pthread_mutex_unlock(&lock);
}

static void stop_collecting(void *unused)
{
    (void)unused;
    far_log_redirect(NULL);
}

void traffic_collect(void)
{
    far_log_flush();
    pthread_mutex_lock(&lock);
    memset(counts, 0, sizeof counts);
    pthread_mutex_unlock(&lock);
    far_log_redirect(read_line);
    test_defer(stop_collecting, NULL);
}

static int ascending(const void *left, const void *right)
{
    double a = *(const double *)left;
    double b = *(const double *)right;
    return (a > b) - (a < b);
}

double traffic_sample(unsigned link, double share, size_t least)
{
    far_log_flush();
    pthread_mutex_lock(&lock);
    size_t count = counts[link];
    qsort(samples[link], count, sizeof(double), ascending);
    double sample = count && count >= least ? samples[link][(size_t)((double)count * share)] : 0;
    pthread_mutex_unlock(&lock);
    return sample;
}
