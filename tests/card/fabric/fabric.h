/* The fabric: one thread that plays the kernel, the cards and the switches of every host. */
#ifndef TESTS_CARD_FABRIC_H
#define TESTS_CARD_FABRIC_H

#include "card/protocol.h"

#include <errno.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>
#include <unistd.h>

#define NEVER UINT64_MAX

/* card.h describes these. */
/* clang-format off */
#define SETTINGS(EACH) \
    EACH(up) EACH(cut) EACH(lose_acks) EACH(hold) EACH(latency) \
    EACH(rate) EACH(hurry) EACH(mtu) EACH(switch_mtu) EACH(address) \
    EACH(gid_shift) EACH(overlay) EACH(limited_pkey) EACH(traffic_class) EACH(dmabuf) \
    EACH(peer_memory) EACH(gpu_lag) EACH(pin_delay) EACH(memlock) EACH(max_mr_size) \
    EACH(max_pages) EACH(max_mr) EACH(max_qp) EACH(max_qp_wr) EACH(max_cqe) \
    EACH(max_sge) EACH(max_inline) EACH(max_rd_atom) EACH(max_message) EACH(max_window) \
    EACH(atomics)
/* clang-format on */

typedef struct settings {
#define MEMBER(name) uint64_t name;
    SETTINGS(MEMBER)
#undef MEMBER
} settings;

typedef struct profile {
    const char *name;
    const char *prefix; /* of its devices' names */
    uint32_t vendor, part;
    bool infiniband, roce_v1, null;
    const char *limits;
} profile;

typedef struct card {
    int number;
    settings set;
    card_view view;
    card_counts counts;
    uint64_t busy_until;  /* under `rate` */
    struct region **keys; /* by the upper 24 bits of a key */
    uint32_t key_slots;
    uint32_t first_free_key;
    uint8_t key_tag;
} card;

typedef enum kind { QP, MW, MR, CQ, CHANNEL, PD, KINDS } kind; /* in the order of their release */

/* The start of everything that has a handle. */
typedef struct object {
    kind kind;
    uint32_t handle;
    struct client *client;
    unsigned users; /* objects that depend on it */
    LIST_ENTRY(object) link;
    TAILQ_ENTRY(object) by_place;
    uint64_t place, size; /* of its queue in the arena */
} object;

/* A connection, which is an open device once it has a card. */
typedef struct client {
    LIST_ENTRY(client) link;
    int socket, memory, events;
    pid_t process;
    card *card;
    char *arena;
    LIST_HEAD(, object) objects[KINDS];
    TAILQ_HEAD(, object) placed;
} client;

typedef struct channel {
    object object;
    int pipe;
} channel;

typedef struct queue {
    object object;
    channel *channel;
    cq_page *page;
    bool broken;
} queue;

/* A registration, or a memory window. */
typedef struct region {
    object object;
    object *domain;
    uint32_t key;
    unsigned access;
    uint64_t iova, length;

    uint64_t start, pages;
    struct mapping *mappings; /* of GPU memory, in which `start` is an offset */
    size_t mapping_count;

    enum ibv_mw_type type;
    struct region *bound;
    uint32_t bound_by; /* the queue pair, for type 2 */
} region;

/* Requests pass three marks in order: they are put on the wire, they reach the responder, and they
 * are answered. The last mark is the ring's `finished`. */
typedef struct pair {
    object object;
    object *domain;
    queue *send_cq, *recv_cq;
    qp_page *page;
    void *owner;
    struct ibv_qp_attr attr;
    struct ibv_gid_entry source; /* as it was when the queue pair was connected */
    uint16_t source_lid;
    bool established;
    uint64_t issued, arrived;
    unsigned reads_issued, reads_arrived; /* that are not answered yet, atomics among them */
    unsigned retries, rnr_retries;
    uint64_t resend_at;
    bool active;
    TAILQ_ENTRY(pair) turn;
} pair;

_Noreturn void die(const char *what);
void *allocate(size_t bytes);
uint64_t clock_now(void);

/* ---- cards.c ---- */

extern const profile *model;
extern const char *folder;

bool cards_create(const char *text);
card *card_numbered(int number); /* null if there is none */
int cards_set(int number, const char *text);
int cards_count(int number, card_counts *sum);

/* The card that a queue pair's packets reach at present, or null. */
card *card_reached(const pair *sender);

/* ---- sysfs.c ---- */

void sysfs_add_host(int host);
void sysfs_show(const card *shown, const card_view *before);
void sysfs_remove(void);

/* ---- objects.c ---- */

client *client_add(int socket);
void client_remove(client *gone);

/* Carries out a command. It sets to -1 each descriptor that it keeps. */
int client_serve(client *caller, command *message, int *descriptors);

void *object_create(client *owner, kind what, size_t bytes, command *message);
void *object_find(const client *owner, kind what, uint32_t handle);   /* A null owner is anyone. */
void *object_place(object *placed, uint64_t bytes, command *message); /* null if there is no room */
void object_destroy(object *gone);

void publish_rules(const card *changed);
void raise_event(const client *owner, enum ibv_event_type type, uint32_t handle);
void raise_port_event(const card *changed, enum ibv_event_type type);
void queue_add(queue *target, const struct completed *entry, bool solicited);

/* ---- memory.c ---- */

int region_register(client *owner, command *message, int table);
int window_allocate(client *owner, command *message);
void region_release(region *gone);

/* Each gives false if the request is not valid. */
bool window_bind(const pair *binder, const work *request);
bool window_invalidate(const pair *user, uint32_t key, bool only_check);

/* The registration through which a queue pair may reach a range, or null. `access` is 0 for a local
 * read. */
region *region_find(const pair *user, uint32_t key, uint64_t address, uint64_t length,
                    unsigned access);

/* Gives false if the owner's process has died. */
bool region_copy(region *memory, uint64_t address, char *bytes, uint64_t length, bool write);

/* Lands the writes to GPUs that are due, and gives the time of the next. */
uint64_t gpu_writes_land(uint64_t now);
void gpu_writes_flush(const card *writer, int gpu); /* -1 is every GPU. */

/* ---- pairs.c ---- */

int pair_create(client *owner, command *message);
int pair_modify(pair *self, command *message);
void pair_release(pair *gone);

static inline card *card_of(const pair *self)
{
    return self->object.client->card;
}

/* ---- transport.c ---- */

void pair_wake(pair *self);
void pair_fail(pair *self); /* Moves it to the error state. */
void pair_halt(pair *self); /* Drops its work, before it is reset or destroyed. */

/* Gives each queue pair with work a turn, and gives the time at which there is more to do. */
uint64_t transport_run(void);

#endif
