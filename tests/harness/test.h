/* Running test cases under cmocka: checks that print farcopy's message, skips that say why,
 * clean-up that also runs after a failure, and seeded randomness. */
#ifndef FAR_HARNESS_TEST_H
#define FAR_HARNESS_TEST_H

#include <farcopy/backend/clock.h>

#include <setjmp.h>
#include <stdarg.h>
#include <sys/types.h>

#include <cmocka.h>

#if defined(__has_feature)
#define TEST_HAS(feature) __has_feature(feature)
#else
#define TEST_HAS(feature) 0
#endif
#if defined(__SANITIZE_THREAD__) || TEST_HAS(thread_sanitizer)
#define TEST_TSAN 1
#else
#define TEST_TSAN 0
#endif
#if defined(__SANITIZE_ADDRESS__) || TEST_HAS(address_sanitizer)
#define TEST_ASAN 1
#else
#define TEST_ASAN 0
#endif
#if TEST_TSAN || TEST_ASAN
#define TEST_SANITIZED 1
#else
#define TEST_SANITIZED 0
#endif

/* Whether FARCOPY_TEST_EMULATED is 1: the machine is emulated, and some fifty times slower. */
bool test_emulated(void);

/* How long a test waits for what must happen. Only a broken library makes it wait that long. */
#define PATIENCE ((test_emulated() ? 100 : 20) * FAR_SECOND)

typedef struct test_case {
    const char *name;
    void (*run)(void);
    const void *data; /* what test_data gives while it runs */
} test_case;

#define TEST(function)                                                                             \
    {                                                                                              \
        .name = #function, .run = (function)                                                       \
    }

/* The whole of `main`. Runs the cases whose names match one of the arguments, which are globs, or
 * all of them; "-GLOB" leaves cases out. In a process from process_start it serves calls instead.
 */
int test_main(int argc, char **argv, const test_case *cases, size_t count);

const void *test_data(void);

/* Fails the running case. On another thread, or in a peer process, it prints and aborts. */
_Noreturn void test_fail_at(const char *file, int line, const char *format, ...)
    __attribute__((format(printf, 3, 4)));
#define fail_because(...) test_fail_at(__FILE__, __LINE__, __VA_ARGS__)

_Noreturn void skip_because(const char *format, ...) __attribute__((format(printf, 1, 2)));

#define check(condition) ((condition) ? (void)0 : fail_because("%s is false", #condition))
#define check_that(condition, ...) ((condition) ? (void)0 : fail_because(__VA_ARGS__))
#define check_ok(call) check_status(call, FAR_OK)
#define check_status(call, expected) check_error(call, expected, "")

/* Also checks that far_last_error() holds `words`, in any case. */
#define check_error(call, expected, words)                                                         \
    do {                                                                                           \
        far_status given_ = (call);                                                                \
        if (given_ != (expected) || !test_error_says(words))                                       \
            test_wrong_status(__FILE__, __LINE__, #call, given_, (expected), (words));             \
    } while (0)

bool test_error_says(const char *words);
_Noreturn void test_wrong_status(const char *file, int line, const char *call, far_status given,
                                 far_status expected, const char *words);

/* Polls until `condition` holds, and fails after PATIENCE. */
#define check_soon(condition)                                                                      \
    for (uint64_t until_ = far_now() + PATIENCE; !(condition); test_sleep(FAR_MILLISECOND))        \
    check_that(far_now() < until_, "%s did not come true", #condition)

/* Calls `function` when the case ends, however it ends; the last one deferred runs first. */
void test_defer(void (*function)(void *), void *argument);

/* Calls the deferred functions now, for a case that starts afresh. */
void test_clean_up(void);

/* Whether the running case has failed or skipped, so that clean-up should check nothing. */
bool test_abandoned(void);

/* Zeroed memory, and a formatted text, that last until the case ends. */
void *test_memory(size_t count, size_t size);
char *test_text(const char *format, ...) __attribute__((format(printf, 1, 2)));

/* Sets a variable until the case ends. Processes that start meanwhile inherit it. */
void test_setenv(const char *name, const char *value);

/* A folder that goes when the program ends. FARCOPY_RUNTIME_DIR names a folder inside it. */
const char *test_directory(void);

/* The folder of the test program. */
const char *test_program_directory(void);

/* The numbers depend on FARCOPY_TEST_SEED, the case's name and the thread's order of first use. */
uint64_t test_random(void);
void test_seed_thread(uint64_t value);
uint64_t test_between(uint64_t least, uint64_t most);

/* The same, with each power of two equally likely. */
uint64_t test_magnitude(uint64_t least, uint64_t most);

void test_random_bytes(void *bytes, size_t length);

/* 0 to count - 1 in a random order, until the case ends. */
uint32_t *test_permutation(size_t count);

/* `plain` rounds, a third of that under a sanitizer or a sixth under emulation, and
 * FARCOPY_TEST_ROUNDS times as many. */
unsigned test_rounds(unsigned plain);

/* Spins below 100 us, which a sleep would overshoot. */
void test_sleep(uint64_t duration);

/* Runs `function` on `count` threads, each with its number, and joins them. */
void test_threads(unsigned count, void (*function)(unsigned number, void *shared), void *shared);

/* In the child a failed check aborts. It ends with _exit(0), which test_join checks. */
pid_t test_fork(void);
void test_join(pid_t child);

/* Collects this process's log until the case ends; count gives the lines that hold `words`. */
void test_log_capture(void);
unsigned test_log_count(const char *words);

#endif
