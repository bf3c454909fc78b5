/* A round of weights. Two ranks publish version after version, and three subscribers pull, relay
 * and scribble on what they got, while all are stopped and resumed, and all but the directory are
 * killed and restarted. A pull gives a whole version, or fails and tells the truth about its
 * tensors. */
#include "soak.h"

#include <farcopy/weights.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { RANKS = 2, READERS = 3, SIDE = 1024, HALF = SIDE / 2 };

struct weights_board {
    char address[32];
    _Atomic uint64_t version; /* that the ranks are to publish */
    atomic_bool ending;
    _Atomic uint64_t pulled[READERS]; /* the last version */
    _Atomic uint64_t whole;
    _Atomic uint64_t failed;
    _Atomic uint64_t relayed; /* bytes */
};

/* The first RANKS have rows, and the others the right half of the columns. */
static struct role {
    unsigned number;
    uint64_t seed;
    struct weights_board *board;
    far_publisher *publisher;
    far_subscriber *subscriber;
    pthread_t thread;
} self;

static uint32_t items[SIDE * HALF];

static uint32_t item_of(uint64_t version, size_t row, size_t column)
{
    return (uint32_t)(version << 20 | row << 10 | column);
}

static void *train(void *unused)
{
    test_seed_thread(self.seed);
    for (uint64_t version = 0; !self.board->ending; test_sleep(FAR_MILLISECOND)) {
        if (version == self.board->version)
            continue;
        version = self.board->version;
        check_ok(far_publisher_retract(self.publisher, test_magnitude(1, FAR_SECOND)));
        for (size_t i = 0; i < FAR_COUNT(items); i++)
            items[i] = item_of(version, self.number * HALF + i / SIDE, i % SIDE);
        check_ok(far_publisher_publish(self.publisher, version));
    }
    return unused;
}

static void pull_once(uint64_t timeout)
{
    static uint32_t before[FAR_COUNT(items)];
    uint64_t version = 0;
    far_subscriber_info info = FAR_INIT(info);
    memcpy(before, items, sizeof items);
    far_status status = far_subscriber_pull(self.subscriber, 0, timeout, &version);
    check_that(status == FAR_OK || status == FAR_ERR_STALE || status == FAR_ERR_TIMEOUT ||
                   status == FAR_ERR_PEER_LOST,
               "a pull gave '%s': %s", far_status_name(status), far_last_error());
    check_ok(far_subscriber_describe(self.subscriber, &info));
    self.board->relayed += info.bytes_from_relays;
    if (status != FAR_OK) {
        check(info.changed ? !info.has_version : memcmp(before, items, sizeof items) == 0);
        self.board->failed++;
        return;
    }
    for (size_t i = 0; i < FAR_COUNT(items); i++)
        check_that(items[i] == item_of(version, i / HALF, HALF + i % HALF),
                   "item %zu of version %" PRIu64 " is 0x%" PRIx32, i, version, items[i]);
    self.board->whole++;
    self.board->pulled[self.number - RANKS] = version;
}

/* ThreadSanitizer would report the scribbling, which races with readers on purpose. */
static void *pull(void *unused)
{
    test_seed_thread(self.seed);
    for (unsigned pulls = 0; !self.board->ending; pulls++) {
        pull_once(pulls % 2 ? 5 * FAR_SECOND : test_magnitude(1, FAR_SECOND));
        if (!TEST_TSAN && test_between(0, 1))
            items[test_between(0, FAR_COUNT(items) - 1)] ^= 1;
        test_sleep(test_magnitude(1, 100 * FAR_MILLISECOND));
    }
    return unused;
}

static far_status role_join(void *argument)
{
    self = *(const struct role *)argument;
    self.board = board_open(sizeof *self.board);
    bool trains = self.number < RANKS;
    far_shard shard = {sizeof shard,
                       "w",
                       "uint32",
                       sizeof *items,
                       2,
                       items,
                       .shape = trains ? (uint64_t[]){HALF, SIDE} : (uint64_t[]){SIDE, HALF},
                       .global_shape = (uint64_t[]){SIDE, SIDE},
                       .offset =
                           trains ? (uint64_t[]){self.number * HALF, 0} : (uint64_t[]){0, HALF}};
    far_agent_options agent = {sizeof agent, .paths = self.seed % 4 ? "tcp" : NULL,
                               .log = getenv("FARCOPY_LOG") ? NULL : "error"};
    far_weights_options options = {sizeof options,           &agent, "chaos",
                                   trains ? self.number : 0, RANKS,  .relay = FAR_RELAY_SAFE};
    const char *address = self.number ? self.board->address : "127.0.0.1:0";
    check_ok(trains ? far_publisher_create(address, &shard, 1, &options, &self.publisher)
                    : far_subscriber_create(address, &shard, 1, &options, &self.subscriber));
    if (!self.number) {
        uint32_t port = 0;
        check_ok(far_publisher_port(self.publisher, &port));
        (void)snprintf(self.board->address, sizeof self.board->address, "127.0.0.1:%" PRIu32, port);
    }
    check(pthread_create(&self.thread, NULL, trains ? train : pull, NULL) == 0);
    return FAR_OK;
}

static far_status role_leave(void *unused)
{
    (void)unused;
    check(pthread_join(self.thread, NULL) == 0);
    return self.publisher ? far_publisher_destroy(self.publisher)
                          : far_subscriber_destroy(self.subscriber);
}

static process *start_role(unsigned number)
{
    process *home = process_start(NULL);
    struct role joining = {.number = number, .seed = test_random()};
    check_ok(process_call(home, role_join, &joining, sizeof joining));
    return home;
}

static bool all_have_the_version(process **homes, struct weights_board *shared)
{
    bool have = true;
    for (unsigned i = 0; i < RANKS + READERS; i++) {
        check_alive(homes[i]);
        have &= i < RANKS || shared->pulled[i - RANKS] == shared->version;
    }
    return have;
}

void weights_round(network *hosts, uint64_t duration)
{
    (void)hosts;
    struct weights_board *shared = board_create(sizeof *shared);
    process *homes[RANKS + READERS];
    shared->version = 1;
    for (unsigned i = 0; i < FAR_COUNT(homes); i++)
        homes[i] = start_role(i);
    for (uint64_t until = far_now() + duration; far_now() < until;) {
        test_sleep(test_between(0, 100 * FAR_MILLISECOND));
        unsigned victim = (unsigned)test_between(0, FAR_COUNT(homes) - 1);
        check_alive(homes[victim]);
        process_stop(homes[victim]);
        shared->version += test_between(0, 1);
        test_sleep(test_magnitude(FAR_MILLISECOND, FAR_SECOND / 2));
        if (victim && !test_between(0, 5)) {
            process_kill(homes[victim]);
            homes[victim] = start_role(victim);
        } else {
            process_resume(homes[victim]);
        }
    }
    shared->version++;
    check_soon(all_have_the_version(homes, shared));
    shared->ending = true;
    for (unsigned i = FAR_COUNT(homes); i-- > 0;)
        check_ok(process_call(homes[i], role_leave, NULL, 0));
    print_message("%" PRIu64 " versions, %" PRIu64 " whole pulls, %" PRIu64 " that failed, %" PRIu64
                  " MiB from relays, none wrong\n",
                  (uint64_t)shared->version, (uint64_t)shared->whole, (uint64_t)shared->failed,
                  shared->relayed / FAR_MIB);
}
