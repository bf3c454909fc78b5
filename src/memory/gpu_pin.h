/* Pins that bring host memory within a GPU's reach. */
#ifndef FAR_MEMORY_GPU_PIN_H
#define FAR_MEMORY_GPU_PIN_H

#include <farcopy/backend/gpu_mapping.h>
#include <farcopy/backend/work_queue.h>

typedef far_registration far_gpu_pin;

/* Gets the address at which `device` can access the range until far_gpu_pin_leave. Uses a pin that
 * covers the range, which may be the program's own, or else creates one. FAR_ERR_UNSUPPORTED means
 * that the range must be staged. */
far_status far_gpu_pin_enter(int device, const far_gpu_host_range *range, far_gpu_pin **pin,
                             uint64_t *address);
void far_gpu_pin_leave(far_gpu_pin *pin); /* ignores null */

/* Works like far_gpu_pin_enter, but neither creates a pin nor waits for one. FAR_ERR_NOT_FOUND
 * means that far_gpu_pin_later is worth calling. */
far_status far_gpu_pin_find(int device, const far_gpu_host_range *range, far_gpu_pin **pin,
                            uint64_t *address);

/* Has `queue` pin a range that has an owner, unless a pin for that owner is already in
 * progress. */
void far_gpu_pin_later(far_work_queue *queue, int device, const far_gpu_host_range *range);

#endif
