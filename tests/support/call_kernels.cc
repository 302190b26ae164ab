// Calls the library of one instruction set without Python, so that it can run under an emulator.
//
//   call_kernels LIBRARY products TYPE ROWS COLS ROW_BYTES CODEBOOK_BYTES < codebook, weights, kRows rows
//   call_kernels LIBRARY attention|latent|delta|rest
//
// It writes the results to standard output, as floats.
#include <dlfcn.h>

#include <cstdio>
#include <cstdlib>
#include <random>
#include <string>
#include <vector>

#include "../../strata_jax/kernels/native/src/kernels.h"
#include "../../strata_jax/kernels/native/src/scratch.h"

using namespace strata;
using Floats = std::vector<float>;

constexpr int64_t kRows = 7;

template <class T>
std::vector<T> read(size_t count) {
  std::vector<T> items(count);
  if (std::fread(items.data(), sizeof(T), count, stdin) != count) std::abort();
  return items;
}

void write(const Floats& values) { std::fwrite(values.data(), sizeof(float), values.size(), stdout); }

// The same numbers on every processor, which a standard distribution does not promise.
template <class T = float>
std::vector<T> random(size_t count, float low = -1, float high = 1) {
  static std::mt19937 bits;
  std::vector<T> items(count);
  for (T& item : items) item = T(low + (high - low) * float(bits() % 1024) / 1024);
  return items;
}

// The first one, two, three and kRows rows: in place, and then repacked if the type can be.
void products(const Kernels& kernels, Matrix w, size_t codebook_bytes) {
  const TypeKernels& type = *kernels.of_type(w.type);
  const auto codebook = read<int8_t>(codebook_bytes);
  const auto weights = read<uint8_t>(w.rows * w.row_bytes);
  const auto x = read<float>(kRows * w.cols);
  if (type.set_codebook) type.set_codebook(codebook.data());
  w.data = weights.data();

  Scratch packed[kRows], copy;
  const void* in[kRows];
  for (int64_t r = 0; r < kRows; ++r) {
    uint8_t* own = packed[r].get<uint8_t>(type.packed_bytes(w.cols));
    type.pack(&x[r * w.cols], w.cols, own);
    in[r] = own;
  }
  auto multiply = [&] {
    for (int64_t count : {int64_t(1), int64_t(2), int64_t(3), kRows}) {
      Floats y(count * w.rows);
      float* out[kRows];
      for (int64_t r = 0; r < count; ++r) out[r] = &y[r * w.rows];
      type.multiply({.w = w,
                     .first = 0,
                     .last = w.rows,
                     .x = in,
                     .out = out,
                     .count = count,
                     .streams = 1,
                     .stretches = 16});
      write(y);
    }
  };
  multiply();
  if (!type.repack) return;
  uint8_t* repacked = copy.get<uint8_t>(type.repacked_bytes(w.rows, w.cols));
  type.repack(w, 0, w.rows, repacked);
  w.repacked = repacked;
  multiply();
}

constexpr int32_t kTable[] = {2, 0, 1};
constexpr int64_t kPage = 64, kPositions = 3 * kPage;
constexpr Pages kPages = {.table = kTable, .size = kPage, .stride = kPage};

// Over int8 keys and values, for one row and for several.
void attention(const Kernels& kernels, bool latent) {
  constexpr int64_t kWidth = 64, kGroup = 32, kHeads = 4;
  const auto items = random<int8_t>(2 * kPositions * kWidth, -127, 127);
  const auto scales = random(2 * kPositions * kWidth / kGroup, 0.001, 0.01);
  auto cached = [&](int64_t first) {
    return Cached{&items[first * kWidth], &scales[first * kWidth / kGroup], 1, kWidth, kGroup};
  };
  for (int64_t rows : {1, 9}) {
    const Floats q = random(rows * kHeads * 2 * kWidth), sinks = random(kHeads);
    Floats out(rows * kHeads * kWidth);
    kernels.attend({
        .q = q.data(),
        .out = out.data(),
        .sinks = sinks.data(),
        .rows = rows,
        .heads = kHeads,
        .all_heads = kHeads,
        .keys = cached(0),
        .values = cached(kPositions),
        .latent = latent,
        .pages = kPages,
        .chosen = nullptr,
        .visible = 150,
        .window = INT32_MAX,
    });
    write(out);
  }
}

void delta(const Kernels& kernels) {
  constexpr int64_t kSize = 32, kSteps = 6;
  Floats memory = random(kSize * kSize), out(kSteps * kSize);
  const Floats k = random(kSteps * kSize, -0.2, 0.2), v = random(kSteps * kSize), q = random(kSteps * kSize);
  const Floats beta = random(kSteps, 0, 1), decay = random(kSteps, -1, 0);
  kernels.delta({
      .memory = memory.data(),
      .k = k.data(),
      .v = v.data(),
      .beta = beta.data(),
      .decay = decay.data(),
      .size = kSize,
      .capacity = kSteps,
      .k_stride = kSize,
      .v_stride = kSize,
      .gate_stride = 1,
      .q = q.data(),
      .out = out.data(),
      .folded = 0,
      .settled = 3,
      .start = 2,
      .stop = kSteps,
      .empty = false,
  });
  write(out);
  write(memory);
}

void rest(const Kernels& kernels) {
  constexpr int64_t kSize = 1008, kWidth = 32, kHeads = 4, kBlocks = 150;
  const Floats logits = random(kSize, -4, 4), q = random(kHeads * kWidth), keys = random(kPositions * kWidth);
  Floats gates = logits, shares(kSize - 3), scores(kBlocks);
  kernels.activate({.slope = 1, .cubic = 0.04, .limit = 3, .lift = 1}, gates.data(), logits.data(), kSize);
  kernels.sigmoid(logits.data(), shares.data(), shares.size());
  kernels.score_blocks({q.data(), kHeads, kWidth, keys.data(), kPages, kBlocks, scores.data()});
  Floats sampled = {kernels.log_sum_exp(logits.data(), kSize - 3)};
  for (Filters filters : {Filters{0, 0, 1, 0}, Filters{1, 0, 1, 0}, Filters{0.8, 40, 0.9, 0.05}}) {
    for (uint32_t position = 0, seed[] = {1, 2}; position < 8; ++position)
      sampled.push_back(kernels.choose(logits.data(), kSize - 3, filters, seed, position));
  }
  for (const Floats& values : {gates, shares, scores, sampled}) write(values);
}

int main(int, char** words) {
  void* library = dlopen(words[1], RTLD_NOW);
  if (!library) return std::fputs(dlerror(), stderr), 1;
  const Kernels& kernels = *reinterpret_cast<const Kernels* (*)()>(dlsym(library, "strata_kernels"))();
  const std::string what = words[2];
  auto number = [&](int i) { return std::atoi(words[3 + i]); };
  if (what == "products") {
    products(kernels, {.type = number(0), .rows = number(1), .cols = number(2), .row_bytes = number(3)},
             number(4));
  } else if (what == "attention" || what == "latent") {
    attention(kernels, what == "latent");
  } else {
    what == "delta" ? delta(kernels) : rest(kernels);
  }
}
