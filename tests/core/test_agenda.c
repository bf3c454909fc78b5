/* The order of a loop's tasks, against a search of all of them. */
#include "base/agenda.h"
#include "harness/test.h"

enum { TASKS = 200, DUE_TIMES = 20 };

static void the_first_is_due_soonest_and_came_earliest(void)
{
    far_agenda agenda = {0};
    far_task tasks[TASKS] = {0};
    uint64_t ranks[TASKS] = {0}; /* 0 while a task is off the heap */
    for (uint64_t step = 1; step < 50000; step++) {
        bool pops = agenda.first && test_between(0, 3) == 0;
        size_t i = pops ? (size_t)(agenda.first - tasks) : test_between(0, TASKS - 1);
        uint64_t due = test_between(0, DUE_TIMES);
        if (ranks[i])
            far_agenda_remove(&agenda, &tasks[i]);
        else
            far_agenda_add(&agenda, &tasks[i], due);
        ranks[i] = ranks[i] ? 0 : due << 32 | step;
        check(tasks[i].queued == (ranks[i] != 0));

        const far_task *first = NULL;
        for (i = 0; i < TASKS; i++)
            if (ranks[i] && (!first || ranks[i] < ranks[first - tasks]))
                first = &tasks[i];
        check(agenda.first == first);
    }
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {TEST(the_first_is_due_soonest_and_came_earliest)};
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
