#include "backends/rdma/pins.h"

#include <farcopy/backend/gpu_mapping.h>

#include <stdlib.h>

#define LEAST_AHEAD FAR_MIB        /* a shorter region is pinned within 100 us of its first use */
#define LEAST_LARGE (16 * FAR_MIB) /* a longer one may take more than a millisecond */
#define MOST_CACHED FAR_GIB        /* the cache would not keep a longer one */
#define REMAP_PERIOD (200 * FAR_MILLISECOND)

/* The lock of far_rdma_pins guards all fields of these structs, except where pins.h says otherwise.
 */
struct record {
    far_rdma_pin_table table;
    far_region *region;
    struct pin *pins;     /* those of the table, as a list */
    far_dlist node;       /* in `records` or `spares` */
    far_dlist unplanned;  /* until it has been considered for pinning ahead */
    far_dlist remappable; /* from the first pin of such memory on */
};

struct pin {
    _Alignas(FAR_CACHE_LINE) far_rdma_pin open;
    struct pin *next;
    struct record *record;
    far_rdma_domain *domain;
    far_rdma_export *export;
    far_registration *cached;
    uint64_t granted; /* the serial number of an export that a peer may reach, or 0 */
    bool needed;      /* a peer has not just prefetched that export's key */

    /* The work to be done. One thread at a time is busy with a pin, and drops the lock meanwhile.
     */
    far_dlist node;
    far_rdma_urgency urgency;
    bool busy;
    bool outdated;
    bool wanted;
    bool export_wanted;
    bool ahead;
    uint64_t since; /* of the latest request */

    far_status failure;
    uint64_t failed_at;
    char *cause;
};

struct far_rdma_pins {
    far_rdma *rdma;
    far_mutex lock;
    _Atomic uint32_t turns; /* grows whenever a thread ceases to be busy */
    far_dlist records;
    far_dlist spares;
    far_dlist waiters;

    far_dlist unplanned; /* regions since the last call of far_rdma_pin_ahead */
    far_dlist to_plan;
    far_task planner;
    bool planning;
    size_t ahead; /* pins with that flag */

    far_dlist remappable;
    far_task remap_check;
};

static const far_region_view *view_of(const struct pin *pin)
{
    return far_region_view_of(pin->record->region);
}

static bool is_remappable(const far_region_view *view)
{
    return view->span & FAR_GPU_SPAN_REMAPPABLE;
}

/* ---- The work on a pin ---- */

/* These two drop the lock for a while. */
static void await_turn(struct far_rdma_pins *pins, uint64_t until)
{
    uint32_t seen = atomic_load(&pins->turns);
    far_unlock(&pins->lock);
    far_futex_wait(&pins->turns, seen, until);
    far_lock(&pins->lock);
}

static void unpin(struct far_rdma_pins *pins, struct pin *pin)
{
    far_rdma_export *export = pin->export;
    far_registration *cached = pin->cached;
    for (size_t i = 0; export && i < export->count; i++)
        export->pieces[i].unclaimed = !pin->granted;
    pin->export = NULL;
    pin->cached = NULL;
    pin->outdated = false;
    (void)far_gate_close(&pin->open.gate);
    far_unlock(&pins->lock);
    far_gate_drain(&pin->open.gate);
    far_rdma_export_destroy(pin->domain, export);
    far_cache_release(cached);
    far_lock(&pins->lock);
    pin->granted = 0;
    pin->needed = false;
}

static void enqueue(struct pin *pin, far_rdma_urgency urgency)
{
    if (pin->busy || (!far_dlist_empty(&pin->node) && pin->urgency >= urgency))
        return;
    far_rdma_pin_queue *queue = &pin->domain->pin_queues[urgency];
    pin->urgency = urgency;
    far_dlist_remove(&pin->node);
    far_dlist_append(&queue->pins, &pin->node);
    if (!queue->running)
        far_work_queue_add(&queue->rdma->pinning, &queue->task);
    queue->running = true;
}

