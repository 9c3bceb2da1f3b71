// Forms a row of the gradient in registers and applies it, with the class's pending steps, in one pass.
#pragma once

#include "cuda/warps.cuh"

namespace pda::cuda {

// A lane loads this many packs before its first store, to keep enough loads in flight.
template <class T>
constexpr int kPacks = 8 / sizeof(T);

// Updates `Count` packs of a row of `width` elements, starting at `column`, with a stride of one warp.
template <class T, int Width, int Count, class Gradient>
__device__ void update_packs(const Update& update, void* parameter, void* momentum, int64_t row,
                             int64_t width, int64_t column, Gradient accumulate_gradient) {
  T* weight_data = static_cast<T*>(parameter);
  T* momentum_data = static_cast<T*>(momentum);
  Pack<T, Width> weights[Count] = {};
  Pack<T, Width> momenta[Count] = {};
  Pack<float, Width> gradients[Count] = {};
  const auto for_each_pack = [&](auto body) {
#pragma unroll
    for (int p = 0; p < Count; ++p) {
      if (column + p * kWarpSize * Width < width) body(p, column + p * kWarpSize * Width);
    }
  };
  for_each_pack([&](int p, int64_t offset) {
    weights[p] = *reinterpret_cast<const Pack<T, Width>*>(weight_data + row * width + offset);
    if (momentum) momenta[p] = *reinterpret_cast<const Pack<T, Width>*>(momentum_data + row * width + offset);
  });
  accumulate_gradient(gradients, for_each_pack);
  for_each_pack([&](int p, int64_t offset) {
    Pack<float, Width> weight = load_pack<Width>(weights[p].values);
    Pack<float, Width> momentum_pack = load_pack<Width>(momenta[p].values);
    for (int i = 0; i < Width; ++i)
      apply_update(update, gradients[p].values[i], weight.values[i], momentum_pack.values[i]);
    store_pack(weight_data + row * width + offset, weight);
    if (momentum) store_pack(momentum_data + row * width + offset, momentum_pack);
  });
}

// An item is one unit of one owner. An owner is a class if `every_class`, otherwise a class's first pair.
template <class T, int Width>
__global__ void __launch_bounds__(kBlockSize, kUpdateBlocks)
    update_layer(LayerArgs layer, Pass pass, const Step* step, bool every_class) {
  const Pairs& pairs = pass.pairs;
  const int64_t owners = every_class ? pairs.classes : uses_gradient(*step) ? count_pairs(pairs) : 0;
  for_each_item(owners * layer.out, [&](int64_t item) {
    const int64_t owner = item / layer.out;
    const int64_t unit = item % layer.out;
    const int64_t class_index = every_class ? owner : find_class(pairs, owner);
    const int64_t row = class_index * layer.out + unit;
    const int64_t begin = pairs.offsets[class_index] - pairs.offsets[0];
    const int64_t end = pairs.offsets[class_index + 1] - pairs.offsets[0];
    if (!every_class && owner != begin) return;
    const Update update = round_step(compose_with_pending(*step, layer.pending + 4 * class_index));
    const auto get_coefficient = [&](int64_t slot) {
      return pass.factors.logit_grads[slot] * layer.get_preactivation_grad(pass, slot, unit);
    };
    const auto accumulate_weight_gradient = [&](Pack<float, Width>* gradients, auto for_each_pack) {
      for (int64_t slot = begin; slot < end; ++slot) {
        const float coefficient = get_coefficient(slot);
        const float* input = layer.get_input(pass, slot);
        if (coefficient == 0.0f) continue;
        for_each_pack([&](int p, int64_t offset) {
          const Pack<float, Width> pack = load_pack<Width>(input + offset);
          for (int i = 0; i < Width; ++i) gradients[p].values[i] += coefficient * pack.values[i];
        });
      }
    };
    const auto accumulate_bias_gradient = [&](Pack<float, 1>* gradient, auto) {
      for (int64_t slot = begin; slot < end; ++slot) gradient->values[0] += get_coefficient(slot);
    };
    for (int64_t column = get_lane() * Width; column < layer.in; column += kPacks<T> * kWarpSize * Width) {
      update_packs<T, Width, kPacks<T>>(update, layer.weight, layer.weight_momentum, row, layer.in, column,
                                        accumulate_weight_gradient);
    }
    if (get_lane() == 0)
      update_packs<T, 1, 1>(update, layer.bias, layer.bias_momentum, row, 1, 0, accumulate_bias_gradient);
  });
}

// An item is 32 consecutive classes, one per lane.
static __global__ void __launch_bounds__(kBlockSize, kUpdateBlocks)
    advance_pending_maps(Pairs pairs, double* pending, const Step* step, bool every_class) {
  for_each_item((pairs.classes + kWarpSize - 1) / kWarpSize, [&](int64_t item) {
    const int64_t class_index = item * kWarpSize + get_lane();
    if (class_index >= pairs.classes) return;
    const bool has_pairs = pairs.offsets[class_index] < pairs.offsets[class_index + 1];
    advance_pending(*step, every_class || (has_pairs && uses_gradient(*step)), pending + 4 * class_index);
  });
}

}  // namespace pda::cuda
