#include "card/protocol.h"
#include "harness/test.h"

#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

static void stop(void *argument)
{
    pid_t fabric = *(pid_t *)argument;
    int status = 0;
    check(kill(fabric, SIGTERM) == 0 && TEMP_FAILURE_RETRY(waitpid(fabric, &status, 0)) == fabric);
    check_that(status == 0, "the fabric ended with wait status %#x", status);
}

/* A library that is loaded already answers to its name, so the stand-in is what this process gets
 * for libibverbs.so.1 from here on. New processes find it on their search path. */
static void load_library(void)
{
    const char *others = getenv("LD_LIBRARY_PATH");
    void *library = dlopen(CARD_FOLDER "/libibverbs.so.1", RTLD_NOW);
    check_that(library, "%s", dlerror());
    check_that(dlopen("libibverbs.so.1", RTLD_NOW) == library,
               "this process has loaded the real libibverbs");
    test_setenv("LD_LIBRARY_PATH",
                others && *others ? test_text("%s:%s", CARD_FOLDER, others) : CARD_FOLDER);
}

void card_start(const char *settings)
{
    char *words[] = {CARD_FOLDER "/with-cards", (char *)(settings ? settings : ""), NULL};
    char folder[PATH_MAX] = "";
    pid_t *fabric = test_memory(1, sizeof *fabric);
    int ends[2];
    posix_spawn_file_actions_t actions;
    check(pipe2(ends, O_CLOEXEC) == 0 && posix_spawn_file_actions_init(&actions) == 0);
    check(posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO) == 0);
    int error = posix_spawn(fabric, words[0], &actions, NULL, words, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    ssize_t length = TEMP_FAILURE_RETRY(read(ends[0], folder, sizeof folder - 1));
    close(ends[0]);
    check_that(error == 0, "cannot start %s: %s", words[0], strerror(error));
    test_defer(stop, fabric);
    check_that(length > 0, "the fabric did not start");
    folder[length - 1] = '\0';
    test_setenv(FABRIC_VARIABLE, folder);
    card_use_host(0);
    load_library();
}

void card_use_host(int host)
{
    check(getenv(FABRIC_VARIABLE));
    fabric_enter(getenv(FABRIC_VARIABLE), host, test_setenv);
}

static command ask(verb what, int card, const char *text)
{
    command message = {.verb = what, .card = card};
    snprintf(message.text, sizeof message.text, "%s", text);
    int error = fabric_call_once(&message);
    check_that(error == 0, "card %d, '%s': %s", card, text, strerror(error));
    return message;
}

void card_set(int card, const char *settings)
{
    ask(SET_CARD, card, settings);
}

card_counts card_count(int card)
{
    return ask(COUNT_CARD, card, "").counts;
}

card_facts card_describe(int card)
{
    return ask(QUERY_CARD, card, "").view.facts;
}
