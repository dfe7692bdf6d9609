// Each row here defines a pointwise operation. A comparison gives 1 or 0, and NaN goes through as it does in PyTorch.
#pragma once
#include "ptx.cuh"

namespace voxfuse {

VF_DEVICE float infinity() { return bits_float(0x7f800000u); }

template <class T>
VF_DEVICE float round_to(float value) {
  const unsigned pair = narrow_pair<T>(value, value);
  return kSame<T, Half> ? widen_half(pair) : bits_float(pair << 16);
}

VF_DEVICE float exponential(float value) { return flushing_exp2(value * 1.4426950408889634f); }

// Near zero the difference would cancel, so Taylor's series stands in. Both ways are within 6e-7 of a negative result.
VF_DEVICE float exponential_less_one(float value) {
  const float series = (((value * (1.f / 720) + 1.f / 120) * value + 1.f / 24) * value + 1.f / 6) * value + 0.5f;
  return fabsf(value) < 0.35f ? series * value * value + value : exponential(value) - 1;
}

// The polynomial is a minimax fit to log2(erfc(t)) / t that falls for every t. The result is within 2e-7 of the exact
// one, which is as near as a float32 sum of 1 and erf comes.
VF_DEVICE float one_plus_erf(float value) {
  const float t = fabsf(value);
  const float high = ((-2.35732476e-5f * t + 2.73181254e-4f) * t - 9.60596812e-4f) * t - 1.57956837e-3f;
  const float all = (((high * t + 2.88970484e-2f) * t - 0.148743841f) * t - 0.91836821f) * t - 1.62791143f;
  const float tail = flushing_exp2(all * t);
  return value < 0 ? tail : 2 - tail;
}

// This is tanh(log(1 + e)) for e = exp(value). From 20 on it rounds to 1, and further on the square would overflow.
VF_DEVICE float tanh_of_softplus(float value) {
  const float e = exponential(min_keeping_nan(value, 20)), numerator = e * (e + 2);
  return numerator * flushing_reciprocal(numerator + 2);
}

#define VF_OPERATION(Name, parameters, result)                    \
  struct Name {                                                   \
    static VF_DEVICE float apply parameters { return result; }    \
  };

VF_OPERATION(Add, (float a, float b), a + b)
VF_OPERATION(Subtract, (float a, float b), a - b)
VF_OPERATION(Multiply, (float a, float b), a * b)
// Values with one divisor share its reciprocal.
VF_OPERATION(Divide, (float a, float b), a * approximate_reciprocal(b))
VF_OPERATION(Remainder, (float a, float b), fmodf(a, b) + (fmodf(a, b) * copysignf(1, b) < 0 ? b : 0))
VF_OPERATION(Power, (float a, float b), b == 2 ? a * a : b == 3 ? a * a * a : powf(a, b))
VF_OPERATION(Maximum, (float a, float b), max_keeping_nan(a, b))
VF_OPERATION(Minimum, (float a, float b), min_keeping_nan(a, b))
VF_OPERATION(Negate, (float a), -a)
VF_OPERATION(Abs, (float a), fabsf(a))
VF_OPERATION(Reciprocal, (float a), approximate_reciprocal(a))
VF_OPERATION(Sqrt, (float a), sqrtf(a))
VF_OPERATION(Rsqrt, (float a), approximate_rsqrt(a))
VF_OPERATION(Exp, (float a), exponential(a))
VF_OPERATION(Expm1, (float a), exponential_less_one(a))
VF_OPERATION(Log, (float a), logf(a))
VF_OPERATION(Log1p, (float a), log1pf(a))
VF_OPERATION(Erf, (float a), erff(a))
VF_OPERATION(Tanh, (float a), tanhf(a))
VF_OPERATION(Sigmoid, (float a), flushing_reciprocal(1 + exponential(-a)))
VF_OPERATION(OnePlusErf, (float a), one_plus_erf(a))
VF_OPERATION(OnePlusTanh, (float a), 2 * flushing_reciprocal(1 + exponential(-2 * a)))
VF_OPERATION(TanhOfSoftplus, (float a), tanh_of_softplus(a))
VF_OPERATION(Relu, (float a), max_keeping_nan(a, 0))
VF_OPERATION(Equal, (float a, float b), a == b)
VF_OPERATION(NotEqual, (float a, float b), a != b)
VF_OPERATION(Less, (float a, float b), a < b)
VF_OPERATION(LessEqual, (float a, float b), a <= b)
VF_OPERATION(Greater, (float a, float b), a > b)
VF_OPERATION(GreaterEqual, (float a, float b), a >= b)
VF_OPERATION(And, (float a, float b), a != 0 && b != 0)
VF_OPERATION(Or, (float a, float b), a != 0 || b != 0)
VF_OPERATION(Where, (float condition, float a, float b), condition != 0 ? a : b)
VF_OPERATION(RoundFloat16, (float a), round_to<Half>(a))
VF_OPERATION(RoundBfloat16, (float a), round_to<BFloat16>(a))

}  // namespace voxfuse
