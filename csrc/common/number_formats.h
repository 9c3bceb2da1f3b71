// The three storage types of parameters, to and from float32.
#pragma once

#include <cstring>

#include "common/kernel_args.h"

namespace pda {

struct BFloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

template <class To, class From>
PDA_SHARED To bit_cast(From src) {
  static_assert(sizeof(To) == sizeof(From));
  To dst;
  memcpy(&dst, &src, sizeof(To));
  return dst;
}

PDA_SHARED float widen(float x) { return x; }

PDA_SHARED float widen(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }

// The conversions that follow round to nearest, ties to even.
PDA_SHARED void narrow(float x, float& dst) { dst = x; }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
PDA_SHARED float widen(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

PDA_SHARED void narrow(float x, BFloat16& dst) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(dst.bits) : "f"(x)); }

PDA_SHARED void narrow(float x, Float16& dst) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(dst.bits) : "f"(x)); }
#else
PDA_SHARED float widen(Float16 x) {
  const uint32_t magnitude = x.bits & 0x7FFFu;
  const uint32_t normal = (magnitude << 13) + ((magnitude >= 0x7C00u ? 224u : 112u) << 23);
  const uint32_t subnormal = bit_cast<uint32_t>(static_cast<float>(static_cast<int>(magnitude)) * 0x1p-24f);
  return bit_cast<float>((magnitude < 0x400u ? subnormal : normal) | (x.bits & 0x8000u) << 16);
}

PDA_SHARED void narrow(float x, BFloat16& dst) {
  const uint32_t bits = bit_cast<uint32_t>(x);
  dst.bits = static_cast<uint16_t>(x != x ? 0x7FC0u : (bits + 0x7FFFu + (bits >> 16 & 1u)) >> 16);
}

PDA_SHARED void narrow(float x, Float16& dst) {
  const uint32_t bits = bit_cast<uint32_t>(x), magnitude = bits & 0x7FFFFFFFu;
  // Floats near 0.5 are spaced as float16's subnormals are, so the addition does the rounding.
  const uint32_t subnormal = bit_cast<uint32_t>(bit_cast<float>(magnitude) + 0.5f) - (126u << 23);
  const uint32_t normal = (magnitude - (112u << 23) + 0xFFFu + (magnitude >> 13 & 1u)) >> 13;
  const uint32_t non_finite = x != x ? 0x7E00u : 0x7C00u;
  const uint32_t half = magnitude >= 143u << 23 ? non_finite : magnitude < 113u << 23 ? subnormal : normal;
  dst.bits = static_cast<uint16_t>(half | (bits >> 16 & 0x8000u));
}
#endif

// Calls `body` with a value of the type that `dtype` names.
template <class Body>
static inline void dispatch_dtype(Dtype dtype, Body&& body) {
  switch (dtype) {
    case Dtype::float32:
      return body(float{});
    case Dtype::bfloat16:
      return body(BFloat16{});
    case Dtype::float16:
      return body(Float16{});
  }
}

}  // namespace pda
