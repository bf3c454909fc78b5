#include "window/group.h"

#include "base/sized.h"

#include <stdlib.h>
#include <string.h>

/* An address is a metadata blob without regions, normally of a few hundred bytes. */
#define MOST_ADDRESS_BYTES FAR_MIB

/* ---- Creating and releasing ---- */

static far_status allocate(far_agent *agent, uint32_t size, far_group **group)
{
    far_hub *hub = NULL;
    if (!size)
        return FAR_FAIL(FAR_ERR_INVALID, "a group cannot have 0 ranks");
    if (size > FAR_MAX_RANKS)
        return FAR_FAIL(FAR_ERR_LIMIT, "a group has at most %u ranks", FAR_MAX_RANKS);
    FAR_TRY(far_hub_of(agent, &hub));
    far_group *made = calloc(1, sizeof *made + size * sizeof *made->members);
    if (!made)
        return FAR_FAIL_MEMORY("a group");
    made->hub = hub;
    made->epoch = agent->epoch;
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

static far_status enroll(far_group *group)
{
    far_hub *hub = group->hub;
    FAR_TRY(check_members_differ(group));
    for (uint32_t rank = 0; rank < group->size; rank++)
        group->lineage =
            far_hash_number(group->lineage + group->members[rank].peer->identity.incarnation);

    far_lock(&hub->lock);
    group->instance = (uintptr_t)far_table_get(&hub->lineages, group->lineage) + 1;
    group->id = far_group_id(group->lineage, group->instance);
    far_circle_init(&group->circle, group, 0);
    far_status status = far_table_put(&hub->lineages, group->lineage, far_pointer(group->instance));
    if (status == FAR_OK)
        status = far_table_put(&hub->groups, group->id, group);
    far_unlock(&hub->lock);
    return status;
}

static far_status complete(far_group *made, far_status status, far_group **group)
{
    if (status == FAR_OK)
        status = enroll(made);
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
    far_lock(&group->hub->lock);
    far_table_remove(&group->hub->groups, group->id);
    far_unlock(&group->hub->lock);
    destroy(group);
}

far_status far_group_release(far_group *group)
{
    FAR_CHECK_HANDLE(group);
    far_circle_break(&group->circle, FAR_ERR_CLOSED);
    far_group_drop(group);
    return FAR_OK;
}

/* ---- Creating a world group ---- */

struct card {
    uint64_t incarnation;
    uint32_t rank;
    uint32_t address_length;
};

/* The state of the three exchanges that create a world group. They gather each rank's identity, the
 * set of ranks whose address each rank is missing, and those missing addresses. */
struct meeting {
    far_group *group;
    far_gatherer *gatherer;
    void *context;
    void *address;
    size_t address_length;
    struct card *cards;
    uint8_t *lacked; /* a bitmap of ranks: this rank's own, and after the exchange the union */
    uint8_t *addresses;
};

static bool is_lacked(const struct meeting *meeting, uint32_t rank)
{
    return meeting->lacked[rank / 8] >> rank % 8 & 1;
}

static far_status exchange_cards(struct meeting *meeting)
{
    far_group *group = meeting->group;
    far_agent *agent = group->hub->agent;
    far_region *none = NULL;
    FAR_TRY(far_agent_metadata(agent, &none, 0, &meeting->address, &meeting->address_length));
    meeting->cards = calloc(group->size, sizeof *meeting->cards);
    if (!meeting->cards)
        return FAR_FAIL_MEMORY("a group");
    struct card own = {agent->self->identity.incarnation, group->rank,
                       (uint32_t)meeting->address_length};
    FAR_TRY(meeting->gatherer(meeting->context, &own, meeting->cards, sizeof own));

    for (uint32_t rank = 0; rank < group->size; rank++) {
        const struct card *card = &meeting->cards[rank];
        if (card->rank != rank || card->address_length > MOST_ADDRESS_BYTES ||
            (rank == group->rank && card->incarnation != own.incarnation))
            return FAR_FAIL(FAR_ERR_MISMATCH,
                            "the all-gather did not put rank %" PRIu32 " in its place", rank);
        group->members[rank] = (far_member){far_peer_hold_known(agent, card->incarnation), rank};
    }
    return FAR_OK;
}

static far_status exchange_lacks(struct meeting *meeting)
{
    const far_group *group = meeting->group;
    size_t length = (group->size + 7) / 8;
    uint8_t *lacked = meeting->lacked = calloc(group->size + 1, length);
    if (!lacked)
        return FAR_FAIL_MEMORY("a group");
    for (uint32_t rank = 0; rank < group->size; rank++)
        lacked[rank / 8] |= (uint8_t)(!group->members[rank].peer << rank % 8);
    FAR_TRY(meeting->gatherer(meeting->context, lacked, lacked + length, length));
    for (size_t at = length; at < (group->size + 1) * length; at++)
        lacked[at % length] |= lacked[at];
    return FAR_OK;
}

static far_status load_address(struct meeting *meeting, uint32_t rank, const uint8_t *address)
{
    far_agent *agent = meeting->group->hub->agent;
    const struct card *card = &meeting->cards[rank];
    far_member *member = &meeting->group->members[rank];
    far_peer *added = NULL;
    far_status status = far_peer_add(agent, address, card->address_length, &added);
    if (status != FAR_OK)
        return far_fail(status, "the address of rank %" PRIu32 ": %s", rank, far_last_error());
    member->peer = far_peer_hold_known(agent, card->incarnation);
    if (!member->peer)
        return FAR_FAIL(FAR_ERR_MISMATCH, "rank %" PRIu32 " sent another's address", rank);
    return FAR_OK;
}

static far_status exchange_addresses(struct meeting *meeting)
{
    far_group *group = meeting->group;
    size_t length = 0;
    for (uint32_t rank = 0; rank < group->size; rank++) {
        group->addresses_exchanged += is_lacked(meeting, rank);
        if (is_lacked(meeting, rank))
            length = far_max(length, meeting->cards[rank].address_length);
    }
    if (!group->addresses_exchanged)
        return FAR_OK;

    uint8_t *own = meeting->addresses = calloc(group->size + 1, far_max(length, 1));
    if (!own)
        return FAR_FAIL_MEMORY("a group's addresses");
    if (is_lacked(meeting, group->rank))
        memcpy(own, meeting->address, far_min(meeting->address_length, length));
    FAR_TRY(meeting->gatherer(meeting->context, own, own + length, length));
    for (uint32_t rank = 0; rank < group->size; rank++)
        if (!group->members[rank].peer)
            FAR_TRY(load_address(meeting, rank, own + (rank + 1) * length));
    return FAR_OK;
}

static far_status meet(struct meeting *meeting)
{
    FAR_TRY(far_group_check_rank(meeting->group, meeting->group->rank));
    FAR_TRY(exchange_cards(meeting));
    FAR_TRY(exchange_lacks(meeting));
    return exchange_addresses(meeting);
}

far_status far_group_gather_world(far_agent *agent, uint32_t rank, uint32_t size,
                                  far_gatherer *gatherer, void *context,
                                  const far_group_options *options, far_group **group)
{
    struct meeting meeting = {.gatherer = gatherer, .context = context};
    FAR_TRY(allocate(agent, size, &meeting.group));
    meeting.group->rank = rank;
    meeting.group->timeout = options->timeout ? options->timeout : FAR_FOREVER;
    meeting.group->interrupter = (far_interrupter){options->interrupted, options->context};
    far_status status = meet(&meeting);
    far_free(meeting.address);
    free(meeting.cards);
    free(meeting.lacked);
    free(meeting.addresses);
    return complete(meeting.group, status, group);
}

struct callers_gather {
    far_allgather *function;
    void *context;
};

static far_status gather_by_caller(void *context, const void *own, void *all, size_t length)
{
    const struct callers_gather *gather = context;
    int error = gather->function(gather->context, own, all, length);
    return error ? far_fail(FAR_ERR_SYSTEM, "the caller's all-gather returned %d", error) : FAR_OK;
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
    struct callers_gather gather = {allgather, context};
    return far_group_gather_world(agent, rank, size, gather_by_caller, &gather, &given, group);
}

/* ---- Subgroups ---- */

static far_status pick(far_group *group, const far_group *parent, const uint32_t *ranks)
{
    group->rank = group->size;
    group->timeout = parent->timeout;
    group->interrupter = parent->interrupter;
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
    FAR_TRY(allocate(parent->hub->agent, count, &made));
    return complete(made, pick(made, parent, ranks), group);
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
    return far_circle_synchronize(&group->circle, far_loss_take_for_gather(group), own, all,
                                  length);
}
