/* What the stand-in CUDA driver shares with the stand-in for RDMA cards. */
#ifndef TESTS_GPU_STANDIN_PAGES_H
#define TESTS_GPU_STANDIN_PAGES_H

#include <stdint.h>

/* A dma-buf is a memfd of this name, which holds an array of standin_extent. */
#define STANDIN_DMABUF "stand-in-dmabuf"

/* A part of the memfd behind one allocation. */
typedef struct standin_extent {
    uint64_t offset, length;
    uint64_t inode, size; /* of the whole memfd */
    int descriptor;       /* in the process that made the table */
    int gpu;
} standin_extent;

/* Gives such a table for a range of device memory, or -1 if a part of the range is not that. */
int standin_pages(uint64_t address, uint64_t length);

/* Each GPU has a PCIe switch, whose buses start here. */
static inline int standin_switch_bus(int gpu)
{
    return 0x10 * (gpu + 1) + 1;
}

static inline int standin_gpu_bus(int gpu)
{
    return standin_switch_bus(gpu) + 2;
}

#endif
