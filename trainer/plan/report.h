#pragma once

#include <optional>
#include <string>

#include "trainer/plan/plan.h"

namespace ballast {

// The settings that the plan chose, on one line.
std::string describe_settings(const Job& job, const Plan& plan);

// What `ballast plan` prints, as a table or as JSON. `steps` is the length of the run, if it is known.
std::string plan_table(const Job& job, const Plan& plan, std::optional<int64_t> steps);
std::string plan_json(const Job& job, const Plan& plan, std::optional<int64_t> steps);

}  // namespace ballast
