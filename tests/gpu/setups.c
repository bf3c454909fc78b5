/* The `cuda` path in the conformance suite: one setup for each way in which it moves bytes. */
#include "conformance/conformance.h"
#include "gpu/media.h"

#define CUDA(title, here, there, ...)                                                              \
    {                                                                                              \
        .name = (title), .path = "cuda", .local = &here##_medium, .remote = &there##_medium,       \
        .unavailable = gpu_lacking, __VA_ARGS__                                                    \
    }

static const setup setups[] = {
    CUDA("gpu", gpu, gpu, .placement = OTHER_PROCESS),
    CUDA("chain", chain, chain, .placement = OTHER_PROCESS),
    CUDA("pinned", pinned, gpu, .placement = OTHER_PROCESS),
    CUDA("mapped", gpu, mapped, .placement = OTHER_PROCESS),
    CUDA("unshareable", unshareable, unshareable, .fallback = true),
    CUDA("agents", gpu, chain, .placement = OTHER_AGENT),
    CUDA("self", host, gpu, .placement = SAME_AGENT),
};

int main(int argc, char **argv)
{
    return conformance_main(argc, argv, setups, FAR_COUNT(setups));
}
