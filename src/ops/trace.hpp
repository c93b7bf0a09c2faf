// Shows an operation as an NVTX range in a profile. With no profiler attached it costs two empty calls.
#pragma once

#if __has_include(<nvtx3/nvToolsExt.h>)
#include <nvtx3/nvToolsExt.h>
#define FUSE8_HAVE_NVTX
#endif

namespace fuse8::ops {

class Trace {
 public:
#ifdef FUSE8_HAVE_NVTX
  explicit Trace(const char* operation) {
    nvtxEventAttributes_t event{};
    event.version = NVTX_VERSION;
    event.size = NVTX_EVENT_ATTRIB_STRUCT_SIZE;
    event.messageType = NVTX_MESSAGE_TYPE_ASCII;
    event.message.ascii = operation;
    nvtxDomainRangePushEx(domain(), &event);
  }
  ~Trace() { nvtxDomainRangePop(domain()); }
#else
  explicit Trace(const char* /*operation*/) {}
#endif
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;

#ifdef FUSE8_HAVE_NVTX
 private:
  static nvtxDomainHandle_t domain() {
    static auto* const handle = nvtxDomainCreateA("fuse8");
    return handle;
  }
#endif
};

}  // namespace fuse8::ops
