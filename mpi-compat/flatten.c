/* Turns a derived datatype into runs, from the arguments of the call that made it. */
#include "datatype.h"

#include <stdlib.h>

/* The sorts of number that MPI_Type_get_contents gives, each in an array of its own. */
enum sort { INTEGERS, ADDRESSES, LARGE_COUNTS, SORTS };

struct contents {
    int combiner;
    MPI_Count counts[SORTS];
    int64_t *numbers[SORTS];
    MPI_Count part_count;
    MPI_Datatype *handles; /* the types that this one was made of */
    const far_mpi_type **parts;
};

/* Reads a constructor's arguments in the order of its parameters. */
struct reader {
    const int64_t *next[SORTS];
    bool large; /* a constructor of MPI-4 with _c in its name made the type */
};

/* ---- Asking MPI ---- */

static int get_envelope(MPI_Datatype handle, struct contents *contents)
{
    MPI_Count *counts = contents->counts;
#if FAR_MPI_AT_LEAST(4, 0)
    return PMPI_Type_get_envelope_c(handle, &counts[INTEGERS], &counts[ADDRESSES],
                                    &counts[LARGE_COUNTS], &contents->part_count,
                                    &contents->combiner);
#else
    int integers = 0;
    int addresses = 0;
    int parts = 0;
    int code = PMPI_Type_get_envelope(handle, &integers, &addresses, &parts, &contents->combiner);
    counts[INTEGERS] = integers;
    counts[ADDRESSES] = addresses;
    contents->part_count = parts;
    return code;
#endif
}

_Static_assert(sizeof(MPI_Aint) == sizeof(int64_t) && sizeof(MPI_Count) == sizeof(int64_t),
               "addresses and large counts are read in place");

static int get_contents(MPI_Datatype handle, struct contents *contents, int *integers)
{
    const MPI_Count *counts = contents->counts;
    void *addresses = contents->numbers[ADDRESSES];
#if FAR_MPI_AT_LEAST(4, 0)
    return PMPI_Type_get_contents_c(handle, counts[INTEGERS], counts[ADDRESSES],
                                    counts[LARGE_COUNTS], contents->part_count, integers, addresses,
                                    (void *)contents->numbers[LARGE_COUNTS], contents->handles);
#else
    return PMPI_Type_get_contents(handle, (int)counts[INTEGERS], (int)counts[ADDRESSES],
                                  (int)contents->part_count, integers, addresses,
                                  contents->handles);
#endif
}

static bool is_f90(int combiner)
{
    return combiner == MPI_COMBINER_F90_INTEGER || combiner == MPI_COMBINER_F90_REAL ||
           combiner == MPI_COMBINER_F90_COMPLEX;
}

static far_status read_contents(MPI_Datatype handle, struct contents *contents)
{
    FAR_TRY(far_mpi_check(get_envelope(handle, contents), "MPI_Type_get_envelope"));
    if (contents->combiner == MPI_COMBINER_NAMED)
        return FAR_OK;
    size_t part_count = (size_t)contents->part_count;
    int *integers = calloc((size_t)contents->counts[INTEGERS] + 1, sizeof *integers);
    contents->handles = calloc(part_count + 1, sizeof(MPI_Datatype));
    contents->parts = calloc(part_count + 1, sizeof(far_mpi_type *));
    bool allocated = integers && contents->handles && contents->parts;
    for (enum sort sort = 0; sort < SORTS; sort++) {
        contents->numbers[sort] = calloc((size_t)contents->counts[sort] + 1, sizeof(int64_t));
        allocated &= contents->numbers[sort] != NULL;
    }
    far_status status;
    if (allocated)
        status = far_mpi_check(get_contents(handle, contents, integers), "MPI_Type_get_contents");
    else
        status = FAR_FAIL_MEMORY("a datatype");
    for (MPI_Count i = 0; status == FAR_OK && i < contents->counts[INTEGERS]; i++)
        contents->numbers[INTEGERS][i] = integers[i];
    free(integers);
    if (status != FAR_OK)
        contents->part_count = 0;
    for (size_t i = 0; status == FAR_OK && i < part_count; i++)
        status = far_mpi_type_find(contents->handles[i], &contents->parts[i]);
    return status;
}

