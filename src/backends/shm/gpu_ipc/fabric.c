/* The reader's link. Posting a call can lead the core back here, so chunks arrive through an inbox,
 * and whoever finds `turn` free does all the work. */
#include "backends/shm/gpu_ipc/fabric.h"

#include "backends/shm/gpu_ipc/pull.h"

#include <farcopy/backend/bytes.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/inbox.h>

#include <stdlib.h>

/* A smaller read ends sooner over the network than a launch and a call would. */
#define MIN_BYTES (256 * FAR_KIB)

/* The owner cannot revoke an export on another host, so the reader asks whether to unmap it. */
#define REMAP_SCAN_PERIOD (250 * FAR_MILLISECOND)

/* An import as it was when a job used it. */
struct source {
    uint64_t id;
    uint64_t stamp;
};

/* A chunk, and the call that vouches for its sources afterwards. A remap scan has only the call. */
typedef struct job {
    far_dlist node;
    struct job *next_in_inbox;
    far_chunk *chunk; /* null once it has been handed back */
    bool copied;
    far_error outcome;
    far_transfer *call;
    size_t count;
    struct source *sources;
    uint64_t *request; /* the kind of call, and then each source's key */
    uint8_t *stamps;
} job;

typedef struct far_fabric {
    far_shm_link *link;
    far_inbox inbox;
    _Atomic size_t chunks;
    far_task remap_scan;

    /* Transfers that were posted up to this time take another path. */
    _Atomic uint64_t declined_at;
    far_mutex lock;
    far_table unexportable; /* spans, under the lock */

    far_mutex turn;
    far_dlist jobs;
    far_table imports; /* by id_of */
    size_t importing;
} far_fabric;

/* A span has a generation of 42 bits, and a flag in the top one. */
static uint64_t id_of(uint64_t span, int device)
{
    return span | (uint64_t)device << 48;
}

static uint64_t span_of(uint64_t id)
{
    return id & ~(UINT64_C(0xff) << 48);
}

static void decline_until(far_fabric *fabric, uint64_t time)
{
    if (time > atomic_load(&fabric->declined_at))
        atomic_store(&fabric->declined_at, time);
}

/* ---- Imports, in a turn ---- */

static void forget_import(far_fabric *fabric, uint64_t id)
{
    far_fabric_import_drop(far_table_remove(&fabric->imports, id));
}

static void note_failure(far_fabric *fabric, uint64_t id, far_status status)
{
    bool hopeless = status == FAR_ERR_NO_PATH;
    if (status == FAR_ERR_UNSUPPORTED) {
        far_lock(&fabric->lock);
        hopeless = fabric->unexportable.count == FAR_FABRIC_MAX_KEYS ||
                   far_table_put(&fabric->unexportable, span_of(id), fabric) != FAR_OK;
        far_unlock(&fabric->lock);
    }
    decline_until(fabric, hopeless ? FAR_FOREVER : far_now());
    forget_import(fabric, id);
}

/* Removing an import may hide another from this pass; the next pass finds it. */
static void advance_imports(far_fabric *fabric)
{
    const far_table *imports = &fabric->imports;
    for (size_t i = 0; fabric->importing && i < imports->capacity; i++) {
        far_fabric_import *import = imports->entries[i].value;
        if (!import || import->status != FAR_PENDING)
            continue;
        far_status status = import->status = far_fabric_import_advance(import, fabric->link->link);
        fabric->importing -= status != FAR_PENDING;
        if (status > FAR_PENDING)
            note_failure(fabric, imports->entries[i].key, status);
    }
}

/* Gives FAR_PENDING until the import is complete. */
static far_status need_import(far_fabric *fabric, const far_region_view *source, int device,
                              far_fabric_import **import)
{
    uint64_t id = id_of(source->span, device);
    if ((*import = far_table_get(&fabric->imports, id)))
        return (*import)->status;
    if (fabric->imports.count == FAR_FABRIC_MAX_KEYS)
        return FAR_REQUEST_DENIED;
    FAR_TRY(far_table_reserve(&fabric->imports, 1));
    FAR_TRY(far_fabric_import_create(fabric->link->endpoint.shm, device, source->key, import));
    (void)far_table_put(&fabric->imports, id, *import); /* has room */
    fabric->importing++;
    far_loop_defer(fabric->link->endpoint.shm->loop, &fabric->remap_scan, REMAP_SCAN_PERIOD);
    return FAR_PENDING;
}

