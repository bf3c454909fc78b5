/* The conformance suite on libfabric's own tcp provider, and on the stand-in for its cards. */
#include "conformance/conformance.h"
#include "gpu/media.h"
#include "ofi/hosts.h"

static void tcp(void)
{
    test_setenv("FI_PROVIDER", "tcp");
    test_setenv("FI_TCP_IFACE", "lo");
    test_setenv("FI_OFI_RXM_BUFFER_SIZE", "1024"); /* these two only make endpoints open sooner */
    test_setenv("FI_OFI_RXM_MSG_RX_SIZE", "128");
}

#define CARDS(card)                                                                                \
    static void card(void)                                                                         \
    {                                                                                              \
        host_with(#card);                                                                          \
    }

CARDS(efa)
CARDS(efa_emulated)
CARDS(efa_no_p2p)
CARDS(cxi)

static const exemption on_gpus[] = {
    {"a_transfer_spans_very_many_regions", "the stand-in cannot map that many dma-bufs"}, {0}};

static const exemption when_emulated[] = {
    {"idle_agents_sleep", "only a poll finds an emulated write, so the owner keeps polling"}, {0}};

#define ON(start) .path = "ofi", .begin = (start)
#define HOST_MEMORY .local = &host_medium, .remote = &host_medium
#define GPU_MEMORY                                                                                 \
    .local = &gpu_medium, .remote = &chain_medium, .unavailable = gpu_lacking, .exemptions = on_gpus

static const setup setups[] = {
    {"tcp", ON(tcp), .options = "paths=ofi spin=off", HOST_MEMORY},
    {"efa", ON(efa), .options = "paths=ofi spin=off", HOST_MEMORY},
    {"efa_emulated", ON(efa_emulated), .options = "paths=ofi rdma_devices=rdmap0s0", HOST_MEMORY,
     .exemptions = when_emulated},
    {"cxi", ON(cxi), .options = "paths=ofi spin=off", HOST_MEMORY},
    {"efa_gpu", ON(efa), .options = "paths=ofi spin=off", GPU_MEMORY},
    {"efa_staged", ON(efa_no_p2p), .fallback = true, .options = "paths=ofi spin=off log=error",
     GPU_MEMORY},
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
