/* The provider for libfabric.
 *
 * libfabric cannot cancel a request, and cannot shut one peer out. What it can do is close an
 * endpoint, after which nothing passes through it. So a connection has an endpoint to itself, up to
 * a limit, and closing that endpoint does what destroying a queue pair does. Connections that
 * shared a closed endpoint are made again.
 *
 * Slingshot ties each registration to one endpoint. There all peers reach a port through that one,
 * and a peer is shut out by closing the registrations.
 *
 * A port's lock comes before the lock of an endpoint. */
#ifndef FAR_RDMA_OFI_OFI_H
#define FAR_RDMA_OFI_OFI_H

#include "backends/rdma/backend.h"
#include "backends/rdma/ofi/library.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/dlist.h>
#include <farcopy/backend/sync.h>

enum far_ofi_option { FAR_OFI_ENDPOINTS, FAR_OFI_TIMEOUT };

enum {
    FAR_OFI_WINDOW = 512, /* the most requests of one connection that libfabric has at a time */
    FAR_OFI_QUEUE = 2 * FAR_OFI_WINDOW,
    FAR_OFI_NAME_BYTES = 128,
    FAR_OFI_WITHDRAWN_SPANS = 16,
};

typedef enum far_ofi_kind { FAR_OFI_OTHER, FAR_OFI_EFA, FAR_OFI_CXI } far_ofi_kind;

/* The remote addresses of a registration. */
typedef struct far_ofi_span {
    uint64_t start;
    uint64_t end;
} far_ofi_span;

typedef struct far_ofi_endpoint far_ofi_endpoint;

typedef struct far_ofi_port {
    far_rdma_port base;
    far_loop *agent_loop;
    far_loop *poller; /* for all of an agent's ports, since libfabric works only inside its calls */
    bool owns_poller;
    size_t most_endpoints;

    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    far_ofi_kind kind;
    bool reaches_gpus;
    unsigned emulated; /* the kinds of far_rdma_access that the processor serves, and not a card */
    _Atomic uint64_t last_key;
    atomic_bool has_warned_of_gpu;
    far_ofi_endpoint *bound; /* the endpoint of all registrations, under FI_MR_ENDPOINT */

    far_gate traffic; /* around posts and polls, and closed while an endpoint of EFA closes */

    far_mutex lock;
    far_dlist endpoints;   /* the others that are open */
    far_dlist registering; /* see memory.c */
} far_ofi_port;

struct far_ofi_endpoint {
    far_ofi_port *port;
    bool serves; /* it has accepted connections, and posts nothing */
    bool reaches_gpus;
    struct fid_ep *handle;
    struct fid_cq *queue;
    struct fid_eq *errors; /* only EFA has one */
    struct fid_av *peers;
    uint8_t name[FAR_OFI_NAME_BYTES];
    size_t name_length;
    far_watch watch; /* its descriptor is -1 if the queue has none */
    far_task poll;

    /* The port's lock guards these. */
    far_dlist node;
    bool still_open; /* libfabric has failed to close it */
    size_t users;
    size_t admitted;
    far_ofi_span withdrawn[FAR_OFI_WITHDRAWN_SPANS]; /* to which its peers may have old keys */
    size_t withdrawn_count;

    /* This lock guards the rest, the connections, and the calls on the handles above. */
    far_mutex lock;
    far_dlist connections;
    atomic_bool closed;
    atomic_bool failed; /* it takes no more connections, and those that it has are made again */
    _Atomic unsigned emulated; /* the port's, and that of each peer's port */
    uint64_t pause;            /* between polls */
};

struct far_rdma_connection {
    far_ofi_endpoint *endpoint;
    far_dlist node;
    fi_addr_t peer;
    far_task *wake;
    bool armed;

    far_dlist issuing; /* work with requests that libfabric has yet to take */
    far_dlist issued;
    far_dlist ended;
    uint32_t in_flight;
    bool stopped;  /* it issues nothing more */
    bool in_doubt; /* a request has failed, and may yet take effect at the owner */
    far_rdma_result failure;
    char cause[192];
};

static inline far_ofi_port *far_ofi_port_of(far_rdma_port *base)
{
    return FAR_CONTAINER(base, far_ofi_port, base);
}

static inline bool far_ofi_has_mode(const far_ofi_port *port, int mode)
{
    return port->info->domain_attr->mr_mode & mode;
}

/* ---- endpoint.c ---- */

/* An endpoint that was stored is freed by the caller, even if the call fails. */
far_status far_ofi_endpoint_open(far_ofi_port *port, bool serves, far_ofi_endpoint **made);

/* Nothing passes through the endpoint after this, and its connections have failed. The caller has
 * the port's lock, or is the port's only user. */
void far_ofi_endpoint_close(far_ofi_endpoint *endpoint);
void far_ofi_endpoint_free(far_ofi_endpoint *endpoint);

/* Has the poller attend to the endpoint at once. The caller has the endpoint's lock. */
void far_ofi_endpoint_wake(far_ofi_endpoint *endpoint);

/* Opens the port's first endpoint, and learns from it what the card can do. */
far_status far_ofi_endpoint_try(far_ofi_port *port);

/* ---- work.c, under the endpoint's lock ---- */

/* Takes completions, and issues what there is room for. Returns whether anything has completed. */
bool far_ofi_progress(far_ofi_endpoint *endpoint);

/* Fails the endpoint and its connections if libfabric has reported an error of the endpoint. */
void far_ofi_take_endpoint_errors(far_ofi_endpoint *endpoint);

/* Stops the connection, unless it has stopped already. `detail` may be null. */
void far_ofi_connection_fail(far_rdma_connection *connection, far_rdma_result result,
                             const char *cause, const char *detail);

/* ---- memory.c ---- */

/* Fails if closing a registration would leave its key open. */
far_status far_ofi_check_cache(far_ofi_port *port);

/* ---- The entries of far_rdma_provider ---- */

far_status far_ofi_open(far_agent *agent, unsigned index, far_rdma_port **ports, size_t *count);
void far_ofi_close(far_rdma_port *base);
far_status far_ofi_register(far_rdma_port *base, const far_rdma_range *range,
                            far_rdma_memory *memory);
void far_ofi_deregister(far_rdma_port *base, const far_rdma_memory *memory);
far_status far_ofi_create(far_rdma_port *base, const far_rdma_shape *shape,
                          const far_reader *theirs, far_writer *ours,
                          far_rdma_connection **connection);
far_status far_ofi_connect(far_rdma_connection *connection, far_reader theirs);
bool far_ofi_drain(far_rdma_connection *connection);
bool far_ofi_destroy(far_rdma_connection *connection, bool drained);
bool far_ofi_was_closed(far_rdma_connection *connection);
far_status far_ofi_post(far_rdma_connection *connection, far_rdma_work *work);
far_rdma_work *far_ofi_reap(far_rdma_connection *connection);
void far_ofi_arm(far_rdma_connection *connection);

#endif
