#include "core/agent.h"

#include "core/queue.h"
#include "memory/cache.h"
#include "util/log.h"
#include "util/options.h"

#include <farcopy/backend/crypto.h>
#include <farcopy/backend/error.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/parse.h>
#include <farcopy/backend/sized.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* Beyond this, more threads mostly contend for one socket's memory bandwidth. */
enum { DEFAULT_MOST_THREADS = 8 };

/* The limit for a caller that is bound to one core, since each neighbouring core may have a rank of
 * its own. */
enum { BOUND_MOST_THREADS = 4 };

static far_status resolve_options(far_agent *agent, const far_agent_options *options)
{
    FAR_TRY(far_options_resolve(&agent->options, options));
    if (agent->options.log)
        FAR_TRY(far_log_configure(agent->options.log));
    far_cache_configure(agent->options.cache_entries, agent->options.cache_memory);
    FAR_TRY(far_cpus_choose(agent->options.affinity, &agent->cpus));
    far_spin_policy_init(&agent->spin_policy, far_cpus_usable(&agent->cpus));
    /* A caller that is bound to one core computes there, as the thread that runs a model does, so
     * the agent's threads use the whole NUMA node. */
    bool bound = !agent->options.affinity && far_cpus_widen_one_core(&agent->cpus);
    if (!agent->options.threads)
        agent->options.threads = far_min(far_cpus_usable(&agent->cpus),
                                         bound ? BOUND_MOST_THREADS : DEFAULT_MOST_THREADS);
    agent->spin = far_or_zero(agent->options.spin);
    return FAR_OK;
}

static far_status make_self(far_agent *agent, const char *name)
{
    uint8_t secret[FAR_SECRET_BYTES];
    char picked[64];
    far_identity identity = {.name = name, .secret = secret};
    FAR_TRY(far_random(secret, sizeof secret));
    while (!identity.incarnation)
        FAR_TRY(far_random(&identity.incarnation, sizeof identity.incarnation));
    if (!name) {
        (void)snprintf(picked, sizeof picked, "agent-%016" PRIx64, identity.incarnation);
        identity.name = picked;
    }
    return far_peer_create(agent, &identity, &agent->self);
}

static void log_start(const far_agent *agent)
{
    if (!far_log_enabled(FAR_LOG_INFO))
        return;
    char paths[FAR_MESSAGE_BYTES];
    char cpus[128];
    far_backends_summarize(&agent->backends, paths, sizeof paths);
    far_format_cpus(&agent->cpus, cpus, sizeof cpus);
    far_log(FAR_LOG_INFO,
            "the agent '%s' runs farcopy %s with copy threads: %" PRIu64 ", on processors %s; "
            "allowed paths: %s",
            agent->self->name, far_version(), agent->options.threads, cpus, paths);
}

static far_status start(far_agent *agent, const char *name, const far_agent_options *options)
{
    FAR_TRY(resolve_options(agent, options));
    FAR_TRY(make_self(agent, name));
    FAR_TRY(far_queue_create(agent, &agent->queue));
    FAR_TRY(far_loop_create("far-loop", &agent->cpus, &agent->loop));
    FAR_TRY(
        far_pool_create("far-copy", (unsigned)agent->options.threads, &agent->cpus, &agent->pool));
    FAR_TRY(far_staging_create(&agent->options, &agent->cpus, &agent->staging));
    FAR_TRY(far_backends_open(agent));
    far_metrics_socket_open(&agent->metrics_socket, agent);
    log_start(agent);
    return FAR_OK;
}

