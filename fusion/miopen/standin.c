/* A GPU that exists only as a description. Loaded ahead of libMIOpen, it answers the HIP calls that
 * MIOpen makes while it picks a solver and compiles its kernel, and it counts launches. Nothing is
 * executed, and device memory is a range of addresses that nobody touches.
 *
 * It includes no header and links nothing, so that what is built here loads in any image. */

typedef __SIZE_TYPE__ size_t;

/* The members of hipDeviceProp_tR0600 that MIOpen reads. That layout is frozen from ROCm 6 on. */
enum {
    OFFSET_totalGlobalMem = 288,
    OFFSET_sharedMemPerBlock = 296,
    OFFSET_warpSize = 308,
    OFFSET_maxThreadsPerBlock = 320,
    OFFSET_multiProcessorCount = 388,
    OFFSET_gcnArchName = 1160,
    PROPERTIES_SIZE = 1472,
};

enum {
    ATTRIBUTE_CooperativeLaunch = 10,
    ATTRIBUTE_MaxGridDimX = 29,
    ATTRIBUTE_MaxThreadsPerBlock = 56,
    ATTRIBUTE_MultiprocessorCount = 63,
    ATTRIBUTE_MaxSharedMemoryPerBlock = 74,
    ATTRIBUTE_WarpSize = 87,
};

enum { LDS_BYTES = 64 * 1024, MOST_THREADS = 1024, ALIGNMENT = 4096 };
static const size_t MEMORY_BYTES = (size_t)16 << 30;

static char arch_option[80] = "--offload-arch=";
static char *const arch = arch_option + 15;
enum { ARCH_BYTES = 64 };
static int wave_size, units;
static size_t next_address = (size_t)1 << 46;

int standin_launches;
char standin_arguments[512]; /* Of the last launch from a module. */
int (*standin_real_compile)(void *program, int count, const char **options);

static void copy(char *to, const char *from, size_t count, size_t room) {
    for (size_t i = 0; i < room; i++) to[i] = i < count ? from[i] : 0;
}

void standin_describe(const char *name, int its_wave_size, int its_units) {
    size_t length = 0;
    while (name[length] && length < ARCH_BYTES - 1) length++;
    copy(arch, name, length, ARCH_BYTES);
    wave_size = its_wave_size;
    units = its_units;
}

int hipGetDevicePropertiesR0600(char *properties, int device) {
    copy(properties, "", 0, PROPERTIES_SIZE);
    copy(properties + OFFSET_gcnArchName, arch, ARCH_BYTES, ARCH_BYTES);
    *(size_t *)(properties + OFFSET_totalGlobalMem) = MEMORY_BYTES;
    *(size_t *)(properties + OFFSET_sharedMemPerBlock) = LDS_BYTES;
    *(int *)(properties + OFFSET_warpSize) = wave_size;
    *(int *)(properties + OFFSET_maxThreadsPerBlock) = MOST_THREADS;
    *(int *)(properties + OFFSET_multiProcessorCount) = units;
    return 0;
}

int hipDeviceGetAttribute(int *value, int attribute, int device) {
    switch (attribute) {
    case ATTRIBUTE_CooperativeLaunch: *value = 1; break;
    case ATTRIBUTE_MaxGridDimX: *value = __INT_MAX__; break;
    case ATTRIBUTE_MaxThreadsPerBlock: *value = MOST_THREADS; break;
    case ATTRIBUTE_MultiprocessorCount: *value = units; break;
    case ATTRIBUTE_MaxSharedMemoryPerBlock: *value = LDS_BYTES; break;
    case ATTRIBUTE_WarpSize: *value = wave_size; break;
    default: *value = 0;
    }
    return 0;
}

/* MIOpen names no chip to hipRTC, which would then ask the real HIP runtime for the GPU present. */
int hiprtcCompileProgram(void *program, int count, const char **options) {
    const char *all[count + 1];
    all[0] = arch_option;
    for (int i = 0; i < count; i++) all[i + 1] = options[i];
    return standin_real_compile(program, count + 1, all);
}

