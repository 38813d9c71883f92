// Reads lines of JSON, and answers each with one. A line sets any of `source`, `now` and `variables`, which then stay
// as they are. With `repeat`, it renders that many times and also gives the seconds that one rendering takes.
#include <chrono>
#include <iostream>
#include <nlohmann/json.hpp>
#include <optional>

#include "io/error.h"
#include "io/jinja/template.h"

namespace {

using ballast::Json;
using ballast::jinja::Template;

Json answer(const Template& chat, const Json& variables, int repeat) {
  const auto start = std::chrono::steady_clock::now();
  for (int done = 1; done < repeat; ++done) chat.render(variables);
  const auto rendered = chat.render(variables);
  const std::chrono::duration<double> elapsed = std::chrono::steady_clock::now() - start;
  Json spans = Json::array();
  for (const auto& span : rendered.generation) spans.push_back({span.begin, span.end});
  return {{"text", rendered.text},
          {"generation", spans},
          {"marks_generation", chat.marks_generation()},
          {"seconds", elapsed.count() / repeat}};
}

}  // namespace

int main() {
  std::ios::sync_with_stdio(false);
  std::string source;
  std::time_t now = ballast::jinja::default_now;
  Json variables = Json::object();
  std::optional<Template> chat;
  for (std::string line; std::getline(std::cin, line);) {
    Json request = Json::parse(line);
    if (request.contains("source") || request.contains("now")) chat.reset();
    source = request.value("source", source);
    now = request.value("now", now);
    if (request.contains("variables")) variables = std::move(request["variables"]);
    try {
      if (!chat) chat.emplace(source, "chat.jinja", now);
      std::cout << answer(*chat, variables, request.value("repeat", 1)).dump() << '\n';
    } catch (const ballast::InputError& error) {
      std::cout << Json{{"error", error.what()}}.dump(-1, ' ', false, Json::error_handler_t::replace) << '\n';
    }
  }
}
