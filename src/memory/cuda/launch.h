/* What the host hands to the copy kernels. This is read as C and as CUDA C++. */
#ifndef FAR_MEMORY_CUDA_LAUNCH_H
#define FAR_MEMORY_CUDA_LAUNCH_H

#include <stdint.h>

#ifdef __CUDACC__
#define FAR_GPU_SHARED __device__ static inline
#else
#define FAR_GPU_SHARED static inline
#endif

#define FAR_GPU_PIECES_KERNEL "far_copy_pieces"
#define FAR_GPU_PICKS_KERNEL "far_copy_picks"
#define FAR_GPU_PIECE_BYTES 32768U /* Longer blocks are split, which spreads them over the GPU. */
#define FAR_GPU_TILE_BYTES 4096U   /* what a warp has in flight */
#define FAR_GPU_GROUP_PIECES 1024U /* the most that a thread block fetches at a time */
#define FAR_GPU_INLINE_PIECES 32U
#define FAR_GPU_INLINE_RUNS 480U /* a launch takes up to 4 KiB of parameters */

/* The GPU reads pieces over the bus, so a piece is kept small. Each word holds an address in its
 * low 56 bits, and one byte of the length in its top 8 bits. */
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

/* How a launch's pieces are divided among thread blocks and warps. */
typedef struct far_gpu_work {
    uint64_t piece_table; /* an address in pinned memory */
    uint32_t count;
    uint16_t group; /* pieces that a thread block takes at a time */
    uint16_t split; /* 2^split warps share each piece */

    /* If not 0, the most bytes that a thread block has in flight on the bus. Loads or stores that
     * the bus cannot take queue up inside the GPU, where they delay those of every other kernel. */
    uint32_t in_flight_bytes;
    uint32_t outward; /* not 0 if the stores cross the bus, and 0 if the loads do */
} far_gpu_work;

/* The one parameter of the kernel for pieces. The pieces are in the piece table, or in
 * `inline_pieces` if there is no table. */
typedef struct far_gpu_pieces_launch {
    far_gpu_work work;
    far_gpu_piece inline_pieces[FAR_GPU_INLINE_PIECES];
} far_gpu_pieces_launch;

/* Runs of equally many, evenly spaced blocks, which the GPU finds by their indices. */
typedef struct far_gpu_runs {
    uint64_t stride;
    uint32_t per_run;
    uint32_t first_index; /* of the first run's first block */
    uint32_t count;
    uint32_t place; /* the index of the first run in the launch's `addresses` */
} far_gpu_runs;

/* The one parameter of the kernel for picks. The piece table holds `count` 32-bit indices into
 * `to`, followed by as many indices into `from`. */
typedef struct far_gpu_picks_launch {
    far_gpu_work work;
    uint32_t length;
    far_gpu_runs to;
    far_gpu_runs from;
    uint64_t addresses[FAR_GPU_INLINE_RUNS]; /* 0 for a run that may not be touched */
} far_gpu_picks_launch;

FAR_GPU_SHARED uint64_t far_gpu_pick_address(const far_gpu_picks_launch *launch,
                                             const far_gpu_runs *runs, uint32_t index)
{
    uint32_t run = (index - runs->first_index) / runs->per_run;
    uint32_t block = (index - runs->first_index) % runs->per_run;
    uint64_t address = run < runs->count ? launch->addresses[runs->place + run] : 0;
    return address ? address + block * runs->stride : 0;
}

/* The piece is empty if an index is in no run that may be touched. */
FAR_GPU_SHARED far_gpu_piece far_gpu_piece_pick(const far_gpu_picks_launch *launch, uint32_t to,
                                                uint32_t from)
{
    uint64_t target = far_gpu_pick_address(launch, &launch->to, to);
    uint64_t source = far_gpu_pick_address(launch, &launch->from, from);
    return far_gpu_piece_make(target, source, target && source ? launch->length : 0);
}

#endif
