/* `farcopy bench file`: which cases run, and what each is compared with. */
#include "file/cufile_baseline.h"
#include "file/plain.h"
#include "harness/gpu.h"
#include "transfer/plan.h"

#include <farcopy/backend/parse.h>

#include <stdio.h>
#include <string.h>

#define MIN_TRIAL_BYTES (4 * FAR_MIB)

/* A throttled disk lets short bursts through at any speed, so an iteration lasts this many times
 * the minimum time of a round. */
#define ITERATION_ROUND_TIMES 5

enum { DEFAULT_DEPTH = 64, MAX_CASES = 1024, BASELINES = 2, SEVERAL_BATCHES = 8 };

static const char *const memories[] = {"host", "gpu", NULL};
static const char *const engines[] = {"auto", "uring", "threads", "batch", "mt", NULL};
static const char *const patterns[] = {"random", "sequential", NULL};

static struct {
    struct flag_value operation, files, memory, engine, pattern, block_size, blocks, in_flight;
    struct flag_value request, directory, size, cached;
} given;

static const struct flag flags[] = {
    {"operation", FLAG_CHOICE, &given.operation, .choices = operation_names, .list = true,
     .preset = "read,write", .help = "from the file, or to it"},
    {"pattern", FLAG_CHOICE, &given.pattern, .choices = patterns, .list = true, .preset = "random",
     .help = "the order of the blocks in the files"},
    {"block-size", FLAG_SIZE, &given.block_size, .min = 1, .max = FAR_GIB, .list = true,
     .preset = "4KiB,128KiB,1MiB", .help = "bytes in a block"},
    {"blocks", FLAG_COUNT, &given.blocks, .min = 1, .max = WORKLOAD_MAX_DEPTH, .list = true,
     .preset = "1", .help = "blocks in a transfer"},
    {"in-flight", FLAG_COUNT, &given.in_flight, .min = 1, .max = WORKLOAD_MAX_DEPTH, .list = true,
     .help = "transfers under way at a time (default: 64 blocks, or 64MiB)"},
    {"files", FLAG_COUNT, &given.files, .min = 1, .max = WORKLOAD_MAX_FILES, .list = true,
     .preset = "1", .help = "files that the blocks are spread over"},
    {"request", FLAG_CHOICE, &given.request, .choices = request_names, .list = true,
     .preset = "make",
     .help = "a new transfer for each I/O from lists or from raw blocks, or the same one again"},
    {"memory", FLAG_CHOICE, &given.memory, .choices = memories, .list = true, .preset = "host",
     .help = "the other side of each transfer"},
    {"engine", FLAG_CHOICE, &given.engine, .choices = engines, .list = true, .preset = "auto",
     .help = "of the file path; batch and mt are those of gds"},
    {"directory", FLAG_TEXT, &given.directory, .preset = ".", .operand = "FOLDER",
     .help = "where the files are made, and removed again"},
    {"size", FLAG_SIZE, &given.size, .min = 1, .max = FAR_GIB << 12, .preset = "256MiB",
     .help = "of all files together"},
    {"cached", FLAG_SWITCH, &given.cached, .help = "use the page cache, and not O_DIRECT"},
    {0},
};

struct cases {
    struct workload work;
    size_t count;
    struct file_case at[MAX_CASES];
};

static bool is_gds(const struct file_case *shape)
{
    return shape->engine >= FILE_BATCH;
}

/* ---- The cases ---- */

static far_status add(struct cases *cases, struct file_case shape)
{
    if (cases->count == MAX_CASES)
        return FAR_FAIL(FAR_ERR_INVALID, "the flags make more than %d cases", MAX_CASES);
    shape.files = far_max(shape.files, 1);
    shape.blocks = far_max(shape.blocks, 1);
    uint64_t bytes = far_min(DEFAULT_DEPTH * FAR_MIB, cases->work.size / 2);
    if (!shape.in_flight)
        shape.in_flight =
            far_max(far_min(DEFAULT_DEPTH, bytes / shape.block_size) / shape.blocks, 1);
    cases->at[cases->count++] = shape;
    cases->work.named |= is_gds(&shape);
    return workload_check(&cases->work, &shape);
}

/* Adds a case for every combination of the flags' values. The last axes change least often, because
 * a change there needs new files. */
static far_status add_sweep(struct cases *cases, bool *any_given)
{
    struct file_case shape = {0};
    const struct {
        const struct flag_value *values;
        uint64_t *field;
    } axes[] = {
        {&given.request, &shape.request}, {&given.in_flight, &shape.in_flight},
        {&given.blocks, &shape.blocks},   {&given.block_size, &shape.block_size},
        {&given.pattern, &shape.pattern}, {&given.engine, &shape.engine},
        {&given.memory, &shape.memory},   {&given.operation, &shape.operation},
        {&given.files, &shape.files},
    };
    for (size_t number = 0;; number++) {
        size_t rest = number;
        for (size_t i = 0; i < FAR_COUNT(axes); i++) {
            size_t count = axes[i].values->count;
            *any_given |= axes[i].values->given;
            *axes[i].field = count ? axes[i].values->at[rest % count] : 0;
            rest /= far_max(count, 1);
        }
        if (rest)
            return FAR_OK;
        FAR_TRY(add(cases, shape));
    }
}

