/* Moves packets between endpoints, over Unix sockets. */
#include "ofi/standin/standin.h"

#include <errno.h>
#include <poll.h>
#include <signal.h>
#include <stddef.h>
#include <sys/eventfd.h>
#include <sys/random.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <sys/un.h>
#include <time.h>
#include <unistd.h>

enum { PACKET_BYTES = 64 << 10, MOST_SOCKETS = 1024 };

typedef struct header {
    uint64_t sender;
    request *request;
    char *local;
    uint64_t key, address, length;
    bool writes, is_answer;
    int error;
} header;

typedef struct packet {
    TAILQ_ENTRY(packet) entry;
    uint64_t due;
    char *target; /* of an emulated write whose key has been checked */
    header header;
    char bytes[];
} packet;

TAILQ_HEAD(packets, packet);

typedef struct channel {
    LIST_ENTRY(channel) entry;
    int socket;    /* or -1 once the peer is gone */
    uint64_t peer; /* on the side that posts */
    bool greeted;
    struct packets outgoing, arrived;
} channel;

pthread_mutex_t fabric_lock = PTHREAD_MUTEX_INITIALIZER;

static pthread_mutex_t life_lock = PTHREAD_MUTEX_INITIALIZER;
static LIST_HEAD(, endpoint) endpoints;
static pthread_t thread;
static size_t holders;
static bool stopping;
static int doorbell;
static unsigned seed;

static uint64_t now(void)
{
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (uint64_t)time.tv_sec * 1000000000 + (uint64_t)time.tv_nsec;
}

static unsigned chance(unsigned bound)
{
    return (unsigned)rand_r(&seed) % bound;
}

/* A card's accesses are none of a sanitizer's business, so the kernel makes them. */
static void copy(void *to, const void *from, size_t length)
{
    struct iovec destination = {to, length};
    struct iovec source = {(void *)(uintptr_t)from, length}; /* NOLINT(performance-no-int-to-ptr) */
    bool memory_is_mapped =
        syscall(SYS_process_vm_readv, getpid(), &destination, 1, &source, 1, 0) == (long)length;
    RULE(memory_is_mapped);
}

static size_t payload_of(const header *head)
{
    return head->writes != head->is_answer && !head->error ? head->length : 0;
}

static packet *make_packet(header head)
{
    packet *made = malloc(sizeof *made + payload_of(&head));
    RULE(made);
    *made = (packet){.header = head};
    return made;
}

/* ---- Channels ---- */

static socklen_t address_of(uint64_t name, struct sockaddr_un *address)
{
    *address = (struct sockaddr_un){.sun_family = AF_UNIX};
    int length = sprintf(address->sun_path + 1, "stand-in-fabric-%llx", (unsigned long long)name);
    return (socklen_t)(offsetof(struct sockaddr_un, sun_path) + 1 + (size_t)length);
}

static int make_socket(void)
{
    int made = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_NONBLOCK | SOCK_CLOEXEC, 0);
    RULE(made >= 0);
    return made;
}

static channel *add_channel(endpoint *self, int socket, uint64_t peer)
{
    channel *made = allocate(sizeof *made);
    made->socket = socket;
    made->peer = peer;
    TAILQ_INIT(&made->outgoing);
    TAILQ_INIT(&made->arrived);
    LIST_INSERT_HEAD(&self->channels, made, entry);
    return made;
}

static void hang_up(channel *way)
{
    if (way->socket >= 0)
        close(way->socket);
    way->socket = -1;
}

static channel *channel_to(endpoint *self, uint64_t peer)
{
    channel *way;
    LIST_FOREACH (way, &self->channels, entry)
        if (way->peer == peer)
            return way;
    struct sockaddr_un address;
    socklen_t length = address_of(peer, &address);
    way = add_channel(self, make_socket(), peer);
    if (connect(way->socket, (struct sockaddr *)&address, length) != 0)
        hang_up(way);
    return way;
}

static void send_packets(channel *way)
{
    for (packet *next = TAILQ_FIRST(&way->outgoing), *after; way->socket >= 0 && next;
         next = after) {
        after = TAILQ_NEXT(next, entry);
        size_t payload = payload_of(&next->header);
        if (payload && !next->header.is_answer)
            copy(next->bytes, next->header.local, payload);
        if (send(way->socket, &next->header, sizeof(header) + payload, MSG_NOSIGNAL) < 0 &&
            errno == EAGAIN)
            return;
        TAILQ_REMOVE(&way->outgoing, next, entry);
        free(next);
    }
}

