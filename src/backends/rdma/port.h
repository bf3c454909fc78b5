/* One active port of a card, with a device context and a protection domain of its own. */
#ifndef FAR_RDMA_PORT_H
#define FAR_RDMA_PORT_H

#include "backends/rdma/topology.h"
#include "backends/rdma/verbs.h"

#include <farcopy/backend/hash_table.h>
#include <farcopy/backend/loop.h>
#include <farcopy/backend/pinning.h>

typedef struct far_rdma_port {
    far_rdma_address address;
    far_rdma_location location;
    struct ibv_context *context;
    struct ibv_pd *domain;
    uint8_t number;
    uint8_t gid_index;
    uint8_t traffic_class;
    uint8_t service_level;
    uint8_t reads;           /* the most outstanding reads on a queue pair */
    bool global;             /* its packets carry GIDs */
    bool use_memory_windows; /* the card has memory windows, and the options allow them */
    uint32_t depth;          /* the most requests in a send queue */

    /* The registrar's handles are struct ibv_mr, and grant no remote access. */
    far_registrar registrar;

    /* Peers read the sink's first byte to flush their writes. Our own flush reads land in its last
     * byte. */
    struct ibv_mr *sink;

    struct ibv_comp_channel *channel;
    far_watch watch;

    /* The owner's side. */
    struct ibv_cq *bind_cq; /* also the unused completion queue of each serving queue pair */
    struct ibv_qp *bind_qp; /* a queue pair that is connected to itself */
    far_table retired_keys; /* for these two, see grant.h */
    uint64_t addresses_used;
    size_t grants;
} far_rdma_port;

/* Opens the active ports that the options allow. Gives FAR_ERR_UNSUPPORTED if there is none. */
far_status far_rdma_ports_open(const far_agent_options *settings, far_rdma_port *ports,
                               size_t *count);
void far_rdma_port_close(far_rdma_port *port);

/* Gives FAR_ERR_LIMIT at the locked-memory limit, and FAR_ERR_UNSUPPORTED for GPU memory that the
 * card cannot reach. The card sees the range at `card_address`. Sets `handle` and `holds_memory`.
 */
far_status far_rdma_register(far_rdma_port *port, far_registration *range, uint64_t card_address,
                             int remote_access);

/* What the other end must know of a queue pair. */
typedef struct far_rdma_qp_info {
    uint32_t number;
    uint32_t sequence; /* the sequence number of its first packet */
} far_rdma_qp_info;

far_status far_rdma_qp_create(far_rdma_port *port, struct ibv_cq *completions, uint32_t depth,
                              struct ibv_qp **qp, far_rdma_qp_info *qp_info);

/* `access` is what the other end may do through the queue pair. */
far_status far_rdma_qp_connect(const far_rdma_port *port, struct ibv_qp *qp, far_rdma_qp_info ours,
                               const far_rdma_address *remote, far_rdma_qp_info theirs,
                               unsigned access);

/* On return the card touches no memory for the queue pair any more. Accepts a null queue pair, and
 * leaves the pointer null. */
void far_rdma_qp_destroy(struct ibv_qp **qp);

#endif