/* MPI gives out references to the parts that are not predefined. */
static void free_contents(struct contents *contents)
{
    for (MPI_Count i = 0; contents->handles && i < contents->part_count; i++) {
        struct contents part = {0};
        if (get_envelope(contents->handles[i], &part) == MPI_SUCCESS &&
            part.combiner != MPI_COMBINER_NAMED && !is_f90(part.combiner))
            PMPI_Type_free(&contents->handles[i]);
    }
    for (enum sort sort = 0; sort < SORTS; sort++)
        free(contents->numbers[sort]);
    free(contents->handles);
    free((void *)contents->parts);
}

static const int64_t *take(struct reader *reader, enum sort sort, int64_t count)
{
    const int64_t *numbers = reader->next[sort];
    reader->next[sort] += count;
    return numbers;
}

static const int64_t *take_counts(struct reader *reader, int64_t count)
{
    return take(reader, reader->large ? LARGE_COUNTS : INTEGERS, count);
}

static const int64_t *take_addresses(struct reader *reader, int64_t count)
{
    return take(reader, reader->large ? LARGE_COUNTS : ADDRESSES, count);
}

/* ---- The constructors ---- */

/* Adds `count` of a type, the first at `offset` and the others at every extent after it. */
static far_status add_part(far_mpi_runs *runs, const far_mpi_type *part, far_mpi_view view,
                           uint64_t offset, int64_t count)
{
    return far_mpi_runs_repeat(runs, &part->runs[view], offset, (uint64_t)count * part->copies,
                               part->period);
}

/* Adds `count` blocks that lie `stride` bytes apart, each of `length` copies of `part`. */
static far_status add_vector(far_mpi_runs *runs, const far_mpi_runs *part, uint64_t extent,
                             uint64_t offset, int64_t count, int64_t length, uint64_t stride)
{
    if (!count)
        return FAR_OK;
    far_mpi_runs block = {0};
    far_status status = far_mpi_runs_repeat(&block, part, 0, (uint64_t)length, extent);
    if (status == FAR_OK)
        status = far_mpi_runs_repeat(runs, &block, offset, (uint64_t)count, stride);
    far_mpi_runs_clear(&block);
    return status;
}

/* The four indexed constructors and MPI_Type_create_struct. */
static far_status add_indexed(far_mpi_runs *runs, const struct contents *contents,
                              struct reader *reader, far_mpi_view view)
{
    int combiner = contents->combiner;
    bool one_length =
        combiner == MPI_COMBINER_INDEXED_BLOCK || combiner == MPI_COMBINER_HINDEXED_BLOCK;
    bool in_extents = combiner == MPI_COMBINER_INDEXED || combiner == MPI_COMBINER_INDEXED_BLOCK;
    int64_t count = *take_counts(reader, 1);
    const int64_t *lengths = take_counts(reader, one_length ? 1 : count);
    const int64_t *places = in_extents ? take_counts(reader, count) : take_addresses(reader, count);
    for (int64_t i = 0; i < count; i++) {
        const far_mpi_type *part = contents->parts[combiner == MPI_COMBINER_STRUCT ? i : 0];
        FAR_TRY(add_part(runs, part, view, (uint64_t)places[i] * (in_extents ? part->extent : 1),
                         lengths[one_length ? 0 : i]));
    }
    return FAR_OK;
}

/* What a subarray or a distributed array takes of one dimension of `size` elements: blocks of
 * `length` that begin at `first` and at every `period` after it. The end may cut the last one. */
struct dimension {
    int64_t size;
    int64_t first;
    int64_t length;
    int64_t period;
};

static int64_t read_subarray(struct reader *reader, int64_t count, struct dimension *dimensions)
{
    const int64_t *sizes = take_counts(reader, count);
    const int64_t *lengths = take_counts(reader, count);
    const int64_t *starts = take_counts(reader, count);
    for (int64_t i = 0; i < count; i++)
        dimensions[i] = (struct dimension){sizes[i], starts[i], lengths[i], sizes[i]};
    return *take(reader, INTEGERS, 1);
}

