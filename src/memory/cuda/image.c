/* The compiled kernel, as far_cuda_image. */
#include "memory/cuda/device.h"

__asm__(".pushsection .rodata\n"
        ".balign 16\n"
        ".global far_cuda_image\n"
        ".hidden far_cuda_image\n"
        "far_cuda_image:\n"
        ".incbin \"" FAR_KERNEL_FILE "\"\n"
        ".popsection\n");
