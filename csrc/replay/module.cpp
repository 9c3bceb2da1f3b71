// pda_fast._replay: relaunches recorded GPU kernels with new addresses, for ops/launch_recorder.py.
#include <pybind11/stl.h>

#include <utility>
#include <vector>

#include "common/from_python.h"
#include "common/number_formats.h"
#include "replay/driver_api.h"

namespace pda::replay {
namespace {

// Returns (signature, values): one byte per argument for what Triton specializes on, and each tensor's
// address.
py::tuple read_values(const py::tuple& arguments) {
  constexpr char kNone = 16, kFloat = 17, kNull = 18;  // Bytes below 16 are an address modulo 16.
  static PyObject* const data_ptr = PyUnicode_InternFromString("data_ptr");
  std::string signature(arguments.size(), kNone);
  py::list values(arguments.size());
  for (size_t i = 0; i < arguments.size(); ++i) {  // The C API is twice as fast as pybind11 here.
    PyObject* value = PyTuple_GET_ITEM(arguments.ptr(), i);
    if (value == Py_None || PyFloat_Check(value)) {
      signature[i] = value == Py_None ? kNone : kFloat;
      PyList_SET_ITEM(values.ptr(), i, Py_NewRef(value));
      continue;
    }
    if (!(value = PyObject_CallMethodNoArgs(value, data_ptr))) throw py::error_already_set();
    PyList_SET_ITEM(values.ptr(), i, value);
    const auto address = reinterpret_cast<uintptr_t>(PyLong_AsVoidPtr(value));
    if (!address && PyErr_Occurred()) throw py::error_already_set();
    signature[i] = address ? static_cast<char>(address % 16) : kNull;
  }
  return py::make_tuple(py::bytes(signature), values);
}

// (slot, offset): the value in `slot`, an address or a float, plus `offset`. Slot -1 holds zero.
using Parameter = std::pair<int64_t, int64_t>;

// The driver reads as many of the low bytes as the kernel's parameter has.
uint64_t encode_parameter(const Parameter& parameter, const py::list& values) {
  const auto [slot, offset] = parameter;
  if (slot < 0) return offset;
  PyObject* const value = PyList_GET_ITEM(values.ptr(), slot);
  if (PyFloat_Check(value)) return bit_cast<uint32_t>(static_cast<float>(PyFloat_AS_DOUBLE(value)));
  return PyLong_AsUnsignedLongLong(value) + offset;
}

// Consecutive kernel launches, in the CUDA context that was current at construction.
class LaunchList {
 public:
  explicit LaunchList(py::object get_stream) : get_stream(std::move(get_stream)) {
    check_status(Driver::get().get_context(&context));
  }

  void append(py::object kernel, uintptr_t function, unsigned blocks, unsigned threads, unsigned shared_bytes,
              const std::vector<Parameter>& kernel_parameters) {
    kernels.append(kernel);
    launches.push_back({reinterpret_cast<void*>(function),
                        {{blocks, 1, 1}, {threads, 1, 1}, shared_bytes, nullptr, nullptr, 0},
                        parameters.size()});
    parameters.insert(parameters.end(), kernel_parameters.begin(), kernel_parameters.end());
  }

  void launch_all(const py::list& values) const {
    const auto stream = get_stream().cast<uintptr_t>();
    std::vector<uint64_t> words(parameters.size());
    std::vector<void*> pointers(parameters.size());
    for (size_t i = 0; i < parameters.size(); ++i) {
      words[i] = encode_parameter(parameters[i], values);
      pointers[i] = &words[i];
    }
    const py::gil_scoped_release gil_release;  // A launch blocks while the device's queue is full.
    const ContextGuard guard(context);
    for (Launch launch : launches) {
      launch.config.stream = reinterpret_cast<void*>(stream);
      check_status(Driver::get().launch(&launch.config, launch.function,
                                        pointers.data() + launch.first_parameter, nullptr));
    }
  }

 private:
  struct Launch {
    void* function;
    LaunchConfig config;
    size_t first_parameter;
  };
  py::object get_stream;
  py::list kernels;
  void* context = nullptr;
  std::vector<Launch> launches;
  std::vector<Parameter> parameters;
};

}  // namespace

PYBIND11_MODULE(_replay, module) {
  module.def("read_values", read_values);
  py::class_<LaunchList>(module, "LaunchList")
      .def(py::init<py::object>())
      .def("append", &LaunchList::append)
      .def("launch_all", &LaunchList::launch_all);
}

}  // namespace pda::replay
