// Replaces CUDA's header, so that the kernels' own source compiles and runs on the host.
// A warp's lanes are coroutines that yield at each shuffle. The kernels use no shared memory.
#pragma once

#include <ucontext.h>

#include <cstdint>
#include <functional>
#include <vector>

#define __global__
#define __device__
#define __host__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
};
inline dim3 threadIdx, blockIdx, gridDim;

using cudaStream_t = void*;
enum cudaError_t { cudaSuccess, cudaErrorInvalidConfiguration };
enum cudaDeviceAttr { cudaDevAttrMultiProcessorCount };

struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  cudaStream_t stream;
};

struct cudaFuncAttributes {};

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes*, Kernel) {
  return cudaSuccess;
}

inline cudaError_t cudaSetDevice(int) { return cudaSuccess; }
inline const char* cudaGetErrorString(cudaError_t) { return "invalid configuration, or a divergent shuffle"; }

// One multiprocessor, so that every warp loops over many items.
inline cudaError_t cudaDeviceGetAttribute(int* multiprocessor_count, cudaDeviceAttr, int) {
  *multiprocessor_count = 1;
  return cudaSuccess;
}

inline float atomicAdd(float* total, float value) { return (*total += value) - value; }

namespace emulation {

constexpr int kLanes = 32;
inline ucontext_t scheduler, lanes[kLanes];
inline float sent_values[kLanes], received_values[kLanes];
inline int finished_lanes;
inline std::function<void()> kernel;

// False unless all lanes reach the same shuffles, as a full mask requires.
inline bool run_warp(unsigned first_thread) {
  static std::vector<char> stacks(kLanes << 17);
  for (int lane = 0; lane < kLanes; ++lane) {
    getcontext(&lanes[lane]);
    lanes[lane].uc_stack.ss_sp = &stacks[lane << 17];
    lanes[lane].uc_stack.ss_size = 1 << 17;
    lanes[lane].uc_link = &scheduler;
    makecontext(&lanes[lane], +[] { kernel(), ++finished_lanes; }, 0);
  }
  for (finished_lanes = 0; finished_lanes == 0;) {
    for (int lane = 0; lane < kLanes; ++lane) {
      threadIdx.x = first_thread + lane;
      swapcontext(&scheduler, &lanes[lane]);
    }
    for (int lane = 0; lane < kLanes; ++lane) received_values[lane] = sent_values[lane];
  }
  return finished_lanes == kLanes;
}

}  // namespace emulation

inline float __shfl_xor_sync(unsigned, float value, int distance) {
  const int lane = threadIdx.x % emulation::kLanes;
  emulation::sent_values[lane] = value;
  swapcontext(&emulation::lanes[lane], &emulation::scheduler);
  return emulation::received_values[lane ^ distance];
}

inline unsigned __ballot_sync(unsigned mask, bool vote) {
  __shfl_xor_sync(mask, vote, 0);
  unsigned votes = 0;
  for (int lane = 0; lane < emulation::kLanes; ++lane)
    votes |= (emulation::received_values[lane] ? 1u : 0u) << lane;
  return votes;
}

inline int __popc(unsigned bits) { return __builtin_popcount(bits); }

template <class... Parameters, class... Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Parameters...),
                               Arguments... arguments) {
  gridDim = config->gridDim;
  if (gridDim.x == 0 || gridDim.y * gridDim.z != 1) return cudaErrorInvalidConfiguration;
  emulation::kernel = [=] { kernel(arguments...); };
  for (blockIdx.x = 0; blockIdx.x < gridDim.x; ++blockIdx.x) {
    for (unsigned thread = 0; thread < config->blockDim.x; thread += emulation::kLanes) {
      if (!emulation::run_warp(thread)) return cudaErrorInvalidConfiguration;
    }
  }
  return cudaSuccess;
}
