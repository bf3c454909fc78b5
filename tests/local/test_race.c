/* The tuner's choice between two copy methods, on a clock that the test sets. */
#include "backends/local/race.h"
#include "harness/test.h"

enum { SAMPLE = 1000000, PIECES = 4 };

struct track {
    far_race race;
    uint64_t now;
};

/* Returns how many of the samples used the second method. A cost is in nanoseconds a byte. */
static unsigned run(struct track *track, unsigned samples, uint64_t first_cost,
                    uint64_t second_cost)
{
    unsigned seconds = 0;
    for (unsigned i = 0; i < samples * PIECES; i++) {
        bool second = far_race_picks_second(&track->race);
        uint64_t begun_at = track->now + test_between(0, FAR_SECOND); /* pauses do not count */
        track->now = begun_at + SAMPLE / PIECES * (second ? second_cost : first_cost);
        far_race_note(&track->race, second, SAMPLE / PIECES, begun_at, track->now);
        seconds += second;
    }
    return seconds / PIECES;
}

static void the_faster_way_gets_nearly_all(void)
{
    for (unsigned second_wins = 0; second_wins < 2; second_wins++) {
        struct track track = {0};
        far_race_init(&track.race, SAMPLE);
        unsigned seconds = run(&track, 1000, second_wins ? 11 : 9, 10);
        check(second_wins ? seconds >= 970 && seconds < 1000 : seconds > 0 && seconds <= 30);
    }
}

static void a_leader_that_slows_down_is_replaced_at_once(void)
{
    struct track track = {0};
    far_race_init(&track.race, SAMPLE);
    (void)run(&track, 200, 10, 13);
    check(run(&track, 10, 30, 13) >= 6);
}

static void a_way_that_becomes_faster_is_found(void)
{
    struct track track = {0};
    far_race_init(&track.race, SAMPLE);
    (void)run(&track, 200, 10, 30);
    (void)run(&track, 65, 10, 5);
    check(run(&track, 100, 10, 5) >= 90);
}

static void slowing_both_ways_costs_one_trial(void)
{
    struct track track = {0};
    far_race_init(&track.race, SAMPLE);
    (void)run(&track, 200, 10, 13);
    check(run(&track, 60, 30, 39) <= 1);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(the_faster_way_gets_nearly_all),
        TEST(a_leader_that_slows_down_is_replaced_at_once),
        TEST(a_way_that_becomes_faster_is_found),
        TEST(slowing_both_ways_costs_one_trial),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
