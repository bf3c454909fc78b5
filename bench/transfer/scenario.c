/* `farcopy bench transfer`: turns the flags into a list of cases, and runs them. */
#include "harness/net.h"
#include "transfer/cases.h"
#include "transfer/meeting.h"

#include <farcopy/backend/parse.h>

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define HOST_POOL_BYTES (512 * FAR_MIB)
#define GPU_POOL_BYTES FAR_GIB
#define MAX_CASES 10000

enum part { PART_HOST, PART_GPU, PART_LATENCY, PART_CALLER, PART_FOOTPRINT, PART_IDLE };
static const char *const part_names[] = {"host",      "gpu",  "latency", "caller",
                                         "footprint", "idle", NULL};

static struct {
    struct flag_value memory, operation, block_size, blocks, threads, in_flight, request;
    struct flag_value only, pool_size, gpu, listen, connect;
} given;

static const struct flag flags[] = {
    {"memory", FLAG_CHOICE, &given.memory, .choices = memory_names, .list = true,
     .help = "the caller's memory and the peer's; -self stays within one process"},
    {"operation", FLAG_CHOICE, &given.operation, .choices = operation_names, .list = true,
     .preset = "read,write", .help = "the direction"},
    {"block-size", FLAG_SIZE, &given.block_size, .min = 1, .max = PLAN_MAX_POOL, .list = true,
     .help = "bytes in a block (default 256,4k,32k,256k,2M; fewer with a GPU)"},
    {"blocks", FLAG_COUNT, &given.blocks, .min = 1, .max = FAR_MAX_BLOCKS, .list = true,
     .help = "blocks in a transfer (default as many as make 64MiB, or 256MiB with a GPU)"},
    {"threads", FLAG_COUNT, &given.threads, .min = 1, .max = PLAN_MAX_THREADS, .list = true,
     .help = "threads that copy, for farcopy and the baseline (default the agent's)"},
    {"in-flight", FLAG_COUNT, &given.in_flight, .min = 1, .max = PLAN_MAX_IN_FLIGHT, .list = true,
     .preset = "1", .help = "transfers under way at a time"},
    {"request", FLAG_CHOICE, &given.request, .choices = request_names, .list = true,
     .preset = "make",
     .help = "a new transfer for each I/O from lists or from raw blocks, or the same one again"},
    {"only", FLAG_CHOICE, &given.only, .choices = part_names, .list = true,
     .help = "run these parts; a flag above implies the first two"},
    {"pool-size", FLAG_SIZE, &given.pool_size, .min = 1, .max = PLAN_MAX_POOL,
     .help = "memory on each side to draw blocks from (default 512MiB, or 1GiB with a GPU)"},
    {"gpu", FLAG_COUNT, &given.gpu, .max = 1023, .list = true, .preset = "0",
     .help = "the caller's GPU, and the peer's if it is another"},
    {"listen", FLAG_TEXT, &given.listen, .operand = "HOST:PORT", .each = net_check_address,
     .help = "be the peer for one run of whoever has the token, on this port alone"},
    {"connect", FLAG_TEXT, &given.connect, .operand = "HOST:PORT", .each = net_check_address,
     .help = "use the peer that listens there, over the network"},
    {0},
};

/* If `all` is null, the cases are only counted and checked. */
struct cases {
    struct transfer_case *all;
    size_t count;
};

/* Which kinds of memory a run takes when none is named. */
struct defaults {
    bool mapped;
    bool gpu;
};

static bool has(const struct flag_value *flag, uint64_t value)
{
    for (size_t i = 0; i < flag->count; i++)
        if (flag->at[i] == value)
            return true;
    return false;
}

static bool sweeps(void)
{
    return given.memory.given || given.operation.given || given.block_size.given ||
           given.blocks.given || given.threads.given || given.in_flight.given ||
           given.request.given;
}

static bool wants(enum part part)
{
    return given.only.given ? has(&given.only, part) : part <= PART_GPU || !sweeps();
}

