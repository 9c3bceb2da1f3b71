// One layer's matrix products for a block of pairs, forward and backward.
#pragma once

#include "cpu/weight_view.h"
#include "cpu/workspace.h"

namespace pda::PDA_ISA {

// `count` rows of activations or preactivation_grads, zero-padded to whole vectors.
struct Block {
  float* data;
  int64_t row_stride, count;

  float* operator[](int64_t row) const { return data + row * row_stride; }
};

// masks[word * block.count + row] marks the non-zero entries among a row's `word`-th 64.
static void mark_nonzeros(Block block, int64_t width, uint64_t* masks) {
  for (int64_t row = 0; row < block.count; ++row) {
    for (int64_t i = 0; i < width; i += 64) {
      masks[i / 64 * block.count + row] = compute_nonzero_mask(block[row] + i, min(64, width - i));
    }
  }
}

PDA_SHARED uint64_t union_masks(const uint64_t* masks, int64_t count) {
  uint64_t any = 0;
  for (int64_t row = 0; row < count; ++row) any |= masks[row];
  return any;
}

// Prefetches the data after rows [row, row + rows) of `weights`: more of its rows, or the first of `next`.
static Prefetcher prefetch_after(const WeightView& weights, int64_t row, int64_t rows,
                                 const WeightView* next) {
  if (row + rows < weights.out) return weights.create_prefetcher(row + rows, rows);
  return next ? next->create_prefetcher(0, rows) : Prefetcher{};
}

// The inputs of a masked forward product stay in L1 as at most 32 rows of about kMaskedDepth columns.
constexpr int64_t kMaskedDepth = kLanes == 16 ? 512 : 384;
constexpr int64_t kPrefetchFloats = 1024;

// Returns the size of the fewest equal parts of `total`, in multiples of `step`, that is at most `limit`.
PDA_SHARED int64_t split_evenly(int64_t total, int64_t limit, int64_t step = 1) {
  return ceil_div(total, ceil_div(total, limit / step * step) * step) * step;
}

struct MaskedTiling {
  MaskedTiling(int64_t row_count, int64_t in)
      : rows(split_evenly(row_count, min(32, kMaskedPanelFloats / split_evenly(in, kMaskedDepth, 16)))),
        depth(split_evenly(in, kMaskedPanelFloats / rows, 16)) {}

