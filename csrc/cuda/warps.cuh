// Every kernel is a grid-stride loop over independent items, one warp per item, with no shared memory.
// With at most a dozen pairs per class, reading the weights dominates, and tiles would be mostly padding.
#pragma once

#include "common/lazy_sgd.h"
#include "common/number_formats.h"
#include "cuda/kernels.h"

namespace pda::cuda {

constexpr int kWarpSize = 32;
constexpr int kBlockSize = 128;
// Resident blocks per multiprocessor. They allow 80 and 128 registers per thread, which avoids spills.
constexpr int kPassBlocks = 6;
constexpr int kUpdateBlocks = 4;
constexpr int kBlocksPerMultiprocessor = 12;  // Grid size: a whole number of waves for both.

__device__ inline int get_lane() { return threadIdx.x % kWarpSize; }

// The grid is sized for the device, not the work, so no axis can overflow.
template <class Body>
__device__ void for_each_item(int64_t items, Body body) {
  constexpr int64_t kWarps = kBlockSize / kWarpSize;
  for (int64_t item = blockIdx.x * kWarps + threadIdx.x / kWarpSize; item < items;
       item += gridDim.x * kWarps) {
    body(item);
  }
}

__device__ inline float sum_over_warp(float value) {
  for (int distance = kWarpSize / 2; distance > 0; distance /= 2)
    value += __shfl_xor_sync(~0u, value, distance);
  return value;
}

__device__ inline int64_t count_pairs(const Pairs& pairs) {
  return pairs.offsets[pairs.classes] - pairs.offsets[0];
}

// Items are numbered by pair, not by class, so that idle classes cost nothing. The whole warp must call
// this: each lane tests one offset, so a search of 1,024 classes needs two dependent loads.
__device__ inline int64_t find_class(const Pairs& pairs, int64_t slot) {
  const int64_t pair = pairs.offsets[0] + slot;
  int64_t class_index = 0;
  for (int64_t stride = pairs.classes; stride > 1;) {
    stride = (stride + kWarpSize - 1) / kWarpSize;
    const int64_t candidate = class_index + get_lane() * stride;
    class_index +=
        (__popc(__ballot_sync(~0u, candidate < pairs.classes && pairs.offsets[candidate] <= pair)) - 1) *
        stride;
  }
  return class_index;
}

__device__ inline int32_t get_row(const Pass& pass, int64_t slot) {
  return pass.pairs.rows[pass.pairs.offsets[0] + slot];
}

__device__ inline float* get_factor_row(const Pass& pass, int64_t slot) {
  return static_cast<float*>(pass.factors.matrix) + slot * pass.factors.row_stride;
}

// `Width` elements, moved by one instruction.
template <class T, int Width>
struct alignas(sizeof(T) * Width) Pack {
  T values[Width];
};

template <int Width, class T>
__device__ Pack<float, Width> load_pack(const T* src) {
  const Pack<T, Width> stored = *reinterpret_cast<const Pack<T, Width>*>(src);
  Pack<float, Width> pack;
  for (int i = 0; i < Width; ++i) pack.values[i] = widen(stored.values[i]);
  return pack;
}

template <int Width, class T>
__device__ void store_pack(T* dst, const Pack<float, Width>& pack) {
  Pack<T, Width> stored;
  for (int i = 0; i < Width; ++i) narrow(pack.values[i], stored.values[i]);
  *reinterpret_cast<Pack<T, Width>*>(dst) = stored;
}

// A layer, with its index and the previous layer's columns in the factor matrix.
struct LayerArgs : Layer {
  int index;
  bool is_head;
  int64_t previous_activations;
  int64_t previous_preactivation_grads;
  const double* pending;

  LayerArgs(const Discriminators& discriminators, int layer_index)
      : Layer(discriminators.layers[layer_index]),
        index(layer_index),
        is_head(layer_index + 1 == discriminators.depth),
        previous_activations(layer_index ? discriminators.layers[layer_index - 1].activations : 0),
        previous_preactivation_grads(layer_index ? discriminators.layers[layer_index - 1].preactivation_grads
                                                 : 0),
        pending(discriminators.pending) {}

  __device__ const float* get_input(const Pass& pass, int64_t slot) const {
    if (index > 0) return get_factor_row(pass, slot) + previous_activations;
    return static_cast<const float*>(pass.batch.features) + get_row(pass, slot) * in;
  }

  __device__ float get_preactivation_grad(const Pass& pass, int64_t slot, int64_t unit) const {
    return is_head ? 1.0f : get_factor_row(pass, slot)[preactivation_grads + unit];
  }
};

// Reads a class's current parameters.
template <class T>
struct ParameterReader {
  const LayerArgs& layer;
  int64_t class_index;
  PendingBlend blend;

  __device__ ParameterReader(const LayerArgs& layer, int64_t class_index)
      : layer(layer), class_index(class_index), blend(get_pending_blend(layer.pending, class_index)) {}

  template <int Width>
  __device__ Pack<float, Width> load_weights(int64_t unit, int64_t column) const {
    return load_current<Width>(layer.weight, layer.weight_momentum,
                               (class_index * layer.out + unit) * layer.in + column);
  }

  __device__ float load_bias(int64_t unit) const {
    return load_current<1>(layer.bias, layer.bias_momentum, class_index * layer.out + unit).values[0];
  }

  template <int Width>
  __device__ Pack<float, Width> load_current(const void* stored, const void* momentum, int64_t index) const {
    Pack<float, Width> pack = load_pack<Width>(static_cast<const T*>(stored) + index);
    Pack<float, Width> momentum_pack = {};
    if (momentum && blend.momentum_factor != 0.0f)
      momentum_pack = load_pack<Width>(static_cast<const T*>(momentum) + index);
    for (int i = 0; i < Width; ++i)
      pack.values[i] = blend.weight_factor * pack.values[i] + blend.momentum_factor * momentum_pack.values[i];
    return pack;
  }
};

}  // namespace pda::cuda
