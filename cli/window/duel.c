#include "window/duel.h"

#include "base/clock.h"

#include <malloc.h>
#include <sched.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

/* The most windows that are opened together, to measure their creation time or memory. Each
 * allocated window holds a descriptor. */
enum { MOST_WINDOWS = 128 };

#define FIRST_VALUE UINT64_C(1000003)

const char *const duel_kind_names[] = {"allocated", "created", "tcp", NULL};
const char *const duel_step_names[] = {"put",   "get",    "fetch-and-add", "lock",
                                       "fence", "create", "memory",        NULL};

static const char *const step_titles[STEPS] = {
    "put and flush", "get and flush",   "fetch-and-add",   "lock, put, unlock",
    "put and fence", "create a window", "memory a window",
};

struct order {
    uint64_t library; /* 0 for farcopy, 1 for the baseline */
    uint64_t step;    /* STEPS ends the run */
    uint64_t count;
    int64_t processor; /* the processor on which the origin runs */
};

/* The state of one rank. Commands travel over farcopy's group, on which the target sleeps between
 * commands. */
struct corner {
    const struct duel *duel;
    far_agent *agent;
    far_group *group;
    struct library libraries[2];
    struct exposed windows[2];
    char *pages; /* memory for created windows: the two above, and MAX_WINDOWS more */
    pid_t other;
    uint64_t grown; /* bytes of memory gained while the last windows were opened */
};

struct contender {
    struct corner *corner;
    struct order order;
};

/* Sends `*value` to the other rank, and replaces it with that rank's value. */
static far_status trade(const struct corner *corner, uint64_t *value)
{
    uint64_t both[2];
    FAR_TRY(far_group_allgather(corner->group, value, both, sizeof *value));
    *value = both[!corner->duel->rank];
    return FAR_OK;
}

static far_status open_window(struct corner *corner, const struct library *library, size_t page,
                              struct exposed *window)
{
    *window = (struct exposed){0};
    if (corner->duel->kind != KIND_ALLOCATED)
        window->memory = (void *)(corner->pages + page * DUEL_WINDOW_BYTES);
    return library->open(library->context, window);
}

static bool came_out_right(enum duel_step step, uint64_t count, uint64_t word, uint64_t sum)
{
    if (step == STEP_GET)
        return word == FIRST_VALUE && sum == count * FIRST_VALUE;
    if (step == STEP_ADD)
        return word == FIRST_VALUE + count && sum == count * FIRST_VALUE + count * (count - 1) / 2;
    return word == count;
}

static far_status take_steps(struct corner *corner, const struct library *library,
                             const struct exposed *window, enum duel_step step, uint64_t count,
                             struct bench_round *round)
{
    uint64_t sum = 0;
    atomic_store(window->memory, FIRST_VALUE);
    FAR_TRY(far_group_allgather(corner->group, NULL, NULL, 0));
    FAR_TRY(library->repeat(library->context, window, step, count, &sum, round));
    FAR_TRY(far_group_allgather(corner->group, NULL, NULL, 0));
    uint64_t word = atomic_load(window->memory);
    FAR_TRY(trade(corner, &word));
    round->wrong |= !came_out_right(step, count, word, sum);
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
static far_status open_many(struct corner *corner, const struct library *library, uint64_t count,
                            struct bench_round *round)
{
    struct exposed windows[MOST_WINDOWS];
    struct usage before = memory_in_use();
    FAR_TRY(far_group_allgather(corner->group, NULL, NULL, 0));
    bench_start(round);
    for (size_t i = 0; i < count; i++)
        FAR_TRY(open_window(corner, library, 2 + i, &windows[i]));
    bench_stop(round);
    struct usage after = memory_in_use();
    corner->grown =
        far_max(growth(before.heap, after.heap), growth(before.resident, after.resident));

