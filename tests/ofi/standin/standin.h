/* A libfabric.so.1 that plays EFA and Slingshot cards, by the rules of fi_efa(7), fi_cxi(7),
 * fi_mr(3) and the providers' sources. It aborts when a caller breaks one. STANDIN_FABRIC picks the
 * card:
 *
 *     efa           reads and writes by itself. It answers only initiators in the target's address
 *                   vector, after the target has polled once. Keys recur at once, remote addresses
 *                   are virtual, and a completion queue has no wait object. While an endpoint
 *                   closes, no other of its domain may be used.
 *     efa_emulated  the same, but writes move only while the target polls. Their key is checked in
 *                   one poll, and their bytes land in a later one.
 *                   A bad key gets no answer, and is reported on the target's event queue.
 *                   With _2_1 after its name, the library calls itself release 2.1.
 *     efa_no_p2p    like `efa`, without GPUDirect
 *     cxi           takes offsets, and registrations that are bound to one endpoint. Keys recur
 *                   unless the domain is set up as fi_cxi(7) says.
 *     cached        like `efa`, with a cache that gives one key for the same memory
 *
 * All take one IOV, refuse requests at times, and cut each into packets that are delayed by chance,
 * and so pass each other. A write lands even if its sender is gone by then, and a peer that is gone
 * gives no completion. GPU memory is taken as a dma-buf alone. A thread of each process plays its
 * cards, so a stopped process is not served. */
#ifndef TESTS_OFI_STANDIN_H
#define TESTS_OFI_STANDIN_H

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#include <pthread.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/queue.h>

#define RULE(condition)                                                                            \
    do {                                                                                           \
        if (!(condition)) {                                                                        \
            fprintf(stderr, "stand-in libfabric: %s: broken rule: %s\n", __func__, #condition);    \
            abort();                                                                               \
        }                                                                                          \
    } while (0)

enum { MOST_PEERS = 512, MOST_REQUESTS = 384 };

typedef struct endpoint endpoint;

typedef struct region {
    struct fid_mr fid;
    struct domain *domain;
    endpoint *bound;
    bool enabled;
    uint64_t key, access;
    uint64_t address, length; /* as the process names the bytes */
    char *bytes;              /* where the card finds them */
    void *mapping;
    size_t mapping_length;
    size_t requests; /* that use it as local memory */
} region;

typedef struct domain {
    struct fid_domain fid;
    bool cxi, emulates_writes, lacks_p2p, caches, hmem;
    bool match_events, optimized, hybrid;
    bool closing; /* an endpoint of EFA */
    size_t children;
    region **regions; /* by the low half of the key */
    size_t capacity, first_free;
    uint64_t keys_made;
} domain;

typedef struct request {
    TAILQ_ENTRY(request) entry;
    void *context;
    region *local;
    size_t packets_left;
    int error;
} request;

TAILQ_HEAD(requests, request);

typedef struct queue {
    struct fid_cq fid;
    domain *domain;
    endpoint *endpoint;
    struct requests done;
    int signal; /* an eventfd, or -1 */
} queue;

typedef struct event_queue {
    struct fid_eq fid;
    size_t errors;
} event_queue;

typedef struct vector {
    struct fid_av fid;
    domain *domain;
    uint64_t names[MOST_PEERS];
    size_t count;
} vector;

struct endpoint {
    struct fid_ep fid;
    LIST_ENTRY(endpoint) entry;
    domain *domain;
    queue *queue;
    event_queue *events;
    vector *peers;
    uint64_t name;
    int listener;
    bool uses_shm, uses_cuda;
    size_t bound_regions, request_count;
    struct requests requests;
    LIST_HEAD(, channel) channels;
};

/* It guards everything, and the calls below need it unless they say otherwise. */
extern pthread_mutex_t fabric_lock;

bool plays(const char *card);
void *allocate(size_t size);
region *find_region(const domain *owner, uint64_t key);
int register_region(struct fid *fid, const struct fi_mr_attr *wanted, uint64_t flags,
                    struct fid_mr **result); /* takes the lock */

/* These two count the users of the thread that plays the cards, and take the lock. */
void card_hold(void);
void card_release(void);

void card_attach(endpoint *self);
void card_detach(endpoint *self);
ssize_t card_post(endpoint *self, const struct fi_msg_rma *message, bool writes);

/* Does what the provider does only inside fi_cq_read. */
void card_poll(endpoint *self);

/* Tests may call this one, which takes the lock. It counts this process's registrations so far. */
size_t fi_standin_registrations(void);

#endif
