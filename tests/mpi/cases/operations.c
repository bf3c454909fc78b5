/* Operations, epochs and requests. */
#include "cases.h"

#include <sys/resource.h>

static void datatypes_freed_while_in_use(void)
{
    enum { ROWS = 5000 };
    struct window window = window_open(MPI_COMM_WORLD, 3 * ROWS);
    int64_t *sent = calloc(ROWS, sizeof *sent);
    int64_t *got = calloc(3 * ROWS, sizeof *got);
    for (int i = 0; i < ROWS; i++)
        sent[i] = window.words[3 * i + 2] = i + 1;
    MPI_Win_fence(0, window.win);
    for (int column = 0; column < 3; column++) {
        MPI_Datatype type;
        MPI_Aint target = at(&window, next, column);
        MPI_Type_vector(ROWS, 1, 3, MPI_INT64_T, &type);
        MPI_Type_commit(&type);
        if (column == 0)
            MPI_Put(sent, ROWS, MPI_INT64_T, next, target, 1, type, window.win);
        else if (column == 1)
            MPI_Accumulate(sent, ROWS, MPI_INT64_T, next, target, 1, type, MPI_SUM, window.win);
        else
            MPI_Get(got, 1, type, next, target, 1, type, window.win);
        MPI_Type_free(&type);
    }
    MPI_Win_fence(0, window.win);
    for (int i = 0; i < 3 * ROWS; i++)
        CHECK(window.words[i] == i / 3 + 1 && got[i] == (i % 3 ? 0 : i / 3 + 1));
    free(sent);
    free(got);
    window_close(&window);
}

/* Each operation covers three adjacent ranges, as the three blocks of a datatype or as one. */
static void cross_ranges(int each, bool in_blocks)
{
    int words = 3 * each;
    int64_t *own = calloc((size_t)words, sizeof *own);
    int64_t *sent = calloc((size_t)words, sizeof *sent);
    int64_t *got = calloc((size_t)words, sizeof *got);
    for (int i = 0; i < words; i++)
        sent[i] = i + 1;
    MPI_Datatype blocks;
    MPI_Type_create_indexed_block(3, each, (int[]){0, each, 2 * each}, MPI_INT64_T, &blocks);
    MPI_Type_commit(&blocks);
    MPI_Datatype type = in_blocks ? blocks : MPI_INT64_T;
    int count = in_blocks ? 1 : words;
    MPI_Win win;
    MPI_Aint base;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    for (int i = 0; i < words; i += each)
        MPI_Win_attach(win, own + i, each * (MPI_Aint)sizeof *own);
    MPI_Get_address(own, &base);
    MPI_Sendrecv_replace(&base, 1, MPI_AINT, previous, 0, next, 0, MPI_COMM_WORLD,
                         MPI_STATUS_IGNORE);

    MPI_Win_fence(0, win);
    MPI_Put(sent, words, MPI_INT64_T, next, base, count, type, win);
    MPI_Win_fence(MPI_MODE_NOSUCCEED, win);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, win);
    MPI_Accumulate(sent, words, MPI_INT64_T, next, base, count, type, MPI_SUM, win);
    MPI_Get_accumulate(sent, words, MPI_INT64_T, got, words, MPI_INT64_T, next, base, count, type,
                       MPI_SUM, win);
    MPI_Win_unlock(next, win);
    for (int i = 0; i < words; i++)
        CHECK(got[i] == 2 * sent[i]);
    MPI_Request request;
    MPI_Win_lock_all(0, win);
    MPI_Rget(got, words, MPI_INT64_T, next, base, count, type, win, &request);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    for (int i = 0; i < words; i++)
        CHECK(got[i] == 3 * sent[i]);
    MPI_Win_unlock_all(win);

    /* With a hole in the middle, nothing moves. */
    MPI_Barrier(MPI_COMM_WORLD);
    MPI_Win_detach(win, own + each);
    MPI_Win_set_errhandler(win, MPI_ERRORS_RETURN);
    MPI_Win_fence(0, win);
    CHECK(MPI_Put(sent, words, MPI_INT64_T, next, base, count, type, win) == MPI_ERR_RMA_RANGE);
    CHECK(MPI_Get(sent, words, MPI_INT64_T, next, base, count, type, win) == MPI_ERR_RMA_RANGE);
    CHECK(MPI_Accumulate(sent, words, MPI_INT64_T, next, base, count, type, MPI_SUM, win) ==
          MPI_ERR_RMA_RANGE);
    CHECK(MPI_Win_free(&win) == MPI_SUCCESS);
    for (int i = 0; i < words; i++)
        CHECK(sent[i] == i + 1 && own[i] == 3 * sent[i]);
    MPI_Type_free(&blocks);
    free(own);
    free(sent);
    free(got);
}

