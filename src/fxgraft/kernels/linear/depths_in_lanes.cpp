// The kernel for the fewest rows: a vector's lanes hold depths, and are added up at the end.

// kRows * kOutputs sums, kRows vectors of x and one of the weight fill 16 registers.
constexpr int kRows = 3;
constexpr int kOutputs = 4;
constexpr int kFurther = 4096;  // The bytes beyond the next tile at which fetching starts, to cover memory's latency.

template <class T>
struct Tile {
  const T* data;
  int64_t stride, output;
  int count;
};

// The sum of each of four vectors.
inline Quad totals(const Floats (&sums)[kOutputs]) {
  const Quad a = fold(sums[0]), b = fold(sums[1]), c = fold(sums[2]), d = fold(sums[3]);
  const Quad ab = Quad{a[0], b[0], a[1], b[1]} + Quad{a[2], b[2], a[3], b[3]};
  const Quad cd = Quad{c[0], d[0], c[1], d[1]} + Quad{c[2], d[2], c[3], d[3]};
  return Quad{ab[0], ab[1], cd[0], cd[1]} + Quad{ab[2], ab[3], cd[2], cd[3]};
}

// Rows [row, row + Rows) of x against one tile. Each step asks for the memory at `ahead`, then moves that by `pace`.
template <int Rows, class T>
inline void products(const Problem& p, const Tile<T>& tile, int64_t row, uintptr_t ahead, int64_t pace, Quad* results) {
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

#pragma GCC unroll 4
  for (int i = 0; i < Rows; ++i) results[i] = totals(sums[i]);
  for (int64_t k = whole; k < p.depth; ++k) {
    const Quad weights{widen(weight[0][k]), widen(weight[1][k]), widen(weight[2][k]), widen(weight[3][k])};
    for (int i = 0; i < Rows; ++i) results[i] += x[i][k] * weights;
  }
}

template <int Rows, class T>
void multiply(const Problem& p, const Tile<T>& tile, int64_t row, uintptr_t ahead, int64_t pace) {
  const int64_t output = tile.output;
  Quad results[Rows];
  products<Rows>(p, tile, row, ahead, pace, results);
  for (int j = 0; j < tile.count; ++j) {
    const float bias = p.bias ? widen(p.bias[output + j]) : 0.0f;
    for (int i = 0; i < Rows; ++i) p.out[(row + i) * p.outputs + output + j] = narrow(results[i][j] + bias);
  }
}

// All rows of x against one tile. The passes over it share the fetching of the next tile evenly.
template <class T>
void multiply_all_rows(const Problem& p, const Tile<T>& tile) {
  const int64_t passes = (p.rows + kRows - 1) / kRows;
  const int64_t pace = (kOutputs * kStep<T> * sizeof(Element) + passes - 1) / passes;
  const int64_t next = (tile.output + kOutputs) * p.weight_stride * sizeof(Element) + kFurther;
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
    return multiply_all_rows(p, Tile<Element>{weight, p.weight_stride, output, count});
  }
  for (int j = 0; j < count; ++j) pack(weight + j * p.weight_stride, scratch + j * p.x_stride, p.depth);
  multiply_all_rows(p, Tile<float>{scratch, p.x_stride, output, count});
}

void with_depths_in_lanes(const Element* x, Problem p, int64_t threads) {
  const int64_t line = kCacheLine / sizeof(float);
  p.x_stride = (p.depth / line + 1) * line;
  const Scratch scratch((p.rows + threads * kOutputs) * p.x_stride);
  float* packed = scratch.data;
  for (int64_t row = 0; row < p.rows; ++row) pack(x + row * p.depth, packed + row * p.x_stride, p.depth);
  p.x = packed;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t output = 0; output < p.outputs; output += kOutputs) {
    multiply_tile(p, output, packed + (p.rows + omp_get_thread_num() * kOutputs) * p.x_stride);
  }
}
