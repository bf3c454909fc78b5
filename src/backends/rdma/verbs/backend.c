/* The table of the backend `rdma`. */
#include "backends/rdma/verbs/verbs.h"

#include <farcopy/backend/clock.h>

static const far_option options[] = {
    [FAR_VERBS_MTU] = {"rdma_mtu", "FARCOPY_RDMA_MTU", FAR_OPTION_SIZE, false, 256, 4096, "4KiB",
                       "the longest RDMA packet, if the port allows it"},
    [FAR_VERBS_PKEY] = {"rdma_pkey", "FARCOPY_RDMA_PKEY", FAR_OPTION_TEXT, false, 0, 0, "auto",
                        "the InfiniBand partition, such as 0x8001; auto: the port's first with "
                        "full membership"},
    [FAR_VERBS_QUEUE_PAIRS] = {"rdma_queue_pairs", "FARCOPY_RDMA_QUEUE_PAIRS", FAR_OPTION_COUNT,
                               false, 1, FAR_VERBS_MOST_QPS - 1, "4",
                               "queue pairs for bulk data on each rail"},
    [FAR_VERBS_RELAXED_ORDERING] = {"rdma_relaxed_ordering", "FARCOPY_RDMA_RELAXED_ORDERING",
                                    FAR_OPTION_SWITCH, false, 0, 0, "on",
                                    "let the card's accesses to memory pass each other on the bus"},
    [FAR_VERBS_TIMEOUT] = {"rdma_timeout", "FARCOPY_RDMA_TIMEOUT", FAR_OPTION_DURATION, false,
                           10 * FAR_MILLISECOND, 600 * FAR_SECOND, "8s",
                           "about how long a card repeats a packet before its rail is down"},
    {0},
};

static const far_rdma_provider provider = {
    .name = "rdma",
    .carries_messages = true,
    .open = far_verbs_open,
    .watch = far_verbs_watch,
    .close = far_verbs_close,
    .register_memory = far_verbs_register,
    .deregister = far_verbs_deregister,
    .create = far_verbs_create,
    .connect = far_verbs_connect,
    .destroy = far_verbs_destroy,
    .post = far_verbs_post,
    .reap = far_verbs_reap,
    .arm = far_verbs_arm,
};

static far_status open_backend(far_agent *agent, unsigned index, uint32_t allowed, void **state)
{
    (void)allowed;
    return far_rdma_open(&provider, agent, index, state);
}

const far_backend far_rdma_backend = {
    FAR_RDMA_ENTRIES,
    .name = "rdma",
    .paths = (const char *const[]){"rdma", NULL},
    .priority = FAR_VERBS_PRIORITY,
    .options = options,
    .open = open_backend,
};
