#include "window/circle.h"

#include "base/clock.h"
#include "window/group.h"
#include "window/ping.h"
#include "window/window.h"

#include <stdlib.h>
#include <string.h>

#define PING_PERIOD (100 * FAR_MILLISECOND)

/* Each rank is at most one exchange ahead of this rank, so real use stays far below this limit. */
#define MOST_LETTER_BYTES (256 * FAR_MIB)

struct letter {
    uint64_t exchange_length; /* the sender's length per rank, which must equal this rank's */
    far_loss loss;
    size_t length;
    uint8_t bytes[];
};

void far_circle_init(far_circle *circle, far_group *group, uint64_t serial)
{
    *circle = (far_circle){.group = group, .serial = serial};
    circle->id = far_circle_id(group->id, serial);
}

/* ---- Receiving a message ---- */

static uint64_t letter_key(uint64_t circle_id, uint64_t step)
{
    return circle_id + step;
}

far_status far_circle_answer_mail(far_hub *hub, const far_ask *ask)
{
    uint64_t key = letter_key(ask->head.words[0], ask->head.words[1]);
    size_t size = sizeof(struct letter) + ask->body_length;
    if (ask->reply_length)
        return far_ask_refuse(ask);
    struct letter *letter = malloc(size);
    if (!letter)
        return FAR_FAIL_MEMORY("a rank's message");
    *letter = (struct letter){ask->head.words[2], {.word = ask->head.words[3]}, ask->body_length};
    memcpy(letter->bytes, ask->body, ask->body_length);

    far_status status;
    far_lock(&hub->lock);
    if (far_table_get(&hub->letters, key))
        status = FAR_FAIL(FAR_ERR_MISMATCH, "two ranks have sent the same step of an exchange");
    else if (hub->letter_bytes + size > MOST_LETTER_BYTES)
        status = FAR_FAIL(FAR_ERR_LIMIT, "too many messages of other ranks are unread");
    else if ((status = far_table_put(&hub->letters, key, letter)) == FAR_OK)
        hub->letter_bytes += size;
    far_unlock(&hub->lock);
    if (status != FAR_OK) {
        free(letter);
        return status;
    }
    /* A reader increments `sleepers` before it loads `arrivals`. */
    atomic_fetch_add(&hub->arrivals, 1);
    if (atomic_load(&hub->sleepers)) {
        far_courtesy_make_way(&hub->agent->courtesy);
        far_futex_wake(&hub->arrivals, INT32_MAX);
    }
    return FAR_OK;
}

/* ---- Waiting for a message ---- */

static struct letter *take_letter(far_hub *hub, uint64_t key)
{
    far_lock(&hub->lock);
    struct letter *letter = far_table_remove(&hub->letters, key);
    if (letter)
        hub->letter_bytes -= sizeof *letter + letter->length;
    far_unlock(&hub->lock);
    return letter;
}

/* Returns null if the message has not arrived by the time `until`. */
static struct letter *await_letter(far_hub *hub, uint64_t key, uint64_t until)
{
    for (;;) {
        uint32_t seen = atomic_load(&hub->arrivals);
        struct letter *letter = take_letter(hub, key);
        if (letter || far_now() >= until)
            return letter;
        atomic_fetch_add(&hub->sleepers, 1);
        if (atomic_load(&hub->arrivals) == seen)
            far_futex_wait(&hub->arrivals, seen, until);
        atomic_fetch_sub(&hub->sleepers, 1);
    }
}

/* Returns whether the step has arrived, as `*message` or in the sync words. If it has not, it will
 * arrive as a message. */
static bool spin_for(far_circle *circle, uint64_t step, struct letter **letter)
{
    far_hub *hub = circle->group->hub;
    far_board *board = circle->serial ? FAR_CONTAINER(circle, far_window, circle)->board : NULL;
    uint64_t since = far_now();
    uint32_t seen = atomic_load(&hub->arrivals) - 1;
    while (!board || !far_board_is_signalled(board, step)) {
        uint32_t arrivals = atomic_load(&hub->arrivals);
        if (arrivals != seen && (*letter = take_letter(hub, letter_key(circle->id, step))))
            return true;
        seen = arrivals;
        uint64_t now = far_now();
        if (now - since >= hub->agent->spin)
            return board && !far_board_ask_for_mail(board, step);
        far_courtesy_pause(&hub->agent->courtesy, now - since, now);
    }
    return true;
}

/* Leaves `*message` null if the step arrived in the sync words. */
static far_status receive(far_circle *circle, uint32_t from, uint64_t step, uint64_t deadline,
                          struct letter **letter)
{
    far_hub *hub = circle->group->hub;
    uint64_t key = letter_key(circle->id, step);
    far_standing standing = {0};
    bool come = spin_for(circle, step, letter);
    while (!come &&
           !(*letter = await_letter(hub, key, far_min(deadline, far_now() + PING_PERIOD)))) {
        far_status status = far_now() < deadline
                                ? far_circle_check_on(circle, from, step, &standing)
                                : far_fail(FAR_ERR_TIMEOUT, "it did not come within the timeout");
        if (status == FAR_OK)
            status = far_interrupter_poll(&circle->group->interrupter);
        /* The sender may have sent the message and finished since the last check. */
        if (status != FAR_OK)
            return (*letter = take_letter(hub, key)) ? FAR_OK : status;
    }
    return FAR_OK;
}

