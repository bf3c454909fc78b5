#include "core/serving.h"

#include "core/agent.h"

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
