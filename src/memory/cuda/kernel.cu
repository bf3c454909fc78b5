// The gather/scatter kernels. A thread block fetches a group of pieces with one read over the bus,
// and its warps then move them a tile at a time, each with all loads in flight before any store.
// They touch no byte outside a piece.
#include "launch.h"

namespace
{

constexpr uint32_t warp_size = 32;
constexpr uint32_t vector_bytes = sizeof(uint4);
constexpr uint32_t depth = FAR_GPU_TILE_BYTES / vector_bytes / warp_size;

// A source that is aligned like its destination.
struct aligned_source {
    const uint4 *vectors;

    __device__ uint4 load(size_t index) const
    {
        return __ldcs(vectors + index);
    }
};

// A source with any other alignment. Each load shifts five aligned words into place, and so reads
// up to 3 bytes before the vector and 4 bytes after it.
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

// Limits the vectors that a thread block has in flight on the bus, as flow control does on a
// network, so that the block moves at the pace of the bus. The half of a copy that stays within the
// GPU is not throttled.
struct throttle {
    uint32_t vectors; // the limit, or 0 for none
    bool outward;
    uint32_t issued;
    uint32_t completed;

    // If each warp moves fewer vectors than this, a whole thread block stays within any limit.
    static constexpr uint32_t least_vectors = 128;

    // Makes later instructions depend on `loaded`. The compiler cannot know that the result is 0.
    __device__ uint32_t after(uint32_t loaded) const
    {
        return loaded & (vectors >> 31);
    }

    __device__ void reserve(uint32_t count, uint32_t loaded)
    {
        if (threadIdx.x % warp_size == 0) {
            uint32_t before = atomicAdd(&issued, count + after(loaded));
            while (static_cast<int32_t>(before - *static_cast<volatile uint32_t *>(&completed)) >=
                   static_cast<int32_t>(vectors))
                __nanosleep(40);
        }
        __syncwarp();
    }

    __device__ void confirm_loads(uint32_t count, uint32_t loaded)
    {
        if (threadIdx.x % warp_size == 0)
            atomicAdd(&completed, count + after(loaded));
    }

