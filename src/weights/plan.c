#include "weights/plan.h"

#include <farcopy/backend/array.h>

#include <stdlib.h>

enum {
    /* Shorter blocks cost more than a second copy. A GPU's staging buffer is in host memory, so
     * there the second copy is dearer. */
    LEAST_HOST_BLOCK = 256,
    LEAST_GPU_BLOCK = 32,

    /* A GPU finds blocks by itself in a transfer of up to 240 runs that are all alike. Runs of many
     * blocks are worth transfers of their own for that. */
    MOST_ALIKE_RUNS = 240,
    LEAST_ALIKE_BLOCKS = 128,
};

typedef struct planner {
    far_plan *plan;
    far_plan_piece *piece;
    far_bounds_list missing; /* of the part that is being planned */
    far_bounds_list spare;
} planner;

/* ---- Runs ---- */

/* Adds the nest's runs, which take their other fields from `run`. */
static far_status add_runs(far_plan *plan, const far_nest *nest, far_plan_run run)
{
    far_axis inner = far_nest_inner(nest);
    run.length = nest->length;
    run.count = inner.count;
    run.local_stride = (uint64_t)inner.to;
    run.remote_stride = (uint64_t)inner.from;
    far_nest_cursor cursor;
    far_nest_begin(&cursor, nest, 1);
    do {
        FAR_TRY(FAR_RESERVE(plan->runs, plan->run_capacity, plan->run_count + 1));
        run.local = cursor.to;
        run.remote = cursor.from;
        plan->runs[plan->run_count++] = run;
    } while (far_nest_next(&cursor));
    return FAR_OK;
}

static far_status add_scatter(planner *self, const far_box *to, const far_box *from,
                              const uint64_t *bounds)
{
    far_plan *plan = self->plan;
    FAR_TRY(FAR_RESERVE(plan->scatters, plan->scatter_capacity, plan->scatter_count + 1));
    plan->scatters[plan->scatter_count++] =
        (far_plan_scatter){to, from, plan->bounds.length, self->piece->staging_bytes};
    return far_bounds_push(&plan->bounds, bounds, to->dimensions);
}

/* Plans the copy of the items within `bounds`. A run cannot go backwards, so a source that is
 * reversed against its destination is staged too. */
static far_status add_overlap(planner *self, const far_box *to, const far_catalog_entry *source,
                              const uint64_t *bounds)
{
    const far_box *from = source->box;
    far_plan_run run = {.local_region = to->region,
                        .remote_region = from->region,
                        .source = source->source,
                        .to_gpu = to->on_gpu,
                        .from_gpu = from->on_gpu};
    far_nest nest;
    far_box_nest(to, from, bounds, &nest);
    bool forwards = far_nest_inner(&nest).from >= 0;
    if (forwards && nest.length >= (to->on_gpu ? LEAST_GPU_BLOCK : LEAST_HOST_BLOCK))
        return add_runs(self->plan, &nest, run);

    far_nest gather;
    far_nest scatter;
    far_nest_split(&nest, self->piece->staging_bytes, &gather, &scatter);
    if (forwards && gather.length == nest.length)
        return add_runs(self->plan, &nest, run);
    FAR_TRY(add_scatter(self, to, from, bounds));
    self->piece->staging_bytes += far_nest_bytes(&nest);
    run.local_region = FAR_PLAN_STAGED;
    run.to_gpu = false;
    return add_runs(self->plan, &gather, run);
}

void far_plan_scatter_nest(const far_plan *plan, const far_plan_scatter *scatter, uint64_t buffer,
                           far_nest *nest)
{
    far_nest whole;
    far_nest gather;
    far_box_nest(scatter->to, scatter->from, plan->bounds.numbers + scatter->bounds, &whole);
    far_nest_split(&whole, buffer + scatter->staged, &gather, nest);
}

/* ---- Transfers ---- */

static int compare(uint64_t a, uint64_t b)
{
    return (a > b) - (a < b);
}

static bool needs_alike(const far_plan_run *run)
{
    return (run->to_gpu || run->from_gpu) && run->count >= LEAST_ALIKE_BLOCKS;
}

