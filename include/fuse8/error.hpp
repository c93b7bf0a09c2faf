#pragma once

#include <stdexcept>

#include "fuse8/export.hpp"

namespace fuse8 {

/// The base of everything that fuse8 throws.
class FUSE8_API Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// The arguments are wrong. Nothing was written or enqueued.
class FUSE8_API ArgumentError : public Error {
 public:
  using Error::Error;
};

/// The arguments are right, but the back end that they ask for is missing or cannot serve them.
/// Nothing was written or enqueued.
class FUSE8_API UnsupportedError : public Error {
 public:
  using Error::Error;
};

/// CUDA, cuBLASLt or cuDNN reported a failure.
class FUSE8_API DeviceError : public Error {
 public:
  using Error::Error;
};

}  // namespace fuse8
