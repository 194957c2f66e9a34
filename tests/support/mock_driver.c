/* Enough of libcuda to open a runtime. With -DSTUB it fails as the toolkit's stub does.
 *
 * MOCK_DEVICES is the number of devices, and MOCK_STATUS what loading a module returns. */

#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>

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
int cuDeviceGetAttribute(int *value, int attribute, int device) { *value = 0; return 0; }
int cuDeviceTotalMem_v2(size_t *bytes, int device) { *bytes = 1 << 30; return 0; }
int cuMemGetInfo_v2(size_t *free, size_t *total) { *free = *total = 1 << 30; return 0; }
int cuCtxGetCurrent(void **context) { *context = current; return 0; }
int cuCtxSetCurrent(void *context) { current = context; return 0; }
int cuModuleLoadData(void **module) { *module = &object; return setting("MOCK_STATUS", 0); }

/* Like the real driver, it has no text for a status that it does not know. */
int cuGetErrorName(int status, const char **name) { *name = "MOCK_ERROR"; return status == 654; }
int cuGetErrorString(int status, const char **text) { *text = "mock error"; return status == 654; }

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
SUCCEEDS(cuStreamIsCapturing)
SUCCEEDS(cuStreamDestroy_v2)
SUCCEEDS(cuEventRecord)
SUCCEEDS(cuEventQuery)
SUCCEEDS(cuEventSynchronize)
SUCCEEDS(cuEventDestroy_v2)

#endif
