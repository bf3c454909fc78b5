/* When the path is taken, and what the conformance suite does not reach, on the stand-in libfabric.
 */
#include "harness/census.h"
#include "harness/plan.h"
#include "ofi/hosts.h"

#include <farcopy/backend/library.h>

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define BYTES (8 * FAR_MIB)

/* ---- Choosing the path ---- */

/* What a fresh process sees once it has made an agent. */
typedef struct start {
    char paths[16];
    bool available;
    bool loaded;
    bool environment_changed;
    bool change_kept;
    unsigned warnings;
    char detail[256];
} start;

static far_status start_agent(void *argument)
{
    start *seen = argument;
    far_agent_options options = FAR_INIT(options);
    options.paths = *seen->paths ? seen->paths : NULL;
    far_agent *agent;
    test_log_capture();
    for (int again = 0; again < 2; again++) {
        FAR_TRY(far_agent_create("fresh", &options, &agent));
        far_path_info path = FAR_INIT(path);
        for (size_t i = 0; !path.name || strcmp(path.name, "ofi") != 0; i++)
            FAR_TRY(far_agent_path(agent, i, &path));
        seen->available = path.available;
        snprintf(seen->detail, sizeof seen->detail, "%.255s", path.detail);
        FAR_TRY(far_agent_destroy(agent));
    }
    seen->loaded = dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD);
    seen->environment_changed = getenv("IPATH_NO_BACKTRACE") || getenv("FI_MR_CACHE_MAX_COUNT");
    const char *changed = getenv("STANDIN_CHANGES");
    seen->change_kept = changed && strcmp(changed, "after") == 0;
    seen->warnings = test_log_count("no path can use this host's");
    test_clean_up();
    return FAR_OK;
}

static start start_with(const char *paths)
{
    start seen = {0};
    snprintf(seen.paths, sizeof seen.paths, "%s", paths);
    test_setenv("IPATH_NO_BACKTRACE", NULL);
    test_setenv("FI_MR_CACHE_MAX_COUNT", NULL);
    check_ok(process_call(process_start(NULL), start_agent, &seen, sizeof seen));
    return seen;
}

static void another_provider_needs_both_variables_and_nothing_is_loaded_without(void)
{
    host_with("efa");
    test_setenv("SYSFS_PATH", test_directory());
    for (int named = 0; named < 2; named++) {
        test_setenv("FI_PROVIDER", named ? NULL : "efa");
        start seen = start_with(named ? "ofi" : "");
        check(!seen.available && !seen.loaded && !seen.warnings && strstr(seen.detail, "no EFA"));
    }
    test_setenv("FI_PROVIDER", "efa");
    check(start_with("ofi").available);
}

static void cards_are_taken_by_default_and_the_environment_stays(void)
{
    static const char *const details[][2] = {
        {"efa", "rdmap0s0 (efa, GPUDirect), rdmap1s0 (efa, GPUDirect)"},
        {"efa_emulated", "rdmap0s0 (efa, GPUDirect, writes emulated), "},
        {"efa_no_p2p", "rdmap0s0 (efa), "},
        {"cxi", "cxi0 (cxi, GPUDirect), cxi1"}};
    for (size_t i = 0; i < FAR_COUNT(details); i++) {
        host_with(details[i][0]);
        start seen = start_with("");
        check_that(seen.available && strstr(seen.detail, details[i][1]), "%s", seen.detail);
        check(!seen.environment_changed && !seen.warnings);
    }
}

static void a_variable_that_changes_while_the_library_loads_keeps_its_new_value(void)
{
    host_with("efa");
    test_setenv("STANDIN_CHANGES", "before");
    start seen = start_with("");
    check(seen.available && seen.change_kept && !seen.environment_changed);
}

static void a_card_that_cannot_be_used_gets_one_warning(void)
{
    host_with("efa");
    test_setenv("STANDIN_FABRIC", NULL);
    start seen = start_with("");
    check(!seen.available && seen.warnings == 1 && strstr(seen.detail, "offers no RMA"));
    seen = start_with("tcp");
    check(!seen.loaded && !seen.warnings);
}

static void a_cache_of_keys_is_refused(void)
{
    host_with("cached");
    start seen = start_with("");
    check(!seen.available && seen.warnings == 1 && strstr(seen.detail, "FI_MR_CACHE_MAX_COUNT=0"));
}

static void a_release_that_crashes_on_closing_is_refused(void)
{
    host_with("efa_emulated_2_1");
    start seen = start_with("");
    check(!seen.available && seen.warnings == 1 && strstr(seen.detail, "2.2 or later"));
}

/* ---- Endpoints and keys ---- */

static buffer *add_agent(process *home, const char *name)
{
    node *made = node_start(home, name, "paths=ofi,tcp spin=off rdma_devices=rdmap0s0,cxi0");
    buffer *memory = buffer_create(made, &host_medium, BYTES);
    buffer_open(memory, 0);
    return memory;
}

static plan *plan_write(buffer *local, buffer *remote, uint64_t offset, uint64_t length)
{
    far_peer *peer = node_meet(local->owner, remote->owner);
    plan *moves = plan_create(FAR_WRITE, local, peer, remote, 1);
    plan_add(moves, offset, offset, length);
    return moves;
}

static void verify(const plan *moves)
{
    buffer_fill(moves->local);
    check(strcmp(plan_verify(moves, NULL).path, "ofi") == 0);
}

static void finish(job *moving)
{
    check_ok(job_wait(moving, PATIENCE));
    check(strcmp(job_outcome(moving).path, "ofi") == 0);
    plan_apply(moving->plan);
}

