/* The figures for shaped links in docs/benchmarks.md; scripts/bench-links runs this. Each case
 * prints rows in the form of `farcopy bench --json`, and fails only on a wrong byte. */
#include "tcp/traffic.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define POOL (256 * FAR_MIB)
enum { ROUNDS = 3 };

static const unsigned equal[] = {2000, 2000, 0};
static const unsigned unequal[] = {2000, 500, 0};
static const unsigned mixed[] = {2000, 1000, 500, 100, 0};

static const char *direction(far_operation operation)
{
    return operation == FAR_READ ? "read" : "write";
}

static void report(const char *name, double value, const char *unit, const char *baseline,
                   double baseline_value)
{
    bool time = strcmp(unit, "ms") == 0;
    printf("{\"scenario\": \"links\", \"case\": \"%s\", \"value\": %.4g, \"unit\": \"%s\", "
           "\"baseline\": \"%s\", \"baseline_value\": %.4g, \"ratio\": %.3f, \"verified\": true}\n",
           name, value, unit, baseline, baseline_value,
           time ? baseline_value / value : value / baseline_value);
    (void)fflush(stdout);
}

/* What iperf3 gets in Gbit/s with one stream on each link, all at once, after a second's run-up. */
static double iperf(lab *hosts, far_operation operation)
{
    static unsigned port = 5200;
    FILE *clients[MOST_RAILS];
    port++;
    for (unsigned link = 0; link < hosts->links; link++)
        lab_run(hosts->far, "timeout 20 iperf3 -s -1 -B 10.77.%u.2 -p %u >/dev/null &", link, port);
    lab_run(hosts->far,
            "timeout 10 sh -c 'until [ $(ss -Hltn sport %u | wc -l) = %u ]; do sleep .01; done'",
            port, hosts->links);
    for (unsigned link = 0; link < hosts->links; link++)
        /* NOLINTNEXTLINE(cert-env33-c): the program's own text */
        clients[link] = popen(test_text("iperf3 -c 10.77.%u.2 -p %u -t 2 -O 1 -f k %s | "
                                        "awk '/receiver/ { print $7 }'",
                                        link, port, operation == FAR_READ ? "-R" : ""),
                              "r");
    double sum = 0;
    for (unsigned link = 0; link < hosts->links; link++) {
        char line[64];
        check(clients[link] && fgets(line, sizeof line, clients[link]));
        check(pclose(clients[link]) == 0);
        sum += strtod(line, NULL) * 1e-6;
    }
    return sum;
}

/* `bytes` in blocks of one size, from random places to random places. */
static plan *shuffled(const duo *two, far_operation operation, uint64_t block, uint64_t bytes)
{
    const uint32_t *here = test_permutation(two->local->place.length / block);
    const uint32_t *there = test_permutation(two->remote->place.length / block);
    plan *moves = plan_create(operation, two->local, two->peer, two->remote, bytes / block);
    for (size_t i = 0; i < bytes / block; i++)
        plan_add(moves, here[i] * block, there[i] * block, block);
    return moves;
}

static void verify(const plan *moves)
{
    plan_apply(moves);
    buffer_check(plan_destination(moves));
}

/* One transfer after the other, so that the end of each is paid for. */
static double median_speed(const plan *moves)
{
    job *moving = job_create(moves, NULL);
    double sum = 0;
    double least = 1e9;
    double most = 0;
    for (int round = -1; round < ROUNDS; round++) {
        uint64_t began = far_now();
        check_ok(job_post(moving));
        check_ok(job_wait(moving, PATIENCE));
        double speed = (double)moves->bytes * 8 / (double)(far_now() - began);
        if (round < 0)
            continue;
        sum += speed;
        least = speed < least ? speed : least;
        most = speed > most ? speed : most;
    }
    verify(moves);
    return sum - least - most;
}

static const char *name_of(const unsigned *megabits)
{
    const char *name = test_text("%g", megabits[0] / 1e3);
    while (*++megabits)
        name = test_text("%s+%g", name, *megabits / 1e3);
    return name;
}

static void throughput(void)
{
    static const unsigned kibibytes[] = {4, 32, 2048};
    const unsigned *megabits = test_data();
    lab *hosts = lab_open();
    duo *two = traffic_open(hosts, megabits, POOL, "");
    for (far_operation operation = FAR_READ; operation <= FAR_WRITE; operation++) {
        double baseline = iperf(hosts, operation);
        for (size_t i = 0; i < FAR_COUNT(kibibytes); i++)
            report(test_text("%s Gbit/s %s %uKiB", name_of(megabits), direction(operation),
                             kibibytes[i]),
                   median_speed(shuffled(two, operation, kibibytes[i] * FAR_KIB, 64 * FAR_MIB)),
                   "Gbit/s", "iperf3", baseline);
    }
}

static uint64_t confirmed(const duo *two)
{
    far_rail_info rails[MOST_RAILS];
    uint64_t bytes = 0;
    for (size_t i = duo_rails(two, rails); i-- > 0;)
        bytes += rails[i].bytes;
    return bytes;
}

