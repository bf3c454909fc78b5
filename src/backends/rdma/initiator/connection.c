/* A rail's connection: it is created, accepted by the owner, connected and probed, and after any
 * error it is replaced as a whole. The steps that may block run as the rail's task. */
#include "backends/rdma/initiator/rail.h"
#include "backends/rdma/room.h"

#include <stdio.h>

#define FIRST_PAUSE (250 * FAR_MILLISECOND)
#define LONGEST_PAUSE (8 * FAR_SECOND)

/* A short write shows that packets pass, and gives the latency. The others show that full packets
 * pass each way, which a switch with a smaller MTU would drop. */
static const struct {
    far_rdma_verb verb;
    uint32_t length;
} probes[] = {{FAR_RDMA_WRITE, 1},
              {FAR_RDMA_WRITE, FAR_RDMA_SINK_BYTES},
              {FAR_RDMA_READ, FAR_RDMA_SINK_BYTES}};

static void run_task(far_task *task);

static void begin_task(far_rdma_rail *rail, far_rdma_rail_state state)
{
    far_rdma *rdma = rail->link->rdma;
    rail->state = state;
    if (rail->working) /* the task begins the closing when it is done with its step */
        return;
    rail->working = true;
    rail->task.run = run_task;
    atomic_fetch_add(&rail->link->helpers, 1); /* even once the gate is closed */
    far_work_queue_add(state == FAR_RDMA_RAIL_CLOSING ? &rdma->disconnecting
                                                      : &rail->domain->connecting,
                       &rail->task);
}

/* ---- Closing ---- */

void far_rdma_rail_reset(far_rdma_rail *rail)
{
    if (rail->state != FAR_RDMA_RAIL_CLOSED && rail->state != FAR_RDMA_RAIL_CLOSING)
        begin_task(rail, FAR_RDMA_RAIL_CLOSING);
}

static bool lost_only_full_packets(const far_rdma_rail *rail)
{
    return rail->state == FAR_RDMA_RAIL_PROBING && rail->probes_passed > 0;
}

void far_rdma_rail_fail(far_rdma_rail *rail)
{
    far_rdma_link *link = rail->link;
    bool tries_small = lost_only_full_packets(rail) && !rail->small_packets;
    if (lost_only_full_packets(rail))
        (void)far_fail(FAR_ERR_DEVICE, "long packets are lost, so check the switches' MTU: %s",
                       far_last_error());
    (void)far_fail(FAR_ERR_DEVICE, "the rail %s>%s to '%s' %s: %s",
                   rail->domain->port->address.name, link->remote_ports[rail->remote_port].name,
                   far_rdma_peer_name(link), tries_small ? "goes on with short packets" : "is down",
                   far_last_error());
    far_log(rail->health == FAR_RDMA_FAILED || rail->for_messages ? FAR_LOG_DEBUG : FAR_LOG_WARN,
            "%s: %s", rail->provider->name, far_last_error());
    rail->small_packets = tries_small;
    if (!tries_small) {
        far_lock(&link->lock);
        (void)snprintf(link->cause, sizeof link->cause, "%s", far_last_error());
        far_unlock(&link->lock);
        rail->pause = far_min(far_max(2 * rail->pause, FIRST_PAUSE), LONGEST_PAUSE);
        rail->failed_at = far_now();
        rail->retry_at = rail->failed_at + rail->pause;
        rail->health = FAR_RDMA_FAILED;
        rail->refusals = 0;
        far_rdma_link_announce(link);
    }
    far_rdma_rail_reset(rail);
}

static void end_each(far_dlist *list, far_chunk_queue *in_doubt)
{
    FAR_DLIST_EACH (node, list) {
        far_rdma_op *op = far_rdma_op_at(node);
        bool posted = list == &op->rail->posted;
        if (op->scattering || (posted && op->chunk->kind != FAR_CHUNK_READ))
            far_chunk_push(in_doubt, far_rdma_op_detach(op));
        else if (op->attempt)
            far_rdma_op_end(op, FAR_PENDING);
    }
}