static void receive_packets(channel *way)
{
    static struct {
        header header;
        char bytes[PACKET_BYTES];
    } buffer;
    while (way->socket >= 0) {
        ssize_t length = recv(way->socket, &buffer, sizeof buffer, 0);
        if (length == 0)
            hang_up(way);
        if (length <= 0)
            return;
        packet *arrived = make_packet(buffer.header);
        memcpy(arrived->bytes, buffer.bytes, payload_of(&buffer.header));
        arrived->due = now() + chance(chance(500) ? 100000 : 3000000);
        TAILQ_INSERT_TAIL(&way->arrived, arrived, entry);
    }
}

/* ---- Serving ---- */

static int find_target(const endpoint *self, const header *head, char **target)
{
    bool known = self->domain->cxi;
    for (size_t i = 0; i < self->peers->count; i++)
        known |= self->peers->names[i] == head->sender;
    if (!known)
        return FI_EHOSTUNREACH;
    const region *found = find_region(self->domain, head->key);
    if (!found || !(found->access & (head->writes ? FI_REMOTE_WRITE : FI_REMOTE_READ)) ||
        (self->domain->cxi && (found->bound != self || !found->enabled)))
        return FI_EINVAL;
    uint64_t offset = head->address - (self->domain->cxi ? 0 : found->address);
    if (offset > found->length || head->length > found->length - offset)
        return FI_EINVAL;
    *target = found->bytes + offset;
    return 0;
}

static void serve(const endpoint *self, channel *way, const packet *asked)
{
    header head = asked->header;
    char *target = asked->target;
    head.is_answer = true;
    head.error = target ? 0 : find_target(self, &head, &target);
    if (head.error && head.writes && self->domain->emulates_writes) {
        self->events->errors++;
        return;
    }
    packet *answer = make_packet(head);
    if (!head.error)
        copy(head.writes ? target : answer->bytes, head.writes ? asked->bytes : target,
             head.length);
    TAILQ_INSERT_TAIL(&way->outgoing, answer, entry);
}

static void take_answer(endpoint *self, const packet *answer)
{
    request *asked = answer->header.request;
    if (payload_of(&answer->header))
        copy(answer->header.local, answer->bytes, answer->header.length);
    if (answer->header.error)
        asked->error = answer->header.error;
    if (--asked->packets_left)
        return;
    asked->local->requests--;
    self->request_count--;
    TAILQ_REMOVE(&self->requests, asked, entry);
    TAILQ_INSERT_TAIL(&self->queue->done, asked, entry);
    if (self->queue->signal >= 0)
        eventfd_write(self->queue->signal, 1);
}

/* Returns whether any packet is waiting for its time. */
static bool run_packets(endpoint *self, channel *way, bool in_poll)
{
    bool waiting = false;
    uint64_t time = now();
    for (packet *each = TAILQ_FIRST(&way->arrived), *next; each; each = next) {
        next = TAILQ_NEXT(each, entry);
        bool answer = each->header.is_answer;
        bool emulated = !answer && each->header.writes && self->domain->emulates_writes;
        if (emulated != in_poll || !(answer || way->greeted || self->domain->cxi))
            continue;
        if (emulated && !each->target && find_target(self, &each->header, &each->target) == 0)
            continue;
        waiting |= each->due > time;
        if (each->due > time)
            continue;
        TAILQ_REMOVE(&way->arrived, each, entry);
        if (answer)
            take_answer(self, each);
        else
            serve(self, way, each);
        free(each);
    }
    return waiting;
}

void card_poll(endpoint *self)
{
    RULE(!self->domain->closing);
    channel *way;
    LIST_FOREACH (way, &self->channels, entry) {
        if (way->peer || TAILQ_EMPTY(&way->arrived) ||
            (way->greeted && !self->domain->emulates_writes))
            continue;
        way->greeted = true;
        run_packets(self, way, true);
        eventfd_write(doorbell, 1);
    }
}

/* ---- The thread ---- */

static bool run_endpoint(endpoint *self, struct pollfd *sockets, size_t *count)
{
    bool waiting = false;
    for (int socket;
         (socket = accept4(self->listener, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC)) >= 0;)
        add_channel(self, socket, 0);
    sockets[(*count)++] = (struct pollfd){self->listener, POLLIN, 0};
    channel *way;
    LIST_FOREACH (way, &self->channels, entry) {
        receive_packets(way);
        waiting |= run_packets(self, way, false);
        send_packets(way);
        RULE(*count + 1 < MOST_SOCKETS);
        if (way->socket >= 0)
            sockets[(*count)++] = (struct pollfd){
                way->socket, TAILQ_EMPTY(&way->outgoing) ? POLLIN : POLLIN | POLLOUT, 0};
    }
    return waiting;
}