static struct plan plan_for(enum memory memory)
{
    struct plan plan = {
        .setup = {memory, .local_gpu = given.gpu.at[0],
                  .remote_gpu = given.gpu.at[given.gpu.count - 1]},
        .operation = FAR_READ,
        .in_flight = 1,
    };
    plan.setup.pool_size = plan_uses_gpu(&plan) ? GPU_POOL_BYTES : HOST_POOL_BYTES;
    if (given.pool_size.given)
        plan.setup.pool_size = given.pool_size.at[0];
    return plan;
}

static void append(char *name, size_t size, const char *key, uint64_t value)
{
    size_t used = strlen(name);
    (void)snprintf(name + used, size - used, " %s=%" PRIu64, key, value);
}

/* Names a case by the parameters that every case has, and by any others that were asked for. */
static void name_case(struct transfer_case *added, const char *suffix)
{
    const struct plan *plan = &added->plan;
    char size[32];
    far_format_size(plan->block_size, size, sizeof size);
    (void)snprintf(added->name, sizeof added->name, "%s %s %s%s%s%s%s",
                   memory_names[plan->setup.memory], operation_names[plan->operation - FAR_READ],
                   size, plan->block_size % FAR_KIB ? "B" : "", suffix,
                   plan->request == REQUEST_MAKE ? "" : " ",
                   plan->request == REQUEST_MAKE ? "" : request_names[plan->request]);
    if (plan->blocks && !*suffix)
        append(added->name, sizeof added->name, "blocks", plan->blocks);
    if (plan->setup.threads)
        append(added->name, sizeof added->name, "threads", plan->setup.threads);
    if (plan->in_flight > 1)
        append(added->name, sizeof added->name, "in-flight", plan->in_flight);
}

static far_status add(struct cases *cases, struct transfer_case added, const char *suffix)
{
    if (suffix)
        name_case(&added, suffix);
    FAR_TRY(plan_complete(&added.plan));
    if (cases->count == MAX_CASES)
        return FAR_FAIL(FAR_ERR_LIMIT, "the flags make over %d cases", MAX_CASES);
    if (cases->all)
        cases->all[cases->count] = added;
    cases->count++;
    return FAR_OK;
}

static struct flag_value block_sizes_for(enum memory memory)
{
    if (given.block_size.given)
        return given.block_size;
    if (memory == MEMORY_MAPPED || memory == MEMORY_HOST)
        return (struct flag_value){
            .count = 5, .at = {256, 4 * FAR_KIB, 32 * FAR_KIB, 256 * FAR_KIB, 2 * FAR_MIB}};
    return (struct flag_value){.count = memory == MEMORY_GPU ? 3 : 2,
                               .at = {4 * FAR_KIB, 32 * FAR_KIB, 2 * FAR_MIB}};
}

/* Adds a case for every combination of the flags' values, in an order that changes agents and pools
 * as seldom as possible. */
static far_status add_sweep(struct cases *cases, enum memory memory)
{
    struct transfer_case added = {measure_bandwidth, .plan = plan_for(memory)};
    struct plan *plan = &added.plan;
    struct flag_value block_sizes = block_sizes_for(memory);
    const struct {
        const struct flag_value *values;
        uint64_t *field;
    } axes[] = {
        {&given.request, &plan->request},     {&given.in_flight, &plan->in_flight},
        {&given.blocks, &plan->blocks},       {&block_sizes, &plan->block_size},
        {&given.operation, &plan->operation}, {&given.threads, &plan->setup.threads},
    };
    for (size_t number = 0;; number++) {
        size_t rest = number;
        for (size_t i = 0; i < FAR_COUNT(axes); i++) {
            size_t count = far_max(axes[i].values->count, 1); /* an absent flag holds a zero */
            *axes[i].field = axes[i].values->at[rest % count];
            rest /= count;
        }
        if (rest > 0)
            return FAR_OK;
        plan->operation += FAR_READ;
        added.standard = !plan->blocks && !plan->setup.threads && plan->in_flight == 1 &&
                         plan->request == REQUEST_MAKE && !given.pool_size.given;
        FAR_TRY(add(cases, added, ""));
    }
}

