/* What the parts of an RDMA backend share.
 *
 *   both sides   registration, pins   registering memory, and what each region has registered
 *                ahead      pinning before a transfer needs it
 *                room       making room for pins, buffers and queues
 *                cards      which cards the host has
 *                topology   which ports to pair, and which are near some memory
 *                mailbox    the buffers of a connection for messages
 *   initiator/   link, routes   a peer, and the rails that each pair of memories uses
 *                rail       one connection, with the lock under which its chunks move
 *                operation, keys, staging, messages   a chunk on its way
 *   owner/       server, grants, leases, messages   answers to the requests in wire.h
 *
 * The backend has no thread of its own. Callers post and reap, the agent's loop serves peers and
 * reaps when no caller does, and whatever may block runs on work queues.
 *
 * A rail's lock comes before the lock of the pins. A link's lock is never held with either. */
#ifndef FAR_RDMA_RDMA_H
#define FAR_RDMA_RDMA_H

#include "backends/rdma/backend.h"
#include "backends/rdma/topology.h"
#include "backends/rdma/wire.h"

#include <farcopy/backend/clock.h>
#include <farcopy/backend/dlist.h>
#include <farcopy/backend/intern.h>
#include <farcopy/backend/network.h>
#include <farcopy/backend/pinning.h>
#include <farcopy/backend/work_queue.h>

typedef struct far_rdma far_rdma;

/* Each kind of pin has a queue on each port, so that none waits for a slower kind. */
typedef enum far_rdma_urgency {
    FAR_RDMA_PIN_AHEAD,
    FAR_RDMA_PIN_LARGE,
    FAR_RDMA_PIN_SMALL,
    FAR_RDMA_URGENCIES,
} far_rdma_urgency;

typedef struct far_rdma_pin_queue {
    far_rdma *rdma;
    far_dlist pins;
    far_task task;
    bool running;
} far_rdma_pin_queue;

/* A port, with what the shared code keeps for it. */
typedef struct far_rdma_domain {
    far_rdma *rdma;
    far_rdma_port *port;
    unsigned index;
    far_task changed;
    far_registrar registrar; /* its handles are far_rdma_memory, without remote access */
    far_rdma_pin_queue pin_queues[FAR_RDMA_URGENCIES];
    far_work_queue connecting; /* address resolution can take a second */

    /* Peers probe the sink, and read it to flush their writes. The scratch memory is the local side
     * of both: its first half stays zero, and reads land in the second. */
    uint8_t *bytes;
    far_rdma_memory sink;
    far_rdma_memory scratch;

    far_mutex gpu_sink_lock;
    struct far_rdma_gpu_sink *gpu_sinks; /* for flushing regions that peers may not read */
} far_rdma_domain;

struct far_rdma {
    const far_rdma_provider *provider;
    far_agent *agent;
    far_loop *loop;
    unsigned index;
    far_net_service *service;

    size_t port_count;
    far_rdma_domain domains[FAR_RDMA_PORTS];
    far_rdma_address addresses[FAR_RDMA_PORTS];
    far_rdma_location locations[FAR_RDMA_PORTS];
    bool locations_differ;
    far_rdma_nearness nearness;
    uint8_t published[2 + FAR_RDMA_PORTS * FAR_RDMA_ADDRESS_BYTES];
    size_t published_length;

    far_work_queue pinning;       /* runs the pin queues, and has a thread for each */
    far_work_queue buffering;     /* pins unregistered memory and staging buffers */
    far_work_queue disconnecting; /* a cancel or a revocation waits for this one */

    struct far_rdma_pins *pins;
    _Atomic uint64_t exports; /* the last serial number */
    far_intern_pool reasons;  /* texts that answers have pointed to */

    /* Only the loop uses these. */
    far_dlist links;
    uint64_t lease_refused_at; /* when a peer without a staging buffer last found none */
};

static inline uint32_t far_rdma_all_ports(size_t count)
{
    return (uint32_t)((UINT64_C(1) << count) - 1);
}

/* Returns the ports nearest to a region, as bits. */
uint32_t far_rdma_ports_near(far_rdma *rdma, const far_region_view *region);

/* Gives FAR_ERR_DEVICE if the port is down, or has moved since it had counted `moves`. */
far_status far_rdma_port_check(const far_rdma_port *port, uint32_t moves);

/* The entries of the control channel, from owner/server.c and initiator/. */
far_status far_rdma_serve(void *state, far_session *session, void **context, far_reader *request,
                          far_writer *reply);
far_status far_rdma_client_close(void *state, void *context);
void far_rdma_link_opened(void *context);
void far_rdma_link_reset(void *context, far_status status);
void far_rdma_link_fenced(void *context, far_chunk *chunk, const far_reader *reply);

/* This is from initiator/ too, and runs on the loop when a port has changed. */
void far_rdma_links_check_port(far_rdma_domain *domain);

#endif