static void operations_cross_adjacent_ranges(void)
{
    for (int each = 1; each <= 10000; each *= 100) {
        cross_ranges(each, true);
        cross_ranges(each, false);
    }
}

/* Both sides name whole addresses, and the target's lie in two attached ranges. */
static void absolute_addresses(void)
{
    static int64_t first;
    int64_t second = 0;
    static int64_t seven = 7;
    int64_t eight = 8;
    MPI_Aint own[2];
    MPI_Aint places[2][2];
    MPI_Datatype types[2];
    MPI_Win win;
    first = 0;
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &win);
    MPI_Win_attach(win, &first, 8);
    MPI_Win_attach(win, &second, 8);
    MPI_Get_address(&first, &own[0]);
    MPI_Get_address(&second, &own[1]);
    MPI_Get_address(&eight, &places[0][0]);
    MPI_Get_address(&seven, &places[0][1]);
    MPI_Sendrecv(own, 2, MPI_AINT, previous, 0, places[1], 2, MPI_AINT, next, 0, MPI_COMM_WORLD,
                 MPI_STATUS_IGNORE);
    for (int i = 0; i < 2; i++) {
        MPI_Type_create_hindexed_block(2, 1, places[i], MPI_INT64_T, &types[i]);
        MPI_Type_commit(&types[i]);
    }
    MPI_Win_fence(0, win);
    MPI_Put(MPI_BOTTOM, 1, types[0], next, 0, 1, types[1], win);
    MPI_Win_fence(0, win);
    MPI_Accumulate(MPI_BOTTOM, 1, types[0], next, 0, 1, types[1], MPI_SUM, win);
    MPI_Win_fence(0, win);
    CHECK(first == 16 && second == 14);
    MPI_Win_fence(0, win);
    MPI_Get_accumulate(NULL, 0, MPI_DATATYPE_NULL, MPI_BOTTOM, 1, types[0], next, 0, 1, types[1],
                       MPI_NO_OP, win);
    MPI_Win_fence(0, win);
    CHECK(eight == 16 && seven == 14);
    for (int i = 0; i < 2; i++)
        MPI_Type_free(&types[i]);
    MPI_Win_detach(win, &first);
    MPI_Win_detach(win, &second);
    MPI_Win_free(&win);
}

static long peak_kib(void)
{
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_maxrss;
}

/* The buffer that receives is far longer than the data, so the test needs no such memory. */
static void a_long_array_of_structs_takes_no_memory(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 3);
    MPI_Datatype types[3];
    MPI_Type_create_struct(2, (int[]){1, 2}, (MPI_Aint[]){0, 16},
                           (MPI_Datatype[]){MPI_INT64_T, MPI_INT64_T}, &types[0]);
    MPI_Type_contiguous(10000000, types[0], &types[1]);
    MPI_Type_dup(types[1], &types[2]);
    MPI_Type_commit(&types[2]);
    int64_t got[4] = {0};
    for (int i = 0; i < 3; i++)
        window.words[i] = i + 1;
    long before = peak_kib();
    MPI_Win_fence(0, window.win);
    MPI_Get(got, 1, types[2], next, 0, 3, MPI_INT64_T, window.win);
    MPI_Win_fence(0, window.win);
    CHECK(got[0] == 1 && got[1] == 0 && got[2] == 2 && got[3] == 3);
    CHECK(peak_kib() - before < 50000);
    for (int i = 0; i < COUNT(types); i++)
        MPI_Type_free(&types[i]);
    window_close(&window);
}

static void get_accumulate_with_a_short_origin(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 3);
    const int64_t tens[2] = {10, 10};
    for (int i = 0; i < 3; i++)
        window.words[i] = i + 1;
    MPI_Win_fence(0, window.win);
    for (int count = 0; count <= 2; count += 2) {
        int64_t got[4] = {0};
        MPI_Get_accumulate(tens, count, MPI_INT64_T, got, 4, MPI_INT64_T, next,
                           at(&window, next, 0), 3, MPI_INT64_T, MPI_SUM, window.win);
        MPI_Win_fence(0, window.win);
        CHECK(got[0] == 1 && got[1] == 2 && got[2] == 3 && got[3] == 0);
    }
    CHECK(window.words[0] == 11 && window.words[1] == 12 && window.words[2] == 3);
    window_close(&window);
}

