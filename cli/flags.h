/* Command-line flags. One table both parses them and prints their help. */
#ifndef CLI_FLAGS_H
#define CLI_FLAGS_H

#include <farcopy/backend/common.h>

#define FLAG_MAX_VALUES 64

enum flag_type {
    FLAG_SWITCH,   /* takes no value */
    FLAG_TEXT,     /* see `text` */
    FLAG_COUNT,    /* 12 */
    FLAG_SIZE,     /* 4096, 4k, 4KiB */
    FLAG_DURATION, /* 500ms; in nanoseconds */
    FLAG_CHOICE,   /* one of `choices`; the value is its index */
};

struct flag_value {
    bool given;       /* on the command line, as opposed to preset or absent */
    const char *text; /* as typed or preset; otherwise null */
    size_t count;     /* values in `at`: 0 if absent, and above 1 only for a list */
    uint64_t at[FLAG_MAX_VALUES];
};

/* A table of these ends with a null name. */
struct flag {
    const char *name; /* without the dashes */
    enum flag_type type;
    struct flag_value *value;
    const char *help;
    const char *preset;         /* the default, as it would be typed; or null */
    const char *operand;        /* what the help calls the value; null: the type's name */
    const char *const *choices; /* ends with null */
    uint64_t min;
    uint64_t max; /* 0: no limit */
    bool list;    /* takes several values with commas between them */
    /* If set, this function is called for each occurrence, and the flag may be repeated. */
    far_status (*each)(const char *text);
};

/* Reads `--name value` and `--name=value` against `tables`, which ends with null. */
far_status flags_parse(const struct flag *const *tables, int count, char **arguments);

void flags_print_help(const struct flag *table);

/* Returns whether --help or -h is among the arguments. */
bool flags_ask_for_help(int count, char **arguments);

#endif
