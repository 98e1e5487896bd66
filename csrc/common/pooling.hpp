#pragma once

namespace zch {

enum class Pooling { kNone, kSum, kMean, kMax };

}  // namespace zch