struct run {
    const duo *two;
    lab *hosts;
    job *moving;
    atomic_bool over;
    double speed;
};

/* The speed from 300 to 600 ms after the slowing began, under transfers that follow each other. */
static void slow_down(unsigned number, void *shared)
{
    struct run *run = shared;
    while (number == 0 && !atomic_load(&run->over)) {
        check_ok(job_post(run->moving));
        check_ok(job_wait(run->moving, PATIENCE));
    }
    if (number == 0)
        return;
    test_sleep(test_between(400, 550) * FAR_MILLISECOND);
    uint64_t slowed = far_now();
    lab_shape(run->hosts, 0, 200);
    test_sleep(slowed + 300 * FAR_MILLISECOND - far_min(far_now(), slowed + 300 * FAR_MILLISECOND));
    uint64_t began = far_now();
    uint64_t before = confirmed(run->two);
    test_sleep(300 * FAR_MILLISECOND);
    run->speed = (double)(confirmed(run->two) - before) * 8 / (double)(far_now() - began);
    atomic_store(&run->over, true);
}

static void slowdown(void)
{
    lab *hosts = lab_open();
    duo *two = traffic_open(hosts, equal, POOL, "");
    plan *moves = shuffled(two, case_operation(), 32 * FAR_KIB, 64 * FAR_MIB);
    double worst = 1e9;
    for (int round = 0; round < ROUNDS; round++) {
        struct run run = {two, hosts, job_create(moves, NULL), false, 0};
        lab_shape(hosts, 0, 2000);
        test_threads(2, slow_down, &run);
        worst = run.speed < worst ? run.speed : worst;
    }
    verify(moves);
    report(test_text("300 ms after 2+2 became 0.2+2 Gbit/s, worst of %d, %s", ROUNDS,
                     direction(moves->operation)),
           worst, "Gbit/s", "iperf3", iperf(hosts, moves->operation));
}

static void await_both(const duo *two, const plan *moves)
{
    check_soon(plan_run(moves, NULL).status == FAR_OK && duo_rail(two, "near0").up &&
               duo_rail(two, "near0").speed);
}

/* The transfer is short, so that the other link runs out of work and the pause shows in full. */
static void failover(void)
{
    static const char *const names[] = {"cut", "blackholed", "flapping"};
    lab *hosts = lab_open();
    duo *two = traffic_open(hosts, (const unsigned[]){1000, 1000, 0}, POOL, "log=error");
    for (link_fault what = CUT; what <= FLAP; what++) {
        plan *moves =
            shuffled(two, case_operation(), 32 * FAR_KIB, what == FLAP ? POOL : 16 * FAR_MIB);
        plan *warming = shuffled(two, case_operation(), 32 * FAR_KIB, 16 * FAR_MIB);
        uint64_t worst = 0;
        for (int round = 0; round < ROUNDS; round++) {
            await_both(two, warming);
            plan_apply(warming);
            worst = far_max(worst, traffic_survive(hosts, two, moves, what));
        }
        report(test_text("pause with a link %s, worst of %d, %s", names[what], ROUNDS,
                         direction(moves->operation)),
               (double)worst * 1e-6, "ms", "target", 500);
    }
}

static void report_samples(const plan *moves, const char *when)
{
    (void)median_speed(moves);
    traffic_collect();
    (void)median_speed(moves);
    for (unsigned link = 0; mixed[link]; link++)
        for (unsigned percent = 5; percent < 100; percent += 45)
            report(test_text("samples of the %u Mbit/s link %s, percentile %u", mixed[link], when,
                             percent),
                   traffic_sample(link, percent / 100.0, 1) * 8e-6, "Mbit/s", "shaped rate",
                   mixed[link]);
}

static void samples(void)
{
    lab *hosts = lab_open();
    traffic_collect();
    duo *two = traffic_open(hosts, mixed, POOL, "log=trace");
    plan *moves = shuffled(two, FAR_WRITE, 32 * FAR_KIB, POOL);
    report_samples(moves, "at first");
    (void)traffic_survive(hosts, two, moves, BLACKHOLE);
    await_both(two, moves);
    report_samples(moves, "after a failover");
}

/* For an instruction counter. */
static void work(void)
{
    lab *hosts = lab_open();
    duo *two = test_data() ? traffic_open(hosts, test_data(), POOL / 8, "spin=off")
                           : duo_open(NULL, POOL / 8, "spin=off", "spin=off");
    job *moving = job_create(shuffled(two, FAR_WRITE, 4 * FAR_KIB, POOL / 8), NULL);
    for (unsigned round = test_data() ? 20 : 100; round > 0; round--) {
        check_ok(job_post(moving));
        check_ok(job_wait(moving, PATIENCE));
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        {"throughput/equal", throughput, equal},
        {"throughput/unequal", throughput, unequal},
        {"throughput/mixed", throughput, mixed},
        EACH_DIRECTION(slowdown),
        EACH_DIRECTION(failover),
        TEST(samples),
        {"work/loopback", work, NULL},
        {"work/links", work, unequal},
    };
    return lab_main(argc, argv, cases, FAR_COUNT(cases));
}
