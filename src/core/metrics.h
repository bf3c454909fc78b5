/* What an agent shows of itself: its rails, and the socket that gives out its metrics. */
#ifndef FAR_CORE_METRICS_H
#define FAR_CORE_METRICS_H

#include <farcopy/backend/loop.h>
#include <farcopy/backend/work_queue.h>
#include <farcopy/network.h>

/* Start with a zeroed list, and free `rails`. */
typedef struct far_rail_list {
    far_rail_info *rails;
    size_t count;
    size_t capacity;
    size_t route_start; /* the first entry of the route that is being collected */
} far_rail_list;

far_status far_rail_list_collect(far_rail_list *rail_list, far_agent *agent);

/* Each agent listens on an abstract Unix socket whose name is this and its incarnation in
 * hexadecimal. It sends its metrics and then FAR_METRICS_END to a process of its own user or of
 * root, and reads nothing. */
#define FAR_METRICS_SOCKET "farcopy-metrics-"
#define FAR_METRICS_END "# EOF\n"

/* A zeroed one is closed. */
typedef struct far_metrics_socket {
    far_work_queue queue;
    far_watch watch;
    far_task answer;
    bool closing; /* only the loop's thread uses this */
} far_metrics_socket;

/* An agent works without the socket, so a failure is only logged. */
void far_metrics_socket_open(far_metrics_socket *self, far_agent *agent);
void far_metrics_socket_close(far_metrics_socket *self);

#endif