static void the_null_process(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    MPI_Win win = window.win;
    int one = 1;
    int result = 9;
    MPI_Request requests[2];
    MPI_Win_lock(MPI_LOCK_EXCLUSIVE, MPI_PROC_NULL, 0, win);
    MPI_Rput(&one, 1, MPI_INT, MPI_PROC_NULL, 0, 1, MPI_INT, win, &requests[0]);
    MPI_Rget_accumulate(&one, 1, MPI_INT, &result, 1, MPI_INT, MPI_PROC_NULL, 0, 1, MPI_INT,
                        MPI_SUM, win, &requests[1]);
    MPI_Fetch_and_op(&one, &result, MPI_INT, MPI_PROC_NULL, 0, MPI_SUM, win);
    MPI_Compare_and_swap(&one, &one, &result, MPI_INT, MPI_PROC_NULL, 0, win);
    for (int i = 0; i < 2; i++) {
        CHECK(requests[i] != MPI_REQUEST_NULL);
        MPI_Wait(&requests[i], MPI_STATUS_IGNORE);
    }
    MPI_Win_flush(MPI_PROC_NULL, win);
    MPI_Win_flush_local(MPI_PROC_NULL, win);
    MPI_Win_unlock(MPI_PROC_NULL, win);
    CHECK(result == 9);
    window_close(&window);
}

static void accumulates_keep_their_order(void)
{
    enum { ROUNDS = 200 };
    struct window window = window_open(MPI_COMM_WORLD, 1);
    MPI_Aint target = at(&window, next, 0);
    static const int64_t three = 3;
    int64_t values[ROUNDS];
    int64_t seen[ROUNDS];
    MPI_Win_lock_all(0, window.win);
    for (int i = 0; i < ROUNDS; i++) {
        values[i] = i;
        MPI_Accumulate(&values[i], 1, MPI_INT64_T, next, target, 1, MPI_INT64_T, MPI_REPLACE,
                       window.win);
        MPI_Accumulate(&three, 1, MPI_INT64_T, next, target, 1, MPI_INT64_T, MPI_PROD, window.win);
        if (i % 8)
            MPI_Get_accumulate(NULL, 0, MPI_INT64_T, &seen[i], 1, MPI_INT64_T, next, target, 1,
                               MPI_INT64_T, MPI_NO_OP, window.win);
        else
            MPI_Fetch_and_op(NULL, &seen[i], MPI_INT64_T, next, target, MPI_NO_OP, window.win);
    }
    MPI_Win_unlock_all(window.win);
    for (int i = 0; i < ROUNDS; i++)
        CHECK(seen[i] == 3 * i);
    window_close(&window);
}

static void atomics_need_no_alignment(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 2);
    MPI_Aint target = at(&window, next, 0) + 5;
    int64_t values[] = {40, 80, 99};
    int64_t results[2] = {0};
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.win);
    MPI_Accumulate(values, 1, MPI_INT64_T, next, target, 1, MPI_INT64_T, MPI_SUM, window.win);
    MPI_Fetch_and_op(values, &results[0], MPI_INT64_T, next, target, MPI_SUM, window.win);
    MPI_Compare_and_swap(&values[2], &values[1], &results[1], MPI_INT64_T, next, target,
                         window.win);
    MPI_Win_unlock(next, window.win);
    synchronize(&window);
    CHECK(results[0] == 40 && results[1] == 80);
    CHECK(memcmp((char *)window.words + 5, &values[2], 8) == 0);
    window_close(&window);
}

/* Writers add one to two words in turn, and readers under MPI_Win_lock_all never see them differ.
 */
static void locks_exclude(void)
{
    enum { ROUNDS = 40 };
    struct window window = window_open(MPI_COMM_WORLD, 2);
    MPI_Win win = window.win;
    for (int i = 0; i < ROUNDS; i++) {
        int64_t words[2];
        MPI_Win_lock(MPI_LOCK_EXCLUSIVE, 0, 0, win);
        for (int word = 0; word < 2; word++) {
            MPI_Get(&words[word], 1, MPI_INT64_T, 0, at(&window, 0, word), 1, MPI_INT64_T, win);
            MPI_Win_flush(0, win);
            words[word]++;
            MPI_Put(&words[word], 1, MPI_INT64_T, 0, at(&window, 0, word), 1, MPI_INT64_T, win);
        }
        MPI_Win_unlock(0, win);
        MPI_Win_lock_all(0, win);
        MPI_Get(words, 2, MPI_INT64_T, 0, at(&window, 0, 0), 2, MPI_INT64_T, win);
        MPI_Win_unlock_all(win);
        CHECK(words[0] == words[1]);
    }
    synchronize(&window);
    CHECK(rank != 0 || window.words[0] == ROUNDS * ranks);
    window_close(&window);
}

