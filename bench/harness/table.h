/* The table that a benchmark prints without --json. */
#ifndef BENCH_HARNESS_TABLE_H
#define BENCH_HARNESS_TABLE_H

#include "harness/bench.h"

/* The first row comes with the heading. */
void table_print_row(struct bench *bench, const struct bench_row *row);

/* Explains the columns and the marks that the rows have used. */
void table_print_legend(const struct bench *bench);

#endif
