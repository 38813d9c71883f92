#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

// Slurm's notations. What is malformed, or longer than `longest_list`, throws an InputError that starts with `origin`.
namespace ballast::slurm {

constexpr size_t longest_list = 100'000;

// "a,b[01-02],r[1-2]n[1-2]"
std::vector<std::string> expand_hosts(std::string_view list, std::string_view origin);

// "2(x3),1"
std::vector<int> expand_counts(std::string_view list, std::string_view origin);
std::string compress_counts(const std::vector<int>& counts);

// "90", "12:00:00", "2-12". Empty for anything else, such as UNLIMITED.
std::optional<double> seconds_in(std::string_view time);

}  // namespace ballast::slurm
