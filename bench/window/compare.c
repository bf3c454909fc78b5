#include "window/compare.h"

#include <farcopy/backend/clock.h>

#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The most windows that are opened together, to measure their creation time or memory. Each
 * allocated window holds a descriptor. */
enum { MAX_WINDOWS = 128 };

#define FIRST_VALUE UINT64_C(1000003)

const char *const window_kind_names[] = {"allocated", "created", "tcp", NULL};
const char *const window_step_names[] = {"put",   "get",    "fetch-and-add", "lock",
                                         "fence", "create", "memory",        NULL};

static const char *const step_titles[STEPS] = {
    "put and flush", "get and flush",   "fetch-and-add",   "lock, put, unlock",
    "put and fence", "create a window", "memory a window",
};

struct command {
    uint64_t library; /* 0 for farcopy, 1 for the baseline */
    uint64_t step;    /* STEPS ends the run */
    uint64_t count;
    int64_t processor; /* the processor on which the origin runs */
};

/* The state of one rank. Commands travel over farcopy's group, on which the target sleeps between
 * commands. */
struct rank_state {
    const struct comparison *comparison;
    far_agent *agent;
    far_group *group;
    struct library libraries[2];
    struct bench_window windows[2];
    char *pages; /* memory for created windows: the two above, and MAX_WINDOWS more */
    pid_t other;
    uint64_t grown; /* bytes of memory gained while the last windows were opened */
};

struct candidate {
    struct rank_state *state;
    struct command command;
};

/* Sends `*value` to the other rank, and replaces it with that rank's value. */
static far_status exchange(const struct rank_state *state, uint64_t *value)
{
    uint64_t both[2];
    FAR_TRY(far_group_allgather(state->group, value, both, sizeof *value));
    *value = both[!state->comparison->rank];
    return FAR_OK;
}

static far_status open_window(struct rank_state *state, const struct library *library, size_t page,
                              struct bench_window *window)
{
    *window = (struct bench_window){0};
    if (state->comparison->kind != KIND_ALLOCATED)
        window->memory = (void *)(state->pages + page * WINDOW_BYTES);
    return library->open(library->context, window);
}

static bool result_is_right(enum window_step step, uint64_t count, uint64_t word, uint64_t sum)
{
    if (step == STEP_GET)
        return word == FIRST_VALUE && sum == count * FIRST_VALUE;
    if (step == STEP_ADD)
        return word == FIRST_VALUE + count && sum == count * FIRST_VALUE + count * (count - 1) / 2;
    return word == count;
}

static far_status take_steps(struct rank_state *state, const struct library *library,
                             const struct bench_window *window, enum window_step step,
                             uint64_t count, struct bench_round *round)
{
    uint64_t sum = 0;
    atomic_store(window->memory, FIRST_VALUE);
    FAR_TRY(far_group_allgather(state->group, NULL, NULL, 0));
    FAR_TRY(library->repeat(library->context, window, step, count, &sum, round));
    FAR_TRY(far_group_allgather(state->group, NULL, NULL, 0));
    uint64_t word = atomic_load(window->memory);
    FAR_TRY(exchange(state, &word));
    round->wrong |= !result_is_right(step, count, word, sum);
    return FAR_OK;
}

/* Neither figure is complete: the heap omits mappings, and the resident set does not grow when
 * malloc reuses memory. */
struct usage {
    uint64_t heap;
    uint64_t resident;
};

static struct usage memory_in_use(void)
{
    struct usage usage = {0};
#if __GLIBC_PREREQ(2, 33)
    struct mallinfo2 heap = mallinfo2();
    usage.heap = heap.uordblks + heap.hblkhd;
#endif
    char line[256];
    FILE *file = fopen("/proc/self/smaps_rollup", "re"); /* exact, unlike statm */
    while (file && fgets(line, sizeof line, file))
        if (strncmp(line, "Rss:", 4) == 0)
            usage.resident = strtoull(line + 4, NULL, 10) * FAR_KIB;
    if (file)
        (void)fclose(file);
    return usage;
}

static uint64_t growth(uint64_t before, uint64_t after)
{
    return after - far_min(before, after);
}

/* Opens `count` windows together, and checks with a put through the last one that they work. */
static far_status open_many(struct rank_state *state, const struct library *library, uint64_t count,
                            struct bench_round *round)
{
    struct bench_window windows[MAX_WINDOWS];
    struct usage before = memory_in_use();
    FAR_TRY(far_group_allgather(state->group, NULL, NULL, 0));
    bench_start(round);
    for (size_t i = 0; i < count; i++)
        FAR_TRY(open_window(state, library, 2 + i, &windows[i]));
    bench_stop(round);
    struct usage after = memory_in_use();
    state->grown =
        far_max(growth(before.heap, after.heap), growth(before.resident, after.resident));

    struct bench_round untimed = {0};
    FAR_TRY(take_steps(state, library, &windows[count - 1], STEP_PUT, 1, &untimed));
    round->wrong |= untimed.wrong;
    for (size_t i = 0; i < count; i++)
        FAR_TRY(library->close(library->context, &windows[i]));
    return FAR_OK;
}

/* Rank 0 sends the command, rank 1 receives it, and both run it. */
static far_status run_command(struct rank_state *state, struct command *command,
                              struct bench_round *round)
{
    struct command both[2];
    command->processor = sched_getcpu();
    FAR_TRY(far_group_allgather(state->group, command, both, sizeof *command));
    *command = both[0];
    if (command->step == STEPS)
        return FAR_OK;
    if (state->comparison->rank == 1)
        bench_leave_processor((int)command->processor);
    const struct library *library = &state->libraries[command->library];
    if (command->step >= STEP_CREATE)
        return open_many(state, library, command->count, round);
    return take_steps(state, library, &state->windows[command->library],
                      (enum window_step)command->step, command->count, round);
}

