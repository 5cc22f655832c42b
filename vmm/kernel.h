// What every VMM tells the guest's kernel.
#pragma once

#include <string_view>

namespace sandpool::vmm {

inline constexpr std::string_view kKernelOptions =
    "console=ttyS0 quiet panic=-1 nowatchdog audit=0 psi=0 lsm=landlock cryptomgr.notests "
    // Each page that a clone touches becomes private, so the kernel should touch no more than it must.
    "transparent_hugepage=never init_on_alloc=0";

}  // namespace sandpool::vmm