static uint64_t class_of(const far_plan_run *run)
{
    return (uint64_t)run->source << 3 | (uint64_t)run->to_gpu << 2 | (uint64_t)run->from_gpu << 1 |
           needs_alike(run);
}

/* Returns 0 for runs that can share a transfer. */
static int compare_classes(const far_plan_run *a, const far_plan_run *b)
{
    int order = compare(class_of(a), class_of(b));
    if (order || !needs_alike(a))
        return order;
    const uint64_t ours[] = {a->length, a->count, a->local_stride, a->remote_stride};
    const uint64_t theirs[] = {b->length, b->count, b->local_stride, b->remote_stride};
    return memcmp(ours, theirs, sizeof ours);
}

static int by_transfer(const void *left, const void *right)
{
    const far_plan_run *a = left;
    const far_plan_run *b = right;
    int order = compare_classes(a, b);
    return order ? order : compare(a->remote, b->remote);
}

size_t far_plan_transfer_runs(const far_plan_run *runs, size_t count)
{
    size_t most = needs_alike(runs) ? far_min(count, MOST_ALIKE_RUNS) : count;
    size_t taken = 1;
    while (taken < most && compare_classes(runs, &runs[taken]) == 0)
        taken++;
    return taken;
}

static void begin_piece(planner *self, size_t piece)
{
    self->piece = &self->plan->pieces[piece];
    self->piece->first_run = self->plan->run_count;
    self->piece->first_scatter = self->plan->scatter_count;
}

static void end_piece(planner *self)
{
    far_plan *plan = self->plan;
    far_plan_piece *piece = self->piece;
    piece->end_run = plan->run_count;
    piece->end_scatter = plan->scatter_count;
    qsort(plan->runs + piece->first_run, piece->end_run - piece->first_run, sizeof *plan->runs,
          by_transfer);
}

/* ---- Covering a part with the sources' boxes ---- */

/* Returns false if the two share no item. */
static bool intersect(const uint64_t *bounds, const far_box *box, size_t count, uint64_t *overlap)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t start = far_max(bounds[i], far_box_offset(box)[i]);
        uint64_t end =
            far_min(bounds[i] + bounds[count + i], far_box_offset(box)[i] + far_box_shape(box)[i]);
        if (start >= end)
            return false;
        overlap[i] = start;
        overlap[count + i] = end - start;
    }
    return true;
}

/* Pushes what is left of `bounds` around `hole`, as up to two boxes for each dimension. It
 * overwrites `bounds`. */
static far_status push_around(far_bounds_list *list, uint64_t *bounds, const uint64_t *hole,
                              size_t count)
{
    for (size_t i = 0; i < count; i++) {
        uint64_t end = bounds[i] + bounds[count + i];
        bounds[count + i] = hole[i] - bounds[i];
        if (bounds[count + i])
            FAR_TRY(far_bounds_push(list, bounds, count));
        bounds[i] = hole[i] + hole[count + i];
        bounds[count + i] = end - bounds[i];
        if (bounds[count + i])
            FAR_TRY(far_bounds_push(list, bounds, count));
        bounds[i] = hole[i];
        bounds[count + i] = hole[count + i];
    }
    return FAR_OK;
}

/* Takes from a source all that is still missing and that it has. */
static far_status take_from(planner *self, const far_box *to, const far_catalog_entry *source)
{
    size_t count = to->dimensions;
    far_bounds_list *left = &self->spare;
    left->count = left->length = 0;
    for (size_t i = 0; i < self->missing.count; i++) {
        uint64_t *bounds = self->missing.numbers + i * 2 * count;
        uint64_t overlap[2 * FAR_MAX_DIMENSIONS];
        if (intersect(bounds, source->box, count, overlap)) {
            FAR_TRY(add_overlap(self, to, source, overlap));
            FAR_TRY(push_around(left, bounds, overlap, count));
        } else {
            FAR_TRY(far_bounds_push(left, bounds, count));
        }
    }
    far_bounds_list old = self->missing;
    self->missing = *left;
    self->spare = old;
    return FAR_OK;
}

/* Each part begins with another of the tensor's boxes, so ranks that hold the same share the work.
 */
