#include "soak.h"

#include "harness/allocator.h"

#include <farcopy/file.h>

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <unistd.h>

enum { POISON = 0xa5 };

/* A process has one member. */
static member self;
static pthread_t crew;
static far_queue *queue;
static struct {
    store place;
    far_region *region;
} holdings[SHELF_KINDS];
static uint64_t last_receipts[SLICES];
static uint8_t contents[SHELF_BYTES];

void stock_generate(uint64_t seed, uint64_t offset, uint8_t *bytes, size_t length)
{
    for (uint64_t end = offset + length, piece; offset < end; offset += piece, bytes += piece) {
        uint64_t word = (seed + offset / 8) * UINT64_C(0x9e3779b97f4a7c15);
        word ^= word >> 31;
        piece = far_min(8 - offset % 8, end - offset);
        if (piece == sizeof word)
            memcpy(bytes, &word, sizeof word);
        else
            memcpy(bytes, (const uint8_t *)&word + offset % 8, piece);
    }
}

/* ---- Shelves ---- */

/* Mapped, so that the keeper handles it like the others. */
static void allocate_file(store *place)
{
    int file = open(test_directory(), O_TMPFILE | O_RDWR | O_CLOEXEC, 0600);
    check(file >= 0 && ftruncate(file, SHELF_BYTES) == 0);
    void *memory = mmap(NULL, SHELF_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    check(memory != MAP_FAILED);
    place->handle = file;
    place->address = (uintptr_t)memory;
}

static void release_file(store *place)
{
    host_medium.release(place);
    check(close((int)place->handle) == 0);
}

static const medium file_medium = {.allocate = allocate_file, .release = release_file};
static const medium *const media[SHELF_KINDS] = {&host_medium, &mapped_medium, &file_medium};

static void publish(void)
{
    far_region *regions[] = {holdings[HOST_SHELF].region, holdings[MAPPED_SHELF].region};
    void *bytes;
    size_t length;
    notice *ours = &self.board->notices[self.number];
    check_ok(far_agent_metadata(self.agent, regions, FAR_COUNT(regions), &bytes, &length));
    check(length <= sizeof ours->blob);
    standing stated = {self.life, .needy = self.needy};
    for (unsigned i = 0; i < MEMBERS; i++)
        stated.revocations[i] = self.board->records[self.number].revocations[i];
    ours->version |= 1;
    bytes_copy(&ours->standing, &stated, sizeof stated);
    bytes_copy(ours->shelves, self.contacts[self.number].shelves, FILE_SHELF * sizeof(shelf));
    bytes_copy(&ours->length, &length, sizeof length);
    bytes_copy(ours->blob, bytes, length);
    ours->version++;
    far_free(bytes);
}

static void show(shelf_kind kind, shelf shown)
{
    contact *own = &self.contacts[self.number];
    pthread_mutex_lock(&own->lock);
    self.board->records[self.number].seeds[kind] = shown.seed;
    own->shelves[kind] = shown;
    pthread_mutex_unlock(&own->lock);
}

static void open_shelf(shelf_kind kind)
{
    const store *place = &holdings[kind].place;
    far_region **region = &holdings[kind].region;
    uint64_t seed = test_random() | 1;
    stock_generate(seed, 0, contents, STOCK_BYTES);
    host_write(place, 0, contents, STOCK_BYTES);
    if (kind == FILE_SHELF)
        check_ok(far_file_register(self.agent, (int)place->handle, NULL, region));
    else
        check_ok(far_region_register(self.agent, far_pointer(place->address), SHELF_BYTES, NULL,
                                     region));
    far_region_info info = FAR_INIT(info);
    check_ok(far_region_describe(*region, &info));
    show(kind, (shelf){seed, info.address, info.file});
}

static void check_nothing_lands(const store *place)
{
    memset(contents, POISON, SHELF_BYTES);
    host_write(place, 0, contents, SHELF_BYTES);
    test_sleep(test_magnitude(FAR_MICROSECOND, 10 * FAR_MILLISECOND));
    size_t at = bytes_differ_at(far_pointer(place->address), contents, SHELF_BYTES);
    check_that(at == SHELF_BYTES, "byte %zu of a deregistered shelf was written", at);
    self.board->doors_shut++;
}

static void renew_shelf(shelf_kind kind)
{
    store *place = &holdings[kind].place;
    show(kind, (shelf){0});
    check_ok(far_region_deregister(holdings[kind].region));
    if (test_between(0, 1)) {
        media[kind]->release(place);
        media[kind]->allocate(place);
    }
    check_nothing_lands(place);
    open_shelf(kind);
    publish();
}

/* ---- Notifications ---- */

static void check_receipt(const far_notification *sent)
{
    receipt got;
    check(sent->length == sizeof got);
    memcpy(&got, sent->message, sizeof got);
    check(got.slice < SLICES && got.kind < SHELF_KINDS);
    check_that(got.stamp > last_receipts[got.slice],
               "notification %" PRIu64 " of slice %u came after %" PRIu64, got.stamp, got.slice,
               last_receipts[got.slice]);
    last_receipts[got.slice] = got.stamp;
    if (got.seed != self.contacts[self.number].shelves[got.kind].seed)
        return;

    uint64_t stamp;
    host_read(&holdings[got.kind].place,
              STOCK_BYTES + got.slice * SLICE_BYTES + got.stamp % STAMPS * sizeof stamp, &stamp,
              sizeof stamp);
    if (self.board->last_stamp[got.slice] >= got.stamp + STAMPS)
        return; /* a later write may have taken its place */
    check_that(stamp == got.stamp, "notification %" PRIu64 " came before its bytes", got.stamp);
    self.board->stamps_checked++;
}

/* Deaths and revocations leave gaps, but nothing may come twice or out of order. */
static void check_bulletin(const far_notification *sent)
{
    static struct {
        uint64_t incarnation;
        uint64_t number;
    } last[SLICES];
    bulletin got;
    memcpy(&got, sent->message, sizeof got);
    check(got.slice < SLICES && got.length == sent->length);
    check_that(last[got.slice].incarnation != sent->incarnation ||
                   got.number > last[got.slice].number,
               "posted notification %" PRIu64 " of slice %u came after %" PRIu64, got.number,
               got.slice, last[got.slice].number);
    last[got.slice].incarnation = sent->incarnation;
    last[got.slice].number = got.number;
    for (size_t at = sizeof got; at < sent->length; at++)
        check(((const uint8_t *)sent->message)[at] == (uint8_t)(got.number + at));
}

static void read_notifications(uint64_t duration)
{
    far_event event;
    size_t count;
    for (uint64_t now = far_now(), until = now + duration; now < until; now = far_now())
        if (far_queue_wait(queue, &event, 1, until - now, &count) == FAR_OK) {
            if (event.notification->length > sizeof(receipt))
                check_bulletin(event.notification);
            else
                check_receipt(event.notification);
            far_free(event.notification);
        }
}

/* ---- Mischief ---- */

static void withhold_memory(void)
{
    allocator_fail(test_magnitude(1, 20), test_magnitude(1, 20));
    read_notifications(20 * FAR_MILLISECOND);
    allocator_relent();
}

static void limit_descriptors(rlim_t most)
{
    struct rlimit limit;
    check(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    limit.rlim_cur = far_min(most, limit.rlim_max);
    check(setrlimit(RLIMIT_NOFILE, &limit) == 0);
}

static void withhold_descriptors(void)
{
    limit_descriptors(test_between(16, 64));
    read_notifications(20 * FAR_MILLISECOND);
    limit_descriptors(RLIM_INFINITY);
}

/* AddressSanitizer calls this before a report, for whose symbols it needs descriptors. */
__attribute__((visibility("default"))) void __asan_on_error(void);
void __asan_on_error(void)
{
    limit_descriptors(RLIM_INFINITY);
}

static void revoke_somebody(void)
{
    char name[32];
    uint64_t other = test_between(0, MEMBERS - 1);
    snprintf(name, sizeof name, "member %" PRIu64, other);
    self.board->records[self.number].revocations[other]++;
    check_ok(far_agent_revoke(self.agent, name));
    read_notifications(test_magnitude(1, 10 * FAR_MILLISECOND));
    publish();
}

static void keep(void)
{
    while (!self.leaving) {
        read_notifications(test_between(0, 40 * FAR_MILLISECOND));
        if (mischief(&self, 3))
            renew_shelf((shelf_kind)test_between(0, SHELF_KINDS - 1));
        if (mischief(&self, 10))
            revoke_somebody();
        if (self.needy && mischief(&self, 5))
            withhold_memory();
        if (self.needy && mischief(&self, 5))
            withhold_descriptors();
    }
}

/* ---- Joining and leaving ---- */

static void work(unsigned number, void *unused)
{
    (void)unused;
    test_seed_thread(self.seed + number + 1);
    if (number < MOVERS)
        mover_run(number);
    else
        keep();
}

static void *run_crew(void *unused)
{
    test_threads(MOVERS + 1, work, unused);
    return NULL;
}

far_status member_join(void *argument)
{
    const member *joining = argument;
    self.number = joining->number;
    self.life = joining->life;
    self.seed = joining->seed;
    self.wiring = joining->wiring;
    self.needy = joining->needy;
    self.board = board_open(sizeof(board));
    test_seed_thread(self.seed);
    for (unsigned i = 0; i < MEMBERS; i++)
        check(pthread_mutex_init(&self.contacts[i].lock, NULL) == 0);

    char name[32];
    snprintf(name, sizeof name, "member %u", self.number);
    far_agent_options options = {
        .size = sizeof options,
        .log = getenv("FARCOPY_LOG") ? NULL : "off",
        .timeout = PATIENCE,
        .threads = test_between(1, 4),
        .spin = test_between(0, 1) ? FAR_OFF : 0,
        .staging_memory = test_between(0, 1) ? 2 * FAR_MIB : 0,
        .allow_ptrace = FAR_ON,
        .file_engine = test_between(0, 1) ? "threads" : "auto",
    };
    check_ok(far_agent_create(name, &options, &self.agent));
    check_ok(far_agent_queue(self.agent, &queue));
    for (shelf_kind kind = 0; kind < SHELF_KINDS; kind++) {
        holdings[kind].place.length = SHELF_BYTES;
        media[kind]->allocate(&holdings[kind].place);
        open_shelf(kind);
    }
    for (unsigned i = 0; i < MOVERS; i++)
        mover_prepare(&self, i);
    publish();
    check(pthread_create(&crew, NULL, run_crew, NULL) == 0);
    return FAR_OK;
}

far_status member_leave(void *unused)
{
    (void)unused;
    self.leaving = true;
    check(pthread_join(crew, NULL) == 0);
    check_ok(far_queue_release(queue));
    check_ok(far_agent_destroy(self.agent));
    for (shelf_kind kind = 0; kind < SHELF_KINDS; kind++) {
        check_nothing_lands(&holdings[kind].place);
        media[kind]->release(&holdings[kind].place);
    }
    return FAR_OK;
}
