/* Values that people type. Each parser returns false unless the whole text is such a value. */
#ifndef FARCOPY_BACKEND_PARSE_H
#define FARCOPY_BACKEND_PARSE_H

#include <farcopy/backend/common.h>

#include <sched.h>

FAR_API bool far_parse_count(const char *text, uint64_t *value); /* 12 */
FAR_API bool far_parse_size(const char *text, uint64_t *value); /* 4096, 4k, 4KB, 4Ki, 4KiB, 1.5G */
FAR_API bool far_parse_duration(const char *text,
                                uint64_t *value); /* 2s, 500ms, 1.5m; in nanoseconds */
FAR_API bool far_parse_switch(const char *text,
                              bool *value); /* on, off, 1, 0, yes, no, true, false */
FAR_API bool far_parse_cpus(const char *text, cpu_set_t *cpus); /* 0-3,8 */

/* These two take `length` characters. The second takes host, host:port, an IPv6 address or
 * [address]:port, and leaves `*port` as it is if the text has none. */
FAR_API bool far_parse_port(const char *text, size_t length, uint16_t *port);
FAR_API bool far_parse_host(const char *text, size_t length, char *host, size_t size, int *port);

/* Steps through a comma-separated text: gives the next item without the blanks around it, which may
 * be empty, and moves `*text` on. Returns false after the last. */
FAR_API bool far_parse_item(const char **text, const char **item, size_t *length);

/* The shortest exact text that the parsers above read back. */
FAR_API void far_format_size(uint64_t value, char *text, size_t size);
FAR_API void far_format_duration(uint64_t value, char *text, size_t size);

/* In the form that far_parse_cpus reads. */
FAR_API void far_format_cpus(const cpu_set_t *cpus, char *text, size_t size);

/* Reads the start of a small file, such as one under /proc or /sys, as a string. */
FAR_API bool far_read_text(const char *path, char *text, size_t size);

#endif
