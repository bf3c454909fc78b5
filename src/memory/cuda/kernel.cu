// The gather/scatter kernel. A thread block fetches a group of pieces with one read over the bus,
// and its warps then move them a tile at a time, each with all loads in flight before any store.
// It touches no byte outside a piece.
#include "launch.h"

namespace
{

constexpr uint32_t lanes = 32;
constexpr uint32_t vector_bytes = sizeof(uint4);
constexpr uint32_t depth = FAR_GPU_TILE_BYTES / vector_bytes / lanes;

// A source that is aligned like its destination.
struct aligned_source {
    const uint4 *vectors;

    __device__ uint4 load(size_t index) const
    {
        return __ldcs(vectors + index);
    }
};

// Any other: five aligned words, shifted into place. Reads up to 3 bytes before a vector and 4
// after.
struct shifted_source {
    const uint32_t *words;
    uint32_t bits;

    __device__ uint4 load(size_t index) const
    {
        const uint32_t *at = words + 4 * index;
        uint32_t a = __ldg(at), b = __ldg(at + 1), c = __ldg(at + 2), d = __ldg(at + 3);
        uint32_t e = __ldg(at + 4);
        return make_uint4(__funnelshift_r(a, b, bits), __funnelshift_r(b, c, bits),
                          __funnelshift_r(c, d, bits), __funnelshift_r(d, e, bits));
    }
};

// This warp's share of `count` vectors: every `parts`th stretch of `rounds` vectors a lane.
template <uint32_t rounds, typename Source>
__device__ void move_vectors(uint4 *to, Source from, uint32_t count, uint32_t part, uint32_t parts)
{
    constexpr uint32_t stretch = rounds * lanes;
#pragma unroll 1
    for (uint32_t first = part * stretch + threadIdx.x % lanes; first < count;
         first += parts * stretch) {
        uint4 held[rounds] = {};
#pragma unroll
        for (uint32_t i = 0; i < rounds; i++)
            if (first + i * lanes < count)
                held[i] = from.load(size_t{first} + i * lanes);
#pragma unroll
        for (uint32_t i = 0; i < rounds; i++)
            if (first + i * lanes < count)
                __stcs(to + first + i * lanes, held[i]);
    }
}

__device__ void move_piece(far_gpu_piece piece, uint32_t part, uint32_t parts)
{
    uint64_t to = far_gpu_piece_address(piece.to);
    uint64_t from = far_gpu_piece_address(piece.from);
    uint32_t length = far_gpu_piece_length(piece);
    bool alike = (to ^ from) % vector_bytes == 0;

    // The ends go a byte a lane. They are wide enough to hold what a shifted load reads beyond.
    uint32_t margin = alike ? 0 : sizeof(uint32_t);
    uint32_t head = min(length, margin + static_cast<uint32_t>(-(to + margin) % vector_bytes));
    uint32_t count = (length - head - min(length - head, margin)) / vector_bytes;
    uint32_t tail = head + count * vector_bytes;

    auto *body = reinterpret_cast<uint4 *>(to + head);
    uint64_t source = from + head;
    if (alike) {
        aligned_source vectors = {reinterpret_cast<const uint4 *>(source)};
        move_vectors<depth>(body, vectors, count, part, parts);
    } else {
        uint32_t skew = source % sizeof(uint32_t);
        shifted_source words = {reinterpret_cast<const uint32_t *>(source - skew), 8 * skew};
        move_vectors<depth / 2>(body, words, count, part, parts);
    }
    if (part != 0)
        return;
    uint32_t lane = threadIdx.x % lanes;
    auto *to_bytes = reinterpret_cast<uint8_t *>(to);
    const auto *from_bytes = reinterpret_cast<const uint8_t *>(from);
    if (lane < head)
        to_bytes[lane] = from_bytes[lane];
    if (tail + lane < length)
        to_bytes[tail + lane] = from_bytes[tail + lane];
}

__device__ far_gpu_piece fetch(const far_gpu_launch &launch, uint32_t number)
{
    if (launch.length) {
        const auto *indices = reinterpret_cast<const uint32_t *>(launch.sheet);
        return far_gpu_piece_pick(&launch, indices[number], indices[launch.count + number]);
    }
    return launch.sheet ? reinterpret_cast<const far_gpu_piece *>(launch.sheet)[number]
                        : launch.few[number];
}

} // namespace

// A thread block has at least `launch.group` threads.
extern "C" __global__ void __launch_bounds__(1024, 1)
    far_copy_pieces(const __grid_constant__ far_gpu_launch launch)
{
    __shared__ far_gpu_piece pieces[FAR_GPU_GROUP_PIECES];
    uint32_t parts = 1U << launch.split;

    for (uint32_t first = blockIdx.x * launch.group; first < launch.count;
         first += gridDim.x * launch.group) {
        uint32_t count = min(static_cast<uint32_t>(launch.group), launch.count - first);
        if (threadIdx.x < count)
            pieces[threadIdx.x] = fetch(launch, first + threadIdx.x);
        __syncthreads();
        for (uint32_t unit = threadIdx.x / lanes; unit < count * parts; unit += blockDim.x / lanes)
            move_piece(pieces[unit >> launch.split], unit & (parts - 1), parts);
        __syncthreads();
    }
}
