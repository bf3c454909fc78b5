/* Peers: rows of the table alone, and agents that are connected both ways. */
#include "core/agent.h" /* before the harness, whose `node` is a parameter here */

#include "scale.h"

#include <string.h>
#include <sys/resource.h>

enum { DESCRIPTORS_EACH = 20, BLOCK_BYTES = 4096 };

static const char *name_of(enum names names, size_t number)
{
    return names == SHARED ? "peer" : test_text("peer %06zu", number);
}

static void revoke_and_remove(far_agent *agent, const char **names, far_peer **peers, size_t count)
{
    for (size_t i = 0; i < count; i++)
        check_ok(far_agent_revoke(agent, names[i]));
    step_end("revoke", count);
    for (size_t i = 0; i < count; i++)
        check_ok(far_peer_remove(peers[i]));
    step_end("remove", count);
}

void scale_table(const workload *self, size_t count)
{
    far_agent *agent = node_start(NULL, "here", self->options)->agent;
    const char **names = test_memory(count, sizeof(char *));
    far_peer **peers = test_memory(count, sizeof(far_peer *));
    blob *blobs = test_memory(count, sizeof *blobs);
    /* One agent poses as all of them, since starting each would take far longer than the steps. */
    node *actor = node_start(NULL, name_of(self->variant, 0), self->options);
    for (size_t i = 0; i < count; i++) {
        names[i] = name_of(self->variant, i);
        memcpy(actor->agent->self->name, names[i], strlen(names[i]));
        actor->agent->self->identity.incarnation = test_random();
        blobs[i] = node_metadata(actor, NULL, 0);
    }

    step_begin();
    for (size_t i = 0; i < count; i++)
        check_ok(far_peer_add(agent, blobs[i].bytes, blobs[i].length, &peers[i]));
    step_end("add", count);
    for (size_t i = 0; i < count; i++)
        check_ok(far_peer_find(agent, names[i], &(far_peer *){NULL}));
    step_end("find", count);
    revoke_and_remove(agent, names, peers, count);
}

/* The agents at the other ends, which all live in one other process. */
struct crowd {
    size_t count;
    node **nodes;
    far_peer **hosts; /* the agent in this process, as each of them knows it */
    far_peer **peers;
    uint64_t address;
};

static char memory[BLOCK_BYTES];

static far_status register_here(void *agent)
{
    return far_region_register(*(far_agent **)agent, memory, sizeof memory, NULL,
                               &(far_region *){NULL});
}

/* With all of them at once. */
static void read_from_each(far_agent *agent, const struct crowd *crowd, const char *step)
{
    far_transfer **transfers = test_memory(crowd->count, sizeof(far_transfer *));
    far_block local = {(uintptr_t)memory, BLOCK_BYTES, 0};
    far_block remote = {crowd->address, BLOCK_BYTES, 0};
    step_begin();
    for (size_t i = 0; i < crowd->count; i++) {
        check_ok(far_transfer_create(agent, FAR_READ, &local, crowd->peers[i], &remote, 1, NULL,
                                     &transfers[i]));
        check_ok(far_transfer_post(transfers[i]));
    }
    for (size_t i = 0; i < crowd->count; i++) {
        see_through(transfers[i]);
        check_ok(far_transfer_release(transfers[i]));
    }
    step_end(step, crowd->count);
}

static void hear_from_each(node *here, const struct crowd *crowd, const char *step)
{
    for (size_t i = 0; i < crowd->count; i++) {
        check_ok(node_notify(crowd->nodes[i], crowd->hosts[i], "", 0));
        check_ok(node_receive(here, PATIENCE, &(note){0}));
    }
    step_end(step, crowd->count);
}

void scale_connections(const workload *self, size_t count)
{
    struct rlimit limit;
    check(getrlimit(RLIMIT_NOFILE, &limit) == 0);
    if (limit.rlim_cur < count * DESCRIPTORS_EACH)
        skip_because("%zu agents need %zu descriptors", count, count * DESCRIPTORS_EACH);

    process *home = process_start(NULL);
    node *here = node_start(NULL, "here", self->options);
    const char **names = test_memory(count, sizeof(char *));
    struct crowd crowd = {
        count, test_memory(count, sizeof(node *)), test_memory(count, sizeof(far_peer *)),
        test_memory(count, sizeof(far_peer *)), (uintptr_t)process_static(home, memory)};
    check_ok(register_here(&here->agent));
    for (size_t i = 0; i < count; i++) {
        crowd.nodes[i] = node_start(home, names[i] = name_of(DISTINCT, i),
                                    test_text("%s threads=1 spin=off", self->options));
        check_ok(process_call(home, register_here, &crowd.nodes[i]->agent, sizeof(far_agent *)));
        crowd.hosts[i] = node_meet(crowd.nodes[i], here);
        crowd.peers[i] = node_meet(here, crowd.nodes[i]);
    }

    read_from_each(here->agent, &crowd, "connect and read");
    read_from_each(here->agent, &crowd, "read");
    hear_from_each(here, &crowd, "accept and be notified");
    hear_from_each(here, &crowd, "be notified");
    revoke_and_remove(here->agent, names, crowd.peers, count);
}