    // On the bus a load does not pass earlier stores, so its result shows that they have completed.
    __device__ void confirm_stores(uint32_t count, const uint4 *last)
    {
        if (threadIdx.x % warp_size == (count - 1) % warp_size)
            atomicAdd(&completed,
                      count + after(*reinterpret_cast<const volatile uint32_t *>(last)));
        __syncwarp();
    }
};

// Moves this warp's share of `count` vectors: every `parts`th stretch, where a stretch has `rounds`
// vectors for each thread.
template <uint32_t rounds, typename Source>
__device__ void move_vectors(uint4 *to, Source from, uint32_t count, uint32_t part, uint32_t parts,
                             throttle &bound)
{
    constexpr uint32_t stretch = rounds * warp_size;
#pragma unroll 1
    for (uint32_t start = part * stretch; start < count; start += parts * stretch) {
        uint32_t first = start + threadIdx.x % warp_size;
        uint32_t vectors = min(stretch, count - start);
        bool paced = bound.vectors && vectors >= throttle::least_vectors;
        uint4 held[rounds] = {};
        uint32_t loaded = 0;
        if (paced && !bound.outward)
            bound.reserve(vectors, 0);
#pragma unroll
        for (uint32_t i = 0; i < rounds; i++)
            if (first + i * warp_size < count)
                held[i] = from.load(size_t{first} + i * warp_size);
        if (paced) {
#pragma unroll
            for (uint32_t i = 0; i < rounds; i++)
                loaded |= held[i].x;
            if (bound.outward)
                bound.reserve(vectors, loaded);
            else
                bound.confirm_loads(vectors, loaded);
        }
#pragma unroll
        for (uint32_t i = 0; i < rounds; i++)
            if (first + i * warp_size < count)
                __stcs(to + first + i * warp_size, held[i]);
        if (paced && bound.outward)
            bound.confirm_stores(vectors, to + start + vectors - 1);
    }
}

__device__ void move_piece(far_gpu_piece piece, uint32_t part, uint32_t parts, throttle &bound)
{
    uint64_t to = far_gpu_piece_address(piece.to);
    uint64_t from = far_gpu_piece_address(piece.from);
    uint32_t length = far_gpu_piece_length(piece);
    bool alike = (to ^ from) % vector_bytes == 0;

    // Each thread copies one byte of the head and one of the tail. Both are wide enough to contain
    // what a shifted load reads beyond its vector.
    uint32_t margin = alike ? 0 : sizeof(uint32_t);
    uint32_t head = min(length, margin + static_cast<uint32_t>(-(to + margin) % vector_bytes));
    uint32_t count = (length - head - min(length - head, margin)) / vector_bytes;
    uint32_t tail = head + count * vector_bytes;

    auto *body = reinterpret_cast<uint4 *>(to + head);
    uint64_t source = from + head;
    if (alike) {
        aligned_source vectors = {reinterpret_cast<const uint4 *>(source)};
        move_vectors<depth>(body, vectors, count, part, parts, bound);
    } else {
        uint32_t skew = source % sizeof(uint32_t);
        shifted_source words = {reinterpret_cast<const uint32_t *>(source - skew), 8 * skew};
        move_vectors<depth / 2>(body, words, count, part, parts, bound);
    }
    if (part != 0)
        return;
    uint32_t thread_in_warp = threadIdx.x % warp_size;
    auto *to_bytes = reinterpret_cast<uint8_t *>(to);
    const auto *from_bytes = reinterpret_cast<const uint8_t *>(from);
    if (thread_in_warp < head)
        to_bytes[thread_in_warp] = from_bytes[thread_in_warp];
    if (tail + thread_in_warp < length)
        to_bytes[tail + thread_in_warp] = from_bytes[tail + thread_in_warp];
}

__device__ far_gpu_piece fetch(const far_gpu_pieces_launch &launch, uint32_t number)
{
    const auto *piece_table = reinterpret_cast<const far_gpu_piece *>(launch.work.piece_table);
    return piece_table ? piece_table[number] : launch.inline_pieces[number];
}

__device__ far_gpu_piece fetch(const far_gpu_picks_launch &launch, uint32_t number)
{
    const auto *indices = reinterpret_cast<const uint32_t *>(launch.work.piece_table);
    return far_gpu_piece_pick(&launch, indices[number], indices[launch.work.count + number]);
}

// A thread block has at least `work.group` threads.
template <typename Launch> __device__ void move_all(const Launch &launch)
{
    __shared__ far_gpu_piece pieces[FAR_GPU_GROUP_PIECES];
    __shared__ throttle bound;
    const far_gpu_work &work = launch.work;
    const uint32_t parts = 1U << work.split;
    const uint32_t step = gridDim.x * work.group;
    if (threadIdx.x == 0)
        bound = {work.in_flight_bytes / vector_bytes, work.outward != 0, 0, 0};

    for (uint32_t first = blockIdx.x * work.group; first < work.count; first += step) {
        uint32_t count = min(static_cast<uint32_t>(work.group), work.count - first);
        if (threadIdx.x < count)
            pieces[threadIdx.x] = fetch(launch, first + threadIdx.x);
        __syncthreads();
        for (uint32_t unit = threadIdx.x / warp_size; unit < count * parts;
             unit += blockDim.x / warp_size)
            move_piece(pieces[unit >> work.split], unit & (parts - 1), parts, bound);
        __syncthreads();
    }
}

} // namespace

extern "C" __global__ void __launch_bounds__(1024, 1)
    far_copy_pieces(const __grid_constant__ far_gpu_pieces_launch launch)
{
    move_all(launch);
}

extern "C" __global__ void __launch_bounds__(1024, 1)
    far_copy_picks(const __grid_constant__ far_gpu_picks_launch launch)
{
    move_all(launch);
}
