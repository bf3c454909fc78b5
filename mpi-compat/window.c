/* Making and freeing windows, and attaching memory. */
#include "window.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/hash_table.h>

#include <limits.h>
#include <stdlib.h>
#include <unistd.h>

far_mpi_handles far_mpi_windows;

static far_mutex open_lock = FAR_MUTEX_INIT;
static far_dlist open_windows = {&open_windows, &open_windows};
static FAR_MPI_THREAD_LOCAL far_mpi_window *being_freed;

/* The arguments of the call that makes a window. */
struct plan {
    int flavor;
    void *base;
    MPI_Aint length;
    MPI_Aint unit;
    MPI_Info info;
    MPI_Comm comm;
};

/* What each rank tells the others once it has made its part, or has failed to. */
struct vote {
    MPI_Aint unit; /* 0 if it has failed */
    uint64_t id;   /* that of rank 0 counts */
};

static const char *flavor_name(int flavor)
{
    if (flavor == MPI_WIN_FLAVOR_CREATE)
        return "created";
    return flavor == MPI_WIN_FLAVOR_ALLOCATE ? "allocated" : "dynamic";
}

/* ---- Making ---- */

/* Frees what is left of a window whose handle is gone. */
static void destroy(far_mpi_window *window)
{
    far_lock(&open_lock);
    far_dlist_remove(&window->node);
    far_unlock(&open_lock);
    far_mpi_locks_forget(window);
    if (window->window)
        (void)far_window_release(window->window); /* fails only in a forked child */
    free((void *)window->empty);
    free(window);
}

static void undo(far_mpi_window *window)
{
    if (window->handle != MPI_WIN_NULL) {
        far_mpi_handles_remove(&far_mpi_windows, FAR_MPI_KEY(window->handle));
        FAR_MPI_NEXT(Win_free)(&window->handle);
    }
    if (window->group != MPI_GROUP_NULL)
        PMPI_Group_free(&window->group);
    destroy(window);
}

static far_status check_alignment(MPI_Info info, const void *base)
{
    char text[32] = "";
    int found = 0;
    if (info != MPI_INFO_NULL)
        PMPI_Info_get(info, "mpi_minimum_memory_alignment", sizeof text - 1, text, &found);
    uint64_t alignment = found ? strtoull(text, NULL, 10) : 0;
    if (alignment && (uintptr_t)base % alignment)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "it asks for an alignment of %" PRIu64, alignment);
    return FAR_OK;
}

/* Collective. A rank with bad arguments still takes part, and the MPI's own call reports them. */
static far_status open_memory(far_mpi_window *window, far_group *group, const struct plan *plan)
{
    size_t length = plan->length < 0 ? 0 : (size_t)plan->length;
    if (plan->flavor == MPI_WIN_FLAVOR_CREATE) {
        FAR_TRY(far_window_create(group, plan->base, length, &window->window));
    } else if (plan->flavor == MPI_WIN_FLAVOR_ALLOCATE) {
        FAR_TRY(far_window_allocate(group, length, &window->base, &window->window));
        FAR_TRY(check_alignment(plan->info, window->base));
    } else {
        FAR_TRY(far_window_create_dynamic(group, &window->window));
    }
    if (plan->length < 0 || plan->unit <= 0 || plan->unit > INT_MAX)
        return FAR_FAIL(FAR_ERR_INVALID, "its size or displacement unit is out of range");

    far_window_info info = FAR_INIT(info);
    FAR_TRY(far_window_describe(window->window, (uint32_t)window->rank, &info));
    if (info.kind == FAR_KIND_GPU)
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "accumulates cannot reach its GPU memory");
    return FAR_OK;
}

static far_status open_part(far_mpi_window *window, far_group *group, const struct plan *plan)
{
    FAR_TRY(open_memory(window, group, plan));
    FAR_TRY(far_mpi_check(PMPI_Comm_group(plan->comm, &window->group), "MPI_Comm_group"));
    MPI_Win handle = MPI_WIN_NULL;
    FAR_TRY(far_mpi_make_local_window(plan->info, &handle));
    window->handle = handle;
    return far_mpi_handles_put(&far_mpi_windows, FAR_MPI_KEY(handle), window);
}

/* Collective. Succeeds if every rank has its part. */
static far_status open_all_parts(far_mpi_window *window, far_group *group, const struct plan *plan,
                                 struct vote *votes)
{
    far_error opened;
    far_error_keep(&opened, open_part(window, group, plan));
    struct vote own = {opened.status == FAR_OK ? plan->unit : 0,
                       far_hash_number(far_hash_number(far_now()) + (uint64_t)getpid())};
    FAR_TRY(far_mpi_check(
        PMPI_Allgather(&own, sizeof own, MPI_BYTE, votes, sizeof own, MPI_BYTE, plan->comm),
        "MPI_Allgather"));
    FAR_TRY(far_error_raise(&opened));
    for (int rank = 0; rank < window->size; rank++) {
        if (!votes[rank].unit)
            return FAR_FAIL(FAR_ERR_PEER_LOST, "farcopy cannot carry the part of rank %d", rank);
        window->targets[rank].unit = votes[rank].unit;
    }
    window->id = votes[0].id;
    return FAR_OK;
}

