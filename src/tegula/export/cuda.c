/* The GPU's half of an exported library. It needs no CUDA header or library to build, and only the driver to run. */

#include <dlfcn.h>

#ifndef TEGULA_LIBCUDA
#define TEGULA_LIBCUDA "libcuda.so.1"
#endif

/* A CUlaunchAttribute. A function's attributes are listed in the same way. */
struct tegula_attribute {
    int64_t number;
    int64_t value[8];
};

struct tegula_kernel {
    const char *name, *cubin;
    const char *ptx; /* for later GPUs, where the target allows it */
    int arguments, maps, threads, shared_bytes, cluster;
    bool persistent;
    int function_attribute_count;
    struct tegula_attribute *function_attributes;
    int launch_attribute_count;
    struct tegula_attribute *launch_attributes;
};

typedef char tegula_map[128];

static const struct tegula_kernel tegula_kernels[TEGULA_KERNELS];

/* The driver's interface, as of CUDA 12.0. Asking for that version keeps these signatures in later drivers. */

enum {
    TEGULA_CUDA_VERSION = 12000,
    CUDA_ERROR_OUT_OF_MEMORY = 2,
    CUDA_ERROR_NO_DEVICE = 100,
    CUDA_ERROR_INVALID_DEVICE = 101,
    CUDA_ERROR_NO_BINARY_FOR_GPU = 209,
    CUDA_ERROR_ILLEGAL_ADDRESS = 700,
    CUDA_ERROR_ASSERT = 710,
    CUDA_ERROR_LAUNCH_FAILED = 719,
    CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE = 720,
    CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT = 16,
    CU_MEM_ALLOCATION_TYPE_PINNED = 1,
    CU_MEM_LOCATION_TYPE_DEVICE = 1,
    CU_MEMPOOL_ATTR_RELEASE_THRESHOLD = 4,
    CU_STREAM_CAPTURE_MODE_RELAXED = 2,
    CU_STREAM_NON_BLOCKING = 1,
};

struct tegula_launch_config {
    unsigned grid[3], block[3], shared_bytes;
    void *stream, *attributes;
    unsigned attribute_count;
};

struct tegula_pool_properties {
    int allocation_type, handle_types, location_type, location;
    char unused[72];
};

#define TEGULA_DRIVER(F)                                                                                        \
    F(cuInit, unsigned)                                                                                         \
    F(cuGetErrorString, int, const char **)                                                                     \
    F(cuDeviceGet, int *, int)                                                                                  \
    F(cuDeviceGetAttribute, int *, int, int)                                                                    \
    F(cuDevicePrimaryCtxRetain, void **, int)                                                                   \
    F(cuCtxGetCurrent, void **)                                                                                 \
    F(cuCtxSetCurrent, void *)                                                                                  \
    F(cuCtxGetId, void *, unsigned long long *)                                                                 \
    F(cuCtxGetDevice, int *)                                                                                    \
    F(cuThreadExchangeStreamCaptureMode, int *)                                                                 \
    F(cuModuleLoadData, void **, const void *)                                                                  \
    F(cuModuleGetFunction, void **, void *, const char *)                                                       \
    F(cuFuncSetAttribute, void *, int, int)                                                                     \
    F(cuOccupancyMaxActiveBlocksPerMultiprocessor, int *, void *, int, size_t)                                  \
    F(cuOccupancyMaxActiveClusters, int *, void *, const struct tegula_launch_config *)                         \
    F(cuTensorMapEncodeTiled, void *, int, int, int64_t, int64_t *, int64_t *, int *, int *, int, int, int, int) \
    F(cuTensorMapEncodeIm2col, void *, int, int, int64_t, int64_t *, int64_t *, int *, int *, int, int, int *,  \
      int, int, int, int)                                                                                       \
    F(cuLaunchKernelEx, const struct tegula_launch_config *, void *, void **, void **)                          \
    F(cuMemAlloc, int64_t *, size_t)                                                                            \
    F(cuMemFree, int64_t)                                                                                       \
    F(cuMemPoolCreate, void **, const struct tegula_pool_properties *)                                          \
    F(cuMemPoolSetAttribute, void *, int, void *)                                                               \
    F(cuMemAllocFromPoolAsync, int64_t *, size_t, void *, void *)                                               \
    F(cuMemFreeAsync, int64_t, void *)                                                                          \
    F(cuMemcpyAsync, int64_t, int64_t, size_t, void *)                                                          \
    F(cuMemsetD8Async, int64_t, unsigned char, size_t, void *)                                                  \
    F(cuStreamCreate, void **, unsigned)                                                                        \
    F(cuStreamSynchronize, void *)                                                                              \
    F(cuStreamDestroy, void *)

