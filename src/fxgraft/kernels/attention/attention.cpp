// scaled_dot_product_attention with no dropout, in float32. The result is [batch, queries, heads, width].

constexpr float kInfinity = __builtin_inff();
constexpr float kModerate = 1e6f, kMasked = -1e35f, kOpen = -1e30f;
constexpr int64_t kFewestQueriesToPack = 12;
constexpr int64_t kQueryBlock = 4 * kMostRows;

// e to the x, for x <= 0 or NaN: a power of two times a polynomial, within 2e-7 of it.
inline Floats exponential(Floats x) {
  const Floats shifted = x * 1.44269504f + 12582912.0f, whole = shifted - 12582912.0f;
  const Floats rest = x - whole * 0.693359375f + whole * 2.12194440e-4f;
  Floats series = rest * (1.0f / 720) + 1.0f / 120;
  series = ((((series * rest + 1.0f / 24) * rest + 1.0f / 6) * rest + 0.5f) * rest + 1.0f) * rest + 1.0f;
  return x < -87.0f ? Floats{} : series * (Floats)(((Words)shifted << 23) + 0x3f800000u);
}

template <class Join>
inline float reduce(Floats values, Join join) {
  Quad quad = load<Quad>(&values);
  for (int at = 4; at < kLanes; at += 4) quad = join(quad, load<Quad>(reinterpret_cast<const float*>(&values) + at));
  return join(join(quad[0], quad[2]), join(quad[1], quad[3]));
}

