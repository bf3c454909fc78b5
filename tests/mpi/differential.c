/* Usage: differential SEED ROUNDS
 *
 * Does random operations with random derived datatypes on two windows, and compares every byte of
 * the windows and of the origin's buffers. One is a shared window, which the MPI keeps for itself.
 * All ranks draw the same numbers, and each works on its neighbour. */
#include "check.h"

#include <float.h>

enum { BYTES = 1 << 17, MOST_PARTS = 4 };

static uint64_t state;
static int rank;
static int next;

static int draw(int below)
{
    uint64_t mixed = state += UINT64_C(0x9e3779b97f4a7c15);
    mixed = (mixed ^ mixed >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    mixed = (mixed ^ mixed >> 27) * UINT64_C(0x94d049bb133111eb);
    return (int)((mixed ^ mixed >> 31) % (uint64_t)below);
}

/* ---- Predefined types and operations ---- */

enum scalar { NONE, I8, I16, I32, I64, BOOL, LOGICAL, F32, F64, F80 };
enum { ORDERED = 1, ARITHMETIC = 2, BITWISE = 4, BOOLEAN = 8, LOCATING = 16, ANY = 31 };
enum { NUMBER = ORDERED | ARITHMETIC, INTEGER = NUMBER | BITWISE | BOOLEAN };

/* Each MPI computes some results wrongly, which the other one then checks alone. MPICH 4.0 compares
 * unsigned integers as signed. Open MPI 4.1 misreads MPI_SHORT_INT, and its sums of short integers
 * saturate on some processors. */
#ifdef MPICH_VERSION
#define IS_MPICH true
enum { UNSIGNED = INTEGER & ~ORDERED, SHORT_UNSIGNED = UNSIGNED, SHORT_LOCATING = LOCATING };
#else
#define IS_MPICH false
enum { UNSIGNED = INTEGER, SHORT_UNSIGNED = INTEGER & ~ARITHMETIC, SHORT_LOCATING = 0 };
#endif

static const struct basic {
    MPI_Datatype type;
    int operations;
    enum scalar scalars[2];
} basics[] = {
    {MPI_SIGNED_CHAR, INTEGER, {I8}},
    {MPI_UINT8_T, SHORT_UNSIGNED, {I8}},
    {MPI_SHORT, INTEGER, {I16}},
    {MPI_UNSIGNED_SHORT, SHORT_UNSIGNED, {I16}},
    {MPI_INT, INTEGER, {I32}},
    {MPI_UNSIGNED, UNSIGNED, {I32}},
    {MPI_LONG, INTEGER, {I64}},
    {MPI_UINT64_T, UNSIGNED, {I64}},
    {MPI_INTEGER, NUMBER | BITWISE, {I32}},
    {MPI_BYTE, BITWISE, {I8}},
    {MPI_C_BOOL, BOOLEAN, {BOOL}},
    {MPI_LOGICAL, BOOLEAN, {LOGICAL}},
    {MPI_FLOAT, NUMBER, {F32}},
    {MPI_DOUBLE, NUMBER, {F64}},
    {MPI_DOUBLE_PRECISION, NUMBER, {F64}},
    {MPI_LONG_DOUBLE, NUMBER, {F80}},
    {MPI_C_FLOAT_COMPLEX, ARITHMETIC, {F32, F32}},
    {MPI_DOUBLE_COMPLEX, ARITHMETIC, {F64, F64}},
    {MPI_C_LONG_DOUBLE_COMPLEX, ARITHMETIC, {F80, F80}},
    {MPI_SHORT_INT, SHORT_LOCATING, {I16, I32}},
    {MPI_2INT, LOCATING, {I32, I32}},
    {MPI_LONG_INT, LOCATING, {I64, I32}},
    {MPI_FLOAT_INT, LOCATING, {F32, I32}},
    {MPI_DOUBLE_INT, LOCATING, {F64, I32}},
    {MPI_LONG_DOUBLE_INT, LOCATING, {F80, I32}},
    {MPI_2REAL, LOCATING, {F32, F32}},
    {MPI_2DOUBLE_PRECISION, LOCATING, {F64, F64}},
};

static const struct {
    MPI_Op op;
    int family;
} operations[] = {
    {MPI_MIN, ORDERED},     {MPI_MAX, ORDERED},  {MPI_SUM, ARITHMETIC}, {MPI_PROD, ARITHMETIC},
    {MPI_BAND, BITWISE},    {MPI_BOR, BITWISE},  {MPI_BXOR, BITWISE},   {MPI_LAND, BOOLEAN},
    {MPI_LOR, BOOLEAN},     {MPI_LXOR, BOOLEAN}, {MPI_REPLACE, ANY},    {MPI_MINLOC, LOCATING},
    {MPI_MAXLOC, LOCATING}, {MPI_NO_OP, ANY},
};

/* A put of MPICH's skips the unused end of a long double, so only accumulates draw that. */
static const struct basic *draw_basic(bool computes)
{
    for (;;) {
        const struct basic *basic = &basics[draw(COUNT(basics))];
        if (computes ? basic->operations != 0 : basic->scalars[0] != F80)
            return basic;
    }
}

static MPI_Op draw_operation(const struct basic *basic, bool fetches)
{
    for (;;) {
        int i = draw(COUNT(operations) - !fetches);
        if (operations[i].family & basic->operations)
            return operations[i].op;
    }
}

static const size_t scalar_sizes[] = {0, 1, 2, 4, 8, 1, 4, 4, 8, sizeof(long double)};

/* The numbers are small, so that every result is exact and ties are frequent. */
static void draw_scalar(enum scalar scalar, char *place)
{
    int number = draw(11) - 5;
    int64_t integer = scalar == BOOL || scalar == LOGICAL ? number & 1 : number;
    float f32 = (float)number + 0.5F;
    double f64 = f32;
    long double f80 = f32;
    const void *reals[] = {&f32, &f64, &f80};
    memcpy(place, scalar < F32 ? &integer : reals[scalar - F32], scalar_sizes[scalar]);
}

static void draw_elements(char *buffer, int count, MPI_Datatype type, const struct basic *basic)
{
    static char packed[BYTES];
    int length = 0;
    int position = 0;
    MPI_Pack(buffer, count, type, packed, BYTES, &length, MPI_COMM_SELF);
    for (char *place = packed; place < packed + length;)
        for (int i = 0; i < 2; place += scalar_sizes[basic->scalars[i++]])
            draw_scalar(basic->scalars[i], place);
    MPI_Unpack(packed, length, &position, buffer, count, type, MPI_COMM_SELF);
}

/* Whether a byte of an element lies between or after the two scalars, or in the unused end of an
 * x87 number. The MPIs' accumulates leave anything there. */
static bool is_padding(const struct basic *basic, size_t byte)
{
    size_t start = 0;
    for (int i = 0; i < 2 && basic->scalars[i]; i++) {
        size_t size = scalar_sizes[basic->scalars[i]];
        size_t used = basic->scalars[i] == F80 && LDBL_MANT_DIG == 64 ? 10 : size;
        start = (start + size - 1) / size * size;
        if (byte >= start && byte < start + used)
            return false;
        start += size;
    }
    return true;
}

/* ---- Derived types. No two of a type's bytes overlap, however many of it there are ---- */

struct bounds {
    MPI_Aint first; /* of the data */
    MPI_Aint span;
    MPI_Aint extent;
    int size;
};

static struct bounds bounds_of(MPI_Datatype type)
{
    struct bounds bounds;
    MPI_Aint lower = 0;
    MPI_Type_get_extent(type, &lower, &bounds.extent);
    MPI_Type_get_true_extent(type, &bounds.first, &bounds.span);
    MPI_Type_size(type, &bounds.size);
    return bounds;
}

static void release(MPI_Datatype type)
{
    for (int i = 0; i < COUNT(basics); i++)
        if (type == basics[i].type)
            return;
    MPI_Type_free(&type);
}

struct blocks {
    int count;
    int lengths[MOST_PARTS];
    int places[MOST_PARTS];
    MPI_Aint offsets[MOST_PARTS];
    MPI_Count wide[3][MOST_PARTS]; /* the three arrays again */
};

/* Lays blocks out in a random order, with gaps, from a place that may be negative. */
static struct blocks draw_blocks(const MPI_Datatype *parts, bool one_length, int alignment)
{
    struct blocks blocks = {.count = 1 + draw(MOST_PARTS)};
    int order[MOST_PARTS] = {0};
    for (int i = 0; i < blocks.count; i++) {
        int other = draw(i + 1);
        order[i] = order[other];
        order[other] = i;
        blocks.lengths[i] = one_length && i ? blocks.lengths[0] : draw(3) + (i == 0);
    }
    int place = -draw(3);
    MPI_Aint offset = (MPI_Aint)place * alignment;
    for (int turn = 0; turn < blocks.count; turn++) {
        int i = order[turn];
        int gap = draw(3);
        struct bounds bounds = bounds_of(parts[i]);
        blocks.wide[0][i] = blocks.lengths[i];
        blocks.wide[1][i] = blocks.places[i] = place;
        blocks.wide[2][i] = blocks.offsets[i] = offset - bounds.first;
        place += blocks.lengths[i] + gap;
        offset += blocks.lengths[i] * bounds.extent + gap * alignment;
    }
    return blocks;
}

/* Calls a constructor with the first list of arguments, or under MPI-4 half of the time its twin
 * for large counts with the second. */
#if MPI_VERSION >= 4
#define MAKE(constructor, narrow, wide) (draw(2) ? constructor narrow : constructor##_c wide)
#else
#define MAKE(constructor, narrow, wide) constructor narrow
#endif
#define MAKE_FROM_SCALARS(constructor, ...) MAKE(constructor, (__VA_ARGS__), (__VA_ARGS__))

static MPI_Datatype draw_array(MPI_Datatype part, bool distributed)
{
    enum { MOST = 3 };
    static const int distributions[] = {MPI_DISTRIBUTE_NONE, MPI_DISTRIBUTE_BLOCK,
                                        MPI_DISTRIBUTE_CYCLIC};
    int count = 1 + draw(MOST);
    int order = draw(2) ? MPI_ORDER_C : MPI_ORDER_FORTRAN;
    int sizes[MOST], lengths[MOST], starts[MOST], kinds[MOST], arguments[MOST], grid[MOST];
    MPI_Count wide[3][MOST];
    int processes = 1;
    for (int i = 0; i < count; i++) {
        wide[0][i] = sizes[i] = 1 + draw(count == 1 ? 12 : 5);
        wide[1][i] = lengths[i] = 1 + draw(sizes[i]);
        wide[2][i] = starts[i] = draw(sizes[i] - lengths[i] + 1);
        kinds[i] = distributions[draw(3)];
        processes *= grid[i] = kinds[i] == MPI_DISTRIBUTE_NONE ? 1 : 1 + draw(3);
        arguments[i] = kinds[i] == MPI_DISTRIBUTE_NONE || draw(2) ? MPI_DISTRIBUTE_DFLT_DARG
                       : kinds[i] == MPI_DISTRIBUTE_CYCLIC        ? 1 + draw(3)
                                                                  : sizes[i] / grid[i] + 1;
    }
    (void)wide;
    int own = draw(processes);
    MPI_Datatype type;
    if (distributed)
        MAKE(MPI_Type_create_darray,
             (processes, own, count, sizes, kinds, arguments, grid, order, part, &type),
             (processes, own, count, wide[0], kinds, arguments, grid, order, part, &type));
    else
        MAKE(MPI_Type_create_subarray, (count, sizes, lengths, starts, order, part, &type),
             (count, wide[0], wide[1], wide[2], order, part, &type));
    return type;
}

enum constructor {
    DUP,
    RESIZED,
    CONTIGUOUS,
    VECTOR,
    HVECTOR,
    INDEXED,
    HINDEXED,
    INDEXED_BLOCK,
    HINDEXED_BLOCK,
    STRUCT,
    SUBARRAY,
    DARRAY,
    CONSTRUCTORS
};

static MPI_Datatype construct(enum constructor constructor, MPI_Datatype *parts, int alignment)
{
    MPI_Datatype part = parts[0];
    MPI_Datatype type = MPI_DATATYPE_NULL;
    struct bounds bounds = bounds_of(part);
    struct blocks b = draw_blocks(
        parts, constructor == INDEXED_BLOCK || constructor == HINDEXED_BLOCK, alignment);
    int length = b.lengths[0];
    int count = draw(8) ? b.count : 1 + draw(60);
    int direction = draw(4) ? 1 : -1;
    int gap = draw(3) + (direction < 0); /* Open MPI takes a stride of -1 bytes for one of 1 */
    if (constructor == DUP)
        MPI_Type_dup(part, &type);
    else if (constructor == RESIZED)
        MAKE_FROM_SCALARS(MPI_Type_create_resized, part, bounds.first - alignment * gap,
                          bounds.extent + alignment * gap, &type);
    else if (constructor == CONTIGUOUS)
        MAKE_FROM_SCALARS(MPI_Type_contiguous, count, part, &type);
    else if (constructor == VECTOR)
        MAKE_FROM_SCALARS(MPI_Type_vector, count, length, direction * (length + gap), part, &type);
    else if (constructor == HVECTOR)
        MAKE_FROM_SCALARS(MPI_Type_create_hvector, count, length,
                          direction * (length * bounds.extent + gap * alignment), part, &type);
    else if (constructor == INDEXED)
        MAKE(MPI_Type_indexed, (b.count, b.lengths, b.places, part, &type),
             (b.count, b.wide[0], b.wide[1], part, &type));
    else if (constructor == HINDEXED)
        MAKE(MPI_Type_create_hindexed, (b.count, b.lengths, b.offsets, part, &type),
             (b.count, b.wide[0], b.wide[2], part, &type));
    else if (constructor == INDEXED_BLOCK)
        MAKE(MPI_Type_create_indexed_block, (b.count, length, b.places, part, &type),
             (b.count, length, b.wide[1], part, &type));
    else if (constructor == HINDEXED_BLOCK)
        MAKE(MPI_Type_create_hindexed_block, (b.count, length, b.offsets, part, &type),
             (b.count, length, b.wide[2], part, &type));
    else if (constructor == STRUCT)
        MAKE(MPI_Type_create_struct, (b.count, b.lengths, b.offsets, parts, &type),
             (b.count, b.wide[0], b.wide[2], parts, &type));
    else
        type = draw_array(part, constructor == DARRAY);
    return type;
}

/* With a null `basic` the type mixes predefined types. It has some data, and is not too large. */
static MPI_Datatype draw_type(const struct basic *basic, int depth, int alignment)
{
    if (!depth)
        return (basic ? basic : draw_basic(false))->type;
    enum constructor constructor = (enum constructor)draw(CONSTRUCTORS);
    MPI_Datatype parts[MOST_PARTS];
    for (int i = 0; i < MOST_PARTS; i++)
        parts[i] = i && constructor != STRUCT ? parts[0] : draw_type(basic, depth - 1, alignment);
    MPI_Datatype type = construct(constructor, parts, alignment);
    for (int i = 0; i < (constructor == STRUCT ? MOST_PARTS : 1); i++)
        release(parts[i]);

    struct bounds bounds = bounds_of(type);
    if (bounds.size && bounds.extent >= bounds.span && bounds.extent <= BYTES / 16)
        return type;
    release(type);
    return draw_type(basic, depth, alignment);
}

/* ---- Operations ---- */

/* A buffer is an offset into BYTES of memory. */
struct buffer {
    MPI_Datatype type;
    int count;
    MPI_Aint offset;
};

enum { ORIGIN, RESULT, TARGET, BUFFERS };

struct world {
    MPI_Win win;
    char *memory[BUFFERS];
    MPI_Aint base; /* of the neighbour's memory in a dynamic window */
};

static int64_t common_multiple(int64_t a, int64_t b)
{
    CHECK(a > 0 && b > 0);
    int64_t divisor = a;
    for (int64_t rest = b; rest;) {
        int64_t last = divisor % rest;
        divisor = rest;
        rest = last;
    }
    return a / divisor * b;
}

/* Draws three buffers with the same sequence of elements. Each has room for one more of its type.
 */
static void draw_buffers(struct buffer *buffers, const struct basic *basic, int alignment)
{
    for (bool fits = false; !fits;) {
        int64_t bytes = 1;
        for (int i = 0; i < BUFFERS; i++) {
            if (i && (!basic || !draw(4)))
                MPI_Type_dup(buffers[0].type, &buffers[i].type);
            else
                buffers[i].type = draw_type(basic, draw(4), alignment);
            MPI_Type_commit(&buffers[i].type);
            bytes = common_multiple(bytes, bounds_of(buffers[i].type).size);
        }
        bytes *= 1 + draw(draw(8) ? 3 : 400);
        fits = true;
        for (int i = 0; i < BUFFERS; i++) {
            struct bounds bounds = bounds_of(buffers[i].type);
            buffers[i].count = (int)(bytes / bounds.size);
            buffers[i].offset = (bounds.first < 0 ? -bounds.first : 0) + alignment * draw(5);
            fits &= buffers[i].offset + bounds.first + (bytes / bounds.size + 1) * bounds.extent <=
                    BYTES;
        }
        for (int i = 0; !fits && i < BUFFERS; i++)
            release(buffers[i].type);
    }
}

enum call { PUT, GET, SHORT_PUT, SHORT_GET, ACCUMULATE, GET_ACCUMULATE, CALLS };

#define LOCAL(i) world->memory[i] + buffers[i].offset, buffers[i].count, buffers[i].type
#define REMOTE                                                                                     \
    next, world->base + buffers[TARGET].offset, buffers[TARGET].count, buffers[TARGET].type

/* The MPIs' own windows do not all take a receiving buffer that is longer than the data. The
 * standard defines that case by a message, so a message is the reference. */
static void send_instead(enum call call, const struct world *world, const struct buffer *buffers)
{
    int from = call == SHORT_PUT ? ORIGIN : TARGET;
    int to = call == SHORT_PUT ? TARGET : ORIGIN;
    MPI_Sendrecv(LOCAL(from), 0, 0, LOCAL(to), 0, 0, MPI_COMM_SELF, MPI_STATUS_IGNORE);
}

/* MPICH 4.0 aborts in accumulates with many derived types. So its own window gets and puts the
 * elements, and its own reduction combines them in between. */
static void accumulate_in_steps(enum call call, MPI_Op op, const struct basic *basic,
                                const struct world *world, const struct buffer *buffers)
{
    static _Alignas(64) char operands[BYTES];
    static _Alignas(64) char values[BYTES];
    const struct buffer *target = &buffers[TARGET];
    int count = target->count * bounds_of(target->type).size / bounds_of(basic->type).size;
    MPI_Sendrecv(LOCAL(ORIGIN), 0, 0, operands, count, basic->type, 0, 0, MPI_COMM_SELF,
                 MPI_STATUS_IGNORE);
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, world->win);
    MPI_Get(values, count, basic->type, REMOTE, world->win);
    MPI_Win_flush(next, world->win);
    if (call == GET_ACCUMULATE)
        MPI_Sendrecv(values, count, basic->type, 0, 0, LOCAL(RESULT), 0, 0, MPI_COMM_SELF,
                     MPI_STATUS_IGNORE);
    if (op != MPI_REPLACE && op != MPI_NO_OP)
        MPI_Reduce_local(operands, values, count, basic->type, op);
    MPI_Put(op == MPI_REPLACE ? operands : values, count, basic->type, REMOTE, world->win);
    MPI_Win_unlock(next, world->win);
}

