// Vectors of the width that this file is compiled for. The kernels use no other vector type.
#pragma once

#include <type_traits>
#include <utility>

#include "common/number_formats.h"
#include "cpu/kernels.h"

#ifdef __SSE2__
#include <immintrin.h>
#endif

#define PDA_UNROLL _Pragma("GCC unroll 16")

namespace pda::PDA_ISA {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using HalfWords = uint16_t __attribute__((vector_size(2 * kLanes)));

template <class Vector>
PDA_SHARED Vector load_as(const void* src) {
  Vector vector;
  memcpy(&vector, src, sizeof vector);
  return vector;
}

PDA_SHARED Vec load(const float* src) { return load_as<Vec>(src); }

// Copies the word's bits to every lane, without arithmetic.
PDA_SHARED Vec broadcast(const float* src) { return (Vec)(Words{} + load_as<uint32_t>(src)); }

PDA_SHARED Vec load(const BFloat16* src) {
#if defined(__AVX512F__)
  return (Vec)((Words)_mm512_maskz_cvtepu16_epi32(0xFFFF, load_as<__m256i>(src)) << 16);
#elif defined(__AVX2__)
  return (Vec)((Words)_mm256_cvtepu16_epi32(load_as<__m128i>(src)) << 16);
#else
  return (Vec)(__builtin_convertvector(load_as<HalfWords>(src), Words) << 16);
#endif
}

PDA_SHARED Vec load(const Float16* src) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xFFFF, load_as<__m256i>(src));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(load_as<__m128i>(src));
#else
  return Vec{widen(src[0]), widen(src[1]), widen(src[2]), widen(src[3])};
#endif
}

PDA_SHARED void store(float* dst, Vec value) { memcpy(dst, &value, sizeof value); }

PDA_SHARED void store(BFloat16* dst, Vec value) {
  const Words bits = (Words)value;
  const Words rounded = value != value ? Words{} + 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16;
#if defined(__AVX2__) && !defined(__AVX512F__)
  const __m128i halves = _mm_packus_epi32(_mm256_castsi256_si128((__m256i)rounded),
                                          _mm256_extracti128_si256((__m256i)rounded, 1));
#else
  const HalfWords halves = __builtin_convertvector(rounded, HalfWords);
#endif
  memcpy(dst, &halves, sizeof halves);
}

PDA_SHARED void store(Float16* dst, Vec value) {
#if defined(__AVX512F__)
  const __m256i halves = _mm512_maskz_cvtps_ph(0xFFFF, value, _MM_FROUND_TO_NEAREST_INT);
  memcpy(dst, &halves, sizeof halves);
#elif defined(__AVX2__)
  const __m128i halves = _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
  memcpy(dst, &halves, sizeof halves);
#else
  for (int lane = 0; lane < kLanes; ++lane) narrow(value[lane], dst[lane]);
#endif
}

PDA_SHARED Words get_lane_indices() {
  Words indices = {};
  PDA_UNROLL for (int lane = 0; lane < kLanes; ++lane) indices[lane] = lane;
  return indices;
}

// Reads only the first `count` elements; the other lanes are zero.
template <class T>
PDA_SHARED Vec load(const T* src, int64_t count) {
  if (count >= kLanes) return load(src);
#if defined(__AVX512F__)
  const __m512i bytes = _mm512_maskz_loadu_epi8(_bzhi_u64(~uint64_t{0}, count * sizeof(T)), src);
  return load(reinterpret_cast<const T*>(&bytes));
#elif defined(__AVX2__)
  // AVX2 masks 32-bit words, so an odd 16-bit element is loaded separately.
  const Ints indices = (Ints)get_lane_indices();
  const int word_count = static_cast<int>(count * sizeof(T) / 4);
  const __m256i words =
      _mm256_maskload_epi32(reinterpret_cast<const int*>(src), (__m256i)(indices < word_count));
  const Vec values = load(reinterpret_cast<const T*>(&words));
  if (sizeof(T) == 4 || count % 2 == 0) return values;
  return indices == 2 * word_count ? widen(src[count - 1]) - Vec{} : values;
#else
  Vec values = {};
  for (int64_t lane = 0; lane < count; ++lane) values[lane] = widen(src[lane]);
  return values;
#endif
}

// Writes only the first `count` elements.
template <class T>
PDA_SHARED void store(T* dst, Vec value, int64_t count) {
  if (count >= kLanes) return store(dst, value);
  T lanes[kLanes];
  store(lanes, value);
#ifdef __AVX512F__
  const __mmask64 mask = _bzhi_u64(~uint64_t{0}, count * sizeof(T));
  _mm512_mask_storeu_epi8(dst, mask, _mm512_maskz_loadu_epi8(mask, lanes));
#else
  // Fixed-size copies: AVX2's masked store is microcoded on AMD, and a variable memcpy is a call.
  PDA_UNROLL for (int size = kLanes / 2; size > 0; size /= 2) {
    const int64_t offset = count & -(2 * size);
    if (count & size) memcpy(dst + offset, lanes + offset, size * sizeof(T));
  }
#endif
}

// Calls body(i, lanes) for each vector of `count` elements; `lanes` is kLanes except in the tail.
template <class Body>
PDA_SHARED __attribute__((flatten)) void for_each_vector(int64_t count, Body&& body) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) body(i, int64_t{kLanes});
  if (i < count) body(i, count - i);
}

