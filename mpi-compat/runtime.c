#include "runtime.h"

#include "datatype.h"

#include <farcopy/backend/dlist.h>

#include <dlfcn.h>
#include <stdlib.h>

/* The attribute of a communicator that has had a window. */
struct comm_state {
    far_dlist node;
    far_group *group;
};

static struct {
    far_mutex lock;
    bool tried;
    far_error started;
    far_agent *agent;
    int comm_key;
    far_dlist comms;
    atomic_bool serving; /* from the start until the MPI is finalized */

    /* A communicator of this process alone, on which nothing is ever sent. */
    MPI_Comm self;
    far_mutex self_lock; /* for collective calls on it */
} runtime = {.comms = {&runtime.comms, &runtime.comms}};

FAR_MPI_THREAD_LOCAL struct far_mpi_polls far_mpi_polls;

/* ---- Serving ---- */

/* A look for requests can cost a system call, which would slow the program's own messages. So a
 * thread looks every time only while other ranks have been asking lately. */
int far_mpi_serve(void)
{
    enum { EAGER_CALLS = 4096, IDLE_PERIOD = 16 };
    static FAR_MPI_THREAD_LOCAL uint64_t idle_calls;
    if ((++idle_calls > EAGER_CALLS && idle_calls % IDLE_PERIOD) || !runtime.serving ||
        far_agent_serve(runtime.agent) != FAR_OK)
        return 0;
    idle_calls = 0;
    return 1;
}

/* Open MPI binds each rank to a core and spins on it in every call that waits, which would keep the
 * agent's threads from that core. Its progress engine takes callbacks, in a library that programs
 * are not linked with. MPICH has no such hook, and binds no rank by default. */
static void serve_in_progress_engine(void)
{
#ifdef OPEN_MPI
    typedef int add_callback(int (*callback)(void));
    add_callback *add = __extension__(add_callback *) dlsym(RTLD_NEXT, "opal_progress_register");
    if (add)
        add(far_mpi_serve);
#endif
}

/* ---- Starting and stopping ---- */

static void release_comm(struct comm_state *state)
{
    far_lock(&runtime.lock);
    far_dlist_remove(&state->node);
    far_unlock(&runtime.lock);
    if (state->group)
        (void)far_group_release(state->group); /* fails only in a forked child */
    free(state);
}

static int delete_attribute(MPI_Comm comm, int key, void *state, void *extra)
{
    (void)comm, (void)key, (void)extra;
    release_comm(state);
    return MPI_SUCCESS;
}

static far_status start(void)
{
    int initialized = 0;
    PMPI_Initialized(&initialized);
    if (!initialized)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "the program has sessions and no MPI_Init");
    FAR_TRY(far_agent_create(NULL, NULL, &runtime.agent));
    /* A split, unlike a duplicate, does not run the program's attribute callbacks. */
    FAR_TRY(far_mpi_check(PMPI_Comm_split(MPI_COMM_SELF, 0, 0, &runtime.self), "MPI_Comm_split"));
    PMPI_Comm_set_errhandler(runtime.self, MPI_ERRORS_RETURN);
    FAR_TRY(far_mpi_check(
        PMPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, delete_attribute, &runtime.comm_key, NULL),
        "MPI_Comm_create_keyval"));
    FAR_TRY(far_mpi_types_init());
    runtime.serving = true;
    serve_in_progress_engine();
    return FAR_OK;
}

static far_status start_once(void)
{
    far_lock(&runtime.lock);
    if (!runtime.tried)
        far_error_keep(&runtime.started, start());
    runtime.tried = true;
    far_unlock(&runtime.lock);
    return far_error_raise(&runtime.started);
}

void far_mpi_runtime_detach(void)
{
    runtime.serving = false;
}

void far_mpi_runtime_stop(void)
{
    FAR_DLIST_EACH (node, &runtime.comms)
        release_comm(FAR_CONTAINER(node, struct comm_state, node));
    if (runtime.agent)
        (void)far_agent_destroy(runtime.agent); /* fails only in a forked child */
    runtime.agent = NULL;
}

/* ---- Using the MPI ---- */

static int ignore_query(void *state, MPI_Status *status)
{
    (void)state, (void)status;
    return MPI_SUCCESS;
}

