#include <cuda_runtime.h>

#include <algorithm>
#include <type_traits>

#include "cuda/few_row_pass.cuh"
#include "cuda/lazy_update.cuh"

namespace pda::cuda {
namespace {

class Launcher {
 public:
  explicit Launcher(const LaunchContext& context) : stream(reinterpret_cast<cudaStream_t>(context.stream)) {
    status = cudaSetDevice(context.device);
    if (status == cudaSuccess) {
      status = cudaDeviceGetAttribute(&multiprocessor_count, cudaDevAttrMultiProcessorCount, context.device);
    }
  }

  template <class... Parameters, class... Arguments>
  void operator()(void (*kernel)(Parameters...), int64_t max_items, Arguments... arguments) {
    if (status != cudaSuccess || max_items == 0) return;
    constexpr int64_t kWarps = kBlockSize / kWarpSize;
    cudaLaunchConfig_t config = {};
    config.gridDim.x = static_cast<unsigned>(std::min(
        (max_items + kWarps - 1) / kWarps, int64_t{multiprocessor_count} * kBlocksPerMultiprocessor));
    config.blockDim.x = kBlockSize;
    config.gridDim.y = config.gridDim.z = config.blockDim.y = config.blockDim.z = 1;
    config.stream = stream;
    status = cudaLaunchKernelEx(&config, kernel, arguments...);
  }

  const char* get_error() const { return status == cudaSuccess ? nullptr : cudaGetErrorString(status); }

 private:
  cudaStream_t stream;
  cudaError_t status;
  int multiprocessor_count = 0;
};

// Calls body(layer, parameter type, pack width). The width is 4 if every row is aligned for it.
template <class Body>
void dispatch_layer(const Discriminators& discriminators, const Pass& pass, int layer_index, Body body) {
  const LayerArgs layer(discriminators, layer_index);
  const auto is_aligned = [](const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; };
  const bool is_vectorized = layer.in % 4 == 0 && is_aligned(layer.weight) &&
                             is_aligned(layer.weight_momentum) &&
                             is_aligned(layer_index ? pass.factors.matrix : pass.batch.features);
  dispatch_dtype(discriminators.dtype, [&](auto type) {
    if (is_vectorized) return body(layer, type, std::integral_constant<int, 4>{});
    body(layer, type, std::integral_constant<int, 1>{});
  });
}

}  // namespace

bool supports_device(int device) {
  cudaFuncAttributes attributes;
  return cudaSetDevice(device) == cudaSuccess &&
         cudaFuncGetAttributes(&attributes, advance_pending_maps) == cudaSuccess;
}

const char* run_pass(const LaunchContext& context, const Discriminators& discriminators, const Pass& pass) {
  Launcher launch(context);
  for (int layer_index = 0; layer_index < discriminators.depth; ++layer_index) {
    dispatch_layer(discriminators, pass, layer_index, [&](const LayerArgs& layer, auto type, auto width) {
      using T = decltype(type);
      constexpr int kWidth = decltype(width)::value;
      launch(layer.is_head ? score_pairs<T, kWidth> : forward_hidden<T, kWidth>, context.capacity * layer.out,
             layer, pass);
    });
  }
  const int lowest = pass.feature_grad ? 0 : 1;
  for (int layer_index = std::max(discriminators.depth - 2, 0);
       pass.need_preactivation_grads && layer_index >= lowest; --layer_index) {
    dispatch_layer(discriminators, pass, layer_index, [&](const LayerArgs& layer, auto type, auto width) {
      constexpr int kWidth = decltype(width)::value;
      const int64_t items = context.capacity * count_unit_blocks(layer) * count_column_tiles<kWidth>(layer);
      launch(backward_layer<decltype(type), kWidth>, items, layer, pass);
    });
  }
  return launch.get_error();
}

const char* apply_update(const LaunchContext& context, const Discriminators& discriminators, const Pass& pass,
                         const Step* step, bool every_class) {
  Launcher launch(context);
  const int64_t classes = pass.pairs.classes;
  const int64_t owners = every_class ? classes : context.capacity;
  for (int layer_index = 0; layer_index < discriminators.depth; ++layer_index) {
    dispatch_layer(discriminators, pass, layer_index, [&](const LayerArgs& layer, auto type, auto width) {
      launch(update_layer<decltype(type), decltype(width)::value>, owners * layer.out, layer, pass, step,
             every_class);
    });
  }
  launch(advance_pending_maps, (classes + kWarpSize - 1) / kWarpSize, pass.pairs, discriminators.pending,
         step, every_class);
  return launch.get_error();
}

}  // namespace pda::cuda
