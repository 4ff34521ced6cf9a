// Binds the shared-memory transport for shared_memory.py and notices.py in python/meshwright/comm.

#include <pybind11/functional.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

#include "cc/bindings/tensor.h"
#include "cc/comm/collectives.h"
#include "cc/comm/group.h"
#include "cc/comm/mailbox.h"

namespace meshwright {
namespace {

namespace py = pybind11;
using comm::Bytes;
using Call = std::string_view;

Bytes BytesOf(const Tensor& tensor) {
  return {static_cast<std::byte*>(tensor.data), static_cast<size_t>(tensor.bytes())};
}

// The result of `make`, with the system's refusal as an OSError.
template <class Make>
auto OrOsError(Make make) {
  try {
    return make();
  } catch (const std::system_error& error) {
    py::set_error(PyExc_OSError, error.what());
    throw py::error_already_set();
  }
}

class Endpoint {
 public:
  Endpoint(comm::Segment segment, comm::GroupOptions options, std::string title)
      : title_(std::move(title)),
        group_(std::move(segment), std::move(options)),
        mailbox_(group_) {}

  int descriptor() const { return group_.segment().descriptor(); }

  void Meet(Call call) {
    Run(call, [&] { group_.Meet(); });
  }

  void AllReduce(Call call, Tensor tensor, std::string_view op, int threads) {
    Require(op == "sum" || op == "max" || op == "min", "expected the op sum, max or min");
    const ReduceOp kind = op == "sum"   ? ReduceOp::kSum
                          : op == "max" ? ReduceOp::kMax
                                        : ReduceOp::kMin;
    Run(call, [&] { comm::AllReduce(group_, BytesOf(tensor), tensor.dtype, kind, threads); });
  }

  void ReduceScatter(Call call, Tensor output, Tensor input, bool add, int threads) {
    RequireSlice(output, input);
    Run(call, [&] {
      comm::ReduceScatter(group_, BytesOf(output), BytesOf(input), input.dtype, add, threads);
    });
  }

  void AllGather(Call call, Tensor output, Tensor input, int threads) {
    RequireSlice(input, output);
    Run(call, [&] { comm::AllGather(group_, BytesOf(output), BytesOf(input), threads); });
  }

  void AllToAll(Call call, Tensor output, Tensor input, const std::vector<int64_t>& received,
                const std::vector<int64_t>& sent, int64_t longest, int threads) {
    const std::vector<Bytes> outputs = Split(output, received), inputs = Split(input, sent);
    Require(received[group_.rank()] == sent[group_.rank()], "expected own pieces of one size");
    Run(call, [&] { comm::AllToAll(group_, outputs, inputs, longest, threads); });
  }

  void Broadcast(Call call, Tensor data, int source, int threads) {
    RequireRank(source);
    Run(call, [&] { comm::Broadcast(group_, BytesOf(data), source, threads); });
  }

  void Send(Call call, Tensor data, int peer, int threads) {
    RequireRank(peer);
    Run(call, [&] { mailbox_.Send(BytesOf(data), peer, threads); }, "send of a ");
  }

  void Receive(Call call, Tensor data, int peer, int threads) {
    RequireRank(peer);
    Run(call, [&] { mailbox_.Receive(BytesOf(data), peer, threads); }, "receive of a ");
  }

  int64_t Delivered(int peer) const {
    RequireRank(peer);
    return mailbox_.Delivered(peer);
  }

 private:
  template <class Body>
  void Run(Call call, Body body, const char* verb = "") {
    try {
      const py::gil_scoped_release released;
      const std::lock_guard one_thread_at_a_time(mutex_);
      group_.Begin(call);
      body();
    } catch (const comm::GroupFailure& failure) {
      const std::string message = verb + std::string(call) + " " + title_ + ": " + failure.what();
      py::set_error(py::module_::import("meshwright.errors").attr("CommunicationError"),
                    message.c_str());
      throw py::error_already_set();
    }
  }

  void RequireRank(int rank) const {
    Require(rank >= 0 && rank < group_.size(), "expected a rank of the group");
  }

  void RequireSlice(const Tensor& part, const Tensor& whole) const {
    Require(part.dtype == whole.dtype && part.size * group_.size() == whole.size,
            "expected one rank's slice and the whole, of one type");
  }

  std::vector<Bytes> Split(const Tensor& tensor, const std::vector<int64_t>& sizes) const {
    Require(std::ssize(sizes) == group_.size(), "expected one size for each rank");
    std::vector<Bytes> pieces;
    Bytes rest = BytesOf(tensor);
    for (const int64_t size : sizes) {
      Require(size >= 0 && size <= std::ssize(rest), "expected pieces within the tensor");
      pieces.push_back(rest.first(size));
      rest = rest.subspan(size);
    }
    return pieces;
  }

  std::string title_;
  comm::Group group_;
  comm::Mailbox mailbox_;
  std::mutex mutex_;
};

// Creates the group's segment, or opens that of `owner`, a process and its descriptor.
// `poll` runs Python code, which is also when Python raises what a signal has left pending.
Endpoint* Connect(const std::string& name, std::optional<std::pair<int, int>> owner,
                  std::vector<int> ranks, int rank, int64_t cell_bytes, double timeout, bool spin,
                  decltype(comm::GroupOptions::poll) poll,
                  decltype(comm::GroupOptions::report) report) {
  const int size = static_cast<int>(ranks.size());
  Require(rank >= 0 && rank < size && size <= 2048, "expected a rank in a group of at most 2048");
  Require(cell_bytes > 0 && cell_bytes % comm::kLineBytes == 0, "expected cells of whole lines");
  const std::string title = "among ranks " + std::string(py::str(py::cast(ranks)));
  return OrOsError([&] {
    return new Endpoint(owner ? comm::Segment::Open(name, owner->first, owner->second)
                              : comm::Segment::Create(name, comm::Group::SegmentBytes(size)),
                        {std::move(ranks), rank, cell_bytes, timeout, spin, poll, report}, title);
  });
}

}  // namespace

void BindComm(py::module_& module) {
  py::class_<comm::Segment>(module, "Segment", "Memory that the processes of a host can share.")
      .def_static("create",
                  [](const std::string& name, int64_t bytes) {
                    return OrOsError([&] { return comm::Segment::Create(name, bytes); });
                  })
      .def_static("open",
                  [](const std::string& name, int pid, int descriptor) {
                    return OrOsError([&] { return comm::Segment::Open(name, pid, descriptor); });
                  })
      .def_property_readonly("descriptor", &comm::Segment::descriptor);
  py::class_<Endpoint>(module, "Endpoint", "One rank's end of a group in shared memory.")
      .def(py::init(&Connect), py::arg("name"), py::arg("owner"), py::arg("ranks"), py::arg("rank"),
           py::arg("cell_bytes"), py::arg("timeout"), py::arg("spin"), py::arg("poll"),
           py::arg("report"))
      .def_property_readonly("descriptor", &Endpoint::descriptor)
      .def("meet", &Endpoint::Meet)
      .def("all_reduce", &Endpoint::AllReduce)
      .def("reduce_scatter", &Endpoint::ReduceScatter)
      .def("all_gather", &Endpoint::AllGather)
      .def("all_to_all", &Endpoint::AllToAll)
      .def("broadcast", &Endpoint::Broadcast)
      .def("send", &Endpoint::Send)
      .def("receive", &Endpoint::Receive)
      .def("delivered", &Endpoint::Delivered);
}

}  // namespace meshwright
