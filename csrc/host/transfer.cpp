#include "host/transfer.hpp"

#include <atomic>
#include <cstring>
#include <stdexcept>

#include "common/rounding.hpp"
#include "host/bfloat16.hpp"
#include "host/row_writer.hpp"

namespace zch {
namespace {

// Two passes over so many floats find them in the cache the second time.
constexpr std::size_t kRoundedAtOnce = 1 << 18, kCheckedAtOnce = 64;
constexpr std::size_t kFetchedAhead = 4096;  // In bytes.

std::size_t value_bytes(bool bfloat16) { return bfloat16 ? 2 : 4; }

// `from` may have any alignment.
void widen(const std::byte* from, std::size_t count, float* __restrict to) {
  for (std::size_t i = 0; i < count; ++i) {
    std::uint16_t half;
    std::memcpy(&half, from + 2 * i, 2);
    to[i] = from_bfloat16(half);
  }
}

}  // namespace

void RowReader::read(std::span<std::byte> out, bool as_bfloat16, bool shared) {
  const std::size_t width = value_bytes(as_bfloat16), floats = out.size() / width;
  const bool aligned = reinterpret_cast<std::uintptr_t>(out.data()) % width == 0;
  if (out.empty()) return;
  if (!aligned || out.size() % width != 0 || fitting(floats) != floats) {
    throw std::invalid_argument("a piece must have room for whole rows");
  }
  if (!as_bfloat16) {
    const bool bypass_cache = shared && layout_.floats() >= kBypassFrom;
    return read_floats({reinterpret_cast<float*>(out.data()), floats}, bypass_cache);
  }

  const Buffer<float> exact(std::min(floats, kRoundedAtOnce));
  auto* halves = reinterpret_cast<std::uint16_t*>(out.data());
  for (std::size_t at = 0; at < floats;) {
    const auto block = exact.span(0, fitting(std::min(floats - at, exact.size())));
    read_floats(block, false);
    to_bfloat16(block, halves + at);
    at += block.size();
  }
}

void RowReader::read_floats(std::span<float> out, bool bypass_cache) {
  const std::size_t first = layout_.row_at(done_), last = layout_.row_at(done_ + out.size());
  if (const auto* flat = std::get_if<const float*>(&source_)) {
    std::copy_n(*flat + done_, out.size(), out.data());
  } else if (const auto* pointers = std::get_if<const RowPointer*>(&source_)) {
    gather_rows(layout_.slice(first, last), *pointers + first, out.data(), bypass_cache);
  } else {
    Terms terms = std::get<Terms>(source_);
    terms.starts += first;
    sum_terms(layout_.slice(first, last), terms, out.data(), bypass_cache);
  }
  done_ += out.size();
}

void RowCollector::add(std::span<const std::byte> piece) {
  const std::size_t width = value_bytes(from_bfloat16_), floats = piece.size() / width;
  if (piece.size() % width != 0 || floats > floats_left()) {
    throw std::invalid_argument("a piece must hold whole values, and no more than are left");
  }
  std::atomic<bool> finite{finite_};
  for_rows(floats, 0, [&](std::size_t begin, std::size_t end) {
    const RowWriter writer(rows_.size() >= kBypassFrom);
    alignas(64) float own[kCheckedAtOnce];
    TopExponent top;
    for (std::size_t at = begin, count; at < end; at += count) {
      count = std::min(kCheckedAtOnce - (done_ + at) % kCheckedAtOnce, end - at);
      if (from_bfloat16_) {
        widen(&piece[2 * at], count, own);
      } else {
        if (4 * at + kFetchedAhead < piece.size())
          prefetch_bytes(&piece[4 * at + kFetchedAhead], 4 * kCheckedAtOnce);
        // A size that is known here takes no call.
        count == kCheckedAtOnce ? std::memcpy(own, &piece[4 * at], sizeof own)
                                : std::memcpy(own, &piece[4 * at], 4 * count);
      }
      // Or the compiler might read the source again, which it takes to be equal.
      asm volatile("" : : "r"(own) : "memory");
      top.add(own, count);
      writer.copy(&rows_[done_ + at], own, count);
    }
    if (!top.is_below(TopExponent::kInfinite)) finite = false;
  });
  finite_ = finite;
  done_ += floats;
}

}  // namespace zch