static far_rdma_urgency urgency_of(const struct pin *pin)
{
    return view_of(pin)->length < LEAST_LARGE ? FAR_RDMA_PIN_SMALL : FAR_RDMA_PIN_LARGE;
}

static void begin_turn(struct pin *pin)
{
    far_dlist_remove(&pin->node);
    pin->busy = true;
}

/* Waiters are woken after `delay`, so that a run of short pins wakes them once. */
static void end_turn(struct far_rdma_pins *pins, struct pin *pin, uint64_t delay)
{
    pin->busy = false;
    if (pin->outdated || pin->wanted)
        enqueue(pin, urgency_of(pin));
    FAR_DLIST_EACH (node, &pins->waiters) {
        far_loop_defer(pins->rdma->loop, &FAR_CONTAINER(node, far_rdma_waiter, node)->task, delay);
        if (!delay)
            far_dlist_remove(node);
    }
    atomic_fetch_add(&pins->turns, 1);
    far_futex_wake(&pins->turns, INT32_MAX);
}

static void outdate(struct pin *pin)
{
    (void)far_gate_close(&pin->open.gate);
    pin->outdated = true;
    enqueue(pin, urgency_of(pin));
}

static void set_failure(struct pin *pin, far_status status)
{
    free(pin->cause);
    pin->cause = status == FAR_OK ? NULL : strdup(far_last_error());
    pin->failure = status;
    pin->failed_at = far_now();
}

/* What a turn makes while it does not have the lock. */
struct attempt {
    bool exports;
    far_rdma_export *export;
    far_registration *cached;
    uint64_t stamp;
};

static far_status try_to_pin(const struct pin *pin, struct attempt *attempt)
{
    const far_region_view *view = view_of(pin);
    if (!attempt->exports)
        return far_region_pin(pin->record->region, &pin->domain->registrar, &attempt->cached);
    /* If the memory is remapped after this, the stamp shows the export to be outdated. */
    if (is_remappable(view) && !(attempt->stamp = far_gpu_stamp(view->address, view->length)))
        return far_gpu_explain_unmapped(view->address);
    far_status status = far_rdma_export_create(pin->domain, view, &attempt->export);
    if (status != FAR_OK && is_remappable(view) &&
        far_gpu_stamp(view->address, view->length) != attempt->stamp)
        return far_gpu_explain_unmapped(view->address);
    return status;
}

static void open_gate(struct far_rdma_pins *pins, struct pin *pin, const struct attempt *attempt)
{
    far_rdma_pin *open = &pin->open;
    open->region = pin->record->region;
    open->pieces = attempt->exports ? attempt->export->pieces : attempt->cached->handle;
    open->offset = attempt->exports ? 0 : view_of(pin)->address - attempt->cached->address;
    open->stamp = attempt->stamp;
    atomic_store_explicit(&open->gate, 0, memory_order_release);
    if (open->stamp && far_dlist_empty(&pin->record->remappable))
        far_dlist_append(&pins->remappable, &pin->record->remappable);
    if (open->stamp)
        far_loop_defer(pins->rdma->loop, &pins->remap_check, REMAP_PERIOD);
}

static void make_pin(struct far_rdma_pins *pins, struct pin *pin)
{
    const far_region_view *view = view_of(pin);
    uint64_t most_cached = (UINT64_C(1) << pin->domain->port->address.piece_bits) / 2;
    struct attempt attempt = {.exports = pin->export_wanted || is_remappable(view) ||
                                         view->length > far_min(MOST_CACHED, most_cached)};
    bool is_open = pin->export || pin->cached;
    bool demanded = pin->urgency != FAR_RDMA_PIN_AHEAD;
    /* Evicting has not helped GPU memory that is being staged, and would only cost the others. */
    bool evicts = demanded && !(pin->failed_at && far_rdma_is_staged_for_now(view, pin->failure));
    uint64_t since = pin->since;
    pin->wanted = pin->export_wanted = false;
    if (attempt.exports ? pin->export != NULL : is_open)
        return;

    far_unlock(&pins->lock);
    far_status status;
    do
        status = try_to_pin(pin, &attempt);
    while (evicts && far_rdma_pins_evict(pin->domain, status, view->length, since));
    far_lock(&pins->lock);

    set_failure(pin, status);
    if (status != FAR_OK) {
        pin->failed_at = demanded ? pin->failed_at : 0; /* a transfer tries harder */
        far_log(FAR_LOG_INFO, "%s: %s", pins->rdma->provider->name, far_last_error());
        return;
    }
    if (attempt.exports)
        pin->export = attempt.export;
    else
        pin->cached = attempt.cached;
    if (!is_open)
        open_gate(pins, pin, &attempt);
}