static int ignore_free(void *state)
{
    (void)state;
    return MPI_SUCCESS;
}

int far_mpi_ignore_cancel(void *state, int complete)
{
    (void)state, (void)complete;
    return MPI_SUCCESS;
}

/* MPI has no call that only makes progress, and MPICH makes none for a probe on a communicator of
 * one rank. Both MPIs do when they test a request that is not complete. */
void far_mpi_progress(void)
{
    MPI_Request request;
    int done = 0;
    if (!runtime.serving || PMPI_Grequest_start(ignore_query, ignore_free, far_mpi_ignore_cancel,
                                                NULL, &request) != MPI_SUCCESS)
        return;
    FAR_MPI_NEXT(Test)(&request, &done, MPI_STATUS_IGNORE);
    PMPI_Grequest_complete(request);
    FAR_MPI_NEXT(Request_free)(&request);
}

int far_mpi_make_done_request(MPI_Request *request)
{
    return PMPI_Irecv(NULL, 0, MPI_BYTE, MPI_PROC_NULL, 0, runtime.self, request);
}

/* Of the four kinds of window, an allocated one is what every component of Open MPI can make. */
far_status far_mpi_make_local_window(MPI_Info info, MPI_Win *handle)
{
    void *base = NULL;
    far_lock(&runtime.self_lock);
    int code = FAR_MPI_NEXT(Win_allocate)(0, 1, info, runtime.self, (void *)&base, handle);
    far_unlock(&runtime.self_lock);
    return far_mpi_check(code, "the MPI gives no handle for the window");
}

/* ---- Groups ---- */

static int allgather(void *comm, const void *own, void *all, size_t length)
{
    return PMPI_Allgather(own, (int)length, MPI_BYTE, all, (int)length, MPI_BYTE,
                          *(MPI_Comm *)comm);
}

static void progress(void *context)
{
    (void)context;
    far_mpi_progress();
}

/* Collective. Succeeds if `status` is FAR_OK on every rank. */
static far_status agree(MPI_Comm comm, int rank, far_status status)
{
    far_error own;
    far_error_keep(&own, status);
    int failed = status == FAR_OK ? -1 : rank;
    FAR_TRY(far_mpi_check(PMPI_Allreduce(MPI_IN_PLACE, &failed, 1, MPI_INT, MPI_MAX, comm),
                          "MPI_Allreduce"));
    FAR_TRY(far_error_raise(&own));
    return failed < 0 ? FAR_OK : FAR_FAIL(FAR_ERR_PEER_LOST, "rank %d cannot use farcopy", failed);
}

static far_status find_state(MPI_Comm comm, struct comm_state **state)
{
    FAR_TRY(start_once());
    int found = 0;
    FAR_TRY(far_mpi_check(PMPI_Comm_get_attr(comm, runtime.comm_key, (void *)state, &found),
                          "MPI_Comm_get_attr"));
    if (found)
        return FAR_OK;
    struct comm_state *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a group");
    far_lock(&runtime.lock);
    far_dlist_append(&runtime.comms, &made->node);
    far_unlock(&runtime.lock);
    *state = made;
    return far_mpi_check(PMPI_Comm_set_attr(comm, runtime.comm_key, made), "MPI_Comm_set_attr");
}

static far_status make_group(MPI_Comm comm, struct comm_state *state, far_status found)
{
    int rank = 0;
    int size = 0;
    PMPI_Comm_rank(comm, &rank);
    PMPI_Comm_size(comm, &size);
    FAR_TRY(agree(comm, rank, found));
    FAR_TRY(found);

    far_group_options options = FAR_INIT(options);
    options.progress = progress;
    far_group *group = NULL;
    far_status status = agree(comm, rank,
                              far_group_create(runtime.agent, (uint32_t)rank, (uint32_t)size,
                                               allgather, &comm, &options, &group));
    if (status == FAR_OK)
        state->group = group;
    else if (group)
        (void)far_group_release(group); /* cannot fail, so the message stays */
    return status;
}

far_status far_mpi_group_of(MPI_Comm comm, far_group **group)
{
    struct comm_state *state = NULL;
    far_status status = find_state(comm, &state);
    if (status != FAR_OK || !state->group)
        FAR_TRY(make_group(comm, state, status));
    *group = state->group;
    return FAR_OK;
}
