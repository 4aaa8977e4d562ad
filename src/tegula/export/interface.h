/* lib$name.so, exported by Tegula for $target. Any thread may call any of these functions. */

#ifndef TEGULA_EXPORT_${name}_H
#define TEGULA_EXPORT_${name}_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* Every exported library shares these two types. */
#ifndef TEGULA_INTERFACE_VERSION
#define TEGULA_INTERFACE_VERSION 1

typedef enum tegula_status {
    TEGULA_OK = 0,
    TEGULA_INVALID_ARGUMENT = 1,   /* a null or misaligned pointer, or a written array that overlaps another */
    TEGULA_OUT_OF_MEMORY = 2,
    TEGULA_NO_DEVICE = 3,          /* no NVIDIA driver, or no such GPU */
    TEGULA_UNSUPPORTED_DEVICE = 4, /* the processor or GPU cannot run this code */
    TEGULA_KERNEL_FAILED = 5,      /* an assertion or a fault in a kernel */
    TEGULA_DRIVER_ERROR = 6
} tegula_status;

/* A CUstream or cudaStream_t. NULL is the default stream. A CPU ignores streams, and finishes before it returns. */
typedef void *tegula_stream;

#endif

/* Runs the exported function. Each pointer is the device address of an array's element 0. Strides count elements.
 *
$arrays *
 * Addresses that are multiples of 16 run the fastest code. Any multiple of the element's size is allowed.
 */
tegula_status $name(${parameters}tegula_stream stream);

/* Describes this thread's latest failure. The text is valid until its next one. */
const char *${name}_last_error(void);

/* Makes a GPU current on this thread, as cudaSetDevice does, and loads the kernels there. Without this call, the
 * library uses the thread's current context, or else GPU 0. The CPU is device 0. */
tegula_status ${name}_use_device(int index);

tegula_status ${name}_stream_create(tegula_stream *stream);
tegula_status ${name}_stream_synchronize(tegula_stream stream);
tegula_status ${name}_stream_destroy(tegula_stream stream);

/* Memory on the device, aligned to 256 bytes. Writes and reads join the stream, and wait for it. */
tegula_status ${name}_buffer_allocate(void **buffer, size_t bytes);
tegula_status ${name}_buffer_write(void *buffer, const void *host, size_t bytes, tegula_stream stream);
tegula_status ${name}_buffer_read(void *host, const void *buffer, size_t bytes, tegula_stream stream);
tegula_status ${name}_buffer_free(void *buffer);

#ifdef __cplusplus
}
#endif

#endif
