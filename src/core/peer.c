#include "core/peer.h"

#include "core/agent.h"
#include "core/link.h"
#include "core/metadata.h"
#include "core/routing.h"

#include <farcopy/backend/sized.h>

#include <openssl/crypto.h>
#include <stdlib.h>
#include <string.h>

static void retire(far_task *task);

far_status far_peer_create(far_agent *agent, const far_identity *identity, far_peer **peer)
{
    size_t name_size = strlen(identity->name) + 1;
    far_peer *made = calloc(1, sizeof *made + name_size);
    if (!made)
        return FAR_FAIL_MEMORY("a peer");
    far_refs_hold(&agent->refs);
    made->agent = agent;
    made->fork_epoch = agent->fork_epoch;
    made->refs = 1;
    far_dlist_init(&made->waiting);
    made->retry_waiting.run = far_routing_retry_waiting;
    made->retirement.run = retire;
    memcpy(made->name, identity->name, name_size);
    memcpy(made->secret, identity->secret, sizeof made->secret);
    made->identity = (far_identity){made->name, identity->incarnation, made->secret};
    *peer = made;
    return FAR_OK;
}

void far_peer_drop(far_peer *peer)
{
    if (!far_refs_drop(&peer->refs))
        return;
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): a retirement has a reference of its own */
    far_agent *agent = peer->agent;
    far_links_free(peer);
    far_region_map_clear(&peer->regions);
    OPENSSL_cleanse(peer->secret, sizeof peer->secret);
    far_intern_clear(&peer->addresses);
    free(peer);
    far_agent_drop(agent);
}

void far_peer_schedule(far_peer *peer, far_task *task)
{
    far_refs_hold(&peer->refs);
    if (!far_task_schedule(peer->agent, task))
        far_peer_drop(peer);
}

far_status far_peer_resolve(far_agent *agent, far_peer **peer)
{
    if (!*peer)
        *peer = agent->self;
    if ((*peer)->agent != agent)
        return FAR_FAIL(FAR_ERR_INVALID, "the peer '%s' was added to another agent", (*peer)->name);
    return FAR_OK;
}

/* ---- The table ---- */

size_t far_peers_count(far_peers *peers)
{
    far_lock(&peers->lock);
    size_t count = peers->by_incarnation.count;
    far_unlock(&peers->lock);
    return count;
}

static far_status add_to_tables(far_peers *peers, far_peer *peer)
{
    uint64_t hash = far_hash_text(peer->name);
    FAR_TRY(far_table_reserve(&peers->by_name, 1));
    FAR_TRY(far_table_put(&peers->by_incarnation, peer->identity.incarnation, peer));
    peer->older = far_table_get(&peers->by_name, hash);
    if (peer->older)
        peer->older->newer = peer;
    return far_table_put(&peers->by_name, hash, peer);
}

static void remove_from_tables(far_peers *peers, far_peer *peer)
{
    uint64_t hash = far_hash_text(peer->name);
    far_table_remove(&peers->by_incarnation, peer->identity.incarnation);
    if (peer->older)
        peer->older->newer = peer->newer;
    if (peer->newer)
        peer->newer->older = peer->older;
    else if (peer->older)
        (void)far_table_put(&peers->by_name, hash, peer->older); /* replaces */
    else
        far_table_remove(&peers->by_name, hash);
}

static void inherit_fences(far_peers *peers, far_peer *peer)
{
    uint32_t pending_fences =
        (uint32_t)(uintptr_t)far_table_remove(&peers->pending_fences, peer->identity.incarnation);
    atomic_store(&peer->presumed_fences, peers->evicted_fences & ~pending_fences);
    pending_fences |= peers->evicted_fences;
    atomic_store(&peer->pending_fences, pending_fences);
    atomic_store(&peer->transfer_blocks, (uint32_t)__builtin_popcount(pending_fences));
}