static void publish(far_mpi_window *window)
{
    far_lock(&open_lock);
    far_dlist_append(&open_windows, &window->node);
    far_unlock(&open_lock);
    window->counting = far_log_enabled(FAR_LOG_INFO);
    far_log(FAR_LOG_INFO,
            "MPI window %016" PRIx64 ", rank %d of %d: %s on farcopy, with %lld bytes", window->id,
            window->rank, window->size, flavor_name(window->flavor), (long long)window->length);
}

/* Collective. Returns null on all ranks if it fails, and far_last_error says why. */
static far_mpi_window *create(const struct plan *plan)
{
    far_group *group = NULL;
    if (far_mpi_group_of(plan->comm, &group) != FAR_OK)
        return NULL;
    int size = 0;
    PMPI_Comm_size(plan->comm, &size);
    far_mpi_window *window = calloc(1, sizeof *window + (size_t)size * sizeof *window->targets);
    struct vote *votes = calloc((size_t)size, sizeof *votes);
    if (!window || !votes) {
        /* The other ranks are in a collective call that this one has no memory to join. */
        far_log(FAR_LOG_ERROR, "out of memory for an MPI window");
        far_log_flush();
        PMPI_Abort(plan->comm, MPI_ERR_NO_MEM);
        abort();
    }
    window->handle = MPI_WIN_NULL;
    window->group = MPI_GROUP_NULL;
    window->size = size;
    window->base = plan->base;
    window->length = plan->length;
    window->unit = (int)plan->unit;
    window->flavor = plan->flavor;
    far_dlist_init(&window->node);
    PMPI_Comm_rank(plan->comm, &window->rank);
    int level = MPI_THREAD_SINGLE;
    PMPI_Query_thread(&level);
    window->threaded = level == MPI_THREAD_MULTIPLE;

    far_error opened;
    far_error_keep(&opened, open_all_parts(window, group, plan, votes));
    free(votes);
    if (opened.status != FAR_OK) {
        undo(window);
        (void)far_error_raise(&opened); /* restores the message */
        return NULL;
    }
    publish(window);
    return window;
}

/* Collective. Returns false on all ranks if the window is left to the MPI. `base` may be null. */
static bool carry(struct plan plan, void *base, MPI_Win *handle)
{
    int inter = 1;
    if (plan.comm == MPI_COMM_NULL || !handle ||
        PMPI_Comm_test_inter(plan.comm, &inter) != MPI_SUCCESS || inter)
        return false;
    far_mpi_window *window = create(&plan);
    if (!window) {
        far_log(FAR_LOG_WARN, "an MPI window is left to the MPI: %s", far_last_error());
        return false;
    }
    if (base)
        *(void **)base = window->base;
    *handle = window->handle;
    return true;
}

