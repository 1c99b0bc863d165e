// scaled_dot_product_attention with no dropout, in float32. The result is [batch, queries, heads, width].

constexpr float kInfinity = __builtin_inff();
constexpr int64_t kFewestQueriesToPack = 12;
constexpr int64_t kQueryBlock = 4 * kMostRows;

// e to the x, for x <= 0 or NaN: a power of two times a polynomial, within 2e-7 of it.
inline Floats exponential(Floats x) {
  const Floats shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = rest * (1.0f / 720) + 1.0f / 120;
  for (float term : {1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f}) series = series * rest + term;
  return x < -87.0f ? Floats{} : series * (Floats)(((Words)shifted << 23) + 0x3f800000u);
}

// Turns scores into weights that are not yet divided by their sum, and returns one over that sum.
// `padded` is a multiple of the lanes. A row that is masked wholly gives zeros, as in torch.
inline float softmax(float* scores, int64_t count, int64_t padded) {
  for (int64_t at = count; at < padded; ++at) scores[at] = -kInfinity;
  Floats tops = Floats{} - kInfinity, sums = {};
  for (int64_t at = 0; at < padded; at += kLanes) {
    const Floats values = load<Floats>(scores + at);
    tops = values > tops ? values : tops;
  }
  float top = -kInfinity, sum = 0;
  for (int lane = 0; lane < kLanes; ++lane) top = tops[lane] > top ? tops[lane] : top;
  for (int64_t at = 0; at < padded; at += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + at) - (top == -kInfinity ? 0.0f : top));
    memcpy(scores + at, &weights, sizeof weights);
    sums += weights;
  }
  for (int lane = 0; lane < kLanes; ++lane) sum += sums[lane];
  return sum == 0 ? 0.0f : 1 / sum;
}

inline int64_t in_panels(int64_t count) { return (count + kPanel - 1) / kPanel * kPanel; }

struct Attention {
  const Tensor &query, &key, &value, &mask;
  const float scale;
  const bool causal;
  Element* out = nullptr;
  const int64_t heads = query.sizes[1], queries = query.sizes[2], depth = query.sizes[3];
  const int64_t keys = key.sizes[2], width = value.sizes[3], group = heads / key.sizes[1];

  // A dimension of size 1 is broadcast.
  template <class T>
  static const T* row_of(const Tensor& tensor, int64_t batch, int64_t head, int64_t row) {
    const auto step = [&](int at) { return tensor.sizes[at] == 1 ? 0 : tensor.strides[at]; };
    return tensor.as<T>() + batch * step(0) + head * step(1) + row * step(2);
  }

  int64_t seen_by(int64_t row) const { return causal && row < keys ? row + 1 : keys; }

  float weigh(float* scores, int64_t batch, int64_t head, int64_t row, int64_t padded) const {
    const int64_t count = seen_by(row);
    if (!mask.handle) {
#pragma omp simd
      for (int64_t at = 0; at < count; ++at) scores[at] *= scale;
    } else if (mask.dtype == kDtype) {
      const Element* added = row_of<Element>(mask, batch, head, row);
#pragma omp simd
      for (int64_t at = 0; at < count; ++at) scores[at] = scores[at] * scale + widen(added[at]);
    } else {
      const uint8_t* kept = row_of<uint8_t>(mask, batch, head, row);
#pragma omp simd
      for (int64_t at = 0; at < count; ++at) scores[at] = scores[at] * scale + (kept[at] ? 0.0f : -kInfinity);
    }
    return softmax(scores, count, padded);
  }

  void store(const float* sums, float share, int64_t batch, int64_t head, int64_t row) const {
    Element* to = out + ((batch * queries + row) * heads + head) * width;
#pragma omp simd
    for (int64_t at = 0; at < width; ++at) to[at] = narrow(sums[at] * share);
  }

  // One query, against keys and values where they lie.
  void attend_in_place(int64_t batch, int64_t head, int64_t row, float* scores) const {
    const Element *from = row_of<Element>(query, batch, head, row), *keys_at = row_of<Element>(key, batch, head / group, 0);
    const Element* values_at = row_of<Element>(value, batch, head / group, 0);
    const int64_t count = seen_by(row);
    float *sums = scores + in_panels(keys), *own = sums + in_panels(width);
    pack(from, own, depth);
    for (int64_t at = 0; at < count; ++at) scores[at] = dot(own, keys_at + at * key.strides[2], depth);
    const float share = weigh(scores, batch, head, row, in_panels(count));
    memset(sums, 0, width * sizeof(float));
    for (int64_t at = 0; at < count; ++at) {
      const Element* values = values_at + at * value.strides[2];
      const float weight = scores[at];
#pragma omp simd
      for (int64_t column = 0; column < width; ++column) sums[column] += weight * widen(values[column]);
    }
    store(sums, share, batch, head, row);
  }

  void pack_keys_and_values(int64_t batch, int64_t head, uint32_t* panels) const {
    for (int64_t at = 0; at < keys; at += kPanel) {
      pack_panel<1>(row_of<Element>(key, batch, head, at), key.strides[2], 1, keys - at, depth, panels + at * depth);
    }
    panels += in_panels(keys) * depth;
    for (int64_t at = 0; at < width; at += kPanel) {
      pack_panel<1>(row_of<Element>(value, batch, head, 0) + at, 1, value.strides[2], width - at, keys, panels + at * keys);
    }
  }

