/* Put, get, accumulates and atomics. */
#include "datatype.h"
#include "window.h"

/* One of an operation's buffers, as the program gives it. */
struct buffer {
    const void *address; /* null at the target */
    MPI_Count count;
    MPI_Datatype handle;
};

struct target {
    int rank;
    MPI_Aint displacement;
    struct buffer buffer;
};

/* The same buffer in farcopy's terms. */
struct side {
    const far_mpi_type *type;
    uint64_t count;
    uint64_t bytes;
};

/* The functions on the way of a small put are inlined, so that its arguments stay in registers. */
#define FAST __attribute__((always_inline)) static inline

/* ---- Arguments ---- */

FAST int find_side(const far_mpi_window *window, struct buffer buffer, far_mpi_view view,
                   struct side *side)
{
    static const far_mpi_type nothing;
    *side = (struct side){&nothing, (uint64_t)buffer.count, 0};
    if (FAR_UNLIKELY(buffer.count <= 0))
        return buffer.count ? far_mpi_raise(window, MPI_ERR_COUNT, "a count is negative")
                            : MPI_SUCCESS;
    const far_mpi_type *type = NULL;
    FAR_MPI_TRY(far_mpi_finish(window, far_mpi_type_find(buffer.handle, &type), MPI_ERR_TYPE));
    uint64_t bytes = 0;
    if (FAR_UNLIKELY(__builtin_mul_overflow(side->count, type->bytes[view], &bytes)))
        return far_mpi_raise(window, MPI_ERR_COUNT, "the bytes of a buffer overflow");
    side->type = type;
    side->bytes = bytes;
    return MPI_SUCCESS;
}

FAST bool is_alike(struct buffer a, struct buffer b)
{
    return a.handle == b.handle && a.count == b.count;
}

/* Checks that an operation may go to a rank, counts it, and gives its offset in bytes. */
FAST int admit(far_mpi_window *window, int rank, MPI_Aint displacement, uint64_t *offset)
{
    FAR_MPI_TRY(far_mpi_check_rank(window, rank));
    const far_mpi_target *target = &window->targets[rank];
    if (FAR_UNLIKELY(!target->lock && !window->lock_all && !window->fenced && !window->started))
        return far_mpi_raise(window, MPI_ERR_RMA_SYNC, "no epoch is open for rank %d", rank);
    MPI_Aint bytes = 0;
    if (FAR_UNLIKELY(__builtin_mul_overflow(displacement, target->unit, &bytes) ||
                     (bytes < 0 && window->flavor != MPI_WIN_FLAVOR_DYNAMIC)))
        return far_mpi_raise(window, MPI_ERR_DISP, "the displacement %lld is out of range",
                             (long long)displacement);
    *offset = (uint64_t)bytes;
    if (FAR_UNLIKELY(window->counting))
        window->operations++;
    return MPI_SUCCESS;
}

/* As with a message, the buffer that receives may be longer than the data. */
FAST int check_fit(const far_mpi_window *window, const struct side *from, const struct side *to)
{
    if (FAR_UNLIKELY(from->bytes > to->bytes))
        return far_mpi_raise(window, MPI_ERR_TRUNCATE,
                             "%" PRIu64 " bytes do not fit in a buffer of %" PRIu64, from->bytes,
                             to->bytes);
    return MPI_SUCCESS;
}

/* Gives the layout of a side's first `bytes`. If those are not all, `cut` gets the runs. */
FAST far_status lay_out(const struct side *side, far_mpi_view view, uint64_t bytes,
                        far_mpi_runs *cut, far_window_layout *layout)
{
    const far_mpi_runs *runs = &side->type->runs[view];
    *layout = (far_window_layout){runs->items, runs->count, side->count * side->type->copies,
                                  side->type->period};
    if (FAR_MPI_LIKELY(bytes == side->bytes))
        return FAR_OK;
    FAR_TRY(far_mpi_runs_add_prefix(cut, layout, bytes));
    *layout = (far_window_layout){cut->items, cut->count, 1, 0};
    return FAR_OK;
}

