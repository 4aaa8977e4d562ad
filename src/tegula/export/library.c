/* What every exported library has, whatever its device. The generated file includes this, then cpu.c or cuda.c.
 *
 * Before that it defines the TEGULA_ macros that these files use, and afterwards the tables and `tegula_steps`.
 * Addresses travel as int64_t, which is what guards and tensor maps compute with.
 */

#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define TEGULA_TRY(call)                          \
    do {                                          \
        tegula_status status_ = (call);           \
        if (status_ != TEGULA_OK) return status_; \
    } while (0)

static _Alignas(256) const char tegula_constants[TEGULA_CONSTANT_BYTES + 1];
static _Thread_local char tegula_error[1024];

const char *TEGULA_PUBLIC(last_error)(void) { return tegula_error; }

__attribute__((format(printf, 2, 3))) static tegula_status tegula_fail(tegula_status status, const char *format, ...) {
    va_list values;
    va_start(values, format);
    vsnprintf(tegula_error, sizeof tegula_error, format, values);
    va_end(values);
    return status;
}

static tegula_status tegula_require(const void *pointer, const char *name) {
    return pointer ? TEGULA_OK : tegula_fail(TEGULA_INVALID_ARGUMENT, "%s is a null pointer", name);
}

/* The operations of recipes that C's own operators do not match. */
static inline int64_t recipe_div(int64_t a, int64_t b) { return b == -1 ? -a : b ? a / b : 0; }
static inline int64_t recipe_rem(int64_t a, int64_t b) { return a - recipe_div(a, b) * b; }
static inline int64_t recipe_min(int64_t a, int64_t b) { return a < b ? a : b; }
static inline int64_t recipe_max(int64_t a, int64_t b) { return a > b ? a : b; }

struct tegula_array {
    const char *name;
    const void *pointer;
    int64_t first; /* the offset of its lowest byte, which is negative where a stride is */
    int64_t bytes;
    int element_bytes;
    bool written;
};

static int64_t tegula_start(const struct tegula_array *array) { return (int64_t)array->pointer + array->first; }

/* The kernels were compiled on the promise that what they write overlaps nothing else. */
static tegula_status tegula_check(const struct tegula_array *arrays, int count) {
    for (const struct tegula_array *array = arrays; array < arrays + count; ++array) {
        if (!array->bytes) continue;
        TEGULA_TRY(tegula_require(array->pointer, array->name));
        if ((uintptr_t)array->pointer % array->element_bytes)
            return tegula_fail(TEGULA_INVALID_ARGUMENT, "the address of %s is not a multiple of its elements' %d bytes",
                               array->name, array->element_bytes);
        for (const struct tegula_array *other = arrays; other < array; ++other) {
            int64_t apart = tegula_start(array) - tegula_start(other);
            if ((array->written || other->written) && other->bytes && -array->bytes < apart && apart < other->bytes)
                return tegula_fail(TEGULA_INVALID_ARGUMENT, "%s overlaps %s, and one of them is written", array->name,
                                   other->name);
        }
    }
    return TEGULA_OK;
}

/* One call of the exported function. */
struct tegula_call {
    tegula_stream stream;
    int64_t workspace;
    int64_t constants;
    const void *loaded;
};

static tegula_status tegula_begin(struct tegula_call *call);
static tegula_status tegula_steps(const struct tegula_call *call, const struct tegula_array *arrays);
static void tegula_end(const struct tegula_call *call);
static tegula_status tegula_have_context(void);
static tegula_status tegula_copy(const struct tegula_call *call, int64_t to, int64_t from, int64_t bytes);

tegula_status TEGULA_PUBLIC(buffer_write)(void *to, const void *from, size_t bytes, tegula_stream stream) {
    if (!bytes) return TEGULA_OK;
    TEGULA_TRY(tegula_require(to, "the destination"));
    TEGULA_TRY(tegula_require(from, "the source"));
    TEGULA_TRY(tegula_have_context());
    TEGULA_TRY(tegula_copy(&(struct tegula_call){stream}, (int64_t)to, (int64_t)from, bytes));
    return TEGULA_PUBLIC(stream_synchronize)(stream);
}

tegula_status TEGULA_PUBLIC(buffer_read)(void *to, const void *from, size_t bytes, tegula_stream stream) {
    return TEGULA_PUBLIC(buffer_write)(to, from, bytes, stream);
}

tegula_status TEGULA_NAME(TEGULA_PARAMETERS) {
    const struct tegula_array arrays[] = TEGULA_ARRAYS;
    struct tegula_call call = {stream};
    TEGULA_TRY(tegula_check(arrays, sizeof arrays / sizeof *arrays));
    TEGULA_TRY(tegula_begin(&call));
    tegula_status status = tegula_steps(&call, arrays);
    tegula_end(&call);
    return status;
}
