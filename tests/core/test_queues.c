/* Queues: the order of events, the descriptor, and waiting. */
#include "fixture.h"

#include <fcntl.h>
#include <poll.h>
#include <string.h>

static void release_queue(void *queue)
{
    check_ok(far_queue_release(queue));
}

static far_queue *further_queue(node *owner)
{
    far_queue *queue;
    check_ok(far_queue_create(owner->agent, &queue));
    test_defer(release_queue, queue);
    return queue;
}

static bool is_readable(far_queue *queue)
{
    struct pollfd watch = {.events = POLLIN};
    check_ok(far_queue_descriptor(queue, &watch.fd));
    check(fcntl(watch.fd, F_GETFD) == FD_CLOEXEC);
    return poll(&watch, 1, 0) == 1;
}

static size_t take(far_queue *queue, far_event *events, size_t capacity)
{
    size_t count = SIZE_MAX;
    far_status status = far_queue_wait(queue, events, capacity, 0, &count);
    check_status(status, count ? FAR_OK : FAR_PENDING);
    return count;
}

static job *ended_job(buffer *memory, far_queue *queue, uint64_t tag)
{
    plan *moves = plan_create(FAR_READ, memory, NULL, memory, 1);
    plan_add(moves, 0, 100, 8);
    job *moving = job_start(moves, &(far_transfer_options){.queue = queue, .tag = tag});
    check_ok(job_wait(moving, PATIENCE));
    check(job_outcome(moving).state == FAR_STATE_ENDED);
    return moving;
}

static void events_come_oldest_first_with_their_tags(void)
{
    buffer *memory = fixture_buffer("alone", 4096);
    node *self = memory->owner;
    job *first = ended_job(memory, self->queue, UINT64_MAX);
    check_ok(far_notify(self->agent, NULL, "between", 7));
    job *last = ended_job(memory, self->queue, 2);

    far_event events[4];
    check(take(self->queue, events, 2) == 2 && take(self->queue, events + 2, 2) == 1);
    check(events[0].transfer == first->transfer && events[0].tag == UINT64_MAX);
    check(!events[0].notification && events[0].status == FAR_OK);
    check(!events[1].transfer && strcmp(events[1].notification->message, "between") == 0);
    check(strcmp(events[1].notification->sender, "alone") == 0);
    check(events[2].transfer == last->transfer && events[2].tag == 2);
    far_free(events[1].notification);
    check(take(self->queue, events, 4) == 0);
}

static void a_failure_is_an_event_too(void)
{
    buffer *memory = fixture_buffer("alone", 4096);
    far_queue *queue = further_queue(memory->owner);
    job *moving = ended_job(memory, queue, 5);
    buffer_close(memory);
    check_ok(job_post(moving));
    far_event event;
    size_t count;
    check_ok(far_queue_wait(queue, &event, 1, PATIENCE, &count));
    check(event.status == FAR_ERR_STALE && event.tag == 5);
    check(take(queue, &event, 1) == 0 && take(memory->owner->queue, &event, 1) == 0);
}

static void the_descriptor_is_readable_exactly_while_there_are_events(void)
{
    buffer *memory = fixture_buffer("alone", 4096);
    far_queue *queue = further_queue(memory->owner);
    far_event event;
    ended_job(memory, queue, 1); /* before anybody has asked for the descriptor */
    check(is_readable(queue));
    ended_job(memory, queue, 2);
    check(take(queue, &event, 1) == 1 && is_readable(queue));
    check(take(queue, &event, 1) == 1 && !is_readable(queue));

    job *moving = ended_job(memory, queue, 3);
    check(is_readable(queue));
    job_release(moving);
    check(!is_readable(queue) && take(queue, &event, 1) == 0);
}

static void a_transfer_has_one_event_at_most(void)
{
    buffer *memory = fixture_buffer("alone", 4096);
    far_queue *queue = further_queue(memory->owner);
    job *moving = ended_job(memory, queue, 1);
    check_ok(job_post(moving));
    check_ok(job_wait(moving, PATIENCE));
    check(job_outcome(moving).state == FAR_STATE_ENDED);
    far_event events[2];
    check(take(queue, events, 2) == 1);
}

