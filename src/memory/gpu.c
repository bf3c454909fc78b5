#include "memory/gpu.h"

far_status far_gpu_identify(far_region_view *view)
{
    (void)view;
    return FAR_OK;
}

far_status far_gpu_mark_record(void *stream, far_gpu_mark **mark)
{
    (void)stream;
    (void)mark;
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this build has no CUDA support");
}

far_status far_gpu_mark_test(far_gpu_mark *mark)
{
    (void)mark;
    return FAR_FAIL(FAR_ERR_UNSUPPORTED, "this build has no CUDA support");
}

void far_gpu_mark_release(far_gpu_mark *mark)
{
    (void)mark;
}
