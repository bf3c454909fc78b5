/* libfabric, opened at run time. All but a few of its calls are inline in its headers. */
#ifndef FAR_RDMA_OFI_LIBRARY_H
#define FAR_RDMA_OFI_LIBRARY_H

#include <farcopy/backend/common.h>

#include <rdma/fabric.h>
#include <rdma/fi_cm.h>
#include <rdma/fi_domain.h>
#include <rdma/fi_endpoint.h>
#include <rdma/fi_errno.h>
#include <rdma/fi_rma.h>

#define FAR_OFI_CALLS(CALL)                                                                        \
    CALL(dupinfo)                                                                                  \
    CALL(fabric)                                                                                   \
    CALL(freeinfo)                                                                                 \
    CALL(getinfo)                                                                                  \
    CALL(strerror)                                                                                 \
    CALL(version)

typedef struct far_ofi_library {
#define FAR_OFI_FIELD(name) __typeof__(fi_##name) *(name);
    FAR_OFI_CALLS(FAR_OFI_FIELD)
#undef FAR_OFI_FIELD
    uint32_t api; /* the version of the interface that farcopy asks for */
} far_ofi_library;

extern far_ofi_library far_ofi;

/* The library may be newer than the headers, so what later releases added is declared here. A
 * struct that has grown since is passed with FAR_OFI_GROWTH bytes of zeros after it. */
enum {
    FAR_OFI_GROWTH = 64,
    FAR_OFI_OPT_CUDA_API_PERMITTED = 10,
    FAR_OFI_OPT_SHARED_MEMORY_PERMITTED = 11,
    FAR_OFI_OPT_EFA_EMULATED_READ = -(0xefa << 16) + 1,
    FAR_OFI_OPT_EFA_EMULATED_WRITE = -(0xefa << 16) + 2,
    FAR_OFI_OPT_CXI_SET_MR_MATCH_EVENTS = -(0xccc << 16) + 3,
    FAR_OFI_OPT_CXI_SET_OPTIMIZED_MRS = -(0xccc << 16) + 5,
    FAR_OFI_OPT_CXI_SET_PROV_KEY_CACHE = -(0xccc << 16) + 7,
};

#define FAR_OFI_MR_DMABUF (UINT64_C(1) << 40) /* from release 1.20 */

typedef struct far_ofi_dmabuf {
    int descriptor;
    uint64_t offset;
    size_t length;
    void *base;
} far_ofi_dmabuf;

#define FAR_OFI_CXI_DOMAIN_OPS "dom_ops_v3"

typedef struct far_ofi_cxi_domain_ops {
    void (*unused[2])(void);
    int (*enable_hybrid_mr_desc)(struct fid *domain, bool enable);
} far_ofi_cxi_domain_ops;

/* Loads the library, for EFA or Slingshot `cards` or for a provider that FI_PROVIDER picks. Gives
 * FAR_ERR_UNSUPPORTED on a host without the library. */
far_status far_ofi_load(bool cards);

/* Gives FAR_OK for 0. Otherwise it sets the thread's message, and gives FAR_ERR_DEVICE, or for a
 * lack of room what `register_memory` does. */
far_status far_ofi_check(ssize_t result, const char *call, const char *port);

/* Returns whether the object was closed, and otherwise logs why not. */
bool far_ofi_close_handle(struct fid *handle, const char *port);

#endif
