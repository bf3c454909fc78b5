#include "core/serving.h"

#include "core/agent.h"

#include <farcopy/backend/backoff.h>
#include <farcopy/backend/loop.h>
#include <farcopy/window.h>

/* A request that comes just after the program's last far_agent_serve waits up to twice this long.
 */
#define LEASE_PERIOD (200 * FAR_MICROSECOND)

bool far_serving_turn(far_serving *serving, uint64_t waited)
{
    far_agent *agent = serving->agent;
    if (!serving->begun && (waited < serving->delay || !far_gate_enter(&agent->open)))
        return false;
    serving->begun = true;
    bool served = false;
    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (slot->open && slot->table->serve)
            served |= slot->table->serve(slot->state, serving->incarnation, &serving->held[i]);
    }
    if (far_gate_closed(&agent->open))
        far_serving_stop(serving);
    return served;
}

void far_serving_stop(far_serving *serving)
{
    far_agent *agent = serving->agent;
    if (!serving->begun)
        return;
    for (unsigned i = 0; i < agent->backends.count; i++) {
        const far_backend_slot *slot = &agent->backends.slots[i];
        if (serving->held[i])
            slot->table->stop_serving(slot->state, serving->held[i]);
        serving->held[i] = NULL;
    }
    serving->begun = false;
    far_gate_leave(&agent->open);
}

/* ---- Serving for a program that polls something else ---- */

static bool holds_anything(const far_serving *serving)
{
    for (unsigned i = 0; i < serving->agent->backends.count; i++)
        if (serving->held[i])
            return true;
    return false;
}

static void check_lease(far_task *task)
{
    far_agent *agent = FAR_CONTAINER(task, far_agent, lease.check);
    far_serving_lease *lease = &agent->lease;
    bool continues = true;
    if (far_try_lock(&lease->lock)) {
        continues = lease->renewed;
        lease->renewed = false;
        if (!continues)
            far_serving_stop(&lease->serving);
        far_unlock(&lease->lock);
    }
    if (continues)
        far_loop_defer(agent->loop, task, LEASE_PERIOD);
}

/* Large transfers stay with the agent's threads, so an idle caller yields as any waiter does. */
static void share_processor(far_agent *agent, bool served)
{
    static _Thread_local uint64_t idle_since;
    if (!agent->spin_policy.few_processors)
        return;
    far_backoff backoff = {
        .spin = FAR_FOREVER, .since = served ? 0 : idle_since, .policy = &agent->spin_policy};
    (void)far_backoff_spin(&backoff, far_now()); /* its time is never over */
    idle_since = backoff.since;
}

far_status far_agent_serve(far_agent *agent)
{
    FAR_CHECK_HANDLE(agent);
    far_serving_lease *lease = &agent->lease;
    if (!far_try_lock(&lease->lock))
        return FAR_PENDING;
    bool begins = !lease->serving.begun;
    if (begins)
        lease->serving = (far_serving){.agent = agent, .incarnation = FAR_LATEST_CALLER};
    bool served = far_serving_turn(&lease->serving, 0);
    lease->renewed = holds_anything(&lease->serving);
    if (!lease->renewed)
        far_serving_stop(&lease->serving);
    else if (begins)
        far_loop_defer(agent->loop, &lease->check, LEASE_PERIOD);
    far_unlock(&lease->lock);
    share_processor(agent, served);
    return served ? FAR_OK : FAR_PENDING;
}

void far_serving_lease_init(far_serving_lease *lease)
{
    *lease = (far_serving_lease){.check.run = check_lease};
}