#define TEGULA_DECLARE(name, ...) int (*name)(__VA_ARGS__);
static struct { TEGULA_DRIVER(TEGULA_DECLARE) } tegula_driver;
static const char *tegula_no_driver = "the NVIDIA driver (" TEGULA_LIBCUDA ") was not found";

static void tegula_open_driver(void) {
    void *library = dlopen(TEGULA_LIBCUDA, RTLD_NOW);
    if (!library) return;
    tegula_no_driver = "the NVIDIA driver is too old. Install release 580 or later.";
    int (*find)(const char *, void *, int, uint64_t, int *) = dlsym(library, "cuGetProcAddress_v2");
    int found;
#define TEGULA_FIND(name, ...) \
    if (!find || find(#name, &tegula_driver.name, TEGULA_CUDA_VERSION, 0, &found) || !tegula_driver.name) return;
    TEGULA_DRIVER(TEGULA_FIND)
    tegula_no_driver = NULL;
}

static tegula_status tegula_checked(const char *function, int result) {
    if (!result) return TEGULA_OK;
    tegula_status status = TEGULA_DRIVER_ERROR;
    if (result == CUDA_ERROR_OUT_OF_MEMORY) status = TEGULA_OUT_OF_MEMORY;
    if (result == CUDA_ERROR_NO_DEVICE || result == CUDA_ERROR_INVALID_DEVICE) status = TEGULA_NO_DEVICE;
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU || result == CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE)
        status = TEGULA_UNSUPPORTED_DEVICE;
    if (result == CUDA_ERROR_ILLEGAL_ADDRESS || (result >= CUDA_ERROR_ASSERT && result <= CUDA_ERROR_LAUNCH_FAILED))
        status = TEGULA_KERNEL_FAILED;
    const char *text = NULL;
    tegula_driver.cuGetErrorString(result, &text);
    return tegula_fail(status, "%s failed with CUDA error %d: %s", function, result, text ? text : "no description");
}

#define TEGULA_CALL(function, ...) tegula_checked(#function, tegula_driver.function(__VA_ARGS__))
#define TEGULA_CUDA(...) TEGULA_TRY(TEGULA_CALL(__VA_ARGS__))

static tegula_status tegula_have_driver(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, tegula_open_driver);
    return tegula_no_driver ? tegula_fail(TEGULA_NO_DEVICE, "%s", tegula_no_driver) : TEGULA_OK;
}

static tegula_status tegula_select(int index) {
    int device;
    void *context;
    TEGULA_TRY(tegula_have_driver());
    TEGULA_CUDA(cuInit, 0);
    TEGULA_CUDA(cuDeviceGet, &device, index);
    TEGULA_CUDA(cuDevicePrimaryCtxRetain, &context, device);
    return TEGULA_CALL(cuCtxSetCurrent, context);
}

static tegula_status tegula_have_context(void) {
    void *context = NULL;
    TEGULA_TRY(tegula_have_driver());
    return tegula_driver.cuCtxGetCurrent(&context) || !context ? tegula_select(0) : TEGULA_OK;
}

/* What the library keeps in each context that it has run in. An identity, unlike an address, is never reused. */
struct tegula_loaded {
    struct tegula_loaded *next;
    unsigned long long identity;
    void *functions[TEGULA_KERNELS];
    int resident[TEGULA_KERNELS]; /* how many programs the GPU holds at once */
    int64_t constants;
    void *pool;
};

