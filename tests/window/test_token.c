/* The user's own token, which guards a listener and a rendezvous when none is given. */
#include "window/ranks.h"

#include "util/thread.h"

#include <farcopy/backend/parse.h>
#include <farcopy/network.h>
#include <fcntl.h>
#include <glob.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define HOST "127.0.0.1"

/* Moves to a new and empty home, and gives the path of the token there. */
static const char *move_home(void)
{
    char *home = test_text("%s/home-XXXXXX", test_directory());
    check(mkdtemp(home));
    test_setenv("HOME", home);
    test_setenv("FARCOPY_TOKEN", NULL);
    return test_text("%s/.farcopy-token", home);
}

static void release(void *listener)
{
    check_ok(far_listener_release(listener));
}

static far_status listen_with(const node *owner, const char *token, uint32_t *port)
{
    far_listener_options options = {sizeof options, HOST, token, .flags = FAR_LISTENER_RECEIVES};
    far_listener *listener = NULL;
    FAR_TRY(far_listener_create(owner->agent, &options, &listener));
    test_defer(release, listener);
    return far_listener_port(listener, port);
}

static far_status fetch(uint32_t port, const char *token)
{
    void *bytes;
    size_t length;
    far_fetch_options options = {.size = sizeof options, .token = token};
    FAR_TRY(far_metadata_fetch(HOST, port, &options, &bytes, &length));
    far_free(bytes);
    return FAR_OK;
}

static void only_the_same_home_gets_in(void)
{
    struct stat file;
    char token[100];
    uint32_t port;
    const char *path = move_home();
    node *owner = node_start(NULL, "owner", NULL);
    check(stat(path, &file) != 0);
    check_ok(listen_with(owner, NULL, &port));
    check_ok(fetch(port, NULL));
    check_ok(far_metadata_send(HOST, port, NULL, "blob", 4));
    check(stat(path, &file) == 0 && (file.st_mode & ALLPERMS) == 0600);
    check(far_read_text(path, token, sizeof token));
    token[strcspn(token, "\n")] = '\0';
    check(strlen(token) == 64);

    move_home();
    check_error(fetch(port, NULL), FAR_ERR_AUTH, "FARCOPY_TOKEN");
    check_error(far_metadata_send(HOST, port, NULL, "blob", 4), FAR_ERR_AUTH, "FARCOPY_TOKEN");
    test_setenv("FARCOPY_TOKEN", token);
    check_ok(fetch(port, NULL));
}

static void an_empty_token_opens_nothing(void)
{
    uint32_t port;
    move_home();
    test_setenv("FARCOPY_TOKEN", "");
    check_ok(listen_with(node_start(NULL, "owner", NULL), "", &port));
    check_ok(fetch(port, NULL));
    move_home();
    test_setenv("FARCOPY_TOKEN", "");
    check_status(fetch(port, ""), FAR_ERR_AUTH);
}

static void write_token(const char *path, const char *text, mode_t mode)
{
    int file = open(path, O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0600);
    check(file >= 0 && write(file, text, strlen(text)) == (ssize_t)strlen(text));
    check(fchmod(file, mode) == 0 && close(file) == 0);
}

static void check_refused(const node *owner, far_status status, const char *words)
{
    uint32_t port;
    check_error(listen_with(owner, NULL, &port), status, words);
    check(test_error_says("FARCOPY_TOKEN"));
    check_ok(listen_with(owner, "given", &port));
    check_error(fetch(port, NULL), status, words);
    check_ok(fetch(port, "given"));
}

static void a_bad_file_or_home_is_refused(void)
{
    node *owner = node_start(NULL, "owner", NULL);
    const char *path = move_home();
    write_token(path, "secret\n", 0640);
    check_refused(owner, FAR_ERR_PERMISSION, path);
    write_token(path, "secret\n", 0602);
    check_refused(owner, FAR_ERR_PERMISSION, path);
    write_token(path, "\n", 0600);
    check_refused(owner, FAR_ERR_INVALID, path);
    write_token(path, test_text("%05000d", 1), 0600);
    check_refused(owner, FAR_ERR_INVALID, path);
    check(mkfifo(move_home(), 0600) == 0);
    check_refused(owner, FAR_ERR_PERMISSION, ".farcopy-token");
    write_token(path, "secret\n", 0600);
    check(symlink(path, move_home()) == 0);
    check_refused(owner, FAR_ERR_PERMISSION, "symbolic link");
    test_setenv("HOME", test_text("%s/missing", test_directory()));
    check_refused(owner, FAR_ERR_NOT_FOUND, "missing");
    test_setenv("HOME", "relative");
    check_refused(owner, FAR_ERR_NOT_FOUND, "home");
}