/* All ranks lock rank 0 and then rank 1, in one window or in two. Taking a free lock ahead of a
 * contended one would reverse that order, and deadlock. */
static void locks_are_taken_in_their_order(void)
{
    enum { ROUNDS = 60 };
    struct window windows[2] = {window_open(MPI_COMM_WORLD, 1), window_open(MPI_COMM_WORLD, 1)};
    for (int round = 0; round < ROUNDS; round++) {
        const struct window *of[2] = {&windows[0], &windows[round % 2]};
        int64_t words[2];
        for (int i = 0; i < 2; i++)
            MPI_Win_lock(MPI_LOCK_EXCLUSIVE, i, 0, of[i]->win);
        for (int i = 0; i < 2; i++) {
            MPI_Get(&words[i], 1, MPI_INT64_T, i, at(of[i], i, 0), 1, MPI_INT64_T, of[i]->win);
            MPI_Win_flush(i, of[i]->win);
            words[i]++;
            MPI_Put(&words[i], 1, MPI_INT64_T, i, at(of[i], i, 0), 1, MPI_INT64_T, of[i]->win);
        }
        for (int i = 0; i < 2; i++)
            MPI_Win_unlock(i, of[i]->win);
    }
    for (int i = 0; i < 2; i++)
        synchronize(&windows[i]);
    CHECK(windows[0].words[0] + windows[1].words[0] == (rank < 2 ? ROUNDS * ranks : 0));
    for (int i = 0; i < 2; i++)
        window_close(&windows[i]);
}

static void post_and_start(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    MPI_Group world;
    MPI_Group origins;
    MPI_Group targets;
    MPI_Comm_group(MPI_COMM_WORLD, &world);
    MPI_Group_incl(world, 1, &previous, &origins);
    MPI_Group_incl(world, 1, &next, &targets);
    for (int64_t round = 1; round <= 20; round++) {
        int assertions = round % 5 ? 0 : MPI_MODE_NOCHECK;
        window.words[0] = -1; /* a put that came before the post would be lost */
        MPI_Win_post(origins, assertions, window.win);
        if (assertions)
            MPI_Barrier(MPI_COMM_WORLD);
        MPI_Win_start(targets, assertions, window.win);
        MPI_Put(&round, 1, MPI_INT64_T, next, at(&window, next, 0), 1, MPI_INT64_T, window.win);
        MPI_Win_complete(window.win);
        for (int done = 0; round % 2 && !done;)
            MPI_Win_test(window.win, &done);
        if (round % 2 == 0)
            MPI_Win_wait(window.win);
        CHECK(window.words[0] == round);
    }
    MPI_Group_free(&world);
    MPI_Group_free(&origins);
    MPI_Group_free(&targets);
    window_close(&window);
}

/* ---- Requests ---- */

enum form { WAIT, WAITALL, WAITANY, WAITSOME, TEST, TESTALL, TESTANY, TESTSOME, STATUS, FORMS };
enum { REQUESTS = 6 };

/* Makes one call of this form, and returns false if no request was left for it. */
static bool complete_some(enum form form, MPI_Request *requests)
{
    MPI_Status statuses[REQUESTS];
    int indices[REQUESTS];
    int flag = 0;
    int first = 0;
    while (first < REQUESTS && requests[first] == MPI_REQUEST_NULL)
        first++;
    if (first == REQUESTS)
        return false;
    if (form == STATUS)
        MPI_Request_get_status(requests[first], &flag, statuses);
    if (form == WAIT || flag)
        MPI_Wait(&requests[first], statuses);
    else if (form == WAITALL)
        MPI_Waitall(REQUESTS, requests, statuses);
    else if (form == WAITANY)
        MPI_Waitany(REQUESTS, requests, indices, statuses);
    else if (form == WAITSOME)
        MPI_Waitsome(REQUESTS, requests, &flag, indices, statuses);
    else if (form == TEST)
        MPI_Test(&requests[first], &flag, statuses);
    else if (form == TESTALL)
        MPI_Testall(REQUESTS, requests, &flag, statuses);
    else if (form == TESTANY)
        MPI_Testany(REQUESTS, requests, indices, &flag, statuses);
    else if (form == TESTSOME)
        MPI_Testsome(REQUESTS, requests, &flag, indices, statuses);
    return true;
}