static void *run_cards(void *unused)
{
    static struct pollfd sockets[MOST_SOCKETS];
    pthread_mutex_lock(&fabric_lock);
    while (!stopping) {
        size_t count = 1;
        bool waiting = false;
        sockets[0] = (struct pollfd){doorbell, POLLIN, 0};
        eventfd_read(doorbell, &(eventfd_t){0});
        endpoint *each;
        LIST_FOREACH (each, &endpoints, entry)
            waiting |= run_endpoint(each, sockets, &count);
        pthread_mutex_unlock(&fabric_lock);
        syscall(SYS_ppoll, sockets, count, waiting ? &(struct timespec){0, 30000} : NULL, NULL, 0);
        pthread_mutex_lock(&fabric_lock);
    }
    pthread_mutex_unlock(&fabric_lock);
    return unused;
}

void card_hold(void)
{
    pthread_mutex_lock(&life_lock);
    if (holders++ == 0) {
        sigset_t all;
        sigset_t before;
        sigfillset(&all);
        stopping = false;
        seed = (unsigned)now();
        RULE((doorbell = eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC)) >= 0);
        pthread_sigmask(SIG_SETMASK, &all, &before);
        RULE(pthread_create(&thread, NULL, run_cards, NULL) == 0);
        pthread_sigmask(SIG_SETMASK, &before, NULL);
    }
    pthread_mutex_unlock(&life_lock);
}

void card_release(void)
{
    pthread_mutex_lock(&life_lock);
    if (--holders == 0) {
        pthread_mutex_lock(&fabric_lock);
        stopping = true;
        eventfd_write(doorbell, 1);
        pthread_mutex_unlock(&fabric_lock);
        pthread_join(thread, NULL);
        close(doorbell);
    }
    pthread_mutex_unlock(&life_lock);
}

/* ---- Endpoints ---- */

void card_attach(endpoint *self)
{
    struct sockaddr_un address;
    RULE(getrandom(&self->name, sizeof self->name, 0) == sizeof self->name);
    socklen_t length = address_of(self->name, &address);
    self->listener = make_socket();
    RULE(bind(self->listener, (struct sockaddr *)&address, length) == 0);
    RULE(listen(self->listener, MOST_PEERS) == 0);
    LIST_INSERT_HEAD(&endpoints, self, entry);
    eventfd_write(doorbell, 1);
}

void card_detach(endpoint *self)
{
    LIST_REMOVE(self, entry);
    close(self->listener);
    for (channel *way = LIST_FIRST(&self->channels), *after; way; way = after) {
        after = LIST_NEXT(way, entry);
        hang_up(way);
        TAILQ_CONCAT(&way->arrived, &way->outgoing, entry);
        for (packet *each = TAILQ_FIRST(&way->arrived), *next; each; each = next) {
            next = TAILQ_NEXT(each, entry);
            free(each);
        }
        free(way);
    }
    for (request *each = TAILQ_FIRST(&self->requests), *next; each; each = next) {
        next = TAILQ_NEXT(each, entry);
        each->local->requests--;
        free(each);
    }
    eventfd_write(doorbell, 1);
}

ssize_t card_post(endpoint *self, const struct fi_msg_rma *message, bool writes)
{
    RULE(!self->domain->closing);
    RULE(message->iov_count == 1 && message->rma_iov_count == 1);
    RULE(message->addr < self->peers->count && message->desc && message->desc[0]);
    RULE(!self->domain->cxi || self->domain->hybrid);
    region *local = message->desc[0];
    uint64_t offset = (uintptr_t)message->msg_iov->iov_base - local->address;
    uint64_t length = message->msg_iov->iov_len;
    RULE(local->domain == self->domain && local->access & (writes ? FI_WRITE : FI_READ));
    RULE(offset <= local->length && length <= local->length - offset);
    RULE(length && length == message->rma_iov->len);
    RULE(!self->uses_shm && !(local->mapping && self->uses_cuda));
    if (self->request_count == MOST_REQUESTS || !chance(200))
        return -FI_EAGAIN;

    request *made = allocate(sizeof *made);
    made->context = message->context;
    made->local = local;
    local->requests++;
    self->request_count++;
    TAILQ_INSERT_TAIL(&self->requests, made, entry);
    channel *way = channel_to(self, self->peers->names[message->addr]);
    if (TAILQ_EMPTY(&way->outgoing))
        eventfd_write(doorbell, 1);
    for (uint64_t at = 0; at < length; at += PACKET_BYTES, made->packets_left++) {
        packet *next =
            make_packet((header){.sender = self->name,
                                 .request = made,
                                 .local = local->bytes + offset + at,
                                 .key = message->rma_iov->key,
                                 .address = message->rma_iov->addr + at,
                                 .length = length - at < PACKET_BYTES ? length - at : PACKET_BYTES,
                                 .writes = writes});
        TAILQ_INSERT_TAIL(&way->outgoing, next, entry);
    }
    return 0;
}
