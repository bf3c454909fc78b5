/* Serves a connection's requests at the owner, mostly on its copy threads. */
#include "backends/local/guest.h"

#include "backends/local/cuda_pull.h"
#include "backends/local/job.h"
#include "base/clock.h"
#include "base/options.h"
#include "core/agent.h"
#include "memory/shared.h"

#include <stdio.h>
#include <string.h>
#include <sys/socket.h>

/* An initiator that sleeps through a long write is woken once for this many answers. */
enum { ANSWERS_A_BELL = 16 };

/* Waking a thread takes as long as a GPU needs for a whole transfer, and between two transfers the
 * initiator has indices to copy. So after GPU work a serving thread spins this many times as
 * long. */
enum { GPU_PATIENCE = 8 };

/* A GPU is polled without a pause for this long, and then between naps. */
#define EAGER_POLLING (2 * FAR_MILLISECOND)
#define NAP (50 * FAR_MICROSECOND)

/* The least time between two migrations of a thread to another processor. A migration takes tens of
 * microseconds, and gains nothing if all processors are busy. */
#define BETWEEN_MOVES (2 * FAR_MILLISECOND)

/* A request that a serving thread has taken. */
struct turn {
    uint32_t number;
    far_request *request;
    far_errand errand; /* a copy, which the initiator cannot change */
    far_layout layout;
};

/* ---- One request ---- */

static far_status check_errand(const far_end *end, const struct turn *turn)
{
    const far_errand *errand = &turn->errand;
    uint64_t room = (end->lane_units - turn->number) * FAR_LANE_UNIT - sizeof(far_request);
    bool pull = errand->path == FAR_PATH_MAPPED || errand->path == FAR_PATH_CMA ||
                errand->path == FAR_PATH_CUDA;
    bool known = errand->kind == FAR_CHUNK_NOTIFY || errand->kind == FAR_CHUNK_CALL ||
                 (errand->kind == FAR_CHUNK_WRITE && pull) ||
                 ((errand->kind == FAR_CHUNK_READ || errand->kind == FAR_CHUNK_WRITE) &&
                  errand->path == FAR_PATH_RING);
    if (!known || errand->keys > FAR_BATCH_REGIONS || errand->views > FAR_BATCH_REGIONS ||
        turn->layout.end > room)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request is malformed");
    return FAR_OK;
}

static far_status admit_regions(const far_end *end, const struct turn *turn,
                                far_region_table *table)
{
    for (table->count = 0; table->count < turn->errand.keys; table->count++) {
        uint64_t key;
        memcpy(&key, turn->request->body + turn->layout.keys + table->count * sizeof key,
               sizeof key);
        FAR_TRY(far_region_admit(end->local->agent, key, (far_operation)turn->errand.kind,
                                 &table->regions[table->count]));
    }
    return FAR_OK;
}

static far_status pull(far_end *end, const struct turn *turn, far_job *job)
{
    far_region_view views[FAR_BATCH_REGIONS];
    const far_region_view *sources[FAR_BATCH_REGIONS];
    uint32_t count = turn->errand.views;
    memcpy(views, turn->request->body + turn->layout.views, count * sizeof *views);
    for (uint32_t i = 0; i < count; i++)
        sources[i] = &views[i];
    far_status status = far_job_pull(job, end, turn->errand.path, sources, count);
    if (status == FAR_REQUEST_DENIED)
        atomic_store(&end->lane->cma_denial, atomic_load(&end->cma_denial));
    if (status == FAR_PENDING)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request names memory that was not lent");
    return status;
}

static far_status copy(far_end *end, const struct turn *turn, const far_region_table *regions)
{
    const far_errand *errand = &turn->errand;
    far_job job;
    far_job_begin(&job, errand->kind, errand->flags, (const void *)turn->request->body,
                  errand->segments);
    FAR_TRY(far_face_of_regions(&job.remote, regions));
    if (errand->path != FAR_PATH_RING)
        return pull(end, turn, &job);
    far_face_of_buffer(&job.local, turn->request->body + turn->layout.payload, errand->payload);
    return far_job_copy_payload(&job, end);
}

static void answer(far_guest *guest, const struct turn *turn, far_status status);

static void finish_on_gpu(far_pull *pull, far_status status)
{
    struct turn turn = {pull->number, far_lane_request(pull->end->lane, pull->number),
                        .errand = pull->errand};
    answer(FAR_CONTAINER(pull->end, far_guest, end), &turn, status);
}