// Whether all are so small that no score can outweigh a mask. NaN is not.
inline bool are_moderate(const void* floats, int64_t count) {
  uint32_t most = 0;
#pragma omp simd simdlen(kLanes) reduction(max : most)
  for (int64_t at = 0; at < count; ++at) {
    const uint32_t size = load<uint32_t>(static_cast<const char*>(floats) + 4 * at) & 0x7fffffff;
    most = size > most ? size : most;
  }
  return most < bits(kModerate);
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
  const float top = reduce(tops, [](auto left, auto right) { return left > right ? left : right; });
  for (int64_t at = 0; at < padded; at += kLanes) {
    const Floats weights = exponential(load<Floats>(scores + at) - (top == -kInfinity ? 0.0f : top));
    memcpy(scores + at, &weights, sizeof weights);
    sums += weights;
  }
  const float sum = reduce(sums, [](auto left, auto right) { return left + right; });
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

  // How many keys are left of a row once whole panels at its end are dropped, in which the mask hides every key.
  int64_t left_by_mask(int64_t batch, int64_t head, int64_t row) const {
    const Element* added = row_of<Element>(mask, batch, head, row);
    const uint8_t* kept = row_of<uint8_t>(mask, batch, head, row);
    for (int64_t end = keys, start; end; end = start) {
      start = (end - 1) / kPanel * kPanel;
      int hidden = 1, open = 0;
      if (mask.dtype == kDtype) {
#pragma omp simd simdlen(kLanes) reduction(& : hidden) reduction(| : open)
        for (int64_t at = start; at < end; ++at) hidden &= widen(added[at]) < kMasked, open |= widen(added[at]) > kOpen;
      } else {
        static const uint8_t none[kPanel] = {};
        hidden = !memcmp(kept + start, none, end - start), open = !hidden;
      }
      if (!hidden) return open ? end : keys;
    }
    return keys;
  }

  float weigh(float* scores, int64_t batch, int64_t head, int64_t row, int64_t most) const {
    const int64_t count = seen_by(row) < most ? seen_by(row) : most;
    if (!mask.handle) {
#pragma omp simd simdlen(kLanes)
      for (int64_t at = 0; at < count; ++at) scores[at] *= scale;
    } else if (mask.dtype == kDtype) {
      const Element* added = row_of<Element>(mask, batch, head, row);
#pragma omp simd simdlen(kLanes)
      for (int64_t at = 0; at < count; ++at) scores[at] = scores[at] * scale + widen(added[at]);
    } else {
      const uint8_t* kept = row_of<uint8_t>(mask, batch, head, row);
#pragma omp simd simdlen(kLanes)
      for (int64_t at = 0; at < count; ++at) scores[at] = scores[at] * scale + (kept[at] ? 0.0f : -kInfinity);
    }
    return softmax(scores, count, in_panels(most));
  }

  void store(const float* sums, float share, int64_t batch, int64_t head, int64_t row) const {
    Element* to = out + ((batch * queries + row) * heads + head) * width;
#pragma omp simd simdlen(kLanes)
    for (int64_t at = 0; at < width; ++at) to[at] = narrow(sums[at] * share);
  }

  // One query, against keys and values where they lie.
  void attend_in_place(int64_t batch, int64_t head, int64_t row, float* scores) const {
    const Element *from = row_of<Element>(query, batch, head, row), *keys_at = row_of<Element>(key, batch, head / group, 0);
    const Element* values_at = row_of<Element>(value, batch, head / group, 0);
    const int64_t count = seen_by(row);
    float *sums = scores + in_panels(keys), *own = sums + in_panels(width);
    pack(from, own, depth);
    const Problem with_keys{own, nullptr, nullptr, nullptr, 1, count, depth, 0, 0};
    for (int64_t at = 0; at < count; at += kOutputs) {
      const Tile<Element> tile{keys_at + at * key.strides[2], key.strides[2], at, int(count - at < kOutputs ? count - at : kOutputs)};
      Quad four;
      products<1>(with_keys, tile, 0, reinterpret_cast<uintptr_t>(tile.data + 4 * kOutputs * tile.stride), kOutputs * kLanes * 4, &four);
      memcpy(scores + at, &four, sizeof four);
    }
    const float share = weigh(scores, batch, head, row, count);
    const Problem with_values{scores, values_at, nullptr, nullptr, 1, width, count, 0, value.strides[2]};
    float* mixed = static_cast<float*>(memset(own, 0, width * sizeof(float)));
    int64_t at = 0;
    for (; at + kDepths <= count; at += kDepths) add_depths<kDepths>(with_values, at, mixed, 0);
    for (; at < count; ++at) add_depths<1>(with_values, at, mixed, 0);
    for (int64_t column = 0; column < width; ++column) sums[column] = mixed[packed_place(column, width)];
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

  // Up to kQueryBlock queries, against what pack_keys_and_values gave. Masked keys are skipped only among moderate
  // numbers, since torch lets a NaN or an infinity through a mask.
  void attend_packed(int64_t batch, int64_t head, int64_t first, const uint32_t* panels, bool may_skip, float* scores) const {
    const int64_t rows = queries - first < kQueryBlock ? queries - first : kQueryBlock;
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
#pragma omp simd simdlen(kLanes)
      for (int64_t at = 0; at < depth; ++at) own[row * depth + at] = widen(from[at]);
    }
    int64_t count = may_skip && are_moderate(own, rows * depth) ? 0 : seen_by(first + rows - 1);
    for (int64_t row = rows - 1; may_skip && row >= 0 && count < keys; --row) {
      const int64_t left = left_by_mask(batch, head, first + row);
      count = left > count ? left : count;
    }
    for (int64_t at = 0; at < count; at += kPanel) multiply(own, depth, panels + at * depth, depth, scores + at, stride);
    for (int64_t row = 0; row < rows; ++row) {
      shares[row] = weigh(scores + row * stride, batch, head, first + row, count);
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
    const int64_t own = in_panels(packed + block * (in_panels(keys) + kLanes + 2 * in_panels(width) + depth));
    const int threads = threads_for(batches * heads * queries * keys * (depth + width));
    const Scratch scratch(threads * own);
    const int64_t sizes[] = {batches, queries, heads, width};
    out = result<Element>(stack, sizes, 4, kDtype);
#pragma omp parallel num_threads(threads)
    {
      float* mine = scratch.data + omp_get_thread_num() * own;
      int64_t ready = -1;  // The keys and values that this thread has packed.
      bool may_skip = false;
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
        if (ready != job / blocks / group) {
          ready = job / blocks / group;
          pack_keys_and_values(batch, head / group, panels);
          may_skip = mask.handle && !causal && are_moderate(&scale, 1) && are_moderate(panels, packed);
        }
        attend_packed(batch, head, first, panels, may_skip, mine + packed);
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