static tegula_status tegula_load_kernel(const struct tegula_kernel *kernel, int processors, void **function,
                                        int *held) {
    void *module;
    int result = tegula_driver.cuModuleLoadData(&module, kernel->cubin);
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU && kernel->ptx)
        result = tegula_driver.cuModuleLoadData(&module, kernel->ptx);
    TEGULA_TRY(tegula_checked("loading code for " TEGULA_PROCESSOR, result));
    TEGULA_CUDA(cuModuleGetFunction, function, module, kernel->name);
    for (int i = 0; i < kernel->function_attribute_count; ++i) {
        const struct tegula_attribute *attribute = &kernel->function_attributes[i];
        TEGULA_CUDA(cuFuncSetAttribute, *function, attribute->number, attribute->value[0]);
    }
    if (kernel->cluster > 1) {
        struct tegula_launch_config config = {
            {kernel->cluster * processors, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes};
        TEGULA_CUDA(cuOccupancyMaxActiveClusters, held, *function, &config);
    } else {
        TEGULA_CUDA(cuOccupancyMaxActiveBlocksPerMultiprocessor, held, *function, kernel->threads,
                    kernel->shared_bytes);
        *held *= processors;
    }
    return *held ? TEGULA_OK : tegula_fail(TEGULA_UNSUPPORTED_DEVICE, "%s does not fit this GPU", kernel->name);
}

static tegula_status tegula_load(struct tegula_loaded *loaded) {
    int device, processors;
    TEGULA_CUDA(cuCtxGetDevice, &device);
    TEGULA_CUDA(cuDeviceGetAttribute, &processors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT, device);
    for (int i = 0; i < TEGULA_KERNELS; ++i)
        TEGULA_TRY(tegula_load_kernel(&tegula_kernels[i], processors, &loaded->functions[i], &loaded->resident[i]));
    if (TEGULA_WORKSPACE_BYTES) {
        /* The default pool would hand its memory back to the system at every synchronisation. */
        struct tegula_pool_properties properties = {
            CU_MEM_ALLOCATION_TYPE_PINNED, 0, CU_MEM_LOCATION_TYPE_DEVICE, device};
        uint64_t kept = UINT64_MAX;
        TEGULA_CUDA(cuMemPoolCreate, &loaded->pool, &properties);
        TEGULA_CUDA(cuMemPoolSetAttribute, loaded->pool, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &kept);
    }
    if (!TEGULA_CONSTANT_BYTES) return TEGULA_OK;
    void *stream; /* one of our own, since the caller's may be capturing a graph */
    TEGULA_CUDA(cuMemAlloc, &loaded->constants, TEGULA_CONSTANT_BYTES);
    TEGULA_CUDA(cuStreamCreate, &stream, CU_STREAM_NON_BLOCKING);
    tegula_status status =
        TEGULA_PUBLIC(buffer_write)((void *)loaded->constants, tegula_constants, TEGULA_CONSTANT_BYTES, stream);
    tegula_driver.cuStreamDestroy(stream);
    return status;
}

static tegula_status tegula_find_loaded(const struct tegula_loaded **found) {
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static struct tegula_loaded *all;
    unsigned long long identity;
    TEGULA_TRY(tegula_have_context());
    TEGULA_CUDA(cuCtxGetId, NULL, &identity);
    tegula_status status = TEGULA_OK;
    pthread_mutex_lock(&lock);
    struct tegula_loaded *loaded = all;
    while (loaded && loaded->identity != identity) loaded = loaded->next;
    if (!loaded) {
        struct tegula_loaded fresh = {all, identity};
        int mode = CU_STREAM_CAPTURE_MODE_RELAXED;
        tegula_driver.cuThreadExchangeStreamCaptureMode(&mode);
        status = tegula_load(&fresh);
        tegula_driver.cuThreadExchangeStreamCaptureMode(&mode);
        if (!status && !(loaded = malloc(sizeof fresh))) status = tegula_fail(TEGULA_OUT_OF_MEMORY, "the host is full");
        if (!status) all = memcpy(loaded, &fresh, sizeof fresh);
    }
    pthread_mutex_unlock(&lock);
    *found = loaded;
    return status;
}

