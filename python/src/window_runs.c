/* A window's operations with layouts: an array of any strides here, and runs at the target. */
#include "arguments.h"
#include "window.h"

/* A layout with the runs that it owns. Zero is safe to free. */
typedef struct owned_layout {
    far_window_layout layout;
    far_run *runs;
} owned_layout;

static bool reserve(owned_layout *self, size_t count)
{
    self->runs = PyMem_Calloc(count + 1, sizeof *self->runs);
    self->layout = (far_window_layout){self->runs, count, 1, 0};
    return self->runs || PyErr_NoMemory();
}

/* Without runs, the target is `bytes` adjacent bytes. */
static bool runs_in(PyObject *given, uint64_t bytes, owned_layout *self)
{
    if (!given) {
        if (reserve(self, 1))
            self->runs[0] = (far_run){.length = bytes, .count = 1};
        return self->runs;
    }
    PyObject *listed = PySequence_Tuple(given);
    bool read = listed && reserve(self, (size_t)PyTuple_Size(listed));
    for (size_t i = 0; read && i < self->layout.run_count; i++) {
        long long numbers[4];
        PyObject *run = PySequence_Tuple(PyTuple_GetItem(listed, (Py_ssize_t)i));
        read = run && PyArg_ParseTuple(run, "LLLL;a run is (offset, length, stride, count)",
                                       &numbers[0], &numbers[1], &numbers[2], &numbers[3]);
        Py_XDECREF(run);
        if (read)
            self->runs[i] = (far_run){(uint64_t)numbers[0], (uint64_t)numbers[1], 0,
                                      (uint64_t)numbers[2], (uint64_t)numbers[3]};
    }
    Py_XDECREF(listed);
    return read;
}

/* The dense inner dimensions are a block, the next is a run, and the others list the runs. */
static bool layout_of(const array *memory, owned_layout *self)
{
    geometry form;
    if (!array_geometry(memory, &form))
        return false;
    far_run run = {.length = memory->item_bytes, .count = 1};
    uint32_t outer = form.count;
    for (; outer && form.strides[outer - 1] == (int64_t)run.length; outer--)
        run.length *= form.shape[outer - 1];
    if (outer) {
        run.stride = (uint64_t)form.strides[--outer];
        run.count = form.shape[outer];
    }
    size_t count = run.length && run.count ? memory->bytes / (run.length * run.count) : 0;
    if (!reserve(self, count))
        return false;
    for (size_t i = 0; i < count; i++) {
        self->runs[i] = run;
        for (size_t rest = i, dimension = outer; dimension-- > 0; rest /= form.shape[dimension])
            self->runs[i].address +=
                rest % form.shape[dimension] * (uint64_t)form.strides[dimension];
    }
    return true;
}

/* Waits for the operation, so that its arrays need not be kept. After an error some of it may be
 * under way. */
static far_status finish(far_window *window, uint32_t rank, far_status status, far_request *request)
{
    if (request) {
        status = far_request_wait(request, FAR_FOREVER);
        (void)far_request_release(request); /* cannot fail; keeps the error message */
    } else if (status != FAR_OK && status != FAR_ERR_INVALID && status != FAR_ERR_RANGE) {
        FAR_TRY(far_window_flush_local(window, rank));
    }
    return status;
}

static bool prepare(window_handle *window, const array *origin, uint32_t rank, PyObject *stream)
{
    gpu_use use = origin->use;
    if (rank == window->rank)
        gpu_use_add(&use, window->use);
    return (origin->layout.type == RAW_BYTES ||
            window_check_type(window, rank, origin->layout.type)) &&
           streams_follow(window->base.agent, stream, use);
}

static PyObject *move(PyObject *self, signature *wanted, bool put, PARAMETERS)
{
    PyObject *given[5] = {0};
    uint32_t rank = 0;
    uint64_t offset = 0;
    if (!parse(wanted, ARGUMENTS, given) || !rank_in(given[1], "rank", &rank) ||
        !number_in(given[3], "offset", &offset))
        return NULL;
    const array *origin = NULL;
    owned_layout here = {0};
    owned_layout there = {0};
    library_call call;
    PyObject *hold = hold_strided(given[0], !put, &origin);
    bool done = hold && layout_of(origin, &here) && runs_in(given[2], origin->bytes, &there) &&
                prepare((window_handle *)self, origin, rank, given[4]) &&
                CALL_BEGIN(&call, true, (handle *)self);
    if (done) {
        far_window *window = native_of((handle *)self);
        far_request *request = NULL;
        far_status status = put ? far_window_put_strided(window, origin->data, &here.layout, rank,
                                                         offset, &there.layout, &request)
                                : far_window_get_strided(window, origin->data, &here.layout, rank,
                                                         offset, &there.layout, &request);
        done = call_finish(&call, finish(window, rank, status, request));
    }
    PyMem_Free(here.runs);
    PyMem_Free(there.runs);
    Py_XDECREF(hold);
    return none_if(done);
}

PyObject *window_put_strided(PyObject *self, PARAMETERS)
{
    static signature wanted = {"put_strided", 3, 4,
                               .names = {"origin", "rank", "runs", "offset", "stream"}};
    return move(self, &wanted, true, ARGUMENTS);
}

PyObject *window_get_strided(PyObject *self, PARAMETERS)
{
    static signature wanted = {"get_strided", 3, 4,
                               .names = {"origin", "rank", "runs", "offset", "stream"}};
    return move(self, &wanted, false, ARGUMENTS);
}

PyObject *window_accumulate_ordered(PyObject *self, PARAMETERS)
{
    static signature wanted = {
        "accumulate_ordered", 2, 4,
        .names = {"operands", "rank", "offset", "reduction", "runs", "result", "type"}};
    PyObject *given[7] = {0};
    uint32_t rank = 0;
    uint64_t offset = 0;
    int reduction = FAR_SUM;
    if (!parse(&wanted, ARGUMENTS, given) || !rank_in(given[1], "rank", &rank) ||
        !number_in(given[2], "offset", &offset) || !int_in(given[3], "reduction", &reduction))
        return NULL;
    const array *operands = NULL;
    const array *result = NULL;
    owned_layout layouts[3] = {0};
    far_type type;
    library_call call;
    PyObject *holds[2] = {hold_strided(given[0], false, &operands)};
    bool done = holds[0] && atomic_type_in(self, rank, operands, given[6], &type) &&
                runs_in(given[4], operands->bytes, &layouts[0]) && layout_of(operands, &layouts[1]);
    if (done && given[5])
        done = (holds[1] = hold_strided(given[5], true, &result)) &&
               layout_of(result, &layouts[2]) &&
               (result->layout.type == operands->layout.type ||
                REFUSE(FAR_ERR_MISMATCH, "the result has another type than the operands"));
    if ((done = done && CALL_BEGIN(&call, true, (handle *)self))) {
        far_window *window = native_of((handle *)self);
        far_request *request = NULL;
        far_accumulation accumulation = {sizeof accumulation,
                                         type,
                                         (far_reduction)reduction,
                                         layouts[0].layout,
                                         operands->data,
                                         layouts[1].layout,
                                         result ? result->data : NULL,
                                         layouts[2].layout};
        far_status status = far_window_accumulate_ordered(window, &accumulation, rank, offset,
                                                          result ? &request : NULL);
        done = call_finish(&call, finish(window, rank, status, request));
    }
    for (size_t i = 0; i < FAR_COUNT(layouts); i++)
        PyMem_Free(layouts[i].runs);
    Py_XDECREF(holds[0]);
    Py_XDECREF(holds[1]);
    return none_if(done);
}
