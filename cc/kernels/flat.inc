// Kernels over flat arrays: scaling, casting, rounding, dropout and reductions across arrays.

void Accumulate(const AccumulateArgs& args, Launch launch) {
  const float scale = args.factor * (args.device_factor ? *args.device_factor : 1.0f);
  WithFloatType(args.out_type, [&]<class Out>(Out) {
    WithFloatType(args.source_type, [&]<class Source>(Source) {
      WithFlag(args.add, [&](auto add) {
        ForRanges(args.size, kGrain, launch, [&](int64_t begin, int64_t end) {
          Out* out = static_cast<Out*>(args.out);
          const Source* source = static_cast<const Source*>(args.source);
          const float factor = scale;
#pragma omp simd
          for (int64_t at = begin; at < end; ++at) {
            const float term = Widen(source[at]) * factor;
            out[at] = Narrow<Out>(add ? Widen(out[at]) + term : term);
          }
        });
      });
    });
  });
}

void Round(const RoundArgs& args, Launch launch) {
  WithFloatType(args.out_type, [&]<class Out>(Out) {
    ForRanges(args.size, kGrain, launch, [&](int64_t begin, int64_t end) {
      Out* out = static_cast<Out*>(args.out) + begin;
      const float* source = args.source + begin;
      const uint64_t seed = RoundingSeed(args.tensor_number, args.step);
      const uint32_t index = args.offset + begin;
      const int size = end - begin;
#pragma omp simd
      for (int at = 0; at < size; ++at) {
        out[at] = NarrowStochastically<Out>(source[at], Noise(seed, index + at));
      }
    });
  });
}

void CopyAside(const CopyAsideArgs& args, Launch launch) {
  ForRanges(args.size, 64 * kGrain, launch, [&](int64_t at, int64_t end) {
#ifdef __SSE2__  // Arm's memcpy writes whole lines without reading them
    constexpr int64_t kWidth = sizeof(__m128i);
    for (; at < end && reinterpret_cast<uintptr_t>(args.out + at) % kWidth; ++at) {
      args.out[at] = args.input[at];
    }
    for (; at + kWidth <= end; at += kWidth) {
      _mm_stream_si128(reinterpret_cast<__m128i*>(args.out + at),
                       _mm_loadu_si128(reinterpret_cast<const __m128i*>(args.input + at)));
    }
    _mm_sfence();
#endif
    std::memcpy(args.out + at, args.input + at, end - at);
  });
}

void ApplyDropout(const DropoutArgs& args, Launch launch) {
  WithFloatType(args.dtype, [&]<class T>(T) {
    ForRanges(args.size, kGrain, launch, [&](int64_t begin, int64_t end) {
      T* out = static_cast<T*>(args.out) + begin;
      const T* input = static_cast<const T*>(args.input) + begin;
      const Dropout dropout = args.dropout.Forked(begin);
      const int size = end - begin;
#pragma omp simd
      for (int at = 0; at < size; ++at) out[at] = Narrow<T>(Widen(input[at]) * dropout(at));
    });
  });
}

template <class T, ReduceOp kOp>
void ReduceRange(const ReduceArgs& args, int64_t begin, int64_t end) {
  constexpr int64_t kBlock = 512;
  Accumulator<T> totals[kBlock];
  for (; begin < end; begin += kBlock) {
    const int64_t size = std::min(kBlock, end - begin);
    const auto input = [&](int number) {
      return static_cast<const T*>(args.inputs[number]) + begin;
    };
    const T* first = input(0);
    const T* last = input(args.input_count - 1);
    T* out = static_cast<T*>(args.out) + begin;
    if (args.input_count == 1) {
      std::memmove(out, first, size * sizeof(T));
    } else if (args.input_count == 2) {
#pragma omp simd
      for (int64_t at = 0; at < size; ++at) {
        out[at] = Lower<T>(Combine<kOp>(Lift(first[at]), Lift(last[at])));
      }
    } else {
      for (int64_t at = 0; at < size; ++at) totals[at] = Lift(first[at]);
      for (int number = 1; number < args.input_count - 1; ++number) {
        const T* next = input(number);
        for (int64_t at = 0; at < size; ++at) totals[at] = Combine<kOp>(totals[at], Lift(next[at]));
      }
#pragma omp simd
      for (int64_t at = 0; at < size; ++at) {
        out[at] = Lower<T>(Combine<kOp>(totals[at], Lift(last[at])));
      }
    }
  }
}

void Reduce(const ReduceArgs& args, Launch launch) {
  WithAnyType(args.dtype, [&]<class T>(T) {
    const auto range = args.op == ReduceOp::kSum   ? ReduceRange<T, ReduceOp::kSum>
                       : args.op == ReduceOp::kMax ? ReduceRange<T, ReduceOp::kMax>
                                                   : ReduceRange<T, ReduceOp::kMin>;
    ForRanges(args.size, kGrain, launch,
              [&](int64_t begin, int64_t end) { range(args, begin, end); });
  });
}
