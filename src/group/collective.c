#include "group/collective.h"

#include "core/transfer.h"
#include "group/ping.h"
#include "group/wait.h"
#include "window/window.h"

#include <stdlib.h>
#include <string.h>

/* Each rank is at most one exchange ahead of this rank, so real use stays far below this limit. */
#define MAX_MESSAGE_BYTES (256 * FAR_MIB)

struct message {
    uint64_t exchange_length; /* the sender's length per rank, which must equal this rank's */
    far_loss loss;
    size_t length;
    uint8_t bytes[];
};

void far_collective_init(far_collective *collective, far_group *group, uint64_t serial)
{
    *collective = (far_collective){.group = group, .serial = serial};
    collective->id = far_collective_id(group->id, serial);
}

/* ---- Receiving a message ---- */

static uint64_t message_key(uint64_t collective_id, uint64_t step)
{
    return collective_id + step;
}

far_status far_collective_answer_message(far_rma_state *rma, const far_rma_call *call)
{
    uint64_t key = message_key(call->header.words[0], call->header.words[1]);
    size_t size = sizeof(struct message) + call->body_length;
    if (call->reply_length)
        return far_rma_call_refuse(call);
    struct message *message = malloc(size);
    if (!message)
        return FAR_FAIL_MEMORY("a rank's message");
    *message =
        (struct message){call->header.words[2], {.word = call->header.words[3]}, call->body_length};
    memcpy(message->bytes, call->body, call->body_length);

    far_status status;
    far_lock(&rma->lock);
    if (far_table_get(&rma->messages, key))
        status = FAR_FAIL(FAR_ERR_MISMATCH, "two ranks have sent the same step of an exchange");
    else if (rma->message_bytes + size > MAX_MESSAGE_BYTES)
        status = FAR_FAIL(FAR_ERR_LIMIT, "too many messages of other ranks are unread");
    else if ((status = far_table_put(&rma->messages, key, message)) == FAR_OK)
        rma->message_bytes += size;
    far_unlock(&rma->lock);
    if (status != FAR_OK) {
        free(message);
        return status;
    }
    far_waiters_wake(rma);
    return FAR_OK;
}

/* ---- Waiting for a message ---- */

struct awaited {
    far_rma_state *rma;
    uint64_t key;
    uint64_t step;
    far_sync_words *sync_words; /* null if the step can only come as a message */
    uint32_t arrivals;          /* when the messages were last looked at */
    struct message *message;
};

static bool has_arrived(void *context)
{
    struct awaited *awaited = context;
    far_rma_state *rma = awaited->rma;
    if (awaited->sync_words && far_sync_is_signalled(awaited->sync_words, awaited->step))
        return true;
    uint32_t arrivals = atomic_load(&rma->arrivals);
    if (arrivals == awaited->arrivals)
        return false;
    awaited->arrivals = arrivals;
    far_lock(&rma->lock);
    if ((awaited->message = far_table_remove(&rma->messages, awaited->key)))
        rma->message_bytes -= sizeof *awaited->message + awaited->message->length;
    far_unlock(&rma->lock);
    return awaited->message;
}

