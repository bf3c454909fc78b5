/* Usage: cases [NAME]
 *
 * Runs all cases, or one, and names each that has passed. These run only when they are named:
 * `fatal`, `finalize`, `huge` and `four_lockers`. The name `threaded` runs those that need
 * MPI_THREAD_MULTIPLE. */
#include "cases.h"

#include <limits.h>
#include <unistd.h>

int rank;
int ranks;
int next;
int previous;
int flavor = MPI_WIN_FLAVOR_CREATE;

struct window window_open(MPI_Comm comm, int words)
{
    int size = 0;
    MPI_Comm_size(comm, &size);
    struct window window = {.bases = calloc((size_t)size, sizeof(MPI_Aint))};
    MPI_Aint bytes = words * (MPI_Aint)sizeof(int64_t);
    MPI_Aint base = 0;
    if (flavor == MPI_WIN_FLAVOR_ALLOCATE)
        MPI_Win_allocate(bytes, 1, MPI_INFO_NULL, comm, (void *)&window.words, &window.win);
    else if (words)
        window.words = malloc((size_t)bytes);
    if (flavor == MPI_WIN_FLAVOR_CREATE)
        MPI_Win_create(window.words, bytes, 1, MPI_INFO_NULL, comm, &window.win);
    if (flavor == MPI_WIN_FLAVOR_DYNAMIC) {
        MPI_Win_create_dynamic(MPI_INFO_NULL, comm, &window.win);
        MPI_Win_attach(window.win, window.words, bytes);
        MPI_Get_address(window.words, &base);
    }
    if (words)
        memset(window.words, 0, (size_t)bytes);
    MPI_Allgather(&base, 1, MPI_AINT, window.bases, 1, MPI_AINT, comm);
    return window;
}

void window_close(struct window *window)
{
    MPI_Win_free(&window->win);
    CHECK(window->win == MPI_WIN_NULL);
    if (flavor != MPI_WIN_FLAVOR_ALLOCATE)
        free(window->words);
    free(window->bases);
}

void synchronize(const struct window *window)
{
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_lock(MPI_LOCK_SHARED, rank, 0, window->win);
    MPI_Win_sync(window->win);
    MPI_Win_unlock(rank, window->win);
}

static void fatal(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    int64_t word = 0;
    MPI_Win_fence(0, window.win);
    if (rank == 0)
        MPI_Put(&word, 1, MPI_INT64_T, next, 800, 1, MPI_INT64_T, window.win);
    window_close(&window);
}

static int free_window(MPI_Comm comm, int key, void *window, void *state)
{
    (void)comm, (void)key, (void)state;
    window_close(window);
    return MPI_SUCCESS;
}

/* Leaves one window open, which rank 0 reads while the others finalize, and has MPI_Finalize free
 * another through an attribute that is older than any window. */
static void finalize(void)
{
    static struct window freed_late;
    static struct window left_open;
    int key = 0;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, free_window, &key, NULL);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, &freed_late);
    freed_late = window_open(MPI_COMM_SELF, 1);
    left_open = window_open(MPI_COMM_WORLD, 1);
    left_open.words[0] = 77;
    synchronize(&left_open);
    if (rank != 0)
        return;
    usleep(200000);
    int64_t word = 0;
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, left_open.win);
    MPI_Get(&word, 1, MPI_INT64_T, next, 0, 1, MPI_INT64_T, left_open.win);
    MPI_Win_unlock(next, left_open.win);
    CHECK(word == 77);
}

/* Puts more elements than an int counts. The origin's untouched pages take no memory. */
static void huge(void)
{
#if MPI_VERSION >= 4
    const MPI_Count count = (MPI_Count)INT_MAX + 9;
    char *memory = calloc((size_t)count + 1, 1);
    MPI_Win win;
    MPI_Win_create_c(memory, count + 1, 1, MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    memory[count - 1] = memory[count] = (char)(rank + 1);
    MPI_Win_fence(0, win);
    if (rank == 0)
        MPI_Put_c(memory, count, MPI_CHAR, 1, 0, count, MPI_CHAR, win);
    MPI_Win_fence(0, win);
    CHECK(rank != 1 || (memory[count - 1] == 1 && memory[count] == 2));
    MPI_Win_free(&win);
    free(memory);
#else
    CHECK(!"this MPI has large counts");
#endif
}

/* Ranks 0 and 1 have locked all ranks and write to each other, while ranks 2 and 3 wait for
 * exclusive locks on them. */
static void four_lockers(void)
{
    CHECK(ranks == 4);
    struct window window = window_open(MPI_COMM_WORLD, 1);
    const int64_t one = 1;
    int target = rank < 2 ? !rank : rank - 2;
    if (rank < 2)
        MPI_Win_lock_all(0, window.win);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank < 2)
        usleep(100000); /* lets the others ask first, which only sharpens the case */
    else
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, target, 0, window.win);
    MPI_Accumulate(&one, 1, MPI_INT64_T, target, 0, 1, MPI_INT64_T, MPI_SUM, window.win);
    MPI_Win_flush(target, window.win);
    if (rank < 2)
        MPI_Win_unlock_all(window.win);
    else
        MPI_Win_unlock(target, window.win);
    synchronize(&window);
    CHECK(window.words[0] == (rank < 2 ? 2 : 0));
    window_close(&window);
}

static void run(const struct test_case *test)
{
    static const int flavors[] = {MPI_WIN_FLAVOR_CREATE, MPI_WIN_FLAVOR_ALLOCATE,
                                  MPI_WIN_FLAVOR_DYNAMIC};
    for (int i = test->every_flavor ? COUNT(flavors) - 1 : 0; i >= 0; i--) {
        flavor = flavors[i];
        test->run();
    }
    if (rank == 0)
        printf("passed %s\n", test->name);
    fflush(stdout);
}

int main(int argc, char **argv)
{
    static const struct test_case by_name[] = {
        ONCE(fatal), ONCE(finalize), ONCE(huge), ONCE(four_lockers), {0}};
    const struct test_case *lists[] = {handle_cases, operation_cases, progress_cases, by_name};
    bool threaded = argc > 1 && strcmp(argv[1], "threaded") == 0;
    int level = threaded ? MPI_THREAD_MULTIPLE : MPI_THREAD_SINGLE;
    int provided = 0;
    MPI_Init_thread(&argc, &argv, level, &provided);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    CHECK(provided == level && ranks >= 2);
    next = (rank + 1) % ranks;
    previous = (rank + ranks - 1) % ranks;
    for (const struct test_case *test = thread_cases; threaded && test->name; test++)
        run(test);
    for (int i = 0; i < COUNT(lists); i++)
        for (const struct test_case *test = lists[i]; test->name; test++)
            if (argc > 1 ? strcmp(argv[1], test->name) == 0 : lists[i] != by_name)
                run(test);
    return MPI_Finalize();
}
