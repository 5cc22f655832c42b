// Makes a request that the host refuses wait and be sent again, instead of fail.
//
// A host whose disk is full refuses writes that the guest's programs were told had succeeded, as they sat in the page
// cache. Linux would drop those pages. Of the VMMs only QEMU can hold a request back, so the guest does it for all.
#pragma once

#include <string>

namespace sandpool::guest {

/// Returns the path of a device that stands in for `disk`. Once only.
std::string make_patient(const std::string& disk);

}  // namespace sandpool::guest
