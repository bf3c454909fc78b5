/* An agent's options. A field that is left zero takes its value from the environment, where its
 * name is FARCOPY_ and the field's in capitals, and failing that from the default.
 * `farcopy info --options` lists them with their defaults. */
#ifndef FARCOPY_OPTIONS_H
#define FARCOPY_OPTIONS_H

#include <farcopy/status.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Zero asks for the default, so a switch takes these two, and a number that may be "none" takes
 * FAR_OFF. */
#define FAR_ON UINT64_C(1)
#define FAR_OFF UINT64_MAX

typedef struct far_agent_options {
    size_t size;

    const char *paths;       /* those allowed for data, such as "tcp" or "ring,file" */
    uint64_t fallback;       /* switch: take a slower path where the best is denied */
    uint64_t timeout;        /* a transfer fails after this long without progress; or FAR_OFF */
    const char *log;         /* off, error, warn, info, debug or trace; for the whole process */
    const char *backend_dir; /* a folder of further backends */
    uint64_t notification_memory; /* bytes of unread notifications, and again of undelivered ones */

    uint64_t threads;        /* that copy */
    const char *affinity;    /* their processors, such as "0-3,8" */
    uint64_t spin;           /* how long a thread polls before it sleeps; or FAR_OFF */
    uint64_t staging_memory; /* the most that each ring, and the pinned buffers, may take */

    const char *runtime_dir; /* where agents on one host find each other's sockets */
    uint64_t cma_threshold;  /* the mean block size from which `cma` is preferred to `ring` */
    uint64_t allow_ptrace;   /* switch: lift Yama's ban on `cma` with PR_SET_PTRACER */

    uint64_t gpu_multiprocessors; /* the most that the copy kernel takes; or FAR_OFF */
    uint64_t gpu_pinning;         /* switch: pin ordinary host regions, and do not stage them */

    const char *interfaces; /* such as "lo" or "eth0,eth1" */
    const char *ports;      /* to listen on, such as "7000-7099" */
    const char *advertise;  /* addresses that peers are told in place of the interfaces' own */
    uint64_t tcp_streams;   /* connections for bulk data on each rail */
    uint64_t tls;           /* switch: encrypt with TLS 1.3 */
    uint64_t rail_sampling; /* switch: split by measured speed, and not evenly */

    const char *file_engine;       /* auto, uring or threads */
    uint64_t file_depth;           /* requests in flight */
    uint64_t file_threads;         /* of the `threads` engine */
    const char *gds_mode;          /* batch or mt */
    uint64_t gds_batch_pool_size;  /* batch handles */
    uint64_t gds_batch_limit;      /* entries in a batch */
    uint64_t gds_max_request_size; /* bytes in an entry */
    uint64_t gds_threads;          /* of the `mt` engine */

    uint64_t cache_entries; /* registrations kept without a region, in the process; or FAR_OFF */
    uint64_t cache_memory;  /* and their bytes; or FAR_OFF */
    uint64_t gdrcopy_threshold; /* the largest copy that goes through GDRCopy; or FAR_OFF */

    const char *rdma_devices;    /* such as "mlx5_0,mlx5_1:2", where a number names a port */
    const char *rdma_gid_index;  /* auto, a number or a subnet, each also after "PORT=" */
    uint64_t rdma_traffic_class; /* of RoCE packets; FAR_OFF is class 0 */
    uint64_t rdma_service_level; /* FAR_OFF is level 0 */
} far_agent_options;

typedef struct far_option_info {
    size_t size;
    const char *name;     /* the field's, such as "timeout" */
    const char *variable; /* such as "FARCOPY_TIMEOUT" */
    const char *type;     /* text, count, size, duration or switch */
    const char *preset;   /* the default; empty where `help` says how it is found */
    const char *help;
    char value[256]; /* in the given options, as text */
} far_option_info;

/* Describes the option numbered `index`, from 0. Gives FAR_ERR_NOT_FOUND past the last one.
 * `options` may be null. */
FAR_API far_status far_option_describe(const far_agent_options *options, size_t index,
                                       far_option_info *info);

/* Sets one option from text, as the environment would: sizes as 4096, 4k, 4K or 4KiB, durations as
 * 2s, 500ms or 50us, switches as on or off. A text option keeps the pointer. */
FAR_API far_status far_option_parse(far_agent_options *options, const char *name, const char *text);

#ifdef __cplusplus
}
#endif

#endif
