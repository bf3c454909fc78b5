#include "group/launcher.h"

#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/parse.h>
#include <farcopy/window.h>
#include <stdlib.h>
#include <string.h>

/* One launcher may run under another, so the innermost come first. */
enum kind { OWN, TORCH, OPEN_MPI, PMI, SLURM, KINDS };

static const struct {
    const char *rank;
    const char *size;
    const char *mark;   /* set by the launcher, not by a script that copies rank and size */
    const char *job[2]; /* variables that identify one launch */
} variables[KINDS] = {
    [OWN] = {"FARCOPY_RANK", "FARCOPY_SIZE", NULL, {NULL}},
    [TORCH] = {"RANK", "WORLD_SIZE", "TORCHELASTIC_RUN_ID", {"TORCHELASTIC_RUN_ID", "MASTER_PORT"}},
    [OPEN_MPI] = {"OMPI_COMM_WORLD_RANK",
                  "OMPI_COMM_WORLD_SIZE",
                  "OMPI_COMM_WORLD_RANK",
                  {"PMIX_NAMESPACE"}},
    [PMI] = {"PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS", {NULL}},
    [SLURM] = {"SLURM_PROCID",
               "SLURM_STEP_NUM_TASKS",
               "SLURM_PROCID",
               {"SLURM_JOB_ID", "SLURM_STEP_ID"}},
};

struct launcher {
    enum kind kind;
    const char *size_variable;
    uint32_t rank;
    uint32_t size;
    bool marked;
};

/* Returns null if the variable is unset or empty. */
static const char *value_of(const char *name)
{
    const char *value = name ? secure_getenv(name) : NULL;
    return value && *value ? value : NULL;
}

far_status far_launch_number(const char *what, const char *text, uint32_t max, uint32_t *number)
{
    uint64_t value = 0;
    if (!far_parse_count(text, &value) || value > max)
        return FAR_FAIL(FAR_ERR_INVALID, "%s is '%s', and not a whole number up to %" PRIu32, what,
                        text, max);
    *number = (uint32_t)value;
    return FAR_OK;
}

/* Returns FAR_PENDING if the launcher's rank or size variable is not set. */
static far_status read_launcher(enum kind kind, struct launcher *launcher)
{
    const char *rank = variables[kind].rank;
    const char *size = variables[kind].size;
    if (kind == SLURM && !value_of(size))
        size = "SLURM_NTASKS";
    if (!value_of(rank) || !value_of(size))
        return FAR_PENDING;
    *launcher = (struct launcher){kind, size, .marked = value_of(variables[kind].mark) != NULL};
    FAR_TRY(far_launch_number(rank, value_of(rank), FAR_MAX_RANKS, &launcher->rank));
    return far_launch_number(size, value_of(size), FAR_MAX_RANKS, &launcher->size);
}

/* A batch script runs once, as rank 0 of all the tasks that its allocation has room for. */
static bool is_batch_script(const struct launcher *launcher)
{
    return launcher->kind == SLURM && launcher->rank == 0 && !value_of(variables[SLURM].size);
}

/* Returns whether each process of `outer` can have started ranks of `inner`. */
static bool can_nest(const struct launcher *inner, const struct launcher *outer)
{
    if (outer->size <= 1)
        return true;
    /* A script numbers its processes in blocks, one for each process of the launcher. */
    if (!inner->marked)
        return inner->size >= outer->size && inner->size % outer->size == 0 &&
               inner->rank / (inner->size / outer->size) == outer->rank;
    /* A real launcher numbers its processes freely, and MPI launchers start their daemons through
     * srun. If leftover variables give several processes the same rank, the rendezvous fails. */
    return inner->size > 1 || (inner->kind != TORCH && outer->kind == SLURM);
}

static far_status check_nesting(const struct launcher *inner, const struct launcher *outer)
{
    if (can_nest(inner, outer))
        return FAR_OK;
    return FAR_FAIL(FAR_ERR_MISMATCH,
                    "two launchers disagree: %s=%" PRIu32 " %s=%" PRIu32 ", but %s=%" PRIu32
                    " %s=%" PRIu32 "; unset the pair that is left over, or set FARCOPY_RANK and "
                    "FARCOPY_SIZE",
                    variables[inner->kind].rank, inner->rank, inner->size_variable, inner->size,
                    variables[outer->kind].rank, outer->rank, outer->size_variable, outer->size);
}

static uint64_t hash_of(const char *name)
{
    return value_of(name) ? far_hash_text(value_of(name)) : 0;
}

/* A rank and size that a script has set belong to the enclosing launcher's job, if sizes agree. */
static far_job find_job(const struct launcher *launchers, size_t count)
{
    if (value_of("FARCOPY_JOB_ID"))
        return (far_job){.launch = hash_of("FARCOPY_JOB_ID")};
    const struct launcher *launcher = launchers;
    while (!launcher->marked && launcher + 1 < launchers + count)
        launcher++;

    far_job job = {0};
    const char *const *names = variables[launcher->kind].job;
    const char *id =
        launcher->marked && launcher->size == launchers->size ? value_of(*names) : NULL;
    if (id)
        job.launch = far_hash_number(hash_of(names[0])) ^ hash_of(names[1]);
    /* "none" is what torchrun calls a job that was given no --rdzv-id. */
    if (!id || strcmp(id, "none") == 0)
        job.allocation = hash_of("SLURM_JOB_ID");
    return job;
}

far_status far_launch_read(far_launch *launch)
{
    struct launcher found[KINDS];
    size_t count = 0;
    for (enum kind kind = OWN; kind < KINDS; kind++) {
        far_status status = read_launcher(kind, &found[count]);
        if (status == FAR_OK)
            count += !count || !is_batch_script(&found[count]);
        else if (status != FAR_PENDING && !count)
            return status; /* malformed variables of an outer launcher are ignored */
    }
    if (!count)
        return FAR_FAIL(FAR_ERR_NOT_FOUND,
                        "this process has no rank: start it with mpirun, srun or torchrun, or set "
                        "FARCOPY_RANK and FARCOPY_SIZE");
    for (size_t i = 1; i < count && found->kind != OWN; i++)
        FAR_TRY(check_nesting(&found[i - 1], &found[i]));
    *launch = (far_launch){found->rank, found->size, find_job(found, count)};
    return FAR_OK;
}
