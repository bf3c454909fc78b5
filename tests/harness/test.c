#include "harness/test.h"

#include "harness/process.h"

#include <errno.h>
#include <fnmatch.h>
#include <ftw.h>
#include <libgen.h>
#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { CASE_SECONDS = 100, MOST_THREADS = 64 };

struct deferred {
    void (*function)(void *);
    void *argument;
    struct deferred *next;
};

static const test_case *running;
static bool finished;
static struct deferred *_Atomic deferred;
static _Thread_local bool runs_cases;
static char directory[PATH_MAX];

static uint64_t seed;
static _Atomic uint64_t next_stream;
static _Thread_local uint64_t stream;

/* cmocka would turn a crash on any thread into a jump on that thread, and hide the sanitizer's
 * report. Each case puts back the handlers that the program began with. */
static const int crashes[] = {SIGSEGV, SIGBUS, SIGFPE, SIGILL, SIGSYS};
static struct sigaction crash_actions[FAR_COUNT(crashes)];

/* A report must fail the case in which it is made, in a peer process too. */
const char *__tsan_default_options(void);
const char *__tsan_default_options(void)
{
    return "halt_on_error=1 die_after_fork=0 atexit_sleep_ms=0 allocator_may_return_null=1";
}

/* These accesses are ordered in ways that ThreadSanitizer cannot see. */
const char *__tsan_default_suppressions(void);
const char *__tsan_default_suppressions(void)
{
    return
        /* A send is recorded as a read only after it has returned. By then the peer may have had
         * the bytes and written there, in an order that passes through the socket. */
        "race:send_requested_bytes\n"
        /* A detached thread that ends, as the log's does, trims glibc's cache of stacks. Under a
         * lock of glibc's own, that frees the thread-local storage of threads that ended before. */
        "race:_dl_deallocate_tls\n";
}

/* The CUDA driver maps memory where AddressSanitizer keeps its gap. */
const char *__asan_default_options(void);
const char *__asan_default_options(void)
{
    return "protect_shadow_gap=0 allocator_may_return_null=1 quarantine_size_mb=32";
}

const char *__ubsan_default_options(void);
const char *__ubsan_default_options(void)
{
    return "print_stacktrace=1";
}

/* ---- Checks -------------------------------------------------------------------------------- */

void test_fail_at(const char *file, int line, const char *format, ...)
{
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    fprintf(stderr, "%s:%d: %s (FARCOPY_TEST_SEED=%" PRIu64 ")\n", file, line, text, seed);
    if (runs_cases && running)
        _fail(file, line);
    abort();
}

void skip_because(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    printf("[  REASON  ] ");
    vprintf(format, arguments);
    printf("\n");
    va_end(arguments);
    skip();
    abort();
}

bool test_error_says(const char *words)
{
    return strcasestr(far_last_error(), words) != NULL;
}

void test_wrong_status(const char *file, int line, const char *call, far_status given,
                       far_status expected, const char *words)
{
    test_fail_at(file, line, "%s gave '%s', and not '%s'%s%s; the last error is: %s", call,
                 far_status_name(given), far_status_name(expected), *words ? " with " : "", words,
                 far_last_error());
}

/* ---- What lasts as long as a case ---------------------------------------------------------- */

const void *test_data(void)
{
    return running ? running->data : NULL;
}

bool test_abandoned(void)
{
    return !finished;
}

void test_defer(void (*function)(void *), void *argument)
{
    struct deferred *entry = malloc(sizeof *entry);
    check(entry);
    *entry = (struct deferred){function, argument, NULL};
    entry->next = atomic_exchange(&deferred, entry);
}

static void run_deferred(void)
{
    while (deferred) {
        struct deferred entry = *deferred;
        free(deferred);
        deferred = entry.next;
        entry.function(entry.argument);
    }
}

void test_clean_up(void)
{
    finished = true;
    run_deferred();
    finished = false;
}

void *test_memory(size_t count, size_t size)
{
    void *memory = calloc(count ? count : 1, size);
    check(memory);
    test_defer(free, memory);
    return memory;
}

char *test_text(const char *format, ...)
{
    char *text;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&text, format, arguments);
    va_end(arguments);
    check(length >= 0);
    test_defer(free, text);
    return text;
}

struct variable {
    const char *name;
    const char *value;
};

static void set_variable(void *argument)
{
    const struct variable *variable = argument;
    check((variable->value ? setenv(variable->name, variable->value, 1)
                           : unsetenv(variable->name)) == 0);
}

void test_setenv(const char *name, const char *value)
{
    const char *before = getenv(name);
    struct variable *saved = test_memory(1, sizeof *saved);
    *saved = (struct variable){test_text("%s", name), before ? test_text("%s", before) : NULL};
    test_defer(set_variable, saved);
    set_variable(&(struct variable){name, value});
}

