// The innermost loops. Panels are float32, aligned, zero-padded to whole vectors, and sized for L1.
#pragma once

#include "cpu/simd.h"

namespace pda::PDA_ISA {

constexpr int kTileRows = 6;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // With the rows, as many accumulators as registers allow.
constexpr int64_t kDenseWidth = kTileVectors * kLanes;
constexpr int64_t kDenseDepth = kLanes == 16 ? 128 : 256;

// Two FMA ports with a latency of four need 8 accumulators. On AVX2, 12 amortize the loop's exit better.
constexpr int kSparseVectors = kLanes == 8 ? 12 : 8;
constexpr int64_t kSparseWidth = kSparseVectors * kLanes;
constexpr int64_t kSparseDepth = 64;  // One bit of a mask each.

constexpr int64_t kPanelFloats = 8192;
constexpr int64_t kMaskedPanelFloats = kLanes == 16 ? 10240 : 7168;

// Dot products that share one weight row: each needs an accumulator and an address register.
constexpr int kMaxDotProducts = 12;

// The multiply-add of a forward product, on 32-bit words that each hold one float32.
struct Float32Product {
  __attribute__((always_inline)) static Vec add(Vec sum, Vec a, Vec b) { return sum + a * b; }
};

// The same on words that each hold two bfloat16 values. Only AVX512-BF16 makes it faster than float32; the
// portable version lets any processor test the code around it.
struct BFloat16PairProduct {
  __attribute__((always_inline)) static Vec add(Vec sum, Vec a, Vec b) {
#ifdef __AVX512F__
    asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "vm"(b));  // The intrinsic needs a fourth build.
    return sum;
#else
    const Vec high = (Vec)((Words)a & 0xFFFF0000u) * (Vec)((Words)b & 0xFFFF0000u);
    return sum + high + (Vec)((Words)a << 16) * (Vec)((Words)b << 16);
#endif
  }
};

// Prefetches weights a few cache lines per call, overlapping the arithmetic on earlier ones.
struct Prefetcher {
  const char* weight = nullptr;
  const char* momentum = nullptr;
  int64_t done = 0, bytes = 0, bytes_per_call = 0;

  void distribute(int64_t calls) { bytes_per_call = 64 * ceil_div(bytes, 64 * calls); }

  __attribute__((always_inline)) void advance() {
    for (const int64_t end = min(done + bytes_per_call, bytes); done < end; done += 64) {
      __builtin_prefetch(weight + done, 0, 2);
      if (momentum) __builtin_prefetch(momentum + done, 0, 2);
    }
  }
};

PDA_SHARED void prefetch_bytes(const void* start, int64_t bytes) {
  for (int64_t i = 0; i < bytes; i += 64) __builtin_prefetch(static_cast<const char*>(start) + i, 0, 2);
}

// The same for equally long segments of rows too far apart for the hardware prefetcher.
struct SegmentPrefetcher {
  const void* segments[kSparseDepth];
  int64_t count = 0, done = 0, bytes = 0, segments_per_call = 0;

  void start(int64_t segment_bytes, int64_t calls) {
    bytes = segment_bytes;
    segments_per_call = ceil_div(count, max(calls, 1));
  }

  __attribute__((always_inline)) void advance() {
    const int64_t end = min(done + segments_per_call, count);
    for (int64_t i = done; i < end; ++i) prefetch_bytes(segments[i], bytes);
    done = end;
  }
};

constexpr int64_t kDepthPerPrefetch = 8;

// out[r] = start[r] + inputs[r][first : first + depth] * panel. A `start_stride` of 0 repeats a bias.
struct DenseTile {
  const float* const* inputs;
  int64_t first, depth;
  const float* panel;  // [depth, kDenseWidth]
  const float* start;
  int64_t start_stride;
  float* out;
  int64_t row_stride;
};

template <class Product, int Rows, int Vectors>
static void multiply_dense(const DenseTile& tile, Prefetcher& shared_prefetcher) {
  Prefetcher prefetcher = shared_prefetcher;
  Vec sums[Rows][Vectors];
  const float* inputs[Rows];
  PDA_UNROLL for (int r = 0; r < Rows; ++r) {
    inputs[r] = tile.inputs[r] + tile.first;
    PDA_UNROLL for (int v = 0; v < Vectors; ++v) {
      sums[r][v] = load(tile.start + r * tile.start_stride + v * kLanes);
    }
  }
  const float* panel = tile.panel;
  for (int64_t i = 0, depth = tile.depth; i < depth;) {
    prefetcher.advance();
    for (const int64_t end = min(i + kDepthPerPrefetch, depth); i < end; ++i, panel += kDenseWidth) {
      Vec weights[Vectors];
      PDA_UNROLL for (int v = 0; v < Vectors; ++v) weights[v] = load(panel + v * kLanes);
      PDA_UNROLL for (int r = 0; r < Rows; ++r) {
        const Vec input = broadcast(inputs[r] + i);
        PDA_UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = Product::add(sums[r][v], input, weights[v]);
      }
    }
  }
  float* const out = tile.out;
  const int64_t row_stride = tile.row_stride;
  PDA_UNROLL for (int r = 0; r < Rows; ++r) {
    PDA_UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * row_stride + v * kLanes, sums[r][v]);
  }
  shared_prefetcher.done = prefetcher.done;
}

// out[r * out_stride] += weights[:depth] . panel[r * panel_stride:], for rows r of a panel.
struct DotProducts {
  const float* weights;           // Not padded.
  const float* prefetch_address;  // `depth` floats to prefetch meanwhile.
  int64_t depth;
  const float* panel;
  int64_t panel_stride;
  float* out;
  int64_t out_stride;
};

