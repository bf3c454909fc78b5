/* libibverbs, opened at run time. The calls of the data path are inline in its header. */
#ifndef FAR_RDMA_VERBS_LIBRARY_H
#define FAR_RDMA_VERBS_LIBRARY_H

#include <farcopy/backend/common.h>

#include <infiniband/verbs.h>

#define FAR_VERBS_CALLS(CALL)                                                                      \
    CALL(ack_async_event)                                                                          \
    CALL(ack_cq_events)                                                                            \
    CALL(alloc_pd)                                                                                 \
    CALL(close_device)                                                                             \
    CALL(create_comp_channel)                                                                      \
    CALL(create_cq)                                                                                \
    CALL(create_qp)                                                                                \
    CALL(dealloc_pd)                                                                               \
    CALL(dereg_mr)                                                                                 \
    CALL(destroy_comp_channel)                                                                     \
    CALL(destroy_cq)                                                                               \
    CALL(destroy_qp)                                                                               \
    CALL(fork_init)                                                                                \
    CALL(free_device_list)                                                                         \
    CALL(get_async_event)                                                                          \
    CALL(get_cq_event)                                                                             \
    CALL(get_device_list)                                                                          \
    CALL(modify_qp)                                                                                \
    CALL(open_device)                                                                              \
    CALL(query_device)                                                                             \
    CALL(query_gid)                                                                                \
    CALL(query_pkey)                                                                               \
    CALL(query_port)                                                                               \
    CALL(reg_mr_iova)                                                                              \
    CALL(wc_status_str)

typedef struct far_verbs_library {
#define FAR_VERBS_FIELD(name) __typeof__(ibv_##name) *(name);
    FAR_VERBS_CALLS(FAR_VERBS_FIELD)
#undef FAR_VERBS_FIELD

    /* These are null before rdma-core 28 and 34. Only they take IBV_ACCESS_RELAXED_ORDERING. */
    struct ibv_mr *(*reg_mr_iova2)(struct ibv_pd *domain, void *start, size_t length,
                                   uint64_t address, unsigned access);
    struct ibv_mr *(*reg_dmabuf_mr)(struct ibv_pd *domain, uint64_t offset, size_t length,
                                    uint64_t address, int descriptor, int access);
} far_verbs_library;

extern far_verbs_library far_verbs;

/* Gives FAR_ERR_UNSUPPORTED on a host without the library, or without a device for it. */
far_status far_verbs_load(void);

/* Sets the thread's error message for a call that failed with `error`. */
far_status far_verbs_fail(int error, const char *call, const char *port);

#endif