static void operate(enum call call, MPI_Op op, bool with_request, const struct world *world,
                    const struct buffer *buffers)
{
#define CALL(plain, requesting, ...)                                                               \
    (with_request ? requesting(__VA_ARGS__, world->win, &request) : plain(__VA_ARGS__, world->win))
    MPI_Request request = MPI_REQUEST_NULL;
    MPI_Win_lock(MPI_LOCK_SHARED, next, 0, world->win);
    if (call == PUT || call == SHORT_PUT)
        CALL(MPI_Put, MPI_Rput, LOCAL(ORIGIN), REMOTE);
    else if (call == GET || call == SHORT_GET)
        CALL(MPI_Get, MPI_Rget, LOCAL(ORIGIN), REMOTE);
    else if (call == ACCUMULATE)
        CALL(MPI_Accumulate, MPI_Raccumulate, LOCAL(ORIGIN), REMOTE, op);
    else
        CALL(MPI_Get_accumulate, MPI_Rget_accumulate, LOCAL(ORIGIN), LOCAL(RESULT), REMOTE, op);
    MPI_Wait(&request, MPI_STATUS_IGNORE);
    MPI_Win_unlock(next, world->win);
}

/* A fence on the window under test waits without spinning, unlike a barrier of MPICH's. */
static void synchronize(const struct world *tested)
{
    MPI_Win_fence(MPI_MODE_NOPRECEDE | MPI_MODE_NOSUCCEED, tested->win);
}

