#include "cpu/driver.h"

#include <algorithm>
#include <memory>

#include "cpu/threads.h"

namespace pda {
namespace {

// Reading a class's weights costs about as much as running this many pairs through them.
constexpr int64_t kPairsPerRead = 12;
// Below this many multiply-adds, waking a thread costs more than it saves.
constexpr int64_t kWorkPerThread = 1 << 20;
constexpr int64_t kElementsPerThread = 1 << 17;
// Tall batches run all classes over this many rows at a time, so that the rows and their gradient stay in
// cache.
constexpr int64_t kRowBlock = 512;
// Each thread sums the feature gradient in a private buffer; this limits their total size.
constexpr int64_t kFeatureGradBytes = int64_t{1} << 30;
// Gradients larger than this would not stay in cache, so they use non-temporal stores.
constexpr int64_t kCachedGradientElements = 4 << 20;

// Kept between calls, since the page faults of a new allocation cost more than a small pass.
class Scratch {
 public:
  template <class T = char>
  T* reserve(int64_t count) {
    const int64_t bytes = count * static_cast<int64_t>(sizeof(T));
    if (bytes > capacity || capacity > std::max<int64_t>(4 * bytes, 256 << 20)) {
      lines.reset(new Line[ceil_div(bytes, 64)]);
      capacity = bytes;
    }
    return reinterpret_cast<T*>(lines.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines;
  int64_t capacity = -1;
};

thread_local Scratch scratch_memory;
thread_local Scratch packed_feature_memory;

int64_t count_weights_per_class(const Discriminators& discriminators) {
  int64_t weights = 0;
  for (int l = 0; l < discriminators.depth; ++l)
    weights += (discriminators.layers[l].in + 32) * discriminators.layers[l].out;
  return weights;
}

int64_t count_pairs(const Pairs& pairs, int64_t k) { return pairs.offsets[k + 1] - pairs.offsets[k]; }

// In units of the work for one pair.
int64_t estimate_class_cost(const Pairs& pairs, int64_t k) {
  return count_pairs(pairs, k) ? count_pairs(pairs, k) + std::min(3 * count_pairs(pairs, k), kPairsPerRead)
                               : 0;
}

int64_t estimate_total_cost(const Pairs& pairs) {
  int64_t cost = 0;
  for (int64_t k = 0; k < pairs.classes; ++k) cost += estimate_class_cost(pairs, k);
  return cost;
}

int choose_worker_count(const ExecutionContext& context, const Discriminators& discriminators, int64_t cost) {
  const double work = static_cast<double>(cost) * count_weights_per_class(discriminators);
  return static_cast<int>(std::clamp<double>(work / kWorkPerThread, 1, context.threads));
}

// A static partition of equal cost, without work stealing, so that sums are deterministic.
std::vector<PassTask> split_by_pairs(const Pass& pass, int64_t cost, int task_count) {
  const Pairs& pairs = pass.pairs;
  std::vector<PassTask> tasks(task_count);
  int64_t k = 0, cumulative_cost = 0, begin = pairs.offsets[0];
  for (int t = 0; t < task_count; ++t) {
    const int64_t end_cost = cost * (t + 1) / task_count;
    while (k < pairs.classes && cumulative_cost + estimate_class_cost(pairs, k) <= end_cost) {
      cumulative_cost += estimate_class_cost(pairs, k++);
    }
    int64_t end = pairs.offsets[k];
    if (k < pairs.classes) {
      end += count_pairs(pairs, k) * (end_cost - cumulative_cost) / estimate_class_cost(pairs, k);
    }
    tasks[t].pairs = {begin, end};
    tasks[t].rows = {0, pass.batch.rows};
    begin = end;
  }
  return tasks;
}

// Whether every worker gets several row blocks, each with enough pairs per class to amortize reading the
// weights.
bool should_split_by_rows(const Pass& pass, int workers) {
  const Pairs& pairs = pass.pairs;
  const int64_t block_count = pass.batch.rows / kRowBlock;
  if (block_count < 4 * workers) return false;
  int64_t active_classes = 0;
  for (int64_t k = 0; k < pairs.classes; ++k) active_classes += count_pairs(pairs, k) > 0;
  return pairs.offsets[pairs.classes] - pairs.offsets[0] >= 4 * kPairsPerRead * active_classes * block_count;
}

std::vector<PassTask> split_by_rows(const Pass& pass) {
  std::vector<PassTask> tasks(ceil_div(pass.batch.rows, kRowBlock));
  for (int64_t t = 0; t < static_cast<int64_t>(tasks.size()); ++t) {
    tasks[t].pairs = {pass.pairs.offsets[0], pass.pairs.offsets[pass.pairs.classes]};
    tasks[t].rows = {t * kRowBlock, min((t + 1) * kRowBlock, pass.batch.rows)};
  }
  return tasks;
}

void add_feature_grad(const PassTask& task, Range rows, const Pass& pass, int64_t width) {
  for (int64_t row = rows.begin; row < rows.end; ++row) {
    float* __restrict dst = pass.feature_grad + row * width;
    const float* src = task.feature_grad + (row - task.rows.begin) * task.grad_stride;
    for (int64_t i = 0; i < width; ++i) dst[i] += src[i];
  }
}

// Returns the `index`-th of `count` equal parts of [0, total).
Range get_part(int64_t total, int64_t index, int64_t count) {
  return {total * index / count, total * (index + 1) / count};
}

// Returns null unless the first layer's stored weights can be multiplied as they are, two per 32-bit word.
PackedFeatures pack_features(const ExecutionContext& context, const Discriminators& discriminators,
                             const BatchInputs& batch) {
  const Layer& layer = discriminators.layers[0];
  const bool is_word_aligned = layer.in % 2 == 0 && reinterpret_cast<uintptr_t>(layer.weight) % 4 == 0;
  if (!context.use_bfloat16_dot || discriminators.dtype != Dtype::bfloat16 || discriminators.pending ||
      !is_word_aligned) {
    return nullptr;
  }
  BFloat16* packed = packed_feature_memory.reserve<BFloat16>(batch.rows * layer.in);
  convert(context, {const_cast<void*>(batch.features), Dtype::float32}, {packed, Dtype::bfloat16},
          batch.rows * layer.in, 1.0f);
  return packed;
}

}  // namespace

PlanStatus plan_pairs(const ExecutionContext& context, const PlanArgs& request, const Pairs& pairs,
                      float* loss_stats) {
  return context.kernels.plan_pairs(request, pairs, loss_stats,
                                    scratch_memory.reserve<double>(5 * request.classes));
}

void convert(const ExecutionContext& context, TypedBuffer src, TypedBuffer dst, int64_t count, float factor) {
  const int workers = static_cast<int>(std::clamp<int64_t>(count / kElementsPerThread, 1, context.threads));
  run_tasks(workers, workers, [&](int64_t task, int) {
    const Range part = get_part(count, task, workers);
    const auto get_start = [&](TypedBuffer buffer) {
      const int64_t element_bytes = buffer.dtype == Dtype::float32 ? 4 : 2;
      return TypedBuffer{static_cast<char*>(buffer.data) + part.begin * element_bytes, buffer.dtype};
    };
    context.kernels.convert(get_start(src), get_start(dst), part.end - part.begin, factor);
  });
}

void transpose_matrices(const ExecutionContext& context, const float* src, float* dst, int64_t count,
                        int64_t rows, int64_t columns) {
  constexpr int64_t kTile = 256;
  const int64_t row_tiles = ceil_div(rows, kTile);
  const int64_t column_tiles = ceil_div(columns, kTile);
  const int workers =
      static_cast<int>(std::clamp<int64_t>(count * rows * columns / kElementsPerThread, 1, context.threads));
  run_tasks(count * row_tiles * column_tiles, workers, [&](int64_t task, int) {
    const int64_t offset = task / (row_tiles * column_tiles) * rows * columns;
    const int64_t row = task / column_tiles % row_tiles * kTile;
    const int64_t column = task % column_tiles * kTile;
    context.kernels.transpose_matrix(src + offset + row * columns + column, columns,
                                     dst + offset + column * rows + row, rows, min(kTile, rows - row),
                                     min(kTile, columns - column));
  });
}

void run_pass(const ExecutionContext& context, const Discriminators& discriminators, const Pass& pass) {
  const int64_t cost = estimate_total_cost(pass.pairs);
  if (cost == 0) return;
  const int64_t width = discriminators.layers[0].in;
  const int64_t grad_stride = pad_to_line(width) | 16;  // An odd line count spreads rows over cache sets.
  const int max_workers = choose_worker_count(context, discriminators, cost);
  const bool by_rows = should_split_by_rows(pass, max_workers);
  const int64_t task_rows = by_rows ? kRowBlock : pass.batch.rows;
  const int64_t grad_bytes = pass.feature_grad ? task_rows * grad_stride * sizeof(float) : 0;
  const int workers =
      static_cast<int>(std::clamp<int64_t>(kFeatureGradBytes / (grad_bytes + 1), 1, max_workers));
  const int64_t worker_bytes =
      grad_bytes + context.kernels.get_scratch_bytes(discriminators, pass.batch.rows);
  char* scratch = scratch_memory.reserve(workers * worker_bytes);

  const PackedFeatures packed = pack_features(context, discriminators, pass.batch);
  std::vector<PassTask> tasks = by_rows ? split_by_rows(pass) : split_by_pairs(pass, cost, workers);
  run_tasks(static_cast<int64_t>(tasks.size()), workers, [&](int64_t index, int worker) {
    PassTask task = tasks[index];  // A copy, or the threads' loss_stats would share a cache line.
    char* memory = scratch + (by_rows ? worker : index) * worker_bytes;
    task.feature_grad = grad_bytes ? reinterpret_cast<float*>(memory) : nullptr;
    task.grad_stride = grad_stride;
    context.kernels.run_pass(discriminators, pass, packed, task, memory + grad_bytes);
    if (by_rows && pass.feature_grad) add_feature_grad(task, task.rows, pass, width);
    tasks[index] = task;
  });
  if (!by_rows && pass.feature_grad) {
    run_tasks(workers, workers, [&](int64_t index, int) {
      for (const PassTask& task : tasks)
        add_feature_grad(task, get_part(pass.batch.rows, index, workers), pass, width);
    });
  }
  for (const LossStat entry : {kLoss, kCorrectWeight, kPlannedWeight}) {
    double sum = pass.loss_stats[entry];
    for (const PassTask& task : tasks) sum += task.loss_stats[entry];
    pass.loss_stats[entry] = static_cast<float>(sum);
  }
}

void compute_logits(const ExecutionContext& context, const Discriminators& discriminators, const Pass& pass,
                    TypedBuffer out) {
  const int64_t rows = pass.batch.rows;
  const int64_t classes = pass.pairs.classes;
  if (rows == 0) return;
  const int workers = choose_worker_count(context, discriminators, classes * (rows + kPairsPerRead));
  const int64_t row_parts = ceil_div(rows, kPairBlock);
  const int64_t class_parts = min(classes, ceil_div(8 * workers, row_parts));
  const int64_t factor_bytes = min(rows, kPairBlock) * pass.factors.row_stride * sizeof(float);
  const int64_t worker_bytes = factor_bytes + context.kernels.get_scratch_bytes(discriminators, rows);
  char* scratch = scratch_memory.reserve(workers * worker_bytes);
  const PackedFeatures packed = pack_features(context, discriminators, pass.batch);
  run_tasks(row_parts * class_parts, workers, [&](int64_t task, int worker) {
    char* memory = scratch + worker * worker_bytes;
    Pass worker_pass = pass;
    worker_pass.factors.matrix = memory;
    context.kernels.compute_logits(discriminators, worker_pass, packed,
                                   get_part(classes, task % class_parts, class_parts),
                                   get_part(rows, task / class_parts, row_parts), out, memory + factor_bytes);
  });
}

void compute_gradients(const ExecutionContext& context, const Discriminators& discriminators,
                       const Pass& pass, Sink sink) {
  const Pairs& pairs = pass.pairs;
  const bool is_update = sink.kind == Sink::update;
  const bool every_class = sink.kind == Sink::store || sink.every_class;
  const bool is_skipped = is_update && !every_class && !uses_gradient(sink.step);
  sink.bypass_cache = pairs.classes * count_weights_per_class(discriminators) > kCachedGradientElements;
  const int workers =
      choose_worker_count(context, discriminators,
                          estimate_total_cost(pairs) + (every_class ? pairs.classes * kPairsPerRead : 0));

  const bool linear = discriminators.depth == 1;
  const int64_t group = linear ? std::min(kLinearGroup, ceil_div(pairs.classes, workers)) : 1;
  std::vector<Range> groups;
  for (int64_t k = 0; k < pairs.classes && !is_skipped; k += group) {
    const int64_t end = std::min(k + group, pairs.classes);
    if (every_class || pairs.offsets[k] < pairs.offsets[end]) groups.push_back({k, end});
  }
  // With few classes, split each into parts to balance the load.
  const int64_t count = static_cast<int64_t>(groups.size());
  const int parts = linear || workers == 1 ? 1 : static_cast<int>(ceil_div(4 * workers, max(count, 2)));

  const int64_t worker_bytes = context.kernels.get_scratch_bytes(discriminators, pass.batch.rows);
  char* scratch = scratch_memory.reserve(workers * worker_bytes);
  // One set of sums per task, so that they are reduced in a fixed order.
  const int64_t sums = sink.kind == Sink::square_sum ? 2 * discriminators.depth : 0;
  std::vector<double> squares(count * parts * sums);
  run_tasks(count * parts, workers, [&](int64_t task, int worker) {
    const GradientTask gradient_task{groups[task / parts], static_cast<int>(task % parts), parts};
    Sink task_sink = sink;
    task_sink.squares = squares.data() + task * sums;
    context.kernels.compute_gradients(discriminators, pass, gradient_task, task_sink,
                                      scratch + worker * worker_bytes);
  });
  for (size_t i = 0; i < squares.size(); ++i) sink.squares[i % sums] += squares[i];

  if (is_update) {
    [[maybe_unused]] const FlushSubnormals guard;
    for (int64_t k = 0; k < pairs.classes; ++k) {
      advance_pending(sink.step, every_class || (!is_skipped && count_pairs(pairs, k)),
                      discriminators.pending + 4 * k);
    }
  }
}

}  // namespace pda
