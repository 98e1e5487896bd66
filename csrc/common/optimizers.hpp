// One row's update under each optimizer. docs/formats.md is the specification.
#pragma once

#include <cmath>
#include <cstdint>

#include "common/lanes.hpp"

namespace zch {

// A user's own optimizer, kCustom, runs in Python. Here it changes nothing.
enum class Rule {
  kSgd,
  kMomentum,
  kAdagrad,
  kRowwiseAdagrad,
  kAdam,
  kAdamW,
  kRowwiseAdam,
  kFtrl,
  kCustom
};

// The state is so many whole rows, and then perhaps one float for the row's mean squares.
constexpr int state_rows(Rule rule) {
  if (rule == Rule::kAdam || rule == Rule::kAdamW || rule == Rule::kFtrl) return 2;
  return rule == Rule::kMomentum || rule == Rule::kAdagrad || rule == Rule::kRowwiseAdam;
}

constexpr bool is_rowwise(Rule rule) {
  return rule == Rule::kRowwiseAdagrad || rule == Rule::kRowwiseAdam;
}

constexpr std::size_t state_width(Rule rule, std::size_t dim) {
  return state_rows(rule) * dim + is_rowwise(rule);
}

struct Hyperparameters {
  double lr;
  double weight_decay;
  double eps;    // FTRL's beta too.
  double beta1;  // SGD's momentum too.
  double beta2;
  std::uint64_t step;
  double l1 = 0, l2 = 0;  // FTRL's.
};

// What all rows of a step share: worked out in double, then rounded once.
class RowUpdate {
 public:
  RowUpdate(Rule rule, const Hyperparameters& h)
      : rule_(rule),
        lr_(h.lr),
        decay_(rule == Rule::kAdamW ? 0 : h.weight_decay),
        shrink_(rule == Rule::kAdamW ? 1 - h.lr * h.weight_decay : 1),
        eps_(h.eps),
        beta1_(h.beta1),
        beta2_(h.beta2),
        rest1_(1 - h.beta1),
        rest2_(1 - h.beta2),
        adam_lr_(h.lr / (1 - power(h.beta1, h.step))),
        adam_root_(std::sqrt(1 - power(h.beta2, h.step))),
        l1_(h.l1),
        l2_(h.l2) {}

  // `scratch` has room for `dim` floats.
  void operator()(float* weights, float* state, const float* gradient, float* scratch,
                  std::size_t dim) const {
    if (decays()) {
      add_decay(weights, gradient, scratch, dim);
      gradient = scratch;
    }
    const int rows = state_rows(rule_);
    float scale = 0;
    if (is_rowwise(rule_)) {
      scale = row_scale(state[rows * dim], square_sum<float>(gradient, dim), dim);
    }
    columns(weights, state, rows > 1 ? state + dim : nullptr, gradient, scale, dim);
  }

  // The parts of that, for a GPU, whose threads each take a few columns of a row.
  Rule rule() const { return rule_; }
  bool decays() const { return decay_ != 0; }

  void add_decay(const float* weights, const float* gradient, float* out, std::size_t dim) const {
    for (std::size_t j = 0; j < dim; ++j) out[j] = gradient[j] + decay_ * weights[j];
  }

  // For a row-wise rule: takes the row's `squares` into its state, and returns what `columns`
  // needs.
  float row_scale(float& state, float squares, std::size_t dim) const {
    const float mean = squares / static_cast<float>(dim);
    if (rule_ == Rule::kRowwiseAdam) {
      state = beta2_ * state + rest2_ * mean;
      return adam_lr_ / (std::sqrt(state) / adam_root_ + eps_);
    }
    state += mean;
    return lr_ / (std::sqrt(state) + eps_);
  }

  // `first` and `second` are the rows of state, as far as the rule has them.
  void columns(float* weights, float* first, float* second, const float* gradient, float row_scale,
               std::size_t dim) const {
    switch (rule_) {
      case Rule::kSgd:
        return descend(weights, gradient, lr_, dim);
      case Rule::kMomentum:
        return momentum(weights, first, gradient, dim);
      case Rule::kAdagrad:
        return adagrad(weights, first, gradient, dim);
      case Rule::kRowwiseAdagrad:
        return descend(weights, gradient, row_scale, dim);
      case Rule::kAdam:
      case Rule::kAdamW:
        return adam(weights, first, second, gradient, dim);
      case Rule::kRowwiseAdam:
        return rowwise_adam(weights, first, gradient, row_scale, dim);
      case Rule::kFtrl:
        return ftrl(weights, first, second, gradient, dim);
      case Rule::kCustom:
        return;
    }
  }

 private:
  static void descend(float* __restrict w, const float* __restrict g, float rate, std::size_t dim) {
    for (std::size_t j = 0; j < dim; ++j) w[j] -= rate * g[j];
  }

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

  void rowwise_adam(float* __restrict w, float* __restrict m, const float* __restrict g, float rate,
                    std::size_t dim) const {
    for (std::size_t j = 0; j < dim; ++j) {
      m[j] = beta1_ * m[j] + rest1_ * g[j];
      w[j] -= rate * m[j];
    }
  }

  // FTRL-Proximal: algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches".
  void ftrl(float* __restrict w, float* __restrict z, float* __restrict n,
            const float* __restrict g, std::size_t dim) const {
    if (lr_ == 0) return;  // As at the start of a warm-up. The formula divides by it.
    for (std::size_t j = 0; j < dim; ++j) {
      const float old_root = std::sqrt(n[j]);
      n[j] += g[j] * g[j];
      const float root = std::sqrt(n[j]);
      z[j] += g[j] - (root - old_root) / lr_ * w[j];
      const float clamped = z[j] > l1_ ? l1_ : z[j] < -l1_ ? -l1_ : z[j];
      w[j] = (clamped - z[j]) / ((eps_ + root) / lr_ + l2_);
    }
  }

  Rule rule_;
  float lr_, decay_, shrink_, eps_, beta1_, beta2_, rest1_, rest2_, adam_lr_, adam_root_, l1_, l2_;
};

}  // namespace zch
