/* `farcopy bench weights`: matrices of bfloat16 go from rows, in the publishers' processes, to
 * columns. This process has a subscriber for each slice of columns, and they pull one after
 * another, as processes on one GPU would take turns anyway. */
#include "harness/bench.h"
#include "harness/gpu.h"
#include "harness/net.h"
#include "harness/pool.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/crypto.h>
#include <farcopy/weights.h>

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/wait.h>
#include <unistd.h>

enum { MOST_RANKS = 8, ITEM_BYTES = 2 };

static const char *const memory_names[] = {"host", "mapped", "gpu", NULL};
static const enum pool_kind memory_kinds[] = {POOL_HOST, POOL_MAPPED, POOL_GPU};

static struct flag_value memory;
static struct flag_value size;
static struct flag_value width;
static struct flag_value ranks;

static const struct flag flags[] = {
    {"memory", FLAG_CHOICE, &memory, .choices = memory_names, .preset = "host",
     .help = "where the weights lie on both sides"},
    {"size", FLAG_SIZE, &size, .preset = "512M", .min = 1, .max = 1024 * FAR_GIB,
     .help = "of the model, which is rounded up to whole matrices"},
    {"width", FLAG_COUNT, &width, .preset = "4096", .min = 1, .max = 1 << 16,
     .help = "the rows, and the columns, of each matrix"},
    {"ranks", FLAG_COUNT, &ranks, .preset = "2", .min = 1, .max = MOST_RANKS,
     .help = "how many publish rows, and how many pull columns"},
    {0},
};

/* Each process has one pool, in which its shards lie back to back. */
struct model {
    const struct bench *bench;
    uint32_t ranks;
    uint64_t width;
    size_t matrices;
    uint64_t rank_bytes;
    char token[24];
    char address[32];
    struct pool pool;

    int sockets[MOST_RANKS]; /* to the publishers */
    pid_t children[MOST_RANKS];
    far_subscriber *subscribers[MOST_RANKS];
    uint64_t version;
};

static uint64_t count_matrices(void)
{
    uint64_t each = width.at[0] * width.at[0] * ITEM_BYTES;
    return far_round_up(size.at[0], each) / each;
}

static far_status check(const struct bench *bench)
{
    (void)bench;
    if (width.at[0] % ranks.at[0])
        return FAR_FAIL(FAR_ERR_INVALID, "--width must be a multiple of --ranks");
    if (count_matrices() > 100000 || count_matrices() * width.at[0] * ranks.at[0] > FAR_MAX_BLOCKS)
        return FAR_FAIL(FAR_ERR_INVALID, "there are too many matrices: raise --width");
    return FAR_OK;
}

static far_status create_pool(struct model *model, uint64_t bytes)
{
    enum pool_kind kind = memory_kinds[memory.at[0]];
    if (kind == POOL_GPU)
        FAR_TRY(gpu_use(0));
    return pool_create(&model->pool, kind, bytes);
}

/* Makes the publisher of one rank's rows, or with null the subscriber of its columns. */
static far_status create_member(struct model *model, uint32_t rank, far_publisher **publisher)
{
    enum { NAME_BYTES = 24 };
    size_t cut = publisher ? 0 : 1;
    uint64_t whole[] = {model->width, model->width};
    uint64_t shape[] = {model->width, model->width};
    uint64_t offset[] = {0, 0};
    shape[cut] /= model->ranks;
    offset[cut] = rank * shape[cut];
    far_shard *shards = calloc(model->matrices, sizeof *shards + NAME_BYTES);
    if (!shards)
        return FAR_FAIL_MEMORY("the shards");
    char *start = model->pool.memory + (publisher ? 0 : rank * model->rank_bytes);
    for (size_t i = 0; i < model->matrices; i++) {
        char *name = (char *)(shards + model->matrices) + i * NAME_BYTES;
        (void)snprintf(name, NAME_BYTES, "%08zu", i);
        shards[i] = (far_shard){sizeof *shards, name, "bfloat16",
                                ITEM_BYTES,     2,    start + i * shape[0] * shape[1] * ITEM_BYTES,
                                shape,          NULL, whole,
                                offset};
    }
    far_weights_options options = {.size = sizeof options,
                                   .agent = &model->bench->options,
                                   .token = model->token,
                                   .rank = rank,
                                   .ranks = model->ranks};
    far_status status = publisher ? far_publisher_create(model->address, shards, model->matrices,
                                                         &options, publisher)
                                  : far_subscriber_create(model->address, shards, model->matrices,
                                                          &options, &model->subscribers[rank]);
    free(shards);
    return status;
}

