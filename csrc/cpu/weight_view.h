// Reads stored parameters into float32 panels. Only this file handles their dtype and pending updates.
#pragma once

#include "cpu/micro_kernels.h"

namespace pda::PDA_ISA {

// One class's layer, [out, in]; or, for linear discriminators, a group of classes with a row each.
struct WeightView {
  const Discriminators* discriminators;
  const Layer* layer;
  int64_t first_class, out;
  bool row_per_class;

  int64_t in() const { return layer->in; }
  int64_t first_row() const { return first_class * layer->out; }
  PendingBlend blend(int64_t row) const {
    return get_pending_blend(discriminators->pending, first_class + row * row_per_class);
  }

  // A class that the last step updated has no pending update, so its momentum is not loaded.
  bool is_current() const {
    if (!discriminators->pending) return true;
    return !row_per_class && blend(0).weight_factor == 1.0f && blend(0).momentum_factor == 0.0f;
  }

  int64_t element_bytes() const { return discriminators->dtype == Dtype::float32 ? 4 : 2; }

  // The view's first weight, and its first momentum if that must be read too, or else null.
  const char* get_weight_data() const {
    return static_cast<const char*>(layer->weight) + first_row() * in() * element_bytes();
  }
  const char* get_momentum_data() const {
    if (is_current() || !layer->weight_momentum) return nullptr;
    return static_cast<const char*>(layer->weight_momentum) + first_row() * in() * element_bytes();
  }

  Prefetcher create_prefetcher(int64_t row, int64_t rows) const {
    const int64_t row_bytes = in() * element_bytes();
    const int64_t bytes = min(rows, out - row) * row_bytes;
    const char* momentum = get_momentum_data();
    return {get_weight_data() + row * row_bytes, momentum ? momentum + row * row_bytes : nullptr, 0, bytes,
            bytes};
  }
};

// Calls `body` with read(row, index, lanes), which gives current values from element `index` of the view on.
template <class Body>
PDA_SHARED void dispatch_reader(const WeightView& view, bool is_bias, Body&& body) {
  dispatch_dtype(view.discriminators->dtype, [&](auto type) {
    using T = decltype(type);
    const Layer& layer = *view.layer;
    const int64_t offset = view.first_row() * (is_bias ? 1 : layer.in);
    const T* stored = static_cast<const T*>(is_bias ? layer.bias : layer.weight) + offset;
    if (view.is_current()) {
      return body([stored](int64_t, int64_t index, int64_t lanes) { return load(stored + index, lanes); });
    }
    // Without momentum, momentum_factor is 0, so any finite values can replace the buffer.
    const void* buffer = is_bias ? layer.bias_momentum : layer.weight_momentum;
    const T* momentum = buffer ? static_cast<const T*>(buffer) + offset : stored;
    body([stored, momentum, view, class_blend = view.blend(0)](int64_t row, int64_t index, int64_t lanes) {
      const PendingBlend blend = view.row_per_class ? view.blend(row) : class_blend;
      return blend.weight_factor * load(stored + index, lanes) +
             blend.momentum_factor * load(momentum + index, lanes);
    });
  });
}

static void unpack_bias(const WeightView& view, float* dst) {
  store(dst + pad_to_line(view.out) - kLanes, Vec{});
  dispatch_reader(view, true, [&](auto read) {
    if (view.row_per_class) {
      for (int64_t row = 0; row < view.out; ++row) dst[row] = read(row, row, 1)[0];
    } else {
      for_each_vector(view.out, [&](int64_t i, int64_t lanes) { store(dst + i, read(0, i, lanes)); });
    }
  });
}

// panel[i] = weights[first_row + i, columns] for each bit i of `mask`, at a stride of kSparseWidth.
static void pack_rows(const WeightView& view, int64_t first_row, uint64_t mask, Range columns, float* panel) {
  const int64_t in = view.in();
  dispatch_reader(view, false, [&](auto read) {
    for (uint64_t remaining = mask; remaining; remaining &= remaining - 1) {
      const int64_t i = __builtin_ctzll(remaining), row = first_row + i, index = row * in + columns.begin;
      float* const dst = panel + i * kSparseWidth;
      if (columns.end - columns.begin == kSparseWidth) {
        PDA_UNROLL for (int64_t c = 0; c < kSparseWidth; c += kLanes)
            store(dst + c, read(row, index + c, kLanes));
      } else {
        for_each_vector(columns.end - columns.begin,
                        [=](int64_t c, int64_t lanes) { store(dst + c, read(row, index + c, lanes)); });
      }
    }
  });
}

static void unpack_row(const WeightView& view, int64_t row, float* dst) {
  pack_rows(view, row, 1, {0, view.in()}, dst);
}

// to = weights[row, columns], while prefetching as many elements from `prefetch_address`.
PDA_SHARED void unpack_and_prefetch(const WeightView& view, int64_t row, Range columns,
                                    const char* prefetch_address, float* dst) {
  const int64_t index = row * view.in() + columns.begin;
  const int64_t element_bytes = view.element_bytes();
  dispatch_reader(view, false, [&](auto read) {
    for_each_vector(columns.end - columns.begin, [=](int64_t i, int64_t lanes) {
      __builtin_prefetch(prefetch_address + i * element_bytes, 0, 2);
      store(dst + i, read(row, index + i, lanes));
    });
  });
}

// panel = the transpose of weights[rows, columns].
static void pack_transposed(const WeightView& view, Range rows, Range columns, float* panel,
                            int64_t row_stride) {
  const int64_t in = view.in();
  dispatch_reader(view, false, [&](auto read) {
    const auto pack_square = [=](int64_t row, int64_t height, int64_t column, int64_t width) {
      Vec square[kLanes];
      PDA_UNROLL for (int i = 0; i < kLanes; ++i) {
        square[i] = i < height ? read(row + i, (row + i) * in + column, width) : Vec{};
      }
      transpose(square);
      float* const dst = panel + (column - columns.begin) * row_stride + row - rows.begin;
      PDA_UNROLL for (int i = 0; i < kLanes; ++i) store(dst + i * row_stride, square[i]);
    };
    for (int64_t row = rows.begin; row < rows.end; row += kLanes) {
      for (int64_t column = columns.begin; column < columns.end; column += kLanes) {
        if (row + kLanes <= rows.end && column + kLanes <= columns.end) {
          pack_square(row, kLanes, column, kLanes);
        } else {
          pack_square(row, rows.end - row, column, columns.end - column);
        }
      }
    }
  });
}

}  // namespace pda::PDA_ISA
