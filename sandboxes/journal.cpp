#include "sandboxes/journal.h"

#include <unistd.h>

#include <atomic>
#include <cstring>

#include "core/text.h"
#include "protocol/codec.h"
#include "store/hash.h"
#include "store/settings.h"

namespace sandpool::sandboxes {
namespace {

constexpr std::array kMagic{'S', 'P', 'L', 'J'};
constexpr size_t kMostEncodedSettings = 256;
constexpr std::string_view kName = "a sandbox's journal";

/// The record that it points to is the sandbox's settings and then its entry.
struct Header {
  std::array<char, 4> magic = kMagic;
  uint32_t version = kJournalVersion;
  uint32_t offset = sizeof(Header);
  uint32_t size = 0;
  uint64_t settings_size = 0;
  uint64_t settings_checksum = 0;
  uint64_t entry_checksum = 0;
};

uint64_t checksum_of(std::string_view bytes) { return store::hash_of(bytes).low; }

Header read_header(const Fd& file) {
  Header header{.magic = {}};
  read_at(file, 0, {reinterpret_cast<char*>(&header), sizeof header}, kName);
  return header;
}

[[noreturn]] void refuse_journal(std::string_view why) { throw Failure(Code::corrupt, cat("its journal ", why)); }

}  // namespace

// A later record goes where the present one is not. The header, which Linux writes whole or not at all, comes last.
// In a blank page, the first byte does.
void JournalWriter::write(const Fd& file, JournalEntry entry, const std::shared_ptr<const TemplateConfig>& settings,
                          std::span<char> blank_page) {
  if (encoded_settings_.size() > kMostEncodedSettings) encoded_settings_.clear();
  auto& [encoded, settings_checksum] = encoded_settings_[settings];
  if (encoded.empty()) {
    encoded = store::encode(store::Record{
        .template_name = settings->name, .backend = settings->backend, .context = store::context_of(*settings)});
    settings_checksum = checksum_of(encoded);
  }
  buffer_.assign(sizeof(Header), '\0').append(encoded);
  protocol::encode(protocol::to_map(std::move(entry)), buffer_);
  const std::string_view record = std::string_view(buffer_).substr(sizeof(Header));
  Header header{.size = static_cast<uint32_t>(record.size()),
                .settings_size = encoded.size(),
                .settings_checksum = settings_checksum,
                .entry_checksum = checksum_of(record.substr(encoded.size()))};
  if (buffer_.size() <= blank_page.size()) {
    std::memcpy(buffer_.data(), &header, sizeof header);
    std::memcpy(&blank_page[1], &buffer_[1], buffer_.size() - 1);
    return std::atomic_ref(blank_page[0]).store(buffer_[0], std::memory_order_release);
  }
  if (const Header last = read_header(file); last.magic == kMagic && header.offset + header.size > last.offset)
    header.offset = last.offset + last.size;
  write_at(file, header.offset, record, kName);
  write_at(file, 0, {reinterpret_cast<const char*>(&header), sizeof header}, kName);
}

void clear_journal(const Fd& file) { std::ignore = pwrite(file.get(), "", 1, 0); }

JournalContents read_journal(const Fd& file) {
  const Header header = read_header(file);
  if (header.magic != kMagic) refuse_journal("has no header");
  if (header.version != kJournalVersion) {
    throw Failure(Code::unsupported,
                  cat("its journal has the format ", header.version, ", and this release reads ", kJournalVersion));
  }
  if (uint64_t{header.offset} + header.size > size_of(file) || header.settings_size > header.size)
    refuse_journal("is cut short");
  std::string record(header.size, '\0');
  read_at(file, header.offset, record, kName);
  const std::string_view settings = std::string_view(record).substr(0, header.settings_size);
  const std::string_view entry = std::string_view(record).substr(header.settings_size);
  if (checksum_of(settings) != header.settings_checksum || checksum_of(entry) != header.entry_checksum)
    refuse_journal("fails its checksum");
  return {protocol::from_map<JournalEntry>(protocol::decode(entry, header.size), protocol::Unknown::ignore),
          store::settings_of(store::decode_record(settings), false)};
}

}  // namespace sandpool::sandboxes
