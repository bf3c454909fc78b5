/* `farcopy bench serving`: a KV cache moves while its GPU runs a model. Each row says what the
 * model loses by that. */
#include "harness/bench.h"

#include "harness/gpu.h"
#include "harness/net.h"
#include "serving/cache.h"
#include "serving/model.h"

#include "util/thread.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/error.h>
#include <farcopy/backend/parse.h>

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

#define MAX_PICKED 512 /* blocks of each region in a transfer */
#define MAX_BYTES (256 * FAR_MIB)
#define CHECKED_BLOCKS 61

enum part { OFFLOAD, LOAD, PULL, READER };

static const char *const part_names[] = {"offload", "load", "pull", "reader", NULL};
static const char *const phase_names[] = {"idle", "decode", "prefill", NULL};

static struct {
    struct flag_value only, model, block_size, region_size, gpu;
} given;

static const struct flag flags[] = {
    {"only", FLAG_CHOICE, &given.only, .preset = "offload,load,pull,reader", .choices = part_names,
     .list = true, .help = "the ways in which the cache moves"},
    {"model", FLAG_CHOICE, &given.model, .preset = "idle,decode,prefill", .choices = phase_names,
     .list = true, .help = "what the GPU does meanwhile"},
    {"block-size", FLAG_SIZE, &given.block_size, .preset = "4k,32k", .min = 1,
     .max = MAX_BYTES / CACHE_REGIONS, .list = true, .help = "bytes in a block"},
    {"region-size", FLAG_SIZE, &given.region_size, .preset = "16MiB", .min = 1, .max = 32 * FAR_MIB,
     .help = "of each of a cache's 64 regions"},
    {"gpu", FLAG_COUNT, &given.gpu, .preset = "0", .max = 63, .help = "the GPU of both processes"},
    {0},
};

/* The agent, KV cache and model that each of the two processes has. */
struct engine {
    far_agent *agent;
    struct cache cache;
    struct model model;
    int model_socket; /* the socket on which the model receives requests to run */
};

struct fixture {
    struct bench *bench;
    struct engine here;
    struct cache host;
    struct cache theirs;
    far_peer *peer;
    pid_t other;
    int own_model;
    int other_model;
    void *plain[3]; /* contiguous: two on the GPU, and a pinned one */
};

struct trial;

struct method {
    struct trial *trial;
    far_status (*move)(struct trial *trial);
    size_t rounds;
    double losses[BENCH_MAX_ROUNDS]; /* milliseconds a GB */
};

struct trial {
    struct fixture *fixture;
    enum part part;
    enum model_phase phase;
    int model; /* the socket to the model */
    double undisturbed_time;
    uint64_t block;
    size_t count;
    const struct cache *caches[2]; /* local and remote */
    far_list *lists[2];
    uint32_t indices[2][CACHE_REGIONS * MAX_PICKED];
    struct bench_shuffle shuffle;
    struct method methods[2];
    struct bench_row row;
};

/* ---- One case ---- */

/* Every region gives the same blocks, as every layer has the same tokens. */
static void draw_indices(struct trial *trial)
{
    size_t picked = trial->count / CACHE_REGIONS;
    for (size_t side = 0; side < 2; side++) {
        const uint32_t *indices = bench_shuffle_draw(&trial->shuffle, picked);
        for (size_t i = 0; i < trial->count; i++)
            trial->indices[side][i] =
                (uint32_t)(i / picked * trial->shuffle.size) + indices[i % picked];
    }
}

static far_status move_blocks(struct trial *trial)
{
    far_transfer *transfer = NULL;
    far_transfer_info info = FAR_INIT(info);
    FAR_TRY(far_transfer_make(trial->part == OFFLOAD ? FAR_WRITE : FAR_READ, trial->lists[0],
                              trial->indices[0], trial->lists[1], trial->indices[1], trial->count,
                              NULL, &transfer));
    far_status status = far_transfer_post(transfer);
    if (status <= FAR_PENDING)
        status = far_transfer_wait(transfer, FAR_FOREVER);
    if (status == FAR_OK && !*trial->row.path && far_transfer_describe(transfer, &info) == FAR_OK)
        (void)snprintf(trial->row.path, sizeof trial->row.path, "%s", info.path);
    (void)far_transfer_release(transfer); /* it has ended */
    return status;
}

