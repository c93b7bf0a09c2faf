// A context manager that KeyboardInterrupt cannot leave half entered or half left. Python raises that between
// any two of its own instructions, so the switches are thrown here, by callables that have no Python in them.
#include <utility>

#include "call.hpp"

namespace fuse8::python {
namespace {

class Scope {
 public:
  explicit Scope(nb::callable prepare) : prepare_(std::move(prepare)) {}
  Scope(const Scope&) = delete;
  Scope& operator=(const Scope&) = delete;

  // An interrupt can also come after the block and before `leave`, and then only drops this object.
  ~Scope() {
    const nb::error_scope pending;
    try {
      switch_off();
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): a destructor has nobody to tell.
    }
  }

  void enter() {
    if (plan_.is_valid()) throw std::runtime_error("this context is already entered; make another one");
    plan_ = prepare_();
    for (const Arg on : nb::object(plan_[0])) on();
  }

  void leave(Arg error_type, Arg /*error*/, Arg /*traceback*/) {
    const nb::object plan = switch_off();
    if (plan.is_valid()) plan[2](error_type.is_none());
  }

  [[nodiscard]] nb::callable prepare() const { return prepare_; }

 private:
  nb::object switch_off() {
    nb::object plan = std::exchange(plan_, {});
    if (!plan.is_valid()) return plan;
    for (const Arg off : nb::object(plan[1])) off();
    return plan;
  }

  nb::callable prepare_;
  nb::object plan_;
};

}  // namespace

void define_scope(nb::module_& m) {
  nb::class_<Scope>(m, "Scope")
      .def(nb::init<nb::callable>())
      .def_prop_ro("_prepare", &Scope::prepare)
      .def("__enter__", &Scope::enter)
      .def("__exit__", &Scope::leave, nb::arg().none(), nb::arg().none(), nb::arg().none());
}

}  // namespace fuse8::python
