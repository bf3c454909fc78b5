#include "soak.h"

#include <string.h>

enum { MOST_BLOCKS = 600 };

#define LOCAL_BYTES STOCK_BYTES
#define STAMP_BYTES (STAMPS * sizeof(uint64_t))

static const char *const paths[] = {NULL, "mapped,ring", "cma,ring", "ring", "tcp"};

/* What a mover knows of its slice of one shelf. */
struct slice {
    uint64_t seed; /* of that shelf; 0 if the contents are unknown */
    uint8_t model[SLICE_BYTES];
};

struct move {
    uint64_t local;
    uint64_t remote;
    uint64_t length;
};

/* What a mover does to its own transfer as it runs. */
typedef enum blow { SPARED, DEREGISTERED, CANCELLED, RELEASED } blow;

/* Static, since allocations may fail at any time. */
static struct mover {
    member *member;
    unsigned number; /* among all */
    unsigned slice;

    /* Its local memory: one part from the allocator, and one not. */
    store places[2];
    far_region *regions[2];
    uint8_t models[2][LOCAL_BYTES];
    struct slice slices[MEMBERS][SHELF_KINDS];

    /* The transfer in hand. */
    unsigned owner;
    shelf_kind kind;
    unsigned side;
    uint64_t seed;
    standing standing; /* of the owner, as known when it was made */
    uint64_t removals;
    blow blow;
    bool cards_only;
    size_t count;
    uint64_t bulletins;
    struct move moves[MOST_BLOCKS];
    far_status results[MOST_BLOCKS];
    uint8_t expected[LOCAL_BYTES];
} movers[MOVERS];

static uint8_t *local_memory(const struct mover *self)
{
    return far_pointer(self->places[self->side].address);
}

static uint64_t slice_offset(const struct mover *self)
{
    return STOCK_BYTES + self->slice * SLICE_BYTES;
}

/* ---- Contacts ---- */

static void remove_peer(contact *known)
{
    known->removals++;
    check_ok(far_peer_remove(known->peer));
}

/* Under the contact's lock. Anything may fail for want of memory, and is tried again later. */
static void catch_up(member *ours, unsigned owner)
{
    contact *known = &ours->contacts[owner];
    notice *posted = &ours->board->notices[owner];
    if (known->peer && mischief(ours, 300)) {
        remove_peer(known);
        known->peer = NULL;
        known->version = 0;
        memset(known->shelves, 0, sizeof known->shelves);
    }
    uint64_t version = posted->version;
    if (version % 2 || version == known->version || mischief(ours, 2))
        return;
    notice copy;
    far_peer *peer;
    bytes_copy(&copy, posted, sizeof copy);
    atomic_thread_fence(memory_order_acquire);
    if (posted->version != version)
        return;
    far_status status = far_peer_add(ours->agent, copy.blob, copy.length, &peer);
    if (status == FAR_ERR_NO_MEMORY && ours->needy)
        return;
    check_ok(status);
    if (known->peer && known->peer != peer)
        remove_peer(known);
    known->peer = peer;
    known->standing = copy.standing;
    known->version = version;
    memcpy(known->shelves, copy.shelves, sizeof known->shelves);
}

static far_status make_locked(struct mover *self, far_operation operation, receipt *notification,
                              far_transfer_options *options, far_transfer **transfer)
{
    const contact *known = &self->member->contacts[self->owner];
    const shelf *target = &known->shelves[self->kind];
    if (!target->seed || (self->seed && self->seed != target->seed) || !self->regions[self->side])
        return FAR_ERR_NOT_FOUND;
    self->seed = target->seed;
    self->standing = known->standing;
    self->removals = known->removals;
    if (notification) {
        notification->seed = target->seed;
        options->notification = notification;
        options->notification_length = sizeof *notification;
    }
    far_block local[MOST_BLOCKS];
    far_block remote[MOST_BLOCKS];
    for (size_t i = 0; i < self->count; i++) {
        const struct move *move = &self->moves[i];
        local[i] = (far_block){self->places[self->side].address + move->local, move->length, 0};
        remote[i] = (far_block){target->address + move->remote, move->length, target->file};
    }
    far_status status = far_transfer_create(self->member->agent, operation, local, known->peer,
                                            remote, self->count, options, transfer);
    if (status != FAR_ERR_NO_MEMORY || !self->member->needy)
        check_ok(status);
    return status;
}

