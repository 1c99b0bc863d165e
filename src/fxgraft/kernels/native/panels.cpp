// Products with a matrix that is packed in panels of 32 columns, for any number of rows.
//
// A panel is a run of steps, and a step is one 32-bit word for each column. A word holds one float32, two bfloat16 or
// four int8, of neighbouring depths. So a panel is read front to back, and no vector has to be added up.

constexpr int kPanel = 32;
constexpr int kMostRows = kLanes == 16 ? 8 : 6;

typedef int32_t Ints __attribute__((vector_size(kLanes * 4)));

// What multiplies a panel: bfloat16 as it is, where the CPU takes a word's two depths at once, and else float32.
template <int Depths>
constexpr bool kTakesPairs = Depths == 2 && kDepthsAStep == 2;
template <int Depths>
using Input = std::conditional_t<kTakesPairs<Depths>, Element, float>;

template <int Depths>
inline Floats unpack(const uint32_t* from, int part) {
  const Words words = load<Words>(from);
  if (Depths == 1 || kTakesPairs<Depths>) return (Floats)words;
  if (Depths == 2) return (Floats)(part == 0 ? words << 16 : words & 0xffff0000u);
  return __builtin_convertvector((Ints)(part == 3 ? words : words << (24 - 8 * part)) >> 24, Floats);
}

// The memory that a product asks for as it runs: `pace` bytes more at each step.
struct Ahead {
  uintptr_t at;
  int64_t pace;
};

// Rows that lie `stride` apart, or else in `runs` pieces of equal length, of which `starts` has those of each row in
// turn. It is passed by reference, as loading a copy would wait for the last tile's stores.
template <int Depths>
struct Inputs {
  const Input<Depths>* first;
  int64_t stride;
  const Input<Depths>* const* starts = nullptr;
  int64_t runs = 1;

  const Input<Depths>* start(int64_t row, int64_t run) const {
    return starts ? starts[row * runs + run] : first + row * stride;
  }
};

// sums[row][column] = x[row] . panel[column], for `Vectors` vectors of columns. Each run of x has `steps` steps.
template <int Depths, int Rows, int Vectors>
inline void multiply_columns(const Inputs<Depths>& inputs, int64_t first, const uint32_t* panel, int64_t steps,
                             float* sums, int64_t sums_stride, Ahead& next) {
  constexpr int kTurns = kTakesPairs<Depths> ? 1 : Depths;
  constexpr int kChains = Rows == 1 && Vectors * kTurns <= 8 ? kTurns : 1;  // So that no sum waits for the last.
  Floats totals[Rows * kChains][Vectors] = {};
  uintptr_t ahead = next.at;
  for (int64_t run = 0; run < inputs.runs; ++run) {
    const Input<Depths>* x[Rows];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) x[row] = inputs.start(first + row, run);
    for (int64_t step = 0; step < steps; ++step, panel += kPanel, ahead += next.pace) {
      __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
      if (Vectors * kLanes == kPanel) __builtin_prefetch(reinterpret_cast<const void*>(ahead + kCacheLine), 0, 2);
#pragma GCC unroll 4
      for (int part = 0; part < kTurns; ++part) {
        Floats weights[Vectors];
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) weights[v] = unpack<Depths>(panel + v * kLanes, part);
#pragma GCC unroll 8
        for (int row = 0; row < Rows; ++row) {
          const Floats input = (Floats)(load<uint32_t>(x[row] + step * Depths + part) + Words{});
#pragma GCC unroll 8
          for (int v = 0; v < Vectors; ++v) {
            if (kTakesPairs<Depths>) add_product(totals[row][v], input, weights[v]);
            else totals[row + part % kChains][v] += input * weights[v];
          }
        }
      }
    }
  }
  next.at = ahead;
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
#pragma GCC unroll 4
    for (int chain = 1; chain < kChains; ++chain) totals[0][v] += totals[chain][v];
#pragma GCC unroll 8
    for (int row = 0; row < Rows; ++row) memcpy(sums + row * sums_stride + v * kLanes, &totals[row][v], sizeof(Floats));
  }
}

template <int Rows>
constexpr int kVectors = Rows <= 2 && kLanes <= 8 ? 4 : 2;

template <int Depths, int Rows>
__attribute__((noinline)) void multiply_rows(const Inputs<Depths>& x, int64_t first, const uint32_t* panel,
                                             int64_t steps, float* sums, int64_t sums_stride, Ahead& next) {
#pragma GCC unroll 1
  for (int column = 0; column < kPanel; column += kVectors<Rows> * kLanes) {
    multiply_columns<Depths, Rows, kVectors<Rows>>(x, first, panel + column, steps, sums + column, sums_stride, next);
  }
}

