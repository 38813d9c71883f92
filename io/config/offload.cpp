// The spelling of the three keys under `offload`.
#include <fmt/format.h>

#include <charconv>
#include <ranges>

#include "io/config/keys.h"

namespace ballast {

std::string text_of(Offload offload) {
  if (offload.units() == 0) return "none";
  if (offload.disk == Offload::all) return "nvme";
  if (offload == Offload{.host = Offload::all}) return "cpu";
  if (offload.host == 0) return fmt::format("nvme:{}", offload.disk);
  return fmt::format("cpu:{}", offload.host) + (offload.disk > 0 ? fmt::format("+nvme:{}", offload.disk) : "");
}

namespace config {
namespace {

constexpr std::string_view form = "none, cpu, nvme, or counts of units such as `cpu:12+nvme:40`";

Offload read_offload(const Value& value) {
  if (is_one_of(value, "none false")) return {};
  if (is_one_of(value, "cpu true legacy")) return {.host = Offload::all};
  if (is_one_of(value, "nvme disk")) return {.disk = Offload::all};
  Offload offload;
  const std::string text = value.is(Value::Kind::scalar) ? lower_case(value.text) : "";
  for (const auto letters : std::views::split(text, '+')) {
    const std::string_view part(letters.begin(), letters.end());
    const bool is_disk = part.starts_with("nvme:");
    const std::string_view digits = part.substr(part.find(':') + 1);
    int64_t count = 0;
    const auto [end, error] = std::from_chars(digits.begin(), digits.end(), count);
    int64_t& units = is_disk ? offload.disk : offload.host;
    if (!(is_disk || part.starts_with("cpu:")) || error != std::errc() || end != digits.end() || count < 0 ||
        count > Offload::all || units > 0)
      reject(value, form);
    units = count;
  }
  if (text.empty()) reject(value, form);
  return offload;
}

}  // namespace

Codec<Offload> offload_places() {
  return {read_offload, [](const Offload& offload) { return write_string(text_of(offload)); }, std::string(form)};
}

}  // namespace config
}  // namespace ballast
