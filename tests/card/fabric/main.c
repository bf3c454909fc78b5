/* Usage: with-cards SETTINGS [COMMAND...]
 *
 * Serves stand-in cards for as long as the command runs, and exits as it did. Without a command it
 * prints its folder, and serves until it gets SIGTERM or its parent dies. */
#include "fabric.h"

#include <limits.h>
#include <poll.h>
#include <signal.h>
#include <spawn.h>
#include <sys/epoll.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/signalfd.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <time.h>

const char *folder;

static int listener, signals, poller;

void die(const char *what)
{
    fprintf(stderr, "with-cards: %s: %s\n", what, strerror(errno));
    exit(1);
}

void *allocate(size_t bytes)
{
    void *memory = calloc(1, bytes);
    if (!memory)
        die("calloc");
    return memory;
}

uint64_t clock_now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * NANOSECONDS + (uint64_t)time.tv_nsec;
}

static void watch(int descriptor, void *meaning)
{
    struct epoll_event event = {EPOLLIN, {.ptr = meaning}};
    if (descriptor < 0 || epoll_ctl(poller, EPOLL_CTL_ADD, descriptor, &event) != 0)
        die("watching a descriptor");
}

/* Gives false once the client has no more to say. */
static bool serve_one(client *caller)
{
    command message;
    int descriptors[MOST_DESCRIPTORS] = {-1, -1, -1};
    _Alignas(struct cmsghdr) char control[CMSG_SPACE(sizeof descriptors)];
    struct msghdr header = {.msg_iov = &(struct iovec){&message, sizeof message},
                            .msg_iovlen = 1,
                            .msg_control = control,
                            .msg_controllen = CMSG_LEN(sizeof descriptors)};
    ssize_t length = recvmsg(caller->socket, &header, MSG_DONTWAIT);
    if (length < 0 && errno == EAGAIN)
        return false;
    if (length != sizeof message) {
        client_remove(caller);
        return false;
    }
    struct cmsghdr *rights = CMSG_FIRSTHDR(&header);
    if (rights)
        memcpy(descriptors, CMSG_DATA(rights), rights->cmsg_len - CMSG_LEN(0));
    message.error = client_serve(caller, &message, descriptors);
    for (size_t i = 0; i < COUNT(descriptors); i++)
        if (descriptors[i] >= 0)
            close(descriptors[i]);
    if (message.verb == DOORBELL || message.verb == RAISE_CQ_EVENT)
        return true;
    (void)fabric_send(caller->socket, &message, NULL); /* If it has died, the next read says so. */
    return false;
}

static void sleep_until(uint64_t time)
{
    uint64_t now = clock_now();
    if (time <= now)
        return;
    struct timespec left = {(time_t)((time - now) / NANOSECONDS),
                            (long)((time - now) % NANOSECONDS)};
    (void)ppoll(&(struct pollfd){poller, POLLIN, 0}, 1, time == NEVER ? NULL : &left, NULL);
}

/* Returns when a signal comes. */
static void serve(void)
{
    for (;; sleep_until(transport_run())) {
        struct epoll_event ready[256];
        int count = epoll_wait(poller, ready, COUNT(ready), 0);
        for (int i = 0; i < count; i++) {
            if (ready[i].data.ptr == &signals)
                return;
            if (ready[i].data.ptr == &listener) {
                int socket = accept(listener, NULL, NULL);
                watch(socket, client_add(socket));
                continue;
            }
            while (serve_one(ready[i].data.ptr))
                continue;
        }
    }
}

static void open_sockets(void)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    snprintf(address.sun_path, sizeof address.sun_path, "%s/socket", folder);
    poller = epoll_create1(EPOLL_CLOEXEC);
    listener = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    if (bind(listener, (struct sockaddr *)&address, sizeof address) != 0 ||
        listen(listener, SOMAXCONN) != 0)
        die(address.sun_path);
    watch(listener, &listener);
    watch(signals, &signals);
}

/* Gives the signal mask as it was. */
static sigset_t catch_signals(void)
{
    sigset_t ending, before;
    sigemptyset(&ending);
    sigaddset(&ending, SIGTERM);
    sigaddset(&ending, SIGINT);
    sigaddset(&ending, SIGHUP);
    sigaddset(&ending, SIGCHLD);
    sigaction(SIGCHLD, &(struct sigaction){.sa_handler = SIG_DFL, .sa_flags = SA_NOCLDSTOP}, NULL);
    signals = signalfd(-1, &ending, SFD_CLOEXEC);
    sigaddset(&ending, SIGPIPE);
    sigprocmask(SIG_BLOCK, &ending, &before);
    prctl(PR_SET_PDEATHSIG, SIGTERM);
    return before;
}

static void set_variable(const char *name, const char *value)
{
    if (setenv(name, value, 1) != 0)
        die(name);
}

static pid_t launch(char **words, const sigset_t *mask)
{
    char path[2 * PATH_MAX];
    const char *others = getenv("LD_LIBRARY_PATH");
    snprintf(path, sizeof path, "%s%s%s", CARD_FOLDER, others && *others ? ":" : "",
             others ? others : "");
    set_variable("LD_LIBRARY_PATH", path);
    set_variable(FABRIC_VARIABLE, folder);
    fabric_enter(folder, 0, set_variable);
    pid_t child;
    posix_spawnattr_t attributes;
    posix_spawnattr_init(&attributes);
    posix_spawnattr_setsigmask(&attributes, mask);
    posix_spawnattr_setflags(&attributes, POSIX_SPAWN_SETSIGMASK);
    errno = posix_spawnp(&child, words[0], NULL, &attributes, words, environ);
    if (errno)
        die(words[0]);
    return child;
}

int main(int argc, char **argv)
{
    static char name[] = "/dev/shm/stand-in-cards-XXXXXX";
    if (argc < 2) {
        fputs("usage: with-cards SETTINGS [COMMAND...]; tests/card/card.h lists them\n", stderr);
        return 2;
    }
    sigset_t mask = catch_signals();
    folder = mkdtemp(name);
    if (!folder || atexit(sysfs_remove) != 0)
        die(name);
    if (!cards_create(argv[1]))
        return 2;
    open_sockets();
    pid_t child = argc > 2 ? launch(argv + 2, &mask) : 0;
    if (!child && (puts(folder) < 0 || fflush(stdout) != 0))
        die("printing the folder");

    struct rlimit descriptors;
    getrlimit(RLIMIT_NOFILE, &descriptors);
    descriptors.rlim_cur = descriptors.rlim_max;
    setrlimit(RLIMIT_NOFILE, &descriptors);
    prctl(PR_SET_TIMERSLACK, 1000);
    serve();

    int status = 0;
    if (child && waitpid(child, &status, WNOHANG) == 0) {
        kill(child, SIGTERM);
        return 1;
    }
    return WIFSIGNALED(status) ? 128 + WTERMSIG(status) : WEXITSTATUS(status);
}
