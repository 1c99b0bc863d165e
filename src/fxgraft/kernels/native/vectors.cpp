// What the kernels share: vectors of floats, and the library's element type. Sums are kept in float32.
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

// Loads a vector, or `count` elements if that is less.
inline Floats load_some(const float* from, int count) {
  if (count >= kLanes) return load<Floats>(from);
  Floats values = {};
  memcpy(&values, from, count * sizeof(float));
  return values;
}

#ifdef BFLOAT16
typedef uint16_t Elements __attribute__((vector_size(kLanes * 2)));

inline Floats rounded(Floats values) {
  const Words bits = (Words)values;
  return (Floats)((values != values ? 0x7fc00000u + Words{} : bits + 0x7fff + ((bits >> 16) & 1)) & 0xffff0000u);
}

inline Floats load_some(const Element* from, int count) {
  Elements values = {};
  if (count >= kLanes) values = load<Elements>(from);
  else
    for (int at = 0; at < count; ++at) values[at] = from[at];
  return (Floats)(__builtin_convertvector(values, Words) << 16);
}

inline Elements narrowed(Floats values) {
#ifdef __AVX512BF16__
  Elements result;
  asm("vcvtneps2bf16 %1, %0" : "=v"(result) : "v"(values));
  return result;
#else
  return __builtin_convertvector((Words)rounded(values) >> 16, Elements);
#endif
}
#else
inline Floats rounded(Floats values) { return values; }
inline Floats narrowed(Floats values) { return values; }
#endif

template <class T>
inline void store_some(Floats values, T* to, int count) {
  const auto whole = [&] {
    if constexpr (sizeof(T) == sizeof(float)) return values;
    else return narrowed(values);
  }();
  if (count >= kLanes) return void(memcpy(to, &whole, sizeof whole));
  const auto part = whole;  // So that only this one has to lie in memory.
  memcpy(to, &part, count * sizeof(T));
}

template <class T>
constexpr int kParts = sizeof(float) / sizeof(T);
template <class T>
constexpr int kStep = kLanes * kParts<T>;

// A step takes four bytes of each operand: a float, or two bfloat16 where the CPU multiplies those.
#if defined(BFLOAT16) && defined(__AVX512BF16__)
constexpr int kDepthsAStep = 2;

inline void add_product(Floats& sum, Floats inputs, Floats weights) {
  asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(inputs), "v"(weights));
}
#else
constexpr int kDepthsAStep = 1;

inline void add_product(Floats& sum, Floats inputs, Floats weights) { sum += inputs * weights; }
#endif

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

// glibc keeps twice as much free memory as the largest block, under 32 MiB, that it has had back. With less, it returns
// the results of each call to the system, and the next call pays a page fault for every page.
const bool has_freed_a_large_block = [] {
  void* volatile block = malloc(31 << 20);
  free(block);
  return true;
}();

inline float* allocate(int64_t floats) {
  return static_cast<float*>(aligned_alloc(kCacheLine, (floats * 4 / kCacheLine + 1) * kCacheLine));
}

#ifdef BFLOAT16
const int32_t kDtype = aoti_torch_dtype_bfloat16();
#else
const int32_t kDtype = aoti_torch_dtype_float32();
#endif

// Memory for one call. A little comes from the stack, as the allocator is slow once a matmul has emptied the cache.
class Scratch {
  static constexpr int64_t kLittle = 4096;
  alignas(kCacheLine) float little[kLittle];

 public:
  float* const data;

  explicit Scratch(int64_t floats) : data(floats <= kLittle ? little : allocate(floats)) { require(data, kNoMemory); }
  Scratch(const Scratch&) = delete;
  ~Scratch() {
    if (data != little) free(data);
  }
};

// Deals out jobs. A thread takes its own run of them in order, and then helps the others, which may have been held up.
class Jobs {
  struct alignas(kCacheLine) Run {
    int64_t next, end;
  };
  const Scratch memory;
  Run* const runs = reinterpret_cast<Run*>(memory.data);

 public:
  const int threads;

  Jobs(int64_t count, int most) : memory(most * sizeof(Run) / sizeof(float)), threads(most) {
    for (int at = 0; at < threads; ++at) runs[at] = {count * at / threads, count * (at + 1) / threads};
  }

  // Returns the next job, or -1. `helped` is the calling thread's own, and starts at 0.
  int64_t take(int64_t& helped) const {
    for (; helped < threads; ++helped) {
      Run& run = runs[(omp_get_thread_num() + helped) % threads];
      if (__atomic_load_n(&run.next, __ATOMIC_RELAXED) >= run.end) continue;
      if (const int64_t job = __atomic_fetch_add(&run.next, 1, __ATOMIC_RELAXED); job < run.end) return job;
    }
    return -1;
  }
};

// Elements as float32: where they lie, or a copy.
struct Widened {
  const Scratch copy;
  const float* const data;

  Widened(const Element* from, int64_t count)
      : copy((kParts<Element> - 1) * count),
        data(kParts<Element> > 1 && count ? copy.data : reinterpret_cast<const float*>(from)) {
    if (data != copy.data) return;
#pragma omp parallel for simd num_threads(threads_for(count))
    for (int64_t at = 0; at < count; ++at) copy.data[at] = widen(from[at]);
  }
};

inline Quad fold(Floats values) {
  Quad sum = load<Quad>(&values);
  for (int at = 16; at < kLanes * 4; at += 16) sum += load<Quad>(reinterpret_cast<const char*>(&values) + at);
  return sum;
}

// Checks a linear layer's input and bias, and returns the number of rows.
inline int64_t rows_of(const Tensor& x, const Tensor& bias, int64_t outputs, int64_t depth) {
  require(x.dtype == kDtype && x.rank && x.rank <= kMostRank && x.sizes[x.rank - 1] == depth && x.is_contiguous(),
          "x must be contiguous, and fit the weight");
  require(!bias.handle || (bias.is(kDtype, 1) && bias.sizes[0] == outputs && bias.is_contiguous()),
          "The bias must be contiguous, and fit the weight");
  int64_t rows = 1;
  for (int at = 0; at < x.rank - 1; ++at) rows *= x.sizes[at];
  return rows;
}

inline Element* result_of(uint64_t* stack, const Tensor& x, int64_t outputs) {
  int64_t sizes[kMostRank];
  for (int at = 0; at < x.rank; ++at) sizes[at] = at < x.rank - 1 ? x.sizes[at] : outputs;
  return result<Element>(stack, sizes, x.rank, kDtype);
}
