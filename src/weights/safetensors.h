/* The two texts of a safetensors checkpoint, both untrusted: a file's header, and the index of a
 * checkpoint that has several files. Each parser overwrites its text, and gives FAR_ERR_METADATA if
 * that is malformed. */
#ifndef FAR_WEIGHTS_SAFETENSORS_H
#define FAR_WEIGHTS_SAFETENSORS_H

#include "weights/layout.h"

/* Appends the tensors of a header to `layout`. `data` is the part of the file that follows the
 * header, and every box lies inside it. */
far_status far_safetensors_parse_header(char *text, size_t length, far_block data,
                                        far_layout *layout);

/* Lists the files that an index names, sorted and each once. They point into `text`, and none leads
 * out of the index's folder. The caller frees `*names`, even after a failure. */
far_status far_safetensors_parse_index(char *text, size_t length, const char ***names,
                                       size_t *count);

#endif
