/* The sampler and the scheduler on simulated links, under a clock of the test's own. */
#include "core/link.h"
#include "core/peer.h"
#include "core/rail.h"
#include "core/route.h"
#include "harness/test.h"

#include <stdlib.h>

#define MS FAR_MILLISECOND
#define MB UINT64_C(1000000)

static uint64_t now;
static uint64_t readings;

static uint64_t read_clock(void)
{
    readings++;
    return now;
}

/* ---- The sampler --------------------------------------------------------------------------- */

static far_sample sample;

static bool end_after(far_sampler *sampler, uint64_t time, uint64_t bytes)
{
    now += time;
    return far_sampler_end(sampler, sampler->generation, bytes, true, &sample);
}

static void a_sample_spans_first_post_to_last_completion_without_idle_time(void)
{
    far_sampler sampler = {.clock = read_clock};
    far_sampler_begin(&sampler);
    now += MS;
    far_sampler_begin(&sampler);
    check(!end_after(&sampler, 2 * MS, 3 * MB)); /* the second, out of order */
    check(!end_after(&sampler, MS, MB));
    now += FAR_SECOND;
    far_sampler_begin(&sampler);
    check(end_after(&sampler, 6 * MS, 6 * MB));
    check(sample.bytes == 10 * MB && sample.time == 10 * MS && sampler.speed == 1000 * MB);
}

static void immediate_completions_make_no_infinite_speed(void)
{
    far_sampler sampler = {.clock = read_clock, .probing = true};
    for (int i = 0; i < 100; i++) {
        far_sampler_begin(&sampler);
        check(!end_after(&sampler, 0, MB));
    }
    far_sampler_begin(&sampler);
    check(end_after(&sampler, 10 * MS, 0) && sampler.speed == 10000 * MB);
}

static void failed_and_unconfirmed_chunks_do_not_count(void)
{
    far_sampler sampler = {.clock = read_clock};
    for (int i = 0; i < 3; i++)
        far_sampler_begin(&sampler);
    now += 100 * MS;
    check(!far_sampler_end(&sampler, sampler.generation, 900 * MB, false, &sample));
    check(end_after(&sampler, 10 * MS, MB) && sample.speed == 100 * MB);
}

static void a_restart_discards_the_open_sample(void)
{
    far_sampler sampler = {.clock = read_clock};
    far_sampler_begin(&sampler);
    uint32_t old = far_sampler_begin(&sampler);
    check(!end_after(&sampler, 5 * MS, 900 * MB));
    far_sampler_restart(&sampler);
    now += FAR_SECOND;
    far_sampler_begin(&sampler);
    check(!far_sampler_end(&sampler, old, 900 * MB, true, &sample));
    check(end_after(&sampler, 10 * MS, MB) && sampler.speed == 100 * MB);
}

static void the_clock_is_read_seldom(void)
{
    far_sampler sampler = {.clock = read_clock, .speed = 10000 * MB};
    far_sampler_begin(&sampler);
    readings = 0;
    for (int i = 0; i < 100000; i++) {
        far_sampler_begin(&sampler);
        (void)end_after(&sampler, 10 * FAR_MICROSECOND, MB / 10);
    }
    check(sampler.samples >= 23 && sampler.speed == 10000 * MB && readings < 500);
}

/* ---- The scheduler ------------------------------------------------------------------------- */

enum { WINDOW = 64, MOST_LINKS = 4 };

/* It carries its chunks one after the other. */
struct wire {
    far_rail *rail;
    uint64_t speed;
    uint64_t latency;
    uint64_t free_at;
    uint64_t begun;
    uint64_t ended;
    far_work_item pieces[WINDOW];
    uint64_t due[WINDOW];
};

struct network {
    far_route route;
    size_t count;
    struct wire wires[MOST_LINKS];
};

static void free_rails(void *argument)
{
    struct network *network = argument;
    for (size_t i = 0; i < network->count; i++)
        free(network->wires[i].rail);
}

static struct network *lay(const unsigned *megabytes, uint64_t latency)
{
    struct network *network = test_memory(1, sizeof *network);
    far_route *route = &network->route;
    route->link = test_memory(1, sizeof *route->link);
    route->link->peer = test_memory(1, sizeof *route->link->peer + 1);
    route->shape = (far_route_shape){
        .flags = FAR_ROUTE_SAMPLED, .least_chunk_bytes = 32 * FAR_KIB, .queue_depth = WINDOW};
    route->sampling = true;
    far_dlist_init(&route->rails);
    far_dlist_init(&route->small);
    for (size_t i = 0; i < FAR_BULK_QUEUES; i++)
        far_dlist_init(&route->bulk[i]);
    for (; megabytes[network->count]; network->count++) {
        struct wire *wire = &network->wires[network->count];
        wire->speed = megabytes[network->count] * MB;
        wire->latency = latency;
        check_ok(far_rail_add(route, "wire", wire, &wire->rail));
        wire->rail->sampler.clock = read_clock;
        far_rail_set_latency(wire->rail, latency);
    }
    test_defer(free_rails, network);
    return network;
}