/* Ends a call that has begun `operation`, or with null has nothing to wait for. */
FAST int end_call(const far_mpi_window *window, far_request *operation, MPI_Request *request)
{
    return request ? far_mpi_request_make(window, operation, request) : MPI_SUCCESS;
}

/* ---- Put and get ---- */

static far_status move_strided(far_window *window, bool puts, const void *origin, struct side here,
                               uint32_t rank, uint64_t offset, struct side there,
                               far_request **operation)
{
    uint64_t bytes = puts ? here.bytes : there.bytes;
    far_mpi_runs cut = {0}; /* of the side that receives */
    far_window_layout local;
    far_window_layout remote;
    far_status status = lay_out(&here, FAR_MPI_BYTES, bytes, &cut, &local);
    if (status == FAR_OK)
        status = lay_out(&there, FAR_MPI_BYTES, bytes, &cut, &remote);
    if (status == FAR_OK && puts)
        status = far_window_put_strided(window, origin, &local, rank, offset, &remote, operation);
    else if (status == FAR_OK)
        status = far_window_get_strided(window, (void *)origin, &local, rank, offset, &remote,
                                        operation);
    far_mpi_runs_clear(&cut);
    return status;
}

FAST int move(far_mpi_window *window, bool puts, struct buffer origin, struct target target,
              MPI_Request *request)
{
    if (FAR_UNLIKELY(target.rank == MPI_PROC_NULL))
        return end_call(window, NULL, request);
    uint64_t offset = 0;
    struct side here;
    struct side there;
    FAR_MPI_TRY(admit(window, target.rank, target.displacement, &offset));
    FAR_MPI_TRY(find_side(window, origin, FAR_MPI_BYTES, &here));
    if (FAR_MPI_LIKELY(is_alike(origin, target.buffer))) {
        there = here;
    } else {
        FAR_MPI_TRY(find_side(window, target.buffer, FAR_MPI_BYTES, &there));
        FAR_MPI_TRY(puts ? check_fit(window, &here, &there) : check_fit(window, &there, &here));
    }
    uint64_t bytes = puts ? here.bytes : there.bytes;
    if (FAR_UNLIKELY(!bytes))
        return end_call(window, NULL, request);

    if (puts)
        far_mpi_polls.since_write = 0;
    uint32_t rank = (uint32_t)target.rank;
    far_request *operation = NULL;
    far_request **wanted = request ? &operation : NULL;
    far_status status;
    if (FAR_UNLIKELY(!here.type->contiguous || !there.type->contiguous))
        status =
            move_strided(window->window, puts, origin.address, here, rank, offset, there, wanted);
    else if (puts)
        status = far_window_put(window->window, origin.address, bytes, rank, offset, wanted);
    else
        status =
            far_window_get(window->window, (void *)origin.address, bytes, rank, offset, wanted);
    FAR_MPI_TRY(far_mpi_finish(window, status, MPI_ERR_BUFFER));
    return end_call(window, operation, request);
}

/* ---- Accumulates ---- */

FAST int find_reduction(const far_mpi_window *window, MPI_Op op, far_reduction *reduction)
{
    if (FAR_UNLIKELY(!(*reduction = far_mpi_reduction(op))))
        return far_mpi_raise(window, MPI_ERR_OP, "an accumulate takes a predefined operation");
    return MPI_SUCCESS;
}

FAST int check_elements(const far_mpi_window *window, const struct side *side,
                        const struct side *there)
{
    if (FAR_UNLIKELY(!there->type->element || side->type->element != there->type->element))
        return far_mpi_raise(window, MPI_ERR_TYPE,
                             "an accumulate's datatypes must consist of one predefined type");
    return MPI_SUCCESS;
}