    struct bench_round untimed = {0};
    FAR_TRY(take_steps(corner, library, &windows[count - 1], STEP_PUT, 1, &untimed));
    round->wrong |= untimed.wrong;
    for (size_t i = 0; i < count; i++)
        FAR_TRY(library->close(library->context, &windows[i]));
    return FAR_OK;
}

/* Rank 0 sends the command, rank 1 receives it, and both run it. */
static far_status carry_out(struct corner *corner, struct order *order, struct bench_round *round)
{
    struct order both[2];
    order->processor = sched_getcpu();
    FAR_TRY(far_group_allgather(corner->group, order, both, sizeof *order));
    *order = both[0];
    if (order->step == STEPS)
        return FAR_OK;
    if (corner->duel->rank == 1)
        bench_step_aside((int)order->processor);
    const struct library *library = &corner->libraries[order->library];
    if (order->step >= STEP_CREATE)
        return open_many(corner, library, order->count, round);
    return take_steps(corner, library, &corner->windows[order->library],
                      (enum duel_step)order->step, order->count, round);
}

/* The number of steps in an iteration grows until the cost of the commands around it is
 * negligible. */
static far_status run_round(void *context, struct bench_round *round)
{
    struct contender *contender = context;
    struct order *order = &contender->order;
    uint64_t round_time = contender->corner->duel->bench->round_time;
    uint64_t most = order->step == STEP_CREATE ? MOST_WINDOWS : UINT32_MAX;
    do {
        uint64_t before = round->time;
        FAR_TRY(carry_out(contender->corner, order, round));
        round->operations += order->count;
        if (round->time - before < round_time / 2)
            order->count = far_min(2 * order->count, most);
    } while (round->time < round_time);
    return FAR_OK;
}

static far_status time_step(struct corner *corner, enum duel_step step, struct bench_row *row)
{
    struct contender contenders[2];
    struct bench_method methods[2];
    for (size_t i = 0; i < 2; i++) {
        contenders[i] = (struct contender){corner, {.library = i, .step = step, .count = 1}};
        methods[i] = (struct bench_method){corner->libraries[i].name, run_round, &contenders[i]};
    }
    row->unit = BENCH_MICROSECONDS;
    return bench_compare(corner->duel->bench, methods, 2, corner->other, row);
}

static far_status weigh(struct corner *corner, struct bench_row *row)
{
    struct bench_round round = {0};
    for (size_t i = 0; i < 2; i++) {
        struct order order = {.library = i, .step = STEP_MEMORY, .count = MOST_WINDOWS};
        FAR_TRY(carry_out(corner, &order, &round));
        *(i ? &row->baseline_value : &row->value) = (double)corner->grown / MOST_WINDOWS;
    }
    row->unit = BENCH_BYTES;
    row->verified = !round.wrong;
    (void)snprintf(row->baseline, sizeof row->baseline, "%s", corner->libraries[1].name);
    return FAR_OK;
}

static far_status lead_case(struct corner *corner, enum duel_step step)
{
    const struct duel *duel = corner->duel;
    struct bench_row row = {.target = duel->targets[step]};
    (void)snprintf(row.name, sizeof row.name, "%s: %s", duel_kind_names[duel->kind],
                   step_titles[step]);
    far_window_info info = FAR_INIT(info);
    far_status status = step == STEP_MEMORY ? weigh(corner, &row) : time_step(corner, step, &row);
    if (status == FAR_OK)
        status = far_window_describe(corner->windows[0].handle, 1, &info);
    if (status != FAR_OK) {
        bench_discard(&row);
        return FAR_FAIL(status, "%s: %s", row.name, far_last_error());
    }
    if (step < STEP_CREATE)
        (void)snprintf(row.path, sizeof row.path, "%s", info.direct ? "direct" : "call");
    return bench_report(duel->bench, &row);
}

static far_status lead(struct corner *corner)
{
    /* Memory is measured first, before the heap has free holes that would hide a window's use. */
    for (unsigned turn = 0; turn < STEPS; turn++) {
        enum duel_step step = (STEP_MEMORY + turn) % STEPS;
        if (corner->duel->steps >> step & 1)
            FAR_TRY(lead_case(corner, step));
    }
    return carry_out(corner, &(struct order){.step = STEPS}, NULL);
}

static far_status follow(struct corner *corner)
{
    struct order order = {0};
    while (order.step != STEPS)
        FAR_TRY(carry_out(corner, &order, &(struct bench_round){0}));
    return FAR_OK;
}

static far_status fight(struct corner *corner)
{
    const struct duel *duel = corner->duel;
    uint64_t process = (uint64_t)getpid();
    FAR_TRY(trade(corner, &process));
    corner->other = (pid_t)process;
    corner->libraries[0] = farcopy_library(corner->group);
    corner->libraries[1] = duel->rival;
    for (size_t i = 0; i < 2; i++)
        FAR_TRY(open_window(corner, &corner->libraries[i], i, &corner->windows[i]));
    FAR_TRY(duel->rank == 0 ? lead(corner) : follow(corner));
    for (size_t i = 0; i < 2; i++)
        FAR_TRY(corner->libraries[i].close(corner->libraries[i].context, &corner->windows[i]));
    return FAR_OK;
}

/* After an error the windows stay open until the process exits, since closing takes both ranks. */
far_status duel_run(const struct duel *duel)
{
    enum { PAGES_BYTES = (2 + MOST_WINDOWS) * DUEL_WINDOW_BYTES };
    static _Alignas(DUEL_WINDOW_BYTES) char pages[PAGES_BYTES];
    struct corner corner = {duel, .pages = memset(pages, 0, sizeof pages)};
    far_agent_options options = duel->bench->options;
    options.interfaces = "lo";
    if (duel->kind == KIND_TCP)
        options.paths = "tcp";
    FAR_TRY(far_agent_create(NULL, &options, &corner.agent));
    far_status status = far_group_create(corner.agent, duel->rank, 2, duel->allgather,
                                         duel->allgather_context, NULL, &corner.group);
    if (status == FAR_OK) {
        status = fight(&corner);
        (void)far_group_release(corner.group); /* these fail only for a bad handle */
    }
    (void)far_agent_destroy(corner.agent);
    return status;
}