/* ---- A publisher's process ---- */

/* Tells the directory's port, and then publishes each version that it is sent. */
static far_status serve(far_publisher *publisher, int socket)
{
    uint32_t port = 0;
    FAR_TRY(far_publisher_port(publisher, &port));
    FAR_TRY(net_write(socket, &port, sizeof port));
    for (uint64_t version; net_read(socket, &version, sizeof version) == FAR_OK;) {
        FAR_TRY(far_publisher_retract(publisher, FAR_FOREVER));
        FAR_TRY(far_publisher_publish(publisher, version));
        FAR_TRY(net_write(socket, &version, sizeof version));
    }
    return FAR_OK;
}

static _Noreturn void run_publisher(struct model *model, uint32_t rank, int socket)
{
    far_publisher *publisher = NULL;
    far_status status = create_pool(model, model->rank_bytes);
    if (status == FAR_OK)
        status = pool_fill(&model->pool, model->bench->seed + rank);
    if (status == FAR_OK)
        status = create_member(model, rank, &publisher);
    if (status == FAR_OK)
        status = serve(publisher, socket);
    if (status != FAR_OK)
        bench_remark("rank %" PRIu32 ": %s", rank, far_last_error());
    if (publisher)
        (void)far_publisher_destroy(publisher); /* the handle is good */
    pool_destroy(&model->pool);
    exit(status == FAR_OK ? EXIT_SUCCESS : EXIT_FAILURE);
}

static far_status start_publisher(struct model *model, uint32_t rank)
{
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, pair) != 0)
        return far_fail_errno(errno, "socketpair");
    model->sockets[rank] = pair[0];
    pid_t child = model->children[rank] = fork();
    if (child == 0) {
        for (uint32_t i = 0; i <= rank; i++)
            net_close(&model->sockets[i]);
        run_publisher(model, rank, pair[1]);
    }
    far_status status = child < 0 ? far_fail_errno(errno, "cannot start a publisher") : FAR_OK;
    net_close(&pair[1]);
    FAR_TRY(status);
    uint32_t port = 0;
    FAR_TRY(net_read(pair[0], &port, sizeof port));
    (void)snprintf(model->address, sizeof model->address, "127.0.0.1:%" PRIu32, port);
    return FAR_OK;
}

/* ---- The rounds ---- */

/* A block is the part of one row that one subscriber wants. */
static far_status check_rank(struct model *model, uint32_t rank, uint32_t *from, uint32_t *to)
{
    uint64_t rows = model->width / model->ranks;
    size_t count = 0;
    for (uint64_t matrix = 0; matrix < model->matrices; matrix++)
        for (uint64_t row = 0; row < rows; row++)
            for (uint64_t slice = 0; slice < model->ranks; slice++, count++) {
                from[count] = (uint32_t)count;
                to[count] = (uint32_t)((slice * model->matrices + matrix) * model->width +
                                       rank * rows + row);
            }
    return pool_check(&model->pool, &(struct moves){from, to, count, rows * ITEM_BYTES},
                      model->bench->seed + rank, false);
}

static far_status check_columns(struct model *model, struct bench_round *round)
{
    size_t count = model->matrices * model->width;
    uint32_t *indices = calloc(count, 2 * sizeof *indices);
    if (!indices)
        return FAR_FAIL_MEMORY("the check");
    far_status status = FAR_OK;
    for (uint32_t rank = 0; rank < model->ranks && status == FAR_OK; rank++)
        status = check_rank(model, rank, indices, indices + count);
    free(indices);
    if (status != FAR_ERR_MISMATCH)
        return status;
    bench_remark("%s", far_last_error());
    round->wrong = true;
    return FAR_OK;
}

/* Every round has a new version, and so new keys and new lists. The first and the last are
 * checked. */
