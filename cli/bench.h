/* What the scenarios of `farcopy bench` share.
 *
 * A scenario joins by adding cli/bench_NAME.c, which defines bench_NAME_scenario. Its further
 * sources are cli/bench_NAME_*.c or lie in cli/NAME/, and cli/bench_NAME.cmake may add to the
 * target farcopy_cli.
 * Errors travel as in the library: return FAR_FAIL(...), and the command prints the cause. */
#ifndef CLI_BENCH_H
#define CLI_BENCH_H

#include "flags.h"

#include <sys/types.h>

#define BENCH_MAX_ROUNDS 1000
#define BENCH_MAX_METHODS 16
#define BENCH_MAX_DETAILS 40

/* One run of a scenario, with the flags that all scenarios take. */
struct bench {
    const char *scenario;
    bool json;
    size_t rounds;             /* --rounds */
    uint64_t round_time;       /* --round-time: how long a round should keep going */
    uint64_t seed;             /* --seed, or else a random one */
    far_agent_options options; /* --paths and --option: make every agent from these */
    uint64_t hurry_at;         /* see bench_rounds */
    size_t cases;              /* a scenario that knows how many rows it will print says so here */
    size_t reported;
    size_t unverified;
};

struct bench_scenario {
    const char *name;
    const char *summary;
    const struct flag *flags; /* its own, or null */
    /* Null, or refuses flags that make no sense together, as a usage error. */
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

/* Busy processors while a method ran: CPU time over wall time. */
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
    char name[128]; /* the `case` */
    enum bench_unit unit;
    double value;
    char baseline[64];
    double baseline_value;
    double target; /* the least ratio that farcopy aims for; 0: none */
    bool verified;
    char path[32]; /* that farcopy took; may be empty */
    struct bench_load load;
    struct bench_load baseline_load;
    bool shows_loss; /* the scenario's rows have a column for the next three */
    bool has_loss;
    double loss; /* the milliseconds that a model on the GPU loses for each GB */
    double baseline_loss;
    char note[4096]; /* further lines for the table, each ended by a newline; JSON has details */
    size_t detail_count;
    struct bench_detail details[BENCH_MAX_DETAILS];
};

/* Further members of the JSON row. The key must outlive the row; a text is copied. */
void bench_add_number(struct bench_row *row, const char *key, double number);
void bench_add_text(struct bench_row *row, const char *key, const char *text);
void bench_add_json(struct bench_row *row, const char *key, const char *json);

/* Adds a line to the note. */
void bench_add_note(struct bench_row *row, const char *format, ...)
    __attribute__((format(printf, 2, 3)));

/* Prints the row and frees its details. One that is not verified fails the command at its end. */
far_status bench_report(struct bench *bench, struct bench_row *row);

/* Frees the details of a row that will not be reported. */
void bench_discard(struct bench_row *row);

/* Says on stderr what was skipped or changed, and why. */
void bench_remark(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Replaces the line of progress, if stderr is a terminal. A null `what` clears it. */
void bench_progress(const struct bench *bench, const char *what, size_t round, size_t rounds);

/* ---- Rounds -------------------------------------------------------------------------------- */

/* What a method did in one round. It starts as zeros but for the first three fields. */
struct bench_round {
    bool warm_up;        /* its figures will be dropped, though not its wrong bytes */
    bool last;           /* of this method in this case */
    pid_t peer;          /* the other process, or 0 */
    uint64_t bytes;      /* moved in the timed stretches */
    uint64_t operations; /* needed for BENCH_MICROSECONDS alone */
    uint64_t time;       /* of the timed stretches; bench_stop adds to these three */
    uint64_t cpu;
    uint64_t peer_cpu;
    bool wrong; /* set this if a byte was */
};

/* Bracket a timed stretch, of which a round may have many. Draw indices and check bytes outside. */
void bench_start(struct bench_round *round);
void bench_stop(struct bench_round *round);

struct bench_method {
    const char *name;
    far_status (*run)(void *context, struct bench_round *round);
    void *context;
};

/* methods[0] is farcopy and the others are candidates for the baseline. After a warm-up, and heats
 * that leave up to three candidates, they take turns for up to bench_rounds rounds. Give the row
 * its name and unit; this fills in the medians of farcopy and of the best baseline, their loads and
 * `verified`. `peer` is a process of this host whose CPU time counts too, or 0. */
far_status bench_compare(const struct bench *bench, const struct bench_method *methods,
                         size_t count, pid_t peer, struct bench_row *row);

/* The rounds for a case that begins now. A run with no flags has to end within 45 s, and so takes
 * fewer once it is late. */
size_t bench_rounds(const struct bench *bench);

/* The CPU time so far of all threads of a process; 0 stands for this one. */
uint64_t bench_cpu_time(pid_t process);

/* The processors that this process may run on. */
size_t bench_processors(void);

/* Leaves this processor, if the thread is on it and may run elsewhere. One that was just started or
 * woken may share its waker's for milliseconds. */
void bench_step_aside(int processor);

/* ---- Percentiles --------------------------------------------------------------------------- */

/* Sorts `values`, and gives the one of nearest rank, or 0 if there are none. */
double bench_percentile(double *values, size_t count, double percent);

/* Keeps an even sample of any number of values in fixed memory. Starts as zeros. */
struct bench_samples {
    uint64_t seen;
    size_t count;
    double values[8192];
};

void bench_samples_add(struct bench_samples *samples, double value);

/* ---- Indices and bytes --------------------------------------------------------------------- */

/* The next number of the sequence whose state is `*state`. Any state will do. */
uint64_t bench_random(uint64_t *state);

/* Deals random indices below `size`. Two decks with one seed deal alike. */
struct bench_deck {
    uint32_t *cards;
    size_t size;
    uint64_t state;
};

far_status bench_deck_create(struct bench_deck *deck, size_t size, uint64_t seed);
void bench_deck_destroy(struct bench_deck *deck);

/* Gives `count` fresh indices, none twice. They last until the next deal. `count` <= size. */
const uint32_t *bench_deck_deal(struct bench_deck *deck, size_t count);

/* A pattern is an endless run of bytes that depends on `key`, in which no aligned word repeats.
 * These write, and compare with, its `length` bytes from `offset` on. Any alignment will do.
 * The check gives the number of bytes before the first wrong one, so `length` if all are right. */
void bench_pattern_fill(void *memory, size_t length, uint64_t key, uint64_t offset);
size_t bench_pattern_check(const void *memory, size_t length, uint64_t key, uint64_t offset);

#endif
