// The kernel for a weight whose outputs lie side by side, and so in a vector's lanes. Each thread sums a share of the
// depth.

constexpr int kDepths = 8;  // The height of a tile.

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

void with_outputs_in_lanes(const Element* x, Problem p, int64_t threads) {
  const int64_t line = kCacheLine / sizeof(float);
  const int64_t sums_stride = (p.outputs / line + 1) * line, share = p.rows * sums_stride;
  const Scratch scratch(threads * share + p.rows * p.depth);
  float* sums = scratch.data;
  float* wide = sums + threads * share;
  for (int64_t at = 0; at < p.rows * p.depth; ++at) wide[at] = widen(x[at]);
  p.x = wide;
  p.x_stride = p.depth;

  const int64_t tiles = p.depth / kDepths;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (int64_t thread = 0; thread < threads; ++thread) {
    float* own = static_cast<float*>(memset(sums + thread * share, 0, share * 4));
    for (int64_t tile = tiles * thread / threads; tile < tiles * (thread + 1) / threads; ++tile) {
      add_depths<kDepths>(p, tile * kDepths, own, sums_stride);
    }
  }
  for (int64_t k = tiles * kDepths; k < p.depth; ++k) add_depths<1>(p, k, sums, sums_stride);
  for (int64_t thread = 1; thread < threads; ++thread) {
    for (int64_t at = 0; at < share; ++at) sums[at] += sums[thread * share + at];
  }
  for (int64_t row = 0; row < p.rows; ++row) {
    float* own = sums + row * sums_stride;
    for (int64_t output = 0; p.bias && output < p.outputs; ++output) {
      own[packed_place(output, p.outputs)] += widen(p.bias[output]);
    }
    for (int64_t output = 0; output < p.outputs; ++output) {
      p.out[row * p.outputs + output] = narrow(own[packed_place(output, p.outputs)]);
    }
  }
}