/* ---- One transfer ---- */

static void reopen_local_memory(struct mover *self)
{
    far_region **region = &self->regions[self->side];
    if (*region)
        check_ok(far_region_deregister(*region));
    if (far_region_register(self->member->agent, local_memory(self), LOCAL_BYTES, NULL, region) !=
        FAR_OK)
        *region = NULL;
}

/* No link is lost for as long as the agent's timeout, so that by itself explains nothing. */
static bool is_explained(const struct mover *self, const far_transfer_info *info, uint64_t limit)
{
    const member *ours = self->member;
    const record *owner = &ours->board->records[self->owner];
    bool other = self->owner != ours->number;
    bool departed = other && owner->departures != self->standing.departures;
    bool needy = ours->needy || self->standing.needy;
    bool revoked =
        other && owner->revocations[ours->number] != self->standing.revocations[ours->number];
    switch (info->cause) {
    case FAR_ERR_CANCELLED:
        return self->blow == CANCELLED;
    case FAR_ERR_CLOSED:
        return ours->contacts[self->owner].removals != self->removals;
    case FAR_ERR_STALE:
        return self->blow == DEREGISTERED || owner->seeds[self->kind] != self->seed || departed;
    case FAR_ERR_REVOKED:
        return revoked;
    case FAR_ERR_PEER_LOST: /* A revocation may take a card's reply to a notification with it. */
        return departed || (other && needy) ||
               (revoked && info->status == FAR_ERR_UNKNOWN_OUTCOME && !strcmp(info->path, "rdma"));
    case FAR_ERR_NO_MEMORY:
    case FAR_ERR_LIMIT:
        return needy;
    case FAR_ERR_NO_PATH: /* Cards that do not reach each other give way to the next path. */
        return self->cards_only;
    case FAR_ERR_TIMEOUT:
        return limit && info->transfer_time >= limit;
    default:
        return false;
    }
}

/* `limit` is the transfer's own deadline or timeout, if it has one. */
static void check_ending(const struct mover *self, far_transfer *transfer, uint64_t limit)
{
    far_transfer_info info = FAR_INIT(info);
    check_ok(far_transfer_describe(transfer, &info));
    self->member->board->endings[info.status]++;
    if (info.cause == FAR_OK) {
        check(info.bytes_done == info.bytes);
        /* Where there are cards, recovery must show on them. */
        if (self->member->wiring != CARDS || self->owner == self->member->number ||
            self->cards_only)
            self->member->board->done[self->number][self->owner]++;
        return;
    }
    check_that(is_explained(self, &info, limit),
               "mover %u with member %u on '%s': no fault explains '%s': %s", self->number,
               self->owner, info.path, far_status_name(info.cause), info.message);
}

/* Under the contact's lock. Any of the faults may have it refused. */
static void post_bulletin(struct mover *self, far_peer *peer)
{
    uint8_t message[40000];
    bulletin head = {++self->bulletins, self->slice,
                     (uint32_t)test_magnitude(sizeof(receipt) + 1, sizeof message)};
    memcpy(message, &head, sizeof head);
    for (size_t at = sizeof head; at < head.length; at++)
        message[at] = (uint8_t)(head.number + at);
    (void)far_notify_post(self->member->agent, peer, message, head.length);
}

static const char *choose_paths(const struct mover *self)
{
    const member *ours = self->member;
    if (!are_apart(ours->wiring, ours->number, self->owner) || !test_between(0, 3))
        return paths[test_between(0, FAR_COUNT(paths) - 1)];
    if (ours->wiring == LINKS)
        return "tcp";
    return test_between(0, 2) ? "rdma" : "rdma,tcp";
}