static far_status cover_part(planner *self, const far_slicing *slicing, size_t number,
                             const far_catalog *catalog, const far_source *sources)
{
    const far_box *to = slicing->parts[number].box;
    const far_catalog_entry *entries = NULL;
    size_t count = 0;
    FAR_TRY(far_catalog_find(catalog, to, &entries, &count));
    self->missing.count = self->missing.length = 0;
    FAR_TRY(far_bounds_push(&self->missing, far_slicing_bounds(slicing, number), to->dimensions));
    for (size_t i = 0; i < count && self->missing.count; i++) {
        const far_catalog_entry *entry = &entries[(number + i) % count];
        if (!sources || !sources[entry->source].failed)
            FAR_TRY(take_from(self, to, entry));
    }
    if (!self->missing.count)
        return FAR_OK;
    const uint64_t *hole = self->missing.numbers;
    return FAR_FAIL(FAR_ERR_NOT_FOUND, "none of %s has the box of shape %s at %s in '%.200s'",
                    far_catalog_origin(catalog),
                    far_shape_format(hole + to->dimensions, to->dimensions).text,
                    far_shape_format(hole, to->dimensions).text, far_box_name(to));
}

static far_status cover_pieces(planner *self, const far_slicing *slicing, size_t first_piece,
                               const far_catalog *catalog, const far_source *sources)
{
    /* An empty shard has no part, and must be of a tensor that exists all the same. */
    FAR_LAYOUT_EACH (box, &slicing->shards->layout) {
        const far_catalog_entry *entries;
        size_t count;
        if (!far_box_bytes(box))
            FAR_TRY(far_catalog_find(catalog, box, &entries, &count));
    }
    for (size_t piece = first_piece; piece < slicing->piece_count; piece++) {
        begin_piece(self, piece);
        for (size_t i = far_slicing_first_part(slicing, piece); i < slicing->piece_ends[piece]; i++)
            FAR_TRY(cover_part(self, slicing, i, catalog, sources));
        end_piece(self);
    }
    return FAR_OK;
}

static far_status begin(far_plan *plan, const far_slicing *slicing)
{
    far_plan_clear(plan);
    plan->pieces = calloc(slicing->piece_count + 1, sizeof *plan->pieces);
    return plan->pieces ? FAR_OK : FAR_FAIL_MEMORY("the plan");
}

far_status far_plan_from_catalog(far_plan *plan, const far_slicing *slicing, size_t first_piece,
                                 const far_catalog *catalog, const far_source *sources)
{
    planner self = {.plan = plan};
    FAR_TRY(begin(plan, slicing));
    far_status status = cover_pieces(&self, slicing, first_piece, catalog, sources);
    free(self.missing.numbers);
    free(self.spare.numbers);
    if (status != FAR_OK)
        far_plan_clear(plan);
    return status;
}

/* ---- Relays ---- */

far_status far_plan_from_relay(far_plan *plan, const far_slicing *slicing, far_reader *places)
{
    FAR_TRY(begin(plan, slicing));
    planner self = {.plan = plan};
    uint64_t address = 0;
    far_plan_run run = {0};
    for (size_t piece = 0, i = 0; piece < slicing->piece_count; piece++) {
        for (begin_piece(&self, piece); i < slicing->piece_ends[piece]; i++) {
            const far_box *box = slicing->parts[i].box;
            if (!i || box != slicing->parts[i - 1].box) {
                address = far_read_word(places);
                run.remote_region = (uint32_t)far_read_word(places);
            }
            far_nest nest;
            far_box_nest(box, box, far_slicing_bounds(slicing, i), &nest);
            nest.from += address - box->address;
            run.local_region = box->region;
            run.to_gpu = run.from_gpu = box->on_gpu;
            FAR_TRY(add_runs(plan, &nest, run));
        }
        end_piece(&self);
    }
    return places->failed ? FAR_FAIL(FAR_ERR_PROTOCOL, "a relay's export is malformed") : FAR_OK;
}

void far_plan_clear(far_plan *plan)
{
    free(plan->pieces);
    free(plan->runs);
    free(plan->scatters);
    free(plan->bounds.numbers);
    memset(plan, 0, sizeof *plan);
}
