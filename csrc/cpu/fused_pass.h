// Forward, weighted BCE and backward to the features, a class at a time while its weights are in cache.
#pragma once

#include "common/hash.h"
#include "cpu/linear_group.h"
#include "cpu/loss_accumulator.h"

namespace pda::PDA_ISA {

// Cycles per FMA of a dense product, for is_masked_faster: the dense kernel's, and the sparse kernel's when
// ReLU zeroes half of its inputs.
constexpr float kDenseCycles = 0.58f;
constexpr float kSparseCycles = 0.42f;

// At most kPairBlock pairs of one class.
struct PairBlock {
  int64_t class_index;
  const int32_t* rows;
  int64_t count;
  float* factors;
};

class FusedPass {
 public:
  FusedPass(const Discriminators& discriminators, const Pass& pass, PackedFeatures packed_features,
            char* scratch)
      : discriminators(discriminators),
        pass(pass),
        packed_features(packed_features),
        last_hidden(discriminators.depth - 2),
        workspace(discriminators, pass.batch.rows, scratch) {}

  void run(PassTask& task) {
    if (task.feature_grad) {
      memset(task.feature_grad, 0, (task.rows.end - task.rows.begin) * task.grad_stride * sizeof(float));
    }
    const int64_t class_count = pass.pairs.classes;
    for (int64_t class_index = find_next_class(task, 0); class_index < class_count;) {
      int64_t end = class_index + 1;
      while (discriminators.depth == 1 && end < min(class_index + kLinearGroup, class_count) &&
             pass.pairs.offsets[end] < task.pairs.end) {
        ++end;
      }
      const int64_t next_class = find_next_class(task, end);
      if (discriminators.depth == 1) {
        run_linear(task, {class_index, end});
      } else {
        run_class(task, class_index, next_class);
      }
      class_index = next_class;
    }
    loss_stats.add_to(task.loss_stats);
  }

  void compute_logits(Range classes, Range rows, TypedBuffer out) {
    const int64_t count = rows.end - rows.begin;
    for (int64_t i = 0; i < count; ++i) workspace.row_of_slot[i] = static_cast<int32_t>(rows.begin + i);
    for (int64_t k = classes.begin; k < classes.end; ++k) {
      forward({k, workspace.row_of_slot, count, static_cast<float*>(pass.factors.matrix)}, k + 1);
      dispatch_dtype(out.dtype, [&](auto type) {
        auto* const column = static_cast<decltype(type)*>(out.data) + k;
        for (int64_t i = 0; i < count; ++i)
          narrow(workspace.logits[i], column[(rows.begin + i) * pass.pairs.classes]);
      });
    }
  }

 private:
  // Returns the first class from `class_index` on that has pairs in `task`.
  int64_t find_next_class(const PassTask& task, int64_t class_index) const {
    for (; class_index < pass.pairs.classes; ++class_index) {
      const Range pairs = get_task_pairs(pass, task, class_index);
      if (pairs.begin < pairs.end) break;
    }
    return class_index;
  }

  WeightView get_weights(int64_t class_index, int l) const {
    return {&discriminators, discriminators.layers + l, class_index, discriminators.layers[l].out, false};
  }

  Block get_factors(const PairBlock& block, int64_t column) const {
    return {block.factors + column, pass.factors.row_stride, block.count};
  }

  Block get_activations(const PairBlock& block, int l) const {
    if (discriminators.has_bit_mask && l == last_hidden) {
      return {workspace.last_activations, workspace.last_stride, block.count};
    }
    return get_factors(block, discriminators.layers[l].activations);
  }

  float* get_logit_grads(Range pairs) const {
    return pass.factors.logit_grads + (pairs.begin - pass.pairs.offsets[0]);
  }

  void run_class(const PassTask& task, int64_t class_index, int64_t next_class) {
    const Range class_pairs = get_task_pairs(pass, task, class_index);
    const int64_t block_size = split_evenly(class_pairs.end - class_pairs.begin, kPairBlock);
    for (int64_t first = class_pairs.begin; first < class_pairs.end; first += block_size) {
      const Range pairs{first, min(first + block_size, class_pairs.end)};
      const int64_t offset = (first - pass.pairs.offsets[0]) * pass.factors.row_stride;
      const PairBlock block{class_index, pass.pairs.rows + first, pairs.end - first,
                            static_cast<float*>(pass.factors.matrix) + offset};
      forward(block, next_class);
      compute_bce(pairs);
      if (pass.need_preactivation_grads) backward(task, block, get_logit_grads(pairs));
    }
  }

  // Writes the activations and workspace.logits, and leaves the output layer's weights in workspace.head.
  void forward(const PairBlock& block, int64_t next_class) {
    const WeightView head = get_weights(block.class_index, last_hidden + 1);
    head.create_prefetcher(0, 1).advance();
    for (int l = 0; l <= last_hidden; ++l) {
      const WeightView next =
          l == last_hidden ? get_weights(next_class, 0) : get_weights(block.class_index, l + 1);
      forward_hidden(block, l, next.first_class < pass.pairs.classes ? &next : nullptr);
    }
    const Block activations = get_activations(block, last_hidden);
    unpack_bias(head, workspace.bias);
    unpack_row(head, 0, workspace.head);
    for (int64_t i = 0; i < block.count; ++i) {
      workspace.logits[i] = workspace.bias[0] + dot(workspace.head, activations[i], head.in());
    }
  }

