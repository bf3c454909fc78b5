/* Keeps each flattened datatype in an attribute of its handle. */
#include "datatype.h"

#include <stdlib.h>

static int type_key = MPI_KEYVAL_INVALID;

/* Setting an attribute frees its old value, which another thread may be using. */
static far_mutex setting = FAR_MUTEX_INIT;

static void destroy(far_mpi_type *type)
{
    far_mpi_runs_clear(&type->runs[FAR_MPI_BYTES]);
    if (type->padded)
        far_mpi_runs_clear(&type->runs[FAR_MPI_ELEMENTS]);
    free(type);
}

static int delete_attribute(MPI_Datatype handle, int key, void *type, void *state)
{
    (void)handle, (void)key, (void)state;
    destroy(type);
    return MPI_SUCCESS;
}

far_status far_mpi_types_init(void)
{
    FAR_TRY(far_mpi_predefined_types_init());
    return far_mpi_check(
        PMPI_Type_create_keyval(MPI_TYPE_NULL_COPY_FN, delete_attribute, &type_key, NULL),
        "MPI_Type_create_keyval");
}

far_status far_mpi_type_measure(MPI_Datatype handle, far_mpi_type *type)
{
    MPI_Aint lower_bound = 0;
    MPI_Aint extent = 0;
    FAR_TRY(far_mpi_check(PMPI_Type_get_extent(handle, &lower_bound, &extent), "a datatype"));
    type->extent = (uint64_t)extent;
    if (!type->copies) {
        type->copies = 1;
        type->period = type->extent;
    }
    if (!type->padded)
        type->runs[FAR_MPI_ELEMENTS] = type->runs[FAR_MPI_BYTES];
    for (far_mpi_view view = 0; view < FAR_MPI_VIEWS; view++)
        if (__builtin_mul_overflow(far_mpi_runs_bytes(&type->runs[view]), type->copies,
                                   &type->bytes[view]))
            return FAR_FAIL(FAR_ERR_INVALID, "the bytes of a datatype overflow");
    const far_mpi_runs *runs = &type->runs[FAR_MPI_BYTES];
    type->contiguous = runs->count == 1 && runs->items->count == 1 && !runs->items->address &&
                       runs->items->length == type->period;
    return FAR_OK;
}

static far_status get_attribute(MPI_Datatype handle, const far_mpi_type **type)
{
    int found = 0;
    void *value = NULL;
    FAR_TRY(far_mpi_check(PMPI_Type_get_attr(handle, type_key, &value, &found), "a datatype"));
    *type = found ? value : NULL;
    return FAR_OK;
}

/* Gives the type that the handle has afterwards: `made`, unless another thread came first. */
static far_status set_attribute(MPI_Datatype handle, far_mpi_type *made, const far_mpi_type **type)
{
    far_lock(&setting);
    far_status status = get_attribute(handle, type);
    if (status == FAR_OK && !*type) {
        status = far_mpi_check(PMPI_Type_set_attr(handle, type_key, made), "a datatype");
        *type = made;
    }
    far_unlock(&setting);
    return status;
}

far_status far_mpi_type_find_derived(MPI_Datatype handle, const far_mpi_type **type)
{
    if (handle == MPI_DATATYPE_NULL || !FAR_MPI_KEY(handle))
        return FAR_FAIL(FAR_ERR_INVALID, "a datatype is null");
    FAR_TRY(get_attribute(handle, type));
    if (*type)
        return FAR_OK;

    far_mpi_type *made = calloc(1, sizeof *made);
    if (!made)
        return FAR_FAIL_MEMORY("a datatype");
    far_status status = far_mpi_flatten(handle, made);
    if (status == FAR_OK)
        status = far_mpi_type_measure(handle, made);
    if (status == FAR_OK)
        status = set_attribute(handle, made, type);
    if (status != FAR_OK || *type != made)
        destroy(made);
    return status;
}
