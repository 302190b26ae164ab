#include "linear.h"

#include <algorithm>
#include <bit>
#include <cfenv>
#include <vector>

#include "copies.h"
#include "rowwise.h"
#include "scratch.h"
#include "waves.h"

namespace strata {
namespace {

// Rows of activations, packed once for each way in which the matrices will read them.
class Packed {
 public:
  Packed(Runner run, Scratch& scratch, int64_t rows, std::span<const Matrix> readers) {
    forms_.reserve(readers.size());
    for (const Matrix& w : readers) {
      const TypeKernels& kernels = run.of(w);
      auto same = std::ranges::find_if(forms_, [&](Form form) { return form.kernels->pack == kernels.pack; });
      const bool is_new = same == forms_.end();
      forms_.push_back({.kernels = &kernels, .offset = is_new ? row_bytes_ : same->offset, .is_new = is_new});
      if (is_new) row_bytes_ += round_up(kernels.packed_bytes(w.cols), kCacheLine);
    }
    row_bytes_ |= kCacheLine;  // with an odd count of lines, the rows spread over the sets of the cache
    data_ = scratch.get<uint8_t>(rows * row_bytes_);
  }

  // Packs all the rows of x.
  Packed(Runner run, Scratch& scratch, const float* x, int64_t rows, std::span<const Matrix> readers)
      : Packed(run, scratch, rows, readers) {
    const int64_t cols = readers[0].cols;
    each_piece(run, rows, cols, [&](int64_t r) { write(r, 0, x + r * cols, cols); });
  }

  // Packs some of a row's values, from a column that is a multiple of kMostGroup.
  void write(int64_t r, int64_t first, const float* values, int64_t count) const {
    for (const Form& form : forms_) {
      uint8_t* place = data_ + r * row_bytes_ + form.offset + (first ? form.kernels->packed_bytes(first) : 0);
      if (form.is_new) form.kernels->pack(values, count, place);
    }
  }

  const void* row(int64_t r, size_t reader) const { return data_ + r * row_bytes_ + forms_[reader].offset; }

 private:
  struct Form {
    const TypeKernels* kernels;
    int64_t offset;
    bool is_new;  // else an earlier reader's serves
  };

  std::vector<Form> forms_;  // by reader
  int64_t row_bytes_ = 0;
  uint8_t* data_;
};

template <class In, class Out>
void multiply(Runner run, const Matrix& w, const Task& task, In in, Out out, int stretches = 1) {
  const void* x[kBatch];
  float* y[kBatch];
  for (int64_t r = task.begin; r < task.end; ++r) {
    x[r - task.begin] = in(r);
    y[r - task.begin] = out(r);
  }
  run.of(w).multiply({
      .w = w,
      .first = task.first,
      .last = task.last,
      .x = x,
      .out = y,
      .count = task.end - task.begin,
      .streams = run.streams,
      .stretches = stretches,
  });
}

// On the outputs that a task has made of one row.
void apply(const Affine& affine, int64_t matrix, int64_t height, const Task& task, float* __restrict y) {
  if (affine.scales) {
    const float scale = affine.scales[matrix];
    for (int64_t i = task.first; i < task.last; ++i) y[i] *= scale;
  }
  if (affine.biases) {
    const float* __restrict bias = affine.biases + matrix * height;
    for (int64_t i = task.first; i < task.last; ++i) y[i] += bias[i];
  }
}

// `stretches` in arithmetic.py.
int stretches_of_expert(const Matrix& w) {
  return std::clamp<int>(std::bit_floor<uint64_t>(w.cols / 128), 4, 16);
}

// XLA's threads flush denormals, and a card does not. The pool's helpers follow their caller.
class KeepingDenormals {
 public:
  KeepingDenormals() {
    std::fegetenv(&before_);
    std::fesetenv(FE_DFL_ENV);
  }
  KeepingDenormals(const KeepingDenormals&) = delete;
  ~KeepingDenormals() { std::fesetenv(&before_); }

