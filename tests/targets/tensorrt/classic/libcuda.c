/* A stand-in for NVIDIA's libcuda.so.1, with one GPU whose memory is the host's.

It opens what the real one opens, checks its arguments, and does not survive a fork. `Driver`, in
__init__.py, describes the variables of the environment that it reads. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>
#include <unistd.h>

enum { INVALID = 1, NO_MEMORY = 2, NOT_STARTED = 3, BAD_DEVICE = 101, NO_CONTEXT = 201 };
enum { BAD_PTX = 218, SYSTEM = 304, BAD_HANDLE = 400, NOT_FOUND = 500, BAD_ADDRESS = 700 };
enum { DEVICE = 5, BLOCKS = 64, ABORT = -1, WRONG = -2 };

static pid_t started_in;
static char context, module, function, *ptx;
static __thread void *current;
static struct { char *start; size_t size; } blocks[BLOCKS];

static const char *setting(const char *name, const char *otherwise) {
    char variable[64];
    snprintf(variable, sizeof variable, "CUDA_STAND_IN_%s", name);
    return getenv(variable) ? getenv(variable) : otherwise;
}

static long number(const char *name, const char *otherwise) { return atol(setting(name, otherwise)); }

static int planted(const char *name) {
    int result = number(name, "0");
    if (result == ABORT) abort();
    return result;
}

#define PLANTED if (planted(__func__) > 0) return planted(__func__)
#define STARTED if (started_in != getpid()) return NOT_STARTED; PLANTED
#define IN_CONTEXT STARTED; if (current != &context) return NO_CONTEXT

static int opens(const char *path, int flags) {
    int file = open(path, flags, 0666);
    return file >= 0 && !close(file);
}

static void *wait_for_ever(void *id) {
    __atomic_store_n((pid_t *)id, gettid(), __ATOMIC_SEQ_CST);
    for (;;) pause();
    return NULL;
}

static int names_a_thread(void) {
    static pid_t id;
    pthread_t thread;
    char path[64];
    id = 0;
    if (pthread_create(&thread, NULL, wait_for_ever, &id)) return 0;
    while (!__atomic_load_n(&id, __ATOMIC_SEQ_CST)) sched_yield();
    snprintf(path, sizeof path, "/proc/self/task/%d/comm", id);
    FILE *name = fopen(path, "w");
    return name && fputs("cuda-stand-in", name) >= 0 && !fclose(name);
}

static int listens(void) {
    struct sockaddr_un address = {AF_UNIX};
    struct stat space;
    if (stat("/proc/self/ns/pid", &space)) return 0;
    int size = sprintf(address.sun_path + 1, "stand-in-uvmfd-%lu-%d", space.st_ino, getpid());
    int own = socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0);
    size += offsetof(struct sockaddr_un, sun_path) + 1;
    return own >= 0 && !bind(own, (struct sockaddr *)&address, size) && !listen(own, 1);
}

static int reaches_the_system(void) {
    const char *read[] = {
        "/proc/sys/vm/mmap_min_addr", "/proc/cpuinfo", "/proc/devices", "/proc/self/maps",
        "/proc/self/smaps", "/proc/self/status", "/proc/self/stat", "/proc/self/cmdline",
        "/proc/self/comm", "/sys/devices/system/cpu/online", setting("NEEDS", "/dev/null"),
    };
    const char *devices[] = {"/dev/nvidiactl", "/dev/nvidia0", "/dev/nvidia-uvm"};
    for (size_t i = 0; i < sizeof read / sizeof *read; i++)
        if (!opens(read[i], O_RDONLY)) return 0;
    for (size_t i = 0; number("DEVICES", "0") && i < sizeof devices / sizeof *devices; i++)
        if (!opens(devices[i], O_RDWR)) return 0;
    DIR *descriptors = opendir("/proc/self/fd");
    if (!descriptors || !readdir(descriptors) || closedir(descriptors)) return 0;
    return names_a_thread() && listens() && !close(memfd_create("cuda", MFD_CLOEXEC));
}

static char *memory(uint64_t address, size_t size) {
    char *start = (char *)address;
    for (int i = 0; i < BLOCKS; i++)
        if (blocks[i].start && start >= blocks[i].start)
            if (start + size <= blocks[i].start + blocks[i].size) return start;
    return NULL;
}

int cuDriverGetVersion(int *version) { return *version = number("CUDA", "13000"), 0; }

int cuGetErrorName(int error, const char **name) {
    *name = error == 2     ? "CUDA_ERROR_OUT_OF_MEMORY"
            : error == 46  ? "CUDA_ERROR_DEVICE_UNAVAILABLE"
            : error == 100 ? "CUDA_ERROR_NO_DEVICE"
            : error == 304 ? "CUDA_ERROR_OPERATING_SYSTEM"
            : error == 803 ? "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"
                           : NULL;
    return *name ? 0 : INVALID;
}

int cuInit(unsigned flags) {
    PLANTED;
    if (flags) return INVALID;
    if (started_in) return started_in == getpid() ? 0 : NOT_STARTED;
    if (!reaches_the_system()) return SYSTEM;
    usleep(1000 * number("START_MS", "0"));
    return started_in = getpid(), 0;
}

int cuDeviceGetCount(int *count) { STARTED; return *count = 1, 0; }

int cuDeviceGet(int *device, int ordinal) { STARTED; return *device = DEVICE, ordinal ? BAD_DEVICE : 0; }

int cuDeviceGetName(char *name, int size, int device) {
    STARTED;
    return snprintf(name, size, "Stand-in"), device == DEVICE ? 0 : BAD_DEVICE;
}

int cuDeviceGetAttribute(int *value, int attribute, int device) {
    STARTED;
    if (device != DEVICE) return BAD_DEVICE;
    if (attribute != 75 && attribute != 76) return INVALID;
    return *value = attribute == 75 ? number("SM", "86") / 10 : number("SM", "86") % 10, 0;
}

int cuDevicePrimaryCtxRetain(void **made, int device) {
    STARTED;
    return *made = &context, device == DEVICE ? 0 : BAD_DEVICE;
}

int cuCtxSetCurrent(void *given) { STARTED; return current = given, given == &context ? 0 : NO_CONTEXT; }

int cuCtxSynchronize(void) { IN_CONTEXT; return 0; }

int cuMemGetInfo_v2(size_t *free, size_t *total) {
    IN_CONTEXT;
    return *free = number("FREE_BYTES", "0"), *total = 24ul << 30, 0;
}

int cuMemAlloc_v2(uint64_t *address, size_t size) {
    IN_CONTEXT;
    if (!size) return INVALID;
    for (int i = 0; i < BLOCKS && size <= (size_t)number("FREE_BYTES", "0"); i++)
        if (!blocks[i].start) {
            blocks[i].start = memset(malloc(size), 0xAB, size), blocks[i].size = size;
            return *address = (uint64_t)blocks[i].start, 0;
        }
    return NO_MEMORY;
}

int cuMemFree_v2(uint64_t address) {
    IN_CONTEXT;
    for (int i = 0; address && i < BLOCKS; i++)
        if (blocks[i].start == (char *)address) return free(blocks[i].start), blocks[i].start = NULL, 0;
    return INVALID;
}

int cuMemcpyHtoD_v2(uint64_t to, const void *from, size_t size) {
    IN_CONTEXT;
    return memory(to, size) ? memcpy((void *)to, from, size), 0 : INVALID;
}

int cuMemcpyDtoH_v2(char *to, uint64_t from, size_t size) {
    IN_CONTEXT;
    if (!memory(from, size)) return INVALID;
    memcpy(to, (void *)from, size);
    return to[size - 1] ^= planted(__func__) == WRONG, 0;
}

int cuModuleLoadData(void **made, const char *image) {
    IN_CONTEXT;
    if (!strstr(image, ".version ") || !strstr(image, ".address_size 64")) return BAD_PTX;
    return ptx = strdup(image), *made = &module, 0;
}

int cuModuleGetFunction(void **found, void *given, const char *name) {
    char entry[128];
    IN_CONTEXT;
    if (given != &module) return BAD_HANDLE;
    snprintf(entry, sizeof entry, ".entry %s(", name);
    return *found = &function, strstr(ptx, entry) ? 0 : NOT_FOUND;
}

/* It reads no PTX. It does what the self-test's kernel should: values[i] = values[i] * factor + i. */
int cuLaunchKernel(void *given, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                   unsigned block_y, unsigned block_z, unsigned shared, void *stream,
                   void **parameters, void **extra) {
    IN_CONTEXT;
    if (given != &function || stream) return BAD_HANDLE;
    if (grid_y * grid_z * block_y * block_z != 1 || !grid_x || !block_x || block_x > 1024) return INVALID;
    if (shared || extra || !parameters) return INVALID;
    uint32_t count = grid_x * block_x, factor = *(uint32_t *)parameters[1];
    uint32_t *values = (uint32_t *)memory(*(uint64_t *)parameters[0], count * sizeof *values);
    if (!values) return BAD_ADDRESS;
    for (uint32_t i = 0; i < count && planted(__func__) != WRONG; i++) values[i] = values[i] * factor + i;
    return 0;
}
