/* The chaos test. Each *member* is a process with an agent, whose threads check the promises for
 * themselves:
 *
 *     soak.c     the director: stops, kills and restarts members, and sees that all recover
 *     keeper.c   a member's shelves, which it deregisters and frees; revoking; scarcity
 *     mover.c    its threads that read and write any member's shelves, and cancel at will
 *     network.c  in a third of the rounds, two hosts whose links come and go
 *     cards.c    in another third, stand-in RDMA cards whose ports do
 *     windows.c  rounds of their own, since a group does not outlive a member
 *
 * A *shelf* is a region. It begins with its stock, whose bytes follow from a seed, and then has a
 * slice for each mover to write. */
#ifndef FAR_TESTS_SOAK_H
#define FAR_TESTS_SOAK_H

#include "harness/buffer.h"

#include <pthread.h>

enum {
    MEMBERS = 3,
    LONER = MEMBERS - 1, /* the one on the far host, where there are two */
    MOVERS = 3,          /* in each member */
    LIVES = 3, /* a dead member's writes may still land, so its successors use other slices */
    SLICES = MEMBERS * MOVERS * LIVES,
    STAMPS = 64, /* a slice begins with the numbers of its latest writes */
};

#define STOCK_BYTES FAR_MIB
#define SLICE_BYTES (192 * FAR_KIB)
#define SHELF_BYTES (STOCK_BYTES + SLICES * SLICE_BYTES)

typedef enum shelf_kind { HOST_SHELF, MAPPED_SHELF, FILE_SHELF, SHELF_KINDS } shelf_kind;

typedef struct shelf {
    uint64_t seed; /* new with each registration; 0 while there is none */
    uint64_t address;
    uint64_t file;
} shelf;

/* The faults that a member has met. Each is recorded before it is caused, and a transfer may fail
 * only for one that came after the notice which it relies on. */
typedef struct record {
    _Atomic uint64_t departures;
    _Atomic uint64_t revocations[MEMBERS]; /* of that member, by this one */
    _Atomic uint64_t seeds[SHELF_KINDS];   /* of the shelves that it has now */
} record;

/* What a notice says of its member, beside the shelves. */
typedef struct standing {
    uint64_t departures;
    uint64_t revocations[MEMBERS];
    bool needy;
} standing;

/* What a member tells the others. `version` is odd while it is being written. */
typedef struct notice {
    _Atomic uint64_t version;
    standing standing;
    shelf shelves[SHELF_KINDS];
    size_t length;
    uint8_t blob[4 * FAR_KIB];
} notice;

/* A file that all processes map. */
typedef struct board {
    atomic_bool calm; /* no more mischief */
    notice notices[MEMBERS];
    record records[MEMBERS];
    _Atomic uint64_t last_stamp[SLICES];

    _Atomic uint64_t done[MEMBERS * MOVERS][MEMBERS]; /* by mover and owner */
    _Atomic uint64_t endings[FAR_ERR_FORKED + 1];
    _Atomic uint64_t bytes_checked;
    _Atomic uint64_t stamps_checked;
    _Atomic uint64_t doors_shut;
} board;

/* The director creates the round's board, zeroed, and its processes open it. */
void *board_create(size_t size);
void *board_open(size_t size);

/* A process that has found a fault has aborted, and killing it would hide that. */
void check_alive(process *home);

/* A null network is one host with nothing but loopback, to which nothing happens. */
typedef struct network network;

typedef enum wiring { LOOPBACK, LINKS, CARDS } wiring;

network *network_open(wiring kind);
wiring network_wiring(const network *self);
process *network_start(network *self, unsigned number); /* on that member's host */
void network_disturb(network *self);
void network_mend(network *self);
void network_report(const network *self);

/* Whether the way between two members is one that comes and goes. */
static inline bool are_apart(wiring kind, unsigned one, unsigned other)
{
    return kind == LINKS ? (one == LONER) != (other == LONER) : kind == CARDS && one != other;
}

/* Each member has a host of its own with cards, and its control channel runs over loopback. These
 * are for network.c, whose links are then the rails: card N of every host. */
unsigned cards_open(void); /* gives the number of rails */
void cards_enter(unsigned number);
void cards_fail(unsigned rail, bool visibly);
void cards_mend(unsigned rail);
uint64_t cards_bytes(void); /* that they have moved */
void cards_report(void);

void windows_round(network *hosts, uint64_t duration);
void weights_round(network *hosts, uint64_t duration);

/* The notification of a write. */
typedef struct receipt {
    uint64_t seed;
    uint64_t stamp;
    uint32_t slice;
    shelf_kind kind;
} receipt;

/* The head of a posted notification, which is longer than a receipt. */
typedef struct bulletin {
    uint64_t number;
    uint32_t slice;
    uint32_t length;
} bulletin;

/* What this member knows of one, itself included. The lock is held while a transfer is made, so
 * that the transfer gets the keys of these shelves. */
typedef struct contact {
    pthread_mutex_t lock;
    far_peer *peer;
    uint64_t version;
    _Atomic uint64_t removals;
    standing standing;
    shelf shelves[SHELF_KINDS];
} contact;

typedef struct member {
    unsigned number;
    unsigned life;
    uint64_t seed;
    wiring wiring;
    bool needy; /* it runs out of memory and descriptors */

    board *board;
    far_agent *agent;
    contact contacts[MEMBERS];
    atomic_bool leaving;
} member;

/* For process_call. The first takes a member with its first five fields set. */
far_status member_join(void *argument);
far_status member_leave(void *unused);

void mover_prepare(member *ours, unsigned number);
void mover_run(unsigned number);

/* Writes `length` bytes of a stock, from `offset` on. */
void stock_generate(uint64_t seed, uint64_t offset, uint8_t *bytes, size_t length);

/* True once in `times` calls, and never when all is calm. */
static inline bool mischief(const member *self, uint64_t times)
{
    return !self->board->calm && test_between(1, times) == 1;
}

#endif