// Up to kMostRows rows of x, from `first` on, against one panel.
template <int Depths>
void multiply_panel(const Inputs<Depths>& x, int64_t first, int rows, const uint32_t* panel, int64_t steps, float* sums,
                    int64_t sums_stride, Ahead& next) {
  for (int done; rows; rows -= done, first += done, sums += done * sums_stride) {
    done = rows == kMostRows ? kMostRows : rows >= 4 ? 4 : rows >= 2 ? 2 : 1;
    (done == kMostRows ? multiply_rows<Depths, kMostRows>
     : done == 4       ? multiply_rows<Depths, 4>
     : done == 2       ? multiply_rows<Depths, 2>
                       : multiply_rows<Depths, 1>)(x, first, panel, steps, sums, sums_stride, next);
  }
}

inline uint32_t bits(float value) { return load<uint32_t>(&value); }

struct Steps {
  const void* data;
  int64_t stride;  // In bytes.

  const char* at(int64_t row, int64_t step) const { return static_cast<const char*>(data) + row * stride + step * 4; }
};

void transpose(Steps from, int64_t rows, int64_t steps, float* to, int64_t to_stride) {
  int64_t row = 0;
  for (; row + 4 <= rows; row += 4) {
    int64_t step = 0;
    for (; step + 4 <= steps; step += 4) {
      const Quad a = load<Quad>(from.at(row, step)), b = load<Quad>(from.at(row + 1, step));
      const Quad c = load<Quad>(from.at(row + 2, step)), d = load<Quad>(from.at(row + 3, step));
      const Quad ab{a[0], b[0], a[1], b[1]}, cd{c[0], d[0], c[1], d[1]};
      const Quad ba{a[2], b[2], a[3], b[3]}, dc{c[2], d[2], c[3], d[3]};
      const Quad turned[4] = {{ab[0], ab[1], cd[0], cd[1]},
                              {ab[2], ab[3], cd[2], cd[3]},
                              {ba[0], ba[1], dc[0], dc[1]},
                              {ba[2], ba[3], dc[2], dc[3]}};
#pragma GCC unroll 4
      for (int i = 0; i < 4; ++i) memcpy(to + (step + i) * to_stride + row, &turned[i], sizeof(Quad));
    }
    for (; step < steps; ++step) {
      for (int i = 0; i < 4; ++i) memcpy(to + step * to_stride + row + i, from.at(row + i, step), 4);
    }
  }
  for (; row < rows; ++row) {
    for (int64_t step = 0; step < steps; ++step) memcpy(to + step * to_stride + row, from.at(row, step), 4);
  }
}

// Packs up to 32 columns as float32 or bfloat16, with zeros for what is missing of the last word. Returns whether the
// words had room for all bits.
template <int Depths>
bool pack_panel(const Element* from, int64_t column_stride, int64_t depth_stride, int64_t columns, int64_t depth,
                uint32_t* panel) {
  const int count = columns < kPanel ? columns : kPanel;
  if (count < kPanel) memset(panel, 0, (depth + Depths - 1) / Depths * kPanel * 4);
  if (Depths == kParts<Element> && depth_stride == 1 && depth % Depths == 0) {
    const Steps rows{from, column_stride * int64_t(sizeof(Element))};
    return transpose(rows, count, depth / Depths, reinterpret_cast<float*>(panel), kPanel), true;
  }
  Words lost = {};
  for (int64_t k = 0; k < depth; k += Depths, panel += kPanel, from += Depths * depth_stride) {
    const bool is_whole = k + Depths <= depth;
    for (int column = 0; column_stride == 1 && column < count; column += kLanes) {
      const Words first = (Words)load_some(from + column, count - column);
      const Words last =
          Depths == 2 && is_whole ? (Words)load_some(from + depth_stride + column, count - column) : Words{};
      const Words words = Depths == 1 ? first : first >> 16 | (last & 0xffff0000u);
      memcpy(panel + column, &words, sizeof words);
      lost |= first | last;
    }
    uint32_t seen = 0;
    for (int column = 0; column_stride != 1 && column < count; ++column) {
      const Element* at = from + column * column_stride;
      const uint32_t first = bits(widen(at[0])), last = is_whole ? bits(widen(at[(Depths - 1) * depth_stride])) : 0;
      panel[column] = Depths == 1 ? first : first >> 16 | (last & 0xffff0000u);
      seen |= first | last;
    }
    lost |= seen;
  }
  for (int lane = 0; Depths == 2 && lane < kLanes; ++lane) {
    if (lost[lane] & 0xffff) return false;
  }
  return true;
}
