/* Memory stays flat while peers come and go, and what is forgotten opens no door. */
#include "core/agent.h"
#include "core/link.h"

#include "core/fixture.h"
#include "harness/census.h"

#include <stdio.h>

/* Less than the smallest block of the heap for each round, and what malloc's caches may gain. */
enum { MOST_BYTES_A_ROUND = 16, CACHED_BYTES = 16384 };

struct scene {
    buffer *owned;
    node *visitor;
    far_peer *peer;
};

static far_peer *meet(far_agent *agent, far_agent *other)
{
    void *metadata;
    size_t length;
    far_peer *peer;
    check_ok(far_agent_metadata(other, NULL, 0, &metadata, &length));
    check_ok(far_peer_add(agent, metadata, length, &peer));
    far_free(metadata);
    return peer;
}

static far_status read_from(far_agent *agent, far_peer *peer, const buffer *owned)
{
    static uint64_t word;
    far_block local = {(uintptr_t)&word, sizeof word, 0};
    far_block remote = buffer_block(owned, 0, sizeof word);
    far_transfer *transfer;
    check_ok(far_transfer_create(agent, FAR_READ, &local, peer, &remote, 1, NULL, &transfer));
    return fixture_finish(transfer);
}

static void check_flat(struct scene *scene, void (*round)(struct scene *, unsigned),
                       unsigned warm_up, unsigned rounds)
{
    if (TEST_SANITIZED) /* whose heap cannot be measured */
        rounds /= 10;
    for (unsigned i = 0; i < warm_up; i++)
        round(scene, i);
    size_t before = census_heap();
    for (unsigned i = 0; i < rounds; i++)
        round(scene, warm_up + i);
    size_t most = before + (size_t)rounds * MOST_BYTES_A_ROUND + CACHED_BYTES;
    for (uint64_t until = far_now() + FAR_SECOND; census_heap() > most && far_now() < until;)
        test_sleep(FAR_MILLISECOND);
    check_that(census_heap() <= most, "the heap grew by %zu bytes a round",
               (census_heap() - before) / rounds);
}

static struct scene open_scene(const char *options)
{
    struct scene scene = {fixture_buffer("owner", 4096), node_start(NULL, "visitor", options),
                          NULL};
    scene.peer = node_meet(scene.visitor, scene.owned->owner);
    return scene;
}

static void reconnect(struct scene *scene, unsigned number)
{
    (void)number;
    far_agent *owner = scene->owned->owner->agent;
    check_ok(far_agent_revoke(owner, "visitor"));
    meet(scene->visitor->agent, owner);
    check_ok(read_from(scene->visitor->agent, scene->peer, scene->owned));
}

static void reconnections_keep_nothing(void)
{
    struct scene scene = open_scene(NULL);
    check_flat(&scene, reconnect, 200, 2000);
}

/* A new agent and the owner reach each other, and the owner then removes and revokes it. */
static void come_and_go(struct scene *scene, unsigned number)
{
    char name[32];
    far_agent *visitor;
    far_agent *owner = scene->owned->owner->agent;
    far_agent_options options = FAR_INIT(options);
    options.threads = 1;
    options.paths = number % 2 ? "tcp" : "cma,ring";
    snprintf(name, sizeof name, "visitor %u", number);
    check_ok(far_agent_create(name, &options, &visitor));
    check_ok(read_from(visitor, meet(visitor, owner), scene->owned));
    far_peer *peer = meet(owner, visitor);
    check_ok(far_notify(owner, peer, "", 0));
    check_ok(far_agent_destroy(visitor));
    check_ok(far_peer_remove(peer));
    check_ok(far_agent_revoke(owner, name));
}

static void revoke_unknown_name(struct scene *scene, unsigned number)
{
    char name[32];
    snprintf(name, sizeof name, "stranger %u", number);
    check_ok(far_agent_revoke(scene->owned->owner->agent, name));
}

static void departed_peers_keep_nothing(void)
{
    struct scene scene = open_scene(NULL);
    for (unsigned i = 0; i < 2000; i++)
        revoke_unknown_name(&scene, i);
    check_flat(&scene, come_and_go, 50, test_rounds(400));
}

/* All three hold metadata from before thousands of other revocations. */
static void old_bans_hold_in_bounded_memory(void)
{
    struct scene scene = open_scene(test_data());
    node *owner = scene.owned->owner;
    node *innocent = node_start(NULL, "innocent", test_data());
    node *pardoned = node_start(NULL, "pardoned", test_data());
    far_peer *of_innocent = node_meet(innocent, owner);
    check_ok(node_revoke(owner, "visitor"));
    check_ok(node_revoke(owner, "pardoned"));
    far_peer *of_pardoned = node_meet(pardoned, owner);
    check_ok(read_from(pardoned->agent, of_pardoned, scene.owned));

    check_flat(&scene, revoke_unknown_name, 2000, 20000);
    check_status(read_from(scene.visitor->agent, scene.peer, scene.owned), FAR_ERR_REVOKED);
    check_ok(read_from(innocent->agent, of_innocent, scene.owned));
    buffer *landing = buffer_create(pardoned, &host_medium, FAR_MIB);
    buffer_open(landing, 0);
    plan *bulk = plan_create(FAR_READ, landing, of_pardoned, scene.owned, 200);
    for (uint64_t i = 0; i < 200; i++)
        plan_add(bulk, i * 4096, 0, 4096);
    plan_verify(bulk, NULL); /* on tcp this opens further connections */
    node_meet(scene.visitor, owner);
    check_ok(read_from(scene.visitor->agent, scene.peer, scene.owned));
}

/* Removes the peer as if it had not confirmed the end of a write on this host. */
static void remove_blocked(far_peer *peer)
{
    far_link *link;
    check_ok(far_link_get(peer, 0, &link));
    far_link_block_transfers(link);
    check_ok(far_peer_remove(peer));
}

static void leave_blocked(struct scene *scene, unsigned number)
{
    (void)number;
    far_agent *other;
    far_agent_options options = FAR_INIT(options);
    options.threads = 1;
    options.paths = "ring";
    check_ok(far_agent_create(NULL, &options, &other));
    remove_blocked(meet(scene->visitor->agent, other));
    check_ok(far_agent_destroy(other));
}

/* The visitor reads over tcp, so only its unfenced write makes it connect on this host too. */
static void unfenced_writes_are_stopped_in_bounded_memory(void)
{
    struct scene scene = open_scene("paths=tcp");
    far_agent *visitor = scene.visitor->agent;
    remove_blocked(scene.peer);
    for (unsigned i = 0; i < 1500; i++)
        leave_blocked(&scene, i);
    check(visitor->peers.pending_fences.count < 1500);
    check_ok(read_from(visitor, meet(visitor, scene.owned->owner->agent), scene.owned));
    check(node_describe(scene.owned->owner).sessions == 2);

    /* A peer that is only presumed to have such a write is not blamed for one. */
    node *gone = node_start(NULL, "gone", NULL);
    far_peer *unreachable = node_meet(scene.visitor, gone);
    node_destroy(gone);
    check_status(far_notify(visitor, unreachable, "", 0), FAR_ERR_PEER_LOST);
    check(!test_error_says("an earlier write"));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(reconnections_keep_nothing),
        TEST(departed_peers_keep_nothing),
        {"old_bans_hold_in_bounded_memory/shm", old_bans_hold_in_bounded_memory, "paths=ring"},
        {"old_bans_hold_in_bounded_memory/tcp", old_bans_hold_in_bounded_memory, "paths=tcp"},
        TEST(unfenced_writes_are_stopped_in_bounded_memory),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