  // Up to kQueryBlock queries, against what pack_keys_and_values gave.
  void attend_packed(int64_t batch, int64_t head, int64_t first, const uint32_t* panels, float* scores) const {
    const int64_t rows = queries - first < kQueryBlock ? queries - first : kQueryBlock, count = seen_by(first + rows - 1);
    const int64_t stride = in_panels(keys) + kLanes, sums_stride = in_panels(width);
    float *sums = scores + kQueryBlock * stride, *own = sums + kQueryBlock * sums_stride, shares[kQueryBlock];
    const auto multiply = [&](const float* x, int64_t x_stride, const uint32_t* panel, int64_t steps, float* to, int64_t to_stride) {
      Ahead none{reinterpret_cast<uintptr_t>(panel), 0};
      for (int64_t row = 0; row < rows; row += kMostRows) {
        const int count = rows - row < kMostRows ? rows - row : kMostRows;
        multiply_panel<1>(x + row * x_stride, x_stride, count, panel, steps, to + row * to_stride, to_stride, none);
      }
    };
    for (int64_t row = 0; row < rows; ++row) {
      const Element* from = row_of<Element>(query, batch, head, first + row);
#pragma omp simd
      for (int64_t at = 0; at < depth; ++at) own[row * depth + at] = widen(from[at]);
    }
    for (int64_t at = 0; at < count; at += kPanel) multiply(own, depth, panels + at * depth, depth, scores + at, stride);
    for (int64_t row = 0; row < rows; ++row) {
      shares[row] = weigh(scores + row * stride, batch, head, first + row, in_panels(count));
    }
    panels += in_panels(keys) * depth;
    for (int64_t at = 0; at < width; at += kPanel) multiply(scores, stride, panels + at * keys, count, sums + at, sums_stride);
    for (int64_t row = 0; row < rows; ++row) store(sums + row * sums_stride, shares[row], batch, head, first + row);
  }

  void run(uint64_t* stack) {
    const int64_t batches = query.sizes[0];
    const bool packs = queries * group >= kFewestQueriesToPack && queries > 2;
    const int64_t block = packs ? kQueryBlock : 1, blocks = (queries + block - 1) / block;
    const int64_t packed = packs ? in_panels(keys) * depth + in_panels(width) * keys : 0;
    const int64_t own = in_panels(packed + block * (in_panels(keys) + kLanes + in_panels(width) + depth));
    const int threads = threads_for(batches * heads * queries * keys * (depth + width));
    const Scratch scratch(threads * own);
    const int64_t sizes[] = {batches, queries, heads, width};
    out = result<Element>(stack, sizes, 4, kDtype);
#pragma omp parallel num_threads(threads)
    {
      float* mine = scratch.data + omp_get_thread_num() * own;
      int64_t ready = -1;  // The keys and values that this thread has packed.
#pragma omp for schedule(static) nowait
      for (int64_t job = 0; job < batches * heads * blocks; ++job) {
        const int64_t batch = job / blocks / heads, head = job / blocks % heads, turn = job % blocks;
        // Early and late queries take turns, since with a causal mask the late ones are more work.
        const int64_t first = (turn % 2 ? blocks - 1 - turn / 2 : turn / 2) * block;
        if (!packs) {
          attend_in_place(batch, head, first, mine);
          continue;
        }
        uint32_t* panels = reinterpret_cast<uint32_t*>(mine);
        if (ready != job / blocks / group) pack_keys_and_values(batch, head / group, panels);
        ready = job / blocks / group;
        attend_packed(batch, head, first, panels, mine + packed);
      }
    }
  }
};

const bool has_attention = define(
    "attention", "attention(Tensor query, Tensor key, Tensor value, Tensor? mask, float scale, bool causal) -> Tensor",
    [](uint64_t* stack, uint64_t, uint64_t) {
      const Tensor query(stack[0]), key(stack[1]), value(stack[2]), mask(stack[3], true);
      for (const Tensor* tensor : {&query, &key, &value}) {
        require(tensor->is(kDtype, 4) && tensor->has_dense_rows() && tensor->sizes[0] == query.sizes[0],
                "Attention takes tensors of one dtype and batch, with four dimensions, of which the last is dense");
      }
      require(key.sizes[1] && query.sizes[1] % key.sizes[1] == 0 && key.sizes[3] == query.sizes[3] &&
                  value.sizes[1] == key.sizes[1] && value.sizes[2] == key.sizes[2],
              "The keys and values do not fit the queries");
      for (int at = 0; mask.handle && at < 3; ++at) {
        require((mask.is(kDtype, 4) || mask.is(aoti_torch_dtype_bool(), 4)) && mask.has_dense_rows() &&
                    mask.sizes[3] == key.sizes[2] && (mask.sizes[at] == 1 || mask.sizes[at] == query.sizes[at]),
                "The mask does not fit the queries and keys");
      }
      Attention{query, key, value, mask, float(load<double>(stack + 4)), load<bool>(stack + 5)}.run(stack);
    });
