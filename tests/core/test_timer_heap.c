/* The order of a loop's tasks, against a search of all of them. */
#include "harness/test.h"
#include "util/timer_heap.h"

enum { TASKS = 200, DUE_TIMES = 20 };

static void the_first_is_due_soonest_and_came_earliest(void)
{
    far_timer_heap heap = {0};
    far_task tasks[TASKS] = {0};
    uint64_t sort_keys[TASKS] = {0}; /* 0 while a task is off the heap */
    for (uint64_t step = 1; step < 50000; step++) {
        bool pops = heap.first && test_between(0, 3) == 0;
        size_t i = pops ? (size_t)(heap.first - tasks) : test_between(0, TASKS - 1);
        uint64_t due = test_between(0, DUE_TIMES);
        if (sort_keys[i])
            far_timer_heap_remove(&heap, &tasks[i]);
        else
            far_timer_heap_add(&heap, &tasks[i], due);
        sort_keys[i] = sort_keys[i] ? 0 : due << 32 | step;
        check(tasks[i].queued == (sort_keys[i] != 0));

        const far_task *first = NULL;
        for (i = 0; i < TASKS; i++)
            if (sort_keys[i] && (!first || sort_keys[i] < sort_keys[first - tasks]))
                first = &tasks[i];
        check(heap.first == first);
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {TEST(the_first_is_due_soonest_and_came_earliest)};
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
