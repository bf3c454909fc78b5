/* Gives an agent's metrics to `farcopy top` and `farcopy metrics`. The loop only notices a client.
 * A work queue answers it, since the text may be long and the client slow. */
#include "core/agent.h"

#include <farcopy/backend/clock.h>

#include <errno.h>
#include <stdio.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#define PAUSE_AFTER_FAILURE (50 * FAR_MILLISECOND)

static bool is_trusted(int client)
{
    struct ucred peer;
    return getsockopt(client, SOL_SOCKET, SO_PEERCRED, &peer, &(socklen_t){sizeof peer}) == 0 &&
           (peer.uid == geteuid() || peer.uid == 0);
}

/* A client that stops reading gets a text without its end, after a second. */
static void send_metrics(far_agent *agent, int client)
{
    const struct timeval timeout = {.tv_sec = 1};
    char *text;
    if (setsockopt(client, SOL_SOCKET, SO_SNDTIMEO, &timeout, sizeof timeout) != 0 ||
        far_agent_metrics(agent, &text) != FAR_OK)
        return;
    struct iovec parts[] = {{text, strlen(text)}, {FAR_METRICS_END, strlen(FAR_METRICS_END)}};
    (void)sendmsg(client, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2}, MSG_NOSIGNAL);
    far_free(text);
}

static far_status await_client(far_metrics_socket *self)
{
    return far_loop_watch(self->queue.agent->loop, &self->watch, EPOLLIN | EPOLLONESHOT);
}

static void answer(far_task *task)
{
    far_metrics_socket *self = FAR_CONTAINER(task, far_metrics_socket, answer);
    int client = FAR_OWN(accept4(self->watch.descriptor, NULL, NULL, SOCK_CLOEXEC));
    if (client < 0)
        far_nap(PAUSE_AFTER_FAILURE); /* without a free descriptor, the socket stays readable */
    else if (is_trusted(client))
        send_metrics(self->queue.agent, client);
    far_descriptor_close(client);
    (void)await_client(self); /* changing a watch does not fail */
}

static void on_client(far_watch *watch, uint32_t events)
{
    (void)events;
    far_metrics_socket *self = FAR_CONTAINER(watch, far_metrics_socket, watch);
    if (!self->closing)
        (void)far_work_queue_add(&self->queue, &self->answer);
}

void far_metrics_socket_open(far_metrics_socket *self, far_agent *agent)
{
    struct sockaddr_un address = {.sun_family = AF_UNIX};
    int length = snprintf(address.sun_path + 1, sizeof address.sun_path - 1,
                          FAR_METRICS_SOCKET "%016" PRIx64, agent->self->identity.incarnation);
    socklen_t size = (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
    int descriptor = FAR_OWN(socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    *self = (far_metrics_socket){.queue = {.agent = agent, .width = 1},
                                 .watch = {on_client, descriptor},
                                 .answer.run = answer};
    bool listens = descriptor >= 0 && bind(descriptor, (struct sockaddr *)&address, size) == 0 &&
                   listen(descriptor, SOMAXCONN) == 0;
    if ((listens ? await_client(self) : far_fail_errno(errno, "its socket")) == FAR_OK)
        return;
    far_log(FAR_LOG_INFO, "`farcopy top` will not see '%s': %s", agent->self->name,
            far_last_error());
    far_descriptor_close(descriptor);
    self->queue.agent = NULL;
}

static void stop_watching(void *argument)
{
    far_metrics_socket *self = argument;
    self->closing = true;
    far_loop_unwatch(self->queue.agent->loop, &self->watch);
}

void far_metrics_socket_close(far_metrics_socket *self)
{
    if (!self->queue.agent)
        return;
    far_loop_call(self->queue.agent->loop, stop_watching, self);
    far_work_queue_finish(&self->queue);
    /* An answer that was under way has begun to watch again. */
    far_loop_call(self->queue.agent->loop, stop_watching, self);
    far_descriptor_close(self->watch.descriptor);
}