static void clear_ahead(struct far_rdma_pins *pins, struct pin *pin)
{
    pins->ahead -= pin->ahead;
    pin->ahead = false;
}

static void run_queue(far_task *task)
{
    far_rdma_pin_queue *queue = FAR_CONTAINER(task, far_rdma_pin_queue, task);
    struct far_rdma_pins *pins = queue->rdma->pins;
    far_lock(&pins->lock);
    while (!far_dlist_empty(&queue->pins)) {
        struct pin *pin = FAR_CONTAINER(queue->pins.next, struct pin, node);
        begin_turn(pin);
        if (pin->outdated)
            unpin(pins, pin);
        if (pin->wanted)
            make_pin(pins, pin);
        if (!pin->wanted)
            clear_ahead(pins, pin);
        end_turn(pins, pin, far_dlist_empty(&queue->pins) ? 0 : FAR_MILLISECOND);
    }
    queue->running = false;
    far_unlock(&pins->lock);
}

/* ---- Records ---- */

static struct record **record_of(const far_rdma *rdma, far_region *region)
{
    return (struct record **)far_region_context(region, rdma->index);
}

static far_status need_record(struct far_rdma_pins *pins, far_region *region, struct record **found)
{
    if ((*found = *record_of(pins->rdma, region)))
        return FAR_OK;
    far_dlist *spare = far_dlist_pop(&pins->spares);
    struct record *record =
        spare ? FAR_CONTAINER(spare, struct record, node) : calloc(1, sizeof *record);
    if (!record)
        return FAR_FAIL_MEMORY("a region");
    record->region = region;
    far_dlist_init(&record->unplanned);
    far_dlist_init(&record->remappable);
    far_dlist_append(&pins->records, &record->node);
    __atomic_store_n(record_of(pins->rdma, region), record, __ATOMIC_RELEASE);
    *found = record;
    return FAR_OK;
}

static far_status need_pin(far_rdma_domain *domain, far_region *region, struct pin **found)
{
    struct record *record;
    FAR_TRY(need_record(domain->rdma->pins, region, &record));
    if ((*found = (struct pin *)record->table.by_port[domain->index]))
        return FAR_OK;
    struct pin *pin = aligned_alloc(FAR_CACHE_LINE, sizeof *pin);
    if (!pin)
        return FAR_FAIL_MEMORY("a registration");
    *pin = (struct pin){
        .open.gate = FAR_GATE_CLOSED, .next = record->pins, .record = record, .domain = domain};
    record->pins = pin;
    far_dlist_init(&pin->node);
    record->table.by_port[domain->index] = &pin->open;
    *found = pin;
    return FAR_OK;
}

far_status far_rdma_region_open(void *state, far_region *region)
{
    if (far_region_view_of(region)->length < LEAST_AHEAD || !far_region_owner(region))
        return FAR_OK;
    struct far_rdma_pins *pins = ((far_rdma *)state)->pins;
    struct record *record;
    far_lock(&pins->lock);
    far_status status = need_record(pins, region, &record);
    if (status == FAR_OK)
        far_dlist_append(&pins->unplanned, &record->unplanned);
    far_unlock(&pins->lock);
    return status;
}

