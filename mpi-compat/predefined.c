/* MPI's predefined datatypes and operations, in farcopy's terms. */
#include "datatype.h"

#include <float.h>
#include <limits.h>
#include <wchar.h>

far_mpi_handles far_mpi_predefined_types;

/* The sizes of the Fortran types depend on how the MPI was built, so an element is chosen from the
 * type's family and the size that the MPI reports. */
enum family {
    SIGNED,
    UNSIGNED,
    LOGICAL,
    REAL,
    COMPLEX,
    LONG_REAL,
    LONG_COMPLEX,
    INTEGER_AND_INT, /* the pairs of C, whose location is an int */
    REAL_AND_INT,
    LONG_REAL_AND_INT,
    TWO_REALS,
};

static const struct {
    enum family family;
    uint64_t size; /* without padding */
    far_type element;
} elements[] = {
    {SIGNED, 1, FAR_INT8},
    {SIGNED, 2, FAR_INT16},
    {SIGNED, 4, FAR_INT32},
    {SIGNED, 8, FAR_INT64},
    {SIGNED, 16, FAR_INT128},
    {UNSIGNED, 1, FAR_UINT8},
    {UNSIGNED, 2, FAR_UINT16},
    {UNSIGNED, 4, FAR_UINT32},
    {UNSIGNED, 8, FAR_UINT64},
    {LOGICAL, 1, FAR_BOOL},
    {LOGICAL, 2, FAR_INT16},
    {LOGICAL, 4, FAR_INT32},
    {LOGICAL, 8, FAR_INT64},
    {LOGICAL, 16, FAR_INT128},
    {REAL, 4, FAR_FLOAT},
    {REAL, 8, FAR_DOUBLE},
    {REAL, 16, FAR_FLOAT128},
    {COMPLEX, 8, FAR_FLOAT_COMPLEX},
    {COMPLEX, 16, FAR_DOUBLE_COMPLEX},
    {COMPLEX, 32, FAR_FLOAT128_COMPLEX},
    {LONG_REAL, sizeof(long double), FAR_LONG_DOUBLE},
    {LONG_COMPLEX, 2 * sizeof(long double), FAR_LONG_DOUBLE_COMPLEX},
    {INTEGER_AND_INT, 6, FAR_INT16_INT32},
    {INTEGER_AND_INT, 8, FAR_INT32_INT32},
    {INTEGER_AND_INT, 12, FAR_INT64_INT32},
    {REAL_AND_INT, 8, FAR_FLOAT_INT32},
    {REAL_AND_INT, 12, FAR_DOUBLE_INT32},
    {LONG_REAL_AND_INT, sizeof(long double) + 4, FAR_LONG_DOUBLE_INT32},
    {TWO_REALS, 8, FAR_FLOAT_FLOAT},
    {TWO_REALS, 16, FAR_DOUBLE_DOUBLE},
};

/* An MPI leaves an optional type undefined, or defines it as MPI_DATATYPE_NULL. */
static const struct named_type {
    MPI_Datatype handle;
    enum family family;
} named_types[] = {
    {MPI_CHAR, CHAR_MIN < 0 ? SIGNED : UNSIGNED},
    {MPI_WCHAR, WCHAR_MIN < 0 ? SIGNED : UNSIGNED},
    {MPI_SIGNED_CHAR, SIGNED},
    {MPI_SHORT, SIGNED},
    {MPI_INT, SIGNED},
    {MPI_LONG, SIGNED},
    {MPI_LONG_LONG, SIGNED},
    {MPI_INT8_T, SIGNED},
    {MPI_INT16_T, SIGNED},
    {MPI_INT32_T, SIGNED},
    {MPI_INT64_T, SIGNED},
    {MPI_AINT, SIGNED},
    {MPI_OFFSET, SIGNED},
    {MPI_COUNT, SIGNED},
    {MPI_INTEGER, SIGNED},
    {MPI_BYTE, UNSIGNED},
    {MPI_PACKED, UNSIGNED},
    {MPI_CHARACTER, UNSIGNED},
    {MPI_UNSIGNED_CHAR, UNSIGNED},
    {MPI_UNSIGNED_SHORT, UNSIGNED},
    {MPI_UNSIGNED, UNSIGNED},
    {MPI_UNSIGNED_LONG, UNSIGNED},
    {MPI_UNSIGNED_LONG_LONG, UNSIGNED},
    {MPI_UINT8_T, UNSIGNED},
    {MPI_UINT16_T, UNSIGNED},
    {MPI_UINT32_T, UNSIGNED},
    {MPI_UINT64_T, UNSIGNED},
    {MPI_C_BOOL, LOGICAL},
    {MPI_CXX_BOOL, LOGICAL},
    {MPI_LOGICAL, LOGICAL},
    {MPI_FLOAT, REAL},
    {MPI_DOUBLE, REAL},
    {MPI_REAL, REAL},
    {MPI_DOUBLE_PRECISION, REAL},
    {MPI_LONG_DOUBLE, LONG_REAL},
    {MPI_C_FLOAT_COMPLEX, COMPLEX},
    {MPI_C_DOUBLE_COMPLEX, COMPLEX},
    {MPI_CXX_FLOAT_COMPLEX, COMPLEX},
    {MPI_CXX_DOUBLE_COMPLEX, COMPLEX},
    {MPI_COMPLEX, COMPLEX},
    {MPI_DOUBLE_COMPLEX, COMPLEX},
    {MPI_C_LONG_DOUBLE_COMPLEX, LONG_COMPLEX},
    {MPI_CXX_LONG_DOUBLE_COMPLEX, LONG_COMPLEX},
    {MPI_SHORT_INT, INTEGER_AND_INT},
    {MPI_2INT, INTEGER_AND_INT},
    {MPI_LONG_INT, INTEGER_AND_INT},
    {MPI_FLOAT_INT, REAL_AND_INT},
    {MPI_DOUBLE_INT, REAL_AND_INT},
    {MPI_LONG_DOUBLE_INT, LONG_REAL_AND_INT},
    {MPI_2INTEGER, INTEGER_AND_INT},
    {MPI_2REAL, TWO_REALS},
    {MPI_2DOUBLE_PRECISION, TWO_REALS},
#ifdef MPI_INTEGER8
    {MPI_INTEGER1, SIGNED},
    {MPI_INTEGER2, SIGNED},
    {MPI_INTEGER4, SIGNED},
    {MPI_INTEGER8, SIGNED},
#endif
#ifdef MPI_INTEGER16
    {MPI_INTEGER16, SIGNED},
#endif
#ifdef MPI_LOGICAL8
    {MPI_LOGICAL1, LOGICAL},
    {MPI_LOGICAL2, LOGICAL},
    {MPI_LOGICAL4, LOGICAL},
    {MPI_LOGICAL8, LOGICAL},
#endif
#ifdef MPI_LOGICAL16
    {MPI_LOGICAL16, LOGICAL},
#endif
#ifdef MPI_REAL8
    {MPI_REAL4, REAL},
    {MPI_REAL8, REAL},
    {MPI_COMPLEX8, COMPLEX},
    {MPI_COMPLEX16, COMPLEX},
#endif
#ifdef MPI_REAL16
    {MPI_REAL16, REAL},
#endif
#ifdef MPI_COMPLEX32
    {MPI_COMPLEX32, COMPLEX},
#endif
};

