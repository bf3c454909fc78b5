/* Making windows, and what a program can do with the handle. */
#include "cases.h"

static void *attribute(MPI_Win win, int key)
{
    void *value = NULL;
    int found = 0;
    MPI_Win_get_attr(win, key, (void *)&value, &found);
    CHECK(found);
    return value;
}

static int deletions;

static int check_size_when_deleted(MPI_Win win, int key, void *size, void *state)
{
    (void)key, (void)state;
    CHECK(*(MPI_Aint *)attribute(win, MPI_WIN_SIZE) == *(MPI_Aint *)size);
    deletions++;
    return MPI_SUCCESS;
}

static void attributes(void)
{
    struct window window = window_open(MPI_COMM_WORLD, rank + 1);
    bool dynamic = flavor == MPI_WIN_FLAVOR_DYNAMIC;
    MPI_Aint size = dynamic ? 0 : 8 * (rank + 1);
    MPI_Win win = MPI_Win_f2c(MPI_Win_c2f(window.win));
    CHECK(win == window.win);
    CHECK(attribute(win, MPI_WIN_BASE) == (dynamic ? MPI_BOTTOM : window.words));
    CHECK(*(MPI_Aint *)attribute(win, MPI_WIN_SIZE) == size);
    CHECK(*(int *)attribute(win, MPI_WIN_DISP_UNIT) == 1);
    CHECK(*(int *)attribute(win, MPI_WIN_CREATE_FLAVOR) == flavor);
    CHECK(*(int *)attribute(win, MPI_WIN_MODEL) == MPI_WIN_UNIFIED);

    int key = 0;
    MPI_Win_create_keyval(MPI_WIN_NULL_COPY_FN, check_size_when_deleted, &key, NULL);
    MPI_Win_set_attr(win, key, &size);
    CHECK(attribute(win, key) == &size);
    deletions = 0;
    window_close(&window);
    CHECK(deletions == 1);
    MPI_Win_free_keyval(&key);
}

static void name_and_info(void)
{
    MPI_Info info;
    MPI_Info_create(&info);
    MPI_Info_set(info, "no_locks", "true");
    MPI_Info_set(info, "mpi_minimum_memory_alignment", "64");
    void *base = NULL;
    MPI_Win win;
    MPI_Win_allocate(8, 1, info, MPI_COMM_WORLD, (void *)&base, &win);
    CHECK((uintptr_t)base % 64 == 0);
    MPI_Win_set_info(win, info);
    MPI_Info_free(&info);
    MPI_Win_get_info(win, &info);
    MPI_Info_free(&info);

    char name[MPI_MAX_OBJECT_NAME];
    int length = 0;
    MPI_Win_set_name(win, "halo");
    MPI_Win_get_name(win, name, &length);
    CHECK(strcmp(name, "halo") == 0);
    MPI_Win_free(&win);
}

static void a_window_outlives_its_communicator(void)
{
    MPI_Comm reversed;
    MPI_Group wanted;
    MPI_Group group;
    MPI_Comm_split(MPI_COMM_WORLD, 0, -rank, &reversed);
    struct window window = window_open(reversed, 1);
    MPI_Comm_group(reversed, &wanted);
    MPI_Comm_free(&reversed);

    for (int i = 0; i < 2; i++) {
        int relation = 0;
        MPI_Win_get_group(window.win, &group);
        MPI_Group_compare(group, wanted, &relation);
        CHECK(relation == MPI_IDENT);
        MPI_Group_free(&group);
    }
    int64_t word = rank + 1;
    int target = ranks - 1 - next;
    MPI_Win_fence(0, window.win);
    MPI_Put(&word, 1, MPI_INT64_T, target, at(&window, target, 0), 1, MPI_INT64_T, window.win);
    MPI_Win_fence(0, window.win);
    CHECK(window.words[0] == previous + 1);
    MPI_Group_free(&wanted);
    window_close(&window);
}

static void each_rank_has_its_own_unit(void)
{
    int32_t memory[64] = {0};
    MPI_Win win;
    MPI_Win_create(memory, sizeof memory, 4 * (rank + 1), MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    int32_t value = 5;
    MPI_Win_fence(0, win);
    MPI_Put(&value, 1, MPI_INT32_T, next, 3, 1, MPI_INT32_T, win);
    MPI_Win_fence(0, win);
    for (int i = 0; i < COUNT(memory); i++)
        CHECK(memory[i] == (i == 3 * (rank + 1) ? 5 : 0));
    MPI_Win_free(&win);
}

static void ranks_without_memory(void)
{
    struct window empty = window_open(MPI_COMM_WORLD, 0);
    struct window window = window_open(MPI_COMM_WORLD, rank == 0);
    int64_t one = 1;
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, next, 0, empty.win);
    MPI_Put(NULL, 0, MPI_INT, next, 0, 0, MPI_INT, empty.win);
    MPI_Win_flush(next, empty.win);
    MPI_Win_unlock(next, empty.win);
    MPI_Win_fence(0, window.win);
    MPI_Accumulate(&one, 1, MPI_INT64_T, 0, at(&window, 0, 0), 1, MPI_INT64_T, MPI_SUM, window.win);
    MPI_Win_fence(0, window.win);
    CHECK(rank != 0 || window.words[0] == ranks);
    if (flavor == MPI_WIN_FLAVOR_DYNAMIC)
        MPI_Win_detach(empty.win, empty.words);
    window_close(&window);
    window_close(&empty);
}

