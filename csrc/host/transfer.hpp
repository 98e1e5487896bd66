// A share's rows on their way to another process, and from one. They travel as float32 or as
// bfloat16, and in pieces, so that one is read while the last is on the wire.
#pragma once

#include <span>
#include <variant>

#include "host/buffer.hpp"
#include "host/reduce.hpp"

namespace zch {

// Reads rows in order, straight into a message or a shared region.
class RowReader {
 public:
  // Rows end to end, a pointer per row, or sums that are yet to be added up.
  using Source = std::variant<const float*, const RowPointer*, Terms>;

  RowReader(const Layout& layout, Source source) : layout_(layout), source_(source) {}

  std::size_t floats_left() const { return layout_.floats() - done_; }
  std::size_t fitting(std::size_t most) const { return layout_.whole_rows(done_, most); }
  // Throws std::invalid_argument unless `out` holds whole rows, and no more than are left. It is
  // `shared` if another process reads it next.
  void read(std::span<std::byte> out, bool as_bfloat16, bool shared);

 private:
  void read_floats(std::span<float> out, bool bypass_cache);

  const Layout& layout_;
  Source source_;
  std::size_t done_ = 0;  // In floats.
};

// Takes rows in order, into memory of this process alone. Their sender may rewrite a shared region
// at any moment, so it is the copy that is checked.
class RowCollector {
 public:
  RowCollector(std::size_t floats, bool from_bfloat16)
      : rows_(floats), from_bfloat16_(from_bfloat16) {}

  // Throws std::invalid_argument unless `piece` holds whole values, and no more than are left.
  void add(std::span<const std::byte> piece);

  std::size_t floats_left() const { return rows_.size() - done_; }
  bool are_finite() const { return finite_; }
  std::span<const float> rows() const { return rows_.span(0, done_); }

 private:
  Buffer<float> rows_;
  bool from_bfloat16_, finite_ = true;
  std::size_t done_ = 0;
};

}  // namespace zch