/* ---- Jobs, in a turn ---- */

static job *make_job(size_t sources)
{
    job *made = calloc(1, sizeof *made + sizeof(uint64_t) +
                              sources * (sizeof *made->sources + 2 * sizeof(uint64_t)));
    if (!made)
        return NULL;
    made->sources = (void *)(made + 1);
    made->request = (uint64_t *)(made->sources + sources);
    made->request[0] = far_little_endian(FAR_FABRIC_STAMPS);
    made->stamps = (uint8_t *)(made->request + 1 + sources);
    return made;
}

static void add_source(job *self, uint64_t id, const far_fabric_import *import)
{
    self->request[1 + self->count] = far_little_endian(import->key);
    self->sources[self->count++] = (struct source){id, import->stamp};
}

static void on_copied(far_gpu_pull *pull, far_status status)
{
    job *self = pull->chunk->scratch[0].pointer;
    far_error_keep(&self->outcome, status);
    self->copied = true;
    far_inbox_put(&FAR_CONTAINER(pull->endpoint, far_shm_link, endpoint)->fabric->inbox, self);
}

static far_status resolve_sources(far_fabric *fabric, job *self, far_gpu_pull *pull,
                                  const far_region_table *sources)
{
    int device = pull->move.to.regions[0].device;
    far_status all = FAR_OK;
    self->count = 0;
    for (uint32_t i = 0; i < sources->count; i++) {
        const far_region_view *source = far_region_view_of(sources->regions[i]);
        far_fabric_import *import = NULL;
        far_status status = need_import(fabric, source, device, &import);
        if (status > FAR_PENDING)
            return status;
        all = status == FAR_OK ? all : status;
        if (all != FAR_OK)
            continue;
        import->key = source->key;
        add_source(self, id_of(source->span, device), import);
        far_refs_hold(&import->resource.refs);
        pull->held[pull->held_count++] = &import->resource;
        pull->move.from.regions[pull->move.from.count++] =
            far_gpu_end_of_import(&import->mapping, source, FAR_GPU_UNSEEN);
    }
    return all;
}

/* Gives FAR_OK once the GPU has the job, which is then on no list. */
static far_status start_copy(far_fabric *fabric, job *self)
{
    far_gpu_pull *pull = NULL;
    far_batch batch;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a job that is yet to copy has a chunk */
    uint32_t flags = self->chunk->flags;
    FAR_TRY(far_gpu_pull_create(&fabric->link->endpoint, FAR_CHUNK_READ, flags, &pull));
    pull->chunk = self->chunk;
    pull->finish = on_copied;
    far_gpu_pull_resolve(pull, (far_cursor){0}, &batch);
    far_status status = far_gpu_pull_regions(pull, FAR_GPU_PULL_TO, &batch.local);
    if (status == FAR_OK)
        status = resolve_sources(fabric, self, pull, &batch.remote);
    if (status != FAR_OK) {
        far_gpu_pull_discard(pull);
        return status;
    }
    far_dlist_remove(&self->node);
    status = far_gpu_pull_start(pull, FAR_OK);
    if (status == FAR_PENDING)
        return FAR_OK;
    far_dlist_append(&fabric->jobs, &self->node);
    return status;
}

/* Forgets the imports that the owner no longer stands by, and gives FAR_REQUEST_DENIED for any. */
static far_status check_sources(far_fabric *fabric, job *self)
{
    far_status status = FAR_OK;
    if (!self->call)
        status = far_link_call(fabric->link->link, self->request, 8 + 8 * self->count, self->stamps,
                               8 * self->count, &self->call);
    if (status == FAR_OK && (status = far_transfer_test(self->call)) == FAR_PENDING)
        return status;
    far_reader stamps = {self->stamps, 8 * self->count, false};
    far_status result = FAR_OK;
    for (const struct source *each = self->sources; each < self->sources + self->count; each++) {
        if (far_read_number(&stamps, 8) == each->stamp && status == FAR_OK)
            continue;
        const far_fabric_import *import = far_table_get(&fabric->imports, each->id);
        if (import && import->status == FAR_OK && import->stamp == each->stamp)
            forget_import(fabric, each->id);
        result = FAR_REQUEST_DENIED;
    }
    return result;
}

