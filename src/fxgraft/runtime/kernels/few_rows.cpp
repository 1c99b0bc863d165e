// out = x @ weight.T + bias, for an x of few rows and a weight that is read where it lies, in either order.
//
// Each thread streams its share of the weight from memory once, a tile at a time, and multiplies the tile with
// every row of x while the next tile is being fetched. Sums are kept in float32.
// Build with -DBFLOAT16 for bfloat16 tensors; the default is float32.

#include <omp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

namespace {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

// kRows * kOutputs sums, kRows vectors of x and one of the weight fill 16 registers.
constexpr int kRows = 3;
constexpr int kOutputs = 4;
constexpr int kDepths = 8;  // The height of a tile of a weight that lies depth first.
constexpr int kCacheLine = 64;
constexpr int64_t kLeastWorkForThreads = 1 << 15;

typedef float Floats __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Words __attribute__((vector_size(kLanes * 4)));
typedef float Quad __attribute__((vector_size(16)));

template <class To>
inline To load(const void* from) {
  To value;
  memcpy(&value, from, sizeof value);
  return value;
}

inline float widen(float value) { return value; }
inline Floats load_part(const float* from, int) { return load<Floats>(from); }

#ifdef BFLOAT16
typedef uint16_t Element;

inline float widen(Element value) {
  const uint32_t bits = uint32_t(value) << 16;
  return load<float>(&bits);
}

inline Element narrow(float value) {
  const uint32_t bits = load<uint32_t>(&value);
  const bool is_nan = (bits & 0x7fffffff) > 0x7f800000;
  return is_nan ? 0x7fc0 : Element((bits + 0x7fff + ((bits >> 16) & 1)) >> 16);  // To nearest, ties to even.
}

// One load holds two vectors: the elements at even places and those at odd places.
inline Floats load_part(const Element* from, int part) {
  const Words pairs = load<Words>(from);
  return (Floats)(part == 0 ? pairs << 16 : pairs & 0xffff0000u);
}
#else
typedef float Element;

inline Element narrow(float value) { return value; }
#endif

template <class T>
constexpr int kParts = sizeof(float) / sizeof(T);
template <class T>
constexpr int kStep = kLanes * kParts<T>;

struct Problem {
  const float* x;  // Packed, with rows x_stride apart.
  const Element* weight;
  const Element* bias;
  Element* out;
  int64_t rows, outputs, depth, x_stride, weight_stride;
};

template <class T>
struct Tile {
  const T* data;
  int64_t stride, output;
  int count;
};

// Widens a row, with each whole step in the order that load_part gives.
void pack(const Element* from, float* to, int64_t depth) {
  int64_t k = 0;
  for (; k + kStep<Element> <= depth; k += kStep<Element>) {
    for (int part = 0; part < kParts<Element>; ++part) {
      const Floats values = load_part(from + k, part);
      memcpy(to + k + part * kLanes, &values, sizeof values);
    }
  }
  for (; k < depth; ++k) to[k] = widen(from[k]);
}

// Holds a vector in a register; the compiler would rather load it again at each use.
inline Floats pinned(Floats values) {
#ifdef __x86_64__
  asm("" : "+v"(values));
#endif
  return values;
}

inline Quad fold(Floats values) {
  Quad sum = load<Quad>(&values);
  for (int at = 16; at < kLanes * 4; at += 16) sum += load<Quad>(reinterpret_cast<const char*>(&values) + at);
  return sum;
}

// The sum of each of four vectors.
inline Quad totals(const Floats (&sums)[kOutputs]) {
  const Quad a = fold(sums[0]), b = fold(sums[1]), c = fold(sums[2]), d = fold(sums[3]);
  const Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  const Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
  return Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
}

// Rows [row, row + Rows) of x against one tile. Each step asks for the memory at `ahead`, then moves that by `pace`.
template <int Rows, class T>
void multiply(const Problem& p, const Tile<T>& tile, int64_t row, uintptr_t ahead, int64_t pace) {
  const int64_t output = tile.output;
  const int count = tile.count;
  const float* x[Rows];
  const T* weight[kOutputs];  // A last tile that is not full repeats its first row.
  for (int i = 0; i < Rows; ++i) x[i] = p.x + (row + i) * p.x_stride;
  for (int j = 0; j < kOutputs; ++j) weight[j] = tile.data + (j < count ? j : 0) * tile.stride;

  const int64_t whole = p.depth / kStep<T> * kStep<T>;
  Floats sums[Rows][kOutputs] = {};
  for (int64_t k = 0; k < whole; k += kStep<T>, ahead += pace) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead));
    for (int line = kCacheLine; line < pace && line < kOutputs * kLanes * 4; line += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead + line));
    }
