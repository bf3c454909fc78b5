/* Joining a group: which launcher gives the rank, and who is let in at the rendezvous. */
#include "window/ranks.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* What each launcher sets, as its manual gives it. */
#define SBATCH(tasks) " SLURM_JOB_ID=7 SLURM_PROCID=0 SLURM_NTASKS=" #tasks
#define SRUN(rank, size)                                                                           \
    " SLURM_JOB_ID=7 SLURM_STEP_ID=0 SLURM_PROCID=" #rank " SLURM_NTASKS=" #size                   \
    " SLURM_STEP_NUM_TASKS=" #size
#define MPIRUN(rank, size)                                                                         \
    " PMIX_NAMESPACE=11 OMPI_COMM_WORLD_RANK=" #rank " OMPI_COMM_WORLD_SIZE=" #size
#define PMI(rank, size) " PMI_RANK=" #rank " PMI_SIZE=" #size
#define MPIEXEC(rank, size) " MPI_LOCALNRANKS=1" PMI(rank, size)
#define BY_HAND(rank, size) " RANK=" #rank " WORLD_SIZE=" #size
#define TORCHRUN(rank, size) " TORCHELASTIC_RUN_ID=none MASTER_PORT=29500" BY_HAND(rank, size)
#define OWN(rank, size) " FARCOPY_RANK=" #rank " FARCOPY_SIZE=" #size

struct joiner {
    far_agent *agent;
    char variables[400];
    char place[32];
    uint64_t timeout;
    far_group_info info;
};

static far_status join_there(void *arguments)
{
    struct joiner *self = arguments;
    far_group *group = NULL;
    far_group_options options = {sizeof options, self->timeout, .rendezvous = self->place};
    char *rest = self->variables;
    check(clearenv() == 0 && setenv("FARCOPY_TOKEN", "a token", 1) == 0);
    for (char *value; (value = strtok_r(rest, " ", &rest));) {
        const char *name = strsep(&value, "=");
        check(setenv(name, value, 1) == 0);
    }
    FAR_TRY(far_group_join(self->agent, &options, &group));
    self->info.size = sizeof self->info;
    check_ok(far_group_describe(group, &self->info));
    return far_group_release(group);
}

static far_status join(const node *at, const char *variables, unsigned port, uint64_t timeout,
                       far_group_info *info)
{
    struct joiner joiner = {.agent = at->agent, .timeout = timeout};
    (void)snprintf(joiner.variables, sizeof joiner.variables, "%s", variables);
    (void)snprintf(joiner.place, sizeof joiner.place, "127.0.0.1:%u", port);
    far_status status = process_call(at->home, join_there, &joiner, sizeof joiner);
    *info = joiner.info;
    return status;
}

enum { MOST = 4 };

struct job {
    node *nodes[MOST];
    const char *const *variables;
    unsigned size;
    unsigned port;
};

static struct job start_nodes(unsigned count)
{
    struct job job = {0};
    for (unsigned i = 0; i < count; i++)
        job.nodes[i] = node_start(process_start(NULL), test_text("node%u", i), NULL);
    return job;
}

static void join_as(unsigned number, void *shared)
{
    const struct job *job = shared;
    far_group_info info;
    far_status status =
        join(job->nodes[number], job->variables[number], job->port, PATIENCE, &info);
    check_that(status == FAR_OK && info.rank == number && info.ranks == job->size,
               "with%s it gave %s: %s", job->variables[number], far_status_name(status),
               far_last_error());
}

static void nested_launchers_give_the_inner_rank(void)
{
    static const char *const jobs[][MOST] = {
        {SBATCH(8) MPIRUN(0, 1)},
        {SBATCH(8) TORCHRUN(0, 1)},
        {SBATCH(8) BY_HAND(0, 1)},
        {SRUN(1, 2) MPIRUN(0, 1)},
        {MPIRUN(2, 4) BY_HAND(0, 1) OWN(0, 1)},
        {SRUN(0, 2) PMI(0, 2), SRUN(1, 2) PMI(1, 2)},
        {SRUN(0, 2) BY_HAND(0, 2), SRUN(1, 2) BY_HAND(1, 2)},
        {SRUN(1, 2) TORCHRUN(0, 2), SRUN(0, 2) TORCHRUN(1, 2)},
        {SRUN(0, 8) PMI(0, 8) MPIRUN(0, 2), SRUN(0, 8) PMI(0, 8) MPIRUN(1, 2)},
        {SRUN(0, 8) TORCHRUN(0, 2), SRUN(0, 8) TORCHRUN(1, 2)},
        {SBATCH(2) TORCHRUN(0, 2), TORCHRUN(1, 2)},
        {SBATCH(3) MPIRUN(0, 3), SRUN(0, 1) MPIRUN(1, 3), SBATCH(3) MPIRUN(2, 3)},
        {SRUN(0, 2) MPIEXEC(0, 3), SRUN(1, 2) MPIEXEC(1, 3), SRUN(0, 2) MPIEXEC(2, 3)},
        {SRUN(0, 2) BY_HAND(0, 4), SRUN(0, 2) BY_HAND(1, 4), SRUN(1, 2) BY_HAND(2, 4),
         SRUN(1, 2) BY_HAND(3, 4)},
    };
    struct job job = start_nodes(MOST);
    for (size_t i = 0; i < FAR_COUNT(jobs); i++) {
        job.variables = jobs[i];
        job.port = free_port();
        for (job.size = 0; job.size < MOST && jobs[i][job.size];)
            job.size++;
        test_threads(job.size, join_as, &job);
    }
}