static far_status add_caller(struct cases *cases, enum memory memory, far_operation operation)
{
    enum { BLOCKS = 100000 };
    struct transfer_case added = {measure_caller, .plan = plan_for(memory)};
    added.plan.operation = operation;
    added.plan.block_size = 4 * FAR_KIB;
    added.plan.blocks = far_min(BLOCKS, far_max(added.plan.setup.pool_size / (4 * FAR_KIB), 1));
    added.standard = added.plan.blocks == BLOCKS;
    char suffix[48];
    (void)snprintf(suffix, sizeof suffix, " x%" PRIu64 " caller", added.plan.blocks);
    return add(cases, added, suffix);
}

static far_status add_small_cases(struct cases *cases)
{
    /* These cases use few slots, so that no cache miss hides what farcopy adds to the system
     * call. */
    struct transfer_case added = {.plan = plan_for(MEMORY_HOST), .standard = true};
    added.plan.block_size = 8;
    added.plan.blocks = 1;
    added.plan.slots = PLAN_MAX_BATCHES;
    if (wants(PART_LATENCY)) {
        added.measure = measure_latency;
        FAR_TRY(add(cases, added, " latency"));
    }
    if (wants(PART_FOOTPRINT)) {
        added.measure = measure_footprint;
        (void)snprintf(added.name, sizeof added.name, "list of 8000000 blocks");
        FAR_TRY(add(cases, added, NULL));
    }
    if (wants(PART_IDLE)) {
        added.measure = measure_idle;
        added.plan = plan_for(MEMORY_HOST);
        added.plan.block_size = far_min(4 * FAR_KIB, added.plan.setup.pool_size);
        (void)snprintf(added.name, sizeof added.name, "idle agent");
        FAR_TRY(add(cases, added, NULL));
    }
    return FAR_OK;
}

static bool takes(enum memory memory, struct defaults defaults)
{
    if (given.memory.given)
        return has(&given.memory, memory);
    if (memory_kinds[memory].remote != POOL_GPU)
        return memory == MEMORY_HOST || defaults.mapped;
    return defaults.gpu && memory <= MEMORY_PINNED_GPU_SELF &&
           (memory == MEMORY_GPU || (!given.connect.given && (!sweeps() || given.only.given)));
}

static far_status list_cases(struct cases *cases, struct defaults defaults)
{
    for (enum memory memory = 0; memory < MEMORY_COUNT; memory++) {
        bool on_host = memory_kinds[memory].remote != POOL_GPU;
        if (takes(memory, defaults) && wants(on_host ? PART_HOST : PART_GPU))
            FAR_TRY(add_sweep(cases, memory));
        if (takes(memory, defaults) && on_host && wants(PART_CALLER)) {
            FAR_TRY(add_caller(cases, memory, FAR_WRITE));
            FAR_TRY(add_caller(cases, memory, FAR_READ));
        }
        if (memory == MEMORY_HOST)
            FAR_TRY(add_small_cases(cases));
    }
    return FAR_OK;
}

static far_status check(const struct bench *bench)
{
    (void)bench;
    if (given.gpu.count > 2)
        return FAR_FAIL(FAR_ERR_INVALID, "--gpu takes one or two devices");
    if (given.listen.given && given.connect.given)
        return FAR_FAIL(FAR_ERR_INVALID, "--listen and --connect exclude each other");
    if (given.listen.given &&
        (sweeps() || given.only.given || given.pool_size.given || given.gpu.given))
        return FAR_FAIL(FAR_ERR_INVALID, "with --listen, the side that connects picks the cases");
    struct cases cases = {0};
    FAR_TRY(
        list_cases(&cases, (struct defaults){.mapped = true, .gpu = has(&given.only, PART_GPU)}));
    return cases.count ? FAR_OK : FAR_FAIL(FAR_ERR_INVALID, "--only and --memory leave no case");
}

/* Returns whether the user has given an option, by a flag or by its variable. */
static bool is_set(const char *option, const char *variable)
{
    const char *value = getenv(variable);
    return option || (value && *value);
}

/* Also lists the network paths that an agent takes by default. Naming one that it would not take,
 * such as `rdma` under TLS, would turn that one on. */