/* Waits for a pin that is being made, and for the chunks that are using the pins. */
void far_rdma_region_close(void *state, far_region *region)
{
    far_rdma *rdma = state;
    struct far_rdma_pins *pins = rdma->pins;
    struct record *record = __atomic_load_n(record_of(rdma, region), __ATOMIC_ACQUIRE);
    if (!record)
        return;
    far_lock(&pins->lock);
    far_dlist_remove(&record->unplanned);
    for (struct pin *pin = record->pins; pin; pin = pin->next) {
        (void)far_gate_close(&pin->open.gate);
        pin->wanted = pin->export_wanted = false;
    }
    for (struct pin *pin = record->pins; pin; pin = pin->next) {
        while (pin->busy)
            await_turn(pins, FAR_FOREVER);
        begin_turn(pin);
        unpin(pins, pin);
        pin->outdated = false;
        clear_ahead(pins, pin);
        set_failure(pin, FAR_OK);
        end_turn(pins, pin, 0);
    }
    __atomic_store_n(record_of(rdma, region), NULL, __ATOMIC_RELEASE);
    far_dlist_remove(&record->remappable);
    far_dlist_remove(&record->node);
    far_dlist_append(&pins->spares, &record->node);
    far_unlock(&pins->lock);
}

/* ---- Requests ---- */

static bool failure_stands(const struct pin *pin, uint64_t since)
{
    if (pin->failure == FAR_OK || pin->failure == FAR_ERR_UNSUPPORTED)
        return pin->failure != FAR_OK;
    return pin->failed_at >= since ||
           (pin->failed_at && far_rdma_is_staged_for_now(view_of(pin), pin->failure) &&
            far_now() < pin->failed_at + FAR_RDMA_GPU_PAUSE);
}

static far_status request(struct pin *pin, bool export, uint64_t since)
{
    pin->since = far_max(pin->since, since);
    if (failure_stands(pin, since))
        return far_fail(pin->failure, "%s", pin->cause ? pin->cause : "cannot pin a region");
    if (pin->busy)
        return FAR_PENDING;
    pin->wanted = true;
    pin->export_wanted |= export;
    enqueue(pin, urgency_of(pin));
    return FAR_PENDING;
}

far_status far_rdma_pin_request(far_rdma_domain *domain, far_region *region, uint64_t since,
                                far_rdma_waiter *waiter)
{
    struct far_rdma_pins *pins = domain->rdma->pins;
    struct pin *pin;
    far_lock(&pins->lock);
    far_status status = need_pin(domain, region, &pin);
    if (status == FAR_OK && !far_gate_closed(&pin->open.gate)) {
        far_loop_defer(domain->rdma->loop, &waiter->task, 0); /* it has only just opened */
        status = FAR_PENDING;
    } else if (status == FAR_OK && (status = request(pin, false, since)) == FAR_PENDING &&
               far_dlist_empty(&waiter->node)) {
        far_dlist_append(&pins->waiters, &waiter->node);
    }
    far_unlock(&pins->lock);
    return far_rdma_is_staged_for_now(far_region_view_of(region), status) ? FAR_ERR_UNSUPPORTED
                                                                          : status;
}

/* A stamp covers only the two ends of its region, so the wider region's would not show that this
 * one has been remapped. */
far_region *far_rdma_enter_wider(far_region *region)
{
    return is_remappable(far_region_view_of(region)) ? NULL : far_region_enter_widest(region);
}

void far_rdma_waiter_cancel(far_rdma *rdma, far_rdma_waiter *waiter)
{
    far_lock(&rdma->pins->lock);
    far_dlist_remove(&waiter->node);
    far_unlock(&rdma->pins->lock);
    far_loop_cancel(rdma->loop, &waiter->task);
}

static bool is_remapped(const far_rdma_pin *pin)
{
    const far_region_view *view = far_region_view_of(pin->region);
    return pin->stamp && far_gpu_stamp(view->address, view->length) != pin->stamp;
}

bool far_rdma_pin_is_current(far_rdma_pin *open)
{
    if (!is_remapped(open))
        return true;
    struct pin *pin = (struct pin *)open;
    far_lock(&pin->domain->rdma->pins->lock);
    if (!far_gate_closed(&open->gate))
        outdate(pin);
    far_unlock(&pin->domain->rdma->pins->lock);
    return false;
}

