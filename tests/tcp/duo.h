/* Two agents that use the tcp path, each with a registered buffer. The caller is in this process.
 */
#ifndef TESTS_TCP_DUO_H
#define TESTS_TCP_DUO_H

#include <farcopy/network.h>

#include "harness/plan.h"

enum { MOST_RAILS = 8 };

typedef struct duo {
    node *caller;
    node *owner;
    far_peer *peer;
    buffer *local;
    buffer *remote;
} duo;

/* The options are as node_start takes them. */
duo *duo_open(process *owner_home, uint64_t bytes, const char *caller_options,
              const char *owner_options);

/* Most of the buffers, in blocks of 4 to 256 KiB. */
plan *duo_bulk(const duo *two, far_operation operation);

/* One block of `bytes`. */
plan *duo_small(const duo *two, far_operation operation, uint64_t bytes);

size_t duo_rails(const duo *two, far_rail_info rails[MOST_RAILS]);

/* The rail whose name begins so; zero if there is none. */
far_rail_info duo_rail(const duo *two, const char *name);

/* Checks that the owner has exactly one notification. */
void duo_check_notified_once(const duo *two);

/* A case that runs in each direction is listed as EACH_DIRECTION(function), and calls this. */
far_operation case_operation(void);
extern const far_operation case_operations[2];
#define EACH_DIRECTION(function)                                                                   \
    {#function "/read", function, &case_operations[0]},                                            \
    {                                                                                              \
#function "/write", function, &case_operations[1]                                          \
    }

#endif