static far_status list_cases(struct cases *cases, bool *any_given)
{
    *cases = (struct cases){.work = {.directory = given.directory.text,
                                     .size = given.size.at[0],
                                     .cached = given.cached.given}};
    return add_sweep(cases, any_given);
}

/* Adds the cases that run in addition to the flags' defaults when no flag selects cases. */
static far_status add_default_cases(struct cases *cases)
{
    FAR_TRY(add(cases, (struct file_case){.block_size = 128 * FAR_KIB, .files = 8}));
    uint64_t largest = far_max(far_min(16, cases->work.size / FAR_MIB / 8), 1) * FAR_MIB;
    FAR_TRY(add(cases, (struct file_case){.block_size = largest, .pattern = FILE_SEQUENTIAL}));
    if (gpu_use(0) != FAR_OK) {
        bench_remark("skipped the cases with GPU memory: %s", far_last_error());
        return FAR_OK;
    }
    struct file_case shape = {.block_size = FAR_MIB, .memory = FILE_GPU};
    FAR_TRY(add(cases, shape));
    for (shape.engine = FILE_BATCH; shape.engine <= FILE_MT; shape.engine++)
        FAR_TRY(add(cases, shape));
    return FAR_OK;
}

static void name_case(const struct file_case *shape, char *name, size_t size)
{
    char block[32];
    far_format_size(shape->block_size, block, sizeof block);
    (void)snprintf(name, size, "%s %s %s %s", memories[shape->memory], patterns[shape->pattern],
                   operation_names[shape->operation], block);
    const struct {
        bool shown;
        const char *word;
        uint64_t number;
    } parts[] = {
        {shape->engine != FILE_AUTO, engines[shape->engine], 0},
        {shape->request != REQUEST_MAKE, request_names[shape->request], 0},
        {shape->files > 1, "files=", shape->files},
        {shape->blocks > 1, "blocks=", shape->blocks},
        {given.in_flight.given, "in-flight=", shape->in_flight},
    };
    for (size_t i = 0; i < FAR_COUNT(parts); i++)
        if (parts[i].shown) /* a precision of zero prints nothing for 0 */
            (void)snprintf(name + strlen(name), size - strlen(name), " %s%.0" PRIu64, parts[i].word,
                           parts[i].number);
}

/* ---- One case ---- */

struct method {
    const struct bench *bench;
    struct mover *mover;
};

static far_status run_round(void *context, struct bench_round *round)
{
    const struct method *method = context;
    struct mover *mover = method->mover;
    struct workload *work = mover->work;
    do {
        workload_draw(work);
        FAR_TRY(mover->move(mover, round));
        round->bytes += work->count * work->shape.block_size;
        far_status status = workload_verify(work, mover->pool);
        if (status == FAR_ERR_MISMATCH) {
            bench_remark("%s", far_last_error());
            round->wrong = true;
            return FAR_OK;
        }
        FAR_TRY(status);
    } while (round->time < method->bench->round_time);
    return FAR_OK;
}

/* Sizes the iterations by time, so that a slow disk does not make a long run. */
static far_status calibrate(const struct bench *bench, struct mover *mover)
{
    struct bench_round round = {0};
    workload_resize(mover->work, MIN_TRIAL_BYTES / mover->work->shape.block_size);
    for (int trial = 0; trial < 2; trial++) { /* the first trial starts the engine */
        round = (struct bench_round){0};
        workload_draw(mover->work);
        FAR_TRY(mover->move(mover, &round));
    }
    double share = ITERATION_ROUND_TIMES * (double)bench->round_time / (double)round.time;
    workload_resize(mover->work, (uint64_t)(share * (double)mover->work->count));
    return FAR_OK;
}

struct comparison {
    struct file_poster farcopy;
    struct file_poster to_host;
    struct cufile_baseline cufile[BASELINES];
    struct mover plain;
    size_t count;
    struct method contexts[1 + BASELINES];
    struct bench_method methods[1 + BASELINES];
};

static void add_method(struct comparison *comparison, const struct bench *bench, const char *name,
                       struct mover *mover)
{
    struct method *context = &comparison->contexts[comparison->count];
    *context = (struct method){bench, mover};
    comparison->methods[comparison->count++] = (struct bench_method){name, run_round, context};
}