/* `operands` is null under MPI_NO_OP, and `result` if none is wanted. */
FAST far_status begin_accumulation(far_window *window, far_accumulation *accumulation,
                                   const struct side *operands, const struct side *result,
                                   uint32_t rank, uint64_t offset, const struct side *there,
                                   far_request **operation)
{
    uint64_t bytes = operands ? operands->bytes : there->bytes;
    far_mpi_runs cut = {0};
    far_mpi_runs cut_result = {0};
    far_status status = lay_out(there, FAR_MPI_ELEMENTS, bytes, &cut, &accumulation->target_layout);
    if (status == FAR_OK && operands)
        status = lay_out(operands, FAR_MPI_ELEMENTS, bytes, &cut, &accumulation->operands_layout);
    if (status == FAR_OK && result)
        status =
            lay_out(result, FAR_MPI_ELEMENTS, bytes, &cut_result, &accumulation->result_layout);
    if (status == FAR_OK)
        status = far_window_accumulate_ordered(window, accumulation, rank, offset, operation);
    if (cut.items)
        far_mpi_runs_clear(&cut);
    if (cut_result.items)
        far_mpi_runs_clear(&cut_result);
    return status;
}

/* A get-accumulate returns the whole target, even if its origin is shorter. This reads all of it,
 * and the operation then replaces the results of the elements that it changes. */
static far_status read_whole_target(far_window *window, void *address, struct side result,
                                    uint32_t rank, uint64_t offset, struct side there)
{
    far_accumulation reading = {sizeof reading, there.type->element, FAR_KEEP, .result = address};
    FAR_TRY(begin_accumulation(window, &reading, NULL, &result, rank, offset, &there, NULL));
    return far_window_flush_local(window, rank);
}

/* `result` is null for MPI_Accumulate. */
FAST int accumulate(far_mpi_window *window, struct buffer origin, const struct buffer *result,
                    struct target target, MPI_Op op, MPI_Request *request)
{
    if (FAR_UNLIKELY(target.rank == MPI_PROC_NULL))
        return end_call(window, NULL, request);
    uint64_t offset = 0;
    far_reduction reduction = 0;
    struct side operands = {0};
    struct side fetched = {0};
    struct side there;
    FAR_MPI_TRY(admit(window, target.rank, target.displacement, &offset));
    FAR_MPI_TRY(find_reduction(window, op, &reduction));
    FAR_MPI_TRY(find_side(window, target.buffer, FAR_MPI_ELEMENTS, &there));
    bool changes = reduction != FAR_KEEP;
    if (changes && FAR_MPI_LIKELY(is_alike(origin, target.buffer))) {
        operands = there;
    } else if (changes) {
        FAR_MPI_TRY(find_side(window, origin, FAR_MPI_ELEMENTS, &operands));
        FAR_MPI_TRY(check_fit(window, &operands, &there));
    }
    if (result) {
        FAR_MPI_TRY(find_side(window, *result, FAR_MPI_ELEMENTS, &fetched));
        FAR_MPI_TRY(check_fit(window, &there, &fetched));
    }
    if (!(result ? there.bytes : operands.bytes))
        return end_call(window, NULL, request);
    changes &= operands.bytes != 0;
    if (changes) {
        FAR_MPI_TRY(check_elements(window, &operands, &there));
        far_mpi_polls.since_write = 0;
    }
    if (result)
        FAR_MPI_TRY(check_elements(window, &fetched, &there));