/* The grid of processes is in row-major order, whatever the order of the array. */
static int64_t read_darray(struct reader *reader, int64_t rank, int64_t count,
                           struct dimension *dimensions)
{
    const int64_t *sizes = take_counts(reader, count);
    const int64_t *distributions = take(reader, INTEGERS, count);
    const int64_t *arguments = take(reader, INTEGERS, count);
    const int64_t *processes = take(reader, INTEGERS, count);
    for (int64_t i = count - 1; i >= 0; rank /= processes[i--]) {
        int64_t length = arguments[i];
        if (distributions[i] == MPI_DISTRIBUTE_NONE)
            length = sizes[i];
        else if (length == MPI_DISTRIBUTE_DFLT_DARG && distributions[i] == MPI_DISTRIBUTE_CYCLIC)
            length = 1;
        else if (length == MPI_DISTRIBUTE_DFLT_DARG)
            length = (sizes[i] + processes[i] - 1) / processes[i];
        dimensions[i] = (struct dimension){sizes[i], rank % processes[i] * length, length,
                                           processes[i] * length};
    }
    return *take(reader, INTEGERS, 1);
}

/* Adds a dimension whose elements are `inner`, and lie `extent` bytes apart. */
static far_status add_dimension(far_mpi_runs *runs, const far_mpi_runs *inner, uint64_t extent,
                                const struct dimension *dimension)
{
    if (dimension->period <= 0)
        return FAR_OK;
    int64_t spare = dimension->size - dimension->first - dimension->length;
    int64_t whole = spare < 0 ? 0 : spare / dimension->period + 1;
    FAR_TRY(add_vector(runs, inner, extent, (uint64_t)dimension->first * extent, whole,
                       dimension->length, (uint64_t)dimension->period * extent));
    int64_t last = dimension->first + whole * dimension->period;
    if (last >= dimension->size)
        return FAR_OK;
    return far_mpi_runs_repeat(runs, inner, (uint64_t)last * extent,
                               (uint64_t)(dimension->size - last), extent);
}

static far_status add_array(far_mpi_runs *runs, const struct contents *contents,
                            struct reader *reader, far_mpi_view view)
{
    bool distributed = contents->combiner == MPI_COMBINER_DARRAY;
    int64_t rank = distributed ? take(reader, INTEGERS, 2)[1] : 0;
    int64_t count = *take(reader, INTEGERS, 1);
    struct dimension *dimensions = calloc((size_t)count + 1, sizeof *dimensions);
    if (!dimensions)
        return FAR_FAIL_MEMORY("a datatype");
    int64_t order = distributed ? read_darray(reader, rank, count, dimensions)
                                : read_subarray(reader, count, dimensions);

    /* The array is built up from the dimension whose index changes fastest. */
    uint64_t extent = contents->parts[0]->extent;
    far_status status = add_part(runs, contents->parts[0], view, 0, 1);
    for (int64_t i = 0; status == FAR_OK && i < count; i++) {
        const struct dimension *dimension = &dimensions[order == MPI_ORDER_C ? count - 1 - i : i];
        far_mpi_runs inner = *runs;
        *runs = (far_mpi_runs){0};
        status = add_dimension(runs, &inner, extent, dimension);
        far_mpi_runs_clear(&inner);
        extent *= (uint64_t)dimension->size;
    }
    free(dimensions);
    return status;
}

static far_status build(far_mpi_runs *runs, const struct contents *contents, far_mpi_view view)
{
    int64_t *const *numbers = contents->numbers;
    struct reader reader = {{numbers[INTEGERS], numbers[ADDRESSES], numbers[LARGE_COUNTS]},
                            contents->counts[LARGE_COUNTS] > 0};
    const far_mpi_type *part = contents->parts[0];
    if (!part)
        return FAR_OK; /* a struct without members */
    switch (contents->combiner) {
    case MPI_COMBINER_DUP:
    case MPI_COMBINER_RESIZED:
        return add_part(runs, part, view, 0, 1);
    case MPI_COMBINER_CONTIGUOUS:
        return add_part(runs, part, view, 0, *take_counts(&reader, 1));
    case MPI_COMBINER_VECTOR:
    case MPI_COMBINER_HVECTOR: {
        const int64_t *shape = take_counts(&reader, 2);
        uint64_t stride = contents->combiner == MPI_COMBINER_VECTOR
                              ? (uint64_t)*take_counts(&reader, 1) * part->extent
                              : (uint64_t)*take_addresses(&reader, 1);
        return add_vector(runs, &part->runs[view], part->period, 0, shape[0],
                          shape[1] * (int64_t)part->copies, stride);
    }
    case MPI_COMBINER_INDEXED:
    case MPI_COMBINER_HINDEXED:
    case MPI_COMBINER_INDEXED_BLOCK:
    case MPI_COMBINER_HINDEXED_BLOCK:
    case MPI_COMBINER_STRUCT:
        return add_indexed(runs, contents, &reader, view);
    case MPI_COMBINER_SUBARRAY:
    case MPI_COMBINER_DARRAY:
        return add_array(runs, contents, &reader, view);
    default:
        return FAR_FAIL(FAR_ERR_UNSUPPORTED, "a datatype has the unknown combiner %d",
                        contents->combiner);
    }
}