/* Returns BYTES if there is none. With `basic`, all elements are aligned to their extent. */
static int first_difference(const char *a, const char *b, const struct basic *basic)
{
    if (memcmp(a, b, BYTES) == 0)
        return BYTES;
    MPI_Aint extent = basic ? bounds_of(basic->type).extent : 1;
    int byte = 0;
    while (byte < BYTES &&
           (a[byte] == b[byte] || (basic && is_padding(basic, (size_t)(byte % extent)))))
        byte++;
    return byte;
}

static void run_round(int round, const struct world *tested, const struct world *reference)
{
    enum call call = (enum call)draw(CALLS);
    bool computes = call >= ACCUMULATE;
    bool is_short = call == SHORT_PUT || call == SHORT_GET;
    const struct basic *basic = computes || draw(2) ? draw_basic(computes) : NULL;
    MPI_Op op = computes ? draw_operation(basic, call == GET_ACCUMULATE) : MPI_OP_NULL;
    struct buffer buffers[BUFFERS];
    draw_buffers(buffers, basic, computes ? (int)bounds_of(basic->type).extent : 1);
    if (is_short) {
        int sender = call == SHORT_PUT ? ORIGIN : TARGET;
        buffers[sender].count = 1 + draw(buffers[sender].count);
    }

    static char noise[2 * BYTES];
    for (int i = 0; round == 0 && i < COUNT(noise); i++)
        noise[i] = (char)draw(256);
    for (int i = 0; i < BUFFERS; i++) {
        memcpy(tested->memory[i], noise + draw(BYTES), BYTES);
        if (computes)
            draw_elements(tested->memory[i] + buffers[i].offset, buffers[i].count, buffers[i].type,
                          basic);
        memcpy(reference->memory[i], tested->memory[i], BYTES);
    }

    synchronize(tested);
    operate(call, op, draw(2), tested, buffers);
    if (is_short)
        send_instead(call, reference, buffers);
    else if (computes && IS_MPICH)
        accumulate_in_steps(call, op, basic, reference, buffers);
    else
        operate(call, op, false, reference, buffers);
    synchronize(tested);

    for (int i = 0; i < BUFFERS; i++) {
        int byte =
            first_difference(tested->memory[i], reference->memory[i], computes ? basic : NULL);
        if (byte != BYTES)
            fprintf(stderr, "round %d, call %d, predefined type %d: buffer %d differs at byte %d\n",
                    round, call, basic ? (int)(basic - basics) : -1, i, byte);
        CHECK(byte == BYTES);
        release(buffers[i].type);
    }
}

