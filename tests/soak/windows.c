/* A round of windows. The ranks of a group count, put, get, lock and fence while they are stopped
 * and resumed and links come and go. That must cause no error, except that a lost link may take the
 * result of an atomic with it. Then one is killed, and the others must notice. */
#include "soak.h"

#include "harness/gathering.h"

#include <farcopy/window.h>

#include <stdlib.h>

enum { THREADS = 2, WINDOWS = 2, PIECE_BYTES = 64 * 1024 };

/* Each rank's part of a window. */
struct part {
    _Atomic uint64_t counter; /* changed by atomics */
    uint64_t guarded;         /* changed by get and put under the lock */
    uint8_t pieces[MEMBERS * THREADS][PIECE_BYTES];
};

struct tally {
    _Atomic uint64_t begun;
    _Atomic uint64_t confirmed;
    _Atomic uint64_t unknown;
    _Atomic uint64_t guarded;
    atomic_uint inside; /* of the lock */
};

struct window_board {
    gathering gathering;
    _Atomic uint64_t ready;
    atomic_bool killing;
    _Atomic uint64_t finished;
    _Atomic uint64_t fences[MEMBERS]; /* that each has begun */
    _Atomic uint64_t deeds[MEMBERS * (THREADS + 1)];
    struct tally tallies[WINDOWS][MEMBERS];
};

/* A process has one rank. */
static struct rank {
    unsigned number;
    uint64_t seed;
    wiring wiring;
    struct window_board *board;
    far_agent *agent;
    far_window *windows[WINDOWS];
    struct part *parts[WINDOWS];
    pthread_t crew;
} self;

struct worker {
    unsigned piece;
    uint64_t seen[WINDOWS][MEMBERS]; /* the counter is at least this */
    uint8_t models[WINDOWS][MEMBERS][PIECE_BYTES];
    uint8_t found[PIECE_BYTES];
};

static far_status count(struct worker *worker, unsigned which, uint32_t target)
{
    struct tally *tally = &self.board->tallies[which][target];
    uint64_t one = 1;
    uint64_t before;
    tally->begun++;
    far_status status = far_window_fetch_and_op(self.windows[which], &one, &before, FAR_UINT64,
                                                FAR_SUM, target, offsetof(struct part, counter));
    if (status == FAR_ERR_UNKNOWN_OUTCOME && are_apart(self.wiring, self.number, target)) {
        tally->unknown++;
        return FAR_OK;
    }
    FAR_TRY(status);
    check(before >= worker->seen[which][target] && before < tally->begun);
    worker->seen[which][target] = before + 1;
    tally->confirmed++;
    return FAR_OK;
}

static far_status put_and_get(struct worker *worker, unsigned which, uint32_t target)
{
    far_window *window = self.windows[which];
    uint8_t *model = worker->models[which][target];
    uint64_t base = offsetof(struct part, pieces) + worker->piece * (uint64_t)PIECE_BYTES;
    uint64_t length = test_magnitude(1, PIECE_BYTES);
    uint64_t offset = test_between(0, PIECE_BYTES - length);
    test_random_bytes(model + offset, length);
    FAR_TRY(far_window_put(window, model + offset, length, target, base + offset, NULL));
    FAR_TRY(far_window_flush(window, target));
    FAR_TRY(far_window_get(window, worker->found, PIECE_BYTES, target, base, NULL));
    FAR_TRY(far_window_flush_local(window, target));
    check(bytes_differ_at(worker->found, model, PIECE_BYTES) == PIECE_BYTES);
    return FAR_OK;
}

static far_status change_guarded(far_window *window, uint32_t target, struct tally *tally)
{
    uint64_t value;
    FAR_TRY(far_window_get(window, &value, 8, target, offsetof(struct part, guarded), NULL));
    FAR_TRY(far_window_flush(window, target));
    check(value == tally->guarded || self.board->killing);
    value = ++tally->guarded;
    FAR_TRY(far_window_put(window, &value, 8, target, offsetof(struct part, guarded), NULL));
    return far_window_flush(window, target);
}

static far_status take_the_lock(unsigned which, uint32_t target)
{
    struct tally *tally = &self.board->tallies[which][target];
    FAR_TRY(far_window_lock(self.windows[which], target, FAR_LOCK_EXCLUSIVE));
    check_that(tally->inside++ == 0, "two hold one exclusive lock");
    far_status status = change_guarded(self.windows[which], target, tally);
    tally->inside--;
    far_status unlocked = far_window_unlock(self.windows[which], target);
    return status == FAR_OK ? unlocked : status;
}

static far_status fence(void)
{
    uint64_t number = ++self.board->fences[self.number];
    FAR_TRY(far_window_fence(self.windows[number % WINDOWS]));
    for (unsigned i = 0; i < MEMBERS; i++)
        check_that(self.board->fences[i] >= number, "a fence did not wait for rank %u", i);
    test_sleep(test_magnitude(1, 10 * FAR_MILLISECOND));
    return FAR_OK;
}

static far_status operate(unsigned number)
{
    static struct worker workers[THREADS];
    struct worker *worker = &workers[number];
    worker->piece = self.number * THREADS + number;
    unsigned which = (unsigned)test_between(0, WINDOWS - 1);
    uint32_t target = (uint32_t)test_between(0, MEMBERS - 1);
    uint64_t deed = test_between(0, 9);
    if (deed == 0)
        return take_the_lock(which, target);
    return deed % 2 ? count(worker, which, target) : put_and_get(worker, which, target);
}

