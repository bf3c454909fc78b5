/* Reads the metrics that an agent has written in Prometheus's text format. */
#ifndef CLI_SAMPLES_H
#define CLI_SAMPLES_H

#include <farcopy/backend/common.h>

/* Its texts lie in the text that was parsed. */
struct sample {
    const char *family; /* its name without a histogram's suffix */
    const char *name;
    const char *labels; /* what stands between the braces */
    const char *number;
    double value;
    double growth; /* since an earlier reading; see samples_compare */
};

struct family {
    const char *name;
    const char *help;
    const char *type;
};

struct samples {
    struct sample *each;
    size_t count;
    size_t capacity;
    struct family *families;
    size_t family_count;
    size_t family_capacity;
};

/* Cuts `text` up in place, into zeroed `samples`. Lines of any other form are skipped. */
far_status samples_parse(char *text, struct samples *samples);
void samples_free(struct samples *samples);

/* Sets each sample's growth. One that `earlier` lacks has grown from 0. */
void samples_compare(struct samples *samples, const struct samples *earlier);

/* Gives a label's value as one printable line, which is empty if there is no such label. */
void sample_label(const struct sample *sample, const char *label, char *value, size_t size);

#endif