static far_status move_plainly(struct trial *trial)
{
    void **plain = trial->fixture->plain;
    FAR_TRY(gpu_copy(plain[trial->part == OFFLOAD || trial->part == READER ? 2 : 0],
                     plain[trial->part == LOAD ? 2 : 1], trial->count * trial->block));
    return gpu_finish();
}

static far_status check_blocks(const struct trial *trial, bool *wrong)
{
    uint8_t *bytes = malloc(2 * trial->block);
    if (!bytes)
        return FAR_FAIL_MEMORY("two blocks");
    far_status status = FAR_OK;
    for (size_t i = 0; i < CHECKED_BLOCKS && status == FAR_OK; i++) {
        size_t place = i * (trial->count - 1) / (CHECKED_BLOCKS - 1);
        for (size_t side = 0; side < 2 && status == FAR_OK; side++)
            status =
                cache_read(trial->caches[side], trial->caches[side] == &trial->fixture->theirs,
                           trial->block, trial->indices[side][place], bytes + side * trial->block);
        *wrong |= status == FAR_OK && memcmp(bytes, bytes + trial->block, trial->block) != 0;
    }
    free(bytes);
    return status;
}

static far_status start_model(const struct trial *trial)
{
    uint8_t byte = (uint8_t)trial->phase;
    FAR_TRY(net_write(trial->model, &byte, 1));
    return net_read(trial->model, &byte, 1);
}

static bool round_continues(const struct trial *trial, const struct bench_round *round)
{
    if (trial->phase == MODEL_IDLE)
        return round->time < trial->fixture->bench->round_time;
    return poll(&(struct pollfd){.fd = trial->model, .events = POLLIN}, 1, 0) == 0;
}

static far_status run_round(void *context, struct bench_round *round)
{
    struct method *method = context;
    struct trial *trial = method->trial;
    uint64_t began = far_now();
    if (trial->phase != MODEL_IDLE)
        FAR_TRY(start_model(trial));
    uint64_t first_move = far_now();
    do {
        draw_indices(trial);
        bench_start(round);
        FAR_TRY(method->move(trial));
        bench_stop(round);
        round->bytes += trial->count * trial->block;
    } while (round_continues(trial, round));
    if (trial->phase != MODEL_IDLE) {
        /* The last transfer outlasts the model. */
        uint64_t time = 0;
        double moving = (double)(far_now() - first_move);
        FAR_TRY(net_read(trial->model, &time, sizeof time));
        double share = (double)(began + time - far_min(first_move, began + time - 1)) / moving;
        double bytes = (double)round->bytes * (share < 1 ? share : 1);
        if (!round->warm_up && method->rounds < BENCH_MAX_ROUNDS)
            method->losses[method->rounds++] =
                ((double)time - trial->undisturbed_time) * 1e3 / bytes;
    }
    return method->move == move_blocks ? check_blocks(trial, &round->wrong) : FAR_OK;
}

static far_status time_model(struct trial *trial)
{
    double times[3];
    for (size_t i = 0; i < FAR_COUNT(times); i++) {
        uint64_t time = 0;
        FAR_TRY(start_model(trial));
        FAR_TRY(net_read(trial->model, &time, sizeof time));
        times[i] = (double)time;
    }
    trial->undisturbed_time = bench_percentile(times, FAR_COUNT(times), 50);
    return FAR_OK;
}

