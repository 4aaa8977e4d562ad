/* The CPU's half of an exported library. Kernels and the thread pool are linked in as object code.
 *
 * TEGULA_PROCESSOR names the level of the instruction set, and TEGULA_SUPPORTED says whether this process may use it.
 */

#include <sched.h>
#include <stdatomic.h>
#include <unistd.h>

enum { TEGULA_NOT_RESIDENT = -3 }; /* among a block's failures */

struct tegula_block {
    int32_t grid[3];
    int32_t failure;
    int64_t failed_program;
    int64_t arguments[];
};

typedef void tegula_code(struct tegula_block *, int64_t first, int64_t last, void *scratch);

struct tegula_kernel {
    tegula_code *code;
    int arguments;
    int64_t scratch, work;
    const char *const *messages;
};

static const struct tegula_kernel tegula_kernels[TEGULA_KERNELS];

extern void tegula_run(tegula_code *, struct tegula_block *, int64_t scratch, int64_t work);
extern int32_t tegula_threads;

static int tegula_supported;

static void tegula_prepare(void) {
    tegula_supported = TEGULA_SUPPORTED;
    const char *text = getenv("TEGULA_NUM_THREADS");
    long threads = text ? strtol(text, NULL, 10) : 0;
    cpu_set_t cores;
    if (threads < 1 || threads > 4096)
        threads = sched_getaffinity(0, sizeof cores, &cores) ? sysconf(_SC_NPROCESSORS_ONLN) : CPU_COUNT(&cores);
    tegula_threads = threads;
}

tegula_status TEGULA_PUBLIC(use_device)(int index) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    if (index) return tegula_fail(TEGULA_NO_DEVICE, "this library runs on the CPU, which is device 0, not %d", index);
    pthread_once(&once, tegula_prepare);
    if (!tegula_supported)
        return tegula_fail(TEGULA_UNSUPPORTED_DEVICE, "this library needs a processor with %s, and a system that allows it",
                           TEGULA_PROCESSOR);
    return TEGULA_OK;
}

static tegula_status tegula_have_context(void) { return TEGULA_OK; }

tegula_status TEGULA_PUBLIC(stream_create)(tegula_stream *stream) {
    TEGULA_TRY(tegula_require(stream, "stream"));
    *stream = NULL;
    return TEGULA_OK;
}

tegula_status TEGULA_PUBLIC(stream_synchronize)(tegula_stream stream) { return TEGULA_OK; }

tegula_status TEGULA_PUBLIC(stream_destroy)(tegula_stream stream) { return TEGULA_OK; }

tegula_status TEGULA_PUBLIC(buffer_allocate)(void **buffer, size_t bytes) {
    TEGULA_TRY(tegula_require(buffer, "buffer"));
    *buffer = NULL;
    if (posix_memalign(buffer, 256, bytes ? bytes : 1))
        return tegula_fail(TEGULA_OUT_OF_MEMORY, "there is not enough memory for %zu bytes", bytes);
    return TEGULA_OK;
}

static tegula_status tegula_copy(const struct tegula_call *call, int64_t to, int64_t from, int64_t bytes) {
    memmove((void *)to, (const void *)from, bytes);
    return TEGULA_OK;
}

static tegula_status tegula_zero(const struct tegula_call *call, int64_t address, int64_t bytes) {
    memset((void *)address, 0, bytes);
    return TEGULA_OK;
}

tegula_status TEGULA_PUBLIC(buffer_free)(void *buffer) {
    free(buffer);
    return TEGULA_OK;
}

/* One workspace is kept between calls, since fresh pages fault. Calls that run at the same time allocate more. */
static _Atomic(void *) tegula_spare;

static tegula_status tegula_begin(struct tegula_call *call) {
    TEGULA_TRY(TEGULA_PUBLIC(use_device)(0));
    void *workspace = atomic_exchange(&tegula_spare, NULL);
    if (!workspace) TEGULA_TRY(TEGULA_PUBLIC(buffer_allocate)(&workspace, TEGULA_WORKSPACE_BYTES));
    call->workspace = (int64_t)workspace;
    call->constants = (int64_t)tegula_constants;
    return TEGULA_OK;
}

static void tegula_end(const struct tegula_call *call) {
    free(atomic_exchange(&tegula_spare, (void *)call->workspace));
}

static tegula_status tegula_launch(const struct tegula_call *call, int number, int32_t *grid, int64_t *arguments) {
    const struct tegula_kernel *kernel = &tegula_kernels[number];
    size_t bytes = kernel->arguments * sizeof *arguments;
    struct tegula_block *block = __builtin_alloca(sizeof *block + bytes);
    *block = (struct tegula_block){{grid[0], grid[1], grid[2]}, 0, 0};
    memcpy(block->arguments, arguments, bytes);
    tegula_run(kernel->code, block, kernel->scratch, kernel->work);
    if (!block->failure) return TEGULA_OK;
    if (block->failure == TEGULA_NOT_RESIDENT)
        return tegula_fail(TEGULA_UNSUPPORTED_DEVICE, "there cannot be a thread for each program that must run at once");
    if (block->failure < 0) return tegula_fail(TEGULA_OUT_OF_MEMORY, "there is not enough memory for a thread's tiles");
    long long program = block->failed_program;
    return tegula_fail(TEGULA_KERNEL_FAILED, "%s\nIn program (%lld, %lld, %lld).", kernel->messages[block->failure - 1],
                       program % grid[0], program / grid[0] % grid[1], program / grid[0] / grid[1]);
}