int main(int argc, char **argv)
{
    MPI_Init(&argc, &argv);
    CHECK(argc == 3);
    state = strtoull(argv[1], NULL, 0);
    int rounds = (int)strtol(argv[2], NULL, 0);
    int ranks = 0;
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Comm_size(MPI_COMM_WORLD, &ranks);
    next = (rank + 1) % ranks;

    enum { CREATED, ALLOCATED, DYNAMIC, SHARED, WORLDS };
    static _Alignas(64) char memory[WORLDS][BUFFERS][BYTES];
    struct world worlds[WORLDS] = {0};
    for (int i = 0; i < WORLDS * BUFFERS; i++)
        worlds[i / BUFFERS].memory[i % BUFFERS] = memory[i / BUFFERS][i % BUFFERS];
    MPI_Win_create(memory[CREATED][TARGET], BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                   &worlds[CREATED].win);
    MPI_Win_allocate(BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                     (void *)&worlds[ALLOCATED].memory[TARGET], &worlds[ALLOCATED].win);
    MPI_Win_allocate_shared(BYTES, 1, MPI_INFO_NULL, MPI_COMM_WORLD,
                            (void *)&worlds[SHARED].memory[TARGET], &worlds[SHARED].win);
    MPI_Win_create_dynamic(MPI_INFO_NULL, MPI_COMM_WORLD, &worlds[DYNAMIC].win);
    MPI_Win_attach(worlds[DYNAMIC].win, memory[DYNAMIC][TARGET], BYTES);
    MPI_Get_address(memory[DYNAMIC][TARGET], &worlds[DYNAMIC].base);
    MPI_Sendrecv_replace(&worlds[DYNAMIC].base, 1, MPI_AINT, (rank + ranks - 1) % ranks, 0, next, 0,
                         MPI_COMM_WORLD, MPI_STATUS_IGNORE);

    for (int round = 0; round < rounds; round++)
        run_round(round, &worlds[round % SHARED], &worlds[SHARED]);
    for (int i = 0; i < WORLDS; i++)
        MPI_Win_free(&worlds[i].win);
    return MPI_Finalize();
}