int hipMemGetInfo(size_t *available, size_t *total) {
    *available = *total = MEMORY_BYTES;
    return 0;
}

int hipMalloc(size_t *address, size_t bytes) {
    *address = __atomic_fetch_add(&next_address, (bytes / ALIGNMENT + 1) * ALIGNMENT, __ATOMIC_RELAXED);
    return 0;
}

int hipMemPtrGetInfo(void *address, size_t *bytes) {
    *bytes = 0;
    return 0;
}

static int count_launch(void) {
    __atomic_fetch_add(&standin_launches, 1, __ATOMIC_RELAXED);
    return 0;
}

/* `extra` is {tag, the packed arguments, tag, the address of their size, end}. */
int hipExtModuleLaunchKernel(void *function, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                             unsigned block_x, unsigned block_y, unsigned block_z, size_t lds_bytes,
                             void *stream, void **parameters, void **extra) {
    if (extra) copy(standin_arguments, extra[1], *(size_t *)extra[3], sizeof standin_arguments);
    return count_launch();
}

/* Its name where hip_ext.h gave it C++ linkage. */
int _Z24hipExtModuleLaunchKernelP18ihipModuleSymbol_tjjjjjjmP12ihipStream_tPPvS4_P11ihipEvent_tS6_j(void) {
    return count_launch();
}

/* The remaining calls ignore their arguments, or all but a first one that receives the result. */
#define LAUNCHES(name) int name(void) { return count_launch(); }
#define GIVES(name, type, value) int name(type *result) { *result = value; return 0; }
#define CREATES(name) GIVES(name, void *, arch)
#define SUCCEEDS(name) int name(void) { return 0; }

LAUNCHES(hipLaunchKernel)
LAUNCHES(hipModuleLaunchKernel)
LAUNCHES(hipModuleLaunchCooperativeKernel)
LAUNCHES(rocblas_gemm_ex)
LAUNCHES(rocblas_gemm_strided_batched_ex)

GIVES(hipGetDevice, int, 0)
GIVES(hipGetDeviceCount, int, 1)
GIVES(hipDeviceTotalMem, size_t, MEMORY_BYTES)
GIVES(hipEventElapsedTime, float, 1)
GIVES(hipOccupancyMaxActiveBlocksPerMultiprocessor, int, 1)

CREATES(hipEventCreate)
CREATES(hipEventCreateWithFlags)
CREATES(hipModuleGetFunction)
CREATES(hipModuleLoad)
CREATES(hipModuleLoadData)
CREATES(hipStreamCreate)
CREATES(hipStreamCreateWithFlags)
CREATES(hipblasLtCreate)
CREATES(rocblas_create_handle)

SUCCEEDS(__hipPopCallConfiguration)
SUCCEEDS(__hipPushCallConfiguration)
SUCCEEDS(hipDeviceSynchronize)
SUCCEEDS(hipEventDestroy)
SUCCEEDS(hipEventRecord)
SUCCEEDS(hipEventSynchronize)
SUCCEEDS(hipFree)
SUCCEEDS(hipGetLastError)
SUCCEEDS(hipInit)
SUCCEEDS(hipMemcpy)
SUCCEEDS(hipMemcpyAsync)
SUCCEEDS(hipMemcpyWithStream)
SUCCEEDS(hipMemset)
SUCCEEDS(hipMemsetAsync)
SUCCEEDS(hipModuleUnload)
SUCCEEDS(hipSetDevice)
SUCCEEDS(hipStreamDestroy)
SUCCEEDS(hipStreamSynchronize)
SUCCEEDS(hipStreamWaitEvent)
SUCCEEDS(hipblasLtDestroy)
SUCCEEDS(rocblas_destroy_handle)
SUCCEEDS(rocblas_get_atomics_mode)
SUCCEEDS(rocblas_set_atomics_mode)
SUCCEEDS(rocblas_set_stream)