/* The number of steps in an iteration grows until the cost of the commands around it is
 * negligible. */
static far_status run_round(void *context, struct bench_round *round)
{
    struct candidate *candidate = context;
    struct command *command = &candidate->command;
    uint64_t round_time = candidate->state->comparison->bench->round_time;
    uint64_t max_count = command->step == STEP_CREATE ? MAX_WINDOWS : UINT32_MAX;
    do {
        uint64_t before = round->time;
        FAR_TRY(run_command(candidate->state, command, round));
        round->operations += command->count;
        if (round->time - before < round_time / 2)
            command->count = far_min(2 * command->count, max_count);
    } while (round->time < round_time);
    return FAR_OK;
}

static far_status time_step(struct rank_state *state, enum window_step step, struct bench_row *row)
{
    struct candidate candidates[2];
    struct bench_method methods[2];
    for (size_t i = 0; i < 2; i++) {
        candidates[i] = (struct candidate){state, {.library = i, .step = step, .count = 1}};
        methods[i] = (struct bench_method){state->libraries[i].name, run_round, &candidates[i]};
    }
    row->unit = BENCH_MICROSECONDS;
    return bench_compare(state->comparison->bench, methods, 2, state->other, row);
}

static far_status measure_memory(struct rank_state *state, struct bench_row *row)
{
    struct bench_round round = {0};
    for (size_t i = 0; i < 2; i++) {
        struct command command = {.library = i, .step = STEP_MEMORY, .count = MAX_WINDOWS};
        FAR_TRY(run_command(state, &command, &round));
        *(i ? &row->baseline_value : &row->value) = (double)state->grown / MAX_WINDOWS;
    }
    row->unit = BENCH_BYTES;
    row->verified = !round.wrong;
    (void)snprintf(row->baseline, sizeof row->baseline, "%s", state->libraries[1].name);
    return FAR_OK;
}

static far_status run_case(struct rank_state *state, enum window_step step)
{
    const struct comparison *comparison = state->comparison;
    struct bench_row row = {.target = comparison->targets[step]};
    (void)snprintf(row.name, sizeof row.name, "%s: %s", window_kind_names[comparison->kind],
                   step_titles[step]);
    far_window_info info = FAR_INIT(info);
    far_status status =
        step == STEP_MEMORY ? measure_memory(state, &row) : time_step(state, step, &row);
    if (status == FAR_OK)
        status = far_window_describe(state->windows[0].handle, 1, &info);
    if (status != FAR_OK) {
        bench_discard(&row);
        return FAR_FAIL(status, "%s: %s", row.name, far_last_error());
    }
    if (step < STEP_CREATE)
        (void)snprintf(row.path, sizeof row.path, "%s", info.direct ? "direct" : "call");
    return bench_report(comparison->bench, &row);
}

static far_status run_origin(struct rank_state *state)
{
    /* Memory is measured first, before the heap has free holes that would hide a window's use. */
    for (unsigned turn = 0; turn < STEPS; turn++) {
        enum window_step step = (STEP_MEMORY + turn) % STEPS;
        if (state->comparison->steps >> step & 1)
            FAR_TRY(run_case(state, step));
    }
    return run_command(state, &(struct command){.step = STEPS}, NULL);
}

static far_status run_target(struct rank_state *state)
{
    struct command command = {0};
    while (command.step != STEPS)
        FAR_TRY(run_command(state, &command, &(struct bench_round){0}));
    return FAR_OK;
}

static far_status run_on_group(struct rank_state *state)
{
    const struct comparison *comparison = state->comparison;
    uint64_t process = (uint64_t)getpid();
    FAR_TRY(exchange(state, &process));
    state->other = (pid_t)process;
    state->libraries[0] = farcopy_library(state->group);
    state->libraries[1] = comparison->baseline;
    for (size_t i = 0; i < 2; i++)
        FAR_TRY(open_window(state, &state->libraries[i], i, &state->windows[i]));
    FAR_TRY(comparison->rank == 0 ? run_origin(state) : run_target(state));
    for (size_t i = 0; i < 2; i++)
        FAR_TRY(state->libraries[i].close(state->libraries[i].context, &state->windows[i]));
    return FAR_OK;
}

/* After an error the windows stay open until the process exits, since closing takes both ranks. */
far_status comparison_run(const struct comparison *comparison)
{
    enum { PAGES_BYTES = (2 + MAX_WINDOWS) * WINDOW_BYTES };
    static _Alignas(WINDOW_BYTES) char pages[PAGES_BYTES];
    struct rank_state state = {comparison, .pages = memset(pages, 0, sizeof pages)};
    far_agent_options options = comparison->bench->options;
    options.interfaces = "lo";
    if (comparison->kind == KIND_TCP)
        options.paths = "tcp";
    FAR_TRY(far_agent_create(NULL, &options, &state.agent));
    far_status status = far_group_create(state.agent, comparison->rank, 2, comparison->allgather,
                                         comparison->allgather_context, NULL, &state.group);
    if (status == FAR_OK) {
        status = run_on_group(&state);
        (void)far_group_release(state.group); /* these fail only for a bad handle */
    }
    (void)far_agent_destroy(state.agent);
    return status;
}
