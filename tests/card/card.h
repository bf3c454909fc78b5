/* Steers the stand-in for RDMA cards, which is a libibverbs.so.1 that needs no device.
 *
 * A test links farcopy_card and calls card_start before it starts any agent or peer process. Any
 * other program runs as `build/card/with-cards 'SETTINGS' COMMAND...`.
 *
 *     card_start("profile=mlx5 hosts=2 cards=8 latency=100us");
 *     node *here = node_start(NULL, "here", "paths=rdma");
 *     card_use_host(1);
 *     node *there = node_start(process_start(NULL), "there", "paths=rdma");
 *     card_set(CARD(1, 3), "up=0");
 *     check(card_count(CARD(1, 0)).registrations == 1);
 *
 * One process, the fabric, plays the kernel, the cards and the switches. So a stopped process is
 * still served, and a killed one loses its queue pairs. Each card has one port. The host's sysfs is
 * a made-up tree at ibv_get_sysfs_path(), which is $SYSFS_PATH; /dev/infiniband does not exist.
 * The tree has the 8 GPUs of the stand-in CUDA driver, which shows 2 unless STANDIN_CUDA_GPUS=8.
 *
 * Sizes take K, M or G, and times take us, ms or s. These settings are for the start alone:
 *
 *     profile=mlx5      or mlx5_ib, bnxt_re, ionic or null. The last completes reads and writes
 *                       inside ibv_post_send, and neither moves, checks nor counts them.
 *     hosts=1 cards=2   at most 4 hosts of 8 cards, named mlx5_0, bnxt_re0, ionic_0 or null_0 on
 *     rails=flat        one subnet; `routed` or `isolated` gives each card index a subnet
 *     skew=0            card i of host h shares a PCIe switch with GPU (i + skew * (h + 1)) % 8
 *
 * These are for the start, or for card_set:
 *
 *     up=1              0 takes the port down, with an event
 *     cut=0             1 drops its packets at the switch, with no event
 *     lose_acks=0       1 lets its requests take effect, and drops the answers
 *     hold=0            1 leaves its send queues untouched, with no timeout
 *     latency=0         of a round trip. Writes on the wire still land after their sender is gone.
 *     rate=0            bytes a second, or 0 for no limit
 *     hurry=1           divides the retry timeouts and the second that address resolution takes
 *     mtu=4096 switch_mtu=4096   the port's active MTU, and the most that its switch passes
 *     address=0         another number gives it another IPv4 address or LID, with an event
 *     gid_shift=0       leaves this many empty entries before its IPv4 GIDs, at most 8
 *     overlay=0         1 puts the GIDs of an interface that reaches no other host before those
 *     limited_pkey=0    1 has InfiniBand's key 0 be a limited member, and key 1 a full one
 *     traffic_class=0   if not 0, what tc/1/traffic_class shows
 *     dmabuf=1 peer_memory=0     the two ways of registering GPU memory
 *     gpu_lag=0         writes to a GPU land this late, unless the same card reads that GPU first
 *     pin_delay=0       what registering takes for each GiB
 *     memlock=0         1 counts registrations and queue pairs against RLIMIT_MEMLOCK
 *     max_mr_size, max_pages, max_mr, max_qp, max_qp_wr, max_cqe, max_sge, max_inline,
 *     max_rd_atom, max_message, max_window, atomics      limits, which the profile presets
 *
 * A later request without a fence overtakes a read. Queues hold exactly what was asked for.
 *
 * It lacks shared receive queues, the ibv_wr_* calls, every transport but RC, on-demand paging,
 * IBV_ATOMIC_GLOB and the reordering that relaxed ordering allows. A registration keeps the pages
 * of GPU memory, but follows the address of host memory: see `strays`. */
#ifndef TESTS_CARD_CARD_H
#define TESTS_CARD_CARD_H

#include <infiniband/verbs.h>
#include <stdint.h>

enum { CARD_HOSTS = 4, CARD_PER_HOST = 8, CARD_GPUS = 8, CARD_ALL = -1 };
enum { CARD_MOST = CARD_HOSTS * CARD_PER_HOST, CARD_OPCODES = IBV_WR_SEND_WITH_INV + 1 };

#define CARD(host, index) ((host)*CARD_PER_HOST + (index))

/* Every member is a uint64_t. */
typedef struct card_counts {
    /* What exists at present. */
    uint64_t contexts, registrations, windows, queue_pairs, completion_queues, pinned_pages;

    /* The rest are totals since the start. */
    uint64_t registrations_made, dmabuf_made, peer_memory_made, relaxed_made, queue_pairs_made;
    uint64_t requests[CARD_OPCODES]; /* by enum ibv_wr_opcode */
    uint64_t signalled, inlined, fenced;
    uint64_t failures;              /* completions with an error other than a flush */
    uint64_t not_ready;             /* times that a peer had no receive posted */
    uint64_t overruns;              /* of completion queues */
    uint64_t strays;                /* accesses to host memory that was unmapped while registered */
    uint64_t bytes;                 /* that its own requests moved, in either direction */
    uint64_t bytes_with[CARD_MOST]; /* the same, by the card at the other end */
    uint64_t gpu_bytes[CARD_GPUS];  /* to or from each GPU, whoever asked */
} card_counts;

typedef struct card_facts {
    char name[16];
    int gpu;                      /* the one under its PCIe switch */
    struct ibv_qp_attr connected; /* of its last queue pair to become ready to send */
} card_facts;

/* Starts a fabric that lasts until the case ends, and puts this process on host 0. */
void card_start(const char *settings);

/* Chooses the host for the devices that this process lists, and for the processes that it starts,
 * from here on. */
void card_use_host(int host);

/* These three work in any of the test's processes, and the first two take CARD_ALL. */
void card_set(int card, const char *settings);
card_counts card_count(int card);
card_facts card_describe(int card);

#endif