/* One thread more than THREADS makes the fences. */
static void work(unsigned number, void *unused)
{
    far_status status = FAR_OK;
    (void)unused;
    test_seed_thread(self.seed + number);
    while (status == FAR_OK) {
        status = number < THREADS ? operate(number) : fence();
        self.board->deeds[self.number * (THREADS + 1) + number]++;
    }
    check_that(self.board->killing &&
                   (status == FAR_ERR_PEER_LOST || status == FAR_ERR_UNKNOWN_OUTCOME),
               "an operation gave '%s': %s", far_status_name(status), far_last_error());
}

static int gather(void *unused, const void *own, void *all, size_t length)
{
    (void)unused;
    return gathering_join(&self.board->gathering, self.number, MEMBERS, own, all, length);
}

static void *run_rank(void *unused)
{
    static struct part own;
    far_group *group;
    void *allocated;
    check_ok(far_group_create(self.agent, self.number, MEMBERS, gather, NULL, NULL, &group));
    check_ok(far_window_allocate(group, sizeof own, &allocated, &self.windows[0]));
    check_ok(far_window_create(group, &own, sizeof own, &self.windows[1]));
    check_ok(far_group_release(group));
    self.parts[0] = allocated;
    self.parts[1] = &own;
    self.board->ready++;
    test_threads(THREADS + 1, work, unused);
    self.board->finished++;
    return NULL;
}

static far_status rank_join(void *argument)
{
    static const char *const paths[] = {"mapped,cma,ring,tcp", "ring,tcp", "tcp"};
    self = *(const struct rank *)argument;
    self.board = board_open(sizeof *self.board);
    far_agent_options options = {sizeof options, .paths = paths[self.seed % FAR_COUNT(paths)],
                                 .log = getenv("FARCOPY_LOG") ? NULL : "error"};
    if (self.wiring == LINKS && self.number == LONER)
        options.paths = "tcp";
    if (self.wiring == CARDS)
        options.paths = "rdma,tcp";
    check_ok(far_agent_create(NULL, &options, &self.agent));
    check(pthread_create(&self.crew, NULL, run_rank, NULL) == 0);
    return FAR_OK;
}

/* Every atomic happened once if it was confirmed, and otherwise once at most. */
static far_status rank_leave(void *unused)
{
    (void)unused;
    check(pthread_join(self.crew, NULL) == 0);
    for (unsigned which = 0; which < WINDOWS; which++) {
        const struct tally *tally = &self.board->tallies[which][self.number];
        uint64_t counter = self.parts[which]->counter;
        check(tally->confirmed <= counter && counter <= tally->begun);
        check_ok(far_window_release(self.windows[which]));
    }
    return far_agent_destroy(self.agent);
}

static void await_count(process **homes, const _Atomic uint64_t *count, uint64_t least,
                        const char *what)
{
    for (uint64_t until = far_now() + PATIENCE; *count < least;) {
        check_that(far_now() < until, "%s stay at %" PRIu64, what, (uint64_t)*count);
        for (unsigned i = 0; i < MEMBERS; i++)
            if (process_alive(homes[i]))
                check_alive(homes[i]);
        test_sleep(FAR_MILLISECOND);
    }
}

void windows_round(network *hosts, uint64_t duration)
{
    struct window_board *shared = board_create(sizeof *shared);
    process *homes[MEMBERS];
    for (unsigned i = 0; i < MEMBERS; i++) {
        struct rank joining = {.number = i, .seed = test_random(), .wiring = network_wiring(hosts)};
        homes[i] = network_start(hosts, i);
        check_ok(process_call(homes[i], rank_join, &joining, sizeof joining));
    }
    await_count(homes, &shared->ready, MEMBERS, "the ranks that are ready");
    if (network_wiring(hosts) == CARDS)
        check_soon(cards_bytes() > 0);
    for (uint64_t until = far_now() + duration; far_now() < until;) {
        process *victim = homes[test_between(0, MEMBERS - 1)];
        network_disturb(hosts);
        test_sleep(test_between(0, (hosts ? 400 : 100) * FAR_MILLISECOND));
        check_alive(victim);
        process_stop(victim);
        network_disturb(hosts);
        test_sleep(test_magnitude(FAR_MILLISECOND, FAR_SECOND / 2));
        process_resume(victim);
    }
    network_mend(hosts);
    for (size_t i = 0; i < FAR_COUNT(shared->deeds); i++)
        await_count(homes, &shared->deeds[i], shared->deeds[i] + 10, "a thread's operations");

    process *victim = homes[test_between(0, MEMBERS - 1)];
    check_alive(victim);
    shared->killing = true;
    process_kill(victim);
    await_count(homes, &shared->finished, MEMBERS - 1, "the ranks that have noticed the death");
    uint64_t atomics = 0;
    uint64_t unknown = 0;
    uint64_t locks = 0;
    for (unsigned i = 0; i < MEMBERS; i++) {
        if (homes[i] != victim)
            check_ok(process_call(homes[i], rank_leave, NULL, 0));
        for (unsigned which = 0; which < WINDOWS; which++) {
            atomics += shared->tallies[which][i].confirmed;
            unknown += shared->tallies[which][i].unknown;
            locks += shared->tallies[which][i].guarded;
        }
    }
    check(atomics > 0);
    print_message("%" PRIu64 " atomics, %" PRIu64 " more of unknown outcome, %" PRIu64
                  " locks and %" PRIu64 " fences, none wrong\n",
                  atomics, unknown, locks, (uint64_t)shared->fences[0]);
}
