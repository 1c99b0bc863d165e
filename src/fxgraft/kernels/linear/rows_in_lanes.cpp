// The kernel for enough rows to fill a vector's lanes, which need no adding up at the end.

constexpr int kBand = 2 * kLanes;                  // The rows of x that lie in lanes together,
constexpr int kBandOutputs = kLanes > 8 ? 12 : 6;  // and the outputs whose sums fill the registers beside them.

constexpr bool kWidens = kDepthsAStep != kParts<Element>;

// Rows as steps: where they lie, or widened into `scratch`.
Steps as_steps(const Element* from, int64_t stride, int64_t rows, int64_t depth, float* scratch) {
  if (!kWidens) return {from, stride * int64_t(sizeof(Element))};
  for (int64_t row = 0; row < rows; ++row) pack(from + row * stride, scratch + row * depth, depth);
  return {scratch, depth * 4};
}

// The band of x that starts at `row` against `count` rows of the weight.
// Each step asks for the memory at `ahead`, then moves that by `pace`.
template <int Vectors>
void multiply_band(const Problem& p, Steps tile, int64_t output, int count, int64_t row, uintptr_t ahead, int pace) {
  const int64_t steps = p.depth / kDepthsAStep;
  const float* x = p.x + row * steps;
  const char* weight[kBandOutputs];
  for (int j = 0; j < kBandOutputs; ++j) weight[j] = tile.at(j < count ? j : 0, 0);

  Floats sums[kBandOutputs][Vectors] = {};
  for (int64_t step = 0; step < steps; ++step, x += kBand, ahead += pace) {
    __builtin_prefetch(reinterpret_cast<const void*>(ahead), 0, 2);
    Floats inputs[Vectors];
#pragma GCC unroll 2
    for (int i = 0; i < Vectors; ++i) inputs[i] = pinned(load<Floats>(x + i * kLanes));
#pragma GCC unroll 12
    for (int j = 0; j < kBandOutputs; ++j) {
      const Floats weights = (Floats)(load<uint32_t>(weight[j] + step * 4) + Words{});
#pragma GCC unroll 2
      for (int i = 0; i < Vectors; ++i) add_product(sums[j][i], inputs[i], weights);
    }
  }

  Floats totals[kBandOutputs][Vectors];
#pragma GCC unroll 12
  for (int j = 0; j < kBandOutputs; ++j) {
    const float bias = p.bias && j < count ? widen(p.bias[output + j]) : 0.0f;
#pragma GCC unroll 2
    for (int i = 0; i < Vectors; ++i) totals[j][i] = sums[j][i] + bias;
  }
  float turned[Vectors * kLanes * kBandOutputs];
  Element results[Vectors * kLanes * kBandOutputs];
  transpose({totals, sizeof totals[0]}, kBandOutputs, Vectors * kLanes, turned, kBandOutputs);
  for (int at = 0; at < Vectors * kLanes * kBandOutputs; ++at) results[at] = narrow(turned[at]);
  for (int64_t i = 0; i < Vectors * kLanes && row + i < p.rows; ++i) {
    Element *to = p.out + (row + i) * p.outputs + output, *from = results + i * kBandOutputs;
    count == kBandOutputs ? memcpy(to, from, kBandOutputs * sizeof *to) : memcpy(to, from, count * sizeof *to);
  }
}

// Whether rows in lanes waste less, on lanes left empty, than depths in lanes do on adding up each vector.
bool fills_lanes(int64_t rows, int64_t depth) {
  const int64_t lanes = (rows + kLanes - 1) / kLanes * kLanes;
  return depth % kDepthsAStep == 0 && rows * kDepthsAStep * 8 >= lanes * 5;
}

void with_rows_in_lanes(const Element* x, Problem p, int64_t threads) {
  const int64_t steps = p.depth / kDepthsAStep, bands = (p.rows + kBand - 1) / kBand, own = kWidens * kBand * p.depth;
  const Scratch memory(bands * kBand * steps + threads * own);
  float* packed = memory.data;
  if (p.rows % kBand) memset(packed + (bands - 1) * kBand * steps, 0, kBand * steps * 4);
  p.x = packed;
  const int pace = (kBandOutputs * kDepthsAStep * sizeof(Element) + bands - 1) / bands;
#pragma omp parallel num_threads(threads)
  {
    float* scratch = packed + bands * kBand * steps + omp_get_thread_num() * own;
#pragma omp for schedule(static)
    for (int64_t row = 0; row < p.rows; row += kLanes) {
      const int64_t rows = p.rows - row < kLanes ? p.rows - row : kLanes, lane = row % kBand;
      const Steps source = as_steps(x + row * p.depth, p.depth, rows, p.depth, scratch);
      transpose(source, rows, steps, packed + (row - lane) * steps + lane, kBand);
    }
#pragma omp for schedule(static) nowait
    for (int64_t output = 0; output < p.outputs; output += kBandOutputs) {
      const int count = p.outputs - output < kBandOutputs ? p.outputs - output : kBandOutputs;
      const Element* weight = p.weight + output * p.weight_stride;
      const Steps tile = as_steps(weight, p.weight_stride, count, p.depth, scratch);
      uintptr_t ahead = reinterpret_cast<uintptr_t>(weight) + kBandOutputs * p.weight_stride * sizeof(Element);
      for (int64_t row = 0; row < p.rows; row += kBand, ahead += pace * steps) {
        (p.rows - row > kLanes ? multiply_band<2> : multiply_band<1>)(p, tile, output, count, row, ahead, pace);
      }
    }
  }
}
