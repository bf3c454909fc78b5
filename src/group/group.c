#include "group/group.h"

#include <farcopy/backend/sized.h>

#include <stdlib.h>
#include <string.h>

/* An address is a metadata blob without regions, normally of a few hundred bytes. */
#define MAX_ADDRESS_BYTES FAR_MIB

/* ---- Creating and releasing ---- */

static far_status allocate(far_agent *agent, uint32_t size, far_group **group)
{
    far_rma_state *rma = NULL;
    if (!size)
        return FAR_FAIL(FAR_ERR_INVALID, "a group cannot have 0 ranks");
    if (size > FAR_MAX_RANKS)
        return FAR_FAIL(FAR_ERR_LIMIT, "a group has at most %u ranks", FAR_MAX_RANKS);
    FAR_TRY(far_rma_state_of(agent, &rma));
    far_group *made = calloc(1, sizeof *made + size * sizeof *made->members);
    if (!made)
        return FAR_FAIL_MEMORY("a group");
    made->rma = rma;
    made->fork_epoch = agent->fork_epoch;
    made->refs = 1;
    made->size = size;
    *group = made;
    return FAR_OK;
}

/* Dropping the last member's peer may free the agent's struct, and the RMA state with it. */
static void destroy(far_group *group)
{
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (group->members[rank].peer)
            far_peer_drop(group->members[rank].peer);
    free(group);
}

static far_status check_members_differ(const far_group *group)
{
    far_table seen = {0};
    far_status status = FAR_OK;
    for (uint32_t rank = 0; status == FAR_OK && rank < group->size; rank++) {
        far_peer *peer = group->members[rank].peer;
        if (far_table_get(&seen, peer->identity.incarnation))
            status = FAR_FAIL(FAR_ERR_INVALID, "the agent '%s' would have two ranks in the group",
                              peer->name);
        else
            status = far_table_put(&seen, peer->identity.incarnation, peer);
    }
    far_table_clear(&seen);
    return status;
}

static far_status register_group(far_group *group)
{
    far_rma_state *rma = group->rma;
    FAR_TRY(check_members_differ(group));
    for (uint32_t rank = 0; rank < group->size; rank++)
        group->members_hash =
            far_hash_number(group->members_hash + group->members[rank].peer->identity.incarnation);

    far_lock(&rma->lock);
    group->instance = (uintptr_t)far_table_get(&rma->instance_counts, group->members_hash) + 1;
    group->id = far_group_id(group->members_hash, group->instance);
    far_collective_init(&group->collective, group, 0);
    far_status status =
        far_table_put(&rma->instance_counts, group->members_hash, far_pointer(group->instance));
    if (status == FAR_OK)
        status = far_table_put(&rma->groups, group->id, group);
    far_unlock(&rma->lock);
    return status;
}

static far_status complete(far_group *made, far_status status, far_group **group)
{
    if (status == FAR_OK)
        status = register_group(made);
    if (status != FAR_OK) {
        destroy(made);
        return status;
    }
    *group = made;
    return FAR_OK;
}

void far_group_drop(far_group *group)
{
    if (!far_refs_drop(&group->refs))
        return;
    far_lock(&group->rma->lock);
    far_table_remove(&group->rma->groups, group->id);
    far_unlock(&group->rma->lock);
    destroy(group);
}

far_status far_group_release(far_group *group)
{
    FAR_CHECK_HANDLE(group);
    far_collective_break(&group->collective, FAR_ERR_CLOSED);
    far_group_drop(group);
    return FAR_OK;
}

/* ---- Creating a world group ---- */

struct rank_info {
    uint64_t incarnation;
    uint64_t worlds; /* the number of world groups that the agent has begun to make */
    uint32_t rank;
    uint32_t address_length;
};

/* Each rank tells the others which addresses it is missing in a bitmap of at most this many bits,
 * so that the exchange grows linearly. In a larger group a bit stands for neighbouring ranks. */
enum { MAX_MISSING_BITS = 512 };

/* The state of the three exchanges that create a world group. They gather each rank's identity, the
 * set of ranks whose address each rank is missing, and those missing addresses. */
struct bootstrap {
    far_group *group;
    far_allgather *allgather;
    void *context;
    void *address;
    size_t address_length;
    struct rank_info *rank_infos;
    uint8_t missing[MAX_MISSING_BITS / 8]; /* this rank's bitmap, and then the union of all */
    uint8_t *addresses;
};