static void a_wait_lasts_its_timeout(void)
{
    far_queue *queue = node_start(NULL, "alone", NULL)->queue;
    far_event event;
    size_t count = 1;
    uint64_t began = far_now();
    check_status(far_queue_wait(queue, &event, 1, 20 * FAR_MILLISECOND, &count), FAR_PENDING);
    check(count == 0 && far_now() - began >= 20 * FAR_MILLISECOND);
    check_error(far_queue_wait(queue, &event, 0, 0, &count), FAR_ERR_INVALID, "capacity");
}

struct closing {
    far_agent *agent;
    far_queue *queues[2];
};

static void wait_or_destroy(unsigned number, void *shared)
{
    const struct closing *closing = shared;
    far_event event;
    size_t count;
    if (number == 0) {
        test_sleep(10 * FAR_MILLISECOND);
        check_ok(far_agent_destroy(closing->agent));
        return;
    }
    check_status(far_queue_wait(closing->queues[number % 2], &event, 1, FAR_FOREVER, &count),
                 FAR_ERR_CLOSED);
}

static void destroying_the_agent_wakes_every_waiter(void)
{
    struct closing closing;
    check_ok(far_agent_create(NULL, NULL, &closing.agent));
    check_ok(far_agent_queue(closing.agent, &closing.queues[0]));
    check_ok(far_queue_create(closing.agent, &closing.queues[1]));
    test_threads(5, wait_or_destroy, &closing);
    for (size_t i = 0; i < FAR_COUNT(closing.queues); i++) {
        check(is_readable(closing.queues[i]));
        check_ok(far_queue_release(closing.queues[i]));
    }
}

static void events_outlast_the_agent_and_a_transfer_its_queue(void)
{
    buffer *memory = fixture_buffer("alone", 4096);
    far_queue *kept;
    far_queue *dropped;
    check_ok(far_agent_queue(memory->owner->agent, &kept));
    check_ok(far_queue_create(memory->owner->agent, &dropped));
    job *moving = ended_job(memory, dropped, 1);
    check_ok(far_queue_release(dropped));
    check_ok(job_post(moving));
    check_ok(job_wait(moving, PATIENCE));

    for (int i = 0; i < 2; i++) /* one is left for the queue to free */
        check_ok(far_notify(memory->owner->agent, NULL, "last", 4));
    node_destroy(memory->owner);
    far_event event;
    check(take(kept, &event, 1) == 1 && strcmp(event.notification->message, "last") == 0);
    check_ok(far_queue_release(kept));
    check(strcmp(event.notification->sender, "alone") == 0);
    far_free(event.notification);
}

enum { PRODUCERS = 3, CONSUMERS = 3, EACH = 2000 };

struct market {
    buffer *memory;
    far_queue *queue;
    atomic_bool seen[PRODUCERS * EACH];
};

/* Each transfer is released by the thread that takes its event. */
static void produce_or_consume(unsigned number, void *shared)
{
    struct market *market = shared;
    far_block local = buffer_block(market->memory, 8 * (uint64_t)number, 8);
    far_block remote = buffer_block(market->memory, 1000, 8);
    for (uint64_t i = 0; i < EACH; i++) {
        far_event event;
        size_t count;
        if (number < PRODUCERS) {
            far_transfer_options options = {sizeof options, .queue = market->queue,
                                            .tag = (uint64_t)number * EACH + i};
            check_ok(far_transfer_create(market->memory->owner->agent, FAR_READ, &local, NULL,
                                         &remote, 1, &options, &event.transfer));
            check_ok(far_transfer_post(event.transfer));
        } else {
            check_ok(far_queue_wait(market->queue, &event, 1, PATIENCE, &count));
            check(event.status == FAR_OK && !atomic_exchange(&market->seen[event.tag], true));
            check_ok(far_transfer_release(event.transfer));
        }
    }
}

static void each_event_reaches_one_of_many_threads(void)
{
    struct market *market = test_memory(1, sizeof *market);
    market->memory = fixture_buffer("alone", 4096);
    market->queue = further_queue(market->memory->owner);
    check(!is_readable(market->queue));
    test_threads(PRODUCERS + CONSUMERS, produce_or_consume, market);
    check(!is_readable(market->queue));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(events_come_oldest_first_with_their_tags),
        TEST(a_failure_is_an_event_too),
        TEST(the_descriptor_is_readable_exactly_while_there_are_events),
        TEST(a_transfer_has_one_event_at_most),
        TEST(a_wait_lasts_its_timeout),
        TEST(destroying_the_agent_wakes_every_waiter),
        TEST(events_outlast_the_agent_and_a_transfer_its_queue),
        TEST(each_event_reaches_one_of_many_threads),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