/* Leaves `awaited->message` null if it fails, or if the step arrived in the sync words. */
static far_status await_step(far_collective *collective, uint32_t from, struct awaited *awaited,
                             uint64_t deadline)
{
    far_group *group = collective->group;
    if (far_wait_spinning(group, collective->serving, has_arrived, awaited, FAR_FOREVER) ||
        (awaited->sync_words && !far_sync_request_message(awaited->sync_words, awaited->step)))
        return FAR_OK;
    awaited->sync_words = NULL;
    far_collective_progress progress = {0};
    while (!far_wait_sleeping(group, has_arrived, awaited,
                              far_min(deadline, far_now() + FAR_PING_PERIOD))) {
        far_status status =
            far_now() < deadline
                ? far_collective_check_sender(collective, from, awaited->step, &progress)
                : far_fail(FAR_ERR_TIMEOUT, "it did not come within the timeout");
        if (status == FAR_OK)
            status = far_check_interrupted(&group->options);
        /* The sender may have sent the message and finished since the last check. */
        if (status != FAR_OK) {
            awaited->arrivals--;
            return has_arrived(awaited) ? FAR_OK : status;
        }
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
static far_status send_step(far_collective *collective, const struct step *step, uint64_t number,
                            size_t exchange_length)
{
    if (collective->serial && !collective->loss.word &&
        far_sync_signal(FAR_CONTAINER(collective, far_window, collective), step->to, number))
        return FAR_OK;
    far_rma_call call = {
        .header = {FAR_RMA_MESSAGE,
                   .words = {collective->id, number, exchange_length, collective->loss.word}},
        .body = step->out,
        .body_length = step->length};
    /* The receiver may get the message, finish and exit before it has replied. If it has died
     * without the message, the ranks that wait for it find out. */
    /* The other rank's message often arrives during the send, and would wake the agent's loop. */
    (void)far_serving_turn(collective->serving, collective->serving->delay);
    far_transfer *transfer = NULL;
    FAR_TRY(far_rma_call_make(collective->group->members[step->to].peer, &call, &transfer));
    far_status status = far_transfer_post(transfer);
    if (status == FAR_OK)
        status = far_transfer_wait_serving(transfer, collective->serving);
    (void)far_transfer_release(transfer); /* cannot fail; keeps the error message */
    return status == FAR_ERR_PEER_LOST || status == FAR_ERR_UNKNOWN_OUTCOME ? FAR_OK : status;
}

static far_status take_step(far_collective *collective, const struct step *step,
                            size_t exchange_length, uint64_t deadline)
{
    uint64_t number = atomic_load(&collective->sent);
    far_wait_expect(collective->group, collective->serving, step->from);
    collective->failed_rank = step->to;
    FAR_TRY(send_step(collective, step, number, exchange_length));
    atomic_store(&collective->sent, number + 1);

    far_rma_state *rma = collective->group->rma;
    struct awaited awaited = {rma, message_key(collective->id, number), number,
                              .arrivals = atomic_load(&rma->arrivals) - 1};
    if (collective->serial)
        awaited.sync_words = FAR_CONTAINER(collective, far_window, collective)->sync_words;
    collective->failed_rank = step->from;
    FAR_TRY(await_step(collective, step->from, &awaited, deadline));
    struct message *message = awaited.message;
    if (!message)
        return FAR_OK;
    far_status status = FAR_OK;
    if (message->exchange_length != exchange_length || message->length != step->length)
        status = FAR_FAIL(FAR_ERR_MISMATCH,
                          "it gives %" PRIu64 " bytes to the exchange, and this rank %zu",
                          message->exchange_length, exchange_length);
    else if (step->length)
        memcpy(step->in, message->bytes, step->length);
    if (!collective->loss.word)
        collective->loss = message->loss;
    free(message);
    return status;
}

/* Bruck's algorithm: `rotated` collects the ranks' parts, starting with this rank's, and doubles in
 * each round. A rank thus talks to a logarithmic number of others, and to the same ones each
 * time. */
static far_status gather_rotated(far_collective *collective, uint8_t *rotated, size_t length)
{
    const far_group *group = collective->group;
    uint64_t deadline = group->options.timeout == FAR_FOREVER
                            ? FAR_FOREVER
                            : far_after(far_now(), group->options.timeout);
    for (uint32_t have = 1; have < group->size; have *= 2) {
        size_t bytes = far_min(have, group->size - have) * length;
        size_t done = 0;
        do {
            struct step step = {.to = (group->rank + group->size - have) % group->size,
                                .from = (group->rank + have) % group->size,
                                .out = rotated + done,
                                .in = rotated + have * length + done,
                                .length = far_min(bytes - done, FAR_RMA_MAX_BODY)};
            FAR_TRY(take_step(collective, &step, length, deadline));
            done += step.length;
        } while (done < bytes);
    }
    return FAR_OK;
}

static far_status gather(far_collective *collective, const void *own, void *all, size_t length)
{
    const far_group *group = collective->group;
    uint8_t nothing = 0;
    if (!length)
        return gather_rotated(collective, &nothing, 0);
    collective->failed_rank = group->rank;
    uint8_t *rotated = reallocarray(NULL, group->size, length);
    if (!rotated)
        return FAR_FAIL_MEMORY("an exchange");
    memcpy(rotated, own, length);
    far_status status = gather_rotated(collective, rotated, length);
    if (status == FAR_OK) {
        size_t before = group->rank * length;
        size_t after = (group->size - group->rank) * length;
        memcpy((uint8_t *)all + before, rotated, after);
        memcpy(all, rotated + after, before);
    }
    free(rotated);
    return status;
}

static void mark_broken(far_collective *collective, far_status cause)
{
    collective->failure = cause;
    atomic_store(&collective->sent, FAR_SENT_BROKEN);
}

void far_collective_break(far_collective *collective, far_status cause)
{
    far_lock(&collective->lock);
    if (collective->failure == FAR_OK) {
        collective->failed_rank = collective->group->rank;
        mark_broken(collective, cause);
    }
    far_unlock(&collective->lock);
}

/* The cause does not change once `sent` shows the break. */
far_status far_collective_check(far_collective *collective)
{
    if (atomic_load(&collective->sent) != FAR_SENT_BROKEN)
        return FAR_OK;
    return far_fail(collective->failure, "an earlier collective call failed with rank %" PRIu32,
                    collective->failed_rank);
}

far_status far_collective_synchronize(far_collective *collective, far_serving *serving,
                                      far_loss loss, const void *own, void *all, size_t length)
{
    if (!far_try_lock(&collective->lock)) {
        far_serving_stop(serving);
        far_lock(&collective->lock);
    }
    collective->serving = serving;
    collective->loss = loss;
    far_status status = far_collective_check(collective);
    if (status == FAR_OK && (status = gather(collective, own, all, length)) != FAR_OK) {
        far_fail(status, "rank %" PRIu32 ": %s", collective->failed_rank, far_last_error());
        mark_broken(collective, status);
    } else if (status == FAR_OK && FAR_UNLIKELY(collective->loss.word)) {
        status = far_loss_raise(collective->loss);
        collective->failed_rank = collective->loss.origin;
        if (collective->serial)
            mark_broken(collective, status);
    }
    far_unlock(&collective->lock);
    far_serving_stop(serving);
    return status;
}

far_status far_collective_gather(far_collective *collective, const void *own, void *all,
                                 size_t length)
{
    far_serving serving = {.agent = collective->group->rma->agent};
    return far_collective_synchronize(collective, &serving, (far_loss){0}, own, all, length);
}