template <class To, class From>
PDA_SHARED void scale_into(To* dst, const From* src, int64_t count, float factor) {
  for_each_vector(count,
                  [=](int64_t i, int64_t lanes) { store(dst + i, factor * load(src + i, lanes), lanes); });
}

// The same, but fills the last vector of `dst` with zeros.
PDA_SHARED void copy_padded(float* dst, const float* src, int64_t count, float factor) {
  for_each_vector(count, [=](int64_t i, int64_t lanes) { store(dst + i, factor * load(src + i, lanes)); });
}

// A non-temporal store of one vector, to an address aligned to its size. Callers write whole cache lines.
template <class T>
PDA_SHARED void stream(T* dst, Vec value) {
  T lanes[kLanes];
  store(lanes, value);
#ifdef __AVX512F__
  if constexpr (sizeof lanes == 64)
    return _mm512_stream_si512(reinterpret_cast<__m512i*>(dst), load_as<__m512i>(lanes));
#endif
#ifdef __AVX2__
  if constexpr (sizeof lanes == 32)
    return _mm256_stream_si256(reinterpret_cast<__m256i*>(dst), load_as<__m256i>(lanes));
#endif
#ifdef __SSE2__
  if constexpr (sizeof lanes == 16)
    return _mm_stream_si128(reinterpret_cast<__m128i*>(dst), load_as<__m128i>(lanes));
#endif
  memcpy(dst, lanes, sizeof lanes);
}

// Bit i is set if lane i of a comparison's result is.
PDA_SHARED uint64_t to_bitmask(Ints lanes) {
#if defined(__AVX512F__)
  return _mm512_movepi32_mask((__m512i)lanes);
#elif defined(__AVX2__)
  return static_cast<uint64_t>(_mm256_movemask_ps((__m256)lanes));
#else
  const Ints bits = lanes & Ints{1, 2, 4, 8};
  return static_cast<uint64_t>(bits[0] | bits[1] | bits[2] | bits[3]);
#endif
}

// The inverse of to_bitmask: lane i is all ones if bit i of `bits` is set.
PDA_SHARED Ints from_bitmask(uint32_t bits) {
  const Words lane_bits = (Words{} + 1u) << get_lane_indices();
  return (bits & lane_bits) == lane_bits;
}

// Lane i of the result is lane Index[i] of `a` followed by `b`.
template <int... Index>
PDA_SHARED Vec shuffle(Vec a, Vec b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Index...);
#else
  return __builtin_shuffle(a, b, Ints{Index...});
#endif
}

// Splits both vectors into blocks of `Block` lanes, and interleaves their even (or odd) blocks.
template <int Block, bool Odd, int... Lane>
PDA_SHARED Vec interleave(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<((Lane & Block ? kLanes + Lane - Block : Lane) + Odd * Block)...>(a, b);
}

constexpr std::make_integer_sequence<int, kLanes> kLaneSequence;

template <int Block = kLanes / 2>
PDA_SHARED void transpose(Vec (&rows)[kLanes]) {
  PDA_UNROLL for (int i = 0; i < kLanes; ++i) {
    if (i & Block) continue;
    const Vec a = rows[i], b = rows[i | Block];
    rows[i] = interleave<Block, false>(a, b, kLaneSequence);
    rows[i | Block] = interleave<Block, true>(a, b, kLaneSequence);
  }
  if constexpr (Block > 1) transpose<Block / 2>(rows);
}

template <int Block = kLanes / 2>
PDA_SHARED float sum_lanes(Vec v) {
  if constexpr (Block == 0) {
    return v[0];
  } else {
    return sum_lanes<Block / 2>(v + interleave<Block, true>(v, v, kLaneSequence));
  }
}

// In each group of four lanes: {a0 + a1, a2 + a3, b0 + b1, b2 + b3}.
template <int... Lane>
PDA_SHARED Vec add_adjacent(Vec a, Vec b, std::integer_sequence<int, Lane...>) {
  return shuffle<(Lane / 4 * 4 + Lane % 2 * 2 + (Lane & 2 ? kLanes : 0))...>(a, b) +
         shuffle<(Lane / 4 * 4 + Lane % 2 * 2 + (Lane & 2 ? kLanes : 0) + 1)...>(a, b);
}

// Lanes 0 to 3 of the result are the sums of the lanes of `a`, `b`, `c` and `d`.
PDA_SHARED Vec sum_lanes(Vec a, Vec b, Vec c, Vec d) {
  Vec sums =
      add_adjacent(add_adjacent(a, b, kLaneSequence), add_adjacent(c, d, kLaneSequence), kLaneSequence);
  if constexpr (kLanes > 8) sums += interleave<kLanes / 2, true>(sums, sums, kLaneSequence);
  if constexpr (kLanes > 4) sums += interleave<kLanes == 4 ? 1 : 4, true>(sums, sums, kLaneSequence);
  return sums;
}

// Calls `body` with `value`, which lies in [1, Max], as a compile-time constant.
template <int Max, class Body>
PDA_SHARED void dispatch_constant(int64_t value, Body&& body) {
  if constexpr (Max > 1) {
    if (value < Max) return dispatch_constant<Max - 1>(value, body);
  }
  body(std::integral_constant<int, Max>{});
}

}  // namespace pda::PDA_ISA
