#include "fault/fault.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/table.h>

#include <pthread.h>
#include <stdlib.h>

#define TICK (200 * FAR_MICROSECOND)
#define LONGEST_NOISE (500 * FAR_MICROSECOND)

FAR_API fault_control fault_switches;

static pthread_mutex_t table_lock = PTHREAD_MUTEX_INITIALIZER;
static const far_backend *below;

struct state {
    far_agent *agent;
    void *below;
    uint64_t noise;
};

/* A held chunk's scratch. */
enum { ACTION, DUE, ENTERED };

/* The agent's loop looks after whatever is held, until nothing is. */
struct link {
    const struct state *state;
    far_link *link;
    void *below;
    far_task tick;

    pthread_mutex_t lock;
    far_chunk *held;
    uint64_t slow_until;
    bool asked;               /* a transfer was told that we are connecting */
    unsigned transfer_blocks; /* only the loop touches it */
    _Atomic unsigned out;     /* chunks that are held, or on their way down */
};

static uint64_t random_below(uint64_t limit)
{
    static _Atomic uint64_t counter;
    uint64_t value = atomic_fetch_add_explicit(&counter, 1, memory_order_relaxed);
    for (int round = 0; round < 2; round++)
        value = (value ^ value >> 29) * UINT64_C(0x9e3779b97f4a7c15);
    return (value >> 32) % limit;
}

/* ---- Holding chunks ---- */

static void wake(struct link *self)
{
    far_loop_defer(far_agent_loop(self->state->agent), &self->tick, TICK);
}

/* The first block's region stands for all. */
static far_region *enter_local_region(const far_chunk *chunk)
{
    far_segment segment;
    far_batch batch = {.segments = &segment, .capacity = 1};
    if (!far_chunk_resolve(chunk, &(far_cursor){0}, 1, &batch))
        return NULL;
    far_region *region = batch.local.regions[segment.local_region];
    return far_region_enter(region) == FAR_OK ? region : NULL;
}

static void hold(struct link *self, far_chunk *chunk, fault_action action)
{
    uint64_t now = far_now();
    chunk->scratch[ACTION].number = action;
    chunk->scratch[DUE].number = now + random_below(LONGEST_NOISE);
    chunk->scratch[ENTERED].pointer = action == FAULT_STUCK ? enter_local_region(chunk) : NULL;
    self->out++;
    pthread_mutex_lock(&self->lock);
    if (action == FAULT_SLOW)
        chunk->scratch[DUE].number = self->slow_until =
            far_max(self->slow_until, now) + FAULT_SLOW_TIME;
    chunk->next = self->held;
    self->held = chunk;
    wake(self);
    pthread_mutex_unlock(&self->lock);
}

static bool stays_held(const far_chunk *chunk)
{
    far_order order = far_chunk_order(chunk);
    bool lasting = fault_switches.action != FAULT_NONE;
    switch ((fault_action)chunk->scratch[ACTION].number) {
    case FAULT_STUCK:
        return lasting;
    case FAULT_UNCONFIRMED:
        return lasting && order != FAR_ORDER_ABANDON;
    case FAULT_STALL:
        return lasting && order == FAR_ORDER_GO;
    default:
        return far_now() < chunk->scratch[DUE].number && order == FAR_ORDER_GO;
    }
}

static void let_go(struct link *self, far_chunk *chunk)
{
    far_order order = far_chunk_order(chunk);
    if (chunk->scratch[ENTERED].pointer)
        far_region_leave(chunk->scratch[ENTERED].pointer);
    if (order == FAR_ORDER_GO) {
        below->submit(self->below, chunk);
    } else if (order == FAR_ORDER_ABANDON && chunk->scratch[ACTION].number == FAULT_UNCONFIRMED) {
        self->transfer_blocks++;
        far_link_block_transfers(self->link);
        far_chunk_done(chunk, FAR_ERR_UNKNOWN_OUTCOME);
    } else {
        far_chunk_done(chunk, FAR_ERR_CANCELLED);
    }
    self->out--;
}

static void tick(far_task *task)
{
    struct link *self = FAR_CONTAINER(task, struct link, tick);
    far_chunk *going = NULL;
    pthread_mutex_lock(&self->lock);
    for (far_chunk **at = &self->held, *chunk; (chunk = *at);) {
        if (stays_held(chunk)) {
            at = &chunk->next;
            continue;
        }
        *at = chunk->next;
        chunk->next = going;
        going = chunk;
    }
    bool connected = self->asked && fault_switches.routing != FAULT_ROUTE_LATER;
    self->asked &= !connected;
    bool waiting = self->held || self->asked;
    pthread_mutex_unlock(&self->lock);

    for (far_chunk *chunk; (chunk = going);) {
        going = chunk->next;
        let_go(self, chunk);
    }
    if (connected)
        far_link_changed(self->link);
    for (; self->transfer_blocks && fault_switches.action == FAULT_NONE; self->transfer_blocks--)
        far_link_unblock_transfers(self->link);
    if (waiting || self->transfer_blocks)
        wake(self);
}

/* ---- Chunks and routes ---- */

static fault_action action_for(const far_chunk *chunk)
{
    fault_action action = fault_switches.action;
    if (action == FAULT_NONE ||
        (chunk->kind == FAR_CHUNK_NOTIFY) != fault_switches.on_notifications ||
        fault_switches.skip_count-- > 0 || fault_switches.inject_count-- <= 0)
        return FAULT_NONE;
    fault_switches.injected++;
    return action;
}

