#include "backends/shm/link.h"
#include "backends/shm/gpu_ipc/pull.h"
#include "backends/shm/job.h"

#include <string.h>

/* Finding out whether host memory is pinned takes a driver call for each region, so only about this
 * many regions are sampled. */
#define PIN_SAMPLES 8

/* A smaller write is relayed, which takes less time than two processes need to take their turns on
 * a GPU. */
#define MIN_BOUNCE_BYTES (2 * FAR_MIB)

/* ---- Routes ---- */

/* A launch costs about 5 us, in which a GPU moves 7 MiB of its own memory. Launches that copy over
 * a bus run one after the other, and beside a model each may wait a millisecond for its
 * multiprocessors. Where the processor copies too, a chunk fits the processor's cache and all
 * threads take part. */
void far_gpu_ipc_shape(far_shm_method method, unsigned threads, far_route_shape *shape)
{
    shape->path = FAR_PATH_CUDA;
    shape->chunk_blocks = FAR_GPU_PULL_SEGMENTS;
    shape->least_chunk_bytes = 0;
    shape->max_pollers = 1;
    shape->queue_depth = 16;
    if (method == FAR_METHOD_GPU_PULL || method == FAR_METHOD_GPU_WRITE) {
        shape->chunk_bytes = shape->small_bytes = 32 * FAR_MIB;
        shape->small_blocks = 1024;
    } else if (method == FAR_METHOD_BUS_PULL || method == FAR_METHOD_BUS_WRITE ||
               method == FAR_METHOD_FABRIC_PULL) {
        shape->chunk_bytes = 256 * FAR_MIB;
        shape->queue_depth = 3;
    } else if (method == FAR_METHOD_IMPORT_PULL || method == FAR_METHOD_HOST_WRITE) {
        /* The copy engine may have to be given each block, or the owner's threads may stage. */
        shape->chunk_bytes = 4 * FAR_MIB;
    } else if (method == FAR_METHOD_BOUNCED_WRITE) {
        shape->chunk_bytes = FAR_BOUNCE_PART_BYTES;
        shape->queue_depth = FAR_BOUNCE_PARTS;
    } else if (method == FAR_METHOD_STAGED_PULL) {
        shape->least_chunk_bytes = 256 * FAR_KIB;
        shape->max_pollers = threads;
        shape->queue_depth = 2 * threads + 2;
    } else {
        shape->chunk_bytes = 512 * FAR_KIB;
        shape->chunk_blocks = 2048;
        shape->least_chunk_bytes = 128 * FAR_KIB;
        shape->max_pollers = threads;
        shape->queue_depth = 13; /* what a shared queue holds */
    }
}

static bool is_pinned(const far_side *host, const far_agent_options *settings)
{
    if (host->mapped || settings->gpu_pinning == FAR_ON)
        return true;
    for (size_t i = 0; i < host->count; i += host->count / PIN_SAMPLES + 1)
        if (!far_gpu_is_pinned(far_region_view_of(host->regions[i])->address))
            return false;
    return true;
}

/* Returns whether each destination GPU can read all sources. Both sides are GPU memory of this
 * process. */
static bool have_access(const far_side *to, const far_side *from)
{
    int last = -1;
    for (size_t d = 0; d < to->count; d++) {
        int device = far_region_view_of(to->regions[d])->device;
        for (size_t s = 0; device != last && s < from->count; s++)
            if (!far_gpu_reaches(device, far_region_view_of(from->regions[s])))
                return false;
        last = device;
    }
    return true;
}

static far_shm_method with_reason(far_answer *answer, far_shm_method method, const char *reason)
{
    answer->reason = reason;
    return method;
}