/* ---- Exchanges ---- */

/* What one step sends, and where the received bytes go. */
struct step {
    uint32_t to;
    uint32_t from;
    const uint8_t *out;
    uint8_t *in;
    size_t length;
};

/* A window's context carries only fences, whose steps have no bytes. The sync words have no room
 * for a loss, so a step that carries one is sent as a message. */
static far_status send_step(far_circle *circle, const struct step *step, uint64_t number,
                            size_t exchange_length)
{
    if (circle->serial && !circle->loss.word &&
        far_board_signal(FAR_CONTAINER(circle, far_window, circle), step->to, number))
        return FAR_OK;
    far_ask ask = {
        .head = {FAR_VERB_MAIL, .words = {circle->id, number, exchange_length, circle->loss.word}},
        .body = step->out,
        .body_length = step->length};
    /* The receiver may get the message, finish and exit before it has replied. If it has died
     * without the message, the ranks that wait for it find out. */
    far_status status = far_ask_now(circle->group->members[step->to].peer, &ask);
    return status == FAR_ERR_PEER_LOST || status == FAR_ERR_UNKNOWN_OUTCOME ? FAR_OK : status;
}

static far_status take_step(far_circle *circle, const struct step *step, size_t exchange_length,
                            uint64_t deadline)
{
    uint64_t number = atomic_load(&circle->sent);
    circle->culprit = step->to;
    FAR_TRY(send_step(circle, step, number, exchange_length));
    atomic_store(&circle->sent, number + 1);

    struct letter *letter = NULL;
    circle->culprit = step->from;
    FAR_TRY(receive(circle, step->from, number, deadline, &letter));
    if (!letter)
        return FAR_OK;
    far_status status = FAR_OK;
    if (letter->exchange_length != exchange_length || letter->length != step->length)
        status = FAR_FAIL(FAR_ERR_MISMATCH,
                          "it gives %" PRIu64 " bytes to the exchange, and this rank %zu",
                          letter->exchange_length, exchange_length);
    else if (step->length)
        memcpy(step->in, letter->bytes, step->length);
    if (!circle->loss.word)
        circle->loss = letter->loss;
    free(letter);
    return status;
}

/* Bruck's algorithm: `rotated` collects the ranks' parts, starting with this rank's, and doubles in
 * each round. A rank thus talks to a logarithmic number of others, and to the same ones each
 * time. */
static far_status gather_turned(far_circle *circle, uint8_t *turned, size_t length)
{
    const far_group *group = circle->group;
    uint64_t deadline = far_after(far_now(), group->timeout);
    for (uint32_t have = 1; have < group->size; have *= 2) {
        size_t bytes = far_min(have, group->size - have) * length;
        size_t done = 0;
        do {
            struct step step = {.to = (group->rank + group->size - have) % group->size,
                                .from = (group->rank + have) % group->size,
                                .out = turned + done,
                                .in = turned + have * length + done,
                                .length = far_min(bytes - done, FAR_MAX_BODY)};
            FAR_TRY(take_step(circle, &step, length, deadline));
            done += step.length;
        } while (done < bytes);
    }
    return FAR_OK;
}

static far_status gather(far_circle *circle, const void *own, void *all, size_t length)
{
    const far_group *group = circle->group;
    uint8_t nothing = 0;
    if (!length)
        return gather_turned(circle, &nothing, 0);
    circle->culprit = group->rank;
    uint8_t *turned = reallocarray(NULL, group->size, length);
    if (!turned)
        return FAR_FAIL_MEMORY("an exchange");
    memcpy(turned, own, length);
    far_status status = gather_turned(circle, turned, length);
    if (status == FAR_OK) {
        size_t before = group->rank * length;
        size_t after = (group->size - group->rank) * length;
        memcpy((uint8_t *)all + before, turned, after);
        memcpy(all, turned + after, before);
    }
    free(turned);
    return status;
}

static void mark_broken(far_circle *circle, far_status cause)
{
    circle->failure = cause;
    atomic_store(&circle->sent, FAR_SENT_BROKEN);
}

void far_circle_break(far_circle *circle, far_status cause)
{
    far_lock(&circle->lock);
    if (circle->failure == FAR_OK) {
        circle->culprit = circle->group->rank;
        mark_broken(circle, cause);
    }
    far_unlock(&circle->lock);
}

far_status far_circle_synchronize(far_circle *circle, far_loss loss, const void *own, void *all,
                                  size_t length)
{
    far_lock(&circle->lock);
    circle->loss = loss;
    far_status status = circle->failure;
    if (status != FAR_OK) {
        far_fail(status, "an earlier collective call failed with rank %" PRIu32, circle->culprit);
    } else if ((status = gather(circle, own, all, length)) != FAR_OK) {
        far_fail(status, "rank %" PRIu32 ": %s", circle->culprit, far_last_error());
        mark_broken(circle, status);
    } else if (FAR_UNLIKELY(circle->loss.word)) {
        status = far_loss_raise(circle->loss);
        circle->culprit = circle->loss.origin;
        if (circle->serial)
            mark_broken(circle, status);
    }
    far_unlock(&circle->lock);
    return status;
}

far_status far_circle_gather(far_circle *circle, const void *own, void *all, size_t length)
{
    return far_circle_synchronize(circle, (far_loss){0}, own, all, length);
}
