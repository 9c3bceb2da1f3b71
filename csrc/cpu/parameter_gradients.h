// Computes each layer's gradient from the factors, and passes it to a sink while it is still in cache.
#pragma once

#include "cpu/gradient_sinks.h"
#include "cpu/linear_group.h"

namespace pda::PDA_ISA {

// The gradient of rows `units` of `weights`: the sum over pairs of logit_grad * grads^T * workspace.inputs.
struct OuterProduct {
  WeightView weights;
  Range units;
  Block grads;               // The preactivation_grads or, if `is_bit_mask`, rows of 32-bit words.
  const float* logit_grads;  // Null for ones.
  bool is_bit_mask = false;

  int64_t unit_count() const { return units.end - units.begin; }
  int64_t get_class(int64_t unit) const { return weights.first_class + unit * weights.row_per_class; }
  int get_layer_index() const { return static_cast<int>(weights.layer - weights.discriminators->layers); }
  float get_logit_grad(int64_t pair) const { return logit_grads ? logit_grads[pair] : 1.0f; }

  Span get_weight_span(int64_t unit, Range columns) const {
    const int64_t index = (weights.first_row() + unit) * weights.in() + columns.begin;
    return {get_layer_index(), false, get_class(unit), index, columns.end - columns.begin};
  }

