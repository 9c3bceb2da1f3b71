// A stub of libcuda.so.1. It runs no kernels, and can log each launch's configuration and parameters.
#include <stdint.h>
#include <string.h>

#include "cuda.h"

enum { kMaxFunctions = 4096, kMaxParameters = 64, kLogWords = 1 << 16 };

static uint8_t parameter_bytes[kMaxFunctions][kMaxParameters];  // Each list ends with a zero.
static uintptr_t function_count;
static _Thread_local CUcontext current_context;

int logging;
size_t log_size;
uint64_t log_words[kLogWords];

void declare_parameters(uintptr_t function, const char* sizes) {
  strcpy((char*)parameter_bytes[function], sizes);
}

static void log_word(uint64_t word) {
  if (log_size < kLogWords) log_words[log_size++] = word;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void** extra) {
  if (!current_context) return CUDA_ERROR_INVALID_CONTEXT;
  if (!logging) return CUDA_SUCCESS;
  const uint64_t header[] = {(uintptr_t)function,    (uintptr_t)current_context, (uintptr_t)config->hStream,
                             config->gridDimX,       config->gridDimY,           config->gridDimZ,
                             config->blockDimX,      config->blockDimY,          config->blockDimZ,
                             config->sharedMemBytes, config->numAttrs,           (uintptr_t)extra};
  for (size_t i = 0; i < sizeof header / sizeof *header; ++i) log_word(header[i]);
  for (const uint8_t* size = parameter_bytes[(uintptr_t)function]; *size; ++size) {
    uint64_t word = 0;
    memcpy(&word, *parameters++, *size);
    log_word(word);
  }
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) { return *context = current_context, CUDA_SUCCESS; }
CUresult cuCtxSetCurrent(CUcontext context) { return current_context = context, CUDA_SUCCESS; }
CUresult cuDeviceGet(CUdevice* device, int index) { return *device = index, CUDA_SUCCESS; }
CUresult cuModuleLoadData(CUmodule* module, const void* image) { return *module = (CUmodule)1, CUDA_SUCCESS; }

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  return *context = (CUcontext)(uintptr_t)(device + 1), CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char* name) {
  if (function_count + 1 == kMaxFunctions) return CUDA_ERROR_OUT_OF_MEMORY;
  return *function = (CUfunction)++function_count, CUDA_SUCCESS;
}

// An H100's shared memory is large enough for every limit that Triton asks about.
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice device) {
  return *value = 227 * 1024, CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction function) {
  return *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0, CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  return *(CUdeviceptr*)value = pointer, CUDA_SUCCESS;
}

// Triton's module must find these. Their real signatures do not matter, as they touch no argument.
#define SUCCEEDS(name)                  \
  int stub_##name(void) __asm__(#name); \
  int stub_##name(void) { return CUDA_SUCCESS; }

SUCCEEDS(cuInit)
SUCCEEDS(cuDriverGetVersion)
SUCCEEDS(cuGetErrorString)
SUCCEEDS(cuCtxGetDevice)
SUCCEEDS(cuCtxGetLimit)
SUCCEEDS(cuCtxSetLimit)
SUCCEEDS(cuFuncSetAttribute)
SUCCEEDS(cuFuncSetCacheConfig)
SUCCEEDS(cuModuleUnload)
