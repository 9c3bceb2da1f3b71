// The three calls of the CUDA driver that a replay needs, declared here so that it builds without CUDA.
#pragma once

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace pda::replay {

// CUlaunchConfig
struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  void* stream;
  void* attributes;
  unsigned attribute_count;
};

struct Driver {
  int (*get_context)(void** context);
  int (*set_context)(void* context);
  int (*launch)(const LaunchConfig* config, void* function, void** parameters, void** extra);

  // The library that Triton launches through, which is loaded by the time anything is recorded.
  static const Driver& get() {
    static const Driver driver = [] {
      void* library = dlopen("libcuda.so.1", RTLD_LAZY);
      const auto find_symbol = [&](const char* name) {
        void* symbol = library ? dlsym(library, name) : nullptr;
        if (!symbol) throw std::runtime_error(std::string("libcuda.so.1 has no ") + name);
        return symbol;
      };
      return Driver{reinterpret_cast<decltype(get_context)>(find_symbol("cuCtxGetCurrent")),
                    reinterpret_cast<decltype(set_context)>(find_symbol("cuCtxSetCurrent")),
                    reinterpret_cast<decltype(launch)>(find_symbol("cuLaunchKernelEx"))};
    }();
    return driver;
  }
};

inline void check_status(int status) {
  if (status)
    throw std::runtime_error("A replayed pda_fast kernel failed to launch: CUDA driver error " +
                             std::to_string(status));
}

// Makes a context current on this thread. Autograd's threads may have none, and another device's may be
// current.
class ContextGuard {
 public:
  explicit ContextGuard(void* context) : context(context) {
    check_status(Driver::get().get_context(&previous));
    if (previous != context) check_status(Driver::get().set_context(context));
  }
  ContextGuard(const ContextGuard&) = delete;
  ~ContextGuard() {
    if (previous != context) Driver::get().set_context(previous);
  }

 private:
  void* context;
  void* previous = nullptr;
};

}  // namespace pda::replay
