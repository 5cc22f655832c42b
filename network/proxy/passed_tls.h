// TLS that is not opened, from after its first hello. If the server asks for a second one, that must have the same
// name.
#pragma once

#include "network/proxy/checker.h"
#include "network/proxy/relay.h"

namespace sandpool::network::proxy {

class PassedTls final : public Relay {
 public:
  PassedTls(Outputs& out, Checker& checker, std::string name) : Relay(out), checker_(checker), name_(std::move(name)) {}

  void from_guest(std::string_view data) override;
  void from_server(std::string_view data) override;
  void on_guest_end() override;
  size_t held() const override { return stage_ == Stage::awaits_answer ? unchecked_.size() : 0; }

 private:
  enum class Stage { awaits_answer, awaits_hello, encrypted };

  void advance();
  void check_second_hello();

  Checker& checker_;
  std::string name_;
  Stage stage_ = Stage::awaits_answer;
  std::string answer_;
  ByteQueue unchecked_;
  bool guest_has_ended_ = false;
};

}  // namespace sandpool::network::proxy
