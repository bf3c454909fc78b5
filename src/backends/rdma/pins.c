/* Keeps a record of each region's pins, and makes and ends them on the ports' queues. */
#include "backends/rdma/pin_state.h"
#include "backends/rdma/room.h"

#include <stdlib.h>

#define LEAST_AHEAD FAR_MIB        /* a shorter region is pinned within 100 us of its first use */
#define LEAST_LARGE (16 * FAR_MIB) /* a longer one may take more than a millisecond */
#define MOST_CACHED FAR_GIB        /* the cache would not keep a longer one */
#define REMAP_PERIOD (200 * FAR_MILLISECOND)

/* ---- The work on a pin ---- */

void far_rdma_pins_announce(struct far_rdma_pins *pins)
{
    atomic_fetch_add(&pins->turns, 1);
    far_futex_wake(&pins->turns, INT32_MAX);
}

void far_rdma_pins_await(struct far_rdma_pins *pins, uint64_t until)
{
    uint32_t seen = atomic_load(&pins->turns);
    far_unlock(&pins->lock);
    far_futex_wait(&pins->turns, seen, until);
    far_lock(&pins->lock);
}

/* Drops the lock for a while. */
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

void far_rdma_pin_enqueue(struct pin *pin, far_rdma_urgency urgency)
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
    return far_rdma_pin_view(pin)->length < LEAST_LARGE ? FAR_RDMA_PIN_SMALL : FAR_RDMA_PIN_LARGE;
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
        far_rdma_pin_enqueue(pin, urgency_of(pin));
    FAR_DLIST_EACH (node, &pins->waiters) {
        far_loop_defer(pins->rdma->loop, &FAR_CONTAINER(node, far_rdma_waiter, node)->task, delay);
        if (!delay)
            far_dlist_remove(node);
    }
    far_rdma_pins_announce(pins);
}

void far_rdma_pin_outdate(struct pin *pin)
{
    (void)far_gate_close(&pin->open.gate);
    pin->outdated = true;
    far_rdma_pin_enqueue(pin, urgency_of(pin));
}

void far_rdma_unpin(struct far_rdma_pins *pins, struct pin *pin)
{
    begin_turn(pin);
    unpin(pins, pin);
    end_turn(pins, pin, 0);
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
    const far_region_view *view = far_rdma_pin_view(pin);
    if (!attempt->exports)
        return far_region_pin(pin->record->region, &pin->domain->registrar, &attempt->cached);
    /* If the memory is remapped after this, the stamp shows the export to be outdated. */
    if (far_rdma_is_remappable(view) &&
        !(attempt->stamp = far_gpu_stamp(view->address, view->length)))
        return far_gpu_explain_unmapped(view->address);
    far_status status = far_rdma_export_create(pin->domain, view, &attempt->export);
    if (status != FAR_OK && far_rdma_is_remappable(view) &&
        far_gpu_stamp(view->address, view->length) != attempt->stamp)
        return far_gpu_explain_unmapped(view->address);
    return status;
}

static void open_gate(struct far_rdma_pins *pins, struct pin *pin, const struct attempt *attempt)
{
    far_rdma_pin *open = &pin->open;
    open->region = pin->record->region;
    open->pieces = attempt->exports ? attempt->export->pieces : attempt->cached->handle;
    open->offset =
        attempt->exports ? 0 : far_rdma_pin_view(pin)->address - attempt->cached->address;
    open->stamp = attempt->stamp;
    atomic_store_explicit(&open->gate, 0, memory_order_release);
    if (open->stamp && far_dlist_empty(&pin->record->remappable))
        far_dlist_append(&pins->remappable, &pin->record->remappable);
    if (open->stamp)
        far_loop_defer(pins->rdma->loop, &pins->remap_check, REMAP_PERIOD);
}

static void make_pin(struct far_rdma_pins *pins, struct pin *pin)
{
    const far_region_view *view = far_rdma_pin_view(pin);
    uint64_t most_cached = (UINT64_C(1) << pin->domain->port->address.piece_bits) / 2;
    struct attempt attempt = {.exports = pin->export_wanted || far_rdma_is_remappable(view) ||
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

far_status far_rdma_pin_need(far_rdma_domain *domain, far_region *region, struct pin **found)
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
            far_rdma_pins_await(pins, FAR_FOREVER);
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
           (pin->failed_at && far_rdma_is_staged_for_now(far_rdma_pin_view(pin), pin->failure) &&
            far_now() < pin->failed_at + FAR_RDMA_GPU_PAUSE);
}

far_status far_rdma_pin_want(struct pin *pin, bool export, uint64_t since)
{
    pin->since = far_max(pin->since, since);
    if (failure_stands(pin, since))
        return far_rdma_pin_failure(pin);
    if (pin->busy)
        return FAR_PENDING;
    pin->wanted = true;
    pin->export_wanted |= export;
    far_rdma_pin_enqueue(pin, urgency_of(pin));
    return FAR_PENDING;
}

far_status far_rdma_pin_request(far_rdma_domain *domain, far_region *region, uint64_t since,
                                far_rdma_waiter *waiter)
{
    struct far_rdma_pins *pins = domain->rdma->pins;
    struct pin *pin;
    far_lock(&pins->lock);
    far_status status = far_rdma_pin_need(domain, region, &pin);
    if (status == FAR_OK && !far_gate_closed(&pin->open.gate)) {
        far_loop_defer(domain->rdma->loop, &waiter->task, 0); /* it has only just opened */
        status = FAR_PENDING;
    } else if (status == FAR_OK && (status = far_rdma_pin_want(pin, false, since)) == FAR_PENDING &&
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
    return far_rdma_is_remappable(far_region_view_of(region)) ? NULL
                                                              : far_region_enter_widest(region);
}

void far_rdma_waiter_cancel(far_rdma *rdma, far_rdma_waiter *waiter)
{
    far_lock(&rdma->pins->lock);
    far_dlist_remove(&waiter->node);
    far_unlock(&rdma->pins->lock);
    far_loop_cancel(rdma->loop, &waiter->task);
}

/* ---- Remapped GPU memory ---- */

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
        far_rdma_pin_outdate(pin);
    far_unlock(&pin->domain->rdma->pins->lock);
    return false;
}

const far_rdma_export *far_rdma_pin_export(struct pin *pin)
{
    if (pin->export && !pin->outdated && is_remapped(&pin->open))
        far_rdma_pin_outdate(pin);
    return pin->outdated ? NULL : pin->export;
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
            any |= far_rdma_pin_export(pin) != NULL;
        if (!any)
            far_dlist_remove(node);
    }
    if (!far_dlist_empty(&pins->remappable))
        far_loop_defer(pins->rdma->loop, task, REMAP_PERIOD);
    far_unlock(&pins->lock);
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
