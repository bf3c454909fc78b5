/* Ranks in processes of their own, which die, stop and are revoked. */
#include "core/peer.h"

#include "window/ranks.h"

#include "harness/buffer.h"
#include "harness/census.h"

#include <pthread.h>
#include <signal.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { RANKS = 5, LENGTH = 1 << 16, GO_AHEAD = 0x60a4ead };

enum command_kind {
    ALLOCATE,
    GO_DIRECT,
    FENCE,
    LOCK,
    PUT,
    ADD,
    STOP_IN_A_PUT,
    STOP_IN_AN_ADD,
    JOIN_PUTTER,
    PEEK,
    RELEASE
};

struct command {
    enum command_kind command_kind;
    uint32_t target;
    far_group *world;
    uint64_t value;
};

/* In a rank's process. */
static far_window *window;
static void *memory;
static void *trap;
static pthread_t putter;

/* Stops the process in the midst of the copy that has run into the trap. */
static void stop_here(int signal)
{
    (void)signal;
    (void)mprotect(trap, LENGTH, PROT_READ);
    (void)raise(SIGSTOP);
}

/* Waits for the test's go-ahead, so that the command that started the operation is answered first.
 */
static void set_trap(void)
{
    struct sigaction action = {.sa_handler = stop_here, .sa_flags = (int)SA_RESETHAND};
    trap = mmap(NULL, LENGTH, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(trap != MAP_FAILED);
    memset(trap, 1, LENGTH);
    check(mprotect(trap, LENGTH, PROT_NONE) == 0 && sigaction(SIGSEGV, &action, NULL) == 0);
    check_soon(atomic_load((_Atomic uint32_t *)process_scratch(NULL)) == GO_AHEAD);
}

static void *put_from_a_trap(void *target)
{
    set_trap();
    check_ok(far_window_put(window, trap, LENGTH, (uint32_t)(uintptr_t)target, 0, NULL));
    return NULL;
}

static void *add_from_a_trap(void *target)
{
    uint64_t before;
    set_trap();
    check_status(far_window_fetch_and_op(window, trap, &before, FAR_UINT64, FAR_SUM,
                                         (uint32_t)(uintptr_t)target, 0),
                 FAR_ERR_UNKNOWN_OUTCOME);
    return NULL;
}

static far_status run_command(void *arguments)
{
    struct command *command = arguments;
    switch (command->command_kind) {
    case ALLOCATE:
        return far_window_allocate(command->world, LENGTH, &memory, &window);
    case GO_DIRECT:
        await_direct(window, command->target);
        return FAR_OK;
    case FENCE:
        return far_window_fence(window);
    case LOCK:
        return far_window_lock(window, command->target, FAR_LOCK_EXCLUSIVE);
    case PUT:
        FAR_TRY(far_window_put(window, &command->value, 8, command->target, 0, NULL));
        return far_window_flush(window, command->target);
    case ADD:
        return far_window_fetch_and_op(window, &command->value, &command->value, FAR_UINT64,
                                       FAR_SUM, command->target, 0);
    case STOP_IN_A_PUT:
        check(pthread_create(&putter, NULL, put_from_a_trap, far_pointer(command->target)) == 0);
        return FAR_OK;
    case STOP_IN_AN_ADD:
        check(pthread_create(&putter, NULL, add_from_a_trap, far_pointer(command->target)) == 0);
        return FAR_OK;
    case JOIN_PUTTER:
        check(pthread_join(putter, NULL) == 0);
        return FAR_OK;
    case PEEK:
        bytes_copy(&command->value, memory, sizeof command->value);
        return FAR_OK;
    default:
        FAR_TRY(far_window_release(window));
        return far_group_release(command->world);
    }
}

static far_status send_command(const member *self, enum command_kind command_kind, uint32_t target)
{
    struct command command = {command_kind, target, self->world, 2};
    return process_call(self->node->home, run_command, &command, sizeof command);
}

static uint64_t peek(const member *self)
{
    struct command command = {.command_kind = PEEK};
    check_ok(process_call(self->node->home, run_command, &command, sizeof command));
    return command.value;
}

static void allocate(unsigned number, void *members)
{
    check_ok(send_command((member *)members + number, ALLOCATE, 0));
}

static member *start(uint32_t size)
{
    member *members = members_start(size, test_data(), 0);
    test_threads(size, allocate, members);
    return members;
}

static void finish(const member *members, uint32_t size)
{
    for (uint32_t i = 0; i < size; i++)
        if (process_alive(members[i].node->home))
            check_ok(send_command(&members[i], RELEASE, 0));
}

static void check_lost(far_status status)
{
    check_that(status == FAR_ERR_PEER_LOST || status == FAR_ERR_UNKNOWN_OUTCOME, "it gave %s: %s",
               far_status_name(status), far_last_error());
}

/* ---- Death ---- */

static void fence_or_die(unsigned number, void *members)
{
    const member *self = (member *)members + number;
    if (number == 3) {
        test_sleep(250 * FAR_MILLISECOND);
        process_kill(self->node->home);
        return;
    }
    check_status(send_command(self, FENCE, 0), FAR_ERR_PEER_LOST);
    check_error(send_command(self, FENCE, 0), FAR_ERR_PEER_LOST, "earlier");
}

static void a_death_ends_a_fence(void)
{
    member *members = start(RANKS);
    test_threads(RANKS, fence_or_die, members);
    check_ok(send_command(&members[0], PUT, 1));
    check(peek(&members[1]) == 2);
    finish(members, RANKS);
}

/* Each waits for the rank one after its own, and then two after. Rank 3 never begins the fence.
 * Rank 0 hears of the death from rank 2 alone, and never begins to make the window. */
static void a_death_ends_the_wait_for_a_rank_that_has_met_it_elsewhere(void)
{
    member *members = start(7);
    process_kill(members[4].node->home);
    check_lost(send_command(&members[3], PUT, 4));
    check_error(send_command(&members[2], FENCE, 0), FAR_ERR_PEER_LOST, "rank 4");
    check_error(send_command(&members[1], FENCE, 0), FAR_ERR_PEER_LOST, "rank 4");
    check_error(send_command(&members[0], FENCE, 0), FAR_ERR_PEER_LOST, "given up");
    check_error(send_command(&members[6], ALLOCATE, 0), FAR_ERR_PEER_LOST, "rank 4");
    finish(members, 7);
}

static void come_late_with_suspicions(rank *self)
{
    for (uint32_t i = 0; self->number == 1 && i < self->size; i++) {
        far_peer *peer = NULL;
        check_ok(far_group_member(self->world, i, NULL, &peer));
        atomic_store(&peer->suspected, true);
        test_sleep(200 * FAR_MILLISECOND);
    }
    check_ok(far_group_allgather(self->world, NULL, NULL, 0));
}

static void suspecting_living_ranks_fails_nothing(void)
{
    ranks_run(3, default_paths, come_late_with_suspicions);
}

static void lock_or_die(unsigned number, void *members)
{
    const member *self = (member *)members + number;
    if (number == 2) {
        test_sleep(250 * FAR_MILLISECOND);
        process_kill(self->node->home);
        return;
    }
    check_error(send_command(self, LOCK, 0), FAR_ERR_PEER_LOST, "rank 2 holds the lock");
}

static void a_death_with_a_lock_fails_those_who_wait(void)
{
    member *members = start(3);
    if (!*(const char *)test_data())
        check_ok(send_command(&members[2], GO_DIRECT, 0));
    check_ok(send_command(&members[2], LOCK, 0));
    test_threads(3, lock_or_die, members);
    check_lost(send_command(&members[0], LOCK, 2));
    check_ok(send_command(&members[0], LOCK, 1));
    finish(members, 3);
}

static void operations_on_a_dead_rank_fail(void)
{
    member *members = start(2);
    if (!strstr(test_data(), "tcp"))
        check_ok(send_command(&members[0], GO_DIRECT, 1));
    check_ok(send_command(&members[0], ADD, 1));
    process_kill(members[1].node->home);
    check_lost(send_command(&members[0], PUT, 1));
    check_lost(send_command(&members[0], ADD, 1));
    check_ok(send_command(&members[0], ADD, 0));
    finish(members, 2);
}

static void an_atomic_on_a_stopped_rank_happens_at_most_once(void)
{
    member *members = start(2);
    check_ok(send_command(&members[0], ADD, 1));
    process_stop(members[1].node->home);
    far_status status = send_command(&members[0], ADD, 1);
    check(status == FAR_ERR_TIMEOUT || status == FAR_ERR_UNKNOWN_OUTCOME);
    process_resume(members[1].node->home);
    check_soon(send_command(&members[0], LOCK, 1) == FAR_OK);
    uint64_t counter = peek(&members[1]);
    check(counter == 2 || (counter == 4 && status == FAR_ERR_UNKNOWN_OUTCOME));
    finish(members, 2);
}

static void get_among_failing_puts(rank *self)
{
    uint64_t exposed = 0;
    uint64_t word = 0;
    uint64_t got = 0;
    far_window *gone = NULL;
    check_ok(far_window_create(self->world, &exposed, sizeof exposed, &gone));
    if (self->number == 1)
        check_ok(far_window_release(gone));
    ranks_meet(self);
    if (self->number == 1)
        return;
    check_ok(far_window_put(gone, &word, sizeof word, 1, 0, NULL));
    check_ok(far_window_get(gone, &got, sizeof got, 1, 0, NULL));
    for (int i = 0; i < 1000; i++) /* more than a thread may have in flight */
        check_ok(far_window_put(gone, &word, sizeof word, 1, 0, NULL));
    check_status(far_window_flush_local(gone, 1), FAR_ERR_STALE);
    check_status(far_window_flush(gone, 1), FAR_ERR_STALE);
    check_ok(far_window_release(gone));
}

static void a_failed_put_does_not_hide_a_failed_get(void)
{
    ranks_run(2, default_paths, get_among_failing_puts);
}

/* ---- Direct stores ---- */

static void a_stopped_rank_can_be_stored_to_and_a_released_one_cannot(void)
{
    member *members = start(2);
    check_ok(send_command(&members[0], GO_DIRECT, 1));
    process_stop(members[1].node->home);
    check_ok(send_command(&members[0], ADD, 1));
    process_resume(members[1].node->home);
    check(peek(&members[1]) == 2);
    check_ok(send_command(&members[1], RELEASE, 0));
    check_status(send_command(&members[0], PUT, 1), FAR_ERR_STALE);
    check_status(send_command(&members[0], ADD, 1), FAR_ERR_STALE);
    finish(members, 1);
}

static void write_to_own_constants(rank *self)
{
    uint64_t word = 1;
    far_window *own = NULL;
    void *constants = mmap(NULL, LENGTH, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    check(constants != MAP_FAILED);
    check_ok(far_window_create(self->world, constants, LENGTH, &own));
    check_ok(far_window_put(own, &word, sizeof word, 0, 0, NULL));
    check_status(far_window_flush(own, 0), FAR_ERR_PERMISSION);
    check_status(far_window_swap(own, &word, &word, FAR_UINT64, 0, 0), FAR_ERR_PERMISSION);
    check_ok(far_window_get(own, &word, sizeof word, 0, 0, NULL));
    check_status(far_window_free(own), FAR_ERR_PERMISSION);
    check(word == 0 && munmap(constants, LENGTH) == 0);
}

static void read_only_memory_refuses_its_own_rank_too(void)
{
    ranks_run(1, default_paths, write_to_own_constants);
}

static member *stop_in(enum command_kind command_kind)
{
    if (TEST_TSAN)
        skip_because("ThreadSanitizer holds signals back in memmove");
    member *members = start(2);
    check_ok(send_command(&members[0], GO_DIRECT, 1));
    check_ok(send_command(&members[0], command_kind, 1));
    atomic_store((_Atomic uint32_t *)process_scratch(members[0].node->home), GO_AHEAD);
    check_soon(census_is_stopped(process_id(members[0].node->home)));
    process_stop(members[0].node->home); /* so that the harness knows */
    return members;
}

static void an_atomic_that_a_release_overtakes_is_not_done(void)
{
    member *members = stop_in(STOP_IN_AN_ADD);
    check_ok(send_command(&members[1], RELEASE, 0));
    process_resume(members[0].node->home);
    check_ok(send_command(&members[0], JOIN_PUTTER, 0));
    finish(members, 1);
}

static member *stop_in_a_store(void)
{
    member *members = stop_in(STOP_IN_A_PUT);
    check_error(node_revoke(members[1].node, "rank0"), FAR_ERR_BUSY, "in the midst");
    check_status(node_revoke(members[1].node, "rank0"), FAR_ERR_BUSY);
    return members;
}

static void revoking_is_busy_until_a_store_has_ended(void)
{
    member *members = stop_in_a_store();
    process_resume(members[0].node->home);
    check_soon(node_revoke(members[1].node, "rank0") == FAR_OK);
    uint64_t settled = peek(&members[1]);
    check(settled == 0x0101010101010101);
    check_status(send_command(&members[0], PUT, 1), FAR_ERR_REVOKED);
    check_status(send_command(&members[0], ADD, 1), FAR_ERR_REVOKED);
    check(peek(&members[1]) == settled);
    check_ok(send_command(&members[0], JOIN_PUTTER, 0));
    finish(members, 2);
}

static void revoking_is_busy_until_the_storing_rank_has_died(void)
{
    member *members = stop_in_a_store();
    process_kill(members[0].node->home);
    check_ok(node_revoke(members[1].node, "rank0"));
    finish(members, 2);
}

#define ON(path, function, options)                                                                \
    {                                                                                              \
        path "/" #function, function, options                                                      \
    }

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        ON("local", a_death_ends_a_fence, ""),
        ON("tcp", a_death_ends_a_fence, "paths=tcp"),
        ON("local", a_death_ends_the_wait_for_a_rank_that_has_met_it_elsewhere, ""),
        ON("tcp", a_death_ends_the_wait_for_a_rank_that_has_met_it_elsewhere, "paths=tcp"),
        ON("local", suspecting_living_ranks_fails_nothing, ""),
        ON("local", a_death_with_a_lock_fails_those_who_wait, ""),
        ON("ring", a_death_with_a_lock_fails_those_who_wait, "paths=ring"),
        ON("tcp", a_death_with_a_lock_fails_those_who_wait, "paths=tcp"),
        ON("local", operations_on_a_dead_rank_fail, ""),
        ON("tcp", operations_on_a_dead_rank_fail, "paths=tcp"),
        ON("ring", an_atomic_on_a_stopped_rank_happens_at_most_once, "paths=ring timeout=1s"),
        ON("tcp", an_atomic_on_a_stopped_rank_happens_at_most_once, "paths=tcp timeout=1s"),
        ON("local", a_failed_put_does_not_hide_a_failed_get, ""),
        ON("local", a_stopped_rank_can_be_stored_to_and_a_released_one_cannot, ""),
        ON("local", read_only_memory_refuses_its_own_rank_too, ""),
        ON("local", an_atomic_that_a_release_overtakes_is_not_done, ""),
        ON("local", revoking_is_busy_until_a_store_has_ended, ""),
        ON("local", revoking_is_busy_until_the_storing_rank_has_died, ""),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
