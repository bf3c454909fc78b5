/* The log never holds up an agent, and names stay text. */
#include "harness/plan.h"

#include <farcopy/network.h>

#include <fcntl.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { FLOOD = 30000 }; /* lines, which are more than the log keeps */

static pthread_mutex_t obstacle = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint lines_seen;
static atomic_uint drops_told;
static atomic_uint last_number;

static void count_line(far_log_level level, const char *line)
{
    (void)level;
    pthread_mutex_lock(&obstacle);
    pthread_mutex_unlock(&obstacle);
    unsigned number = (unsigned)strtoul(line, NULL, 10);
    if (strstr(line, "were dropped")) {
        drops_told += number;
    } else {
        check(number > last_number);
        last_number = number;
        lines_seen++;
    }
}

static void log_numbered_lines(unsigned count)
{
    for (unsigned number = 1; number <= count; number++)
        far_log(FAR_LOG_WARN, "%u %*s", number, (int)(number % 200), "");
}

static void *flood(void *done)
{
    log_numbered_lines(FLOOD);
    atomic_store((atomic_bool *)done, true);
    return NULL;
}

static void a_stuck_handler_costs_the_oldest_lines_and_they_are_counted(void)
{
    static atomic_bool done;
    pthread_t thread;
    node *here = node_start(NULL, "here", "log=warn");
    far_log_redirect(count_line);
    pthread_mutex_lock(&obstacle);
    check(pthread_create(&thread, NULL, flood, &done) == 0);
    for (uint64_t until = far_now() + PATIENCE; !done && far_now() < until;)
        test_sleep(FAR_MILLISECOND);
    bool passed = done;
    pthread_mutex_unlock(&obstacle);
    check(pthread_join(thread, NULL) == 0 && passed);
    check_soon(last_number == FLOOD);
    far_log_redirect(NULL);
    check(drops_told > 0 && lines_seen + drops_told == FLOOD);

    char *metrics;
    check_ok(far_agent_metrics(here->agent, &metrics));
    check(strstr(metrics, test_text("log_lines_dropped_total{agent=\"here\"} %u\n", drops_told)));
    far_free(metrics);
}

static far_status fill_stderr(void *unused)
{
    (void)unused;
    int ends[2];
    check(pipe(ends) == 0 && dup2(ends[1], STDERR_FILENO) >= 0);
    size_t size = (size_t)fcntl(ends[1], F_GETPIPE_SZ);
    char *bytes = calloc(size, 1);
    check(bytes && write(ends[1], bytes, size) == (ssize_t)size);
    free(bytes);
    return FAR_OK;
}

/* The owner's loop logs each connection that ends. The harness checks that its process exits. */
static void an_agent_with_a_full_stderr_serves_and_exits(void)
{
    process *home = process_start(NULL);
    node *owner = node_start(home, "owner", "log=debug");
    buffer *owned = buffer_create(owner, &host_medium, FAR_MIB);
    buffer_open(owned, 0);
    check_ok(process_call(home, fill_stderr, NULL, 0));
    node *visitor = node_start(NULL, "visitor", "log=warn timeout=10s");
    for (int visit = 0; visit < 3; visit++) {
        far_peer *peer = node_meet(visitor, owner);
        far_status status = node_notify(visitor, peer, "", 0);
        if (status != FAR_OK)
            process_kill(home);
        check_ok(status);
        check_ok(node_remove(visitor, peer));
    }
}

static void write_slowly(far_log_level level, const char *line)
{
    (void)level;
    test_sleep(2 * FAR_MILLISECOND);
    check(write(STDERR_FILENO, line, 1) == 1);
}

/* The fork comes while lines wait, and neither process may write the other's. */
static far_status log_fork_and_exit(void *path)
{
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0600);
    check(file >= 0 && dup2(file, STDERR_FILENO) >= 0);
    far_log_redirect(write_slowly);
    for (int i = 0; i < 50; i++)
        far_log(FAR_LOG_WARN, "parent");
    pid_t child = test_fork();
    for (int i = 0; i < 50; i++)
        far_log(FAR_LOG_WARN, child ? "parent" : "child");
    if (!child)
        exit(0);
    test_join(child);
    for (int i = 0; i < 50; i++)
        far_log(FAR_LOG_WARN, "parent");
    return FAR_OK;
}

static void each_line_is_written_once_across_a_fork_and_an_exit(void)
{
    if (TEST_SANITIZED)
        skip_because("a sanitizer does not survive a fork among threads");
    char path[512];
    char written[512] = "";
    snprintf(path, sizeof path, "%s/stderr", test_directory());
    check_ok(process_call(process_start(NULL), log_fork_and_exit, path, sizeof path));
    test_clean_up();
    int file = open(path, O_RDONLY | O_CLOEXEC);
    check(read(file, written, sizeof written - 1) == 200 && close(file) == 0);
    unsigned children = 0;
    for (const char *at = written; *at; at++)
        children += *at == 'c';
    check(children == 50);
}

static void a_name_stays_text(void)
{
    /* A newline, an escape, a stray byte, a line separator, a surrogate and a long form of '/'. */
    const char *name = "\xc3\xa9\n\x1b\xff\xe2\x80\xa8\xed\xa0\x80\xc0\xaf\"";
    const char *shown = "\xc3\xa9\\x0a\\x1b\\xff\\xe2\\x80\\xa8\\xed\\xa0\\x80\\xc0\\xaf\"";
    const char *label = "\"\xc3\xa9\\n\\\\x1b\\\\xff\\\\xe2\\\\x80\\\\xa8\\\\xed\\\\xa0\\\\x80"
                        "\\\\xc0\\\\xaf\\\"\"";
    test_log_capture();
    node *owner = node_start(NULL, "owner", "log=debug");
    node *odd = node_start(NULL, name, NULL);
    far_peer *peer = node_meet(odd, owner);
    note received;
    check_ok(node_notify(odd, peer, "", 0));
    check_ok(node_receive(owner, PATIENCE, &received));
    check(strcmp(received.sender, name) == 0);
    check_error(far_peer_find(owner->agent, name, &peer), FAR_ERR_NOT_FOUND, shown);

    char *metrics;
    check_ok(far_agent_metrics(odd->agent, &metrics));
    check(strstr(metrics, label));
    far_free(metrics);

    node_destroy(odd);
    check_soon(test_log_count(shown) > 0);
    check(test_log_count("\n") == 0);
    node_start(NULL, "quiet", "log=warn");
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(a_stuck_handler_costs_the_oldest_lines_and_they_are_counted),
        TEST(an_agent_with_a_full_stderr_serves_and_exits),
        TEST(each_line_is_written_once_across_a_fork_and_an_exit),
        TEST(a_name_stays_text),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
