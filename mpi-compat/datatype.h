/* MPI's datatypes as runs. A derived type is flattened when it is first used, and the result lives
 * in an attribute of the type. No operation keeps it, so a type may be freed while in use. */
#ifndef FAR_MPI_DATATYPE_H
#define FAR_MPI_DATATYPE_H

#include "handles.h"
#include "next.h"
#include "runs.h"

/* The two views differ only in the pair types such as MPI_DOUBLE_INT, whose padding is no data. */
typedef enum far_mpi_view {
    FAR_MPI_BYTES,    /* for put and get */
    FAR_MPI_ELEMENTS, /* for accumulates, whose elements include their padding */
    FAR_MPI_VIEWS,
} far_mpi_view;

typedef struct far_mpi_type {
    /* The type is `copies` of its runs, `period` bytes apart, and its extent is their product. So a
     * long array of structs takes no more runs than one struct. */
    far_mpi_runs runs[FAR_MPI_VIEWS];
    uint64_t copies;
    uint64_t period;

    uint64_t bytes[FAR_MPI_VIEWS];
    uint64_t extent;
    far_type element; /* 0 if the type mixes several, or farcopy cannot compute with it */
    bool padded;      /* if not, the view of elements shares the runs of the view of bytes */
    bool contiguous;  /* any number of it is one block of bytes at offset 0 */
} far_mpi_type;

/* ---- predefined.c ---- */

extern far_mpi_handles far_mpi_predefined_types;

far_status far_mpi_predefined_types_init(void);

/* Describes a type that is one element of `size` bytes and has no name, as those of
 * MPI_Type_create_f90_real do. `precision` is the first argument of that call. */
far_type far_mpi_f90_element(int combiner, uint64_t size, int64_t precision);

/* Returns 0 for an operation that accumulates do not take. */
far_reduction far_mpi_reduction(MPI_Op op);

/* ---- flatten.c ---- */

/* Fills in the element, `padded` and the runs of a zeroed type, and its copies if it has several.
 */
far_status far_mpi_flatten(MPI_Datatype handle, far_mpi_type *type);

/* ---- datatype.c ---- */

far_status far_mpi_types_init(void);

/* Fills in the rest of a type that has its runs. */
far_status far_mpi_type_measure(MPI_Datatype handle, far_mpi_type *type);

far_status far_mpi_type_find_derived(MPI_Datatype handle, const far_mpi_type **type);

/* The result lives as long as the handle. */
static inline far_status far_mpi_type_find(MPI_Datatype handle, const far_mpi_type **type)
{
    *type = far_mpi_handles_get(&far_mpi_predefined_types, FAR_MPI_KEY(handle));
    if (FAR_MPI_LIKELY(*type))
        return FAR_OK;
    const far_mpi_type *derived = NULL; /* so that the caller's variable can be a register */
    far_status status = far_mpi_type_find_derived(handle, &derived);
    *type = derived;
    return status;
}

#endif
