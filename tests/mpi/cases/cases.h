/* What real programs do with windows. Every rank runs every case, and there are at least two. */
#ifndef TESTS_MPI_CASES_H
#define TESTS_MPI_CASES_H

#include "../check.h"

extern int rank;
extern int ranks;
extern int next; /* the neighbours on a ring */
extern int previous;

/* A window of zeroed words, in the flavor of the present run. */
struct window {
    MPI_Win win;
    int64_t *words;
    MPI_Aint *bases; /* of each rank; zero unless the window is dynamic */
};

extern int flavor;

/* Its displacement unit is 1. */
struct window window_open(MPI_Comm comm, int words);
void window_close(struct window *window);

static inline MPI_Aint at(const struct window *window, int target, int word)
{
    return window->bases[target] + word * (MPI_Aint)sizeof(int64_t);
}

/* Makes what all ranks did under their locks visible to loads. */
void synchronize(const struct window *window);

struct test_case {
    const char *name;
    void (*run)(void);
    bool every_flavor;
};

#define ONCE(function)                                                                             \
    {                                                                                              \
#function, function, false                                                                 \
    }
#define EVERY_FLAVOR(function)                                                                     \
    {                                                                                              \
#function, function, true                                                                  \
    }

/* Each list ends with a case that has no name. */
extern const struct test_case handle_cases[];
extern const struct test_case operation_cases[];
extern const struct test_case progress_cases[];
extern const struct test_case thread_cases[];

#endif
