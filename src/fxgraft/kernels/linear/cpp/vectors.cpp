// out = x @ weight.T + bias, for an x of few rows and a weight that is read where it lies, in either order.
//
// Each thread streams its share of the weight from memory once, a tile at a time, and multiplies the tile with
// every row of x while the next tile is being fetched. Sums are kept in float32. This file holds what the kernels
// share, and few_rows.py joins them to it.
// Build with -DBFLOAT16 for bfloat16 tensors; the default is float32.

#include <omp.h>
#include <stddef.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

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

inline float* allocate(int64_t floats) {
  return static_cast<float*>(aligned_alloc(kCacheLine, (floats * 4 / kCacheLine + 1) * kCacheLine));
}
