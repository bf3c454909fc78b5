/* Two hosts, as network namespaces that reach nothing but each other. This process is the near one.
 * Link N joins nearN at 10.77.N.1 with farN at 10.77.N.2. */
#ifndef TESTS_TCP_LAB_H
#define TESTS_TCP_LAB_H

#include "harness/process.h"

/* The whole of `main`. Runs the program again in a namespace of its own, and then the cases. */
int lab_main(int argc, char **argv, const test_case *cases, size_t count);

typedef struct lab {
    process *far;
    unsigned links;
    struct delay_line *lines[8]; /* by link */
} lab;

/* Skips the case where namespaces or links cannot be made. They go when the case ends. */
lab *lab_open(void);

/* Starts a further process on the far host. */
process *lab_start_far(const lab *self);

/* Runs a shell command on one host, which is null for the near one, and checks that it succeeds. */
void lab_run(process *host, const char *format, ...) __attribute__((format(printf, 2, 3)));

/* Each adds a link. */
void lab_link(lab *self, unsigned megabits); /* 0: as fast as it goes */
void lab_delayed_link(lab *self, uint64_t each_way);

/* These two change a delayed link. Larger packets are dropped without a word to their sender. */
void lab_set_delay(lab *self, unsigned link, uint64_t each_way);
void lab_set_largest_packet(lab *self, unsigned link, size_t bytes);

void lab_shape(lab *self, unsigned link, unsigned megabits);

/* A link that is cut has no carrier. One that is blackholed looks fine and delivers nothing. */
void lab_cut(lab *self, unsigned link, bool cut);
void lab_blackhole(lab *self, unsigned link, bool swallows);

#endif