  Span get_bias_span(int64_t unit, int64_t count) const {
    return {get_layer_index(), true, get_class(unit), weights.first_row() + unit, count};
  }
};

// Pairs are multiplied in panels of equal height.
PDA_SHARED int64_t get_panel_height(const OuterProduct& product) {
  return split_evenly(max(product.grads.count, 1), kSparseDepth);
}

// workspace.masks[panel * kUnitBlock + unit] marks the panel's pairs that have a nonzero gradient at that
// unit. workspace.bias gets the bias gradient, since that reads the same values.
template <bool IsBitMask>
static void mark_pairs_and_sum_bias(const OuterProduct& product, Workspace& workspace) {
  const Block grads = product.grads;
  const int64_t unit_count = product.unit_count();
  const int64_t height = get_panel_height(product);
  memset(workspace.bias, 0, pad_to_line(unit_count) * sizeof(float));
  uint64_t* masks = workspace.masks;
  for (int64_t first = 0; first < max(grads.count, 1); first += height, masks += kUnitBlock) {
    const int64_t end = min(first + height, grads.count);
    for (int64_t i = 0; i < unit_count; i += kLanes) {
      const int64_t unit = product.units.begin + i;
      Words halves[2] = {};
      Vec bias[2] = {};
      PDA_UNROLL for (int half = 0; half < 2; ++half) {
        Words bit = Words{} + 1u;
        for (int64_t p = first + 32 * half; p < min(first + 32 * half + 32, end); ++p, bit += bit) {
          if constexpr (IsBitMask) {
            const Ints is_active = from_bitmask(load_as<uint32_t>(grads[p] + unit / 32) >> unit % 32);
            halves[half] |= (Words)is_active & bit;
            bias[half] += (Vec)(is_active & (Ints)(product.logit_grads[p] - Vec{}));
          } else {
            const Vec grad = load(grads[p] + unit);
            halves[half] |= (Words)(grad != 0.0f) & bit;
            bias[half] += product.get_logit_grad(p) * grad;
          }
        }
      }
      store(workspace.bias + i, load(workspace.bias + i) + (bias[0] + bias[1]));
      for (int lane = 0; lane < kLanes; ++lane)
        masks[i + lane] = halves[0][lane] | uint64_t{halves[1][lane]} << 32;
    }
  }
}

// Packs logit_grad * input for `pairs`, as panels of [pairs, kSparseWidth] side by side.
static void pack_inputs(const OuterProduct& product, Range pairs, Range columns, Workspace& workspace) {
  const int64_t height = pairs.end - pairs.begin;
  for (int64_t p = 0; p < height; ++p) {
    const float* const src = workspace.inputs[pairs.begin + p];
    const float logit_grad = product.get_logit_grad(pairs.begin + p);
    float* dst = workspace.panel + p * kSparseWidth;
    int64_t column = columns.begin;
    for (; column + kSparseWidth <= columns.end; column += kSparseWidth, dst += height * kSparseWidth) {
      PDA_UNROLL for (int i = 0; i < kSparseWidth; i += kLanes)
          store(dst + i, logit_grad * load(src + column + i));
    }
    if (column < columns.end) copy_padded(dst, src + column, columns.end - column, logit_grad);
  }
}

PDA_SHARED SparseRow get_sparse_row(const OuterProduct& product, int64_t first_pair, int64_t unit,
                                    uint64_t mask) {
  static constexpr float kOne = 1.0f;
  if (product.is_bit_mask) return {mask, &kOne, 0};
  return {mask, product.grads[first_pair] + unit, product.grads.row_stride};
}

// Passes a finished row to the sink. With a bit mask, `values` is G = (mask * logit_grads)^T inputs. The
// weights' gradient is then head * G, and G . weights contributes to the gradient of the head.
template <class Sink>
PDA_SHARED void finish_row(const OuterProduct& product, int64_t unit, Range columns, float* values,
                           int64_t prefetch_distance, Sink& sink, Workspace& workspace) {
  if (product.is_bit_mask) {
    const int64_t width = columns.end - columns.begin;
    if (unit + prefetch_distance < product.units.end) {
      const WeightView& weights = product.weights;
      const int64_t index = (unit + prefetch_distance) * weights.in() + columns.begin;
      prefetch_bytes(weights.get_weight_data() + index * weights.element_bytes(),
                     width * weights.element_bytes());
    }
    pack_rows(product.weights, unit, 1, columns, workspace.weight_row);
    workspace.head_grad[unit - product.units.begin] += dot(workspace.weight_row, values, width);
    copy_padded(values, values, width, workspace.head[unit]);
  }
  Span span = product.get_weight_span(unit, columns);
  const int64_t ahead = unit + prefetch_distance;
  if (ahead < product.units.end && sink.accepts_class(product.get_class(ahead))) {
    span.prefetch_offset = prefetch_distance * product.weights.in();
  }
  sink.consume(span, values);
}

// For at most one panel of pairs. Wide strips then fit in L1, and are written in long contiguous runs.
template <class Sink>
static void multiply_one_panel(const OuterProduct& product, Sink& sink, Workspace& workspace) {
  const Range units = product.units;
  const int64_t in = product.weights.in();
  const int64_t height = product.grads.count;
  const int64_t strip = min(split_evenly(in, kPanelFloats / max(height, 1), kSparseWidth), pad_to_line(in));
  const int64_t prefetch_distance = ceil_div(kPrefetchFloats, strip);
  // Unaligned rows are read back shifted, which stalls until they have left the store queue.
  const int64_t batch = in % 32 ? max(kStagedFloats / strip, 1) : 1;
  for (int64_t column = 0; column < in; column += strip) {
    const Range columns{column, min(column + strip, in)};
    const int64_t full_width = (columns.end - column) / kSparseWidth * kSparseWidth;
    const int64_t tail_vectors = ceil_div(columns.end - column - full_width, kLanes);
    pack_inputs(product, {0, height}, columns, workspace);
    for (int64_t begin = units.begin; begin < units.end; begin += batch) {
      const int64_t end = min(begin + batch, units.end);
      for (int64_t unit = begin; unit < end; ++unit) {
        if (!sink.accepts_class(product.get_class(unit))) continue;
        const SparseRow row = get_sparse_row(product, 0, unit, workspace.masks[unit - units.begin]);
        float* const dst = workspace.row + (unit - begin) * strip;
        const float* const panel = workspace.panel;
        for (int64_t i = 0; i < full_width; i += kSparseWidth) {
          accumulate_rows<kSparseVectors>(row, panel + i * height, 1.0f, nullptr, dst + i);
        }
        if (tail_vectors == 0) continue;
        dispatch_constant<kSparseVectors>(tail_vectors, [&](auto vectors) {
          accumulate_rows<decltype(vectors)::value>(row, panel + full_width * height, 1.0f, nullptr,
                                                    dst + full_width);
        });
      }
      for (int64_t unit = begin; unit < end; ++unit) {
        if (!sink.accepts_class(product.get_class(unit))) continue;
        finish_row(product, unit, columns, workspace.row + (unit - begin) * strip, prefetch_distance, sink,
                   workspace);
      }
    }
  }
}

// Sums `columns` of the gradient over several panels of pairs, into rows of workspace.sums.
static void sum_panels(const OuterProduct& product, Range columns, int64_t stride, Workspace& workspace) {
  const int64_t pair_count = product.grads.count;
  const int64_t unit_count = product.unit_count();
  const int64_t height = get_panel_height(product);
  memset(workspace.sums, 0, unit_count * stride * sizeof(float));
  const uint64_t* masks = workspace.masks;
  for (int64_t first = 0; first < pair_count; first += height, masks += kUnitBlock) {
    const int64_t end = min(first + height, pair_count);
    SegmentPrefetcher prefetcher;
    for (int64_t p = end; p < min(end + height, pair_count); ++p) {
      prefetcher.segments[prefetcher.count++] = workspace.inputs[p] + columns.begin;
    }
    const int64_t width = columns.end - columns.begin;
    prefetcher.start(width * sizeof(float), unit_count * ceil_div(width, kSparseWidth));
    for (int64_t column = columns.begin; column < columns.end; column += kSparseWidth) {
      const Range strip{column, min(column + kSparseWidth, columns.end)};
      pack_inputs(product, {first, end}, strip, workspace);
      dispatch_constant<kSparseVectors>(ceil_div(strip.end - column, kLanes), [&](auto vectors) {
        const float* const panel = workspace.panel;
        float* dst = workspace.sums + (column - columns.begin);
        for (int64_t i = 0; i < unit_count; ++i, dst += stride) {
          prefetcher.advance();
          if (!masks[i]) continue;
          const SparseRow row = get_sparse_row(product, first, product.units.begin + i, masks[i]);
          accumulate_rows<decltype(vectors)::value>(row, panel, 1.0f, dst, dst);
        }
      });
    }
  }
}

template <class Sink>
static void multiply_several_panels(const OuterProduct& product, Sink& sink, Workspace& workspace) {
  const int64_t in = product.weights.in();
  const int64_t strip = split_evenly(in, kPartialSumFloats / product.unit_count(), kSparseWidth);
  const int64_t stride = min(strip, pad_to_line(in)) | 16;
  for (int64_t column = 0; column < in; column += strip) {
    const Range columns{column, min(column + strip, in)};
    sum_panels(product, columns, stride, workspace);
    for (int64_t i = 0; i < product.unit_count(); ++i) {
      const int64_t unit = product.units.begin + i;
      if (!sink.accepts_class(product.get_class(unit))) continue;
      finish_row(product, unit, columns, workspace.sums + i * stride, ceil_div(kPrefetchFloats, strip), sink,
                 workspace);
    }
  }
}

template <class Sink>
static void compute_unit_block(const OuterProduct& product, Sink& sink, Workspace& workspace) {
  const Range units = product.units;
  if (product.is_bit_mask) {
    mark_pairs_and_sum_bias<true>(product, workspace);
    unpack_bias(product.weights, workspace.weight_row);
    for (int64_t i = 0; i < product.unit_count(); ++i) {
      workspace.head_grad[i] = workspace.weight_row[units.begin + i] * workspace.bias[i];
      workspace.bias[i] *= workspace.head[units.begin + i];
    }
  } else {
    mark_pairs_and_sum_bias<false>(product, workspace);
  }
  const int64_t class_units = product.weights.row_per_class ? 1 : product.unit_count();
  for (int64_t unit = units.begin; unit < units.end; unit += class_units) {
    if (sink.accepts_class(product.get_class(unit))) {
      sink.consume(product.get_bias_span(unit, class_units), workspace.bias + unit - units.begin);
    }
  }
  if (product.grads.count <= kSparseDepth) {
    multiply_one_panel(product, sink, workspace);
  } else {
    multiply_several_panels(product, sink, workspace);
  }
}

// workspace.head_grad = the sum over pairs of logit_grad * activations[units].
static void sum_activations(Block activations, Range units, const float* logit_grads, Workspace& workspace) {
  const int64_t unit_count = units.end - units.begin;
  float* const sums = workspace.head_grad;
  memset(sums, 0, pad_to_line(unit_count) * sizeof(float));
  // Partial sums over a panel of pairs keep the rounding error of a long sum small.
  for (int64_t first = 0; first < activations.count; first += kSparseDepth) {
    const int64_t end = min(first + kSparseDepth, activations.count);
    for (int64_t i = 0; i < unit_count; i += kSparseWidth) {
      dispatch_constant<kSparseVectors>(ceil_div(unit_count - i, kLanes), [&](auto vectors) {
        Vec partial[decltype(vectors)::value] = {};
        for (int64_t p = first; p < end; ++p) {
          const float* const row = activations[p] + units.begin + i;
          PDA_UNROLL for (int v = 0; v < decltype(vectors)::value; ++v) partial[v] +=
              logit_grads[p] * load(row + v * kLanes);
        }
        PDA_UNROLL for (int v = 0; v < decltype(vectors)::value; ++v) {
          store(sums + i + v * kLanes, load(sums + i + v * kLanes) + partial[v]);
        }
      });
    }
  }
}

// Calls body(units) for each block of the task's part of a layer's `unit_count` units.
template <class Body>
PDA_SHARED void for_each_unit_block(int64_t unit_count, const GradientTask& task, Body&& body) {
  const int64_t part_size = pad_to_line(ceil_div(unit_count, task.parts));
  const int64_t end = min(unit_count, (task.part + 1) * part_size);
  for (int64_t unit = task.part * part_size; unit < end; unit += kUnitBlock)
    body(Range{unit, min(unit + kUnitBlock, end)});
}

template <class Sink>
static void compute_class_gradient(const Discriminators& discriminators, const Pass& pass,
                                   const GradientTask& task, Sink& sink, Workspace& workspace) {
  const int64_t class_index = task.classes.begin;
  const int64_t* offsets = pass.pairs.offsets;
  const int64_t count = offsets[class_index + 1] - offsets[class_index];
  const int64_t first = offsets[class_index] - offsets[0];
  const int64_t row_stride = pass.factors.row_stride;
  const float* const logit_grads = pass.factors.logit_grads + first;
  const int32_t* const rows = pass.pairs.rows + offsets[class_index];
  const float* const features = static_cast<const float*>(pass.batch.features);
  const auto get_factors = [&](int64_t column) {
    // Without pairs, the factor matrix may be empty.
    return Block{
        count ? static_cast<float*>(pass.factors.matrix) + first * row_stride + column : workspace.row,
        row_stride, count};
  };
  const int head = discriminators.depth - 1;
  for (int l = 0; l < head; ++l) {
    const Layer& layer = discriminators.layers[l];
    const Block inputs = l ? get_factors(discriminators.layers[l - 1].activations) : Block{};
    for (int64_t i = 0; i < count; ++i) workspace.inputs[i] = l ? inputs[i] : features + rows[i] * layer.in;
    const bool is_last = l + 1 == head;
    // A class without pairs gets exact zeros, even if its weights are not finite.
    const bool is_bit_mask = is_last && discriminators.has_bit_mask && count > 0;
    if (is_bit_mask) {
      unpack_row({&discriminators, &layer + 1, class_index, 1, false}, 0, workspace.head);
      copy_padded(workspace.head, workspace.head, layer.out, pass.dropout.scale);
    }
    const WeightView weights{&discriminators, &layer, class_index, layer.out, false};
    const Block grads = get_factors(is_bit_mask ? layer.activations : layer.preactivation_grads);
    for_each_unit_block(layer.out, task, [&](Range units) {
      compute_unit_block({weights, units, grads, logit_grads, is_bit_mask}, sink, workspace);
      if (!is_last) return;
      const int64_t unit_count = units.end - units.begin;
      if (is_bit_mask) {
        scale_into(workspace.head_grad, workspace.head_grad, unit_count, pass.dropout.scale);
      } else {
        sum_activations(get_factors(layer.activations), units, logit_grads, workspace);
      }
      sink.consume({head, false, class_index, class_index * layer.out + units.begin, unit_count},
                   workspace.head_grad);
    });
  }
  if (task.part > 0) return;
  double total = 0.0;
  for (int64_t i = 0; i < count; ++i) total += logit_grads[i];
  const float bias_grad[kLanes] = {static_cast<float>(total)};
  sink.consume({head, true, class_index, class_index, 1}, bias_grad);
}

template <class Sink>
static void compute_gradient_task(const Discriminators& discriminators, const Pass& pass,
                                  const GradientTask& task, Sink& sink, Workspace& workspace) {
  if (discriminators.depth > 1) return compute_class_gradient(discriminators, pass, task, sink, workspace);
  PassTask all_pairs = {};
  all_pairs.pairs = {pass.pairs.offsets[task.classes.begin], pass.pairs.offsets[task.classes.end]};
  all_pairs.rows = {0, pass.batch.rows};
  const LinearGroup group(discriminators, pass, task.classes, all_pairs, workspace);
  group.fill_grid_with_logit_grads();
  for (int64_t slot = 0; slot < group.grid.count; ++slot) {
    workspace.inputs[slot] =
        static_cast<const float*>(pass.batch.features) + workspace.row_of_slot[slot] * group.weights.in();
  }
  compute_unit_block({group.weights, {0, group.weights.out}, group.grid, nullptr}, sink, workspace);
}

}  // namespace pda::PDA_ISA