static void revoking_a_peer_spares_one_that_shares_its_endpoint(void)
{
    host_with(test_data());
    test_setenv("FARCOPY_OFI_ENDPOINTS", "1");
    buffer *owner = add_agent(NULL, "owner");
    plan *doomed = plan_write(add_agent(process_start(NULL), "doomed"), owner, 0, BYTES / 2);
    plan *spared = plan_write(add_agent(NULL, "spared"), owner, BYTES / 2, BYTES / 2);
    verify(doomed);
    verify(spared);
    buffer_fill(doomed->local);
    buffer_fill(spared->local);
    job_start(doomed, NULL);
    process_stop(doomed->local->owner->home);
    job *moving = job_start(spared, NULL);
    check_ok(node_revoke(owner->owner, "doomed"));
    buffer_write(owner, 0, BYTES / 2);
    process_resume(doomed->local->owner->home);
    finish(moving);
    buffer_check(owner);
    verify(spared);
}

static void a_silent_peer_spares_one_that_shares_its_endpoint(void)
{
    host_with(test_data());
    test_setenv("FARCOPY_OFI_ENDPOINTS", "1");
    buffer *local = add_agent(NULL, "initiator");
    plan *doomed = plan_write(local, add_agent(process_start(NULL), "doomed"), 0, BYTES);
    plan *spared = plan_write(local, add_agent(NULL, "spared"), 0, BYTES);
    verify(doomed);
    verify(spared);
    buffer_fill(local);
    process_stop(doomed->remote->owner->home);
    job *stuck = job_start(doomed, NULL);
    job *moving = job_start(spared, NULL);
    job_release(stuck);
    finish(moving);
    buffer_check(spared->remote);
    process_resume(doomed->remote->owner->home);
}

static void an_old_key_does_not_open_the_same_memory_registered_again(void)
{
    host_with(test_data());
    buffer *owner = add_agent(NULL, "owner");
    buffer *local = add_agent(NULL, "initiator");
    plan *moves = plan_write(local, owner, 0, 4096);
    verify(moves);
    buffer_close(owner);
    buffer_open(owner, 0);
    verify(plan_write(add_agent(NULL, "newcomer"), owner, 0, 4096));
    buffer_fill(local);
    check_status(plan_run(moves, NULL).status, FAR_ERR_STALE);
    buffer_check(owner);
}

static size_t registrations(void)
{
    size_t (*count)(void);
    check(far_library_bind(dlopen("libfabric.so.1", RTLD_NOW | RTLD_NOLOAD),
                           "fi_standin_registrations", &count));
    return count();
}

static void a_refused_key_costs_no_other_key(void)
{
    host_with(test_data());
    buffer *owner = add_agent(NULL, "owner");
    buffer *gone = buffer_create(owner->owner, &host_medium, 4096);
    buffer_open(gone, 0);
    buffer *local = add_agent(process_start(NULL), "initiator");
    plan *kept = plan_write(local, owner, 0, 4096);
    plan *refused = plan_create(FAR_WRITE, local, kept->peer, gone, 1);
    plan_add(refused, 0, 0, 4096);
    verify(kept);
    verify(refused);
    size_t before = registrations();
    buffer_close(gone);
    check_status(plan_run(refused, NULL).status, FAR_ERR_STALE);
    verify(kept);
    check(registrations() == before);
}

static void deregistering_what_no_peer_has_used_closes_no_endpoint(void)
{
    host_with(test_data());
    buffer *owner = add_agent(NULL, "owner");
    buffer *local = add_agent(NULL, "initiator");
    plan *moves = plan_write(local, owner, 0, 4096);
    verify(moves);
    unsigned descriptors = census_descriptors(getpid());
    buffer *unused = buffer_create(owner->owner, &host_medium, BYTES);
    for (int round = 0; round < 2; round++) {
        buffer_open(unused, 0);
        check_ok(far_agent_wait_pinned(owner->owner->agent, PATIENCE));
        buffer_close(unused);
    }
    check(census_descriptors(getpid()) >= descriptors); /* each endpoint has sockets */
    verify(moves);
}

#define ON(function, card)                                                                         \
    {                                                                                              \
        .name = #function "/" card, .run = (function), .data = (card)                              \
    }

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(another_provider_needs_both_variables_and_nothing_is_loaded_without),
        TEST(cards_are_taken_by_default_and_the_environment_stays),
        TEST(a_variable_that_changes_while_the_library_loads_keeps_its_new_value),
        TEST(a_card_that_cannot_be_used_gets_one_warning),
        TEST(a_cache_of_keys_is_refused),
        TEST(a_release_that_crashes_on_closing_is_refused),
        ON(revoking_a_peer_spares_one_that_shares_its_endpoint, "efa"),
        ON(revoking_a_peer_spares_one_that_shares_its_endpoint, "cxi"),
        ON(a_silent_peer_spares_one_that_shares_its_endpoint, "efa"),
        ON(a_silent_peer_spares_one_that_shares_its_endpoint, "cxi"),
        ON(an_old_key_does_not_open_the_same_memory_registered_again, "efa"),
        ON(an_old_key_does_not_open_the_same_memory_registered_again, "cxi"),
        ON(a_refused_key_costs_no_other_key, "efa"),
        ON(a_refused_key_costs_no_other_key, "efa_emulated"),
        ON(a_refused_key_costs_no_other_key, "cxi"),
        ON(deregistering_what_no_peer_has_used_closes_no_endpoint, "efa"),
        ON(deregistering_what_no_peer_has_used_closes_no_endpoint, "efa_emulated"),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
