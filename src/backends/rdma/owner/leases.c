/* Stages GPU memory that the owner's card cannot reach. The initiator leases a buffer for each
 * chunk, and the owner copies between that buffer and the GPU.
 *
 * Taking a buffer back only closes its registration. So an initiator that has stalled keeps its
 * session and its other transfers, and repeats that one chunk when it goes on. */
#include "backends/rdma/owner/server.h"

#include "backends/rdma/room.h"

#include <stdlib.h>

#define IDLE_TIME (20 * FAR_MILLISECOND) /* for which a buffer waits for the slot's next lease */
#define STALL_TIME (2 * FAR_SECOND) /* after which a lease expires if another peer is waiting */

enum { QUARTERS_FOR_PEERS = 3 }; /* one more than tcp takes, which can go on without a buffer */

/* ---- On other threads ---- */

static void run_registering(far_task *task)
{
    far_rdma_lease *lease = FAR_CONTAINER(task, far_rdma_lease, task);
    far_rdma_range range = {(uintptr_t)lease->stage->bytes, FAR_RDMA_CHUNK_BYTES, -1,
                            FAR_RDMA_LOCAL_WRITE | FAR_RDMA_REMOTE_READ | FAR_RDMA_REMOTE_WRITE};
    memset(lease->stage->bytes, 0, range.length); /* hides other peers' data */
    far_error_keep(&lease->outcome,
                   far_rdma_buffer_register(lease->server->domain, &range, &lease->memory));
    lease->memory.unclaimed = true; /* unless the lease expires */
    atomic_store(&lease->working, false);
}

static void free_buffer(far_rdma_lease *lease)
{
    far_rdma_deregister(lease->server->domain, &lease->memory);
    if (lease->stage)
        far_stage_release(lease->stage);
    lease->stage = NULL;
}

static void run_freeing(far_task *task)
{
    far_rdma_lease *lease = FAR_CONTAINER(task, far_rdma_lease, task);
    free_buffer(lease);
    atomic_store(&lease->working, false);
}

static void on_copied(far_stage *stage, far_status status)
{
    far_rdma_lease *lease = stage->context;
    far_error_keep(&lease->outcome, status);
    far_regions_leave(&lease->entered);
    atomic_store(&lease->working, false);
}

void far_rdma_leases_free(far_rdma_server *server)
{
    for (size_t i = 0; server->leases && i < FAR_RDMA_LEASE_SLOTS; i++)
        free_buffer(&server->leases[i]);
    free(server->leases);
    server->leases = NULL;
}

/* ---- Buffers ---- */

static void begin_task(far_rdma_lease *lease, void (*run)(far_task *))
{
    atomic_store(&lease->working, true);
    lease->task.run = run;
    far_work_queue_add(&lease->server->rdma->buffering, &lease->task);
}

static bool others_wait(const far_rdma_server *server, uint64_t now)
{
    return server->rdma->lease_refused_at && now < server->rdma->lease_refused_at + 2 * IDLE_TIME;
}

static void check_leases(far_task *task)
{
    far_rdma_server *server = FAR_CONTAINER(task, far_rdma_server, lease_check);
    uint64_t now = far_now();
    bool any = false;
    for (far_rdma_lease *lease = server->leases; lease < server->leases + FAR_RDMA_LEASE_SLOTS;
         lease++) {
        bool working = atomic_load(&lease->working);
        any |= working || lease->stage;
        if (working || !lease->stage)
            continue;
        bool in_use =
            lease->state == FAR_RDMA_LEASE_WAITING || lease->state == FAR_RDMA_LEASE_GRANTED;
        if (now < lease->used_at + (in_use ? STALL_TIME : IDLE_TIME) ||
            (in_use && !others_wait(server, now)))
            continue;
        lease->state = in_use ? FAR_RDMA_LEASE_ENDED : lease->state;
        lease->memory.unclaimed = !in_use;
        begin_task(lease, run_freeing);
    }
    if (any)
        far_loop_defer(server->rdma->loop, task, IDLE_TIME);
}

static bool has_any_buffer(far_rdma_server *server)
{
    bool any = false;
    for (size_t i = 0; i < FAR_RDMA_LEASE_SLOTS; i++)
        any |= atomic_load(&server->leases[i].working) || server->leases[i].stage;
    return any;
}

/* A rail that has no buffer comes before those that have one. */
static far_status acquire_buffer(far_rdma_lease *lease)
{
    far_rdma_server *server = lease->server;
    far_rdma *rdma = server->rdma;
    bool first = !has_any_buffer(server);
    if (others_wait(server, lease->used_at) && (!first || lease->used_at < server->yields_until))
        return FAR_PENDING;
    far_status status = far_stage_acquire(far_agent_staging(rdma->agent), FAR_RDMA_CHUNK_BYTES,
                                          FAR_RDMA_CHUNK_BYTES, &lease->stage);
    if (status == FAR_OK && !far_stage_may_hold_for_peer(lease->stage, QUARTERS_FOR_PEERS)) {
        far_stage_release(lease->stage);
        status = FAR_PENDING;
    }
    if (status != FAR_OK) {
        lease->stage = NULL;
        rdma->lease_refused_at = first ? lease->used_at : rdma->lease_refused_at;
        return status;
    }
    lease->stage->context = lease;
    begin_task(lease, run_registering);
    far_loop_defer(rdma->loop, &server->lease_check, IDLE_TIME);
    return FAR_PENDING;
}

/* ---- Copies ---- */