static void a_shared_window_stays_shared(void)
{
    int64_t *own = NULL;
    int64_t *other = NULL;
    int64_t word = rank + 1;
    MPI_Aint size = 0;
    int unit = 0;
    MPI_Win win;
    MPI_Win_allocate_shared(8, 8, MPI_INFO_NULL, MPI_COMM_WORLD, (void *)&own, &win);
    MPI_Win_shared_query(win, next, &size, &unit, (void *)&other);
    MPI_Win_fence(0, win);
    MPI_Put(&word, 1, MPI_INT64_T, next, 0, 1, MPI_INT64_T, win);
    MPI_Win_fence(0, win);
    CHECK(size == 8 && *own == previous + 1 && *other == word);
    CHECK(*(int *)attribute(win, MPI_WIN_CREATE_FLAVOR) == MPI_WIN_FLAVOR_SHARED);
    MPI_Win_free(&win);
}

static void many_windows(void)
{
    struct window windows[100];
    for (int i = 0; i < COUNT(windows); i++)
        windows[i] = window_open(MPI_COMM_WORLD, 1);
    for (int i = 0; i < COUNT(windows); i++) {
        int64_t word = i;
        MPI_Win_fence(0, windows[i].win);
        MPI_Put(&word, 1, MPI_INT64_T, next, at(&windows[i], next, 0), 1, MPI_INT64_T,
                windows[i].win);
        MPI_Win_fence(0, windows[i].win);
        CHECK(windows[i].words[0] == i);
        window_close(&windows[i]);
    }
}

/* ---- Errors ---- */

static MPI_Win handled_window;
static int handled_class;

static void note_error(MPI_Win *win, int *code, ...)
{
    handled_window = *win;
    MPI_Error_class(*code, &handled_class);
}

static void note_errors_of(MPI_Win win)
{
    MPI_Errhandler handler;
    MPI_Win_create_errhandler(note_error, &handler);
    MPI_Win_set_errhandler(win, handler);
    MPI_Errhandler_free(&handler);
}

#define REFUSED(class, call)                                                                       \
    (handled_class = 0, CHECK((call) == (class)),                                                  \
     CHECK(handled_class == (class) && handled_window == win))

static void sum_nothing(void *in, void *out, int *count, MPI_Datatype *type)
{
    (void)in, (void)out, (void)count, (void)type;
}