/* The card touches no local memory any more, but what it has sent may still be on the wire. */
static void end_attempt(far_rdma_rail *rail, bool drained)
{
    far_chunk_queue in_doubt = {0};
    end_each(&rail->posted, &in_doubt);
    end_each(&rail->asking, &in_doubt);
    end_each(&rail->ready, &in_doubt);
    end_each(&rail->waiting, &in_doubt);
    far_rdma_keys_clear(rail);

    uint8_t bytes[FAR_RDMA_HEADER_BYTES + 1];
    far_writer request = far_rdma_request_begin(rail, FAR_RDMA_DISCONNECT, bytes, sizeof bytes);
    far_write_number(&request, drained, 1);
    size_t reply = rail->for_messages ? FAR_MAX_CONTROL : 0;
    if (in_doubt.first)
        far_control_fence(rail->link->control, &in_doubt, bytes, request.used, reply);
    else if (rail->owner_has_it) /* if this is lost, the next connect or the client's end does it */
        (void)far_control_send(rail->link->control, bytes, request.used, reply, NULL, NULL);
    rail->owner_has_it = rail->armed = rail->pinging = false;
    rail->attempt++;
    rail->state = FAR_RDMA_RAIL_CLOSED;
    rail->rescan = true;
    if (rail->health != FAR_RDMA_UP)
        far_rdma_link_announce(rail->link);
}

/* ---- Probing ---- */

static far_status post_probe(far_rdma_rail *rail)
{
    far_rdma_verb verb = probes[rail->probes_passed].verb;
    rail->probe_request =
        (far_rdma_request){far_rdma_place_at(rail->domain->scratch.local,
                                             verb == FAR_RDMA_READ ? FAR_RDMA_SINK_BYTES : 0),
                           rail->sink, probes[rail->probes_passed].length};
    rail->probe =
        (far_rdma_work){.verb = verb, .urgent = true, .requests = &rail->probe_request, .count = 1};
    rail->probed_at = far_now();
    far_status status = rail->provider->post(rail->connection, &rail->probe);
    return status == FAR_PENDING ? far_fail(FAR_ERR_DEVICE, "a new connection is full") : status;
}

void far_rdma_rail_probed(far_rdma_rail *rail)
{
    uint64_t took = far_now() - rail->probed_at;
    rail->latency = rail->probes_passed ? far_min(rail->latency, took) : took;
    if (++rail->probes_passed < FAR_COUNT(probes)) {
        if (post_probe(rail) != FAR_OK)
            far_rdma_rail_fail(rail);
        return;
    }
    rail->state = FAR_RDMA_RAIL_READY;
    rail->rescan = true;
    rail->down = false;
    if (rail->health != FAR_RDMA_UP)
        far_rdma_link_announce(rail->link);
    rail->health = FAR_RDMA_UP;
}

/* ---- Connecting ---- */

void far_rdma_rail_connect(far_rdma_rail *rail)
{
    rail->moves = atomic_load(&rail->domain->port->moves);
    if (far_rdma_port_check(rail->domain->port, rail->moves) == FAR_OK)
        begin_task(rail, FAR_RDMA_RAIL_CREATING);
    else
        far_rdma_rail_fail(rail);
}

static void on_accepted(far_rdma_question *question, far_status status, far_reader *reply)
{
    far_rdma_rail *rail = question->rail;
    if (status == FAR_OK) {
        rail->sink = far_rdma_place_read(reply);
        if (reply->failed || reply->left > sizeof rail->endpoint)
            status = FAR_FAIL(FAR_ERR_PROTOCOL, "the answer to a connect is malformed");
    }
    if (status != FAR_OK) {
        far_rdma_rail_fail(rail);
        return;
    }
    memcpy(rail->endpoint, reply->at, reply->left);
    rail->endpoint_length = reply->left;
    begin_task(rail, FAR_RDMA_RAIL_CONNECTING);
}