static void submit(void *context, far_chunk *chunk)
{
    struct link *self = context;
    fault_action action = action_for(chunk);
    bool noisy = action == FAULT_NONE && random_below(100) < self->state->noise;
    if (noisy && random_below(2))
        action = FAULT_RETRY;
    if (action == FAULT_FAIL_BLOCKS)
        far_chunk_fail_range(chunk, 0, 1, far_fail(FAR_ERR_IO, "an injected bad block"));

    if (action == FAULT_FAIL)
        far_chunk_done(chunk, far_fail(FAR_ERR_DEVICE, "an injected failure"));
    else if (action == FAULT_RETRY)
        far_chunk_retry(chunk);
    else if (action == FAULT_REROUTE)
        far_chunk_reroute(chunk);
    else if (action >= FAULT_SLOW || noisy)
        hold(self, chunk, action);
    else
        below->submit(self->below, chunk);
}

static far_status route(void *context, const far_query *query, far_answer *answer)
{
    struct link *self = context;
    fault_routing routing = fault_switches.routing;
    if (routing == FAULT_ROUTE_LATER) {
        pthread_mutex_lock(&self->lock);
        self->asked = true;
        pthread_mutex_unlock(&self->lock);
        wake(self);
        return FAR_PENDING;
    }
    far_status status = below->route(self->below, query, answer);
    if (status == FAR_OK && routing == FAULT_ROUTE_FALLBACK) {
        answer->fallback = true;
        answer->reason = "an injected denial";
    }
    return status;
}

static void cancel_pending(void *context)
{
    below->cancel_pending(((struct link *)context)->below);
}

/* A poller must still be there when a held chunk goes down, in case that needs polling. */
static far_poll poll_link(void *context)
{
    struct link *self = context;
    bool holding = self->out > 0;
    far_poll polled = below->poll(self->below);
    return holding && polled < FAR_POLL_NEEDED ? FAR_POLL_NEEDED : polled;
}

static void set_polling(void *context, bool polling)
{
    below->set_polling(((struct link *)context)->below, polling);
}

/* ---- What is only passed down ---- */

static far_status link_open(void *state, far_link *link, void **context)
{
    struct link *self = malloc(sizeof *self);
    if (!self)
        return FAR_FAIL_MEMORY("a link");
    *self = (struct link){state, link, .tick.run = tick, .lock = PTHREAD_MUTEX_INITIALIZER};
    far_status status = below->link_open(self->state->below, link, &self->below);
    if (status == FAR_OK)
        *context = self;
    else
        free(self);
    return status;
}

static void stop_ticking(void *context)
{
    struct link *self = context;
    far_loop_cancel(far_agent_loop(self->state->agent), &self->tick);
}

static void link_close(void *context)
{
    struct link *self = context;
    far_loop_call(far_agent_loop(self->state->agent), stop_ticking, self);
    below->link_close(self->below);
    free(self);
}

static void *state_below(void *state)
{
    return ((struct state *)state)->below;
}

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    const char *noise = getenv(FAULT_NOISE);
    struct state *self = malloc(sizeof *self);
    if (!self)
        return FAR_FAIL_MEMORY("the fault backend");
    *self = (struct state){agent, NULL, noise ? strtoull(noise, NULL, 10) : 0};
    far_status status = below->open(agent, index, allowed, &self->below);
    if (status == FAR_OK)
        *state = self;
    else
        free(self);
    return status;
}

static void close_backend(void *state)
{
    below->close(state_below(state));
    free(state);
}

static bool probe(void *state, unsigned path, char *detail, size_t size)
{
    return below->probe(state_below(state), path, detail, size);
}

static const void *address(void *state, size_t *length)
{
    return below->address(state_below(state), length);
}

static far_status region_open(void *state, far_region *region)
{
    return below->region_open(state_below(state), region);
}

static void region_close(void *state, far_region *region)
{
    below->region_close(state_below(state), region);
}

static void revoke_sessions(void *state)
{
    below->revoke(state_below(state));
}

static far_status map(void *context, const far_region_view *region,
                      far_mapped_window **mapped_window)
{
    return below->map(((struct link *)context)->below, region, mapped_window);
}

static bool has_active_access(void *state, const char *name)
{
    return below->has_active_access(state_below(state), name);
}

static far_backend stack_on(const far_backend *lower)
{
    return (far_backend){
        .version = FAR_BACKEND_VERSION,
        .size = sizeof(far_backend),
        .flags = lower->flags,
        .name = lower->name,
        .paths = lower->paths,
        .priority = lower->priority,
        .local_kinds = lower->local_kinds,
        .remote_kinds = lower->remote_kinds,
        .options = lower->options,
        .open = open_backend,
        .close = close_backend,
        .probe = probe,
        .address = lower->address ? address : NULL,
        .region_open = lower->region_open ? region_open : NULL,
        .region_close = lower->region_close ? region_close : NULL,
        .revoke = lower->revoke ? revoke_sessions : NULL,
        .link_open = link_open,
        .link_close = link_close,
        .route = route,
        .submit = submit,
        .cancel_pending = cancel_pending,
        .poll = lower->poll ? poll_link : NULL,
        .set_polling = lower->set_polling ? set_polling : NULL,
        .map = lower->map ? map : NULL,
        .has_active_access = lower->has_active_access ? has_active_access : NULL,
    };
}

/* The agents that live at one time in a process must all stack on the same backend. */
const far_backend *far_backend_entry(uint32_t version)
{
    static far_backend table;
    const char *name = getenv(FAULT_BELOW);
    static far_backend kept;
    far_backend lower = {.size = sizeof lower};
    if (version != FAR_BACKEND_VERSION ||
        far_backend_builtin(name ? name : "local", &lower) != FAR_OK)
        return NULL;
    pthread_mutex_lock(&table_lock);
    if (kept.name != lower.name) {
        kept = lower;
        below = &kept;
        table = stack_on(below);
    }
    pthread_mutex_unlock(&table_lock);
    return &table;
}