#pragma GCC unroll 2
    for (int part = 0; part < kParts<T>; ++part) {
      Floats inputs[Rows];
#pragma GCC unroll 4
      for (int i = 0; i < Rows; ++i) inputs[i] = pinned(load<Floats>(x[i] + k + part * kLanes));
#pragma GCC unroll 4
      for (int j = 0; j < kOutputs; ++j) {
        const Floats weights = pinned(load_part(weight[j] + k, part));
#pragma GCC unroll 4
        for (int i = 0; i < Rows; ++i) sums[i][j] += inputs[i] * weights;
      }
    }
  }

  Quad results[Rows];
#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) results[i] = totals(sums[i]);
  for (int64_t k = whole; k < p.depth; ++k) {
    const Quad weights{widen(weight[0][k]), widen(weight[1][k]), widen(weight[2][k]), widen(weight[3][k])};
    for (int i = 0; i < Rows; ++i) results[i] += x[i][k] * weights;
  }
  for (int j = 0; j < count; ++j) {
    const float bias = p.bias ? widen(p.bias[output + j]) : 0.0f;
    for (int i = 0; i < Rows; ++i) p.out[(row + i) * p.outputs + output + j] = narrow(results[i][j] + bias);
  }
}

// All rows of x against one tile. The passes over it share the fetching of the next tile evenly.
template <class T>
void multiply_rows(const Problem& p, const Tile<T>& tile) {
  const int64_t passes = (p.rows + kRows - 1) / kRows;
  const int64_t pace = (kOutputs * kStep<T> * sizeof(Element) + passes - 1) / passes;
  const int64_t next = (tile.output + kOutputs) * p.weight_stride * sizeof(Element);
  uintptr_t ahead = reinterpret_cast<uintptr_t>(p.weight) + next;
  for (int64_t row = 0; row < p.rows; row += kRows, ahead += pace * (p.depth / kStep<T>)) {
    const int64_t left = p.rows - row;
    (left == 1 ? multiply<1, T> : left == 2 ? multiply<2, T> : multiply<kRows, T>)(p, tile, row, ahead, pace);
  }
}

// A narrow tile that several passes read is widened once, into `scratch`.
void multiply_tile(const Problem& p, int64_t output, float* scratch) {
  const int count = p.outputs - output < kOutputs ? p.outputs - output : kOutputs;
  const Element* weight = p.weight + output * p.weight_stride;
  if (kParts<Element> == 1 || p.rows <= kRows) {
    return multiply_rows(p, Tile<Element>{weight, p.weight_stride, output, count});
  }
  for (int j = 0; j < count; ++j) pack(weight + j * p.weight_stride, scratch + j * p.x_stride, p.depth);
  multiply_rows(p, Tile<float>{scratch, p.x_stride, output, count});
}

// Adds what depths [k, k + Depths) give to `sums`, whose rows are in the order that pack gives.
template <int Depths>
void add_depths(const Problem& p, int64_t k, float* sums, int64_t sums_stride) {
  const Element* weight = p.weight + k * p.weight_stride;
  const int64_t whole = p.outputs / kStep<Element> * kStep<Element>;
  uintptr_t ahead = reinterpret_cast<uintptr_t>(weight) + Depths * p.weight_stride * sizeof(Element);
  for (int64_t output = 0; output < whole; output += kStep<Element>) {
    for (int line = 0; line < Depths * kLanes * 4; line += kCacheLine, ahead += kCacheLine) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead));
    }
    for (int part = 0; part < kParts<Element>; ++part) {
      Floats weights[Depths];
#pragma GCC unroll 8
      for (int j = 0; j < Depths; ++j) weights[j] = pinned(load_part(weight + j * p.weight_stride + output, part));
      for (int64_t row = 0; row < p.rows; ++row) {
        float* at = sums + row * sums_stride + output + part * kLanes;
        Floats sum = load<Floats>(at);
#pragma GCC unroll 8
        for (int j = 0; j < Depths; ++j) sum += p.x[row * p.x_stride + k + j] * weights[j];
        memcpy(at, &sum, sizeof sum);
      }
    }
  }
  for (int64_t output = whole; output < p.outputs; ++output) {
    for (int64_t row = 0; row < p.rows; ++row) {
      for (int j = 0; j < Depths; ++j) {
        sums[row * sums_stride + output] += p.x[row * p.x_stride + k + j] * widen(weight[j * p.weight_stride + output]);
      }
    }
  }
}