static pthread_mutex_t log_lock = PTHREAD_MUTEX_INITIALIZER;
static char log_lines[256][512];
static size_t log_count;

static void keep_line(far_log_level level, const char *line)
{
    (void)level;
    pthread_mutex_lock(&log_lock);
    snprintf(log_lines[log_count++ % FAR_COUNT(log_lines)], sizeof log_lines[0], "%s", line);
    pthread_mutex_unlock(&log_lock);
}

static void end_capture(void *unused)
{
    (void)unused;
    far_log_redirect(NULL);
}

void test_log_capture(void)
{
    far_log_flush();
    pthread_mutex_lock(&log_lock);
    log_count = 0;
    pthread_mutex_unlock(&log_lock);
    far_log_redirect(keep_line);
    test_defer(end_capture, NULL);
}

unsigned test_log_count(const char *words)
{
    unsigned count = 0;
    far_log_flush();
    pthread_mutex_lock(&log_lock);
    for (size_t i = 0; i < far_min(log_count, FAR_COUNT(log_lines)); i++)
        count += strcasestr(log_lines[i], words) != NULL;
    pthread_mutex_unlock(&log_lock);
    return count;
}

/* ---- Randomness and time ------------------------------------------------------------------- */

#define GOLDEN UINT64_C(0x9e3779b97f4a7c15)

static inline __attribute__((always_inline)) uint64_t scramble(uint64_t value)
{
    value = (value ^ (value >> 32)) * GOLDEN;
    value = (value ^ (value >> 29)) * GOLDEN;
    return value ^ (value >> 32);
}

uint64_t test_random(void)
{
    if (!stream)
        stream = scramble(atomic_fetch_add(&next_stream, 1)) | 1;
    stream += GOLDEN;
    return scramble(stream);
}

void test_seed_thread(uint64_t value)
{
    stream = scramble(value) | 1;
}

uint64_t test_between(uint64_t least, uint64_t most)
{
    return least + test_random() % (most - least + 1);
}

uint64_t test_magnitude(uint64_t least, uint64_t most)
{
    uint64_t bits = test_between(63U - (unsigned)__builtin_clzll(least | 1),
                                 63U - (unsigned)__builtin_clzll(most | 1));
    return test_between(far_max(least, (UINT64_C(1) << bits) & ~UINT64_C(1)),
                        far_min(most, (UINT64_C(2) << bits) - 1));
}

__attribute__((no_sanitize("address", "thread", "undefined"))) void test_random_bytes(void *bytes,
                                                                                      size_t length)
{
    typedef uint64_t __attribute__((may_alias, aligned(1))) word;
    uint64_t start = test_random();
    for (size_t i = 0; i < length / sizeof(word); i++)
        ((word *)bytes)[i] = scramble(start + i);
    for (size_t i = length - length % sizeof(word); i < length; i++)
        ((uint8_t *)bytes)[i] = (uint8_t)test_random();
}

uint32_t *test_permutation(size_t count)
{
    uint32_t *order = test_memory(count, sizeof *order);
    for (size_t i = 0; i < count; i++) {
        size_t other = test_between(0, i);
        order[i] = order[other];
        order[other] = (uint32_t)i;
    }
    return order;
}

static uint64_t number_from(const char *variable, uint64_t otherwise)
{
    const char *text = getenv(variable);
    return text && *text ? strtoull(text, NULL, 10) : otherwise;
}

bool test_emulated(void)
{
    return number_from("FARCOPY_TEST_EMULATED", 0) == 1;
}

unsigned test_rounds(unsigned plain)
{
    unsigned rounds = test_emulated() ? (plain + 5) / 6 : TEST_SANITIZED ? (plain + 2) / 3 : plain;
    return rounds * (unsigned)number_from("FARCOPY_TEST_ROUNDS", 1);
}

void test_sleep(uint64_t duration)
{
    uint64_t until = far_now() + duration;
    struct timespec moment = far_timespec(until);
    while (far_now() < until)
        if (duration >= 100 * FAR_MICROSECOND)
            clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &moment, NULL);
}

struct thread {
    pthread_t id;
    unsigned number;
    void (*function)(unsigned, void *);
    void *shared;
};

static void *run_thread(void *argument)
{
    const struct thread *thread = argument;
    thread->function(thread->number, thread->shared);
    return NULL;
}

