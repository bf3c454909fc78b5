/* FARCOPY_SOAK says how long to go on. Each round has fresh processes and a seed of its own, which
 * fixes what every thread tries, though not how they interleave. */
#include "soak.h"

#include "tcp/lab.h"

#include <farcopy/backend/parse.h>

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

/* A cycle has one round of each kind. */
#define LONGEST_CYCLE (60 * FAR_SECOND)

struct kind {
    const char *name;
    void (*run)(network *hosts, uint64_t duration);
    wiring wiring;
    unsigned thirteenths; /* of the cycle */
};

static uint64_t cycle_time = 12 * FAR_SECOND;

void *board_open(size_t size)
{
    int file = open(test_text("%s/board", test_directory()), O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    check(file >= 0 && ftruncate(file, (off_t)size) == 0);
    void *shared = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    check(shared != MAP_FAILED && close(file) == 0);
    return shared;
}

static void board_destroy(void *place)
{
    host_medium.release(place);
    check(unlink(test_text("%s/board", test_directory())) == 0);
}

void *board_create(size_t size)
{
    store *place = test_memory(1, sizeof *place);
    *place = (store){.length = size, .address = (uintptr_t)board_open(size)};
    test_defer(board_destroy, place);
    return far_pointer(place->address);
}

static process *start_member(network *hosts, unsigned number, unsigned life)
{
    process *home = network_start(hosts, number);
    member joining = {
        .number = number, .life = life, .seed = test_random(), .wiring = network_wiring(hosts)};
    joining.needy = test_between(0, 1);
    check_ok(process_call(home, member_join, &joining, sizeof joining));
    return home;
}

static far_status answer(void *unused)
{
    (void)unused;
    return FAR_OK;
}

void check_alive(process *home)
{
    check_ok(process_call(home, answer, NULL, 0));
}

/* Every mover must get through to every member again, several times. */
static void await_recovery(board *shared, process **homes)
{
    shared->calm = true;
    uint64_t before[MEMBERS * MOVERS][MEMBERS];
    for (unsigned i = 0; i < MEMBERS * MOVERS * MEMBERS; i++)
        before[i / MEMBERS][i % MEMBERS] = shared->done[i / MEMBERS][i % MEMBERS];
    uint64_t until = far_now() + 2 * PATIENCE;
    for (unsigned i = 0; i < MEMBERS * MOVERS * MEMBERS; i++) {
        unsigned mover = i / MEMBERS;
        unsigned owner = i % MEMBERS;
        while (shared->done[mover][owner] < before[mover][owner] + 10) {
            check_alive(homes[mover / MOVERS]);
            check_alive(homes[owner]);
            check_that(far_now() < until, "mover %u no longer reaches member %u", mover, owner);
            test_sleep(10 * FAR_MILLISECOND);
        }
    }
}

static void report(board *shared, unsigned stops, unsigned kills)
{
    printf("%u stops, %u kills, %" PRIu64 " doors shut; checked %" PRIu64 " MiB and %" PRIu64
           " notifications; transfers:",
           stops, kills, (uint64_t)shared->doors_shut, shared->bytes_checked / FAR_MIB,
           (uint64_t)shared->stamps_checked);
    for (far_status status = FAR_OK; status <= FAR_ERR_FORKED; status++)
        if (shared->endings[status])
            printf(" %" PRIu64 " %s,", (uint64_t)shared->endings[status], far_status_name(status));
    printf(" none wrong\n");
}

static void transfers_round(network *hosts, uint64_t duration)
{
    board *shared = board_create(sizeof *shared);
    process *homes[MEMBERS];
    unsigned lives[MEMBERS] = {0};
    unsigned stops = 0;
    unsigned kills = 0;
    for (unsigned i = 0; i < MEMBERS; i++)
        homes[i] = start_member(hosts, i, 0);

    for (uint64_t until = far_now() + duration; far_now() < until;) {
        network_disturb(hosts);
        test_sleep(test_between(0, 300 * FAR_MILLISECOND));
        unsigned victim = (unsigned)test_between(0, MEMBERS - 1);
        uint64_t fate = test_between(0, 5);
        check_alive(homes[victim]);
        if (fate > 0) {
            process_stop(homes[victim]);
            network_disturb(hosts);
            test_sleep(test_magnitude(FAR_MILLISECOND, FAR_SECOND));
            stops++;
        }
        /* What a dead member sent may wait out a link's loss, so no slice is used twice. */
        if (fate > 1 || (hosts && lives[victim] == LIVES - 1)) {
            process_resume(homes[victim]);
            continue;
        }
        shared->records[victim].departures++;
        process_kill(homes[victim]);
        homes[victim] = start_member(hosts, victim, ++lives[victim]);
        kills++;
    }

    network_mend(hosts);
    await_recovery(shared, homes);
    for (unsigned i = 0; i < MEMBERS; i++) {
        shared->records[i].departures++;
        check_ok(process_call(homes[i], member_leave, NULL, 0));
    }
    check(shared->bytes_checked > 0);
    report(shared, stops, kills);
}

static void run_round(void)
{
    const struct kind *kind = test_data();
    network *hosts = network_open(kind->wiring);
    kind->run(hosts, cycle_time / 13 * kind->thirteenths);
    network_report(hosts);
}

int main(int argc, char **argv)
{
    static const struct kind kinds[] = {
        {"transfers", transfers_round, LOOPBACK, 3},
        {"windows", windows_round, LOOPBACK, 1},
        {"weights", weights_round, LOOPBACK, 1},
        {"linked_transfers", transfers_round, LINKS, 3},
        {"linked_windows", windows_round, LINKS, 1},
        {"card_transfers", transfers_round, CARDS, 3},
        {"card_windows", windows_round, CARDS, 1},
    };
    const char *text = getenv("FARCOPY_SOAK");
    uint64_t duration = cycle_time;
    check_that(!text || (far_parse_duration(text, &duration) && duration > 0),
               "FARCOPY_SOAK: '%s' is not a duration, such as 90s or 30m", text);
    size_t count = (duration + LONGEST_CYCLE - 1) / LONGEST_CYCLE;
    cycle_time = duration / count;
    count *= FAR_COUNT(kinds);

    struct {
        char text[32];
    } *names = calloc(count, sizeof *names);
    test_case *rounds = calloc(count, sizeof *rounds);
    check(names && rounds);
    for (size_t i = 0; i < count; i++) {
        const struct kind *kind = &kinds[i % FAR_COUNT(kinds)];
        snprintf(names[i].text, sizeof names[i].text, "%s_%zu", kind->name,
                 i / FAR_COUNT(kinds) + 1);
        rounds[i] = (test_case){names[i].text, run_round, kind};
    }
    int status = lab_main(argc, argv, rounds, count);
    free(rounds);
    free(names);
    return status;
}
