/* Races that are too brief to hit by chance, which these tests hold open through the core. */
#include "core/agent.h"
#include "core/link.h"
#include "window/window.h"

#include "window/ranks.h"

#include <string.h>

/* A link blocks new transfers while a write whose outcome is unknown may still land. */
static void put_while_blocked(rank *self)
{
    static _Atomic uint64_t *words[2];
    far_window *window = NULL;
    check_ok(
        far_window_allocate(self->world, sizeof(uint64_t), (void **)&words[self->number], &window));
    ranks_meet(self);
    if (self->number == 0) {
        uint64_t word = 7;
        far_peer *peer = NULL;
        far_link *link = NULL;
        await_direct(window, 1);
        check_ok(far_peer_find(self->agent, "rank1", &peer));
        check_ok(far_link_get(peer, 0, &link));
        far_link_block_transfers(link);
        check_ok(far_window_put(window, &word, sizeof word, 1, 0, NULL));
        test_sleep(20 * FAR_MILLISECOND);
        uint64_t meanwhile = *words[1];
        far_link_unblock_transfers(link);
        check_ok(far_window_flush(window, 1));
        check(meanwhile == 0 && *words[1] == word);
    }
    check_ok(far_window_free(window));
}

static void a_direct_store_waits_behind_a_write_whose_outcome_is_unknown(void)
{
    ranks_run(2, default_paths, put_while_blocked);
}

struct ending {
    node *owner;
    far_agent *agent;
    far_window *window;
    far_region *region;
    atomic_uint closings;
};

static int gather_alone(void *context, const void *own, void *all, size_t length)
{
    (void)context;
    memcpy(all, own, length);
    return 0;
}

static struct ending *counted;
static far_backend first_backend;

static void count_closing(void *state, far_region *region)
{
    test_sleep(20 * FAR_MILLISECOND);
    counted->closings += region == counted->region;
    first_backend.region_close(state, region);
}

/* The region has an active access until both the agent and the window wait for it. */
static void end_together(unsigned number, void *shared)
{
    struct ending *ending = shared;
    if (number == 0) {
        node_destroy(ending->owner);
    } else if (number == 1) {
        check_soon(far_gate_closed(&ending->region->gate));
        check_ok(far_window_release(ending->window));
        check(ending->closings == 1); /* or its memory could not be freed */
    } else {
        check_soon(far_gate_closed(&ending->region->gate) && atomic_load(&ending->agent->open));
        far_region_leave(ending->region);
    }
}

static void a_window_that_is_released_while_its_agent_ends_closes_its_region_once(void)
{
    static uint64_t word;
    struct ending ending = {.owner = node_start(NULL, "alone", NULL)};
    far_group *group = NULL;
    ending.agent = ending.owner->agent;
    check_ok(far_group_create(ending.agent, 0, 1, gather_alone, NULL, NULL, &group));
    check_ok(far_window_create(group, &word, sizeof word, &ending.window));
    ending.region = ending.window->region;
    static far_backend counting;
    counting = first_backend = *ending.agent->backends.slots[0].table;
    counting.region_close = count_closing;
    ending.agent->backends.slots[0].table = &counting;
    counted = &ending;
    check_ok(far_region_enter(ending.region));
    test_threads(3, end_together, &ending);
    check(ending.closings == 1);
    check_ok(far_group_release(group));
}

/* A window's call is held up in the midst of registering, while the agent is destroyed. */
static struct {
    node *owner;
    far_window *window;
    far_status (*call)(void);
    const far_backend *backend;
    atomic_bool registering;
    bool outlasted; /* the closing of the agent's regions */
    uint8_t attached[64 * FAR_KIB];
    uint8_t other[64 * FAR_KIB];
} late;

static far_status open_region_slowly(void *state, far_region *region)
{
    const far_agent *agent = region->agent;
    late.registering = true;
    check_soon(far_gate_closed(&agent->self->gate));
    test_sleep(50 * FAR_MILLISECOND);
    late.outlasted = far_gate_closed(&agent->open);
    return late.outlasted ? FAR_ERR_CLOSED : late.backend->region_open(state, region);
}

static void call_or_destroy(unsigned number, void *unused)
{
    (void)unused;
    if (number == 0) {
        (void)late.call();
        return;
    }
    check_soon(late.registering);
    node_destroy(late.owner);
}