static void hand_back(far_fabric *fabric, job *self, far_status status)
{
    far_chunk *chunk = self->chunk;
    self->chunk = NULL;
    if (status == FAR_REQUEST_DENIED)
        decline_until(fabric, far_now());
    atomic_fetch_sub(&fabric->chunks, 1);
    far_shm_hand_back(fabric->link, chunk, status);
}

static void end_job(far_fabric *fabric, job *self, far_status status)
{
    /* Newer metadata may have let this agent back in after a revocation. */
    if (self->chunk && status == FAR_OK &&
        far_chunk_metadata_epoch(self->chunk) != far_link_metadata_epoch(fabric->link->link))
        status = FAR_REQUEST_DENIED;
    if (self->chunk)
        hand_back(fabric, self, status);
    if (self->call)
        (void)far_transfer_release(self->call); /* cannot fail */
    far_dlist_remove(&self->node);
    free(self);
}

/* Returns whether it got any further. A call that is under way is left to end by itself. */
static bool advance(far_fabric *fabric, job *self)
{
    const far_chunk *chunk = self->chunk;
    far_status status;
    if (chunk && far_chunk_order(chunk) != FAR_ORDER_GO) {
        hand_back(fabric, self, FAR_FAIL(FAR_ERR_CANCELLED, "the transfer was stopped"));
        status = self->call ? FAR_PENDING : FAR_OK;
    } else if (self->copied) {
        status = far_error_raise(&self->outcome);
        status = status == FAR_OK ? check_sources(fabric, self) : status;
    } else if (atomic_load(&fabric->declined_at) >= far_chunk_posted_at(chunk)) {
        status = FAR_REQUEST_DENIED;
    } else if (fabric->importing) {
        status = FAR_PENDING;
    } else if ((status = start_copy(fabric, self)) == FAR_OK) {
        return true;
    }
    if (status != FAR_PENDING)
        end_job(fabric, self, status);
    return status != FAR_PENDING;
}

static bool take_turn(far_fabric *fabric)
{
    bool worked = false;
    for (job *each = far_inbox_take(&fabric->inbox); each; each = each->next_in_inbox)
        far_dlist_append(&fabric->jobs, &each->node);
    advance_imports(fabric);
    FAR_DLIST_EACH (node, &fabric->jobs)
        worked |= advance(fabric, FAR_CONTAINER(node, job, node));
    return worked;
}

static void start_remap_scan(far_fabric *fabric)
{
    const far_table *imports = &fabric->imports;
    job *remap_scan = make_job(imports->count);
    if (!remap_scan)
        return;
    for (size_t i = 0; i < imports->capacity; i++) {
        const far_fabric_import *import = imports->entries[i].value;
        if (import && import->status == FAR_OK)
            add_source(remap_scan, imports->entries[i].key, import);
    }
    remap_scan->copied = true;
    far_dlist_append(&fabric->jobs, &remap_scan->node);
    (void)advance(fabric, remap_scan);
}

static void run_remap_scan(far_task *task)
{
    far_fabric *fabric = FAR_CONTAINER(task, far_fabric, remap_scan);
    bool needed = true;
    if (far_try_lock(&fabric->turn)) {
        bool asking = false;
        (void)take_turn(fabric);
        FAR_DLIST_EACH (node, &fabric->jobs)
            asking |= !FAR_CONTAINER(node, job, node)->chunk;
        if (!asking && fabric->imports.count)
            start_remap_scan(fabric);
        needed = fabric->imports.count || !far_dlist_empty(&fabric->jobs);
        far_unlock(&fabric->turn);
    }
    if (needed)
        far_loop_defer(fabric->link->endpoint.shm->loop, task, REMAP_SCAN_PERIOD);
}

/* ---- The backend's entries ---- */

