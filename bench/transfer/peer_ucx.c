/* An endpoint that calls UCX directly from C, which endpoint.py loads. It issues one put or get for
 * each block, and one flush after the puts. Each function returns a ucs_status_t. The process exits
 * without closing anything. */
#include <stdbool.h>
#include <stdint.h>
#include <ucp/api/ucp.h>

#define TRY(call)                                                                                  \
    do {                                                                                           \
        ucs_status_t tried = (call);                                                               \
        if (tried != UCS_OK)                                                                       \
            return tried;                                                                          \
    } while (0)

/* What the other endpoint needs in order to connect and to access this one's memory. */
struct end_info {
    ucp_address_t *address;
    size_t address_length;
    void *key;
    size_t key_length;
};

int end_open(void *base, size_t length, bool on_gpu, struct end_info *end_info);
int end_connect(const ucp_address_t *address, const void *key, uint64_t base);
int end_move(bool writes, size_t block, const int32_t *here, const int32_t *there, size_t count);
int end_serve(void);

static struct {
    ucp_worker_h worker;
    ucp_mem_h memory;
    ucs_memory_type_t type;
    uint8_t *base;
    ucp_ep_h peer;
    ucp_rkey_h key;
    uint64_t remote_base;
} end;

int end_open(void *base, size_t length, bool on_gpu, struct end_info *end_info)
{
    ucp_context_h context;
    ucp_params_t features = {.field_mask = UCP_PARAM_FIELD_FEATURES, .features = UCP_FEATURE_RMA};
    TRY(ucp_init(&features, NULL, &context));
    ucp_worker_params_t threads = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE,
                                   .thread_mode = UCS_THREAD_MODE_SINGLE};
    TRY(ucp_worker_create(context, &threads, &end.worker));

    end.base = base;
    end.type = on_gpu ? UCS_MEMORY_TYPE_CUDA : UCS_MEMORY_TYPE_HOST;
    ucp_mem_map_params_t range = {.field_mask = UCP_MEM_MAP_PARAM_FIELD_ADDRESS |
                                                UCP_MEM_MAP_PARAM_FIELD_LENGTH |
                                                UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE,
                                  .address = base,
                                  .length = length,
                                  .memory_type = end.type};
    TRY(ucp_mem_map(context, &range, &end.memory));
    TRY(ucp_rkey_pack(context, end.memory, &end_info->key, &end_info->key_length));
    return ucp_worker_get_address(end.worker, &end_info->address, &end_info->address_length);
}

int end_connect(const ucp_address_t *address, const void *key, uint64_t base)
{
    ucp_ep_params_t target = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS, .address = address};
    end.remote_base = base;
    TRY(ucp_ep_create(end.worker, &target, &end.peer));
    return ucp_ep_rkey_unpack(end.peer, key, &end.key);
}

static ucs_status_t await(ucs_status_ptr_t request)
{
    if (!UCS_PTR_IS_PTR(request))
        return UCS_PTR_STATUS(request);
    ucs_status_t status;
    while ((status = ucp_request_check_status(request)) == UCS_INPROGRESS)
        (void)ucp_worker_progress(end.worker);
    ucp_request_free(request);
    return status;
}

static void on_completion(void *request, ucs_status_t status, void *pending)
{
    (void)status; /* a block that failed shows in the checksum */
    --*(size_t *)pending;
    ucp_request_free(request);
}

int end_move(bool writes, size_t block, const int32_t *here, const int32_t *there, size_t count)
{
    static size_t pending;
    ucp_request_param_t known = {.op_attr_mask =
                                     UCP_OP_ATTR_FIELD_MEMH | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                     UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                     UCP_OP_ATTR_FLAG_MULTI_SEND,
                                 .memh = end.memory,
                                 .memory_type = end.type,
                                 .cb.send = on_completion,
                                 .user_data = &pending};
    for (size_t i = 0; i < count; i++) {
        void *local = end.base + block * (size_t)here[i];
        uint64_t remote = end.remote_base + block * (size_t)there[i];
        ucs_status_ptr_t request =
            writes ? ucp_put_nbx(end.peer, local, block, remote, end.key, &known)
                   : ucp_get_nbx(end.peer, local, block, remote, end.key, &known);
        if (UCS_PTR_IS_ERR(request))
            return UCS_PTR_STATUS(request);
        pending += request != NULL;
    }
    while (pending)
        (void)ucp_worker_progress(end.worker);
    return writes ? await(ucp_ep_flush_nbx(end.peer, &(ucp_request_param_t){0})) : UCS_OK;
}

int end_serve(void)
{
    for (int i = 0; i < 20000; i++)
        (void)ucp_worker_progress(end.worker);
    return UCS_OK;
}
