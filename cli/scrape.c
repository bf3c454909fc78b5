#include "scrape.h"

#include "core/metrics.h"

#include <farcopy/backend/array.h>
#include <farcopy/backend/clock.h>
#include <farcopy/backend/error.h>

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define MOST_TEXT (256 * FAR_MIB)

/* Anybody can bind such a name, so the kernel is asked whose the socket is. */
static far_status add_agent(struct scrape *scrape, const char *id, pid_t pid)
{
    struct scraped_agent agent = {0};
    (void)snprintf(agent.id, sizeof agent.id, "%s", id);
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    char *end = stpcpy(stpcpy(address.sun_path + 1, FAR_METRICS_SOCKET), agent.id);
    FAR_TRY(FAR_RESERVE(scrape->agents, scrape->capacity, scrape->count + 1));
    if ((agent.socket = socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0)) < 0)
        return far_fail_errno(errno, "socket");

    struct ucred owner;
    if (connect(agent.socket, (struct sockaddr *)&address, (socklen_t)(end - (char *)&address)) ==
            0 &&
        getsockopt(agent.socket, SOL_SOCKET, SO_PEERCRED, &owner, &(socklen_t){sizeof owner}) ==
            0 &&
        (owner.uid == geteuid() || geteuid() == 0) && (!pid || owner.pid == pid)) {
        agent.pid = owner.pid;
        scrape->agents[scrape->count++] = agent;
    } else {
        (void)close(agent.socket);
    }
    return FAR_OK;
}

static bool is_known(const struct scrape *scrape, const char *id)
{
    for (size_t i = 0; i < scrape->count; i++)
        if (strcmp(scrape->agents[i].id, id) == 0)
            return true;
    return false;
}

/* The kernel lists a name once for the socket that listens, and again for each connection. */
static far_status find_agents(struct scrape *scrape, pid_t pid)
{
    FILE *sockets = fopen("/proc/net/unix", "re");
    if (!sockets)
        return far_fail_errno(errno, "/proc/net/unix");
    far_status status = FAR_OK;
    for (char line[512]; status == FAR_OK && fgets(line, sizeof line, sockets);) {
        char id[17];
        const char *name = strstr(line, " @" FAR_METRICS_SOCKET);
        if (name && sscanf(name, " @" FAR_METRICS_SOCKET "%16[0-9a-f]", id) == 1 &&
            !is_known(scrape, id))
            status = add_agent(scrape, id, pid);
    }
    (void)fclose(sockets);
    return status;
}

static far_status receive(struct scraped_agent *agent)
{
    FAR_TRY(FAR_RESERVE(agent->text, agent->capacity, agent->length + 64 * FAR_KIB));
    ssize_t got =
        read(agent->socket, agent->text + agent->length, agent->capacity - agent->length - 1);
    agent->length += got > 0 ? (size_t)got : 0;
    if (got > 0 ? agent->length < MOST_TEXT : got < 0 && errno == EAGAIN)
        return FAR_OK;

    (void)close(agent->socket);
    agent->socket = -1;
    agent->text[agent->length] = '\0';
    agent->answered = strstr(agent->text, "\n" FAR_METRICS_END);
    return agent->answered ? samples_parse(agent->text, &agent->samples) : FAR_OK;
}

static far_status receive_all(struct scrape *scrape, struct pollfd *sockets, uint64_t until)
{
    for (uint64_t now; (now = far_now()) < until;) {
        bool waiting = false;
        for (size_t i = 0; i < scrape->count; i++) {
            sockets[i] = (struct pollfd){scrape->agents[i].socket, POLLIN, 0};
            waiting |= sockets[i].fd >= 0;
        }
        if (!waiting)
            break;
        struct timespec rest = far_timespec(until - now);
        if (ppoll(sockets, scrape->count, &rest, NULL) < 0 && errno != EINTR)
            return far_fail_errno(errno, "poll");
        for (size_t i = 0; i < scrape->count; i++)
            if (sockets[i].revents)
                FAR_TRY(receive(&scrape->agents[i]));
    }
    return FAR_OK;
}

static int by_process(const void *left, const void *right)
{
    const struct scraped_agent *a = left;
    const struct scraped_agent *b = right;
    return a->pid != b->pid ? (a->pid > b->pid) - (a->pid < b->pid) : strcmp(a->id, b->id);
}

far_status scrape_agents(struct scrape *scrape, pid_t pid, uint64_t timeout)
{
    *scrape = (struct scrape){.began_at = far_now()};
    FAR_TRY(find_agents(scrape, pid));
    if (scrape->count == 0)
        return FAR_OK;
    qsort(scrape->agents, scrape->count, sizeof *scrape->agents, by_process);
    struct pollfd *sockets = calloc(scrape->count, sizeof *sockets);
    if (!sockets)
        return FAR_FAIL_MEMORY("the list of agents");
    far_status status = receive_all(scrape, sockets, far_after(far_now(), timeout));
    free(sockets);
    return status;
}

void scrape_free(struct scrape *scrape)
{
    for (size_t i = 0; i < scrape->count; i++) {
        if (scrape->agents[i].socket >= 0)
            (void)close(scrape->agents[i].socket);
        samples_free(&scrape->agents[i].samples);
        free(scrape->agents[i].text);
    }
    free(scrape->agents);
}
