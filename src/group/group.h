/* A group maps ranks onto the agent's peers. The mapping never changes. */
#ifndef FAR_GROUP_GROUP_H
#define FAR_GROUP_GROUP_H

#include "group/collective.h"

typedef struct far_member {
    far_peer *peer; /* holds a reference */
    uint32_t world_rank;
} far_member;

static inline far_status far_check_interrupted(const far_group_options *options)
{
    if (options->interrupted && options->interrupted(options->context))
        return FAR_FAIL(FAR_ERR_CANCELLED, "the wait was interrupted");
    return FAR_OK;
}

struct far_group {
    far_rma_state *rma;
    uint32_t fork_epoch;
    far_refs refs; /* one for the handle, and one for each window */

    /* Every member counts the groups that it creates with the same ordered list of agents, so all
     * members derive the same id without communicating. A world group's hash also covers rank 0's
     * count of such groups, since threads may create them in another order on each rank. */
    uint64_t members_hash;
    uint64_t instance; /* that count, starting at 1 */
    uint64_t id;
    uint64_t windows_made; /* protected by the RMA state's lock */

    far_collective collective;
    far_group_options options; /* with FAR_FOREVER for no timeout, and without its texts */
    uint64_t addresses_exchanged;
    uint32_t rank;
    uint32_t size;
    far_member members[];
};

static inline uint64_t far_group_id(uint64_t members_hash, uint64_t instance)
{
    return far_hash_number(members_hash + instance);
}

void far_group_drop(far_group *group);

static inline far_status far_group_check_rank(const far_group *group, uint32_t rank)
{
    if (FAR_UNLIKELY(rank >= group->size))
        return FAR_FAIL(FAR_ERR_RANGE, "there is no rank %" PRIu32 " in a group of %" PRIu32, rank,
                        group->size);
    return FAR_OK;
}

#endif
