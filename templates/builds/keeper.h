// Puts a finished build's snapshot in the store, sharing all that it can with its owner's other templates. It blocks,
// and any thread may use it.
//
// Nothing is shared between owners, so none can change another's files or tell what they are.
#pragma once

#include "templates/builds/builder.h"

namespace sandpool::templates {

class Keeper {
 public:
  explicit Keeper(store::Store& store) : store_(store) {}

  /// `others` are the owner's stored templates. `record` gets its `layers` and `build_key`. `make_room` is called if
  /// the store is full, and gives whether to try again.
  store::Pin keep(const Builder& built, const TemplateConfig& settings, store::Record& record,
                  const std::vector<store::Record>& others, const std::function<bool()>& make_room);

 private:
  /// What it has stored lately, which may not be among the templates yet.
  struct OfOwner {
    std::mutex storing;
    std::vector<std::pair<store::Record, std::weak_ptr<const store::Manifest>>> latest;
  };

  OfOwner& of(const Owner& owner);
  store::Pin open_if_sound(const store::Record& record) const;
  store::Pin likeliest(const store::Record& record, const std::vector<store::Record>& others, OfOwner& own) const;

  store::Store& store_;
  std::mutex mutex_;
  std::map<Owner, OfOwner> owners_;
};

}  // namespace sandpool::templates
