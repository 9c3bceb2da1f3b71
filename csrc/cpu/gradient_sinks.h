// Consumers of gradient values: they store them, sum their squares, or apply them to the parameters.
#pragma once

#include "cpu/simd.h"

namespace pda::PDA_ISA {

// `count` elements of a layer's weight or bias, from element `index` of the stacked tensor on.
struct Span {
  int layer;
  bool is_bias;
  int64_t class_index, index, count;
  // Offset of an upcoming span, in elements. Spans are too scattered for the hardware prefetcher.
  int64_t prefetch_offset = 0;
};

template <class T>
struct StoreSink {
  const Layer* gradients;
  float scale;
  bool bypass_cache;

  bool accepts_class(int64_t) const { return true; }

  void consume(const Span& span, const float* values) const {
    const Layer& layer = gradients[span.layer];
    T* const dst = static_cast<T*>(span.is_bias ? layer.bias : layer.weight) + span.index;
    constexpr int64_t kLine = 64 / sizeof(T);
    const float factor = scale;
    const int64_t count = span.count;
    int64_t done = 0;
    if (bypass_cache) {
      // A line that is written only in part has to be read first.
      const T* const later_end = dst + span.prefetch_offset + count;
      if (reinterpret_cast<uintptr_t>(later_end) % 64) __builtin_prefetch(later_end, 1);
      done = min(count, -reinterpret_cast<uintptr_t>(dst) % 64 / sizeof(T));
      scale_into(dst, values, done, factor);
      for (; done + kLine <= count; done += kLine) {
        PDA_UNROLL for (int i = 0; i < kLine; i += kLanes)
            stream(dst + done + i, factor * load(values + done + i));
      }
    }
    scale_into(dst + done, values + done, count - done, factor);
  }
};

struct SquareSumSink {
  const int64_t* offsets;
  double* totals;
  int depth;

  bool accepts_class(int64_t class_index) const { return offsets[class_index] < offsets[class_index + 1]; }

  void consume(const Span& span, const float* values) {
    Vec squares = {};
    for_each_vector(span.count, [&](int64_t i, int64_t lanes) {
      const Vec value = load(values + i, lanes);
      squares += value * value;
    });
    totals[span.is_bias * depth + span.layer] += sum_lanes(squares);
  }
};

template <class T>
struct UpdateSink {
  const Sink& request;
  const int64_t* offsets;
  const Discriminators& discriminators;
  int64_t current_class = -1;
  Update current_update = {};

  bool accepts_class(int64_t class_index) const {
    return request.every_class || offsets[class_index] < offsets[class_index + 1];
  }

  void consume(const Span& span, const float* values) {
    if (span.class_index != current_class) {
      current_class = span.class_index;
      current_update =
          round_step(compose_with_pending(request.step, discriminators.pending + 4 * span.class_index));
    }
    const Layer& layer = discriminators.layers[span.layer];
    void* const momentum_buffer = span.is_bias ? layer.bias_momentum : layer.weight_momentum;
    T* const weights = static_cast<T*>(span.is_bias ? layer.bias : layer.weight) + span.index;
    T* const momenta = momentum_buffer ? static_cast<T*>(momentum_buffer) + span.index : nullptr;
    for_each_vector(span.count, [=, update = current_update, prefetch_offset = span.prefetch_offset](
                                    int64_t i, int64_t lanes) {
      __builtin_prefetch(weights + i + prefetch_offset, 1);
      if (momenta) __builtin_prefetch(momenta + i + prefetch_offset, 1);
      Vec weight = load(weights + i, lanes), momentum = momenta ? load(momenta + i, lanes) : Vec{};
      apply_update(update, load(values + i, lanes), weight, momentum);
      store(weights + i, weight, lanes);
      if (momenta) store(momenta + i, momentum, lanes);
    });
  }
};

}  // namespace pda::PDA_ISA
