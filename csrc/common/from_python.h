// Reads the tuples of pda_fast/ops/kernel_args.py. Python has checked their types, shapes and strides.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

#include "common/kernel_args.h"

// An attribute by its interned name, which Python looks up several times faster than a new string.
#define PDA_FIELD(name)                                                  \
  attr([] {                                                              \
    static PyObject* const interned = PyUnicode_InternFromString(#name); \
    return pybind11::handle(interned);                                   \
  }())

namespace pda {

namespace py = pybind11;

inline uintptr_t get_data_ptr(py::handle tensor) { return tensor.PDA_FIELD(data_ptr)().cast<uintptr_t>(); }

template <class T = void>
T* get_address(py::handle tensor) {
  return tensor.is_none() ? nullptr : reinterpret_cast<T*>(get_data_ptr(tensor));
}

inline int64_t get_extent(py::handle tensor, int axis) {
  return py::tuple(tensor.PDA_FIELD(shape))[axis].cast<int64_t>();
}

// A Discriminators that owns the array of layers it points to.
struct OwnedDiscriminators : Discriminators {
  explicit OwnedDiscriminators(py::handle discriminators) {
    const py::object layout = discriminators.PDA_FIELD(layout);
    const py::object momenta = discriminators.PDA_FIELD(momenta);
    const py::sequence parameters = discriminators.PDA_FIELD(parameters);
    const py::sequence widths = layout.PDA_FIELD(widths);
    const py::sequence activations = layout.PDA_FIELD(activations);
    const py::sequence preactivation_grads = layout.PDA_FIELD(preactivation_grads);
    const auto get_momentum = [&](int i) {
      return py::len(momenta) ? get_address(momenta[py::int_(i)]) : nullptr;
    };
    depth = static_cast<int>(parameters.size() / 2);
    for (int l = 0; l < depth; ++l) {
      const bool hidden = l + 1 < depth;
      storage.push_back({get_address(parameters[l]), get_address(parameters[depth + l]), get_momentum(l),
                         get_momentum(depth + l), widths[l].cast<int64_t>(), widths[l + 1].cast<int64_t>(),
                         hidden ? activations[l].cast<int64_t>() : 0,
                         hidden ? preactivation_grads[l].cast<int64_t>() : 0});
    }
    layers = storage.data();
    has_bit_mask = layout.PDA_FIELD(has_bit_mask).cast<bool>();
    dtype = static_cast<Dtype>(discriminators.PDA_FIELD(dtype_code).cast<int>());
    pending = get_address<double>(discriminators.PDA_FIELD(pending));
  }
  OwnedDiscriminators(const OwnedDiscriminators&) = delete;

  std::vector<Layer> storage;
};

inline Pairs read_pairs(py::handle pairs) {
  const py::object offsets = pairs.PDA_FIELD(offsets);
  return {get_address<int64_t>(offsets), get_address<int32_t>(pairs.PDA_FIELD(rows)),
          get_address<float>(pairs.PDA_FIELD(weights)), get_extent(offsets, 0) - 1};
}

inline BatchInputs read_batch(py::handle batch) {
  const py::object features = batch.PDA_FIELD(features);
  return {get_address(features), get_address<bool>(batch.PDA_FIELD(is_source)), get_extent(features, 0)};
}

inline Factors read_factors(py::handle factors) {
  const py::object matrix = factors.PDA_FIELD(matrix);
  return {get_address(matrix), get_extent(matrix, 1), get_address<float>(factors.PDA_FIELD(logit_grads))};
}

inline Dropout read_dropout(py::handle dropout) {
  const uint32_t cutoff = dropout.PDA_FIELD(cutoff).cast<uint32_t>();
  return {get_address<int64_t>(dropout.PDA_FIELD(seed)), dropout.PDA_FIELD(first_class).cast<int64_t>(),
          cutoff, static_cast<float>(0x1p32 / (0x1p32 - cutoff))};
}

// Reads a PassArgs tuple as a pass that writes only its factors.
inline Pass read_pass_args(py::handle pass_args) {
  return {read_batch(pass_args.PDA_FIELD(batch)),
          read_pairs(pass_args.PDA_FIELD(pairs)),
          read_factors(pass_args.PDA_FIELD(factors)),
          read_dropout(pass_args.PDA_FIELD(dropout)),
          true,
          nullptr,
          nullptr};
}

inline Pass read_pass(py::handle pass_args, bool need_preactivation_grads, py::handle feature_grad,
                      py::handle loss_stats) {
  Pass pass = read_pass_args(pass_args);
  pass.need_preactivation_grads = need_preactivation_grads;
  pass.feature_grad = get_address<float>(feature_grad);
  pass.loss_stats = get_address<float>(loss_stats);
  return pass;
}

}  // namespace pda
