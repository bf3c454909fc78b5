/* A backend that performs some of a window's operations itself, as a card would. The ranks are
 * threads of one process, so the backend reaches a target by its address. */
#include "kit/stub.h"
#include "window/ranks.h"

#include <farcopy/backend/window_op.h>

#include <string.h>

enum { RANKS = 3, ROUNDS = 100 };

static _Atomic unsigned performed[FAR_WINDOW_COMPARE + 1];
static atomic_bool refusing; /* the device fails the next operation before it has begun */
static atomic_bool refused;

static bool is_native(const far_window_op *op)
{
    if (op->kind == FAR_WINDOW_PUT || op->kind == FAR_WINDOW_GET)
        return true;
    return op->type == FAR_UINT64 && op->length == 8 &&
           (op->kind == FAR_WINDOW_COMPARE || op->reduction == FAR_SUM);
}

static far_status choose_route(void *context, const far_query *query, far_answer *answer)
{
    check(query->kind != FAR_CHUNK_NOTIFY || query->window_op);
    if (!query->window_op || !is_native(query->window_op) || refused)
        return FAR_ERR_NO_PATH;
    answer->route = context;
    return FAR_OK;
}

static void perform(const far_window_op *op)
{
    void *target = far_pointer(op->region.address + op->offset);
    uint64_t word = op->expected;
    if (op->kind == FAR_WINDOW_PUT) {
        memcpy(target, op->operands, op->length);
    } else if (op->kind == FAR_WINDOW_COMPARE) {
        atomic_compare_exchange_strong((_Atomic uint64_t *)target, &word, op->value);
    } else if (op->kind == FAR_WINDOW_REDUCE) {
        memcpy(&word, op->operands, sizeof word);
        word = atomic_fetch_add((_Atomic uint64_t *)target, word);
    }
    if (op->result)
        memcpy(op->result, op->kind == FAR_WINDOW_GET ? target : &word, op->length);
    performed[op->kind]++;
}

static void submit(void *context, far_chunk *chunk)
{
    (void)context;
    check(chunk->kind == FAR_CHUNK_CALL);
    if (refusing) {
        refused = true;
        far_chunk_reroute(chunk);
        return;
    }
    perform(far_chunk_window_op(chunk));
    far_chunk_done(chunk, FAR_OK);
}

static void run(const char *const *options, void (*function)(rank *self))
{
    static far_backend table;
    table = stub_table();
    table.flags = FAR_BACKEND_WINDOW_OPS;
    table.route = choose_route;
    table.submit = submit;
    stub_install(&table);
    refusing = refused = false;
    for (size_t i = 0; i < FAR_COUNT(performed); i++)
        performed[i] = 0;
    ranks_run(RANKS, options, function);
}

static const char *const native_paths[] = {"threads=1 paths=stub,tcp", NULL};

static void access_neighbour(rank *self)
{
    uint64_t words[4] = {0, 0, 5, 0};
    uint64_t three[3] = {1, 2, 3};
    uint64_t result = 0;
    far_window *window;
    check_ok(far_window_create(self->world, words, sizeof words, &window));
    if (self->number == 1) {
        check_ok(far_window_put(window, "put", 4, 0, 8, NULL));
        check_ok(
            far_window_compare_and_swap(window, &words[2], &three[1], &result, FAR_UINT64, 0, 16));
        check(result == 5);
        check_ok(far_window_accumulate(window, &three[2], 1, FAR_UINT64, FAR_SUM, 0, 24));
        check_ok(far_window_flush(window, 0));
        check_ok(
            far_window_fetch_and_op(window, &three[1], &result, FAR_UINT64, FAR_PRODUCT, 0, 24));
        check(result == 3);
        check_ok(far_window_get(window, three, sizeof three, 0, 8, NULL));
        check_ok(far_window_flush(window, 0));
        check(strcmp((char *)three, "put") == 0 && three[1] == 2 && three[2] == 6);
    }
    check_ok(far_window_free(window));
}

static void the_backend_performs_what_it_can_and_calls_carry_the_rest(void)
{
    run(native_paths, access_neighbour);
    for (unsigned kind = FAR_WINDOW_PUT; kind <= FAR_WINDOW_COMPARE; kind++)
        check(performed[kind] == 1);
}

/* Rank 0 adds to its own word directly, rank 1 through the backend, and rank 2 by calls. */
static void count_together(rank *self)
{
    static const uint64_t one = 1;
    static _Atomic unsigned fetched[RANKS * ROUNDS];
    uint64_t word = 0;
    far_window *window;
    for (unsigned i = 0; i < ROUNDS; i++)
        fetched[self->number * ROUNDS + i] = 0;
    check_ok(far_window_create(self->world, &word, sizeof word, &window));
    for (unsigned i = 0; i < ROUNDS; i++) {
        uint64_t before;
        if (test_data() && self->number == 1 && i == ROUNDS / 2)
            refusing = true;
        check_ok(far_window_fetch_and_op(window, &one, &before, FAR_UINT64, FAR_SUM, 0, 0));
        check(before < FAR_COUNT(fetched) && fetched[before]++ == 0);
    }
    check_ok(far_window_free(window));
    check(word == (self->number ? 0 : FAR_COUNT(fetched)));
}

static void each_addition_counts_once(void)
{
    run((const char *const[]){native_paths[0], native_paths[0], tcp_paths[0], NULL},
        count_together);
    check(performed[FAR_WINDOW_REDUCE] == (test_data() ? ROUNDS / 2 : ROUNDS));
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(the_backend_performs_what_it_can_and_calls_carry_the_rest),
        {"atomics_that_travel_in_three_ways_count_once", each_addition_counts_once, NULL},
        {"a_rerouted_atomic_becomes_a_call", each_addition_counts_once, "refusing"},
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