/* Returns the pin's export if it is current, or else null. */
static const far_rdma_export *current_export(struct pin *pin)
{
    if (pin->export && !pin->outdated && is_remapped(&pin->open))
        outdate(pin);
    return pin->outdated ? NULL : pin->export;
}

static void write_key(struct pin *pin, far_writer *reply)
{
    const far_rdma_export *export = pin->export;
    pin->granted = export->serial;
    far_write_number(reply, FAR_OK, 1);
    far_write_number(reply, export->serial, 8);
    far_rdma_place_write(reply, export->flush);
    far_write_number(reply, export->count, 2);
    for (size_t i = 0; i < export->count; i++)
        far_rdma_place_write(reply, export->pieces[i].remote);
}

bool far_rdma_pin_offer(far_rdma_domain *domain, far_region *region, far_writer *reply)
{
    far_lock(&domain->rdma->pins->lock);
    const struct record *record = *record_of(domain->rdma, region);
    struct pin *pin = record ? (struct pin *)record->table.by_port[domain->index] : NULL;
    bool exported = pin && current_export(pin);
    if (exported)
        write_key(pin, reply);
    far_unlock(&domain->rdma->pins->lock);
    return exported;
}

far_status far_rdma_pin_grant(far_rdma_domain *domain, far_region *region, uint64_t since,
                              far_writer *reply)
{
    const far_region_view *view = far_region_view_of(region);
    struct pin *pin;
    far_lock(&domain->rdma->pins->lock);
    far_status status = need_pin(domain, region, &pin);
    const far_rdma_export *export = status == FAR_OK ? current_export(pin) : NULL;
    if (export) {
        write_key(pin, reply);
        pin->needed = true;
    } else if (status == FAR_OK) {
        status = is_remappable(view) && !far_gpu_stamp(view->address, view->length)
                     ? far_gpu_explain_unmapped(view->address)
                     : request(pin, true, since);
    }
    far_unlock(&domain->rdma->pins->lock);
    return status;
}

bool far_rdma_pin_has_export(far_rdma_domain *domain, far_region *region, uint64_t serial)
{
    struct pin *pin;
    far_lock(&domain->rdma->pins->lock);
    const far_rdma_export *export =
        need_pin(domain, region, &pin) == FAR_OK ? current_export(pin) : NULL;
    bool same = export && export->serial == serial;
    far_unlock(&domain->rdma->pins->lock);
    return same;
}

/* ---- Unpinning regions that stay ---- */

/* Unpins, and keeps the record from being closed meanwhile. */
static void unpin_now(struct far_rdma_pins *pins, struct pin *pin)
{
    begin_turn(pin);
    unpin(pins, pin);
    end_turn(pins, pin, 0);
}

/* `only` is null for all ports. Returns the bytes that were unpinned. */
static uint64_t evict(struct far_rdma_pins *pins, const far_rdma_domain *only, bool granted,
                      uint64_t bytes, uint64_t since)
{
    uint64_t freed = 0;
    for (far_dlist *node = pins->records.next; node != &pins->records && freed < bytes;
         node = node->next)
        for (struct pin *pin = FAR_CONTAINER(node, struct record, node)->pins; pin;
             pin = pin->next) {
            uint32_t idle = 0;
            if (pin->busy || pin->needed || (pin->granted && !granted) || pin->since >= since ||
                (only && pin->domain != only) ||
                !atomic_compare_exchange_strong(&pin->open.gate, &idle, FAR_GATE_CLOSED))
                continue;
            freed += view_of(pin)->length;
            unpin_now(pins, pin);
        }
    return freed;
}

/* Prefetched keys go last. A peer that uses one is refused by the card, and then asks for it as a
 * key that it needs, so no region is taken from that peer twice. */