static bool is_eligible(const far_query *query)
{
    if (query->kind != FAR_CHUNK_READ || query->bytes < MIN_BYTES ||
        query->local.kind != FAR_KIND_GPU || query->local.count > FAR_BATCH_REGIONS ||
        query->remote.count > FAR_BATCH_REGIONS)
        return false;
    for (size_t i = 0; i < query->remote.count; i++)
        if (!(far_region_view_of(query->remote.regions[i])->span & FAR_GPU_SPAN_REMAPPABLE))
            return false;
    int device = far_region_view_of(query->local.regions[0])->device;
    for (size_t i = 1; i < query->local.count; i++)
        if (far_region_view_of(query->local.regions[i])->device != device)
            return false;
    return far_gpu_has_fabric(device);
}

/* The caller holds the endpoint's lock. */
static far_status make_fabric(far_shm_link *link)
{
    FAR_TRY(far_shm_make_route(link, FAR_METHOD_FABRIC_PULL));
    far_fabric *fabric = calloc(1, sizeof *fabric);
    if (!fabric)
        return FAR_FAIL_MEMORY("a link");
    fabric->link = link;
    fabric->inbox = FAR_INBOX_OF(job, next_in_inbox);
    fabric->remap_scan.run = run_remap_scan;
    far_dlist_init(&fabric->jobs);
    link->fabric = fabric;
    return FAR_OK;
}

far_status far_fabric_route(far_shm_link *link, const far_query *query, far_answer *answer)
{
    if (!is_eligible(query))
        return FAR_ERR_NO_PATH;
    far_lock(&link->endpoint.lock);
    far_status status = link->fabric ? FAR_OK : make_fabric(link);
    far_unlock(&link->endpoint.lock);
    FAR_TRY(status);

    far_fabric *fabric = link->fabric;
    bool declined = atomic_load(&fabric->declined_at) >= query->posted_at;
    far_lock(&fabric->lock);
    for (size_t i = 0; i < query->remote.count && !declined; i++)
        declined = far_table_get(&fabric->unexportable,
                                 far_region_view_of(query->remote.regions[i])->span);
    far_unlock(&fabric->lock);
    if (declined) {
        answer->reason = "the other host's GPU memory could not be read by its fabric handles";
        return FAR_ERR_NO_PATH;
    }
    answer->reason = "the GPU reads the other host's memory in place, by its fabric handles";
    answer->route = link->routes[FAR_METHOD_FABRIC_PULL];
    return FAR_OK;
}

far_status far_fabric_submit(far_shm_link *link, far_chunk *chunk)
{
    job *self = make_job(FAR_BATCH_REGIONS);
    if (!self)
        return FAR_FAIL_MEMORY("a GPU copy");
    self->chunk = chunk;
    chunk->scratch[0].pointer = self;
    atomic_fetch_add(&link->fabric->chunks, 1);
    far_inbox_put(&link->fabric->inbox, self);
    return FAR_PENDING;
}

far_poll far_fabric_poll(far_shm_link *link)
{
    far_fabric *fabric = link->fabric;
    if (!atomic_load(&fabric->chunks))
        return FAR_POLL_LATER;
    bool worked = far_gpu_ipc_poll(&link->endpoint) == FAR_POLL_WORKED;
    if (far_try_lock(&fabric->turn)) {
        worked |= take_turn(fabric);
        far_unlock(&fabric->turn);
    }
    return worked ? FAR_POLL_WORKED : FAR_POLL_NEEDED;
}

static void stop_remap_scan(void *argument)
{
    far_fabric *fabric = argument;
    far_loop_cancel(fabric->link->endpoint.shm->loop, &fabric->remap_scan);
}

void far_fabric_close(far_shm_link *link)
{
    far_fabric *fabric = link->fabric;
    far_fabric_import *import;
    far_loop_call(link->endpoint.shm->loop, stop_remap_scan, fabric);
    FAR_DLIST_EACH (node, &fabric->jobs)
        end_job(fabric, FAR_CONTAINER(node, job, node), FAR_OK);
    for (size_t position = 0; (import = far_table_next(&fabric->imports, &position));)
        far_fabric_import_drop(import);
    far_table_clear(&fabric->imports);
    far_table_clear(&fabric->unexportable);
    free(fabric);
}