static far_status ask_owner(far_rdma_rail *rail)
{
    uint8_t bytes[FAR_RDMA_HEADER_BYTES + 2 + FAR_RDMA_ENDPOINT_BYTES];
    far_writer request = far_rdma_request_begin(rail, FAR_RDMA_CONNECT, bytes, sizeof bytes);
    far_write_number(&request, rail->remote_port, 1);
    far_write_number(&request,
                     (rail->for_messages ? FAR_RDMA_FOR_MESSAGES : 0) |
                         (rail->small_packets ? FAR_RDMA_SMALL_PACKETS : 0),
                     1);
    far_write_bytes(&request, rail->endpoint, rail->endpoint_length);
    rail->state = FAR_RDMA_RAIL_ASKING;
    rail->owner_has_it = true;
    return far_rdma_ask(rail, &request, FAR_RDMA_PLACE_BYTES + FAR_RDMA_ENDPOINT_BYTES, on_accepted,
                        NULL);
}

/* ---- The task ---- */

/* Runs without the lock. No other thread uses the connection, the mailbox or the endpoint in these
 * states. */
static far_status take_step(far_rdma_rail *rail, far_rdma_rail_state step,
                            const far_rdma_shape *shape, bool drained)
{
    if (step == FAR_RDMA_RAIL_CREATING) {
        far_writer ours = {.buffer = rail->endpoint, .capacity = sizeof rail->endpoint};
        FAR_TRY(far_rdma_connection_make(rail->domain, shape, NULL, &ours, &rail->connection));
        rail->endpoint_length = ours.used;
        return FAR_OK;
    }
    if (step == FAR_RDMA_RAIL_CONNECTING) {
        far_reader theirs = {rail->endpoint, rail->endpoint_length, false};
        FAR_TRY(rail->provider->connect(rail->connection, theirs));
        return shape->messages
                   ? far_rdma_mailbox_open(rail->domain, rail->connection, &rail->mailbox)
                   : FAR_OK;
    }
    if (rail->connection)
        (void)rail->provider->destroy(rail->connection, drained); /* only an owner's end may stay */
    rail->connection = NULL;
    far_rdma_mailbox_close(rail->mailbox);
    rail->mailbox = NULL;
    return FAR_OK;
}

static far_status follow_step(far_rdma_rail *rail, far_rdma_rail_state step)
{
    if (step == FAR_RDMA_RAIL_CREATING)
        return ask_owner(rail);
    rail->state = FAR_RDMA_RAIL_PROBING;
    rail->probes_passed = 0;
    return post_probe(rail);
}

static void run_task(far_task *task)
{
    far_rdma_rail *rail = FAR_CONTAINER(task, far_rdma_rail, task);
    far_rdma_link *link = rail->link;
    far_lock(&rail->lock);
    far_rdma_rail_state step = rail->state;
    far_rdma_shape shape = {rail->for_messages, rail->small_packets, &rail->waiter.task};
    bool drained = far_dlist_empty(&rail->posted) && rail->probes_passed == FAR_COUNT(probes);
    far_rdma_rail_unlock(rail);

    if (step == FAR_RDMA_RAIL_CLOSING && rail->connection && rail->provider->drain)
        drained = rail->provider->drain(rail->connection);
    far_status status = take_step(rail, step, &shape, drained);

    far_lock(&rail->lock);
    rail->working = false;
    if (step == FAR_RDMA_RAIL_CLOSING)
        end_attempt(rail, drained || far_dlist_empty(&rail->posted));
    else if (rail->state == FAR_RDMA_RAIL_CLOSING)
        begin_task(rail, FAR_RDMA_RAIL_CLOSING);
    else if (status != FAR_OK || follow_step(rail, step) != FAR_OK)
        far_rdma_rail_fail(rail);
    far_rdma_rail_unlock(rail);
    far_gate_leave(&link->helpers);
}
