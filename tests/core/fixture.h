/* One agent in this process with registered memory, for tests that call the API directly. */
#ifndef FAR_TESTS_CORE_FIXTURE_H
#define FAR_TESTS_CORE_FIXTURE_H

#include "harness/plan.h"

/* A registered buffer of host memory under an agent of its own. */
buffer *fixture_buffer(const char *name, uint64_t length);

/* Registered address space that takes no memory until it is touched. */
uint64_t fixture_reserve(node *owner, uint64_t length);

/* One run of `count` blocks from `offset`, of a peer or, with null, of `user` itself. The list is
 * released when the case ends. */
far_list *fixture_list(node *user, far_peer *peer, const buffer *memory, uint64_t offset,
                       uint64_t length, uint64_t count);

far_list_info fixture_describe(const far_list *list);

/* Posts, waits and releases. */
far_status fixture_finish(far_transfer *transfer);

#endif
