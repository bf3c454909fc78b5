/* Usage: build/tests/rdma_delay
 *
 * Shows how long a healthy peer has to wait while its agent and its owner are busy with something
 * slow. For 3 s it writes 300 bytes and a notification each millisecond, on the stand-in for cards,
 * and prints how long these transfers took. The notification needs the owner's loop. */
#include "rdma/hosts.h"

#include <stdio.h>
#include <stdlib.h>

#define SPAN (3 * FAR_SECOND)

enum { MOST_SAMPLES = SPAN / FAR_MILLISECOND };

static hosts open_healthy(void)
{
    hosts two = hosts_open((hosts_shape){.cards = "hosts=3 hurry=1", .bytes = 4096});
    plan_verify(hosts_tiny(&two, FAR_WRITE), NULL);
    hosts_connect_messages(&two);
    return two;
}

static int by_value(const void *left, const void *right)
{
    return (*(const double *)left > *(const double *)right) -
           (*(const double *)left < *(const double *)right);
}

static void sample(const hosts *two)
{
    static double times[MOST_SAMPLES];
    size_t count = 0;
    job *small =
        job_create(hosts_tiny(two, FAR_WRITE), &(far_transfer_options){.notification = ""});
    for (uint64_t until = far_now() + SPAN; count < MOST_SAMPLES && far_now() < until; count++) {
        note received;
        uint64_t began = far_now();
        check_ok(job_post(small));
        check_ok(job_wait(small, PATIENCE));
        times[count] = (double)(far_now() - began) / FAR_MILLISECOND;
        check_ok(node_receive(two->owner, 0, &received));
        test_sleep(FAR_MILLISECOND);
    }
    qsort(times, count, sizeof *times, by_value);
    (void)printf("%zu transfers: median %.2f ms, longest %.2f ms\n", count, times[count / 2],
                 times[count - 1]);
}

static void alone(void)
{
    hosts two = open_healthy();
    sample(&two);
}

/* A third agent writes into a region of each, and they take 3 s to pin those. */
static void while_both_ends_pin(void)
{
    hosts two = open_healthy();
    buffer *third = hosts_add(2, "third", NULL, 4096);
    node *ends[] = {two.initiator, two.owner};
    buffer *pools[FAR_COUNT(ends)];
    for (size_t i = 0; i < FAR_COUNT(ends); i++)
        buffer_open(pools[i] = buffer_create(ends[i], &host_medium, 32 * FAR_MIB), 0);
    card_set(CARD_ALL, "pin_delay=96s");
    for (size_t i = 0; i < FAR_COUNT(ends); i++) {
        hosts slow = {third->owner, ends[i], node_meet(third->owner, ends[i]), third, pools[i]};
        job_start(hosts_tiny(&slow, FAR_WRITE), NULL);
    }
    sample(&two);
}

/* Each end tries to connect with a port whose address takes a second to fail. */
static void while_both_ends_meet_a_dead_port(void)
{
    hosts two = open_healthy();
    buffer *dead = hosts_add(2, "dead", NULL, 4096);
    card_set(CARD(2, 0), "cut=1");
    hosts to_dead = {two.initiator, dead->owner, node_meet(two.initiator, dead->owner), two.local,
                     dead};
    job_start(hosts_tiny(&to_dead, FAR_READ), NULL);
    buffer *ends[] = {two.local, two.remote};
    for (size_t i = 0; i < FAR_COUNT(ends); i++) {
        hosts from_dead = {dead->owner, ends[i]->owner, node_meet(dead->owner, ends[i]->owner),
                           dead, ends[i]};
        job_start(hosts_tiny(&from_dead, FAR_READ), NULL);
    }
    sample(&two);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {TEST(alone), TEST(while_both_ends_pin),
                                      TEST(while_both_ends_meet_a_dead_port)};
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
