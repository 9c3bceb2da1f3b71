// Counter-based random numbers. pda_fast/ops/hashing.py defines them; every backend must agree with it.
#pragma once

#include "common/kernel_args.h"

namespace pda {

// `Word` is uint32_t or a vector of them.
template <class Word>
PDA_SHARED Word mix_bits(Word x) {
  x = (x ^ (x >> 16)) * 0x85EBCA6Bu;
  x = (x ^ (x >> 13)) * 0xC2B2AE35u;
  return x ^ (x >> 16);
}

template <class Word>
PDA_SHARED Word hash_combine(uint32_t key, Word counter) {
  return mix_bits<Word>(key ^ (counter * 0x9E3779B9u));
}

PDA_SHARED uint32_t derive_seed_key(int64_t seed) {
  return hash_combine(mix_bits(static_cast<uint32_t>(seed)), static_cast<uint32_t>(seed >> 32));
}

PDA_SHARED uint32_t derive_class_key(const Dropout& dropout, int layer, int64_t class_index) {
  const uint32_t layer_key = hash_combine(derive_seed_key(*dropout.seed), static_cast<uint32_t>(layer + 1));
  return hash_combine(layer_key, static_cast<uint32_t>(dropout.first_class + class_index));
}

// The `row_key` of compute_keep_mask.
PDA_SHARED uint32_t derive_dropout_key(const Dropout& dropout, int layer, int64_t class_index, int32_t row) {
  return hash_combine(derive_class_key(dropout, layer, class_index), static_cast<uint32_t>(row));
}

// Bit i is set if dropout keeps unit 32 * word + i. Compares 32 random 16-bit numbers with the top half of
// `cutoff`, bit-sliced, with one hash per bit plane from the cutoff's lowest set bit up.
template <class Word>
PDA_SHARED Word compute_keep_mask(Word row_key, uint32_t word, uint32_t cutoff) {
  Word keep = ~Word{};
  uint32_t plane = 16;
  for (uint32_t remaining = cutoff; remaining; remaining <<= 1) --plane;
  for (; plane < 16; ++plane) {
    const Word bits = mix_bits<Word>(row_key ^ ((16 * word + plane) * 0x9E3779B9u));
    keep = cutoff >> (16 + plane) & 1 ? keep & bits : keep | bits;
  }
  return keep;
}

}  // namespace pda
