/* The provider for InfiniBand and RoCE cards, on libibverbs. */
#ifndef FAR_RDMA_VERBS_VERBS_H
#define FAR_RDMA_VERBS_VERBS_H

#include "backends/rdma/backend.h"
#include "backends/rdma/verbs/library.h"

#include <farcopy/backend/sync.h>

/* The backend's own options, in the order of its table. */
enum {
    FAR_VERBS_MTU,
    FAR_VERBS_PKEY,
    FAR_VERBS_QUEUE_PAIRS,
    FAR_VERBS_RELAXED_ORDERING,
    FAR_VERBS_TIMEOUT
};

enum { FAR_VERBS_MOST_QPS = 9 }; /* in a connection: one for urgent work, and the rest for bulk */

/* How packets leave a port. The network may change all of it while the port is open. */
typedef struct far_verbs_path {
    union ibv_gid gid;
    uint8_t gid_index;
    uint16_t lid;
    uint16_t pkey_index;
    enum ibv_mtu mtu;
    uint8_t traffic_class;
    bool ethernet;
    bool global; /* its packets carry GIDs */
} far_verbs_path;

/* One port of a card, with a device context and a protection domain of its own. */
typedef struct far_verbs_port {
    far_rdma_port base;
    far_loop *loop;
    const far_agent_options *settings;
    const far_option_value *options;
    uint8_t number;
    struct ibv_context *context;
    struct ibv_device_attr card;
    struct ibv_pd *domain;
    struct ibv_comp_channel *channel;
    struct ibv_cq *idle_cq; /* of the queue pairs that only serve a peer's card */
    _Atomic uint64_t addresses_used;
    atomic_bool has_warned_of_gpu;

    far_mutex lock; /* guards `path` */
    far_verbs_path path;

    far_watch completions; /* the descriptors of these two are -1 until they are watched */
    far_watch events;
} far_verbs_port;

static inline far_verbs_port *far_verbs_port_of(far_rdma_port *base)
{
    return FAR_CONTAINER(base, far_verbs_port, base);
}

/* path.c. Checking looks only at the form of `rdma_gid_index`. Finding gives FAR_ERR_UNSUPPORTED
 * for a port that is not active or has no address. */
far_status far_verbs_check_gid_option(const char *text);
far_status far_verbs_path_find(const far_verbs_port *port, far_verbs_path *path);
bool far_verbs_gid_is_ipv4(const union ibv_gid *gid);

/* Returns whether `length` characters, such as "mlx5_0" or "mlx5_1:2", name this port. */
bool far_verbs_names_port(const char *text, size_t length, const char *device, unsigned number);

/* memory.c. Works like far_verbs_fail for a call that locks memory, and tells a lack of room. */
far_status far_verbs_fail_to_lock(int error, const char *call, const far_verbs_port *port);

/* The provider's entries, from port.c, memory.c and connection.c. */
far_status far_verbs_open(far_agent *agent, unsigned index, far_rdma_port **ports, size_t *count);
far_status far_verbs_watch(far_rdma_port *base);
void far_verbs_close(far_rdma_port *base);
far_status far_verbs_register(far_rdma_port *base, const far_rdma_range *range,
                              far_rdma_memory *memory);
void far_verbs_deregister(far_rdma_port *base, const far_rdma_memory *memory);
far_status far_verbs_create(far_rdma_port *base, const far_rdma_shape *shape,
                            const far_reader *theirs, far_writer *ours,
                            far_rdma_connection **connection);
far_status far_verbs_connect(far_rdma_connection *connection, far_reader theirs);
bool far_verbs_destroy(far_rdma_connection *connection, bool drained);
far_status far_verbs_post(far_rdma_connection *connection, far_rdma_work *work);
far_rdma_work *far_verbs_reap(far_rdma_connection *connection);
void far_verbs_arm(far_rdma_connection *connection);

#endif