/* Undoes as much as `start` has done. */
static void stop(far_agent *agent)
{
    far_metrics_socket_close(&agent->metrics_socket);
    if (agent->self) {
        far_peers_close(agent);
        far_regions_close(agent);
    }
    far_gate_close(&agent->open);
    far_gate_drain(&agent->open);
    far_backends_close(agent);
    far_staging_destroy(agent->staging);

    /* The pool is destroyed before the loop, because its last tasks may still defer a task to the
     * loop. */
    if (agent->loop)
        far_watchdog_stop(agent);
    if (agent->pool)
        far_pool_destroy(agent->pool);
    if (agent->loop)
        far_loop_destroy(agent->loop);

    far_bans_free(&agent->sessions.bans); /* the backends have closed every session */
    far_reassemblies_free(&agent->reassemblies);
    far_queues_close(agent);
    if (agent->queue)
        far_queue_drop(agent->queue);
    if (agent->self)
        far_peer_drop(agent->self);
    far_agent_drop(agent);
}

far_status far_agent_create(const char *name, const far_agent_options *options, far_agent **agent)
{
    FAR_REQUIRE(agent);
    if (name && !*name)
        return FAR_FAIL(FAR_ERR_INVALID, "an agent's name cannot be empty");
    if (name && strnlen(name, FAR_MAX_NAME + 1) > FAR_MAX_NAME)
        return FAR_FAIL(FAR_ERR_LIMIT, "an agent's name has at most %d bytes", FAR_MAX_NAME);
    FAR_TRY(far_fork_prepare());

    far_agent *made = aligned_alloc(_Alignof(far_agent), sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("an agent");
    memset(made, 0, sizeof *made);
    made->refs = 1;
    made->fork_epoch = far_fork_epoch;
    far_dlist_init(&made->queues);
    far_workers_init(&made->workers);
    far_dlist_init(&made->peers.leaving);
    far_bans_init(&made->sessions.bans);
    far_reassemblies_init(&made->reassemblies);
    far_serving_lease_init(&made->lease);

    far_status status = start(made, name, options);
    if (status != FAR_OK) {
        far_error error;
        far_error_keep(&error, status);
        stop(made);
        return far_error_raise(&error);
    }
    *agent = made;
    return FAR_OK;
}

far_status far_agent_destroy(far_agent *agent)
{
    FAR_CHECK_HANDLE(agent);
    stop(agent);
    return FAR_OK;
}

void far_agent_drop(far_agent *agent)
{
    if (!far_refs_drop(&agent->refs))
        return;
    far_service *service = far_agent_service(agent);
    if (service)
        service->destroy(service);
    far_workers_free(&agent->workers);
    far_options_release(&agent->options);
    free(agent->free_slots);
    free(agent);
}

far_status far_agent_describe(far_agent *agent, far_agent_info *info)
{
    FAR_CHECK_HANDLE(agent);
    FAR_REQUIRE(info);
    far_agent_info ours = {
        .name = agent->self->identity.name,
        .incarnation = agent->self->identity.incarnation,
        .options = &agent->options,
        .regions = far_region_map_count(&agent->self->regions),
        .peers = far_peers_count(&agent->peers),
        .sessions = far_sessions_count(&agent->sessions),
    };
    far_counters counters = {0};
    uint64_t served[2];
    ours.workers = far_workers_count(&agent->workers, &counters);
    far_counters_summarize(&counters, &ours);
    far_sessions_served(&agent->sessions, served);
    ours.bytes_served = served[0] + served[1];
    far_queue_add_stats(agent->queue, &ours);
    return far_sized_write(info, &ours, sizeof ours, "far_agent_info");
}

const far_identity *far_agent_identity(const far_agent *agent)
{
    return &agent->self->identity;
}

const far_agent_options *far_agent_settings(const far_agent *agent)
{
    return &agent->options;
}

const cpu_set_t *far_agent_cpus(const far_agent *agent)
{
    return &agent->cpus;
}

far_staging *far_agent_staging(const far_agent *agent)
{
    return agent->staging;
}

far_loop *far_agent_loop(far_agent *agent)
{
    return agent->loop;
}

bool far_task_schedule(far_agent *agent, far_task *task)
{
    return far_pool_schedule(agent->pool, task);
}

bool far_task_should_yield(far_agent *agent)
{
    far_pool_migrate_late_thread(agent->pool);
    return far_pool_has_backlog(agent->pool);
}