/* Returns the element that all parts with any data have in common, or 0. */
static far_type common_element(const struct contents *contents)
{
    const int64_t *lengths =
        contents->numbers[contents->counts[LARGE_COUNTS] ? LARGE_COUNTS : INTEGERS] + 1;
    const far_mpi_type *first = NULL;
    for (MPI_Count i = 0; i < contents->part_count; i++) {
        const far_mpi_type *part = contents->parts[i];
        if (!part->bytes[FAR_MPI_BYTES] ||
            (contents->combiner == MPI_COMBINER_STRUCT && !lengths[i]))
            continue;
        if (first && first->element != part->element)
            return 0;
        first = part;
    }
    return first ? first->element : 0;
}

/* A predefined type that predefined.c does not list is one block. */
static far_status flatten_scalar(MPI_Datatype handle, const struct contents *contents,
                                 far_mpi_type *type)
{
    int size = 0;
    FAR_TRY(far_mpi_check(PMPI_Type_size(handle, &size), "MPI_Type_size"));
    if (contents->combiner != MPI_COMBINER_NAMED)
        type->element =
            far_mpi_f90_element(contents->combiner, (uint64_t)size, contents->numbers[INTEGERS][0]);
    return far_mpi_runs_add(&type->runs[FAR_MPI_BYTES],
                            (far_run){.length = (uint64_t)size, .count = 1});
}

/* Returns how many of its part a type is, one extent apart, if its runs would otherwise grow with
 * that number. Returns 0 for any other type. */
static uint64_t count_repeats(MPI_Datatype handle, const struct contents *contents)
{
    const far_mpi_type *part = contents->parts[0];
    uint64_t count = contents->combiner == MPI_COMBINER_DUP;
    if (contents->combiner == MPI_COMBINER_CONTIGUOUS)
        count = (uint64_t)
                    contents->numbers[contents->counts[LARGE_COUNTS] ? LARGE_COUNTS : INTEGERS][0];
    MPI_Aint lower_bound = 0;
    MPI_Aint extent = 0;
    if (!part || !count || PMPI_Type_get_extent(handle, &lower_bound, &extent) != MPI_SUCCESS)
        return 0;
    const far_mpi_runs *runs = &part->runs[FAR_MPI_BYTES];
    bool grows = runs->count > 1 || (runs->count && runs->items->count > 1);
    return grows && (uint64_t)extent == count * part->extent ? count : 0;
}

static far_status repeat_part(far_mpi_type *type, const far_mpi_type *part, uint64_t count)
{
    type->copies = count * part->copies;
    type->period = part->period;
    for (far_mpi_view view = 0; view < (type->padded ? FAR_MPI_VIEWS : 1); view++)
        FAR_TRY(far_mpi_runs_repeat(&type->runs[view], &part->runs[view], 0, 1, 0));
    return FAR_OK;
}

static far_status flatten(MPI_Datatype handle, struct contents *contents, far_mpi_type *type)
{
    FAR_TRY(read_contents(handle, contents));
    if (contents->combiner == MPI_COMBINER_NAMED || is_f90(contents->combiner))
        return flatten_scalar(handle, contents, type);
    type->element = common_element(contents);
    for (MPI_Count i = 0; i < contents->part_count; i++)
        type->padded |= contents->parts[i]->padded;
    uint64_t repeats = count_repeats(handle, contents);
    if (repeats)
        return repeat_part(type, contents->parts[0], repeats);
    FAR_TRY(build(&type->runs[FAR_MPI_BYTES], contents, FAR_MPI_BYTES));
    return type->padded ? build(&type->runs[FAR_MPI_ELEMENTS], contents, FAR_MPI_ELEMENTS) : FAR_OK;
}

far_status far_mpi_flatten(MPI_Datatype handle, far_mpi_type *type)
{
    struct contents contents = {0};
    far_status status = flatten(handle, &contents, type);
    free_contents(&contents);
    return status;
}