  void forward_hidden(const PairBlock& block, int l, const WeightView* next) {
    const WeightView weights = get_weights(block.class_index, l);
    const Block out = get_activations(block, l);
    unpack_bias(weights, workspace.bias);
    draw_dropout_masks(block, l);
    const float keep_rate = 1.0f / pass.dropout.scale;
    if (l == 0) {
      const bool is_masked = is_masked_faster(block.count, get_feature_words(), keep_rate, kDenseCycles);
      forward_first_layer(weights, next, block.rows, is_masked, out);
    } else if (const Block inputs = get_activations(block, l - 1);
               is_masked_faster(block.count, weights.in(), keep_rate, kSparseCycles * keep_rate)) {
      for (int64_t i = 0; i < block.count; ++i) workspace.inputs[i] = inputs[i];
      forward_masked<Float32Product>(weights, next, out, workspace);
    } else {
      forward_sparse(weights, next, inputs, out, workspace);
    }
    apply_activation(out, weights.out);
  }

  // Returns the number of 32-bit words in a row of the first layer's inputs.
  int64_t get_feature_words() const { return discriminators.layers[0].in / (packed_features ? 2 : 1); }

  void forward_first_layer(WeightView weights, const WeightView* next, const int32_t* rows, bool is_masked,
                           Block out) {
    const int64_t words = get_feature_words();
    const float* features =
        static_cast<const float*>(packed_features ? packed_features : pass.batch.features);
    for (int64_t i = 0; i < out.count; ++i) workspace.inputs[i] = features + rows[i] * words;
    if (!packed_features) {
      return (is_masked ? forward_masked<Float32Product> : forward_dense<Float32Product>)(weights, next, out,
                                                                                          workspace);
    }
    // Packing and tiling only move words, so they can treat the layer as float32 of half the width.
    Layer word_layer = *weights.layer;
    word_layer.in = words;
    const Discriminators word_discriminators{&word_layer, 1, Dtype::float32, nullptr, false};
    weights.discriminators = &word_discriminators;
    weights.layer = &word_layer;
    (is_masked ? forward_masked<BFloat16PairProduct> : forward_dense<BFloat16PairProduct>)(weights, next, out,
                                                                                           workspace);
  }

  // Fills workspace.row_masks with the units that dropout keeps.
  void draw_dropout_masks(const PairBlock& block, int l) {
    const uint32_t cutoff = pass.dropout.cutoff;
    const uint32_t class_key = cutoff ? derive_class_key(pass.dropout, l, block.class_index) : 0;
    const int64_t word_count = ceil_div(discriminators.layers[l].out, 32);
    for_each_vector(block.count, [&](int64_t i, int64_t lanes) {
      const Words rows = (Words)load(reinterpret_cast<const float*>(block.rows) + i, lanes);
      const Words keys = hash_combine(class_key, rows);
      for (int64_t word = 0; word < word_count; ++word) {
        const Words kept = compute_keep_mask(keys, static_cast<uint32_t>(word), cutoff);
        memcpy(workspace.get_row_masks(word) + i, &kept, sizeof kept);
      }
    });
  }

  // ReLU and dropout, in place. The comparison propagates NaN.
  void apply_activation(Block out, int64_t unit_count) const {
    const float scale = pass.dropout.scale;
    const int64_t mask_stride = workspace.row_mask_stride;
    for (int64_t row = 0; row < out.count; ++row) {
      float* const values = out[row];
      const uint32_t* const masks = workspace.row_masks + row;
      for (uint64_t i = 0; i < static_cast<uint64_t>(unit_count); i += kLanes) {
        const Vec value = load(values + i);
        const Ints is_active = from_bitmask(masks[i / 32 * mask_stride] >> i % 32) & ~(value <= 0.0f);
        store(values + i, (Vec)((Ints)(scale * value) & is_active));
      }
    }
  }

  // Computes logit_grads from workspace.logits, and accumulates loss_stats.
  void compute_bce(Range pairs) {
    const int64_t count = pairs.end - pairs.begin;
    const float* weights = pass.pairs.weights + pairs.begin;
    const float* logits = workspace.logits;
    const int32_t* rows = pass.pairs.rows + pairs.begin;
    const bool* is_source = pass.batch.is_source;
    float* logit_grads = get_logit_grads(pairs);
    float* signs = workspace.signs;
    for (int64_t i = 0; i < count; ++i) signs[i] = 2.0f * is_source[rows[i]] - 1.0f;
    for_each_vector(count, [&](int64_t i, int64_t lanes) {
      const Vec weight = load(weights + i, lanes);
      const auto bce =
          compute_weighted_bce<Vec, Words>(load(logits + i, lanes), load(signs + i, lanes), weight);
      store(logit_grads + i, bce.logit_grad, lanes);
      loss_stats.add(bce, weight);
    });
  }

