// The CUDA kernels' launchers. They are asynchronous: they only enqueue work on the stream.
#pragma once

#include "common/kernel_args.h"
#include "common/lazy_sgd.h"

namespace pda::cuda {

struct LaunchContext {
  int device;
  uintptr_t stream;
  int64_t capacity;  // The maximum number of pairs. The actual count stays on the device.
};

// Returns whether the driver can load these kernels for `device`.
bool supports_device(int device);

// Features and factors are float32. Each function returns null, or CUDA's error string.
const char* run_pass(const LaunchContext& context, const Discriminators& discriminators, const Pass& pass);
const char* apply_update(const LaunchContext& context, const Discriminators& discriminators, const Pass& pass,
                         const Step* step, bool every_class);

}  // namespace pda::cuda
