/* What the host hands to the copy kernel. This is read as C and as CUDA C++. */
#ifndef FAR_MEMORY_CUDA_LAUNCH_H
#define FAR_MEMORY_CUDA_LAUNCH_H

#include <stdint.h>

#ifdef __CUDACC__
#define FAR_GPU_SHARED __device__ static inline
#else
#define FAR_GPU_SHARED static inline
#endif

#define FAR_GPU_KERNEL "far_copy_pieces"
#define FAR_GPU_PIECE_BYTES 32768U /* longer blocks are cut, which spreads them over the GPU */
#define FAR_GPU_TILE_BYTES 4096U   /* what a warp has in flight */
#define FAR_GPU_GROUP_PIECES 256U  /* the most that a thread block fetches at a time */
#define FAR_GPU_INLINE_PIECES 32U

/* The GPU reads pieces over the bus, so they are small: each word is an address below 2^56, under
 * one byte of the length. */
typedef struct __attribute__((aligned(16))) far_gpu_piece {
    uint64_t to;
    uint64_t from;
} far_gpu_piece;

FAR_GPU_SHARED far_gpu_piece far_gpu_piece_make(uint64_t to, uint64_t from, uint32_t length)
{
    far_gpu_piece piece = {to | (uint64_t)length << 56, from | (uint64_t)(length >> 8) << 56};
    return piece;
}

FAR_GPU_SHARED uint64_t far_gpu_piece_address(uint64_t word)
{
    return word << 8 >> 8;
}

FAR_GPU_SHARED uint32_t far_gpu_piece_length(far_gpu_piece piece)
{
    return (uint32_t)(piece.to >> 56 | piece.from >> 56 << 8);
}

/* Evenly spaced blocks, which the GPU finds by their indices. */
typedef struct far_gpu_row {
    uint64_t address;
    uint64_t stride;
} far_gpu_row;

/* The kernel's one parameter. */
typedef struct far_gpu_launch {
    uint64_t sheet; /* the address of the pieces in pinned memory, or 0 if they are in `few` */
    uint32_t count;
    uint16_t group; /* pieces that a thread block takes at a time */
    uint16_t split; /* 2^split warps share each piece */

    /* If not 0, the length of all pieces. The sheet then holds `count` 32-bit indices into `to`,
     * followed by as many into `from`. */
    uint32_t length;
    far_gpu_row to;
    far_gpu_row from;

    far_gpu_piece few[FAR_GPU_INLINE_PIECES];
} far_gpu_launch;

FAR_GPU_SHARED far_gpu_piece far_gpu_piece_pick(const far_gpu_launch *launch, uint32_t to,
                                                uint32_t from)
{
    return far_gpu_piece_make(launch->to.address + to * launch->to.stride,
                              launch->from.address + from * launch->from.stride, launch->length);
}

#endif