static far_status pull_columns(void *context, struct bench_round *round)
{
    struct model *model = context;
    bool checks = round->warm_up || round->last;
    if (checks && model->pool.kind == POOL_GPU)
        FAR_TRY(gpu_clear(model->pool.memory, model->pool.size));
    else if (checks)
        memset(model->pool.memory, 0, model->pool.size);
    uint64_t version = ++model->version;
    for (uint32_t rank = 0; rank < model->ranks; rank++) {
        FAR_TRY(net_write(model->sockets[rank], &version, sizeof version));
        FAR_TRY(net_read(model->sockets[rank], &version, sizeof version));
    }
    bench_start(round);
    for (uint32_t rank = 0; rank < model->ranks; rank++)
        FAR_TRY(far_subscriber_pull(model->subscribers[rank], model->version,
                                    NET_TIMEOUT_SECONDS * FAR_SECOND, &version));
    bench_stop(round);
    round->bytes += model->pool.size;
    return checks ? check_columns(model, round) : FAR_OK;
}

/* Copies each half of the pool to the other. */
static far_status copy_plainly(void *context, struct bench_round *round)
{
    const struct pool *pool = &((struct model *)context)->pool;
    size_t half = pool->size / 2;
    bench_start(round);
    for (size_t to = 0; to <= half; to += half) {
        if (pool->kind == POOL_GPU)
            FAR_TRY(gpu_copy(pool->memory + to, pool->memory + half - to, half));
        else
            memcpy(pool->memory + to, pool->memory + half - to, half);
    }
    if (pool->kind == POOL_GPU)
        FAR_TRY(gpu_finish());
    bench_stop(round);
    round->bytes += 2 * half;
    return FAR_OK;
}

static far_status measure(struct bench *bench, struct model *model)
{
    uint64_t secret = 0;
    FAR_TRY(far_random(&secret, sizeof secret));
    (void)snprintf(model->token, sizeof model->token, "%" PRIx64, secret);
    for (uint32_t rank = 0; rank < model->ranks; rank++)
        FAR_TRY(start_publisher(model, rank));
    FAR_TRY(create_pool(model, model->ranks * model->rank_bytes));
    for (uint32_t rank = 0; rank < model->ranks; rank++)
        FAR_TRY(create_member(model, rank, NULL));

    const struct bench_method methods[] = {{"farcopy", pull_columns, model},
                                           {"one contiguous copy", copy_plainly, model}};
    struct bench_row row = {.unit = BENCH_GB_PER_SECOND};
    (void)snprintf(row.name, sizeof row.name, "%s, rows to columns, %" PRIu32 " ranks",
                   memory_names[memory.at[0]], model->ranks);
    FAR_TRY(bench_compare(bench, methods, FAR_COUNT(methods), 0, &row));
    bench_add_number(&row, "bytes", (double)model->pool.size);
    bench_add_number(&row, "block_size", (double)(model->width * ITEM_BYTES) / model->ranks);
    return bench_report(bench, &row);
}

static far_status run(struct bench *bench)
{
    struct model model = {.bench = bench,
                          .ranks = (uint32_t)ranks.at[0],
                          .width = width.at[0],
                          .matrices = count_matrices(),
                          .address = "127.0.0.1:0"};
    model.rank_bytes = model.matrices * model.width * model.width * ITEM_BYTES / model.ranks;
    memset(model.sockets, -1, sizeof model.sockets);
    bench->cases = 1;
    far_error error;
    far_error_keep(&error, measure(bench, &model));
    for (uint32_t rank = model.ranks; rank-- > 0;) {
        int ending = 0;
        if (model.subscribers[rank])
            (void)far_subscriber_destroy(model.subscribers[rank]); /* the handle is good */
        net_close(&model.sockets[rank]);
        if (model.children[rank] > 0 && waitpid(model.children[rank], &ending, 0) > 0 && ending &&
            error.status == FAR_OK)
            far_error_keep(&error, FAR_FAIL(FAR_ERR_PEER_LOST, "a publisher did not end cleanly"));
    }
    pool_destroy(&model.pool);
    return far_error_raise(&error);
}

const struct bench_scenario bench_weights_scenario = {
    .name = "weights",
    .summary = "a model's weights going from rows in some processes to columns in another",
    .flags = flags,
    .check = check,
    .run = run,
};
