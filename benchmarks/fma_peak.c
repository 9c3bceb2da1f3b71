// Prints the float32 GFLOP/s of back-to-back multiply-adds on all OpenMP threads.
#include <omp.h>
#include <stdio.h>
#include <time.h>

#ifdef __AVX512F__
#define BYTES 64
#elif defined(__AVX__)
#define BYTES 32
#else
#define BYTES 16
#endif
#define CHAINS 12

typedef float Vec __attribute__((vector_size(BYTES)));

int main(void) {
  const long rounds = 100000000;
  volatile float seed = 0.5f;
  const clock_t start = clock();
  float total = 0;
#pragma omp parallel reduction(+ : total)
  {
    Vec sums[CHAINS], factor = (Vec){0} + seed;
    for (int i = 0; i < CHAINS; ++i) sums[i] = factor + (float)i;
    for (long round = 0; round < rounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < CHAINS; ++i) sums[i] = sums[i] * factor + factor;
    }
    for (int i = 0; i < CHAINS; ++i) {
      for (int lane = 0; lane < BYTES / 4; ++lane) total += sums[i][lane];
    }
  }
  // CPU time per thread, which excludes the time lost to other programs.
  const double seconds = (double)(clock() - start) / CLOCKS_PER_SEC / omp_get_max_threads();
  printf("%.0f\n", 2e-9 * rounds * CHAINS * (BYTES / 4) * omp_get_max_threads() / seconds);
  return total < 0;  // Uses every lane of every chain, so that none is optimized away.
}