static far_status take_picks(far_pull *pull, const struct turn *turn)
{
    const uint32_t *indices = (const void *)(turn->request->body + sizeof(far_picks));
    if (sizeof(far_picks) + 2 * sizeof *indices * pull->move.count > turn->layout.keys)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request has no room for its indices");
    const far_picks *given = (const void *)turn->request->body;
    pull->picks.length = given->length;
    for (size_t side = 0; side < 2; side++) {
        far_pick_list *list = &pull->picks.lists[side];
        memcpy(list, &given->lists[side], offsetof(far_pick_list, runs));
        memcpy(list->runs, given->lists[side].runs,
               far_min(list->run_count, FAR_PICK_RUNS) * sizeof *list->runs);
        pull->move.indices[side] = indices + side * pull->move.count;
    }
    pull->move.picks = &pull->picks;
    return FAR_OK;
}

static far_status reach_other_side(far_pull *pull, const struct turn *turn)
{
    const far_errand *errand = &turn->errand;
    uint8_t *body = turn->request->body;
    pull->move.count = errand->segments;
    if (errand->path == FAR_PATH_CUDA) {
        pull->move.segments = (const void *)body;
        if (errand->flags & FAR_ERRAND_PICKS)
            FAR_TRY(take_picks(pull, turn));
        pull->source_count = errand->views;
        memcpy(pull->sources, body + turn->layout.views, errand->views * sizeof *pull->sources);
        far_status status = far_pull_sources(pull);
        return status == FAR_PENDING ? far_pull_explain_unlent(pull) : status;
    }
    if (errand->segments > FAR_PULL_SEGMENTS)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "the request has too many segments");
    memcpy(pull->segments, body, errand->segments * sizeof *pull->segments);
    return far_pull_payload(pull, errand->kind == FAR_CHUNK_READ ? FAR_PULL_TO : FAR_PULL_FROM,
                            body + turn->layout.payload, errand->payload);
}

/* Returns FAR_PENDING if the answer will follow. The pull does not need to stay inside the
 * session's gate, since revoking closes the connection, and that drains its pulls. */
static far_status start_on_gpu(far_end *end, const struct turn *turn,
                               const far_region_table *regions)
{
    const far_errand *errand = &turn->errand;
    far_pull *pull = NULL;
    FAR_TRY(far_pull_create(end, errand->kind, errand->flags, &pull));
    pull->finish = finish_on_gpu;
    pull->number = turn->number;
    pull->errand = *errand;
    far_status status = far_pull_regions(
        pull, errand->kind == FAR_CHUNK_READ ? FAR_PULL_FROM : FAR_PULL_TO, regions);
    if (status == FAR_OK)
        status = reach_other_side(pull, turn);
    return far_pull_start(pull, status);
}

static bool needs_gpu(const far_errand *errand, const far_region_table *regions)
{
    return errand->path == FAR_PATH_CUDA ||
           (errand->path == FAR_PATH_RING && regions->count &&
            far_region_view_of(regions->regions[0])->kind == FAR_KIND_GPU);
}

static far_status carry_out(far_guest *guest, const struct turn *turn)
{
    const far_errand *errand = &turn->errand;
    FAR_TRY(check_errand(&guest->end, turn));
    uint8_t *payload = turn->request->body + turn->layout.payload;
    if (errand->kind == FAR_CHUNK_NOTIFY)
        return far_session_notify(guest->session, errand->number, errand->floor, payload,
                                  errand->payload);
    if (errand->kind == FAR_CHUNK_CALL)
        return far_session_call(guest->session, payload, errand->payload, payload + errand->payload,
                                errand->reply);
    FAR_TRY(far_session_enter(guest->session));
    far_region_table regions;
    far_status status = admit_regions(&guest->end, turn, &regions);
    if (status == FAR_OK)
        status = needs_gpu(errand, &regions) ? start_on_gpu(&guest->end, turn, &regions)
                                             : copy(&guest->end, turn, &regions);
    far_regions_leave(&regions);
    far_session_leave(guest->session);
    return status;
}

/* Returns whether the doorbell for the next queued request will do for this answer too. The caller
 * holds the endpoint's lock. */