static far_status open_comparison(struct comparison *comparison, const struct bench *bench,
                                  struct workload *work)
{
    const struct file_case *shape = &work->shape;
    far_agent_options options = bench->options;
    options.paths = is_gds(shape) ? "gds" : "file";
    if (shape->engine != FILE_AUTO)
        *(is_gds(shape) ? &options.gds_mode : &options.file_engine) = engines[shape->engine];
    struct mover host = {plain_move, work, &work->host, work->write};
    struct mover chosen = host;
    if (shape->memory == FILE_GPU)
        chosen.pool = &work->gpu;

    comparison->farcopy.mover = chosen;
    FAR_TRY(file_poster_open(&comparison->farcopy, &options));
    add_method(comparison, bench, "farcopy", &comparison->farcopy.mover);
    if (!is_gds(shape) && shape->memory == FILE_HOST) {
        comparison->plain = host;
        add_method(comparison, bench, plain_name(), &comparison->plain);
        return FAR_OK;
    }
    if (!is_gds(shape)) {
        comparison->to_host.mover = host;
        add_method(comparison, bench, "farcopy with host memory", &comparison->to_host.mover);
        return file_poster_open(&comparison->to_host, &options);
    }
    struct cufile_baseline *cufile = comparison->cufile;
    cufile[0].mover = cufile[1].mover = chosen;
    if (shape->engine == FILE_MT || shape->memory == FILE_HOST) {
        add_method(comparison, bench, "cuFile, blocking calls", &cufile[0].mover);
        return cufile_baseline_open(&cufile[0], &comparison->farcopy, 0);
    }
    add_method(comparison, bench, "cuFile, one batch", &cufile[0].mover);
    add_method(comparison, bench, "cuFile, several batches", &cufile[1].mover);
    FAR_TRY(cufile_baseline_open(&cufile[0], &comparison->farcopy, 1));
    return cufile_baseline_open(&cufile[1], &comparison->farcopy, SEVERAL_BATCHES);
}

static void add_details(struct bench_row *row, const struct workload *work,
                        const struct file_poster *poster)
{
    const struct file_case *shape = &work->shape;
    (void)snprintf(row->path, sizeof row->path, "%s", poster->path);
    bench_add_text(row, "engine", poster->reason);
    bench_add_text(row, "operation", operation_names[shape->operation]);
    bench_add_text(row, "pattern", patterns[shape->pattern]);
    bench_add_text(row, "request", request_names[shape->request]);
    bench_add_number(row, "block_size", (double)shape->block_size);
    bench_add_number(row, "blocks", (double)shape->blocks);
    bench_add_number(row, "in_flight", (double)shape->in_flight);
    bench_add_number(row, "files", (double)shape->files);
    if (is_gds(shape))
        bench_add_note(row, "%s", poster->reason);
    if (!work->cached && shape->engine != FILE_THREADS)
        row->target = is_gds(shape) ? 0.95 : 0.9;
}

static far_status run_case(struct bench *bench, struct workload *work,
                           const struct file_case *shape)
{
    struct bench_row row = {.unit = BENCH_GB_PER_SECOND};
    name_case(shape, row.name, sizeof row.name);
    bench_progress(bench, row.name, 0, 0);
    if (shape->memory == FILE_GPU)
        FAR_TRY(gpu_use(0));
    FAR_TRY(workload_prepare(work, shape, bench->seed));

    struct comparison comparison = {0};
    far_status status = open_comparison(&comparison, bench, work);
    if (status == FAR_OK)
        status = calibrate(bench, &comparison.farcopy.mover);
    if (status == FAR_OK)
        status = bench_compare(bench, comparison.methods, comparison.count, 0, &row);
    for (size_t i = 0; i < BASELINES; i++)
        cufile_baseline_close(&comparison.cufile[i]);
    file_poster_close(&comparison.to_host);
    file_poster_close(&comparison.farcopy);
    FAR_TRY(status);
    add_details(&row, work, &comparison.farcopy);
    return bench_report(bench, &row);
}

static struct cases cases;
static bool cases_picked;

static far_status check(const struct bench *bench)
{
    if (bench->options.paths)
        return FAR_FAIL(FAR_ERR_INVALID, "--paths: here --engine picks the path");
    return list_cases(&cases, &cases_picked);
}

static far_status run(struct bench *bench)
{
    far_status status = cases_picked ? FAR_OK : add_default_cases(&cases);
    bench->cases = cases.count;
    for (size_t i = 0; status == FAR_OK && i < cases.count; i++) {
        status = run_case(bench, &cases.work, &cases.at[i]);
        if (status == FAR_ERR_UNSUPPORTED && !cases_picked && is_gds(&cases.at[i])) {
            bench_remark("skipped the cases of gds: %s", far_last_error());
            status = FAR_OK;
            break;
        }
    }
    workload_destroy(&cases.work);
    return status;
}

const struct bench_scenario bench_file_scenario = {
    .name = "file",
    .summary = "files to and from host and GPU memory, against plain io_uring and cuFile",
    .flags = flags,
    .check = check,
    .run = run,
};