static far_status add_ranges(far_rdma_lease *lease, far_operation operation, far_reader *ranges)
{
    if (ranges->left % FAR_RDMA_RANGE_BYTES ||
        ranges->left / FAR_RDMA_RANGE_BYTES > FAR_RDMA_CHUNK_BLOCKS)
        return far_rdma_malformed();
    for (size_t position = 0; ranges->left;) {
        uint64_t key = far_read_number(ranges, 8);
        uint64_t offset = far_read_number(ranges, 8);
        uint64_t length = far_read_number(ranges, 4);
        far_region **region = &lease->entered.regions[lease->entered.count];
        FAR_TRY(far_region_authorize(lease->server->rdma->agent, key, operation, region));
        lease->entered.count++;
        const far_region_view *view = far_region_view_of(*region);
        if (view->kind != FAR_KIND_GPU || !far_within(offset, length, view->length) ||
            !far_within(position, length, FAR_RDMA_CHUNK_BYTES))
            return FAR_FAIL(FAR_ERR_RANGE, "a staged range lies outside its region or its buffer");
        FAR_TRY(far_stage_add(lease->stage, view, offset, position, length));
        position += length;
    }
    return FAR_OK;
}

/* Gives the lease an outcome, either at once or when the copy has ended. */
static void begin_copy(far_rdma_lease *lease, far_operation operation, far_reader *ranges)
{
    lease->entered.count = 0;
    far_error_keep(&lease->outcome, add_ranges(lease, operation, ranges));
    if (lease->outcome.status != FAR_OK) {
        far_stage_forget(lease->stage);
        far_regions_leave(&lease->entered);
        return;
    }
    atomic_store(&lease->working, true);
    (operation == FAR_READ ? far_stage_gather : far_stage_scatter)(lease->stage);
    far_stage_on_completion(lease->stage, on_copied);
}

static far_status outcome_of(far_rdma_lease *lease)
{
    return atomic_load(&lease->working) ? FAR_PENDING : far_error_raise(&lease->outcome);
}

/* ---- Requests ---- */

static far_status expired(void)
{
    return FAR_FAIL(FAR_ERR_BUSY, "the lease of a staging buffer has ended");
}

static far_status serve_lease(far_rdma_lease *lease, uint64_t number, far_reader *ranges,
                              far_writer *reply)
{
    if (number > lease->number) {
        lease->number = number;
        lease->state = FAR_RDMA_LEASE_WAITING;
        lease->outcome.status = FAR_OK;
        /* The buffer is given up if another rail has none, or if it could not be registered. */
        if (lease->stage && (others_wait(lease->server, lease->used_at) || !lease->memory.handle)) {
            lease->server->yields_until = lease->used_at + 2 * IDLE_TIME;
            begin_task(lease, run_freeing);
        }
    }
    FAR_TRY(outcome_of(lease));
    if (lease->state == FAR_RDMA_LEASE_WAITING) {
        if (!lease->stage)
            return acquire_buffer(lease);
        lease->state = FAR_RDMA_LEASE_GRANTED;
        if (ranges->left)
            begin_copy(lease, FAR_READ, ranges);
        FAR_TRY(outcome_of(lease));
    }
    if (lease->state != FAR_RDMA_LEASE_GRANTED)
        return expired();
    far_rdma_place_write(reply, lease->memory.remote);
    return FAR_OK;
}

static far_status serve_scatter(far_rdma_lease *lease, uint64_t number, far_reader *ranges)
{
    if (number == lease->number && lease->state == FAR_RDMA_LEASE_GRANTED) {
        lease->state = FAR_RDMA_LEASE_SCATTERED;
        begin_copy(lease, FAR_WRITE, ranges);
    }
    return number == lease->number && lease->state == FAR_RDMA_LEASE_SCATTERED ? outcome_of(lease)
                                                                               : expired();
}

static far_status add_leases(far_rdma_server *server)
{
    if (!(server->leases = calloc(FAR_RDMA_LEASE_SLOTS, sizeof *server->leases)))
        return FAR_FAIL_MEMORY("staging buffers");
    for (size_t i = 0; i < FAR_RDMA_LEASE_SLOTS; i++)
        server->leases[i].server = server;
    server->lease_check.run = check_leases;
    return FAR_OK;
}

/* A scatter finds its lease idle, so it begins when it is first served, and before any later
 * release. */
far_status far_rdma_leases_serve(far_rdma_server *server, far_rdma_kind kind, far_reader *request,
                                 far_writer *reply)
{
    uint64_t slot = far_read_number(request, 1);
    uint64_t number = far_read_number(request, 8);
    if (request->failed || slot >= FAR_RDMA_LEASE_SLOTS)
        return far_rdma_malformed();
    if (!server->leases)
        FAR_TRY(add_leases(server));
    far_rdma_lease *lease = &server->leases[slot];
    /* A later lease has begun only after this one's copies had ended. */
    if (number < lease->number)
        return kind == FAR_RDMA_RELEASE ? FAR_OK : expired();
    if (kind == FAR_RDMA_SCATTER && lease->state == FAR_RDMA_LEASE_ENDED)
        return expired();
    if (atomic_load(&lease->working))
        return FAR_PENDING;
    lease->used_at = far_now();
    if (kind == FAR_RDMA_LEASE)
        return serve_lease(lease, number, request, reply);
    if (kind == FAR_RDMA_SCATTER)
        return serve_scatter(lease, number, request);
    lease->number = number;
    lease->state = FAR_RDMA_LEASE_ENDED;
    return FAR_OK;
}

far_status far_rdma_leases_stop(far_rdma_server *server)
{
    far_loop_cancel(server->rdma->loop, &server->lease_check);
    for (size_t i = 0; server->leases && i < FAR_RDMA_LEASE_SLOTS; i++)
        if (atomic_load(&server->leases[i].working))
            return FAR_PENDING;
    return FAR_OK;
}
