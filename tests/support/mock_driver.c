/* Enough of libcuda to open a runtime and to spill. With -DSTUB it fails as the toolkit's
 * stub does.
 *
 * MOCK_DEVICES is the number of devices, and MOCK_STATUS what loading a module returns.
 * With MOCK_REGISTER the device can register host memory, and that is what doing so returns. */

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef STUB

int cuDriverGetVersion(int *version) { return 34; }
int cuInit(unsigned flags) { return 34; }

#else

static int setting(const char *name, int otherwise) {
    const char *text = getenv(name);
    return text ? atoi(text) : otherwise;
}

static _Thread_local void *current;
static char object;

int cuDriverGetVersion(int *version) { *version = 12000; return 0; }
int cuInit(unsigned flags) { return setting("MOCK_DEVICES", 1) > 0 ? 0 : 100; }
int cuDeviceGetCount(int *count) { *count = setting("MOCK_DEVICES", 1); return 0; }
int cuDeviceGet(int *device, int ordinal) { *device = ordinal; return 0; }
int cuDeviceGetName(char *name, int len, int device) { snprintf(name, len, "mock %d", device); return 0; }
int cuDeviceGetAttribute(int *value, int attribute, int device) {
    *value = (attribute == 91 || attribute == 99) && getenv("MOCK_REGISTER");
    return 0;
}
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 1 << 30; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = 1 << 30; return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuModuleLoadData(void **module) { *module = &object; return setting("MOCK_STATUS", 0); }

/* Like the real driver, it has no text for a status that it does not know. */
int cuGetErrorName(int status, const char **name) { *name = "MOCK_ERROR"; return status == 654; }
int cuGetErrorString(int status, const char **text) { *text = "mock error"; return status == 654; }

#define ALLOCATES(call) int call(void **made, size_t len) { return posix_memalign(made, 256, len) ? 2 : 0; }
ALLOCATES(cuMemAlloc_v2)
ALLOCATES(cuMemHostAlloc)
int cuMemFree_v2(void *memory) { free(memory); return 0; }
int cuMemFreeHost(void *memory) { free(memory); return 0; }
int cuMemsetD8Async(void *to, unsigned char byte, size_t len) { memset(to, byte, len); return 0; }
int cuMemcpyHtoDAsync_v2(void *to, void *from, size_t len) { memcpy(to, from, len); return 0; }
int cuMemcpyDtoHAsync_v2(void *to, void *from, size_t len) { memcpy(to, from, len); return 0; }

/* The driver does not survive a call that is in progress while it takes itself apart at exit. */
static _Atomic int exited;
__attribute__((destructor)) static void take_apart(void) {
    exited = 1;
    if (getenv("MOCK_REGISTER")) usleep(200000);
}
int cuMemHostRegister_v2(void) {
    usleep(30000);
    if (exited) abort();
    return setting("MOCK_REGISTER", 0);
}

#define MAKES(call) int call(void **made) { *made = &object; return 0; }
MAKES(cuDevicePrimaryCtxRetain)
MAKES(cuModuleGetFunction)
MAKES(cuStreamCreate)
MAKES(cuEventCreate)

#define SUCCEEDS(call) int call(void) { return 0; }
SUCCEEDS(cuDevicePrimaryCtxRelease_v2)
SUCCEEDS(cuCtxSynchronize)
SUCCEEDS(cuModuleUnload)
SUCCEEDS(cuThreadExchangeStreamCaptureMode)
SUCCEEDS(cuMemHostUnregister)
SUCCEEDS(cuStreamWaitEvent)
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuEventDestroy_v2)

#endif
