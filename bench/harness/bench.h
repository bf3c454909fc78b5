/* The harness that the scenarios of `farcopy bench` share.
 *
 * To add a scenario, create bench/NAME/scenario.c and define bench_NAME_scenario in it. Every C
 * file of that folder is compiled into the command, except peer_*.c: those are programs that the
 * folder's `peers` script builds. An optional bench/NAME/scenario.cmake may add to the target
 * farcopy_cli.
 *
 * Errors are handled as in the library: return FAR_FAIL(...), and the command prints the cause. */
#ifndef BENCH_HARNESS_BENCH_H
#define BENCH_HARNESS_BENCH_H

#include "flags.h"

#include <sys/types.h>

#define BENCH_MAX_ROUNDS 1000
#define BENCH_MAX_METHODS 16
#define BENCH_MAX_DETAILS 40

/* The time of the processors that this process may run on, as it stood at one moment. */
struct bench_host {
    pid_t watcher; /* the process that has read it, or 0 if that failed */
    uint64_t at;
    uint64_t total;
    uint64_t taken; /* by any program, or by the hypervisor */
    uint64_t own;   /* by the benchmark's processes */
    double others;
};

void bench_host_watch(struct bench_host *host);

/* Returns the share of that time, from 0 to 1, that has not gone to the benchmark or been idle
 * since the last call. After a very short span it repeats its last answer. */
double bench_host_others(struct bench_host *host);

/* One run of a scenario, with the flags that all scenarios take. */
struct bench {
    const char *scenario;
    bool json;
    size_t rounds;             /* --rounds */
    uint64_t round_time;       /* --round-time: how long a round should keep going */
    uint64_t seed;             /* --seed, or else a random one */
    far_agent_options options; /* --paths and --option: make every agent from these */
    uint64_t soft_deadline;    /* see bench_rounds */
    size_t cases;              /* the number of rows to come, if the scenario knows it */
    const char *const *legend; /* a word in the scenario's notes and its meaning, or null */

    /* The harness keeps these. */
    size_t reported;
    size_t unverified;
    size_t disturbed;
    double most_others;
    bool shows_loss;
    struct bench_host host;
};

struct bench_scenario {
    const char *name;
    const char *summary;
    const struct flag *flags; /* the scenario's own flags, or null */
    /* This optional function refuses flags that conflict, which is then a usage error. */
    far_status (*check)(const struct bench *bench);
    far_status (*run)(struct bench *bench);
};

/* ---- Rows ---------------------------------------------------------------------------------- */

enum bench_unit {
    BENCH_GB_PER_SECOND, /* bytes over time; the one unit in which more is better */
    BENCH_MICROSECONDS,  /* time over operations */
    BENCH_PERCENT,
    BENCH_BYTES,
};

/* The average number of busy processors while a method ran: CPU time divided by wall time. */
struct bench_load {
    double own;
    double peer;
};

struct bench_detail {
    const char *key;
    enum { BENCH_NUMBER, BENCH_TEXT, BENCH_JSON } type;
    double number;
    char *text;
};

struct bench_row {
    char name[128]; /* printed as "case" */
    enum bench_unit unit;
    double value;
    char baseline[64];
    double baseline_value;
    double target; /* the minimum ratio that farcopy aims for, or 0 for none */
    bool verified;
    char path[32]; /* the path that farcopy took; may be empty */
    struct bench_load load;
    struct bench_load baseline_load;
    bool shows_loss; /* whether the table has a column for the model's loss */
    bool has_loss;
    double loss; /* the milliseconds that a model on the GPU loses for each GB */
    double baseline_loss;
    double others;   /* see bench_host_others; bench_report sets it */
    char note[4096]; /* further lines for the table, each ended by a newline; JSON has details */
    size_t detail_count;
    struct bench_detail details[BENCH_MAX_DETAILS];
};

const char *bench_unit_name(enum bench_unit unit);

/* Returns a number above 1 where farcopy is better. */
double bench_ratio(const struct bench_row *row);

/* Returns whether the host was too busy for the row to be trusted. */
bool bench_was_disturbed(const struct bench_row *row);

/* These add a member to the JSON row. The key must outlive the row; a text is copied. */
void bench_add_number(struct bench_row *row, const char *key, double number);
void bench_add_text(struct bench_row *row, const char *key, const char *text);
void bench_add_json(struct bench_row *row, const char *key, const char *json);

