/* Requests. An operation that is still under way gets a generalized request, which the program can
 * mix with the MPI's own. Nothing completes that in the background: each call that tests or waits
 * first completes those of its requests whose operations have ended. While no such request exists,
 * the calls go straight to the MPI. */
#include "window.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/hash_table.h>

#include <sched.h>
#include <stdlib.h>

/* The longest that a wait for an operation keeps the MPI from making progress. */
#define PROGRESS_PERIOD (200 * FAR_MICROSECOND)

/* An MPI would report a generalized request's error to a communicator's handler, and not to the
 * window's. So the request succeeds, and its status has this source and the error as its tag. */
#define FAILED_SOURCE (-0x46415243)

struct request {
    far_request *operation;
    MPI_Request handle;
    MPI_Win win;
    int error;
    atomic_bool claimed; /* a thread is testing the operation, or has completed the request */
};

static far_mutex lock = FAR_MUTEX_INIT;
static far_table pending; /* by handle */
static _Atomic size_t pending_count;

/* The error of a request that the MPI has reported to this thread during the present call. */
static FAR_MPI_THREAD_LOCAL int reported_error;

/* ---- The generalized request ---- */

static int query(void *state, MPI_Status *status)
{
    const struct request *request = state;
    PMPI_Status_set_elements(status, MPI_BYTE, 0);
    PMPI_Status_set_cancelled(status, 0);
    status->MPI_SOURCE = request->error ? FAILED_SOURCE : MPI_ANY_SOURCE;
    status->MPI_TAG = request->error ? request->error : MPI_ANY_TAG;
    status->MPI_ERROR = MPI_SUCCESS;
    if (request->error)
        reported_error = request->error;
    return MPI_SUCCESS;
}

static int destroy(void *state)
{
    free(state);
    return MPI_SUCCESS;
}

static void complete(struct request *request)
{
    far_lock(&lock);
    far_table_remove(&pending, FAR_MPI_KEY(request->handle));
    pending_count = pending.count;
    far_unlock(&lock);
    (void)far_request_release(request->operation); /* fails only in a forked child */
    PMPI_Grequest_complete(request->handle);
}

static struct request *start(MPI_Win win, far_request *operation)
{
    struct request *request = malloc(sizeof *request);
    if (!request)
        return NULL;
    *request = (struct request){.operation = operation, .win = win};
    if (PMPI_Grequest_start(query, destroy, far_mpi_ignore_cancel, request, &request->handle) ==
        MPI_SUCCESS)
        return request;
    free(request);
    return NULL;
}

int far_mpi_request_make(const far_mpi_window *window, far_request *operation, MPI_Request *handle)
{
    far_mpi_progress_sometimes(); /* a wait for a request that ends soon makes none */
    if (!operation || far_request_wait(operation, 0) == FAR_OK) {
        if (operation)
            (void)far_request_release(operation); /* cannot fail after the wait has not */
        return far_mpi_make_done_request(handle);
    }
    struct request *request = start(window->handle, operation);
    if (!request) {
        (void)far_request_release(operation); /* a flush still covers it */
        return far_mpi_finish(window, FAR_FAIL_MEMORY("a request"), MPI_ERR_REQUEST);
    }
    *handle = request->handle;
    far_lock(&lock);
    far_status status = far_table_put(&pending, FAR_MPI_KEY(*handle), request);
    pending_count = pending.count;
    far_unlock(&lock);
    if (status != FAR_OK) {
        complete(request);
        FAR_MPI_NEXT(Request_free)(handle);
    }
    return far_mpi_finish(window, status, MPI_ERR_REQUEST);
}

/* ---- Completing ---- */

static struct request *find_pending(MPI_Request handle)
{
    if (!pending_count || handle == MPI_REQUEST_NULL)
        return NULL;
    far_lock(&lock);
    struct request *request = far_table_get(&pending, FAR_MPI_KEY(handle));
    far_unlock(&lock);
    return request;
}

/* Returns whether this thread has seen the operation end within `timeout`. Only one thread may test
 * or wait for a request, but several may be in MPI_Request_get_status together. */
static bool try_complete(struct request *request, uint64_t timeout)
{
    if (atomic_exchange(&request->claimed, true))
        return false;
    far_status status = far_request_wait(request->operation, timeout);
    if (status == FAR_PENDING) {
        request->claimed = false;
        return false;
    }
    const far_mpi_window *window = far_mpi_window_find(request->win);
    request->error = window ? far_mpi_finish(window, status, MPI_ERR_REQUEST)
                            : far_mpi_class_of(status, MPI_ERR_REQUEST);
    complete(request);
    return true;
}

/* Returns whether an operation among the requests is still under way. */
static bool test_operations(int count, const MPI_Request *handles)
{
    bool under_way = false;
    for (int i = 0; pending_count && handles && i < count; i++) {
        struct request *request = find_pending(handles[i]);
        under_way |= request && !try_complete(request, 0);
    }
    return under_way;
}

static void wait_for_operations(int count, const MPI_Request *handles)
{
    for (int i = 0; pending_count && handles && i < count; i++) {
        struct request *request;
        while ((request = find_pending(handles[i])) && !try_complete(request, PROGRESS_PERIOD))
            far_mpi_progress();
    }
}

