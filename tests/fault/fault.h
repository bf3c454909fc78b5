/* A backend that takes the place of a built-in one, passes its calls down, and injects faults. It
 * is loaded from a folder and uses only the public headers' calls, as an outside backend would. */
#ifndef FAR_TESTS_FAULT_H
#define FAR_TESTS_FAULT_H

#include <farcopy/backend/common.h>

/* The backend that it stacks on, the same-host one unless set; and what percentage of chunks it
 * delays, and so reorders, or hands back for a retry. None of that may change the outcome of a
 * transfer. */
#define FAULT_BELOW "FARCOPY_FAULT_BELOW"
#define FAULT_NOISE "FARCOPY_FAULT_NOISE"

/* What becomes of a chunk. Those that hold it pass it down once the action is FAULT_NONE again. */
typedef enum fault_action {
    FAULT_NONE,
    FAULT_FAIL,        /* ends with FAR_ERR_DEVICE, having moved nothing */
    FAULT_FAIL_BLOCKS, /* its first byte's block alone fails, with FAR_ERR_IO */
    FAULT_RETRY,
    FAULT_REROUTE,
    FAULT_SLOW,        /* takes FAULT_SLOW_TIME longer, after the slow one before it */
    FAULT_STALL,       /* held, and stops when ordered to */
    FAULT_UNCONFIRMED, /* held; when abandoned its outcome is unknown, until FAULT_NONE */
    FAULT_STUCK,       /* held inside its local regions whatever the order, like a disk request */
} fault_action;

#define FAULT_SLOW_TIME UINT64_C(20000000)

/* What becomes of a question for a route. */
typedef enum fault_routing {
    FAULT_ROUTE,
    FAULT_ROUTE_LATER,    /* still connecting */
    FAULT_ROUTE_FALLBACK, /* the same route, as if a faster one were denied */
} fault_routing;

/* One for all agents of a process. A test may change it at any time. */
typedef struct fault_control {
    _Atomic fault_action action;
    _Atomic fault_routing routing;
    atomic_bool on_notifications; /* the action applies to these, not to data chunks */
    _Atomic int64_t skip_count;   /* so many chunks pass first, */
    _Atomic int64_t inject_count; /* and so many then get the action */
    _Atomic uint64_t injected;    /* so far */
} fault_control;

/* Has the agents that start in this case, in any process, load the backend over `below`. Gives this
 * process's control, with no fault set. */
fault_control *fault_install(const char *below, unsigned noise);

void fault_inject(fault_control *control, fault_action action, int64_t skip_count,
                  int64_t inject_count);

#endif
