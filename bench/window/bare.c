#include "window/bare.h"

#include "harness/net.h"

#include <farcopy/backend/clock.h>

#include <errno.h>
#include <fcntl.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <unistd.h>

/* One rank writes a mailbox, and never twice before the other rank has replied. */
struct mailbox {
    _Alignas(2 * FAR_CACHE_LINE) _Atomic uint64_t sent;
    uint64_t word;
};

/* What a rank must know of the other's part. */
struct record {
    _Atomic uint64_t *mapped; /* in an allocated window */
    uint64_t address;
};

static far_status connect_ends(struct bare *bare, int listener)
{
    unsigned port = 0;
    char address[32];
    FAR_TRY(net_port(listener, &port));
    (void)snprintf(address, sizeof address, "127.0.0.1:%u", port);
    FAR_TRY(net_connect(address, &bare->sockets[0]));
    FAR_TRY(net_accept(listener, false, &bare->sockets[1]));

    /* Metadata will cross this connection, so check that no other process made it. */
    uint64_t sent = bench_random(&(uint64_t){far_now()});
    uint64_t received;
    FAR_TRY(net_write(bare->sockets[0], &sent, sizeof sent));
    FAR_TRY(net_read(bare->sockets[1], &received, sizeof received));
    if (received != sent)
        return FAR_FAIL(FAR_ERR_AUTH, "a stranger connected to the baseline's port");
    return FAR_OK;
}

far_status bare_create(struct bare *bare)
{
    *bare = (struct bare){.sockets = {-1, -1}};
    void *memory = mmap(NULL, 2 * sizeof *bare->mailboxes, PROT_READ | PROT_WRITE,
                        MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED)
        return far_fail_errno(errno, "cannot map the baseline's mailboxes");
    bare->mailboxes = memory;
    int listener = -1;
    far_status status = net_listen("127.0.0.1:0", &listener);
    if (status == FAR_OK)
        status = connect_ends(bare, listener);
    net_close(&listener);
    if (status != FAR_OK)
        bare_destroy(bare);
    return status;
}

void bare_destroy(struct bare *bare)
{
    net_close(&bare->sockets[0]);
    net_close(&bare->sockets[1]);
    (void)munmap(bare->mailboxes, 2 * sizeof *bare->mailboxes);
}

int bare_allgather(void *context, const void *own, void *all, size_t length)
{
    const struct bare *bare = context;
    int socket = bare->sockets[bare->rank];
    memcpy((char *)all + bare->rank * length, own, length);
    return net_write(socket, own, length) != FAR_OK ||
           net_read(socket, (char *)all + !bare->rank * length, length) != FAR_OK;
}

/* ---- One word each way --------------------------------------------------------------------- */

static far_status send_word(struct bare *bare, uint64_t word)
{
    if (bare->kind == KIND_TCP)
        return net_write(bare->sockets[bare->rank], &word, sizeof word);
    struct mailbox *mailbox = &bare->mailboxes[bare->rank];
    mailbox->word = word;
    uint64_t sent = atomic_load_explicit(&mailbox->sent, memory_order_relaxed);
    atomic_store_explicit(&mailbox->sent, sent + 1, memory_order_release);
    return FAR_OK;
}

/* Both ways of receiving poll for a while and then give up the processor, in case the other rank
 * has none. */
static far_status receive_from_socket(int socket, uint64_t *word)
{
    enum { POLLS = 256 };
    ssize_t got = -1;
    for (unsigned polls = 0; polls < POLLS && got < 0; polls++)
        got = recv(socket, word, sizeof *word, MSG_DONTWAIT);
    size_t have = got > 0 ? (size_t)got : 0;
    return net_read(socket, (char *)word + have, sizeof *word - have);
}

static far_status receive_word(struct bare *bare, uint64_t *word)
{
    enum { SPINS = 1024 };
    int socket = bare->sockets[bare->rank];
    if (bare->kind == KIND_TCP)
        return receive_from_socket(socket, word);
    struct mailbox *mailbox = &bare->mailboxes[!bare->rank];
    for (uint64_t spins = 1;
         atomic_load_explicit(&mailbox->sent, memory_order_acquire) == bare->received; spins++) {
        far_relax();
        if (spins % SPINS == 0 && (sched_yield() != 0 || net_hung_up(socket)))
            return net_failure(0);
    }
    bare->received++;
    *word = mailbox->word;
    return FAR_OK;
}

static far_status round_trip(struct bare *bare, uint64_t *word)
{
    FAR_TRY(send_word(bare, *word));
    return receive_word(bare, word);
}