static far_status add_new(far_agent *agent, const far_metadata *metadata, far_peer **peer)
{
    far_identity identity = {metadata->name, metadata->incarnation, metadata->secret};
    far_peer *made = NULL;
    FAR_TRY(far_peer_create(agent, &identity, &made));
    far_status status = far_metadata_load(metadata, made);
    if (status == FAR_OK)
        status = add_to_tables(&agent->peers, made);
    if (status != FAR_OK) {
        far_peer_drop(made);
        return status;
    }
    inherit_fences(&agent->peers, made);
    *peer = made;
    return FAR_OK;
}

static far_peer *find_peer(far_agent *agent, uint64_t incarnation)
{
    return incarnation == agent->self->identity.incarnation
               ? agent->self
               : far_table_get(&agent->peers.by_incarnation, incarnation);
}

far_peer *far_peer_hold_known(far_agent *agent, uint64_t incarnation)
{
    far_lock(&agent->peers.lock);
    far_peer *known = find_peer(agent, incarnation);
    if (known)
        far_refs_hold(&known->refs);
    far_unlock(&agent->peers.lock);
    return known;
}

static far_status add_locked(far_agent *agent, const far_metadata *metadata, far_peer **peer)
{
    far_peer *lingering = far_table_get(&agent->peers.lingering, metadata->incarnation);
    far_peer *known = lingering ? lingering : find_peer(agent, metadata->incarnation);
    if (!known)
        return add_new(agent, metadata, peer);
    if (strcmp(known->name, metadata->name) != 0 ||
        CRYPTO_memcmp(known->secret, metadata->secret, sizeof known->secret) != 0)
        return FAR_FAIL(FAR_ERR_METADATA, "the blob contradicts an earlier one of the peer '%s'",
                        known->name);
    if (known != agent->self)
        FAR_TRY(far_metadata_load(metadata, known));
    if (lingering) {
        FAR_TRY(add_to_tables(&agent->peers, lingering));
        far_table_remove(&agent->peers.lingering, metadata->incarnation);
        far_outbox_adopt(lingering);
    }
    *peer = known;
    return FAR_OK;
}

static bool is_leaving(far_peers *peers, uint64_t incarnation)
{
    FAR_DLIST_EACH (node, &peers->leaving)
        if (FAR_CONTAINER(node, far_peer, leaving_node)->identity.incarnation == incarnation)
            return true;
    return false;
}

/* Called with the lock, which it releases while it sleeps. */
static void await_removal(far_peers *peers)
{
    uint32_t seen = atomic_load(&peers->removals);
    far_unlock(&peers->lock);
    far_futex_wait(&peers->removals, seen, FAR_FOREVER);
    far_lock(&peers->lock);
}

far_status far_peer_add(far_agent *agent, const void *blob, size_t length, far_peer **peer)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(blob);
    FAR_REQUIRE(peer);
    far_metadata metadata;
    FAR_TRY(far_metadata_parse(blob, length, &metadata));
    far_lock(&agent->peers.lock);
    /* Only once the old row is closed is it known which of its writes may still land. */
    while (is_leaving(&agent->peers, metadata.incarnation))
        await_removal(&agent->peers);
    far_status status = add_locked(agent, &metadata, peer);
    far_unlock(&agent->peers.lock);
    return status;
}

far_status far_peer_find(far_agent *agent, const char *name, far_peer **peer)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(name);
    FAR_REQUIRE(peer);
    far_lock(&agent->peers.lock);
    far_peer *found = far_table_get(&agent->peers.by_name, far_hash_text(name));
    while (found && strcmp(found->name, name) != 0)
        found = found->older;
    far_unlock(&agent->peers.lock);
    if (!found)
        return FAR_FAIL(FAR_ERR_NOT_FOUND, "there is no peer called '%s'", name);
    *peer = found;
    return FAR_OK;
}

