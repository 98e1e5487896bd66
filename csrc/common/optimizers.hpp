// One row's update under each optimizer. docs/formulas.md is the specification.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/lanes.hpp"

namespace zch {

enum class Rule { kSgd, kMomentum, kAdagrad, kRowwiseAdagrad, kAdam, kAdamW };

constexpr std::size_t state_width(Rule rule, std::size_t dim) {
  if (rule == Rule::kSgd) return 0;
  if (rule == Rule::kRowwiseAdagrad) return 1;
  return rule == Rule::kAdam || rule == Rule::kAdamW ? 2 * dim : dim;
}

struct Hyperparameters {
  double lr;
  double weight_decay;
  double eps;
  double beta1;  // SGD's momentum too.
  double beta2;
  std::uint64_t step;
};

// What all rows of a step share: worked out in double, then rounded once.
class RowUpdate {
 public:
  RowUpdate(Rule rule, const Hyperparameters& h)
      : rule_(rule),
        lr_(h.lr),
        l2_(rule == Rule::kAdamW ? 0 : h.weight_decay),
        shrink_(rule == Rule::kAdamW ? 1 - h.lr * h.weight_decay : 1),
        eps_(h.eps),
        beta1_(h.beta1),
        beta2_(h.beta2),
        rest1_(1 - h.beta1),
        rest2_(1 - h.beta2),
        adam_lr_(h.lr / (1 - power(h.beta1, h.step))),
        adam_root_(std::sqrt(1 - power(h.beta2, h.step))) {}

  // `scratch` has room for `dim` floats.
  void operator()(float* weights, float* state, const float* gradient, float* scratch,
                  std::size_t dim) const {
    if (decays()) {
      add_decay(weights, gradient, scratch, dim);
      gradient = scratch;
    }
    float* second = state_width(rule_, dim) > dim ? state + dim : nullptr;
    if (!is_rowwise()) return elementwise(weights, state, second, gradient, dim);
    descend(weights, gradient, rowwise_rate(*state, square_sum<float>(gradient, dim), dim), dim);
  }

  // The parts of that, for a GPU, whose threads each take a few columns of a row.
  bool decays() const { return l2_ != 0; }
  bool is_rowwise() const { return rule_ == Rule::kRowwiseAdagrad; }

  void add_decay(const float* weights, const float* gradient, float* out, std::size_t dim) const {
    for (std::size_t j = 0; j < dim; ++j) out[j] = gradient[j] + l2_ * weights[j];
  }

  // Only Adam has a `second` row of state.
  void elementwise(float* weights, float* state, float* second, const float* gradient,
                   std::size_t dim) const {
    switch (rule_) {
      case Rule::kMomentum:
        return momentum(weights, state, gradient, dim);
      case Rule::kAdagrad:
        return adagrad(weights, state, gradient, dim);
      case Rule::kAdam:
      case Rule::kAdamW:
        return adam(weights, state, second, gradient, dim);
      default:
        return descend(weights, gradient, lr_, dim);
    }
  }

  // Adds a row's `squares` to its state, and returns the rate at which the row descends.
  float rowwise_rate(float& state, float squares, std::size_t dim) const {
    state += squares / static_cast<float>(dim);
    return lr_ / (std::sqrt(state) + eps_);
  }

  static void descend(float* __restrict w, const float* __restrict g, float rate, std::size_t dim) {
    for (std::size_t j = 0; j < dim; ++j) w[j] -= rate * g[j];
  }

 private:
  // By squaring, from the lowest bit up: libm's pow differs by system.
  static double power(double base, std::uint64_t exponent) {
    double result = 1;
    for (; exponent > 0; exponent >>= 1, base *= base) {
      if (exponent & 1) result *= base;
    }
    return result;
  }

  void momentum(float* __restrict w, float* __restrict velocity, const float* __restrict g,
                std::size_t dim) const {
    for (std::size_t j = 0; j < dim; ++j) {
      velocity[j] = beta1_ * velocity[j] + g[j];
      w[j] -= lr_ * velocity[j];
    }
  }

  void adagrad(float* __restrict w, float* __restrict sum, const float* __restrict g,
               std::size_t dim) const {
    for (std::size_t j = 0; j < dim; ++j) {
      sum[j] += g[j] * g[j];
      w[j] -= lr_ * (g[j] / (std::sqrt(sum[j]) + eps_));
    }
  }

  void adam(float* __restrict w, float* __restrict m, float* __restrict v,
            const float* __restrict g, std::size_t dim) const {
    for (std::size_t j = 0; j < dim; ++j) {
      m[j] = beta1_ * m[j] + rest1_ * g[j];
      v[j] = beta2_ * v[j] + rest2_ * (g[j] * g[j]);
      w[j] = shrink_ * w[j] - adam_lr_ * (m[j] / (std::sqrt(v[j]) / adam_root_ + eps_));
    }
  }

  Rule rule_;
  float lr_, l2_, shrink_, eps_, beta1_, beta2_, rest1_, rest2_, adam_lr_, adam_root_;
};

}  // namespace zch