static void bad_operations_go_to_the_handler(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 2);
    MPI_Win win = window.win;
    MPI_Aint base = at(&window, next, 0);
    int64_t data[4] = {1, 1, 1, 1};
    MPI_Op own_op;
    MPI_Datatype mixed;
    MPI_Op_create(sum_nothing, 1, &own_op);
    MPI_Type_create_struct(2, (int[]){1, 1}, (MPI_Aint[]){0, 4},
                           (MPI_Datatype[]){MPI_INT, MPI_FLOAT}, &mixed);
    MPI_Type_commit(&mixed);
    note_errors_of(win);

    REFUSED(MPI_ERR_RMA_SYNC, MPI_Put(data, 1, MPI_INT, next, base, 1, MPI_INT, win));
    MPI_Win_lock_all(0, win);
    REFUSED(MPI_ERR_RANK, MPI_Put(data, 1, MPI_INT, ranks, base, 1, MPI_INT, win));
    REFUSED(MPI_ERR_COUNT, MPI_Put(data, -1, MPI_INT, next, base, 1, MPI_INT, win));
    REFUSED(MPI_ERR_TYPE, MPI_Put(data, 1, MPI_DATATYPE_NULL, next, base, 1, MPI_INT, win));
    REFUSED(MPI_ERR_TRUNCATE, MPI_Put(data, 2, MPI_INT, next, base, 1, MPI_INT, win));
    REFUSED(MPI_ERR_TRUNCATE, MPI_Get(data, 1, MPI_INT, next, base, 2, MPI_INT, win));
    REFUSED(MPI_ERR_RMA_RANGE, MPI_Put(data, 5, MPI_INT, next, base, 5, MPI_INT, win));
    REFUSED(MPI_ERR_BUFFER, MPI_Put(NULL, 1, MPI_INT, next, base, 1, MPI_INT, win));
    REFUSED(MPI_ERR_OP, MPI_Accumulate(data, 1, MPI_INT, next, base, 1, MPI_INT, own_op, win));
    REFUSED(MPI_ERR_OP, MPI_Accumulate(data, 1, MPI_FLOAT, next, base, 1, MPI_FLOAT, MPI_BOR, win));
    REFUSED(MPI_ERR_TYPE, MPI_Accumulate(data, 1, MPI_INT, next, base, 1, MPI_FLOAT, MPI_SUM, win));
    REFUSED(MPI_ERR_TYPE, MPI_Accumulate(data, 1, mixed, next, base, 1, mixed, MPI_SUM, win));
    REFUSED(MPI_ERR_TYPE, MPI_Fetch_and_op(data, data + 1, mixed, next, base, MPI_SUM, win));
    if (flavor == MPI_WIN_FLAVOR_DYNAMIC) {
        REFUSED(MPI_ERR_RMA_ATTACH, MPI_Win_attach(win, window.words + 1, 8));
        REFUSED(MPI_ERR_BASE, MPI_Win_detach(win, data));
    } else {
        REFUSED(MPI_ERR_DISP, MPI_Put(data, 1, MPI_INT, next, -4, 1, MPI_INT, win));
        REFUSED(MPI_ERR_RMA_FLAVOR, MPI_Win_attach(win, data, 8));
    }

    /* None of that has moved a byte, or has harmed the window. */
    CHECK(MPI_Put(data, 1, MPI_INT64_T, next, base + 8, 1, MPI_INT64_T, win) == MPI_SUCCESS);
    CHECK(MPI_Win_unlock_all(win) == MPI_SUCCESS);
    synchronize(&window);
    CHECK(window.words[0] == 0 && window.words[1] == 1);
    MPI_Type_free(&mixed);
    MPI_Op_free(&own_op);
    window_close(&window);
}

static void bad_epochs_go_to_the_handler(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    MPI_Win win = window.win;
    note_errors_of(win);
    REFUSED(MPI_ERR_RMA_SYNC, MPI_Win_unlock(next, win));
    REFUSED(MPI_ERR_RMA_SYNC, MPI_Win_unlock_all(win));
    REFUSED(MPI_ERR_RMA_SYNC, MPI_Win_complete(win));
    REFUSED(MPI_ERR_RMA_SYNC, MPI_Win_wait(win));
    REFUSED(MPI_ERR_LOCKTYPE, MPI_Win_lock(-5, next, 0, win));
    REFUSED(MPI_ERR_RANK, MPI_Win_lock(MPI_LOCK_SHARED, ranks, 0, win));
    REFUSED(MPI_ERR_GROUP, MPI_Win_post(MPI_GROUP_NULL, 0, win));
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
    REFUSED(MPI_ERR_RMA_SYNC, MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win));
    REFUSED(MPI_ERR_RMA_SYNC, MPI_Win_lock_all(0, win));
    CHECK(MPI_Win_unlock(next, win) == MPI_SUCCESS);
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, rank, 0, win);
    REFUSED(MPI_ERR_RMA_SYNC, MPI_Win_lock_all(0, win));
    CHECK(MPI_Win_unlock(rank, win) == MPI_SUCCESS);
    window_close(&window);
}

static void bad_windows_go_to_the_communicator(void)
{
    MPI_Comm comm;
    MPI_Win win;
    int64_t word = 0;
    MPI_Comm_dup(MPI_COMM_WORLD, &comm);
    MPI_Comm_set_errhandler(comm, MPI_ERRORS_RETURN);
    CHECK(MPI_Win_create(&word, -8, 1, MPI_INFO_NULL, comm, &win) != MPI_SUCCESS);
    CHECK(MPI_Win_create(&word, 8, 0, MPI_INFO_NULL, comm, &win) != MPI_SUCCESS);
    CHECK(MPI_Win_create(&word, 8, 1, MPI_INFO_NULL, comm, &win) == MPI_SUCCESS);
    MPI_Win_free(&win);
    MPI_Comm_free(&comm);
}

const struct test_case handle_cases[] = {
    EVERY_FLAVOR(attributes),
    ONCE(name_and_info),
    EVERY_FLAVOR(a_window_outlives_its_communicator),
    ONCE(each_rank_has_its_own_unit),
    EVERY_FLAVOR(ranks_without_memory),
    ONCE(a_shared_window_stays_shared),
    ONCE(many_windows),
    EVERY_FLAVOR(bad_operations_go_to_the_handler),
    EVERY_FLAVOR(bad_epochs_go_to_the_handler),
    ONCE(bad_windows_go_to_the_communicator),
    {0},
};