bool far_rdma_pins_evict(far_rdma_domain *domain, far_status failure, uint64_t bytes,
                         uint64_t since)
{
    if (!far_rdma_lacks_room(failure))
        return false;
    struct far_rdma_pins *pins = domain->rdma->pins;
    far_error kept;
    far_error_keep(&kept, failure);
    const far_rdma_domain *only = failure == FAR_ERR_LIMIT ? NULL : domain;
    far_lock(&pins->lock);
    uint64_t freed = evict(pins, only, false, bytes, since);
    if (freed < bytes)
        freed += evict(pins, only, true, bytes - freed, since);
    far_unlock(&pins->lock);
    bool made =
        far_cache_make_room(bytes, false) || freed; /* the cache keeps what a pin releases */
    (void)far_error_raise(&kept);
    return made;
}

/* Returns a pin of the port that may still be open to a peer. */
static struct pin *find_granted(far_rdma_domain *domain, uint64_t last_serial)
{
    FAR_DLIST_EACH (node, &domain->rdma->pins->records) {
        struct record *record = FAR_CONTAINER(node, struct record, node);
        struct pin *pin = (struct pin *)record->table.by_port[domain->index];
        if (pin && pin->granted && pin->granted <= last_serial)
            return pin;
    }
    return NULL;
}

void far_rdma_pins_withdraw(far_rdma_domain *domain)
{
    struct far_rdma_pins *pins = domain->rdma->pins;
    uint64_t last_serial = atomic_load(&domain->rdma->exports);
    far_lock(&pins->lock);
    FAR_DLIST_EACH (node, &pins->records) {
        struct record *record = FAR_CONTAINER(node, struct record, node);
        struct pin *pin = (struct pin *)record->table.by_port[domain->index];
        if (pin && pin->granted && pin->export)
            outdate(pin);
    }
    while (find_granted(domain, last_serial))
        await_turn(pins, FAR_FOREVER);
    far_unlock(&pins->lock);
}

/* A card keeps the pages that it was given, and nothing announces that a program has unmapped them.
 * Each chunk checks its own regions, and this task frees the memory of those that no chunk uses. */
static void check_remaps(far_task *task)
{
    struct far_rdma_pins *pins = FAR_CONTAINER(task, struct far_rdma_pins, remap_check);
    far_lock(&pins->lock);
    FAR_DLIST_EACH (node, &pins->remappable) {
        bool any = false;
        for (struct pin *pin = FAR_CONTAINER(node, struct record, remappable)->pins; pin;
             pin = pin->next)
            any |= current_export(pin) != NULL;
        if (!any)
            far_dlist_remove(node);
    }
    if (!far_dlist_empty(&pins->remappable))
        far_loop_defer(pins->rdma->loop, task, REMAP_PERIOD);
    far_unlock(&pins->lock);
}

/* ---- Pinning ahead ---- */

/* The region is entered, and the lock is not held. */
static void plan_region(far_rdma *rdma, far_region *region)
{
    far_region *widest = far_rdma_enter_wider(region);
    if (widest) {
        far_region_leave(widest);
        return;
    }
    uint32_t ports = far_rdma_ports_near(rdma, far_region_view_of(region));
    far_lock(&rdma->pins->lock);
    for (; ports; ports &= ports - 1) {
        struct pin *pin;
        if (need_pin(&rdma->domains[__builtin_ctz(ports)], region, &pin) != FAR_OK || pin->export ||
            pin->cached || pin->failure != FAR_OK)
            continue;
        pin->ahead = true;
        rdma->pins->ahead++;
        pin->wanted = pin->export_wanted = true;
        enqueue(pin, FAR_RDMA_PIN_AHEAD);
    }
    far_unlock(&rdma->pins->lock);
}