#define DEFINE_CONSTRUCTORS(suffix, unit_type)                                                     \
    FAR_MPI_DEFINE(Win_create##suffix)                                                             \
    (void *base, MPI_Aint size, unit_type unit, MPI_Info info, MPI_Comm comm, MPI_Win *win)        \
    {                                                                                              \
        if (carry((struct plan){MPI_WIN_FLAVOR_CREATE, base, size, unit, info, comm}, NULL, win))  \
            return MPI_SUCCESS;                                                                    \
        return FAR_MPI_NEXT(Win_create##suffix)(base, size, unit, info, comm, win);                \
    }                                                                                              \
                                                                                                   \
    FAR_MPI_DEFINE(Win_allocate##suffix)                                                           \
    (MPI_Aint size, unit_type unit, MPI_Info info, MPI_Comm comm, void *base, MPI_Win *win)        \
    {                                                                                              \
        if (carry((struct plan){MPI_WIN_FLAVOR_ALLOCATE, NULL, size, unit, info, comm}, base,      \
                  win))                                                                            \
            return MPI_SUCCESS;                                                                    \
        return FAR_MPI_NEXT(Win_allocate##suffix)(size, unit, info, comm, base, win);              \
    }

DEFINE_CONSTRUCTORS(, int)
#if FAR_MPI_AT_LEAST(4, 0)
DEFINE_CONSTRUCTORS(_c, MPI_Aint)
#endif

FAR_MPI_DEFINE(Win_create_dynamic)(MPI_Info info, MPI_Comm comm, MPI_Win *win)
{
    if (carry((struct plan){MPI_WIN_FLAVOR_DYNAMIC, MPI_BOTTOM, 0, 1, info, comm}, NULL, win))
        return MPI_SUCCESS;
    return FAR_MPI_NEXT(Win_create_dynamic)(info, comm, win);
}

/* ---- Freeing ---- */

far_mpi_window *far_mpi_window_find_for_query(MPI_Win handle)
{
    return being_freed && being_freed->handle == handle ? being_freed : far_mpi_window_find(handle);
}

static void log_end(const far_mpi_window *window)
{
    far_log(FAR_LOG_INFO,
            "MPI window %016" PRIx64 ", rank %d: farcopy carried %" PRIu64 " operations",
            window->id, window->rank, window->operations);
}

FAR_MPI_DEFINE(Win_free)(MPI_Win *win)
{
    FAR_MPI_FIND_OR_PASS(win ? *win : MPI_WIN_NULL, Win_free, win);
    int fenced = far_mpi_finish(window, far_window_fence(window->window), MPI_ERR_RMA_SYNC);

    /* Another thread may be given the same handle as soon as the MPI has freed it. */
    far_mpi_handles_remove(&far_mpi_windows, FAR_MPI_KEY(window->handle));
    far_mpi_window *outer = being_freed;
    being_freed = window;
    int freed = FAR_MPI_NEXT(Win_free)(win);
    being_freed = outer;
    *win = MPI_WIN_NULL; /* even if an attribute's callback has failed: the other ranks have left */

    log_end(window);
    PMPI_Group_free(&window->group);
    destroy(window);
    return fenced != MPI_SUCCESS ? fenced : freed;
}

static int compare_ids(const void *a, const void *b)
{
    uint64_t first = (*(far_mpi_window *const *)a)->id;
    uint64_t second = (*(far_mpi_window *const *)b)->id;
    return (first > second) - (first < second);
}

/* Other ranks may still use the windows that the program has left open. All ranks fence them in the
 * order of their ids, so that no two wait for each other in different windows. */
static far_status fence_open_windows(void)
{
    far_mpi_window **windows = NULL;
    size_t count = 0;
    size_t capacity = 0;
    far_status status = FAR_OK;
    FAR_DLIST_EACH (node, &open_windows)
        if ((status = FAR_RESERVE(windows, capacity, count + 1)) == FAR_OK)
            windows[count++] = FAR_CONTAINER(node, far_mpi_window, node);
    if (count)
        qsort((void *)windows, count, sizeof(far_mpi_window *), compare_ids);
    for (size_t i = 0; status == FAR_OK && i < count; i++)
        status = far_window_fence(windows[i]->window);
    free((void *)windows);
    return status;
}

/* The MPI goes first, since the attribute callbacks that it runs may still use and free windows. */
FAR_MPI_DEFINE(Finalize)(void)
{
    int code = FAR_MPI_NEXT(Finalize)();
    far_mpi_runtime_detach();
    if (fence_open_windows() != FAR_OK)
        far_log(FAR_LOG_WARN, "an MPI window was open at MPI_Finalize: %s", far_last_error());
    FAR_DLIST_EACH (node, &open_windows) {
        far_mpi_window *window = FAR_CONTAINER(node, far_mpi_window, node);
        far_mpi_handles_remove(&far_mpi_windows, FAR_MPI_KEY(window->handle));
        log_end(window);
        destroy(window);
    }
    far_mpi_runtime_stop();
    return code;
}

/* ---- Dynamic windows ---- */

static int check_dynamic(const far_mpi_window *window)
{
    if (window->flavor != MPI_WIN_FLAVOR_DYNAMIC)
        return far_mpi_raise(window, MPI_ERR_RMA_FLAVOR, "it is not a dynamic window");
    return MPI_SUCCESS;
}

static far_status attach_empty(far_mpi_window *window, const void *base)
{
    far_lock(&window->empty_lock);
    far_status status = FAR_RESERVE(window->empty, window->empty_capacity, window->empty_count + 1);
    if (status == FAR_OK)
        window->empty[window->empty_count++] = base;
    far_unlock(&window->empty_lock);
    return status;
}

static bool detach_empty(far_mpi_window *window, const void *base)
{
    far_lock(&window->empty_lock);
    size_t at = window->empty_count;
    while (at && window->empty[at - 1] != base)
        at--;
    if (at)
        window->empty[at - 1] = window->empty[--window->empty_count];
    far_unlock(&window->empty_lock);
    return at != 0;
}

FAR_MPI_DEFINE(Win_attach)(MPI_Win win, void *base, MPI_Aint size)
{
    FAR_MPI_FIND_OR_PASS(win, Win_attach, win, base, size);
    FAR_MPI_TRY(check_dynamic(window));
    if (size < 0)
        return far_mpi_raise(window, MPI_ERR_SIZE, "the size to attach is negative");
    if ((size ? far_window_attach(window->window, base, (size_t)size)
              : attach_empty(window, base)) != FAR_OK)
        return far_mpi_raise(window, MPI_ERR_RMA_ATTACH, "%s", far_last_error());
    return MPI_SUCCESS;
}

FAR_MPI_DEFINE(Win_detach)(MPI_Win win, const void *base)
{
    FAR_MPI_FIND_OR_PASS(win, Win_detach, win, base);
    FAR_MPI_TRY(check_dynamic(window));
    if (!detach_empty(window, base) && far_window_detach(window->window, (void *)base) != FAR_OK)
        return far_mpi_raise(window, MPI_ERR_BASE, "%s", far_last_error());
    return MPI_SUCCESS;
}
