/* Direct loads and stores, when the connection that they began on has ended. */
#include "backends/shm/link.h"
#include "core/link.h"
#include "core/peer.h"

#include "window/ranks.h"

#include "harness/census.h"

#include <string.h>
#include <sys/socket.h>
#include <unistd.h>

static bool is_direct(far_window *window, uint32_t target)
{
    far_window_info info = FAR_INIT(info);
    check_ok(far_window_describe(window, target, &info));
    return info.direct;
}

static void check_no_call_is_made(const rank *self, far_window *window)
{
    uint64_t one = 1;
    uint64_t before;
    far_agent_info first = FAR_INIT(first);
    far_agent_info last = FAR_INIT(last);
    check_ok(far_agent_describe(self->agent, &first));
    check_ok(far_window_lock(window, 1, FAR_LOCK_EXCLUSIVE));
    check_ok(far_window_fetch_and_op(window, &one, &before, FAR_UINT64, FAR_SUM, 1, 0));
    check_ok(far_window_unlock(window, 1));
    check_ok(far_agent_describe(self->agent, &last));
    check(last.transfers_done == first.transfers_done);
}

static void revoke_again_and_again(rank *self)
{
    enum { TURNS = 40 };
    void *memory;
    uint64_t word;
    far_window *window = NULL;
    unsigned mappings = 0;
    check_ok(far_window_allocate(self->world, 8, &memory, &window));
    /* The first revocation comes before the window's first use. */
    for (unsigned turn = 0; turn < TURNS; turn++) {
        ranks_revoke(self, 1, 0);
        if (self->number == 0) {
            check(!is_direct(window, 1));
            for (int i = 0; i < 2; i++)
                check(far_window_fetch_and_op(window, NULL, &word, FAR_UINT64, FAR_KEEP, 1, 0) >
                      FAR_PENDING);
        }
        ranks_readmit(self, 1, 0);
        if (self->number == 0) {
            await_direct(window, 1);
            check_no_call_is_made(self, window);
            if (turn == 2)
                mappings = census_mappings(getpid());
        }
    }
    check(self->number || census_mappings(getpid()) < mappings + TURNS / 2);
    check_ok(far_window_fence(window));
    check(self->number == 0 || *(uint64_t *)memory == TURNS);
    ranks_meet(self);
    if (self->number == 1)
        check_ok(far_window_release(window));
    ranks_meet(self);
    if (self->number == 0) {
        check(!is_direct(window, 1));
        check_ok(far_window_release(window));
    }
}

static void a_readmitted_rank_stores_directly_again(void)
{
    ranks_run(2, default_paths, revoke_again_and_again);
}

static void break_connection(const rank *self)
{
    far_peer *peer = NULL;
    check_ok(far_group_member(self->world, 1, NULL, &peer));
    for (size_t i = 0; i < FAR_COUNT(peer->links); i++) {
        const far_link *link = peer->links[i];
        if (!link || strcmp(link->backend->name, "local") != 0)
            continue;
        far_shm_endpoint *endpoint = &((far_shm_link *)link->context)->endpoint;
        far_read_lock(&endpoint->use);
        check(shutdown(endpoint->watch.descriptor, SHUT_RDWR) == 0);
        far_read_unlock(&endpoint->use);
    }
}

static void reconnect_again_and_again(rank *self)
{
    void *memory;
    uint64_t word;
    far_window *window = NULL;
    check_ok(far_window_allocate(self->world, 8, &memory, &window));
    for (unsigned turn = 0; self->number == 0 && turn < 4; turn++) {
        check_soon(far_window_fetch_and_op(window, NULL, &word, FAR_UINT64, FAR_KEEP, 1, 0) ==
                   FAR_OK);
        await_direct(window, 1);
        check_no_call_is_made(self, window);
        break_connection(self);
        check_soon(!is_direct(window, 1));
    }
    ranks_meet(self);
    check_ok(far_window_release(window));
}

static void a_rank_that_has_reconnected_stores_directly_again(void)
{
    ranks_run(2, default_paths, reconnect_again_and_again);
}

struct race {
    rank *self;
    far_window *window;
    atomic_bool over;
    _Atomic uint64_t confirmed;
    _Atomic uint64_t begun;
};

static void count_or_be_revoked(unsigned number, void *shared)
{
    struct race *race = shared;
    uint64_t one = 1;
    uint64_t before;
    while (number > 0 && !race->over) {
        race->begun++;
        if (far_window_fetch_and_op(race->window, &one, &before, FAR_UINT64, FAR_SUM, 1, 0) ==
            FAR_OK)
            race->confirmed++;
    }
    for (unsigned turn = 0; number == 0 && turn < test_rounds(12); turn++) {
        ranks_revoke(race->self, 1, 0);
        ranks_readmit(race->self, 1, 0);
        if (race->self->number == 0)
            check_soon(is_direct(race->window, 1));
    }
    race->over = true;
}

static void count_through_revocations(rank *self)
{
    void *memory;
    uint64_t count;
    struct race race = {.self = self};
    check_ok(far_window_allocate(self->world, 8, &memory, &race.window));
    test_threads(self->number == 0 ? 3 : 1, count_or_be_revoked, &race);
    check_ok(far_window_fetch_and_op(race.window, NULL, &count, FAR_UINT64, FAR_KEEP, 1, 0));
    check(self->number || (race.confirmed <= count && count <= race.begun));
    ranks_meet(self);
    check_ok(far_window_release(race.window));
}

static void threads_keep_counting_while_the_mapping_is_replaced(void)
{
    ranks_run(2, default_paths, count_through_revocations);
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_readmitted_rank_stores_directly_again),
        TEST(a_rank_that_has_reconnected_stores_directly_again),
        TEST(threads_keep_counting_while_the_mapping_is_replaced),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
