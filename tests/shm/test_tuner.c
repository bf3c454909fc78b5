/* The tuner's choice between two copy methods, on a clock that the test sets. */
#include "backends/shm/tuner.h"
#include "harness/test.h"

enum { SAMPLE = 1000000, PIECES = 4 };

struct simulation {
    far_tuner tuner;
    uint64_t now;
};

/* Returns how many of the samples used the second method. A cost is in nanoseconds a byte. */
static unsigned run(struct simulation *simulation, unsigned samples, uint64_t first_cost,
                    uint64_t second_cost)
{
    unsigned seconds = 0;
    for (unsigned i = 0; i < samples * PIECES; i++) {
        bool second = far_tuner_picks_second(&simulation->tuner);
        uint64_t begun_at = simulation->now + test_between(0, FAR_SECOND); /* pauses do not count */
        simulation->now = begun_at + SAMPLE / PIECES * (second ? second_cost : first_cost);
        far_tuner_record(&simulation->tuner, second, SAMPLE / PIECES, begun_at, simulation->now);
        seconds += second;
    }
    return seconds / PIECES;
}

static void the_faster_method_gets_nearly_all(void)
{
    for (unsigned second_wins = 0; second_wins < 2; second_wins++) {
        struct simulation simulation = {0};
        far_tuner_init(&simulation.tuner, SAMPLE);
        unsigned seconds = run(&simulation, 1000, second_wins ? 11 : 9, 10);
        check(second_wins ? seconds >= 970 && seconds < 1000 : seconds > 0 && seconds <= 30);
    }
}

static void a_leader_that_slows_down_is_replaced_at_once(void)
{
    struct simulation simulation = {0};
    far_tuner_init(&simulation.tuner, SAMPLE);
    (void)run(&simulation, 200, 10, 13);
    check(run(&simulation, 10, 30, 13) >= 6);
}

static void a_method_that_becomes_faster_is_found(void)
{
    struct simulation simulation = {0};
    far_tuner_init(&simulation.tuner, SAMPLE);
    (void)run(&simulation, 200, 10, 30);
    (void)run(&simulation, 65, 10, 5);
    check(run(&simulation, 100, 10, 5) >= 90);
}

static void slowing_both_methods_costs_one_trial(void)
{
    struct simulation simulation = {0};
    far_tuner_init(&simulation.tuner, SAMPLE);
    (void)run(&simulation, 200, 10, 13);
    check(run(&simulation, 60, 30, 39) <= 1);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(the_faster_method_gets_nearly_all),
        TEST(a_leader_that_slows_down_is_replaced_at_once),
        TEST(a_method_that_becomes_faster_is_found),
        TEST(slowing_both_methods_costs_one_trial),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