static far_status compare(struct trial *trial)
{
    struct fixture *fixture = trial->fixture;
    struct bench_row *row = &trial->row;
    bool cross_process = trial->part >= PULL;
    uint64_t blocks = given.region_size.at[0] / trial->block;
    trial->count = CACHE_REGIONS *
                   far_min(far_min(blocks, MAX_PICKED), MAX_BYTES / CACHE_REGIONS / trial->block);
    trial->model = trial->part == READER ? fixture->other_model : fixture->own_model;
    trial->caches[0] = trial->part == READER ? &fixture->host : &fixture->here.cache;
    trial->caches[1] = cross_process ? &fixture->theirs : &fixture->host;
    FAR_TRY(bench_shuffle_create(&trial->shuffle, blocks, bench_random(&fixture->bench->seed)));
    for (size_t side = 0; side < 2; side++)
        FAR_TRY(cache_list(fixture->here.agent, side && cross_process ? fixture->peer : NULL,
                           trial->caches[side], trial->block, &trial->lists[side]));
    if (trial->phase != MODEL_IDLE)
        FAR_TRY(time_model(trial));

    trial->methods[0] = (struct method){.trial = trial, .move = move_blocks};
    trial->methods[1] = (struct method){.trial = trial, .move = move_plainly};
    const struct bench_method methods[] = {{"farcopy", run_round, &trial->methods[0]},
                                           {"one contiguous copy", run_round, &trial->methods[1]}};
    char size[32];
    far_format_size(trial->block, size, sizeof size);
    (void)snprintf(row->name, sizeof row->name, "%s %s, %s", part_names[trial->part], size,
                   phase_names[trial->phase]);
    FAR_TRY(bench_compare(fixture->bench, methods, FAR_COUNT(methods), 0, row));
    row->shows_loss = true;
    row->has_loss = trial->phase != MODEL_IDLE;
    row->loss = bench_percentile(trial->methods[0].losses, trial->methods[0].rounds, 50);
    row->baseline_loss = bench_percentile(trial->methods[1].losses, trial->methods[1].rounds, 50);
    bench_add_number(row, "block_size", (double)trial->block);
    bench_add_number(row, "blocks", (double)trial->count);
    return bench_report(fixture->bench, row);
}

static far_status measure(struct fixture *fixture, enum part part, uint64_t block,
                          enum model_phase phase)
{
    if (phase != MODEL_IDLE && !fixture->here.model.counters)
        return FAR_OK;
    struct trial *trial = calloc(1, sizeof *trial);
    if (!trial)
        return FAR_FAIL_MEMORY("a case");
    trial->fixture = fixture;
    trial->part = part;
    trial->phase = phase;
    trial->block = block;
    far_status status = compare(trial);
    for (size_t side = 0; side < 2; side++)
        if (trial->lists[side])
            (void)far_list_release(trial->lists[side]); /* no transfer is left */
    bench_shuffle_destroy(&trial->shuffle);
    bench_discard(&trial->row);
    free(trial);
    return status;
}

/* ---- The two processes ---- */

/* Without a model the idle cases still run. */
static far_status start_engine(const struct bench *bench, const char *name, uint64_t key,
                               struct engine *engine)
{
    unsigned gpu = (unsigned)given.gpu.at[0];
    FAR_TRY(far_agent_create(name, &bench->options, &engine->agent));
    FAR_TRY(cache_create(engine->agent, false, key, given.region_size.at[0], &engine->cache));
    if (model_create(gpu, &engine->model) != FAR_OK && key == bench->seed)
        bench_remark("skipped the cases with a model: %s", far_last_error());
    return FAR_OK;
}

static far_status run_child(const struct bench *bench, struct engine *engine)
{
    void *blob = NULL;
    size_t length = 0;
    if (gpu_use((unsigned)given.gpu.at[0]) != FAR_OK)
        return FAR_OK; /* the first process says why */
    FAR_TRY(start_engine(bench, "other", bench->seed + CACHE_REGIONS, engine));
    FAR_TRY(far_agent_metadata(engine->agent, NULL, 0, &blob, &length));
    far_status status = net_write(engine->model_socket, &length, sizeof length);
    if (status == FAR_OK)
        status = net_write(engine->model_socket, blob, length);
    far_free(blob);
    FAR_TRY(status);
    FAR_TRY(net_write(engine->model_socket, &engine->cache, sizeof engine->cache));
    return model_serve(&engine->model, engine->model_socket);
}

static far_status add_child_as_peer(struct fixture *fixture)
{
    size_t length = 0;
    FAR_TRY(net_read(fixture->other_model, &length, sizeof length));
    void *blob = malloc(length);
    if (!blob)
        return FAR_FAIL_MEMORY("metadata");
    far_status status = net_read(fixture->other_model, blob, length);
    if (status == FAR_OK)
        status = far_peer_add(fixture->here.agent, blob, length, &fixture->peer);
    free(blob);
    FAR_TRY(status);
    return net_read(fixture->other_model, &fixture->theirs, sizeof fixture->theirs);
}

