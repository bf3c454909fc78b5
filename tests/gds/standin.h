/* A stand-in for libcufile.so.0, on the stand-in CUDA driver. It aborts where cuFile would hang or
 * do something undefined. The environment is read when the library is first used:
 *
 *     STANDIN_CUFILE_DMA=16       claims DMA for the storage with these bits in `dstatusflags`, and
 *                                 that compatibility mode is off
 *     STANDIN_CUFILE_BROKEN=1     cuFileDriverOpen fails
 *     STANDIN_CUFILE_VERSION=1150 in place of 0.1
 *
 * Built with STANDIN_CUDA_12_0, it is the cuFile of that time: it has no cuFileGetVersion, and
 * takes neither host memory nor a file without O_DIRECT.
 *
 * A test finds the symbol `standin_cufile` with dlsym. */
#ifndef TESTS_GDS_STANDIN_H
#define TESTS_GDS_STANDIN_H

#include <stdbool.h>
#include <stdint.h>

typedef enum standin_fault {
    FAULT_NONE,
    FAULT_ERRNO,    /* EIO: in errno, or as a FAILED event's count */
    FAULT_CODE,     /* one of cuFile's own */
    FAULT_NEGATIVE, /* ENOSPC, as the count of an event that says COMPLETE */
    FAULT_SILENT,   /* a FAILED event with a full count; EIO from a blocking call */
    FAULT_EXCESS,   /* a count above the size */
    FAULT_SHORT,    /* only the first 4 KiB move, and the count says so */
} standin_fault;

typedef enum standin_cancel {
    CANCEL_SWALLOWS, /* as cuFile 1.15 does: waits for what runs, and no event follows */
    CANCEL_REPORTS,  /* as its manual says: does not wait, and each entry has an event */
    CANCEL_FAILS,
} standin_cancel;

typedef struct standin_faults {
    _Atomic standin_fault fault; /* for entries that cover the file offset `fault_at` */
    _Atomic uint64_t fault_at;
    _Atomic standin_cancel cancel;
    _Atomic bool hold; /* no entry starts meanwhile */
    _Atomic bool refuse_files;
    _Atomic bool refuse_buffers;
    _Atomic int failing_setups; /* these three count down */
    _Atomic int failing_submits;
    _Atomic int failing_polls; /* each loses the events that it had */
} standin_faults;

typedef struct standin_counts {
    _Atomic unsigned files; /* these four are of what exists now */
    _Atomic unsigned buffers;
    _Atomic unsigned batches;
    _Atomic unsigned unfinished; /* entries and blocking calls */

    _Atomic unsigned setups;
    _Atomic unsigned cancels;
    _Atomic unsigned entries;
    _Atomic unsigned blocking_calls;
    _Atomic unsigned unregistered; /* entries and calls whose base is no registered address */
    _Atomic unsigned partial_page_writes;
    _Atomic unsigned submitters; /* threads that have submitted a batch */
    _Atomic uint64_t widest_batch;
    _Atomic uint64_t longest_entry;
} standin_counts;

typedef struct standin_controls {
    standin_faults faults;
    standin_counts counts;
} standin_controls;

#endif