static void plan(far_task *task)
{
    struct far_rdma_pins *pins = FAR_CONTAINER(task, struct far_rdma_pins, planner);
    far_lock(&pins->lock);
    for (far_dlist *node; (node = far_dlist_pop(&pins->to_plan));) {
        far_region *region = FAR_CONTAINER(node, struct record, unplanned)->region;
        if (far_region_enter(region) != FAR_OK)
            continue;
        far_unlock(&pins->lock);
        plan_region(pins->rdma, region);
        far_region_leave(region);
        far_lock(&pins->lock);
    }
    pins->planning = false;
    atomic_fetch_add(&pins->turns, 1);
    far_futex_wake(&pins->turns, INT32_MAX);
    far_unlock(&pins->lock);
}

void far_rdma_pin_ahead(far_rdma *rdma)
{
    struct far_rdma_pins *pins = rdma->pins;
    far_lock(&pins->lock);
    for (far_dlist *node; (node = far_dlist_pop(&pins->unplanned));)
        far_dlist_append(&pins->to_plan, node);
    if (!pins->planning && !far_dlist_empty(&pins->to_plan)) {
        pins->planning = true;
        far_work_queue_add(&rdma->pinning, &pins->planner);
    }
    far_unlock(&pins->lock);
}

/* Memory that a card cannot reach takes another way, and unmapped memory is pinned when it is back.
 */
static far_status first_failure(struct far_rdma_pins *pins)
{
    FAR_DLIST_EACH (node, &pins->records)
        for (struct pin *pin = FAR_CONTAINER(node, struct record, node)->pins; pin; pin = pin->next)
            if (pin->failure != FAR_OK && pin->failure != FAR_ERR_UNSUPPORTED &&
                pin->failure != FAR_ERR_STALE)
                return far_fail(pin->failure, "%s",
                                pin->cause ? pin->cause : "cannot pin a region");
    return FAR_OK;
}

far_status far_rdma_wait_pinned(void *state, uint64_t until)
{
    struct far_rdma_pins *pins = ((far_rdma *)state)->pins;
    far_rdma_pin_ahead(state);
    far_lock(&pins->lock);
    while ((pins->planning || pins->ahead) && far_now() < until)
        await_turn(pins, until);
    far_status status = pins->planning || pins->ahead ? FAR_PENDING : first_failure(pins);
    far_unlock(&pins->lock);
    return status;
}

/* ---- Opening and closing ---- */

far_status far_rdma_pins_open(far_rdma *rdma)
{
    struct far_rdma_pins *pins = rdma->pins = calloc(1, sizeof *pins);
    if (!pins)
        return FAR_FAIL_MEMORY("a backend");
    rdma->pinning = (far_work_queue){.agent = rdma->agent,
                                     .width = 1 + FAR_RDMA_URGENCIES * (unsigned)rdma->port_count};
    pins->rdma = rdma;
    pins->planner.run = plan;
    pins->remap_check.run = check_remaps;
    far_dlist *lists[] = {&pins->records,   &pins->spares,  &pins->waiters,
                          &pins->unplanned, &pins->to_plan, &pins->remappable};
    for (size_t i = 0; i < FAR_COUNT(lists); i++)
        far_dlist_init(lists[i]);
    for (size_t port = 0; port < rdma->port_count; port++)
        for (size_t i = 0; i < FAR_RDMA_URGENCIES; i++) {
            far_rdma_pin_queue *queue = &rdma->domains[port].pin_queues[i];
            *queue = (far_rdma_pin_queue){.rdma = rdma, .task.run = run_queue};
            far_dlist_init(&queue->pins);
        }
    return FAR_OK;
}

static void cancel_remap_check(void *argument)
{
    struct far_rdma_pins *pins = argument;
    far_loop_cancel(pins->rdma->loop, &pins->remap_check);
}

void far_rdma_pins_close(far_rdma *rdma)
{
    if (!rdma->pins)
        return;
    far_work_queue_finish(&rdma->pinning);
    far_loop_call(rdma->loop, cancel_remap_check, rdma->pins);
    FAR_DLIST_EACH (node, &rdma->pins->spares) {
        struct record *record = FAR_CONTAINER(node, struct record, node);
        for (struct pin *pin; (pin = record->pins); free(pin))
            record->pins = pin->next;
        free(record);
    }
    free(rdma->pins);
}