    /* An initializer would clear the layouts first, which takes as long as a direct atomic. */
    far_accumulation accumulation;
    accumulation.size = sizeof accumulation;
    accumulation.type = there.type->element;
    accumulation.reduction = changes ? reduction : FAR_KEEP;
    accumulation.operands = origin.address;
    accumulation.operands_layout = accumulation.result_layout = (far_window_layout){0};
    accumulation.result = result ? (void *)result->address : NULL;
    uint32_t rank = (uint32_t)target.rank;
    far_request *operation = NULL;
    far_status status = FAR_OK;
    if (FAR_UNLIKELY(result && changes && operands.bytes != there.bytes))
        status =
            read_whole_target(window->window, accumulation.result, fetched, rank, offset, there);
    if (status == FAR_OK)
        status = begin_accumulation(window->window, &accumulation, changes ? &operands : NULL,
                                    result ? &fetched : NULL, rank, offset, &there,
                                    request ? &operation : NULL);
    FAR_MPI_TRY(far_mpi_finish(window, status, MPI_ERR_OP));
    return end_call(window, operation, request);
}

/* ---- The calls, which MPI-4 has a second time with large counts ---- */

#define ORIGIN_PARAMETERS(count_type) count_type origin_count, MPI_Datatype origin_type
#define ORIGIN_ARGUMENTS origin, origin_count, origin_type
#define RESULT_PARAMETERS(count_type)                                                              \
    void *result, count_type result_count, MPI_Datatype result_type
#define RESULT_ARGUMENTS result, result_count, result_type
#define TARGET_PARAMETERS(count_type)                                                              \
    int rank, MPI_Aint displacement, count_type target_count, MPI_Datatype target_type
#define TARGET_ARGUMENTS rank, displacement, target_count, target_type

#define ORIGIN ((struct buffer){ORIGIN_ARGUMENTS})
#define RESULT (&(struct buffer){RESULT_ARGUMENTS})
#define TARGET ((struct target){rank, displacement, {NULL, target_count, target_type}})

/* Defines a call and its form with a request. `parameters` and `arguments` are lists in brackets
 * that stop before the window, and `call` does the work with `window` and `request`. */
#define UNWRAP(...) __VA_ARGS__
#define DEFINE_FORMS(name, request_name, parameters, arguments, call)                              \
    FAR_MPI_DEFINE(name)(UNWRAP parameters, MPI_Win win)                                           \
    {                                                                                              \
        FAR_MPI_FIND_OR_PASS(win, name, UNWRAP arguments, win);                                    \
        MPI_Request *const request = NULL;                                                         \
        return call;                                                                               \
    }                                                                                              \
                                                                                                   \
    FAR_MPI_DEFINE(request_name)(UNWRAP parameters, MPI_Win win, MPI_Request * request)            \
    {                                                                                              \
        FAR_MPI_FIND_OR_PASS(win, request_name, UNWRAP arguments, win, request);                   \
        if (!request)                                                                              \
            return far_mpi_raise(window, MPI_ERR_ARG, "the request is null");                      \
        *request = MPI_REQUEST_NULL;                                                               \
        return call;                                                                               \
    }

#define DEFINE_OPERATIONS(suffix, count_type)                                                      \
    DEFINE_FORMS(                                                                                  \
        Put##suffix, Rput##suffix,                                                                 \
        (const void *origin, ORIGIN_PARAMETERS(count_type), TARGET_PARAMETERS(count_type)),        \
        (ORIGIN_ARGUMENTS, TARGET_ARGUMENTS), move(window, true, ORIGIN, TARGET, request))         \
    DEFINE_FORMS(Get##suffix, Rget##suffix,                                                        \
                 (void *origin, ORIGIN_PARAMETERS(count_type), TARGET_PARAMETERS(count_type)),     \
                 (ORIGIN_ARGUMENTS, TARGET_ARGUMENTS),                                             \
                 move(window, false, ORIGIN, TARGET, request))                                     \
    DEFINE_FORMS(Accumulate##suffix, Raccumulate##suffix,                                          \
                 (const void *origin, ORIGIN_PARAMETERS(count_type),                               \
                  TARGET_PARAMETERS(count_type), MPI_Op op),                                       \
                 (ORIGIN_ARGUMENTS, TARGET_ARGUMENTS, op),                                         \
                 accumulate(window, ORIGIN, NULL, TARGET, op, request))                            \
    DEFINE_FORMS(Get_accumulate##suffix, Rget_accumulate##suffix,                                  \
                 (const void *origin, ORIGIN_PARAMETERS(count_type),                               \
                  RESULT_PARAMETERS(count_type), TARGET_PARAMETERS(count_type), MPI_Op op),        \
                 (ORIGIN_ARGUMENTS, RESULT_ARGUMENTS, TARGET_ARGUMENTS, op),                       \
                 accumulate(window, ORIGIN, RESULT, TARGET, op, request))

