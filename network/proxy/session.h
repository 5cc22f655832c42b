// One connection from its first byte: it finds out what the guest speaks, and hands it to the relay for that.
#pragma once

#include "network/proxy/checker.h"
#include "network/proxy/relay.h"

namespace sandpool::network::proxy {

class Session final : public Relay {
 public:
  Session(Outputs& out, SandboxState& sandbox, NewConnection connection)
      : Relay(out), checker_(sandbox, std::move(connection)) {}

  void from_guest(std::string_view data) override;
  void from_server(std::string_view data) override;
  void on_guest_end() override;
  void on_server_end() override;
  size_t held() const override { return next_ ? next_->held() : 0; }

 private:
  bool is_web_port() const { return checker_.connection().port == 80 || checker_.connection().port == 443; }
  void choose();
  void choose_for_tls();
  void choose_for_other(bool is_ssh);
  void hand_to(std::unique_ptr<Relay> next);
  void refuse(std::string_view why, std::string_view farewell = {});

  Checker checker_;
  std::unique_ptr<Relay> next_;
  std::string first_bytes_;
  /// How many of those the server has got already.
  size_t passed_ = 0;
  bool is_unknown_ = false;  ///< The protocol passes although it cannot be checked.
  bool server_has_spoken_ = false;
  std::string server_settings_;
};

}  // namespace sandpool::network::proxy