static void destroy_during(far_status (*call)(void))
{
    static far_backend slow;
    far_group *group = NULL;
    late.owner = node_start(NULL, "alone", NULL);
    late.call = call;
    late.registering = false;
    check_ok(far_group_create(late.owner->agent, 0, 1, gather_alone, NULL, NULL, &group));
    check_ok(far_window_create_dynamic(group, &late.window));
    check_ok(far_window_attach(late.window, late.attached, sizeof late.attached));

    far_backend_slot *slot = &late.owner->agent->backends.slots[0];
    late.backend = slot->table;
    slow = *slot->table;
    slow.region_open = open_region_slowly;
    slot->table = &slow;
    test_threads(2, call_or_destroy, NULL);
    check_ok(far_window_release(late.window));
    check_ok(far_group_release(group));
    check(!late.outlasted);
}

static far_status attach_other(void)
{
    return far_window_attach(late.window, late.other, sizeof late.other);
}

static far_status put_other(void)
{
    return far_window_put(late.window, late.other, sizeof late.other, 0, (uintptr_t)late.attached,
                          NULL);
}

static void an_agent_that_ends_waits_for_an_attach(void)
{
    destroy_during(attach_other);
}

static void an_agent_that_ends_waits_for_a_put_to_register_its_origin(void)
{
    destroy_during(put_other);
}

static far_status ask_as_another_thread(far_window *window, far_rma_opcode opcode)
{
    uint64_t blocker[2];
    far_rma_call call = {
        .header = {opcode, FAR_LOCK_SHARED, .words = {window->collective.id, 1000}},
        .reply = blocker,
        .reply_length = opcode == FAR_RMA_LOCK ? sizeof blocker : 0};
    return far_rma_call_run(window->group->members[0].peer, &call);
}

/* The other thread's lock is granted, but the thread times out first and withdraws its ticket. */
static void an_unlock_spares_the_ticket_of_a_thread_that_still_asks(void)
{
    const far_group_options options = {.size = sizeof options, .timeout = 50 * FAR_MILLISECOND};
    far_agent *agent = node_start(NULL, "alone", NULL)->agent;
    far_group *group = NULL;
    far_window *window = NULL;
    check_ok(far_group_create(agent, 0, 1, gather_alone, NULL, &options, &group));
    check_ok(far_window_create(group, NULL, 0, &window));
    check_ok(ask_as_another_thread(window, FAR_RMA_LOCK));
    check_ok(far_window_lock(window, 0, FAR_LOCK_SHARED));
    check_ok(far_window_unlock(window, 0));
    (void)ask_as_another_thread(window, FAR_RMA_UNLOCK);
    check_ok(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE));
    check_ok(far_window_release(window));
    check_ok(far_group_release(group));
}

/* Interrupts the wait, and blocks all later calls on the link. */
static int cut_off(void *link)
{
    far_link **once = link;
    if (!*once)
        return 0;
    far_link_block_transfers(*once);
    *once = NULL;
    return 1;
}

static void fail_to_leave_the_queue(rank *self)
{
    far_link *to_cut = NULL;
    far_group_options options = {
        .size = sizeof options, .timeout = PATIENCE, .interrupted = cut_off, .context = &to_cut};
    far_group *group = NULL;
    far_window *window = NULL;
    check_ok(far_group_create(self->agent, self->number, self->size, ranks_allgather, self,
                              &options, &group));
    check_ok(far_window_create(group, NULL, 0, &window));
    if (self->number == 0)
        check_ok(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE));
    ranks_meet(self);
    if (self->number == 1) {
        far_link *link = NULL;
        check_ok(far_link_get(group->members[0].peer, 0, &link));
        to_cut = link;
        check_status(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE), FAR_ERR_CANCELLED);
        far_link_unblock_transfers(link);
    }
    ranks_meet(self);
    bool locks = self->number == self->size - 1;
    if (locks)
        check_ok(far_window_lock(window, 0, FAR_LOCK_EXCLUSIVE));
    if (locks || self->number == 0)
        check_ok(far_window_unlock(window, 0));
    check_ok(far_window_free(window));
    check_ok(far_group_release(group));
}

static void a_rank_does_not_wait_behind_a_ticket_that_it_failed_to_withdraw(void)
{
    ranks_run(2, (const char *const[]){"timeout=1s", NULL}, fail_to_leave_the_queue);
}

static void no_rank_waits_behind_anothers_ticket_that_was_given_up(void)
{
    ranks_run(3, (const char *const[]){"timeout=1s", NULL}, fail_to_leave_the_queue);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_direct_store_waits_behind_a_write_whose_outcome_is_unknown),
        TEST(a_window_that_is_released_while_its_agent_ends_closes_its_region_once),
        TEST(an_agent_that_ends_waits_for_an_attach),
        TEST(an_agent_that_ends_waits_for_a_put_to_register_its_origin),
        TEST(an_unlock_spares_the_ticket_of_a_thread_that_still_asks),
        TEST(a_rank_does_not_wait_behind_a_ticket_that_it_failed_to_withdraw),
        TEST(no_rank_waits_behind_anothers_ticket_that_was_given_up),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
