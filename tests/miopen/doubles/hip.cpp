// As much of libamdhip64 as the probe needs. It has one GPU if $DOUBLE_GPU names its arch, and
// that GPU's memory is the host's, up to 64 MiB a piece.

#include <cstdlib>
#include <cstring>

extern "C" {

int hipGetDeviceCount(int *count) {
    *count = getenv("DOUBLE_GPU") ? 1 : 0;
    return *count ? 0 : 100;
}

int hipGetDevicePropertiesR0600(char *properties, int) {
    memset(properties, 0, 1472);
    strcpy(properties, "A double");
    strcpy(properties + 1160, getenv("DOUBLE_GPU"));
    *(int *)(properties + 388) = 16;
    return 0;
}

int hipMalloc(void **address, size_t bytes) { return bytes < (64 << 20) && (*address = calloc(bytes, 1)) ? 0 : 2; }
int hipFree(void *address) { return free(address), 0; }
int hipMemcpy(void *to, const void *from, size_t bytes, int) { return memcpy(to, from, bytes), 0; }
int hipSetDevice(int) { return 0; }
int hipDeviceSynchronize() { return 0; }
}