/* Leaves each block's result. Returns false if nothing was posted. */
static bool run(struct mover *self, far_operation operation, receipt *notification, bool gently)
{
    member *ours = self->member;
    uint64_t moment = test_magnitude(1, 3 * FAR_MILLISECOND);
    far_transfer_options options = FAR_INIT(options);
    if (!gently && mischief(ours, 10))
        options.deadline = moment;
    else if (!gently && mischief(ours, 3))
        options.timeout = test_magnitude(20 * FAR_MILLISECOND, FAR_SECOND);
    if (self->kind == FILE_SHELF)
        options.remote_kind = FAR_KIND_FILE;
    else if (self->owner != ours->number)
        options.paths = choose_paths(self);
    self->cards_only = options.paths && strcmp(options.paths, "rdma") == 0;

    far_transfer *transfer;
    contact *known = &ours->contacts[self->owner];
    pthread_mutex_lock(&known->lock);
    if (self->owner != ours->number)
        catch_up(ours, self->owner);
    far_status status = make_locked(self, operation, notification, &options, &transfer);
    if (status == FAR_OK && !test_between(0, 7))
        post_bulletin(self, known->peer);
    pthread_mutex_unlock(&known->lock);
    if (status != FAR_OK)
        return false;

    for (size_t i = 0; i < self->count; i++)
        self->results[i] = FAR_ERR_CANCELLED;
    status = far_transfer_post(transfer);
    check(status == FAR_OK || (status == FAR_ERR_CLOSED && known->removals != self->removals));
    self->blow = SPARED;
    if (status == FAR_OK && !gently && mischief(ours, 3)) {
        if (test_between(0, 1))
            test_sleep(moment);
        else
            (void)far_transfer_wait(transfer, moment);
        self->blow = (blow)test_between(DEREGISTERED, RELEASED);
        if (self->blow == DEREGISTERED)
            reopen_local_memory(self);
        else if (self->blow == CANCELLED)
            (void)far_transfer_cancel(transfer);
    }
    if (status == FAR_OK && self->blow != RELEASED) {
        check_that(far_transfer_wait(transfer, 2 * PATIENCE) != FAR_PENDING, "a transfer hangs");
        check_ending(self, transfer, far_max(options.deadline, options.timeout));
        check_ok(far_transfer_results(transfer, 0, self->count, self->results));
    }
    check_ok(far_transfer_release(transfer));
    return true;
}

/* ---- What it moves ---- */

static void choose_target(struct mover *self)
{
    self->owner = (unsigned)test_between(0, MEMBERS - 1);
    bool own = self->owner == self->member->number;
    self->kind = (shelf_kind)test_between(0, own ? FILE_SHELF : MAPPED_SHELF);
    self->side = (unsigned)test_between(0, 1);
    self->seed = 0;
    self->count = 0;
    if (!self->regions[self->side])
        reopen_local_memory(self);
}

/* Blocks that do not overlap in `room` bytes of the destination, from anywhere in the source. */
static void scatter(struct mover *self, far_operation operation, uint64_t start, uint64_t room)
{
    uint64_t longest = test_magnitude(1, room / 2);
    uint64_t wanted = test_magnitude(1, MOST_BLOCKS - 1);
    for (uint64_t at = 0; self->count < wanted;) {
        uint64_t length = test_between(1, longest);
        at += test_between(0, 1) * test_between(0, 100);
        if (at + length > room)
            break;
        uint64_t from = test_between(STAMP_BYTES, STOCK_BYTES - length);
        self->moves[self->count++] = operation == FAR_READ
                                         ? (struct move){start + at, from, length}
                                         : (struct move){from, start + at, length};
        at += length;
    }
}

static void check_same(const struct mover *self, const void *found, const void *expected,
                       size_t length, const char *what)
{
    size_t at = bytes_differ_at(found, expected, length);
    check_that(at == length, "mover %u with shelf %u of member %u: byte %zu of %zu is wrong in %s",
               self->number, self->kind, self->owner, at, length, what);
    self->member->board->bytes_checked += length;
}

