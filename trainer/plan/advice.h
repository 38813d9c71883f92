#pragma once

#include <string>
#include <vector>

#include "trainer/plan/plan.h"

// What to tell the user about a job's memory plan: how to make the job fit, or how to make it faster.
namespace ballast {

// Describes the smallest changes, to the config or the hardware, of which any one makes the job fit. Each is checked by
// planning the changed job.
std::vector<std::string> remedies(const Job& job);

// Throws an Error with the status does_not_fit, which says how much memory is lacking and what would make the job fit.
[[noreturn]] void refuse_to_start(const Job& job, const Plan& plan);

// Estimates how many times as fast the plan is as one that gives all ranks equal shares of the batch and the state.
// Infinite if equal shares don't fit. Empty if the plan's own shares are equal, or if the plan doesn't fit.
std::optional<double> gain_over_even_split(const Job& job, const Plan& plan);

// A warning if the job fits but can't keep a GPU's safety margin (Hardware::margin_bytes) free. Otherwise empty.
std::string margin_notice(const Job& job, const Plan& plan);

// For a job that fits, returns a sentence that suggests --retune if that would make the job clearly faster. Otherwise
// returns an empty string.
std::string retune_hint(const Job& job, const Plan& plan);

}  // namespace ballast
