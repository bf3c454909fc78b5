/* What passes between the library and the fabric. As with the kernel, an open device is a
 * descriptor that takes commands, and its queues lie in memory that both sides map. */
#ifndef TESTS_CARD_PROTOCOL_H
#define TESTS_CARD_PROTOCOL_H

#include "card/card.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stddef.h>

#define FABRIC_VARIABLE "STANDIN_CARD_FABRIC" /* names the fabric's folder */
#define HOST_VARIABLE "STANDIN_CARD_HOST"
#define ARENA_BYTES ((size_t)4 << 30) /* of address space, for the queues of one open device */
#define NANOSECONDS UINT64_C(1000000000)
#define COUNT(array) (sizeof(array) / sizeof *(array))

enum { GIDS = 16, PKEYS = 2, MOST_DESCRIPTORS = 3 };

/* ---- Commands ------------------------------------------------------------------------------ */

typedef enum verb {
    /* These two get no answer. */
    DOORBELL,
    RAISE_CQ_EVENT,

    /* These name a card, and need no open device. */
    QUERY_CARD,
    SET_CARD,
    COUNT_CARD,
    OPEN_DEVICE, /* with the arena, the process's memory and the pipe for events */

    ALLOC_PD,
    REG_MR, /* with a table of pages, for GPU memory */
    ALLOC_MW,
    CREATE_CHANNEL, /* with its pipe */
    CREATE_CQ,
    CREATE_QP,
    MODIFY_QP,
    QUERY_QP,
    DESTROY,
} verb;

typedef struct card_view {
    card_facts facts;
    struct ibv_device_attr device;
    struct ibv_port_attr port;
    struct ibv_gid_entry gids[GIDS]; /* An empty entry has port_num 0. */
    uint16_t pkeys[PKEYS];
    uint64_t max_window;
    bool null;
} card_view;

/* An answer is the command, with `error` and the results filled in. */
typedef struct command {
    verb verb;
    uint32_t handle; /* of the object, or of the domain or channel that a new one belongs to */
    int card;
    int error;
    uint64_t delay; /* for which the caller must block */
    uint64_t place; /* of a new queue in the arena */
    union {
        char text[1024];
        card_view view;
        card_counts counts;
        struct {
            uint64_t start, length, iova; /* `start` is an offset where a table comes along. */
            unsigned access;
            uint32_t key;
            bool dmabuf;
            enum ibv_mw_type type;
        } memory;
        int entries;
        struct {
            struct ibv_qp_cap cap;
            uint32_t send_cq, recv_cq;
            void *owner;
        } create;
        struct {
            struct ibv_qp_attr attr;
            int mask;
        } modify;
    };
} command;

typedef struct async_record {
    uint32_t type;
    uint32_t handle; /* 0 for an event of the port */
} async_record;

/* Connects to the fabric that the environment names. Gives -1 and errno on failure. */
int fabric_connect(void);

/* Each gives 0 or an errno. `descriptors` ends with -1, or is null. */
int fabric_send(int socket, const command *message, const int *descriptors);
int fabric_call(int socket, command *message, const int *descriptors);
int fabric_call_once(command *message);

/* Sets the variables that put this process on a host of the fabric in `folder`. */
void fabric_enter(const char *folder, int host, void (*set)(const char *name, const char *value));

/* ---- Queues -------------------------------------------------------------------------------- */

/* The first page of an arena has the settings that registering needs, which saves a command. */
typedef struct pinning_rules {
    _Atomic uint64_t max_mr_size, pin_delay, memlock, peer_memory;
} pinning_rules;

typedef struct work {
    uint64_t id;
    uint64_t serial; /* counts the requests of its queue, from 1 */
    uint64_t length;
    uint64_t remote;
    uint64_t compare_add, swap;
    uint32_t rkey, immediate;
    enum ibv_wr_opcode opcode;
    unsigned flags;
    int count;
    struct {
        uint32_t window, region;
        unsigned access;
    } bind;

    /* The fabric's own notes. */
    enum ibv_wc_status status;
    uint64_t due, moved;

    struct ibv_sge pieces[]; /* or the bytes of an inline request */
} work;

typedef struct work_ring {
    _Alignas(64) _Atomic uint64_t posted;
    _Atomic uint64_t finished;
    uint64_t offset; /* of its first slot, from the ring itself */
    uint32_t depth, stride;
} work_ring;

typedef struct qp_page {
    _Atomic enum ibv_qp_state state;
    atomic_bool rung; /* A doorbell is on its way. */
    work_ring sends, receives;
} qp_page;

typedef struct completion {
    _Atomic uint64_t stamp; /* its position plus 1, once it is whole */
    struct completed {
        struct ibv_wc wc;
        void *owner; /* the library's queue pair */
        uint64_t serial;
        bool receive;
    } is;
} completion;

enum { DISARMED, ARMED_FOR_SOLICITED, ARMED };

typedef struct cq_page {
    _Atomic uint64_t produced, consumed;
    _Atomic int armed;
    atomic_bool overrun;
    uint32_t depth;
    completion entries[];
} cq_page;

static inline work *work_at(work_ring *ring, uint64_t position)
{
    return (work *)((char *)ring + ring->offset + position % ring->depth * ring->stride);
}

/* Both the fabric and the null card add completions, and neither ever waits for the other. Returns
 * false if the queue has overrun. */
static inline bool cq_push(cq_page *page, const struct completed *entry)
{
    uint64_t position = page->produced;
    do {
        if (page->overrun || (int64_t)(position - page->consumed) >= (int64_t)page->depth) {
            page->overrun = true;
            return false;
        }
    } while (!atomic_compare_exchange_weak(&page->produced, &position, position + 1));
    page->entries[position % page->depth].is = *entry;
    page->entries[position % page->depth].stamp = position + 1;
    return true;
}

/* Says whether a new completion raises an event. ibv_req_notify_cq(3): a request is good for one
 * event, and a failure counts as solicited. */
static inline bool cq_disarm(cq_page *page, bool solicited)
{
    return page->armed >= (solicited ? ARMED_FOR_SOLICITED : ARMED) &&
           atomic_exchange(&page->armed, DISARMED) != DISARMED;
}

static inline uint64_t least(uint64_t a, uint64_t b)
{
    return a < b ? a : b;
}

static inline uint64_t most(uint64_t a, uint64_t b)
{
    return a > b ? a : b;
}

#endif
