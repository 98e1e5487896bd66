// What a store's tables are declared to be. All shards in a process share one.
#pragma once

#include <unordered_map>

#include "common/initial.hpp"
#include "common/optimizers.hpp"
#include "host/share.hpp"
#include "host/table_index.hpp"

namespace zch {

struct TableSpec {
  TableNumber number;
  std::int32_t dim;
  Policy policy;
  Initializer initializer;
  // The learning rate and the momentum travel with each step.
  Rule rule;
  double weight_decay, eps, beta2;
  double l1 = 0, l2 = 0;
  std::size_t custom_state_dim = 0;

  bool is_bfloat16() const { return initializer.is_bfloat16; }
  std::size_t state_dim() const {
    return rule == Rule::kCustom ? custom_state_dim : state_width(rule, dim);
  }
  RowUpdate update(double lr, double momentum, std::uint64_t step) const {
    return {rule, {lr, weight_decay, eps, momentum, beta2, step, l1, l2}};
  }
};

class Schema {
 public:
  explicit Schema(std::span<const TableSpec> specs) {
    for (const TableSpec& spec : specs) specs_.emplace(spec.number, spec);
  }

  const TableSpec* find(TableNumber number) const {
    const auto found = specs_.find(number);
    return found == specs_.end() ? nullptr : &found->second;
  }

  // The first of the share's tables that is not declared with that dim, if there is one.
  std::optional<std::size_t> find_unknown(const Share& share) const {
    for (std::size_t t = 0; t < share.tables.size(); ++t) {
      const TableSpec* spec = find(share.tables[t]);
      if (!spec || spec->dim != share.layout.dims[t]) return t;
    }
    return std::nullopt;
  }

 private:
  std::unordered_map<TableNumber, TableSpec> specs_;
};

}  // namespace zch