/* The watchdog stops the transfers of a peer whose gate is closed. */
static void begin_closing(far_peer *peer)
{
    far_gate_close(&peer->gate);
    far_outbox_interrupt(peer);
    if (atomic_load(&peer->gate) != FAR_GATE_CLOSED)
        far_watchdog_wake(peer->agent, 0);
}

/* Empties the table of pending fences, and remembers only their backends. The caller holds the
 * lock. */
static void evict_fences(far_peers *peers)
{
    void *pending_fences;
    for (size_t position = 0; (pending_fences = far_table_next(&peers->pending_fences, &position));)
        peers->evicted_fences |= (uint32_t)(uintptr_t)pending_fences;
    far_table_clear(&peers->pending_fences);
}

static void save_fences(far_peer *peer)
{
    far_peers *peers = &peer->agent->peers;
    /* A link records a pending fence before it stops blocking, so this order misses neither. */
    uint32_t pending_fences = far_links_blocking(peer);
    pending_fences |= atomic_load(&peer->pending_fences) & ~atomic_load(&peer->presumed_fences);
    if (!pending_fences)
        return;
    far_lock(&peers->lock);
    if (peers->pending_fences.count == FAR_MOST_PENDING_FENCES)
        evict_fences(peers);
    if (far_table_put(&peers->pending_fences, peer->identity.incarnation,
                      far_pointer(pending_fences)) != FAR_OK)
        peers->evicted_fences |= pending_fences;
    far_unlock(&peers->lock);
}

static void finish_closing(far_peer *peer)
{
    far_gate_drain(&peer->gate);
    save_fences(peer);
    far_links_close(peer);
}

/* Under the lock. Makes a row without regions, through which a removed peer's outbox goes on. */
static far_status linger(const far_peer *removed, far_outbox *outbox)
{
    far_peers *peers = &removed->agent->peers;
    far_peer *made = NULL;
    FAR_TRY(far_table_reserve(&peers->lingering, 1));
    FAR_TRY(far_peer_create(removed->agent, &removed->identity, &made));
    const far_interned *addresses = atomic_load(&removed->latest_addresses);
    made->first_addresses = far_intern(&made->addresses, addresses->bytes, addresses->length);
    if (!made->first_addresses) {
        far_peer_drop(made);
        return FAR_FAIL_MEMORY("a peer's addresses");
    }
    atomic_store(&made->latest_addresses, made->first_addresses);
    atomic_store(&made->metadata_epoch, atomic_load(&removed->metadata_epoch));
    inherit_fences(peers, made);
    far_outbox_linger(outbox, made);
    return far_table_put(&peers->lingering, made->identity.incarnation, made); /* has room */
}

/* Called with the lock, which it releases, for a row that has just been taken out of its table. */
static void close_and_unlock(far_peer *peer)
{
    far_peers *peers = &peer->agent->peers;
    far_dlist_append(&peers->leaving, &peer->leaving_node);
    far_unlock(&peers->lock);
    begin_closing(peer);
    finish_closing(peer);
    far_outbox *outbox = far_outbox_detach(peer);

    far_lock(&peers->lock);
    if (outbox && linger(peer, outbox) != FAR_OK)
        far_outbox_free(outbox, peer);
    far_dlist_remove(&peer->leaving_node);
    atomic_fetch_add(&peers->removals, 1);
    far_unlock(&peers->lock);
    far_futex_wake(&peers->removals, INT32_MAX);
    far_peer_drop(peer);
}

far_status far_peer_remove(far_peer *peer)
{
    FAR_CHECK_HANDLE(peer);
    if (peer == peer->agent->self)
        return FAR_OK;
    far_lock(&peer->agent->peers.lock);
    remove_from_tables(&peer->agent->peers, peer);
    close_and_unlock(peer);
    return FAR_OK;
}

