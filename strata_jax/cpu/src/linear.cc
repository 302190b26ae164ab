#include "linear.h"

#include <algorithm>
#include <vector>

#include "scratch.h"

namespace strata {
namespace {

// The activation rows of one task, and their bytes: they must stay in the second-level cache.
constexpr int64_t kBatch = 128, kBatchBytes = 512 << 10;

int64_t round_up(int64_t n, int64_t step) { return (n + step - 1) / step * step; }

// Rows of activations, packed for the matrices that will read them.
class Packed {
 public:
  Packed(Runner run, Scratch& scratch, const float* x, int64_t rows, int64_t stride, std::span<const Matrix> readers) {
    int64_t cols = readers[0].cols;
    for (const Matrix& w : readers) bytes_[is_float(w.type)] = run.kernels.packed_bytes(is_float(w.type), cols);
    data_ = scratch.get<uint8_t>(rows * (bytes_[0] + bytes_[1]));
    int64_t step = std::max<int64_t>(1, 32768 / cols);
    parallel_for(run.budget, (rows + step - 1) / step, [&](int64_t task) {
      for (int64_t r = task * step; r < std::min(rows, (task + 1) * step); ++r) {
        for (bool floats : {false, true}) {
          if (bytes_[floats]) run.kernels.pack(floats, x + r * stride, cols, at(r, floats));
        }
      }
    });
  }

  const void* row(int64_t r, const Matrix& reader) const { return at(r, is_float(reader.type)); }

 private:
  uint8_t* at(int64_t r, bool floats) const { return data_ + r * (bytes_[0] + bytes_[1]) + floats * bytes_[0]; }

  uint8_t* data_;
  size_t bytes_[2] = {};
};

// Weight rows `first` to `last` of one matrix, times activation rows `begin` to `end`.
struct Task {
  int64_t matrix, first, last, begin, end;
};

struct Product {
  int64_t matrix, begin, end;
};

// Long tasks stream memory best and short ones end together, so tasks shrink as the work runs out.
template <class Shape>
std::vector<Task> plan_tasks(Runner run, std::span<const Product> products, Shape shape) {
  constexpr int64_t kLeast = 24 << 10, kMost = 16 << 20;  // weight bytes, counted once for each activation row
  int64_t remaining = 0, threads = std::min(run.budget.pool, run.budget.stage);
  for (const Product& p : products) remaining += shape(p.matrix).rows * shape(p.matrix).row_bytes * (p.end - p.begin);
  std::vector<Task> tasks;
  for (const Product& p : products) {
    const Matrix& w = shape(p.matrix);
    int64_t most = std::clamp<int64_t>(kBatchBytes / run.kernels.packed_bytes(is_float(w.type), w.cols), 8, kBatch);
    int64_t rows = p.end - p.begin, batches = std::max<int64_t>(1, (rows + most - 1) / most);
    for (int64_t begin = p.begin, batch = round_up((rows + batches - 1) / batches, 4); begin < p.end; begin += batch) {
      int64_t end = std::min(p.end, begin + batch), cost = w.row_bytes * (end - begin);
      for (int64_t first = 0, last; first < w.rows; first = last) {
        int64_t share = std::clamp(2 * remaining / (3 * threads), kLeast, kMost);
        last = std::min(w.rows, first + round_up(share / cost + 1, 16));
        remaining -= (last - first) * cost;
        tasks.push_back({p.matrix, first, last, begin, end});
      }
    }
  }
  return tasks;
}

template <class In, class Out>
void multiply(Runner run, const Matrix& w, const Task& task, In in, Out out) {
  const void* x[kBatch];
  float* y[kBatch];
  for (int64_t r = task.begin; r < task.end; ++r) x[r - task.begin] = in(r), y[r - task.begin] = out(r);
  run.kernels.multiply(w, task.first, task.last, x, y, task.end - task.begin);
}

thread_local Scratch packed_scratch, hidden_scratch;

}  // namespace

void dense(Runner run, const float* x, int64_t rows, std::span<const Matrix> weights, float* const* out) {
  Packed packed(run, packed_scratch, x, rows, weights[0].cols, weights);
  std::vector<Product> products;
  for (size_t m = 0; m < weights.size(); ++m) products.push_back({int64_t(m), 0, rows});
  auto tasks = plan_tasks(run, products, [&](int64_t m) -> const Matrix& { return weights[m]; });
  parallel_for(run.budget, tasks.size(), [&](int64_t i) {
    const Matrix& w = weights[tasks[i].matrix];
    multiply(run, w, tasks[i], [&](int64_t r) { return packed.row(r, w); },
             [&](int64_t r) { return out[tasks[i].matrix] + r * w.rows; });
  });
}

void experts(Runner run, const float* x, const int32_t* ids, int64_t rows, int64_t slots, const Stack& gate,
             const Stack& up, const Stack& down, float* out) {
  std::vector<int32_t> order;  // the slots to fill, grouped by expert so that each is read once
  for (int32_t slot = 0; slot < rows * slots; ++slot) {
    if (ids[slot] >= 0) order.push_back(slot);
  }
  std::stable_sort(order.begin(), order.end(), [&](int32_t a, int32_t b) { return ids[a] < ids[b]; });
  int64_t count = order.size(), width = round_up(gate.first.rows, 16);
  std::vector<Product> groups;
  for (int64_t i = 0; i < count; ++i) {
    if (groups.empty() || groups.back().matrix != ids[order[i]]) groups.push_back({ids[order[i]], i, i});
    ++groups.back().end;
  }

  float* hidden = hidden_scratch.get<float>(2 * count * width);
  const Matrix readers[] = {gate.first, up.first};
  Packed input(run, packed_scratch, x, rows, gate.first.cols, readers);
  auto tasks = plan_tasks(run, groups, [&](int64_t) -> const Matrix& { return gate.first; });
  parallel_for(run.budget, tasks.size(), [&](int64_t i) {
    const Task& task = tasks[i];
    for (int part : {0, 1}) {
      Matrix w = (part ? up : gate)[task.matrix];
      multiply(run, w, task, [&](int64_t r) { return input.row(order[r] / slots, w); },
               [&](int64_t r) { return hidden + (2 * r + part) * width; });
    }
    for (int64_t r = task.begin; r < task.end; ++r) {
      float* gated = hidden + 2 * r * width + task.first;
      run.kernels.swiglu(gated, gated + width, task.last - task.first);
    }
  });

  Packed gated(run, packed_scratch, hidden, count, 2 * width, {&down.first, 1});
  tasks = plan_tasks(run, groups, [&](int64_t) -> const Matrix& { return down.first; });
  parallel_for(run.budget, tasks.size(), [&](int64_t i) {
    Matrix w = down[tasks[i].matrix];
    multiply(run, w, tasks[i], [&](int64_t r) { return gated.row(r, w); },
             [&](int64_t r) { return out + order[r] * w.rows; });
  });
}

}  // namespace strata