// Computes the rows of the `Count` lowest bits of `mask`, and returns the other bits.
template <class Product, int Count>
static uint32_t add_dot_product_group(const DotProducts& args, uint32_t mask) {
  // Independent sums per row, to hide the FMA latency as far as the registers allow.
  constexpr int kChains = Count <= 2 ? 4 : Count <= 6 || kLanes == 16 ? 2 : 1;
  Vec sums[Count][kChains] = {};
  const float* rows[Count];
  uint32_t remaining = mask;
  PDA_UNROLL for (int r = 0; r < Count; ++r, remaining &= remaining - 1) {
    rows[r] = args.panel + __builtin_ctz(remaining) * args.panel_stride;
  }
  const float* const weights = args.weights;
  const int64_t depth = args.depth;
  int64_t i = 0;
  constexpr int kSteps = kChains * kLanes < 16 ? 16 / kLanes : kChains;  // At least a cache line.
  for (const float* const prefetch_address = args.prefetch_address; i <= depth - kSteps * kLanes;
       i += kSteps * kLanes) {
    PDA_UNROLL for (int step = 0; step < kSteps; ++step) {
      const int64_t column = i + step * kLanes;
      if (step * kLanes % 16 == 0) __builtin_prefetch(prefetch_address + column, 0, 2);
      const Vec weight = load(weights + column);
      PDA_UNROLL for (int r = 0; r < Count; ++r) {
        Vec& sum = sums[r][step % kChains];
        sum = Product::add(sum, weight, load(rows[r] + column));
      }
    }
  }
  for (; i < depth; i += kLanes) {
    const Vec weight = load(weights + i, depth - i);
    PDA_UNROLL for (int r = 0; r < Count; ++r) sums[r][0] =
        Product::add(sums[r][0], weight, load(rows[r] + i));
  }
  PDA_UNROLL for (int r = 0; r < Count; ++r) {
    PDA_UNROLL for (int chain = 1; chain < kChains; ++chain) sums[r][0] += sums[r][chain];
  }
  float* const out = args.out;
  const int64_t out_stride = args.out_stride;
  PDA_UNROLL for (int first = 0; first < Count; first += 4) {
    const auto get_sum = [&](int r) { return sums[min(first + r, Count - 1)][0]; };
    const Vec totals = sum_lanes(get_sum(0), get_sum(1), get_sum(2), get_sum(3));
    PDA_UNROLL for (int r = 0; r < 4; ++r) {
      if (first + r >= Count) break;
      out[__builtin_ctz(mask) * out_stride] += totals[r];
      mask &= mask - 1;
    }
  }
  return mask;
}

// Computes the rows of all the bits of `mask`, in groups of nearly equal size.
template <class Product, int... Index>
PDA_SHARED void add_dot_products(const DotProducts& args, uint32_t mask,
                                 std::integer_sequence<int, Index...>) {
  static constexpr decltype(&add_dot_product_group<Product, 1>) kVariants[] = {
      add_dot_product_group<Product, Index + 1>...};
  do {
    const int count = __builtin_popcount(mask);
    const int size = count <= kMaxDotProducts ? count : min((count + 1) / 2, kMaxDotProducts);
    mask = kVariants[size - 1](args, mask);
  } while (mask);
}

// The rows of a panel that a mask selects, and their coefficients.
struct SparseRow {
  uint64_t mask;
  const float* coefficients;
  int64_t stride;
};

// out = start + scale * (sum of the selected rows). A null `start` means zeros.
// ReLU and dropout zero 75% of the activations, so this outperforms the dense tile at one load per FMA.
template <int Vectors>
PDA_SHARED void accumulate_rows(SparseRow row, const float* panel, float scale, const float* start,
                                float* out) {
  Vec sums[Vectors] = {};
  for (uint64_t mask = row.mask; mask; mask &= mask - 1) {
    const int64_t i = __builtin_ctzll(mask);
    const float coefficient = row.coefficients[i * row.stride];
    const float* panel_row = panel + i * kSparseWidth;
    asm("" : "+r"(panel_row));  // A plain base register keeps each load fused with its FMA.
    PDA_UNROLL for (int v = 0; v < Vectors; ++v) sums[v] += coefficient * load(panel_row + v * kLanes);
  }
  PDA_UNROLL for (int v = 0; v < Vectors; ++v) {
    store(out + v * kLanes, start ? load(start + v * kLanes) + scale * sums[v] : scale * sums[v]);
  }
}

// Bit i is set if values[i] is not zero. `values` is zero-padded to whole vectors.
PDA_SHARED uint64_t compute_nonzero_mask(const float* values, int64_t count) {
  uint64_t mask = 0;
  for (int64_t i = 0; i < count; i += kLanes) mask |= to_bitmask(load(values + i) != 0.0f) << i;
  return mask;
}

// `padded_row` is zero-padded to whole vectors; `row` need not be.
PDA_SHARED float dot(const float* padded_row, const float* row, int64_t count) {
  Vec sums[4] = {};
  int64_t i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) {
    PDA_UNROLL for (int v = 0; v < 4; ++v) {
      sums[v] += load(padded_row + i + v * kLanes) * load(row + i + v * kLanes);
    }
  }
  for (; i < count; i += kLanes) sums[0] += load(padded_row + i) * load(row + i, count - i);
  return sum_lanes((sums[0] + sums[1]) + (sums[2] + sums[3]));
}

}  // namespace pda::PDA_ISA