  int64_t rows, depth;
};

// Whether forward_masked, computing `output_density` of the outputs, is faster than a kernel that packs the
// weights and takes `cycles_per_fma` for each dense FMA. Costs are cycles per unit, fitted on Zen 3.
static bool is_masked_faster(int64_t row_count, int64_t in, float output_density, float cycles_per_fma) {
  const MaskedTiling tiling(row_count, in);
  const float vectors = ceil_div(in, kLanes);
  const float chunks = ceil_div(in, tiling.depth);
  const float masked = output_density * row_count * (0.7f * vectors + 12 * chunks) +
                       30 * chunks * ceil_div(row_count, tiling.rows);
  return masked < (row_count * cycles_per_fma + 4) * vectors;
}

// Transposes workspace.row_masks for `rows` into a list of the units that any of them needs, each with a mask
// over those rows. Returns its length.
static int64_t list_active_units(Range rows, int64_t unit_count, Workspace& workspace) {
  int64_t active_count = 0;
  const uint32_t valid_rows = ~0u >> (32 - (rows.end - rows.begin));
  for (int64_t first = 0; first < unit_count; first += 32) {
    Words words[32 / kLanes];
    memcpy(words, workspace.get_row_masks(first / 32) + rows.begin, sizeof words);
    for (int64_t unit = first; unit < min(first + 32, unit_count); ++unit) {
      uint32_t mask = 0;
      PDA_UNROLL for (int v = 0; v < 32 / kLanes; ++v) {
        mask |= to_bitmask((Ints)(words[v] << 31) >> 31) << v * kLanes;
        words[v] >>= 1;
      }
      workspace.active_units[active_count] = {static_cast<int32_t>(unit), mask & valid_rows};
      active_count += (mask & valid_rows) != 0;
    }
  }
  return active_count;
}

// out = workspace.inputs * weights^T + workspace.bias, at the entries that workspace.row_masks marks; the
// others get only the bias. The weights are streamed without packing, and those of unneeded units are never
// read.
template <class Product>
static void forward_masked(const WeightView& weights, const WeightView* next, Block out,
                           Workspace& workspace) {
  const int64_t in = weights.in();
  const int64_t element_bytes = weights.element_bytes();
  const MaskedTiling tiling(out.count, in);
  const char* const stored = weights.get_weight_data();
  const char* const momentum = weights.get_momentum_data();
  const bool needs_unpacking = element_bytes != 4 || !weights.is_current();
  const int64_t prefetch_distance = ceil_div(kPrefetchFloats, tiling.depth);
  for (int64_t first_row = 0; first_row < out.count; first_row += tiling.rows) {
    const Range rows{first_row, min(first_row + tiling.rows, out.count)};
    const int64_t active_count = list_active_units(rows, weights.out, workspace);
    const ActiveUnit* const active = workspace.active_units;
    for (int64_t row = rows.begin; row < rows.end; ++row) {
      scale_into(out[row], workspace.bias, pad_to_line(weights.out), 1.0f);
    }
    for (int64_t column = 0; column < in; column += tiling.depth) {
      const int64_t depth = min(tiling.depth, in - column);
      for (int64_t row = rows.begin; row < rows.end; ++row) {
        float* const dst = workspace.panel + (row - rows.begin) * tiling.depth;
        const float* const src = workspace.inputs[row] + column;
        for_each_vector(depth, [=](int64_t i, int64_t lanes) { store(dst + i, load(src + i, lanes)); });
      }
      const bool is_last = rows.end == out.count && column + depth == in;
      Prefetcher next_prefetcher =
          is_last && next ? next->create_prefetcher(0, ceil_div(kPrefetchFloats, next->in())) : Prefetcher{};
      next_prefetcher.distribute(max(active_count, 1));
      // Returns the element offset of the chunk that follows active unit `i` at prefetch_distance.
      const auto get_upcoming = [&](int64_t i) {
        const bool wraps = i + prefetch_distance >= active_count;
        const int64_t ahead = i + prefetch_distance - wraps * active_count;
        const int64_t ahead_column = column + wraps * depth;
        if (ahead < active_count && ahead_column < in) return active[ahead].unit * in + ahead_column;
        return active[i].unit * in + column;
      };
      DotProducts args{workspace.row, workspace.row, depth,         workspace.panel,
                       tiling.depth,  nullptr,       out.row_stride};
      for (int64_t i = 0; i < active_count; ++i) {
        const int64_t unit = active[i].unit;
        const int64_t prefetch_address = get_upcoming(i);
        next_prefetcher.advance();
        // Unpacking prefetches one tensor, and the dot products prefetch the weights if unpacking does not.
        if (momentum || !needs_unpacking) {
          args.prefetch_address = reinterpret_cast<const float*>(stored + prefetch_address * element_bytes);
        }
        if (needs_unpacking) {
          const char* const source = momentum ? momentum : stored;
          unpack_and_prefetch(weights, unit, {column, column + depth},
                              source + prefetch_address * element_bytes, workspace.row);
        } else {
          args.weights = reinterpret_cast<const float*>(stored) + unit * in + column;
        }
        args.out = out[rows.begin] + unit;
        add_dot_products<Product>(args, active[i].rows, std::make_integer_sequence<int, kMaxDotProducts>{});
      }
    }
  }
}

// out = workspace.inputs * weights^T + workspace.bias.
template <class Product>
static void forward_dense(const WeightView& weights, const WeightView* next, Block out,
                          Workspace& workspace) {
  const int64_t in = weights.in(), tiles = ceil_div(out.count, kTileRows);
  for (int64_t unit = 0; unit < weights.out; unit += kDenseWidth) {
    const Range units{unit, min(unit + kDenseWidth, weights.out)};
    Prefetcher prefetcher = prefetch_after(weights, unit, kDenseWidth, next);
    prefetcher.distribute(tiles * ceil_div(in, kDepthPerPrefetch));
    for (int64_t first = 0; first < in; first += kDenseDepth) {
      const int64_t depth = min(kDenseDepth, in - first);
      pack_transposed(weights, units, {first, first + depth}, workspace.panel, kDenseWidth);
      for (int64_t t = 0, row = 0; t < tiles; ++t) {
        // Tiles of even height: a last tile of one row would wait on FMA latency.
        const int64_t height = out.count / tiles + (t < out.count % tiles);
        float* const dst = out[row] + unit;
        const DenseTile tile{workspace.inputs + row,
                             first,
                             depth,
                             workspace.panel,
                             first ? dst : workspace.bias + unit,
                             first ? out.row_stride : 0,
                             dst,
                             out.row_stride};
        dispatch_constant<kTileRows>(height, [&](auto rows) {
          dispatch_constant<kTileVectors>(ceil_div(units.end - unit, kLanes), [&](auto vectors) {
            multiply_dense<Product, decltype(rows)::value, decltype(vectors)::value>(tile, prefetcher);
          });
        });
        row += height;
      }
    }
  }
}

// out = inputs * weights^T + workspace.bias, skipping the zeros of `inputs`.
static void forward_sparse(const WeightView& weights, const WeightView* next, Block inputs, Block out,
                           Workspace& workspace) {
  const int64_t in = weights.in();
  mark_nonzeros(inputs, in, workspace.masks);
  for (int64_t unit = 0; unit < weights.out; unit += kSparseWidth) {
    const Range units{unit, min(unit + kSparseWidth, weights.out)};
    Prefetcher prefetcher = prefetch_after(weights, unit, kSparseWidth, next);
    prefetcher.distribute(out.count * ceil_div(in, kSparseDepth));
    for (int64_t first = 0; first < in; first += kSparseDepth) {
      pack_transposed(weights, units, {first, min(first + kSparseDepth, in)}, workspace.panel, kSparseWidth);
      const uint64_t* masks = workspace.masks + first / 64 * out.count;
      dispatch_constant<kSparseVectors>(ceil_div(units.end - unit, kLanes), [&](auto vectors) {
        for (int64_t row = 0; row < out.count; ++row) {
          prefetcher.advance();
          float* const dst = out[row] + unit;
          accumulate_rows<decltype(vectors)::value>({masks[row], inputs[row] + first, 1}, workspace.panel,
                                                    1.0f, first ? dst : workspace.bias + unit, dst);
        }
      });
    }
  }
}

// workspace.outputs[row] += scales[row] * grads[row] * weights, over the entries of `grads` that
// workspace.masks marks. A null `scales` means ones.
static void backward_sparse(const WeightView& weights, Block grads, const float* scales,
                            Workspace& workspace) {
  const int64_t in = weights.in();
  const int64_t column_panels = ceil_div(in, kSparseWidth);
  const int64_t row_panels = ceil_div(weights.out, kSparseDepth);
  // Row-major order suits the hardware prefetchers, as long as the outputs stay in L2.
  const bool is_row_major = grads.count * in <= 96 << 10;
  for (int64_t panel = 0; panel < column_panels * row_panels; ++panel) {
    const int64_t column = (is_row_major ? panel % column_panels : panel / row_panels) * kSparseWidth;
    const Range columns{column, min(column + kSparseWidth, in)};
    // Starts from the last units, whose weights the forward pass left in cache.
    const int64_t word = row_panels - 1 - (is_row_major ? panel / column_panels : panel % row_panels);
    const int64_t first_unit = word * kSparseDepth;
    const uint64_t* masks = workspace.masks + word * grads.count;
    pack_rows(weights, first_unit, union_masks(masks, grads.count), columns, workspace.panel);
    dispatch_constant<kSparseVectors>(ceil_div(columns.end - column, kLanes), [&](auto vectors) {
      for (int64_t row = 0; row < grads.count; ++row) {
        if (!masks[row]) continue;
        float* const dst = workspace.outputs[row] + column;
        accumulate_rows<decltype(vectors)::value>({masks[row], grads[row] + first_unit, 1}, workspace.panel,
                                                  scales ? scales[row] : 1.0f, dst, dst);
      }
    });
  }
}

}  // namespace pda::PDA_ISA