static void *serve_own_model(void *argument)
{
    struct engine *engine = argument;
    if (model_serve(&engine->model, engine->model_socket) != FAR_OK)
        bench_remark("the model has failed: %s", far_last_error());
    net_close(&engine->model_socket);
    return NULL;
}

static far_status measure_all(struct fixture *fixture)
{
    fixture->bench->cases = given.only.count * given.block_size.count * given.model.count;
    for (size_t p = 0; p < given.only.count; p++)
        for (size_t b = 0; b < given.block_size.count; b++)
            for (size_t m = 0; m < given.model.count; m++)
                FAR_TRY(measure(fixture, (enum part)given.only.at[p], given.block_size.at[b],
                                (enum model_phase)given.model.at[m]));
    return FAR_OK;
}

static far_status run_parent(struct fixture *fixture)
{
    const struct bench *bench = fixture->bench;
    uint64_t plain_bytes = far_min(CACHE_REGIONS * given.region_size.at[0], MAX_BYTES);
    if (gpu_use((unsigned)given.gpu.at[0]) != FAR_OK) {
        bench_remark("skipped: %s", far_last_error());
        return FAR_OK;
    }
    FAR_TRY(start_engine(bench, "here", bench->seed, &fixture->here));
    FAR_TRY(cache_create(fixture->here.agent, true, bench->seed + 2 * (uint64_t)CACHE_REGIONS,
                         given.region_size.at[0], &fixture->host));
    for (size_t i = 0; i < FAR_COUNT(fixture->plain); i++)
        FAR_TRY((i < 2 ? gpu_allocate : gpu_allocate_pinned)(plain_bytes, &fixture->plain[i]));
    FAR_TRY(add_child_as_peer(fixture));

    int sockets[2];
    pthread_t thread;
    cpu_set_t cpus;
    FAR_TRY(far_cpus_choose(NULL, &cpus));
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0)
        return far_fail_errno(errno, "socketpair");
    fixture->own_model = sockets[0];
    fixture->here.model_socket = sockets[1];
    FAR_TRY(far_thread_start(&thread, "model", &cpus, serve_own_model, &fixture->here));
    far_status status = measure_all(fixture);
    net_close(&fixture->own_model);
    (void)pthread_join(thread, NULL);
    return status;
}

static far_status run(struct bench *bench)
{
    int sockets[2];
    struct fixture fixture = {.bench = bench};
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, sockets) != 0)
        return far_fail_errno(errno, "socketpair");
    fixture.other = fork(); /* before CUDA has started */
    if (fixture.other < 0)
        return far_fail_errno(errno, "fork");
    net_close(&sockets[fixture.other ? 1 : 0]);
    fixture.other_model = sockets[0];
    fixture.here.model_socket = sockets[1];
    far_status status = fixture.other ? run_parent(&fixture) : run_child(bench, &fixture.here);
    if (!fixture.other && status != FAR_OK)
        bench_remark("in the other process: %s", far_last_error());
    far_error outcome;
    far_error_keep(&outcome, status);
    if (fixture.here.agent)
        (void)far_agent_destroy(fixture.here.agent);
    if (!fixture.other)
        _exit(status != FAR_OK);
    net_close(&fixture.other_model);
    (void)waitpid(fixture.other, NULL, 0);
    return far_error_raise(&outcome);
}

static far_status check(const struct bench *bench)
{
    (void)bench;
    for (size_t i = 0; i < given.block_size.count; i++)
        if (given.block_size.at[i] > given.region_size.at[0])
            return FAR_FAIL(FAR_ERR_INVALID, "a block is larger than --region-size");
    return FAR_OK;
}

const struct bench_scenario bench_serving_scenario = {
    .name = "serving",
    .summary = "moving a KV cache on a GPU that runs a model, and what the model loses",
    .flags = flags,
    .check = check,
    .run = run,
};
