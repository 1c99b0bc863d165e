// scaled_dot_product_attention with no dropout. The result is [batch, queries, heads, width].
//
// Sums are in float32. Where the CPU multiplies bfloat16, the softmax is rounded to that first, as in torch's kernel.

constexpr float kInfinity = __builtin_inff();
constexpr float kModerate = 1e6f, kMasked = -1e35f, kOpen = -1e30f;
constexpr int64_t kFewestQueriesToPack = 12;
constexpr int64_t kQueryBlock = 4 * kMostRows;

using Factor = Input<kDepthsAStep>;
typedef uint8_t Bytes __attribute__((vector_size(kLanes)));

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
inline bool are_moderate(const void* factors, int64_t words) {
  uint32_t most = 0;
#pragma omp simd simdlen(kLanes) reduction(max : most)
  for (int64_t at = 0; at < words; ++at) {
    const uint32_t word = load<uint32_t>(static_cast<const char*>(factors) + 4 * at);
    const uint32_t high = word & 0x7fffffff, low = kDepthsAStep == 2 ? word << 16 & 0x7fffffff : 0;
    most = high > most ? high : most;
    most = low > most ? low : most;
  }
  return most < bits(kModerate);
}

inline Floats load_some(const uint8_t* kept, int count) {
  Bytes bytes = {};
  if (count >= kLanes) bytes = load<Bytes>(kept);
  else
    for (int at = 0; at < count; ++at) bytes[at] = kept[at];
#ifdef __AVX512F__
  Ints wide;
  asm("vpmovzxbd %1, %0" : "=v"(wide) : "v"(bytes));  // GCC would take the bytes one by one.
#else
  const Ints wide = __builtin_convertvector(bytes, Ints);
#endif
  return wide != 0 ? Floats{} : Floats{} - kInfinity;
}

// Scales `count` scores, adds the mask's row if there is one, and returns the largest. The last vector is filled up.
template <class T>
inline float with_mask(float* scores, int count, float scale, const T* mask) {
  Ints lanes;
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
  Floats tops = Floats{} - kInfinity;
  for (int at = 0; at < count; at += kLanes) {
    Floats values = load<Floats>(scores + at) * scale;
    if (mask) values += load_some(mask + at, count - at);
    if (count - at < kLanes) values = lanes < count - at ? values : -kInfinity;
    memcpy(scores + at, &values, sizeof values);
    tops = values > tops ? values : tops;
  }
  return reduce(tops, [](auto left, auto right) { return left > right ? left : right; });
}

// Turns scores, where they lie, into weights of type T that are not yet divided by their sum, and returns one over that
// sum. Zeros follow up to `padded`. A row that is masked wholly gives zeros, as in torch.
template <class T>
inline float softmax(float* scores, int64_t count, int64_t padded, float top) {
  Floats sums = {};
  for (int64_t at = 0; at < padded; at += kLanes) {
    const Floats weights =
        at < count ? exponential(load<Floats>(scores + at) - (top == -kInfinity ? 0.0f : top)) : Floats{};
    store_some(weights, reinterpret_cast<T*>(scores) + at, kLanes);
    sums += weights;
  }
  const float sum = reduce(sums, [](auto left, auto right) { return left + right; });
  return sum == 0 ? 0.0f : 1 / sum;
}

inline int64_t in_steps(int64_t count) { return (count + kDepthsAStep - 1) / kDepthsAStep; }
inline int64_t in_panels(int64_t count) { return (count + kPanel - 1) / kPanel * kPanel; }

