// Runs indexed tasks on several threads.
#pragma once

#include <atomic>
#include <cstdint>
#include <thread>
#include <vector>

#ifdef __SSE2__
#include <immintrin.h>
#endif

namespace pda {

// Idle momentum decays into subnormals, on which x86 arithmetic can be a hundred times slower.
struct FlushSubnormals {
#ifdef __SSE2__
  const unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | 0x8040); }
  ~FlushSubnormals() {
    _mm_setcsr(saved);
    _mm_sfence();  // Streamed stores must be visible before another thread reads them.
  }
#endif
};

// Calls body(task, worker) for each task. `body` must not throw.
template <class Body>
void run_tasks(int64_t tasks, int workers, Body&& body) {
  std::atomic<int64_t> next{0};
  const auto run_worker = [&](int worker) {
    [[maybe_unused]] const FlushSubnormals guard;
    for (int64_t task = next++; task < tasks; task = next++) body(task, worker);
  };
  if (workers == 1) return run_worker(0);
#ifdef _OPENMP
#pragma omp parallel for num_threads(workers) schedule(static, 1)
  for (int worker = 0; worker < workers; ++worker) run_worker(worker);
#else
  std::vector<std::thread> others;
  for (int worker = 1; worker < workers; ++worker) others.emplace_back(run_worker, worker);
  run_worker(0);
  for (std::thread& other : others) other.join();
#endif
}

}  // namespace pda