static void requests_mix_with_messages(void)
{
    enum { WORDS = 1 << 15 };
    struct window window = window_open(MPI_COMM_WORLD, WORDS + 2);
    MPI_Win win = window.win;
    int64_t *got = malloc(WORDS * sizeof *got);
    for (int i = 0; i < WORDS; i++)
        window.words[i] = i;
    synchronize(&window);
    MPI_Win_lock_all(0, win);
    for (enum form form = 0; form < FORMS; form++) {
        MPI_Request requests[REQUESTS];
        int64_t one = 1;
        int64_t before = -1;
        int64_t message = 0;
        MPI_Aint counter = at(&window, next, WORDS);
        got[WORDS - 1] = 0;
        MPI_Irecv(&message, 1, MPI_INT64_T, previous, 0, MPI_COMM_WORLD, &requests[0]);
        MPI_Rget(got, WORDS, MPI_INT64_T, next, at(&window, next, 0), WORDS, MPI_INT64_T, win,
                 &requests[1]);
        MPI_Rput(&one, 1, MPI_INT64_T, next, counter + 8, 1, MPI_INT64_T, win, &requests[2]);
        MPI_Raccumulate(&one, 1, MPI_INT64_T, next, counter, 1, MPI_INT64_T, MPI_SUM, win,
                        &requests[3]);
        MPI_Rget_accumulate(&one, 1, MPI_INT64_T, &before, 1, MPI_INT64_T, next, counter, 1,
                            MPI_INT64_T, MPI_SUM, win, &requests[4]);
        MPI_Isend(&one, 1, MPI_INT64_T, next, 0, MPI_COMM_WORLD, &requests[5]);
        while (complete_some(form, requests)) {
            CHECK(requests[1] != MPI_REQUEST_NULL || got[WORDS - 1] == WORDS - 1);
            CHECK(requests[4] != MPI_REQUEST_NULL || before == 2 * form + 1);
        }
        CHECK(message == 1);
        MPI_Win_flush(next, win);
    }
    MPI_Win_unlock_all(win);
    free(got);
    window_close(&window);
}

/* MPI_Waitany must not wait for a receive whose message is sent only after the get has ended. */
static void a_get_ends_before_a_receive(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 1);
    int64_t words[2] = {0};
    MPI_Request requests[2];
    int index = 0;
    MPI_Win_lock_all(0, window.win);
    MPI_Irecv(&words[0], 1, MPI_INT64_T, rank, 0, MPI_COMM_WORLD, &requests[0]);
    MPI_Rget(&words[1], 1, MPI_INT64_T, next, at(&window, next, 0), 1, MPI_INT64_T, window.win,
             &requests[1]);
    MPI_Waitany(2, requests, &index, MPI_STATUS_IGNORE);
    CHECK(index == 1);
    MPI_Send(&words[1], 1, MPI_INT64_T, rank, 0, MPI_COMM_WORLD);
    MPI_Wait(&requests[0], MPI_STATUS_IGNORE);
    MPI_Win_unlock_all(window.win);
    window_close(&window);
}

static void requests_outlive_their_epoch(void)
{
    struct window window = window_open(MPI_COMM_WORLD, 2);
    int64_t words[2] = {5, -1};
    MPI_Request requests[2];
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, window.win);
    MPI_Rput(&words[0], 1, MPI_INT64_T, next, at(&window, next, 0), 1, MPI_INT64_T, window.win,
             &requests[0]);
    MPI_Request_free(&requests[0]);
    MPI_Rget(&words[1], 1, MPI_INT64_T, next, at(&window, next, 1), 1, MPI_INT64_T, window.win,
             &requests[1]);
    MPI_Win_unlock(next, window.win);
    synchronize(&window);
    CHECK(window.words[0] == 5 && words[1] == 0);
    window_close(&window);
    CHECK(MPI_Wait(&requests[1], MPI_STATUS_IGNORE) == MPI_SUCCESS);
}

const struct test_case operation_cases[] = {
    EVERY_FLAVOR(datatypes_freed_while_in_use),
    ONCE(absolute_addresses),
    ONCE(a_long_array_of_structs_takes_no_memory),
    ONCE(the_null_process),
    EVERY_FLAVOR(get_accumulate_with_a_short_origin),
    EVERY_FLAVOR(accumulates_keep_their_order),
    EVERY_FLAVOR(atomics_need_no_alignment),
    EVERY_FLAVOR(locks_exclude),
    EVERY_FLAVOR(locks_are_taken_in_their_order),
    EVERY_FLAVOR(post_and_start),
    EVERY_FLAVOR(requests_mix_with_messages),
    ONCE(a_get_ends_before_a_receive),
    EVERY_FLAVOR(requests_outlive_their_epoch),
    ONCE(operations_cross_adjacent_ranges),
    {0},
};