tegula_status TEGULA_PUBLIC(use_device)(int index) {
    const struct tegula_loaded *loaded;
    TEGULA_TRY(tegula_select(index));
    return tegula_find_loaded(&loaded);
}

tegula_status TEGULA_PUBLIC(stream_create)(tegula_stream *stream) {
    TEGULA_TRY(tegula_require(stream, "stream"));
    TEGULA_TRY(tegula_have_context());
    return TEGULA_CALL(cuStreamCreate, stream, 0);
}

tegula_status TEGULA_PUBLIC(stream_synchronize)(tegula_stream stream) {
    TEGULA_TRY(tegula_have_context());
    return TEGULA_CALL(cuStreamSynchronize, stream);
}

tegula_status TEGULA_PUBLIC(stream_destroy)(tegula_stream stream) {
    if (!stream) return TEGULA_OK;
    TEGULA_TRY(tegula_have_context());
    return TEGULA_CALL(cuStreamDestroy, stream);
}

tegula_status TEGULA_PUBLIC(buffer_allocate)(void **buffer, size_t bytes) {
    int64_t address;
    TEGULA_TRY(tegula_require(buffer, "buffer"));
    *buffer = NULL;
    TEGULA_TRY(tegula_have_context());
    TEGULA_CUDA(cuMemAlloc, &address, bytes ? bytes : 1);
    *buffer = (void *)address;
    return TEGULA_OK;
}

tegula_status TEGULA_PUBLIC(buffer_free)(void *buffer) {
    if (!buffer) return TEGULA_OK;
    TEGULA_TRY(tegula_have_context());
    return TEGULA_CALL(cuMemFree, (int64_t)buffer);
}

/* The workspace is allocated in the stream's order, so calls on different streams never share one. */
static tegula_status tegula_begin(struct tegula_call *call) {
    const struct tegula_loaded *loaded;
    TEGULA_TRY(tegula_find_loaded(&loaded));
    call->loaded = loaded;
    call->constants = loaded->constants;
    if (!TEGULA_WORKSPACE_BYTES) return TEGULA_OK;
    return TEGULA_CALL(cuMemAllocFromPoolAsync, &call->workspace, TEGULA_WORKSPACE_BYTES, loaded->pool, call->stream);
}

static void tegula_end(const struct tegula_call *call) {
    if (call->workspace) tegula_driver.cuMemFreeAsync(call->workspace, call->stream);
}

static tegula_status tegula_copy(const struct tegula_call *call, int64_t to, int64_t from, int64_t bytes) {
    return TEGULA_CALL(cuMemcpyAsync, to, from, bytes, call->stream);
}

static tegula_status tegula_zero(const struct tegula_call *call, int64_t address, int64_t bytes) {
    return TEGULA_CALL(cuMemsetD8Async, address, 0, bytes, call->stream);
}

/* Each argument has 8 bytes, of which the driver reads as many as the kernel takes: the low ones. */
static tegula_status tegula_launch(const struct tegula_call *call, int number, int32_t *grid, int64_t *arguments,
                                   tegula_map *maps) {
    const struct tegula_kernel *kernel = &tegula_kernels[number];
    const struct tegula_loaded *loaded = call->loaded;
    void *parameters[kernel->arguments + kernel->maps + 3], **next = parameters;
    for (int i = 0; i < kernel->arguments; ++i) *next++ = &arguments[i];
    for (int i = 0; i < kernel->maps; ++i) *next++ = maps[i];
    for (int axis = 0; axis < 3; ++axis) *next++ = &grid[axis];
    int64_t programs = (int64_t)grid[0] * grid[1] * grid[2];
    if (kernel->persistent) programs = recipe_min(programs, loaded->resident[number]);
    struct tegula_launch_config config = {
        {programs * kernel->cluster, 1, 1}, {kernel->threads, 1, 1}, kernel->shared_bytes, call->stream,
        kernel->launch_attributes, kernel->launch_attribute_count};
    return TEGULA_CALL(cuLaunchKernelEx, &config, loaded->functions[number], parameters, NULL);
}
