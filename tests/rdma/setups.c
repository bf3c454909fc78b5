/* The conformance suite on the stand-in for cards, and on the devices of scripts/with-softroce. */
#include "card/card.h"
#include "conformance/conformance.h"
#include "gpu/media.h"

#include <unistd.h>

static const char *lacks_devices(void)
{
    return access("/sys/class/infiniband/rxe1", F_OK) == 0 ? NULL
                                                           : "it needs scripts/with-softroce";
}

static const char *lacks_devices_or_gpu(void)
{
    return lacks_devices() ? lacks_devices() : gpu_lacking();
}

#define CARDS(function, settings)                                                                  \
    static void function(void)                                                                     \
    {                                                                                              \
        card_start(settings " hurry=4");                                                           \
    }

CARDS(mlx5, "profile=mlx5")
CARDS(mlx5_ib, "profile=mlx5_ib cards=1 gpu_lag=2ms")
CARDS(bnxt_re, "profile=bnxt_re latency=100us")
CARDS(ionic, "profile=ionic cards=1 max_mr_size=1M")
CARDS(no_gpudirect, "profile=mlx5 cards=1 dmabuf=0")

/* These take long on the stand-in, and differ little between its setups. */
static const exemption long_cases[] = {
    {"a_transfer_spans_very_many_regions", "only the setups bnxt_re and rxe run this"},
    {"a_killed_initiator_leaves_the_owner_serving*", "only bnxt_re, staged and rxe run this"},
    {0}};

static const exemption long_case[] = {
    {"a_transfer_spans_very_many_regions", "only the setups bnxt_re and rxe run this"}, {0}};

#define ON_CARDS(start) .path = "rdma", .begin = (start)
#define HOST_MEMORY .local = &host_medium, .remote = &host_medium
#define ONE_RXE "paths=rdma rdma_devices=rxe0 spin=off"

static const setup setups[] = {
    {"mlx5", ON_CARDS(mlx5), .options = "paths=rdma", HOST_MEMORY, .exemptions = long_cases},
    {"bnxt_re", ON_CARDS(bnxt_re), .options = "paths=rdma spin=off", .local = &mapped_medium,
     .remote = &mapped_medium},
    /* Every buffer takes several registrations. */
    {"ionic", ON_CARDS(ionic), .options = "paths=rdma", HOST_MEMORY, .exemptions = long_cases},
    /* By dma-buf, into memory that may be remapped. */
    {"mlx5_ib", ON_CARDS(mlx5_ib), .options = "paths=rdma", .local = &gpu_medium,
     .remote = &chain_medium, .unavailable = gpu_lacking, .exemptions = long_cases},
    /* The owner has fewer buffers than a peer asks for. */
    {"staged", ON_CARDS(no_gpudirect), .fallback = true,
     .options = "paths=rdma staging_memory=2M log=error", .local = &gpu_medium,
     .remote = &chain_medium, .unavailable = gpu_lacking, .exemptions = long_case},

    {"rxe", .path = "rdma", .options = "paths=rdma rdma_devices=rxe0,rxe1 spin=off", HOST_MEMORY,
     .unavailable = lacks_devices},
    {"rxe_staged", .path = "rdma", .fallback = true, .options = ONE_RXE " log=error",
     .local = &gpu_medium, .remote = &gpu_medium, .unavailable = lacks_devices_or_gpu},
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
