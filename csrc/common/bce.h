// Binary cross-entropy on a logit, with no branches or library calls.
// `Value` is float or a vector of floats, and `Word` the unsigned type of the same shape.
#pragma once

#include "common/number_formats.h"

namespace pda {

// e^-x for x >= 0, to float32 rounding; zero from where the result would be subnormal.
template <class Value, class Word>
PDA_SHARED Value compute_negative_exp(Value x) {
  // Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Value shifted = x * 1.44269504f + 0x1.8p23f;
  const Value exponent = shifted - 0x1.8p23f;
  // ln 2 in two parts: the first product is exact.
  const Value r = (exponent * 0.693359375f - x) - exponent * 2.12194440e-4f;
  const Value tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
  const Value series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail)));
  return x < 87.0f ? series * bit_cast<Value>((127u - bit_cast<Word>(shifted)) << 23) : Value{};
}

// log(1 + x) for x in [0, 1], as 2 atanh(x / (2 + x)).
template <class Value>
PDA_SHARED Value compute_log1p(Value x) {
  const Value s = x / (2.0f + x);
  const Value q = s * s;
  const Value tail = 1.0f / 9 + q * (1.0f / 11 + q * (1.0f / 13));
  return 2.0f * s * (1.0f + q * (1.0f / 3 + q * (1.0f / 5 + q * (1.0f / 7 + q * tail))));
}

template <class Value>
struct BceTerms {
  Value loss, logit_grad, correct;
};

// Each term is multiplied by `weight`. `sign` is +1 for a source row and -1 for a target row.
// A NaN logit gives a NaN loss.
template <class Value = float, class Word = uint32_t>
PDA_SHARED BceTerms<Value> compute_weighted_bce(Value logit, Value sign, Value weight) {
  const Value margin = sign * logit;
  const Value odds = compute_negative_exp<Value, Word>(margin < 0.0f ? -margin : margin);
  const Value error_probability = (margin > 0.0f ? odds : Value{} + 1.0f) / (1.0f + odds);
  return {weight * (compute_log1p(odds) - (margin > 0.0f ? Value{} : margin)),
          -sign * weight * error_probability, margin > 0.0f ? weight : Value{}};
}

}  // namespace pda