static void launchers_that_disagree_are_both_named(void)
{
    static const char *const cases[][3] = {
        {MPIRUN(0, 4) BY_HAND(0, 1), "RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=4"},
        {MPIRUN(3, 4) BY_HAND(0, 4), "RANK=0 WORLD_SIZE=4", "OMPI_COMM_WORLD_RANK=3"},
        {MPIRUN(3, 4) BY_HAND(0, 8), "RANK=0 WORLD_SIZE=8", "OMPI_COMM_WORLD_RANK=3"},
        {MPIRUN(1, 2) TORCHRUN(0, 1), "RANK=0 WORLD_SIZE=1", "OMPI_COMM_WORLD_SIZE=2"},
        {MPIEXEC(1, 2) BY_HAND(0, 1), "RANK=0 WORLD_SIZE=1", "PMI_SIZE=2"},
        {MPIEXEC(1, 2) MPIRUN(0, 1), "OMPI_COMM_WORLD_SIZE=1", "PMI_SIZE=2"},
        {SRUN(0, 2) BY_HAND(0, 1), "RANK=0 WORLD_SIZE=1", "SLURM_STEP_NUM_TASKS=2"},
        {SRUN(1, 2) PMI(0, 1), "PMI_SIZE=1", "SLURM_PROCID=1"},
        {"SLURM_PROCID=1 SLURM_NTASKS=2" BY_HAND(0, 1), "WORLD_SIZE=1", "SLURM_NTASKS=2"},
    };
    struct job job = start_nodes(1);
    far_group_info info;
    for (size_t i = 0; i < FAR_COUNT(cases); i++) {
        check_error(join(job.nodes[0], cases[i][0], free_port(), FAR_SECOND, &info),
                    FAR_ERR_MISMATCH, cases[i][1]);
        check(test_error_says(cases[i][2]) && test_error_says("FARCOPY_RANK"));
    }
}

/* The second node comes first as a rank of another job, and then as one of rank 0's. */
static void join_as_another_job_first(unsigned number, void *shared)
{
    const struct job *job = shared;
    far_group_info info;
    if (number == 1)
        check_error(join(job->nodes[1], job->variables[2], job->port, PATIENCE, &info),
                    FAR_ERR_MISMATCH, "another job");
    join_as(number, shared);
}

static void two_jobs_at_one_rendezvous_stay_apart(void)
{
    static const char *const jobs[][3] = {
        {MPIRUN(0, 2), MPIRUN(1, 2), MPIRUN(1, 2) " PMIX_NAMESPACE=12"},
        {MPIRUN(0, 2), MPIRUN(1, 2), MPIRUN(1, 3) " PMIX_NAMESPACE=12"},
        {MPIRUN(0, 2), MPIRUN(1, 2), OWN(1, 2)},
        {MPIRUN(0, 2) OWN(0, 2), MPIRUN(1, 2) OWN(1, 2),
         MPIRUN(1, 2) OWN(1, 2) " PMIX_NAMESPACE=1"},
        {SRUN(0, 2), SRUN(1, 2), SRUN(1, 2) " SLURM_JOB_ID=8"},
        {SRUN(0, 2) PMI(0, 2), SRUN(1, 2) PMI(1, 2), SRUN(1, 2) PMI(1, 2) " SLURM_STEP_ID=1"},
        {SBATCH(2) MPIEXEC(0, 2), SBATCH(2) MPIEXEC(1, 2), MPIEXEC(1, 2) " SLURM_JOB_ID=8"},
        {TORCHRUN(0, 2), TORCHRUN(1, 2), TORCHRUN(1, 2) " TORCHELASTIC_RUN_ID=other"},
        {TORCHRUN(0, 2), TORCHRUN(1, 2), TORCHRUN(1, 2) " MASTER_PORT=29600"},
        {SBATCH(1) TORCHRUN(0, 2), SBATCH(1) TORCHRUN(1, 2), TORCHRUN(1, 2) " SLURM_JOB_ID=8"},
        {SBATCH(1) OWN(0, 2) " FARCOPY_JOB_ID=a", OWN(1, 2) " SLURM_JOB_ID=8 FARCOPY_JOB_ID=a",
         SBATCH(1) OWN(1, 2) " FARCOPY_JOB_ID=b"},
    };
    struct job job = start_nodes(2);
    job.size = 2;
    for (size_t i = 0; i < FAR_COUNT(jobs); i++) {
        job.variables = jobs[i];
        job.port = free_port();
        test_threads(2, join_as_another_job_first, &job);
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(nested_launchers_give_the_inner_rank),
        TEST(launchers_that_disagree_are_both_named),
        TEST(two_jobs_at_one_rendezvous_stay_apart),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