/* Adds a failed operation to the result of a call that reports one request. */
static int report_one(int code)
{
    int error = reported_error;
    if (FAR_UNLIKELY(error))
        reported_error = MPI_SUCCESS;
    return code == MPI_SUCCESS ? error : code;
}

/* The same for a call that has filled in `*count` statuses. */
static int report_many(int code, const int *count, MPI_Status *statuses)
{
    if (report_one(MPI_SUCCESS) == MPI_SUCCESS)
        return code;
    for (int i = 0; statuses != MPI_STATUSES_IGNORE && i < *count; i++) {
        if (statuses[i].MPI_SOURCE == FAILED_SOURCE)
            statuses[i].MPI_ERROR = statuses[i].MPI_TAG;
        else if (code == MPI_SUCCESS)
            statuses[i].MPI_ERROR = MPI_SUCCESS;
    }
    return MPI_ERR_IN_STATUS;
}

/* ---- The calls ---- */

FAR_MPI_DEFINE(Test)(MPI_Request *request, int *flag, MPI_Status *status)
{
    test_operations(1, request);
    return report_one(FAR_MPI_NEXT(Test)(request, flag, status));
}

FAR_MPI_DEFINE(Testany)(int count, MPI_Request *requests, int *index, int *flag, MPI_Status *status)
{
    test_operations(count, requests);
    return report_one(FAR_MPI_NEXT(Testany)(count, requests, index, flag, status));
}

FAR_MPI_DEFINE(Testsome)
(int count, MPI_Request *requests, int *done, int *indices, MPI_Status *statuses)
{
    test_operations(count, requests);
    return report_many(FAR_MPI_NEXT(Testsome)(count, requests, done, indices, statuses), done,
                       statuses);
}

/* Some MPIs query the requests that are complete even if others are not. */
static int report_all(int code, const int *flag, int count, MPI_Status *statuses)
{
    if (code == MPI_SUCCESS && !*flag)
        reported_error = MPI_SUCCESS;
    return report_many(code, &count, statuses);
}

FAR_MPI_DEFINE(Testall)(int count, MPI_Request *requests, int *flag, MPI_Status *statuses)
{
    test_operations(count, requests);
    return report_all(FAR_MPI_NEXT(Testall)(count, requests, flag, statuses), flag, count,
                      statuses);
}

FAR_MPI_DEFINE(Wait)(MPI_Request *request, MPI_Status *status)
{
    wait_for_operations(1, request);
    return report_one(FAR_MPI_NEXT(Wait)(request, status));
}

FAR_MPI_DEFINE(Waitall)(int count, MPI_Request *requests, MPI_Status *statuses)
{
    wait_for_operations(count, requests);
    return report_many(FAR_MPI_NEXT(Waitall)(count, requests, statuses), &count, statuses);
}

/* This call and the next one yield, since the threads that end an operation may share the core. */
FAR_MPI_DEFINE(Waitany)(int count, MPI_Request *requests, int *index, MPI_Status *status)
{
    for (int flag = 0; test_operations(count, requests); sched_yield()) {
        int code = FAR_MPI_NEXT(Testany)(count, requests, index, &flag, status);
        if (code != MPI_SUCCESS || flag)
            return report_one(code);
    }
    return report_one(FAR_MPI_NEXT(Waitany)(count, requests, index, status));
}

FAR_MPI_DEFINE(Waitsome)
(int count, MPI_Request *requests, int *done, int *indices, MPI_Status *statuses)
{
    for (; test_operations(count, requests); sched_yield()) {
        int code = FAR_MPI_NEXT(Testsome)(count, requests, done, indices, statuses);
        if (code != MPI_SUCCESS || *done)
            return report_many(code, done, statuses);
    }
    return report_many(FAR_MPI_NEXT(Waitsome)(count, requests, done, indices, statuses), done,
                       statuses);
}

FAR_MPI_DEFINE(Request_get_status)(MPI_Request request, int *flag, MPI_Status *status)
{
    test_operations(1, &request);
    return report_one(FAR_MPI_NEXT(Request_get_status)(request, flag, status));
}

#if FAR_MPI_AT_LEAST(4, 1)
FAR_MPI_DEFINE(Request_get_status_any)
(int count, const MPI_Request *requests, int *index, int *flag, MPI_Status *status)
{
    test_operations(count, requests);
    return report_one(FAR_MPI_NEXT(Request_get_status_any)(count, requests, index, flag, status));
}

FAR_MPI_DEFINE(Request_get_status_some)
(int count, const MPI_Request *requests, int *done, int *indices, MPI_Status *statuses)
{
    test_operations(count, requests);
    return report_many(
        FAR_MPI_NEXT(Request_get_status_some)(count, requests, done, indices, statuses), done,
        statuses);
}

FAR_MPI_DEFINE(Request_get_status_all)
(int count, const MPI_Request *requests, int *flag, MPI_Status *statuses)
{
    test_operations(count, requests);
    return report_all(FAR_MPI_NEXT(Request_get_status_all)(count, requests, flag, statuses), flag,
                      count, statuses);
}
#endif

/* The operation goes on, and a flush covers it. */
FAR_MPI_DEFINE(Request_free)(MPI_Request *handle)
{
    struct request *request = handle ? find_pending(*handle) : NULL;
    if (request)
        complete(request);
    return FAR_MPI_NEXT(Request_free)(handle);
}