static far_status probe_paths(const far_agent_options *options, struct defaults *defaults,
                              char network[sizeof NETWORK_PATHS])
{
    far_agent *agent;
    FAR_TRY(far_agent_create("bench-probe", options, &agent));
    far_path_info path = FAR_INIT(path);
    for (size_t i = 0, used = 0; far_agent_path(agent, i, &path) == FAR_OK; i++) {
        defaults->mapped |= path.available && strcmp(path.name, "mapped") == 0;
        defaults->gpu |= path.available && strcmp(path.name, "cuda") == 0;
        if (path.available && paths_allow(NETWORK_PATHS, path.name))
            used += (size_t)snprintf(network + used, sizeof NETWORK_PATHS - used, "%s%s",
                                     used ? "," : "", path.name);
    }
    return far_agent_destroy(agent);
}

static far_status find_defaults(struct leader *leader, struct defaults *defaults)
{
    static char network[sizeof NETWORK_PATHS];
    far_agent_options *options = &leader->side.options;
    *defaults = (struct defaults){.gpu = has(&given.only, PART_GPU)};
    FAR_TRY(probe_paths(options, defaults, network));
    if (!given.connect.given)
        return FAR_OK;
    if (!is_set(options->paths, "FARCOPY_PATHS"))
        options->paths = *network ? network : "tcp";
    struct reply peer = {0};
    if (!given.memory.given && wants(PART_GPU) && side_has_gpu())
        FAR_TRY(leader_call(leader, COMMAND_HAS_GPU, 0, &peer));
    *defaults = (struct defaults){.gpu = has(&given.only, PART_GPU) || peer.values[0]};
    return FAR_OK;
}

static far_status run_case(struct leader *leader, const struct transfer_case *self)
{
    struct bench_row row = {0};
    (void)snprintf(row.name, sizeof row.name, "%s", self->name);
    bench_progress(leader->bench, row.name, 0, 0);
    far_status status = leader_prepare(leader, &self->plan);
    if (status == FAR_OK)
        status = self->measure(leader, self, &row);
    if (status == FAR_OK)
        return bench_report(leader->bench, &row);
    bench_discard(&row);
    return FAR_FAIL(status, "%s: %s", self->name, far_last_error());
}

static far_status run_cases(struct leader *leader)
{
    struct defaults defaults;
    FAR_TRY(find_defaults(leader, &defaults));
    struct cases cases = {.all = calloc(MAX_CASES, sizeof *cases.all)};
    if (!cases.all)
        return FAR_FAIL_MEMORY("the cases");
    far_status status = list_cases(&cases, defaults);
    leader->bench->cases = cases.count;
    for (size_t i = 0; status == FAR_OK && i < cases.count; i++)
        status = run_case(leader, &cases.all[i]);
    free(cases.all);
    return status;
}

static far_status serve(const struct bench *bench)
{
    struct side side = {.options = bench->options, .link.control = -1};
    unsigned port = 0;
    far_status status = meeting_host(given.listen.text, &side.link, &port);
    if (status != FAR_OK) {
        side_close(&side);
        return status;
    }
    char ports[12];
    (void)snprintf(ports, sizeof ports, "%u", port);
    if (!is_set(side.options.ports, "FARCOPY_PORTS"))
        side.options.ports = ports;
    return follower_run(&side);
}

static far_status run(struct bench *bench)
{
    if (given.listen.given)
        return serve(bench);
    if (!given.connect.given && !is_set(bench->options.interfaces, "FARCOPY_INTERFACES"))
        bench->options.interfaces = "lo";

    static const char *const legend[] = {
        "median/p99", "microseconds to make, post and release one transfer, and of its whole life"};
    bench->legend = legend;
    struct leader leader;
    far_status status = leader_start(&leader, bench, given.connect.text);
    return leader_stop(&leader, status == FAR_OK ? run_cases(&leader) : status);
}

const struct bench_scenario bench_transfer_scenario = {
    .name = "transfer",
    .summary = "scattered blocks between two processes, in host and GPU memory",
    .flags = flags,
    .check = check,
    .run = run,
};