/* Adds a line to the note. */
void bench_add_note(struct bench_row *row, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Prints the row and frees its details. An unverified row makes the command fail when it ends. */
far_status bench_report(struct bench *bench, struct bench_row *row);

/* Frees the details of a row that will not be reported. */
void bench_discard(struct bench_row *row);

/* Says on stderr what was skipped or changed, and why. */
void bench_remark(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Replaces the line of progress, if stderr is a terminal. A null `what` clears it. */
void bench_progress(const struct bench *bench, const char *what, size_t round, size_t rounds);

/* ---- Rounds -------------------------------------------------------------------------------- */

/* The results of one round of a method. The harness sets the first three fields and zeroes the
 * others. */
struct bench_round {
    bool warm_up;        /* the timings are dropped, but wrong bytes still count */
    bool last;           /* whether it is the method's last round in this case */
    pid_t peer;          /* the other process, or 0 */
    uint64_t bytes;      /* moved in the timed iterations */
    uint64_t operations; /* needed for BENCH_MICROSECONDS alone */
    uint64_t time;       /* of the timed iterations; bench_stop adds to these three */
    uint64_t cpu;
    uint64_t peer_cpu;
    bool wrong; /* set by the method if it found a wrong byte */
};

/* Call these around each timed iteration, of which a round may have many. Draw indices and check
 * bytes outside the timed part. */
void bench_start(struct bench_round *round);
void bench_stop(struct bench_round *round);

struct bench_method {
    const char *name;
    far_status (*run)(void *context, struct bench_round *round);
    void *context;
};

/* Compares methods[0], which is farcopy, with the other methods, which are candidates for the
 * baseline. After a warm-up, screening rounds leave up to three candidates, which then alternate
 * with farcopy for up to bench_rounds rounds. The caller sets the row's name and unit. This
 * function fills in the medians of farcopy and of the best baseline, their loads and `verified`.
 * `peer` is a process on this host whose CPU time is also measured, or 0. */
far_status bench_compare(const struct bench *bench, const struct bench_method *methods,
                         size_t count, pid_t peer, struct bench_row *row);

/* Returns the number of rounds for a case that begins now. A run with no flags has to end within 45
 * s, so it takes fewer rounds once `soft_deadline` has passed. */
size_t bench_rounds(const struct bench *bench);

/* Returns the CPU time that all threads of a process have used. 0 means this process. */
uint64_t bench_cpu_time(pid_t process);

/* Returns the number of processors that this process may run on. */
size_t bench_processors(void);

/* Moves the calling thread off `processor`, if it runs there and may run elsewhere. A thread that
 * was just started or woken can otherwise share its waker's processor for milliseconds. */
void bench_leave_processor(int processor);

/* ---- Percentiles --------------------------------------------------------------------------- */

/* Sorts `values` and returns the percentile by the nearest-rank method, or 0 if there are none. */
double bench_percentile(double *values, size_t count, double percent);

/* A uniform reservoir sample of any number of values, in fixed memory. Initialize it with zeros. */
struct bench_samples {
    uint64_t seen;
    size_t count;
    double values[8192];
};

void bench_samples_add(struct bench_samples *samples, double value);

/* ---- Indices and bytes --------------------------------------------------------------------- */

/* Returns the next pseudo-random number and advances `*state`. Any state is valid. */
uint64_t bench_random(uint64_t *state);

/* Draws random indices below `size`. Two shuffles with the same seed draw the same indices. */
struct bench_shuffle {
    uint32_t *indices;
    size_t size;
    uint64_t state;
};

far_status bench_shuffle_create(struct bench_shuffle *shuffle, size_t size, uint64_t seed);
void bench_shuffle_destroy(struct bench_shuffle *shuffle);

/* Returns `count` distinct indices, which are valid until the next draw. `count` must not exceed
 * the shuffle's size. */
const uint32_t *bench_shuffle_draw(struct bench_shuffle *shuffle, size_t count);

/* A pattern is an endless byte sequence that depends on `key`, in which no aligned word repeats.
 * These write, or compare with, `length` bytes of the pattern from `offset` on, at any alignment.
 * The check returns the number of bytes before the first wrong one, which is `length` if all
 * match. */
void bench_pattern_fill(void *memory, size_t length, uint64_t key, uint64_t offset);
size_t bench_pattern_check(const void *memory, size_t length, uint64_t key, uint64_t offset);

#endif
