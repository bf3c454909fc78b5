#include "tcp/relay.h"

#include "net/handshake.h"
#include "net/socket.h"

#include <farcopy/backend/fork.h>

#include <errno.h>
#include <poll.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_CONNECTIONS = 64, MOST_BYTES = 16 << 20 };

struct flow {
    uint8_t *bytes;
    size_t received;
    size_t forwarded;
    size_t passage; /* bytes that pass although it is held */
    size_t spoiled; /* 1 + the offset of a byte to damage, or 0 */
    bool held;
    bool ended;
};

struct connection {
    int sockets[2]; /* where each flow comes from: the caller, and the owner */
    struct flow flows[2];
};

struct relay {
    far_ports ports;
    far_address owner;
    pthread_t thread;
    pthread_mutex_t lock;
    bool stopping;
    unsigned count;
    struct connection connections[MOST_CONNECTIONS];
};

static bool advance(struct connection *connection, relay_direction direction)
{
    struct flow *flow = &connection->flows[direction];
    ssize_t got = 0;
    ssize_t sent = 0;
    if (!flow->ended && flow->received < MOST_BYTES) {
        got = recv(connection->sockets[direction], flow->bytes + flow->received,
                   MOST_BYTES - flow->received, 0);
        flow->received += got > 0 ? (size_t)got : 0;
        flow->ended = got == 0 || (got < 0 && errno != EAGAIN);
    }
    if (flow->spoiled && flow->spoiled <= flow->received) {
        flow->bytes[flow->spoiled - 1] ^= 0xff;
        flow->spoiled = 0;
    }
    size_t end = flow->held ? far_min(flow->passage, flow->received) : flow->received;
    if (flow->forwarded < end) {
        sent = send(connection->sockets[!direction], flow->bytes + flow->forwarded,
                    end - flow->forwarded, MSG_NOSIGNAL);
        flow->forwarded += sent > 0 ? (size_t)sent : 0;
    } else if (!flow->held && flow->ended) {
        (void)shutdown(connection->sockets[!direction], SHUT_WR);
    }
    return got > 0 || sent > 0;
}

static void accept_connection(relay *self)
{
    int caller =
        self->count < MOST_CONNECTIONS ? far_socket_accept(self->ports.descriptors[0]) : -1;
    if (caller < 0)
        return;
    struct connection *connection = &self->connections[self->count++];
    connection->sockets[TO_OWNER] = caller;
    connection->sockets[TO_CALLER] = far_socket_connect(&self->owner, NULL, NULL);
    for (int direction = 0; direction < 2;
         direction++) { /* not from the heap, which a test may exhaust */
        connection->flows[direction].bytes =
            mmap(NULL, MOST_BYTES, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        check(connection->flows[direction].bytes != MAP_FAILED);
    }
}

static void *run(void *argument)
{
    relay *self = argument;
    for (bool stopping = false; !stopping;) {
        bool moved = false;
        pthread_mutex_lock(&self->lock);
        accept_connection(self);
        for (unsigned i = 0; i < 2 * self->count; i++)
            moved |= advance(&self->connections[i / 2], (relay_direction)(i % 2));
        stopping = self->stopping;
        pthread_mutex_unlock(&self->lock);
        test_sleep(moved ? 0 : FAR_MILLISECOND / 4);
    }
    return NULL;
}

static void stop(void *argument)
{
    relay *self = argument;
    pthread_mutex_lock(&self->lock);
    self->stopping = true;
    pthread_mutex_unlock(&self->lock);
    pthread_join(self->thread, NULL);
    far_ports_close(&self->ports);
    for (unsigned i = 0; i < 2 * self->count; i++) {
        far_descriptor_close(self->connections[i / 2].sockets[i % 2]);
        (void)munmap(self->connections[i / 2].flows[i % 2].bytes, MOST_BYTES);
    }
}

duo *relay_open(relay **made, uint64_t bytes, const char *caller_options, const char *owner_options)
{
    relay *self = test_memory(1, sizeof *self);
    self->owner = far_address_make((const uint8_t[]){127, 0, 0, 1}, 4, 0);
    check_ok(far_ports_open(&self->ports, &self->owner, 1, 0));
    duo *two = duo_open(NULL, bytes, caller_options,
                        test_text("advertise=127.0.0.1:%u %s", self->ports.port, owner_options));
    far_address_set_port(&self->owner, node_port(two->owner));
    pthread_mutex_init(&self->lock, NULL);
    check(pthread_create(&self->thread, NULL, run, self) == 0);
    test_defer(stop, self);
    *made = self;
    return two;
}

unsigned relay_connections(relay *self)
{
    pthread_mutex_lock(&self->lock);
    unsigned count = self->count;
    pthread_mutex_unlock(&self->lock);
    return count;
}

void relay_hold(relay *self, unsigned connection, relay_direction direction, bool held)
{
    pthread_mutex_lock(&self->lock);
    self->connections[connection].flows[direction].held = held;
    pthread_mutex_unlock(&self->lock);
}

void relay_hold_after(relay *self, unsigned connection, relay_direction direction, size_t bytes)
{
    pthread_mutex_lock(&self->lock);
    self->connections[connection].flows[direction].passage = bytes;
    self->connections[connection].flows[direction].held = true;
    pthread_mutex_unlock(&self->lock);
}

void relay_spoil(relay *self, unsigned connection, relay_direction direction, size_t offset)
{
    pthread_mutex_lock(&self->lock);
    self->connections[connection].flows[direction].spoiled = offset + 1;
    pthread_mutex_unlock(&self->lock);
}

void relay_spoil_handshake(relay *self, unsigned connection)
{
    relay_spoil(self, connection, TO_CALLER, FAR_GREETING_BYTES + FAR_WELCOME_BYTES - 1);
}

void relay_sever(relay *self, unsigned connection)
{
    pthread_mutex_lock(&self->lock);
    (void)shutdown(self->connections[connection].sockets[TO_OWNER], SHUT_RDWR);
    pthread_mutex_unlock(&self->lock);
}

static struct flow flow_of(relay *self, unsigned connection, relay_direction direction)
{
    pthread_mutex_lock(&self->lock);
    struct flow flow = self->connections[connection].flows[direction];
    pthread_mutex_unlock(&self->lock);
    return flow;
}

bool relay_ended(relay *self, unsigned connection)
{
    return flow_of(self, connection, TO_CALLER).ended;
}

size_t relay_held_bytes(relay *self, unsigned connection, relay_direction direction)
{
    struct flow flow = flow_of(self, connection, direction);
    return flow.received - flow.forwarded;
}

blob relay_record(relay *self, unsigned connection, relay_direction direction)
{
    struct flow flow = flow_of(self, connection, direction);
    return (blob){memcpy(test_memory(1, flow.received + 1), flow.bytes, flow.received),
                  flow.received};
}
