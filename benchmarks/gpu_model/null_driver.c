/* A libcuda that does nothing, so that Triton's real launcher can be timed and watched without a GPU. */
#include <stdint.h>

void (*on_launch)(void *config, void **parameters);

int cuLaunchKernelEx(void *config, void *function, void **parameters, void **extra) {
  if (on_launch) on_launch(config, parameters);
  return 0;
}

int cuGetErrorString(int error, const char **text) { *text = "null driver"; return 0; }
int cuCtxGetCurrent(void **context) { *context = (void *)1; return 0; }
int cuCtxSetCurrent(void *context) { return 0; }
int cuDeviceGet(int *device, int index) { *device = 0; return 0; }
int cuDevicePrimaryCtxRetain(void **context, int device) { return 0; }
int cuFuncSetAttribute(void *function, int attribute, int value) { return 0; }

/* The launcher asks for a tensor's device address. Any host pointer passes. */
int cuPointerGetAttribute(uint64_t *out, int attribute, uint64_t pointer) { *out = pointer; return 0; }

/* Triton 3.8 keeps its launcher in a module that also links these. */
#define UNUSED(name) int name(void) { return 1; }
UNUSED(cuCtxGetDevice) UNUSED(cuCtxGetLimit) UNUSED(cuCtxSetLimit) UNUSED(cuDeviceGetAttribute)
UNUSED(cuDriverGetVersion) UNUSED(cuFuncGetAttribute) UNUSED(cuFuncSetCacheConfig) UNUSED(cuModuleGetFunction)
UNUSED(cuModuleLoadData) UNUSED(cuModuleUnload)