static far_type element_of(enum family family, uint64_t size)
{
    for (size_t i = 0; i < FAR_COUNT(elements); i++)
        if (elements[i].family == family && elements[i].size == size)
            return elements[i].element;
    return 0;
}

far_type far_mpi_f90_element(int combiner, uint64_t size, int64_t precision)
{
    if (combiner == MPI_COMBINER_F90_INTEGER)
        return element_of(SIGNED, size);
    bool complex = combiner == MPI_COMBINER_F90_COMPLEX;
    bool is_long = size == (complex ? 2 : 1) * sizeof(long double) && precision <= LDBL_DIG;
    if (complex)
        return element_of(is_long ? LONG_COMPLEX : COMPLEX, size);
    return element_of(is_long ? LONG_REAL : REAL, size);
}

static far_status add_block(far_mpi_runs *runs, uint64_t address, uint64_t length)
{
    return far_mpi_runs_add(runs, (far_run){.address = address, .length = length, .count = 1});
}

static far_status describe(const struct named_type *named, far_mpi_type *type)
{
    int reported = 0;
    FAR_TRY(far_mpi_check(PMPI_Type_size(named->handle, &reported), "a predefined datatype"));
    uint64_t size = (uint64_t)reported;
    type->element = element_of(named->family, size);
    type->padded = type->element && far_type_size(type->element) != size;
    if (type->padded)
        FAR_TRY(add_block(&type->runs[FAR_MPI_ELEMENTS], 0, far_type_size(type->element)));

    /* Only a pair has padding: before its int, or after it. */
    uint64_t value = type->padded ? size - sizeof(int) : size;
    FAR_TRY(add_block(&type->runs[FAR_MPI_BYTES], 0, value));
    FAR_TRY(add_block(&type->runs[FAR_MPI_BYTES], far_round_up(value, sizeof(int)), size - value));
    return far_mpi_type_measure(named->handle, type);
}

far_status far_mpi_predefined_types_init(void)
{
    static far_mpi_type types[FAR_COUNT(named_types)];
    for (size_t i = 0; i < FAR_COUNT(named_types); i++) {
        uint64_t key = FAR_MPI_KEY(named_types[i].handle);
        if (named_types[i].handle == MPI_DATATYPE_NULL ||
            far_mpi_handles_get(&far_mpi_predefined_types, key))
            continue;
        FAR_TRY(describe(&named_types[i], &types[i]));
        FAR_TRY(far_mpi_handles_put(&far_mpi_predefined_types, key, &types[i]));
    }
    return FAR_OK;
}

far_reduction far_mpi_reduction(MPI_Op op)
{
    static const struct {
        MPI_Op op;
        far_reduction reduction;
    } reductions[] = {
        {MPI_SUM, FAR_SUM},          {MPI_REPLACE, FAR_REPLACE}, {MPI_NO_OP, FAR_KEEP},
        {MPI_PROD, FAR_PRODUCT},     {MPI_MIN, FAR_MINIMUM},     {MPI_MAX, FAR_MAXIMUM},
        {MPI_BAND, FAR_AND},         {MPI_BOR, FAR_OR},          {MPI_BXOR, FAR_XOR},
        {MPI_LAND, FAR_LOGICAL_AND}, {MPI_LOR, FAR_LOGICAL_OR},  {MPI_LXOR, FAR_LOGICAL_XOR},
        {MPI_MINLOC, FAR_MINLOC},    {MPI_MAXLOC, FAR_MAXLOC},
    };
    for (size_t i = 0; i < FAR_COUNT(reductions); i++)
        if (reductions[i].op == op)
            return reductions[i].reduction;
    return 0;
}