  // Writes layer `l`'s preactivation_grads: `scale` * `src` where the unit was active, and zero elsewhere.
  void mask_gradients(const PairBlock& block, int l, Block src, float scale) const {
    const Block activations = get_activations(block, l);
    const Block grads = get_factors(block, discriminators.layers[l].preactivation_grads);
    const int64_t unit_count = discriminators.layers[l].out;
    for (int64_t row = 0; row < block.count; ++row) {
      for (int64_t i = 0; i < unit_count; i += kLanes) {
        store(grads[row] + i, load(activations[row] + i) > 0.0f ? scale * load(src[row] + i) : Vec{});
      }
    }
  }

  // Copies the last hidden layer's masks from workspace.masks into the factors, as 32-bit words.
  void store_bit_masks(const PairBlock& block) const {
    const Layer& layer = discriminators.layers[last_hidden];
    const Block bits = get_factors(block, layer.activations);
    for (int64_t word = 0; word < ceil_div(layer.out, 32); ++word) {
      const uint64_t* masks = workspace.masks + word / 2 * block.count;
      for (int64_t row = 0; row < block.count; ++row) {
        const uint32_t mask = static_cast<uint32_t>(masks[row] >> word % 2 * 32);
        memcpy(bits[row] + word, &mask, sizeof mask);
      }
    }
  }

  void backward(const PassTask& task, const PairBlock& block, const float* logit_grads) {
    const Layer* layers = discriminators.layers;
    // Where a unit of the last hidden layer is active, its gradient is the same for every pair.
    scale_into(workspace.head, workspace.head, layers[last_hidden].out, pass.dropout.scale);
    Block grads{workspace.head, 0, block.count};
    mark_nonzeros(get_activations(block, last_hidden), layers[last_hidden].out, workspace.masks);
    if (discriminators.has_bit_mask) {
      store_bit_masks(block);
    } else {
      mask_gradients(block, last_hidden, grads, 1.0f);
    }
    for (int l = last_hidden; l > 0; --l) {
      const Block input_grads = get_factors(block, layers[l - 1].preactivation_grads);
      for (int64_t i = 0; i < block.count; ++i) {
        workspace.outputs[i] = input_grads[i];
        memset(input_grads[i], 0, pad_to_line(layers[l].in) * sizeof(float));
      }
      backward_sparse(get_weights(block.class_index, l), grads, nullptr, workspace);
      mask_gradients(block, l - 1, input_grads, pass.dropout.scale);
      grads = input_grads;
      mark_nonzeros(grads, layers[l - 1].out, workspace.masks);
    }
    if (task.feature_grad) {
      backward_to_features(task, get_weights(block.class_index, 0), grads, block.rows, logit_grads);
    }
  }

  void backward_to_features(const PassTask& task, const WeightView& weights, Block grads, const int32_t* rows,
                            const float* scales) {
    for (int64_t i = 0; i < grads.count; ++i) {
      workspace.outputs[i] = task.feature_grad + (rows[i] - task.rows.begin) * task.grad_stride;
    }
    backward_sparse(weights, grads, scales, workspace);
  }

  void run_linear(const PassTask& task, Range classes) {
    const LinearGroup group(discriminators, pass, classes, task, workspace);
    const WeightView& weights = group.weights;
    const Block grid = group.grid;
    const int32_t* const slots = workspace.slot_of_row;
    unpack_bias(weights, workspace.bias);
    const int64_t padded_units = ceil_div(weights.out, kLanes) * kLanes;
    const float density = static_cast<float>(group.pair_count) / (grid.count * padded_units);
    const bool is_masked = is_masked_faster(grid.count, get_feature_words(), density, kDenseCycles);
    if (is_masked) {
      for (int64_t word = 0; word < ceil_div(weights.out, 32); ++word) {
        memset(workspace.get_row_masks(word), 0, grid.count * sizeof(uint32_t));
      }
      group.for_each_pair([slots, masks = workspace.row_masks, stride = workspace.row_mask_stride](
                              int64_t unit, int64_t, int32_t row) {
        masks[unit / 32 * stride + slots[row]] |= 1u << unit % 32;
      });
    }
    forward_first_layer(weights, nullptr, workspace.row_of_slot, is_masked, grid);
    float* const logits = workspace.logits;
    for (int64_t unit = 0; unit < weights.out; ++unit) {
      const Range pairs = group.unit_pairs[unit];
      const int32_t* const rows = pass.pairs.rows + pairs.begin;
      for (int64_t i = 0; i < pairs.end - pairs.begin; ++i) logits[i] = grid[slots[rows[i]]][unit];
      compute_bce(pairs);
    }
    if (!task.feature_grad) return;
    group.fill_grid_with_logit_grads();
    mark_nonzeros(grid, weights.out, workspace.masks);
    backward_to_features(task, weights, grid, workspace.row_of_slot, nullptr);
  }

  const Discriminators& discriminators;
  const Pass& pass;
  const PackedFeatures packed_features;
  const int last_hidden;
  Workspace workspace;
  LossAccumulator loss_stats;
};

}  // namespace pda::PDA_ISA
