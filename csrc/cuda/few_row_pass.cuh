// Forward, weighted BCE and backward for a sampled plan. The weights of an inactive unit are never read.
#pragma once

#include "common/bce.h"
#include "common/hash.h"
#include "cuda/warps.cuh"

namespace pda::cuda {

template <class T, int Width>
__device__ float compute_preactivation(const ParameterReader<T>& reader, int64_t unit, const float* input) {
  float sum = 0.0f;
#pragma unroll(8 / sizeof(T))
  for (int64_t column = get_lane() * Width; column < reader.layer.in; column += kWarpSize * Width) {
    const Pack<float, Width> weights = reader.template load_weights<Width>(unit, column);
    const Pack<float, Width> pack = load_pack<Width>(input + column);
    for (int i = 0; i < Width; ++i) sum += weights.values[i] * pack.values[i];
  }
  return sum_over_warp(sum) + reader.load_bias(unit);
}

// An item is a pair's unit.
template <class T, int Width>
__global__ void __launch_bounds__(kBlockSize, kPassBlocks) forward_hidden(LayerArgs layer, Pass pass) {
  for_each_item(count_pairs(pass.pairs) * layer.out, [&](int64_t item) {
    const int64_t slot = item / layer.out;
    const int64_t unit = item % layer.out;
    const int64_t class_index = find_class(pass.pairs, slot);
    const uint32_t key = derive_dropout_key(pass.dropout, layer.index, class_index, get_row(pass, slot));
    float value = 0.0f;
    if (compute_keep_mask(key, static_cast<uint32_t>(unit / 32), pass.dropout.cutoff) >> unit % 32 & 1) {
      value = compute_preactivation<T, Width>({layer, class_index}, unit, layer.get_input(pass, slot));
    }
    if (get_lane() > 0) return;
    get_factor_row(pass, slot)[layer.activations + unit] = value <= 0.0f ? 0.0f : value * pass.dropout.scale;
    get_factor_row(pass, slot)[layer.preactivation_grads + unit] = 0.0f;  // Backward adds to it.
  });
}

// An item is a pair: its logit, its BCE, and the preactivation_grads of the last hidden layer.
template <class T, int Width>
__global__ void __launch_bounds__(kBlockSize, kPassBlocks) score_pairs(LayerArgs head, Pass pass) {
  float sums[kPlannedWeight + 1] = {};
  for_each_item(count_pairs(pass.pairs), [&](int64_t slot) {
    const ParameterReader<T> reader(head, find_class(pass.pairs, slot));
    const float* input = head.get_input(pass, slot);
    const float weight = pass.pairs.weights[pass.pairs.offsets[0] + slot];
    const float sign = pass.batch.is_source[get_row(pass, slot)] ? 1.0f : -1.0f;
    const BceTerms<float> bce =
        compute_weighted_bce(compute_preactivation<T, Width>(reader, 0, input), sign, weight);
    if (get_lane() == 0) pass.factors.logit_grads[slot] = bce.logit_grad;
    sums[kLoss] += bce.loss;
    sums[kCorrectWeight] += bce.correct;
    sums[kPlannedWeight] += weight;
    for (int64_t unit = get_lane(); head.index > 0 && unit < head.in; unit += kWarpSize) {
      const float gradient = pass.dropout.scale * reader.template load_weights<1>(0, unit).values[0];
      get_factor_row(pass, slot)[head.previous_preactivation_grads + unit] =
          input[unit] > 0.0f ? gradient : 0.0f;
    }
  });
  if (get_lane() > 0 || sums[kPlannedWeight] == 0.0f) return;
  for (int entry = 0; entry <= kPlannedWeight; ++entry) atomicAdd(pass.loss_stats + entry, sums[entry]);
}

constexpr int64_t kUnitsPerItem = 32;

template <int Width>
__host__ __device__ int64_t count_column_tiles(const Layer& layer) {
  return (layer.in + kWarpSize * Width - 1) / (kWarpSize * Width);
}

__host__ __device__ inline int64_t count_unit_blocks(const Layer& layer) {
  return (layer.out + kUnitsPerItem - 1) / kUnitsPerItem;
}

// An item is one pair's block of units over one tile of inputs. It adds to the previous layer's
// preactivation gradients, or to the feature gradient.
template <class T, int Width>
__global__ void __launch_bounds__(kBlockSize, kPassBlocks) backward_layer(LayerArgs layer, Pass pass) {
  const int64_t tiles = count_column_tiles<Width>(layer);
  const int64_t unit_blocks = count_unit_blocks(layer);
  for_each_item(count_pairs(pass.pairs) * unit_blocks * tiles, [&](int64_t item) {
    const int64_t column = (item % tiles * kWarpSize + get_lane()) * Width;
    const int64_t slot = item / tiles / unit_blocks;
    const ParameterReader<T> reader(layer, find_class(pass.pairs, slot));
    if (column >= layer.in) return;
    const int64_t first = item / tiles % unit_blocks * kUnitsPerItem;
    const int64_t end = first + kUnitsPerItem < layer.out ? first + kUnitsPerItem : layer.out;
    Pack<float, Width> sums = {};
#pragma unroll 8
    for (int64_t unit = first; unit < end; ++unit) {
      const float gradient = layer.get_preactivation_grad(pass, slot, unit);
      Pack<float, Width> weights = {};
      if (gradient != 0.0f) weights = reader.template load_weights<Width>(unit, column);
      for (int i = 0; i < Width; ++i) sums.values[i] += gradient * weights.values[i];
    }
    for (int i = 0; i < Width; ++i) {
      if (layer.index == 0) {
        atomicAdd(pass.feature_grad + get_row(pass, slot) * layer.in + column + i,
                  pass.factors.logit_grads[slot] * sums.values[i]);
      } else if (layer.get_input(pass, slot)[column + i] > 0.0f) {
        atomicAdd(get_factor_row(pass, slot) + layer.previous_preactivation_grads + column + i,
                  pass.dropout.scale * sums.values[i]);
      }
    }
  });
}

}  // namespace pda::cuda
