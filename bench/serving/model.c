#include "serving/model.h"

#include "harness/gpu.h"
#include "harness/net.h"

#include <farcopy/backend/clock.h>

#define THREADS 1024
#define WEIGHT_BYTES (256 * FAR_MIB)
#define ROW_BYTES 2048 /* what a warp loads at a time */
#define MAX_LAUNCHES 640

/* Each warp takes tiles until none is left. A tile is `rows` rows of weights, and then `products`
 * rounds of arithmetic. The text needs no toolkit, since the driver compiles it. */
static const char code[] =
    ".version 7.0\n.target sm_70\n.address_size 64\n"
    ".visible .entry layer(.param .u64 weights, .param .u64 counter, .param .u32 tiles,\n"
    "                      .param .u32 rows, .param .u32 products) .maxntid 1024 .minnctapersm 2\n"
    "{\n"
    "  .reg .pred %p; .reg .u32 %lane, %tile, %tiles, %rows, %products, %left;\n"
    "  .reg .u64 %weights, %counter, %at; .reg .f32 %v<16>, %s<4>;\n"
    "  ld.param.u64 %weights, [weights]; ld.param.u64 %counter, [counter];\n"
    "  ld.param.u32 %tiles, [tiles]; ld.param.u32 %rows, [rows];\n"
    "  ld.param.u32 %products, [products];\n"
    "  mov.u32 %lane, %laneid; mad.wide.u32 %weights, %lane, 16, %weights;\n"
    "  mov.f32 %s0, 0.1; mov.f32 %s1, 0.2; mov.f32 %s2, 0.3; mov.f32 %s3, 0.4;\n"
    "take:\n"
    "  mov.u32 %tile, 0; setp.eq.u32 %p, %lane, 0; @%p atom.global.add.u32 %tile, [%counter], 1;\n"
    "  shfl.sync.idx.b32 %tile, %tile, 0, 31, 0xffffffff;\n"
    "  setp.ge.u32 %p, %tile, %tiles; @%p bra done;\n"
    "  mul.lo.u32 %tile, %tile, %rows; mad.wide.u32 %at, %tile, 2048, %weights;\n"
    "  mov.u32 %left, %rows;\n"
    "row:\n"
    "  ld.global.v4.f32 {%v0, %v1, %v2, %v3}, [%at];\n"
    "  ld.global.v4.f32 {%v4, %v5, %v6, %v7}, [%at + 512];\n"
    "  ld.global.v4.f32 {%v8, %v9, %v10, %v11}, [%at + 1024];\n"
    "  ld.global.v4.f32 {%v12, %v13, %v14, %v15}, [%at + 1536];\n"
    "  fma.rn.f32 %s0, %v0, %v3, %s0; fma.rn.f32 %s1, %v4, %v7, %s1;\n"
    "  fma.rn.f32 %s2, %v8, %v11, %s2; fma.rn.f32 %s3, %v12, %v15, %s3;\n"
    "  add.u64 %at, %at, 2048; sub.u32 %left, %left, 1; setp.ne.u32 %p, %left, 0; @%p bra row;\n"
    "  mov.u32 %left, %products;\n"
    "product:\n"
    "  fma.rn.f32 %s0, %s0, %s1, %s2; fma.rn.f32 %s1, %s1, %s2, %s3;\n"
    "  fma.rn.f32 %s2, %s2, %s3, %s0; fma.rn.f32 %s3, %s3, %s0, %s1;\n"
    "  sub.u32 %left, %left, 1; setp.ne.u32 %p, %left, 0; @%p bra product;\n"
    "  bra take;\n"
    "done:\n"
    "  setp.eq.f32 %p, %s0, -1.0; @%p st.global.f32 [%weights], %s3;\n"
    "}\n";

static const struct {
    unsigned launches;
    uint32_t rows;
    uint32_t products;
} phases[MODEL_PHASES] = {[MODEL_DECODE] = {MAX_LAUNCHES, 4, 1}, [MODEL_PREFILL] = {40, 1, 2048}};

far_status model_create(unsigned gpu, struct model *model)
{
    model->gpu = gpu;
    FAR_TRY(gpu_load_kernel(code, "layer", &model->kernel));
    FAR_TRY(gpu_count_multiprocessors(gpu, &model->multiprocessors));
    FAR_TRY(gpu_create_stream(&model->stream));
    FAR_TRY(gpu_allocate(WEIGHT_BYTES, &model->weights));
    FAR_TRY(gpu_clear(model->weights, WEIGHT_BYTES));
    return gpu_allocate(MAX_LAUNCHES * sizeof(uint32_t), &model->counters);
}

static far_status run(const struct model *model, enum model_phase phase, int socket)
{
    uint32_t rows = phases[phase].rows;
    uint32_t products = phases[phase].products;
    uint32_t tiles = (uint32_t)(WEIGHT_BYTES / ROW_BYTES / rows);
    FAR_TRY(gpu_clear(model->counters, MAX_LAUNCHES * sizeof(uint32_t)));
    uint64_t began = far_now();
    for (unsigned i = 0; i < phases[phase].launches; i++) {
        void *weights = model->weights;
        void *counter = (uint32_t *)model->counters + i;
        void *parameters[] = {(void *)&weights, (void *)&counter, &tiles, &rows, &products};
        FAR_TRY(gpu_launch(model->kernel, 2 * (unsigned)model->multiprocessors, THREADS,
                           model->stream, parameters));
    }
    FAR_TRY(net_write(socket, "", 1));
    FAR_TRY(gpu_finish_stream(model->stream));
    uint64_t time = far_now() - began;
    return net_write(socket, &time, sizeof time);
}

far_status model_serve(const struct model *model, int socket)
{
    FAR_TRY(gpu_use(model->gpu));
    for (uint8_t phase; net_read(socket, &phase, 1) == FAR_OK;)
        FAR_TRY(run(model, phase == MODEL_DECODE ? MODEL_DECODE : MODEL_PREFILL, socket));
    return FAR_OK;
}
