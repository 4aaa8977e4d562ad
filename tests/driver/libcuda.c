/* A stand-in for the NVIDIA driver's library. It lists two GPUs, and leaves every other function to `resolve`. */

#include <stdio.h>

int started;
void *(*resolve)(const char *name);

int cuInit(unsigned flags) {
    started = 1;
    return flags != 0;
}

int cuDeviceGetCount(int *count) {
    *count = 2;
    return started ? 0 : 3;
}

int cuDeviceGet(int *device, int ordinal) {
    *device = 100 + ordinal;
    return 0;
}

int cuDeviceGetName(char *name, int size, int device) {
    snprintf(name, size, "Mock %d", device);
    return 0;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    int major = device == 100 ? 9 : 8;
    *value = attribute == 75 ? major : attribute == 76 ? 0 : attribute;
    return 0;
}

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *found) {
    *function = resolve(name);
    if (found) *found = !*function;
    return 0;
}