far_shm_method far_gpu_ipc_choose(far_shm_link *link, const far_query *query, far_answer *answer)
{
    bool read = query->kind == FAR_CHUNK_READ;
    const far_side *to = read ? &query->local : &query->remote;
    const far_side *from = read ? &query->remote : &query->local;
    bool within = far_link_is_self(link->link) || link->endpoint.cuda.sibling;
    bool pulls = read || far_link_is_self(link->link);
    far_shm_method bus = pulls ? FAR_METHOD_BUS_PULL : FAR_METHOD_BUS_WRITE;
    far_shm_method staged = pulls ? FAR_METHOD_STAGED_PULL : FAR_METHOD_HOST_WRITE;

    if (!within && from->kind == FAR_KIND_HOST) {
        answer->fallback = from->mapped && atomic_load(&link->mapped_denied);
        if (answer->fallback)
            return with_reason(answer, FAR_METHOD_RELAY,
                               "relayed: the destination's process could not map the source");
        if (!from->mapped && !read && query->bytes >= MIN_BOUNCE_BYTES &&
            is_pinned(from, link->endpoint.shm->settings) && far_gpu_ipc_may_bounce(link, to))
            return with_reason(answer, FAR_METHOD_BOUNCED_WRITE,
                               "this process's GPU takes the pinned memory over the bus, and the "
                               "destination's reads it from there");
        if (!from->mapped)
            return with_reason(
                answer, FAR_METHOD_RELAY,
                "relayed through shared memory: another process's GPU can read only memory "
                "from farcopy's allocator");
        return with_reason(answer, bus, "the GPU reads memory from farcopy's allocator in place");
    }
    if (!within && far_gpu_ipc_is_refused(&link->endpoint, query->kind, from)) {
        answer->fallback = true;
        return with_reason(answer, FAR_METHOD_RELAY,
                           "relayed through host memory: the source cannot be exported, or the "
                           "destination's process cannot see or reach its GPU");
    }
    if (to->kind == from->kind) {
        answer->fallback = within && !have_access(to, from);
        if (answer->fallback)
            return with_reason(answer, staged,
                               "staged through host memory: the GPUs have no peer access");
        if (memcmp(far_region_view_of(to->regions[0])->uuid,
                   far_region_view_of(from->regions[0])->uuid, FAR_UUID_BYTES) != 0)
            return with_reason(answer, bus, "the destination's GPU reads the other GPU in place");
        return with_reason(answer, pulls ? FAR_METHOD_GPU_PULL : FAR_METHOD_GPU_WRITE,
                           "the destination's GPU reads the source in place");
    }
    const far_side *host = to->kind == FAR_KIND_HOST ? to : from;
    if (!within)
        bus = read ? FAR_METHOD_IMPORT_PULL : FAR_METHOD_HOST_WRITE;
    if (!within && !read && !host->mapped)
        return with_reason(answer, bus, "the peer's host memory is staged unless it is pinned");
    if (is_pinned(host, link->endpoint.shm->settings))
        return with_reason(answer, bus, "the GPU reaches pinned host memory in place");
    return with_reason(
        answer, staged,
        "staged: the host memory is not pinned; pin it, take it from farcopy's allocator, "
        "or turn gpu_pinning on");
}

/* ---- Reads, and transfers within one agent ---- */

static far_shm_link *link_of(const far_gpu_pull *pull)
{
    return FAR_CONTAINER(pull->endpoint, far_shm_link, endpoint);
}

static void resolve(far_gpu_pull *pull, uint64_t max_bytes, far_batch *batch)
{
    batch->segments = pull->segments;
    batch->capacity = FAR_GPU_PULL_SEGMENTS;
    far_chunk_resolve(pull->chunk, &pull->cursor, max_bytes, batch);
    pull->move.count = batch->count;
}

void far_gpu_pull_resolve(far_gpu_pull *pull, far_cursor from, far_batch *batch)
{
    pull->cursor = from;
    if (from.bytes ||
        !far_chunk_pick(pull->chunk, &pull->picks, pull->move.indices, pull->indices, batch)) {
        resolve(pull, UINT64_MAX, batch);
        return;
    }
    pull->cursor.bytes = batch->bytes;
    pull->move.picks = &pull->picks;
    pull->move.count = batch->count;
}

/* Returns FAR_OK if the imports are ready after all, and FAR_PENDING once the chunk is parked. */
static far_status await_imports(far_shm_link *link, far_chunk *chunk, const far_batch *batch)
{
    if (far_region_view_of(batch->remote.regions[0])->kind == FAR_KIND_HOST)
        return far_shm_await_imports(link, chunk, &batch->remote);
    far_lock(&link->endpoint.lock);
    far_status status = far_gpu_ipc_share_sources(&link->endpoint, chunk, batch);
    if (status == FAR_PENDING)
        far_shm_park(link, chunk);
    far_unlock(&link->endpoint.lock);
    return status;
}

static bool spans_gpus(const far_region_table *table)
{
    for (uint32_t i = 1; i < table->count; i++)
        if (far_region_view_of(table->regions[i])->device !=
            far_region_view_of(table->regions[0])->device)
            return true;
    return false;
}

static void finish_batch(far_gpu_pull *pull, far_status status);

