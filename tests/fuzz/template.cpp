#include "io/jinja/template.h"

#include <nlohmann/json.hpp>

#include "tests/fuzz/fuzz.h"

// The input is a template. The variables are those that tests/io/jinja_snippets.txt uses, and a conversation.
void ballast::fuzz::try_input(std::string_view input) {
  static const Json variables = parse_json(R"({
    "s": "H\u00e9llo w\u00f6rld \ud83d\ude00", "nums": [3, 1, 2, 1], "words": ["b", "A", "a"], "d": {"b": 1, "a": 3},
    "rows": [{"name": "y", "n": 2, "tags": ["p"]}, {"name": "z", "n": 1}], "odd": ["'\"\\\u0000", 1e100, -1, null],
    "messages": [{"role": "user", "content": " Hi\n"}, {"role": "assistant", "content": "<think>a</think>b"}],
    "tools": null, "add_generation_prompt": true, "eos_token": "</s>"})",
                                           "variables");
  const jinja::Rendered rendered = jinja::Template(input, "template").render(variables);
  size_t reached = 0;
  for (const jinja::Span& span : rendered.generation) {
    require(reached <= span.begin && span.begin <= span.end && span.end <= rendered.text.size());
    reached = span.end;
  }
}