/* Takes the blocks as they are, and checks that nothing else has changed since the last time. */
static void adopt_local_blocks(struct mover *self)
{
    uint8_t *model = self->models[self->side];
    for (const struct move *move = self->moves; move < self->moves + self->count; move++)
        bytes_copy(model + move->local, local_memory(self) + move->local, move->length);
    check_same(self, local_memory(self), model, LOCAL_BYTES, "local memory outside any transfer");
}

static void read_stock(struct mover *self)
{
    scatter(self, FAR_READ, 0, LOCAL_BYTES);
    if (!run(self, FAR_READ, NULL, false))
        return;
    for (size_t i = 0; i < self->count; i++) {
        const struct move *move = &self->moves[i];
        if (self->results[i] != FAR_OK)
            continue;
        stock_generate(self->seed, move->remote, self->expected, move->length);
        check_same(self, local_memory(self) + move->local, self->expected, move->length,
                   "a block that was read");
    }
    adopt_local_blocks(self);
}

static void rewrite_local(struct mover *self, uint64_t offset, uint64_t length)
{
    host_write(&self->places[self->side], offset, self->models[self->side] + offset, length);
}

/* Being a later transfer, this also shuts out a write whose outcome is unknown. */
static bool read_slice(struct mover *self)
{
    self->moves[0] = (struct move){0, slice_offset(self), SLICE_BYTES};
    self->count = 1;
    if (!run(self, FAR_READ, NULL, true))
        return false;
    adopt_local_blocks(self);
    return self->results[0] == FAR_OK;
}

static void write_slice(struct mover *self)
{
    struct slice *slice = &self->slices[self->owner][self->kind];
    uint8_t *source = self->models[self->side];
    receipt notification = {.stamp = ++self->member->board->last_stamp[self->slice],
                            .slice = self->slice,
                            .kind = self->kind};
    scatter(self, FAR_WRITE, slice_offset(self) + STAMP_BYTES, SLICE_BYTES - STAMP_BYTES);
    self->moves[self->count++] =
        (struct move){0, slice_offset(self) + notification.stamp % STAMPS * 8, 8};
    memcpy(source, &notification.stamp, 8);
    rewrite_local(self, 0, 8);
    if (!run(self, FAR_WRITE, &notification, false))
        return;

    /* The source is the mover's again, whatever became of the write. */
    struct move written[MOST_BLOCKS];
    size_t unsure = 0;
    for (size_t i = 0; i < self->count; i++) {
        struct move move = self->moves[i];
        move.remote -= slice_offset(self);
        bytes_copy(slice->model + move.remote, source + move.local, move.length);
        if (self->results[i] != FAR_OK)
            written[unsure++] = move;
    }
    for (const struct move *move = self->moves; move < self->moves + self->count; move++) {
        test_random_bytes(source + move->local, move->length);
        rewrite_local(self, move->local, move->length);
    }

    bool known = slice->seed == self->seed;
    slice->seed = 0;
    if (!read_slice(self))
        return;
    while (unsure-- > 0)
        bytes_copy(slice->model + written[unsure].remote, source + written[unsure].remote,
                   written[unsure].length);
    if (known)
        check_same(self, source, slice->model, SLICE_BYTES, "a slice that was written");
    bytes_copy(slice->model, source, SLICE_BYTES);
    slice->seed = self->seed;
}

void mover_prepare(member *ours, unsigned number)
{
    struct mover *self = &movers[number];
    self->member = ours;
    self->number = ours->number * MOVERS + number;
    self->slice = self->number * LIVES + ours->life % LIVES;
    self->places[0].length = self->places[1].length = LOCAL_BYTES;
    host_medium.allocate(&self->places[0]);
    mapped_medium.allocate(&self->places[1]);
}

void mover_run(unsigned number)
{
    struct mover *self = &movers[number];
    while (!self->member->leaving) {
        choose_target(self);
        if (test_between(0, 1))
            read_stock(self);
        else
            write_slice(self);
    }
}