static bool bell_can_wait(far_guest *guest, const far_errand *errand)
{
    far_lane *lane = guest->end.lane;
    if (errand->path == FAR_PATH_RING || errand->flags & FAR_CHUNK_URGENT ||
        !far_lane_has_more(&lane->bulk, guest->bulk_taken))
        return false;
    uint32_t next = far_lane_peek(&lane->bulk, guest->bulk_taken);
    return next < guest->end.lane_units &&
           far_lane_request(lane, next)->errand.transfer == errand->transfer &&
           ++guest->unrung < ANSWERS_A_BELL;
}

static void answer(far_guest *guest, const struct turn *turn, far_status status)
{
    far_end *end = &guest->end;
    if (status != FAR_OK)
        (void)snprintf((char *)turn->request->body, FAR_MESSAGE_BYTES, "%s", far_last_error());
    atomic_store_explicit(&turn->request->status, status, memory_order_relaxed);

    far_lock(&end->lock);
    bool ring = status != FAR_OK || !bell_can_wait(guest, &turn->errand);
    if (ring)
        guest->unrung = 0;
    far_lane_put(&end->lane->answers, &guest->answers_put, turn->number);
    far_unlock(&end->lock);
    if (ring)
        far_end_ring(end, &end->lane->initiator);
}

/* ---- The FIFOs ---- */

static bool has_urgent(const far_guest *guest)
{
    return far_lane_has_more(&guest->end.lane->urgent, guest->urgent_taken);
}

static bool has_bulk(const far_guest *guest)
{
    return far_lane_has_more(&guest->end.lane->bulk, guest->bulk_taken);
}

static bool take(far_guest *guest, bool bulk_too, uint32_t *number)
{
    far_lane *lane = guest->end.lane;
    far_lock(&guest->end.lock);
    bool urgent = has_urgent(guest);
    bool any = urgent || (bulk_too && has_bulk(guest));
    if (any) {
        _Atomic uint32_t *taken = urgent ? &guest->urgent_taken : &guest->bulk_taken;
        *number = far_lane_peek(urgent ? &lane->urgent : &lane->bulk, *taken);
        atomic_store_explicit(taken, *taken + 1, memory_order_relaxed);
    }
    far_unlock(&guest->end.lock);
    return any;
}

static void summon(far_guest *guest)
{
    far_refs_hold(&guest->refs);
    if (!far_task_schedule(guest->end.local->agent, &guest->task))
        far_guest_drop(guest);
}

static bool initiator_copies_too(const far_errand *errand)
{
    return errand->path == FAR_PATH_RING && !(errand->flags & FAR_ERRAND_RELAYED);
}

/* Moves this thread off the initiator's processor. Two threads that wake each other in turns are
 * apt to be kept on one processor while another idles, above all in a virtual machine on a busy
 * host. */
static void keep_apart(const far_errand *errand)
{
    static _Thread_local uint64_t moved_at;
    if (!initiator_copies_too(errand) || errand->flags & FAR_CHUNK_URGENT ||
        errand->processor != (uint32_t)sched_getcpu() || far_now() - moved_at < BETWEEN_MOVES)
        return;
    far_thread_move_away(pthread_self());
    moved_at = far_now();
}

/* Returns the most threads that should serve the connection. An initiator that copies too needs its
 * half of the processors. */
static unsigned servers_for(const far_guest *guest, const far_errand *errand)
{
    unsigned threads = (unsigned)guest->end.local->settings->threads;
    if (errand->path == FAR_PATH_CUDA && !guest->end.cuda.staging)
        return 1;
    return initiator_copies_too(errand) ? (threads + 1) / 2 : threads;
}

/* Claims the request whose number the caller has checked to lie in the arena. Returns
 * FAR_ERR_CANCELLED if the initiator has cancelled it first. */
static far_status claim(const far_end *end, struct turn *turn)
{
    turn->request = far_lane_request(end->lane, turn->number);
    uint32_t posted = FAR_REQUEST_POSTED;
    bool claimed =
        atomic_compare_exchange_strong(&turn->request->state, &posted, FAR_REQUEST_CLAIMED);
    turn->errand = *(const volatile far_errand *)&turn->request->errand;
    turn->layout = far_layout_of(&turn->errand);
    return claimed ? FAR_OK : far_fail(FAR_ERR_CANCELLED, "it was recalled");
}