/* Sends `*word` to the other rank, and replaces it with that rank's word. */
static far_status exchange(struct bare *bare, uint64_t *word)
{
    uint64_t own = *word;
    if (bare->rank == 0)
        return round_trip(bare, word);
    FAR_TRY(receive_word(bare, word));
    return send_word(bare, own);
}

/* ---- Windows ------------------------------------------------------------------------------- */

static far_status map(int descriptor, _Atomic uint64_t **mapped)
{
    void *memory = MAP_FAILED;
    if (descriptor >= 0 && ftruncate(descriptor, WINDOW_BYTES) == 0)
        memory = mmap(NULL, WINDOW_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (memory == MAP_FAILED)
        return far_fail_errno(errno, "cannot map the baseline's window");
    *mapped = memory;
    return FAR_OK;
}

static far_status share(struct bare *bare, int own, struct bench_window *window,
                        struct record *record)
{
    uint64_t number = (uint64_t)own;
    char path[64];
    FAR_TRY(map(own, &window->memory));
    FAR_TRY(exchange(bare, &number));
    (void)snprintf(path, sizeof path, "/proc/%d/fd/%" PRIu64, bare->other, number);
    int theirs = open(path, O_RDWR | O_CLOEXEC);
    far_status status = map(theirs, &record->mapped);
    net_close(&theirs);
    return status == FAR_OK ? exchange(bare, &number) : status; /* waits until both have opened */
}

static far_status open_window(void *context, struct bench_window *window)
{
    struct record *record = calloc(1, sizeof *record);
    if (!record)
        return FAR_FAIL_MEMORY("a window");
    window->handle = record;
    record->address = (uintptr_t)window->memory;
    if (window->memory)
        return exchange(context, &record->address);
    int own = memfd_create("window", MFD_CLOEXEC);
    far_status status = share(context, own, window, record);
    net_close(&own);
    return status;
}

static far_status close_window(void *context, struct bench_window *window)
{
    struct record *record = window->handle;
    if (record->mapped) {
        (void)munmap((void *)record->mapped, WINDOW_BYTES);
        (void)munmap((void *)window->memory, WINDOW_BYTES);
    }
    free(record);
    return exchange(context, &(uint64_t){0});
}

/* Applies a step to `memory`, and returns the fetched value. The second word is the lock. */
static inline uint64_t apply(_Atomic uint64_t *memory, enum window_step step, uint64_t word)
{
    switch (step) {
    case STEP_GET:
        return atomic_load(memory);
    case STEP_ADD:
        return atomic_fetch_add(memory, 1);
    case STEP_LOCK:
        while (atomic_exchange(&memory[1], 1))
            far_relax();
        atomic_store_explicit(memory, word, memory_order_relaxed);
        atomic_store_explicit(&memory[1], 0, memory_order_release);
        return 0;
    default:
        atomic_store(memory, word);
        return 0;
    }
}

/* A lock that the target manages takes one round trip in addition to the put's. */
static uint64_t round_trips(const struct record *record, enum window_step step)
{
    if (record->mapped)
        return step == STEP_FENCE;
    return step == STEP_LOCK ? 2 : 1;
}

static far_status serve(struct bare *bare, const struct bench_window *window, enum window_step step,
                        uint64_t count)
{
    const struct record *record = window->handle;
    for (uint64_t i = 0; i < count * round_trips(record, step); i++) {
        uint64_t word = 0;
        FAR_TRY(receive_word(bare, &word));
        FAR_TRY(send_word(bare, record->mapped ? 0 : apply(window->memory, step, word)));
    }
    return FAR_OK;
}

static far_status repeat(void *context, const struct bench_window *window, enum window_step step,
                         uint64_t count, uint64_t *sum, struct bench_round *round)
{
    struct bare *bare = context;
    const struct record *record = window->handle;
    uint64_t trips = round_trips(record, step);
    FAR_TRY(exchange(bare, &(uint64_t){0})); /* makes sure that the target is awake */
    if (bare->rank == 1)
        return serve(bare, window, step, count);
    uint64_t fetched = 0;
    bench_start(round);
    for (uint64_t i = 1; i <= count; i++) {
        uint64_t word = record->mapped ? apply(record->mapped, step, i) : 0;
        for (uint64_t trip = 0; trip < trips; trip++) {
            word = i;
            FAR_TRY(round_trip(bare, &word));
        }
        fetched += word;
    }
    bench_stop(round);
    *sum += fetched;
    return FAR_OK;
}

struct library bare_library(struct bare *bare, enum window_kind kind)
{
    static const char *const names[KINDS] = {"bare shared memory", "a polled mailbox",
                                             "a polled socket"};
    bare->kind = kind;
    return (struct library){names[kind], bare, open_window, close_window, repeat};
}