 private:
  std::fenv_t before_;
};

thread_local Scratch packed_scratch, gated_scratch, hidden_scratch;

}  // namespace

void dense(Runner run, const float* x, int64_t rows, std::span<const Matrix> weights, float* const* out) {
  if (!rows) return;
  Copies copies;
  std::vector<Job> jobs;
  jobs.reserve(weights.size());
  for (const Matrix& w : weights) {
    jobs.push_back({.w = current_form(w, copies.find(run.kernels, w)), .begin = 0, .end = rows});
  }
  Packed packed(run, packed_scratch, x, rows, weights);
  for_each_task(run, jobs, kRowStep, [&](const Task& task) {
    const size_t m = task.job;
    auto input = [&](int64_t r) { return packed.row(r, m); };
    multiply(run, jobs[m].w, task, input, [&](int64_t r) { return out[m] + r * weights[m].rows; });
  });
}

void by_head(Runner run, const float* x, int64_t rows, int64_t heads, const Stack& stack, float* out) {
  if (!rows) return;
  Copies copies;
  Tracked* entries = copies.find(run.kernels, stack.first);
  std::vector<Job> jobs;
  for (int64_t h = 0; h < heads; ++h) {
    jobs.push_back({.w = current_form(stack[h], entries ? entries + h : nullptr), .begin = 0, .end = rows});
  }
  Packed packed(run, packed_scratch, x, rows * heads, {&stack.first, 1});
  for_each_task(run, jobs, kRowStep, [&](const Task& task) {
    const size_t h = task.job;
    auto input = [&](int64_t r) { return packed.row(r * heads + h, 0); };
    auto output = [&](int64_t r) { return out + (r * heads + h) * stack.first.rows; };
    multiply(run, jobs[h].w, task, input, output);
  });
}

void experts(Runner run, const float* x, const int32_t* ids, int64_t rows, int64_t slots, const Glu& glu,
             float* out, const int32_t* places) {
  const KeepingDenormals exactly;
  const Stack &gate = glu.stacks[Glu::kGate], &up = glu.stacks[Glu::kUp], &down = glu.stacks[Glu::kDown];
  std::vector<int32_t> order;  // the slots to fill, grouped by expert so that each is read once
  order.reserve(rows * slots);
  for (int32_t slot = 0; slot < rows * slots; ++slot) {
    if (ids[slot] >= 0) order.push_back(slot);
  }
  std::ranges::sort(order, {}, [&](int32_t slot) { return std::pair(ids[slot], slot); });
  // With an odd count of lines, the hidden rows spread over the sets of the cache.
  const int64_t count = order.size(), width = round_up(gate.first.rows, kMostLanes) | kMostLanes;

  Waves waves(glu.stacks);
  waves.look_ahead(run, x, rows);
  Copies copies;
  auto jobs_of = [&](const Stack& stack) {
    Tracked* entries = copies.find(run.kernels, stack.first);
    std::vector<Job> jobs;
    jobs.reserve(count);
    for (int64_t i = 0; i < count; ++i) {
      int32_t expert = ids[order[i]];
      if (i == 0 || expert != ids[order[i - 1]]) {
        jobs.push_back({.w = current_form(stack[expert], entries ? entries + expert : nullptr), .begin = i});
      }
      jobs.back().end = i + 1;
    }
    return jobs;
  };
  const std::vector<Job> chosen[] = {jobs_of(gate), jobs_of(up), jobs_of(down)};
  for (size_t i = 0; i < chosen[0].size(); ++i) {
    const bool has_copy = std::ranges::all_of(chosen, [&](const auto& jobs) { return jobs[i].w.repacked; });
    waves.choose(ids[order[chosen[0][i].begin]], chosen[0][i].end - chosen[0][i].begin, has_copy);
  }
  auto product = [&](Glu::Part part, const Job& job, const Task& task, auto input, auto output) {
    multiply(run, job.w, task, input, output, stretches_of_expert(job.w));
    for (int64_t r = task.begin; r < task.end; ++r) {
      apply(glu.affines[part], ids[order[r]], job.w.rows, task, output(r));
    }
  };

  const Matrix readers[] = {gate.first, up.first};
  const Packed input(run, packed_scratch, x, rows, readers),
      gated(run, gated_scratch, count, {&down.first, 1});
  std::vector<Job> jobs[Glu::kParts];  // of one wave
  // A task makes its part of the hidden rows from start to finish, while that is in its core's cache.
  auto inward = [&](const Task& task) {
    float* hidden = hidden_scratch.get<float>(2 * (task.end - task.begin) * width);
    auto row_of = [&](int64_t r, Glu::Part part) { return hidden + (2 * (r - task.begin) + part) * width; };
    for (Glu::Part part : {Glu::kGate, Glu::kUp}) {
      auto in = [&](int64_t r) { return input.row(order[r] / slots, part); };
      product(part, jobs[part][task.job], task, in, [&](int64_t r) { return row_of(r, part); });
    }
    for (int64_t r = task.begin; r < task.end; ++r) {
      float* own = row_of(r, Glu::kGate) + task.first;
      run.kernels.activate(glu.activation, own, row_of(r, Glu::kUp) + task.first, task.last - task.first);
      gated.write(r, task.first, own, task.last - task.first);
    }
  };
  auto outward = [&](const Task& task) {
    const Job& job = jobs[Glu::kDown][task.job];
    auto in = [&](int64_t r) { return gated.row(r, 0); };
    auto output = [&](int64_t r) { return out + (places ? places[order[r]] : order[r]) * job.w.rows; };
    product(Glu::kDown, job, task, in, output);
  };
  for (std::span<const Waves::Arrival> wave; !(wave = waves.next()).empty();) {
    for (size_t part = 0; part < Glu::kParts; ++part) {
      jobs[part].resize(wave.size());
      for (size_t i = 0; i < wave.size(); ++i) {
        jobs[part][i] = chosen[part][wave[i].choice];
        jobs[part][i].w.data = wave[i].data[part];
      }
    }
    for_each_task(run, jobs[Glu::kGate], kMostGroup, inward);
    for_each_task(run, jobs[Glu::kDown], kRowStep, outward);
  }
}

}  // namespace strata
