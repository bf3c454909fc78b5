#include "group/ping.h"

#include "group/group.h"
#include "window/window.h"

#include <string.h>

/* ---- Answering a ping ---- */

/* Returns 1 + the first suspected rank from `first` on, wrapping around, or 0 if there is none. */
static uint64_t find_suspect(const far_group *group, uint64_t first)
{
    for (uint64_t i = 0; i < group->size; i++) {
        uint64_t rank = (first % group->size + i) % group->size;
        if (atomic_load(&group->members[rank].peer->suspected))
            return rank + 1;
    }
    return 0;
}

/* The caller holds the RMA state's lock. A context that does not exist yet has sent no steps. */
static far_collective_progress find_progress(far_rma_state *rma, uint64_t members_hash,
                                             uint64_t instance, uint64_t serial,
                                             uint64_t first_suspect)
{
    if (instance > (uintptr_t)far_table_get(&rma->instance_counts, members_hash))
        return (far_collective_progress){0};
    far_group *group = far_table_get(&rma->groups, far_group_id(members_hash, instance));
    if (!group)
        return (far_collective_progress){.sent = FAR_SENT_RELEASED};
    uint64_t suspect = find_suspect(group, first_suspect);
    if (serial > group->windows_made)
        return (far_collective_progress){0, suspect};
    far_window *window = far_table_get(&rma->windows, far_collective_id(group->id, serial));
    if (serial && !window)
        return (far_collective_progress){FAR_SENT_RELEASED, suspect};

    far_collective *collective = serial ? &window->collective : &group->collective;
    bool idle = far_try_lock(&collective->lock);
    uint64_t sent = atomic_load(&collective->sent);
    if (idle)
        far_unlock(&collective->lock);
    return (far_collective_progress){sent, idle || sent == FAR_SENT_BROKEN ? suspect : 0};
}

far_status far_collective_answer_ping(far_rma_state *rma, const far_rma_call *call)
{
    const uint64_t *words = call->header.words;
    if (call->reply_length != sizeof(far_collective_progress))
        return far_rma_call_refuse(call);
    far_lock(&rma->lock);
    far_collective_progress progress = find_progress(rma, words[0], words[1], words[2], words[3]);
    far_unlock(&rma->lock);
    memcpy(call->reply, &progress, sizeof progress);
    return FAR_OK;
}

/* ---- Sending pings ---- */

static void suspect_rank(const far_group *group, uint64_t rank)
{
    atomic_store(&group->members[rank].peer->suspected, true);
}

/* Asks for the next suspect after the one in `progress`, so that no suspect can hide another. */
static far_status query_progress(const far_collective *collective, uint32_t rank,
                                 far_collective_progress *progress)
{
    const far_group *group = collective->group;
    far_rma_call call = {.header = {FAR_RMA_PING, .words = {group->members_hash, group->instance,
                                                            collective->serial, progress->suspect}},
                         .reply = progress,
                         .reply_length = sizeof *progress};
    far_status status = far_rma_call_run(group->members[rank].peer, &call);
    /* A ping changes nothing, so its outcome does not matter. */
    FAR_TRY(status == FAR_ERR_UNKNOWN_OUTCOME ? FAR_ERR_PEER_LOST : status);
    if (progress->suspect > group->size)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "it suspects a rank that does not exist");
    /* Record the suspects, so that a rank that waits for this rank in another context learns
     * them. */
    if (progress->sent >= FAR_SENT_BROKEN && progress->suspect)
        suspect_rank(group, progress->suspect - 1);
    if (progress->sent == FAR_SENT_RELEASED)
        suspect_rank(group, rank);
    return FAR_OK;
}

static far_status explain_absence(uint64_t sent)
{
    return far_fail(FAR_ERR_PEER_LOST, "it has %s",
                    sent == FAR_SENT_RELEASED ? "released the group or window"
                                              : "given up, since another rank has failed");
}

far_status far_collective_ping(const far_collective *collective, uint32_t rank, uint64_t limit)
{
    far_collective_progress progress = {0};
    FAR_TRY(query_progress(collective, rank, &progress));
    return progress.sent >= limit ? explain_absence(progress.sent) : FAR_OK;
}

far_status far_collective_check_sender(far_collective *collective, uint32_t from, uint64_t step,
                                       far_collective_progress *progress)
{
    FAR_TRY(query_progress(collective, from, progress));
    if (progress->sent > step)
        return explain_absence(progress->sent);
    if (!progress->suspect)
        return FAR_OK;
    uint32_t suspect = (uint32_t)(progress->suspect - 1);
    far_error pinged;
    far_error_keep(&pinged, far_collective_ping(collective, suspect, FAR_SENT_RELEASED));
    if (pinged.status != FAR_ERR_PEER_LOST)
        return FAR_OK;
    /* The suspect can have finished the exchange before it left only if `from` has begun it. */
    FAR_TRY(query_progress(collective, from, progress));
    if (!progress->suspect || progress->sent > step)
        return FAR_OK;
    collective->failed_rank = suspect;
    return far_error_raise(&pinged);
}
