#include "window/ping.h"

#include "window/group.h"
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
static far_standing find_standing(far_hub *hub, uint64_t lineage, uint64_t instance,
                                  uint64_t serial, uint64_t first_suspect)
{
    if (instance > (uintptr_t)far_table_get(&hub->lineages, lineage))
        return (far_standing){0};
    far_group *group = far_table_get(&hub->groups, far_group_id(lineage, instance));
    if (!group)
        return (far_standing){.sent = FAR_SENT_GONE};
    uint64_t suspect = find_suspect(group, first_suspect);
    if (serial > group->windows_made)
        return (far_standing){0, suspect};
    far_window *window = far_table_get(&hub->windows, far_circle_id(group->id, serial));
    if (serial && !window)
        return (far_standing){FAR_SENT_GONE, suspect};

    far_circle *circle = serial ? &window->circle : &group->circle;
    bool idle = far_try_lock(&circle->lock);
    uint64_t sent = atomic_load(&circle->sent);
    if (idle)
        far_unlock(&circle->lock);
    return (far_standing){sent, idle || sent == FAR_SENT_BROKEN ? suspect : 0};
}

far_status far_circle_answer_ping(far_hub *hub, const far_ask *ask)
{
    const uint64_t *words = ask->head.words;
    if (ask->reply_length != sizeof(far_standing))
        return far_ask_refuse(ask);
    far_lock(&hub->lock);
    far_standing standing = find_standing(hub, words[0], words[1], words[2], words[3]);
    far_unlock(&hub->lock);
    memcpy(ask->reply, &standing, sizeof standing);
    return FAR_OK;
}

/* ---- Sending pings ---- */

static void suspect_rank(const far_group *group, uint64_t rank)
{
    atomic_store(&group->members[rank].peer->suspected, true);
}

/* Asks for the next suspect after the one in `progress`, so that no suspect can hide another. */
static far_status ask_standing(const far_circle *circle, uint32_t rank, far_standing *standing)
{
    const far_group *group = circle->group;
    far_ask ask = {.head = {FAR_VERB_PING, .words = {group->lineage, group->instance,
                                                     circle->serial, standing->suspect}},
                   .reply = standing,
                   .reply_length = sizeof *standing};
    far_status status = far_ask_now(group->members[rank].peer, &ask);
    /* A ping changes nothing, so its outcome does not matter. */
    FAR_TRY(status == FAR_ERR_UNKNOWN_OUTCOME ? FAR_ERR_PEER_LOST : status);
    if (standing->suspect > group->size)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "it suspects a rank that does not exist");
    /* Record the suspects, so that a rank that waits for this rank in another context learns
     * them. */
    if (standing->sent >= FAR_SENT_BROKEN && standing->suspect)
        suspect_rank(group, standing->suspect - 1);
    if (standing->sent == FAR_SENT_GONE)
        suspect_rank(group, rank);
    return FAR_OK;
}

far_status far_circle_ping(const far_circle *circle, uint32_t rank)
{
    far_standing standing = {0};
    FAR_TRY(ask_standing(circle, rank, &standing));
    return standing.sent == FAR_SENT_GONE
               ? FAR_FAIL(FAR_ERR_PEER_LOST, "it has released the window")
               : FAR_OK;
}

far_status far_circle_check_on(far_circle *circle, uint32_t from, uint64_t step,
                               far_standing *standing)
{
    FAR_TRY(ask_standing(circle, from, standing));
    if (standing->sent > step)
        return far_fail(FAR_ERR_PEER_LOST, "it has %s",
                        standing->sent == FAR_SENT_GONE
                            ? "released the group or window"
                            : "given up, since another rank has failed");
    if (!standing->suspect)
        return FAR_OK;
    uint32_t suspect = (uint32_t)(standing->suspect - 1);
    far_error pinged;
    far_error_keep(&pinged, far_circle_ping(circle, suspect));
    if (pinged.status != FAR_ERR_PEER_LOST)
        return FAR_OK;
    /* The suspect can have finished the exchange before it left only if `from` has begun it. */
    FAR_TRY(ask_standing(circle, from, standing));
    if (!standing->suspect || standing->sent > step)
        return FAR_OK;
    circle->culprit = suspect;
    return far_error_raise(&pinged);
}