DEFINE_OPERATIONS(, int)
#if FAR_MPI_AT_LEAST(4, 0)
DEFINE_OPERATIONS(_c, MPI_Count)
#endif

/* ---- Atomics on one element ---- */

FAST int find_element(const far_mpi_window *window, MPI_Datatype handle, struct side *side)
{
    FAR_MPI_TRY(find_side(window, (struct buffer){NULL, 1, handle}, FAR_MPI_ELEMENTS, side));
    FAR_MPI_TRY(check_elements(window, side, side));
    const far_mpi_runs *runs = &side->type->runs[FAR_MPI_ELEMENTS];
    if (FAR_UNLIKELY(side->bytes != far_type_size(side->type->element) || runs->items->address))
        return far_mpi_raise(window, MPI_ERR_TYPE, "an atomic takes a predefined datatype");
    return MPI_SUCCESS;
}

FAR_MPI_DEFINE(Fetch_and_op)
(const void *origin, void *result, MPI_Datatype type, int rank, MPI_Aint displacement, MPI_Op op,
 MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Fetch_and_op, origin, result, type, rank, displacement, op, win);
    if (FAR_UNLIKELY(rank == MPI_PROC_NULL))
        return MPI_SUCCESS;
    uint64_t offset = 0;
    far_reduction reduction = 0;
    struct side side;
    FAR_MPI_TRY(admit(window, rank, displacement, &offset));
    FAR_MPI_TRY(find_reduction(window, op, &reduction));
    FAR_MPI_TRY(find_element(window, type, &side));

    /* The quick call would write the padding of a pair, and it refuses a misaligned target. */
    far_type element = side.type->element;
    far_status status = FAR_ERR_INVALID;
    if (!side.type->padded)
        status = far_window_fetch_and_op(window->window, origin, result, element, reduction,
                                         (uint32_t)rank, offset);
    if (FAR_UNLIKELY(status == FAR_ERR_INVALID)) {
        far_accumulation accumulation = {sizeof accumulation, element, reduction,
                                         .operands = origin, .result = result};
        status = begin_accumulation(window->window, &accumulation, &side, &side, (uint32_t)rank,
                                    offset, &side, NULL);
    }
    return far_mpi_finish(window, status, MPI_ERR_OP);
}

FAR_MPI_DEFINE(Compare_and_swap)
(const void *origin, const void *expected, void *result, MPI_Datatype type, int rank,
 MPI_Aint displacement, MPI_Win win)
{
    FAR_MPI_FIND_OR_PASS(win, Compare_and_swap, origin, expected, result, type, rank, displacement,
                         win);
    if (FAR_UNLIKELY(rank == MPI_PROC_NULL))
        return MPI_SUCCESS;
    uint64_t offset = 0;
    struct side side;
    FAR_MPI_TRY(admit(window, rank, displacement, &offset));
    FAR_MPI_TRY(find_element(window, type, &side));
    far_status status = far_window_compare_and_swap(window->window, expected, origin, result,
                                                    side.type->element, (uint32_t)rank, offset);
    if (FAR_UNLIKELY(status == FAR_ERR_INVALID))
        status = far_window_compare_and_swap_unaligned(window->window, expected, origin, result,
                                                       side.type->element, (uint32_t)rank, offset);
    return far_mpi_finish(window, status, MPI_ERR_TYPE);
}