static uint64_t issue(struct network *network, uint64_t remaining)
{
    far_demand demand = {.remaining = remaining, .bytes = 512 * FAR_KIB};
    far_rail *rail = remaining ? far_schedule(&network->route, &demand) : NULL;
    if (!rail)
        return 0;
    struct wire *wire = rail->context;
    size_t slot = wire->begun++ % WINDOW;
    wire->pieces[slot].chunk.bytes = far_min(demand.bytes, remaining);
    wire->free_at =
        far_max(wire->free_at, now) + wire->pieces[slot].chunk.bytes * FAR_SECOND / wire->speed;
    wire->due[slot] = wire->free_at + wire->latency;
    far_rail_begin(rail, &wire->pieces[slot]);
    return wire->pieces[slot].chunk.bytes;
}

static bool complete_next(struct network *network)
{
    struct wire *next = NULL;
    for (struct wire *wire = network->wires; wire < network->wires + network->count; wire++)
        if (wire->ended < wire->begun &&
            (!next || wire->due[wire->ended % WINDOW] < next->due[next->ended % WINDOW]))
            next = wire;
    if (!next)
        return false;
    now = next->due[next->ended % WINDOW];
    far_rail_end(next->rail, &next->pieces[next->ended++ % WINDOW], FAR_OK);
    return true;
}

/* Moves one transfer, and gives its speed as a share of the links' sum. */
static double transfer(struct network *network, uint64_t bytes)
{
    uint64_t began = now;
    uint64_t remaining = bytes;
    do {
        for (uint64_t issued; (issued = issue(network, remaining));)
            remaining -= issued;
    } while (complete_next(network));
    check(remaining == 0);
    uint64_t sum = 0;
    for (size_t i = 0; i < network->count; i++)
        sum += network->wires[i].speed;
    return (double)bytes * 1e9 / (double)(now - began) / (double)sum;
}

#define check_share(share, least)                                                                  \
    do {                                                                                           \
        double share_ = (share);                                                                   \
        check_that(share_ >= (least), "it got %.3f of the sum", share_);                           \
    } while (0)

static void unequal_rails_end_a_transfer_together(void)
{
    static const unsigned mixes[][MOST_LINKS + 1] = {
        {250, 250}, {250, 62}, {250, 125, 62, 12}, {12500, 125}, {3000, 3000, 3000, 1}};
    for (size_t i = 0; i < FAR_COUNT(mixes); i++) {
        struct network *network = lay(mixes[i], 50 * FAR_MICROSECOND);
        (void)transfer(network, 1000 * MB);
        check_share(transfer(network, 64 * MB), 0.98);
        check_share(transfer(network, 8 * MB), 0.9);
    }
}

static void the_first_transfer_is_not_left_to_a_slow_rail(void)
{
    check_share(transfer(lay((const unsigned[]){250, 25, 0}, 50 * FAR_MICROSECOND), 16 * MB), 0.9);
}

static void a_rail_that_slows_tenfold_is_followed(void)
{
    struct network *network = lay((const unsigned[]){250, 250, 0}, 50 * FAR_MICROSECOND);
    (void)transfer(network, 100 * MB);
    network->wires[0].speed /= 10;
    for (uint64_t until = now + 200 * MS; now < until;)
        (void)transfer(network, 16 * MB);
    check_share(transfer(network, 16 * MB), 0.95);
}

/* These transfers are too short for the slow rail to be worth a chunk. */
static void an_idle_rail_is_probed_and_used_again(void)
{
    struct network *network = lay((const unsigned[]){1000, 5, 0}, 50 * FAR_MICROSECOND);
    (void)transfer(network, 200 * MB);
    uint64_t began = now;
    uint64_t chunks = network->wires[1].begun;
    for (int i = 0; i < 1000; i++)
        (void)transfer(network, 2 * MB);
    check(network->wires[1].begun > chunks && now - began < 2200 * MS);

    network->wires[1].speed = 1000 * MB;
    for (int i = 0; i < 1000; i++)
        (void)transfer(network, 2 * MB);
    check_share(transfer(network, 2 * MB), 0.85);
}

static void long_links_are_kept_full(void)
{
    for (unsigned second = 0; second <= 60; second += 60) {
        struct network *network = lay((const unsigned[]){125, second, 0}, 100 * MS);
        (void)transfer(network, 500 * MB);
        check_share(transfer(network, 1000 * MB), 0.9);
    }
}

static void a_rail_that_is_down_gets_nothing(void)
{
    struct network *network = lay((const unsigned[]){250, 250, 0}, 0);
    far_rail_set_up(network->wires[0].rail, false);
    (void)transfer(network, 10 * MB);
    check(network->wires[0].begun == 0);
    far_rail_set_up(network->wires[1].rail, false);
    check(issue(network, MB) == 0);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_sample_spans_first_post_to_last_completion_without_idle_time),
        TEST(immediate_completions_make_no_infinite_speed),
        TEST(failed_and_unconfirmed_chunks_do_not_count),
        TEST(a_restart_discards_the_open_sample),
        TEST(the_clock_is_read_seldom),
        TEST(unequal_rails_end_a_transfer_together),
        TEST(the_first_transfer_is_not_left_to_a_slow_rail),
        TEST(a_rail_that_slows_tenfold_is_followed),
        TEST(an_idle_rail_is_probed_and_used_again),
        TEST(long_links_are_kept_full),
        TEST(a_rail_that_is_down_gets_nothing),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
