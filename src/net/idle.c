/* Closes idle connections when the process runs short of descriptors, the longest idle first.
 * Either end may do so at any time. The initiator treats that like any broken connection, and dials
 * again when it has a transfer. */
#include "net/link/link.h"
#include "net/server/server.h"

#include <fcntl.h>
#include <sys/resource.h>

#define LONGEST_IDLE (64 * FAR_SECOND)
#define SHORTEST_IDLE (100 * FAR_MILLISECOND)
#define RETRY (50 * FAR_MILLISECOND)
#define RETRY_PER_DESCRIPTOR (10 * FAR_MICROSECOND) /* counting descriptors is not free */

/* These are fractions of the descriptor limit. The program is left a quarter. Connections that take
 * less than an eighth are not the cause of a shortage, and closing them would only have them
 * dialled again. Descriptors are counted each time that connections worth a sixteenth have been
 * added. */
enum { SPARE_SHARE = 4, KEPT_SHARE = 8, STEP_SHARE = 16 };

/* A connection for bulk data is cheaper to lose, since its rail stays up. */
enum { BULK_FACTOR = 8 };

static uint64_t descriptor_limit(void)
{
    struct rlimit limit = {RLIM_INFINITY, RLIM_INFINITY};
    (void)getrlimit(RLIMIT_NOFILE, &limit);
    return limit.rlim_cur;
}

static size_t count_connections(const far_network *network)
{
    size_t count = 0;
    FAR_DLIST_EACH (node, &network->servers)
        count++;
    FAR_DLIST_EACH (node, &network->links)
        count += far_net_link_count_connected(FAR_CONTAINER(node, far_net_link, node));
    return count;
}

/* Probes each descriptor, since listing them in /proc would need one more. */
static size_t count_descriptors(uint64_t limit)
{
    size_t count = 0;
    for (uint64_t descriptor = 0; descriptor < limit; descriptor++)
        count += fcntl((int)descriptor, F_GETFD) >= 0;
    return count;
}

void far_net_idle_close(far_task *task)
{
    far_network *network = FAR_CONTAINER(task, far_network, idle_task);
    uint64_t limit = descriptor_limit();
    if (count_connections(network) < limit / KEPT_SHARE)
        return;
    size_t allowed = limit - limit / SPARE_SHARE - limit / STEP_SHARE;
    size_t goal = far_max(count_descriptors(limit), allowed) - allowed;
    size_t closed = 0;
    for (uint64_t idle = LONGEST_IDLE; idle >= SHORTEST_IDLE && closed < goal; idle /= 2) {
        closed += far_net_servers_close_idle(network, idle / BULK_FACTOR, idle);
        FAR_DLIST_EACH (node, &network->links)
            closed += far_net_link_close_idle(FAR_CONTAINER(node, far_net_link, node), idle);
    }
    if (closed)
        far_log(FAR_LOG_INFO,
                "tcp: closing %zu idle connections, as most of the %" PRIu64
                " descriptors that `ulimit -n` allows are in use",
                closed, limit);
    if (closed < goal)
        far_loop_defer(network->loop, task, far_max(RETRY, limit * RETRY_PER_DESCRIPTOR));
}

void far_net_idle_check(far_network *network)
{
    network->unchecked_connections = 0;
    far_loop_defer(network->loop, &network->idle_task, 0);
}

void far_net_idle_note_connection(far_network *network)
{
    if (++network->unchecked_connections >= descriptor_limit() / STEP_SHARE)
        far_net_idle_check(network);
}
