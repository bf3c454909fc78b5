/* Turns an operation into one list of work requests, of which only the last is signalled. */
#include "backends/rdma/link.h"

/* There is a request for each segment, and a flush for each region and for the sink. */
enum { MAX_REQUESTS = 2 * FAR_RDMA_CHUNK_BLOCKS + 1, POSTED_AT_ONCE = 64 };

struct request {
    uint64_t local;
    uint64_t remote;
    uint32_t length;
    uint32_t local_key;
    uint32_t remote_key;
    enum ibv_wr_opcode opcode;
};

struct request_list {
    size_t count;
    struct request requests[MAX_REQUESTS];
};

static void append(struct request_list *list, struct request next)
{
    struct request *last = list->count ? &list->requests[list->count - 1] : NULL;
    if (last && last->local + last->length == next.local && last->local_key == next.local_key &&
        last->remote + last->length == next.remote && last->remote_key == next.remote_key &&
        last->opcode == next.opcode)
        last->length += next.length;
    else
        list->requests[list->count++] = next;
}

static void add_segments(const far_rdma_op *op, struct request_list *list)
{
    const far_batch *batch = &op->batch;
    bool reads = op->chunk->kind == FAR_CHUNK_READ;
    uint64_t position = 0;
    for (const far_segment *each = batch->segments; each < batch->segments + batch->count; each++) {
        const far_registration *pin = op->stage_pin;
        uint64_t local = 0;
        if (op->staged_locally) {
            local = (uintptr_t)op->stage->bytes + position;
        } else {
            pin = op->pins[each->local_region];
            local =
                far_region_view_of(batch->local.regions[each->local_region])->address + each->local;
        }
        const far_rdma_key *key = op->slot_key ? op->slot_key : op->keys[each->remote_region];
        append(list,
               (struct request){local, key->address + (op->slot_key ? position : each->remote),
                                each->length, ((const struct ibv_mr *)pin->handle)->lkey,
                                key->remote_key, reads ? IBV_WR_RDMA_READ : IBV_WR_RDMA_WRITE});
        position += each->length;
    }
}

/* A write is acknowledged once the owner's card has it, which may be before the owner's memory
 * does. A read that follows cannot pass the write on the bus, and costs no further round trip. */
static void add_flushes(const far_rdma_op *op, struct request_list *list)
{
    const far_rdma_rail *rail = op->rail;
    const struct ibv_mr *sink = rail->port->sink;
    struct request flush = {.local = (uintptr_t)sink->addr + sink->length - 1,
                            .length = 1,
                            .local_key = sink->lkey,
                            .opcode = IBV_WR_RDMA_READ};
    for (uint32_t i = 0; !op->slot_key && i < op->batch.remote.count; i++) {
        const far_region_view *view = far_region_view_of(op->batch.remote.regions[i]);
        flush.remote = op->keys[i]->address;
        flush.remote_key = op->keys[i]->remote_key;
        if (view->kind == FAR_KIND_GPU && !(view->flags & FAR_REGION_NO_REMOTE_READ))
            append(list, flush);
    }
    flush.remote = rail->sink_address;
    flush.remote_key = rail->sink_key;
    append(list, flush);
}

static int post_list(struct ibv_qp *qp, const struct request_list *list, uint64_t id)
{
    struct ibv_send_wr work[POSTED_AT_ONCE];
    struct ibv_sge pieces[POSTED_AT_ONCE];
    int error = 0;
    for (size_t done = 0; !error && done < list->count;) {
        size_t count = far_min(list->count - done, POSTED_AT_ONCE);
        for (size_t i = 0; i < count; i++) {
            const struct request *each = &list->requests[done++];
            pieces[i] = (struct ibv_sge){each->local, each->length, each->local_key};
            work[i] =
                (struct ibv_send_wr){.wr_id = id,
                                     .next = i + 1 < count ? &work[i + 1] : NULL,
                                     .sg_list = &pieces[i],
                                     .num_sge = 1,
                                     .opcode = each->opcode,
                                     .send_flags = done == list->count ? IBV_SEND_SIGNALED : 0,
                                     .wr.rdma = {each->remote, each->remote_key}};
        }
        struct ibv_send_wr *refused;
        error = ibv_post_send(qp, work, &refused);
    }
    return error;
}

far_status far_rdma_post(far_rdma_op *op)
{
    far_rdma_rail *rail = op->rail;
    size_t index = (op->chunk->flags & FAR_CHUNK_URGENT) != 0;
    far_rdma_queue *queue = &rail->queues[index];
    if (queue->room <= op->batch.count + op->batch.remote.count)
        return FAR_PENDING;
    if (!op->staged_locally) {
        FAR_TRY(far_regions_enter(&op->batch.local));
        op->entered = true;
    }
    struct request_list list;
    list.count = 0;
    add_segments(op, &list);
    if (op->chunk->kind == FAR_CHUNK_WRITE)
        add_flushes(op, &list);

    if (!far_rdma_rail_has_posted(rail)) {
        rail->moved_at = far_now();
        far_rdma_schedule_tick(rail->link, rail->moved_at + FAR_RDMA_STALL_TIMEOUT);
    }
    op->requests = (uint32_t)list.count;
    queue->room -= op->requests;
    far_dlist_remove(&op->node);
    far_dlist_append(&queue->posted, &op->node);
    int error = post_list(queue->qp, &list, index);
    if (error) {
        (void)far_verbs_fail(error, "ibv_post_send", rail->port->address.name);
        far_rdma_rail_fail(rail);
    }
    return FAR_OK;
}