/* The caller holds `use`. A chunk that is parked part-way starts again from its beginning. */
far_status far_gpu_ipc_pull(far_shm_link *link, far_chunk *chunk, far_cursor from)
{
    bool self = far_link_is_self(link->link);
    bool read = chunk->kind == FAR_CHUNK_READ;
    for (bool imports_ready = false;; imports_ready = true) {
        far_gpu_pull *pull = NULL;
        far_batch batch;
        if (far_chunk_order(chunk) != FAR_ORDER_GO)
            return FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped");
        FAR_TRY(far_gpu_pull_create(&link->endpoint, chunk->kind, chunk->flags, &pull));
        pull->chunk = chunk;
        pull->finish = finish_batch;
        far_gpu_pull_resolve(pull, from, &batch);
        far_status status =
            far_gpu_pull_regions(pull, FAR_GPU_PULL_TO, read ? &batch.local : &batch.remote);
        if (status == FAR_OK && self) {
            status =
                far_gpu_pull_regions(pull, FAR_GPU_PULL_FROM, read ? &batch.remote : &batch.local);
        } else if (status == FAR_OK) {
            pull->source_count = far_sources_of(&batch.remote, pull->sources);
            status = far_gpu_pull_sources(pull);
        }
        /* Only the imports for the first destination GPU have been checked so far. */
        bool unsure =
            status == FAR_OK && pull->imports && !imports_ready && spans_gpus(&batch.local);
        if (status != FAR_PENDING && !unsure)
            return far_gpu_pull_start(pull, status);
        far_gpu_pull_discard(pull);
        FAR_TRY(await_imports(link, chunk, &batch));
    }
}

static void finish_batch(far_gpu_pull *pull, far_status status)
{
    far_shm_link *link = link_of(pull);
    if (status == FAR_OK && pull->cursor.bytes < pull->chunk->bytes) {
        far_read_lock(&link->endpoint.use);
        status = far_gpu_ipc_pull(link, pull->chunk, pull->cursor);
        far_read_unlock(&link->endpoint.use);
    }
    far_shm_hand_back(link, pull->chunk, status);
}

/* ---- Writes ---- */

bool far_gpu_ipc_write_picks(const far_chunk *chunk, uint8_t *body, far_batch *batch)
{
    uint32_t *room = (void *)(body + sizeof(far_picks));
    const uint32_t *indices[2];
    if (!far_chunk_pick(chunk, (void *)body, indices, room, batch))
        return false;
    for (size_t side = 0; side < 2; side++, room += batch->count)
        if (indices[side] != room)
            memcpy(room, indices[side], batch->count * sizeof *room);
    return true;
}

/* ---- The initiator's half of a relay ---- */

static void finish_relay(far_gpu_pull *pull, far_status status)
{
    far_shm_link *link = link_of(pull);
    far_shm_resume(link, &link->slots[pull->number], status);
}

/* The segments are resolved again, because the owner could change those in the shared queue. */
far_status far_gpu_ipc_relay(far_shm_link *link, const far_shm_slot *slot, uint8_t *payload)
{
    far_chunk *chunk = slot->chunk;
    bool read = chunk->kind == FAR_CHUNK_READ;
    far_gpu_pull *pull = NULL;
    far_batch batch;
    FAR_TRY(far_gpu_pull_create(&link->endpoint, chunk->kind, chunk->flags, &pull));
    pull->chunk = chunk;
    pull->finish = finish_relay;
    pull->number = (uint32_t)(slot - link->slots);
    pull->cursor = slot->begin;
    resolve(pull, slot->end.bytes - slot->begin.bytes, &batch);
    if (read)
        pull->source_count = far_sources_of(&batch.remote, pull->sources);
    far_status status =
        far_gpu_pull_regions(pull, read ? FAR_GPU_PULL_TO : FAR_GPU_PULL_FROM, &batch.local);
    if (slot->bounce)
        far_gpu_pull_bounce(pull, far_bounce_offset(slot), batch.bytes);
    else if (status == FAR_OK)
        status = far_gpu_pull_payload(pull, read ? FAR_GPU_PULL_FROM : FAR_GPU_PULL_TO, payload,
                                      batch.bytes);
    far_route *route = link->routes[far_shm_method_of(chunk)];
    status = far_gpu_pull_start(pull, status);
    /* An answer may be taken on the loop, while the route has no poller. */
    if (status == FAR_PENDING)
        far_route_ensure_poller(route);
    return status;
}
