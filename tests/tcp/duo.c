#include "tcp/duo.h"

#include <string.h>

const far_operation case_operations[2] = {FAR_READ, FAR_WRITE};

far_operation case_operation(void)
{
    return *(const far_operation *)test_data();
}

duo *duo_open(process *owner_home, uint64_t bytes, const char *caller_options,
              const char *owner_options)
{
    duo *two = test_memory(1, sizeof *two);
    two->owner = node_start(owner_home, "owner", test_text("paths=tcp %s", owner_options));
    two->caller = node_start(NULL, "caller", test_text("paths=tcp %s", caller_options));
    two->local = buffer_create(two->caller, &host_medium, bytes);
    two->remote = buffer_create(two->owner, &host_medium, bytes);
    buffer_open(two->local, 0);
    buffer_open(two->remote, 0);
    two->peer = node_meet(two->caller, two->owner);
    return two;
}

plan *duo_bulk(const duo *two, far_operation operation)
{
    plan *moves = plan_create(operation, two->local, two->peer, two->remote,
                              two->local->place.length / (4 * FAR_KIB));
    plan_scatter(moves, 4 * FAR_KIB, 256 * FAR_KIB);
    return moves;
}

plan *duo_small(const duo *two, far_operation operation, uint64_t bytes)
{
    plan *moves = plan_create(operation, two->local, two->peer, two->remote, 1);
    plan_add(moves, 0, 0, bytes);
    return moves;
}

size_t duo_rails(const duo *two, far_rail_info rails[MOST_RAILS])
{
    size_t count;
    rails->size = sizeof *rails;
    check_ok(far_agent_rails(two->caller->agent, two->peer, rails, MOST_RAILS, &count));
    check(count <= MOST_RAILS);
    return count;
}

far_rail_info duo_rail(const duo *two, const char *name)
{
    far_rail_info rails[MOST_RAILS];
    for (size_t i = duo_rails(two, rails); i-- > 0;)
        if (strncmp(rails[i].name, name, strlen(name)) == 0)
            return rails[i];
    return (far_rail_info){0};
}

void duo_check_notified_once(const duo *two)
{
    note received;
    check_ok(node_receive(two->owner, 0, &received));
    check_status(node_receive(two->owner, 20 * FAR_MILLISECOND, &received), FAR_PENDING);
}
