/* `farcopy bench window`: one word at a time between two ranks, and what a window costs. */
#include "harness/net.h"
#include "window/bare.h"

#include <errno.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

static struct flag_value kinds;
static struct flag_value steps;

static const struct flag flags[] = {
    {"window", FLAG_CHOICE, &kinds, .choices = window_kind_names, .list = true,
     .help = "the kinds to take, of which the last two lie over the caller's memory"},
    {"only", FLAG_CHOICE, &steps, .choices = window_step_names, .list = true,
     .help = "measure these alone"},
    {0},
};

/* Returns a mask with a bit for each of the flag's values, or all `count` bits if the flag is
 * absent. */
static uint32_t chosen(const struct flag_value *flag, unsigned count)
{
    uint32_t bits = flag->given ? 0 : (1U << count) - 1;
    for (size_t i = 0; i < flag->count; i++)
        bits |= 1U << flag->at[i];
    return bits;
}

static far_status run_rank(struct bench *bench, struct bare *bare)
{
    net_close(&bare->sockets[!bare->rank]);
    far_status status = FAR_OK;
    for (enum window_kind kind = 0; status == FAR_OK && kind < KINDS; kind++) {
        const struct comparison comparison = {bench,
                                              bare->rank,
                                              kind,
                                              chosen(&steps, STEPS),
                                              bare_allgather,
                                              bare,
                                              .baseline = bare_library(bare, kind)};
        if (chosen(&kinds, KINDS) >> kind & 1)
            status = comparison_run(&comparison);
    }
    bare_destroy(bare);
    return status;
}

static far_status run(struct bench *bench)
{
    bench->cases = (size_t)__builtin_popcount(chosen(&kinds, KINDS)) *
                   (size_t)__builtin_popcount(chosen(&steps, STEPS));
    struct bare bare;
    FAR_TRY(bare_create(&bare));
    pid_t parent = getpid();
    pid_t child = fork();
    if (child < 0) {
        far_status status = far_fail_errno(errno, "cannot start the second process");
        bare_destroy(&bare);
        return status;
    }
    bare.rank = child == 0;
    bare.other = child ? child : parent;
    far_status status = run_rank(bench, &bare);
    if (child == 0) {
        if (status != FAR_OK && status != FAR_ERR_PEER_LOST)
            bench_remark("rank 1: %s", far_last_error());
        exit(status == FAR_OK ? EXIT_SUCCESS : EXIT_FAILURE);
    }
    int ending = 0;
    if ((waitpid(child, &ending, 0) < 0 && errno != ECHILD) || (status == FAR_OK && ending != 0))
        return FAR_FAIL(FAR_ERR_PEER_LOST, "the second process did not end cleanly");
    return status;
}

const struct bench_scenario bench_window_scenario = {
    .name = "window",
    .summary = "puts, gets, atomics, locks and fences between two ranks, and a window's cost",
    .flags = flags,
    .run = run,
};