/* The peer may have been added again meanwhile, and then the row stays. */
static void retire(far_task *task)
{
    far_peer *peer = FAR_CONTAINER(task, far_peer, retirement);
    far_peers *peers = &peer->agent->peers;
    far_lock(&peers->lock);
    if (!peers->closing && far_table_get(&peers->lingering, peer->identity.incarnation) == peer) {
        far_table_remove(&peers->lingering, peer->identity.incarnation);
        close_and_unlock(peer);
    } else {
        far_unlock(&peers->lock);
    }
    far_peer_drop(peer);
}

far_status far_peer_forget(far_peer *peer)
{
    FAR_CHECK_HANDLE(peer);
    if (peer == peer->agent->self)
        return FAR_FAIL(FAR_ERR_INVALID, "an agent cannot forget its own regions: deregister them");
    far_write_lock(&peer->regions.lock);
    far_region_map_clear(&peer->regions);
    far_write_unlock(&peer->regions.lock);
    return FAR_OK;
}

static void for_each_peer(far_peers *peers, void (*function)(far_peer *peer))
{
    const far_table *tables[] = {&peers->by_incarnation, &peers->lingering};
    far_peer *peer;
    for (size_t i = 0; i < FAR_COUNT(tables); i++)
        for (size_t position = 0; (peer = far_table_next(tables[i], &position));)
            function(peer);
}

static void close_and_drop(far_peer *peer)
{
    finish_closing(peer);
    far_outbox_free(far_outbox_detach(peer), peer);
    far_peer_drop(peer);
}

/* Each step is begun for all peers before it is awaited, so stalled ones cost the time of one. */
void far_peers_close(far_agent *agent)
{
    far_peers *peers = &agent->peers;
    far_lock(&peers->lock);
    peers->closing = true;
    while (!far_dlist_empty(&peers->leaving))
        await_removal(peers);
    far_unlock(&peers->lock);

    begin_closing(agent->self);
    for_each_peer(peers, far_outbox_request_receipt);
    for_each_peer(peers, far_outbox_drain);
    for_each_peer(peers, begin_closing);
    finish_closing(agent->self);
    for_each_peer(peers, close_and_drop);
    far_table_clear(&peers->lingering);
    far_table_clear(&peers->by_incarnation);
    far_table_clear(&peers->by_name);
    far_table_clear(&peers->pending_fences);
}

/* ---- Descriptions ---- */

far_status far_peer_describe(far_peer *peer, far_peer_info *info)
{
    FAR_CHECK_HANDLE(peer);
    FAR_REQUIRE(info);
    far_peer_info ours = {
        .name = peer->name,
        .incarnation = peer->identity.incarnation,
        .regions = far_region_map_count(&peer->regions),
    };
    return far_sized_write(info, &ours, sizeof ours, "far_peer_info");
}

static int by_age(const void *left, const void *right)
{
    uint64_t a = FAR_KEY_GENERATION(((const far_region_info *)left)->key);
    uint64_t b = FAR_KEY_GENERATION(((const far_region_info *)right)->key);
    return (a > b) - (a < b);
}

far_status far_peer_regions(far_peer *peer, far_region_info *regions, size_t capacity,
                            size_t *count)
{
    FAR_CHECK_HANDLE(peer);
    FAR_REQUIRE(count);
    if (capacity)
        FAR_REQUIRE(regions);

    far_read_lock(&peer->regions.lock);
    size_t total = far_region_map_size(&peer->regions) - peer->regions.hidden;
    far_region_info *all = calloc(total + 1, sizeof *all);
    for (size_t i = 0, position = 0; all && i < total;) {
        const far_region *region = far_region_map_next(&peer->regions, &position);
        if (!region->hidden)
            all[i++] = far_region_summary(region);
    }
    far_read_unlock(&peer->regions.lock);
    if (!all)
        return FAR_FAIL_MEMORY("the list of regions");

    qsort(all, total, sizeof *all, by_age);
    far_status status = far_sized_write_array(regions, all, sizeof *all, far_min(total, capacity),
                                              "far_region_info");
    free(all);
    if (status == FAR_OK)
        *count = total;
    return status;
}
