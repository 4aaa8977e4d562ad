"""How a compiled kernel is called, from Python's launcher or from C.

    struct block {
        int32_t grid[3];
        int32_t failure;         // 0 at first. Then the number, from 1, of a failed assertion's message, or one below
        int64_t failed_program;  // counted with x fastest
        union { void *pointer; int64_t integer; double real; } arguments[];
    };

    // Runs programs first to last - 1, with resources["scratch"] bytes of its own that are aligned to 64.
    void kernel(struct block *, int64_t first, int64_t last, void *scratch);

The thread pool needs only the C library and its threads:

    // Runs the whole grid. `scratch` and `work` are the artifact's resources of those names.
    void tegula_run(void *kernel, struct block *, int64_t scratch, int64_t work);

    // Long loops call this now and then, if it is linked in. They stop if it gives a failure.
    int32_t tegula_poll(struct block *, int32_t may_be_waiting);

    int32_t tegula_threads;      // how many may run programs, the caller included. 1 at first
"""

# Offsets in the block
FAILURE = 12
FAILED_PROGRAM = 16
ARGUMENTS = 24

# Failures
NO_MEMORY = -1
INTERRUPTED = -2
NOT_RESIDENT = -3
GUARD_BROKEN = -4

# In place of the work
WAITING = -1  # programs may wait for each other
COOPERATIVE = -2  # programs must all run at once
MOST_RESIDENT = 8192  # programs that run at once