struct Attention {
  const Tensor &query, &key, &value, &mask;
  const float scale;
  const bool causal;
  Element* out = nullptr;
  const int64_t heads = query.sizes[1], queries = query.sizes[2], depth = query.sizes[3], steps = in_steps(depth);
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
        for (int64_t at = start; at < end; ++at) hidden &= widen(added[at])<kMasked, open |= widen(added[at])> kOpen;
      } else {
        static const uint8_t none[kPanel] = {};
        hidden =
            !(end - start == kPanel ? memcmp(kept + start, none, kPanel) : memcmp(kept + start, none, end - start));
        open = !hidden;
      }
      if (!hidden) return open ? end : keys;
    }
    return keys;
  }

  int64_t seen_by(int64_t row, int64_t most) const { return seen_by(row) < most ? seen_by(row) : most; }

  float mask_row(float* scores, int64_t batch, int64_t head, int64_t row, int64_t count) const {
    if (mask.handle && mask.dtype != kDtype)
      return with_mask(scores, count, scale, row_of<uint8_t>(mask, batch, head, row));
    return with_mask(scores, count, scale, mask.handle ? row_of<Element>(mask, batch, head, row) : nullptr);
  }

  void store(const float* sums, float share, int64_t batch, int64_t head, int64_t row) const {
    Element* to = out + ((batch * queries + row) * heads + head) * width;
    for (int64_t at = 0; at < width; at += kLanes) store_some(load<Floats>(sums + at) * share, to + at, width - at);
  }

  // One query, against keys and values where they lie.
  void attend_in_place(int64_t batch, int64_t head, int64_t row, float* scores) const {
    const Element *from = row_of<Element>(query, batch, head, row),
                  *keys_at = row_of<Element>(key, batch, head / group, 0);
    const Element* values_at = row_of<Element>(value, batch, head / group, 0);
    const int64_t count = seen_by(row);
    float *sums = scores + in_panels(keys), *own = sums + in_panels(width);
    pack(from, own, depth);
    const Problem with_keys{own, nullptr, nullptr, nullptr, 1, count, depth, 0, 0};
    for (int64_t at = 0; at < count; at += kOutputs) {
      const Tile<Element> tile{keys_at + at * key.strides[2], key.strides[2], at,
                               int(count - at < kOutputs ? count - at : kOutputs)};
      Quad four;
      products<1>(with_keys, tile, 0, reinterpret_cast<uintptr_t>(tile.data + 4 * kOutputs * tile.stride),
                  kOutputs * kLanes * 4, &four);
      memcpy(scores + at, &four, sizeof four);
    }
    const float share = softmax<float>(scores, count, count, mask_row(scores, batch, head, row, count));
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
      pack_panel<kDepthsAStep>(row_of<Element>(key, batch, head, at), key.strides[2], 1, keys - at, depth,
                               panels + at * steps);
    }
    panels += in_panels(keys) * steps;
    for (int64_t at = 0; at < width; at += kPanel) {
      pack_panel<kDepthsAStep>(row_of<Element>(value, batch, head, 0) + at, 1, value.strides[2], width - at, keys,
                               panels + at * in_steps(keys));
    }
  }

  // Up to kQueryBlock queries, against what pack_keys_and_values gave. Masked keys are skipped only among moderate
  // numbers, since torch lets a NaN or an infinity through a mask.
  void attend_packed(int64_t batch, int64_t head, int64_t first, const uint32_t* panels, bool may_skip,
                     float* scores) const {
    const int64_t rows = queries - first < kQueryBlock ? queries - first : kQueryBlock;
    const int64_t stride = in_panels(keys) + kLanes, sums_stride = in_panels(width);
    float *sums = scores + kQueryBlock * stride, *own = sums + kQueryBlock * sums_stride, shares[kQueryBlock],
          tops[kQueryBlock];
    const auto multiply = [&](const float* x, int64_t x_stride, const uint32_t* panel, int64_t length, float* to,
                              int64_t to_stride) {
      const Inputs<kDepthsAStep> inputs{reinterpret_cast<const Factor*>(x), x_stride * kDepthsAStep};
      Ahead none{reinterpret_cast<uintptr_t>(panel), 0};
      for (int64_t row = 0; row < rows; row += kMostRows) {
        const int count = rows - row < kMostRows ? rows - row : kMostRows;
        multiply_panel<kDepthsAStep>(inputs, row, count, panel, in_steps(length), to + row * to_stride, to_stride,
                                     none);
      }
    };
    for (int64_t row = 0; row < rows; ++row) {
      const Element* from = row_of<Element>(query, batch, head, first + row);
      Factor* to = reinterpret_cast<Factor*>(own + row * steps);  // A last vector spills zeros into the next row.
      for (int64_t at = 0; at < depth; at += kLanes) store_some(load_some(from + at, depth - at), to + at, kLanes);
    }
    int64_t count = may_skip && are_moderate(own, rows * steps) ? 0 : seen_by(first + rows - 1);
    for (int64_t row = rows - 1; may_skip && row >= 0 && count < keys; --row) {
      const int64_t left = left_by_mask(batch, head, first + row);
      count = left > count ? left : count;
    }
    for (int64_t at = 0; at < count; at += kPanel)
      multiply(own, steps, panels + at * steps, depth, scores + at, stride);
    for (int64_t row = 0; row < rows; ++row) {
      tops[row] = mask_row(scores + row * stride, batch, head, first + row, seen_by(first + row, count));
    }
    for (int64_t row = 0; row < rows; ++row) {
      shares[row] = softmax<Factor>(scores + row * stride, seen_by(first + row, count), count, tops[row]);
    }
    panels += in_panels(keys) * steps;
    for (int64_t at = 0; at < width; at += kPanel)
      multiply(scores, stride, panels + at * in_steps(keys), count, sums + at, sums_stride);
    for (int64_t row = 0; row < rows; ++row) store(sums + row * sums_stride, shares[row], batch, head, first + row);
  }

  void run(uint64_t* stack) {
    const int64_t batches = query.sizes[0];
    const bool packs = queries * group >= kFewestQueriesToPack && queries > 2;
    const int64_t block = packs ? kQueryBlock : 1, blocks = (queries + block - 1) / block;
    const int64_t packed = packs ? in_panels(keys) * steps + in_panels(width) * in_steps(keys) : 0;
    const int64_t own = in_panels(packed + block * (in_panels(keys) + kLanes + 2 * in_panels(width) + depth));
    const int threads = threads_for(batches * heads * queries * keys * (depth + width));
    const Scratch scratch(threads * own);
    const Jobs jobs(batches * heads * blocks, threads);
    const int64_t sizes[] = {batches, queries, heads, width};
    out = result<Element>(stack, sizes, 4, kDtype);
#pragma omp parallel num_threads(threads)
    {
      float* mine = scratch.data + omp_get_thread_num() * own;
      int64_t ready = -1;  // The keys and values that this thread has packed.
      bool may_skip = false;
      for (int64_t helped = 0, job; (job = jobs.take(helped)) >= 0;) {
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
          may_skip = mask.handle && !causal && scale < kModerate && scale > -kModerate && are_moderate(panels, packed);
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