static far_status gather(const struct bootstrap *bootstrap, const void *own, void *all,
                         size_t length)
{
    int error = bootstrap->allgather(bootstrap->context, own, all, length);
    return error ? FAR_FAIL(FAR_ERR_SYSTEM, "the caller's all-gather returned %d", error) : FAR_OK;
}

static uint32_t bit_of(const far_group *group, uint32_t rank)
{
    return rank / ((group->size - 1) / MAX_MISSING_BITS + 1);
}

static bool is_missing(const struct bootstrap *bootstrap, uint32_t rank)
{
    uint32_t bit = bit_of(bootstrap->group, rank);
    return bootstrap->missing[bit / 8] >> bit % 8 & 1;
}

static far_status exchange_rank_infos(struct bootstrap *bootstrap)
{
    far_group *group = bootstrap->group;
    far_agent *agent = group->rma->agent;
    far_region *none = NULL;
    FAR_TRY(far_agent_metadata(agent, &none, 0, &bootstrap->address, &bootstrap->address_length));
    bootstrap->rank_infos = calloc(group->size, sizeof *bootstrap->rank_infos);
    if (!bootstrap->rank_infos)
        return FAR_FAIL_MEMORY("a group");
    struct rank_info own = {agent->self->identity.incarnation,
                            atomic_fetch_add(&group->rma->worlds, 1) + 1, group->rank,
                            (uint32_t)bootstrap->address_length};
    FAR_TRY(gather(bootstrap, &own, bootstrap->rank_infos, sizeof own));

    for (uint32_t rank = 0; rank < group->size; rank++) {
        const struct rank_info *rank_info = &bootstrap->rank_infos[rank];
        if (rank_info->rank != rank || rank_info->address_length > MAX_ADDRESS_BYTES ||
            (rank == group->rank && rank_info->incarnation != own.incarnation))
            return FAR_FAIL(FAR_ERR_MISMATCH,
                            "the all-gather did not put rank %" PRIu32 " in its place", rank);
        group->members[rank] =
            (far_member){far_peer_hold_known(agent, rank_info->incarnation), rank};
    }
    group->members_hash = far_hash_number(bootstrap->rank_infos[0].worlds);
    return FAR_OK;
}

static far_status exchange_missing(struct bootstrap *bootstrap)
{
    const far_group *group = bootstrap->group;
    size_t length = bit_of(group, group->size - 1) / 8 + 1;
    uint8_t *all = calloc(group->size, length);
    if (!all)
        return FAR_FAIL_MEMORY("a group");
    for (uint32_t rank = 0; rank < group->size; rank++) {
        uint32_t bit = bit_of(group, rank);
        bootstrap->missing[bit / 8] |= (uint8_t)(!group->members[rank].peer << bit % 8);
    }
    far_status status = gather(bootstrap, bootstrap->missing, all, length);
    for (size_t at = 0; at < group->size * length; at++)
        bootstrap->missing[at % length] |= all[at];
    free(all);
    return status;
}

static far_status load_address(struct bootstrap *bootstrap, uint32_t rank, const uint8_t *address)
{
    far_agent *agent = bootstrap->group->rma->agent;
    const struct rank_info *rank_info = &bootstrap->rank_infos[rank];
    far_member *member = &bootstrap->group->members[rank];
    far_peer *added = NULL;
    far_status status = far_peer_add(agent, address, rank_info->address_length, &added);
    if (status != FAR_OK)
        return far_fail(status, "the address of rank %" PRIu32 ": %s", rank, far_last_error());
    member->peer = far_peer_hold_known(agent, rank_info->incarnation);
    if (!member->peer)
        return FAR_FAIL(FAR_ERR_MISMATCH, "rank %" PRIu32 " sent another's address", rank);
    return FAR_OK;
}

