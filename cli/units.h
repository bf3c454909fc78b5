/* Figures for people to read, with three digits. */
#ifndef CLI_UNITS_H
#define CLI_UNITS_H

struct figure {
    char text[24];
};

/* Gives 512, 4.10k or 2.93G, in powers of 1,000. */
struct figure figure_of_count(double count);

/* Gives 2.20us, 16.4ms or 30.0s. */
struct figure figure_of_seconds(double seconds);

#endif