far_status far_guest_serve_attached(far_guest *guest, const far_parcel *parcel)
{
    const far_attachment *attachment = &parcel->message.attachment;
    if (attachment->request >= guest->end.lane_units)
        return FAR_FAIL(FAR_ERR_PROTOCOL, "a request lies outside the lane");
    struct turn turn = {.number = (uint32_t)attachment->request};
    void *message = NULL;
    far_status status = claim(&guest->end, &turn);
    if (status == FAR_OK)
        status = far_attachment_map(parcel, &message);
    if (status == FAR_OK)
        status = far_session_notify(guest->session, turn.errand.number, turn.errand.floor, message,
                                    attachment->length);
    far_shared_unmap(message, attachment->length);
    turn.errand.flags = FAR_CHUNK_URGENT;
    answer(guest, &turn, status);
    return FAR_OK;
}

/* Returns false if there was nothing to serve. The caller holds `use`, and the endpoint is up. */
static bool serve_one(far_guest *guest, bool bulk_too)
{
    far_end *end = &guest->end;
    struct turn turn;
    if (!take(guest, bulk_too, &turn.number))
        return false;
    if (turn.number >= end->lane_units) {
        /* The loop then closes the connection. */
        (void)shutdown(end->watch.descriptor, SHUT_RD);
        return false;
    }
    far_status status = claim(end, &turn);
    if (bulk_too && has_bulk(guest) && guest->servers < servers_for(guest, &turn.errand))
        summon(guest);
    keep_apart(&turn.errand);
    if (status == FAR_OK)
        status = carry_out(guest, &turn);
    if (status != FAR_PENDING)
        answer(guest, &turn, status);
    return true;
}

static void count_servers(far_guest *guest, int change)
{
    far_lock(&guest->end.lock);
    unsigned servers = guest->servers + (unsigned)change;
    atomic_store_explicit(&guest->servers, servers, memory_order_relaxed);
    atomic_store(&guest->end.lane->owner.attended, servers);
    far_unlock(&guest->end.lock);
}

/* Spins until a request arrives, and returns false if the thread should stop serving. Only the last
 * serving thread spins, or all of them while GPU copies have staging work. None spins once other
 * work waits for a thread. */
static bool await_request(far_guest *guest, far_agent *agent, uint64_t spin)
{
    for (uint64_t since = 0, patience = spin;; far_relax()) {
        far_poll polled = far_cuda_poll(&guest->end);
        patience = polled == FAR_POLL_LATER ? patience : GPU_PATIENCE * spin;
        if (far_task_should_yield(agent))
            return false;
        if (has_urgent(guest) || has_bulk(guest))
            return true;
        uint64_t now = far_now();
        since = since && polled != FAR_POLL_WORKED ? since : now;
        if (guest->servers > 1 && !guest->end.cuda.staging)
            return false;
        if (polled == FAR_POLL_LATER &&
            (now - since >= patience || far_courtesy_bars_spinning(&agent->courtesy)))
            return false;
        if (polled == FAR_POLL_NEEDED && (!spin || now - since >= EAGER_POLLING)) {
            far_nap(NAP);
        }
    }
}

/* The backend may be closed once the endpoint is down, so this function touches the backend only
 * while the endpoint is up. */
void far_guest_serve(far_task *task)
{
    far_guest *guest = FAR_CONTAINER(task, far_guest, task);
    far_end *end = &guest->end;
    count_servers(guest, 1);
    for (bool more = true; more;) {
        far_read_lock(&end->use);
        more = end->up;
        far_agent *agent = more ? end->local->agent : NULL;
        uint64_t spin = more ? far_or_zero(end->local->settings->spin) : 0;
        if (more)
            serve_one(guest, true);
        far_read_unlock(&end->use);
        more = more && await_request(guest, agent, spin);
    }

    count_servers(guest, -1);
    far_read_lock(&end->use);
    if (end->up && (has_urgent(guest) || has_bulk(guest) || (!guest->servers && end->cuda.pulling)))
        summon(guest);
    far_read_unlock(&end->use);
    far_guest_drop(guest);
}

/* One urgent request is served directly on the loop, which saves waking a second thread. */
void far_guest_wake(far_guest *guest)
{
    atomic_store(&guest->end.lane->owner.rung, 0);
    bool served = serve_one(guest, false);
    bool more = has_urgent(guest) || has_bulk(guest) || (served && guest->end.cuda.pulling);
    const far_agent *agent = guest->end.local->agent;
    if (more || (served && agent->spin && !far_courtesy_bars_spinning(&agent->courtesy)))
        summon(guest);
}