void test_threads(unsigned count, void (*function)(unsigned number, void *shared), void *shared)
{
    struct thread threads[MOST_THREADS];
    check(count <= MOST_THREADS);
    for (unsigned i = 0; i < count; i++) {
        threads[i] = (struct thread){.number = i, .function = function, .shared = shared};
        check(pthread_create(&threads[i].id, NULL, run_thread, &threads[i]) == 0);
    }
    for (unsigned i = 0; i < count; i++)
        check(pthread_join(threads[i].id, NULL) == 0);
}

pid_t test_fork(void)
{
    pid_t child = fork();
    check(child >= 0);
    if (child == 0) {
        runs_cases = false;
        alarm(CASE_SECONDS / 2);
    }
    return child;
}

void test_join(pid_t child)
{
    int status = -1;
    check(TEMP_FAILURE_RETRY(waitpid(child, &status, 0)) == child);
    check_that(status == 0, "the child ended with wait status %#x", status);
}

/* ---- The program --------------------------------------------------------------------------- */

const char *test_directory(void)
{
    return getenv("FARCOPY_TEST_DIR");
}

const char *test_program_directory(void)
{
    static char path[PATH_MAX];
    check(realpath("/proc/self/exe", path));
    return dirname(path);
}

static void make_directory(void)
{
    char runtime[PATH_MAX + 8];
    const char *parent = getenv("TMPDIR");
    snprintf(directory, sizeof directory, "%s/farcopy-XXXXXX", parent ? parent : "/tmp");
    check_that(mkdtemp(directory), "cannot make %s: %s", directory, strerror(errno));
    snprintf(runtime, sizeof runtime, "%s/run", directory);
    check(setenv("FARCOPY_TEST_DIR", directory, 1) == 0);
    check(setenv("FARCOPY_RUNTIME_DIR", runtime, 1) == 0);
    /* Or a listener would make a token in the home of whoever runs the tests. */
    check(setenv("FARCOPY_TOKEN", directory, 1) == 0);
}

static int remove_entry(const char *path, const struct stat *status, int type, struct FTW *place)
{
    (void)status, (void)type, (void)place;
    return remove(path);
}

static void run_case(void **state)
{
    running = *state;
    finished = false;
    for (size_t i = 0; i < FAR_COUNT(crashes); i++)
        sigaction(crashes[i], &crash_actions[i], NULL);
    uint64_t start = seed;
    for (const char *letter = running->name; *letter; letter++)
        start = scramble(start + (uint8_t)*letter);
    atomic_store(&next_stream, start);
    stream = 0;

    uint64_t began = far_now();
    alarm(CASE_SECONDS * (unsigned)number_from("FARCOPY_TEST_ROUNDS", 1));
    running->run();
    test_clean_up();
    printf("[   TIME   ] %" PRIu64 " ms\n", (far_now() - began) / FAR_MILLISECOND);
}

static int end_case(void **state)
{
    (void)state;
    finished = false;
    run_deferred();
    alarm(0);
    running = NULL;
    return 0;
}

static bool is_chosen(const char *name, int argc, char **argv)
{
    bool chosen = argc < 2 || argv[1][0] == '-';
    for (int i = 1; i < argc; i++) {
        bool excludes = argv[i][0] == '-';
        if (fnmatch(argv[i] + excludes, name, 0) == 0)
            chosen = !excludes;
    }
    return chosen;
}

int test_main(int argc, char **argv, const test_case *cases, size_t count)
{
    setvbuf(stdout, NULL, _IOLBF, 0);
    seed = number_from("FARCOPY_TEST_SEED", 1);
    if (process_is_peer(argc, argv))
        return process_serve();

    runs_cases = true;
    check(setenv("FARCOPY_INTERFACES", "lo", 0) == 0);
    for (size_t i = 0; i < FAR_COUNT(crashes); i++)
        sigaction(crashes[i], NULL, &crash_actions[i]);

    struct CMUnitTest *chosen = calloc(count, sizeof *chosen);
    check(chosen);
    uint64_t shards = number_from("FARCOPY_TEST_SHARDS", 1);
    uint64_t shard = number_from("FARCOPY_TEST_SHARD", 0);
    check_that(shard < shards, "FARCOPY_TEST_SHARD must be below FARCOPY_TEST_SHARDS");
    size_t named = 0;
    size_t used = 0;
    for (size_t i = 0; i < count; i++)
        if (is_chosen(cases[i].name, argc, argv) && named++ % shards == shard)
            chosen[used++] =
                (struct CMUnitTest){cases[i].name, run_case, NULL, end_case, (void *)&cases[i]};
    check_that(named > 0, "no case has such a name");

    make_directory();
    int failed = _cmocka_run_group_tests(program_invocation_short_name, chosen, used, NULL, NULL);
    free(chosen);
    check(nftw(directory, remove_entry, 16, FTW_DEPTH | FTW_PHYS) == 0);
    return failed != 0;
}
