#include "backends/rdma/slots.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/error.h>

#include <stdlib.h>

/* After an initiator has returned a buffer, peers that were refused one have priority for this
 * long. */
#define YIELD_TIME (20 * FAR_MILLISECOND)

/* A caller that lives gives idle buffers back far sooner. */
#define ABANDONED_AFTER (2 * FAR_SECOND)

/* One more than tcp's, which can go on without. */
#define LINGERING_QUARTERS 3

struct far_rdma_slot {
    far_stage *stage;

    /* These describe the slot's current copy. */
    far_rdma_message answer;
    far_error refusal;
    far_session *session; /* entered for the copy, or null */
    far_region_table entered;
};

int far_rdma_slot_of_key(uint64_t key)
{
    for (int slot = 0; slot < FAR_RDMA_SLOTS; slot++)
        if (key == FAR_RDMA_SLOT_KEY(slot))
            return slot;
    return -1;
}

static far_status take_stage(far_rdma *rdma, const far_rdma_slots *slots, far_stage **stage)
{
    uint64_t now = far_now();
    bool returned = now < slots->returned_at + YIELD_TIME;
    far_status status = FAR_PENDING;
    if (!returned || now >= rdma->slot_refused_at + YIELD_TIME)
        status =
            far_stage_acquire(rdma->staging, FAR_RDMA_CHUNK_BYTES, FAR_RDMA_CHUNK_BYTES, stage);
    if (status == FAR_OK && !far_stage_may_hold_for_peer(*stage, LINGERING_QUARTERS)) {
        far_stage_release(*stage);
        status = FAR_PENDING;
    }
    if (status != FAR_PENDING)
        return status;
    if (!returned && !slots->slots[0])
        rdma->slot_refused_at = now;
    return FAR_FAIL(FAR_ERR_BUSY, "the owner's staging_memory is taken");
}

far_status far_rdma_slots_grant(far_rdma *rdma, far_rdma_slots *slots, far_rdma_grants *grants,
                                far_rdma_message *answer)
{
    struct far_rdma_slot **slot = &slots->slots[far_rdma_slot_of_key(answer->words[1])];
    if (!*slot) {
        far_stage *stage = NULL;
        FAR_TRY(take_stage(rdma, slots, &stage));
        if (!(*slot = calloc(1, sizeof **slot))) {
            far_stage_release(stage);
            return FAR_FAIL_MEMORY("a staging buffer");
        }
        memset(stage->bytes, 0, stage->capacity); /* hides other peers' data */
        (*slot)->stage = stage;
    }
    slots->used_at = far_now();
    return far_rdma_grant(rdma, grants, NULL, (*slot)->stage, answer);
}

bool far_rdma_slots_are_abandoned(const far_rdma_slots *slots)
{
    bool any = false;
    for (int slot = 0; slot < FAR_RDMA_SLOTS; slot++)
        any |= slots->slots[slot] != NULL;
    return any && !slots->copies && far_now() >= slots->used_at + ABANDONED_AFTER;
}

void far_rdma_slots_trim(far_rdma_slots *slots, const far_rdma_grants *grants)
{
    for (int slot = 0; slot < FAR_RDMA_SLOTS; slot++) {
        bool granted = false;
        for (size_t port = 0; port < FAR_RDMA_PORTS; port++)
            granted |= far_table_get(&grants->by_port[port], FAR_RDMA_SLOT_KEY(slot)) != NULL;
        if (granted || !slots->slots[slot])
            continue;
        far_stage_release(slots->slots[slot]->stage);
        free(slots->slots[slot]);
        slots->slots[slot] = NULL;
        slots->returned_at = far_now();
    }
}

static far_status add_ranges(far_rdma *rdma, const far_rdma_message *request, far_stage *stage,
                             far_region_table *entered)
{
    far_operation operation = request->kind == FAR_RDMA_GATHER ? FAR_READ : FAR_WRITE;
    far_reader reader = {.at = request->tail, .left = request->tail_length};
    for (size_t position = 0; reader.left;) {
        uint64_t key = far_read_number(&reader, 8);
        uint64_t offset = far_read_number(&reader, 8);
        uint64_t length = far_read_number(&reader, 4);
        far_region **region = &entered->regions[entered->count];
        FAR_TRY(far_region_authorize(rdma->agent, key, operation, region));
        entered->count++;
        const far_region_view *view = far_region_view_of(*region);
        if (view->kind != FAR_KIND_GPU || !far_within(offset, length, view->length) ||
            !far_within(position, length, stage->capacity))
            return FAR_FAIL(FAR_ERR_RANGE, "a staged range lies outside its region or its buffer");
        FAR_TRY(far_stage_add(stage, view, offset, position, length));
        position += length;
    }
    return FAR_OK;
}

far_status far_rdma_slots_copy(far_rdma *rdma, far_rdma_slots *slots, far_session *session,
                               const far_rdma_message *request)
{
    struct far_rdma_slot *slot =
        request->words[0] < FAR_RDMA_SLOTS ? slots->slots[request->words[0]] : NULL;
    for (size_t i = 0; i < slots->copies; i++)
        slot = slots->copying[i] == slot ? NULL : slot;
    if (!slot || request->tail_length % FAR_RDMA_RANGE_BYTES ||
        request->tail_length / FAR_RDMA_RANGE_BYTES > FAR_RDMA_CHUNK_BLOCKS)
        return FAR_ERR_PROTOCOL;
    slots->copying[slots->copies++] = slot;
    slot->answer = *request;
    slot->answer.tail_length = slot->entered.count = 0;
    far_status status = far_session_enter(session);
    slot->session = status == FAR_OK ? session : NULL;
    if (status == FAR_OK)
        status = add_ranges(rdma, request, slot->stage, &slot->entered);
    far_error_keep(&slot->refusal, status);
    if (status != FAR_OK)
        far_stage_forget(slot->stage);
    (request->kind == FAR_RDMA_GATHER ? far_stage_gather : far_stage_scatter)(slot->stage);
    return FAR_OK;
}

bool far_rdma_slots_reap(far_rdma_slots *slots, far_rdma_message *answer)
{
    struct far_rdma_slot *slot = slots->copies ? slots->copying[0] : NULL;
    if (!slot || far_stage_is_running(slot->stage))
        return false;
    slots->copies--;
    slots->used_at = far_now();
    for (size_t i = 0; i < slots->copies; i++)
        slots->copying[i] = slots->copying[i + 1];
    far_regions_leave(&slot->entered);
    if (slot->session)
        far_session_leave(slot->session);
    *answer = slot->answer;
    answer->status = slot->refusal.status != FAR_OK ? far_error_raise(&slot->refusal)
                                                    : far_stage_test(slot->stage);
    return true;
}