// Where pack puts element `index` of a row of `count`.
inline int64_t packed_place(int64_t index, int64_t count) {
  const int64_t within = index % kStep<Element>, start = index - within;
  if (start + kStep<Element> > count) return index;
  return start + within % kParts<Element> * kLanes + within / kParts<Element>;
}

}  // namespace

// In both functions x and out are contiguous, and bias may be null. They return 0, or 1 if memory ran out.

// For a weight whose outputs lie side by side. Each thread sums a share of the depth.
extern "C" int linear_depth_first(const Element* x, const Element* weight, const Element* bias, Element* out,
                                  int64_t rows, int64_t outputs, int64_t depth, int64_t weight_stride,
                                  int64_t threads) {
  const int64_t line = kCacheLine / sizeof(float);
  const int64_t sums_stride = (outputs / line + 1) * line, share = rows * sums_stride;
  if (rows * outputs * depth < kLeastWorkForThreads) threads = 1;
  float* sums = static_cast<float*>(aligned_alloc(kCacheLine, (threads * share + (rows * depth / line + 1) * line) * 4));
  if (!sums) return 1;
  float* wide = sums + threads * share;
  for (int64_t at = 0; at < rows * depth; ++at) wide[at] = widen(x[at]);

  const Problem problem{wide, weight, bias, out, rows, outputs, depth, depth, weight_stride};
  const int64_t tiles = depth / kDepths;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t thread = 0; thread < threads; ++thread) {
    float* own = static_cast<float*>(memset(sums + thread * share, 0, share * 4));
    for (int64_t tile = tiles * thread / threads; tile < tiles * (thread + 1) / threads; ++tile) {
      add_depths<kDepths>(problem, tile * kDepths, own, sums_stride);
    }
  }
  for (int64_t k = tiles * kDepths; k < depth; ++k) add_depths<1>(problem, k, sums, sums_stride);
  for (int64_t thread = 1; thread < threads; ++thread) {
    for (int64_t at = 0; at < share; ++at) sums[at] += sums[thread * share + at];
  }
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t output = 0; output < outputs; ++output) {
      const float sum = sums[row * sums_stride + packed_place(output, outputs)];
      out[row * outputs + output] = narrow(bias ? sum + widen(bias[output]) : sum);
    }
  }
  free(sums);
  return 0;
}

// For a weight whose rows are its outputs, as nn.Linear has it.
extern "C" int linear_few_rows(const Element* x, const Element* weight, const Element* bias, Element* out,
                               int64_t rows, int64_t outputs, int64_t depth, int64_t weight_stride, int64_t threads) {
  const int64_t line = kCacheLine / sizeof(float);
  const int64_t x_stride = (depth / line + 1) * line;
  float* packed = static_cast<float*>(aligned_alloc(kCacheLine, (rows + threads * kOutputs) * x_stride * 4));
  if (!packed) return 1;
  for (int64_t row = 0; row < rows; ++row) pack(x + row * depth, packed + row * x_stride, depth);

  const Problem problem{packed, weight, bias, out, rows, outputs, depth, x_stride, weight_stride};
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * outputs * depth >= kLeastWorkForThreads)
  for (int64_t output = 0; output < outputs; output += kOutputs) {
    multiply_tile(problem, output, packed + (rows + omp_get_thread_num() * kOutputs) * x_stride);
  }
  free(packed);
  return 0;
}