static void another_users_file_is_refused(void)
{
    const char *path = move_home();
    write_token(path, "secret\n", 0600);
    if (chown(path, geteuid() + 1, (gid_t)-1) != 0)
        skip_because("this user cannot give a file away");
    check_refused(node_start(NULL, "owner", NULL), FAR_ERR_PERMISSION, path);
}

enum { RACERS = 8 };

struct racer {
    far_agent *agent;
    char home[256];
    uint64_t start;
    far_listener *listener;
    uint32_t port;
};

static far_status listen_there(void *arguments)
{
    struct racer *self = arguments;
    check(setenv("HOME", self->home, 1) == 0);
    if (self->listener)
        release(self->listener);
    while (far_now() < self->start)
        test_sleep(FAR_MILLISECOND);
    FAR_TRY(far_listener_create(self->agent, NULL, &self->listener));
    return far_listener_port(self->listener, &self->port);
}

static far_status release_there(void *arguments)
{
    return far_listener_release(((struct racer *)arguments)->listener);
}

struct race {
    node *nodes[RACERS];
    struct racer racers[RACERS];
};

static void run_racer(unsigned number, void *shared)
{
    struct race *race = shared;
    check_ok(process_call(race->nodes[number]->home, listen_there, &race->racers[number],
                          sizeof(struct racer)));
}

static void processes_that_race_get_one_token(void)
{
    struct race race = {0};
    move_home();
    for (unsigned i = 0; i < RACERS; i++) {
        race.nodes[i] = node_start(process_start(NULL), test_text("racer%u", i), "interfaces=lo");
        race.racers[i].agent = race.nodes[i]->agent;
    }
    for (unsigned round = 0; round < test_rounds(10); round++) {
        const char *path = move_home();
        glob_t drafts;
        for (unsigned i = 0; i < RACERS; i++) {
            (void)snprintf(race.racers[i].home, sizeof race.racers[i].home, "%s", getenv("HOME"));
            race.racers[i].start = far_now() + 10 * FAR_MILLISECOND;
        }
        test_threads(RACERS, run_racer, &race);
        check(access(path, F_OK) == 0);
        check(glob(test_text("%s?*", path), 0, NULL, &drafts) == GLOB_NOMATCH);
        for (unsigned i = 0; i < RACERS; i++)
            check_ok(fetch(race.racers[i].port, NULL));
    }
    for (unsigned i = 0; i < RACERS; i++)
        check_ok(process_call(race.nodes[i]->home, release_there, &race.racers[i],
                              sizeof(struct racer)));
}

static void a_rendezvous_keeps_out_another_home(void)
{
    uint32_t port;
    far_group *group = NULL;
    node *owner = node_start(NULL, "owner", NULL);
    move_home();
    check_ok(listen_with(owner, NULL, &port));
    move_home();
    test_setenv("FARCOPY_RANK", "1");
    test_setenv("FARCOPY_SIZE", "2");
    far_group_options options = {sizeof options, PATIENCE,
                                 .rendezvous = test_text(HOST ":%u", port)};
    check_error(far_group_join(owner->agent, &options, &group), FAR_ERR_AUTH, "FARCOPY_TOKEN");
}

int main(int argc, char **argv)
{
    static const test_case cases[] = {
        TEST(only_the_same_home_gets_in),        TEST(an_empty_token_opens_nothing),
        TEST(a_bad_file_or_home_is_refused),     TEST(another_users_file_is_refused),
        TEST(processes_that_race_get_one_token), TEST(a_rendezvous_keeps_out_another_home),
    };
    return test_main(argc, argv, cases, FAR_COUNT(cases));
}