static far_status exchange_addresses(struct bootstrap *bootstrap)
{
    far_group *group = bootstrap->group;
    size_t length = 0;
    for (uint32_t rank = 0; rank < group->size; rank++) {
        group->addresses_exchanged += is_missing(bootstrap, rank);
        if (is_missing(bootstrap, rank))
            length = far_max(length, bootstrap->rank_infos[rank].address_length);
    }
    if (!group->addresses_exchanged)
        return FAR_OK;

    uint8_t *own = bootstrap->addresses = calloc(group->size + 1, far_max(length, 1));
    if (!own)
        return FAR_FAIL_MEMORY("a group's addresses");
    if (is_missing(bootstrap, group->rank))
        memcpy(own, bootstrap->address, far_min(bootstrap->address_length, length));
    FAR_TRY(gather(bootstrap, own, own + length, length));
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (!group->members[rank].peer)
            FAR_TRY(load_address(bootstrap, rank, own + (rank + 1) * length));
    return FAR_OK;
}

static far_status run_bootstrap(struct bootstrap *bootstrap)
{
    FAR_TRY(far_group_check_rank(bootstrap->group, bootstrap->group->rank));
    FAR_TRY(exchange_rank_infos(bootstrap));
    FAR_TRY(exchange_missing(bootstrap));
    return exchange_addresses(bootstrap);
}

far_status far_group_create(far_agent *agent, uint32_t rank, uint32_t size,
                            far_allgather *allgather, void *context,
                            const far_group_options *options, far_group **group)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(allgather);
    FAR_REQUIRE(group);
    far_group_options given;
    FAR_TRY(far_sized_read(&given, sizeof given, options, "far_group_options"));
    given.timeout = given.timeout ? given.timeout : FAR_FOREVER;
    given.rendezvous = given.token = NULL;

    struct bootstrap bootstrap = {.allgather = allgather, .context = context};
    FAR_TRY(allocate(agent, size, &bootstrap.group));
    bootstrap.group->rank = rank;
    bootstrap.group->options = given;
    far_status status = run_bootstrap(&bootstrap);
    far_free(bootstrap.address);
    free(bootstrap.rank_infos);
    free(bootstrap.addresses);
    return complete(bootstrap.group, status, group);
}

/* ---- Subgroups ---- */

static far_status select_members(far_group *group, const far_group *parent, const uint32_t *ranks)
{
    group->rank = group->size;
    group->options = parent->options;
    for (uint32_t rank = 0; rank < group->size; rank++) {
        FAR_TRY(far_group_check_rank(parent, ranks[rank]));
        group->members[rank] = parent->members[ranks[rank]];
        far_refs_hold(&group->members[rank].peer->refs);
        if (ranks[rank] == parent->rank)
            group->rank = rank;
    }
    if (group->rank == group->size)
        return FAR_FAIL(FAR_ERR_INVALID, "this rank, %" PRIu32 ", is not among those selected",
                        parent->rank);
    return FAR_OK;
}

far_status far_group_select(far_group *parent, const uint32_t *ranks, uint32_t count,
                            far_group **group)
{
    FAR_CHECK_HANDLE(parent);
    FAR_REQUIRE(ranks);
    FAR_REQUIRE(group);
    far_group *made = NULL;
    FAR_TRY(allocate(parent->rma->agent, count, &made));
    return complete(made, select_members(made, parent, ranks), group);
}

/* ---- Queries and the all-gather ---- */

far_status far_group_describe(const far_group *group, far_group_info *info)
{
    FAR_CHECK_HANDLE(group);
    FAR_REQUIRE(info);
    far_group_info ours = {.rank = group->rank,
                           .ranks = group->size,
                           .addresses_exchanged = group->addresses_exchanged};
    return far_sized_write(info, &ours, sizeof ours, "far_group_info");
}

far_status far_group_member(const far_group *group, uint32_t rank, uint32_t *world_rank,
                            far_peer **peer)
{
    FAR_CHECK_HANDLE(group);
    FAR_TRY(far_group_check_rank(group, rank));
    if (world_rank)
        *world_rank = group->members[rank].world_rank;
    if (peer)
        *peer = group->members[rank].peer;
    return FAR_OK;
}

far_status far_group_allgather(far_group *group, const void *own, void *all, size_t length)
{
    FAR_CHECK_HANDLE(group);
    if (length) {
        FAR_REQUIRE(own);
        FAR_REQUIRE(all);
    }
    if (length > SIZE_MAX / group->size)
        return FAR_FAIL(FAR_ERR_RANGE, "%zu bytes of each rank overflow", length);
    far_serving serving = {.agent = group->rma->agent};
    return far_collective_synchronize(&group->collective, &serving, far_loss_take_for_gather(group),
                                      own, all, length);
}
