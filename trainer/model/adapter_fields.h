#pragma once

#include <set>
#include <string>

#include "trainer/families/json_settings.h"
#include "trainer/model/architecture.h"

// Checks the fields of a saved PEFT adapter's adapter_config.json, given as `saved`, so that none is ignored in
// silence. Both functions throw an InputError that names the field. The settings that Ballast honours are read by
// adopt_adapter, in adapter.h.
namespace ballast {

// Refuses a fixed list of unsupported variants of LoRA. This check applies to every run, even one that keeps older
// rules for reading its inputs (io/rules.h).
void refuse_lora_variants(const JsonSettings& saved, const Architecture& model);

// A run under the first release's rules skips this second check.
// Refuses every other field that is neither honoured nor known to be harmless. PEFT adds a field for each new variant,
// so an unknown field that is switched on is refused too. `modules` are the modules for which the adapter's weights
// have matrices.
void check_adapter_fields(const JsonSettings& saved, const Architecture& model, const std::set<std::string>& modules);

}  // namespace ballast
